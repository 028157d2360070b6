//! One batch on one lane: starting it, and collecting what it made.

use std::time::Instant;

use bytemuck::cast_slice_mut;
use dwell_runtime::{Buffer, Completion, PreparedGpu, Result};

use super::commands::{Batch, Kernels};
use super::lanes::{Lease, pinned};
use super::plan::{BandPlace, Plan};
use crate::codestream::{CodedBlocks, Segments, band_order};
use crate::profile::{Dwt97Band, Probe, Stage};
use crate::transform::band_gain;

/// A lane keeps the commands of this many kinds of batch.
const KEPT_COMMANDS: usize = 8;

pub(super) struct Flight<'a> {
    plan: &'a Plan,
    batch: Batch,
    lane: Lease<'a>,
    /// None if it was measured, and so has run already.
    completion: Option<Completion>,
    bands: Option<Buffer>,
}

/// What the card made of a picture.
pub(super) struct Coded {
    pub(super) blocks: CodedBlocks,
    pub(super) bands: Vec<Dwt97Band>,
}

impl<'a> Flight<'a> {
    /// The lane must have the upload in its `staged`. With a probe, it runs to its end and is timed.
    pub(super) fn start(
        kernels: &Kernels,
        plan: &'a Plan,
        batch: Batch,
        mut lane: Lease<'a>,
        probe: Option<&Probe>,
    ) -> Result<Self> {
        if let Some(probe) = probe {
            let wanted = probe.wants_bands && plan.layout.quantization.step.is_some();
            let allocate = || pinned(lane.queue.device(), batch.places().second);
            let bands = wanted.then(|| probe.time(Stage::Bands, allocate)).transpose()?;
            measure(&lane, batch.commands(kernels, &lane, bands.as_ref())?, probe)?;
            return Ok(Self { plan, batch, lane, completion: None, bands });
        }
        let prepared = match lane.prepared.iter().position(|(known, _)| *known == batch) {
            Some(index) => lane.prepared.remove(index).1,
            None => {
                let commands = batch.commands(kernels, &lane, None)?;
                let chain: Vec<_> = commands.into_iter().map(|(_, command)| (command, true)).collect();
                // SAFETY: each command waits for the one before.
                unsafe { lane.queue.prepare_batch(&chain) }?
            }
        };
        // SAFETY: the lease keeps all others from the lane's buffers, and `finish` waits before it reads them.
        let completion = Some(unsafe { prepared.dispatch() }?);
        lane.prepared.insert(0, (batch, prepared));
        lane.prepared.truncate(KEPT_COMMANDS);
        Ok(Self { plan, batch, lane, completion, bands: None })
    }

    /// Waits, and gives each picture's blocks, or None if the card refused its scan.
    pub(super) fn finish(mut self, probe: Option<&Probe>) -> Result<Vec<Option<Coded>>> {
        self.completion.as_ref().map_or(Ok(()), Completion::wait)?;
        let (started, places, count) = (Instant::now(), self.batch.places(), self.batch.count);
        let mut status = vec![0u32; places.status_bytes / 4];
        self.lane.results.read(0, cast_slice_mut(&mut status))?;
        let (total, (refused, lengths)) = (status[0] as usize, status[1..].split_at(count));
        let has_status = Instant::now();

        let (mut at, mut moved) = (places.status_bytes, total.next_multiple_of(16));
        if at + moved > self.lane.results.len() {
            self.lane.reserve([0, at + moved])?;
            let copy = self.lane.queue.prepare_copy(&self.lane.results, at, &self.lane.memory, places.second, total)?;
            // SAFETY: the lease keeps all others from the lane's buffers, and the read comes after the wait.
            unsafe { copy.dispatch() }?.wait()?;
            moved = total;
        }
        let mut pictures = Vec::with_capacity(count);
        for (&refused, lengths) in refused.iter().zip(lengths.chunks(self.plan.blocks.len())) {
            let (mut segments, mut end) = (Segments::default(), 0);
            for (number, &len) in lengths.iter().enumerate().filter(|&(_, &len)| len > 0) {
                segments.blocks.push((number, end..end + len));
                end += len.next_multiple_of(4);
            }
            segments.bytes = vec![0; end as usize];
            self.lane.results.read(at, &mut segments.bytes)?;
            at += end as usize;
            let mut blocks = CodedBlocks::new(&self.plan.layout);
            blocks.add(segments);
            pictures.push((refused == 0).then_some(Coded { blocks, bands: Vec::new() }));
        }
        self.lane.give_back();

        let Some(probe) = probe else { return Ok(pictures) };
        probe.add(Stage::Status, has_status - started);
        probe.add(Stage::Output, has_status.elapsed());
        let sound = pictures.iter().flatten().count();
        probe.count(|counts| {
            counts.resident_dct_handoff_count += sound * self.plan.shape.components as usize;
            counts.resident_dwt_handoff_count += sound * self.plan.bands;
            counts.ht_status_readback_bytes += places.status_bytes as u64;
            counts.ht_output_readback_bytes += moved as u64;
            counts.readback_bytes += self.bands.as_ref().map_or(0, |_| places.second as u64);
        });
        if let Some(buffer) = &self.bands {
            for (index, coded) in
                pictures.iter_mut().enumerate().filter_map(|(index, coded)| Some((index, coded.as_mut()?)))
            {
                coded.bands = probe.time(Stage::Bands, || unpack_bands(self.plan, buffer, index))?;
            }
        }
        Ok(pictures)
    }
}

/// Runs the commands between time stamps, and counts those that the timings ask about.
fn measure(lane: &Lease<'_>, commands: Vec<(Stage, PreparedGpu)>, probe: &Probe) -> Result<()> {
    let (stages, chain): (Vec<_>, Vec<_>) =
        commands.into_iter().map(|(stage, command)| (stage, (command, true))).unzip();
    let labels: Vec<_> = stages.iter().map(|stage| format!("{stage:?}")).collect();
    // SAFETY: each command waits for the one before, and the lease keeps all others from the lane's buffers.
    let profile = unsafe { lane.queue.prepare_profiled_batch(&chain, &labels)?.run() }?;
    for (stage, span) in stages.into_iter().zip(profile.spans) {
        probe.add(stage, span.duration);
        probe.count(|counts| match stage {
            Stage::Upload => counts.pack_upload_transfers += 1,
            Stage::Cleanup => counts.ht_codeblock_dispatches += 1,
            Stage::Status => counts.ht_status_readback_transfers += 1,
            Stage::Output => counts.ht_output_readback_transfers += 1,
            Stage::Bands => counts.readback_transfers += 1,
            _ => {}
        });
    }
    Ok(())
}

fn unpack_bands(plan: &Plan, buffer: &Buffer, picture: usize) -> Result<Vec<Dwt97Band>> {
    let (mut all, mut bands) = (vec![0f32; plan.samples], Vec::new());
    buffer.read(4 * picture * plan.shape.words as usize, cast_slice_mut(&mut all))?;
    let components = plan.shape.components as usize;
    for (index, plane) in plan.planes.iter().enumerate() {
        for (level, kind) in band_order(plan.layout.levels) {
            let (BandPlace { rect, start, stride }, gain) =
                (plane.band(level, kind), band_gain(plane.rect(), level, kind));
            let mut band = Dwt97Band::new(index / components, index % components, level, kind, rect);
            for y in (0..rect.height()).filter(|_| rect.width() > 0) {
                band.push(&all[start + y * stride..], gain);
            }
            bands.push(band);
        }
    }
    Ok(bands)
}
