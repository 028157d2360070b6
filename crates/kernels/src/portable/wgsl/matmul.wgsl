// Matrix products. The input has rows of WIDTH floats. An item is one row of the output: a row of the step, or one of a
// row's TOP_K choices of an expert. A norm is applied on the way: its gains as inputs are read, its factor at the end.
//
// A kernel is a GEMV or a GEMM, and a stage. The stage has `choose`, which picks the matrix that a tile is of,
// `weights`, `paired_weights`, and `finish`, which writes one number.

const QUADS = WIDTH / 4u;
const GROUPS = (WIDTH + 31u) / 32u;

const NOWHERE = 0xffffffffu;

var<private> squares: f32;

fn row_count() -> u32 { return select(descriptor.header.rows, descriptor.header.outputs, SELECTED); }

fn input_row(item: u32) -> u32 {
  if SELECTED { return descriptor.slots[item].output; }
  return item / ITEMS_PER_INPUT * HEADS + block.z;
}

fn input_quad(row: u32, quad: u32) -> vec4f {
  if WIDTH % 32u != 0u && quad >= QUADS { return vec4f(); }
  let x = input[row * QUADS + quad];
  if !HAS_GAINS { return x; }
  squares += dot(x, x);
  return x * gains[quad];
}

fn inputs(row: u32, sixteen: u32) -> mat4x4f {
  let at = 4u * sixteen;
  return mat4x4f(input_quad(row, at), input_quad(row, at + 1u), input_quad(row, at + 2u), input_quad(row, at + 3u));
}

fn norm_factor(total: f32) -> f32 { return select(1.0, inverseSqrt(total / f32(WIDTH) + EPSILON), HAS_GAINS); }

//# in place

fn find(matrix: u32) -> u32 { return matrix; }

//# gemv

// Block (x, y, z) has item x, strip y and head z. A thread has one row of the strip, and every SLICES-th group of 32
// columns, so neighbours load neighbouring vectors of weights and the same inputs. Items share weights through the
// cache, and each is computed alone, which makes them invariant. With SLOTS choices in an item, it is their sum.

const SLICES = THREADS / STRIP_ROWS;

var<workgroup> partials: array<vec3f, THREADS>;

fn inner(a: mat4x4f, b: mat4x4f) -> f32 {
  return dot(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3], vec4f(1.0));
}

fn run() {
  if block.x * SLOTS >= row_count() * TOP_K { return; }
  let row = choose(block.y) * STRIP_ROWS + thread % STRIP_ROWS;
  var matrix = block.z;
  if HAS_EXPERTS { matrix = experts[block.x * SLOTS]; }
  var found = find(matrix);
  if found == NOWHERE { return; }
  var sums = vec2f();
  for (var task = thread / STRIP_ROWS; task < SLOTS * GROUPS; task += SLICES) {
    let item = block.x * SLOTS + select(0u, task / GROUPS, SLOTS > 1u);
    if SLOTS > 1u { found = find(experts[item]); }
    var both = vec2f();
    for (var i = 0u; i < 2u; i++) {
      let sixteen = task % GROUPS * 2u + i;
      let x = inputs(input_row(item), sixteen);
      both.x += inner(weights(found, row, sixteen), x);
      if PAIRED { both.y += inner(paired_weights(found, row, sixteen), x); }
    }
    if HAS_SHARES { both *= shares[item]; }
    sums += both;
  }
  partials[thread] = vec3f(sums, squares);
  workgroupBarrier();
  if thread >= STRIP_ROWS { return; }
  var total = vec3f();
  for (var slice = 0u; slice < SLICES; slice++) { total += partials[slice * STRIP_ROWS + thread]; }
  finish(block.x, matrix, row, total.xy * norm_factor(total.z));
}

//# gemm

// Block (x, y, z) has tile x of 64 items, tile y of 64 rows, and head z. For each group of 32 columns, half of its 256
// threads unpack weights into workgroup memory, and half load inputs. Each then multiplies 4 rows by 4 items.

// By quad of columns, and then by row or item.
var<workgroup> tile_weights: array<vec4f, 512u * (1u + u32(PAIRED))>;
var<workgroup> tile_inputs: array<vec4f, 512>;
var<workgroup> tile_squares: array<f32, 128>;

fn four_rows(at: u32) -> mat4x4f {
  return transpose(mat4x4f(tile_weights[at], tile_weights[at + 16u], tile_weights[at + 32u], tile_weights[at + 48u]));
}

fn put_weights(at: u32, values: mat4x4f) {
  for (var i = 0u; i < 4u; i++) { tile_weights[at + 64u * i] = values[i]; }
}

fn item_at(place: u32) -> u32 {
  if HAS_TILES { return order[place]; }
  return place;
}

fn run() {
  // The matrix, the first place, and the end of the places.
  var tile = vec3u(block.z, 64u * block.x, row_count());
  if HAS_TILES { tile = tiles[block.x].xyz; }
  if tile.y >= tile.z { return; }
  let found = find(tile.x);
  if found == NOWHERE { return; }
  let first_row = 64u * choose(block.y);
  let own = thread % 64u;
  let part = thread / 64u % 2u;
  let source = input_row(item_at(min(tile.y + own, tile.z - 1u)));
  let first = thread / 16u * 4u;
  var sums = mat4x4f();
  var paired_sums = mat4x4f();
  for (var group = 0u; group < GROUPS; group++) {
    let at = 256u * part + own;
    if thread < 128u {
      put_weights(at, weights(found, first_row + own, 2u * group + part));
      if PAIRED { put_weights(512u + at, paired_weights(found, first_row + own, 2u * group + part)); }
    } else if tile.y + own / 4u * 4u < tile.z {
      let x = inputs(source, 2u * group + part);
      for (var i = 0u; i < 4u; i++) { tile_inputs[at + 64u * i] = x[i]; }
    }
    workgroupBarrier();
    for (var quad = 0u; quad < select(0u, 8u, tile.y + first < tile.z); quad++) {
      let at = 64u * quad + first;
      let x = mat4x4f(tile_inputs[at], tile_inputs[at + 1u], tile_inputs[at + 2u], tile_inputs[at + 3u]);
      sums += four_rows(64u * quad + thread % 16u) * x;
      if PAIRED { paired_sums += four_rows(512u + 64u * quad + thread % 16u) * x; }
    }
    workgroupBarrier();
  }
  if thread >= 128u { tile_squares[thread - 128u] = squares; }
  workgroupBarrier();
  for (var i = 0u; i < 4u && tile.y + first + i < tile.z; i++) {
    let factor = norm_factor(tile_squares[first + i] + tile_squares[64u + first + i]);
    var pairs = mat2x4f(sums[0], paired_sums[0]) * factor;
    // Moving them up keeps every index constant, and so the sums in registers.
    sums = mat4x4f(sums[1], sums[2], sums[3], vec4f());
    paired_sums = mat4x4f(paired_sums[1], paired_sums[2], paired_sums[3], vec4f());
    for (var row = first_row + thread % 16u; row < first_row + 64u; row += 16u) {
      finish(item_at(tile.y + first + i), tile.x, row, vec2f(pairs[0].x, pairs[1].x));
      pairs = mat2x4f(pairs[0].yzwx, pairs[1].yzwx);
    }
  }
}

//# product

fn finish#(item: u32, row: u32, sum: f32) {
  if row >= HEIGHT# { return; }
  let at = (item * HEADS + block.z) * HEIGHT# + row;
  var value = sum;
  if HAS_BIAS# { value += bias#[row]; }
  if CAP# != 0.0 { value = soft_cap(value, CAP#); }
  value *= SCALE#;
  if HAS_LOGITS# { value *= sigmoid(logits#[item]); }
  if HAS_RESIDUAL# { value += residual#[at]; }
  if ADDS# { value += output#[at]; }
  output#[at] = value;
}

//# one product

fn choose(tile: u32) -> u32 { return tile; }
fn weights(matrix: u32, row: u32, sixteen: u32) -> mat4x4f { return weights0(matrix, row, sixteen); }
fn paired_weights(matrix: u32, row: u32, sixteen: u32) -> mat4x4f { return weights$last(matrix, row, sixteen); }

//# project

// Up to three products, whose tiles follow each other.
var<private> product: u32;

fn choose(tile: u32) -> u32 {
  product = u32(tile >= FIRST_TILE1) + u32(tile >= FIRST_TILE2);
  return tile - select(select(0u, FIRST_TILE1, product == 1u), FIRST_TILE2, product == 2u);
}

fn weights(matrix: u32, row: u32, sixteen: u32) -> mat4x4f {
  if PRODUCTS > 2u && product == 2u { return weights$last(matrix, row, sixteen); }
  if PRODUCTS > 1u && product == 1u { return weights$second(matrix, row, sixteen); }
  return weights0(matrix, row, sixteen);
}

fn paired_weights(matrix: u32, row: u32, sixteen: u32) -> mat4x4f { return mat4x4f(); }

fn finish(item: u32, matrix: u32, row: u32, sums: vec2f) {
  if PRODUCTS > 2u && product == 2u {
    finish$last(item, row, sums.x);
  } else if PRODUCTS > 1u && product == 1u {
    finish$second(item, row, sums.x);
  } else {
    finish0(item, row, sums.x);
  }
}

//# gate

fn finish(item: u32, matrix: u32, row: u32, sums: vec2f) {
  if row >= HEIGHT { return; }
  var gate = sums.x;
  var up = sums.y;
  if HAS_GATE_BIAS { gate += gate_bias[matrix * HEIGHT + row]; }
  if HAS_UP_BIAS { up += up_bias[matrix * HEIGHT + row]; }
  output[item * HEIGHT + row] = $gating;
}

//# combine

// `sums` has the products of a row's experts, each times its share.
fn finish(item: u32, matrix: u32, row: u32, sums: vec2f) {
  if row >= HEIGHT { return; }
  var value = sums.x;
  for (var choice = item * TOP_K; HAS_BIAS && choice < (item + 1u) * TOP_K; choice++) {
    value += shares[choice] * bias[experts[choice] * HEIGHT + row];
  }
  value *= SCALE;
  if HAS_RESIDUAL { value += residual[item * HEIGHT + row]; }
  output[item * HEIGHT + row] = value;
}

//# sum

// After a product for each choice, but for those that the CPU has summed.
// Block (x, y) has row x of the step, and each of its threads one number.
fn run() {
  let row = block.y * THREADS + thread;
  if block.x >= descriptor.header.rows || row >= HEIGHT { return; }
  var sum = 0.0;
  var has_cpu_sum = false;
  for (var choice = block.x * TOP_K; choice < (block.x + 1u) * TOP_K; choice++) {
    if HAS_TABLE && table[experts[choice]].x == ON_CPU {
      has_cpu_sum = true;
    } else {
      sum += shares[choice] * products[choice * HEIGHT + row];
    }
  }
  if has_cpu_sum { sum += cpu_sums[block.x * HEIGHT + row]; }
  finish(block.x, 0u, row, vec2f(sum, 0.0));
}
