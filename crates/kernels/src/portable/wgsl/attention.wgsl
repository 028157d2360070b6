// Flash attention of every kind. A row sees a list of entries: positions, and then any compressed keys. An entry has
// each KV head's key, and then each one's value. The list is cut into at most `args.splits` splits, by its length
// alone. For each row, split and head, `partials` has a sum of values, and then a quad with the top score and the total
// weight.

const TILE = 64u;
const KEY_QUADS = HEAD_DIM / 4u;
const VALUE_QUADS = VALUE_DIM / 4u;

// How many of the groups that are whole at a row it sees.
fn chosen_groups(position: u32) -> u32 { return min((position + 1u) / GROUP, TOP); }

fn seen_positions(position: u32) -> u32 {
  if SPARSE && !COMPRESSED { return chosen_groups(position) * GROUP + (position + 1u) % GROUP; }
  return min(position + 1u, WINDOW);
}

fn seen_entries(position: u32) -> u32 {
  return seen_positions(position) + select(0u, chosen_groups(position), COMPRESSED);
}

fn split_length(entries: u32) -> u32 { return (entries + TILE * args.splits - 1u) / (TILE * args.splits) * TILE; }

fn partial_at(split: u32, head: u32) -> u32 {
  return ((block.x * args.splits + split) * HEADS + head) * (VALUE_QUADS + 1u);
}

//# attend

// Block (x, y, z) has row x, up to 4 * PACKS of the heads that share a KV head, and split z. For each tile of entries,
// a thread scores one entry against all those heads, and then sums a quad of the values for a pack of four heads.

const SHARING = HEADS / KV_HEADS;
const HEAD_TILES = (SHARING + 4u * PACKS - 1u) / (4u * PACKS);
const TASKS = PACKS * VALUE_QUADS;
const OWN_TASKS = (TASKS + TILE - 1u) / TILE;

// The cache that an entry is in, and its place there. Cache 1 has a window's entries of this step, and 2 compressed
// keys.
var<workgroup> places: array<vec3u, TILE>;
var<workgroup> tile_scores: array<vec4f, PACKS * TILE>;
var<workgroup> peaks: array<vec4f, PACKS * 8u>;

fn entry_quad(place: vec3u, at: u32) -> vec4f {
  if FRESH && place.x == 1u { return quad1(place.yz, at); }
  if COMPRESSED && place.x == 2u { return quad2(place.yz, at); }
  return quad0(place.yz, at);
}

fn chosen_group(index: u32) -> u32 {
  if SPARSE { return groups[block.x * TOP + index]; }
  return index;
}

// The position of an entry, or the last of its group.
fn position_of(entry: u32, position: u32) -> u32 {
  let near = seen_positions(position);
  if COMPRESSED && entry >= near { return (chosen_group(entry - near) + 1u) * GROUP - 1u; }
  if SPARSE && !COMPRESSED && entry / GROUP < chosen_groups(position) {
    return chosen_group(entry / GROUP) * GROUP + entry % GROUP;
  }
  return position + 1u - near + entry;
}

fn place_of(entry: u32, at: u32, position: u32) -> vec3u {
  if COMPRESSED && entry >= seen_positions(position) { return vec3u(2u, place2(block.x, at)); }
  let back = position - at;
  if FRESH && back <= block.x && descriptor.slots[block.x - back].sequence == descriptor.slots[block.x].sequence {
    return vec3u(1u, place1(block.x, at));
  }
  return vec3u(0u, place0(block.x, at));
}

// Which of the heads that share the KV head a pack starts with.
fn first_of(pack: u32) -> u32 { return (block.y % HEAD_TILES * PACKS + pack) * 4u; }

// A pack's heads, counted through the step. The last stands in for any beyond it.
fn heads_of(pack: u32) -> vec4u {
  let own = min(first_of(pack) + vec4u(0u, 1u, 2u, 3u), vec4u(SHARING - 1u));
  return block.x * HEADS + block.y / HEAD_TILES * SHARING + own;
}

fn scores_of(place: vec3u, distance: u32) -> array<vec4f, PACKS> {
  let kv_head = block.y / HEAD_TILES;
  var scores = array<vec4f, PACKS>();
  for (var quad = 0u; quad < KEY_QUADS; quad++) {
    let key = entry_quad(place, kv_head * KEY_QUADS + quad);
    for (var pack = 0u; pack < PACKS; pack++) {
      let at = heads_of(pack) * KEY_QUADS + quad;
      scores[pack] += key * mat4x4f(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
    }
  }
  for (var quad = 0u; HAS_LATENT && quad < VALUE_QUADS; quad++) {
    let value = entry_quad(place, KV_HEADS * KEY_QUADS + kv_head * VALUE_QUADS + quad);
    for (var pack = 0u; pack < PACKS; pack++) {
      let at = heads_of(pack) * VALUE_QUADS + quad;
      scores[pack] += value * mat4x4f(latent[at.x], latent[at.y], latent[at.z], latent[at.w]);
    }
  }
  for (var pack = 0u; pack < PACKS; pack++) {
    scores[pack] *= SCALE;
    for (var i = 0u; HAS_RELATIVE && distance < DISTANCES && i < RANK; i++) {
      let at = heads_of(pack) * RANK + i;
      scores[pack] += distances[distance * RANK + i] *
        vec4f(relative[at.x], relative[at.y], relative[at.z], relative[at.w]);
    }
  }
  return scores;
}

fn peak_of(pack: u32) -> vec4f {
  var peak = peaks[8u * pack];
  for (var i = 1u; i < 8u; i++) { peak = max(peak, peaks[8u * pack + i]); }
  return peak;
}

fn run() {
  if block.x >= descriptor.header.rows { return; }
  let position = descriptor.slots[block.x].position;
  let entries = seen_entries(position);
  let start = block.z * split_length(entries);
  let end = min(start + split_length(entries), entries);
  if start >= end { return; }
  let values = KV_HEADS * KEY_QUADS + block.y / HEAD_TILES * VALUE_QUADS;
  // TILE is a multiple of PACKS, so all of a thread's tasks are of one pack.
  let own_pack = thread % PACKS;
  var top = vec4f(LOWEST);
  var total = vec4f();
  var sums = array<mat4x4f, OWN_TASKS>();
  for (var first = start; first < end; first += TILE) {
    let entry = min(first + thread, end - 1u);
    let at = position_of(entry, position);
    let place = place_of(entry, at, position);
    let is_seen = first + thread < end && (place.x == 2u || position - at < WINDOW);
    var scores = scores_of(place, position - at);
    places[thread] = place;
    for (var pack = 0u; pack < PACKS; pack++) {
      scores[pack] = select(vec4f(LOWEST), scores[pack], is_seen);
      tile_scores[pack * TILE + thread] = scores[pack];
    }
    workgroupBarrier();
    if thread < 8u * PACKS {
      var peak = vec4f(LOWEST);
      for (var i = 0u; i < 8u; i++) { peak = max(peak, tile_scores[8u * thread + i]); }
      // Each keeps the top of its part of all tiles so far.
      if first > start { peak = max(peak, peaks[thread]); }
      peaks[thread] = peak;
    }
    workgroupBarrier();
    for (var pack = 0u; pack < PACKS; pack++) {
      tile_scores[pack * TILE + thread] = select(vec4f(), exp(scores[pack] - peak_of(pack)), is_seen);
    }
    workgroupBarrier();
    let fade = exp(top - peak_of(own_pack));
    top = peak_of(own_pack);
    total *= fade;
    for (var task = 0u; task < OWN_TASKS; task++) {
      let old = sums[task];
      sums[task] = mat4x4f(old[0] * fade.x, old[1] * fade.y, old[2] * fade.z, old[3] * fade.w);
    }
    for (var i = 0u; thread < TASKS && i < min(TILE, end - first); i++) {
      let weights = tile_scores[own_pack * TILE + i];
      total += weights;
      for (var task = 0u; task < OWN_TASKS; task++) {
        let value = entry_quad(places[i], values + min((task * TILE + thread) / PACKS, VALUE_QUADS - 1u));
        sums[task] += mat4x4f(value * weights.x, value * weights.y, value * weights.z, value * weights.w);
      }
    }
    workgroupBarrier();
  }
  for (var i = 0u; i < 4u; i++) {
    if first_of(own_pack) + i >= SHARING { continue; }
    let at = partial_at(block.z, block.y / HEAD_TILES * SHARING + first_of(own_pack) + i);
    for (var task = 0u; task < OWN_TASKS; task++) {
      if task * TILE + thread < TASKS { partials[at + (task * TILE + thread) / PACKS] = sums[task][i]; }
    }
    if thread < PACKS { partials[at + VALUE_QUADS] = vec4f(top[i], total[i], 0.0, 0.0); }
  }
}

//# merge

// Block (x, y) has row x, and each of its threads a quad of the output. It adds the sink, and applies the gate.
fn run() {
  let own = block.y * THREADS + thread;
  if block.x >= descriptor.header.rows || own >= HEADS * VALUE_QUADS { return; }
  let head = own / VALUE_QUADS;
  let quad = own % VALUE_QUADS;
  let entries = seen_entries(descriptor.slots[block.x].position);
  var top = LOWEST;
  if HAS_SINKS { top = sinks[block.x * SINKS_PER_ROW + head]; }
  var total = f32(HAS_SINKS);
  var sum = vec4f();
  for (var split = 0u; split * split_length(entries) < entries; split++) {
    let at = partial_at(split, head);
    let theirs = partials[at + VALUE_QUADS];
    let next = max(top, theirs.x);
    let factors = exp(vec2f(top, theirs.x) - next);
    sum = sum * factors.x + partials[at + quad] * factors.y;
    total = total * factors.x + theirs.y * factors.y;
    top = next;
  }
  sum /= total;
  if HAS_GATES {
    let gate = gates[((block.x * HEADS + head + 1u) * GATE_STRIDE - 1u) * VALUE_QUADS + quad];
    sum *= vec4f(sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w));
  }
  output[block.x * HEADS * VALUE_QUADS + own] = sum;
}
