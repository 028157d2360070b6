// Moves rows from GGUF's layout into strips. Block (x, y) has vector x of strip y: a word a thread.

// Where a byte of a repacked row comes from, which is past the row's end for padding.
fn origin(at: u32) -> u32 {
  if at < args.sides {
    return args.header_bytes + at / args.code_bytes * args.block_bytes + args.first_code + at % args.code_bytes;
  }
  if at >= args.header { return select(args.row_bytes, at - args.header, at - args.header < args.header_bytes); }
  let within = (at - args.sides) % args.side_bytes;
  let in_block = within + select(0u, args.code_bytes, within >= args.first_code);
  let start = args.header_bytes + (at - args.sides) / args.side_bytes * args.block_bytes;
  return select(args.row_bytes, start + in_block, in_block < args.block_bytes);
}

// The thread's word, of a matrix that starts at this byte of the source.
fn repacked(start: u32) -> u32 {
  let row = block.y * STRIP_ROWS + thread / 4u;
  var word = 0u;
  for (var i = 0u; i < 4u; i++) {
    let in_row = origin(16u * block.x + thread % 4u * 4u + i);
    if row < args.rows && in_row < args.row_bytes {
      let at = start + row * args.row_bytes + in_row;
      word |= ((source_word(at / 4u) >> (at % 4u * 8u)) & 0xffu) << (8u * i);
    }
  }
  return word;
}

//# upload

fn source_word(at: u32) -> u32 { return source[at]; }

// Each z has a matrix.
fn run() {
  let word = repacked(block.z * args.rows * args.row_bytes);
  set_strips(args.first_strip + block.z * args.matrix_strips + block.y, block.x * THREADS + thread, word);
}
