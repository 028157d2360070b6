// A code block among the bands. Its samples are quantised as they are read, to `2 * magnitude + sign`.

struct Find { shape: u32, pictures: u32, blocks: u32, bands: u32, lengths: u32 }
var<immediate> find: Find;

struct BlockReader {
    samples: u32,
    stride: u32,
    width: u32,
    height: u32,
    factor: f32,
    limit: u32,
}

fn quantizer_of(block: u32) -> u32 {
    return picture + Picture_quantizers + memory[block + CodeBlock_band] * Quantizer_WORDS;
}

fn block_reader(block: u32, bands: u32) -> BlockReader {
    return BlockReader(
        bands + share + memory[block + CodeBlock_start],
        memory[block + CodeBlock_stride],
        memory[block + CodeBlock_width],
        memory[block + CodeBlock_height],
        rounded(float_at(block + CodeBlock_gain) * float_at(quantizer_of(block) + Quantizer_per_step)),
        memory[quantizer_of(block) + Quantizer_limit],
    );
}

// Zero outside the block. A magnitude of zero keeps its sign.
fn quantized(block: BlockReader, y: u32, x: u32) -> u32 {
    if y >= block.height || x >= block.width { return 0; }
    let word = memory[block.samples + y * block.stride + x];
    var magnitude = u32(abs(bitcast<i32>(word)));
    if !integers { magnitude = u32(min(abs(bitcast<f32>(word)) * block.factor, f32(block.limit))); }
    return 2 * min(magnitude, block.limit) + (word >> 31);
}

fn is_significant(sample: u32) -> bool { return sample > 1; }

// A warp takes a block. A lane that meets a significant sample gives the block a length for the coder to replace.
@compute @workgroup_size(THREADS)
fn find_significant(ids: Ids) {
    if !begin(ids, find.shape, find.pictures) || warp >= shape(Shape_code_blocks) { return; }
    let block = block_reader(find.blocks + warp * CodeBlock_WORDS, find.bands);
    for (var y = 0u; y < block.height; y += 4) {
        var greatest = 0u;
        for (var x = lane; x < block.width; x += 32) {
            for (var n = 0u; n < 4; n++) { greatest = max(greatest, quantized(block, y + n, x)); }
        }
        if is_significant(greatest) {
            atomicStore(&atomics[find.lengths + ids.group.z * shape(Shape_code_blocks) + warp], 1);
            return;
        }
    }
}
