// Products with many rows of activations, dense or grouped by expert.
//
// A block takes a tile of up to TILE_ROWS rows, which it streams through shared memory a slab at a time. Each warp
// has two strips to itself: neighbours in one matrix or, when GATED, the same strip of the gate and of the up matrix.
// Weights go from memory straight to registers, and are unpacked once for the whole tile. The grid's first dimension
// runs over strips and its second over tiles.
//
// A step of a few dozen rows is bound by latency instead, and has short tiles of eight rows. Those take so few
// registers that a multiprocessor holds several blocks, and PARTS warps share the slabs of each pair of strips.

template <class C> struct Gemm {
  static constexpr int SLABS = ceil_div(C::WIDTH, SLAB_COLUMNS), STRIPS = ceil_div(C::HEIGHT, STRIP_ROWS);
  static constexpr int ROWS_A_COPY = C::WARPS * 2;
  using Weights = Planes<typename C::First, typename C::Second>;
  struct Shared {
    union {
      uint4 chunks[C::STAGES][C::TILE_ROWS][16];
      float parts[C::WARPS][8][32];
    };
    int rows[C::TILE_ROWS];  // of the output
  };

  const GemmArgs& args;
  Shared& memory;
  Address matrices[2];
  int strips[2], count, expert;

  // Of this lane's two rows of a plane's strip.
  INLINE float2 bias(int plane) const {
    const float* biases = at<const float>(args.biases[plane]);
    const int row = strips[plane] * STRIP_ROWS + 2 * quad();
    auto read = [&](int of) { return biases && of < C::HEIGHT ? __ldg(biases + expert * C::HEIGHT + of) : 0; };
    return {read(row), read(row + 1)};
  }

  // Two results that are neighbours in the output.
  INLINE void emit(int tile_row, int strip, float a, float b) const {
    const int row = strip * STRIP_ROWS + 2 * quad();
    if (row >= C::HEIGHT) return;
    const u64 index = u64(memory.rows[tile_row]) * C::HEIGHT + row;
    const float* residual = at<const float>(args.residual) + index;
    auto* output = at<typename C::Output>(args.output) + index;
    if (C::CAPPED) a = soft_cap(a, args.cap), b = soft_cap(b, args.cap);
    const float scale =
        args.scale * (C::WEIGHTED ? Sigmoid::of(__ldg(at<const float>(args.logits) + memory.rows[tile_row])) : 1);
    a *= scale, b *= scale;
    if (C::HEIGHT % 2 == 0) {
      const float2 addend = C::RESIDUAL ? __ldcg((const float2*)residual) : float2{};
      store2(output, a + addend.x, b + addend.y);
    } else {
      store1(output, a + (C::RESIDUAL ? residual[0] : 0));
      if (row + 1 < C::HEIGHT) store1(output + 1, b + (C::RESIDUAL ? residual[1] : 0));
    }
  }

  // One group of eight rows, read straight from memory. No warp waits for another until the parts are added up.
  INLINE void run_short() const {
    struct Operands { Weights weights; uint4 inputs[4]; };
    const u64 loaded[2] = {u32(min(strips[0], STRIPS - 1)), u32(min(strips[1], STRIPS - 1))};
    const Half* row = at<const Half>(args.input) + memory.rows[min(quad(), count - 1)] / C::OUTPUTS_A_ROW * C::WIDTH;
    auto load = [&](int slab) {
      Operands operands;
      operands.weights.template load<C::ROUTED>(matrices, C::WIDTH, loaded, slab);
      UNROLL for (int eighth = 0; eighth < 4; eighth++) {
        const int column = slab * SLAB_COLUMNS + member() * 32 + eighth * 8;
        const bool present = C::WIDTH % SLAB_COLUMNS == 0 || column < C::WIDTH;
        operands.inputs[eighth] = present ? __ldg((const uint4*)(row + column)) : uint4{};
      }
      return operands;
    };

    const int me = warp(), part = me % C::PARTS;
    float sums[2][1][4] = {};
    Operands next = load(part);
    ROLLED for (int slab = part; slab < SLABS; slab += C::PARTS) {
      const Operands current = next;
      if (slab + C::PARTS < SLABS) next = load(slab + C::PARTS);
      current.weights.multiply(slab, sums, [&](int, int eighth) { return current.inputs[eighth]; });
    }
    if (C::PARTS > 1) {
      UNROLL for (int i = 0; i < 8; i++) memory.parts[me][i][lane()] = sums[i / 4][0][i % 4];
      __syncthreads();
      if (part > 0) return;
      UNROLL for (int i = 8; i < 8 * C::PARTS; i++)
        sums[i / 4 % 2][0][i % 4] += memory.parts[me + i / 8][i % 8][lane()];
    }
    finish(sums);
  }

  // TILES counts groups of eight rows.
  template <int TILES> INLINE void run() const {
    constexpr int COPIES = ceil_div(TILES * 8, ROWS_A_COPY);
    const int chunk = thread() % 16, first_row = thread() / 16;
    u32 sources[COPIES];
    UNROLL for (int i = 0; i < COPIES; i++)
      sources[i] = memory.rows[min(first_row + i * ROWS_A_COPY, count - 1)] / C::OUTPUTS_A_ROW * C::WIDTH;
    auto copy = [&](int slab) {
      const int column = slab * SLAB_COLUMNS + chunk * 8;
      const bool present = C::WIDTH % SLAB_COLUMNS == 0 || column < C::WIDTH;
      UNROLL for (int i = 0; i < COPIES; i++) {
        const int row = first_row + i * ROWS_A_COPY;
        if (slab < SLABS && row < TILES * 8)
          copy_async(&memory.chunks[slab % C::STAGES][row][chunk_place(row, chunk)],
                     at<const Half>(args.input) + sources[i] + (present ? column : 0), present);
      }
      commit_copies();
    };

    const u64 loaded[2] = {u32(min(strips[0], STRIPS - 1)), u32(min(strips[1], STRIPS - 1))};
    Weights next;
    next.template load<false>(matrices, C::WIDTH, loaded, 0);
    UNROLL for (int slab = 0; slab < C::STAGES - 1; slab++) copy(slab);

    float sums[2][TILES][4] = {};
    ROLLED for (int slab = 0; slab < SLABS; slab++) {
      await_copies<C::STAGES - 2>();
      __syncthreads();
      const Weights current = next;
      next.template load<false>(matrices, C::WIDTH, loaded, min(slab + 1, SLABS - 1));
      copy(slab + C::STAGES - 1);
      const auto& rows = memory.chunks[slab % C::STAGES];
      current.multiply(slab, sums,
          [&](int tile, int eighth) { return read_chunk(rows[tile * 8 + quad()], quad(), eighth); });
    }
    finish(sums);
  }

  template <int TILES> INLINE void finish(float (&sums)[2][TILES][4]) const {
    UNROLL for (int plane = 0; plane < (C::BIASED ? 2 : 0); plane++) {
      const float2 biases = bias(plane);
      UNROLL for (int i = 0; i < 4 * TILES; i++) sums[plane][i / 4][i % 4] += i % 4 < 2 ? biases.x : biases.y;
    }
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      UNROLL for (int i = 0; i < 2; i++) {
        const int row = tile * 8 + 2 * member() + i;
        if (row >= count) continue;
        const float(&first)[4] = sums[0][tile], (&second)[4] = sums[1][tile];
        if constexpr (C::GATED) {
          emit(row, strips[0], C::Gating::join(first[i], second[i]), C::Gating::join(first[i + 2], second[i + 2]));
        } else {
          emit(row, strips[0], first[i], first[i + 2]);
          emit(row, strips[1], second[i], second[i + 2]);
        }
      }
    }
  }
};

template <class C> INLINE void gemm(const GemmArgs& args) {
  const int unit = (blockIdx.x * C::WARPS + warp()) / C::PARTS;
  Gemm<C> product = {args, shared<typename Gemm<C>::Shared, C::SHARED_BYTES>(), {args.first, args.second},
                     {C::GATED ? unit : 2 * unit, C::GATED ? unit : 2 * unit + 1}};
  int first = blockIdx.y * C::TILE_ROWS;
  if (C::ROUTED) {
    const ExpertTile tile = at<const ExpertTile>(args.tiles)[blockIdx.y];
    first = tile.first, product.count = tile.count, product.expert = tile.expert;
    if (tile.count == 0) return;
    UNROLL for (int plane = 0; plane < 2; plane++)
      product.matrices[plane] = at<const Address>(product.matrices[plane])[tile.expert];
    // An expert that is not on the card has its turn in another launch.
    if (!product.matrices[0]) return;
  } else {
    product.count = min(row_count<C::SELECTED>(args.step) - first, C::TILE_ROWS);
    if (product.count <= 0) return;
  }
  for (int row = thread(); row < product.count; row += C::WARPS * 32)
    product.memory.rows[row] = C::ROUTED ? at<const int>(args.order)[first + row] : first + row;
  __syncthreads();

  if constexpr (C::TILE_ROWS == 8) product.run_short();
  else if (product.count <= C::TILE_ROWS / 4) product.template run<C::TILE_ROWS / 32>();
  else if (product.count <= C::TILE_ROWS / 2) product.template run<C::TILE_ROWS / 16>();
  else product.template run<C::TILE_ROWS / 8>();
}
