// Choosing the groups of positions that sparse attention sees.
//
// A group's key is HEAD_DIM floats: that of its last row, or the MEAN of all its rows'. For that, the keys of a group
// that is not yet whole are the sequence's history.

template <class C> INLINE float* index_key(const IndexArgs& args, int sequence, u32 group) {
  return group_key<float, C::HEAD_DIM, C::GROUP>(args, args.cache, sequence, group);
}

// A warp does a row, and makes the key of the group that the row completes.
template <class C, class Turn = Launched> INLINE void index_keys(const IndexArgs& args, Turn turn = {}) {
  turn.wait();
  const int row = blockIdx.x * C::WARPS + warp();
  if (row >= row_count<false>(args.history.step)) return;
  const History<C> history(args.history, row);
  Head<C> key;
  key.load(history.own());
  if (C::MEAN && !C::RUNS) key.store(history.slot(history.position));
  if ((history.position + 1) % C::GROUP != 0) return;
  if (!C::MEAN) return key.store(index_key<C>(args, history.sequence, history.position / C::GROUP));
  key.load_constants(args.heads, KEY);
  _Pragma("unroll 4") for (int back = 1; back < C::GROUP; back++) {
    Head<C> other;
    other.load(history.earlier(back));
    UNROLL for (int i = 0; i < 2 * Head<C>::PER_LANE; i++) key.x[i / 2][i % 2] += other.x[i / 2][i % 2];
  }
  UNROLL for (int i = 0; i < 2 * Head<C>::PER_LANE; i++) key.x[i / 2][i % 2] /= C::GROUP;
  key.finish(args.heads, KEY, history.position + 1 - C::GROUP, 1);
  key.store(index_key<C>(args, history.sequence, history.position / C::GROUP));
}

// A thread scores a group at a time, into scratch memory. A row's groups are split among the blocks that are left
// over, and the block that arrives last chooses.
template <class C> struct GroupChoice {
  static constexpr int THREADS = C::WARPS * 32;
  struct Shared {
    float4 queries[C::HEADS][C::HEAD_DIM / 4];
    u32 counts[C::WARPS];
    bool last;
    float weights[C::WEIGHTED ? C::HEADS : 1];
  };
  struct Counts { u32 before, all; };

  const IndexArgs& args;
  Shared& memory;

  INLINE void load_queries(int row, int position) const {
    for (int index = warp(); index < C::HEADS; index += C::WARPS) {
      Head<C> head;
      head.load_constants(args.heads, QUERY);
      head.load(at<const float>(args.query) + (u64(row) * C::HEADS + index) * C::HEAD_DIM);
      head.finish(args.heads, QUERY, position, 1);
      head.store((float*)memory.queries[index]);
      if (C::WEIGHTED && lane() == 0)
        memory.weights[index] = __ldcg(at<const float>(args.weights) + row * C::HEADS + index);
    }
  }

  // As bits that order as it does, and that can be raised by 1. Without weights, no score is negative.
  INLINE u32 score(const float4* key) const {
    constexpr int AT_ONCE = C::HEADS < 8 ? C::HEADS : 8;
    float sum = 0;
    ROLLED for (int first = 0; first < C::HEADS; first += AT_ONCE) {
      float4 dots[AT_ONCE] = {};
      _Pragma("unroll 4") for (int i = 0; i < C::HEAD_DIM / 4; i++) {
        const float4 part = key[i];
        UNROLL for (int head = 0; head < AT_ONCE; head++)
          if (first + head < C::HEADS) add_product(dots[head], memory.queries[first + head][i], part);
      }
      UNROLL for (int head = 0; head < AT_ONCE; head++) {
        const float4& dot = dots[head];
        const float weight = C::WEIGHTED && first + head < C::HEADS ? memory.weights[first + head] : 1;
        sum += weight * fmaxf((dot.x + dot.y) + (dot.z + dot.w), 0);
      }
    }
    return C::WEIGHTED ? min(ordered(sum), ~1u) : __float_as_uint(sum);
  }

  // Given each warp's count: the sum over the warps before this one, and over all.
  INLINE Counts add_up(u32 of_warp) const {
    const int me = warp();
    __syncthreads();
    if (lane() == 0) memory.counts[me] = of_warp;
    __syncthreads();
    const u32 count = lane() < C::WARPS ? memory.counts[lane()] : 0;
    return {__reduce_add_sync(ALL_LANES, lane() < me ? count : 0), __reduce_add_sync(ALL_LANES, count)};
  }

  // The least score that is chosen is found bit by bit.
  INLINE void choose(const u32* scores, int groups, int* chosen) const {
    auto reaching = [&](u32 bound) {
      u32 count = 0;
      for (int group = thread(); group < groups; group += THREADS) count += scores[group] >= bound;
      return add_up(__reduce_add_sync(ALL_LANES, count)).all;
    };
    u32 least = 0;
    ROLLED for (u32 bit = 1u << (30 + C::WEIGHTED); bit; bit >>= 1)
      if (reaching(least | bit) >= C::TOP) least |= bit;
    const u32 ties = C::TOP - reaching(least + 1);

    u32 above = 0, level = 0;  // of the groups so far
    ROLLED for (int first = 0; first < groups; first += THREADS) {
      const int group = first + thread();
      const bool is_above = group < groups && scores[group] > least;
      const bool is_level = group < groups && scores[group] == least;
      const u32 aboves = __ballot_sync(ALL_LANES, is_above), levels = __ballot_sync(ALL_LANES, is_level);
      const Counts counts = add_up(__popc(aboves) | __popc(levels) << 16);
      const u32 lower = (1u << lane()) - 1, tie = level + (counts.before >> 16) + __popc(levels & lower);
      if (is_above || (is_level && tie < ties))
        chosen[above + (counts.before & 0xffff) + __popc(aboves & lower) + min(tie, ties)] = group;
      above += counts.all & 0xffff, level += counts.all >> 16;
    }
  }

  INLINE void run(int row, int split, int most_splits) const {
    const StepSlot* slot = slots(args.history.step) + row;
    const int position = __ldcg(&slot->position), sequence = __ldcg(&slot->sequence);
    const int groups = (position + 1) / C::GROUP;
    int* chosen = at<int>(args.output) + u64(row) * C::TOP;
    if (groups <= C::TOP) {
      for (int i = thread(); split == 0 && i < C::TOP; i += THREADS) chosen[i] = i < groups ? i : 0;
      return;
    }
    const int splits = min(most_splits, ceil_div(groups, THREADS));
    if (split >= splits) return;
    u32* scores = at<u32>(args.scratch) + u64(most_splits > 1 ? row : blockIdx.x) * args.most_groups;
    load_queries(row, position);
    __syncthreads();
    for (int group = split * THREADS + thread(); group < groups; group += splits * THREADS)
      scores[group] = score((const float4*)index_key<C>(args, sequence, group));
    if (splits == 1 || arrives_last(args.counters + 4 * row, splits, memory.last))
      choose(scores, groups, chosen);
  }
};

template <class C, class Turn = Launched> INLINE void index_groups(const IndexArgs& args, Turn turn = {}) {
  turn.wait();
  const u32 rows = row_count<false>(args.history.step), most_splits = max(C::BLOCKS / rows, 1u);
  ROLLED for (u32 task = blockIdx.x; task < rows * most_splits; task += C::BLOCKS) {
    GroupChoice<C>{args, shared<typename GroupChoice<C>::Shared, C::SHARED_BYTES>()}
        .run(task % rows, task / rows, most_splits);
    __syncthreads();
  }
}
