// Loading a slab, and multiplying it by activations on the tensor cores, for any format.
//
// Weights are the A operand. There are two ways:
// - As halves, with a row of activations in each column of B. In shared memory, a row's 128 halves under a slab are
//   16 chunks, swizzled so that two neighbouring quads meet no bank twice.
// - As codes, for a row of activations at a time, with no weight converted. The row is 16-bit integers. Columns
//   2m and 2m + 1 of B hold its high and low bytes under member m's pieces and zeros elsewhere, so each lane gets
//   the dot products of its own two pieces, and scales each once.

// The read-only path is for memory that does not change while the kernel lives, which a cache of experts does.
#ifdef WEIGHTS_CHANGE
#define LOAD_WEIGHTS "ld.global.L1::no_allocate.L2::cache_hint"
#else
#define LOAD_WEIGHTS "ld.global.nc.L1::no_allocate.L2::cache_hint"
#endif

// A GEMV reads weights once, so they bypass L1. They also leave L2 first, which keeps the KV cache, the gains and the
// code there.
struct LoadWeights {
  u64 policy;

  INLINE LoadWeights() { asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy)); }
  INLINE void operator()(uint4& v, Address from) const {
    asm volatile(LOAD_WEIGHTS ".v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from), "l"(policy));
  }
  INLINE void operator()(uint2& v, Address from) const {
    asm volatile(LOAD_WEIGHTS ".v2.u32 {%0,%1}, [%2], %3;"
                 : "=r"(v.x), "=r"(v.y) : "l"(from), "l"(policy));
  }
  INLINE void operator()(u32& v, Address from) const {
    asm volatile(LOAD_WEIGHTS ".u32 %0, [%1], %2;" : "=r"(v) : "l"(from), "l"(policy));
  }
  INLINE void operator()(u16& v, Address from) const {
    asm volatile(LOAD_WEIGHTS ".u16 %0, [%1], %2;" : "=h"(v) : "l"(from), "l"(policy));
  }
};

// A GEMM takes them by way of shared memory. A copy takes at least a word. It has no cache hint, with which
// ptxas 13.0 makes an illegal instruction of some.
struct CopyWeights {
  template <class T> INLINE void operator()(T&, Address from, u32* to) const {
    if constexpr (sizeof(T) == 16) copy_async(to, at<const T>(from), true);
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)),
                      "l"(sizeof(T) < 4 ? from & ~3ull : from), "n"(sizeof(T) == 8 ? 8 : 4) : "memory");
  }
};

struct ReadWeights {
  template <class T> INLINE void operator()(T& v, Address from, const u32* copy) const {
    v = ((const T*)copy)[sizeof(T) < 4 ? from % 4 / sizeof(T) : 0];
  }
};

template <class Format> INLINE Address strip_start(Address matrix, int columns, u64 strip) {
  const u32 slabs_bytes = ceil_div(columns, SLAB_COLUMNS * Format::SPAN) * Format::BYTES;
  return matrix + strip * (STRIP_ROWS * RowHeader<Format>::BYTES + slabs_bytes);
}

template <class Format, class Visit>
INLINE void visit_fields(typename Format::Slab& registers, Address strip, u32 slab, Visit visit) {
  const Address bytes = strip + STRIP_ROWS * RowHeader<Format>::BYTES + slab / Format::SPAN * Format::BYTES;
  Format::fields(registers, bytes, slab % Format::SPAN, visit);
}

// Visits all that it takes to multiply by a slab.
template <class Format, class Visit>
INLINE void visit_slab(typename Format::Slab& registers, Address matrix, int columns, u64 strip, u32 slab,
    Visit visit) {
  const Address start = strip_start<Format>(matrix, columns, strip);
  if constexpr (RowHeader<Format>::BYTES > 0) Format::header(registers, start, visit);
  visit_fields<Format>(registers, start, slab, visit);
}

template <class Format> INLINE typename Format::Slab load_slab(Address matrix, int columns, u64 strip, int slab) {
  typename Format::Slab registers;
  visit_slab<Format>(registers, matrix, columns, strip, slab, LoadWeights());
  return registers;
}

// Where a row keeps columns 8 * chunk to 8 * chunk + 7 of a slab. A chunk stays within its 128 bytes: `cp.async` takes
// several times as long to scatter a line.
INLINE int chunk_place(int row, int chunk) { return chunk ^ chunk / 8 ^ row % 2 * 2; }

// What this lane gives `mma` for one eighth of its pieces.
INLINE uint4 read_chunk(const uint4 (&chunks)[16], int row, int eighth) {
  return chunks[chunk_place(row, 4 * member() + eighth)];
}

// A row's activations under a slab, for multiplying by codes.
struct Integers {
  uint4 bytes[2][4][2];  // high and low; for each member; its 32
  float sums[4][2];      // for each member, of its two sixteens
};

// A slab as codes and scales, which any number of rows can meet.
template <class Format> struct Codes {
  uint2 codes[2][4];
  Scales scales, offsets;
  float biases[2];

  INLINE Codes(const typename Format::Slab& slab, u32 index) : scales(Format::scales(slab, index % Format::SPAN)) {
    UNROLL for (int i = 0; i < 8; i++) codes[i % 2][i / 2] = Format::codes(slab, i % 2, i / 2);
    UNROLL for (int piece = 0; piece < 2; piece++) biases[piece] = zero_code<Format>(slab, piece);
    if constexpr (Format::SCALING == TWO_SCALES_OFFSETS) offsets = Format::offsets(slab);
  }

  // The two pieces by a row, over this lane's columns only, in units of the row's integers.
  INLINE float2 multiply(const Integers& integers) const {
    uint4 row[2] = {};
    UNROLL for (int i = 0; i < 2; i++)
      if (quad() / 2 == member()) row[i] = integers.bytes[quad() % 2][member()][i];
    const float2 row_sums = *(const float2*)integers.sums[member()];
    constexpr int GROUPS = Format::SCALING == TWO_SCALES || Format::SCALING == TWO_SCALES_OFFSETS ? 2 : 1;
    int dots[GROUPS][4] = {};
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
      const uint2 first = codes[0][eighth], second = codes[1][eighth];
      int(&dot)[4] = dots[eighth / 2 % GROUPS];
      asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+r"(dot[0]), "+r"(dot[1]), "+r"(dot[2]), "+r"(dot[3])
          : "r"(first.x), "r"(second.x), "r"(first.y), "r"(second.y),
            "r"(word(row[eighth / 2], eighth % 2 * 2)), "r"(word(row[eighth / 2], eighth % 2 * 2 + 1)));
    }
    float products[2];
    UNROLL for (int piece = 0; piece < 2; piece++) {
      const float2 pair = unpack(scales.of_piece[piece]);
      auto dot = [&](int group, float sum) {
        const float unbiased = 256 * dots[group][2 * piece] + dots[group][2 * piece + 1];
        return Format::BIAS ? fmaf(-biases[piece], sum, unbiased) : unbiased;
      };
      const float whole = row_sums.x + row_sums.y;
      if constexpr (Format::SCALING == TWO_SCALES)
        products[piece] = fmaf(pair.x, dot(0, row_sums.x), pair.y * dot(1, row_sums.y));
      else if constexpr (Format::SCALING == ONE_SCALE || Format::SCALING == ZERO_POINT)
        products[piece] = pair.x * dot(0, whole);
      else if constexpr (Format::SCALING == SCALE_OFFSET)
        products[piece] = fmaf(pair.x, dot(0, whole), pair.y * whole);
      else {
        const float2 shifts = unpack(offsets.of_piece[piece]);
        const float shift = fmaf(shifts.x, row_sums.x, shifts.y * row_sums.y);
        products[piece] = fmaf(pair.x, dot(0, row_sums.x), fmaf(pair.y, dot(1, row_sums.y), shift));
      }
    }
    return {products[0], products[1]};
  }
};

// Turns a slab into halves, an eighth of each piece at a time.
template <class Format> struct Unpacker {
  const typename Format::Slab& slab;
  Scales scales;
  uint4 pieces[2];

  INLINE Unpacker(const typename Format::Slab& slab, u32 index)
      : slab(slab), scales(Format::scales(slab, index % Format::SPAN)) {}
  INLINE void select(int eighth) {
    UNROLL for (int piece = 0; piece < 2; piece++) {
      if constexpr (Format::SCALING == UNSCALED) {
        pieces[piece] = Format::halves(slab, piece, eighth);
      } else {
        const uint2 codes = Format::codes(slab, piece, eighth);
        const u32 low = both_low(scales.of_piece[piece]), high = both_high(scales.of_piece[piece]);
        UNROLL for (int p = 0; p < 4; p++) {
          const u32 pair = bytes_to_halves(word(codes, p / 2), p % 2, zero_code<Format>(slab, piece));
          if constexpr (Format::SCALING == TWO_SCALES_OFFSETS) {
            const u32 offsets = Format::offsets(slab).of_piece[piece];
            word(pieces[piece], p) =
                eighth < 2 ? fma_halves(pair, low, both_low(offsets)) : fma_halves(pair, high, both_high(offsets));
          } else {
            word(pieces[piece], p) = Format::SCALING == SCALE_OFFSET ? fma_halves(pair, low, high)
                : mul_halves(pair, eighth < 2 ? low : high);
          }
        }
      }
    }
  }
  // The A operand for one half of the selected eighth.
  INLINE uint4 operand(int half) const {
    return {word(pieces[0], 2 * half), word(pieces[1], 2 * half), word(pieces[0], 2 * half + 1),
            word(pieces[1], 2 * half + 1)};
  }
  // Adds to `sums`: the quad's first row by two rows of activations, then its second row by the same two.
  INLINE void multiply(float (&sums)[4], uint4 x) const {
    mma(sums, pieces[0].x, pieces[1].x, pieces[0].y, pieces[1].y, x.x, x.y);
    mma(sums, pieces[0].z, pieces[1].z, pieces[0].w, pieces[1].w, x.z, x.w);
  }
};

// One slab, or two that meet the same activations. `read(tile, eighth)` gives a chunk of 8 rows of those.
template <class... Formats> struct Planes;

template <class A> struct Planes<A> {
  static constexpr int COUNT = 1;
  static constexpr bool CODED = A::SCALING != UNSCALED;
  typename A::Slab a;

  INLINE void load(const Address (&matrices)[1], int columns, const u64 (&strips)[1], int slab) {
    a = load_slab<A>(matrices[0], columns, strips[0], slab);
  }
  template <class Use> INLINE void as_codes(int slab, Use use) const { use(0, Codes<A>(a, slab)); }
  template <int TILES, class Read> INLINE void multiply(int slab, float (&sums)[1][TILES][4], Read read) const {
    Unpacker<A> first(a, slab);
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
      first.select(eighth);
      UNROLL for (int tile = 0; tile < TILES; tile++) first.multiply(sums[0][tile], read(tile, eighth));
    }
  }
};

template <class A, class B> struct Planes<A, B> {
  static constexpr int COUNT = 2;
  static constexpr bool CODED = A::SCALING != UNSCALED && B::SCALING != UNSCALED;
  typename A::Slab a;
  typename B::Slab b;

  INLINE void load(const Address (&matrices)[2], int columns, const u64 (&strips)[2], int slab) {
    a = load_slab<A>(matrices[0], columns, strips[0], slab);
    b = load_slab<B>(matrices[1], columns, strips[1], slab);
  }
  template <class Use> INLINE void as_codes(int slab, Use use) const {
    use(0, Codes<A>(a, slab)), use(1, Codes<B>(b, slab));
  }
  template <int TILES, class Read> INLINE void multiply(int slab, float (&sums)[2][TILES][4], Read read) const {
    Unpacker<A> first(a, slab);
    Unpacker<B> second(b, slab);
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
      first.select(eighth);
      second.select(eighth);
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        const uint4 x = read(tile, eighth);
        first.multiply(sums[0][tile], x);
        second.multiply(sums[1][tile], x);
      }
    }
  }
};
