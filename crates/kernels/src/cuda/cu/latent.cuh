// Latent attention (MLA). Every head reads the same entry of a position: its latent, which is also its value, and then
// its key. A page holds a row for each position and, if QUANTIZED, after them their scales, as in kv_cache.cuh.
//
// A layer with a WINDOW has a ring for each sequence instead, and a key may have no elements. If it GATHERS, each row
// has a list of the entries that it sees, and a tile of its own.
//
// A task is a tile of QUERIES queries, from one row or several, and one split of the context. KEYS entries pass through
// shared memory at a time. A group of warps has 16 of the queries, and each of its SLICES warps has every SLICES-th
// step of 16 elements: of the queries, whose partial scores the group adds up, and of the results.
//
// One KV head makes for many splits with wide results, which a single block would take long to merge. So a second
// kernel does that, with all blocks.

template <class C> struct LatentCache {
  struct Value : C { static constexpr int HEAD_DIM = C::VALUE_DIM, TURNED = 0; };
  struct Whole : C { static constexpr int HEAD_DIM = C::VALUE_DIM + C::HEAD_DIM; };
  using Row = Entry<Whole>;

  // A ring has its sequence's number.
  static INLINE u32 page(const AttendArgs& args, u32 sequence, u32 position) {
    if (C::WINDOW) return sequence;
    return __ldcg(at<const u32>(args.pages) + sequence * args.pages_per_sequence + position / PAGE_TOKENS);
  }
  static INLINE Row entry(const AttendArgs& args, u64 page, u32 position) {
    if (C::WINDOW) return Row{at<u8>(args.cache + page * args.state_bytes), nullptr} + position % C::RING;
    u8* start = at<u8>(args.cache) + page * (PAGE_TOKENS * (Row::BYTES + (C::QUANTIZED ? 2 * Row::BLOCKS : 0)));
    return Row{start, (u16*)(start + PAGE_TOKENS * Row::BYTES)} + position % PAGE_TOKENS;
  }
  // Where a row of the step has its entry while it WAITS for the ring.
  static INLINE Row fresh(const AttendArgs& args, int row) { return Row{at<u8>(args.fresh), nullptr} + row; }
  static INLINE Half* compressed(const AttendArgs& args, u32 sequence, u32 group) {
    return group_key<Half, C::VALUE_DIM, C::GROUP_LEN>(args, args.compressed_cache, sequence, group);
  }

  // A warp that stores a row's key or its value, in three steps, so that other work can go between them.
  struct Storer {
    const AttendArgs& args;
    const int row;
    const bool is_key;
    u32 position = 0, own_page = 0;
    AttendedHead<C> key = {args, KEY};
    AttendedHead<Value> value = {args, VALUE};

    INLINE Storer(const AttendArgs& args, int row, bool is_key) : args(args), row(row), is_key(is_key) {}
    // This touches no edge.
    INLINE void locate() {
      position = __ldcg(&slots(args.step)[row].position);
      own_page = page(args, __ldcg(&slots(args.step)[row].sequence), position);
      is_key ? key.load_constants() : value.load_constants();
    }
    INLINE void load() { is_key ? key.load(row, 0) : value.load(row, 0); }
    // Into `copy` too, unless that is null. `staging` is the warp's own, with room for either.
    INLINE void store(Row copy, float* staging) {
      const Row to = C::WAITS ? fresh(args, row) : entry(args, own_page, position);
      auto keep = [&](auto& head, int skipped) {
        const int bytes = skipped * Entry<Value>::BYTES, blocks = skipped * Entry<Value>::BLOCKS;
        head.finish(position);
        head.keep({to.elements + bytes, to.scales + blocks}, true,
                  {copy.elements ? copy.elements + bytes : nullptr, copy.scales + blocks}, staging);
      };
      is_key ? keep(key, 1) : keep(value, 0);
    }
  };
};

// Comes before attention that does not store. Rows that have waited for a ring go there AFTERWARDS, unless their run
// goes on for a whole window more.
template <class C, class Turn = Launched> INLINE void store_latents(const AttendArgs& args, Turn turn = {}) {
  if (Turn::RESIDENT) turn.wait();
  const int task = blockIdx.x * C::WARPS + warp(), row = task / 2;
  float* staging = shared<float[C::WARPS][LatentCache<C>::Whole::HEAD_DIM], C::SHARED_BYTES>()[warp()];
  const int rows = row_count<false>(args.step);
  if (row >= rows) return;
  const StepSlot* slot = slots(args.step) + row;
  if (C::AFTERWARDS && row + C::WINDOW < rows && __ldcg(&slot[C::WINDOW].sequence) == __ldcg(&slot->sequence)) return;
  if (C::HEAD_DIM == 0 && task % 2) {
    const u32 position = __ldcg(&slot->position);
    if (!C::COMPRESSED || C::AFTERWARDS || (position + 1) % C::GROUP_LEN) return;
    Head<typename LatentCache<C>::Value> key;
    key.load(at<const float>(args.compressed) + u64(row) * C::VALUE_DIM);
    return key.store(LatentCache<C>::compressed(args, __ldcg(&slot->sequence), position / C::GROUP_LEN));
  }
  typename LatentCache<C>::Storer storer(args, row, task % 2);
  storer.locate(), storer.load(), storer.store({}, staging);
}

// What a row sees if attention GATHERS: the entries of its groups, and then its last positions. The groups are the TOP
// that an indexer chose, or all. Each is one COMPRESSED entry, or else its positions.
template <class C> struct EntryList {
  using Cache = LatentCache<C>;
  const int position, whole = (position + 1) / C::GROUP_LEN;
  const int groups = C::TOP ? min(whole, C::TOP) : C::COMPRESSED ? whole : 0;
  const int grouped = C::COMPRESSED ? groups : groups * C::GROUP_LEN;
  const int first = C::WINDOW ? max(position + 1 - C::WINDOW, 0) : whole * C::GROUP_LEN;

  // The index of a row's last entry, whether or not it has a list.
  static INLINE int last(int position) {
    const EntryList list{position};
    return C::GATHERS ? list.grouped + position - list.first : position;
  }

  INLINE typename Cache::Row entry(const AttendArgs& args, int row, u32 sequence, int index) const {
    int seen = first + index - grouped;
    if (index < grouped) {
      const u32 nth = C::COMPRESSED ? index : index / C::GROUP_LEN;
      const u32 group = C::TOP ? __ldcg(at<const u32>(args.groups) + u64(row) * C::TOP + nth) : nth;
      if (C::COMPRESSED) return {(u8*)Cache::compressed(args, sequence, group), nullptr};
      seen = group * C::GROUP_LEN + index % C::GROUP_LEN;
    }
    const int earlier = row - (position - seen);
    if (C::WAITS && earlier >= 0 && __ldcg(&slots(args.step)[earlier].sequence) == sequence)
      return Cache::fresh(args, earlier);
    return Cache::entry(args, Cache::page(args, sequence, seen), seen);
  }
};

template <class C> struct LatentTask {
  static constexpr int UNITS = ceil_div(C::HEADS, C::QUERIES);
  // A split's weighted means, and the base-2 logarithms of its sums of weights.
  struct Partial { Half means[C::QUERIES][C::VALUE_DIM]; float log_totals[C::QUERIES]; };

  const AttendArgs& args;
  const AttentionItem item;
  // The tile has so many tasks, which may be fewer than its item allows splits.
  const u32 unit, tasks;
  const int start = __ldcg(&slots(args.step)[item.row].position), last = EntryList<C>::last(start + item.rows - 1);
  const int queries = min(int(item.rows * C::HEADS - unit * C::QUERIES), C::QUERIES);
  // The rounds of all splits, and of each.
  const int all = last / C::KEYS + 1, each = ceil_div(all, item.splits), splits = ceil_div(all, each);

  INLINE Partial& partial(u32 split) const {
    return at<Partial>(args.partials)[item.partial * UNITS + unit * item.splits + split];
  }
  // Among all heads of all rows of the step.
  INLINE u64 index(int query) const { return item.row * C::HEADS + unit * C::QUERIES + query; }

  // Those of this block.
  template <class Turn, class Visit> static INLINE void visit_all(const AttendArgs& args, Visit visit) {
    const u32 first = idle_first<Turn>();
    if constexpr (C::ROWS == 0) {
      ROLLED for (u32 task = first; task < planned_items(args.plan) * UNITS; task += gridDim.x) {
        const AttentionItem item = planned_item(args.plan, task / UNITS);
        visit(LatentTask{args, item, task % UNITS, item.splits});
      }
    } else {
      // Each of a few rows is split as it would be alone, so that its result has the same bits.
      constexpr u32 MOST_SPLITS = C::BLOCKS > UNITS ? C::BLOCKS / UNITS : 1;
      const u32 rows = C::ROWS == 1 ? 1 : row_count<false>(args.step);
      u32 tasks = C::GRID > UNITS ? C::GRID / UNITS : 1;
      if constexpr (C::ROWS > 1) {
        const u32 deepest = uniform(EntryList<C>::last(__ldcg(&slots(args.step)[min(lane(), rows - 1)].position)));
        tasks = min(tasks, max(deepest / C::KEYS + 1, tasks / rows));
      }
      ROLLED for (u32 task = first; task < rows * UNITS * tasks; task += gridDim.x) {
        const u32 row = task / UNITS % rows, split = task / UNITS / rows;
        visit(LatentTask{args, {row, 1, row, split, MOST_SPLITS, row * MOST_SPLITS}, task % UNITS, tasks});
      }
    }
  }
};

template <class C> struct LatentAttention {
  using Cache = LatentCache<C>;
  static constexpr int WIDTH = Cache::Whole::HEAD_DIM, STEPS = WIDTH / 16, VALUE_STEPS = C::VALUE_DIM / 16;
  static constexpr int SLICES = C::WARPS * 16 / C::QUERIES, SCORES = C::KEYS / 2, THREADS = C::WARPS * 32;
  static constexpr int OWN_STEPS = ceil_div(STEPS, SLICES), OWN_VALUES = ceil_div(VALUE_STEPS, SLICES);
  using Rows = Swizzled<C::KEYS>;
  struct Shared {
    Rows stages[C::STAGES][ceil_div(WIDTH, 64)];
    union { float scores[C::WARPS][SCORES][32], staging[2][WIDTH]; };
    alignas(16) Half own[WIDTH];  // the row's entry, if this stage stores it
  };

  const LatentTask<C>& task;
  const AttendArgs& args = task.args;
  Shared& memory = shared<Shared, C::SHARED_BYTES>();
  const u32 me = warp(), slice = me % SLICES, sequence = __ldcg(&slots(args.step)[task.item.row].sequence);
  const int first_query = me / SLICES * 16, begin = task.item.split * task.each * C::KEYS;
  const int rounds = min(task.each, task.all - int(task.item.split) * task.each);
  u32 page;  // of the next entries to be copied
  typename Cache::Row listed;  // or, of those, the one with this lane's number
  uint4 queries[OWN_STEPS];
  float sums[2 * OWN_VALUES][4] = {}, largest[2] = {LOWEST, LOWEST}, total[2] = {};

  INLINE LatentAttention(const LatentTask<C>& task) : task(task) {}

  INLINE u32 step(int i) const { return i * SLICES + slice; }
  INLINE bool is_below(int i, int steps) const { return (i + 1) * SLICES <= steps || step(i) < steps; }
  // A query past the tile's end repeats the last one, and its result is dropped.
  INLINE int query(int q) const { return min(first_query + quad() + 8 * q, task.queries - 1); }
  INLINE int position(int q) const { return task.start + (task.unit * C::QUERIES + query(q)) / C::HEADS; }
  INLINE int last_seen(int q) const { return C::GATHERS ? task.last : position(q); }

  INLINE void locate(int first) {
    if (C::GATHERS)
      listed = EntryList<C>{task.start}.entry(args, task.item.row, sequence, min(first + lane(), task.last));
    else page = Cache::page(args, sequence, first);
  }
  INLINE typename Cache::Row listed_by(u32 row) const {
    auto of = [&](auto* own) { return (decltype(own))__shfl_sync(ALL_LANES, u64(own), row); };
    return {of(listed.elements), C::QUANTIZED ? of(listed.scales) : nullptr};
  }

  // Rounds come in order. Positions that are not yet stored become zeros, whatever the page holds.
  INLINE void copy(int round) {
    constexpr int PER_ROW = WIDTH / 8, COPIES = ceil_div(C::KEYS * PER_ROW, THREADS);
    const int first = begin + round * C::KEYS;
    if (round < rounds) {
      Rows* to = memory.stages[u32(round) % C::STAGES];
      const typename Cache::Row from = C::GATHERS ? listed : Cache::entry(args, page, first);
      const u32 own = thread();
      Packed<typename Cache::Whole, uint4> packed[COPIES];
      auto each_chunk = [&](auto use) {
        UNROLL for (int i = 0; i < COPIES; i++) {
          const u32 row = (i * THREADS + own) / PER_ROW, chunk = (i * THREADS + own) % PER_ROW;
          const bool seen = first + row < task.last + !C::STORES;
          const typename Cache::Row gathered = C::GATHERS ? listed_by(row) : from;  // by all lanes together
          if (row < C::KEYS)
            use(i, C::GATHERS ? gathered : from + row, 8 * chunk, seen, to[chunk / 8].at(row, chunk % 8));
        }
      };
      each_chunk([&](int i, auto entry, int element, bool seen, uint4& place) {
        if (C::QUANTIZED) packed[i] = entry.template load<uint4>(element, seen);
        else copy_async(&place, entry.elements + 2 * element, seen);
      });
      if (C::QUANTIZED) each_chunk([&](int i, auto, int, bool, uint4& place) { place = packed[i].halves(); });
      locate(min(first + C::KEYS, task.last));
    }
    commit_copies();
  }

  // They take the scale of the scores, in base 2. A lane's two neighbours are a pair of the rotation.
  INLINE void load_queries() {
    UNROLL for (int q = 0; q < 2; q++) {
      const float* for_value = at<const float>(args.latent) + task.index(query(q)) * C::VALUE_DIM;
      const float* for_key = at<const float>(args.edges[QUERY]) + task.index(query(q)) * C::HEAD_DIM - C::VALUE_DIM;
      float2 pairs[2 * OWN_STEPS] = {};
      auto element = [&](int i) { return 16 * step(i / 2) + 8 * (i % 2) + 2 * member(); };
      UNROLL for (int i = 0; i < 2 * OWN_STEPS; i++) {
        if (is_below(i / 2, STEPS))
          pairs[i] = __ldcg((const float2*)((is_below(i / 2, VALUE_STEPS) ? for_value : for_key) + element(i)));
      }
      UNROLL for (int i = 0; i < 2 * OWN_STEPS; i++) {
        if (!is_below(i / 2, VALUE_STEPS) && is_below(i / 2, STEPS)) {
          const float frequency = __ldg(at<const float>(args.heads.frequencies) + (element(i) - C::VALUE_DIM) / 2);
          Head<C>::rotate(args.heads, position(q), frequency, pairs[i].x, pairs[i].y);
        }
        const float scale = args.scale * LOG2_E;
        word(queries[i / 2], i % 2 * 2 + q) = pack_saturating(pairs[i].x * scale, pairs[i].y * scale);
      }
    }
  }

  INLINE void add_sinks() {
    UNROLL for (int q = 0; q < 2; q++)
      largest[q] = load_sink<C>(args, 0, task.index(query(q)) % C::HEADS) * LOG2_E, total[q] = member() == 0;
  }

  // Each warp of the group adds up its share of the scores, and leaves them where the first has its own.
  INLINE void add_slices(float (&scores)[SCORES / 4][4]) const {
    auto meet = [&] { asm volatile("bar.sync %0, %1;" ::"r"(1 + me / SLICES), "n"(32 * SLICES) : "memory"); };
    auto* parts = memory.scores + (me - slice);
    const int own = lane();
    UNROLL for (int i = 0; i < SCORES; i++) parts[slice][i][own] = scores[i / 4][i % 4];
    meet();
    UNROLL for (int i = 0; i < SCORES; i += SLICES) {
      float sum = parts[0][i + slice][own];
      UNROLL for (int other = 1; other < SLICES; other++) sum += parts[other][i + slice][own];
      parts[0][i + slice][own] = sum;
    }
    meet();
    UNROLL for (int i = 0; i < SCORES; i++) scores[i / 4][i % 4] = parts[0][i][own];
  }

  INLINE void attend(Rows* entries, int first) {
    const u32 own = lane();
    float scores[SCORES / 4][4] = {};
    UNROLL for (int i = 0; i < OWN_STEPS; i++) {
      UNROLL for (int tile = 0; tile < C::KEYS / 16; tile++) {
        if (!is_below(i, STEPS)) continue;
        const uint4 &a = queries[i], key = load_matrices<false>(
            &entries[step(i) / 4].at(16 * tile + own / 16 * 8 + own % 8, step(i) % 4 * 2 + own / 8 % 2));
        mma(scores[2 * tile], a.x, a.y, a.z, a.w, key.x, key.y);
        mma(scores[2 * tile + 1], a.x, a.y, a.z, a.w, key.z, key.w);
      }
    }
    add_slices(scores);

    if (first + C::KEYS - 1 > (C::GATHERS ? task.last : task.start)) {
      UNROLL for (int i = 0; i < SCORES; i++)
        if (first + i / 4 * 8 + 2 * member() + i % 2 > last_seen(i % 4 / 2)) scores[i / 4][i % 4] = LOWEST;
    }
    float fades[2];
    running_softmax(scores, largest, total, fades);
    if (__any_sync(ALL_LANES, fades[0] != 1 || fades[1] != 1)) {
      UNROLL for (int i = 0; i < 8 * OWN_VALUES; i++) sums[i / 4][i % 4] *= fades[i % 4 / 2];
    }

    UNROLL for (int tile = 0; tile < C::KEYS / 16; tile++) {
      const uint4 a = as_operand(scores[2 * tile], scores[2 * tile + 1]);
      UNROLL for (int i = 0; i < OWN_VALUES; i++) {
        if (!is_below(i, VALUE_STEPS)) continue;
        const uint4 value =
            load_matrices<true>(&entries[step(i) / 4].at(16 * tile + own % 16, step(i) % 4 * 2 + own / 16));
        mma(sums[2 * i], a.x, a.y, a.z, a.w, value.x, value.y);
        mma(sums[2 * i + 1], a.x, a.y, a.z, a.w, value.z, value.w);
      }
    }
  }

  INLINE void finish(int q) {
    const float sum = lane_sum<4>(total[q]), scale = __fdividef(1, sum);
    if (first_query + quad() + 8 * q >= task.queries) return;
    auto store = [&](auto* means) {
      UNROLL for (int i = 0; i < 2 * OWN_VALUES; i++) {
        if (is_below(i / 2, VALUE_STEPS))
          store2(means + 16 * step(i / 2) + 8 * (i % 2) + 2 * member(), sums[i][2 * q] * scale,
                 sums[i][2 * q + 1] * scale);
      }
    };
    if (task.splits == 1) return store(at<typename C::Output>(args.output) + task.index(query(q)) * C::VALUE_DIM);
    auto& partial = task.partial(task.item.split);
    store(partial.means[query(q)]);
    if (slice == 0 && member() == 0) partial.log_totals[query(q)] = largest[q] + __log2f(sum);
  }

  INLINE typename Cache::Row own_entry() const { return {(u8*)memory.own, (u16*)((u8*)memory.own + WIDTH)}; }

  // The row's own entry comes from shared memory, so that no copy waits for its store.
  INLINE void insert_own(Rows* entries) const {
    const u32 chunk = thread();
    if (chunk < WIDTH / 8)
      entries[chunk / 8].at(task.last % C::KEYS, chunk % 8) =
          own_entry().template load<uint4, true>(8 * chunk).halves();
    __syncthreads();
  }

  template <class Turn> INLINE void run(Turn& turn) {
    if (!C::GATHERS) locate(begin);
    // Only the step's own entries have to wait. If this stage stores, those are in the last split.
    const bool stores = C::STORES && task.item.split + 1 == task.splits, works = first_query < task.queries;
    if (!C::STORES) turn.wait();
    if (C::GATHERS) locate(begin);
    UNROLL for (int round = 0; round < C::STAGES - 1; round++) copy(round);
    typename Cache::Storer storer(args, task.item.row, me == 0);
    if (stores && me < 2) storer.locate();
    turn.wait();

    if (stores && me < 2) storer.load();
    if (works) load_queries();
    if (C::SINKS && works && task.item.split == 0) add_sinks();
    if (stores && me < 2) storer.store(own_entry(), memory.staging[me]);
    ROLLED for (int round = 0; round < rounds; round++) {
      await_copies<C::STAGES - 2>();
      __syncthreads();
      copy(round + C::STAGES - 1);
      Rows* entries = memory.stages[u32(round) % C::STAGES];
      if (stores && round + 1 == rounds) insert_own(entries);
      if (works) attend(entries, begin + round * C::KEYS);
    }
    if (works) finish(0), finish(1);
    __syncthreads();
  }
};

template <class C, class Turn = Launched> INLINE void latent_attention(const AttendArgs& args, Turn turn = {}) {
  LatentTask<C>::template visit_all<Turn>(args, [&](const LatentTask<C>& task) {
    if (task.item.split < task.splits) LatentAttention<C>(task).run(turn);
  });
  turn.wait();
}

// A tile's tasks share out its results. A warp takes 32 elements of one, and each of its quads every eighth split.
template <class C, class Turn = Launched> INLINE void merge_latents(const AttendArgs& args, Turn turn = {}) {
  constexpr int PIECES = C::VALUE_DIM / 32, AT_ONCE = C::ROWS == 0 ? 2 : 6;
  LatentTask<C>::template visit_all<Turn>(args, [&](const LatentTask<C>& task) {
    const u32 pieces = task.splits > 1 ? task.queries * PIECES : 0;
    turn.wait();
    ROLLED for (u32 piece = warp() * task.tasks + task.item.split; piece < pieces; piece += C::WARPS * task.tasks) {
      const u32 query = piece / PIECES, element = piece % PIECES * 32 + 8 * member();
      float top = LOWEST, sums[9] = {};  // and last, that of the weights
      auto raise = [&](float higher) {
        const float fade = exp2_fast(top - higher);
        UNROLL for (float& sum : sums) sum *= fade;
        top = higher;
      };
      ROLLED for (int from = quad(); from < task.splits; from += 8 * AT_ONCE) {
        float logs[AT_ONCE], higher = top;
        uint4 means[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
          const auto& partial = task.partial(from + 8 * i);
          const bool exists = from + 8 * i < task.splits;
          logs[i] = exists ? __ldcg(&partial.log_totals[query]) : LOWEST;
          means[i] = exists ? __ldcg((const uint4*)&partial.means[query][element]) : uint4{};
        }
        UNROLL for (float log : logs) higher = fmaxf(higher, log);
        raise(higher);
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
          const float weight = exp2_fast(logs[i] - top);
          UNROLL for (int j = 0; j < 4; j++) {
            const float2 pair = unpack(word(means[i], j));
            add_product(sums[2 * j], weight, pair.x), add_product(sums[2 * j + 1], weight, pair.y);
          }
          sums[8] += weight;
        }
      }
      float highest = top;
      UNROLL for (int apart = 4; apart < 32; apart *= 2)
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, apart));
      raise(highest);
      UNROLL for (int i = 0; i < 27; i++) sums[i % 9] += __shfl_xor_sync(ALL_LANES, sums[i % 9], 4 << i / 9);
      if (quad() > 0) continue;
      auto* output = at<typename C::Output>(args.output) + task.index(query) * C::VALUE_DIM + element;
      UNROLL for (int i = 0; i < 8; i += 4)
        store4(output + i, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]} * __fdividef(1, sums[8]));
    }
  });
  turn.wait();
}
