// Puts the segments of a whole batch end to end, each padded to a word, and moves bytes over the bus.

// One thread block finds where each segment begins, in words, and the bytes of all.
extern "C" __global__ void __launch_bounds__(1024) place_segments(
    const u32* lengths, u32 count, u32* starts, u32* total) {
    u32 end = 0;
    for (u32 first = 0; first < count; first += blockDim.x) {
        const u32 index = first + threadIdx.x;
        const Sums sums = block_sum(index < count ? (lengths[index] + 3) / 4 : 0);
        if (index < count) starts[index] = end + sums.before;
        end += sums.all;
    }
    if (threadIdx.x == 0) *total = 4 * end;
}

// A warp moves one segment.
extern "C" __global__ void __launch_bounds__(THREADS) compact(
    const __grid_constant__ Shape shape, const CodeBlock* blocks, const u32* lengths, const u32* starts,
    const u32* __restrict__ slots, u32* __restrict__ to) {
    const u32 block = blockIdx.x * (THREADS / 32) + warp(), index = blockIdx.z * shape.code_blocks + block;
    if (block >= shape.code_blocks) return;
    const u32* from = picture_in<u32>(shape, slots) + blocks[block].slot;
    const u32 words = (lengths[index] + 3) / 4, start = starts[index];
    for (u32 n = lane(); n < words; n += 32) to[start + n] = from[n];
}

// Copies `*bytes`, rounded up to 16, unless that is more than `room`. A prepared copy's length is fixed, but this one
// can be replayed for every batch, and can follow the compaction without asking the host.
extern "C" __global__ void __launch_bounds__(256) transfer(
    const u32* bytes, u32 room, const Vector<u32>* __restrict__ from, Vector<u32>* __restrict__ to) {
    const u32 count = (*bytes + 15) / 16;
    if (count > room / 16) return;
    for (u32 n = blockIdx.x * blockDim.x + threadIdx.x; n < count; n += gridDim.x * blockDim.x) to[n] = from[n];
}
