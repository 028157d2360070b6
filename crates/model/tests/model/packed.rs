//! Weights whose scales lie apart, against what each format's own library unpacks. See make_packed.py.

use dwell_formats::Format;
use dwell_model::{Checkpoint, Tensor};
use serde_json::{Map, Value, json};

use crate::{assert_error, llama, safetensors_file, write};

const FILE: &[u8] = include_bytes!("packed.safetensors");

/// Rounding a scale to F16, with room for the rounding of `f32` products.
const F16_SCALE: f32 = 1.001 / 2048.0;
/// Rounding an offset to F16. It is at most twice the largest weight of these blocks.
const F16_OFFSET: f32 = 2.0 / 2048.0;
/// compressed-tensors rounds what it unpacks to BF16.
const BF16_RESULT: f32 = 1.0 / 256.0 + F16_SCALE;

/// Each weight, what it is called and made into, and its error as a share of the largest of each 32 numbers.
const CASES: [(&str, &str, Format, f32); 29] = [
    ("fp8_tensor", "FP8", Format::FP8, F16_SCALE),
    ("fp8_rows", "FP8", Format::FP8, 0.0),
    ("fp8_blocks", "FP8", Format::FP8G128, 0.0),
    ("fp8_ragged", "FP8", Format::FP8G32, F16_SCALE),
    ("fp8_stack", "FP8", Format::FP8G32, F16_SCALE),
    ("deepseek_fp8", "FP8", Format::FP8G128, 0.0),
    ("deepseek_fp4", "MXFP4", Format::MXFP4, 0.0),
    ("mxfp8", "MXFP8", Format::MXFP8, 0.0),
    ("mxfp8_modelopt", "MXFP8", Format::MXFP8, 0.0),
    ("mxfp8_inkling", "MXFP8", Format::MXFP8, 0.0),
    ("mxfp4", "MXFP4", Format::MXFP4, 0.0),
    ("nvfp4", "NVFP4", Format::NVFP4, BF16_RESULT),
    ("nvfp4_modelopt", "NVFP4", Format::NVFP4, F16_SCALE),
    ("nvfp4_inkling", "NVFP4", Format::NVFP4, F16_SCALE),
    ("int4_symmetric", "INT4", Format::Q4_0, 0.0),
    ("int4_symmetric_64", "INT4", Format::INT4G64, 0.0),
    ("int4_symmetric_128", "INT4", Format::INT4G128, 0.0),
    ("int4_symmetric_rows", "INT4", Format::UINT4, 0.0),
    ("int4", "INT4", Format::UINT4G64, 0.0),
    ("int4_128", "INT4", Format::UINT4G128, 0.0),
    ("int4_rows", "INT4", Format::UINT4, 0.0),
    ("int4_odd", "INT4", Format::Q4_1, F16_OFFSET),
    ("awq", "AWQ", Format::UINT4G32, 0.0),
    ("awq_128", "AWQ", Format::UINT4G128, 0.0),
    ("awq_rows", "AWQ", Format::UINT4, 0.0),
    ("gptq", "GPTQ", Format::UINT4G32, 0.0),
    ("gptq_128", "GPTQ", Format::UINT4G128, 0.0),
    ("gptq_rows", "GPTQ", Format::UINT4, 0.0),
    ("gptq_symmetric", "GPTQ", Format::Q4_0, 0.0),
];

/// One case, as a model to damage before it is opened.
struct Case {
    name: &'static str,
    config: Value,
    header: Map<String, Value>,
    data: Vec<u8>,
}

impl Case {
    fn new(name: &'static str) -> Self {
        let (len, rest) = FILE.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
        header.retain(|tensor, _| tensor.split('.').next() == Some(name));
        let config = match name.split('_').next() {
            Some("awq") => json!({"quant_method": "awq", "bits": 4, "version": "GEMM"}),
            Some("gptq") => json!({"quant_method": "gptq", "bits": 4, "sym": name == "gptq_symmetric"}),
            Some("deepseek") => json!({"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}),
            _ => json!({}),
        };
        Case { name, config, header, data: data.into() }
    }

    fn setting(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self
    }

    fn renamed(mut self, part: &str, to: &str) -> Self {
        let entry = self.header.remove(&format!("{}.{part}", self.name)).unwrap();
        self.header.insert(format!("{}.{to}", self.name), entry);
        self
    }

    fn with(mut self, part: &str, key: &str, value: Value) -> Self {
        self.header[&format!("{}.{part}", self.name)][key] = value;
        self
    }

    /// With only these parts, all zeros. Each has a type, the bytes of that, and a shape.
    fn of_parts(mut self, parts: &[(&str, &str, usize, [usize; 2])]) -> Self {
        (self.header, self.data) = (Map::new(), Vec::new());
        for &(part, dtype, size, shape) in parts {
            let offsets = [self.data.len(), self.data.len() + size * shape[0] * shape[1]];
            self.data.resize(offsets[1], 0);
            let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
            self.header.insert(format!("{}.{part}", self.name), entry);
        }
        self
    }

    /// Moves a part's bytes along by four.
    fn rotated(mut self, part: &str) -> Self {
        let offsets = &self.header[&format!("{}.{part}", self.name)]["data_offsets"];
        let [start, end] = [0, 1].map(|side| offsets[side].as_u64().unwrap() as usize);
        self.data[start..end].rotate_left(4);
        self
    }

    fn open(&self) -> Checkpoint {
        let folder = tempfile::tempdir().unwrap();
        write(&folder, "config.json", json!({"model_type": "llama", "quantization_config": self.config}).to_string());
        write(&folder, "model.safetensors", safetensors_file(&json!(self.header).to_string(), &self.data));
        Checkpoint::open(folder.path()).unwrap()
    }

    fn part(&self, part: &str) -> dwell_model::Result<Tensor> {
        self.open().tensor(&format!("{}.{part}", self.name)).map(Option::unwrap)
    }

    fn error(&self) -> f32 {
        error(&self.part("weight").unwrap(), &self.part("expected").unwrap())
    }
}

fn error(actual: &Tensor, expected: &Tensor) -> f32 {
    assert_eq!(actual.shape, expected.shape);
    let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap();
    let (actual, expected) = (actual.values(), expected.values());
    largest(&mut actual.chunks(32).zip(expected.chunks(32)).map(|(actual, expected)| {
        largest(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / largest(&mut expected.iter().copied())
    }))
}

#[test]
fn each_kind_decodes_as_its_own_library_has_it() {
    for (name, kind, format, limit) in CASES {
        let mut case = Case::new(name);
        assert!(case.error() <= limit, "{name}: {}", case.error());
        let count = case.part("expected").unwrap().values().len() as u64;
        case.header.remove(&format!("{name}.expected"));
        let checkpoint = case.open();
        assert_eq!(Vec::from_iter(checkpoint.tensor_names()), [format!("{name}.weight")]);
        assert_eq!((checkpoint.quantization().unwrap().as_str(), checkpoint.parameters()), (kind, count));
        assert_eq!(case.part("weight").unwrap().format, format, "{name}");
    }
}

/// The widths are of Qwen3.6's, Gemma 4's and Nemotron 3's experts.
#[test]
fn each_kind_keeps_its_size_in_memory() {
    const ROWS: usize = 128;
    for columns in [512, 2048, 704, 1856, 2688] {
        let check = |name, parts: &[_], growth: f64| {
            let case = Case::new(name).of_parts(parts);
            let ratio = case.part("weight").unwrap().data.len() as f64 / case.data.len() as f64;
            assert!(ratio <= 1.0 + growth, "{parts:?}: {ratio}");
        };
        let fp8 = ("weight", "F8_E4M3", 1, [ROWS, columns]);
        check("fp8", &[fp8, ("weight_scale", "F32", 4, [1, 1])], 0.004);
        check("fp8", &[fp8, ("weight_scale", "BF16", 2, [ROWS, 1])], 0.0);
        check("mxfp8", &[fp8, ("weight_scale", "U8", 1, [ROWS, columns / 32])], 0.0);
        if columns % 128 == 0 {
            check("fp8", &[fp8, ("weight_scale_inv", "BF16", 2, [1, columns / 128])], 1.0 / 64.0);
            check("deepseek", &[fp8, ("scale", "F8_E8M0", 1, [1, columns / 128])], 1.0 / 64.0);
        }
        let fp4 = [("weight", "I8", 1, [ROWS, columns / 2]), ("scale", "F8_E8M0", 1, [ROWS, columns / 32])];
        check("deepseek", &fp4, 0.0);
        let nvfp4 = [
            ("weight", "U8", 1, [ROWS, columns / 2]),
            ("weight_scale", "F8_E4M3", 1, [ROWS, columns / 16]),
            ("weight_scale_2", "F32", 4, [1, 1]),
        ];
        check("nvfp4", &nvfp4, 0.007);
        for group in [32, 64, 128, columns].into_iter().filter(|group| columns % group == 0) {
            // A lone zero point takes a byte.
            let (groups, growth) = (columns / group, if group == 64 { 0.015 } else { 0.008 });
            let packed = [
                ("weight_packed", "I32", 4, [ROWS, columns / 8]),
                ("weight_scale", "BF16", 2, [ROWS, groups]),
                ("weight_zero_point", "I32", 4, [ROWS / 8, groups]),
            ];
            check("int4", &packed, growth);
            check("int4", &packed[..2], if groups == 1 { 0.004 } else { 0.0 });
            let rest = [("scales", "F16", 2, [groups, ROWS]), ("qzeros", "I32", 4, [groups, ROWS / 8])];
            check("awq", &[("qweight", "I32", 4, [columns, ROWS / 8]), rest[0], rest[1]], growth);
            check("gptq", &[("qweight", "I32", 4, [columns / 8, ROWS]), rest[0], rest[1]], growth);
            check("gptq_symmetric", &[("qweight", "I32", 4, [columns / 8, ROWS]), rest[0], rest[1]], 0.002);
        }
    }
}

#[test]
fn the_comparison_notices_a_misplaced_scale_or_zero_point() {
    let scales = ["fp8_rows", "fp8_ragged", "fp8_stack", "mxfp8", "mxfp4", "nvfp4", "nvfp4_modelopt", "int4"];
    let scales = scales
        .map(|name| Case::new(name).rotated(if name == "fp8_stack" { "weight_scale_inv" } else { "weight_scale" }));
    for case in scales.into_iter().chain([
        Case::new("nvfp4_modelopt").renamed("weight_scale_2", "weight_global_scale"),
        Case::new("deepseek_fp4").rotated("scale"),
        Case::new("nvfp4_inkling").rotated("weight_amax"),
        Case::new("int4").rotated("weight_zero_point"),
        Case::new("awq").rotated("qzeros"),
        Case::new("gptq").rotated("scales"),
        Case::new("gptq").setting("checkpoint_format", json!("gptq_v2")),
        Case::new("gptq").setting("sym", json!(true)),
    ]) {
        assert!(case.error().total_cmp(&0.05).is_gt(), "{}: {}", case.name, case.error());
    }
}

#[test]
fn any_rows_can_be_made_alone() {
    for (name, ..) in CASES {
        let tensor = Case::new(name).part("weight").unwrap();
        let (&columns, outer) = tensor.shape.split_last().unwrap();
        let (rows, row_bytes) = (outer.iter().product::<usize>(), tensor.format.row_bytes(columns).unwrap());
        let picked = tensor.rows(columns, [3..rows, 0..2].into_iter()).unwrap();
        let expected = [&tensor.data[3 * row_bytes..], &tensor.data[..2 * row_bytes]].concat();
        let seam = (rows - 3) * row_bytes;
        for part in [0..expected.len(), 0..row_bytes, seam - row_bytes..seam + row_bytes, seam - 5..seam + 7] {
            let mut made = vec![0xa5; part.len()];
            picked.slice(part.clone()).write_to(&mut made);
            assert!(made == expected[part], "{name}");
        }
    }
}

#[test]
fn rows_can_be_made_from_copies_of_their_own_parts() {
    for (name, ..) in CASES {
        let tensor = Case::new(name).part("weight").unwrap();
        let (&columns, outer) = tensor.shape.split_last().unwrap();
        let (rows, row_bytes) = (outer.iter().product::<usize>(), tensor.format.row_bytes(columns).unwrap());
        for len in [1, 3 * row_bytes + 1, usize::MAX] {
            let (mut rest, mut made) = (tensor.rows(columns, std::iter::once(1..rows)).unwrap(), Vec::new());
            while let Some((first, parts)) = rest.first_rows(len) {
                assert!(first.len() <= len.max(row_bytes));
                let (copies, mut into) = (parts.map(|part| part.to_vec()), vec![0xa5; first.len()]);
                first.write_from(copies.each_ref().map(Vec::as_slice), &mut into);
                made.extend(into);
                rest = rest.slice(first.len()..);
            }
            assert!(made == tensor.data[row_bytes..], "{name}");
        }
    }
}

#[test]
fn a_gguf_file_has_a_scale_for_each_expert_which_gemma_4_applies_itself() {
    for (name, number) in [("nvfp4_gguf", 40), ("fp8_gguf", 43)] {
        let (case, folder) = (Case::new(name), tempfile::tempdir().unwrap());
        let (expected, scales) = (case.part("expected").unwrap(), case.part("scale").unwrap().values());
        let mut file = llama();
        let bytes = case.open().raw_tensor(&format!("{name}.bytes"), "U8", 1).unwrap();
        file.raw_tensor("blk.0.ffn_down_exps.weight", number, &expected.shape, &bytes);
        file.tensor("blk.0.ffn_down_exps.scale", Format::F32, &[3], &scales);
        file.tensor("blk.0.ffn_down_exps.input_scale", Format::F32, &[3], &[2.0; 3]);
        for (architecture, tensors) in [("llama", 1), ("gemma4", 2)] {
            let path = write(&folder, architecture, file.key("general.architecture", architecture).to_bytes());
            let checkpoint = Checkpoint::open(&path).unwrap();
            let error = error(&checkpoint.tensor("blk.0.ffn_down_exps.weight").unwrap().unwrap(), &expected);
            assert_eq!((checkpoint.tensor_names().len(), error <= F16_SCALE), (tensors, tensors == 1), "{name}");
        }
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_the_cause() {
    let scheme = |weights| json!({"group_0": {"weights": weights}});
    for (case, cause) in [
        (Case::new("gptq").setting("bits", json!(8)), "GPTQ of 8 bits"),
        (Case::new("gptq").rotated("g_idx"), "GPTQ with act-order"),
        (Case::new("gptq").setting("group_size", json!(96)), "GPTQ in groups or blocks of 96"),
        (Case::new("gptq").renamed("qzeros", "lost"), "GPTQ without zero points"),
        (Case::new("awq").setting("version", json!("gemv")), "AWQ in the layout gemv"),
        (Case::new("awq").with("qzeros", "shape", json!([4, 2])), "AWQ with zero points of the shape [4, 2]"),
        (Case::new("int4").setting("config_groups", scheme(json!({"num_bits": 8}))), "INT4 of 8 bits"),
        (Case::new("int4_symmetric").setting("config_groups", scheme(json!({"symmetric": false}))), "without zero"),
        (Case::new("fp8_rows").renamed("weight_scale", "lost"), "FP8 without scales"),
        (Case::new("fp8_rows").with("weight_scale", "dtype", json!("I16")), "FP8 with scales in I16"),
        (Case::new("fp8_rows").with("weight_scale", "shape", json!([1, 4])), "FP8 with a scale for each 16 weights"),
        (Case::new("fp8_rows").with("weight", "shape", json!([2, 128])), "FP8 with scales of the shape [4, 1]"),
        (Case::new("fp8_tensor").with("weight", "shape", json!([16, 16])), "FP8 with rows of 16"),
        (Case::new("fp8_tensor").with("weight", "shape", json!([8, 64])), "FP8 with 256 bytes for the shape [8, 64]"),
        (Case::new("deepseek_fp8").renamed("scale", "lost"), "FP8 without scales"),
        (Case::new("deepseek_fp4").renamed("scale", "lost"), "MXFP4 without scales"),
        (Case::new("deepseek_fp4").with("scale", "dtype", json!("I8")), "MXFP4 with scales in I8"),
        (Case::new("deepseek_fp4").with("scale", "shape", json!([3, 4])), "MXFP4 with scales of the shape [3, 4]"),
        (Case::new("nvfp4").renamed("weight_global_scale", "lost"), "NVFP4 without a global scale"),
        (Case::new("nvfp4_inkling").renamed("weight_outer_scale_denominator", "lost"), "NVFP4 without a global scale"),
        (Case::new("nvfp4_inkling").with("weight_outer_scale_denominator", "dtype", json!("I32")), "a denominator of"),
        (Case::new("nvfp4").with("weight_scale", "shape", json!([8, 4])), "NVFP4 with scales of the shape [8, 4]"),
    ] {
        assert_error(case.part("weight"), &[&format!("tensor {}.weight", case.name), cause]);
        assert!(
            case.open().tensor_names().all(|name| ["weight", "expected", "lost"].iter().any(|end| name.ends_with(end)))
        );
    }
}
