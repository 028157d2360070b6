// The router of a mixture of experts. Choice `row * TOP_K + slot` has an expert's number and its share.

//# route

// Block x has row x. Each thread ranks some experts, by counting those that beat them.

const GROUP_SIZE = EXPERTS / GROUPS;

var<workgroup> scores: array<f32, EXPERTS>;
var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> group_keys: array<u32, GROUPS>;
var<workgroup> chosen: array<u32, TOP_K>;

fn biased(expert: u32) -> f32 {
  if HAS_BIAS { return scores[expert] + bias[expert]; }
  return scores[expert];
}

fn group_key(group: u32) -> u32 {
  var best = vec2f(LOWEST);
  for (var expert = group * GROUP_SIZE; expert < (group + 1u) * GROUP_SIZE; expert++) {
    best = vec2f(max(best.x, biased(expert)), max(best.y, min(best.x, biased(expert))));
  }
  return ordered(select(best.x + best.y, best.x, SOFTMAX));
}

fn is_open(group: u32) -> bool {
  var rank = 0u;
  for (var other = 0u; GROUPS > 1u && other < GROUPS; other++) {
    rank += u32(group_keys[other] > group_keys[group] || (group_keys[other] == group_keys[group] && other < group));
  }
  return rank < TOP_GROUPS;
}

fn weight(expert: u32) -> f32 { return select(scores[expert], exp(scores[expert] - scores[chosen[0]]), SOFTMAX); }

fn run() {
  if block.x >= descriptor.header.rows { return; }
  for (var expert = thread; expert < EXPERTS; expert += THREADS) {
    let logit = logits[block.x * EXPERTS + expert];
    scores[expert] = $score;
  }
  workgroupBarrier();
  if GROUPS > 1u {
    if thread < GROUPS { group_keys[thread] = group_key(thread); }
    workgroupBarrier();
  }
  for (var expert = thread; expert < EXPERTS; expert += THREADS) {
    keys[expert] = select(0u, ordered(biased(expert)), is_open(expert / GROUP_SIZE));
  }
  workgroupBarrier();
  for (var expert = thread; !HAS_GIVEN && expert < EXPERTS; expert += THREADS) {
    let key = keys[expert];
    var rank = 0u;
    for (var other = 0u; other < EXPERTS; other++) {
      rank += u32(keys[other] > key || (keys[other] == key && other < expert));
    }
    if rank < TOP_K { chosen[rank] = expert; }
  }
  if HAS_GIVEN && thread < TOP_K { chosen[thread] = u32(given[block.x * TOP_K + thread]); }
  workgroupBarrier();
  if thread >= TOP_K { return; }
  var total = select(1.0, 1e-20, NORMALIZE || SOFTMAX);
  for (var slot = 0u; NORMALIZE && slot < TOP_K; slot++) { total += weight(chosen[slot]); }
  for (var expert = 0u; SOFTMAX && !NORMALIZE && expert < EXPERTS; expert++) { total += weight(expert); }
  var share = weight(chosen[thread]) / total * SCALE;
  if HAS_FACTORS { share *= factors[chosen[thread]]; }
  experts[block.x * TOP_K + thread] = chosen[thread];
  shares[block.x * TOP_K + thread] = share;
}

//# group

// One block sorts the choices by expert into `order`, and cuts that into the tiles of a GEMM: each an expert, its first
// place, and the end of that expert's places. The order within an expert changes no result.

var<workgroup> counts: array<atomic<u32>, EXPERTS>;

fn run() {
  let choices = descriptor.header.rows * TOP_K;
  for (var expert = thread; expert < EXPERTS; expert += THREADS) { atomicStore(&counts[expert], 0u); }
  workgroupBarrier();
  for (var choice = thread; choice < choices; choice += THREADS) { atomicAdd(&counts[experts[choice]], 1u); }
  workgroupBarrier();
  if thread == 0u {
    var tile = 0u;
    var first = 0u;
    for (var expert = 0u; expert < EXPERTS; expert++) {
      let end = first + atomicExchange(&counts[expert], first);
      for (; first < end; first += 64u) {
        tiles[tile] = vec4u(expert, first, end, 0u);
        tile++;
      }
      first = end;
    }
    for (; tile < args.tile_count; tile++) { tiles[tile] = vec4u(); }
  }
  workgroupBarrier();
  for (var choice = thread; choice < choices; choice += THREADS) {
    order[atomicAdd(&counts[experts[choice]], 1u)] = choice;
  }
}
