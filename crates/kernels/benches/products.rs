//! The arithmetic of each block format's product on one thread, in billions of weights times rows a second.
//!
//! `DWELL_SIMD=avx2 cargo bench -p dwell-kernels` prints the figures of `docs/reference/formats.md`. If `GGML_CPU` is
//! the path of llama.cpp's `libggml-cpu`, its `vec_dot` is timed too, by turns.

use std::ffi::c_int;
use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use dwell_formats::Format;
use dwell_kernels::cpu::{Activations, Level, Matrix, Quantized, STRIP_ROWS, Workspace, multiply, quantize};
use dwell_sys::library::Library;

/// Small enough to stay in the cache.
const ROWS: usize = 256;
const COLUMNS: usize = 2048;
/// The rows of activations in a part of a prompt.
const HEIGHT: usize = 32;
const RUNS: usize = 300;

/// The start of ggml's `ggml_type_traits_cpu`.
#[repr(C)]
struct Traits {
    from_float: Option<unsafe extern "C" fn(*const f32, *mut f32, i64)>,
    vec_dot: unsafe extern "C" fn(c_int, *mut f32, usize, *const u8, usize, *const f32, usize, c_int),
    vec_dot_type: u32,
}

/// llama.cpp's product of a matrix with one row, if it has the format.
fn peer<'a>(library: &Library, format: Format, bytes: &'a [u8], row: &[f32]) -> Option<impl Fn() + use<'a>> {
    // GGUF has FP8 and NVFP4 without the rows' headers.
    let number = u32::from(format.gguf_type() as u16);
    if number > 64 {
        return None;
    }
    let mut input = vec![0.0; COLUMNS];
    // SAFETY: these are the signatures in ggml-cpu.h, and no type takes more room than floats do.
    let vec_dot = unsafe {
        library.function::<unsafe extern "C" fn()>("ggml_cpu_init")?();
        let traits = library.function::<unsafe extern "C" fn(u32) -> &'static Traits>("ggml_get_type_traits_cpu")?;
        traits(traits(number).vec_dot_type).from_float?(row.as_ptr(), input.as_mut_ptr(), COLUMNS as i64);
        traits(number).vec_dot
    };
    Some(move || {
        for row in bytes.chunks(bytes.len() / ROWS) {
            // SAFETY: both rows have so many numbers, in the types that the function takes.
            unsafe {
                vec_dot(COLUMNS as c_int, &mut 0.0, 0, row[format.header_bytes()..].as_ptr(), 0, input.as_ptr(), 0, 1)
            }
        }
    })
}

fn rate(rows: usize, product: impl FnOnce()) -> f64 {
    let started = Instant::now();
    product();
    (ROWS * COLUMNS * rows) as f64 / started.elapsed().as_secs_f64() / 1e9
}

fn main() -> Result<(), String> {
    let level = Level::detect().map_err(|error| error.to_string())?;
    let library = std::env::var_os("GGML_CPU").map(|path| Library::open(Path::new(&path))).transpose()?;
    let noise = |index: usize| (((index * index).wrapping_mul(2_654_435_761) >> 13) % 1000) as f32 / 500.0 - 1.0;
    let values: Vec<f32> = (0..ROWS * COLUMNS).map(noise).collect();
    let mut blocks = vec![Quantized::default(); HEIGHT * Quantized::row_len(COLUMNS)];
    for (row, blocks) in values.chunks(COLUMNS).zip(blocks.chunks_mut(Quantized::row_len(COLUMNS))) {
        quantize(level, row, blocks);
    }
    let floats: Vec<f32> = (0..HEIGHT * Activations::stride(COLUMNS)).map(noise).collect();
    let (inputs, mut workspace) = (Activations { floats: &floats, blocks: &blocks }, Workspace::new(0));
    let (picks, mut sums) = (Vec::from_iter(0..HEIGHT as u32), [[0.0; STRIP_ROWS]; HEIGHT]);

    println!("{:10} {:>7} {:>9} {:>7}", level.name(), "1 row", "llama.cpp", "32 rows");
    for format in Format::WEIGHTS.into_iter().filter(|format| format.block_len() > 1) {
        let bytes = format.encode_rows(COLUMNS, &values);
        let matrix = Matrix::new(format, COLUMNS, &bytes);
        let peer = library.as_ref().and_then(|library| peer(library, format, &bytes, &values));
        let mut own = |height: usize| {
            rate(height, || {
                for first in (0..ROWS).step_by(STRIP_ROWS) {
                    let strip = matrix.strip(first..first + STRIP_ROWS);
                    multiply(level, strip, None, inputs, &picks[..height], black_box(&mut sums), &mut workspace);
                }
            })
        };
        let (mut one, mut theirs) = (0.0, f64::NAN);
        for _ in 0..RUNS {
            one = own(1).max(one);
            theirs = peer.as_ref().map_or(theirs, |peer| rate(1, peer).max(theirs));
        }
        let many = (0..RUNS / 10).map(|_| own(HEIGHT)).fold(0.0, f64::max);
        println!(
            "{format:10} {one:7.1} {:>9} {many:7.1}",
            if peer.is_some() { format!("{theirs:.1}") } else { "".into() }
        );
    }
    Ok(())
}
