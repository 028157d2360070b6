// Types and single instructions that every kernel uses. No toolkit header is included, so a pair of halves is a `u32`
// with the first in its low 16 bits.
//
// In a matrix product a warp is eight quads of four lanes. For `mma`, quad q holds rows q and q + 8 of A and of the
// result, and column q of B; member m holds inner indices 2m, 2m + 1, 2m + 8 and 2m + 9, and result columns 2m, 2m + 1.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

struct Half { u16 bits; };

enum Role { QUERY, KEY, VALUE };

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;
// Stands for minus infinity in a running maximum, so that the difference of two is never NaN.
constexpr float LOWEST = -1e30f;

constexpr int ceil_div(int count, int by) { return (count + by - 1) / by; }

// OPAQUE where registers are short, or every offset would be worked out once, and then kept in local memory.
INLINE u32 thread() {
  if (!OPAQUE) return threadIdx.x;
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}

INLINE int lane() { return thread() % 32; }
INLINE int quad() { return lane() / 4; }
INLINE int member() { return thread() % 4; }
// Tells the compiler that all lanes agree, so that branches on the result need no reconvergence.
INLINE u32 uniform(u32 value) { return __reduce_max_sync(ALL_LANES, value); }

// All lanes of the warp must call this together.
INLINE int warp() {
  const u32 index = uniform(thread() / 32);
  __builtin_assume(index < 32);
  return index;
}

template <class T> INLINE T* at(Address address) { return (T*)address; }

template <class Layout, int BYTES> INLINE Layout& shared() {
  static_assert(sizeof(Layout) <= BYTES, "the host reserves too little shared memory");
  extern __shared__ __align__(128) u8 shared_bytes[];
  return *(Layout*)shared_bytes;
}

// A stage that both a kernel of its own and the megakernel call is given its turn. Every thread of a block that has
// work calls `wait()` before it touches an edge. In the megakernel, other blocks may still be in the stage
// before until then, so whatever needs no edge is best done first.
//
// With dependent launch, the same holds for a kernel. Most let the next one start only once their own wait is over, so
// whatever is older than such a kernel is complete from the next one's start. EARLY says whether it has yet to wait.
struct Launched {
  static constexpr bool RESIDENT = false, EARLY = STARTS_EARLY;
  INLINE void trigger() {
    if constexpr (DEPENDENT_LAUNCH) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  }
  INLINE void wait(bool triggers = true) {
    if constexpr (DEPENDENT_LAUNCH) asm volatile("griddepcontrol.wait;" ::: "memory");
    if (triggers) trigger();
  }
};

// Numbers the blocks for a stage that may have work for only a few. A kernel's first blocks start first, on the
// multiprocessors that the kernel before leaves idle. In the megakernel, it is the last blocks that stages leave idle.
template <class Turn> INLINE u32 idle_first() { return Turn::RESIDENT ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }

// Halves.

INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// Keeps a large value finite. NaN stays NaN.
INLINE u32 pack_saturating(float low, float high) {
  u32 pair = pack(low, high);
  asm("min.NaN.f16x2 %0, %0, %1; max.NaN.f16x2 %0, %0, %2;" : "+r"(pair) : "r"(0x7bff7bff), "r"(0xfbfffbff));
  return pair;
}

INLINE float2 unpack(u32 pair) {
  float2 v;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(v.x), "=f"(v.y) : "r"(pair));
  return v;
}

INLINE u32 both_low(u32 pair) {
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair));
  return pair;
}

INLINE u32 both_high(u32 pair) {
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair));
  return pair;
}

INLINE u32 sub_halves(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 mul_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (bits & mask) | rest, as one instruction.
INLINE u32 mask_into(u32 bits, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));
  return bits;
}

INLINE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

INLINE u32 word(const uint4& v, int index) { return index == 0 ? v.x : index == 1 ? v.y : index == 2 ? v.z : v.w; }
INLINE u32& word(uint4& v, int index) { return index == 0 ? v.x : index == 1 ? v.y : index == 2 ? v.z : v.w; }
INLINE u32 word(const uint2& v, int index) { return index == 0 ? v.x : v.y; }
INLINE u32& word(uint2& v, int index) { return index == 0 ? v.x : v.y; }

// Arithmetic. The compiler may not fuse a product and a sum, as it would choose differently in the megakernel.

INLINE void add_product(float& sum, float a, float b) { sum = fmaf(a, b, sum); }

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Of `position * frequency`. The fast sine is exact enough only within one turn, so whole turns are taken off, with 2
// pi in two parts.
INLINE void sine_cosine(int position, float frequency, float& sine, float& cosine) {
  const float angle = __fmul_rn(position, frequency), whole = rintf(angle * 0.159154943f);
  __sincosf(fmaf(whole, 1.74845553e-7f, fmaf(whole, -6.28318548f, angle)), &sine, &cosine);
}

// Orders as the number does.
INLINE u32 ordered(float number) {
  const u32 bits = __float_as_uint(number + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float squares(float4 v) { return fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w); }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

INLINE void add_product(float4& sum, float4 a, float4 b) {
  sum = {fmaf(a.x, b.x, sum.x), fmaf(a.y, b.y, sum.y), fmaf(a.z, b.z, sum.z), fmaf(a.w, b.w, sum.w)};
}

// Over each run of LANES lanes.
template <int LANES = 32> INLINE float lane_sum(float x) {
  UNROLL for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

template <int LANES = 32> INLINE float lane_max(float x) {
  UNROLL for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// The sum of this lane's number and those of the lanes before it.
INLINE u32 lane_scan(u32 x) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, x, step);
    if (lane() >= step) x += earlier;
  }
  return x;
}

// A power of two that brings numbers between 2^13 and 2^14 at their largest, so that they fit 16 bits, and its inverse.
// What is not finite makes the inverse infinite, so that it shows.
struct Range {
  float scale, inverse;

  // Orders as the largest magnitude does.
  static INLINE u32 size(float4 v) {
    auto of = [](float x) { return __float_as_uint(x) << 1; };
    return max(max(of(v.x), of(v.y)), max(of(v.z), of(v.w)));
  }
  INLINE Range(u32 size) {
    const u32 exponent = max(size >> 24, 16u);
    scale = __uint_as_float(267 - exponent << 23);
    inverse = __uint_as_float((exponent == 255 ? 255 : exponent - 13) << 23);
  }
};

// Edges. Other blocks write them, so they are read from L2, which is never stale.

INLINE float4 load4(const float* from) { return __ldcg((const float4*)from); }

INLINE float4 load4(const Half* from) {
  uint2 pairs = __ldcg((const uint2*)from);
  float2 low = unpack(pairs.x), high = unpack(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

INLINE void store1(float* to, float v) { *to = v; }
INLINE void store1(Half* to, float v) { to->bits = pack_saturating(v, 0); }
INLINE void store2(float* to, float a, float b) { *(float2*)to = {a, b}; }
INLINE void store2(Half* to, float a, float b) { *(u32*)to = pack_saturating(a, b); }
INLINE void store4(float* to, float4 v) { *(float4*)to = v; }
INLINE void store4(Half* to, float4 v) { *(uint2*)to = {pack_saturating(v.x, v.y), pack_saturating(v.z, v.w)}; }

// Whether this block is the last of so many to get here, and so sees what they all wrote. That one leaves the counter
// at zero for the next stage. `last` is in shared memory.
INLINE bool arrives_last(Address counter, u32 blocks, bool& last) {
  __syncthreads();
  if (thread() == 0) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(counter), "r"(blocks - 1) : "memory");
    last = before == blocks - 1;
  }
  __syncthreads();
  return last;
}

// Copies to shared memory that run behind the arithmetic.

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Sixteen bytes, or zeros unless `present`.
INLINE void copy_async(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(present ? 16 : 0) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// The step descriptor.

INLINE const StepSlot* slots(Address step) { return at<const StepSlot>(step + sizeof(StepHeader)); }

// The rows that a stage works on: all of the step's, or those that get logits.
template <bool SELECTED> INLINE int row_count(Address step) {
  return __ldcg(SELECTED ? &at<const StepHeader>(step)->outputs : &at<const StepHeader>(step)->rows);
}

template <bool SELECTED> INLINE int source_row(Address step, int row) {
  return SELECTED ? __ldcg(&slots(step)[row].output) : row;
}

// Consecutive rows of one sequence.
struct Run { int begin, end; };

// Empty if the step has fewer.
INLINE Run run_at(Address step, int index) {
  const StepHeader header = *at<const StepHeader>(step);
  if (index >= header.runs) return {};
  const StepSlot* slot = slots(step) + index;
  return {int(slot->run_start), int(index + 1 < header.runs ? slot[1].run_start : header.rows)};
}
