// What all kinds of attention share: where keys and values are kept, and how heads get there.
//
// A page holds, for each KV head, the keys of its PAGE_TOKENS positions and then their values, as rows of halves. If
// QUANTIZED the rows are bytes, 128 above their codes, and after them comes a half for each 32 of those.
//
// A layer with a WINDOW has no pages. Each sequence has a ring, which is laid out as one page of RING positions. The
// ring has room for a few rows beyond the window. The rows of a longer run could overrun it, so they wait in `fresh`
// until `store_window` moves the last of them.

// Eight elements as the cache has them, if T is `uint4`, or four, if it is `uint2`.
template <class C, class T> struct Packed {
  T bits;
  uint2 codes;
  u16 scale;

  INLINE T halves() const {
    T result = bits;
    UNROLL for (int i = 0; i < (C::QUANTIZED ? int(sizeof(T)) / 4 : 0); i++)
      word(result, i) = mul_halves(bytes_to_halves(word(codes, i / 2), i % 2, 128), both_low(scale));
    return result;
  }
};

// A key or a value in the cache.
template <class C> struct Entry {
  static constexpr int BYTES = C::HEAD_DIM * (C::QUANTIZED ? 1 : 2), BLOCKS = C::HEAD_DIM / 32;
  u8* elements;
  u16* scales;

  INLINE Entry operator+(int rows) const { return {elements + rows * BYTES, scales + rows * BLOCKS}; }

  // Zeros unless `present`. Nothing here waits for the loads.
  template <class T, bool SHARED = false> INLINE Packed<C, T> load(int element, bool present = true) const {
    auto read = [&](const auto* from) { return SHARED ? *from : __ldcg(from); };
    Packed<C, T> packed = {};
    if (!present) return packed;
    if constexpr (!C::QUANTIZED) {
      packed.bits = read((const T*)(elements + 2 * element));
    } else {
      packed.scale = read(scales + element / 32);
      if constexpr (sizeof(T) == 16) packed.codes = read((const uint2*)(elements + element));
      else packed.codes.x = read((const u32*)(elements + element));
    }
    return packed;
  }
};

// One KV head of one sequence.
template <class C> struct Cache {
  static constexpr int SPAN = C::WINDOW ? C::RING : PAGE_TOKENS;  // from a key to its value
  static constexpr int ELEMENTS = 2 * SPAN * Entry<C>::BYTES;
  static constexpr int HEAD_BYTES = ELEMENTS + (C::QUANTIZED ? 2 * SPAN * 2 * Entry<C>::BLOCKS : 0);
  u8* head;
  const u32* table;

  INLINE Cache(const AttendArgs& args, int sequence, int kv_head)
      : head(at<u8>(args.cache + (C::WINDOW ? sequence * args.state_bytes : 0)) + kv_head * HEAD_BYTES),
        table(at<const u32>(args.pages) + sequence * args.pages_per_sequence) {}
  INLINE u32 page(u32 position) const { return C::WINDOW ? 0 : __ldcg(table + position / PAGE_TOKENS); }
  INLINE Entry<C> key(u32 position, u64 page) const {
    u8* start = head + page * (C::KV_HEADS * HEAD_BYTES);
    return Entry<C>{start, (u16*)(start + ELEMENTS)} + position % SPAN;
  }
  INLINE Entry<C> key(u32 position) const { return key(position, page(position)); }
  // The first position that a row sees.
  static INLINE int first_seen(int position) { return C::WINDOW ? max(position + 1 - C::WINDOW, 0) : 0; }
};

// Where a row of the step has its key while it waits for the ring. Its value follows.
template <class C> INLINE Entry<C> fresh_key(const AttendArgs& args, int row, int kv_head) {
  return {at<u8>(args.fresh) + (u64(row) * C::KV_HEADS + kv_head) * 2 * Entry<C>::BYTES, nullptr};
}

// A head on its way from an edge.
template <class C> struct AttendedHead : Head<C> {
  const AttendArgs& args;
  const Role role;

  INLINE AttendedHead(const AttendArgs& args, Role role) : args(args), role(role) {}
  INLINE void load_constants() { Head<C>::load_constants(args.heads, role); }
  static INLINE const float* query(const AttendArgs& args, int row, int head) {
    return at<const float>(args.edges[QUERY]) + offset(row, head);
  }
  static INLINE const float* gates(const AttendArgs& args, int row, int head) {
    return at<const float>(args.gates) + offset(row, head);
  }
  static INLINE u64 offset(int row, int head) {
    return (u64(row) * C::HEADS + head) * (C::INTERLEAVED ? 2 : 1) * C::HEAD_DIM;
  }
  INLINE void load(int row, int head) {
    Head<C>::load(role == QUERY ? query(args, row, head)
        : at<const float>(args.edges[role]) + (u64(row) * C::KV_HEADS + head) * C::HEAD_DIM);
  }
  // A query also takes the scale of the scores, in base 2.
  INLINE void finish(int position) {
    Head<C>::finish(args.heads, role, position, role == QUERY ? args.scale * LOG2_E : 1);
  }
  INLINE void prepare(int row, int head, int position) { load_constants(), load(row, head), finish(position); }

  // Puts it into the cache if `keeps`, and into `copy` unless that is null. `staging` is this warp's, with room for a
  // head.
  INLINE void keep(Entry<C> entry, bool keeps, Entry<C> copy, float* staging) const {
    if constexpr (!C::QUANTIZED) {
      if (copy.elements) this->store((Half*)copy.elements);
      if (keeps) this->store((Half*)entry.elements);
    } else {
      __syncwarp();
      this->store(staging);
      __syncwarp();
      UNROLL for (int block = 0; block < Entry<C>::BLOCKS; block++) {
        const float x = staging[32 * block + lane()];
        const u32 bits = pack_saturating(lane_max(fabsf(x)) / 127, 0);
        const float scale = unpack(bits).x, code = scale > 0 ? fmaxf(fminf(rintf(x / scale), 127), -127) : 0;
        auto put = [&](Entry<C> to) {
          to.elements[32 * block + lane()] = int(code) + 128;
          if (lane() == 0) to.scales[block] = bits;
        };
        if (copy.elements) put(copy);
        if (keeps) put(entry);
      }
    }
  }
};

// A relative position bias is one `mma`: of the heads' short queries, in base 2, with the vectors of eight distances. A
// member of a quad holds four neighbouring elements of each.
template <class C> struct RelativeBias {
  static INLINE bool holds() { return 4 * member() < C::RELATIVE_DIM; }
  static INLINE uint2 halves(float4 v) { return {pack(v.x, v.y), pack(v.z, v.w)}; }
  static INLINE uint2 query(const AttendArgs& args, int row, int head) {
    const float* from = at<const float>(args.relative) + (u64(row) * C::HEADS + head) * C::RELATIVE_DIM;
    return halves(holds() ? load4(from + 4 * member()) * LOG2_E : float4{});
  }
  static INLINE float4 vector(const AttendArgs& args, u32 distance) {
    const float4* from = at<const float4>(args.distances) + distance * (C::RELATIVE_DIM / 4) + member();
    return holds() && distance < u32(max(C::EXTENT, 1)) ? __ldg(from) : float4{};
  }
};

template <class C> INLINE float load_sink(const AttendArgs& args, int row, int head) {
  const float* sinks = at<const float>(args.sinks);
  return C::ROW_SINKS ? __ldcg(sinks + u64(row) * C::HEADS + head) : __ldg(sinks + head);
}

// What is left of a head's result beside its sink, given the base-2 logarithm of the sum of its weights.
INLINE float sink_factor(float sink, float log_total) {
  return __fdividef(1, 1 + exp2_fast(sink * LOG2_E - log_total));
}

// One warp stores a row's key and value of one KV head: in the cache or, if it WAITS for a ring, in `fresh`.
template <class C, bool WAITS = false>
INLINE void store_row(const AttendArgs& args, int row, int kv_head, int sequence, int position) {
  float* staging = nullptr;
  if constexpr (C::QUANTIZED) staging = shared<float[C::WARPS][C::HEAD_DIM], C::SHARED_BYTES>()[warp()];
  const Entry<C> key = WAITS ? fresh_key<C>(args, row, kv_head) : Cache<C>(args, sequence, kv_head).key(position);
  UNROLL for (int role = KEY; role <= VALUE; role++) {
    AttendedHead<C> head(args, Role(role));
    head.prepare(row, kv_head, position);
    head.keep(role == KEY ? key : key + (WAITS ? 1 : Cache<C>::SPAN), true, {}, staging);
  }
}

// Comes before attention that reads all its keys and values from the cache.
template <class C, class Turn = Launched> INLINE void store_heads(const AttendArgs& args, Turn turn = {}) {
  turn.wait();
  const int tasks = row_count<false>(args.step) * C::KV_HEADS;
  for (int task = blockIdx.x * C::WARPS + warp(); task < tasks; task += gridDim.x * C::WARPS) {
    const StepSlot* slot = slots(args.step) + task / C::KV_HEADS;
    store_row<C>(args, task / C::KV_HEADS, task % C::KV_HEADS, __ldcg(&slot->sequence), __ldcg(&slot->position));
  }
}

// A warp moves one row's key and value of one KV head, unless its run goes on for a whole window more. The grid's
// second dimension runs over KV heads.
template <class C> INLINE void store_window(const AttendArgs& args) {
  const int row = blockIdx.x * C::WARPS + warp(), rows = row_count<false>(args.step);
  if (row >= rows) return;
  const StepSlot slot = slots(args.step)[row];
  if (row + C::WINDOW < rows && slots(args.step)[row + C::WINDOW].sequence == slot.sequence) return;
  const Entry<C> from = fresh_key<C>(args, row, blockIdx.y);
  const Entry<C> to = Cache<C>(args, slot.sequence, blockIdx.y).key(slot.position);
  for (int i = lane(); i < C::HEAD_DIM / 8; i += 32) {
    ((uint4*)to.elements)[i] = from.template load<uint4>(8 * i).bits;
    ((uint4*)(to + Cache<C>::SPAN).elements)[i] = (from + 1).template load<uint4>(8 * i).bits;
  }
}
