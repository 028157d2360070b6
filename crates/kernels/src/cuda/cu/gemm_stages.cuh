// What comes before and after the products of a step of many rows.

// Norms and selects rows, and turns them into halves or int8, in whole slabs. Each row is scaled to fit halves, and has
// a factor that undoes this and divides by its norm. A block does one row, and a warp some of its slabs.
//
// `wgmma` takes its inner index in order, but a lane's weights are 32 consecutive ones. So if PERMUTED, pair
// 16m + 2s + h of a slab goes to place 8s + 4h + m.
template <class C> INLINE void prepare_rows(const PrepareRowsArgs& args) {
  constexpr int SLABS = ceil_div(C::WIDTH, SLAB_COLUMNS), OWN = ceil_div(SLABS, C::WARPS);
  struct Shared { float squares[C::WARPS]; u32 sizes[C::WARPS]; uint2 logs[C::WARPS]; };
  Shared& memory = shared<Shared, C::SHARED_BYTES>();
  const int row = blockIdx.x, me = warp();
  if (row >= row_count<C::SELECTED>(args.input.step) * C::ROWS_A_TOKEN) return;
  const auto* from =
      at<const typename C::Input>(args.input.edge) + u64(source_row<C::SELECTED>(args.input.step, row)) * C::WIDTH;
  auto column = [&](int i) { return (i * C::WARPS + me) * SLAB_COLUMNS + 4 * lane(); };
  float4 values[OWN], gains[OWN];
  UNROLL for (int i = 0; i < (C::NORMED ? OWN : 0); i++)
    gains[i] = column(i) < C::WIDTH ? load4(at<const float>(args.input.gains) + column(i)) : float4{};
  Launched().wait();
  UNROLL for (int i = 0; i < OWN; i++) values[i] = column(i) < C::WIDTH ? load4(from + column(i)) : float4{};
  float sum = 0;
  u32 size = 0;
  // A float's bits grow as its logarithm does. These are the sum of the pieces' high bits, and their count.
  uint2 logs = {};
  UNROLL for (int i = 0; i < OWN; i++) {
    if (C::NORMED) sum += squares(values[i]), values[i] = values[i] * gains[i];
    size = max(size, Range::size(values[i]));
    const u32 top = C::INT8 ? __float_as_uint(piece_top(values[i])) >> 16 : 0;
    if (top && lane() % 8 == 0) logs.x += top, logs.y++;
  }
  if (C::INT8) logs = {__reduce_add_sync(ALL_LANES, logs.x), __reduce_add_sync(ALL_LANES, logs.y)};
  if (C::NORMED) sum = lane_sum(sum);
  size = __reduce_max_sync(ALL_LANES, size);
  if (lane() == 0) memory.squares[me] = sum, memory.sizes[me] = size, memory.logs[me] = logs;
  __syncthreads();
  sum = 0, logs = {};
  UNROLL for (int i = 0; i < C::WARPS; i++) {
    sum += memory.squares[i], size = max(size, memory.sizes[i]);
    logs.x += memory.logs[i].x, logs.y += memory.logs[i].y;
  }

  const Range range(size);
  constexpr float ROOM = C::INT8 ? 16 : 1;
  const float scale = range.scale * (1 / ROOM);
  const float divisor = C::NORMED ? rsqrtf(sum * (1.0f / C::WIDTH) + args.input.epsilon) : 1;
  if (thread() == 0) at<float>(args.factors)[row] = range.inverse * ROOM * divisor;
  UNROLL for (int i = 0; i < OWN; i++) {
    const int slab = i * C::WARPS + me;
    if (slab >= SLABS) continue;
    const float4 v = values[i] * scale;
    u32* pairs = at<u32>(args.output) + (u64(row) * SLABS + slab) * (4 * C::CHUNKS);
    u32* permuted = pairs + lane() % 8 * 8 + lane() / 8;
    if (C::INT8) store_int8(pairs, v, scale * __uint_as_float(logs.x / max(logs.y, 1u) << 16));
    else if (C::PERMUTED) permuted[0] = pack(v.x, v.y), permuted[4] = pack(v.z, v.w);
    else ((uint2*)pairs)[lane()] = {pack(v.x, v.y), pack(v.z, v.w)};
  }
}

// A warp routes one row.
template <class C> INLINE void route_rows(const RouteRowsArgs& args) {
  const int row = blockIdx.x * C::WARPS + warp();
  if (row >= row_count<false>(args.step)) return;
  Router<C> router;
  router.load_biases(args.route), router.load(args.route, row);
  router.choose();
  router.store(args.route, row);
}

// One block sorts the rows of a routed edge by expert, and cuts each expert's into tiles. The order among one
// expert's rows varies from run to run; no result depends on it.
template <class C> INLINE void group_by_expert(const GroupArgs& args) {
  constexpr int THREADS = C::WARPS * 32;
  static_assert(C::EXPERTS <= THREADS, "a thread for each expert");
  struct Shared { int counts[C::EXPERTS]; uint2 sums[C::WARPS]; };
  Shared& memory = shared<Shared, C::SHARED_BYTES>();
  const int choices = row_count<false>(args.step) * C::TOP_K, expert = thread();
  const int* experts = at<const int>(args.experts);
  ExpertTile* tiles = at<ExpertTile>(args.tiles);

  if (expert < C::EXPERTS) memory.counts[expert] = 0;
  __syncthreads();
  Launched().wait();
  _Pragma("unroll 8") for (int i = thread(); i < choices; i += THREADS) atomicAdd(&memory.counts[experts[i]], 1);
  __syncthreads();
  const int count = expert < C::EXPERTS ? memory.counts[expert] : 0, own_tiles = ceil_div(count, C::TILE_ROWS);
  const uint2 through = {lane_scan(count), lane_scan(own_tiles)};
  if (lane() == 31) memory.sums[expert / 32] = through;
  __syncthreads();
  u32 first = through.x - count, tile = through.y - own_tiles, used = 0;
  UNROLL for (int i = 0; i < ceil_div(C::EXPERTS, 32); i++) {
    if (i < expert / 32) first += memory.sums[i].x, tile += memory.sums[i].y;
    used += memory.sums[i].y;
  }
  // From here on, a count is where the expert's next row goes.
  if (expert < C::EXPERTS) memory.counts[expert] = first;
  for (int left = count; left > 0; left -= C::TILE_ROWS, first += C::TILE_ROWS)
    tiles[tile++] = {u32(expert), first, u32(min(left, C::TILE_ROWS))};
  for (u32 unused = used + thread(); unused < args.tile_count; unused += THREADS) tiles[unused].count = 0;
  __syncthreads();
  _Pragma("unroll 8") for (int i = thread(); i < choices; i += THREADS)
    at<int>(args.order)[atomicAdd(&memory.counts[experts[i]], 1)] = i;
}

// Adds up each row's experts' products. A thread does four neighbours in each of a pair of strips, which two quads have
// packed. The grid's second dimension runs over rows.
template <class C> INLINE void sum_experts(const CombineArgs& args) {
  constexpr int THREADS = 4 * ceil_div(C::HEIGHT, PackedProducts::COLUMNS);
  const int row = blockIdx.y, me = blockIdx.x * blockDim.x + thread();
  if (row >= row_count<false>(args.step) || me >= THREADS) return;
  const int first = me / 4 * PackedProducts::COLUMNS + me % 4 * 4, columns[2] = {first, first + STRIP_ROWS};
  float4 sums[2] = {};
  UNROLL for (int slot = 0; slot < C::TOP_K; slot++) {
    const u64 choice = row * C::TOP_K + slot;
    const uint4 words = __ldcg(at<const uint4>(args.input) + choice * THREADS + me);
    const float4 a = PackedProducts::unpack({words.x, words.y}), b = PackedProducts::unpack({words.z, words.w});
    float4 products[2] = {{a.x, a.y, b.x, b.y}, {a.z, a.w, b.z, b.w}};
    UNROLL for (int plane = 0; plane < 2; plane++) {
      if (C::BIASED && columns[plane] < C::HEIGHT) {
        const float* biases = at<const float>(args.bias) + at<const int>(args.experts)[choice] * C::HEIGHT;
        products[plane] = products[plane] + __ldg((const float4*)(biases + columns[plane]));
      }
      sums[plane] = sums[plane] + products[plane] * at<const float>(args.shares)[choice];
    }
  }
  const u64 start = u64(row) * C::HEIGHT;
  float4 residuals[2] = {};
  UNROLL for (int plane = 0; plane < 2; plane++) {
    if (args.residual && columns[plane] < C::HEIGHT)
      residuals[plane] = load4(at<const float>(args.residual) + start + columns[plane]);
  }
  UNROLL for (int plane = 0; plane < 2; plane++) {
    if (columns[plane] < C::HEIGHT)
      store4(at<float>(args.output) + start + columns[plane], sums[plane] * args.scale + residuals[plane]);
  }
}
