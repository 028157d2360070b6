// Reads a repacked matrix, which `matrix.rs` lays out. `weights#` gives any 16 neighbours in a row.

// A block of one row. `codes` and `side` are the offsets of its two parts in that row, in bytes.
struct Block { strip: u32, lane: u32, codes: u32, side: u32 }

fn nibbles(bytes: vec4u, high: u32) -> vec4u { return (bytes >> vec4u(4u * high)) & vec4u(0x0f0f0f0fu); }

// Each of 16 signed bytes, times `scale`, plus `offset`.
fn affine(codes: vec4u, scale: f32, offset: f32) -> mat4x4f {
  return mat4x4f(
    vec4f(unpack4xI8(codes.x)) * scale + offset, vec4f(unpack4xI8(codes.y)) * scale + offset,
    vec4f(unpack4xI8(codes.z)) * scale + offset, vec4f(unpack4xI8(codes.w)) * scale + offset);
}

//# matrix

// These take an offset in the row, which is a multiple of their size.
fn vector#(b: Block, at: u32) -> vec4u { return matrix#(b.strip, at / 16u * STRIP_ROWS + b.lane); }
fn word#(b: Block, at: u32) -> u32 { return matrix#_word(b.strip, at / 16u * STRIP_ROWS + b.lane, at / 4u % 4u); }
fn short#(b: Block, at: u32) -> u32 { return (word#(b, at) >> (8u * (at & 2u))) & 0xffffu; }
fn byte#(b: Block, at: u32) -> u32 { return (word#(b, at) >> (8u * (at & 3u))) & 0xffu; }
fn half#(b: Block, at: u32) -> f32 { return unpack2x16float(short#(b, at)).x; }

// A row past the last gives some other row's numbers. The array's units are strips, or the lines of experts' slots.
fn weights#(matrix: u32, row: u32, sixteen: u32) -> mat4x4f {
  let strip = FIRST_UNIT# + matrix * MATRIX_UNITS# + min(row / STRIP_ROWS, STRIPS# - 1u) * STRIP_UNITS#;
  let index = sixteen / BLOCK_SIXTEENS#;
  let b = Block(strip, row % STRIP_ROWS, index * CODE_BYTES#, SIDES# + index * SIDE_BYTES#);
  return unpack#(b, sixteen % BLOCK_SIXTEENS#);
}

//# embed

// Block (x, y) has row x of the step, and each of its threads 16 numbers.
fn run() {
  let sixteen = block.y * THREADS + thread;
  if block.x >= descriptor.header.rows || 16u * sixteen >= WIDTH { return; }
  let values = weights0(0u, token_id(block.x), sixteen);
  for (var i = 0u; i < 4u; i++) {
    if 4u * sixteen + i < WIDTH / 4u { output[block.x * (WIDTH / 4u) + 4u * sixteen + i] = values[i] * SCALE; }
  }
}
