// The indexer of sparse attention. Its items are the groups of positions that are whole at a row. A launch has the rows
// from `args.first` on, one for each x.

fn whole_groups() -> u32 {
  if args.first + block.x >= descriptor.header.rows { return 0u; }
  return (descriptor.slots[args.first + block.x].position + 1u) / GROUP;
}

//# score

// A thread scores one item at a time, against all heads.
fn run() {
  let row = args.first + block.x;
  let whole = whole_groups();
  for (var group = block.y; whole > TOP && group * SAMPLE_GROUP < whole; group += blocks.y) {
    let item = group * SAMPLE_GROUP + thread;
    let place = place0(row, (min(item, whole - 1u) + 1u) * GROUP - 1u);
    var key = array<vec4f, ENTRY0 / 4u>();
    for (var quad = 0u; quad < ENTRY0 / 4u; quad++) { key[quad] = quad0(place, quad); }
    var score = 0.0;
    for (var head = row * HEADS; head < (row + 1u) * HEADS; head++) {
      var sum = vec4f();
      for (var quad = 0u; quad < ENTRY0 / 4u; quad++) { sum += key[quad] * queries[head * (ENTRY0 / 4u) + quad]; }
      var part = max(dot(sum, vec4f(1.0)), 0.0);
      if HAS_WEIGHTS { part *= weights[head]; }
      score += part;
    }
    put_group(group, select(0u, max(ordered(score), 1u), item < whole));
  }
}

//# choose

fn weight(key: u32) -> f32 { return 1.0; }

fn run() {
  if args.first + block.x >= descriptor.header.rows { return; }
  let start = (args.first + block.x) * TOP;
  let whole = whole_groups();
  if whole <= TOP {
    for (var item = thread; item < TOP; item += THREADS) { output[start + item] = select(0u, item, item < whole); }
    return;
  }
  share_groups((whole + SAMPLE_GROUP - 1u) / SAMPLE_GROUP);
  keep_best(COUNTS, 1.0, TOP);
  var at = start + u32(scan(COUNTS).x);
  for (var item = own_groups.x * SAMPLE_GROUP; item < own_groups.y * SAMPLE_GROUP; item++) {
    if amount(COUNTS, item, key_of(item)) > 0.0 {
      output[at] = item;
      at++;
    }
  }
}
