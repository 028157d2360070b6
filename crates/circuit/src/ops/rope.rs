//! The rotary embedding, where a node departs from its layer's.

use super::arguments::Arguments;
use crate::{Error, Origin, Pairing, Result, Rope};

/// Turning the end of a head, or turning back, takes nothing but other frequencies: zeros first, or negative ones.
pub(super) fn read(args: &mut Arguments<'_, '_>) -> Result<Rope> {
    let mut rope = args.rope()?;
    let [offset, back] = ["offset", "back"].map(|name| args.option(name).map_or(Ok(0), |count| args.count(count)));
    rope.offset = offset? as i32 - back? as i32;
    if args.optional_flag("halves")? {
        rope.pairing = Pairing::Halves;
    }
    let (at_end, inverse) = (args.optional_flag("at_end")?, args.optional_flag("inverse")?);
    if at_end || inverse {
        let values = match &args.weights.get(rope.frequencies).origin {
            Origin::Computed { values, divisors: None } if rope.magnitude == 1.0 => values,
            _ => return Err(Error::Definition("`at_end` and `inverse` take no magnitude and no divisors".into())),
        };
        if at_end && (rope.pairing != Pairing::Adjacent || rope.head_dim % 2 == 1) {
            return Err(Error::Definition("`at_end` needs adjacent pairs, in a head of an even width".into()));
        }
        let still = if at_end { (rope.head_dim / 2).saturating_sub(values.len()) } else { 0 };
        let turning = values.iter().map(|&frequency| if inverse { -frequency } else { frequency });
        let frequencies = std::iter::repeat_n(0.0, still).chain(turning).collect();
        rope.frequencies = args.weights.frequencies(frequencies, None)?;
    }
    Ok(rope)
}
