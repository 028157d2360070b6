// What surrounds a layer's experts when they do not all live on the card:
//
//   post_rows, ask_for_experts, fetch_experts, (gate, combine), await_cpu, add_cpu_sums
//
// The host answers the first request with a manifest, and starts its own workers. An expert that they compute is all
// zeros to the gate and the combine. A block takes whole rows, so a single row never leaves block 0, which also asks.

// Gives the host each row's input, experts and shares.
template <class C, class Turn = Launched> INLINE void post_rows(const PostArgs& args, Turn turn = {}) {
  turn.wait();
  for (int row = blockIdx.x; row < row_count<false>(args.step); row += gridDim.x) {
    Router<C> router;
    const bool routes = warp() == 0;
    if (routes) router.load_biases(args.route), router.load(args.route, row);
    for (int i = row * C::WIDTH + 4 * thread(); i < (row + 1) * C::WIDTH; i += 4 * C::WARPS * 32)
      store4(at<float>(args.inputs) + i, load4(at<const typename C::Input>(args.edge) + i));
    if (routes) router.choose(), router.store(args.route, row);
  }
}

// By one thread. Once a request has failed, no other is made: the step runs to its end, and the host discards it.
INLINE int call_host(const HostLink& link, u32 service) {
  u32* failure = &at<Manifest>(link.manifest)->failure;
  if (const u32 earlier = __ldcg(failure)) return -int(earlier);
  const mk::Io& io = *(const mk::Io*)link.io;
  const u32 arguments[] = {link.layer, u32(row_count<false>(link.step))};
  const int reply = io.wait(io.call(service, arguments, 2));
  if (reply < 0) *failure = at<Manifest>(link.offered)->failure = -reply;
  return reply;
}

template <class C> INLINE void point_all_at(const PlaceArgs& args, Address matrix) {
  for (u32 expert = thread(); expert < args.experts; expert += C::WARPS * 32) {
    UNROLL for (int i = 0; i < 3; i++) at<Address>(args.tables[i])[expert] = matrix;
  }
}

// Copies the host's manifest to the card, and points the tables at its places.
template <class C> INLINE void follow_manifest(const PlaceArgs& args, u32 summary) {
  for (u32 index = thread(); index < place_count(summary); index += C::WARPS * 32) {
    const ExpertPlace place = read_place(args.link.offered, index);
    places(args.link.manifest)[index] = place;
    UNROLL for (int i = 0; i < 3; i++)
      at<Address>(args.tables[i])[place.expert] = place.slot ? place.slot + args.starts[i] : args.zeros;
  }
  if (thread() == 0) at<Manifest>(args.link.manifest)->summary = summary;
}

template <class C, class Turn = Launched> INLINE void ask_for_experts(const PlaceArgs& args, Turn turn = {}) {
  turn.wait();
  if (blockIdx.x > 0) return;
  int& reply = shared<int, C::SHARED_BYTES>();
  if (thread() == 0) reply = call_host(args.link, ASK_SERVICE);
  __syncthreads();
  if (reply < 0) point_all_at<C>(args, args.zeros);
  follow_manifest<C>(args, max(reply, 0));
}

// For a step that the host leads. The products pass over every expert that the manifest leaves out.
template <class C> INLINE void map_experts(const PlaceArgs& args) {
  const u32 summary = read_summary(args.link.offered);
  point_all_at<C>(args, 0);
  __syncthreads();
  follow_manifest<C>(args, summary);
}

// The time of this request tells the host how long the card's share took.
template <class C, class Turn = Launched> INLINE void await_cpu(const HostLink& link, Turn turn = {}) {
  turn.wait();
  if (blockIdx.x == 0 && thread() == 0 && read_summary(link.manifest) >= SUMMARY_MOVE) call_host(link, AWAIT_SERVICE);
}

template <class C, class Turn = Launched> INLINE void add_cpu_sums(const AddArgs& args, Turn turn = {}) {
  turn.wait();
  const int rows = row_count<false>(args.step);
  if (read_summary(args.manifest) < SUMMARY_CPU) return;
  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    for (int i = row * args.width + 4 * thread(); i < (row + 1) * args.width; i += 4 * C::WARPS * 32) {
      const float4 sum = __ldcv((const float4*)(at<const float>(args.sums) + i));
      store4(at<float>(args.output) + i, load4(at<const float>(args.output) + i) + sum * args.scale);
    }
  }
}
