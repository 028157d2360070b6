//! Every level that this processor has, against scalar decoding and plain `f64` arithmetic.
//!
//! As unit tests, these would compile all the kernels a second time.

use dwell_formats::Format;
use half::f16;

use dwell_kernels::cpu::*;
use dwell_kernels::layout::PAGE_TOKENS;
use dwell_kernels::scalar::Groups;

struct Random(u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    /// Spread evenly from -1 to 1.
    fn floats(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.next() as i32 as f32 / 2f32.powi(31)).collect()
    }

    /// Blocks of arbitrary bits, which reach codes and scales that no quantiser would choose.
    fn weights(&mut self, format: Format, rows: usize, columns: usize) -> Vec<u8> {
        match format.block_len() {
            1 => format.encode_rows(columns, &self.floats(rows * columns)),
            _ => (0..rows).flat_map(|_| tamed_row(format, columns, || self.next() as u8)).collect(),
        }
    }
}

/// A row of any bytes, but that its floats are finite and within a few powers of two, so that every block shows in a sum.
fn tamed_row(format: Format, columns: usize, byte: impl FnMut() -> u8) -> Vec<u8> {
    let mut row = Vec::from_iter(std::iter::repeat_with(byte).take(format.row_bytes(columns).unwrap()));
    let each = if format.header_bytes() > 0 { row.len() } else { format.block_bytes() };
    row.chunks_mut(each).for_each(|scaled| tame(format, scaled));
    row
}

fn tame(format: Format, block: &mut [u8]) {
    let halves: &[usize] = match format {
        Format::MXFP4 => return block[0] = 120 + block[0] % 8,
        Format::MXFP8 => return block[0] = 110 + block[0] % 8,
        Format::Q4_1 | Format::Q5_1 | Format::Q4K | Format::Q5K | Format::UINT4G32 => &[0, 2],
        Format::Q2K => &[80, 82],
        Format::Q3K => &[108],
        Format::Q6K => &[208],
        Format::IQ1M => &[54],
        _ => &[0],
    };
    halves.iter().for_each(|at| block[at + 1] &= 0x8f);
}

/// The products of a strip with the picked rows of `inputs`.
fn products(level: Level, strip: Strip<'_>, inputs: &[f32], picks: &[u32]) -> Vec<Sums> {
    let stride = Activations::stride(strip.columns());
    let pad = |row: &[f32]| [row, &vec![f32::NAN; stride - row.len()]].concat();
    let floats: Vec<f32> = inputs.chunks(strip.columns()).flat_map(pad).collect();
    let mut blocks = vec![Quantized::default(); Quantized::row_len(inputs.len())];
    if strip.columns().is_multiple_of(Quantized::LEN) {
        let rows = inputs.chunks(strip.columns()).zip(blocks.chunks_mut(Quantized::row_len(strip.columns())));
        rows.for_each(|(row, blocks)| quantize(level, row, blocks));
    }
    let mut sums = vec![[f32::NAN; STRIP_ROWS]; picks.len()];
    let inputs = Activations { floats: &floats, blocks: &blocks };
    multiply(level, strip, None, inputs, picks, &mut sums, &mut Workspace::new(0));
    sums
}

fn assert_products(format: Format, bytes: &[u8], rows: usize, inputs: &[f32], picks: &[u32]) {
    let columns = (bytes.len() / rows - format.header_bytes()) / format.block_bytes() * format.block_len();
    let weights = format.decode_rows(columns, bytes);
    for level in Level::available() {
        let sums = products(level, Matrix::new(format, columns, bytes).strip(0..rows), inputs, picks);
        for (sums, &pick) in sums.iter().zip(picks) {
            for (row, weights) in weights.chunks(columns).enumerate() {
                let terms = weights.iter().zip(&inputs[pick as usize * columns..]).map(|(&a, &b)| a as f64 * b as f64);
                let (expected, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                assert!(
                    (sums[row] as f64 - expected).abs() <= 2e-5 * size + 1e-12,
                    "{} {format} {rows}x{columns} by {}, row {row}: {} for {expected}",
                    level.name(),
                    picks.len(),
                    sums[row],
                );
            }
        }
    }
}

#[test]
fn products_equal_those_of_decoded_weights_at_ragged_sizes() {
    let mut random = Random(1);
    for format in Format::WEIGHTS {
        let widths = match format.block_len() {
            1 => [3, 70, 549],
            32 => [32, 96, 1056],
            64 => [64, 192, 1088],
            128 => [128, 384, 1152],
            _ => [256, 512, 1280],
        };
        for (columns, rows) in widths.into_iter().flat_map(|columns| [1, 7, 16, 21, 32].map(|rows| (columns, rows))) {
            let bytes = random.weights(format, rows, columns);
            // Inputs that eight bits hold exactly, so that the tolerance can be that of float sums.
            let mut inputs: Vec<f32> = random.floats(9 * columns).iter().map(|x| (x * 127.0).round()).collect();
            for block in inputs.chunks_exact_mut(Quantized::LEN) {
                block[random.next() as usize % Quantized::LEN] = -127.0;
                let scale = 0.5f32.powi(random.next() as i32 & 3);
                block.iter_mut().for_each(|input| *input *= scale);
            }
            for count in [1, 2, 3, 4, 11, 23] {
                let picks: Vec<u32> = (0..count).map(|_| random.next() % 9).collect();
                assert_products(format, &bytes, rows, &inputs, &picks);
            }
        }
    }
}

#[test]
fn the_largest_codes_and_inputs_do_not_overflow_a_partial_sum() {
    for format in Format::WEIGHTS.into_iter().filter(|format| format.block_len() > 1) {
        for (fill, input) in [(0xff, 1.0), (0xff, -1.0), (0x80, 1.0), (0x80, -1.0), (0x7f, 1.0), (0x77, 1.0)] {
            let bytes = tamed_row(format, 256, || fill);
            assert_products(format, &bytes, 1, &[input; 256], &[0]);
            assert_products(format, &bytes, 1, &[input; 256], &[0; 7]);
        }
        // No one byte gives the highest point of a grid with no sign set.
        let mut bytes = vec![0; format.row_bytes(256).unwrap()];
        format.encode(&[0.75; 256], &mut bytes);
        assert_products(format, &bytes, 1, &[1.0; 256], &[0]);
    }
}

#[test]
fn a_quantised_product_has_the_same_bits_alone_and_in_a_batch() {
    let mut random = Random(2);
    for format in Format::WEIGHTS.into_iter().filter(|format| format.has_integer_codes()) {
        let (bytes, mut inputs) = (random.weights(format, 32, 768), random.floats(7 * 768));
        inputs.iter_mut().step_by(211).for_each(|input| *input *= 50.0);
        let strip = Matrix::new(format, 768, &bytes).strip(0..32);
        for level in Level::available() {
            let alone: Vec<Sums> = (0..7).flat_map(|row| products(level, strip, &inputs, &[row])).collect();
            assert_eq!(alone, products(level, strip, &inputs, &[0, 1, 2, 3, 4, 5, 6]), "{} {format}", level.name());
        }
    }
}

#[test]
fn an_outlier_does_not_round_its_neighbours_away() {
    // Eight bits on the outlier's scale would make every 1 in its block a 0.
    let mut random = Random(3);
    let mut inputs: Vec<f32> = random.floats(2 * 1280).iter().map(|input| input.signum()).collect();
    for at in [0, 40, 511, 512, 1100, 1279, 1280 + 700] {
        inputs[at] = 508.0;
    }
    for format in Format::WEIGHTS {
        let bytes = random.weights(format, 19, 1280);
        assert_products(format, &bytes, 19, &inputs, &[0]);
        assert_products(format, &bytes, 19, &inputs, &[0, 1, 1, 0, 1]);
    }
}

#[test]
fn a_row_of_zeros_gives_zeros() {
    assert_products(Format::Q4K, &Random(6).weights(Format::Q4K, 1, 256), 1, &[0.0; 256], &[0]);
}

#[test]
fn each_run_is_normalised_on_its_own() {
    let mut random = Random(4);
    let (row, gains) = (random.floats(3 * 37), random.floats(37));
    for level in Level::available() {
        let mut normed = vec![0.0; row.len()];
        normalize(level, &row, &gains, 0.25, &mut normed);
        for (at, actual) in normed.iter().enumerate() {
            let mean = row[at / 37 * 37..][..37].iter().map(|x| x * x).sum::<f32>() / 37.0;
            assert!((actual - row[at] * gains[at % 37] / (mean + 0.25).sqrt()).abs() < 1e-5, "{}", level.name());
        }
    }
}

#[test]
fn silu_is_accurate_far_into_both_tails() {
    let inputs: Vec<Sums> =
        (0..100).map(|row| std::array::from_fn(|at| (row * 32 + at) as f32 / 8.0 - 200.0)).collect();
    for level in Level::available() {
        let mut gates = inputs.clone();
        gate(level, &mut gates, &[[-2.0; STRIP_ROWS]; 100]);
        for (&actual, &input) in gates.as_flattened().iter().zip(inputs.as_flattened()) {
            let expected = -2.0 * input as f64 / (1.0 + (-input as f64).exp());
            assert!((actual as f64 - expected).abs() <= 1e-6 * expected.abs() + 1e-30, "{} {input}", level.name());
        }
    }
}

#[test]
fn experts_fall_by_logit_and_rise_by_index_among_equals() {
    let logits = [1.0f32, 4.0, 2.0, 8.0, 2.0, 4.0, 2.0].map(f32::ln);
    let (mut experts, mut shares) = ([0; 4], [0.0; 4]);
    for (normalize, total) in [(true, 18.0), (false, 23.0)] {
        choose_experts(&logits, Groups::ONE, normalize, &mut experts, &mut shares);
        assert_eq!(experts, [3, 1, 5, 2]);
        assert!(shares.iter().zip([8.0, 4.0, 4.0, 2.0]).all(|(share, weight)| (share - weight / total).abs() < 1e-6));
    }
    choose_experts(&[f32::NAN; 6], Groups { count: 2, top: 1 }, true, &mut experts, &mut shares);
    assert!((0..4).all(|slot| experts[slot] < 6 && !experts[..slot].contains(&experts[slot])));
}

#[test]
fn attention_is_a_causal_softmax_whole_or_split() {
    let mut random = Random(5);
    for (head_dim, group, rows, position) in [(64, 2, 1, 0), (6, 1, 7, 60), (80, 3, 5, 126), (128, 8, 1, 200)] {
        let (layout, count, len) = (HeadLayout::new(head_dim, head_dim), group * rows, position + rows);
        let mut rounded = || -> Vec<f32> {
            random.floats(len * head_dim).iter().map(|&value| f16::from_f32(value).to_f32()).collect()
        };
        let (keys, values) = (rounded(), rounded());
        let queries: Vec<f32> = random.floats(count * head_dim).iter().map(|query| query * 3.0).collect();
        // What an earlier sequence left in a page must not show.
        let mut pages = vec![vec![f16::NAN; layout.page_len()]; len.div_ceil(PAGE_TOKENS)];
        for (at, (key, value)) in keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
            layout.store(&mut pages[at / PAGE_TOKENS], at % PAGE_TOKENS, key, value);
        }
        let expected = |query: usize| -> Vec<f64> {
            let score = |key: &[f32]| key.iter().zip(&queries[query * head_dim..]).map(|(a, b)| a * b).sum::<f32>();
            let keys = keys.chunks(head_dim).take(position + query / group + 1);
            let weights: Vec<f64> = keys.map(|key| (score(key) as f64).exp()).collect();
            let mix = |at| weights.iter().zip(values.chunks(head_dim)).map(|(w, v)| w * v[at] as f64).sum::<f64>();
            (0..head_dim).map(|at| mix(at) / weights.iter().sum::<f64>()).collect()
        };
        let causal = |row: usize, page: usize| {
            (0..PAGE_TOKENS).filter(|slot| page * PAGE_TOKENS + slot <= position + row).map(|slot| 1 << slot).sum()
        };
        for level in Level::available() {
            let mut attention = Attention::new(count, head_dim);
            let mut partials = vec![vec![0.0; pages.len() * layout.partial_len()]; count];
            for page in 0..pages.len() {
                attention.begin(layout, count).copy_from_slice(&queries);
                attention.attend(level, group, page..page + 1, |index| &pages[index], causal, |_, _, _| ());
                for (query, partials) in partials.iter_mut().enumerate() {
                    attention.save(query, &mut partials[page * layout.partial_len()..][..layout.partial_len()]);
                }
            }
            attention.begin(layout, count).copy_from_slice(&queries);
            attention.attend(level, group, 0..pages.len(), |index| &pages[index], causal, |_, _, _| ());
            for (query, partials) in partials.iter().enumerate() {
                let (mut whole, mut split) = (vec![0.0; head_dim], vec![0.0; head_dim]);
                attention.finish(query, &mut whole);
                merge(partials, &mut split);
                for (&actual, expected) in whole.iter().chain(&split).zip(expected(query).iter().cycle()) {
                    assert!((actual as f64 - expected).abs() < 1e-4, "{} {head_dim}: query {query}", level.name());
                }
            }
        }
    }
}

#[test]
fn a_cap_lowers_the_level_and_an_unknown_one_is_refused() {
    assert_eq!(Level::at_most("portable").unwrap().name(), "portable");
    assert_ne!(Level::at_most("AVX2").unwrap().name(), "avx512");
    assert!(["portable", "dotprod"].contains(&Level::at_most("dotprod").unwrap().name()));
    assert_eq!(Level::at_most("avx512").ok(), Level::available().last());
    assert!(Level::at_most("sse9").unwrap_err().to_string().contains("portable, dotprod, i8mm, avx2, avx512"));
}
