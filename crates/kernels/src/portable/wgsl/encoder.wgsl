// An encoder's attention and pooling. A step holds each of its sequences whole, so a row's position says where its
// sequence starts.

fn first_of_sequence(row: u32) -> u32 { return row - descriptor.slots[row].position; }

fn is_in_sequence_of(row: u32, other: u32) -> bool {
  return other < descriptor.header.rows && descriptor.slots[other].sequence == descriptor.slots[row].sequence;
}

//# attend

// Block (x, y) has head y of row x. For each tile of rows, a thread scores one key, and then sums a quad of the values.
var<workgroup> scores: array<f32, THREADS>;

fn head_of(row: u32) -> u32 { return (row * blocks.y + block.y) * QUADS; }

fn run() {
  let row = block.x;
  if row >= descriptor.header.rows { return; }
  var top = LOWEST;
  var total = 0.0;
  var sum = vec4f();
  for (var first = first_of_sequence(row); is_in_sequence_of(row, first); first += THREADS) {
    if is_in_sequence_of(row, first + thread) {
      var products = vec4f();
      for (var quad = 0u; quad < QUADS; quad++) {
        products += queries[head_of(row) + quad] * keys[head_of(first + thread) + quad];
      }
      scores[thread] = SCALE * dot(products, vec4f(1.0));
    }
    workgroupBarrier();
    for (var i = 0u; thread < QUADS && i < THREADS && is_in_sequence_of(row, first + i); i++) {
      let next = max(top, scores[i]);
      let factors = exp(vec2f(top, scores[i]) - next);
      sum = sum * factors.x + values[head_of(first + i) + thread] * factors.y;
      total = total * factors.x + factors.y;
      top = next;
    }
    workgroupBarrier();
  }
  if thread < QUADS { output[head_of(row) + thread] = sum / total; }
}

//# pool

// Block (x, y) has output x, and each of its threads a column.
fn run() {
  let column = block.y * THREADS + thread;
  if block.x >= descriptor.header.outputs || column >= WIDTH { return; }
  let row = descriptor.slots[block.x].output;
  var sums = vec2f(input[row * WIDTH + column], 1.0);
  for (var other = first_of_sequence(row); MEAN && is_in_sequence_of(row, other); other++) {
    if other != row { sums += vec2f(input[other * WIDTH + column], 1.0); }
  }
  output[block.x * WIDTH + column] = sums.x / sums.y;
}
