//! Finds the parts of each quantised weight, by the names and types that its writer gives them.
//!
//! | writer | codes | other parts |
//! | --- | --- | --- |
//! | any of FP8 and MXFP8 | `X` in F8_E4M3 | `X_scale_inv` or `X_scale`, which both multiply |
//! | DeepSeek V4 | `X.weight` in F8_E4M3, or MXFP4's in I8 | `X.scale` |
//! | ModelOpt | `X.weight` in U8 | `X.weight_scale`, `X.weight_scale_2` |
//! | compressed-tensors | `X.weight_packed` | `X.weight_scale`, `X.weight_global_scale`, `X.weight_zero_point` |
//! | Inkling 2 | `X` in U8 | `X_scale`, `X_amax`, `X_outer_scale_denominator` |
//! | AWQ, GPTQ | `X.qweight` | `X.scales`, `X.qzeros` |
//! | llama.cpp | `X.weight` in F8_E4M3 or NVFP4 | `X.scale` |
//!
//! A weight that cannot be read gets a format whose name says why, which is an error once it is asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use dwell_formats::Format;

use super::{Extents, Order, Packed, Scales};
use crate::container::Contents;
use crate::display::Quoted;
use crate::tensor::Entry;
use crate::{Bytes, Container, Value};

/// The ends of the names of scales for activations and for the KV cache. Dwell has no use for them.
#[rustfmt::skip]
const UNUSED: [&str; 9] = [
    ".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", "_activation_scale", ".q_scale",
    ".k_scale", ".v_scale", ".prob_scale",
];

/// A weight's shape and parts, or what is wrong with it: words that follow the name of its quantisation.
type Folded = Result<(Vec<usize>, Packed), String>;

pub(crate) fn fold(container: Container, architecture: &str, Contents { values, tensors, .. }: &mut Contents) {
    let config = values.get("quantization_config").or_else(|| field(values.get("text_config"), "quantization_config"));
    let entries = tensors.entries();
    // As in transformers, its bytes are pairs of FP4 codes.
    let is_fp8_method = field(config, "quant_method").and_then(Value::as_str) == Some("fp8");
    let is_codes = |(name, entry): &(&String, &Entry)| match entry.dtype() {
        "F8_E4M3" | "NVFP4" => entry.format.is_err(),
        "U8" => name.ends_with(".weight_packed") || entries.contains_key(&format!("{name}_scale")),
        "I8" => (is_fp8_method && name.ends_with(".weight")) || entries.contains_key(&format!("{name}_scale")),
        "I32" => name.ends_with(".weight_packed") || name.ends_with(".qweight"),
        _ => false,
    };
    // In this order, NVFP4's scales are taken by their weight before they could pass for one in FP8.
    let names: Vec<String> = entries.iter().filter(is_codes).map(|(name, _)| name.clone()).collect();
    if config.is_some() || !names.is_empty() {
        entries.retain(|name, _| !UNUSED.iter().any(|end| name.ends_with(end)));
    }
    share_scales(entries, &names);
    let odd_size = odd_size(config);
    for name in names {
        let stem = name.strip_suffix(".qweight");
        let weight = stem.map_or(name.trim_end_matches("_packed").into(), |stem| format!("{stem}.weight"));
        if weight != name && entries.contains_key(&weight) {
            continue;
        }
        let Some(codes) = entries.remove(&name) else { continue };
        let mut group = Group { entries, config, codes: &codes, stem: stem.unwrap_or(&weight) };
        let (kind, folded) = match codes.dtype() {
            _ if container == Container::Gguf => group.of_gguf(architecture),
            "I32" if stem.is_some() => group.awq_or_gptq(),
            "I32" => ("INT4", group.int4()),
            "U8" => group.fp4(),
            "I8" if is_fp8_method => {
                let scales = group.take_scales();
                ("MXFP4", group.mxfp4(scales))
            }
            "I8" => group.int8(),
            _ => group.fp8(),
        };
        let entry = match odd_size.map_or(folded, |size| Err(format!("in groups or blocks of {size}"))) {
            Ok((shape, packed)) => {
                let packed = Packed { name: kind, ..packed.compact() };
                Entry { format: Ok(packed.format), shape, packed: Some(Arc::new(packed)), ..codes }
            }
            Err(problem) => Entry { format: Err(format!("{kind} {}", Quoted(&problem))), ..codes },
        };
        entries.insert(weight, entry);
    }
}

/// Where the shards of a table have one scale between them, gives each its own.
fn share_scales(entries: &mut BTreeMap<String, Entry>, names: &[String]) {
    let shared = |name: &String| {
        let key = format!("{}.weight_scale", name.rsplit_once(".shard_")?.0);
        let scale = entries.get(&key).filter(|scale| scale.shape.iter().all(|&extent| extent == 1))?;
        Some((key, format!("{name}_scale"), scale.clone()))
    };
    for (key, own, scale) in Vec::from_iter(names.iter().filter_map(shared)) {
        entries.remove(&key);
        entries.insert(own, scale);
    }
}

fn field<'a>(object: Option<&'a Value>, key: &str) -> Option<&'a Value> {
    if let Value::Object(fields) = object? { fields.get(key) } else { None }
}

/// What compressed-tensors and ModelOpt say of each group of weights.
fn schemes(config: Option<&Value>) -> impl Iterator<Item = Option<&Value>> {
    let groups = if let Some(Value::Object(groups)) = field(config, "config_groups") { Some(groups) } else { None };
    groups.into_iter().flat_map(BTreeMap::values).map(|group| field(Some(group), "weights"))
}

/// A size of groups or blocks that is no power of two, and so would be misjudged from the shape of the scales.
fn odd_size(config: Option<&Value>) -> Option<u64> {
    let keys = |settings| ["group_size", "weight_block_size", "block_structure"].map(|key| field(settings, key));
    schemes(config).chain([config]).flat_map(keys).flatten().find_map(|sizes| {
        let odd = |size: &Value| size.as_u64().filter(|size| *size > 0 && !size.is_power_of_two());
        odd(sizes).or_else(|| sizes.as_array()?.iter().find_map(|size| odd(&size)))
    })
}

/// How a file gives NVFP4's second level of scales.
enum Global {
    Factor(Entry),
    Divisor(Entry),
    Quotient(Entry, Entry),
}

/// One weight's codes, and the tensors that its other parts are taken out of.
struct Group<'a> {
    entries: &'a mut BTreeMap<String, Entry>,
    config: Option<&'a Value>,
    codes: &'a Entry,
    /// What the names of its parts start with.
    stem: &'a str,
}

impl Group<'_> {
    /// All parts are taken before any is checked: one left behind would be refused first, as an extra tensor.
    fn take<const N: usize>(&mut self, ends: [&str; N]) -> [Option<Entry>; N] {
        ends.map(|end| self.entries.remove(&format!("{}{end}", self.stem)))
    }

    fn setting(&self, key: &str) -> Option<&Value> {
        field(self.config, key)
    }

    /// The weight with no part but its codes, each element of which holds `per_element` of a row.
    fn by_rows(&self, format: Format, order: Order, per_element: usize) -> Folded {
        let mut shape = self.codes.shape.clone();
        shape.last_mut().into_iter().for_each(|columns| *columns *= per_element);
        self.shaped(format, order, shape)
    }

    fn shaped(&self, format: Format, order: Order, shape: Vec<usize>) -> Folded {
        let mut outwards = shape.iter().rev().copied();
        let (columns, height) = (outwards.next().unwrap_or(1), outwards.next().unwrap_or(1));
        let (extents, len) = (Extents { matrices: outwards.product(), height, columns }, format.block_len());
        if !columns.is_multiple_of(len) {
            return Err(format!("with rows of {columns}, which are not whole blocks of {len}"));
        }
        let each = match order {
            Order::Blocks if format == Format::NVFP4 => format.block_bytes(),
            Order::Blocks => len,
            _ => len / 2,
        };
        let codes = self.codes.data.clone();
        if codes.is_empty() || codes.len() != shape.iter().product::<usize>() / len * each {
            return Err(format!("with {} bytes for the shape {shape:?}", codes.len()));
        }
        let (scales, extra) = (Scales::one(), Vec::new().into());
        Ok((shape, Packed { name: format.name(), format, extents, codes, order, scales, extra }))
    }

    fn of_gguf(&mut self, architecture: &str) -> (&'static str, Folded) {
        let (kind, format) =
            if self.codes.dtype() == "NVFP4" { ("NVFP4", Format::NVFP4) } else { ("FP8", Format::FP8G32) };
        // Gemma 4 has a scale for each expert's output under this name, and the converter multiplies the two together.
        let is_the_models = architecture == "gemma4" && self.stem.ends_with(".ffn_down_exps.weight");
        self.stem = self.stem.trim_end_matches(".weight");
        let [scales] = if is_the_models { [None] } else { self.take([".scale"]) };
        (kind, self.by_rows(format, Order::Blocks, 1).and_then(|weight| scaled(weight, scales.as_ref())))
    }

    /// Takes the scales of a weight that has no other part.
    fn take_scales(&mut self) -> Option<Entry> {
        let [inverse, plain] = self.take(["_scale_inv", "_scale"]);
        inverse.or(plain).or_else(|| self.entries.remove(&format!("{}.scale", self.stem.strip_suffix(".weight")?)))
    }

    fn fp8(&mut self) -> (&'static str, Folded) {
        let scales = self.take_scales();
        let folded = self.by_rows(Format::FP8G32, Order::Blocks, 1).and_then(|weight| match &scales {
            None if self.config.is_some() => Err("without scales".into()),
            scales => scaled(weight, scales.as_ref()),
        });
        let is_mx =
            scales.is_some_and(|scales| are_exponents(&scales) && 32 * scales.data.len() == self.codes.data.len());
        (if is_mx { "MXFP8" } else { "FP8" }, folded)
    }

    fn fp4(&mut self) -> (&'static str, Folded) {
        let [scales, factor, divisor] = self.take(["_scale", "_scale_2", "_global_scale"]);
        let global = match (factor, divisor, self.take(["_amax", "_outer_scale_denominator"])) {
            (Some(factor), ..) => Some(Global::Factor(factor)),
            (_, Some(divisor), _) => Some(Global::Divisor(divisor)),
            (.., [Some(amax), Some(denominator)]) => Some(Global::Quotient(amax, denominator)),
            _ => None,
        };
        match scales {
            Some(scales) if are_exponents(&scales) && global.is_none() => ("MXFP4", self.mxfp4(Some(scales))),
            scales => ("NVFP4", self.nvfp4(scales, global)),
        }
    }

    fn mxfp4(&self, scales: Option<Entry>) -> Folded {
        match scales.ok_or("without scales")? {
            scales if are_exponents(&scales) => scaled(self.by_rows(Format::MXFP4, Order::Rows, 2)?, Some(&scales)),
            scales => Err(format!("with scales in {}", scales.dtype())),
        }
    }

    fn nvfp4(&self, scales: Option<Entry>, global: Option<Global>) -> Folded {
        let scales = scales.ok_or("without scales")?;
        if scales.dtype() != "F8_E4M3" {
            return Err(format!("with scales in {}", scales.dtype()));
        }
        let global = global.ok_or("without a global scale")?;
        let (Global::Factor(each) | Global::Divisor(each) | Global::Quotient(each, _)) = &global;
        let (shape, mut packed) = scaled(self.by_rows(Format::NVFP4, Order::Rows, 2)?, Some(each))?;
        let Extents { matrices, height, columns } = packed.extents;
        packed.extra = sized(&scales, "scales", [matrices * height, columns / 16], 1)?;
        packed.scales = match &global {
            Global::Factor(_) => packed.scales,
            Global::Divisor(_) => packed.scales.inverted(),
            Global::Quotient(_, denominator) => packed.scales.over(denominator)?,
        };
        Ok((shape, packed))
    }

    fn int8(&mut self) -> (&'static str, Folded) {
        self.take(["_scale", "_zero_point"]);
        ("integers", Err("of 8 bits".into()))
    }

    fn int4(&mut self) -> Folded {
        let [scales, zeros, groups, _] = self.take(["_scale", "_zero_point", "_g_idx", "_shape"]);
        let is_integer = |scheme: &_| field(*scheme, "type").and_then(Value::as_str).is_none_or(|kind| kind == "int");
        let integers = || schemes(self.config).filter(is_integer);
        integers().try_for_each(|scheme| four_bits(field(scheme, "num_bits")))?;
        in_order(groups)?;
        let is_asymmetric = |scheme| field(scheme, "symmetric").and_then(Value::as_bool) == Some(false);
        if zeros.is_none() && integers().next().is_some() && integers().all(is_asymmetric) {
            return Err("without zero points".into());
        }
        let weight = self.by_rows(if zeros.is_some() { Format::Q4_1 } else { Format::Q4_0 }, Order::Rows, 8)?;
        let (shape, mut packed) = scaled(weight, Some(&scales.ok_or("without scales")?))?;
        if let Some(zeros) = zeros {
            let words = packed.extents.matrices * packed.extents.height.div_ceil(8);
            packed.extra = sized(&zeros, "zero points", [words, packed.scales.groups()], 4)?;
        }
        Ok((shape, packed))
    }

    fn awq_or_gptq(&mut self) -> (&'static str, Folded) {
        let parts = self.take([".scales", ".qzeros", ".g_idx"]);
        let text = |keys: &[&str]| keys.iter().find_map(|key| self.setting(key)?.as_str()).map(str::to_lowercase);
        let (method, version) = (text(&["quant_method"]), text(&["checkpoint_format", "version", "format"]));
        let (kind, order) = match (method.as_deref(), version.as_deref()) {
            (Some("awq"), None | Some("gemm")) => ("AWQ", Ok(Order::Awq)),
            (Some("gptq"), None | Some("gptq")) => ("GPTQ", Ok(Order::Gptq(1))),
            (Some("gptq"), Some("gptq_v2")) => ("GPTQ", Ok(Order::Gptq(0))),
            (Some("awq"), Some(other)) => ("AWQ", Err(format!("in the layout {other}"))),
            (Some("gptq"), Some(other)) => ("GPTQ", Err(format!("in the layout {other}"))),
            _ => ("AWQ or GPTQ", Err("with neither as its quant_method".into())),
        };
        (kind, order.and_then(|order| self.by_columns(order, parts)))
    }

    fn by_columns(&self, order: Order, [scales, zeros, groups]: [Option<Entry>; 3]) -> Folded {
        let flag = |key| self.setting(key).and_then(Value::as_bool);
        four_bits(self.setting("bits"))?;
        // This spares a read from every weight.
        in_order(groups.filter(|_| flag("desc_act") != Some(false)))?;
        let shape = match (order, &self.codes.shape[..]) {
            (Order::Awq, &[columns, words]) => vec![8 * words, columns],
            (_, &[words, height]) if height.is_multiple_of(8) => vec![height, 8 * words],
            (_, other) => return Err(format!("with codes of the shape {other:?}")),
        };
        let is_symmetric = order != Order::Awq && flag("sym") == Some(true);
        let (shape, mut packed) = self.shaped(if is_symmetric { Format::Q4_0 } else { Format::Q4_1 }, order, shape)?;
        packed.scales = Scales::new(&scales.ok_or("without scales")?, packed.extents, packed.format.block_len(), true)?;
        if !is_symmetric {
            let wanted = [packed.scales.groups(), shape[0] / 8];
            packed.extra = sized(&zeros.ok_or("without zero points")?, "zero points", wanted, 4)?;
        }
        Ok((shape, packed))
    }
}

fn are_exponents(scales: &Entry) -> bool {
    matches!(scales.dtype(), "U8" | "F8_E8M0")
}

fn scaled((shape, packed): (Vec<usize>, Packed), scales: Option<&Entry>) -> Folded {
    // NVFP4's second level is in a row's header.
    let least = if packed.format == Format::NVFP4 { packed.extents.columns } else { packed.format.block_len() };
    let read = |scales| Scales::new(scales, packed.extents, least, false);
    Ok((shape, Packed { scales: scales.map_or(Ok(Scales::one()), read)?, ..packed }))
}

/// The bytes of a part, which must have so many rows and columns of `size` bytes.
fn sized(part: &Entry, what: &str, [rows, columns]: [usize; 2], size: usize) -> Result<Bytes, String> {
    match part.shape.last() == Some(&columns) && part.data.len() == rows * columns * size {
        true => Ok(part.data.clone()),
        false => Err(format!("with {what} of the shape {:?} in {}", part.shape, part.dtype())),
    }
}

fn four_bits(bits: Option<&Value>) -> Result<(), String> {
    bits.filter(|bits| bits.as_u64() != Some(4)).map_or(Ok(()), |bits| Err(format!("of {bits} bits")))
}

/// A block has one scale, so a group's columns must lie together.
fn in_order(groups: Option<Entry>) -> Result<(), String> {
    let Some(Entry { data, .. }) = groups else { return Ok(()) };
    let is_sorted = data.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).is_sorted();
    data.release();
    if is_sorted { Ok(()) } else { Err("with act-order".into()) }
}
