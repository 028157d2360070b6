// The product stages of a step of up to ROWS rows, each one kernel. See gemv.cuh for how threads share the work.

// This lane's four elements of a slab of a row.
template <int WIDTH, class T> INLINE float4 slab_elements(const T* row, int slab) {
  const u32 column = slab * SLAB_COLUMNS + 4 * lane();
  return WIDTH % SLAB_COLUMNS == 0 || column < WIDTH ? load4(row + column) : float4{};
}

// A job whose matrices are known from the start.
struct Unrouted {
  static constexpr bool ROUTES = false, ONE_SOURCE = true;
  template <class Turn> INLINE void locate(Turn&) {}
  INLINE void route() {}
  template <class Turn> INLINE void requested(Turn&) {}
};

// What the jobs that read a stage's `Input` have in common.
template <class C> struct GemvInput : Unrouted {
  static constexpr int SLABS = ceil_div(C::WIDTH, SLAB_COLUMNS);
  static constexpr bool NORMED = C::NORMED;
  const InputArgs& from;
  const int rows = C::ROWS == 1 ? 1 : row_count<C::SELECTED>(from.step);

  INLINE GemvInput(const InputArgs& from) : from(from) {}
  // Past the last row it reads that again, so that no load waits behind a branch.
  INLINE float4 read(int row, int slab, int heads = 1, int head = 0) const {
    const u64 source = source_row<C::SELECTED>(from.step, min(row, rows - 1)) * heads + head;
    return slab_elements<C::WIDTH>(at<const typename C::Input>(from.edge) + source * C::WIDTH, slab);
  }
  INLINE float4 gains(int slab) const { return slab_elements<C::WIDTH>(at<const float>(from.gains), slab); }
  INLINE float weight(int, int) const { return 1; }
  INLINE float normalizer(float squares) const {
    return NORMED ? rsqrtf(squares * (1.0f / C::WIDTH) + from.epsilon) : 1;
  }
};

// A group is a head.
template <class C, class Format> struct ProjectJob : GemvInput<C> {
  using Weights = Planes<Format>;
  static constexpr int COLUMNS = C::ROWS;
  static constexpr bool ONE_SOURCE = C::HEADS == 1;
  const ProductArgs& product;

  INLINE ProjectJob(const InputArgs& input, const ProductArgs& product) : GemvInput<C>(input), product(product) {}
  INLINE void load(Weights& planes, int group, u64 strip, int slab) const {
    planes.load({product.weights + u64(source(group)) * C::MATRIX_BYTES}, C::WIDTH, {strip}, slab);
  }
  INLINE int columns() const { return this->rows; }
  INLINE int source(int group) const { return ONE_SOURCE ? 0 : group; }
  INLINE float4 input(int group, int column, int slab) const {
    return this->read(column, slab, C::HEADS, source(group));
  }
  INLINE bool within(int row, int column) const { return row < product.height && column < this->rows; }
  struct Addend { float residual, bias, logit; };
  INLINE Addend addend(int, int row, int column) const {
    if (!within(row, column)) return {};
    return {product.residual ? __ldcg(at<const float>(product.residual) + column * product.height + row) : 0,
            C::BIASED && product.bias ? __ldg(at<const float>(product.bias) + row) : 0,
            C::WEIGHTED ? __ldcg(at<const float>(product.logits) + column) : 0};
  }
  INLINE void finish(int group, int row, int column, const float (&sums)[1], float squares,
      const Addend& addend) const {
    if (!within(row, column)) return;
    float result = this->normalizer(squares) * sums[0];
    if (C::BIASED) result += addend.bias;
    if (C::CAPPED && product.cap != 0) result = soft_cap(result, product.cap);
    if (C::WEIGHTED) result *= Sigmoid::of(addend.logit);
    at<float>(product.output)[(column * C::HEADS + source(group)) * product.height + row] =
        fmaf(product.scale, result, addend.residual);
  }
};

// Each product has a run of blocks to itself.
template <class C, class Turn = Launched> INLINE void project_gemv(const ProjectArgs& args, Turn turn = {}) {
  int index = 0;
  UNROLL for (int i = 1; i < C::PRODUCTS; i++) index += blockIdx.x >= args.products[i].first_block;
  const ProductArgs& product = args.products[index];
  with_format(typename C::Formats(), product.format, [&](auto format) {
    using Job = ProjectJob<C, decltype(format)>;
    Job job(args.inputs[index], product);
    Gemv<C, Job> gemv(job, shared<typename Gemv<C, Job>::Shared, C::SHARED_BYTES>(),
        ceil_div(product.height, STRIP_ROWS));
    gemv.run(C::HEADS, blockIdx.x - product.first_block, product.waves, turn);
  });
}

// Where a single row's experts' matrices for the stage after the gate lie. In the megakernel it outlives the gate, so
// that those weights can be asked for before their turn.
__shared__ Address next_matrices[32];

// Each row's experts, and where the experts' matrices lie.
template <class C, int PLANES> struct Routing {
  Address tables[PLANES][C::EXPERTS];
  int experts[C::ROWS * C::TOP_K];
};

// Copies address tables to shared memory. The last threads do it, since the first have the choices to read.
template <class C, int PLANES> struct TableCopy {
  static constexpr int THREADS = C::WARPS * 32, ROUNDS = ceil_div(C::EXPERTS, THREADS);
  Address found[ROUNDS][PLANES] = {};

  static INLINE int expert(int round) { return (round + 1) * THREADS - 1 - thread(); }
  INLINE void load(const Address (&tables)[PLANES]) {
    UNROLL for (int i = 0; i < ROUNDS * PLANES; i++)
      if (expert(i / PLANES) < C::EXPERTS)
        found[i / PLANES][i % PLANES] = __ldcg(at<const Address>(tables[i % PLANES]) + expert(i / PLANES));
  }
  INLINE void store(Routing<C, PLANES>& routing) const {
    UNROLL for (int i = 0; i < ROUNDS * PLANES; i++)
      if (expert(i / PLANES) < C::EXPERTS)
        routing.tables[i % PLANES][expert(i / PLANES)] = found[i / PLANES][i % PLANES];
  }
};

// A dense gate is one group with a column for each row. A routed one has a group of one column for each row and slot.
template <class C> struct GateJob : GemvInput<C> {
  using Weights = typename C::Weights;
  static constexpr int PLANES = Weights::COUNT, COLUMNS = C::ROUTED ? 1 : C::ROWS;
  static constexpr bool ROUTES = C::ROUTED;
  struct Shared { GemvShared<C, PLANES, COLUMNS> gemv; Routing<C, 3> routing; };
  const GateArgs& args;
  Routing<C, 3>& routing = shared<Shared, C::SHARED_BYTES>().routing;
  TableCopy<C, 3> tables;
  Router<C> router;

  INLINE GateJob(const GateArgs& args) : GemvInput<C>(args.input), args(args) {}

  template <class Turn> INLINE void locate(Turn&) {
    if (C::ROUTED) tables.load({args.gate, args.up, args.next}), router.load_biases(args.route);
  }
  // Every block routes every row, which is quicker than waiting for one that does.
  INLINE void route() {
    if (!C::ROUTED) return;
    const int row = warp();
    if (row < this->rows) router.load(args.route, row);
    tables.store(routing);
    if (row < this->rows) {
      router.choose();
      if (lane() < C::TOP_K) routing.experts[row * C::TOP_K + lane()] = router.expert;
    }
    __syncthreads();
  }
  // The next kernel reads the choices before its wait, so it may start only when they are in L2.
  template <class Turn> INLINE void requested(Turn& turn) {
    if (!C::ROUTED) return;
    const int row = warp();
    if (blockIdx.x == C::BLOCKS - 1) {
      if (row < this->rows) router.store(args.route, row);
      if (DEPENDENT_LAUNCH) __threadfence(), __syncthreads();
    }
    turn.trigger();
    if (Turn::RESIDENT && thread() < C::TOP_K) next_matrices[lane()] = routing.tables[2][router.expert];
  }
  INLINE void load(Weights& planes, int group, u64 strip, int slab) const {
    const int expert = C::ROUTED ? routing.experts[group] : 0;
    const Address gate = C::ROUTED ? routing.tables[0][expert] : args.gate;
    if constexpr (PLANES == 1) planes.load({gate}, C::WIDTH, {strip}, slab);
    else planes.load({gate, C::ROUTED ? routing.tables[1][expert] : args.up}, C::WIDTH, {strip, strip}, slab);
  }
  INLINE int columns() const { return C::ROUTED ? 1 : this->rows; }
  INLINE int source(int group) const { return C::ROUTED && C::ROWS > 1 ? group / C::TOP_K : 0; }
  INLINE float4 input(int group, int column, int slab) const { return this->read(source(group) + column, slab); }
  struct Addend { float biases[PLANES]; };
  INLINE Addend addend(int group, int row, int) const {
    Addend addend = {};
    UNROLL for (int plane = 0; plane < (C::BIASED ? PLANES : 0); plane++) {
      const float* biases = at<const float>(args.biases[plane]);
      if (biases && row < C::HEIGHT)
        addend.biases[plane] = __ldg(biases + (C::ROUTED ? routing.experts[group] * C::HEIGHT : 0) + row);
    }
    return addend;
  }
  INLINE void finish(int group, int row, int column, const float (&sums)[PLANES], float squares,
      const Addend& addend) const {
    const float scale = this->normalizer(squares);
    auto product = [&](int plane) {
      return C::BIASED ? fmaf(scale, sums[plane], addend.biases[plane]) : scale * sums[plane];
    };
    if (row < C::HEIGHT && column < this->rows)
      store1(at<float>(args.output) + (group + column) * C::HEIGHT + row,
          C::Gating::join(product(0), product(PLANES - 1)));
  }
};

template <class C, class Turn = Launched> INLINE void gate_gemv(const GateArgs& args, Turn turn = {}) {
  using Job = GateJob<C>;
  Job job(args);
  Gemv<C, Job> gemv(job, shared<typename Job::Shared, C::SHARED_BYTES>().gemv, ceil_div(C::HEIGHT, STRIP_ROWS));
  const int groups = C::ROUTED ? job.rows * C::TOP_K : 1;
  // In the megakernel, a shared expert thus has the blocks that the routed ones leave.
  gemv.run(groups, C::ROUTED ? blockIdx.x : gridDim.x - 1 - blockIdx.x, gemv.even_share(groups), turn);
}

// A group is a row. Its experts' strips count as one long strip, so the sum over experts is the product's own. A
// shared expert's may come last.
template <class C, bool RESIDENT> struct CombineJob : Unrouted {
  using Weights = Planes<typename C::Format>;
  static constexpr int PER_EXPERT = ceil_div(C::WIDTH, SLAB_COLUMNS), ROUTED_SLABS = C::TOP_K * PER_EXPERT;
  static constexpr int SLABS = ROUTED_SLABS + ceil_div(C::SHARED_WIDTH, SLAB_COLUMNS), COLUMNS = 1;
  static constexpr bool NORMED = false;
  struct Shared { GemvShared<C, 1, 1> gemv; Routing<C, 1> routing; };
  const CombineArgs& args;
  Routing<C, 1>& routing = shared<Shared, C::SHARED_BYTES>().routing;
  const int rows = C::ROWS == 1 ? 1 : row_count<false>(args.step);

  INLINE CombineJob(const CombineArgs& args) : args(args) {}
  template <class Turn> INLINE void locate(Turn& turn) {
    if constexpr (RESIDENT) {
      if (!turn.is_first()) return;
      if (thread() < C::TOP_K)
        next_matrices[thread()] = at<const Address>(args.table)[__ldcg(at<const int>(args.experts) + thread())];
      return __syncthreads();
    }
    TableCopy<C, 1> tables;
    tables.load({args.table});
    if (thread() < rows * C::TOP_K) routing.experts[thread()] = __ldcg(at<const int>(args.experts) + thread());
    tables.store(routing);
    __syncthreads();
  }
  INLINE int choice(int group, u32 slab) const { return group * C::TOP_K + slab / PER_EXPERT; }
  static INLINE bool is_shared(u32 slab) { return C::SHARED_WIDTH > 0 && slab >= ROUTED_SLABS; }
  INLINE void load(Weights& planes, int group, u64 strip, u32 slab) const {
    if (is_shared(slab)) return planes.load({args.shared}, C::SHARED_WIDTH, {strip}, slab - ROUTED_SLABS);
    const Address matrix =
        RESIDENT ? next_matrices[choice(0, slab)] : routing.tables[0][routing.experts[choice(group, slab)]];
    planes.load({matrix}, C::WIDTH, {strip}, slab % PER_EXPERT);
  }
  INLINE int columns() const { return 1; }
  INLINE int source(int group) const { return C::ROWS > 1 ? group : 0; }
  INLINE float4 input(int group, int, u32 slab) const {
    if (is_shared(slab))
      return slab_elements<C::SHARED_WIDTH>(at<const float>(args.shared_input) + group * C::SHARED_WIDTH,
          slab - ROUTED_SLABS);
    return slab_elements<C::WIDTH>(at<const float>(args.input) + choice(group, slab) * C::WIDTH,
        slab % PER_EXPERT);
  }
  INLINE float4 gains(int) const { return {}; }
  INLINE float weight(int group, int slab) const {
    if (!is_shared(slab)) return __ldcg(at<const float>(args.shares) + choice(group, slab));
    return args.shared_logits ? Sigmoid::of(__ldcg(at<const float>(args.shared_logits) + group)) : 1;
  }
  // Nothing is added up here, so that no thread waits for these loads before it multiplies.
  struct Addend { float residual, biases[C::TOP_K], shares[C::TOP_K]; };
  INLINE Addend addend(int group, int row, int) const {
    Addend addend = {};
    if (row >= C::HEIGHT) return addend;
    if (args.residual) addend.residual = __ldcg(at<const float>(args.residual) + group * C::HEIGHT + row);
    UNROLL for (int slot = 0; slot < (C::BIASED ? C::TOP_K : 0); slot++) {
      const int expert = __ldcg(at<const int>(args.experts) + group * C::TOP_K + slot);
      addend.shares[slot] = __ldcg(at<const float>(args.shares) + group * C::TOP_K + slot);
      addend.biases[slot] = __ldg(at<const float>(args.bias) + expert * C::HEIGHT + row);
    }
    return addend;
  }
  INLINE void finish(int group, int row, int, const float (&sums)[1], float, const Addend& addend) const {
    float sum = sums[0];
    UNROLL for (int slot = 0; slot < (C::BIASED ? C::TOP_K : 0); slot++)
      add_product(sum, addend.shares[slot], addend.biases[slot]);
    if (row < C::HEIGHT) at<float>(args.output)[group * C::HEIGHT + row] = addend.residual + args.scale * sum;
  }
};

template <class C, class Turn = Launched> INLINE void combine_gemv(const CombineArgs& args, Turn turn = {}) {
  using Job = CombineJob<C, Turn::RESIDENT>;
  Job job(args);
  Gemv<C, Job> gemv(job, shared<typename Job::Shared, C::SHARED_BYTES>().gemv, ceil_div(C::HEIGHT, STRIP_ROWS));
  gemv.run(job.rows, blockIdx.x, gemv.even_share(job.rows), turn);
}
