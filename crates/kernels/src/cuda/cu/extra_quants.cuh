// The rarer formats that need no table: descriptions as in formats.cuh.

// Q4_1, Q5_0 and Q5_1. Fifth bits lie as in Q5_K. A word of `scales` is a piece's scale and offset, or else both
// pieces' scales.
template <bool FIVE_BITS, bool OFFSET> struct SmallBlocks {
  static constexpr int CODE_BYTES = FIVE_BITS ? 1280 : 1024, SPAN = 1, BYTES = CODE_BYTES + (OFFSET ? 256 : 128);
  static constexpr Scaling SCALING = OFFSET ? SCALE_OFFSET : ONE_SCALE;
  static constexpr u32 BIAS = OFFSET ? 0 : 16;
  struct Slab { uint4 codes[2]; uint2 fifth[1]; u32 scales[1 + OFFSET]; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int, Visit visit) {
    lanewise(visit, s.codes, bytes);
    if (FIVE_BITS) lanewise(visit, s.fifth, bytes + 1024);
    lanewise(visit, s.scales, bytes + CODE_BYTES);
  }
  static INLINE Scales scales(const Slab& s, int) {
    return OFFSET ? Scales{s.scales[0], s.scales[OFFSET]} : for_both_sixteens(s.scales[0]);
  }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    const uint2 low = nibbles(word(s.codes[piece], eighth));
    return FIVE_BITS ? with_top_bits<4>(low, word(s.fifth[0], piece), eighth) : low;
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8 *block = row + column / 32 * (BYTES / 64), *low = block + BYTES / 64 - 16;
    s.scales[OFFSET * piece] |= OFFSET ? read_u32(block) : read_u16(block) << 16 * piece;
    UNROLL for (int i = 0; i < 32; i++) {
      word(s.codes[piece], i / 8) |= place_nibble(low[i % 16] >> i / 16 * 4 & 15, i % 8);
      if (FIVE_BITS) word(s.fifth[0], piece) |= place_top_bit(low[i / 8 - 4] >> i % 8 & 1, i);
    }
  }
};

using Q4_1 = SmallBlocks<false, true>;
using Q5_0 = SmallBlocks<true, false>;
using Q5_1 = SmallBlocks<true, true>;

// The low two bits of Q2_K and Q3_K. Sixteen codes fill a word: each four are a pair of bits in every byte.
struct TwoBits {
  static constexpr int SPAN = 2;

  static INLINE uint2 low_bits(const uint4& codes, int piece, int eighth) {
    const u32 packed = word(codes, 2 * piece + eighth / 2) >> eighth % 2 * 4;
    return {packed & 0x03030303, packed >> 2 & 0x03030303};
  }
  static INLINE void gather_low_bits(uint4& codes, int piece, const u8* packed, int part) {
    UNROLL for (int i = 0; i < 32; i++)
      word(codes, 2 * piece + i / 16) |= u32(packed[32 * part + i] >> 2 * member() & 3) << (i % 4 * 8 + i / 4 % 4 * 2);
  }
};

// A byte of `multiples` has the scale and the minimum of 16 codes. The minima's factors are kept negated.
struct Q2_K : TwoBits {
  static constexpr int SLAB_BYTES = 640, BYTES = 2 * SLAB_BYTES + 64;
  static constexpr Scaling SCALING = TWO_SCALES_OFFSETS;
  static constexpr u32 BIAS = 0;
  struct Slab { uint4 codes[1]; u32 multiples[1]; uint2 factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES);
    lanewise(visit, s.multiples, bytes + part * SLAB_BYTES + 512);
    lanewise(visit, s.codes, bytes + part * SLAB_BYTES);
  }
  static INLINE Scales scales(const Slab& s, int) { return times<0>(nibbles(s.multiples[0]).x, s.factors.x); }
  static INLINE Scales offsets(const Slab& s) { return times<0>(nibbles(s.multiples[0]).y, s.factors.y); }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) { return low_bits(s.codes[0], piece, eighth); }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 84;
    s.factors.x |= read_u16(block + 80) << 16 * piece;
    s.factors.y |= (read_u16(block + 82) ^ 0x8000) << 16 * piece;
    s.multiples[0] |= read_u16(block + column % 256 / 16) << 16 * piece;
    gather_low_bits(s.codes[0], piece, block + 16, column % 256 / 128);
  }
};

// Two slabs share their scales, of which a lane has four in each. Byte j of `low` has a nibble of scale j for each
// slab, and nibble j % 2 * 2 + j / 2 of `high` has a pair of bits for each.
struct Q3_K : TwoBits {
  static constexpr int SLAB_BYTES = 768, BYTES = 2 * SLAB_BYTES + 224;
  static constexpr Scaling SCALING = TWO_SCALES;
  static constexpr u32 BIAS = 4;
  struct Slab { uint4 codes[1]; uint2 third[1]; u32 low[1], factors; u16 high[1]; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    lanewise(visit, s.low, bytes + 2 * SLAB_BYTES);
    lanewise(visit, s.high, bytes + 2 * SLAB_BYTES + 128);
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES + 192);
    lanewise(visit, s.codes, bytes + part * SLAB_BYTES);
    lanewise(visit, s.third, bytes + part * SLAB_BYTES + 512);
  }
  static INLINE Scales scales(const Slab& s, int part) {
    const u32 high = (s.high[0] | u32(s.high[0]) << 12) >> 2 * part;
    return times<32>(mask_into(high << 4, 0x30303030, s.low[0] >> 4 * part & 0x0f0f0f0f), s.factors);
  }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    return with_top_bits<2>(low_bits(s.codes[0], piece, eighth), word(s.third[0], piece), eighth);
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 110;
    s.factors |= read_u16(block + 108) << 16 * piece;
    s.low[0] |= read_u16(block + 96 + 2 * member()) << 16 * piece;
    UNROLL for (int i = 0; i < 2; i++) {
      const u32 pairs = block[104 + member() % 2 * 2 + i] >> member() / 2 * 2;
      s.high[0] |= ((pairs & 3) | (pairs >> 2 & 12)) << (8 * i + 4 * piece);
    }
    gather_low_bits(s.codes[0], piece, block + 32, column % 256 / 128);
    UNROLL for (int i = 0; i < 32; i++) word(s.third[0], piece) |= place_top_bit(block[i] >> column % 256 / 32 & 1, i);
  }
};
