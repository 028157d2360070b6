//! The norm and RoPE of a head (see `cu/heads.cuh`), and the keys of groups (`cu/groups.cuh`).

use super::function::{Function, Module, files};
use crate::gpu::Address;
use crate::gpu::header::shared;

shared! {
    /// What makes heads ready. Its lists are for queries, keys and values.
    HeadArgs {
        /// The gains of the norms.
        gains: [Address; 3],
        /// The rotation's frequencies.
        frequencies: Address,
        /// The epsilons of the norms.
        epsilons: [f32; 3],
        /// The factor on the pairs that rotate.
        magnitude: f32,
    }
}

pub(super) static MODULE: Module = Module { needs: &[], headers: &[HEADER], files: files!["heads.cuh", "groups.cuh"] };

/// How heads are made ready.
#[derive(Clone, Copy, Debug)]
pub struct HeadShape {
    /// The width of a head.
    pub dim: usize,
    /// Whether queries, keys and values are normed.
    pub normed: [bool; 3],
    /// The pairs that rotate.
    pub turned: usize,
    /// Whether neighbours rotate together, and not two halves.
    pub adjacent: bool,
    /// Whether those pairs also have a factor.
    pub magnified: bool,
    /// What is added to a row's position for that.
    pub offset: i32,
}

impl HeadShape {
    pub(super) fn describe(self, function: Function) -> Function {
        function
            .int("HEAD_DIM", self.dim)
            .flag("QUERY_NORM", self.normed[0])
            .flag("KEY_NORM", self.normed[1])
            .flag("VALUE_NORM", self.normed[2])
            .int("TURNED", self.turned)
            .flag("ADJACENT", self.adjacent)
            .flag("MAGNIFIED", self.magnified)
            .int("ROPE_OFFSET", self.offset)
    }
}
