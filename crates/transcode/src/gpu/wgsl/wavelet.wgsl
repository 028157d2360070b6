// One level of the wavelet: down the columns, then across the rows. The grid's second axis is the plane, and each warp
// takes a cell of what is left of it. Both wavelets hold the rows that the longer one reaches.

const REACH = 4;
const HELD_ROWS = i32(CELL_ROWS) + 2 * REACH - 1;

struct Forward {
    shape: u32, pictures: u32, planes: u32, done: u32, across: u32, first: u32, second: u32, upsamples: u32,
}
var<immediate> forward: Forward;

// A side of the low band after some levels.
struct Side {
    first: i32,
    len: i32,
}

fn side_of(plane: u32, axis: u32, levels: u32) -> Side {
    let whole = vec2(memory[plane + Plane_x0 + axis], memory[plane + Plane_x1 + axis]);
    let ends = (whole + (1u << levels) - 1) >> vec2(levels);
    return Side(i32(ends.x), i32(ends.y - ends.x));
}

fn holds(side: Side, index: i32) -> bool { return index >= 0 && index < side.len; }
fn is_high(side: Side, index: i32) -> bool { return ((side.first + index) & 1) == 1; }

// Where a sample goes when the low ones are put first.
fn sorted(side: Side, index: i32) -> i32 {
    return (index >> 1) + select(0, (side.len + 1 - (side.first & 1)) >> 1, is_high(side, index));
}

// The sample that the mirrored signal has at an index, as far as the filters reach; beyond, one as low or high.
fn mirror(side: Side, index: i32) -> i32 {
    if side.len == 1 { return 0; }
    var at = min(index, side.len + 2 + ((index + side.len) & 1));
    while !holds(side, at) { at = select(2 * (side.len - 1) - at, -at, at < 0); }
    return at;
}

// A lane holds the low column `x` and the high one after it, from the low row `top` on. The two lanes at each end of
// a warp are its margin. A warp beyond the plane takes part, for the barriers' sake, and writes nothing.
struct Cell {
    xs: Side,
    ys: Side,
    x: i32,
    top: i32,
}

fn cell_of(plane: u32, done: u32, across: u32) -> Cell {
    let xs = side_of(plane, 0, done);
    let ys = side_of(plane, 1, done);
    let left = i32(warp % across * CELL_COLUMNS) - (xs.first & 1);
    return Cell(xs, ys, left + 2 * (i32(lane) - 2), i32(warp / across * CELL_ROWS) - (ys.first & 1));
}

fn cell_writes(cell: Cell, column: i32, row: i32) -> bool {
    return lane - 2 < CELL_COLUMNS / 2 && holds(cell.xs, cell.x + column) && holds(cell.ys, cell.top + row);
}

struct View {
    samples: u32,
    stride: u32,
}

fn place_in(view: View, x: i32, y: i32) -> u32 { return view.samples + u32(y) * view.stride + u32(x); }

fn low_band(plane: u32, done: u32, first: u32, second: u32) -> View {
    let is_last = done >= shape(Shape_levels);
    if !is_last && done % 2 == 1 {
        return View(first + share + memory[plane + Plane_low_start], u32(side_of(plane, 0, 1).len));
    }
    return View(select(first, second, is_last) + share + memory[plane + Plane_start], u32(side_of(plane, 0, 0).len));
}

// Steps 0 to 3 are the forward ones, and 4 to 7 undo those, last first.
fn lift(number: i32, sample: u32, sum: u32) -> u32 {
    if integers {
        let signed = bitcast<i32>(sum);
        return sample + bitcast<u32>(select((signed + 2) >> 2, -(signed >> 1), number == 0));
    }
    let factor = select(LIFTING[number & 3], -LIFTING[~number & 3], number > 3);
    return add(sample, times(sum, factor));
}

// A lane's two columns.
var<private> held: array<vec2u, HELD_ROWS>;

// Each step updates every other row from its neighbours, beginning with the second, and leaves one fewer at each end.
fn lift_down(first: i32) {
    for (var turn = 0; turn < 4; turn++) {
        if integers && turn == 2 { break; }
        for (var n = turn + 1; n < HELD_ROWS - 1 - turn; n += 2) {
            held[n].x = lift(first + turn, held[n].x, add(held[n - 1].x, held[n + 1].x));
            held[n].y = lift(first + turn, held[n].y, add(held[n - 1].y, held[n + 1].y));
        }
    }
}

var<workgroup> exchanged: array<array<u32, THREADS>, HELD_ROWS>;

// One step across the rows from `start` to `end`. The forward steps begin with the high columns.
fn lift_across(number: i32, start: i32, end: i32) {
    let updates_high = ((number & 1) == 0) == (number < 4);
    workgroupBarrier();
    for (var n = start; n < end; n++) { exchanged[n][thread] = select(held[n].y, held[n].x, updates_high); }
    workgroupBarrier();
    for (var n = start; n < end; n++) {
        if updates_high {
            held[n].y = lift(number, held[n].y, add(held[n].x, exchanged[n][(thread + 1) % THREADS]));
        } else {
            held[n].x = lift(number, held[n].x, add(exchanged[n][(thread - 1) % THREADS], held[n].y));
        }
    }
}

// Each lane finds one row for its whole warp.
var<workgroup> row_taps: array<vec2u, THREADS>;

// With `upsamples`, which is only for the 9/7 wavelet's first level, the first buffer has the IDCT's samples instead.
@compute @workgroup_size(THREADS)
fn forward_dwt(ids: Ids) {
    if !begin(ids, forward.shape, forward.pictures) { return; }
    let plane = forward.planes + ids.group.y * Plane_WORDS;
    let done = forward.done;
    let cell = cell_of(plane, done, forward.across);
    let xs = cell.xs;
    let ys = cell.ys;
    if xs.len == 0 || ys.len == 0 { return; }
    var gain = 1.0;
    if done > 0 && side_of(plane, 1, done - 1).len > 1 { gain *= LOW_GAIN; }
    if done > 0 && side_of(plane, 0, done - 1).len > 1 { gain *= LOW_GAIN; }

    let band = low_band(plane, done, forward.first, forward.second);
    var source = Upsampler(band.samples, band.stride, false, false);
    var own_y = vec2(u32(mirror(ys, cell.top - REACH + i32(lane))));
    var low_x = vec2(u32(mirror(xs, cell.x)));
    var high_x = vec2(u32(mirror(xs, cell.x + 1)));
    if forward.upsamples != 0 {
        let grid = grid_of(memory[plane + Plane_component]);
        source = upsampler(grid, forward.first + share);
        gain *= upsampler_scale(source);
        own_y = taps(grid, 1, memory[plane + Plane_y0] + own_y.x);
        low_x = taps(grid, 0, memory[plane + Plane_x0] + low_x.x);
        high_x = taps(grid, 0, memory[plane + Plane_x0] + high_x.x);
    }
    row_taps[thread] = own_y;
    workgroupBarrier();
    for (var n = 0; n < HELD_ROWS; n++) {
        let y = row_taps[thread - lane + u32(n)];
        var pair = vec2(upsampled_sum(source, low_x, y), upsampled_sum(source, high_x, y));
        if !integers { pair = vec2(times(pair.x, rounded(gain)), times(pair.y, rounded(gain))); }
        // A lone sample at an odd position is doubled, and not filtered.
        if ys.len == 1 && is_high(ys, 0) { pair = vec2(add(pair.x, pair.x), add(pair.y, pair.y)); }
        held[n] = pair;
    }
    if ys.len > 1 { lift_down(0); }
    for (var turn = 0; turn < 4; turn++) {
        if xs.len > 1 && (turn < 2 || !integers) { lift_across(turn, REACH, REACH + i32(CELL_ROWS)); }
    }

    let next = low_band(plane, done + 1, forward.first, forward.second);
    let details = low_band(plane, shape(Shape_levels), forward.first, forward.second);
    for (var n = 0; n < i32(CELL_ROWS); n++) {
        let y = sorted(ys, cell.top + n);
        let pair = held[REACH + n];
        let x = sorted(xs, cell.x);
        if cell_writes(cell, 0, n) {
            memory[select(place_in(details, x, y), place_in(next, x, y), (n & 1) == 0)] = pair.x;
        }
        if cell_writes(cell, 1, n) {
            memory[place_in(details, sorted(xs, cell.x + 1), y)] = select(pair.y, add(pair.y, pair.y), xs.len == 1);
        }
    }
}
