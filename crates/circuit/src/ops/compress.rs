//! The pooling of each group of positions into one key. Its states are the last rows that it read.

use super::arguments::Arguments;
use super::shape::{Check, Shape};
use crate::{Compressor, Result, State};

pub(super) fn read<'a>(args: &mut Arguments<'a, '_>, position_bias: &'a str, spans: &'a str) -> Result<Compressor> {
    let (position_bias, spans) = (args.weight(position_bias)?, args.size(spans)?);
    let (group, columns) = (args.weights.get(position_bias).rows, args.weights.get(position_bias).columns);
    let states = [(); 2].map(|()| args.add_state(State::Recurrent { rows: group * spans - 1, columns }));
    Ok(Compressor { states, position_bias, group, spans })
}

pub(super) fn shape(check: &Check<'_>, compressor: Compressor) -> Result<Shape> {
    let rows = Shape::rows(check.weight(compressor.position_bias, true, false)?.columns);
    check.exactly(0, rows).and(check.exactly(1, rows)).and(check.in_runs(0, compressor.spans))?;
    Ok(Shape::rows(rows.width / compressor.spans))
}
