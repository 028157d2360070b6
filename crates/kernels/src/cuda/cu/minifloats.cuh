// Weights that are floats of eight or four bits: descriptions as in formats.cuh.

// Four E4M3 floats in a word, as two pairs. The first lies where its halves have their bits, the second in the rest.
struct E4M3 {
  static INLINE u32 pair(u32 four, int which) {
    return which == 0 ? four & 0xbf80bf80 : mask_into(four << 1, 0x80008000, four << 7 & 0x3f803f80);
  }
  static INLINE u32 place(u32 code, int i) {
    return (i < 2 ? code >> 7 << 15 | (code & 127) << 7 : code >> 7 << 14 | (code & 127)) << i % 2 * 16;
  }
};

// Two exponents, each times a power of two, as halves: exact from 2^-24 to 2^15, zero below and saturated above.
INLINE u32 exponents_to_halves(u32 exponents, float factor) {
  auto scale = [&](int piece) { return __uint_as_float((exponents >> 8 * piece & 255) << 23) * factor; };
  return pack_saturating(scale(0), scale(1));
}

// Its codes are no integers, so it is multiplied as halves are. A lane's `scales` have one for each piece: a half, or
// in a u16, an exponent. On the host, a scale comes before each GROUP codes, or is a row's header where that is 0.
template <int GROUP, class Pair> struct Fp8 {
  static constexpr int SCALE_BYTES = sizeof(Pair) / 2, SHARERS = GROUP ? GROUP / 32 : 4;
  static constexpr int SPAN = 1, BYTES = 2048 + (GROUP ? 32 / SHARERS * sizeof(Pair) : 0);
  static constexpr Scaling SCALING = UNSCALED;
  struct Slab { uint4 codes[4]; Pair scales; };

  template <class Visit> static INLINE void header(Slab& s, Address bytes, Visit visit) {
    visit(s.scales, bytes + lane() / SHARERS * u32(sizeof(Pair)));
  }
  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int, Visit visit) {
    lanewise(visit, s.codes, bytes);
    if (GROUP) header(s, bytes + 2048, visit);
  }
  static INLINE Scales scales(const Slab& s, int) {
    return for_both_sixteens(SCALE_BYTES == 2 ? s.scales : exponents_to_halves(s.scales, 256));
  }
  static INLINE uint4 halves(const Slab& s, int piece, int eighth) {
    uint4 pairs;
    UNROLL for (int p = 0; p < 4; p++) {
      const u32 four = word(s.codes[2 * piece + eighth / 2], eighth % 2 * 2 + p / 2);
      word(pairs, p) = mul_halves(E4M3::pair(four, p % 2), scales(s, 0).of_piece[piece]);
    }
    return pairs;
  }
  static INLINE void gather_header(Slab& s, int piece, const u8* scale) {
    s.scales |= (SCALE_BYTES == 2 ? read_u16(scale) : *scale) << 8 * SCALE_BYTES * piece;
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* codes = row + column;
    if constexpr (GROUP > 0) {
      codes += (column / GROUP + 1) * SCALE_BYTES;
      gather_header(s, piece, row + column / GROUP * (SCALE_BYTES + GROUP));
    }
    UNROLL for (int i = 0; i < 32; i++) word(s.codes[2 * piece + i / 16], i / 4 % 4) |= E4M3::place(codes[i], i % 4);
  }
};

using FP8 = Fp8<0, u32>;
using FP8_G32 = Fp8<32, u32>;
using FP8_G128 = Fp8<128, u32>;
using MXFP8 = Fp8<32, u16>;
template <> struct RowHeader<FP8> { static constexpr int BYTES = 2; };

// As `__byte_perm`, for selectors whose nibbles are all under 8: that would mask them again.
INLINE u32 permute(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}

// E2M1 floats, in quarters. `__byte_perm` looks up only eight values, but each of the fifteen is one of eight, or 8
// more than it. So a word has an index into those eight in the low three bits of each nibble, and in bits 3 and 7 of
// byte i, whether to add 8 to codes i and i + 4.
struct Fp4 {
  static constexpr u32 BIAS = 24;
  // With the bias: -24, -12, -8, -6, and -2, 4, 8, 24.
  static constexpr u32 LOW = 0x12100c00, HIGH = 0x30201c16;
  // For each float, in the order of their bits, its index and whether to add.
  static constexpr u64 NIBBLES = 0x0812394a7ed6c5ba;

  template <class Slab> static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    const u32 packed = word(s.codes[piece], eighth), indices = packed & 0x77777777;
    // This is zero, but it keeps the table in a register. A constant would be copied into one for each lookup.
    const u32 low = LOW + threadIdx.z;
    return {permute(low, HIGH, indices) + (packed & 0x08080808),
            permute(low, HIGH, indices >> 16) + ((packed & 0x80808080) >> 4)};
  }
  // Float i of a piece goes where `codes` finds it.
  static INLINE void place(uint4& codes, u32 bits, int i) {
    const u32 nibble = NIBBLES >> 4 * bits;
    word(codes, i / 8) |= (nibble & 7) << i % 8 * 4 | place_nibble(nibble & 8, i % 8);
  }
};

// A scale is kept as its exponent.
struct MXFP4 : Fp4 {
  static constexpr int SPAN = 1, BYTES = 1088;
  static constexpr Scaling SCALING = ONE_SCALE;
  struct Slab { uint4 codes[2]; u16 exponents[1]; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int, Visit visit) {
    lanewise(visit, s.codes, bytes);
    lanewise(visit, s.exponents, bytes + 1024);
  }
  static INLINE Scales scales(const Slab& s, int) {
    return for_both_sixteens(exponents_to_halves(s.exponents[0], 0.25f));
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 32 * 17;
    s.exponents[0] |= block[0] << 8 * piece;
    UNROLL for (int i = 0; i < 32; i++) place(s.codes[piece], block[1 + i % 16] >> i / 16 * 4 & 15, i);
  }
};

// A row's factor is kept for quarters. A scale gives its sign to its codes, and is then quicker to unpack.
struct NVFP4 : Fp4 {
  static constexpr int SPAN = 1, BYTES = 1152;
  static constexpr Scaling SCALING = TWO_SCALES;
  struct Slab { uint4 codes[2]; u32 scales[1], factors; };

  template <class Visit> static INLINE void header(Slab& s, Address bytes, Visit visit) {
    quadwise(visit, s.factors, bytes);
  }
  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int, Visit visit) {
    lanewise(visit, s.scales, bytes + 1024);
    lanewise(visit, s.codes, bytes);
  }
  static INLINE Scales scales(const Slab& s, int) {
    return {mul_halves(s.scales[0] & 0x3f803f80, both_low(s.factors)),
            mul_halves(s.scales[0] << 7 & 0x3f803f80, both_high(s.factors))};
  }
  static INLINE void gather_header(Slab& s, int piece, const u8* row) {
    s.factors |= mul_halves(read_u16(row), 0x3400) << 16 * piece;
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8 *block = row + column / 64 * 36, *packed = block + 4 + column % 64 / 2;
    UNROLL for (int group = 0; group < 2; group++) {
      const u32 scale = block[column % 64 / 16 + group];
      s.scales[0] |= E4M3::place(scale, 2 * piece + group);
      UNROLL for (int i = 0; i < 16; i++)
        place(s.codes[piece], (packed[8 * group + i % 8] >> i / 8 * 4 & 15) ^ scale >> 7 << 3, 16 * group + i);
    }
  }
};
template <> struct RowHeader<NVFP4> { static constexpr int BYTES = 2; };
