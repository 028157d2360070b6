// The gated delta net: a convolution, the delta rule, and a gated norm. MAMBA2 is the same without the rule's
// correction, with its queries and keys as they are, and with a share of each value added to its result. In KDA,
// the matrix fades PER_CHANNEL of the key: those decays are a fourth input of the rule.
//
// A head's matrix is kept column by column, as floats, and stays in registers while rows pass. Its columns do not
// depend on each other: eight lanes share two of them, with four elements of each 32. Before and after the rule, a
// warp does one head of a row, with four channels in each lane.
//
// Rows that each have a sequence to themselves take one kernel, with a block for each row and head. So do runs of a few
// rows, which pass one by one with the same arithmetic. In other steps, all rows are convolved at once, then the rule
// goes through each run in chunks (see delta_chunks.cuh), and then all rows are normed at once. KDA's rows
// pass one by one there too.

template <class C> INLINE float* head_matrix(const DeltaArgs& args, int sequence, int head) {
  return at<float>(args.matrices + sequence * args.history.state_bytes) + head * C::VALUE_DIM * C::KEY_DIM;
}

template <class C> INLINE float head_skip(const DeltaArgs& args, int head) {
  return C::MAMBA2 ? __ldg(at<const float>(args.skip) + head) : 0;
}

// Where the decays are among the inputs. Without any, it is a place that exists.
template <class C> constexpr int DECAYS = VALUE + C::PER_CHANNEL;

// Two columns of a head's matrix.
template <class C> struct DeltaColumns {
  static constexpr int LANES = 8, PIECES = ceil_div(C::KEY_DIM, 4 * LANES);
  const int first;
  float* const kept;
  const float skip;
  float4 columns[2][PIECES] = {};

  INLINE DeltaColumns(const DeltaArgs& args, int sequence, int head)
      : first(thread() / LANES * 2), kept(head_matrix<C>(args, sequence, head) + first * C::KEY_DIM),
        skip(head_skip<C>(args, head)) {}

  static INLINE int piece(int i) { return i * LANES + thread() % LANES; }
  INLINE bool holds(int i) const { return first < C::VALUE_DIM && 4 * piece(i) < C::KEY_DIM; }
  // Whether this is the one lane that hands the columns' results on.
  INLINE bool reports() const { return first < C::VALUE_DIM && thread() % LANES == 0; }

  INLINE void load() {
    UNROLL for (int i = 0; i < 2 * PIECES; i++)
      if (holds(i / 2)) columns[i % 2][i / 2] = load4(kept + i % 2 * C::KEY_DIM + 4 * piece(i / 2));
  }
  INLINE void store() const {
    UNROLL for (int i = 0; i < 2 * PIECES; i++)
      if (holds(i / 2)) store4(kept + i % 2 * C::KEY_DIM + 4 * piece(i / 2), columns[i % 2][i / 2]);
  }

  INLINE float read(int column, const float4 (&under)[PIECES]) const {
    float4 sums = columns[column][0] * under[0];
    UNROLL for (int i = 1; i < PIECES; i++) add_product(sums, columns[column][i], under[i]);
    return lane_sum<LANES>((sums.x + sums.y) + (sums.z + sums.w));
  }

  // One row of the rule. `gates` are the decay and the strength.
  INLINE float2 advance(const float4* query, const float4* key, const float4* decays, float2 value, float2 gates) {
    UNROLL for (int i = 0; i < (C::PER_CHANNEL ? 2 * PIECES : 0); i++)
      if (holds(i / 2)) columns[i % 2][i / 2] = columns[i % 2][i / 2] * decays[piece(i / 2)];
    float4 queries[PIECES] = {}, keys[PIECES] = {};
    UNROLL for (int i = 0; i < PIECES; i++)
      if (C::KEY_DIM % (4 * LANES) == 0 || holds(i)) queries[i] = query[piece(i)], keys[i] = key[piece(i)];
    const float held[2] = {C::MAMBA2 ? 0 : read(0, keys), C::MAMBA2 ? 0 : read(1, keys)};
    UNROLL for (int column = 0; column < 2; column++) {
      const float change = gates.y * fmaf(-gates.x, held[column], column ? value.y : value.x);
      UNROLL for (int i = 0; i < PIECES; i++) {
        columns[column][i] = columns[column][i] * gates.x;
        add_product(columns[column][i], keys[i], {change, change, change, change});
      }
    }
    const float2 both = {read(0, queries), read(1, queries)};
    return C::MAMBA2 ? float2{fmaf(skip, value.x, both.x), fmaf(skip, value.y, both.y)} : both;
  }
};

// Where a head of the queries, keys or values starts in a row.
template <class C> INLINE int first_channel(Role role, int head) {
  constexpr int KEYS = C::KEY_HEADS * C::KEY_DIM;
  const int start = !C::MAMBA2 ? role * KEYS : role == VALUE ? 0 : C::CHANNELS - (role + 1) * KEYS;
  return start + head * (role == VALUE ? C::VALUE_DIM : C::KEY_DIM);
}

template <class C> INLINE int key_head(int value_head) {
  return C::TILED ? value_head % C::KEY_HEADS : value_head / (C::VALUE_HEADS / C::KEY_HEADS);
}

// One head of a row on its way into the rule.
template <class C> struct DeltaInput {
  const Role role;
  const int channel;
  const bool held;
  float4 sum = {}, last_taps = {};

  INLINE DeltaInput(Role role, int head)
      : role(role), channel(first_channel<C>(role, head) + 4 * lane()),
        held(4 * lane() < (role == VALUE ? C::VALUE_DIM : C::KEY_DIM)) {}

  // All of the convolution that does not need the row itself.
  INLINE void look_back(const DeltaArgs& args, const History<C>& history) {
    if (!held) return;
    if (C::BIASED) sum = __ldg(at<const float4>(args.bias) + channel / 4);
    float4 loaded[C::TAPS];
    UNROLL for (int i = 0; i < C::TAPS; i++) loaded[i] = __ldg(at<const float4>(args.taps) + channel / 4 * C::TAPS + i);
    auto taps = [&](int tap) {
      const float* all = (const float*)loaded + tap;
      return float4{all[0], all[C::TAPS], all[2 * C::TAPS], all[3 * C::TAPS]};
    };
    float4 rows[C::TAPS] = {};
    UNROLL for (int tap = 0; tap < C::TAPS - 1; tap++) {
      const int back = (C::TAPS - 1 - tap) * C::DILATION;
      if (back <= history.position) rows[tap] = load4(history.earlier(back) + channel);
    }
    UNROLL for (int tap = 0; tap < C::TAPS - 1; tap++) add_product(sum, taps(tap), rows[tap]);
    last_taps = taps(C::TAPS - 1);
  }

  // Zeros past the head's end. If it `stores`, the row also joins the history.
  INLINE float4 finish(const History<C>& history, bool stores) {
    const float4 own = held ? load4(history.own() + channel) : float4{};
    if (held && stores) store4(history.slot(history.position) + channel, own);
    add_product(sum, last_taps, own);
    const float4 mixed = activate<Silu>(sum);
    if (role == VALUE || C::MAMBA2) return mixed;
    return mixed * rsqrtf((lane_sum(squares(mixed)) + 1e-6f) * (role == QUERY ? C::KEY_DIM : 1));
  }
};

// A head's decay and strength.
template <class C> struct DeltaGates {
  float bias, decay;

  INLINE void load_constants(const DeltaArgs& args, int head) {
    bias = __ldg(at<const float>(args.rate_bias) + head), decay = __ldg(at<const float>(args.decay) + head);
  }
  INLINE float2 of(const DeltaArgs& args, int row, int head) const {
    const float rate = __ldcg(at<const float>(args.rates) + row * C::VALUE_HEADS + head) + bias;
    const float strength = C::MAMBA2 ? 0 : __ldcg(at<const float>(args.strengths) + row * C::VALUE_HEADS + head);
    const float step = softplus(rate);
    return {C::PER_CHANNEL ? 1 : expf(decay * step), C::MAMBA2 ? step : Sigmoid::of(strength)};
  }

  static INLINE bool holds_channels() { return 4 * lane() < C::KEY_DIM; }
  INLINE float4 of_channels(const DeltaArgs& args, int row, int head) const {
    if (!holds_channels()) return {};
    const int first = head * C::KEY_DIM + 4 * lane();
    const float4 rates = load4(at<const float>(args.rates) + u64(row) * C::VALUE_HEADS * C::KEY_DIM + first) +
                         __ldg((const float4*)(at<const float>(args.rate_bias) + first));
    auto of = [&](float rate) {
      return expf(args.bound == 0 ? decay * softplus(rate) : -args.bound * Sigmoid::of(-decay * rate));
    };
    return {of(rates.x), of(rates.y), of(rates.z), of(rates.w)};
  }
};

// One head of a row on its way out.
template <class C> struct DeltaOutput {
  const u64 index;
  float4 gate = {}, gains = {};

  static INLINE bool held() { return 4 * lane() < C::VALUE_DIM; }
  INLINE DeltaOutput(int row, int head) : index((u64(row) * C::VALUE_HEADS + head) * C::VALUE_DIM + 4 * lane()) {}
  INLINE void load(const DeltaArgs& args) {
    if (held()) gate = load4(at<const float>(args.gate) + index);
    if (held() && C::NORMED) gains = __ldg(at<const float4>(args.gains) + lane());
  }
  INLINE void store(const DeltaArgs& args, const float* read) const {
    float4 v = held() ? ((const float4*)read)[lane()] : float4{};
    if (C::NORMED) v = v * rsqrtf(lane_sum(squares(v)) * (1.0f / C::VALUE_DIM) + args.epsilon) * gains;
    if (held()) store4(at<typename C::Output>(args.output) + index, v * activate<typename C::Activation>(gate));
  }
};

template <class C, class Turn = Launched> INLINE void delta_decode(const DeltaArgs& args, Turn turn = {}) {
  using Columns = DeltaColumns<C>;
  static_assert(C::WARPS * 32 / Columns::LANES * 2 >= C::VALUE_DIM, "a block holds a whole matrix");
  struct Shared { float4 inputs[DECAYS<C> + 1][32], read[32]; float2 gates; };
  Shared& memory = shared<Shared, C::SHARED_BYTES>();
  // The first three warps make the inputs, the next the gates, and the one after that the output.
  const int me = warp(), tasks = row_count<false>(args.history.step) * C::VALUE_HEADS;
  ROLLED for (int task = idle_first<Turn>(); task < tasks; task += gridDim.x) {
    const int row = task / C::VALUE_HEADS, head = task % C::VALUE_HEADS;
    const History<C> history(args.history, row);
    Columns columns(args, history.sequence, head);
    DeltaInput<C> input(Role(min(me, 2)), me < 2 ? key_head<C>(head) : head);
    DeltaGates<C> gates = {};
    DeltaOutput<C> output(row, head);
    if (history.position > 0) columns.load();
    if (me < 3) input.look_back(args, history);
    if (me == 3) gates.load_constants(args, head);

    turn.wait();
    if (me < 3) memory.inputs[me][lane()] = input.finish(history, true);
    if (me == 3 && lane() == 0) memory.gates = gates.of(args, row, head);
    if (me == 3 && C::PER_CHANNEL) memory.inputs[DECAYS<C>][lane()] = gates.of_channels(args, row, head);
    if (me == 4) output.load(args);
    __syncthreads();
    const float2 read = columns.advance(memory.inputs[QUERY], memory.inputs[KEY], memory.inputs[DECAYS<C>],
        ((const float2*)memory.inputs[VALUE])[columns.first / 2], memory.gates);
    if (columns.reports()) ((float2*)memory.read)[columns.first / 2] = read;
    __syncthreads();
    if (me == 4) output.store(args, (const float*)memory.read);
    columns.store();
  }
}

// In scratch memory a row has its channels as the rule takes them, and then some floats for each head, which open
// with its gates. KDA's decays come last. In prefill, the rule's results replace the values.
template <class C> INLINE float* mixed_row(const DeltaArgs& args, int row) {
  return at<float>(args.scratch) +
      u64(row) * (C::CHANNELS + (DELTA_HEAD_FLOATS + C::PER_CHANNEL * C::KEY_DIM) * C::VALUE_HEADS);
}

template <class C> INLINE float* head_gates(float* row, int head) {
  return row + C::CHANNELS + DELTA_HEAD_FLOATS * head;
}

template <class C> INLINE float4* head_decays(float* row, int head) {
  return (float4*)(head_gates<C>(row, C::VALUE_HEADS) + head * C::KEY_DIM);
}

// The grid's first dimension runs over the heads of queries, keys and values, and its second over rows.
template <class C> INLINE void delta_inputs(const DeltaArgs& args) {
  const int unit = blockIdx.x, row = blockIdx.y * C::WARPS + warp();
  if (row >= row_count<false>(args.history.step)) return;
  const Role role = Role(min(unit / C::KEY_HEADS, 2));
  const int head = unit - role * C::KEY_HEADS;
  const History<C> history(args.history, row);
  DeltaInput<C> input(role, head);
  input.look_back(args, history);
  const float4 mixed = input.finish(history, false);
  if (input.held) store4(mixed_row<C>(args, row) + input.channel, mixed);
  if (role != VALUE || (lane() != 0 && !C::PER_CHANNEL)) return;
  DeltaGates<C> gates;
  gates.load_constants(args, head);
  if (C::PER_CHANNEL && gates.holds_channels())
    head_decays<C>(mixed_row<C>(args, row), head)[lane()] = gates.of_channels(args, row, head);
  if (lane() != 0) return;
  const float2 both = gates.of(args, row, head);
  store2(head_gates<C>(mixed_row<C>(args, row), head), both.x, both.y);
}

// A block takes one head through a run of a few rows. The grid's second dimension runs over runs. TENTATIVE rows leave
// the matrix as it was, and their inputs in scratch memory, which is then the layer's log.
template <class C, class Turn = Launched> INLINE void delta_rows(const DeltaArgs& args, Turn turn = {}) {
  struct Shared { float4 inputs[C::ROWS][DECAYS<C> + 1][32], read[C::ROWS][32]; float2 gates[C::ROWS]; };
  Shared& memory = shared<Shared, C::SHARED_BYTES>();
  const Run run = run_at(args.history.step, blockIdx.y);
  const int head = blockIdx.x, rows = run.end - run.begin, me = warp();
  if (rows == 0) return;
  const StepSlot slot = slots(args.history.step)[run.begin];
  DeltaColumns<C> columns(args, slot.sequence, head);
  DeltaGates<C> gates;
  if (slot.position > 0) columns.load();
  gates.load_constants(args, head);

  turn.wait();
  DeltaOutput<C> output(run.begin + me, head);
  if (me < rows) output.load(args);
  if (C::PER_CHANNEL && me < rows && gates.holds_channels()) {
    const float4 decays = memory.inputs[me][DECAYS<C>][lane()] = gates.of_channels(args, run.begin + me, head);
    if (C::TENTATIVE) head_decays<C>(mixed_row<C>(args, run.begin + me), head)[lane()] = decays;
  }
  if (me == C::WARPS - 1 && lane() < rows) {
    const float2 both = memory.gates[lane()] = gates.of(args, run.begin + lane(), head);
    if (C::TENTATIVE) store2(head_gates<C>(mixed_row<C>(args, run.begin + lane()), head), both.x, both.y);
  }
  ROLLED for (int task = me; task < 3 * rows; task += C::WARPS) {
    const History<C> history(args.history, run.begin + task / 3);
    DeltaInput<C> input(Role(task % 3), task % 3 == VALUE ? head : key_head<C>(head));
    input.look_back(args, history);
    const float4 mixed = memory.inputs[task / 3][task % 3][lane()] = input.finish(history, true);
    if (C::TENTATIVE && input.held) store4(mixed_row<C>(args, history.row) + input.channel, mixed);
  }
  __syncthreads();
  ROLLED for (int row = 0; row < rows; row++) {
    const float2 read = columns.advance(memory.inputs[row][QUERY], memory.inputs[row][KEY],
        memory.inputs[row][DECAYS<C>], ((const float2*)memory.inputs[row][VALUE])[columns.first / 2],
            memory.gates[row]);
    if (columns.reports()) ((float2*)memory.read[row])[columns.first / 2] = read;
  }
  __syncthreads();
  if (me < rows) output.store(args, (const float*)memory.read[me]);
  if (!C::TENTATIVE) columns.store();
}

// Takes the matrix through a run's rows in scratch memory, one by one. In a COMMIT, those are the logged rows that are
// kept, and the descriptor has each run's last as an output. Otherwise the results replace the values.
template <class C> INLINE void delta_scan(const DeltaArgs& args) {
  const Run run = run_at(args.history.step, blockIdx.y);
  if (run.begin == run.end) return;
  const StepSlot slot = slots(args.history.step)[run.begin];
  const int head = blockIdx.x, last = C::COMMIT ? source_row<true>(args.history.step, blockIdx.y) : run.end - 1;
  DeltaColumns<C> columns(args, slot.sequence, head);
  if (slot.position > 0) columns.load();
  ROLLED for (int index = run.begin; index <= last; index++) {
    float* row = mixed_row<C>(args, index);
    auto vector = [&](Role role) { return (const float4*)(row + first_channel<C>(role, key_head<C>(head))); };
    float2& value = *(float2*)(row + first_channel<C>(VALUE, head) + min(columns.first, C::VALUE_DIM - 2));
    const float2 read =
        columns.advance(vector(QUERY), vector(KEY), head_decays<C>(row, head), value,
            *(float2*)head_gates<C>(row, head));
    if (!C::COMMIT && columns.reports()) value = read;
  }
  columns.store();
}

// The grid's first dimension runs over heads, and its second over rows.
template <class C> INLINE void delta_outputs(const DeltaArgs& args) {
  const int head = blockIdx.x, row = blockIdx.y * C::WARPS + warp();
  if (row >= row_count<false>(args.history.step)) return;
  DeltaOutput<C> output(row, head);
  output.load(args);
  output.store(args, mixed_row<C>(args, row) + first_channel<C>(VALUE, head));
}
