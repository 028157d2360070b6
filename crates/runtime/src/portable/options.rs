//! Settings that make one GPU behave as a lesser one, to check kernels for GPUs that are not at hand.

use std::str::FromStr;

use crate::{Error, Result};

const VARIABLE: &str = "DWELL_PORTABLE";

/// What a Vulkan or Metal device goes without, or checks. The default is all that the GPU has, and no checks.
///
/// It parses from a list with commas, such as `no-subgroups,apple-limits`:
///
/// | option | effect |
/// | --- | --- |
/// | `no-subgroups` | no subgroup operations, and so no cooperative matrices |
/// | `no-matrices` | no cooperative matrices |
/// | `bounds-checks` | kernels cannot reach outside their bindings and variables |
/// | `apple-limits`, `amd-limits` | no limit is higher than that maker's drivers set |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortableOptions {
    pub(super) no_subgroups: bool,
    no_matrices: bool,
    pub(super) bounds_checks: bool,
    apple_limits: bool,
    amd_limits: bool,
}

impl PortableOptions {
    /// Those that `DWELL_PORTABLE` lists.
    pub(crate) fn from_environment() -> Result<Self> {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        text.to_string_lossy().parse().map_err(|error| Error::Invalid(format!("{VARIABLE}: {error}")))
    }

    /// Whether cooperative matrices of this side may be used.
    pub(super) fn allows_matrices(self, side: u32) -> bool {
        !(self.no_subgroups || self.no_matrices || (self.apple_limits && side != 8) || (self.amd_limits && side != 16))
    }

    pub(super) fn lower(self, limits: &mut wgpu::Limits) {
        let mut ceiling = limits.clone();
        if self.apple_limits || self.amd_limits {
            ceiling.max_compute_workgroup_storage_size = 32 << 10;
            ceiling.max_compute_invocations_per_workgroup = 1024;
            ceiling.max_compute_workgroups_per_dimension = 65_535;
        }
        if self.apple_limits {
            ceiling.max_storage_buffers_per_shader_stage = 29;
        }
        if self.amd_limits {
            ceiling.max_buffer_size = i32::MAX as u64;
        }
        *limits = ceiling.or_worse_values_from(limits);
    }
}

impl FromStr for PortableOptions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut options = Self::default();
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            *match word {
                "no-subgroups" => &mut options.no_subgroups,
                "no-matrices" => &mut options.no_matrices,
                "bounds-checks" => &mut options.bounds_checks,
                "apple-limits" => &mut options.apple_limits,
                "amd-limits" => &mut options.amd_limits,
                _ => {
                    return Err(Error::Invalid(format!(
                        "there is no option {word:?}\nhelp: they are no-subgroups, no-matrices, bounds-checks, \
                         apple-limits and amd-limits"
                    )));
                }
            } = true;
        }
        Ok(options)
    }
}
