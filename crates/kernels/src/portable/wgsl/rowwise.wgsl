// Row-wise ops. Each is a term: a function `t#` that gives number `i` of a row, from the terms `$a`, `$b` and `$c`. So
// nothing between them is in memory, but for what a `pass#` leaves in workgroup memory beforehand.
//
// Block (x, y) has row x. Each block of a row makes every pass, and then writes its share of the results.

var<private> row: u32;
var<private> position: u32;
var<workgroup> partials: array<f32, THREADS>;

fn first_index() -> u32 { return block.y * THREADS + thread; }
fn stride() -> u32 { return blocks.y * THREADS; }

fn run() {
  if block.x >= select(descriptor.header.rows, descriptor.header.outputs, SELECTED) { return; }
  row = select(block.x, descriptor.slots[block.x].output, SELECTED);
  position = descriptor.slots[row].position;
  passes();
  writes();
}

//# reduce

// One number for each of $RUNS runs: `$fold` joins the running `x` with the next `y`.
var<workgroup> results#: array<f32, $RUNS>;

fn fold#(x: f32, y: f32) -> f32 { return $fold; }
fn t#(i: u32) -> f32 { return results#[i]; }

fn pass#() {
  const LANES = max(THREADS / $SPREAD, 1u);
  for (var first = 0u; first < $RUNS; first += THREADS / LANES) {
    let own = first + thread / LANES;
    var x = 0.0;
    for (var i = thread % LANES; own < $RUNS && i < $RUN; i += LANES) { x = fold#(x, $a(own * $RUN + i)); }
    partials[thread] = x;
    workgroupBarrier();
    if own < $RUNS && thread % LANES == 0u {
      for (var lane = 1u; lane < LANES; lane++) { x = fold#(x, partials[thread + lane]); }
      results#[own] = x;
    }
    workgroupBarrier();
  }
}

//# rope

// `$b` has the frequencies.
fn t#(i: u32) -> f32 {
  let at = i % $DIM;
  let x = $a(i);
  if at >= 2u * $PAIRS { return x; }
  let is_second = at / $APART % 2u == 1u;
  let angle = f32(i32(position) + $OFFSET) * $b(select(at % $PAIRS, at / 2u, $APART == 1u));
  // A GPU's sine is accurate only near zero. The first part of a turn is short, so that its product is exact.
  let turns = round(angle * 0.15915494);
  let rest = fma(-turns, 1.9353072e-3, fma(-turns, 6.28125, angle));
  let other = $a(select(i + $APART, i - $APART, is_second));
  return $MAGNITUDE * (x * cos(rest) + select(-other, other, is_second) * sin(rest));
}

//# sum

// Of $COUNT values, for each `k`.
fn t#(i: u32) -> f32 {
  var sum = 0.0;
  for (var k = 0u; k < $COUNT; k++) { sum += $value; }
  return sum;
}

//# softmax

// The mean of such values from `$first` on, weighted by the softmax of their scores. With none it is zero.
fn t#(i: u32) -> f32 {
  var top = LOWEST;
  var sums = vec2f();
  for (var k = $first; k < $COUNT; k++) {
    let score = $score;
    let next = max(top, score);
    sums = sums * exp(top - next) + vec2f($value, 1.0) * exp(score - next);
    top = next;
  }
  return sums.x / max(sums.y, 1.0);
}

//# sinkhorn

var<workgroup> results#: array<f32, $SIZE * $SIZE>;

fn t#(i: u32) -> f32 { return results#[i]; }

fn pass#() {
  if thread < $SIZE * $SIZE { results#[thread] = $a(thread); }
  workgroupBarrier();
  if thread == 0u {
    var m = results#;
    for (var line = 0u; line < $SIZE * $SIZE; line += $SIZE) {
      var top = LOWEST;
      var total = 0.0;
      for (var k = 0u; k < $SIZE; k++) { top = max(top, m[line + k]); }
      for (var k = 0u; k < $SIZE; k++) { total += exp(m[line + k] - top); }
      for (var k = 0u; k < $SIZE; k++) { m[line + k] = exp(m[line + k] - top) / total + $EPSILON; }
    }
    for (var iteration = 0u; iteration < $ITERATIONS; iteration++) {
      for (var line = 0u; iteration > 0u && line < $SIZE; line++) {
        var total = $EPSILON;
        for (var k = 0u; k < $SIZE; k++) { total += m[line * $SIZE + k]; }
        for (var k = 0u; k < $SIZE; k++) { m[line * $SIZE + k] /= total; }
      }
      for (var line = 0u; line < $SIZE; line++) {
        var total = $EPSILON;
        for (var k = 0u; k < $SIZE; k++) { total += m[k * $SIZE + line]; }
        for (var k = 0u; k < $SIZE; k++) { m[k * $SIZE + line] /= total; }
      }
    }
    results# = m;
  }
  workgroupBarrier();
}

//# history

// The row, and then those before it in its sequence, from the step or else from a ring. Before position 0 are zeros.
fn t#(i: u32) -> f32 {
  let back = i / ENTRY#;
  if back > position { return 0.0; }
  if back <= row && descriptor.slots[row - back].sequence == descriptor.slots[row].sequence {
    return $edge[(row - back) * ENTRY# + i % ENTRY#];
  }
  return number#(place#(row, position - back), i % ENTRY#);
}

//# load

fn t#(i: u32) -> f32 {
  if $BACK > position { return 0.0; }
  return number#(place#(row, position - $BACK), i);
}

//# write

fn write#() {
  for (var i = first_index(); i < $WIDTH; i += stride()) { output#[row * $WIDTH + i] = $a(i); }
}

//# store F32

fn write#() {
  if !is_stored#(row) { return; }
  let place = place#(row, position);
  for (var i = first_index(); i < ENTRY#; i += stride()) { set_cache#(place.x, place.y * ENTRY# + i, $a(i)); }
}

//# four

fn four#(at: u32) -> vec4f {
  var x = vec4f();
  for (var i = 0u; i < 4u; i++) { x = vec4f(x.yzw, $a(4u * at + i)); }
  return x;
}

//# store F16

fn write#() {
  if !is_stored#(row) { return; }
  let place = place#(row, position);
  for (var at = first_index(); at < ENTRY# / 4u; at += stride()) {
    let x = clamp(four#(at), vec4f(-65504.0), vec4f(65504.0));
    set_cache#(place.x, place.y * (ENTRY# / 4u) + at, vec2u(pack2x16float(x.xy), pack2x16float(x.zw)));
  }
}

//# store Q8_0

// `$b` has the largest magnitude of each 32. The scale is a half, and a subnormal one is rounded up.
fn scale#(group: u32) -> u32 {
  let scale = min($b(min(group, ENTRY# / 32u - 1u)) / 127.0, 65504.0);
  let bits = pack2x16float(vec2f(scale, 0.0));
  return bits + u32(bits < 0x400u && unpack2x16float(bits).x < scale);
}

fn write#() {
  let place = place#(row, position);
  for (var at = first_index(); at < ENTRY_WORDS#; at += stride()) {
    var word: u32;
    if at < ENTRY# / 4u {
      let scale = unpack2x16float(scale#(at / 8u)).x;
      let codes = round(four#(at) * select(0.0, 1.0 / scale, scale > 0.0));
      word = pack4xI8(vec4i(clamp(codes, vec4f(-127.0), vec4f(127.0))));
    } else {
      let group = 2u * (at - ENTRY# / 4u);
      word = scale#(group) | (scale#(group + 1u) << 16u);
    }
    set_cache#(place.x, place.y * ENTRY_WORDS# + at, word);
  }
}
