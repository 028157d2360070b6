// Flash attention for runs of rows of one sequence, as two kernels.

// Puts keys and values into the cache, and queries into scratch memory as halves. A warp does a row's heads of one KV
// head; the grid's second dimension runs over KV heads.
template <class C> INLINE void prepare_heads(const AttendArgs& args) {
  constexpr int GROUP = C::HEADS / C::KV_HEADS, AT_ONCE = C::HEAD_DIM <= 256 && GROUP % 4 == 0 ? 4 : 1;
  const int row = blockIdx.x * C::WARPS + warp(), kv_head = blockIdx.y;
  if (row >= row_count<false>(args.step)) return;
  const StepSlot slot = slots(args.step)[row];
  if (C::STORES) store_row<C, (C::WINDOW > 0)>(args, row, kv_head, slot.sequence, slot.position);
  AttendedHead<C> constants(args, QUERY);
  constants.load_constants();
  for (int first = kv_head * GROUP; first < (kv_head + 1) * GROUP; first += AT_ONCE) {
    Head<C> heads[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) heads[i] = constants, heads[i].load(constants.query(args, row, first + i));
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      heads[i].finish(args.heads, QUERY, slot.position, args.scale * LOG2_E);
      heads[i].store(at<Half>(args.scratch) + (u64(row) * C::HEADS + first + i) * C::HEAD_DIM);
    }
  }
}

template <bool TRANSPOSED> INLINE uint4 load_matrices(const void* row) {
  uint4 v;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(shared_address(row)) : "memory");
  return v;
}

// Turns the scores of a lane's two queries into weights, relative to the largest so far. What was summed before is to
// be multiplied by `fades`.
template <int TILES>
INLINE void running_softmax(float (&scores)[TILES][4], float (&largest)[2], float (&total)[2], float (&fades)[2]) {
  UNROLL for (int q = 0; q < 2; q++) {
    float top = largest[q];
    UNROLL for (int tile = 0; tile < TILES; tile++)
      top = fmaxf(top, fmaxf(scores[tile][2 * q], scores[tile][2 * q + 1]));
    top = lane_max<4>(top);
    fades[q] = exp2_fast(largest[q] - top);
    largest[q] = top, total[q] *= fades[q];
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      float* pair = scores[tile] + 2 * q;
      pair[0] = exp2_fast(pair[0] - top), pair[1] = exp2_fast(pair[1] - top);
      total[q] += pair[0] + pair[1];
    }
  }
}

// Two neighbouring results of `mma` as the A of another.
INLINE uint4 as_operand(const float (&early)[4], const float (&late)[4]) {
  return {pack(early[0], early[1]), pack(early[2], early[3]), pack(late[0], late[1]), pack(late[2], late[3])};
}

// A task is an item of the plan, with all query heads of one KV head. A warp has 16 of those queries. KEYS positions
// pass through shared memory at a time, under a running softmax, so scores are never stored. A block makes VALUE_DIM
// elements of each result: fewer than a head has, where registers would not hold them.
//
// Each round scores its own keys, and weighs the values of the round before, so that with WGMMA the softmax runs beside
// a product. Splits' results meet in scratch memory, where the block that arrives last merges them in a fixed order.
template <class C> struct FlashPrefill {
  static constexpr int GROUP = C::HEADS / C::KV_HEADS, PARTS = C::HEAD_DIM / C::VALUE_DIM, UNITS = C::KV_HEADS * PARTS;
  static constexpr int STEPS = C::HEAD_DIM / 16, VALUE_STEPS = C::VALUE_DIM / 16, THREADS = C::WARPS * 32;
  using Rows = Swizzled<C::KEYS>;
  struct Stage { Rows keys[ceil_div(C::HEAD_DIM, 64)], values[ceil_div(C::VALUE_DIM, 64)]; };
  static constexpr bool RELATIVE = C::RELATIVE_DIM > 0;
  struct Shared {
    Stage stages[C::STAGES];
    float biases[RELATIVE ? C::WARPS * 16 : 1][BIAS_COLUMNS];
    u32 task;
    bool last;
  };
  // A split's weighted means as halves, and the base-2 logarithms of its sums of weights, as the threads hold them.
  struct Partial { uint4 means[VALUE_STEPS][THREADS]; float2 log_totals[THREADS]; };
  static_assert(sizeof(Partial) <= C::PARTIAL_BYTES);

  const AttendArgs& args;
  Shared& memory;
  const AttentionItem item;
  const int unit, kv_head = unit / PARTS, offset = unit % PARTS * C::VALUE_DIM, first_query = 16 * warp();
  const StepSlot slot = slots(args.step)[item.row];
  const Cache<C> cache = {args, int(slot.sequence), kv_head};
  // The positions that any of the tile's rows see. Position p of the run is row p + to_row, from `run_start` on.
  const int start = slot.position, low = Cache<C>::first_seen(start), last = start + item.rows - 1;
  const int to_row = item.row - start, run_start = item.run_row - to_row;
  // The split's first position, and its rounds.
  int begin, rounds;
  // Of the next keys to be copied, and of those before them.
  u32 pages[2];
  uint4 queries[STEPS], weights[C::KEYS / 16];
  uint2 relative[2];
  float scores[C::KEYS / 8][4] = {}, sums[2 * VALUE_STEPS][4] = {}, largest[2] = {LOWEST, LOWEST}, total[2] = {};

  INLINE FlashPrefill(const AttendArgs& args, Shared& memory, u32 task)
      : args(args), memory(memory), item(planned_item(args.plan, task / UNITS)), unit(task % UNITS) {}

  // A query past the tile's end repeats the last one, and its result is dropped.
  INLINE int query(int q) const { return min(first_query + quad() + 8 * q, int(item.rows) * GROUP - 1); }
  INLINE int row(int q) const { return item.row + query(q) / GROUP; }
  INLINE int head(int q) const { return kv_head * GROUP + query(q) % GROUP; }
  INLINE u64 index(int q) const { return (u64(row(q)) * C::HEADS + head(q)) * C::HEAD_DIM + 2 * member(); }
  INLINE bool idles() const { return first_query >= item.rows * GROUP; }

  // Positions that are not seen become zeros, whatever the cache holds.
  template <bool VALUES> INLINE void copy_rows(Rows* to, int first) const {
    constexpr int PER_ROW = (VALUES ? C::VALUE_DIM : C::HEAD_DIM) / 8, COPIES = C::KEYS * PER_ROW / THREADS;
    static_assert(C::KEYS * PER_ROW % THREADS == 0);
    const u32 own = thread();
    auto row = [&](int i) { return i * THREADS / PER_ROW + (i * THREADS % PER_ROW + own) / PER_ROW; };
    auto chunk = [&](int i) { return (i * THREADS % PER_ROW + own) % PER_ROW; };
    auto place = [&](int i) { return &to[chunk(i) / 8].at(row(i), chunk(i) % 8); };
    const Entry<C> page = cache.key(first, pages[VALUES]);
    Packed<C, uint4> packed[COPIES];
    UNROLL for (int i = 0; i < COPIES; i++) {
      const int position = first + row(i), element = 8 * chunk(i) + (VALUES ? offset : 0);
      const bool seen = position <= last && (!C::WINDOW || position >= low);
      Entry<C> entry = (C::WINDOW ? cache.key(position) : page + row(i)) + VALUES * Cache<C>::SPAN;
      if (C::WINDOW && seen && position >= run_start) entry = fresh_key<C>(args, position + to_row, kv_head) + VALUES;
      if (C::QUANTIZED) packed[i] = entry.template load<uint4>(element, seen);
      else copy_async(place(i), entry.elements + 2 * element, seen);
    }
    UNROLL for (int i = 0; i < (C::QUANTIZED ? COPIES : 0); i++) *place(i) = packed[i].halves();
  }

  // What a round needs. Rounds come in order, and the page table is read a round ahead.
  INLINE void copy(int round) {
    Stage& to = memory.stages[u32(round) % C::STAGES];
    const int first = begin + round * C::KEYS;
    if (round < rounds) copy_rows<false>(to.keys, first);
    if (round > 0 && round <= rounds) copy_rows<true>(to.values, first - C::KEYS);
    commit_copies();
    pages[1] = pages[0], pages[0] = cache.page(min(first + C::KEYS, last));
  }

  // Waits for what a round needs, and until no warp is in the round before.
  INLINE Stage& enter(int round) {
    await_copies<C::STAGES - 2>();
    if constexpr (C::WGMMA && C::QUANTIZED) Warpgroup::publish();
    __syncthreads();
    if constexpr (C::WGMMA) Warpgroup::pin(scores), Warpgroup::pin(sums), Warpgroup::begin();
    else copy(round + C::STAGES - 1);
    return memory.stages[u32(round) % C::STAGES];
  }

  INLINE void score(Rows* keys) {
    if constexpr (C::WGMMA) {
      const u64 described = Warpgroup::describe(keys);
      UNROLL for (int step = 0; step < STEPS; step++)
        Warpgroup::multiply<C::KEYS / 8>(scores, queries[step],
            described + step / 4 * (sizeof(Rows) / 16) + step % 4 * 2, step > 0);
      Warpgroup::commit();
    } else {
      UNROLL for (int i = 0; i < C::KEYS / 2; i++) scores[i / 4][i % 4] = 0;
      if (idles()) return;
      UNROLL for (int step = 0; step < STEPS; step += 2) {
        UNROLL for (int tile = 0; tile < C::KEYS / 8; tile++) {
          const uint4 key = load_matrices<false>(&keys[step / 4].at(8 * tile + lane() % 8, step % 4 * 2 + lane() / 8));
          const uint4 &a = queries[step], &b = queries[step + 1];
          mma(scores[tile], a.x, a.y, a.z, a.w, key.x, key.y);
          mma(scores[tile], b.x, b.y, b.z, b.w, key.z, key.w);
        }
      }
    }
  }

  INLINE void weigh(Rows* values) {
    if constexpr (C::WGMMA) {
      const u64 described = Warpgroup::describe(values);
      UNROLL for (int step = 0; step < C::KEYS / 16; step++) {
        UNROLL for (int part = 0; part < C::VALUE_DIM / 64; part++)
          Warpgroup::multiply<8, true>(sums + 8 * part, weights[step], described + (part * C::KEYS + 16 * step) * 8);
      }
      Warpgroup::commit();
    } else if (!idles()) {
      UNROLL for (int step = 0; step < C::KEYS / 16; step++) {
        const uint4& a = weights[step];
        UNROLL for (int tile = 0; tile < VALUE_STEPS; tile++) {
          const uint4 value =
              load_matrices<true>(&values[tile / 4].at(16 * step + lane() % 16, tile % 4 * 2 + lane() / 16));
          mma(sums[2 * tile], a.x, a.y, a.z, a.w, value.x, value.y);
          mma(sums[2 * tile + 1], a.x, a.y, a.z, a.w, value.z, value.w);
        }
      }
    }
  }

  // A warp's queries are of a few consecutive rows. It multiplies them by the vectors of all their distances to 32
  // keys, the furthest first, and each query then reads its own stretch of those products.
  INLINE void add_relative_bias(int first) {
    constexpr int TILES = ceil_div(32 + ceil_div(15, GROUP), 8);
    const int last_row = item.row + min(first_query + 15, int(item.rows) * GROUP - 1) / GROUP;
    float(*biases)[BIAS_COLUMNS] = memory.biases + first_query + quad();
    UNROLL for (int from = 0; from < C::KEYS / 8; from += 4) {
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        const int distance = last_row - to_row - first - 8 * (from + tile) - quad();
        const uint2 vector = RelativeBias<C>::halves(RelativeBias<C>::vector(args, distance));
        float products[4] = {};
        mma(products, relative[0].x, relative[1].x, relative[0].y, relative[1].y, vector.x, vector.y);
        UNROLL for (int q = 0; q < 2; q++)
          store2(&biases[8 * q][8 * tile + 2 * member()], products[2 * q], products[2 * q + 1]);
      }
      __syncwarp();
      UNROLL for (int i = 0; i < 16; i++) {
        const int q = i % 4 / 2;
        scores[from + i / 4][i % 4] += biases[8 * q][last_row - row(q) + i / 4 * 8 + 2 * member() + i % 2];
      }
      __syncwarp();
    }
  }

  // Turns a round's scores into weights. A query that sees none of its first keys sums their values all the same, and
  // its first real score then fades those to nothing.
  template <bool WEIGHS> INLINE void softmax(int round) {
    if constexpr (C::WGMMA) copy(round + C::STAGES - 1), Warpgroup::await<WEIGHS>(), Warpgroup::pin(scores);
    const int first = begin + round * C::KEYS;
    if constexpr (RELATIVE) {
      if (first + C::KEYS + C::EXTENT > start + 1) add_relative_bias(first);
    }
    if (first + C::KEYS - 1 > start || (C::WINDOW && first < Cache<C>::first_seen(last))) {
      UNROLL for (int i = 0; i < C::KEYS / 2; i++) {
        const int back = row(i % 4 / 2) - to_row - first - (i / 4 * 8 + 2 * member() + i % 2);
        if (back < 0 || (C::WINDOW && back >= C::WINDOW)) scores[i / 4][i % 4] = LOWEST;
      }
    }
    float fades[2];
    running_softmax(scores, largest, total, fades);
    if constexpr (C::WGMMA) Warpgroup::pin(scores), Warpgroup::await<0>(), Warpgroup::pin(sums);
    // Deep in a context, the largest score seldom changes.
    if (WEIGHS && __any_sync(ALL_LANES, fades[0] != 1 || fades[1] != 1)) {
      UNROLL for (int i = 0; i < 8 * VALUE_STEPS; i++) sums[i / 4][i % 4] *= fades[i % 4 / 2];
    }
    UNROLL for (int step = 0; step < C::KEYS / 16; step++)
      weights[step] = as_operand(scores[2 * step], scores[2 * step + 1]);
  }

  // Makes the sums means, and `largest` the logarithms of the sums of weights.
  INLINE void normalize() {
    UNROLL for (int q = 0; q < 2; q++) {
      const float scale = __fdividef(1, total[q]);
      UNROLL for (int i = 0; i < 4 * VALUE_STEPS; i++) sums[i / 2][2 * q + i % 2] *= scale;
      largest[q] += __log2f(total[q]);
    }
  }

  // False unless this block arrives last.
  INLINE bool merge_splits(int splits) {
    const u32 first = item.partial * UNITS + unit * item.splits;
    auto partial = [&](int split) { return at<Partial>(args.partials + u64(first + split) * C::PARTIAL_BYTES); };
    if (!idles()) {
      UNROLL for (int i = 0; i < VALUE_STEPS; i++) {
        const float(&a)[4] = sums[2 * i], (&b)[4] = sums[2 * i + 1];
        partial(item.split)->means[i][thread()] =
            {pack(a[0], a[1]), pack(a[2], a[3]), pack(b[0], b[1]), pack(b[2], b[3])};
      }
      partial(item.split)->log_totals[thread()] = {largest[0], largest[1]};
    }
    if (!arrives_last(args.counters + 4 * first, splits, memory.last) || idles()) return false;
    largest[0] = largest[1] = LOWEST, total[0] = total[1] = 0;
    _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
      const float2 logs = __ldcg(&partial(split)->log_totals[thread()]);
      largest[0] = fmaxf(largest[0], logs.x), largest[1] = fmaxf(largest[1], logs.y);
    }
    UNROLL for (int i = 0; i < 8 * VALUE_STEPS; i++) sums[i / 4][i % 4] = 0;
    _Pragma("unroll 2") for (int split = 0; split < splits; split++) {
      const float2 logs = __ldcg(&partial(split)->log_totals[thread()]);
      const float shares[2] = {exp2_fast(logs.x - largest[0]), exp2_fast(logs.y - largest[1])};
      total[0] += shares[0], total[1] += shares[1];
      UNROLL for (int step = 0; step < VALUE_STEPS; step++) {
        const uint4 means = __ldcg(&partial(split)->means[step][thread()]);
        UNROLL for (int i = 0; i < 4; i++) {
          const float2 pair = unpack(word(means, i));
          float* to = sums[2 * step + i / 2] + i % 2 * 2;
          add_product(to[0], shares[i % 2], pair.x), add_product(to[1], shares[i % 2], pair.y);
        }
      }
    }
    normalize();
    return true;
  }

  INLINE void run() {
    const int origin = low / C::KEYS * C::KEYS, all = (last - origin) / C::KEYS + 1;
    const int each = ceil_div(all, item.splits), splits = ceil_div(all, each);
    if (item.split >= splits) return;
    begin = origin + item.split * each * C::KEYS, rounds = min(each, all - int(item.split) * each);
    pages[0] = pages[1] = cache.page(begin);
    UNROLL for (int round = 0; round < C::STAGES - 1; round++) copy(round);
    UNROLL for (int q = 0; q < 2; q++) {
      const Half* from = at<const Half>(args.scratch) + index(q);
      UNROLL for (int i = 0; i < 2 * STEPS; i++) word(queries[i / 2], i % 2 * 2 + q) = *(const u32*)(from + 8 * i);
      if (RELATIVE) relative[q] = RelativeBias<C>::query(args, row(q), head(q));
    }

    score(enter(0).keys);
    softmax<false>(0);
    ROLLED for (int round = 1; round < rounds; round++) {
      Stage& stage = enter(round);
      score(stage.keys), weigh(stage.values);
      softmax<true>(round);
    }
    weigh(enter(rounds).values);
    if constexpr (C::WGMMA) Warpgroup::await<0>(), Warpgroup::pin(sums);
    total[0] = lane_sum<4>(total[0]), total[1] = lane_sum<4>(total[1]);
    normalize();
    if (splits > 1 && !merge_splits(splits)) return;

    UNROLL for (int q = 0; q < 2; q++) {
      const float* gates = AttendedHead<C>::gates(args, row(q), head(q)) + offset + 2 * member();
      const float kept = C::SINKS ? sink_factor(load_sink<C>(args, row(q), head(q)), largest[q]) : 1;
      UNROLL for (int tile = 0; tile < 2 * VALUE_STEPS; tile++) {
        const float2 gate = C::GATED ? __ldcg((const float2*)(gates + 8 * tile)) : float2{};
        sums[tile][2 * q] *= C::GATED ? kept * Sigmoid::of(gate.x) : kept;
        sums[tile][2 * q + 1] *= C::GATED ? kept * Sigmoid::of(gate.y) : kept;
      }
      if (first_query + quad() + 8 * q >= item.rows * GROUP) continue;
      auto* output = at<typename C::Output>(args.output) + index(q) + offset;
      UNROLL for (int tile = 0; tile < 2 * VALUE_STEPS; tile++)
        store2(output + 8 * tile, sums[tile][2 * q], sums[tile][2 * q + 1]);
    }
  }
};

// Blocks take tasks from a counter, which the last one's last try brings back to zero.
template <class C> INLINE void flash_prefill(const AttendArgs& args) {
  auto& memory = swizzled_shared<typename FlashPrefill<C>::Shared, C::SHARED_BYTES, C::WGMMA>();
  const u32 tasks = planned_items(args.plan) * FlashPrefill<C>::UNITS;
  ROLLED while (true) {
    if (thread() == 0) memory.task = atomicInc(at<u32>(args.counters) + COUNTERS - 1, tasks + gridDim.x - 1);
    __syncthreads();
    const u32 task = uniform(memory.task);
    if (task >= tasks) return;
    FlashPrefill<C>(args, memory, task).run();
    __syncthreads();
  }
}
