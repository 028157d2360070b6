//! What the GPU is to do next with an image, until that has its outcome.
//!
//! The searches for a step are the CPU's own. After each trial one is run anew on the results so far, and stops at the
//! first that it lacks: that is the next trial.

use std::sync::OnceLock;

use super::batch::Pass;
use super::limits::Limits;
use super::plan::Plan;
use super::submission::Output;
use super::{Input, Outcome};
use crate::codestream::{CodedBlocks, Htj2k, Layout};
use crate::error::{Error, Result};
use crate::options::{Options, Quality};
use crate::profile::Dwt97Band;
use crate::psnr::{Patches, Trial};
use crate::rate;
use crate::source::Source;

/// What the images of one geometry share.
pub(super) struct Group<'a> {
    options: &'a Options,
    /// At the finest step that an image may get.
    layout: Layout,
    tiles: Plan,
    /// Only for a PSNR.
    patches: Option<(Patches, Plan)>,
}

impl<'a> Group<'a> {
    /// None if the GPU cannot take such images with these options.
    pub(super) fn new(source: &Source<'_>, options: &'a Options, limits: Limits) -> Option<Self> {
        let finest = match options.quality {
            Quality::Lossless => None,
            Quality::Step(step) => Some(step),
            Quality::Psnr(_) | Quality::Ratio(_) => Some(*Options::STEPS.start()),
        };
        let layout = Layout::new(source, options, finest).ok()?;
        let mut group = Self { options, tiles: Plan::of_tiles(source, &layout)?, layout, patches: None };
        if let Quality::Psnr(_) = options.quality {
            let patches = Patches::new(source, &group.layout, options);
            let plan = Plan::of_patches(source, &group.layout, &patches)?;
            group.patches = Some((patches, plan));
        }
        let fits = limits.admits(&group.tiles) && group.patches.iter().all(|(_, plan)| limits.admits(plan));
        (fits && group.working_bytes() <= limits.bytes).then_some(group)
    }

    /// The most GPU memory that a pass takes for an image, beside its upload.
    pub(super) fn working_bytes(&self) -> usize {
        let measuring = |(_, plan): &(_, Plan)| 2 * plan.shape.words as usize + plan.shape.coefficient_words();
        4 * self.patches.as_ref().map_or(0, measuring).max(2 * self.tiles.shape.words as usize)
    }
}

pub(super) struct Job<'a> {
    group: &'a Group<'a>,
    pub(super) source: Source<'a>,
    outcome: &'a OnceLock<Outcome>,
    pub(super) pass: Pass,
    /// For that pass, where the step is searched for.
    layout: Option<Layout>,
    /// The trials so far: the size at each step, or the error of each patch.
    sizes: Vec<(f32, u64)>,
    errors: Vec<(Trial, Vec<u64>)>,
}

impl<'a> Job<'a> {
    pub(super) fn new(group: &'a Group<'a>, (source, outcome): Input<'a>) -> Self {
        let pass = Pass { codes: true, rounded: false };
        let mut job = Self { group, source, outcome, pass, layout: None, sizes: Vec::new(), errors: Vec::new() };
        job.search();
        job
    }

    pub(super) fn layout(&self) -> &Layout {
        self.layout.as_ref().unwrap_or(&self.group.layout)
    }

    pub(super) fn plan(&self) -> &'a Plan {
        self.group.patches.as_ref().filter(|_| !self.pass.codes).map_or(&self.group.tiles, |(_, plan)| plan)
    }

    /// Takes the output of its pass. Returns whether it needs another.
    pub(super) fn advance(&mut self, output: Output) -> bool {
        let Some(outcome) = self.take(output).transpose() else { return true };
        self.outcome.get_or_init(|| outcome);
        false
    }

    pub(super) fn fail(&self, error: &Error) {
        self.outcome.get_or_init(|| Err(error.clone()));
    }

    fn take(&mut self, output: Output) -> Result<Option<(Htj2k, Vec<Dwt97Band>)>> {
        let (options, step) = (self.group.options, self.layout().quantization.step.unwrap_or_default());
        let (segments, bands) = match output {
            Output::Coded(segments, bands) => (segments, bands),
            Output::Errors(errors) => {
                self.errors.push((Trial { rounded: self.pass.rounded, step }, errors));
                self.search();
                return Ok(None);
            }
        };
        let mut blocks = CodedBlocks::new(self.layout());
        blocks.add(segments);
        let mut image = Htj2k::new(&self.source, self.layout(), options, blocks)?.coded_by_gpu();
        if let Quality::Ratio(ratio) = options.quality {
            self.sizes.push((step, image.byte_len()));
            self.search();
            // A step that has been tried is asked for only once the search has ended on it.
            if self.layout().quantization.step != Some(step) {
                return Ok(None);
            }
            rate::check_size(&mut image, rate::target(self.source.frame, ratio))?;
        }
        Ok(Some((image, bands)))
    }

    /// Sets the next pass to the trial that the search lacks, or else to coding at the step that it finds.
    fn search(&mut self) {
        let (codes, Trial { rounded, step }) = match (self.group.options.quality, &self.group.patches) {
            (Quality::Psnr(target), Some((patches, _))) => {
                let found = patches.search(target, |trial, extent| {
                    let (_, errors) = self.errors.iter().find(|(tried, _)| *tried == trial).ok_or(trial)?;
                    Ok(patches.within(extent).map(|index| errors[index]).sum())
                });
                (found.is_ok(), found.unwrap_or_else(|next| next))
            }
            (Quality::Ratio(ratio), _) => {
                let size =
                    |step| self.sizes.iter().find(|(tried, _)| *tried == step).map(|&(_, size)| size).ok_or(step);
                let found = rate::find_step(rate::target(self.source.frame, ratio), size);
                (true, Trial { rounded: false, step: found.map_or_else(|next| next, |(step, _)| step) })
            }
            _ => return,
        };
        self.pass = Pass { codes, rounded };
        self.layout = Some(self.group.layout.at_step(self.source.frame.precision, step));
    }
}
