// What every stage uses. The constants before this are written by `mod.rs`.
//
// Each file is the twin of the CUDA file of its name, which explains the method. A kernel has the same name, grid and
// arguments, but a pointer is the index of a word of `memory`, and `Type_field` is a field's place in its structure.
// A "warp" is 32 threads that exchange values through workgroup memory, so no subgroup size is assumed.
//
// A sample is a word: an `i32` if `integers` is set, and else an `f32`. Every operation is the CPU's, in the CPU's
// order, so the two give the same bits.

@group(0) @binding(0) var<storage, read_write> memory: array<u32>;
// The same memory, for words that several threads write.
@group(0) @binding(1) var<storage, read_write> atomics: array<atomic<u32>>;
// The host's upload or readback, in which pointers begin at HOST.
@group(0) @binding(2) var<storage, read_write> host: array<u32>;
@group(0) @binding(3) var<storage> tables: array<u32>;

struct Ids {
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
}

var<private> thread: u32;
var<private> lane: u32;
// Among all the warps along the grid's first axis.
var<private> warp: u32;
var<private> integers: bool;
// A zero that the compiler cannot know to be one.
var<private> unknown_zero: u32;
var<private> shape_at: u32;
// This workgroup's Picture, and where its share of a working buffer begins.
var<private> picture: u32;
var<private> share: u32;

fn shape(field: u32) -> u32 { return memory[shape_at + field]; }
fn grid_of(component: u32) -> u32 { return shape_at + Shape_grids + component * Grid_WORDS; }
fn pair_at(at: u32) -> vec2u { return vec2(memory[at], memory[at + 1]); }
fn float_at(at: u32) -> f32 { return bitcast<f32>(memory[at]); }
fn half_at(at: u32, index: u32) -> u32 { return extractBits(memory[at + index / 2], index % 2 * 16, 16u); }
fn byte_at(at: u32, index: u32) -> u32 { return extractBits(memory[at + index / 4], index % 4 * 8, 8u); }

// Sets the variables above, and returns whether the batch has this workgroup's picture.
fn begin(ids: Ids, described: u32, pictures: u32) -> bool {
    thread = ids.thread;
    lane = thread % 32;
    warp = ids.group.x * (THREADS / 32) + thread / 32;
    shape_at = described;
    integers = shape(Shape_reversible) != 0;
    picture = pictures + ids.group.z * Picture_WORDS;
    share = ids.group.z * shape(Shape_words);
    let present = memory[picture + Picture_present];
    unknown_zero = present >> 1;
    return present != 0;
}

// WGSL cannot forbid a driver to fuse or reorder float operations. It can do neither across this.
fn rounded(value: f32) -> f32 { return bitcast<f32>(bitcast<u32>(value) ^ unknown_zero); }

fn add(a: u32, b: u32) -> u32 {
    if integers { return a + b; }
    return bitcast<u32>(rounded(bitcast<f32>(a) + bitcast<f32>(b)));
}

fn times(sample: u32, factor: f32) -> u32 { return bitcast<u32>(rounded(bitcast<f32>(sample) * factor)); }

struct Sums {
    before: u32,
    total: u32,
}

var<workgroup> running: array<u32, MAX_THREADS>;

// The sums over the threads before this one, and over all `threads` of the workgroup.
fn block_sum(value: u32, threads: u32) -> Sums {
    var sum = value;
    for (var by = 1u; by <= threads; by *= 2) {
        workgroupBarrier();
        running[thread] = sum;
        workgroupBarrier();
        if thread >= by { sum += running[thread - by]; }
    }
    return Sums(sum - value, running[threads - 1]);
}

var<workgroup> least: atomic<u32>;
const NOBODY = 0xFFFFFFFFu;

// The first thread of the workgroup for which something holds.
fn first_thread(holds: bool) -> u32 {
    workgroupBarrier();
    if thread == 0 { atomicStore(&least, NOBODY); }
    workgroupBarrier();
    if holds { atomicMin(&least, thread); }
    workgroupBarrier();
    return atomicLoad(&least);
}
