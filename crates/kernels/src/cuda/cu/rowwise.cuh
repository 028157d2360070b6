// Ops that make each row from the same row of their inputs, and those that look a few rows back. A block does a row
// or, in a step of a few rows, one of its outputs.
//
// The host writes the ops as a type. A term gives any N neighbouring elements on demand, where N is 1 or 4 and divides
// their index. So little between the edges read and the edges written is stored: what needs a sum over many elements is
// made by a pass before, in shared memory. Edges are read through L1, where later passes find them. It is empty when
// the stage's turn comes.

struct TermRow {
  const RowwiseArgs& args;
  u64 index;
  int position, sequence;
  float* memory;
};

template <int N> struct alignas(4 * N) Floats { float x[N]; };

template <int N, class Element> INLINE Floats<N> floats(Element element) {
  Floats<N> all;
  UNROLL for (int n = 0; n < N; n++) all.x[n] = element(n);
  return all;
}

template <int N> INLINE Floats<N> same(float x) { return floats<N>([&](int) { return x; }); }
template <int N> INLINE Floats<N> read(const float* from) { return *(const Floats<N>*)from; }

template <int N> INLINE Floats<N> read_weights(const float* from) {
  if constexpr (N == 1) return {{__ldg(from)}};
  const float4 v = __ldg((const float4*)from);
  return floats<N>([&](int n) { return n == 0 ? v.x : n == 1 ? v.y : n == 2 ? v.z : v.w; });
}

template <class Term> INLINE float element_of(const TermRow& row, u32 i) { return Term::template get<1>(row, i).x[0]; }

// For a term whose neighbouring elements may come from different places.
template <int N, class Term> INLINE Floats<N> one_by_one(const TermRow& row, u32 i) {
  return floats<N>([&](int n) { return element_of<Term>(row, i + n); });
}

#define GET template <int N> static INLINE Floats<N> get(const TermRow& row, u32 i)

// Each THREADS neighbouring threads share WIDTH elements, N at a time. A thread has several loads under way before it
// uses any, and a warp skips those that it has no part in.
template <int WIDTH, int THREADS, int N, class Get, class Use> INLINE void each_piece(Get get, Use use) {
  constexpr int PIECES = WIDTH / N, ROUNDS = ceil_div(WIDTH, 8 * THREADS);
  constexpr int AT_ONCE = ceil_div(ceil_div(PIECES, THREADS), ROUNDS);
  ROLLED for (int round = 0; round < ROUNDS; round++) {
    const u32 first = round * AT_ONCE * THREADS + thread() % THREADS;
    decltype(get(0)) values[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (first + i * THREADS < PIECES) values[i] = get(N * (first + i * THREADS));
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (first + i * THREADS < PIECES) use(N * (first + i * THREADS), values[i]);
  }
}

constexpr int piece_len(int width) { return width % 4 ? 1 : 4; }

// PLACE is an index into the arguments' places.
template <int PLACE, int WIDTH> struct Edge {
  GET {
    if constexpr (WIDTH % N) return one_by_one<N, Edge>(row, i);
    else return read<N>(at<const float>(row.args.places[PLACE]) + row.index * WIDTH + i);
  }
};

// It repeats along the row.
template <int PLACE, int LEN> struct Vector {
  GET {
    if constexpr (LEN % N) return one_by_one<N, Vector>(row, i);
    else return read_weights<N>(at<const float>(row.args.places[PLACE]) + i % LEN);
  }
};

// A table's row for the bits of the row's token from SHIFT on, of which MASK keeps some.
template <int PLACE, int WIDTH, int SHIFT, u32 MASK> struct TokenRow {
  GET {
    const u64 token = __ldcg(&slots(row.args.step)[row.index].token) >> SHIFT & MASK;
    return floats<N>([&](int n) { return __ldg(at<const float>(row.args.places[PLACE]) + token * WIDTH + i + n); });
  }
};

// A table's row for the row's position.
template <int PLACE, int WIDTH> struct PositionRow {
  GET {
    if constexpr (WIDTH % N) return one_by_one<N, PositionRow>(row, i);
    else return read_weights<N>(at<const float>(row.args.places[PLACE]) + u64(row.position) * WIDTH + i);
  }
};

template <u32 BITS> struct Constant {
  GET { return same<N>(__uint_as_float(BITS)); }
};

// What a pass has left in shared memory.
template <int FIRST> struct InShared {
  GET { return read<N>(row.memory + FIRST + i); }
};

template <u32 FLOOR, u32 ALPHA> struct LogScale {
  GET {
    const float ratio = fmaxf((row.position + 1) * (1 / __uint_as_float(FLOOR)), 1);
    return same<N>(fmaf(__uint_as_float(ALPHA), __logf(ratio), 1));
  }
};

template <class A, class B> struct Add {
  GET {
    const Floats<N> a = A::template get<N>(row, i), b = B::template get<N>(row, i);
    return floats<N>([&](int n) { return a.x[n] + b.x[n]; });
  }
};

template <class A, class B> struct Mul {
  GET {
    const Floats<N> a = A::template get<N>(row, i), b = B::template get<N>(row, i);
    return floats<N>([&](int n) { return a.x[n] * b.x[n]; });
  }
};

// A has FIRST elements.
template <class A, class B, int FIRST> struct Concat {
  GET {
    if constexpr (FIRST % N) return one_by_one<N, Concat>(row, i);
    else return i < FIRST ? A::template get<N>(row, i) : B::template get<N>(row, i - FIRST);
  }
};

template <class A, class Activation> struct Activate {
  GET {
    const Floats<N> a = A::template get<N>(row, i);
    return floats<N>([&](int n) { return Activation::of(a.x[n]); });
  }
};

// Where it starts is an argument, so that layers which differ only in that share their code. It is a multiple of ALIGN.
template <class A, int RUN, int LEN, int PLACE, int ALIGN> struct Slice {
  GET {
    if constexpr (RUN % N || LEN % N || ALIGN % N) return one_by_one<N, Slice>(row, i);
    else return A::template get<N>(row, i / LEN * RUN + u32(row.args.places[PLACE]) + i % LEN);
  }
};

template <class A, int RUN, int TIMES> struct Repeat {
  GET {
    if constexpr (RUN % N == 0) return A::template get<N>(row, i / (RUN * TIMES) * RUN + i % RUN);
    else if constexpr (RUN == 1 && TIMES % N == 0) return same<N>(element_of<A>(row, i / TIMES));
    else return one_by_one<N, Repeat>(row, i);
  }
};

template <class A, int RUN, int TIMES> struct Fold {
  GET {
    if constexpr (RUN % N) {
      return one_by_one<N, Fold>(row, i);
    } else {
      Floats<N> sum = {};
      _Pragma("unroll 4") for (int time = 0; time < TIMES; time++) {
        const Floats<N> a = A::template get<N>(row, (i / RUN * TIMES + time) * RUN + i % RUN);
        UNROLL for (int n = 0; n < N; n++) sum.x[n] += a.x[n];
      }
      return sum;
    }
  }
};

// Each of COLUMNS runs is a weighted sum of A's ROWS runs.
template <class A, class Weights, int RUN, int ROWS, int COLUMNS> struct Mix {
  GET {
    if constexpr (RUN % N) {
      return one_by_one<N, Mix>(row, i);
    } else {
      Floats<N> sum = {};
      _Pragma("unroll 4") for (int run = 0; run < ROWS; run++) {
        const float weight = element_of<Weights>(row, run * COLUMNS + i / RUN);
        const Floats<N> a = A::template get<N>(row, run * RUN + i % RUN);
        UNROLL for (int n = 0; n < N; n++) add_product(sum.x[n], weight, a.x[n]);
      }
      return sum;
    }
  }
};

// RoPE, of the first PAIRS pairs of each head.
template <class A, class Frequencies, int HEAD_DIM, int PAIRS, bool ADJACENT, int OFFSET, u32 MAGNITUDE> struct Rotate {
  static INLINE float2 turn(const TermRow& row, u32 pair, float a, float b) {
    const float frequency = element_of<Frequencies>(row, pair), magnitude = __uint_as_float(MAGNITUDE);
    float sine, cosine;
    sine_cosine(row.position + OFFSET, frequency, sine, cosine);
    return {(a * cosine - b * sine) * magnitude, (a * sine + b * cosine) * magnitude};
  }
  GET {
    const u32 within = i % HEAD_DIM;
    if constexpr (N == 1) {
      if (within >= 2 * PAIRS) return A::template get<1>(row, i);
      const u32 apart = ADJACENT ? 1 : PAIRS, side = within / apart % 2, first = i - side * apart;
      const float2 both =
          turn(row, ADJACENT ? within / 2 : within % PAIRS, element_of<A>(row, first),
              element_of<A>(row, first + apart));
      return {{side ? both.y : both.x}};
    } else if constexpr (!ADJACENT || HEAD_DIM % N || 2 * PAIRS % N) {
      return one_by_one<N, Rotate>(row, i);
    } else {
      Floats<N> a = A::template get<N>(row, i);
      UNROLL for (int n = 0; n < N; n += 2)
        if (within < 2 * PAIRS) *(float2*)(a.x + n) = turn(row, (within + n) / 2, a.x[n], a.x[n + 1]);
      return a;
    }
  }
};

// An edge's earlier rows: see history.cuh. The edge is at PLACE, and its ring at the next. As a pass, it stores the
// row.
template <int PLACE, int WIDTH, int RING_SLOTS, bool HAS_RUNS> struct Past {
  static constexpr int CHANNELS = WIDTH, SLOTS = RING_SLOTS;
  static constexpr bool RUNS = HAS_RUNS;

  static INLINE HistoryArgs args(const TermRow& row) {
    return {row.args.step, row.args.places[PLACE], row.args.places[PLACE + 1], row.args.state_bytes};
  }
  template <int N> static INLINE Floats<N> get(const TermRow& row, u32 i, int back) {
    const HistoryArgs own = args(row);
    const History<Past> history(own, row.index, row.position, row.sequence);
    const Floats<N> earlier = read<N>((back == 0 ? history.own() : history.earlier(back)) + i);
    return floats<N>([&](int n) { return back <= row.position ? earlier.x[n] : 0; });
  }
  template <int WARPS> static INLINE void pass(const TermRow& row) {
    constexpr int N = piece_len(WIDTH);
    const HistoryArgs own = args(row);
    float* to = History<Past>(own, row.index, row.position, row.sequence).slot(row.position);
    each_piece<WIDTH, WARPS * 32, N>([&](u32 i) { return get<N>(row, i, 0); },
                                     [&](u32 i, Floats<N> x) { *(Floats<N>*)(to + i) = x; });
  }
};

// Each GROUP channels share their dynamic taps.
template <class Rows, int PLACE, int TAPS, int DILATION, class Dynamic, int GROUP> struct Convolve {
  GET {
    if constexpr (GROUP % N) {
      return one_by_one<N, Convolve>(row, i);
    } else {
      Floats<N> taps[TAPS], sum = {};
      UNROLL for (int part = 0; part < TAPS; part++)
        taps[part] = read_weights<N>(at<const float>(row.args.places[PLACE]) + i * TAPS + part * N);
      UNROLL for (int back = 0; back < TAPS; back++) {
        const float dynamic = element_of<Dynamic>(row, i / GROUP * TAPS + back);
        const Floats<N> earlier = Rows::template get<N>(row, i, back * DILATION);
        UNROLL for (int n = 0; n < N; n++) {
          const int tap = n * TAPS + TAPS - 1 - back;
          add_product(sum.x[n], taps[tap / N].x[tap % N] + dynamic, earlier.x[n]);
        }
      }
      return sum;
    }
  }
};

// The pooling of SPANS groups, for a row that completes one. It keeps a running softmax for each element.
template <class Values, class Gates, class Bias, int GROUP, int SPANS, int WIDTH> struct Compress {
  GET {
    if constexpr (WIDTH % N) {
      return one_by_one<N, Compress>(row, i);
    } else {
      Floats<N> sum = {}, total = {}, largest = same<N>(LOWEST);
      if ((row.position + 1) % GROUP) return sum;
      _Pragma("unroll 4") for (int back = 0; back < min(GROUP * SPANS, row.position + 1); back++) {
        const u32 column = (SPANS - 1 - back / GROUP) * WIDTH + i;
        const Floats<N> values = Values::template get<N>(row, column, back),
            gates = Gates::template get<N>(row, column, back);
        const Floats<N> bias = Bias::template get<N>(row, (GROUP - 1 - back % GROUP) * SPANS * WIDTH + column);
        UNROLL for (int n = 0; n < N; n++) {
          const float score = (gates.x[n] + bias.x[n]) * LOG2_E, higher = fmaxf(largest.x[n], score);
          const float fade = exp2_fast(largest.x[n] - higher), weight = exp2_fast(score - higher);
          sum.x[n] = fmaf(weight, values.x[n], sum.x[n] * fade), total.x[n] = fmaf(total.x[n], fade, weight);
          largest.x[n] = higher;
        }
      }
      return floats<N>([&](int n) { return __fdividef(sum.x[n], total.x[n]); });
    }
  }
};

// A pass, and then a term: the balanced matrix, at FIRST. Each lane of one warp holds an element.
template <class A, int SIZE, int ITERATIONS, u32 EPSILON, int FIRST> struct Sinkhorn : InShared<FIRST> {
  template <int WARPS> static INLINE void pass(const TermRow& row) {
    if (warp() == 0) {
      const int own = min(lane(), SIZE * SIZE - 1);
      const float epsilon = __uint_as_float(EPSILON);
      float x = element_of<A>(row, own), largest = LOWEST;
      auto other = [&](bool in_row, int at) {
        return __shfl_sync(ALL_LANES, x, in_row ? own / SIZE * SIZE + at : at * SIZE + own % SIZE);
      };
      auto divide = [&](bool in_row, float sum) {
        UNROLL for (int at = 0; at < SIZE; at++) sum += other(in_row, at);
        x = __fdividef(x, sum);
      };
      UNROLL for (int at = 0; at < SIZE; at++) largest = fmaxf(largest, other(true, at));
      x = exp2_fast((x - largest) * LOG2_E);
      divide(true, 0), x += epsilon, divide(false, epsilon);
      ROLLED for (int iteration = 1; iteration < ITERATIONS; iteration++) divide(true, epsilon), divide(false, epsilon);
      if (lane() == own) row.memory[FIRST + own] = x;
    }
    __syncthreads();
  }
};

// What `Sums` adds up, and what it makes of the sum of RUN of those.
struct Total {
  static INLINE void add(float& sum, float x) { sum += x; }
  template <int RUN> static INLINE float of(float sum) { return sum; }
};

template <u32 EPSILON> struct InverseRms {
  static INLINE void add(float& sum, float x) { add_product(sum, x, x); }
  template <int RUN> static INLINE float of(float sum) { return rsqrtf(sum * (1.0f / RUN) + __uint_as_float(EPSILON)); }
};

template <u32 LIMIT> struct ClipFactor {
  static INLINE void add(float& sum, float x) { add_product(sum, x, x); }
  template <int RUN> static INLINE float of(float sum) {
    return fminf(__fdividef(__uint_as_float(LIMIT), sqrtf(sum) + 1e-6f), 1);
  }
};

// Adds up each of COUNT numbers over the block, by way of COUNT * WARPS floats. Thread i gets the i-th sum.
template <int WARPS, int COUNT> INLINE float block_sums(const float (&own)[COUNT], float* partial) {
  UNROLL for (int i = 0; i < COUNT; i++) {
    const float sum = lane_sum(own[i]);
    if (lane() == 0) partial[i * WARPS + thread() / 32] = sum;
  }
  __syncthreads();
  float4 sums = {};
  if (thread() < COUNT) {
    UNROLL for (int from = 0; from < WARPS; from += 4) sums = sums + *(float4*)(partial + thread() * WARPS + from);
  }
  return (sums.x + sums.y) + (sums.z + sums.w);
}

// A pass, and then a term: a number for each of RUNS runs, at FIRST. The whole block takes each of a few long runs, by
// way of PARTIAL. If that is negative, a warp takes each run. Unless KEPT is negative, A's elements are left there.
template <class A, int RUNS, int RUN, class Kind, int FIRST, int PARTIAL, int KEPT> struct Sums : InShared<FIRST> {
  template <int THREADS> static INLINE float own_part(const TermRow& row, u32 run) {
    constexpr int N = piece_len(RUN);
    float sum = 0;
    each_piece<RUN, THREADS, N>([&](u32 i) { return A::template get<N>(row, run * RUN + i); }, [&](u32 i, Floats<N> a) {
      UNROLL for (int n = 0; n < N; n++) Kind::add(sum, a.x[n]);
      if constexpr (KEPT >= 0) *(Floats<N>*)(row.memory + KEPT + run * RUN + i) = a;
    });
    return sum;
  }

  template <int WARPS> static INLINE void pass(const TermRow& row) {
    if constexpr (PARTIAL >= 0) {
      float own[RUNS];
      UNROLL for (int run = 0; run < RUNS; run++) own[run] = own_part<WARPS * 32>(row, run);
      const float sum = block_sums<WARPS>(own, row.memory + PARTIAL);
      if (thread() < RUNS) row.memory[FIRST + thread()] = Kind::template of<RUN>(sum);
    } else {
      ROLLED for (int run = warp(); run < RUNS; run += WARPS) {
        const float sum = lane_sum(own_part<32>(row, run));
        if (lane() == 0) row.memory[FIRST + run] = Kind::template of<RUN>(sum);
      }
    }
    __syncthreads();
  }
};

// A pass that leaves the weights of A's RUNS runs at FIRST, and then a term: their weighted sum.
template <class A, class Query, int RUNS, int RUN, int FIRST, int PARTIAL> struct AttentionPool {
  GET {
    if constexpr (RUN % N) {
      return one_by_one<N, AttentionPool>(row, i);
    } else {
      __builtin_assume(i < RUN);
      Floats<N> sum = {};
      UNROLL for (int run = 0; run < RUNS; run++) {
        const Floats<N> a = A::template get<N>(row, run * RUN + i);
        UNROLL for (int n = 0; n < N; n++) add_product(sum.x[n], row.memory[FIRST + run], a.x[n]);
      }
      return sum;
    }
  }

  template <int WARPS> static INLINE void pass(const TermRow& row) {
    constexpr int N = piece_len(RUN);
    struct Operands { Floats<N> query, runs[RUNS]; };
    float own[RUNS] = {};
    each_piece<RUN, WARPS * 32, N>([&](u32 i) {
      Operands loaded = {Query::template get<N>(row, i)};
      UNROLL for (int run = 0; run < RUNS; run++) loaded.runs[run] = A::template get<N>(row, run * RUN + i);
      return loaded;
    }, [&](u32, const Operands& loaded) {
      UNROLL for (int at = 0; at < RUNS * N; at++)
        add_product(own[at / N], loaded.query.x[at % N], loaded.runs[at / N].x[at % N]);
    });
    const float sum = block_sums<WARPS>(own, row.memory + PARTIAL);
    if (warp() == 0) {
      const float score = lane() < RUNS ? sum * (LOG2_E * rsqrtf(RUN)) : LOWEST;
      const float weight = exp2_fast(score - lane_max(score)), total = lane_sum(weight);
      if (lane() < RUNS) row.memory[FIRST + lane()] = __fdividef(weight, total);
    }
    __syncthreads();
  }
};

// A pass that writes A's LEN elements to the row of an edge, from FIRST on.
template <class A, int PLACE, int WIDTH, int FIRST, int LEN> struct Write {
  template <int WARPS> static INLINE void pass(const TermRow& row) {
    constexpr int N = piece_len(WIDTH | FIRST | LEN);
    float* to = at<float>(row.args.places[PLACE]) + row.index * WIDTH + FIRST;
    each_piece<LEN, WARPS * 32, N>([&](u32 i) { return A::template get<N>(row, i); },
                                   [&](u32 i, Floats<N> x) { *(Floats<N>*)(to + i) = x; });
  }
};

#undef GET

// A pass that brings a weight into L2.
template <int PLACE, int LEN> struct Prefetch {
  template <int WARPS> static INLINE void pass(const TermRow& row) {
    ROLLED for (int i = 8 * thread(); i < LEN; i += 8 * WARPS * 32)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at<const float>(row.args.places[PLACE]) + i));
  }
};

template <class... Pass> struct Passes {
  template <int WARPS> static INLINE void pass(const TermRow& row) { (Pass::template pass<WARPS>(row), ...); }
};

// Runs one of several lists of passes.
template <class... Part> struct Parts {
  template <int WARPS> static INLINE void run(const TermRow& row, int part) {
    int index = 0;
    ((index++ == part ? Part::template pass<WARPS>(row) : void()), ...);
  }
};

template <class C, class Turn = Launched> INLINE void rowwise(const RowwiseArgs& args, Turn turn = {}) {
  const u32 task = idle_first<Turn>(), index = task / C::PARTS, part = task % C::PARTS;
  if (index >= row_count<false>(args.step)) return;
  const StepSlot* slot = slots(args.step) + index;
  const TermRow row = {args, index, C::PLACED ? int(__ldcg(&slot->position)) : 0,
                       C::PLACED ? int(__ldcg(&slot->sequence)) : 0, &shared<float, C::SHARED_BYTES>()};
  C::Early::template run<C::WARPS>(row, part);
  turn.wait();
  C::All::template run<C::WARPS>(row, part);
}
