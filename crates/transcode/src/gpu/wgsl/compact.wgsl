// Puts the segments of a whole batch end to end, each padded to a word, and moves bytes over the bus.

struct Place { lengths: u32, count: u32, starts: u32, total: u32 }
struct Compact { shape: u32, blocks: u32, lengths: u32, starts: u32, slots: u32, destination: u32 }
struct Transfer { bytes: u32, room: u32, source: u32, destination: u32 }
var<immediate> placing: Place;
var<immediate> compacting: Compact;
var<immediate> moving: Transfer;

// One workgroup finds where each segment begins, in words, and the bytes of all. A thread takes a run of them.
@compute @workgroup_size(MAX_THREADS)
fn place_segments(ids: Ids) {
    thread = ids.thread;
    let each = (placing.count + MAX_THREADS - 1) / MAX_THREADS;
    let end = min((thread + 1) * each, placing.count);
    var words = 0u;
    for (var n = thread * each; n < end; n++) { words += (memory[placing.lengths + n] + 3) / 4; }
    let sums = block_sum(words, MAX_THREADS);
    var start = sums.before;
    for (var n = thread * each; n < end; n++) {
        memory[placing.starts + n] = start;
        start += (memory[placing.lengths + n] + 3) / 4;
    }
    if thread == 0 { memory[placing.total] = 4 * sums.total; }
}

// A warp moves one segment.
@compute @workgroup_size(THREADS)
fn compact(ids: Ids) {
    shape_at = compacting.shape;
    let block = ids.group.x * (THREADS / 32) + ids.thread / 32;
    if block >= shape(Shape_code_blocks) { return; }
    let index = ids.group.z * shape(Shape_code_blocks) + block;
    let own_slot = memory[compacting.blocks + block * CodeBlock_WORDS + CodeBlock_slot];
    let source = compacting.slots + ids.group.z * shape(Shape_words) + own_slot;
    let destination = compacting.destination + memory[compacting.starts + index];
    let words = (memory[compacting.lengths + index] + 3) / 4;
    for (var n = ids.thread % 32; n < words; n += 32) { memory[destination + n] = memory[source + n]; }
}

fn load(at: u32) -> u32 {
    if at >= HOST { return host[at - HOST]; }
    return memory[at];
}

// Copies `*bytes`, rounded up to 16, unless that is more than `room`.
@compute @workgroup_size(MAX_THREADS)
fn transfer(ids: Ids) {
    let count = (load(moving.bytes) + 15) / 16;
    if count > moving.room / 16 { return; }
    for (var n = ids.group.x * MAX_THREADS + ids.thread; n < count; n += ids.groups.x * MAX_THREADS) {
        let at = moving.source + 4 * n;
        let four = vec4(load(at), load(at + 1), load(at + 2), load(at + 3));
        for (var word = 0u; word < 4; word++) {
            let to = moving.destination + 4 * n + word;
            if to >= HOST { host[to - HOST] = four[word]; } else { memory[to] = four[word]; }
        }
    }
}
