// Choosing a row's experts, by one warp. Lane l holds the logits from l * PER_LANE on, and ends with slot l's choice.

template <class C> struct Router {
  static constexpr int PER_LANE = ceil_div(C::EXPERTS, 32);
  // With SIGMOID, what experts are chosen by: their scores plus the bias.
  float logits[PER_LANE] = {};
  int expert = 0;
  float logit = 0;

  INLINE bool holds(int i) const { return C::EXPERTS % 32 == 0 || lane() * PER_LANE + i < C::EXPERTS; }

  INLINE void load(const RouteArgs& args, int row) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const int index = lane() * PER_LANE + i;
      logits[i] = holds(i) ? __ldcg(at<const float>(args.logits) + row * C::EXPERTS + index) : LOWEST;
      if (!C::SIGMOID) continue;
      logits[i] = Sigmoid::of(logits[i]) + (args.bias && holds(i) ? __ldg(at<const float>(args.bias) + index) : 0);
    }
  }

  // Keys order as the logits do. Zero marks what is taken or absent, so even NaN yields valid, distinct experts.
  INLINE void choose() {
    u32 keys[PER_LANE], chosen = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const u32 bits = __float_as_uint(logits[i] + 0.0f);
      keys[i] = holds(i) ? max(bits >> 31 ? ~bits : bits | 1u << 31, 1u) : 0;
    }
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
    logit = __uint_as_float(chosen >> 31 ? chosen ^ 1u << 31 : ~chosen);
  }

  INLINE float sigmoid_share(const RouteArgs& args, int row) const {
    const float own =
        lane() < C::TOP_K ? Sigmoid::of(__ldcg(at<const float>(args.logits) + row * C::EXPERTS + expert)) : 0;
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
    float own = C::SIGMOID ? sigmoid_share(args, row) : softmax_share();
    if (lane() >= C::TOP_K) return;
    if (C::SCALED) own *= args.scale * (args.factors ? __ldg(at<const float>(args.factors) + expert) : 1);
    at<int>(args.experts)[row * C::TOP_K + lane()] = expert;
    at<float>(args.shares)[row * C::TOP_K + lane()] = own;
  }
};
