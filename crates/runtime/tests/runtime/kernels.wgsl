// The WGSL twins of the host kernels in rig.rs, which says what each does. None can wait for the host.

struct Pair { first: u32, second: u32 }
struct Echoed { a: u32, b: i32, c: vec2u, d: f32, pair: Pair }
struct Delayed { value: u32, microseconds: u32 }

@group(0) @binding(0) var<storage, read_write> out: array<u32>;
@group(0) @binding(1) var<storage> input: array<u32>;
var<immediate> echoed: Echoed;
var<immediate> salt: u32;
var<immediate> delayed: Delayed;

const SHAPE = vec3(5u, 6u, 7u);

@compute @workgroup_size(SHAPE.x, SHAPE.y, SHAPE.z)
fn echo(
    @builtin(workgroup_id) block: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_id) thread: vec3u,
) {
    if any(thread != SHAPE - 1) { return; }
    let at = 8 * (block.x + grid.x * (block.y + grid.y * block.z));
    out[at] += dot(block, vec3(100, 10, 1)) + 1;
    out[at + 1] = dot(thread + 1, vec3(100, 10, 1));
    out[at + 2] = echoed.a;
    out[at + 3] = u32(-echoed.b);
    out[at + 4] = echoed.c.y;
    out[at + 5] = u32(2 * echoed.d);
    out[at + 6] = echoed.pair.first;
    out[at + 7] = echoed.pair.second;
}

@compute @workgroup_size(1)
fn step(@builtin(workgroup_id) block: vec3u, @builtin(num_workgroups) grid: vec3u) {
    out[block.x] = 3 * input[(block.x + 1) % grid.x] + salt;
}

fn scramble(value: u32) -> u32 {
    let once = (value ^ (value >> 15)) * 0x2c1b3c6d;
    return (once ^ (once >> 12)) * 0x297a2d39;
}

// WGSL has no clock. A turn is 192 operations that each need the one before, which no processor does in 40 ns.
@compute @workgroup_size(1)
fn store_later() {
    var state = 1u;
    for (var turn = 0u; turn < 25 * delayed.microseconds; turn++) {
        for (var n = 0; n < 4; n++) {
            state = scramble(scramble(scramble(scramble(scramble(scramble(scramble(scramble(state))))))));
        }
    }
    // Scrambling is one to one, and leaves zero alone.
    out[0] = select(delayed.value, 0, state == 0);
}
