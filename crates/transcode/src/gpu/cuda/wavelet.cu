// One level of the wavelet, as in `transform/wavelet.rs`: down the columns into the other buffer, then across the rows
// and back. A plane keeps its stride, and its low band moves to its top left corner, with the details beside and below.
// The bands are left without their gains, which the next level or the quantiser applies.
//
// `blockIdx.y` is the plane, and `blockIdx.x` a cell of what is left of it after `done` levels.

template <class T> constexpr int STEPS = REVERSIBLE<T> ? 2 : 4;

inline int lift(int step, int target, int sum) { return step == 0 ? target - (sum >> 1) : target + ((sum + 2) >> 2); }
inline float lift(int step, float target, float sum) { return target + sum * lifting_factor(step); }

// A side of the low band after some levels.
struct Side {
    int first, len;

    Side(u32 begin, u32 end, u32 levels) {
        const u32 round = (1 << levels) - 1;
        first = (begin + round) >> levels, len = ((end + round) >> levels) - first;
    }

    // The place of an index from -6 on within one period of the mirrored signal, which is `2 * (len - 1)` long.
    int phase(int index) const { return len == 1 ? 0 : u32(index + 6 * (len - 1)) % u32(2 * (len - 1)); }
    int mirror(int index) const { return min(phase(index), 2 * (len - 1) - phase(index)); }
    // Where a sample goes when the low ones are put first.
    int sorted(int index) const {
        const int odd = first % 2, lows = (len + 1 - odd) / 2;
        return index / 2 + ((index + odd) % 2 ? lows : 0);
    }
    bool holds(int index) const { return u32(index) < u32(len); }
};

// A thread lifts COLUMN_ROWS samples of one column in its registers, with as many more as the filters reach.
template <class T>
void lift_column(const Plane plane, u32 done, u32 across, const T* __restrict__ from, T* __restrict__ to) {
    const Side xs(plane.x0, plane.x1, done), ys(plane.y0, plane.y1, done);
    const int x = blockIdx.x % across * 32 + lane(), stride = plane.x1 - plane.x0;
    const int top = (blockIdx.x / across * (THREADS / 32) + warp()) * COLUMN_ROWS - ys.first % 2;
    if (x >= xs.len || top >= ys.len || ys.len == 0) return;
    from += plane.start + x, to += plane.start + x;
    T gain = 1;
    if (!REVERSIBLE<T> && done > 0) {
        if (Side(plane.y0, plane.y1, done - 1).len > 1) gain *= LOW_GAIN;
        if (Side(plane.x0, plane.x1, done - 1).len > 1) gain *= LOW_GAIN;
    }
    if (ys.len == 1) {
        *to = *from * gain * T(1 + ys.first % 2);
        return;
    }

    constexpr int COUNT = COLUMN_ROWS + 2 * STEPS<T> - 1;
    T values[COUNT];
    int y = ys.mirror(top - STEPS<T>), direction = ys.phase(top - STEPS<T>) < ys.len - 1 ? 1 : -1;
#pragma unroll
    for (int n = 0; n < COUNT; n++) {
        values[n] = from[y * stride] * gain;
        y += direction;
        if (y == 0 || y == ys.len - 1) direction = -direction;
    }
#pragma unroll
    for (int step = 0; step < STEPS<T>; step++) {
#pragma unroll
        for (int n = step + 1; n < COUNT - 1 - step; n += 2) {
            values[n] = lift(step, values[n], values[n - 1] + values[n + 1]);
        }
    }
#pragma unroll
    for (int n = 0; n < COLUMN_ROWS; n++) {
        if (ys.holds(top + n)) to[(top + n) * stride] = values[STEPS<T> + n];
    }
}

// A lane holds a low and a high sample of each of ROW_ROWS rows. The two lanes at each end of a warp are its margin.
template <class T>
void lift_row(const Plane plane, u32 done, u32 across, const T* __restrict__ from, T* __restrict__ to) {
    const Side xs(plane.x0, plane.x1, done), ys(plane.y0, plane.y1, done);
    const int left = blockIdx.x % across * ROW_COLUMNS - xs.first % 2, x = left + 2 * (int(lane()) - 2);
    const int top = (blockIdx.x / across * (THREADS / 32) + warp()) * ROW_ROWS, stride = plane.x1 - plane.x0;
    if (left >= xs.len || xs.len == 0 || top >= ys.len) return;
    from += plane.start, to += plane.start;
    const bool inner = lane() - 2 < ROW_COLUMNS / 2;
    const int low_at = xs.mirror(x), high_at = xs.mirror(x + 1);
    T lows[ROW_ROWS], highs[ROW_ROWS];
#pragma unroll
    for (int n = 0; n < ROW_ROWS; n++) {
        const T* row = from + min(top + n, ys.len - 1) * stride;
        lows[n] = row[low_at], highs[n] = row[high_at];
    }
#pragma unroll
    for (int n = 0; n < ROW_ROWS; n++) {
        T low = lows[n], high = highs[n];
        if (xs.len == 1) {
            high += high;
        } else {
#pragma unroll
            for (int step = 0; step < STEPS<T>; step += 2) {
                high = lift(step, high, low + __shfl_down_sync(WARP, low, 1));
                low = lift(step + 1, low, __shfl_up_sync(WARP, high, 1) + high);
            }
        }
        if (inner && top + n < ys.len) {
            T* row = to + ys.sorted(top + n) * stride;
            if (xs.holds(x)) row[xs.sorted(x)] = low;
            if (xs.holds(x + 1)) row[xs.sorted(x + 1)] = high;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) lift_columns(
    const __grid_constant__ Shape shape, const Plane* planes, u32 done, u32 across, const u32* from, u32* to) {
    if (shape.reversible) {
        lift_column(planes[blockIdx.y], done, across, picture_in<int>(shape, from), picture_in<int>(shape, to));
    } else {
        lift_column(planes[blockIdx.y], done, across, picture_in<float>(shape, from), picture_in<float>(shape, to));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) lift_rows(
    const __grid_constant__ Shape shape, const Plane* planes, u32 done, u32 across, const u32* from, u32* to) {
    if (shape.reversible) {
        lift_row(planes[blockIdx.y], done, across, picture_in<int>(shape, from), picture_in<int>(shape, to));
    } else {
        lift_row(planes[blockIdx.y], done, across, picture_in<float>(shape, from), picture_in<float>(shape, to));
    }
}
