// Sampling. Block x has output x, whose items are its tokens. `exchange` is in the host's memory: it has each output's
// extras, and from `args.tokens` the choices.

// The key of a logit that the model left infinite or a NaN.
const NOT_FINITE = 0xffffffffu;
const INFINITE = 0xff800000u;

fn request() -> SampleRequest {
  let at = args.requests + block.x * REQUEST_WORDS;
  return SampleRequest(
    words[at], bitcast<f32>(words[at + 1u]), bitcast<f32>(words[at + 2u]), bitcast<f32>(words[at + 3u]), words[at + 4u],
    bitcast<f32>(words[at + 5u]), bitcast<f32>(words[at + 6u]), bitcast<f32>(words[at + 7u]), words[at + 8u],
    words[at + 9u]);
}

//# adjust

// Block (x, y) makes the keys of group y, after the bias, the penalties and the mask.
fn adjusted_key(token: u32) -> u32 {
  if token >= args.vocabulary { return 0u; }
  let bits = logits[block.x * args.vocabulary + token];
  if (bits & 0x7f800000u) == 0x7f800000u { return NOT_FINITE; }
  let asked = request();
  let extras = block.x * args.extras_words;
  let adjustments = extras + args.groups + 1u;
  let mask = adjustments + 3u * asked.adjustments;
  if asked.masked != 0u && ((exchange[mask + token / 32u] >> (token % 32u)) & 1u) == 0u { return 0u; }
  var logit = bitcast<f32>(bits);
  if asked.adjustments != 0u {
    let end = adjustments + 3u * exchange[extras + block.y + 1u];
    for (var at = adjustments + 3u * exchange[extras + block.y]; at < end; at += 3u) {
      if exchange[at] != token { continue; }
      logit += bitcast<f32>(exchange[at + 1u]);
      if exchange[at + 2u] == 0u { continue; }
      logit = select(logit * asked.repeat_penalty, logit / asked.repeat_penalty, logit > 0.0);
      logit -= f32(exchange[at + 2u]) * asked.frequency_penalty + asked.presence_penalty;
    }
  }
  let key = ordered(logit);
  return select(0u, key, key > ~INFINITE && key <= INFINITE);
}

fn run() {
  if block.x < descriptor.header.outputs { put_group(block.y, adjusted_key(block.y * SAMPLE_GROUP + thread)); }
}

//# draw

var<workgroup> peak: atomic<u32>;
var<private> best: f32;
var<private> sharpness: f32;

fn logit_of(key: u32) -> f32 { return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u)); }
fn weight(key: u32) -> f32 { return exp2(max((logit_of(key) - best) * sharpness, -200.0)); }

fn draw() -> u32 {
  share_groups(args.groups);
  if thread == 0u { atomicStore(&peak, 0u); }
  workgroupBarrier();
  for (var group = own_groups.x; group < own_groups.y; group++) {
    atomicMax(&peak, keys[peaks_start(block.x) + group]);
  }
  workgroupBarrier();
  let top = atomicLoad(&peak);
  if top == NOT_FINITE { return SAMPLE_NOT_FINITE; }
  if top == 0u { return SAMPLE_NOTHING_ALLOWED; }
  let asked = request();
  if asked.top_k == 1u || top == INFINITE {
    lowest = top;
    return locate(TIES, scan(TIES), 0.0);
  }
  best = logit_of(top);
  sharpness = asked.sharpness;
  if asked.top_k != 0u { keep_best(COUNTS, 1.0, asked.top_k); }
  if asked.top_p < 1.0 {
    const WHOLE = 2147483648.0;
    keep_best(WEIGHTS, WHOLE / scan(WEIGHTS).z, max(u32(max(asked.top_p, 0.0) * WHOLE), 1u));
  }
  let least = ordered(best - asked.reach);
  if bitcast<u32>(asked.reach) < 0x7f800000u && least > lowest {
    lowest = least;
    last = 0xffffffffu;
  }
  let sums = scan(WEIGHTS);
  return locate(WEIGHTS, sums, min(f32(asked.point) / 4294967296.0, 0.9999999) * sums.z);
}

fn run() {
  if block.x >= descriptor.header.outputs { return; }
  let choice = draw();
  if thread > 0u { return; }
  exchange[args.tokens + block.x] = choice;
  next.slots[block.x].token = select(0u, choice, choice < args.vocabulary);
  next.slots[block.x].position = descriptor.slots[block.x].position + 1u;
}
