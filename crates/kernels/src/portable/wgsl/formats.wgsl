// The weight formats. Each one's `unpack#` gives the `i`th 16 numbers of a block, and the embedding, the GEMV and the
// GEMM follow from that. A block's codes, and the rest of its bytes, are each in the order that the file has them in.

//# F32

fn unpack#(b: Block, i: u32) -> mat4x4f {
  return mat4x4f(
    bitcast<vec4f>(vector#(b, b.codes)), bitcast<vec4f>(vector#(b, b.codes + 16u)),
    bitcast<vec4f>(vector#(b, b.codes + 32u)), bitcast<vec4f>(vector#(b, b.codes + 48u)));
}

//# F16

fn widen#(pair: vec2u) -> vec4f { return vec4f(unpack2x16float(pair.x), unpack2x16float(pair.y)); }

//# BF16

fn widen#(pair: vec2u) -> vec4f { return bitcast<vec4f>((pair.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xffff0000u)); }

//# 16 bits

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let low = vector#(b, b.codes);
  let high = vector#(b, b.codes + 16u);
  return mat4x4f(widen#(low.xy), widen#(low.zw), widen#(high.xy), widen#(high.zw));
}

//# Q8_0

fn unpack#(b: Block, i: u32) -> mat4x4f { return affine(vector#(b, b.codes + 16u * i), half#(b, b.side), 0.0); }

//# nibbles

// Each 16 bytes have 16 codes in their low halves, and the next 16 in their high.
fn codes#(b: Block, i: u32) -> vec4u { return nibbles(vector#(b, b.codes + i / 2u * 16u), i % 2u); }

fn around#(b: Block, i: u32, scale: f32, zero: u32) -> mat4x4f {
  return affine(codes#(b, i), scale, -scale * f32(zero & 15u));
}

// 16 bits, each as the fifth of a byte.
fn fifths#(bits: u32) -> vec4u {
  return ((((vec4u(bits) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u)) * 0x00204081u) & vec4u(0x01010101u)) << vec4u(4u);
}

//# Q4_0

fn unpack#(b: Block, i: u32) -> mat4x4f { return around#(b, i, half#(b, b.side), 8u); }

//# UINT4 in groups

fn unpack#(b: Block, i: u32) -> mat4x4f { return around#(b, i, half#(b, b.side), byte#(b, b.side + 2u)); }

//# UINT4_G32

fn unpack#(b: Block, i: u32) -> mat4x4f {
  return around#(b, i, half#(b, b.side + i / 2u * 2u), byte#(b, b.side + 4u) >> (i / 2u * 4u));
}

//# UINT4

fn unpack#(b: Block, i: u32) -> mat4x4f { return around#(b, i, half#(b, HEADER#), byte#(b, HEADER# + 2u)); }

//# Q4_1

fn unpack#(b: Block, i: u32) -> mat4x4f { return affine(codes#(b, i), half#(b, b.side), half#(b, b.side + 2u)); }

//# Q5_0

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let scale = half#(b, b.side);
  return affine(codes#(b, i) | fifths#(short#(b, b.side + 2u + 2u * i)), scale, -16.0 * scale);
}

//# Q5_1

fn unpack#(b: Block, i: u32) -> mat4x4f {
  return affine(codes#(b, i) | fifths#(short#(b, b.side + 4u + 2u * i)), half#(b, b.side), half#(b, b.side + 2u));
}

//# Q4_K and Q5_K

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let group = i / 2u;
  let side = vector#(b, b.side);
  let bytes = side.yzw >> vec3u(group % 4u * 8u);
  let late = (vec2u(bytes.z, bytes.z >> 4u) & vec2u(15u)) | ((bytes.xy >> vec2u(2u)) & vec2u(48u));
  let factors = unpack2x16float(side.x) * vec2f(select(bytes.xy & vec2u(63u), late, group >= 4u));
  var codes = nibbles(vector#(b, b.codes + CODE_BYTES# - 128u + group / 2u * 32u + i % 2u * 16u), group % 2u);
  if CODE_BYTES# > 128u {
    codes |= ((vector#(b, b.codes + i % 2u * 16u) >> vec4u(group)) & vec4u(0x01010101u)) << vec4u(4u);
  }
  return affine(codes, factors.x, -factors.y);
}

//# bit pairs

// The `i`th 16 of the 256 two-bit numbers from `at`.
fn pairs#(b: Block, at: u32, i: u32) -> vec4u {
  return (vector#(b, b.codes + at + i / 8u * 32u + i % 2u * 16u) >> vec4u(i & 6u)) & vec4u(0x03030303u);
}

//# Q6_K

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let low = nibbles(vector#(b, b.codes + i / 8u * 64u + i % 4u * 16u), i / 4u % 2u);
  let scale = half#(b, b.side + 16u) * f32(unpack4xI8(byte#(b, b.side + i)).x);
  return affine(low | (pairs#(b, 128u, i) << vec4u(4u)), scale, -32.0 * scale);
}

//# Q2_K

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let multiples = byte#(b, b.codes + i);
  let factors = unpack2x16float(word#(b, b.side));
  return affine(pairs#(b, 16u, i), factors.x * f32(multiples & 15u), -factors.y * f32(multiples >> 4u));
}

//# Q3_K

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let thirds = (vector#(b, b.codes + i % 2u * 16u) >> vec4u(i / 2u)) & vec4u(0x01010101u);
  let low = (byte#(b, b.side + i % 8u) >> (i / 8u * 4u)) & 15u;
  let high = (byte#(b, b.side + 8u + i % 4u) >> (i / 4u * 2u)) & 3u;
  let scale = half#(b, b.side + 12u) * (f32(low | (high << 4u)) - 32.0);
  return affine(pairs#(b, 32u, i) | (thirds << vec4u(2u)), scale, -4.0 * scale);
}

//# table

// TABLE# has 16 signed bytes.
fn look_up#(codes: vec4u) -> vec4f {
  let is_odd = (codes & vec4u(4u)) != vec4u();
  let words = select(
    select(TABLE#.xxxx, TABLE#.yyyy, is_odd), select(TABLE#.zzzz, TABLE#.wwww, is_odd), (codes & vec4u(8u)) != vec4u());
  return vec4f(bitcast<vec4i>(words << (vec4u(24u) - 8u * (codes & vec4u(3u)))) >> vec4u(24u));
}

fn tabled#(codes: vec4u, scale: f32) -> mat4x4f {
  return scale * mat4x4f(
    look_up#(unpack4xU8(codes.x)), look_up#(unpack4xU8(codes.y)),
    look_up#(unpack4xU8(codes.z)), look_up#(unpack4xU8(codes.w)));
}

//# MXFP4

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let exponent = byte#(b, b.side);
  return tabled#(codes#(b, i), bitcast<f32>(select((exponent - 1u) << 23u, 0x200000u << exponent, exponent < 2u)));
}

//# IQ4_NL

fn unpack#(b: Block, i: u32) -> mat4x4f { return tabled#(codes#(b, i), half#(b, b.side)); }

//# IQ4_XS

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let low = (word#(b, b.side + 4u) >> (i / 2u * 4u)) & 15u;
  let high = (short#(b, b.side + 2u) >> (i & 14u)) & 3u;
  return tabled#(codes#(b, i), half#(b, b.side) * (f32(low | (high << 4u)) - 32.0));
}

//# E4M3

// Four codes, as halves: 256 times too small.
fn minifloats#(word: u32) -> vec4f {
  let codes = vec2u(word, word >> 8u);
  let halves = ((codes & vec2u(0x007f007fu)) << vec2u(7u)) | ((codes & vec2u(0x00800080u)) << vec2u(8u));
  return vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y)).xzyw;
}

fn scaled#(b: Block, i: u32, scale: f32) -> mat4x4f {
  let codes = vector#(b, b.codes + 16u * i);
  return scale * mat4x4f(minifloats#(codes.x), minifloats#(codes.y), minifloats#(codes.z), minifloats#(codes.w));
}

//# FP8

fn unpack#(b: Block, i: u32) -> mat4x4f { return scaled#(b, i, half#(b, HEADER#)); }

//# FP8 in groups

fn unpack#(b: Block, i: u32) -> mat4x4f { return scaled#(b, i, half#(b, b.side)); }

//# MXFP8

fn unpack#(b: Block, i: u32) -> mat4x4f { return scaled#(b, i, bitcast<f32>(byte#(b, b.side) << 23u) * 256.0); }

//# NVFP4

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let words = vec2u(word#(b, b.codes + 8u * i), word#(b, b.codes + 8u * i + 4u));
  return tabled#(vec4u(words, words >> vec2u(4u)), half#(b, HEADER#) * minifloats#(byte#(b, b.side + i)).x * 0.5);
}

//# grid

// A point of `grid#` has a nibble for each coordinate, which picks its level from the table.
fn levels#(digits: u32) -> vec4f { return look_up#(vec4u(digits) >> vec4u(0u, 4u, 8u, 12u)); }
fn signed#(digits: u32, signs: u32) -> vec4f {
  return select(vec4f(1.0), vec4f(-1.0), (vec4u(signs) & vec4u(1u, 2u, 4u, 8u)) != vec4u()) * levels#(digits);
}

fn points#(digits: vec2u, signs: u32, unit: f32, scale: u32) -> mat4x4f {
  return unit * f32(2u * (scale & 15u) + 1u) * mat4x4f(
    signed#(digits.x, signs), signed#(digits.x >> 16u, signs >> 4u),
    signed#(digits.y, signs >> 8u), signed#(digits.y >> 16u, signs >> 12u));
}

// Two times seven signs, each with the eighth that makes their count even.
fn even#(first: u32, second: u32) -> u32 {
  let seven = vec2u(first, second) & vec2u(127u);
  let eight = seven | ((countOneBits(seven) & vec2u(1u)) << vec2u(7u));
  return eight.x | (eight.y << 8u);
}

// Two points of eight, whose indices have their low bytes in `low`.
fn eights#(low: u32, high: vec2u) -> vec2u {
  return vec2u(grid#[(low & 255u) | (high.x << 8u)], grid#[(low >> 8u) | (high.y << 8u)]);
}

fn fours#(at: vec4u) -> vec2u { return vec2u(grid#[at.x] | (grid#[at.y] << 16u), grid#[at.z] | (grid#[at.w] << 16u)); }

// The points of IQ1, each moved up by an eighth, or down if its sign is set.
fn shifted#(digits: vec2u, signs: vec2u, unit: f32, scale: u32) -> mat4x4f {
  let shift = 0.125 - 0.25 * vec2f(signs & vec2u(1u));
  return unit * f32(2u * (scale & 7u) + 1u) * mat4x4f(
    levels#(digits.x) + shift.x, levels#(digits.x >> 16u) + shift.x,
    levels#(digits.y) + shift.y, levels#(digits.y >> 16u) + shift.y);
}

//# IQ2_XXS

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let at = b.codes + i / 2u * 8u;
  let rest = word#(b, at + 4u);
  let signs = rest >> (i % 2u * 14u);
  let digits = eights#(short#(b, at + i % 2u * 2u), vec2u());
  return points#(digits, even#(signs, signs >> 7u), 0.125 * half#(b, b.side), rest >> 28u);
}

//# IQ2_XS

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let both = word#(b, b.codes + 4u * i);
  let digits = vec2u(grid#[both & 511u], grid#[(both >> 16u) & 511u]);
  let scale = byte#(b, b.side + 2u + i / 2u) >> (i % 2u * 4u);
  return points#(digits, even#(both >> 9u, both >> 25u), 0.125 * half#(b, b.side), scale);
}

//# IQ2_S

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let high = byte#(b, b.codes + 64u + i / 2u) >> (i % 2u * 4u);
  let digits = eights#(short#(b, b.codes + 2u * i), vec2u(high, high >> 2u) & vec2u(3u));
  let scale = byte#(b, b.codes + 72u + i / 2u) >> (i % 2u * 4u);
  return points#(digits, short#(b, b.codes + 32u + 2u * i), 0.125 * half#(b, b.side), scale);
}

//# IQ3_XXS

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let rest = word#(b, b.codes + 64u + i / 2u * 4u);
  let signs = rest >> (i % 2u * 14u);
  let digits = fours#(unpack4xU8(word#(b, b.codes + 4u * i)));
  return points#(digits, even#(signs, signs >> 7u), 0.25 * half#(b, b.side), rest >> 28u);
}

//# IQ3_S

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let high = (vec4u(byte#(b, b.side + 2u + i / 2u) >> (i % 2u * 4u)) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(1u);
  let digits = fours#(unpack4xU8(word#(b, b.codes + 4u * i)) | (high << vec4u(8u)));
  let scale = byte#(b, b.side + 42u + i / 4u) >> (i / 2u % 2u * 4u);
  return points#(digits, short#(b, b.side + 10u + 2u * i), half#(b, b.side), scale);
}

//# IQ1_S

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let rest = short#(b, b.codes + 32u + i / 2u * 2u);
  let high = rest >> (i % 2u * 6u);
  let digits = eights#(short#(b, b.codes + 2u * i), vec2u(high, high >> 3u) & vec2u(7u));
  return shifted#(digits, vec2u(rest >> 15u), half#(b, b.side), rest >> 12u);
}

//# IQ1_M

fn unpack#(b: Block, i: u32) -> mat4x4f {
  let rest = vec2u(byte#(b, b.codes + 32u + i)) >> vec2u(0u, 4u);
  let side = vec2u(word#(b, b.side), word#(b, b.side + 4u));
  let bytes = ((side >> vec2u(12u)) & vec2u(15u)) | ((side >> vec2u(24u)) & vec2u(0xf0u));
  let scale = short#(b, b.side + i / 4u * 2u) >> (i % 4u * 3u);
  let digits = eights#(short#(b, b.codes + 2u * i), rest & vec2u(7u));
  return shifted#(digits, rest >> vec2u(3u), unpack2x16float(bytes.x | (bytes.y << 8u)).x, scale);
}
