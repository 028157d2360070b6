// Turning and colour. The grid's second axis is a set of planes that share a rectangle, and a thread takes
// COMPOSE_ROWS pixels of one column of the JPEG.

struct Compose { shape: u32, pictures: u32, planes: u32, across: u32, source: u32, destination: u32 }
var<immediate> compose: Compose;

// Divides a sum from an Upsampler. Integers are rounded as libjpeg-turbo does, up and down by turns.
fn divide(source: Upsampler, sum: u32, at: vec2u) -> u32 {
    if !integers { return times(sum, upsampler_scale(source)); }
    let odd = at % 2;
    let bias = select(select(0, 1 + odd.y, source.down), select(1 + odd.x, 8 - odd.x, source.down), source.across);
    return bitcast<u32>(bitcast<i32>(sum + bias) >> upsampler_shift(source));
}

fn ycc_to_rgb(pixel: vec4i) -> vec4i {
    let end = 1i << (shape(Shape_precision) - 1);
    let chroma = vec3(pixel.z * 91881, -pixel.y * 22554 - pixel.z * 46802, pixel.y * 116130);
    return vec4(clamp(pixel.x + ((chroma + 32768) >> vec3(16)), vec3(-end), vec3(end - 1)), pixel.w);
}

fn rct(pixel: vec4i) -> vec4i {
    return vec4((pixel.r + 2 * pixel.g + pixel.b) >> 2, pixel.b - pixel.g, pixel.r - pixel.g, pixel.a);
}

const RED = 0.299f;
const BLUE = 0.114f;
const GREEN = 1.0f - RED - BLUE;

fn ict(pixel: vec4f) -> vec4f {
    let luma = rounded(rounded(rounded(pixel.r * RED) + rounded(pixel.g * GREEN)) + rounded(pixel.b * BLUE));
    let blue = rounded(pixel.b - luma) * (0.5f / (1.0f - BLUE));
    return vec4(luma, blue, rounded(pixel.r - luma) * (0.5f / (1.0f - RED)), pixel.a);
}

fn inverse_ict(pixel: vec4f) -> vec4f {
    let red = rounded(pixel.x + rounded(pixel.z * (2.0f - 2.0f * RED)));
    let blue = rounded(pixel.x + rounded(pixel.y * (2.0f - 2.0f * BLUE)));
    let green = rounded(rounded(pixel.x - rounded(red * RED)) - rounded(blue * BLUE)) * (1.0f / GREEN);
    return vec4(red, green, blue, pixel.w);
}

// Pairs are along the JPEG's axes.
struct Strip {
    plane: u32,
    origin: vec2u,
    size: vec2u,
    // The steps through the plane.
    steps: vec2u,
    // The thread's first pixel, and how many of its pixels the plane has.
    first: vec2u,
    rows: u32,
}

fn strip_of(planes: u32, number: u32, across: u32) -> Strip {
    let plane = planes + number * shape(Shape_group) * Plane_WORDS;
    let origin = pair_at(plane + Plane_x0);
    let sides = pair_at(plane + Plane_x1) - origin;
    let transposes = shape(Shape_transpose) != 0;
    let size = select(sides, sides.yx, transposes);
    let first = vec2(warp % across * 32 + lane, warp / across * COMPOSE_ROWS);
    let rows = select(0, min(size.y - first.y, COMPOSE_ROWS), all(first < size));
    let steps = select(vec2(1, sides.x), vec2(sides.x, 1), transposes);
    return Strip(plane, select(origin, origin.yx, transposes), size, steps, first, rows);
}

// Where a pixel's sample of the `n`th plane is in a buffer.
fn sample_in(strip: Strip, buffer: u32, row: u32, n: u32) -> u32 {
    let plane = memory[strip.plane + Plane_start] + n * strip.size.x * strip.size.y;
    return buffer + share + plane + dot(strip.first + vec2(0, row), strip.steps);
}

// The JPEG's components, with inks the right way up.
fn read_pixel(strip: Strip, samples: u32, row: u32) -> vec4u {
    let component = memory[strip.plane + Plane_component];
    let own = strip.origin + strip.first + vec2(0, row);
    let mirrored = pair_at(grid_of(component) + Grid_read_size) - 1 - own;
    let at = select(own, mirrored, pair_at(shape_at + Shape_mirror) != vec2(0));
    var pixel = vec4u();
    // Each component pushes those after it along, as an index into registers would need the loop unrolled.
    for (var n = shape(Shape_group); n > 0; n--) {
        let grid = grid_of(component + n - 1);
        let source = upsampler(grid, samples + share);
        var sample = divide(source, upsampled_sum(source, taps(grid, 0, at.x), taps(grid, 1, at.y)), at);
        if memory[grid + Grid_inverts] != 0 {
            sample = select(bitcast<u32>(rounded(-1 - bitcast<f32>(sample))), ~sample, integers);
        }
        pixel = vec4(sample, pixel.xyz);
    }
    return pixel;
}

fn write_pixel(strip: Strip, buffer: u32, row: u32, pixel: vec4u) {
    for (var n = 0u; n < 4; n++) {
        if n < shape(Shape_group) { memory[sample_in(strip, buffer, row, n)] = pixel[n]; }
    }
}

// What a decoder shows, from the integer IDCT.
fn read_exact(strip: Strip, samples: u32, row: u32) -> vec4i {
    integers = true;
    let pixel = bitcast<vec4i>(read_pixel(strip, samples, row));
    return select(pixel, ycc_to_rgb(pixel), shape(Shape_color_transform) != 0 && shape(Shape_holds_luma) != 0);
}

// From the float IDCT to the 9/7 wavelet.
@compute @workgroup_size(THREADS)
fn compose_direct(ids: Ids) {
    if !begin(ids, compose.shape, compose.pictures) { return; }
    let strip = strip_of(compose.planes, ids.group.y, compose.across);
    for (var row = 0u; row < strip.rows; row++) {
        var pixel = bitcast<vec4f>(read_pixel(strip, compose.source, row));
        if shape(Shape_color_transform) != 0 && shape(Shape_holds_luma) == 0 { pixel = ict(pixel); }
        write_pixel(strip, compose.destination, row, bitcast<vec4u>(pixel));
    }
}

// From the integer IDCT, through a decoder's pixels, to either wavelet.
@compute @workgroup_size(THREADS)
fn compose_rounded(ids: Ids) {
    if !begin(ids, compose.shape, compose.pictures) { return; }
    let strip = strip_of(compose.planes, ids.group.y, compose.across);
    let transforms = shape(Shape_color_transform) != 0;
    for (var row = 0u; row < strip.rows; row++) {
        let exact = read_exact(strip, compose.source, row);
        var pixel = bitcast<vec4u>(select(exact, rct(exact), transforms));
        if shape(Shape_reversible) == 0 {
            pixel = bitcast<vec4u>(select(vec4f(exact), ict(vec4f(exact)), transforms));
        }
        write_pixel(strip, compose.destination, row, pixel);
    }
}
