//! Numbers with a `multipleOf`.
//!
//! llguidance intersects the regex of a range with an automaton of remainders. Before it allows a digit it searches
//! that for a number, in time and memory that grow with the divisor, and its remainders overflow. The regexes here need
//! no search where there is no bound. Within one, a small step is searched, and for a large one arithmetic lists the
//! digits that can come next. Where that list would be too long, it keeps only the multiples nearest to zero.

use std::collections::{HashMap, HashSet};
use std::slice;

use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use serde_json::Value;

use super::budget::Budget;
use super::constants;

/// A step with more decimal places is rounded up to a multiple of itself.
const MAX_SCALE: u32 = 18;
/// The work of one state of a regex, and of one of its transitions.
const STATE_WORK: usize = 4;
const DIGIT_WORK: usize = 2;
/// The most work that a list may take once its range has been narrowed.
const NARROWED_WORK: usize = 400_000;
/// Up to this step, a search is quicker than a list, and far smaller.
const MAX_SEARCHED_STEP: i128 = 20_000;
/// For each remainder of such a step: the work and the memory of the search for a first digit, and the fuel of a mask.
const REMAINDER_WORK: usize = 4;
const REMAINDER_BYTES: usize = 1024;
const REMAINDER_FUEL: u64 = 400;

/// What the lexer's searches need.
pub(super) struct Searches {
    pub(super) bytes: usize,
    pub(super) mask_fuel: u64,
}

/// The multiples of `step` from `min` to `max`, all in units of the last of `scale` decimal places.
pub(super) struct Multiples {
    step: i128,
    scale: u32,
    min: Option<i128>,
    max: Option<i128>,
    is_narrowed: bool,
}

/// Whether a normalised schema may have a `multipleOf`.
pub(super) fn occur_in(schema: &Value) -> bool {
    schema.to_string().contains("\"multipleOf\":")
}

impl Multiples {
    /// The numbers that all of `parts` allow by their bounds and steps. None if they have no `multipleOf`.
    pub(super) fn of(parts: &[Value], integers_only: bool) -> Result<Option<Self>, String> {
        let all = |key| parts.iter().filter_map(move |part| Some((part, part.get(key)?)));
        if all("multipleOf").next().is_none() {
            return Ok(None);
        }
        let (mut step, mut scale) = (1, if integers_only { 0 } else { MAX_SCALE });
        for (_, divisor) in all("multipleOf") {
            let (digits, places) = decimal(&as_written(divisor))
                .map(|(digits, places)| (digits.abs(), places))
                .filter(|&(digits, _)| digits > 0)
                .ok_or_else(|| format!("its multipleOf {divisor} is not a positive number"))?;
            // The least multiple of the divisor that is a whole number of units.
            let own = match scale.checked_sub(places) {
                Some(zeros) => digits.saturating_mul(10i128.pow(zeros)),
                None => (scale..places).fold(digits, |digits, _| digits / gcd(digits, 10)),
            };
            step = (step / gcd(step, own)).saturating_mul(own);
            if step > limit(scale) {
                return Err("its multipleOf is too large".into());
            }
        }
        while scale > 0 && step % 10 == 0 {
            (step, scale) = (step / 10, scale - 1);
        }
        // With its sign changed, a lower bound is an upper one.
        let [min, max] = [("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1)].map(
            |(inclusive, exclusive, sign)| {
                // Draft 4 makes a bound exclusive with a flag.
                let flagged = all(inclusive).map(|(part, bound)| (bound, part[exclusive] == true));
                let bounds = flagged.chain(all(exclusive).map(|(_, bound)| (bound, true)));
                let greatest = bounds.filter_map(|(bound, is_exclusive)| {
                    let (units, is_exact) =
                        floor(decimal(bound).map(|(digits, places)| (digits * sign, places))?, scale);
                    Some((units - i128::from(is_exact && is_exclusive)).clamp(-limit(scale) - 1, limit(scale)))
                });
                greatest.min().map(|units| units * sign)
            },
        );
        Ok(Some(Self { step, scale, min, max, is_narrowed: false }))
    }

    /// Removes the `multipleOf` of one of the parts, and its constants that are not multiples.
    pub(super) fn take_from(&self, part: &mut Value) {
        let fits = |value: &Value| {
            let units = decimal(value).map(|number| floor(number, self.scale));
            units.is_none_or(|(units, is_exact)| is_exact && units % self.step == 0)
        };
        let Some(fields) = part.as_object_mut() else { return };
        fields.shift_remove("multipleOf");
        constants::retain(fields, fits);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sides().next().is_none()
    }

    /// Each sign that has a multiple, with the bounds of its magnitudes.
    fn sides(&self) -> impl Iterator<Item = (&'static str, i128, Option<i128>)> {
        let positive = ("", self.min.unwrap_or(0).max(0), self.max);
        let negative = ("-", self.max.map_or(1, |max| -max).max(1), self.min.map(|min| -min));
        [positive, negative].into_iter().filter_map(|(sign, min, max)| {
            let needs_bound = !self.has_remainders() || min > limit(self.scale);
            let max = max.or(needs_bound.then_some(limit(self.scale)));
            max.is_none_or(|max| min + (-min).rem_euclid(self.step) <= max).then_some((sign, min, max))
        })
    }

    /// The lexer computes remainders in 32 bits.
    fn has_remainders(&self) -> bool {
        self.step.saturating_mul(10).saturating_add(9 * 10i128.pow(self.scale)) <= u32::MAX.into()
    }

    /// Whether the multiples within a bound are searched, rather than listed.
    fn is_searched(&self) -> bool {
        self.has_remainders() && self.step <= MAX_SEARCHED_STEP && !self.is_narrowed
    }

    /// The step and the length of each bound that is searched. Searches that agree in these share their states.
    fn searches(&self) -> impl Iterator<Item = (usize, u32)> {
        let lengths = self.sides().filter_map(|(.., max)| max?.checked_ilog10());
        lengths.filter(|_| self.is_searched()).map(|len| (self.step as usize, len))
    }

    /// At least the work of [`Self::regex`].
    fn list_work(&self) -> usize {
        let of_side = |(_, min, max): (_, i128, Option<i128>)| match max {
            Some(max) if !self.is_searched() => list_work(self.step, min, max, self.scale),
            _ => list_work(1, min, max.unwrap_or(10 * min), self.scale),
        };
        // If there are two sides, both start at zero, and the shorter has the states of the longer.
        self.sides().map(of_side).max().unwrap_or(0)
    }

    /// Halves the range towards zero until its list takes no more than `work`, or it is only one step wide.
    fn narrow(&mut self, work: usize) {
        let (min, max) = (self.min.unwrap_or(-i128::MAX), self.max.unwrap_or(i128::MAX));
        let nearest = min.max(max.min(0));
        let mut reach = max.saturating_sub(min).min(limit(self.scale));
        self.is_narrowed = true;
        loop {
            (self.min, self.max) = (Some(min.max(nearest - reach)), Some(max.min(nearest + reach)));
            reach /= 2;
            if reach < self.step || self.list_work() <= work {
                return;
            }
        }
    }

    pub(super) fn regex(&self, builder: &mut RegexBuilder, budget: &Budget) -> Result<ExprRef, String> {
        let mut digits = Digits { builder, budget, scale: self.scale, known: HashMap::new() };
        let mut options = Vec::new();
        for (sign, min, max) in self.sides() {
            let magnitudes = digits.magnitudes(self.step, min, max, self.is_searched())?;
            options.push(RegexAst::Concat(vec![RegexAst::Literal(sign.into()), RegexAst::ExprRef(magnitudes)]));
        }
        digits.build(RegexAst::Or(options))
    }
}

/// Narrows the costliest of a grammar's numbers until all their regexes fit the budget, and charges for their searches.
pub(super) fn fit(all: &mut [Multiples], budget: &Budget) -> Result<Searches, String> {
    let remainders = |all: &[Multiples]| {
        let searches: HashSet<_> = all.iter().flat_map(Multiples::searches).collect();
        searches.into_iter().map(|(step, _)| step).sum::<usize>()
    };
    let work = |all: &[Multiples]| {
        all.iter().map(Multiples::list_work).fold(REMAINDER_WORK * remainders(all), usize::saturating_add)
    };
    let mut most = budget.remaining();
    while most > 0 && work(all) > budget.remaining() {
        for number in all.iter_mut().filter(|number| work(slice::from_ref(number)) > most) {
            budget.spend(0)?;
            number.narrow(most.min(NARROWED_WORK));
        }
        most /= 2;
    }
    let remainders = remainders(all);
    budget.spend(REMAINDER_WORK * remainders)?;
    let mask_fuel = REMAINDER_FUEL * remainders.min(MAX_SEARCHED_STEP as usize) as u64;
    Ok(Searches { bytes: REMAINDER_BYTES * remainders, mask_fuel })
}

/// At least the work of [`Digits::range`]. With some digits to go, it has a state for each remainder that a multiple's
/// earlier digits can leave, and a few for the bounds.
fn list_work(step: i128, min: i128, max: i128, scale: u32) -> usize {
    // Narrowing calls this often, and a `gcd` with the whole step is slow.
    let round_part = gcd(step, 10i128.pow(i128::MAX.ilog10()));
    let of_len = |len| {
        let place = 10i128.pow(len);
        let prefixes = (max - min) / place.max(step) + 1;
        let states = prefixes.min(step.min(place) / gcd(round_part, place)) + 3;
        let digits = if (place / 10) % step == 0 { 2 } else { ((place - 1) / step + 1).min(10) as usize };
        usize::try_from(states).unwrap_or(usize::MAX).saturating_mul(STATE_WORK + DIGIT_WORK * digits)
    };
    (1..=max.checked_ilog10().unwrap_or(0).max(scale) + 1).map(of_len).fold(0, usize::saturating_add)
}

/// Builds the regexes of numbers with no sign.
struct Digits<'a> {
    builder: &'a mut RegexBuilder,
    budget: &'a Budget<'a>,
    scale: u32,
    /// By the arguments of [`Self::suffixes`].
    known: HashMap<(u32, i128, i128, i128), ExprRef>,
}

impl Digits<'_> {
    fn magnitudes(&mut self, step: i128, min: i128, max: Option<i128>, is_searched: bool) -> Result<ExprRef, String> {
        let unit = 10i128.pow(self.scale);
        let any = || RegexAst::Not(RegexAst::NoMatch.into());
        let within_bounds = match max {
            // Once a number is longer than its bound, only its remainder is left of the intersection. The lexer knows
            // that any remainder leads to a multiple, and so that a union with one does.
            None => {
                let len = self.len(min);
                let longer = RegexAst::Regex(format!("[1-9][0-9]{{{}}}", len - self.scale));
                let as_long = RegexAst::ExprRef(self.range(1, min, 10i128.pow(len) - 1)?);
                RegexAst::Or(vec![as_long, RegexAst::Concat(vec![longer, any()])])
            }
            Some(max) if is_searched => RegexAst::ExprRef(self.range(1, min, max)?),
            Some(max) => return self.range(step, min, max),
        };
        let mut multiples = vec![RegexAst::MultipleOf((step / gcd(step, unit)) as u32, 0)];
        if self.scale > 0 {
            let bare_point = RegexAst::Concat(vec![any(), RegexAst::Byte(b'.')]);
            let fractions = RegexAst::MultipleOf(step as u32, self.scale);
            multiples.push(RegexAst::And(vec![fractions, RegexAst::Not(bare_point.into())]));
        }
        self.build(RegexAst::And(vec![within_bounds, RegexAst::Or(multiples)]))
    }

    /// The digits of `units`, with one before the point.
    fn len(&self, units: i128) -> u32 {
        units.checked_ilog10().unwrap_or(0).max(self.scale) + 1
    }

    fn range(&mut self, step: i128, min: i128, max: i128) -> Result<ExprRef, String> {
        let mut options = Vec::new();
        for len in self.len(min)..=self.len(max) {
            let least = if len == self.len(0) { min } else { min.max(10i128.pow(len - 1)) };
            let first = least + (-least).rem_euclid(step);
            options.push(RegexAst::ExprRef(self.suffixes(len, step, first, max)?));
        }
        self.build(RegexAst::Or(options))
    }

    /// The last `len` digits of numbers in which they are `first`, `first + step` and so on, up to `max`. Zeros at the
    /// end of a fraction are optional.
    fn suffixes(&mut self, len: u32, step: i128, first: i128, max: i128) -> Result<ExprRef, String> {
        let max = max.min(10i128.pow(len) - 1);
        if first > max {
            return Ok(ExprRef::NO_MATCH);
        } else if len == 0 {
            return Ok(ExprRef::EMPTY_STRING);
        }
        let key = (len, step, first, max - (max - first) % step);
        if let Some(&known) = self.known.get(&key) {
            return Ok(known);
        }
        // The digits that lead to each suffix, as bits.
        let (place, mut options) = (10i128.pow(len - 1), Vec::<(u32, ExprRef)>::new());
        for digit in first / place..=max / place {
            let offset = first - digit * place;
            let next = if offset < 0 { offset.rem_euclid(step) } else { offset };
            match (self.suffixes(len - 1, step, next, max - digit * place)?, options.last_mut()) {
                (ExprRef::NO_MATCH, _) => {}
                (rest, Some((digits, same))) if rest == *same => *digits |= 1 << digit,
                (rest, _) => options.push((1 << digit, rest)),
            }
        }
        self.budget.spend(STATE_WORK + DIGIT_WORK * options.len())?;
        let options = options.into_iter().map(|(digits, rest)| match digits.count_ones() {
            1 => after(b'0' + digits.trailing_zeros() as u8, rest),
            _ => {
                let set = vec![0, digits << (b'0' - 32), 0, 0, 0, 0, 0, 0];
                RegexAst::Concat(vec![RegexAst::ByteSet(set), RegexAst::ExprRef(rest)])
            }
        });
        let mut regex = RegexAst::Or(options.collect());
        if len == self.scale {
            regex = RegexAst::Concat(vec![RegexAst::Byte(b'.'), regex]);
        }
        if len <= self.scale && first == 0 {
            regex = RegexAst::Or(vec![regex, RegexAst::EmptyString]);
        }
        self.build(regex).inspect(|&regex| _ = self.known.insert(key, regex))
    }

    fn build(&mut self, regex: RegexAst) -> Result<ExprRef, String> {
        self.builder.mk(&regex).map_err(|error| error.to_string())
    }
}

fn after(byte: u8, rest: ExprRef) -> RegexAst {
    RegexAst::Concat(vec![RegexAst::Byte(byte), RegexAst::ExprRef(rest)])
}

/// As for other numbers, a bound beyond this is reduced to it.
fn limit(scale: u32) -> i128 {
    i128::from(i64::MAX) * 10i128.pow(scale)
}

/// Parsing can miss a number such as 1e-25 by its last bit, which would give it 16 digits.
fn as_written(number: &Value) -> Value {
    let float = number.as_f64().filter(|_| number.is_f64());
    let rounded = float.and_then(|float| {
        format!("{float:.14e}").parse().ok().filter(|short: &f64| short.to_bits().abs_diff(float.to_bits()) <= 2)
    });
    rounded.map_or_else(|| number.clone(), Value::from)
}

/// A number's digits as JSON has them, and how many are after the point. A huge one saturates.
fn decimal(number: &Value) -> Option<(i128, u32)> {
    let text = number.as_number()?.as_i128().map(|whole| whole.to_string());
    let text = text.or(number.as_f64().map(|float| float.clamp(-1e38, 1e38).to_string()))?;
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    Some(([whole, fraction].concat().parse().ok()?, fraction.len() as u32))
}

/// A [`decimal`] in units of the last of `scale` places, rounded down, and whether that is exact.
fn floor((digits, places): (i128, u32), scale: u32) -> (i128, bool) {
    match scale.checked_sub(places) {
        Some(zeros) => {
            digits.checked_mul(10i128.pow(zeros)).map_or((digits.signum() * i128::MAX, false), |units| (units, true))
        }
        None => {
            let divisor = 10i128.saturating_pow(places - scale);
            (digits.div_euclid(divisor), digits % divisor == 0)
        }
    }
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// With too low an estimate a number would be refused, and with too high a one narrowed needlessly.
    #[test]
    fn the_work_of_a_list_is_estimated_closely_from_above() {
        for step in [7.0, 0.07, 20_011.0, 100_003.0, 2.00003, 86_400_000.0, 1e9, 1073741824.0, 1.0 / 3.0] {
            for (min, max) in [(0.0, 1.0), (-2000.0, 2000.0), (-900.0, 31.0), (123_456.0, 126_000.0)] {
                let schema = json!({"multipleOf": step, "minimum": min * step, "maximum": max * step});
                let (number, budget) =
                    (Multiples::of(slice::from_ref(&schema), false).unwrap().unwrap(), Budget::new(None));
                number.regex(&mut RegexBuilder::new(), &budget).unwrap();
                let (work, estimate) = (budget.spent(), number.list_work());
                assert!((work..work * 3 / 2 + 1000).contains(&estimate), "{estimate} for {work} in {schema}");
            }
        }
    }
}
