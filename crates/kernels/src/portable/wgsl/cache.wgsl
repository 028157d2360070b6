// What is kept for positions: entries of ENTRY# numbers, as `cache.rs` lays them out. A place is a page or a sequence,
// and the number of an entry there. `quad#` reads four numbers of an entry.

//# pages

fn place#(row: u32, position: u32) -> vec2u {
  let page = pages[descriptor.slots[row].sequence * args.pages_per_sequence + position / PAGE_TOKENS];
  return vec2u(page, position % PAGE_TOKENS / $GROUP);
}

fn is_stored#(row: u32) -> bool { return (descriptor.slots[row].position + 1u) % $GROUP == 0u; }

//# ring

fn place#(row: u32, position: u32) -> vec2u { return vec2u(descriptor.slots[row].sequence, position % $SLOTS); }

// Unless a later row of the step takes its slot.
fn is_stored#(row: u32) -> bool {
  if row + $SLOTS >= descriptor.header.rows { return true; }
  return descriptor.slots[row + $SLOTS].sequence != descriptor.slots[row].sequence;
}

//# rows

fn place#(row: u32, position: u32) -> vec2u { return vec2u(0u, row + position - descriptor.slots[row].position); }
fn is_stored#(row: u32) -> bool { return true; }

//# none

fn place#(row: u32, position: u32) -> vec2u { return vec2u(); }
fn quad#(place: vec2u, at: u32) -> vec4f { return vec4f(); }

//# F32

fn number#(place: vec2u, i: u32) -> f32 { return cache#(place.x, place.y * ENTRY# + i); }

fn quad#(place: vec2u, at: u32) -> vec4f {
  let i = 4u * at;
  return vec4f(number#(place, i), number#(place, i + 1u), number#(place, i + 2u), number#(place, i + 3u));
}

//# F16

fn quad#(place: vec2u, at: u32) -> vec4f {
  let halves = cache#(place.x, place.y * (ENTRY# / 4u) + at);
  return vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y));
}

fn number#(place: vec2u, i: u32) -> f32 { return quad#(place, i / 4u)[i % 4u]; }

//# Q8_0

const ENTRY_WORDS# = ENTRY# / 4u + (ENTRY# + 63u) / 64u;

fn quad#(place: vec2u, at: u32) -> vec4f {
  let scales = unpack2x16float(cache#(place.x, place.y * ENTRY_WORDS# + ENTRY# / 4u + at / 16u));
  return vec4f(unpack4xI8(cache#(place.x, place.y * ENTRY_WORDS# + at))) * select(scales.x, scales.y, at % 16u >= 8u);
}
