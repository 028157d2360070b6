// Weight formats as the device keeps them.
//
// A matrix is cut into strips of 16 rows, and a strip into slabs of 128 columns. A warp loads a slab with whole
// 16-byte accesses: quad q gets rows 2q and 2q + 1, and member m gets columns 32m to 32m + 31 of each, a "piece". A
// piece has one scale or two, so a lane needs no other lane's. A product may order its inner index freely, so pieces
// feed `mma` as they are, provided that the activations are read in the same order. Ragged edges are zeros.
//
// A block format is one description, from which slab.cuh derives every way of multiplying:
//   Slab                  a lane's registers
//   SPAN, BYTES           so many slabs take so many bytes
//   fields(slab, ...)     where each register lies, for loads and stores alike
//   codes(...)            8 consecutive codes of one of the two pieces, as unsigned bytes
//   SCALING, BIAS         how a code becomes a weight
//   scales(...)           a pair of halves for each piece, as SCALING says
//   offsets(...)          another pair, for TWO_SCALES_OFFSETS only
//   zero(...)             a piece's code of zero, for ZERO_POINT only
//   gather(...)           fills one piece from a row's blocks, in the host's layout
//
// Where the host's rows have a RowHeader, a strip starts with those of its rows, and two more members do for
// them what `fields` and `gather` do for a slab: `header` and `gather_header`.

enum Scaling {
  UNSCALED,            // no codes: the slab gives halves, by halves(...)
  ONE_SCALE,           // (code - BIAS) * scale; both halves are the scale
  ZERO_POINT,          // the same, with a zero point of the piece's own for BIAS
  TWO_SCALES,          // (code - BIAS) * scale, with one scale for each 16 codes
  SCALE_OFFSET,        // code * scale + offset
  TWO_SCALES_OFFSETS,  // the same, with one of each for each 16 codes
};

template <class Format> struct RowHeader { static constexpr int BYTES = 0; };

template <class Format> INLINE u32 zero_code(const typename Format::Slab& slab, int piece) {
  if constexpr (Format::SCALING == ZERO_POINT) return Format::zero(slab, piece);
  else return Format::BIAS;
}

template <class... Formats> struct FormatList {};

// Calls `use` with the `index`-th format of a list.
template <class Use, class Format, class... Others>
INLINE void with_format(FormatList<Format, Others...>, int index, Use use) {
  if constexpr (sizeof...(Others) > 0) {
    if (index > 0) return with_format(FormatList<Others...>(), index - 1, use);
  }
  use(Format());
}

struct Scales { u32 of_piece[2]; };

// From one scale for each piece.
INLINE Scales for_both_sixteens(u32 pair) { return {both_low(pair), both_high(pair)}; }

// In the mantissa of the half 1024, a small number reads as 1024 more than itself, so a subtraction converts it.
constexpr u32 HALVES_1024 = 0x64006400;

// The bytes 2 * pair and 2 * pair + 1, less a bias, as halves.
INLINE u32 bytes_to_halves(u32 bytes, int pair, u32 bias) {
  return sub_halves(__byte_perm(bytes, HALVES_1024, pair ? 0x5352 : 0x5150), HALVES_1024 + bias * 0x00010001);
}

// The first piece's two bytes and then the second's, less BIAS, each times its row's factor.
template <u32 BIAS> INLINE Scales times(u32 bytes, u32 factors) {
  return {mul_halves(bytes_to_halves(bytes, 0, BIAS), both_low(factors)),
          mul_halves(bytes_to_halves(bytes, 1, BIAS), both_high(factors))};
}

// Blocks that have a half in them are aligned to two bytes, and no more.
INLINE u32 read_u16(const u8* bytes) { return *(const u16*)bytes; }
INLINE u32 read_u32(const u8* bytes) { return read_u16(bytes) | read_u16(bytes + 2) << 16; }

INLINE uint2 nibbles(u32 packed) { return {packed & 0x0f0f0f0f, packed >> 4 & 0x0f0f0f0f}; }

// Code i of eight goes where `nibbles` finds it.
INLINE u32 place_nibble(u32 code, int i) { return code << (i % 4 * 8 + i / 4 * 4); }

// Gives an eighth's codes their bit BIT, from a word that has one for each code of the piece.
template <int BIT> INLINE uint2 with_top_bits(uint2 low, u32 bits, int eighth) {
  const u32 own = bits >> 2 * eighth, mask = 0x01010101 << BIT;
  return {mask_into(own << BIT, mask, low.x), mask_into(own << (BIT - 1), mask, low.y)};
}

// The bit of code i goes where `with_top_bits` finds it.
INLINE u32 place_top_bit(u32 bit, int i) { return bit << (i / 4 + i % 4 * 8); }

// Visits registers that lie lane by lane, one after the other, from `bytes`.
template <class Visit, class T, int COUNT> INLINE void lanewise(Visit visit, T (&registers)[COUNT], Address bytes) {
  const Address own = bytes + lane() * u32(sizeof(T));
  UNROLL for (int i = 0; i < COUNT; i++) visit(registers[i], own + i * 32 * sizeof(T));
}

// Visits a register that a quad's members share. They all store it, so `gather` gives them all the same value.
template <class Visit, class T> INLINE void quadwise(Visit visit, T& shared, Address bytes) {
  visit(shared, bytes + quad() * u32(sizeof(T)));
}

// F32, F16 and BF16 are all kept as halves, in the order of `mma`'s operands.
struct F16 {
  static constexpr int SPAN = 1, BYTES = 4096;
  static constexpr Scaling SCALING = UNSCALED;
  struct Slab { uint4 operands[8]; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int, Visit visit) {
    lanewise(visit, s.operands, bytes);
  }
  static INLINE Scales scales(const Slab&, int) { return {}; }
  static INLINE uint4 halves(const Slab& s, int piece, int eighth) {
    const uint4 &a = s.operands[2 * eighth], &b = s.operands[2 * eighth + 1];
    return {word(a, piece), word(a, piece + 2), word(b, piece), word(b, piece + 2)};
  }
  template <class Read> static INLINE void gather_with(Slab& s, int piece, int column, int columns, Read read) {
    UNROLL for (int p = 0; p < 16; p++) {
      const int first = column + 2 * p;
      if (first < columns) word(s.operands[p / 2], piece + p % 2 * 2) = pack_saturating(read(first), read(first + 1));
    }
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int columns) {
    gather_with(s, piece, column, columns, [&](int i) { return unpack(read_u16(row + 2 * i)).x; });
  }
};

struct BF16 : F16 {
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int columns) {
    gather_with(s, piece, column, columns, [&](int i) { return __uint_as_float(read_u16(row + 2 * i) << 16); });
  }
};

struct F32 : F16 {
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int columns) {
    gather_with(s, piece, column, columns, [&](int i) { return ((const float*)row)[i]; });
  }
};

// Formats whose block is a piece: VECTORS of codes for each, and the two pieces' scales in one word.
template <int VECTORS> struct PieceScaled {
  static constexpr int SPAN = 1, BYTES = VECTORS * 1024 + 128;
  static constexpr Scaling SCALING = ONE_SCALE;
  struct Slab { uint4 codes[2 * VECTORS]; u32 scales[1]; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int, Visit visit) {
    lanewise(visit, s.codes, bytes);
    lanewise(visit, s.scales, bytes + VECTORS * 1024);
  }
  static INLINE Scales scales(const Slab& s, int) { return for_both_sixteens(s.scales[0]); }
};

struct Q4_0 : PieceScaled<1> {
  static constexpr u32 BIAS = 8;
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) { return nibbles(word(s.codes[piece], eighth)); }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 32 * 18;
    s.scales[0] |= read_u16(block) << 16 * piece;
    UNROLL for (int i = 0; i < 32; i++)
      word(s.codes[piece], i / 8) |= place_nibble(block[2 + i % 16] >> i / 16 * 4 & 15, i % 8);
  }
};

struct Q8_0 : PieceScaled<2> {
  static constexpr u32 BIAS = 128;
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    const uint4& sixteen = s.codes[2 * piece + eighth / 2];
    return {word(sixteen, eighth % 2 * 2), word(sixteen, eighth % 2 * 2 + 1)};
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 32 * 34;
    s.scales[0] |= read_u16(block) << 16 * piece;
    UNROLL for (int i = 0; i < 32; i++)
      word(s.codes[2 * piece + i / 16], i / 4 % 4) |= u32(block[2 + i] ^ 128) << i % 4 * 8;
  }
};

// Q4_K and Q5_K. Two slabs share a header of one word each. A word holds its slab's 6-bit scales in bits 0 and 6 and
// the minima in bits 16 and 22. The four spare nibbles of a lane hold one half: across a quad, the factors of the
// scales and (negated) of the minima of the first row, then those of the second.
template <bool FIVE_BITS> struct WithMinima {
  static constexpr int SLAB_BYTES = FIVE_BITS ? 1280 : 1024, SPAN = 2, BYTES = 2 * SLAB_BYTES + 256;
  static constexpr Scaling SCALING = SCALE_OFFSET;
  static constexpr u32 BIAS = 0;
  struct Slab { uint4 codes[2]; uint2 fifth[1], header[1]; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    lanewise(visit, s.header, bytes + 2 * SLAB_BYTES);
    lanewise(visit, s.codes, bytes + part * SLAB_BYTES);
    if (FIVE_BITS) lanewise(visit, s.fifth, bytes + part * SLAB_BYTES + 1024);
  }
  static INLINE Scales scales(const Slab& s, int part) {
    const uint2 header = s.header[0];
    const u32 spare = (header.x >> 12 & 0x000f000f) | (header.y >> 8 & 0x00f000f0), codes = part ? header.y : header.x;
    Scales result;
    UNROLL for (int piece = 0; piece < 2; piece++) {
      u32 factors = __byte_perm(__shfl_sync(ALL_LANES, spare, 2 * piece, 4),
                                __shfl_sync(ALL_LANES, spare, 2 * piece + 1, 4), 0x6420);
      u32 pair = sub_halves(mask_into(codes >> 6 * piece, 0x003f003f, HALVES_1024), HALVES_1024);
      result.of_piece[piece] = mul_halves(pair, factors);
    }
    return result;
  }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    const uint2 low = nibbles(word(s.codes[piece], eighth));
    if (!FIVE_BITS) return low;
    return with_top_bits<4>(low, word(s.fifth[0], piece), eighth);
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8 *block = row + column / 256 * (FIVE_BITS ? 176 : 144), *packed = block + 4;
    UNROLL for (int part = 0; part < 2; part++) {
      const int m = member();
      u32 scale = part ? (packed[m + 8] & 15) | packed[m] >> 6 << 4 : packed[m] & 63;
      u32 minimum = part ? packed[m + 8] >> 4 | packed[m + 4] >> 6 << 4 : packed[m + 4] & 63;
      word(s.header[0], part) |= (scale | minimum << 16) << 6 * piece;
      if (m / 2 != piece) continue;
      u32 factor = (read_u16(block + m % 2 * 2) ^ m % 2 << 15) >> 4 * part;
      word(s.header[0], part) |= (factor & 15) << 12 | (factor >> 8 & 15) << 28;
    }
    const int sub = column % 256 / 32;
    const u8* low = block + (FIVE_BITS ? 48 : 16) + sub / 2 * 32;
    UNROLL for (int i = 0; i < 32; i++) {
      word(s.codes[piece], i / 8) |= place_nibble(low[i] >> sub % 2 * 4 & 15, i % 8);
      if (FIVE_BITS) word(s.fifth[0], piece) |= u32(block[16 + i] >> sub & 1) << (i / 4 + i % 4 * 8);
    }
  }
};

using Q4_K = WithMinima<false>;
using Q5_K = WithMinima<true>;

// Sixteen codes, which share a scale, fill three words. The first twelve are the low six bits of the bytes. Each of
// the last four is spread over the top two bits of one byte of each word, low bits first. Scales are kept 128 higher.
struct Q6_K {
  static constexpr int SLAB_BYTES = 1664, SPAN = 2, BYTES = 2 * SLAB_BYTES + 32;
  static constexpr Scaling SCALING = TWO_SCALES;
  static constexpr u32 BIAS = 32;
  struct Slab { uint4 codes[3]; u32 scales[1], factors; };

  template <class Visit> static INLINE void fields(Slab& s, Address bytes, int part, Visit visit) {
    visit(s.factors, bytes + 2 * SLAB_BYTES + quad() * 4);
    lanewise(visit, s.scales, bytes + part * SLAB_BYTES + 1536);
    lanewise(visit, s.codes, bytes + part * SLAB_BYTES);
  }
  static INLINE Scales scales(const Slab& s, int) { return times<128>(s.scales[0], s.factors); }
  static INLINE uint2 codes(const Slab& s, int piece, int eighth) {
    const int group = 2 * piece + eighth / 2;
    const u32 a = word(s.codes[0], group), b = word(s.codes[1], group), c = word(s.codes[2], group);
    if (eighth % 2 == 0) return {a & 0x3f3f3f3f, b & 0x3f3f3f3f};
    return {c & 0x3f3f3f3f, mask_into(c >> 2, 0x30303030, mask_into(b >> 4, 0x0c0c0c0c, a >> 6 & 0x03030303))};
  }
  static INLINE void gather(Slab& s, int piece, const u8* row, int column, int) {
    const u8* block = row + column / 256 * 210;
    const int part = column % 256 / 128, m = member();
    s.factors |= read_u16(block + 208) << 16 * piece;
    s.scales[0] |= (read_u16(block + 192 + part * 8 + 2 * m) ^ 0x8080) << 16 * piece;
    const u8 *low = block + part * 64 + m % 2 * 32, *high = block + 128 + part * 32;
    UNROLL for (int i = 0; i < 32; i++) {
      const u32 code = (low[i] >> m / 2 * 4 & 15) | (high[i] >> 2 * m & 3) << 4;
      const int group = 2 * piece + i / 16, four = i % 16 / 4;
      UNROLL for (int w = 0; w < 3; w++)
        word(s.codes[w], group) |= (four == w ? code : four == 3 ? (code >> 2 * w & 3) << 6 : 0) << i % 4 * 8;
    }
  }
};
