//! Functions of one number, and the ways of joining a gate with its up. Each displays as its type in
//! `cu/activations.cuh`.

use std::fmt;

use crate::Activation;

/// A float as a template's argument.
pub(super) struct Bits(pub(super) f32);

impl fmt::Display for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}u", self.0.to_bits())
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::SoftCap(cap) => write!(f, "SoftCap<{}>", Bits(cap)),
            plain => write!(f, "{plain:?}"),
        }
    }
}

/// How a gate's product meets the up matrix's.
#[derive(Clone, Copy, Debug)]
pub enum Gating {
    /// `activation(gate) * up`.
    Plain(Activation),
    /// `activation(gate)`, where there is no up matrix.
    Ungated(Activation),
    /// As [`clamped_swiglu`](crate::scalar::clamped_swiglu), with its three constants.
    Clamped([f32; 3]),
    /// `soft_cap(gate) * sigmoid(gate) * soft_cap(up)`, with these two caps.
    Capped(f32, f32),
}

impl fmt::Display for Gating {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Plain(activation) => write!(f, "Plain<{activation}>"),
            Self::Ungated(activation) => write!(f, "Ungated<{activation}>"),
            Self::Clamped([alpha, limit, offset]) => {
                write!(f, "Clamped<{}, {}, {}>", Bits(alpha), Bits(limit), Bits(offset))
            }
            Self::Capped(gate, up) => write!(f, "Capped<{}, {}>", Bits(gate), Bits(up)),
        }
    }
}
