// Choosing the best of many items, for the indexer and the sampler. Each item has a key, from `ordered`. Items come in
// groups of SAMPLE_GROUP, and a row of `keys` has `args.groups` whole groups, and then the best key of each, by which
// most are skipped. Key 0 stands for no item.

fn row_start(row: u32) -> u32 { return row * args.groups * (SAMPLE_GROUP + 1u); }
fn peaks_start(row: u32) -> u32 { return row_start(row) + args.groups * SAMPLE_GROUP; }

//# put

var<workgroup> peak: atomic<u32>;

// Each of a block's SAMPLE_GROUP threads gives one key of a group.
fn put_group(group: u32, key: u32) {
  if thread == 0u { atomicStore(&peak, 0u); }
  workgroupBarrier();
  keys[row_start(block.x) + group * SAMPLE_GROUP + thread] = key;
  atomicMax(&peak, key);
  workgroupBarrier();
  if thread == 0u { keys[peaks_start(block.x) + group] = atomicLoad(&peak); }
}

//# cut

// Block x has row x. Each of its 256 threads has a run of whole groups, so threads are in the items' order.

// What a sum is over: the items that are kept, the weights of those, or the items with the lowest key that is.
const COUNTS = 0u;
const WEIGHTS = 1u;
const TIES = 2u;

// The items that are kept have a higher key than `lowest`, or that key and a number up to `last`.
var<private> lowest = 1u;
var<private> last = 0xffffffffu;
var<private> own_groups: vec2u;
var<workgroup> partials: array<f32, THREADS>;
var<workgroup> bins: array<atomic<u32>, 256>;
var<workgroup> found: vec2u;

fn share_groups(count: u32) {
  own_groups = min(vec2u(thread, thread + 1u) * ((count + THREADS - 1u) / THREADS), vec2u(count));
}

fn key_of(item: u32) -> u32 { return keys[row_start(block.x) + item]; }

// The end of a group's items, or their start if none has such a key.
fn end_of(group: u32, least: u32) -> u32 {
  return (group + u32(keys[peaks_start(block.x) + group] >= least)) * SAMPLE_GROUP;
}

fn amount(kind: u32, item: u32, key: u32) -> f32 {
  if key < lowest || (key == lowest && item > last) { return 0.0; }
  if kind == WEIGHTS { return weight(key); }
  return f32(kind == COUNTS || key == lowest);
}

// The sums over the threads before this one, over those and this one, and over all.
fn scan(kind: u32) -> vec3f {
  var own = 0.0;
  for (var group = own_groups.x; group < own_groups.y; group++) {
    let end = end_of(group, lowest);
    for (var item = group * SAMPLE_GROUP; item < end; item++) { own += amount(kind, item, key_of(item)); }
  }
  workgroupBarrier();
  partials[thread] = own;
  workgroupBarrier();
  var sums = vec3f();
  for (var other = 0u; other < THREADS; other++) {
    sums += select(vec3f(), vec3f(partials[other]), vec3(other < thread, other <= thread, true));
  }
  return sums;
}

// The first item at which the running sum passes `point`, which is below the total.
fn locate(kind: u32, sums: vec3f, point: f32) -> u32 {
  if sums.x <= point && point < sums.y {
    var sum = sums.x;
    for (var group = own_groups.x; group < own_groups.y; group++) {
      let end = end_of(group, lowest);
      for (var item = group * SAMPLE_GROUP; item < end && sum <= point; item++) {
        let more = amount(kind, item, key_of(item));
        if more > 0.0 { found.x = item; }
        sum += more;
      }
    }
  }
  return workgroupUniformLoad(&found).x;
}

// Keeps the fewest best items whose amounts reach `wanted`, or all if they do not. It finds the last one's key a byte
// at a time. Amounts count as integers, `scale` to one, so that the order of the additions changes nothing.
fn keep_best(kind: u32, scale: f32, wanted: u32) {
  var prefix = 0u;
  var missing = wanted;
  for (var shift = 24u; shift < 32u; shift -= 8u) {
    atomicStore(&bins[thread], 0u);
    workgroupBarrier();
    // Neighbours mostly share a bin, and are added to it together.
    var open = vec2u();
    for (var group = own_groups.x; group < own_groups.y; group++) {
      let end = end_of(group, max(lowest, prefix));
      for (var item = group * SAMPLE_GROUP; item < end; item++) {
        let key = key_of(item);
        let bin = (key ^ prefix) >> shift;
        if bin > 255u { continue; }
        if bin != open.x {
          atomicAdd(&bins[open.x], open.y);
          open = vec2u(bin, 0u);
        }
        open.y += u32(round(amount(kind, item, key) * scale));
      }
    }
    atomicAdd(&bins[open.x], open.y);
    workgroupBarrier();
    if thread == 0u {
      var bin = 255u;
      for (; bin < 256u && atomicLoad(&bins[bin]) < missing; bin--) { missing -= atomicLoad(&bins[bin]); }
      found = vec2u(bin, missing);
    }
    let next = workgroupUniformLoad(&found);
    if next.x > 255u { return; }
    prefix |= next.x << shift;
    missing = next.y;
  }
  let each = u32(round(select(1.0, weight(prefix), kind == WEIGHTS) * scale));
  if prefix != lowest { last = 0xffffffffu; }
  lowest = prefix;
  last = locate(TIES, scan(TIES), f32((missing - 1u) / each));
}
