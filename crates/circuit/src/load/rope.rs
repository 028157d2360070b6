//! The frequencies of the rotary embedding.

use std::f64::consts::TAU;

use super::settings::Settings;
use crate::definition::{Names, PairFactors, RopeSettings, Setting};
use crate::limits::MAX_DIM;
use crate::options::Yarn;
use crate::{Container, Error, Result, Value};

pub(crate) struct Turns {
    /// Radians a position for each pair, with the model's scaling applied.
    pub(crate) frequencies: Vec<f32>,
    pub(crate) magnitude: f32,
    /// A tensor by which to divide the frequencies.
    pub(crate) divisors: Option<String>,
}

/// The first of the settings whose condition holds for a layer.
pub(crate) fn entry<'a>(settings: &Settings<'a>, layer: Option<usize>) -> Result<&'a RopeSettings> {
    for rope in settings.definition.ropes.iter().chain(&settings.definition.rope) {
        if settings.holds(rope.when.as_deref(), layer)? {
            return Ok(rope);
        }
    }
    Err(Error::Definition("it has no [rope] table".into()))
}

/// The context that the user's YaRN stretches the model's to.
pub(crate) fn stretched_context(settings: &Settings<'_>, yarn: Yarn) -> Result<u64> {
    let no_rope = || Error::InvalidOption("this model has no RoPE for YaRN to stretch\nhelp: leave out --yarn".into());
    let rope = settings.definition.rope.as_ref().ok_or_else(no_rope)?;
    let original = original_context(settings, rope)?;
    match original * yarn.factor {
        context if yarn.factor >= 1.0 && (1.0..=MAX_DIM as f64).contains(&context) => Ok(context as u64),
        _ => Err(Error::InvalidOption(format!(
            "YaRN cannot stretch a context of {original} by {}\nhelp: give a factor of at least 1, for a context of \
             up to {MAX_DIM}",
            yarn.factor
        ))),
    }
}

fn original_context(settings: &Settings<'_>, rope: &RopeSettings) -> Result<f64> {
    match settings.options.yarn.and_then(|yarn| yarn.original_context) {
        Some(context) => Ok(context as f64),
        None => settings.positive("original context length", &rope.original_context),
    }
}

/// The key that names the kind of scaling, and its value. Older GGUF files give a factor with no kind.
fn scaling(settings: &Settings<'_>, rope: &RopeSettings) -> (String, Value) {
    let stated = settings.present(&rope.scaling.gguf, &rope.scaling.hf, None).next();
    stated.unwrap_or_else(|| (String::new(), rope.untyped.as_str().into()))
}

fn log_multiplier(settings: &Settings<'_>, rope: &RopeSettings) -> Result<f64> {
    rope.log_multiplier.as_ref().map_or(Ok(0.0), |text| settings.number(text, None))
}

/// The factor that DeepSeek's form of YaRN puts on the scores of attention.
pub(crate) fn yarn_scale(settings: &Settings<'_>) -> Result<f64> {
    let Some(rope) = &settings.definition.rope else { return Ok(1.0) };
    let factor = match settings.options.yarn {
        Some(yarn) => yarn.factor,
        None if scaling(settings, rope).1 == "yarn".into() => settings.positive("RoPE factor", &rope.factor)?,
        None => 1.0,
    };
    Ok((1.0 + log_multiplier(settings, rope)? * factor.max(1.0).ln()).powi(2))
}

pub(crate) fn turns(settings: &Settings<'_>, rope: &RopeSettings, head_dim: usize) -> Result<Turns> {
    let scalar = |name, setting| settings.positive(name, setting);
    let (key, named) = scaling(settings, rope);
    let mut kind = if let Value::Text(name) = &named { name.as_str() } else { "" };
    let mut factor = scalar("RoPE factor", &rope.factor);
    let mut divisors = tensor(settings, &rope.divisors);
    // GGUF files do not name this scaling, and Phi-3's first configurations call it "su" or "yarn".
    let pair_factors = longrope_factors(settings, rope)?;
    if let Some(found) = &pair_factors {
        kind = "longrope";
        if let Factors::Tensor(name) = found {
            divisors = Some(name.clone());
        }
    }
    if let Some(yarn) = settings.options.yarn.filter(|_| rope.when.is_none()) {
        let unscaled = matches!(kind, "default" | "none" | "yarn") || (kind == "linear" && factor == Ok(1.0));
        if !unscaled || divisors.is_some() {
            let message = "this model's RoPE is scaled in another way than YaRN\nhelp: use it without YaRN";
            return Err(Error::InvalidOption(message.into()));
        }
        (kind, factor) = ("yarn", Ok(yarn.factor));
    }

    let turning = match settings.present(&rope.rotated.gguf, &rope.rotated.hf, None).next() {
        Some(_) => scalar("rotated width", &rope.rotated)?,
        None => (head_dim as f64 * scalar("rotated fraction", &rope.fraction)?).floor(),
    };
    // In this scaling the pairs are laid out as for the whole head, and the slowest stand still.
    let dim = if kind == "proportional" { head_dim } else { turning as usize };
    if dim % 2 != 0 || !(2..=head_dim).contains(&dim) {
        let problem = format!("is {head_dim}, of which {dim} are to turn, but RoPE needs it even and within the head");
        return Err(Error::Setting { key: rope.dim.clone(), problem });
    }
    let base = scalar("RoPE base", &rope.base)?;
    let plain = |pair: usize| base.powf(-2.0 * pair as f64 / dim as f64);
    // `kept` is 1 for a pair that keeps its speed, and 0 for one that is slowed by the whole factor.
    let blended = |factor: f64, kept: &dyn Fn(usize) -> f64| -> Vec<f32> {
        (0..dim / 2).map(|pair| (plain(pair) * (kept(pair) + (1.0 - kept(pair)) / factor)) as f32).collect()
    };
    let mut magnitude = 1.0;
    let frequencies = match kind {
        "default" | "none" => blended(1.0, &|_| 1.0),
        "linear" => blended(factor?, &|_| 0.0),
        "proportional" => {
            let mut frequencies = blended(factor?, &|_| 0.0);
            frequencies.iter_mut().skip(turning as usize / 2).for_each(|frequency| *frequency = 0.0);
            frequencies
        }
        "llama3" => {
            let (low, high) =
                (scalar("low_freq_factor", &rope.low_factor)?, scalar("high_freq_factor", &rope.high_factor)?);
            let context = original_context(settings, rope)?;
            blended(factor?, &|pair| match context * plain(pair) / TAU {
                turns if turns < low => 0.0,
                turns if turns >= high => 1.0,
                turns => (turns - low) / (high - low),
            })
        }
        "yarn" => {
            let (factor, context) = (factor?, original_context(settings, rope)?);
            // The pair that turns so many times in the original context.
            let pair_of = |turns: f64| dim as f64 * (context / (turns * TAU)).ln() / (2.0 * base.ln());
            let mut fast = pair_of(scalar("beta_fast", &rope.beta_fast)?);
            let mut slow = pair_of(scalar("beta_slow", &rope.beta_slow)?);
            if settings.flag("truncate", &rope.truncate)? {
                (fast, slow) = (fast.floor(), slow.ceil());
            }
            let (fast, slow) = (fast.max(0.0), slow.min(dim as f64 - 1.0));
            let ramp = if slow == fast { 0.001 } else { slow - fast };
            let usual = if log_multiplier(settings, rope)? == 0.0 { 1.0 + 0.1 * factor.max(1.0).ln() } else { 1.0 };
            magnitude = stated_magnitude(settings, rope)?.unwrap_or(usual);
            blended(factor, &|pair| 1.0 - ((pair as f64 - fast) / ramp).clamp(0.0, 1.0))
        }
        "longrope" if pair_factors.is_some() => {
            let original = original_context(settings, rope)?;
            let stretch = if is_stated(settings, &rope.factor) { factor? } else { context(settings) / original };
            let usual = (1.0 + stretch.max(1.0).ln() / original.max(2.0).ln()).sqrt();
            magnitude = stated_magnitude(settings, rope)?.unwrap_or(usual);
            match pair_factors {
                Some(Factors::List(key, list)) => {
                    let divisors = positive_numbers(key, list, dim / 2)?.into_iter();
                    divisors.enumerate().map(|(pair, divisor)| (plain(pair) / divisor) as f32).collect()
                }
                _ => blended(1.0, &|_| 1.0),
            }
        }
        _ => {
            let feature = "RoPE scalings other than linear, llama3, proportional and yarn";
            return Err(settings.unsupported(feature, format!("{key} is {named}")));
        }
    };
    if !frequencies.iter().all(|frequency| frequency.is_finite()) {
        let problem = format!("is {base}, which with its scaling makes frequencies that are not finite");
        return Err(Error::Setting { key: "RoPE base".into(), problem });
    }
    Ok(Turns { frequencies, magnitude: magnitude as f32, divisors })
}

fn context(settings: &Settings<'_>) -> f64 {
    settings.dims["context"] as f64
}

fn tensor(settings: &Settings<'_>, names: &Names) -> Option<String> {
    names.all().iter().find(|name| settings.tensors.contains(*name)).cloned()
}

fn is_stated(settings: &Settings<'_>, setting: &Setting) -> bool {
    settings.present(&setting.gguf, &setting.hf, None).next().is_some()
}

fn stated_magnitude(settings: &Settings<'_>, rope: &RopeSettings) -> Result<Option<f64>> {
    let applies = is_stated(settings, &rope.magnitude) && settings.options.yarn.is_none();
    applies.then(|| settings.positive("attention_factor", &rope.magnitude)).transpose()
}

/// LongRoPE's divisors, as a model holds them.
enum Factors {
    Tensor(String),
    /// With its key.
    List(String, Value),
}

/// A cached key cannot be turned anew when its sequence outgrows the original context. So a model whose context is
/// longer than that has the long factors at every position.
fn longrope_factors(settings: &Settings<'_>, rope: &RopeSettings) -> Result<Option<Factors>> {
    let find = |PairFactors { gguf, hf }: &PairFactors| match settings.container {
        Container::Gguf => tensor(settings, gguf).map(Factors::Tensor),
        Container::Safetensors => settings.present(gguf, hf, None).next().map(|(key, list)| Factors::List(key, list)),
    };
    match (find(&rope.short_factors), find(&rope.long_factors)) {
        (None, None) => Ok(None),
        (Some(short), Some(long)) => {
            Ok(Some(if context(settings) > original_context(settings, rope)? { long } else { short }))
        }
        _ => Err(Error::Setting { key: "LongRoPE".into(), problem: "lacks its short or its long factors".into() }),
    }
}

fn positive_numbers(key: String, list: Value, len: usize) -> Result<Vec<f64>> {
    let items = if let Value::List(items) = list { items } else { Vec::new() };
    let positive = |item| if let Value::Number(number) = item { (number > 0.0).then_some(number) } else { None };
    let numbers = items.into_iter().map(positive).collect::<Option<Vec<_>>>().filter(|numbers| numbers.len() == len);
    numbers.ok_or_else(|| Error::Setting { key, problem: format!("must be a list of {len} positive numbers") })
}
