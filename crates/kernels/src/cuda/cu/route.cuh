// Choosing a row's experts, by one warp. Lane l holds the logits from l * PER_LANE on, and ends with slot l's choice.
//
// If SCORED, a score is a function of one logit, and not a softmax. Experts that are GIVEN come from an edge.

template <class C> struct Router {
  static constexpr int PER_LANE = ceil_div(C::EXPERTS, 32);
  // If SCORED, what experts are chosen by: their scores plus the bias.
  float logits[PER_LANE] = {}, biases[PER_LANE] = {};
  int expert = 0;
  float logit = 0;

  INLINE bool holds(int i) const { return C::EXPERTS % 32 == 0 || lane() * PER_LANE + i < C::EXPERTS; }

  // This touches no edge.
  INLINE void load_biases(const RouteArgs& args) {
    UNROLL for (int i = 0; i < (C::SCORED && !C::GIVEN ? PER_LANE : 0); i++)
      if (args.bias && holds(i)) biases[i] = __ldg(at<const float>(args.bias) + lane() * PER_LANE + i);
  }

  INLINE void load(const RouteArgs& args, int row) {
    if (C::GIVEN && lane() < C::TOP_K) expert = __ldcg(at<const float>(args.bias) + row * C::TOP_K + lane());
    UNROLL for (int i = 0; i < (C::GIVEN ? 0 : PER_LANE); i++) {
      const int index = lane() * PER_LANE + i;
      logits[i] = holds(i) ? __ldcg(at<const float>(args.logits) + row * C::EXPERTS + index) : LOWEST;
      if (C::SCORED) logits[i] = C::Score::of(logits[i]) + biases[i];
    }
  }

  // Keys order as numbers do. Zero marks what is taken or absent, so even NaN yields valid, distinct experts.
  static INLINE u32 key_of(float number) { return max(ordered(number), 1u); }
  static INLINE float number_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

  // Takes away the experts outside the best groups. Lane g ranks group g.
  static INLINE void keep_best_groups(u32 (&keys)[PER_LANE]) {
    auto group_of = [](int i) { return u32(lane() * PER_LANE + i) / (C::EXPERTS / C::GROUPS); };
    u32 scores[C::GROUPS], own = 0, rank = 0;
    UNROLL for (int group = 0; group < C::GROUPS; group++) {
      u32 best = 0, next = 0;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        const u32 key = group_of(i) == group ? keys[i] : 0;
        next = max(next, min(best, key)), best = max(best, key);
      }
      scores[group] = __reduce_max_sync(ALL_LANES, best);
      if (C::SCORED) {
        const bool leads = lane() + 1 == __ffs(__ballot_sync(ALL_LANES, best == scores[group]));
        const u32 second = __reduce_max_sync(ALL_LANES, leads ? next : best);
        scores[group] = key_of(number_of(scores[group]) + number_of(second));
      }
      if (lane() == group) own = scores[group];
    }
    UNROLL for (int group = 0; group < C::GROUPS; group++)
      rank += scores[group] > own || (scores[group] == own && group < lane());
    const u32 open = __ballot_sync(ALL_LANES, lane() < C::GROUPS && rank < C::TOP_GROUPS);
    UNROLL for (int i = 0; i < PER_LANE; i++)
      if ((open >> group_of(i) % 32) % 2 == 0) keys[i] = 0;
  }

  INLINE void choose() {
    if (C::GIVEN) return;
    u32 keys[PER_LANE], chosen = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) keys[i] = holds(i) ? key_of(logits[i]) : 0;
    if constexpr (C::GROUPS > 1) keep_best_groups(keys);
    expert = 0;
    UNROLL for (int slot = 0; slot < C::TOP_K; slot++) {
      u32 best = keys[0];
      int index = 0;
      UNROLL for (int i = 1; i < PER_LANE; i++)
        if (keys[i] > best) best = keys[i], index = i;
      const u32 top = __reduce_max_sync(ALL_LANES, best);
      const int winner = __reduce_min_sync(ALL_LANES, best == top ? lane() * PER_LANE + index : C::EXPERTS);
      UNROLL for (int i = 0; i < PER_LANE; i++)
        if (lane() * PER_LANE + i == winner) keys[i] = 0;
      if (lane() == slot) expert = winner, chosen = top;
    }
    logit = number_of(chosen);
  }

  INLINE float scored_share(const RouteArgs& args, int row) const {
    const float own =
        lane() < C::TOP_K ? C::Score::of(__ldcg(at<const float>(args.logits) + row * C::EXPERTS + expert)) : 0;
    return C::NORMALIZE ? __fdividef(own, lane_sum(own) + 1e-20f) : own;
  }

  INLINE float softmax_share() const {
    const float top = __shfl_sync(ALL_LANES, logit, 0);
    const float own = lane() < C::TOP_K ? exp2_fast((logit - top) * LOG2_E) : 0;
    float total = C::NORMALIZE ? own : 0;
    if (!C::NORMALIZE) {
      UNROLL for (int i = 0; i < PER_LANE; i++) total += exp2_fast((logits[i] - top) * LOG2_E);
    }
    return __fdividef(own, lane_sum(total));
  }

  INLINE void store(const RouteArgs& args, int row) const {
    float own = C::SCORED ? scored_share(args, row) : softmax_share();
    if (lane() >= C::TOP_K) return;
    if (C::SCALED) own *= args.scale * (args.factors ? __ldg(at<const float>(args.factors) + expert) : 1);
    at<int>(args.experts)[row * C::TOP_K + lane()] = expert;
    at<float>(args.shares)[row * C::TOP_K + lane()] = own;
  }
};
