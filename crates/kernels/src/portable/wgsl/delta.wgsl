// The recurrence of the gated delta net, KDA and Mamba-2. A row of `mixed` has its convolved queries, keys and values,
// one of `decays` the factors by which the matrices fade, and one of `strengths` a number for each value head.
//
// Block (x, y, z) has run x, value head y, and some columns of its matrix. A thread keeps one column in registers, and
// takes `args.count` rows of the run in turn from `args.first`, so threads never meet. A commit takes the rows that are
// kept of a tentative step again, and only then stores the matrix.

const KEY_QUADS = KEY_DIM / 4u;

fn four(at: u32) -> vec4f { return vec4f(mixed[at], mixed[at + 1u], mixed[at + 2u], mixed[at + 3u]); }

fn fade(row: u32, quad: u32) -> vec4f {
  let head = row * VALUE_HEADS + block.y;
  if !PER_CHANNEL { return vec4f(decays[head]); }
  let at = head * KEY_DIM + 4u * quad;
  return vec4f(decays[at], decays[at + 1u], decays[at + 2u], decays[at + 3u]);
}

fn run() {
  let column = block.z * THREADS + thread;
  if block.x >= descriptor.header.runs || column >= VALUE_DIM { return; }
  let start = descriptor.slots[block.x].run_start + args.first;
  var end = descriptor.header.rows;
  if block.x + 1u < descriptor.header.runs { end = descriptor.slots[block.x + 1u].run_start; }
  if args.is_commit != 0u { end = descriptor.slots[block.x].output + 1u; }
  end = min(end, start + args.count);
  if start >= end { return; }

  let slot = descriptor.slots[start];
  let corner = block.y * KEY_DIM * VALUE_DIM + column;
  let key_head = select(block.y / (VALUE_HEADS / KEY_HEADS), block.y % KEY_HEADS, TILED);
  var state = array<vec4f, KEY_QUADS>();
  if slot.position > 0u {
    for (var quad = 0u; quad < KEY_QUADS; quad++) {
      let at = corner + (4u * quad + vec4u(0u, 1u, 2u, 3u)) * VALUE_DIM;
      state[quad] = vec4f(
        matrices(slot.sequence, at.x), matrices(slot.sequence, at.y),
        matrices(slot.sequence, at.z), matrices(slot.sequence, at.w));
    }
  }
  for (var row = start; row < end; row++) {
    let query = row * WIDTH + QUERIES + key_head * KEY_DIM;
    let key = row * WIDTH + KEYS + key_head * KEY_DIM;
    let value = mixed[row * WIDTH + VALUES + block.y * VALUE_DIM + column];
    var held = vec4f();
    var key_squares = vec4f();
    for (var quad = 0u; quad < KEY_QUADS; quad++) {
      state[quad] *= fade(row, quad);
      let k = four(key + 4u * quad);
      held += state[quad] * k;
      key_squares += k * k;
    }
    let key_factor = inverseSqrt(dot(key_squares, vec4f(1.0)) + 1e-6);
    let corrected = (value - dot(held, vec4f(key_factor))) * key_factor;
    let change = strengths[row * VALUE_HEADS + block.y] * select(corrected, value, HAS_SKIP);
    var found = vec4f();
    var query_squares = vec4f();
    for (var quad = 0u; quad < KEY_QUADS; quad++) {
      state[quad] += four(key + 4u * quad) * change;
      let q = four(query + 4u * quad);
      found += state[quad] * q;
      query_squares += q * q;
    }
    var result = dot(found, vec4f(1.0));
    if HAS_SKIP {
      result += skip[block.y] * value;
    } else {
      result *= inverseSqrt((dot(query_squares, vec4f(1.0)) + 1e-6) * f32(KEY_DIM));
    }
    output[(row * VALUE_HEADS + block.y) * VALUE_DIM + column] = result;
  }
  if args.stores == 0u { return; }
  for (var quad = 0u; quad < KEY_QUADS; quad++) {
    for (var i = 0u; i < 4u; i++) { set_matrices(slot.sequence, corner + (4u * quad + i) * VALUE_DIM, state[quad][i]); }
  }
}
