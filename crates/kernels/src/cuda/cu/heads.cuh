// Making a head ready: its norm and its rotation, by one warp. Lane l holds pairs l, l + 32, and so on. The first
// TURNED pairs rotate, and the elements after those pair up with their neighbours.

template <class C> struct Head {
  static constexpr int PAIRS = C::HEAD_DIM / 2, PER_LANE = PAIRS ? ceil_div(PAIRS, 32) : 1;
  float x[PER_LANE][2] = {}, gains[PER_LANE][2] = {}, frequencies[PER_LANE] = {};

  static INLINE bool is_below(int i, int count) {
    return 32 * i + 32 <= count || (32 * i < count && lane() < count % 32);
  }
  static INLINE bool holds(int i) { return is_below(i, PAIRS); }
  static INLINE bool turns(int i) { return is_below(i, C::TURNED); }
  static INLINE int element(int i, int side) {
    return C::ADJACENT || !turns(i) ? 2 * (lane() + 32 * i) + side : lane() + 32 * i + side * C::TURNED;
  }
  static INLINE bool normed(Role role) {
    return role == QUERY ? C::QUERY_NORM : role == KEY ? C::KEY_NORM : C::VALUE_NORM;
  }

  INLINE void load_constants(const HeadArgs& args, Role role) {
    const float* norm = at<const float>(args.gains[role]);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if (!holds(i)) continue;
      UNROLL for (int side = 0; side < 2; side++) gains[i][side] = normed(role) ? __ldg(norm + element(i, side)) : 1;
      if (turns(i)) frequencies[i] = __ldg(at<const float>(args.frequencies) + lane() + 32 * i);
    }
  }

  INLINE void load(const float* from) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      UNROLL for (int side = 0; side < 2; side++)
        if (holds(i)) x[i][side] = __ldcg(from + element(i, side));
    }
  }

  static INLINE void rotate(const HeadArgs& args, int position, float frequency, float& first, float& second) {
    float sine, cosine;
    sine_cosine(position + C::ROPE_OFFSET, frequency, sine, cosine);
    if (C::MAGNIFIED) sine *= args.magnitude, cosine *= args.magnitude;
    const float a = first, b = second;
    first = a * cosine - b * sine, second = a * sine + b * cosine;
  }

  // Norms it, rotates it unless it is a value, and multiplies it by `scale`.
  INLINE void finish(const HeadArgs& args, Role role, int position, float scale) {
    if (role == VALUE && !C::VALUE_NORM) return;
    if (normed(role)) {
      float sum = 0;
      UNROLL for (int i = 0; i < PER_LANE; i++) sum += x[i][0] * x[i][0] + x[i][1] * x[i][1];
      scale *= rsqrtf(lane_sum(sum) * (1.0f / C::HEAD_DIM) + args.epsilons[role]);
    }
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if (!holds(i)) continue;
      x[i][0] *= gains[i][0] * scale, x[i][1] *= gains[i][1] * scale;
      if (turns(i) && role != VALUE) rotate(args, position, frequencies[i], x[i][0], x[i][1]);
    }
  }

  template <class T> INLINE void store(T* to) const {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      UNROLL for (int side = 0; side < 2; side++)
        if (holds(i)) store1(to + element(i, side), x[i][side]);
    }
  }
};
