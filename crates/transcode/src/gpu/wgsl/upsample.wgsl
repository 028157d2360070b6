// Upsampling.

fn blend(near: u32, far: u32) -> u32 { return add(add(near, near), add(near, far)); }

// Along one axis, the sample that a position is read from, and the other that it lies beside if the two are blended.
fn taps(grid: u32, axis: u32, at: u32) -> vec2u {
    let far = select(max(at / 2, 1) - 1, min(at / 2 + 1, memory[grid + Grid_size + axis] - 1), at % 2 == 1);
    return vec2(at * memory[grid + Grid_sampling + axis] / memory[grid + Grid_read_sampling + axis], far);
}

// Rows of samples, and the axes along which they are blended.
struct Upsampler {
    samples: u32,
    stride: u32,
    across: bool,
    down: bool,
}

fn upsampler(grid: u32, samples: u32) -> Upsampler {
    let blends = pair_at(grid + Grid_blends) != vec2(0);
    return Upsampler(samples + memory[grid + Grid_start], 8 * memory[grid + Grid_across], blends.x, blends.y);
}

// Each blend leaves a sum four times too large.
fn upsampler_shift(source: Upsampler) -> u32 { return 2 * (u32(source.across) + u32(source.down)); }
fn upsampler_scale(source: Upsampler) -> f32 {
    return select(1.0, 0.25, source.across) * select(1.0, 0.25, source.down);
}

fn column_sum(source: Upsampler, x: u32, ys: vec2u) -> u32 {
    let near = memory[source.samples + ys.x * source.stride + x];
    if !source.down { return near; }
    return blend(near, memory[source.samples + ys.y * source.stride + x]);
}

fn upsampled_sum(source: Upsampler, xs: vec2u, ys: vec2u) -> u32 {
    let near = column_sum(source, xs.x, ys);
    if !source.across { return near; }
    return blend(near, column_sum(source, xs.y, ys));
}
