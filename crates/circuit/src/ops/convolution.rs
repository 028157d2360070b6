//! The causal depthwise convolution. Its state is the last rows that it read.

use super::arguments::Arguments;
use super::shape::{Check, Shape};
use crate::{Convolution, Result, State};

pub(super) fn read<'a>(args: &mut Arguments<'a, '_>, taps: &'a str, dilation: &'a str) -> Result<Convolution> {
    let (taps, dilation) = (args.weight(taps)?, args.size(dilation)?);
    let (channels, len) = (args.weights.get(taps).rows, args.weights.get(taps).columns);
    let state = args.add_state(State::Recurrent { rows: (len - 1) * dilation, columns: channels });
    Ok(Convolution { state, taps, bias: args.optional_weight("bias")?, dilation })
}

pub(super) fn shape(check: &Check<'_>, convolution: Convolution) -> Result<Shape> {
    let taps = check.weight(convolution.taps, true, false)?;
    convolution.bias.map_or(Ok(()), |bias| check.vectors(bias, 1, taps.rows))?;
    if check.node.inputs.len() > 1 {
        let groups = check.exactly(1, Shape::rows(check.in_runs(1, taps.columns)?.width))?.width / taps.columns;
        check.need(1, taps.rows.is_multiple_of(groups), "taps for equal groups of channels")?;
    }
    check.exactly(0, Shape::rows(taps.rows))
}
