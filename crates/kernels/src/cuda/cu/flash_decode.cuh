// Flash decoding: attention with blocks of its own for each row, as one kernel. It takes steps of a few rows, rows
// that have a sequence to themselves, and sparse attention, where no two rows see the same positions.
//
// A unit is a row and up to eight query heads of one KV head, so that keys and values are read once for all eight.
// The live context is split among blocks, and a team of warps takes 16 positions at a time,
// straight from memory into `mma`'s registers. A team has a warp for each 128 elements of a head, and these add up
// their scores in shared memory. The scores come out with a head in each quad, which is just how the product with the
// transposed values wants them. Teams' results meet in shared memory. Splits' results meet in scratch memory, where
// the block that arrives last merges them, always in the same order.
//
// With TILE_ROWS of 2, two rows of one sequence share the keys and values that are read. Each gets the arithmetic that
// it has alone. Their sums leave registers for only the keys or the values at a time.

template <int WORDS> INLINE auto vector_of() {
  if constexpr (WORDS == 4) return uint4{};
  else return uint2{};
}

template <class C> struct FlashDecode {
  static constexpr int GROUP = C::HEADS / C::KV_HEADS, PACKS = ceil_div(GROUP, PACK_HEADS), UNITS = C::KV_HEADS * PACKS;
  static constexpr int PARTS = ceil_div(C::HEAD_DIM, PART_DIM), DIM = C::HEAD_DIM / PARTS, TEAMS = C::WARPS / PARTS;
  static constexpr int KEY_LOADS = DIM / 32, WORDS = DIM / 16, VECTOR = WORDS % 4 ? 2 : 4;
  using Vector = decltype(vector_of<VECTOR>());
  static constexpr int RESULTS = PACK_HEADS * DIM / 2, STRIDE = TEAMS * 16;
  static constexpr int TILE = C::TILE_ROWS, QUERIES = TILE * PACK_HEADS, PREPARERS = QUERIES + (C::STORES ? 2 : 0);
  static constexpr bool RELATIVE = C::RELATIVE_DIM > 0;
  static_assert(!RELATIVE || TILE == 1, "two rows are at different distances from a key");
  static_assert(C::WARPS >= PREPARERS && RESULTS <= C::WARPS * 32, "a warp for each head, a thread for each result");

  struct Shared {
    float4 sums[C::WARPS][WORDS][32];
    float4 scores[PARTS > 1 ? 2 * C::WARPS * 32 : 1];  // in two halves, used in turn
    Half heads[PREPARERS][C::HEAD_DIM + 32];           // the queries, then the new key and value
    float2 softmax[TEAMS][PACK_HEADS];                 // the largest score, and the sum of weights
    // The loop leaves these no registers, and in the megakernel a spill would cost a trip to L2.
    int end, teams, splits;
    bool last;
  };

  // What a tile's rows see, numbered from `low` to `last`. Unless attention is sparse, these are positions.
  struct Seen {
    const int* groups;
    int low, last, grouped, skipped;

    INLINE Seen(const AttendArgs& args, int row, int rows, int position)
        : low(Cache<C>::first_seen(position)), last(position + rows - 1) {
      if constexpr (C::TOP > 0) {
        const int whole = (position + 1) / C::GROUP_LEN * C::GROUP_LEN;
        groups = at<const int>(args.groups) + u64(row) * C::TOP;
        grouped = min(whole, C::TOP * C::GROUP_LEN), skipped = whole - grouped, last -= skipped;
      }
    }
    INLINE int position(u32 index) const {
      return index < grouped ? __ldcg(groups + index / C::GROUP_LEN) * C::GROUP_LEN + index % C::GROUP_LEN
                             : index + skipped;
    }
  };

  const AttendArgs& args;
  Shared& memory;
  const int me = warp(), team = me / PARTS, offset = me % PARTS * DIM;
  Packed<C, uint4> keys[2][KEY_LOADS] = {};
  Packed<C, Vector> values[4][WORDS / VECTOR] = {};
  float4 distances[2] = {};
  struct { float sums[WORDS][4] = {}, largest = LOWEST, total = 0; } running[TILE];

  INLINE FlashDecode(const AttendArgs& args) : args(args), memory(shared<Shared, C::SHARED_BYTES>()) {}

  // Which of the 16 positions this lane reads, and the first of the two elements in a quad's `index`-th word.
  static INLINE int key_position(int i) { return 8 * i + quad(); }
  static INLINE int value_position(int i) { return 8 * (i / 2) + 2 * member() + i % 2; }
  static INLINE int element(int index, int of_quad) {
    return 2 * ((index / VECTOR * 8 + of_quad) * VECTOR + index % VECTOR);
  }

  template <bool SHARED> INLINE void read_key(int i, Entry<C> entry, bool present) {
    UNROLL for (int c = 0; c < KEY_LOADS; c++)
      keys[i][c] = entry.template load<uint4, SHARED>(offset + 8 * (4 * c + member()), present);
  }
  template <bool SHARED> INLINE void read_value(int i, Entry<C> entry, bool present) {
    UNROLL for (int w = 0; w < WORDS; w += VECTOR)
      values[i][w / VECTOR] = entry.template load<Vector, SHARED>(offset + element(w, quad()), present);
  }

  // Where a warp that prepares the new key or value leaves it.
  INLINE Entry<C> new_entry(int index) const {
    return {(u8*)memory.heads[index], (u16*)((u8*)memory.heads[index] + C::HEAD_DIM)};
  }

  // Of the 16 from `first`, which is at `page`, those that are seen and in the cache. The others are zeros, whatever
  // the page holds.
  template <Role ROLE> INLINE void load(const Cache<C>& cache, const Seen& seen, int first, Entry<C> page) {
    auto stored = [&](int at) { return first + at < seen.last + !C::STORES && (!C::WINDOW || first + at >= seen.low); };
    auto key = [&](int at) {
      if constexpr (C::TOP > 0) return cache.key(stored(at) ? seen.position(first + at) : 0);
      else return page + at;
    };
    UNROLL for (int i = 0; i < (ROLE == KEY ? 2 : 0); i++)
      read_key<false>(i, key(key_position(i)), stored(key_position(i)));
    UNROLL for (int i = 0; i < (ROLE == VALUE ? 4 : 0); i++)
      read_value<false>(i, key(value_position(i)) + Cache<C>::SPAN, stored(value_position(i)));
  }

  // The row's own key and value come from shared memory, so that no load waits for their store.
  INLINE void insert_new(int at) {
    UNROLL for (int i = 0; i < 2; i++)
      if (key_position(i) == at) read_key<true>(i, new_entry(QUERIES), true);
    UNROLL for (int i = 0; i < 4; i++)
      if (value_position(i) == at) read_value<true>(i, new_entry(QUERIES + 1), true);
  }

  INLINE float4 add_parts(float4 own, int half) const {
    if (PARTS == 1) return own;
    float4* parts = memory.scores + (half * C::WARPS + team * PARTS) * 32 + lane();
    parts[me % PARTS * 32] = own;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(32 * PARTS) : "memory");
    float4 sum = parts[0];
    UNROLL for (int part = 1; part < PARTS; part++) sum = sum + parts[32 * part];
    return sum;
  }

  INLINE void score(float (&scores)[2][4]) const {
    UNROLL for (int c = 0; c < KEY_LOADS; c++) {
      uint4 queries[2] = {};
      UNROLL for (int r = 0; r < TILE; r++)
        queries[r] = ((const uint4*)(memory.heads[r * PACK_HEADS + quad()] + offset))[4 * c + member()];
      UNROLL for (int i = 0; i < 2; i++) {
        const uint4 key = keys[i][c].halves();
        mma(scores[i], queries[0].x, queries[1].x, queries[0].y, queries[1].y, key.x, key.y);
        mma(scores[i], queries[0].z, queries[1].z, queries[0].w, queries[1].w, key.z, key.w);
      }
    }
  }

  // Of the 16 positions, the row sees those from `low` up to `end`. Gives its weights on their values, as halves.
  INLINE uint2 softmax(int r, float4 scores, int low, int end) {
    float &largest = running[r].largest, &total = running[r].total;
    float weights[4] = {scores.x, scores.y, scores.z, scores.w}, top = largest;
    UNROLL for (int i = 0; i < 4; i++) {
      if (value_position(i) >= end || (C::WINDOW && value_position(i) < low)) weights[i] = LOWEST;
      top = fmaxf(top, weights[i]);
    }
    top = lane_max<4>(top);
    const float fade = exp2_fast(largest - top);
    largest = top, total *= fade;
    UNROLL for (int i = 0; i < 4; i++) total += weights[i] = exp2_fast(weights[i] - top);
    const float fades[2] = {__shfl_sync(ALL_LANES, fade, 8 * member()), __shfl_sync(ALL_LANES, fade, 8 * member() + 4)};
    UNROLL for (int i = 0; i < 4 * WORDS; i++) running[r].sums[i / 4][i % 4] *= fades[i % 2];
    return {pack(weights[0], weights[1]), pack(weights[2], weights[3])};
  }

  INLINE void weigh(const uint2 (&weights)[TILE]) {
    UNROLL for (int w = 0; w < WORDS; w++) {
      u32 v[4];
      UNROLL for (int i = 0; i < 4; i++) v[i] = word(values[i][w / VECTOR].halves(), w % VECTOR);
      UNROLL for (int r = 0; r < TILE; r++) {
        mma(running[r].sums[w], __byte_perm(v[0], v[1], 0x5410), __byte_perm(v[0], v[1], 0x7632),
            __byte_perm(v[2], v[3], 0x5410), __byte_perm(v[2], v[3], 0x7632), weights[r].x, weights[r].y);
      }
    }
  }

  INLINE void publish(int r) {
    const auto& sums = running[r].sums;
    const int me = warp(), team = me / PARTS;
    UNROLL for (int w = 0; w < WORDS; w++)
      memory.sums[me][w][lane()] = {sums[w][0], sums[w][2], sums[w][1], sums[w][3]};
    const float total = lane_sum<4>(running[r].total);
    if (member() == 0 && offset == 0) memory.softmax[team][quad()] = {running[r].largest, total};
  }

  // From here on, a thread has two neighbouring elements of each part of one head.
  struct Result { float a, b, log_total; };
  static INLINE int result_head() { return thread() % PACK_HEADS; }
  static INLINE int result_element(int part) { return part * DIM + element(thread() / 64, thread() / 8 % 8); }

  INLINE Result merge_teams(int teams, int part) const {
    float top = LOWEST, a = 0, b = 0, sum = 0;
    _Pragma("unroll 4") for (int t = 0; t < teams; t++) top = fmaxf(top, memory.softmax[t][result_head()].x);
    _Pragma("unroll 4") for (int t = 0; t < teams; t++) {
      const float2 softmax = memory.softmax[t][result_head()];
      const float2 pair = ((const float2*)memory.sums[t * PARTS + part])[thread()];
      const float weight = exp2_fast(softmax.x - top);
      add_product(a, weight, pair.x), add_product(b, weight, pair.y), add_product(sum, weight, softmax.y);
    }
    return {__fdividef(a, sum), __fdividef(b, sum), top + __log2f(sum)};
  }

  static INLINE Result merge_splits(const SplitResult* results, int splits) {
    constexpr int AT_ONCE = 33, APART = sizeof(SplitResult) / 4;
    float top = LOWEST, a = 0, b = 0, sum = 0;
    const float* log_totals = &results->log_totals[result_head()];
    const u32* parts = &results->pairs[thread()];
    ROLLED for (; splits > 0; splits -= AT_ONCE, log_totals += AT_ONCE * APART, parts += AT_ONCE * APART) {
      u32 pairs[AT_ONCE];
      float logs[AT_ONCE], higher = top;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        logs[i] = i < splits ? __ldcg(log_totals + i * APART) : LOWEST;
        pairs[i] = i < splits ? __ldcg(parts + i * APART) : 0;
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++) higher = fmaxf(higher, logs[i]);
      const float fade = exp2_fast(top - higher);
      top = higher, a *= fade, b *= fade, sum *= fade;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const float weight = exp2_fast(logs[i] - top);
        const float2 part = unpack(pairs[i]);
        add_product(a, weight, part.x), add_product(b, weight, part.y), sum += weight;
      }
    }
    return {__fdividef(a, sum), __fdividef(b, sum), top + __log2f(sum)};
  }

  // `partial` is the place of the unit's first split among those in scratch memory. A second row's follow all units'.
  template <class Turn>
  INLINE void run(int row, int rows, int unit, int split, int most_splits, int partial, Turn& turn) {
    const int kv_head = unit / PACKS, in_group = unit % PACKS * PACK_HEADS;
    const int heads = min(GROUP - in_group, PACK_HEADS), first_head = kv_head * GROUP + in_group;
    const int position = __ldcg(&slots(args.step)[row].position), sequence = __ldcg(&slots(args.step)[row].sequence);
    const Role role = me < QUERIES ? QUERY : me == QUERIES ? KEY : VALUE;
    AttendedHead<C> head(args, role);
    const int index = role == QUERY ? first_head + min(me % PACK_HEADS, heads - 1) : kv_head;
    const int in_tile = min(me / PACK_HEADS, rows - 1);
    if (me < PREPARERS) head.load_constants();
    if (me < PREPARERS && !Turn::EARLY) head.load(row + in_tile, index);
    const int own_head = first_head + min(result_head(), heads - 1);
    float sinks[TILE] = {C::SINKS && !C::ROW_SINKS ? load_sink<C>(args, row, own_head) : 0};

    const Seen seen(args, row, rows, position);
    const int origin = seen.low / 16 * 16, reach = seen.last - origin;
    const int span = max(ceil_div(reach / 16 + 1, most_splits) * 16, C::LEAST_SPAN), splits = reach / span + 1;
    if (split >= splits) return;
    const int begin = origin + split * span;
    int end = min(begin + span, seen.last + 1);
    if (thread() == 0) memory.end = end, memory.teams = min(ceil_div(end - begin, 16), TEAMS), memory.splits = splits;
    const Cache<C> cache(args, sequence, kv_head);
    int first = begin + 16 * team;
    const Entry<C> own = cache.key(position);  // asked for now, to hide the page table's latency
    Entry<C> page = {};
    u32 coming = TILE > 1 ? cache.page(min(first, end - 1)) : 0;
    auto request = [&] {
      if (C::TOP == 0) page = TILE > 1 ? cache.key(first, coming) : cache.key(first);
      if (TILE > 1) coming = cache.page(min(first + STRIDE, end - 1));
      load<KEY>(cache, seen, first, page);
      if (TILE == 1) load<VALUE>(cache, seen, first, page);
      UNROLL for (int i = 0; i < (RELATIVE ? 2 : 0); i++)
        distances[i] = RelativeBias<C>::vector(args, position - first - key_position(i));
    };
    // Unless this stage stores the row's own, another has, which may not have ended yet.
    if (C::STORES && first < end) request();

    turn.wait();
    if (me < PREPARERS && Turn::EARLY) head.load(row + in_tile, index);
    if (!C::STORES && first < end) request();
    // One warp of a team adds the bias.
    const uint2 relative =
        RELATIVE && offset == 0 ? RelativeBias<C>::query(args, row, first_head + min(quad(), heads - 1)) : uint2{};
    if (me < PREPARERS) {
      head.finish(position + in_tile);
      if (role == QUERY) head.store(memory.heads[me]);
      else head.keep(own + (role == VALUE ? Cache<C>::SPAN : 0), split == splits - 1 && in_group == 0,
          new_entry(me), (float*)memory.sums[me]);
    }
    __syncthreads();

    end = memory.end;
    if (first < end) {
      for (int half = 0;; half ^= TILE % 2) {
        if (C::STORES && position < first + 16) insert_new(position - first);
        float scores[2][4] = {};
        UNROLL for (int i = 0; i < (RELATIVE ? 2 : 0); i++) {
          const uint2 vector = RelativeBias<C>::halves(distances[i]);
          mma(scores[i], relative.x, 0, relative.y, 0, vector.x, vector.y);
        }
        score(scores);
        uint2 weights[TILE];
        UNROLL for (int r = 0; r < TILE; r++) {
          const float4 own_part = {scores[0][2 * r], scores[0][2 * r + 1], scores[1][2 * r], scores[1][2 * r + 1]};
          const int low = r == 0 ? seen.low : Cache<C>::first_seen(position + rows - 1);
          weights[r] = softmax(r, add_parts(own_part, half + r), low - first,
              (r + 1 < TILE ? min(end, position + 1) : end) - first);
        }
        if (TILE > 1) {
          // A loop of one round. Otherwise ptxas puts half of the loads after the first products, and waits twice.
          int once = 0;
          ROLLED do load<VALUE>(cache, seen, first, page);
          while ((once += 1 << 24) < end);
        }
        weigh(weights);
        if ((first += STRIDE) >= end) break;
        request();
      }
      publish(0);
    }

    const bool holds_result = thread() < RESULTS;
    float2 gates[TILE][PARTS] = {};
    Result results[TILE][PARTS] = {};
    auto each_result = [&](auto use) {
      UNROLL for (int i = 0; i < TILE * PARTS; i++)
        if (holds_result && i / PARTS < rows) use(i / PARTS, i % PARTS);
    };
    UNROLL for (int r = 0; r < TILE; r++) {
      if (r > 0) __syncthreads(), publish(r);
      if (C::GATED && r + 1 == TILE) each_result([&](int r, int part) {
        const float* gate = AttendedHead<C>::gates(args, row + r, own_head);
        gates[r][part] = __ldcg((const float2*)(gate + result_element(part)));
      });
      if (C::ROW_SINKS && r < rows) sinks[r] = load_sink<C>(args, row + r, own_head);
      __syncthreads();
      UNROLL for (int part = 0; part < PARTS; part++)
        if (holds_result) results[r][part] = merge_teams(memory.teams, part);
    }
    if (const int splits = memory.splits; splits > 1) {
      auto all = [&](int r, int part) {
        return at<SplitResult>(args.partials) + partial * PARTS + (r * UNITS * PARTS + part) * most_splits;
      };
      each_result([&](int r, int part) {
        SplitResult& to = all(r, part)[split];
        to.pairs[thread()] = pack(results[r][part].a, results[r][part].b);
        if (thread() < PACK_HEADS) to.log_totals[thread()] = results[r][part].log_total;
      });
      if (!arrives_last(args.counters + 4 * partial, splits, memory.last)) return;
      each_result([&](int r, int part) { results[r][part] = merge_splits(all(r, part), splits); });
    }
    if (result_head() >= heads) return;
    each_result([&](int r, int part) {
      auto* output = at<typename C::Output>(args.output) + (u64(row + r) * C::HEADS + own_head) * C::HEAD_DIM;
      Result result = results[r][part];
      const float kept = C::SINKS ? sink_factor(sinks[C::ROW_SINKS ? r : 0], result.log_total) : 1;
      if (C::GATED) result.a *= Sigmoid::of(gates[r][part].x), result.b *= Sigmoid::of(gates[r][part].y);
      store2(output + result_element(part), result.a * kept, result.b * kept);
    });
  }
};

template <class C, class Turn = Launched> INLINE void flash_decode(const AttendArgs& args, Turn turn = {}) {
  constexpr u32 UNITS = FlashDecode<C>::UNITS;
  const u32 first = idle_first<Turn>();
  if constexpr (C::ROWS == 0) {
    ROLLED for (u32 task = first; task < planned_items(args.plan) * UNITS; task += C::BLOCKS) {
      const AttentionItem item = planned_item(args.plan, task / UNITS);
      const u32 unit = task % UNITS, partial = item.partial * UNITS + unit * item.splits;
      FlashDecode<C>(args).run(item.row, 1, unit, item.split, item.splits, partial, turn);
      __syncthreads();
    }
  } else {
    // Each of a few rows is split as it would be alone, so that its result has the same bits. Rows of one sequence
    // read a split at the same time, and share it in L2.
    constexpr u32 MOST_SPLITS = C::BLOCKS > UNITS ? C::BLOCKS / UNITS : 1;
    const u32 rows = C::ROWS == 1 ? 1 : row_count<false>(args.step);
    // A bit for each row that opens a tile.
    u32 splits = MOST_SPLITS, tiles = (1 << rows) - 1;
    if constexpr (C::ROWS > 1) {
      const StepSlot* slot = slots(args.step) + min(lane(), rows - 1);
      const u32 position = __ldcg(&slot->position), low = Cache<C>::first_seen(position);
      splits = min(splits, __reduce_max_sync(ALL_LANES, position - low / 16 * 16) / C::LEAST_SPAN + 1);
      if constexpr (C::TILE_ROWS > 1) {
        // Rows are split alike if what they see begins and ends in the same sixteens.
        const u32 alike = __match_any_sync(ALL_LANES, u64(__ldcg(&slot->sequence)) << 32 | position / 16 + low / 16);
        tiles &= __ballot_sync(ALL_LANES, (lane() + 1 - __ffs(alike)) % 2 == 0);
      }
    }
    const u32 units = __popc(tiles) * UNITS;
    ROLLED for (u32 task = first; task < units * splits; task += C::BLOCKS) {
      const u32 tile = C::ROWS == 1 ? 0 : task % units / UNITS, unit = task % UNITS;
      const u32 row = C::TILE_ROWS > 1 ? __fns(tiles, 0, tile + 1) : tile;
      const bool is_pair = C::TILE_ROWS > 1 && row + 1 < rows && (tiles >> row + 1) % 2 == 0;
      FlashDecode<C>(args).run(row, 1 + is_pair, unit, task / units, MOST_SPLITS, (row * UNITS + unit) * MOST_SPLITS,
          turn);
      if (C::ROWS == 1 && UNITS <= C::BLOCKS) break;
      __syncthreads();
    }
  }
  // Or the megakernel's note of having waited would be spilled here, and then cost every stage a trip to L2.
  turn.wait();
}
