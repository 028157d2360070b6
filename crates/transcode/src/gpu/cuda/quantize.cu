// Bands to code blocks. A thread block takes one, and writes each sample as `2 * magnitude + sign`, padded with zeros
// to rows of a multiple of four samples and to an even number of rows.

inline int quantized(int value, float, int limit) { return clamp(value, -limit, limit); }
inline int quantized(float value, float factor, int limit) { return clamp<float>(value * factor, -limit, limit); }

// Returns whether any of this thread's samples is not zero.
template <class T> bool quantize_block(const CodeBlock block, const T* __restrict__ from, u32* __restrict__ to) {
    const u32 across = (block.width + 3) / 4, count = across * ((block.height + 1) & ~1);
    u32 any = 0;
    for (u32 index = threadIdx.x; index < count; index += THREADS) {
        const u32 x = index % across * 4, y = index / across;
        Vector<u32> four;
#pragma unroll
        for (u32 n = 0; n < 4; n++) {
            const bool inside = x + n < block.width && y < block.height;
            const T sample = inside ? from[block.start + y * block.stride + x + n] : 0;
            const int value = quantized(sample, block.factor, (1 << block.bits) - 1);
            any |= four.at[n] = 2 * abs(value) + (value < 0);
        }
        ((Vector<u32>*)(to + block.quantized))[index] = four;
    }
    return any != 0;
}

// A block of zeros gets its final length of 0 here, and any other a length that the coder will replace.
extern "C" __global__ void __launch_bounds__(THREADS) quantize(
    const __grid_constant__ Shape shape, const CodeBlock* blocks, const u32* from, u32* to, u32* lengths) {
    to = picture_in<u32>(shape, to);
    const bool own = shape.reversible ? quantize_block(blocks[blockIdx.x], picture_in<int>(shape, from), to)
                                      : quantize_block(blocks[blockIdx.x], picture_in<float>(shape, from), to);
    const bool any = __syncthreads_or(own);
    if (threadIdx.x == 0) lengths[blockIdx.z * gridDim.x + blockIdx.x] = any;
}
