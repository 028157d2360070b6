// An encoder's attention and pooling. A step holds each of its sequences whole, so a row's position says where its
// sequence starts.

// Keys as [key][dimension] and values as [dimension][key], which is how `mma` takes each. The padding spreads the rows
// over the banks.
template <int TILE, int DIM> struct EncoderTile {
  Half keys[TILE][DIM + 8], values[DIM][TILE + 8];
  u32 sequences[TILE];
};

// Flash attention. A block takes one head of TILE rows of the step, and each warp 16 of them. The rows may belong to
// several sequences, so the block goes over the keys of all of those, and a query skips the keys of the others.
template <class C> INLINE void bidirectional_attention(const BidirectionalArgs& args) {
  constexpr int TILE = 16 * C::WARPS, STEPS = ceil_div(C::HEAD_DIM, 16), DIM = 16 * STEPS;
  constexpr u32 NO_KEY = ~0u;
  const int rows = row_count<false>(args.step), first_row = blockIdx.x * TILE;
  if (first_row >= rows) return;
  auto& tile = shared<EncoderTile<TILE, DIM>, C::SHARED_BYTES>();
  const auto sequence = [&](int row) { return __ldcg(&slots(args.step)[row].sequence); };
  const auto head = [&](Address edge, int row) {
    return at<float>(edge) + (u64(row) * C::HEADS + blockIdx.y) * C::HEAD_DIM;
  };
  const auto pair = [](const Half& first) { return *(const u32*)&first; };

  // A thread has part of two rows. Those past the end repeat the last, and are not written.
  const int last_row = min(first_row + TILE, rows) - 1, own_row = first_row + 16 * warp() + quad();
  u32 queries[STEPS][4], own[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = min(own_row + 8 * half, last_row);
    own[half] = sequence(row);
    UNROLL for (int eighth = 0; eighth < 2 * STEPS; eighth++) {
      const int column = 8 * eighth + 2 * member();
      const float2 query =
          column < C::HEAD_DIM ? __ldcg((const float2*)(head(args.edges[QUERY], row) + column)) : float2{};
      queries[eighth / 2][eighth % 2 * 2 + half] = pack_saturating(query.x, query.y);
    }
  }

  float sums[2 * STEPS][4] = {}, largest[2] = {LOWEST, LOWEST}, totals[2] = {};
  int first = first_row - int(__ldcg(&slots(args.step)[first_row].position));
  ROLLED for (; first <= last_row || (first < rows && sequence(first) == sequence(last_row)); first += TILE) {
    __syncthreads();
    ROLLED for (int piece = thread(); piece < TILE * DIM / 4; piece += 32 * C::WARPS) {
      const int key = piece / (DIM / 4), column = piece % (DIM / 4) * 4;
      const bool exists = first + key < rows && column < C::HEAD_DIM;
      store4(&tile.keys[key][column], exists ? load4(head(args.edges[KEY], first + key) + column) : float4{});
      const float4 value = exists ? load4(head(args.edges[VALUE], first + key) + column) : float4{};
      store1(&tile.values[column][key], value.x), store1(&tile.values[column + 1][key], value.y);
      store1(&tile.values[column + 2][key], value.z), store1(&tile.values[column + 3][key], value.w);
      if (column == 0) tile.sequences[key] = exists ? sequence(first + key) : NO_KEY;
    }
    __syncthreads();

    float scores[TILE / 8][4] = {};
    UNROLL for (int eighth = 0; eighth < TILE / 8; eighth++) {
      UNROLL for (int step = 0; step < STEPS; step++) {
        const Half* key = &tile.keys[8 * eighth + quad()][16 * step + 2 * member()];
        const u32* query = queries[step];
        mma(scores[eighth], query[0], query[1], query[2], query[3], pair(key[0]), pair(key[8]));
      }
    }

    UNROLL for (int half = 0; half < 2; half++) {
      const auto score = [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
      const auto is_seen = [&](int i) { return tile.sequences[i / 2 * 8 + 2 * member() + i % 2] == own[half]; };
      float peak = largest[half];
      UNROLL for (int i = 0; i < TILE / 4; i++) {
        score(i) *= args.scale * LOG2_E;
        if (is_seen(i)) peak = fmaxf(peak, score(i));
      }
      peak = lane_max<4>(peak);
      const float fade = exp2_fast(largest[half] - peak);
      largest[half] = peak, totals[half] *= fade;
      UNROLL for (int i = 0; i < 4 * STEPS; i++) sums[i / 2][2 * half + i % 2] *= fade;
      UNROLL for (int i = 0; i < TILE / 4; i++) totals[half] += score(i) = is_seen(i) ? exp2_fast(score(i) - peak) : 0;
    }

    UNROLL for (int step = 0; step < TILE / 16; step++) {
      const float *low = scores[2 * step], *high = scores[2 * step + 1];
      const u32 weights[4] =
          {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]), pack(high[2], high[3])};
      UNROLL for (int eighth = 0; eighth < 2 * STEPS; eighth++) {
        const Half* value = &tile.values[8 * eighth + quad()][16 * step + 2 * member()];
        mma(sums[eighth], weights[0], weights[1], weights[2], weights[3], pair(value[0]), pair(value[8]));
      }
    }
  }

  UNROLL for (int half = 0; half < 2; half++) {
    const float factor = 1 / lane_sum<4>(totals[half]);
    UNROLL for (int eighth = 0; eighth < 2 * STEPS; eighth++) {
      const int row = own_row + 8 * half, column = 8 * eighth + 2 * member();
      if (row < rows && column < C::HEAD_DIM)
        store2(head(args.output, row) + column, sums[eighth][2 * half] * factor, sums[eighth][2 * half + 1] * factor);
    }
  }
}

// A thread takes one column of one output.
template <class C> INLINE void pool(const PoolArgs& args) {
  const int column = blockIdx.y * 32 * C::WARPS + thread();
  if (blockIdx.x >= row_count<true>(args.step) || column >= C::WIDTH) return;
  const int row = source_row<true>(args.step, blockIdx.x);
  Run rows = {row, row + 1};
  if constexpr (C::MEAN) {
    int run = 0;
    do rows = run_at(args.step, run++);
    while (rows.end <= row);
  }
  float sum = 0;
  for (int other = rows.begin; other < rows.end; other++)
    sum += __ldcg(at<float>(args.input) + u64(other) * C::WIDTH + column);
  at<float>(args.output)[u64(blockIdx.x) * C::WIDTH + column] = sum / (rows.end - rows.begin);
}
