//! Repeats one product, for `tools/count_instructions.sh`: `repeat_product FORMAT INPUT_ROWS TIMES`.
//!
//! Prints the weights times input rows in each. All are zeros, which take the same instructions as any other values
//! without outliers.

use std::error::Error;
use std::hint::black_box;

use dwell_formats::Format;
use dwell_kernels::cpu::{Activations, Level, Matrix, Quantized, STRIP_ROWS, Workspace, multiply};

const COLUMNS: usize = 1024;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, format, height, times] = &arguments[..] else { return Err("expected FORMAT INPUT_ROWS TIMES".into()) };
    let format = Format::from_name(format).ok_or("unknown format")?;
    let (level, height) = (Level::detect()?, height.parse()?);

    let bytes = vec![0; format.array_bytes(&[STRIP_ROWS, COLUMNS]).ok_or("a row is not whole blocks")?];
    let strip = Matrix::new(format, COLUMNS, &bytes).strip(0..STRIP_ROWS);
    let floats = vec![0.0; height * Activations::stride(COLUMNS)];
    let blocks = vec![Quantized::default(); height * Quantized::row_len(COLUMNS)];
    let (picks, mut sums) = (Vec::from_iter(0..height as u32), vec![[0.0; STRIP_ROWS]; height]);
    let (inputs, mut workspace) = (Activations { floats: &floats, blocks: &blocks }, Workspace::new(0));
    for _ in 0..times.parse::<u32>()? {
        multiply(level, strip, Some(strip), inputs, &picks, black_box(&mut sums), &mut workspace);
    }
    println!("{}", STRIP_ROWS * COLUMNS * height);
    Ok(())
}
