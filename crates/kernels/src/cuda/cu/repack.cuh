// Turns matrices from GGUF's layout into strips. A warp makes one slab.

struct StoreWeights {
  template <class T> INLINE void operator()(const T& v, Address to) const { *at<T>(to) = v; }
};

// Makes a slab of a strip that has `rows` real rows. Column `first_column` of the strip's row r lies as far after
// `row(r)` as the first column does after a row's start. The first slab also makes the strip's header.
template <class Format, class Row>
INLINE void repack_slab(Row row, int rows, int first_column, int columns, Address matrix, u64 strip, int slab) {
  constexpr int HEADER_BYTES = RowHeader<Format>::BYTES;
  const int column = slab * SLAB_COLUMNS + member() * 32;
  const Address start = strip_start<Format>(matrix, columns, strip);
  typename Format::Slab registers = {};
  UNROLL for (int piece = 0; piece < 2; piece++) {
    if (2 * quad() + piece >= rows) continue;
    const u8* bytes = row(2 * quad() + piece);
    if constexpr (HEADER_BYTES > 0) Format::gather_header(registers, piece, bytes);
    if (column < columns)
      Format::gather(registers, piece, bytes + HEADER_BYTES, column - first_column, columns - first_column);
  }
  // Slabs that share a field all write the same value to it.
  visit_fields<Format>(registers, start, slab, StoreWeights());
  if constexpr (HEADER_BYTES > 0) {
    if (slab == 0) Format::header(registers, start, StoreWeights());
  }
}

// Matrices that lie on the card. The grid's second dimension counts them.
template <class C> INLINE void repack(const RepackArgs& args) {
  using Format = typename C::Format;
  static_assert(Format::SPAN == C::SPAN && Format::BYTES == C::BYTES &&
      RowHeader<Format>::BYTES == C::HEADER_BYTES, "the host has another size for this format");
  const int slabs = ceil_div(args.columns, SLAB_COLUMNS), strips = ceil_div(args.rows, STRIP_ROWS);
  const int task = blockIdx.x * C::WARPS + warp(), strip = task / slabs, first_row = strip * STRIP_ROWS;
  if (strip >= strips) return;

  const u8* source = at<const u8>(args.source) + (u64(blockIdx.y) * args.rows + first_row) * args.row_bytes;
  repack_slab<Format>([&](int row) { return source + row * args.row_bytes; }, args.rows - first_row, 0, args.columns,
      args.destination, blockIdx.y * strips + strip, task % slabs);
}
