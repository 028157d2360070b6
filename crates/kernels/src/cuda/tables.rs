//! The tables of the formats that look their codes up, as CUDA text for `cu/lut_quants.cuh`.

use dwell_formats::{Grid, IQ4_VALUES};

/// A struct for the table of IQ4, and for each grid. A grid's points reach only the cubins that use them.
pub(super) fn declarations() -> String {
    let grids = [
        ("Iq2XxsGrid", Grid::IQ2_XXS),
        ("Iq2XsGrid", Grid::IQ2_XS),
        ("Iq2SGrid", Grid::IQ2_S),
        ("Iq3XxsGrid", Grid::IQ3_XXS),
        ("Iq3SGrid", Grid::IQ3_S),
    ];
    let table = format!("struct Iq4Table {{\n{}}};\n", codes(IQ4_VALUES));
    let grids = grids.map(|(name, points)| grid(name, points, |level| [level, -level]));
    // In eighths.
    table + &grids.concat() + &grid("Iq1Grid", Grid::IQ1, |level| [8 * level + 1, 8 * level - 1])
}

/// Sixteen values as unsigned bytes, eight to a constant, and the code of zero.
fn codes(values: [i8; 16]) -> String {
    let bias = values.into_iter().fold(0, i8::min).unsigned_abs();
    let codes = u128::from_le_bytes(values.map(|value| bias.wrapping_add_signed(value)));
    let (low, high) = (codes as u64, (codes >> 64) as u64);
    format!("  static constexpr u32 BIAS = {bias};\n  static constexpr u64 LOW = {low:#x}, HIGH = {high:#x};\n")
}

/// Its table has what each level stands for with a plus sign in `LOW`, and with a minus sign in `HIGH`.
fn grid(name: &str, Grid { dims, levels, points }: Grid, signed: fn(i8) -> [i8; 2]) -> String {
    let values = std::array::from_fn(|at| levels.get(at % 8).map_or(0, |&level| signed(level)[at / 8]));
    format!(
        "struct {name} {{\n{}  static constexpr int DIMS = {dims};\n  static __device__ u32 point(u32 index) {{\n    \
         static const u{} points[] = {{{}}};\n    return __ldg(points + index);\n  }}\n}};\n",
        codes(values),
        4 * dims,
        points.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
    )
}
