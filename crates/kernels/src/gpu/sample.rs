//! What the host gives a GPU to sample with.
//!
//! An [`Encoder`] turns a row's settings and draw into a [`SampleRequest`] and, if there is a bias, a penalty or a
//! mask, into *extras*, which the kernel reads from the host's memory. The extras are, in 32-bit words:
//!
//! 1. for each group of tokens, and then for the end, how many adjustments come before it;
//! 2. the [`SampleAdjustment`]s, by rising token, no token twice;
//! 3. if there is a mask, a bit for each token of each group.

use std::f32::consts::LOG2_E;

use super::header::shared;
use crate::sample::{Choice, Draw, Settings, uniform};

/// The tokens that a warp reads at once.
pub const SAMPLE_GROUP: usize = 128;
const SAMPLE_NOTHING_ALLOWED: u32 = u32::MAX;
const SAMPLE_NOT_FINITE: u32 = u32::MAX - 1;

shared! {
    const SAMPLE_GROUP: i32, SAMPLE_NOTHING_ALLOWED: u32, SAMPLE_NOT_FINITE: u32;

    /// How one row's token is chosen.
    SampleRequest {
        /// The tokens kept: 1 takes the likeliest, and 0 keeps all.
        top_k: u32,
        /// Turns a difference of logits into the base-2 logarithm of a ratio of weights.
        sharpness: f32,
        /// The share of the weight kept.
        top_p: f32,
        /// How far below the best logit min-p keeps tokens.
        reach: f32,
        /// Where the draw falls in the kept weight, in units of 2^-32 of it.
        point: u32,
        /// Divides a recent token's logit if it is positive, and multiplies it if not.
        repeat_penalty: f32,
        /// Taken from a recent token's logit for each time that it occurs.
        frequency_penalty: f32,
        /// Taken from a recent token's logit once.
        presence_penalty: f32,
        /// How many adjustments the row's extras hold.
        adjustments: u32,
        /// Whether they hold a mask.
        masked: u32,
    }

    /// What changes one token's logit.
    SampleAdjustment {
        /// The token.
        token: u32,
        /// Added first.
        bias: f32,
        /// How often it is among the recent tokens.
        count: u32,
    }
}

/// How far apart the rows' extras lie, which is the most that one row can have.
pub fn extras_bytes(vocabulary: usize) -> usize {
    let groups = vocabulary.div_ceil(SAMPLE_GROUP);
    (4 * (groups + 1) + vocabulary * size_of::<SampleAdjustment>() + groups * SAMPLE_GROUP / 8).next_multiple_of(256)
}

/// The meaning of the word that the kernel writes for a row.
pub fn decode(word: u32) -> Choice {
    match word {
        SAMPLE_NOTHING_ALLOWED => Choice::NothingAllowed,
        SAMPLE_NOT_FINITE => Choice::NotFinite,
        token => Choice::Token(token),
    }
}

/// Prepares what the kernel reads. It allocates only when it is made.
#[derive(Debug)]
pub struct Encoder {
    /// By token: one more than its place in `adjustments`. All zero between calls.
    places: Vec<u32>,
    adjustments: Vec<SampleAdjustment>,
    extras: Vec<u32>,
}

impl Encoder {
    /// For rows of this many logits.
    pub fn new(vocabulary: usize) -> Self {
        Self {
            places: vec![0; vocabulary],
            adjustments: Vec::with_capacity(vocabulary),
            extras: Vec::with_capacity(extras_bytes(vocabulary) / 4),
        }
    }

    /// A row's request, and its extras, which are empty unless the kernel will read them.
    pub fn encode(&mut self, settings: &Settings, draw: &Draw<'_>) -> (SampleRequest, &[u8]) {
        self.collect_adjustments(draw.bias, draw.penalised(settings));
        self.extras.clear();
        if !self.adjustments.is_empty() || draw.allowed.is_some() {
            self.write_extras(draw.allowed);
        }
        let sharpness = settings.temperature.recip().min(f32::MAX);
        // Even a min-p of 1 keeps the tokens whose weights round to the best one's.
        let reach = (-settings.min_p.ln()).max(f32::EPSILON / 4.0) / sharpness;
        let top_k = if settings.top_k < self.places.len() { settings.top_k as u32 } else { 0 };
        let request = SampleRequest {
            top_k: if settings.temperature <= 0.0 { 1 } else { top_k },
            sharpness: (sharpness * LOG2_E).min(f32::MAX),
            top_p: settings.top_p,
            reach: if settings.min_p > 0.0 { reach } else { f32::INFINITY },
            point: (uniform(draw.seed, draw.position) * (1u64 << 32) as f64) as u32,
            repeat_penalty: settings.repeat_penalty,
            frequency_penalty: settings.frequency_penalty,
            presence_penalty: settings.presence_penalty,
            adjustments: self.adjustments.len() as u32,
            masked: u32::from(draw.allowed.is_some()),
        };
        (request, bytemuck::cast_slice(&self.extras))
    }

    fn collect_adjustments(&mut self, bias: &[(u32, f32)], recent: &[u32]) {
        self.adjustments.clear();
        let biases = bias.iter().map(|&(token, bias)| (token, bias, 0));
        for (token, bias, count) in biases.chain(recent.iter().map(|&token| (token, 0.0, 1))) {
            let Some(place) = self.places.get_mut(token as usize) else { continue };
            if *place == 0 {
                self.adjustments.push(SampleAdjustment { token, bias: 0.0, count: 0 });
                *place = self.adjustments.len() as u32;
            }
            let adjustment = &mut self.adjustments[*place as usize - 1];
            adjustment.bias += bias;
            adjustment.count += count;
        }
        self.adjustments.iter().for_each(|adjustment| self.places[adjustment.token as usize] = 0);
        self.adjustments.sort_unstable_by_key(|adjustment| adjustment.token);
    }

    fn write_extras(&mut self, allowed: Option<&[u32]>) {
        let groups = self.places.len().div_ceil(SAMPLE_GROUP);
        for (index, adjustment) in self.adjustments.iter().enumerate() {
            self.extras.resize(adjustment.token as usize / SAMPLE_GROUP + 1, index as u32);
        }
        self.extras.resize(groups + 1, self.adjustments.len() as u32);
        self.extras.extend(bytemuck::cast_slice::<_, u32>(&self.adjustments));
        if let Some(allowed) = allowed {
            self.extras.extend(allowed.iter().copied().chain(std::iter::repeat(0)).take(groups * SAMPLE_GROUP / 32));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extras_index_the_merged_adjustments_and_pad_the_mask() {
        let mut encoder = Encoder::new(300);
        let draw = Draw {
            recent: &[299, 5, 300, 299],
            bias: &[(7, 1.0), (299, 0.5), (7, 1.0)],
            allowed: Some(&[9]),
            ..Draw::default()
        };
        let penalised = Settings { presence_penalty: 1.0, ..Settings::default() };
        let adjustments = [5, 0, 1, 7, 2f32.to_bits(), 0, 299, 0.5f32.to_bits(), 2];
        let expected = [&[0, 2, 2, 3][..], &adjustments, &[9], &[0; 11]].concat();
        for _ in 0..2 {
            let (request, extras) = encoder.encode(&penalised, &draw);
            assert_eq!((request.adjustments, request.masked), (3, 1));
            assert_eq!(bytemuck::cast_slice::<_, u32>(extras), expected);
        }
        assert!(encoder.encode(&Settings::default(), &Draw { recent: &[1], ..Draw::default() }).1.is_empty());
    }
}
