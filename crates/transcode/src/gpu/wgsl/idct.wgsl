// Dequantisation and the inverse DCT. A thread takes one block, and the grid's second axis is the component.

struct Idct { shape: u32, pictures: u32, integers: u32, coefficients: u32, samples: u32 }
var<immediate> idct: Idct;

alias Eight = array<u32, 8>;

// Unsigned, because damaged coefficients wrap round.
fn integer_pass(x: Eight, shift: u32) -> Eight {
    let rounding = 1u << (shift - 1);
    let sum = ((x[0] + x[4]) << 13) + rounding;
    let difference = ((x[0] - x[4]) << 13) + rounding;
    let turned = (x[2] + x[6]) * 4433;
    let outer = turned + x[2] * 6270;
    let inner = turned - x[6] * 15137;
    let even = vec4(sum + outer, difference + inner, difference - inner, sum - outer);

    let all_odd = (x[1] + x[3] + x[5] + x[7]) * 9633;
    let with_3_7 = all_odd - (x[3] + x[7]) * 16069;
    let with_1_5 = all_odd - (x[1] + x[5]) * 3196;
    let with_1_7 = (x[1] + x[7]) * 7373;
    let with_3_5 = (x[3] + x[5]) * 20995;
    let odd = vec4(
        x[1] * 12299 + with_1_5 - with_1_7,
        x[3] * 25172 + with_3_7 - with_3_5,
        x[5] * 16819 + with_1_5 - with_3_5,
        x[7] * 2446 + with_3_7 - with_1_7,
    );
    return butterfly(vec4u(vec4i(even + odd) >> vec4(shift)), vec4u(vec4i(even - odd) >> vec4(shift)));
}

fn float_pass(words: Eight) -> Eight {
    const SQRT_2 = 1.41421356237f;
    let evens = bitcast<vec4f>(vec4(words[0], words[2], words[4], words[6]));
    let odds = bitcast<vec4f>(vec4(words[1], words[3], words[5], words[7]));
    let sum = rounded(evens.x + evens.z);
    let difference = rounded(evens.x - evens.z);
    let outer = rounded(evens.y + evens.w);
    let inner = rounded(rounded(rounded(evens.y - evens.w) * SQRT_2) - outer);
    let even = all_rounded(vec4(sum + outer, difference + inner, difference - inner, sum - outer));

    let sum_1_7 = rounded(odds.x + odds.w);
    let sum_5_3 = rounded(odds.z + odds.y);
    let less_1_7 = rounded(odds.x - odds.w);
    let less_5_3 = rounded(odds.z - odds.y);
    let both = rounded(rounded(less_1_7 + less_5_3) * 1.847759f);
    let first = rounded(sum_1_7 + sum_5_3);
    let second = rounded(rounded(both - rounded(less_5_3 * 2.613126f)) - first);
    let third = rounded(rounded(rounded(sum_1_7 - sum_5_3) * SQRT_2) - second);
    let odd = vec4(first, second, third, rounded(rounded(both - rounded(less_1_7 * 1.0823922f)) - third));
    return butterfly(bitcast<vec4u>(all_rounded(even + odd)), bitcast<vec4u>(all_rounded(even - odd)));
}

fn all_rounded(values: vec4f) -> vec4f { return bitcast<vec4f>(bitcast<vec4u>(values) ^ vec4(unknown_zero)); }

fn butterfly(sums: vec4u, differences: vec4u) -> Eight {
    return Eight(sums.x, sums.y, sums.z, sums.w, differences.w, differences.z, differences.y, differences.x);
}

fn idct_pass(x: Eight, shift: u32) -> Eight {
    if integers { return integer_pass(x, shift); }
    return float_pass(x);
}

var<workgroup> dequantizers: array<u32, 64>;

fn dequantized(block: u32, at: u32) -> u32 {
    let coefficient = extractBits(bitcast<i32>(memory[block + at / 2]), at % 2 * 16, 16u);
    if integers { return bitcast<u32>(coefficient) * dequantizers[at]; }
    return times(dequantizers[at], f32(coefficient));
}

@compute @workgroup_size(THREADS)
fn inverse_dct(ids: Ids) {
    if !begin(ids, idct.shape, idct.pictures) { return; }
    integers = idct.integers != 0;
    if thread < 64 {
        let quantum = half_at(picture + Picture_steps, 64 * ids.group.y + thread);
        let factors = bitcast<vec2f>(vec2(tables[IDCT_FACTORS + thread / 8], tables[IDCT_FACTORS + thread % 8]));
        let scaled = rounded(rounded(f32(quantum) * factors.x) * factors.y) * 0.125;
        dequantizers[thread] = select(bitcast<u32>(scaled), quantum, integers);
    }
    workgroupBarrier();
    let grid = grid_of(ids.group.y);
    let across = memory[grid + Grid_across];
    let index = ids.group.x * THREADS + thread;
    let place = vec2(index % across, index / across);
    if 8 * place.y >= memory[grid + Grid_size + 1] { return; }
    let mcu = place / pair_at(grid + Grid_sampling);
    let within = place % pair_at(grid + Grid_sampling);
    let number = memory[picture + Picture_first_block] + mcu.y * shape(Shape_row_blocks)
        + memory[grid + Grid_first_block] + within.y * memory[grid + Grid_block_row]
        + mcu.x * memory[grid + Grid_next_mcu] + within.x;
    let block = idct.coefficients + 32 * number;

    let kept = select(1u, 2u, shape(Shape_precision) == 8);
    let end = 1i << (shape(Shape_precision) - 1);
    var columns: array<Eight, 8>;
    for (var x = 0u; x < 8; x++) {
        var column: Eight;
        for (var y = 0u; y < 8; y++) { column[y] = dequantized(block, 8 * y + x); }
        columns[x] = idct_pass(column, 13 - kept);
    }
    let samples = idct.samples + share + memory[grid + Grid_start];
    for (var y = 0u; y < 8; y++) {
        var row: Eight;
        for (var x = 0u; x < 8; x++) { row[x] = columns[x][y]; }
        row = idct_pass(row, 13 + kept + 3);
        for (var x = 0u; x < 8; x++) {
            memory[samples + 8 * ((8 * place.y + y) * across + place.x) + x] = select(
                bitcast<u32>(clamp(bitcast<f32>(row[x]), f32(-end), f32(end - 1))),
                bitcast<u32>(clamp(bitcast<i32>(row[x]), -end, end - 1)),
                integers,
            );
        }
    }
}
