//! A step of many rows, which the host leads so that fetches run behind the products.
//!
//! The step pauses before each layer's experts. Their products then run once for the hits, and once for each load
//! that the prefetcher brings, while the next load is on its way. A step so large that it will use nearly every expert
//! sends for a layer's first loads before the layer has chosen.
//!
//! Where kernels cannot call the host, a step of few rows pauses in the same places, and asks the server there.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use dwell_circuit::EdgeIdx;
use dwell_experts::Slot;
use dwell_runtime::{Buffer, Profile, Span};

use super::layers::routed_at;
use super::prefetch::Prefetcher;
use super::server::ExpertServer;
use super::tiers::Offload;
use crate::Result;
use crate::gpu::backend::{Command, Work};
use crate::gpu::class::StepClass;
use crate::gpu::commands::CommandList;
use crate::gpu::model::GpuModel;

/// From so many rows for each expert, on average, a step sends ahead.
const ROWS_TO_SEND_AHEAD: usize = 64;

/// What a step does at one layer with experts.
pub(in crate::gpu) struct Pause {
    layer: usize,
    /// Of the time that it waits for fetches.
    label: String,
    /// All since the last layer's products, and a copy of the choices to the host.
    before: CommandList,
    products: CommandList,
    /// Whether the misses are shared with the CPU, and not streamed.
    asks: bool,
}

/// Takes a step's commands up to its last products with experts, if the host leads it, and cuts them at each layer's.
pub(in crate::gpu) fn cut(model: &GpuModel, class: StepClass, commands: &mut Vec<Command>) -> Result<Vec<Pause>> {
    let (queue, mut pauses) = (&model.queue, Vec::new());
    let Some(offload) = model.offload.as_ref().filter(|it| it.plan.is_streamed(class) || it.plan.pauses_to_ask) else {
        return Ok(pauses);
    };
    let asks = !offload.plan.is_streamed(class);
    for (stage, index) in offload.plan.gates() {
        let is_product =
            |command: &Command| command.experts_of.is_some_and(|other| (stage..stage + 2).contains(&other));
        let Some(first) = commands.iter().position(is_product) else { continue };
        let (gate, route, _) = routed_at(&model.program, stage).expect("the plan has such stages");
        let [inputs, shares, ..] = &offload.exchange;
        let post = |&(to, edge): &(&Buffer, EdgeIdx)| {
            let from = model.layout.edge(edge).expect("a stage's edges have places");
            let bytes = 4 * class.rows.min(model.capacity.rows) * model.program.circuit.width(edge);
            let prepared = queue.prepare_copy(to, 0, &model.memory, from, bytes)?;
            Ok(Command { prepared, label: "choices".into(), waits: true, experts_of: None })
        };
        let posted = [(&offload.choices, route.experts), (inputs, gate.input.edge), (shares, route.shares)];
        let copies = posted[..if asks { 3 } else { 1 }].iter().map(post).collect::<Result<Vec<_>>>()?;
        let before = CommandList::new(queue, commands.drain(..first).chain(copies))?;

        let count = commands.iter().take_while(|command| is_product(command)).count();
        assert!(!commands[count..].iter().any(is_product), "a layer's products stand together");
        let [map, cache] = [Work::MapExperts { layer: index }, Work::CacheExperts { layer: index }]
            .map(|work| model.prepare(work, queue, &[]));
        let cache = cache?.into_iter().filter(|_| !asks);
        let products = CommandList::new(queue, map?.into_iter().chain(commands.drain(..count)).chain(cache))?;
        pauses.push(Pause {
            layer: index,
            label: format!("{}.fetch", model.program.stages[stage].label),
            before,
            products,
            asks,
        });
    }
    Ok(pauses)
}

/// What steps share.
pub(in crate::gpu) struct Streamer {
    prefetcher: Prefetcher,
    /// The lanes with a load, the oldest first, and each load's layer.
    sent: VecDeque<(usize, usize)>,
    loads: [Vec<Slot>; 2],
    /// The experts yet to be sent, the most urgent last, and their layer.
    wanted: Vec<usize>,
    wanted_layer: usize,
}

impl Streamer {
    /// Also fills the GPU's cache, tells `progress` of each part's bytes, and then starts filling the host's.
    pub(in crate::gpu) fn new(model: &GpuModel, offload: &Offload, progress: &mut dyn FnMut(u64)) -> Result<Self> {
        let ExpertServer { store, placer, slots, .. } = &mut *offload.server();
        let (mut prefetcher, mut lane) = (Prefetcher::new(model, offload, store)?, 0);
        for (index, layer) in offload.plan.layers.iter().enumerate() {
            for places in Vec::from_iter(placer.residents(index)).chunks(prefetcher.load(index)) {
                // SAFETY: the placer gave each expert a slot of its own, and no step has begun.
                unsafe { prefetcher.send(lane, store, index, places, *slots) }?;
                lane = 1 - lane;
                progress((places.len() * layer.slot_bytes()) as u64);
            }
        }
        (0..2).try_for_each(|lane| prefetcher.arrive(lane))?;
        // Only now, since the first step cannot start before the GPU's cache is full.
        store.start_filling();
        let most = offload.plan.most_experts();
        let (sent, loads) = (VecDeque::with_capacity(2), [(); 2].map(|()| Vec::with_capacity(most)));
        Ok(Self { prefetcher, sent, loads, wanted: Vec::with_capacity(most), wanted_layer: 0 })
    }

    /// Runs a step of so many rows up to the end of its last products with experts.
    pub(in crate::gpu) fn run(
        &mut self,
        offload: &Offload,
        pauses: &[Pause],
        rows: usize,
        profile: Option<&mut Profile>,
    ) -> Result<()> {
        let server = &mut *offload.server();
        let outcome = Step { streamer: self, server, offload, profile }.run(pauses, rows);
        self.sent.clear();
        self.wanted.clear();
        (0..2).try_for_each(|lane| self.prefetcher.arrive(lane))?;
        outcome
    }
}

struct Step<'a> {
    streamer: &'a mut Streamer,
    server: &'a mut ExpertServer,
    offload: &'a Offload,
    profile: Option<&'a mut Profile>,
}

impl Step<'_> {
    fn run(&mut self, pauses: &[Pause], rows: usize) -> Result<()> {
        if pauses.iter().all(|pause| pause.asks) {
            return pauses.iter().try_for_each(|pause| self.ask(pause, rows));
        }
        let layers = &self.offload.plan.layers;
        let ahead = |index: usize| {
            let layer = pauses.get(index)?.layer;
            (rows * layers[layer].route.top_k >= ROWS_TO_SEND_AHEAD * layers[layer].experts()).then_some(layer)
        };
        self.streamer.wanted_layer = usize::MAX;
        self.send(ahead(0))?;
        for (index, pause @ &Pause { layer, ref before, ref products, .. }) in pauses.iter().enumerate() {
            before.run(self.profile.as_deref_mut())?;
            self.server.read_choices(layer, rows)?;
            let (ExpertServer { placer, offered, choices, slots, .. }, streamer) =
                (&mut *self.server, &mut *self.streamer);
            let hits = placer.survey(layer, choices, &mut streamer.wanted);
            hits.iter().for_each(|slot| offered.push(slot.expert, *slots + slot.offset as u64, 0, 0));
            let on_their_way = || streamer.sent.iter().flat_map(|&(lane, _)| &streamer.loads[lane]);
            streamer.wanted.retain(|&expert| on_their_way().all(|slot| slot.expert != expert));
            streamer.wanted_layer = layer;
            // The hits go first, even if a load cannot be read: nothing may stay in the manifest.
            let sent = self.send(ahead(index + 1));
            self.multiply(products).and(sent)?;

            while let Some(&(lane, _)) = self.streamer.sent.front().filter(|&&(_, sent)| sent == layer) {
                self.receive(lane, pause)?;
                self.streamer.sent.pop_front();
                self.send(ahead(index + 1))?;
            }
        }
        Ok(())
    }

    /// Runs up to the end of a layer's products, while the CPU computes its share of the misses.
    fn ask(&mut self, &Pause { layer, ref before, ref products, .. }: &Pause, rows: usize) -> Result<()> {
        before.run(self.profile.as_deref_mut())?;
        self.server.place(layer, rows)?;
        let (prefetcher, ExpertServer { store, fetches, slots, .. }) = (&mut self.streamer.prefetcher, &*self.server);
        let mut multiply = || {
            for (places, lane) in fetches.chunks(prefetcher.load(layer)).zip([0, 1].into_iter().cycle()) {
                prefetcher.arrive(lane)?;
                // SAFETY: the server fetches only pinned experts, each to a slot that no product is using.
                unsafe { prefetcher.fetch(lane, store, layer, places, *slots) }?;
            }
            (0..2).try_for_each(|lane| prefetcher.arrive(lane))?;
            products.run(self.profile.as_deref_mut())
        };
        // The CPU must be done with the store, whatever has happened.
        multiply().and(self.server.await_cpu(layer))
    }

    /// Gives each free lane a load of the wanted experts. When there are none, the layer `next` wants all that it lacks.
    fn send(&mut self, next: Option<usize>) -> Result<()> {
        let (Streamer { prefetcher, sent, loads, wanted, wanted_layer }, server) =
            (&mut *self.streamer, &mut *self.server);
        while sent.len() < 2 {
            if let Some(next) = next.filter(|next| wanted.is_empty() && next != wanted_layer) {
                server.placer.absent(next, wanted);
                *wanted_layer = next;
            }
            if wanted.is_empty() {
                break;
            }
            let (layer, lane) = (*wanted_layer, sent.back().map_or(0, |&(lane, _)| 1 - lane));
            // Loads are even, so that each lasts as long as the products of the one before.
            let count = wanted.len().div_ceil(wanted.len().div_ceil(prefetcher.load(layer)));
            let (start, bytes) = (lane * self.offload.lane_bytes(), self.offload.plan.layers[layer].slot_bytes());
            let slot = |(index, expert): (usize, usize)| Slot { expert, offset: start + index * bytes };
            loads[lane].clear();
            loads[lane].extend(wanted.drain(wanted.len() - count..).rev().enumerate().map(slot));
            // SAFETY: the spots are in the lane's half of the transit area, whose last load has been multiplied.
            unsafe { prefetcher.send(lane, &mut server.store, layer, &loads[lane], server.slots) }?;
            server.placer.count_fetches(layer, count);
            sent.push_back((lane, layer));
        }
        Ok(())
    }

    /// Multiplies by a load's experts when they have arrived, and copies those that the cache wants.
    fn receive(&mut self, lane: usize, &Pause { layer, ref label, ref products, .. }: &Pause) -> Result<()> {
        let (ExpertServer { placer, offered, slots, .. }, began) = (&mut *self.server, Instant::now());
        self.streamer.prefetcher.arrive(lane)?;
        if let Some(profile) = &mut self.profile {
            let mut wait = Profile::default();
            wait.spans.push(Span::new(label, Duration::ZERO, began.elapsed()));
            profile.append(wait);
        }
        for &Slot { expert, offset } in &self.streamer.loads[lane] {
            if placer.is_chosen(expert) {
                let keep = placer.keep(layer, expert).map_or(0, |offset| *slots + offset as u64);
                offered.push(expert, *slots + offset as u64, 0, keep);
            }
        }
        self.multiply(products)
    }

    /// Runs the layer's products for the experts that have been offered.
    fn multiply(&mut self, products: &CommandList) -> Result<()> {
        if !self.server.offered.is_empty() {
            self.server.offered.publish()?;
            products.run(self.profile.as_deref_mut())?;
        }
        self.server.placer.release();
        Ok(())
    }
}
