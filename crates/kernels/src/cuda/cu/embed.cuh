// The start of a step.

// Brings the step descriptor from the host's memory, a word a thread. A batch of kernels alone never waits for a copy
// engine.
template <class C> INLINE void fetch_step(const FetchArgs& args) {
  const u32 index = blockIdx.x * blockDim.x + thread();
  if (index < args.words) at<u32>(args.destination)[index] = __ldcv(at<const u32>(args.source) + index);
}

// A warp unpacks one slab of the strip that holds a row's token, and the quad that has the token's row writes it.
template <class C, class Turn = Launched> INLINE void embed(const EmbedArgs& args, Turn turn = {}) {
  turn.wait();
  using Format = typename C::Format;
  constexpr int SLABS = ceil_div(C::WIDTH, SLAB_COLUMNS);
  const int tasks = row_count<false>(args.step) * SLABS;
  for (int task = blockIdx.x * C::WARPS + warp(); task < tasks; task += gridDim.x * C::WARPS) {
    const int row = task / SLABS, slab = task % SLABS;
    const u32 token = __ldcg(&slots(args.step)[row].token) & u32(C::TOKEN_MASK);
    const auto registers = load_slab<Format>(args.table, C::WIDTH, token / STRIP_ROWS, slab);
    Unpacker<Format> unpacker(registers, slab);
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
      unpacker.select(eighth);
      const int column = slab * SLAB_COLUMNS + member() * 32 + eighth * 8;
      if (quad() != token % STRIP_ROWS / 2 || column >= C::WIDTH) continue;
      UNROLL for (int p = 0; p < 4; p++) {
        const float2 pair = unpack(token % 2 ? word(unpacker.pieces[1], p) : word(unpacker.pieces[0], p));
        store2(at<float>(args.output) + u64(row) * C::WIDTH + column + 2 * p, pair.x * args.scale, pair.y * args.scale);
      }
    }
  }
}
