// Formats whose codes come out of a table: descriptions as in formats.cuh. The host declares the tables.
//
// `__byte_perm` looks four nibbles up in eight bytes, so here the eight nibbles of a word are consecutive codes. Every
// BIAS makes a table's least value zero.

// The low three bits of each nibble of `indices` pick a byte of the table's LOW, or of its HIGH where the nibble of
// `high` is 4 and not 0.
template <class Table> INLINE uint2 look_up(u32 indices, u32 high) {
  uint2 codes;
  UNROLL for (int i = 0; i < 2; i++) {
    const u32 four = indices >> 16 * i;
    word(codes, i) = __byte_perm(__byte_perm(u32(Table::LOW), u32(Table::LOW >> 32), four),
                                 __byte_perm(u32(Table::HIGH), u32(Table::HIGH >> 32), four),
                                 (high | 0x32103210) >> 16 * i);
  }
  return codes;
}

template <class Table> struct Tabled {
  static constexpr Scaling SCALING = ONE_SCALE;
  static constexpr u32 BIAS = Table::BIAS;

  template <class Slab> static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    const u32 packed = word(s.codes[piece], eighth);
    return look_up<Table>(packed & 0x77777777, packed >> 1 & 0x44444444);
  }
  static INLINE void gather_nibbles(uint4& codes, const u8* packed) {
    UNROLL for (int i = 0; i < 32; i++) word(codes, i / 8) |= u32(packed[i % 16] >> i / 16 * 4 & 15) << i % 8 * 4;
  }
};

struct IQ4_NL : PieceScaled<1>, Tabled<Iq4Table> {
  static constexpr Scaling SCALING = ONE_SCALE;
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 32 * 18;
    s.scales[0] |= read_u16(block) << 16 * piece;
    gather_nibbles(s.codes[piece], block + 2);
  }
};

// A quad shares its scales, with a half word for each row: their low nibbles for each slab, and their high bit pairs
// for both.
struct IQ4_XS : Tabled<Iq4Table> {
  static constexpr int SLAB_BYTES = 1056, SPAN = 2, BYTES = 2 * SLAB_BYTES + 64;
  struct Slab { uint4 codes[2]; u32 low, high, factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES);
    quadwise(visit, s.high, bytes + 2 * SLAB_BYTES + 32);
    quadwise(visit, s.low, bytes + part * SLAB_BYTES + 1024);
    lanewise(visit, s.codes, bytes + part * SLAB_BYTES);
  }
  static INLINE Scales scales(const Slab& s, int part) {
    const u32 low = mask_into(s.low >> 4 * member(), 0x000f000f, HALVES_1024);
    const u32 multiples = mask_into(s.high >> (8 * part + 2 * member()) << 4, 0x00300030, low);
    const u32 pair = mul_halves(sub_halves(multiples, HALVES_1024 + 0x00200020), s.factors);
    return {both_low(pair), both_high(pair)};
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 136;
    s.factors |= read_u16(block) << 16 * piece;
    s.high |= read_u16(block + 2) << 16 * piece;
    s.low |= read_u16(block + 4 + column % 256 / 128 * 2) << 16 * piece;
    gather_nibbles(s.codes[piece], block + 8 + column % 256 / 2);
  }
};

// The IQ2 and IQ3 formats. A piece has a word of signs, where bit e of nibble i is that of code i in eighth e. Where
// the last sign of each eighth is implied, the top nibble is free for something else. Points are read through L1.
template <class Grid, int UNITS> struct Gridded {
  static constexpr int SPAN = 2;
  static constexpr u32 BIAS = Grid::BIAS;

  // `index(i)` is that of the piece's i-th point.
  template <class Index> static INLINE uint2 signed_codes(u32 signs, int eighth, Index index) {
    const u32 negative = (signs >> eighth & 0x11111111) << 2;
    if constexpr (Grid::DIMS == 4) {
      return look_up<Grid>(Grid::point(index(2 * eighth)) | Grid::point(index(2 * eighth + 1)) << 16, negative);
    } else {
      // Three levels and their negatives fit in one lookup.
      const u32 picks = Grid::point(index(eighth)) | negative;
      return {__byte_perm(u32(Grid::LOW), u32(Grid::HIGH), picks),
              __byte_perm(u32(Grid::LOW), u32(Grid::HIGH), picks >> 16)};
    }
  }
  // Fills the top nibble, so that each eighth has an even count of ones.
  static INLINE u32 complete(u32 signs) {
    u32 parity = signs << 4;
    UNROLL for (int shift = 16; shift >= 4; shift /= 2) parity ^= parity << shift;
    return mask_into(parity, 0xf0000000, signs & 0x0fffffff);
  }
  // The signs of each eighth are `count` bits of `packed`, in turn.
  static INLINE u32 gather_signs(u32 packed, int count) {
    u32 signs = 0;
    UNROLL for (int i = 0; i < 4 * count; i++) signs |= (packed >> i & 1) << (i % count * 4 + i / count);
    return signs;
  }
  // Seven signs of each eighth, under the scale that GGUF keeps above them.
  static INLINE u32 gather_signs_and_scale(const u8* bytes) {
    return gather_signs(read_u32(bytes), 7) | (read_u32(bytes) & 0xf0000000);
  }
  // The low nibble of each half word stands for so many factors: (2 * nibble + 1) / UNITS, which is exact.
  static INLINE u32 scale_pair(u32 nibbles, u32 factors) {
    const u32 multiples = sub_halves(mask_into(nibbles, 0x000f000f, HALVES_1024), HALVES_1024);
    constexpr u32 UNIT = UNITS == 8 ? 0x30003000 : UNITS == 4 ? 0x34003400 : 0x3c003c00, TWICE = UNIT + 0x04000400;
    return mul_halves(fma_halves(multiples, TWICE, UNIT), factors);
  }
  static INLINE Scales one_scale_each(u32 nibbles, u32 factors) {
    const u32 pair = scale_pair(nibbles, factors);
    return {both_low(pair), both_high(pair)};
  }
  // From the two low bytes, each with its piece's two scales.
  static INLINE Scales two_scales_each(u32 bytes, u32 factors) {
    auto apart = [](u32 byte) { return (byte & 15) | byte << 12; };
    return {scale_pair(apart(bytes), both_low(factors)), scale_pair(apart(bytes >> 8), both_high(factors))};
  }
};

INLINE u32 byte_of(u32 bytes, int index) { return bytes >> 8 * index & 255; }

// `words` has each piece's four indices, then each piece's signs, under its scale.
struct IQ2_XXS : Gridded<Iq2XxsGrid, 8> {
  static constexpr int SLAB_BYTES = 512, BYTES = 2 * SLAB_BYTES + 32;
  static constexpr Scaling SCALING = ONE_SCALE;
  struct Slab { uint4 words[1]; u32 factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES);
    lanewise(visit, s.words, bytes + part * SLAB_BYTES);
  }
  static INLINE Scales scales(const Slab& s, int) {
    return one_scale_each(__byte_perm(s.words[0].z, s.words[0].w, 0x7733) >> 4, s.factors);
  }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    return signed_codes(complete(word(s.words[0], 2 + piece)), eighth,
        [&](int i) { return byte_of(word(s.words[0], piece), i); });
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8 *block = row + column / 256 * 66, *own = block + 2 + column % 256 / 4;
    s.factors |= read_u16(block) << 16 * piece;
    word(s.words[0], piece) = read_u32(own);
    word(s.words[0], 2 + piece) = gather_signs_and_scale(own + 4);
  }
};

// As IQ2_XXS, with the indices' ninth bits above the signs, and a byte of scales for each piece.
struct IQ2_XS : Gridded<Iq2XsGrid, 8> {
  static constexpr int SLAB_BYTES = 576, BYTES = 2 * SLAB_BYTES + 32;
  static constexpr Scaling SCALING = TWO_SCALES;
  struct Slab { uint4 words[1]; u16 scales[1]; u32 factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES);
    lanewise(visit, s.scales, bytes + part * SLAB_BYTES + 512);
    lanewise(visit, s.words, bytes + part * SLAB_BYTES);
  }
  static INLINE Scales scales(const Slab& s, int) { return two_scales_each(s.scales[0], s.factors); }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    const u32 signs = word(s.words[0], 2 + piece);
    return signed_codes(complete(signs), eighth,
        [&](int i) { return byte_of(word(s.words[0], piece), i) | (signs >> (20 + i) & 256); });
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 74;
    const int sub = column % 256 / 32;
    s.factors |= read_u16(block) << 16 * piece;
    s.scales[0] |= block[66 + sub] << 8 * piece;
    u32 signs = 0, ninths = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 both = read_u16(block + 2 + 8 * sub + 2 * i);
      word(s.words[0], piece) |= (both & 255) << 8 * i;
      ninths |= (both >> 8 & 1) << i, signs |= both >> 9 << 7 * i;
    }
    word(s.words[0], 2 + piece) = gather_signs(signs, 7) | ninths << 28;
  }
};

// As IQ2_XXS, with every sign. `rest` has a byte of scales for each piece, then a byte of its indices' high bits.
struct IQ2_S : Gridded<Iq2SGrid, 8> {
  static constexpr int SLAB_BYTES = 640, BYTES = 2 * SLAB_BYTES + 32;
  static constexpr Scaling SCALING = TWO_SCALES;
  struct Slab { uint4 words[1]; u32 rest[1], factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES);
    lanewise(visit, s.rest, bytes + part * SLAB_BYTES + 512);
    lanewise(visit, s.words, bytes + part * SLAB_BYTES);
  }
  static INLINE Scales scales(const Slab& s, int) { return two_scales_each(s.rest[0], s.factors); }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    return signed_codes(word(s.words[0], 2 + piece), eighth,
        [&](int i) { return byte_of(word(s.words[0], piece), i) | (s.rest[0] >> (8 + 8 * piece + 2 * i) & 0x300); });
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 82;
    const int sub = column % 256 / 32;
    s.factors |= read_u16(block) << 16 * piece;
    s.rest[0] |= (block[74 + sub] | u32(block[66 + sub]) << 16) << 8 * piece;
    word(s.words[0], piece) = read_u32(block + 2 + 4 * sub);
    word(s.words[0], 2 + piece) = gather_signs(read_u32(block + 34 + 4 * sub), 8);
  }
};

// Each piece has two words of `indices`, and one of `signs` under its scale.
struct IQ3_XXS : Gridded<Iq3XxsGrid, 4> {
  static constexpr int SLAB_BYTES = 768, BYTES = 2 * SLAB_BYTES + 32;
  static constexpr Scaling SCALING = ONE_SCALE;
  struct Slab { uint4 indices[1]; uint2 signs[1]; u32 factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES);
    lanewise(visit, s.indices, bytes + part * SLAB_BYTES);
    lanewise(visit, s.signs, bytes + part * SLAB_BYTES + 512);
  }
  static INLINE Scales scales(const Slab& s, int) {
    return one_scale_each(__byte_perm(s.signs[0].x, s.signs[0].y, 0x7733) >> 4, s.factors);
  }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    return signed_codes(complete(word(s.signs[0], piece)), eighth,
        [&](int i) { return byte_of(word(s.indices[0], 2 * piece + i / 4), i % 4); });
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 98;
    const int sub = column % 256 / 32;
    s.factors |= read_u16(block) << 16 * piece;
    UNROLL for (int i = 0; i < 2; i++) word(s.indices[0], 2 * piece + i) = read_u32(block + 2 + 8 * sub + 4 * i);
    word(s.signs[0], piece) = gather_signs_and_scale(block + 66 + 4 * sub);
  }
};

// As IQ3_XXS, with every sign, and a byte of ninth bits for each piece. A quad shares a half word of scales a row.
struct IQ3_S : Gridded<Iq3SGrid, 1> {
  static constexpr int SLAB_BYTES = 864, BYTES = 2 * SLAB_BYTES + 32;
  static constexpr Scaling SCALING = ONE_SCALE;
  struct Slab { uint4 indices[1]; uint2 signs[1]; u16 ninths[1]; u32 scales, factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES);
    quadwise(visit, s.scales, bytes + part * SLAB_BYTES + 832);
    lanewise(visit, s.ninths, bytes + part * SLAB_BYTES + 768);
    lanewise(visit, s.indices, bytes + part * SLAB_BYTES);
    lanewise(visit, s.signs, bytes + part * SLAB_BYTES + 512);
  }
  static INLINE Scales scales(const Slab& s, int) { return one_scale_each(s.scales >> 4 * member(), s.factors); }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    return signed_codes(word(s.signs[0], piece), eighth, [&](int i) {
      return byte_of(word(s.indices[0], 2 * piece + i / 4), i % 4) | (s.ninths[0] >> (8 * piece + i) & 1) << 8;
    });
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 110;
    const int sub = column % 256 / 32;
    s.factors |= read_u16(block) << 16 * piece;
    s.scales |= read_u16(block + 106 + sub / 4 * 2) << 16 * piece;
    s.ninths[0] |= block[66 + sub] << 8 * piece;
    UNROLL for (int i = 0; i < 2; i++) word(s.indices[0], 2 * piece + i) = read_u32(block + 2 + 8 * sub + 4 * i);
    word(s.signs[0], piece) = gather_signs(read_u32(block + 74 + 4 * sub), 8);
  }
};

// The IQ1 formats. A sign is that of the shift of a whole point, and the grid's table has the levels with either shift.
// A piece has a word of `indices`, and half of `rest` as GGUF has it.
struct Ternary : Gridded<Iq1Grid, 8> {
  static constexpr int SLAB_BYTES = 384;
  struct Codes { uint2 indices[1]; u32 rest[1]; };

  template <class Visit> static INLINE void code_fields(Codes& s, Address bytes, Visit visit) {
    lanewise(visit, s.rest, bytes + 256);
    lanewise(visit, s.indices, bytes);
  }
  // The index's high bits, and its sign, are so far into the piece's half of `rest`.
  static INLINE uint2 point(const Codes& s, int piece, int eighth, int high, int sign) {
    const u32 rest = s.rest[0] >> 16 * piece,
        index = byte_of(word(s.indices[0], piece), eighth) | (rest >> high & 7) << 8;
    return signed_codes(-(rest >> sign & 1), 0, [&](int) { return index; });
  }
};

struct IQ1_S : Ternary {
  static constexpr int BYTES = 2 * SLAB_BYTES + 32;
  static constexpr Scaling SCALING = ONE_SCALE;
  struct Slab : Codes { u32 factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.factors, bytes + 2 * SLAB_BYTES);
    code_fields(s, bytes + part * SLAB_BYTES, visit);
  }
  static INLINE Scales scales(const Slab& s, int) { return one_scale_each(s.rest[0] >> 12 & 0x00070007, s.factors); }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) { return point(s, piece, eighth, 3 * eighth, 15); }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 50;
    s.factors |= read_u16(block) << 16 * piece;
    word(s.indices[0], piece) = read_u32(block + 2 + column % 256 / 8);
    s.rest[0] |= read_u16(block + 34 + column % 256 / 16) << 16 * piece;
  }
};

// A quad shares each row's two words of scales, in whose top nibbles lies their factor.
struct IQ1_M : Ternary {
  static constexpr int BYTES = 2 * SLAB_BYTES + 128;
  static constexpr Scaling SCALING = TWO_SCALES;
  struct Slab : Codes { uint4 scales; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    quadwise(visit, s.scales, bytes + 2 * SLAB_BYTES);
    code_fields(s, bytes + part * SLAB_BYTES, visit);
  }
  static INLINE Scales scales(const Slab& s, int part) {
    auto of_row = [&](u32 early, u32 late) {
      const u32 factor = (early >> 12 & 15) | (early >> 24 & 0xf0) | (late >> 4 & 0xf00) | (late >> 16 & 0xf000);
      const u32 own = (part ? late : early) >> (member() / 2 * 16 + member() % 2 * 6);
      return scale_pair((own & 7) | (own & 0x38) << 13, both_low(factor));
    };
    return {of_row(s.scales.x, s.scales.y), of_row(s.scales.z, s.scales.w)};
  }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    return point(s, piece, eighth, 4 * eighth, 4 * eighth + 3);
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 56;
    UNROLL for (int i = 0; i < 2; i++) word(s.scales, 2 * piece + i) = read_u32(block + 48 + 4 * i);
    word(s.indices[0], piece) = read_u32(block + column % 256 / 8);
    s.rest[0] |= read_u16(block + 32 + column % 256 / 16) << 16 * piece;
  }
};
