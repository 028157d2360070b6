//! A step of many rows, which the host leads so that fetches run behind the products.
//!
//! The step pauses before each layer's experts. Their products then run once for the hits, and once for each load
//! that the courier brings, while the next load is on its way. A step so large that it will use nearly every expert
//! sends for a layer's first loads before the layer has chosen.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use dwell_experts::Spot;
use dwell_runtime::{Profile, Span};

use super::Offload;
use super::courier::Courier;
use super::desk::Desk;
use crate::Result;
use crate::cuda::card::Card;
use crate::cuda::lower::Launch;
use crate::cuda::piece::Piece;
use crate::cuda::step::StepClass;

/// From so many rows for each expert, on average, a step sends ahead.
const ROWS_TO_SEND_AHEAD: usize = 64;

/// What a step does at one layer with experts.
pub(in crate::cuda) struct Pause {
    layer: usize,
    /// All since the last layer's products, and a copy of the choices to the host.
    before: Piece,
    turn: Piece,
}

/// Cuts a step's launches at the products with experts. Gives the pauses, and the launches after the last.
pub(in crate::cuda) fn cut(
    card: &Card,
    class: StepClass,
    mut launches: Vec<Launch>,
    piece: impl Fn(Vec<Launch>) -> Result<Piece>,
) -> Result<(Vec<Pause>, Vec<Launch>)> {
    let (placed, mut pauses) = (card.placed()?, Vec::new());
    let Some(offload) = card.offload.as_ref().filter(|offload| offload.weave.is_streamed(class)) else {
        return Ok((pauses, launches));
    };
    for (index, layer) in offload.weave.layers.iter().enumerate() {
        let is_product =
            |launch: &Launch| launch.reads_experts && (layer.stage..layer.stage + 2).contains(&launch.stage);
        let Some(first) = launches.iter().position(is_product) else { continue };
        let mut before = piece(launches.drain(..first).collect())?;
        let choices = card.layout.edge(layer.route.experts).expect("a stage's output has a place");
        let len = 4 * class.rows * layer.route.top_k;
        before.push("choices", card.queue.prepare_copy(&offload.choices, 0, &card.memory, choices, len)?)?;

        let count = launches.iter().take_while(|launch| is_product(launch)).count();
        assert!(!launches[count..].iter().any(is_product), "a layer's products stand together");
        let [point, keep] = offload.weave.turn(&placed, index);
        let turn = piece([point].into_iter().chain(launches.drain(..count)).chain([keep]).collect())?;
        pauses.push(Pause { layer: index, before, turn });
    }
    Ok((pauses, launches))
}

/// What steps share.
pub(in crate::cuda) struct Streamer {
    courier: Courier,
    /// The lanes with a load, the oldest first, and each load's layer.
    sent: VecDeque<(usize, usize)>,
    loads: [Vec<Spot>; 2],
    /// The experts yet to be sent, the most urgent last, and their layer.
    wanted: Vec<usize>,
    wanted_layer: usize,
}

impl Streamer {
    /// Also fills the cache, and tells `progress` of each part's bytes.
    pub(in crate::cuda) fn new(card: &Card, offload: &Offload, progress: &mut dyn FnMut(u64)) -> Result<Self> {
        let Desk { store, placer, slots, .. } = &mut *offload.desk();
        let (mut courier, mut lane) = (Courier::new(card, offload, store)?, 0);
        for (index, layer) in offload.weave.layers.iter().enumerate() {
            for spots in Vec::from_iter(placer.residents(index)).chunks(courier.load(index)) {
                // SAFETY: the placer gave each expert a slot of its own, and no step has begun.
                unsafe { courier.send(lane, store, index, spots, *slots) }?;
                lane = 1 - lane;
                progress((spots.len() * layer.slot_bytes()) as u64);
            }
        }
        (0..2).try_for_each(|lane| courier.arrive(lane))?;
        let most = offload.weave.most_experts();
        let (sent, loads) = (VecDeque::with_capacity(2), [(); 2].map(|()| Vec::with_capacity(most)));
        Ok(Self { courier, sent, loads, wanted: Vec::with_capacity(most), wanted_layer: 0 })
    }

    /// Runs a step of so many rows up to the end of its last products with experts.
    pub(in crate::cuda) fn run(
        &mut self,
        offload: &Offload,
        pauses: &[Pause],
        rows: usize,
        profile: Option<&mut Profile>,
    ) -> Result<()> {
        let desk = &mut *offload.desk();
        let outcome = Step { streamer: self, desk, offload, profile }.run(pauses, rows);
        self.sent.clear();
        self.wanted.clear();
        (0..2).try_for_each(|lane| self.courier.arrive(lane))?;
        outcome
    }
}

struct Step<'a> {
    streamer: &'a mut Streamer,
    desk: &'a mut Desk,
    offload: &'a Offload,
    profile: Option<&'a mut Profile>,
}

impl Step<'_> {
    fn run(&mut self, pauses: &[Pause], rows: usize) -> Result<()> {
        let layers = &self.offload.weave.layers;
        let ahead = |index: usize| {
            let layer = pauses.get(index)?.layer;
            (rows * layers[layer].route.top_k >= ROWS_TO_SEND_AHEAD * layers[layer].experts()).then_some(layer)
        };
        self.streamer.wanted_layer = usize::MAX;
        self.send(ahead(0))?;
        for (index, &Pause { layer, ref before, ref turn }) in pauses.iter().enumerate() {
            before.run(self.profile.as_deref_mut())?;
            self.desk.read_choices(layer, rows)?;
            let (Desk { placer, offered, choices, slots, .. }, streamer) = (&mut *self.desk, &mut *self.streamer);
            let hits = placer.survey(layer, choices, &mut streamer.wanted);
            hits.iter().for_each(|spot| offered.push(spot.expert, *slots + spot.offset as u64, 0, 0));
            let on_their_way = || streamer.sent.iter().flat_map(|&(lane, _)| &streamer.loads[lane]);
            streamer.wanted.retain(|&expert| on_their_way().all(|spot| spot.expert != expert));
            streamer.wanted_layer = layer;
            // The hits go first, even if a load cannot be read: nothing may stay in the manifest.
            let sent = self.send(ahead(index + 1));
            self.multiply(turn).and(sent)?;

            while let Some(&(lane, _)) = self.streamer.sent.front().filter(|&&(_, sent)| sent == layer) {
                self.receive(lane, layer, turn)?;
                self.streamer.sent.pop_front();
                self.send(ahead(index + 1))?;
            }
        }
        Ok(())
    }

    /// Gives each free lane a load of the wanted experts. When there are none, the layer `next` wants all that it lacks.
    fn send(&mut self, next: Option<usize>) -> Result<()> {
        let (Streamer { courier, sent, loads, wanted, wanted_layer }, desk) = (&mut *self.streamer, &mut *self.desk);
        while sent.len() < 2 {
            if let Some(next) = next.filter(|next| wanted.is_empty() && next != wanted_layer) {
                desk.placer.absent(next, wanted);
                *wanted_layer = next;
            }
            if wanted.is_empty() {
                break;
            }
            let (layer, lane) = (*wanted_layer, sent.back().map_or(0, |&(lane, _)| 1 - lane));
            // Loads are even, so that each lasts as long as the products of the one before.
            let count = wanted.len().div_ceil(wanted.len().div_ceil(courier.load(layer)));
            let (start, bytes) = (lane * self.offload.lane_bytes(), self.offload.weave.layers[layer].slot_bytes());
            let spot = |(index, expert): (usize, usize)| Spot { expert, offset: start + index * bytes };
            loads[lane].clear();
            loads[lane].extend(wanted.drain(wanted.len() - count..).rev().enumerate().map(spot));
            // SAFETY: the spots are in the lane's half of the transit area, whose last load has been multiplied.
            unsafe { courier.send(lane, &mut desk.store, layer, &loads[lane], desk.slots) }?;
            desk.placer.count_fetches(layer, count);
            sent.push_back((lane, layer));
        }
        Ok(())
    }

    /// Multiplies by a load's experts when they have arrived, and copies those that the cache wants.
    fn receive(&mut self, lane: usize, layer: usize, turn: &Piece) -> Result<()> {
        let (Desk { placer, offered, slots, .. }, began) = (&mut *self.desk, Instant::now());
        self.streamer.courier.arrive(lane)?;
        if let Some(profile) = &mut self.profile {
            let mut wait = Profile::default();
            wait.spans.push(Span::new(turn.first_label().replace(".point", ".fetch"), Duration::ZERO, began.elapsed()));
            profile.append(wait);
        }
        for &Spot { expert, offset } in &self.streamer.loads[lane] {
            if placer.is_chosen(expert) {
                let keep = placer.keep(layer, expert).map_or(0, |offset| *slots + offset as u64);
                offered.push(expert, *slots + offset as u64, 0, keep);
            }
        }
        self.multiply(turn)
    }

    /// Runs the layer's products for the experts that have been offered.
    fn multiply(&mut self, turn: &Piece) -> Result<()> {
        if !self.desk.offered.is_empty() {
            self.desk.offered.publish()?;
            turn.run(self.profile.as_deref_mut())?;
        }
        self.desk.placer.release();
        Ok(())
    }
}
