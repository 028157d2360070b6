// What a decoder would make of the 9/7 bands, and its error. The planes are the patches.

struct Requantize { shape: u32, pictures: u32, blocks: u32, bands: u32 }
struct Inverse { shape: u32, pictures: u32, planes: u32, done: u32, across: u32, first: u32, second: u32 }
struct Errors { shape: u32, pictures: u32, planes: u32, across: u32, samples: u32, decoded: u32, sums: u32 }
var<immediate> trial: Requantize;
var<immediate> backward: Inverse;
var<immediate> errors: Errors;

// Moves each sample of a code block to the middle of its interval, or to zero. That applies its gain too.
@compute @workgroup_size(THREADS)
fn requantize(ids: Ids) {
    if !begin(ids, trial.shape, trial.pictures) { return; }
    let block = trial.blocks + ids.group.x * CodeBlock_WORDS;
    let band = block_reader(block, trial.bands);
    let quantizer = quantizer_of(block);
    for (var n = thread; n < band.width * band.height; n += THREADS) {
        let at = band.samples + n / band.width * band.stride + n % band.width;
        let value = rounded(float_at(at) * float_at(block + CodeBlock_gain));
        let middle = rounded(round(rounded(abs(value) * float_at(quantizer + Quantizer_per_step)) - 0.5) + 0.5);
        memory[at] = bitcast<u32>(select(middle * float_at(quantizer + Quantizer_step) * sign(value), 0, middle < 1));
    }
}

fn synthesis_gain(side: Side, high: bool) -> f32 {
    return select(select(HIGH_GAIN, LOW_GAIN, high), select(1.0, 0.5, high), side.len == 1);
}

// Undoes `forward_dwt`: across the rows, then down the columns.
@compute @workgroup_size(THREADS)
fn inverse_dwt(ids: Ids) {
    if !begin(ids, backward.shape, backward.pictures) { return; }
    let plane = backward.planes + ids.group.y * Plane_WORDS;
    let cell = cell_of(plane, backward.done, backward.across);
    let xs = cell.xs;
    let ys = cell.ys;
    if xs.len == 0 || ys.len == 0 { return; }
    let lows = low_band(plane, backward.done + 1, backward.first, backward.second);
    let details = low_band(plane, shape(Shape_levels), backward.first, backward.second);

    // The first row that is held is a high one, three above the cell. Mirroring keeps a row low or high.
    for (var n = 0; n < HELD_ROWS; n++) {
        let y = mirror(ys, cell.top - 3 + n);
        for (var column = 0; column < 2; column++) {
            let x = mirror(xs, cell.x + column);
            var band = lows;
            if is_high(xs, x) || is_high(ys, y) { band = details; }
            let sample = memory[place_in(band, sorted(xs, x), sorted(ys, y))];
            held[n][column] = times(sample, synthesis_gain(xs, column == 1));
        }
    }
    for (var turn = 4; turn < 8; turn++) {
        if xs.len > 1 { lift_across(turn, 0, HELD_ROWS); }
    }
    for (var n = 0; n < HELD_ROWS; n++) {
        let gain = synthesis_gain(ys, (n & 1) == 0);
        held[n] = vec2(times(held[n].x, gain), times(held[n].y, gain));
    }
    if ys.len > 1 { lift_down(4); }
    let whole = low_band(plane, backward.done, backward.first, backward.second);
    for (var n = 0; n < i32(CELL_ROWS); n++) {
        if cell_writes(cell, 0, n) { memory[place_in(whole, cell.x, cell.top + n)] = held[3 + n].x; }
        if cell_writes(cell, 1, n) { memory[place_in(whole, cell.x + 1, cell.top + n)] = held[3 + n].y; }
    }
}

// Adds to a sum of two words, the low one first.
fn add_wide(at: u32, low: u32, high: u32) {
    let before = atomicAdd(&atomics[at], low);
    atomicAdd(&atomics[at + 1], high + u32(before + low < low));
}

// Adds the squared errors of the `decoded` planes to their patch's sum. `samples` are from the integer IDCT.
@compute @workgroup_size(THREADS)
fn sum_errors(ids: Ids) {
    if !begin(ids, errors.shape, errors.pictures) { return; }
    let strip = strip_of(errors.planes, ids.group.y, errors.across);
    let end = f32(1u << (shape(Shape_precision) - 1));
    var sum = 0u;
    for (var row = 0u; row < strip.rows; row++) {
        if any(strip.first + vec2(0, row) >= pair_at(strip.plane + Plane_measured)) { break; }
        var pixel = vec4f();
        for (var n = 0u; n < 4; n++) {
            if n < shape(Shape_group) { pixel[n] = float_at(sample_in(strip, errors.decoded, row, n)); }
        }
        if shape(Shape_color_transform) != 0 { pixel = inverse_ict(pixel); }
        // Components that the image lacks are zero in both.
        let error = vec4i(round(clamp(pixel, vec4(-end), vec4(end - 1)))) - read_exact(strip, errors.samples, row);
        sum += u32(dot(error, error));
    }
    // A thread's sum has up to 29 bits, so the workgroup's is taken in two parts.
    let high = block_sum(sum >> 16, THREADS).total;
    let low = block_sum(sum & 0xFFFF, THREADS).total;
    if thread == 0 {
        let at = errors.sums + 2 * (ids.group.z * ids.groups.y + ids.group.y);
        add_wide(at, low, 0);
        add_wide(at, high << 16, high >> 16);
    }
}
