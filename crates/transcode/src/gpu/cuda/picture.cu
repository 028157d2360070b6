// Turning, upsampling and colour, as in `transform/picture.rs`: the JPEG's components to the output's planes.
//
// `blockIdx.y` is a set of `shape.group` planes that share a rectangle, and `blockIdx.x` a cell of that. A thread takes
// a few pixels of one column.

template <class T> T blend(T near, T far) { return (near + near) + (near + far); }

inline int divide(int value, int bias, int shift) { return (value + bias) >> shift; }
inline float divide(float value, int, int shift) { return value * (1.0f / (1 << shift)); }

// The other sample that position `at` of the doubled grid lies beside.
inline u32 further(u32 at, u32 size) { return at % 2 ? min(at / 2 + 1, size - 1) : max(at / 2, 1u) - 1; }

template <class T> T upsample(const Grid& grid, const T* samples, u32 x, u32 y) {
    const auto at = [&](u32 x, u32 y) { return samples[grid.start + 8 * grid.across * y + x]; };
    const auto down = [&](u32 x) { return blend(at(x, y / 2), at(x, further(y, grid.size[1]))); };
    switch (grid.filter) {
        case FILTER_NONE: return at(x, y);
        case FILTER_DOWN: return divide(down(x), 1 + y % 2, 2);
        case FILTER_ACROSS: return divide(blend(at(x / 2, y), at(further(x, grid.size[0]), y)), 1 + x % 2, 2);
        case FILTER_BOTH: return divide(blend(down(x / 2), down(further(x, grid.size[0]))), 8 - x % 2, 4);
        default: return at(x * grid.sampling[0] / grid.read_sampling[0], y * grid.sampling[1] / grid.read_sampling[1]);
    }
}

inline void transform_color(const Shape& shape, int (&pixel)[4]) {
    int red = pixel[0], green = pixel[1], blue = pixel[2];
    if (shape.holds_luma) {
        const int y = pixel[0], cb = pixel[1], cr = pixel[2], half = 1 << 15, end = 1 << (shape.precision - 1);
        red = clamp(y + ((half + cr * 91881) >> 16), -end, end - 1);
        green = clamp(y + ((half - cb * 22554 - cr * 46802) >> 16), -end, end - 1);
        blue = clamp(y + ((half + cb * 116130) >> 16), -end, end - 1);
    }
    pixel[0] = (red + 2 * green + blue) >> 2, pixel[1] = blue - green, pixel[2] = red - green;
}

inline void transform_color(const Shape& shape, float (&pixel)[4]) {
    constexpr float RED = 0.299f, BLUE = 0.114f, GREEN = 1.0f - RED - BLUE;
    if (shape.holds_luma) return;
    const float red = pixel[0], blue = pixel[2], luma = red * RED + pixel[1] * GREEN + blue * BLUE;
    pixel[0] = luma;
    pixel[1] = (blue - luma) * (0.5f / (1.0f - BLUE));
    pixel[2] = (red - luma) * (0.5f / (1.0f - RED));
}

template <class T>
void compose_cell(const Shape& shape, const Plane* planes, u32 across, const T* __restrict__ from, T* __restrict__ to) {
    const Plane plane = planes[blockIdx.y * shape.group];
    const Grid* grids = shape.grids + blockIdx.y * shape.group % shape.components;
    const u32 width = plane.x1 - plane.x0, height = plane.y1 - plane.y0, column = blockIdx.x % across * 32 + lane();
    const u32 top = (blockIdx.x / across * (THREADS / 32) + warp()) * COMPOSE_ROWS;
    if (column >= width) return;
    for (u32 row = top; row < min(top + COMPOSE_ROWS, height); row++) {
        u32 x = shape.transpose ? plane.y0 + row : plane.x0 + column;
        u32 y = shape.transpose ? plane.x0 + column : plane.y0 + row;
        if (shape.mirror[0]) x = grids->read_size[0] - 1 - x;
        if (shape.mirror[1]) y = grids->read_size[1] - 1 - y;
        T pixel[4] = {};
#pragma unroll
        for (u32 n = 0; n < 4; n++) {
            if (n >= shape.group) break;
            pixel[n] = upsample(grids[n], from, x, y);
            if (grids[n].inverts) pixel[n] = T(-1) - pixel[n];
        }
        if (shape.color_transform) transform_color(shape, pixel);
#pragma unroll
        for (u32 n = 0; n < 4; n++) {
            if (n < shape.group) to[plane.start + (n * height + row) * width + column] = pixel[n];
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) compose(
    const __grid_constant__ Shape shape, const Plane* planes, u32 across, const u32* from, u32* to) {
    if (shape.reversible) {
        compose_cell(shape, planes, across, picture_in<int>(shape, from), picture_in<int>(shape, to));
    } else {
        compose_cell(shape, planes, across, picture_in<float>(shape, from), picture_in<float>(shape, to));
    }
}
