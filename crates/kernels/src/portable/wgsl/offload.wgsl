// Experts that live on the host. Their slots on the device are counted in lines of 256 bytes, from `args.first_line`,
// and lie in parts. Each part has the slots that start in `args.part_lines` lines, and room for the last of them to
// end.
//
// A layer's table has two words for each expert: the line of its slot, and that of a slot to keep it in. Neither is 0.

const ABSENT = 0u;
const ON_CPU = 0xffffffffu;

//# manifest

// The words of a manifest's header, and those of a place.
const FRONT = 4u;
const PLACE = 8u;

// Of the address at a word of the manifest.
fn line_at(at: u32) -> u32 {
  let address = vec2u(manifest[at], manifest[at + 1u]);
  return select(((address.x >> 8u) | (address.y << 24u)) - args.first_line, ABSENT, all(address == vec2u()));
}

//# map

// One block fills the table from the manifest.
fn run() {
  for (var expert = thread; expert < args.experts; expert += THREADS) { table[expert] = vec2u(ABSENT); }
  storageBarrier();
  for (var place = thread; place < manifest[0] % SUMMARY_MOVE; place += THREADS) {
    let at = FRONT + PLACE * place;
    table[manifest[at + 6u]] = vec2u(select(line_at(at), ON_CPU, line_at(at) == ABSENT), line_at(at + 4u));
  }
}

//# fetch

// Block (x, y) repacks vector x of strip y, of one matrix of each expert that is to be moved. Their sources follow the
// manifest in its buffer.
fn source_word(at: u32) -> u32 { return manifest[at]; }

fn run() {
  for (var place = 0u; place < manifest[0] % SUMMARY_CPU / SUMMARY_MOVE; place++) {
    let line = line_at(FRONT + PLACE * place);
    let start = manifest[FRONT + PLACE * place + 2u] - args.manifest_address + args.source_start;
    let within = line % args.part_lines + args.slot_start + block.y * blocks.x + block.x;
    set_parts(line / args.part_lines, within * THREADS + thread, repacked(start));
  }
}

//# keep

// Blocks (x, y) copy expert y to the cache, if that is to keep it.
fn run() {
  let lines = table[block.y];
  if lines.y == ABSENT { return; }
  let part = lines / args.part_lines;
  let start = lines % args.part_lines * 16u;
  for (var at = block.x * THREADS + thread; at < args.slot_lines * 16u; at += blocks.x * THREADS) {
    set_parts(part.y, start.y + at, parts(part.x, start.x + at));
  }
}

//# in slots

// What `weights#` knows an expert's matrix by, unless this launch does not have it.
fn find(expert: u32) -> u32 {
  let line = table[expert].x;
  if line == ABSENT || line == ON_CPU || line / args.part_lines != args.part { return NOWHERE; }
  return line % args.part_lines;
}
