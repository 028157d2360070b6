// Products with up to eight rows of activations, at the speed at which weights arrive.
//
// The warps of a block form teams of TEAM. A team takes STRIPS strips at a time, and its warps share their slabs out:
// warp w has slabs w, w + TEAM, and so on, CHUNK of them in a pass. What all teams take together is a wave. A warp
// keeps a whole pass in flight in registers, and asks for each slab's successor as soon as it has used it.
//
// A warp needs only the activations under its own slabs, so it stages them itself and waits for no other warp. It
// scales each slab's worth by a power of two to fit 16 bits. A norm's divisor waits for the end of the wave, where the
// team's partial sums meet in shared memory and are added in a fixed order. That order depends only on TEAM, which
// follows from the width, so a row's result has the same bits whatever other rows the step has.
//
// A job says what is multiplied. Its work is `groups` of `strips` strips; a group has its own matrices or input.
//   columns()                            how many of the COLUMNS this step has
//   Weights, COLUMNS, SLABS, NORMED      the planes; the rows of activations; slabs in a strip; whether a norm applies
//   locate(turn)                         finds the matrices, as far as it can before its turn
//   ROUTES, route()                      whether the matrices depend on an edge; finds them from it
//   requested(turn)                      work that can wait until the first weights are on their way; with ROUTES, it
//                                        triggers the next kernel
//   load(planes, group, strip, slab)
//   source(group)                        groups with the same source have the same input
//   ONE_SOURCE                           whether all groups of several columns do
//   input(group, column, slab)           this lane's four activations; gains(slab) are the norm's
//   weight(group, slab)                  a factor on the slab's products
//   Addend, addend(group, row, column)   read early, for:
//   finish(group, row, column, sums, squares, addend)

template <class C, int PLANES, int COLUMNS> struct GemvShared {
  union Staged { uint4 chunks[COLUMNS][16]; Integers integers[COLUMNS]; } staged[C::WARPS][C::CHUNK];
  // Waves use these two in turn, so that one barrier a wave is enough.
  float sums[2][C::WARPS][C::STRIPS][PLANES][COLUMNS][STRIP_ROWS];
  float squares[2][C::WARPS][COLUMNS];
  float factors[C::WARPS][C::CHUNK][COLUMNS];
};

template <class C, class Job> struct Gemv {
  using Weights = typename Job::Weights;
  using Addend = typename Job::Addend;
  static constexpr int PLANES = Weights::COUNT, COLUMNS = Job::COLUMNS, WAVE = C::WARPS / C::TEAM * C::STRIPS;
  static constexpr int PASSES = ceil_div(Job::SLABS, C::TEAM * C::CHUNK);
  static_assert(WAVE * COLUMNS * STRIP_ROWS <= C::WARPS * 32, "a wave's results take one thread each");
  static constexpr bool BY_CODES = Weights::CODED;
  // As `mma` leaves them or, by codes, this member's part of a quad's two rows for each column.
  using Totals = float[PLANES][BY_CODES ? 2 * COLUMNS : 4];
  using Shared = GemvShared<C, PLANES, COLUMNS>;

  struct Place { u32 group, strip; };  // of a wave's first strip
  struct Fetched { float4 input[C::CHUNK], gains[C::CHUNK]; float weights[C::CHUNK]; };

  Job& job;
  Shared& memory;
  const u32 strips, me = warp();
  Weights in_flight[C::STRIPS][C::CHUNK] = {};
  float own_squares = 0;  // lane c sums column c's

  INLINE Gemv(Job& job, Shared& memory, int strips) : job(job), memory(memory), strips(strips) {}

  INLINE int slab_of(int pass, int c) const { return (pass * C::CHUNK + c) * C::TEAM + me % C::TEAM; }
  INLINE bool exists(int slab) const { return Job::SLABS % (C::TEAM * C::CHUNK) == 0 || slab < Job::SLABS; }
  INLINE Place after(Place place) const {
    return place.strip + WAVE < strips ? Place{place.group, place.strip + WAVE} : Place{place.group + 1, 0};
  }

  // The last wave may read strips past the matrix's end, for which the host leaves room. Their results are dropped.
  INLINE void request(Place place, int pass, int s, int c) {
    const u64 first = place.strip + me / C::TEAM * C::STRIPS;
    if (exists(slab_of(pass, c))) job.load(in_flight[s][c], place.group, first + s, slab_of(pass, c));
  }

  INLINE void request_all(Place place) {
    UNROLL for (int c = 0; c < C::CHUNK; c++) {
      UNROLL for (int s = 0; s < C::STRIPS; s++) request(place, 0, s, c);
    }
  }

  // The gains are taken from `other`, if there is one.
  INLINE Fetched fetch(int group, int pass, int column, const Fetched* other = nullptr) const {
    Fetched fetched = {};
    UNROLL for (int c = 0; c < C::CHUNK; c++) {
      if (!exists(slab_of(pass, c))) continue;
      fetched.input[c] = job.input(group, column, slab_of(pass, c));
      fetched.weights[c] = job.weight(group, slab_of(pass, c));
      if (Job::NORMED) fetched.gains[c] = other ? other->gains[c] : job.gains(slab_of(pass, c));
    }
    return fetched;
  }

  // Adding 1.5 * 2^23 leaves a rounded integer in the low bits. With 128 more, its second byte is the signed high part.
  static INLINE void stage_integers(Integers& to, float4 v) {
    constexpr float ROUND = 12582912 + 128;
    const float4 raised = v + float4{ROUND, ROUND, ROUND, ROUND};
    const u32 early = __byte_perm(__float_as_uint(raised.x), __float_as_uint(raised.y), 0x5140);
    const u32 late = __byte_perm(__float_as_uint(raised.z), __float_as_uint(raised.w), 0x5140);
    ((u32*)to.bytes[0])[lane()] = __byte_perm(early, late, 0x7632);
    ((u32*)to.bytes[1])[lane()] = __byte_perm(early, late, 0x5410) ^ 0x80808080;
    const float sum =
        lane_sum<4>(((raised.x - ROUND) + (raised.y - ROUND)) + ((raised.z - ROUND) + (raised.w - ROUND)));
    if (member() == 0) ((float*)to.sums)[quad()] = sum;
  }

  INLINE bool has(int column) const { return column == 0 || column < job.columns(); }

  INLINE void stage(const Fetched& fetched, int column) {
    UNROLL for (int c = 0; c < C::CHUNK; c++) {
      float4 v = fetched.input[c];
      if (Job::NORMED) {
        const float sum = lane_sum(squares(v));
        if (lane() == column) own_squares += sum;
        v = v * fetched.gains[c];
      }
      const Range range(__reduce_max_sync(ALL_LANES, Range::size(v)));
      v = v * range.scale;
      auto& staged = memory.staged[me][c];
      if (BY_CODES) stage_integers(staged.integers[column], v);
      else ((uint2*)&staged.chunks[column][chunk_place(column, lane() / 2)])[lane() % 2] =
          {pack(v.x, v.y), pack(v.z, v.w)};
      if (lane() == 0) memory.factors[me][c][column] = range.inverse * fetched.weights[c];
    }
  }

  // `first` is the only column's input, fetched ahead. Several columns are fetched here, and staged in pairs, whose
  // latencies overlap.
  INLINE void stage_all(const Fetched& first, int group, int pass) {
    if (pass == 0) own_squares = 0;
    __syncwarp();
    if (COLUMNS == 1) stage(first, 0);
    constexpr int AT_ONCE = 8 / C::CHUNK;
    UNROLL for (int from = 0; from < (COLUMNS == 1 ? 0 : COLUMNS); from += AT_ONCE) {
      Fetched fetched[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) fetched[i] = fetch(group, pass, from + i, i ? fetched : nullptr);
      UNROLL for (int i = 0; i < AT_ONCE; i += 2)
        if (has(from + i)) stage(fetched[i], from + i), stage(fetched[i + 1], from + i + 1);
    }
    __syncwarp();
  }

  // Goes through the step's columns in pairs, so it may do one more.
  template <class Use> INLINE void each_column(Use use) const {
    UNROLL for (int pair = 0; pair < COLUMNS; pair += 2) {
      if (!has(pair)) break;
      use(pair);
      if constexpr (COLUMNS > 1) use(pair + 1);
    }
  }

  INLINE void multiply(int pass, int s, int c, Totals& totals) const {
    const int slab = slab_of(pass, c);
    if (!exists(slab)) return;
    const auto& staged = memory.staged[me][c];
    if constexpr (BY_CODES) {
      in_flight[s][c].as_codes(slab, [&](int plane, const auto& codes) {
        each_column([&](int column) {
          const float2 products = codes.multiply(staged.integers[column]);
          const float factor = memory.factors[me][c][column];
          add_product(totals[plane][2 * column], factor, products.x);
          add_product(totals[plane][2 * column + 1], factor, products.y);
        });
      });
    } else {
      const int column = quad() % COLUMNS;
      float sums[PLANES][1][4] = {};
      in_flight[s][c].multiply(slab, sums,
          [&](int, int eighth) { return read_chunk(staged.chunks[column], column, eighth); });
      UNROLL for (int i = 0; i < 4; i += COLUMNS == 1 ? 2 : 1) {
        const float factor = memory.factors[me][c][(2 * member() + i % 2) % COLUMNS];
        UNROLL for (int plane = 0; plane < PLANES; plane++) add_product(totals[plane][i], factor, sums[plane][0][i]);
      }
    }
  }

  INLINE void publish(int buffer, const Totals (&totals)[C::STRIPS]) {
    auto each_plane = [&](auto use) {
      UNROLL for (int i = 0; i < C::STRIPS * PLANES; i++)
        use(totals[i / PLANES][i % PLANES], memory.sums[buffer][me][i / PLANES][i % PLANES]);
    };
    if constexpr (BY_CODES) {
      // Two members add up the quad's first row, and the other two its second.
      const bool second = member() >= 2;
      each_column([&](int column) {
        each_plane([&](const auto& parts, auto& sums) {
          const float a = parts[2 * column], b = parts[2 * column + 1];
          const float sum = lane_sum<2>((second ? b : a) + __shfl_xor_sync(ALL_LANES, second ? a : b, 2));
          if (member() % 2 == 0) sums[column][lane() / 2] = sum;
        });
      });
    } else {
      UNROLL for (int i = 0; i < (COLUMNS == 1 ? 1 : 2); i++) {
        const int column = 2 * member() + i;
        if (column < COLUMNS)
          each_plane([&](const auto& own, auto& sums) { store2(&sums[column][2 * quad()], own[i], own[i + 2]); });
      }
    }
    if (Job::NORMED && lane() < COLUMNS) memory.squares[buffer][me][lane()] = own_squares;
  }

  // The result that this thread finishes: a row of the wave, for one column.
  INLINE int result_row() const { return thread() % (WAVE * STRIP_ROWS); }
  INLINE int result_column() const { return thread() / (WAVE * STRIP_ROWS); }

  INLINE void finish(int buffer, Place place, const Addend& addend) const {
    const int strip = result_row() / STRIP_ROWS, column = result_column();
    float sums[PLANES] = {}, sum_of_squares = 0;
    UNROLL for (int i = 0; i < C::TEAM; i++) {
      const int from = strip / C::STRIPS * C::TEAM + i;
      UNROLL for (int plane = 0; plane < PLANES; plane++)
        sums[plane] += memory.sums[buffer][from][strip % C::STRIPS][plane][column][result_row() % STRIP_ROWS];
      if (Job::NORMED) sum_of_squares += memory.squares[buffer][from][column];
    }
    job.finish(place.group, place.strip * STRIP_ROWS + result_row(), column, sums, sum_of_squares, addend);
  }

  INLINE u32 even_share(u32 groups) const { return (groups * ceil_div(strips, WAVE) + C::BLOCKS - 1) / C::BLOCKS; }

  // Does the `block`-th run of `share` waves.
  template <class Turn> INLINE void run(u32 groups, u32 block, u32 share, Turn& turn) {
    const u32 per_group = (strips + WAVE - 1) / WAVE, waves = groups * per_group;
    const u32 first = block * share;
    const bool idle = first >= waves;
    if (idle && !Job::ROUTES) return;
    Place place = groups == 1 ? Place{0, first * WAVE} : Place{first / per_group, first % per_group * WAVE};

    // Loads return in order, so the small ones that the arithmetic waits for go out before the weights, unless the
    // weights can go out while the block waits for its turn.
    constexpr bool EARLY = Turn::EARLY && !Job::ROUTES, AHEAD = COLUMNS == 1;
    Fetched fetched = {};
    if (AHEAD && !Turn::EARLY) fetched = fetch(idle ? 0 : place.group, 0, 0);
    job.locate(turn);
    if (EARLY) request_all(place);
    turn.wait(!Job::ROUTES);
    if (AHEAD && Turn::EARLY) fetched = fetch(idle ? 0 : place.group, 0, 0);
    job.route();
    if (!EARLY && !idle) request_all(place);
    job.requested(turn);
    if (idle) return;

    // Several columns with one input are staged before the totals take their registers.
    constexpr bool ONCE = COLUMNS > 1 && PASSES == 1 && Job::ONE_SOURCE;
    if (ONCE) stage_all(fetched, place.group, 0);
    bool stale = true;
    ROLLED for (int left = min(share, waves - first); left > 0; left--) {
      const Place next = after(place);
      const bool finishes = result_column() < job.columns();
      const Addend addend =
          finishes ? job.addend(place.group, place.strip * STRIP_ROWS + result_row(), result_column()) : Addend{};
      Totals totals[C::STRIPS] = {};
      ROLLED for (int pass = 0; pass < PASSES; pass++) {
        if (!ONCE && stale) stage_all(fetched, place.group, pass);
        const bool last = pass + 1 == PASSES, more = !last || left > 1;
        const Place coming = last ? next : place;
        const int coming_pass = last ? 0 : pass + 1;
        stale = PASSES > 1 || job.source(next.group) != job.source(place.group);
        if (AHEAD && more && stale) fetched = fetch(coming.group, coming_pass, 0);
        UNROLL for (int c = 0; c < C::CHUNK; c++) {
          UNROLL for (int s = 0; s < C::STRIPS; s++) {
            multiply(pass, s, c, totals[s]);
            if (more) request(coming, coming_pass, s, c);
          }
        }
      }
      publish(left % 2, totals);
      __syncthreads();
      if (finishes) finish(left % 2, place, addend);
      place = next;
    }
  }
};
