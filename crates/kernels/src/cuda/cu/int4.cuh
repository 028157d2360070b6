// The four-bit integers of AWQ, GPTQ and compressed-tensors: descriptions as in formats.cuh.

// On the host, a block of LEN codes starts with a scale for each GROUP and, if ZEROS, a byte of their zero points.
// Where LEN is 0, those are a row's header. Here, the members under a group share a word with both rows' scales, and
// those under a block share both rows' bytes. A byte may lie at any address on the host, so all are read singly.
template <int LEN, int GROUP, bool ZEROS> struct Int4 {
  static constexpr int GROUPS = LEN ? LEN / GROUP : 1, HEAD_BYTES = 2 * GROUPS + ZEROS;
  static constexpr int IN_BLOCK = LEN ? LEN / 32 : 4, IN_GROUP = IN_BLOCK / GROUPS;
  static constexpr int SPAN = 1, BYTES = 1024 + (LEN ? 64 / IN_BLOCK * HEAD_BYTES : 0);
  static constexpr Scaling SCALING = ZEROS ? ZERO_POINT : ONE_SCALE;
  static constexpr u32 BIAS = 8;
  struct Slab { uint4 codes[2]; u32 scales; u16 zeros; };

  template <class Visit> static INLINE void header(Slab& s, Address bytes, Visit visit) {
    visit(s.scales, bytes + lane() / IN_GROUP * 4);
    if (ZEROS) visit(s.zeros, bytes + 128 / IN_GROUP + lane() / IN_BLOCK * 2);
  }
  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int, Visit visit) {
    lanewise(visit, s.codes, bytes);
    if (LEN) header(s, bytes + 1024, visit);
  }
  static INLINE Scales scales(const Slab& s, int) { return for_both_sixteens(s.scales); }
  static INLINE u32 zero(const Slab& s, int piece) { return s.zeros >> (8 * piece + member() % GROUPS * 4) & 15; }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) { return nibbles(word(s.codes[piece], eighth)); }
  static INLINE void gather_header(Slab& s, int piece, const u8* head) {
    const u8* scale = head + member() % GROUPS * 2;
    s.scales |= u32(scale[0] | scale[1] << 8) << 16 * piece;
    if (ZEROS) s.zeros |= head[2 * GROUPS] << 8 * piece;
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* packed = row + column / 2;
    if constexpr (LEN > 0) {
      packed += (column / LEN + 1) * HEAD_BYTES;
      gather_header(s, piece, row + column / LEN * (HEAD_BYTES + LEN / 2));
    }
    UNROLL for (int i = 0; i < 32; i++)
      word(s.codes[piece], i / 8) |= place_nibble(packed[i % 16] >> i / 16 * 4 & 15, i % 8);
  }
};

using INT4_G64 = Int4<64, 64, false>;
using INT4_G128 = Int4<128, 128, false>;
using UINT4_G32 = Int4<64, 32, true>;
using UINT4_G64 = Int4<64, 64, true>;
using UINT4_G128 = Int4<128, 128, true>;
using UINT4 = Int4<0, 0, true>;
template <> struct RowHeader<UINT4> { static constexpr int BYTES = 3; };
