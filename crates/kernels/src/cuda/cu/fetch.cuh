// Pulls experts out of pinned host memory, and repacks them into their slots.
//
// A task is a segment of the columns of one strip. A block brings it to shared memory in whole 16-byte pieces, since
// the bus is slow at anything smaller, and a warp makes each slab from there while the next task is on its way. The
// pieces pass through registers: with `cp.async.cg`, these rows cross the bus at two fifths of the rate.

// A manifest may lie in the host's memory, which no cache may stand in for.
INLINE u32 read_summary(Address manifest) { return __ldcv(&at<const Manifest>(manifest)->summary); }

INLINE ExpertPlace* places(Address manifest) { return at<ExpertPlace>(manifest + sizeof(Manifest)); }

INLINE ExpertPlace read_place(Address manifest, u32 index) {
  const ulonglong2* halves = (const ulonglong2*)(places(manifest) + index);
  const ulonglong2 first = __ldcv(halves), second = __ldcv(halves + 1);
  return {first.x, first.y, second.x, second.y};
}

INLINE u32 place_count(u32 summary) { return summary % SUMMARY_MOVE; }
INLINE u32 move_count(u32 summary) { return summary % SUMMARY_CPU / SUMMARY_MOVE; }

template <class C> struct Fetch {
  static constexpr int THREADS = C::WARPS * 32, PIECES = ceil_div(STRIP_ROWS * C::ROW_BYTES / 16, THREADS);
  static constexpr u32 NOWHERE = ~0u;

  struct Shared {
    alignas(128) u8 segments[2][C::SEGMENT_BYTES];
    Address slots[C::EXPERTS], sources[C::EXPERTS];
  };

  struct Task {
    const FetchedMatrix& matrix;
    u32 move, strip, segment;

    INLINE int rows() const { return min(int(matrix.rows - strip * STRIP_ROWS), STRIP_ROWS); }
  };

  // A thread's pieces of a task, and where each goes in a segment.
  struct Load { uint4 pieces[PIECES]; u32 places[PIECES]; };

  const FetchExpertsArgs& args;
  Shared& memory;

  INLINE Task locate(u32 index) const {
    u32 rest = index % args.tasks, matrix = 0;
    UNROLL for (int i = 0; i < 2; i++)
      if (matrix == i && rest >= args.matrices[i].tasks) rest -= args.matrices[i].tasks, matrix++;
    const u32 segments = ceil_div(args.matrices[matrix].columns, args.matrices[matrix].segment_columns);
    return {args.matrices[matrix], index / args.tasks, rest / segments, rest % segments};
  }

  // Where the task's first row starts.
  INLINE Address source(const Task& task) const {
    return memory.sources[task.move] + task.matrix.source + u64(task.strip) * STRIP_ROWS * task.matrix.row_bytes +
        task.segment * task.matrix.segment_bytes;
  }

  // A quad reads two rows, and the skew gives each quad banks of its own.
  static INLINE u32 row_start(u32 row) { return row * C::ROW_BYTES + row / 2 * 16; }

  INLINE Load load(u32 index) const {
    const Task task = locate(index);
    const FetchedMatrix& matrix = task.matrix;
    const u32 left = matrix.row_bytes - task.segment * matrix.segment_bytes;
    const u32 bytes = min(matrix.header_bytes + matrix.segment_bytes, left);
    // Rows that are not aligned may straddle one more piece.
    const u32 pieces = ceil_div(bytes + ((matrix.row_bytes | matrix.segment_bytes) % 16 ? 15 : 0), 16);
    const Address first = source(task);
    Load load;
    UNROLL for (int i = 0; i < PIECES; i++) {
      const u32 row = (i * THREADS + thread()) / pieces, piece = (i * THREADS + thread()) % pieces;
      const Address start = first + row * matrix.row_bytes, from = start / 16 * 16 + 16 * piece;
      load.places[i] = row < task.rows() && from < start + bytes ? row_start(row) + 16 * piece : NOWHERE;
      if (load.places[i] != NOWHERE) load.pieces[i] = __ldcs(at<const uint4>(from));
    }
    return load;
  }

  template <class Format, class... Others>
  INLINE void repack_as(FormatList<Format, Others...>, u32 format, const Task& task, const u8* segment) const {
    if constexpr (sizeof...(Others) > 0) {
      if (format > 0) return repack_as(FormatList<Others...>(), format - 1, task, segment);
    }
    const FetchedMatrix& matrix = task.matrix;
    const u32 first = source(task), first_column = task.segment * matrix.segment_columns;
    const int slab = first_column / SLAB_COLUMNS + warp();
    if (slab * SLAB_COLUMNS >= min(first_column + matrix.segment_columns, matrix.columns)) return;
    repack_slab<Format>([&](u32 row) { return segment + row_start(row) + (first + row * matrix.row_bytes) % 16; },
        task.rows(), first_column, matrix.columns, memory.slots[task.move] + matrix.slot, task.strip, slab);
  }
};

template <class C, class Turn = Launched> INLINE void fetch_experts(const FetchExpertsArgs& args, Turn turn = {}) {
  turn.wait();
  if (blockIdx.x >= args.blocks) return;
  const u32 moves = move_count(read_summary(args.manifest)), tasks = moves * args.tasks;
  if (blockIdx.x >= tasks) return;
  const Fetch<C> fetch = {args, shared<typename Fetch<C>::Shared, C::SHARED_BYTES>()};
  for (u32 move = thread(); move < moves; move += C::WARPS * 32) {
    const ExpertPlace place = read_place(args.manifest, move);
    fetch.memory.slots[move] = place.slot, fetch.memory.sources[move] = place.source;
  }
  __syncthreads();

  auto load = fetch.load(blockIdx.x);
  ROLLED for (u32 index = blockIdx.x, half = 0; index < tasks; index += args.blocks, half ^= 1) {
    u8* segment = fetch.memory.segments[half];
    UNROLL for (int i = 0; i < fetch.PIECES; i++)
      if (load.places[i] != fetch.NOWHERE) *(uint4*)(segment + load.places[i]) = load.pieces[i];
    if (index + args.blocks < tasks) load = fetch.load(index + args.blocks);
    __syncthreads();
    const auto task = fetch.locate(index);
    fetch.repack_as(typename C::Formats(), task.matrix.format, task, segment);
  }
}

// Copies experts that came for one step into the cache's slots, where the manifest names one.
template <class C> INLINE void cache_experts(const CacheArgs& args) {
  constexpr u32 THREADS = C::WARPS * 32;
  if (blockIdx.y >= place_count(read_summary(args.manifest))) return;
  const ExpertPlace place = read_place(args.manifest, blockIdx.y);
  if (!place.keep) return;
  _Pragma("unroll 4") for (u32 i = blockIdx.x * THREADS + thread(); i < args.bytes / 16; i += gridDim.x * THREADS)
    at<uint4>(place.keep)[i] = __ldcs(at<const uint4>(place.slot) + i);
}
