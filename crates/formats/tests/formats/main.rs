//! The formats against the `gguf` Python package (decoding) and llama.cpp (the error of quantising).

use dwell_formats::Format;

/// The length of a row.
const COLUMNS: usize = 256;

fn encode(format: Format, values: &[f32]) -> Vec<u8> {
    let encode_row = |row: &[f32]| {
        // Not zeroed, to show up an encoder that leaves bits as it found them.
        let mut bytes = vec![0xa5; format.row_bytes(row.len()).unwrap()];
        format.encode(row, &mut bytes);
        bytes
    };
    values.chunks(COLUMNS).flat_map(encode_row).collect()
}

fn decode(format: Format, bytes: &[u8]) -> Vec<f32> {
    let decode_row = |row: &[u8]| {
        let mut values =
            vec![f32::NAN; (row.len() - format.header_bytes()) / format.block_bytes() * format.block_len()];
        format.decode(row, &mut values);
        values
    };
    bytes.chunks(format.row_bytes(COLUMNS).unwrap()).flat_map(decode_row).collect()
}

/// The root mean square of the error of a round trip, over that of the values.
fn relative_error(format: Format, values: &[f32]) -> f64 {
    let back = decode(format, &encode(format, values));
    let error: f64 = values.iter().zip(back).map(|(&value, back)| f64::from(value - back).powi(2)).sum();
    (error / values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt()
}

/// 65,536 numbers in a bell curve, each passed through `shape`, at the size of real weights.
fn weights(shape: fn(f32) -> f32) -> Vec<f32> {
    let mut state = 1u32;
    let mut uniform = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 16) as f32 / 65536.0 - 0.5
    };
    (0..65536).map(|_| shape(uniform() + uniform() + uniform() + uniform()) / 32.0).collect()
}

#[test]
fn decoding_equals_the_gguf_package_bit_for_bit() {
    let unhex = |hex: &str| -> Vec<u8> {
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
    };
    let mut seen = Vec::new();
    for line in include_str!("vectors.txt").lines().filter(|line| !line.starts_with('#')) {
        let fields: Vec<_> = line.split(' ').collect();
        let format = Format::from_name(fields[0]).unwrap();
        let decoded: Vec<_> = decode(format, &unhex(fields[1])).into_iter().flat_map(f32::to_le_bytes).collect();
        assert!(decoded == unhex(fields[2]), "{format}");

        let states = std::iter::successors(Some(1u64), |state| Some(state.wrapping_mul(6_364_136_223_846_793_005)));
        let bytes: Vec<_> = states.skip(1).take(1024 * format.block_bytes()).map(|state| (state >> 56) as u8).collect();
        let bits = decode(format, &bytes).into_iter().map(|value| if value.is_nan() { 0 } else { value.to_bits() });
        let digest = bits.fold(0u64, |digest, bits| digest.wrapping_mul(1_000_003).wrapping_add(bits.into()));
        assert_eq!(digest.to_string(), fields[3], "{format}");
        seen.push(format);
    }
    // `dwell-model` checks Dwell's own formats, from the files that they are made of.
    seen.extend(Format::WEIGHTS.into_iter().filter(|format| format.gguf_type() > 65_535));
    assert_eq!(seen, Format::WEIGHTS);
}

#[test]
fn every_half_decodes_as_the_half_crate_has_it() {
    let bytes: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for (bits, value) in (0..=u16::MAX).zip(decode(Format::F16, &bytes)) {
        let expected = half::f16::from_bits(bits).to_f32();
        assert!(value.to_bits() == expected.to_bits() || value.is_nan() && expected.is_nan(), "{bits:#x}");
    }
}

/// The figures are from `quantize_row_*_ref` of llama.cpp f5e6915c2 on the same numbers, decoded by `gguf`.
#[test]
fn quantising_loses_no_more_than_llama_cpp() {
    let (bell, heavy_tailed) = (weights(|x| x), weights(|x| x * x.abs()));
    for (format, on_bell, on_heavy_tailed) in [
        (Format::Q4_0, 0.08144, 0.10588),
        (Format::Q8_0, 0.00508, 0.00712),
        (Format::Q4K, 0.06872, 0.08857),
        (Format::Q5K, 0.03471, 0.04560),
        (Format::Q6K, 0.01707, 0.02254),
    ] {
        for (values, peer) in [(&bell, on_bell), (&heavy_tailed, on_heavy_tailed)] {
            let error = relative_error(format, values);
            assert!(error < peer * 1.005, "{format}: {error} against {peer}");
        }
    }
}

/// No code of `b` bits a number can keep the error on a normal distribution under `2^-b`.
#[test]
fn every_block_format_rounds_to_within_two_bits_of_the_best_possible() {
    for format in Format::WEIGHTS.into_iter().filter(|format| format.has_integer_codes()) {
        let bits = 8.0 * format.block_bytes() as f64 / format.block_len() as f64;
        let error = relative_error(format, &weights(|x| x));
        // The cap keeps the smallest formats from passing with zeros. Plain rounding to IQ1_S loses 0.54.
        assert!(error < (2.0 - bits).exp2().min(if bits < 2.0 { 0.6 } else { 0.5 }), "{format}: {error}");
    }
}

#[test]
fn fp8_keeps_every_e4m3_float() {
    let magnitude =
        |code: i32| if code < 8 { code as f32 / 512.0 } else { (8 + code % 8) as f32 * 2f32.powi(code / 8 - 10) };
    for code in 0..127 {
        let values: Vec<f32> = [448.0, magnitude(code), -magnitude(code), 0.0].repeat(8);
        let bytes = encode(Format::FP8, &values);
        assert_eq!((bytes[3], bytes[4]), (code as u8, code as u8 | 128));
        assert_eq!(decode(Format::FP8, &bytes), values);
    }
}

#[test]
fn mxfp4_keeps_the_numbers_that_it_can_hold() {
    for magnitudes in [&[0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][..], &[0.5, 1.5, 3.0], &[0.5]] {
        let values: Vec<f32> = (0..32).map(|i| magnitudes[i % magnitudes.len()] / [64.0, -64.0][i / 5 % 2]).collect();
        assert_eq!(decode(Format::MXFP4, &encode(Format::MXFP4, &values)), values);
    }
}

#[test]
fn elements_round_to_nearest_with_ties_to_even() {
    assert_eq!(encode(Format::F32, &[-2.0]), [0, 0, 0, 0xc0]);
    assert_eq!(encode(Format::F16, &[1.0 + 1.0 / 2048.0, 1.0 + 3.0 / 2048.0]), [0, 0x3c, 2, 0x3c]);
    assert_eq!(encode(Format::BF16, &[1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0]), [0x80, 0x3f, 0x82, 0x3f]);
    assert_eq!(decode(Format::I32, &encode(Format::I32, &[-1.5, 2.5, 70000.0])), [-2.0, 2.0, 70000.0]);
}

#[test]
fn awkward_blocks_survive_a_round_trip() {
    let block = |value: fn(usize) -> f32| (0..256).map(value).collect::<Vec<_>>();
    let cases = [
        ("a positive constant", block(|_| 0.37)),
        ("a negative constant", block(|_| -0.37)),
        ("far above zero", block(|i| 5.0 + (i % 7) as f32 / 10.0)),
        ("far below zero", block(|i| -5.0 - (i % 7) as f32 / 10.0)),
        ("one spike", block(|i| if i == 77 { -3.0 } else { 0.0 })),
        ("tiny", weights(|x| x / 1000.0)),
        ("huge", weights(|x| x * 1e5)),
    ];
    for format in Format::WEIGHTS {
        assert_eq!(decode(format, &encode(format, &[0.0; 256])), [0.0; 256], "{format}");
    }
    for format in Format::TARGETS {
        for (name, values) in &cases {
            let error = relative_error(format, values);
            assert!(error < 0.1, "{format}, {name}: {error}");
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_only_its_own_block_or_row() {
    let clean = &weights(|x| x)[..512];
    for format in Format::WEIGHTS {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX] {
            let mut values = clean.to_vec();
            values[3] = bad;
            let rest = format.row_bytes(256).unwrap()..;
            assert_eq!(encode(format, &values)[rest.clone()], encode(format, clean)[rest], "{format}");
        }
    }
}

#[test]
fn a_row_is_whole_blocks_of_a_size_that_fits() {
    assert_eq!(Format::Q4K.row_bytes(1024), Some(576));
    assert_eq!(Format::Q4K.row_bytes(576), None);
    assert_eq!(Format::NVFP4.array_bytes(&[3, 5, 128]), Some(15 * (2 + 72)));
    assert_eq!(Format::F32.row_bytes(usize::MAX / 2), None);
}

#[test]
fn names_and_type_numbers_are_those_of_gguf() {
    let known: Vec<_> = (0..64).filter_map(|n| Some(format!("{n}={}", Format::from_gguf_type(n)?))).collect();
    let expected = "0=F32 1=F16 2=Q4_0 3=Q4_1 6=Q5_0 7=Q5_1 8=Q8_0 10=Q2_K 11=Q3_K 12=Q4_K 13=Q5_K 14=Q6_K 16=IQ2_XXS \
                    17=IQ2_XS 18=IQ3_XXS 19=IQ1_S 20=IQ4_NL 21=IQ3_S 22=IQ2_S 23=IQ4_XS 26=I32 29=IQ1_M 30=BF16 \
                    39=MXFP4";
    assert_eq!(known.join(" "), expected);
    assert_eq!(Format::from_name("q4_k"), Some(Format::Q4K));
}

#[test]
#[should_panic(expected = "32 numbers of Q8_0 do not take 33 bytes")]
fn slices_that_do_not_match_are_refused() {
    Format::Q8_0.decode(&[0; 33], &mut [0.0; 32]);
}
