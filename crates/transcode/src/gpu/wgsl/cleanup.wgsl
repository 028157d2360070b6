// The HT cleanup pass. A workgroup is one warp, and takes one code block. Each lane takes a pair of quads, and a sum
// over the warp tells it where its bits go.

struct Encode { shape: u32, pictures: u32, blocks: u32, bands: u32, slots: u32, lengths: u32 }
var<immediate> encode: Encode;

fn exponent(sample: u32) -> u32 {
    return select(0, 32 - countLeadingZeros((sample & ~1u) - 1), is_significant(sample));
}

// Up to 32 bits, the first one lowest.
struct Field {
    bits: u32,
    len: u32,
}

fn joined(field: Field, bits: u32, len: u32) -> Field {
    return Field(field.bits | (bits << field.len), field.len + len);
}

fn as_set(members: vec4<bool>) -> u32 { return dot(vec4u(members), vec4(1, 2, 4, 8)); }

// One that the block lacks is all zeros.
struct Quad {
    // Down, then across.
    samples: vec4u,
    rho: u32,
    context: u32,
    bound: u32,
    u: u32,
    entry: u32,
}

fn read_quad(block: BlockReader, y: u32, x: u32) -> vec4u {
    let left = vec2(quantized(block, y, x), quantized(block, y + 1, x));
    return vec4(left, quantized(block, y, x + 1), quantized(block, y + 1, x + 1));
}

// The greater of two samples side by side.
fn read_greater(block: BlockReader, y: u32, x: u32) -> u32 {
    return max(quantized(block, y, x), quantized(block, y, x + 1));
}

fn rho_of(samples: vec4u) -> u32 { return as_set(samples > vec4(1)); }

// `west` is the rho of the quad before. `north` has the greater of each two of the four samples above, which begin one
// to the left.
fn choose(samples: vec4u, first_row: bool, west: u32, north: vec2u) -> Quad {
    let rho = rho_of(samples);
    let near = as_set(vec4(is_significant(north.x), west > 3, is_significant(north.y), false));
    let context = select(near, (west >> 1) | (west & 1), first_row);
    let predicted = select(1, max(exponent(max(north.x, north.y)), 2) - 1, countOneBits(rho) > 1);
    let bound = max(exponent(max(max(samples.x, samples.y), max(samples.z, samples.w))), predicted);
    let at_bound = select(0, as_set(samples > vec4((1u << (bound - 1)) + 1)), bound > predicted);
    let entry = tables[CODEBOOKS + ((u32(!first_row) << 11) | (context << 8) | (rho << 4) | at_bound)];
    return Quad(samples, rho, context, bound, bound - predicted, entry);
}

fn magnitude_bits(quad: Quad) -> u32 {
    return countOneBits(quad.rho) * quad.bound - countOneBits(quad.rho & quad.entry);
}

// As many samples as fit go in one field.
fn put_magnitudes(quad: Quad, start: u32) {
    var position = start;
    var field = Field();
    for (var n = 0u; n < 4; n++) {
        let len = ((quad.rho >> n) & 1) * (quad.bound - ((quad.entry >> n) & 1));
        if field.len + len > 31 {
            put_bits(MAGNITUDES, position, field.bits);
            position += field.len;
            field = Field();
        }
        field = joined(field, (quad.samples[n] - 2) & ((1u << len) - 1), len);
    }
    put_bits(MAGNITUDES, position, field.bits);
}

fn codewords(left: Quad, right: Quad, first_row: bool) -> Field {
    let u = vec2(left.u, right.u) - select(0u, 2u, first_row && min(left.u, right.u) > 2);
    var codes = vec2(tables[U_CODES + min(u.x, 5)], tables[U_CODES + min(u.y, 5)]);
    if first_row && left.u > 2 && (right.u == 1 || right.u == 2) { codes.y = (u.y - 1) | 0x100 | (u.y << 24); }
    var field = Field(left.entry >> 8, (left.entry >> 4) & 7);
    field = joined(field, right.entry >> 8, (right.entry >> 4) & 7);
    field = joined(field, codes.x & 7, (codes.x >> 8) & 7);
    field = joined(field, codes.y & 7, (codes.y >> 8) & 7);
    field = joined(field, u.x - (codes.x >> 24), (codes.x >> 16) & 7);
    return joined(field, u.y - (codes.y >> 24), (codes.y >> 16) & 7);
}

@compute @workgroup_size(32)
fn encode_blocks(ids: Ids) {
    let own_length = encode.lengths + ids.group.z * ids.groups.x + ids.group.x;
    if !begin(ids, encode.shape, encode.pictures) || memory[own_length] == 0 { return; }
    let described = encode.blocks + ids.group.x * CodeBlock_WORDS;
    let block = block_reader(described, encode.bands);
    slot = encode.slots + share + memory[described + CodeBlock_slot];
    // VLC begins with the place of the suffix's length, taken to be all ones.
    for (var n = lane; n < PLAIN_WORDS; n += 32) { atomicStore(&plain[n], select(0u, 0xFFF, n == VLC)); }
    var magnitude_end = 0u;
    var vlc_end = 12u;
    var event_end = 0u;

    let across = (block.width + 3) / 4;
    for (var first = 0u; first < across * ((block.height + 1) / 2); first += 32) {
        let y = (first + lane) / across * 2;
        let x = (first + lane) % across * 4;
        let first_row = y == 0;
        var left = Quad();
        var right = Quad();
        var event = Field();
        if y < block.height {
            // Beyond the top and the left, these wrap round to places that the block lacks.
            var north = vec3u();
            for (var n = 0u; n < 3; n++) { north[n] = read_greater(block, y - 1, x + 2 * n - 1); }
            left = choose(read_quad(block, y, x), first_row, rho_of(read_quad(block, y, x - 2)), north.xy);
            if left.context == 0 { event = joined(event, u32(left.rho != 0), 1); }
            if x + 2 < block.width {
                right = choose(read_quad(block, y, x + 2), first_row, left.rho, north.yz);
                if right.context == 0 { event = joined(event, u32(right.rho != 0), 1); }
            }
        }
        if first_row && min(left.u, right.u) > 0 { event = joined(event, u32(min(left.u, right.u) > 2), 1); }
        let words = codewords(left, right, first_row);

        // A warp's three lengths fit in 14, 10 and 8 bits, so one sum adds them all.
        let own = (magnitude_bits(left) + magnitude_bits(right)) | (words.len << 14) | (event.len << 24);
        let sums = block_sum(own, 32);
        put_magnitudes(left, magnitude_end + (sums.before & 0x3FFF));
        put_magnitudes(right, magnitude_end + (sums.before & 0x3FFF) + magnitude_bits(left));
        put_bits(VLC, vlc_end + ((sums.before >> 14) & 0x3FF), words.bits);
        put_bits(EVENTS, event_end + (sums.before >> 24), event.bits);
        magnitude_end += sums.total & 0x3FFF;
        vlc_end += (sums.total >> 14) & 0x3FF;
        event_end += sums.total >> 24;
        stuff_magnitudes(magnitude_end, 256);
    }
    if lane == 0 { put_bits(MAGNITUDES, magnitude_end, 0xFF); }
    stuff_magnitudes(magnitude_end, 1);
    // A last byte of ones is dropped.
    written -= after_ones;

    workgroupBarrier();
    let vlc = stuff_vlc(vlc_end);
    join_suffix(stuff_mel(code_mel(event_end)), vlc);
    if lane == 0 { memory[own_length] = written; }
}
