// Multiplying a slab's codes by int8 activations. They are rounded as on the CPU: each piece of 32 has a scale, and an
// outlier, whose scale is far above its row's others, has second bytes with what the rounding lost.
//
// One `mma` must stay within one scale, but a slab gives each member of a quad a piece of its own. So the quad
// transposes its codes: member m then has words m and m + 4 of every piece. Offsets take one more `mma`, of halves,
// with the sums of the activations.
//
// Under a slab, a row has 18 chunks:
//   4m, 4m + 1       words m and m + 4 of each piece
//   4m + 2, 4m + 3   the same of the second bytes
//   16               the pieces' scales, negated for outliers
//   17               the sum of each sixteen, as halves

// The steps of a second byte in one step of the first.
constexpr float SECOND_STEPS = 254;

// The largest magnitude in this lane's piece, of which it has four activations.
INLINE float piece_top(float4 v) {
  return lane_max<8>(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
}

// Stores a row's activations under a slab. Sixteen of them must add up to a finite half.
INLINE void store_int8(u32* words, float4 v, float typical_top) {
  const float top = piece_top(v), scale = top * (1.0f / 127), inverse = top > 1e-30f ? __fdividef(127, top) : 0;
  const bool outlier = top > 3 * typical_top;
  const float steps[4] = {v.x * inverse, v.y * inverse, v.z * inverse, v.w * inverse};
  u32 firsts = 0, seconds = 0;
  float sum = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    const float first = rintf(steps[i]), second = outlier ? rintf((steps[i] - first) * SECOND_STEPS) : 0;
    firsts |= (int(first) & 255) << 8 * i, seconds |= (int(second) & 255) << 8 * i;
    sum += fmaf(second, 1 / SECOND_STEPS, first);
  }
  sum = scale * lane_sum<4>(sum);
  words[16 * member() + quad()] = firsts, words[16 * member() + 8 + quad()] = seconds;
  if (lane() % 8 == 0) words[64 + lane() / 8] = __float_as_uint(outlier ? -scale : scale);
  if (member() == 0) ((u16*)&words[68])[quad()] = pack(sum, 0);
}

template <class Format> struct Int8Slab {
  static constexpr bool SPLIT = Format::SCALING == TWO_SCALES || Format::SCALING == TWO_SCALES_OFFSETS;
  // Integer sums start from the bits of this float, so that they need no conversion.
  static constexpr float START = 12582912;
  static constexpr u32 START_BITS = 0x4b400000;

  uint4 operands[4];
  Scales scales, offsets;
  // For each piece of the selected pair, and each of the quad's two rows.
  float2 selected[2][2];

  INLINE Int8Slab(const typename Format::Slab& slab, u32 index) : scales(Format::scales(slab, index % Format::SPAN)) {
    if constexpr (Format::SCALING == TWO_SCALES_OFFSETS) offsets = Format::offsets(slab);
    else offsets = {both_high(scales.of_piece[0]), both_high(scales.of_piece[1])};
    UNROLL for (int i = 0; i < 4; i++) {
      u32 words[4];
      UNROLL for (int m = 0; m < 4; m++) {
        words[m] = word(Format::codes(slab, i % 2, i / 2 * 2 + m / 2), m % 2);
        if (Format::BIAS) words[m] = (words[m] + (128 - zero_code<Format>(slab, i % 2)) * 0x01010101) ^ 0x80808080;
      }
      exchange(words[0], words[1], 1), exchange(words[2], words[3], 1);
      exchange(words[0], words[2], 2), exchange(words[1], words[3], 2);
      UNROLL for (int piece = 0; piece < 4; piece++) word(operands[piece], i) = words[piece];
    }
  }

  // Of two lanes `step` apart, the first's `high` changes places with the second's `low`.
  static INLINE void exchange(u32& low, u32& high, int step) {
    const bool second = member() & step;
    const u32 other = __shfl_xor_sync(ALL_LANES, second ? low : high, step);
    low = second ? other : low, high = second ? high : other;
  }

  INLINE void select(int pair) {
    UNROLL for (int i = 0; i < 4; i++)
      selected[i / 2][i % 2] = unpack(__shfl_sync(ALL_LANES, scales.of_piece[i % 2], 2 * pair + i / 2, 4));
  }

  // `x` is what the lane gives `mma`, and `factors` are the scales of the two rows whose results it gets.
  INLINE void multiply(float (&sums)[4], int piece, uint2 x, float2 factors) const {
    const uint4& a = operands[piece];
    u32 dots[2][4];
    UNROLL for (int half = 0; half <= SPLIT; half++) {
      u32(&dot)[4] = dots[half];
      if (SPLIT)
        asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
            : "=r"(dot[0]), "=r"(dot[1]), "=r"(dot[2]), "=r"(dot[3])
            : "r"(word(a, 2 * half)), "r"(word(a, 2 * half + 1)), "r"(word(x, half)), "r"(START_BITS));
      else
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
            : "=r"(dot[0]), "=r"(dot[1]), "=r"(dot[2]), "=r"(dot[3])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(x.x), "r"(x.y), "r"(START_BITS));
    }
    UNROLL for (int i = 0; i < 4; i++) {
      // START times a half is exact.
      const float2 scale = selected[piece % 2][i / 2];
      float product = fmaf(__uint_as_float(dots[0][i]), scale.x, -START * scale.x);
      if (SPLIT) add_product(product, __uint_as_float(dots[1][i]) - START, scale.y);
      add_product(sums[i], product, i % 2 ? factors.y : factors.x);
    }
  }

  INLINE void add_offsets(float (&sums)[4], u32 row_sums) const {
    if (Format::SCALING != SCALE_OFFSET && Format::SCALING != TWO_SCALES_OFFSETS) return;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(offsets.of_piece[0]), "r"(offsets.of_piece[1]), "r"(row_sums));
  }
};

// `rows` are a tile's first 16 chunks, as `read_chunk` takes them.
template <class A, class B, int TILES>
INLINE void multiply_int8(const Planes<A, B>& weights, int slab, const uint4 (*rows)[16], const uint4* scales,
    const uint4* row_sums, float (&sums)[2][TILES][4]) {
  Int8Slab<A> first(weights.a, slab);
  Int8Slab<B> second(weights.b, slab);
  // Gives a word whose top bit says whether either of this lane's rows is an outlier.
  auto multiply = [&](int tile, int piece, bool seconds) {
    const uint4 x = read_chunk(rows[8 * tile + quad()], quad(), 2 * seconds + piece / 2);
    const uint4 *two = scales + 8 * tile + 2 * member();
    const u32 even = word(uint4(two[0]), piece), odd = word(uint4(two[1]), piece);
    auto factor = [&](u32 bits) { return fabsf(__uint_as_float(bits)) * (seconds ? 1 / SECOND_STEPS : 1); };
    const uint2 own = {word(x, piece % 2 * 2), word(x, piece % 2 * 2 + 1)};
    first.multiply(sums[0][tile], piece, own, {factor(even), factor(odd)});
    second.multiply(sums[1][tile], piece, own, {factor(even), factor(odd)});
    return even | odd;
  };
  UNROLL for (int pair = 0; pair < 2; pair++) {
    first.select(pair), second.select(pair);
    u32 outliers = 0;
    UNROLL for (int i = 0; i < 2 * TILES; i++)
      outliers = __funnelshift_l(multiply(i / 2, 2 * pair + i % 2, false), outliers, 1);
    outliers = __reduce_or_sync(ALL_LANES, outliers);
    if (!outliers) continue;
    UNROLL for (int i = 0; i < 2 * TILES; i++)
      if (outliers >> (2 * TILES - 1 - i) & 1) multiply(i / 2, 2 * pair + i % 2, true);
  }
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    const u32 own = ((const u32*)&row_sums[8 * tile])[lane()];
    first.add_offsets(sums[0][tile], own), second.add_offsets(sums[1][tile], own);
  }
}
