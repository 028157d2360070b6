// Functions of one number, and the ways of joining a gate with its up. A float in a template is given as its bits.

struct Sigmoid {
  static INLINE float of(float x) { return __fdividef(1, 1 + exp2_fast(-LOG2_E * x)); }
};

struct Silu {
  static INLINE float of(float x) { return __fdividef(x, 1 + exp2_fast(-LOG2_E * x)); }
};

// (1 + tanh(y)) / 2 is the sigmoid of 2y.
struct Gelu {
  static INLINE float of(float x) { return x * Sigmoid::of(1.59576912f * x * fmaf(0.044715f * x, x, 1)); }
};

struct GeluErf {
  static INLINE float of(float x) { return 0.5f * x * (1 + erff(0.707106781f * x)); }
};

struct SquaredRelu {
  static INLINE float of(float x) { return x * fmaxf(x, 0); }
};

INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

struct SqrtSoftplus {
  static INLINE float of(float x) { return sqrtf(softplus(x)); }
};

struct SignedRoot {
  static INLINE float of(float x) { return x == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(x), 1e-6f)), x); }
};

INLINE float soft_cap(float x, float cap) { return cap * tanhf(__fdividef(x, cap)); }

template <u32 CAP> struct SoftCap {
  static INLINE float of(float x) { return soft_cap(x, __uint_as_float(CAP)); }
};

template <class Activation> INLINE float4 activate(float4 v) {
  return {Activation::of(v.x), Activation::of(v.y), Activation::of(v.z), Activation::of(v.w)};
}

template <class Activation> struct Plain {
  static INLINE float join(float gate, float up) { return Activation::of(gate) * up; }
};

template <class Activation> struct Ungated {
  static INLINE float join(float gate, float) { return Activation::of(gate); }
};

template <u32 ALPHA, u32 LIMIT, u32 OFFSET> struct Clamped {
  static INLINE float join(float gate, float up) {
    const float limit = __uint_as_float(LIMIT), cut = fminf(gate, limit);
    return cut * Sigmoid::of(__uint_as_float(ALPHA) * cut) *
        (fmaxf(fminf(up, limit), -limit) + __uint_as_float(OFFSET));
  }
};

template <u32 GATE, u32 UP> struct Capped {
  static INLINE float join(float gate, float up) {
    return SoftCap<GATE>::of(gate) * Sigmoid::of(gate) * SoftCap<UP>::of(up);
  }
};
