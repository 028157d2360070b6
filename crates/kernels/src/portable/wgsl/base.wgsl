// What every kernel starts with. Its `run` is called once in each of a block's THREADS threads.
//
// No kernel uses subgroup operations or `f16`, so each runs on any device, and sums in the same order on all.

struct Descriptor { header: StepHeader, slots: array<StepSlot> }

// Stands for minus infinity, which WGSL does not promise.
const LOWEST = -1e38f;

var<private> thread: u32;
var<private> block: vec3u;
var<private> blocks: vec3u;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) b: vec3u, @builtin(num_workgroups) n: vec3u) {
  thread = t;
  block = b;
  blocks = n;
  run();
}

fn token_id(row: u32) -> u32 { return descriptor.slots[row].token % (1u << TOKEN_TYPE_SHIFT); }

//# activations

fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }
fn silu(x: f32) -> f32 { return x * sigmoid(x); }
// Some drivers' `tanh` overflows. `clamp` would hide a NaN.
fn bounded_tanh(x: f32) -> f32 { return select(tanh(x), sign(x), abs(x) > 15.0); }
fn gelu(x: f32) -> f32 { return 0.5 * x * (1.0 + bounded_tanh(0.7978846 * (x + 0.044715 * x * x * x))); }
fn soft_cap(x: f32, cap: f32) -> f32 { return cap * bounded_tanh(x / cap); }
fn squared_relu(x: f32) -> f32 { return x * max(x, 0.0); }
fn signed_root(x: f32) -> f32 { return sign(x) * sqrt(max(abs(x), 1e-6)); }
fn sqrt_softplus(x: f32) -> f32 { return sqrt(softplus(x)); }

// By Abramowitz and Stegun's formula 7.1.26 for `erfc`, which WGSL lacks.
fn gelu_erf(x: f32) -> f32 {
  let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
  let series = t * (0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.453152 + t * 1.0614054))));
  return max(x, 0.0) - 0.5 * abs(x) * series * exp(-0.5 * x * x);
}

fn softplus(x: f32) -> f32 {
  let e = exp(-abs(x));
  return max(x, 0.0) + select(log(1.0 + e), e - 0.5 * e * e, e < 0.004);
}

//# ordered

// Integers that order as the floats do, with both zeros equal. Even NaNs have a place, so a ranking is always whole.
fn ordered(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}
