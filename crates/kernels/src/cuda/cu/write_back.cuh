// Copies experts from their slots to the host, in GGUF's layout: the inverse of `fetch_experts`.
//
// Repacking moves and flips bits within a strip, alike in every strip. So each word of the result is a sum of terms,
// which the host lists for one strip: some bits of a word of the slot, rotated. Some formats also give their
// four-bit codes other values, which a table restores. A thread makes a word at a time.

template <class C> INLINE void write_back_experts(const WriteBackArgs& args) {
  constexpr u32 THREADS = C::WARPS * 32;
  const u32 moves = move_count(read_summary(args.manifest));
  for (u32 move = 0; move < moves; move++) {
    const ExpertPlace place = read_place(args.manifest, move);
    UNROLL for (int part = 0; part < 3; part++) {
      const WrittenMatrix& matrix = args.matrices[part];
      for (u32 index = blockIdx.x * THREADS + thread(); index < matrix.words; index += gridDim.x * THREADS) {
        const u32* strip = at<const u32>(place.slot + matrix.slot) + index / matrix.strip_words * matrix.packed_words;
        const uint2* terms = at<const uint2>(matrix.terms) + index % matrix.strip_words;
        const uint2 masks = terms[0];
        u32 sum = masks.y, codes = 0;
        _Pragma("unroll 4") for (u32 i = 1; i < matrix.term_count; i++) {
          const uint2 term = terms[i * matrix.strip_words];
          const u32 packed = strip[term.x / 32];
          sum ^= __funnelshift_r(packed, packed, term.x) & term.y;
        }
        UNROLL for (int i = 0; i < 32; i += 4) codes |= u32(matrix.codes >> 4 * (sum >> i & 15) & 15) << i;
        at<u32>(place.source + matrix.destination)[index] = (codes & masks.x) | (sum & ~masks.x);
      }
    }
  }
}
