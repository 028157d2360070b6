//! A tensor's name, with an optional transform and selection of rows: `transform(name)[selection]`.

use super::settings::Settings;
use crate::definition::{WeightEntry, pick};
use crate::limits::{MAX_DIM, MAX_SHARES};
use crate::{Error, Part, Result, Selection, Transform};

const READINGS: [(&str, Transform); 6] = [
    ("integers(", Transform::Integers),
    ("flipped(", Transform::Flipped),
    ("transposed(", Transform::Transposed),
    ("mxfp4(", Transform::Mxfp4),
    ("plus_one(", Transform::PlusOne),
    ("minus_exp(", Transform::MinusExp),
];

pub(super) struct TensorSpec<'a> {
    text: &'a str,
    /// It may hold `{expert}`, `{shard}` or a list such as `{q,k,v}`.
    name: String,
    reading: Transform,
    /// What stands between the brackets.
    pick: Option<&'a str>,
}

impl Settings<'_> {
    pub(super) fn spellings<'s>(
        &'s self,
        entry: &'s WeightEntry,
        layer: Option<usize>,
    ) -> impl Iterator<Item = TensorSpec<'s>> {
        pick(self.container, &entry.gguf, &entry.hf).all().iter().map(move |text| TensorSpec::parse(self, text, layer))
    }
}

impl<'a> TensorSpec<'a> {
    pub(super) fn parse(settings: &Settings<'_>, text: &'a str, layer: Option<usize>) -> Self {
        if let Some((name, pick)) =
            text.strip_prefix("transposed(").and_then(|it| it.strip_suffix(')')?.split_once('['))
        {
            let (name, reading) = (settings.tensor_name(name, layer), Transform::TransposedPick);
            return Self { text, name, reading, pick: Some(pick) };
        }
        let (call, pick) = text.split_once('[').map_or((text, None), |(call, pick)| (call, Some(pick)));
        let inner = |&(opening, reading): &(&str, _)| Some((call.strip_prefix(opening)?.strip_suffix(')')?, reading));
        let (name, reading) = READINGS.iter().find_map(inner).unwrap_or((call, Transform::Plain));
        Self { text, name: settings.tensor_name(name, layer), reading, pick }
    }

    /// The tensors that lie one below the other, if its name has a list.
    pub(super) fn stacked(&self) -> Option<Vec<String>> {
        let (before, rest) = self.name.split_once('{')?;
        let (list, after) = rest.split_once('}').filter(|(list, _)| list.contains(','))?;
        Some(list.split(',').map(|item| [before, item, after].concat()).collect())
    }

    /// The tensor of an expert, a shard or an item of its list.
    pub(super) fn tensor(&self, index: usize) -> String {
        if let Some(name) = self.stacked().and_then(|names| names.into_iter().nth(index)) {
            return name;
        }
        let index = index.to_string();
        self.name.replace("{expert}", &index).replace("{shard}", &index)
    }

    /// A weight's shape, in the order in which this picks from it.
    pub(super) fn picked_shape(&self, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        if let ([.., rows, columns], Transform::TransposedPick) = (&mut shape[..], self.reading) {
            std::mem::swap(rows, columns);
        }
        shape
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.name.contains("{shard}")
    }

    pub(super) fn is_present(&self, settings: &Settings<'_>) -> bool {
        settings.tensors.contains(&self.reading.tensors(&self.tensor(0))[0])
    }

    /// How `len` rows are picked. `[2/3]` is the second of three equal parts. `[1 3 of a, b, c]` is all the first parts
    /// and then all the third, of a tensor in which parts of these heights take turns.
    pub(super) fn pick(&self, settings: &Settings<'_>, len: usize, layer: Option<usize>) -> Result<Selection> {
        let Some(pick) = self.pick else { return Ok(Selection::all(len)) };
        let malformed = || Error::Definition(format!("{} must end in a share such as [1/2] or [1 of a, b]", self.text));
        let pick = pick.strip_suffix(']').ok_or_else(malformed)?;
        let (picked, heights) = match (pick.split_once(" of "), pick.split_once('/')) {
            (Some((picked, heights)), _) => {
                (picked, heights.split(',').map(|height| settings.count(height, layer)).collect::<Result<_>>()?)
            }
            (None, Some((picked, shares))) => {
                (picked, vec![len; shares.parse::<u8>().map_err(|_| malformed())?.into()])
            }
            (None, None) => return Err(malformed()),
        };
        let run = |number: &str| {
            let index = number.parse::<usize>().ok()?.checked_sub(1).filter(|&index| index < heights.len())?;
            let start: usize = heights[..index].iter().sum();
            Some(start..start + heights[index])
        };
        let runs: Vec<_> = picked.split(' ').map(run).collect::<Option<_>>().ok_or_else(malformed)?;
        let (each, period) = (runs.iter().map(|run| run.len()).sum::<usize>(), heights.iter().sum());
        let problem = match len / each.max(1) {
            _ if runs.len().max(heights.len()) > MAX_SHARES => format!("has more than {MAX_SHARES} parts"),
            _ if !len.is_multiple_of(each) => format!("cannot make {len} rows from runs of {each}"),
            periods if periods * period > MAX_SHARES * MAX_DIM as usize => "picks from too many rows".into(),
            periods => return Ok(Selection { runs, period, periods }),
        };
        Err(Error::Definition(format!("{} {problem}", self.text)))
    }

    /// Where one expert's matrix is, or the only one, of a weight of this shape. `pick` applies to `axis`.
    pub(super) fn part(&self, expert: usize, shape: &[usize], axis: usize, pick: &Selection) -> Part {
        let (mut shape, stored) = (shape.to_vec(), pick.period * pick.periods);
        shape[axis] = stored;
        let apart = self.name.contains("{expert}") && shape.len() == 3;
        if apart {
            shape.remove(0);
        }
        let first_row = if apart { 0 } else { expert * stored };
        Part { tensor: self.tensor(expert), shape, first_row, pick: pick.clone(), reading: self.reading }
    }
}
