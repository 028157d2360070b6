//! Moves experts that are about to leave the GPU's cache to the host's, between steps.

use dwell_experts::WriteBack;
use dwell_kernels::gpu::Address;
use dwell_runtime::Buffer;

use super::layers::Layer;
use super::manifest::ManifestWriter;
use super::server::ExpertServer;
use super::tiers::Offload;
use super::unpacking::Unpacking;
use crate::Result;
use crate::gpu::backend::{Command, Work};
use crate::gpu::model::GpuModel;
use crate::gpu::pinned::pinned;

pub(in crate::gpu) struct Writer {
    /// On the GPU, since every thread reads it.
    manifest: ManifestWriter,
    /// For each layer, the first one whose matrices have the same formats and sizes.
    kinds: Vec<usize>,
    /// For each such first layer, unless its experts cannot be restored bit for bit from their slots.
    commands: Vec<Option<Vec<Command>>>,
    /// Each with its address on the host.
    leaving: Vec<(WriteBack, Address)>,
}

impl Writer {
    /// There is none if the host holds every expert. It uses the transit area, so no step may have begun.
    pub(in crate::gpu) fn new(model: &GpuModel) -> Result<Option<Self>> {
        let Some(offload) = model.offload.as_ref().filter(|it| !it.server().store.is_in_memory()) else {
            return Ok(None);
        };
        let (layers, most) = (&offload.plan.layers, offload.plan.most_experts());
        let shapes = |layer: &Layer| {
            layer
                .weights()
                .map(|weight| weight.map(|it| model.program.weight(it)).map(|it| (it.format, it.rows, it.columns)))
        };
        let kind = |layer| layers.iter().take_while(|other| shapes(other) != shapes(layer)).count();
        let mut writer = Self {
            manifest: ManifestWriter::over(model.device().allocate(ManifestWriter::bytes(most))?, most),
            kinds: layers.iter().map(kind).collect(),
            commands: Vec::new(),
            leaving: Vec::with_capacity(layers.len() * most),
        };
        for layer in 0..layers.len() {
            let is_reachable = offload.staging.is_none() && offload.server().store.is_pinned(layer);
            let is_needed = writer.kinds[layer] == layer && is_reachable;
            let commands = if is_needed { writer.prepare(model, offload, layer)? } else { None };
            writer.commands.push(commands);
        }
        Ok(Some(writer))
    }

    /// Readies both caches for a step of so many rows. If the GPU has work to do for that, `make_way` comes first.
    pub(in crate::gpu) fn rebalance(
        &mut self,
        offload: &Offload,
        rows: usize,
        make_way: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Self { manifest, kinds, commands, leaving } = self;
        leaving.clear();
        let slots = {
            let ExpertServer { store, placer, slots, .. } = &mut *offload.server();
            store.rebalance(placer, rows, |layer| commands[kinds[layer]].is_some(), |it, to| leaving.push((it, to)));
            *slots
        };
        if !leaving.is_empty() {
            make_way()?;
        }
        leaving.sort_unstable_by_key(|(it, _)| kinds[it.layer]);
        let alike = leaving.chunk_by(|(a, _), (b, _)| kinds[a.layer] == kinds[b.layer]);
        for moves in alike.flat_map(|moves| moves.chunks(offload.plan.most_experts())) {
            let commands = commands[kinds[moves[0].0.layer]].as_ref().expect("the store was told which layers can be");
            let places = moves.iter().map(|&(WriteBack { slot, .. }, to)| (slots + slot.offset as u64, to));
            // SAFETY: no step is running, and the store gave each expert a pinned slot that nothing else is using.
            unsafe { run(manifest, commands, places) }?;
        }
        Ok(())
    }

    /// Learns how a layer's matrices are repacked, and tries the inverse on an expert of noise.
    fn prepare(&mut self, model: &GpuModel, offload: &Offload, index: usize) -> Result<Option<Vec<Command>>> {
        let (layer, manifest, gpu) = (&offload.plan.layers[index], &mut self.manifest, model.device());
        let (starts, slot) = (layer.source.starts(), offload.server().slots);
        // An expert on its way in, and then one on its way out.
        let (experts, list) = (pinned(gpu, 2 * starts[3])?, model.address(&manifest.buffer)?);
        let (source, transit) = (model.address(&experts)?, (slot - model.address(&offload.memory)?) as usize);
        let buffers = [&offload.memory, &manifest.buffer];
        let fetch = model.prepare(Work::Prefetch { layer: index, manifest: list }, &model.queue, &buffers)?;

        let (mut tables, mut terms, height) = (Vec::<Buffer>::new(), [(0, 0); 3], model.backend.row_alignment());
        let weights = layer.weights().map(|weight| weight.map(|weight| model.program.weight(weight)));
        let parts = || weights.iter().enumerate().filter_map(|(part, weight)| Some((part, (*weight)?)));
        if parts().any(|(_, weight)| weight.rows < height) {
            return Ok(None);
        }
        for (part, weight) in parts() {
            let repack = |strip: &[u32]| {
                let mut packed = vec![0; model.backend.matrix_bytes(weight.format, height, weight.columns) / 4];
                experts.write(starts[part], bytemuck::cast_slice(strip))?;
                // SAFETY: the buffer holds an expert, and nothing else uses the transit area, which holds two.
                unsafe { run(manifest, &fetch, [(slot, source)]) }?;
                offload.memory.read(transit + layer.starts[part], bytemuck::cast_slice_mut(&mut packed))?;
                Ok(packed)
            };
            let (words, recoding) = (height * weight.row_bytes() / 4, model.backend.recoding(weight.format));
            let Some(unpacking) = Unpacking::learn(words, weight.format.block_bytes(), recoding, repack)? else {
                return Ok(None);
            };
            let table = gpu.allocate(size_of_val(&unpacking.terms[..]))?;
            table.write(0, bytemuck::cast_slice(&unpacking.terms))?;
            terms[part] = (model.address(&table)?, unpacking.term_count);
            tables.push(table);
        }
        let buffers = Vec::from_iter(tables.iter().chain([&offload.memory, &manifest.buffer]));
        let commands =
            model.prepare(Work::WriteBack { layer: index, manifest: list, terms }, &model.queue, &buffers)?;

        let (sent, mut returned) = (noise(starts[3]), vec![0; starts[3]]);
        experts.write(0, &sent)?;
        // SAFETY: as above, and the buffer holds a second expert.
        unsafe {
            run(manifest, &fetch, [(slot, source)])?;
            run(manifest, &commands, [(slot, source + starts[3] as u64)])?;
        }
        experts.read(starts[3], &mut returned)?;
        let mut ranges = parts().map(|(part, weight)| starts[part]..starts[part] + weight.rows * weight.row_bytes());
        Ok(ranges.all(|range| sent[range.clone()] == returned[range]).then_some(commands))
    }
}

/// Has `commands` move experts between these slots and addresses on the host, and waits for them.
///
/// # Safety
/// The commands read this manifest, which holds so many. Each slot and each address has room for an expert of their
/// layer, and nothing else uses it meanwhile.
unsafe fn run(
    manifest: &mut ManifestWriter,
    commands: &[Command],
    places: impl IntoIterator<Item = (Address, Address)>,
) -> Result<()> {
    places.into_iter().for_each(|(slot, address)| manifest.push(0, slot, address, 0));
    manifest.publish()?;
    // SAFETY: the caller vouches for the memory, and each command has ended before the next.
    Ok(commands.iter().try_for_each(|command| unsafe { command.prepared.dispatch() }?.wait())?)
}

/// No nibble is 8. That is FP4's negative zero, which comes back as the positive one, and no product changes for it.
fn noise(len: usize) -> Vec<u8> {
    let mut state = 1_u64;
    let mut nibble = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        Some((state >> 60) as u8).filter(|&nibble| nibble != 8).unwrap_or(0)
    };
    (0..len).map(|_| nibble() << 4 | nibble()).collect()
}
