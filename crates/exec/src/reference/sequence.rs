//! The ops that look back along a sequence.

use dwell_circuit::internal::{Attention, Convolution, DeltaRule, Indexer, NgramTable, Pairing, Rope, State};
use dwell_formats::Format;
use dwell_kernels::layout::Row;
use dwell_kernels::scalar;

use super::states::States;
use crate::Program;

/// One row of a step, and what it may look at.
pub(super) struct Place<'a> {
    pub(super) program: &'a Program,
    pub(super) states: &'a mut States,
    /// By weight, the values of those that are vectors.
    pub(super) vectors: &'a [Vec<f32>],
    pub(super) row: &'a Row,
}

pub(super) fn turn(values: &mut [f32], position: u32, rope: Rope, frequencies: &[f32]) {
    for head in values.chunks_exact_mut(rope.head_dim) {
        let pairs = &mut head[..2 * frequencies.len()];
        scalar::rope(pairs, position + rope.offset, frequencies, rope.pairing == Pairing::Adjacent);
        pairs.iter_mut().for_each(|value| *value *= rope.magnitude);
    }
}

impl Place<'_> {
    pub(super) fn store(&mut self, attention: Attention, key: &[f32], value: &[f32]) {
        let entry = self.states.entry_mut(attention.state, self.row);
        entry.iter_mut().zip(key.iter().chain(value)).for_each(|(entry, value)| *entry = *value);
        // Eight bits lose enough to count as part of the result.
        if let State::Full { format: Format::Q8_0, .. } = self.program.circuit.states()[attention.state.0] {
            let mut bytes = [0; Format::Q8_0.block_bytes()];
            for block in entry.chunks_exact_mut(Format::Q8_0.block_len()) {
                Format::Q8_0.encode(block, &mut bytes);
                Format::Q8_0.decode(&bytes, block);
            }
        }
    }

    /// In sparse attention, a `group` has so many positions.
    pub(super) fn attend(
        &self,
        attention: Attention,
        queries: &[f32],
        [for_values, relative, row_sinks, groups]: [Option<&[f32]>; 4],
        group: Option<usize>,
        out: &mut [f32],
    ) {
        let state = self.program.circuit.states()[attention.state.0];
        let (kv_heads, head_dim) = state.heads().expect("the loader gives attention keys and values");
        let (width, end) = (kv_heads * head_dim, self.row.position as usize + 1);
        let start = if let State::Windowed { window, .. } = state { end.saturating_sub(window) } else { 0 };
        let seen = |position: &usize| {
            group.zip(groups).is_none_or(|(group, groups)| {
                let (own, whole) = (position / group, end / group);
                own == whole || groups[..whole.min(groups.len())].contains(&(own as f32))
            })
        };
        let value_dim = state.value_dim();
        for (head, (query, out)) in queries.chunks_exact(head_dim).zip(out.chunks_exact_mut(value_dim)).enumerate() {
            let (kv_head, for_value) =
                (head / (queries.len() / width), for_values.and_then(|all| all.chunks(value_dim).nth(head)));
            let bias = |distance: usize| {
                let distances = attention.distances?;
                let dim = self.program.weight(distances).columns;
                Some(scalar::dot(
                    relative?.chunks(dim).nth(head)?,
                    self.vectors[distances.0].chunks(dim).nth(distance)?,
                ))
            };
            let past = (start..end).filter(seen).map(|position| {
                let (keys, values) = self.states.entry(attention.state, self.row, position).split_at(width);
                let (key, value) =
                    (&keys[kv_head * head_dim..][..head_dim], &values[kv_head * value_dim..][..value_dim]);
                let score = scalar::dot(query, key) + for_value.map_or(0.0, |query| scalar::dot(query, value));
                (attention.scale * score + bias(end - 1 - position).unwrap_or(0.0), value)
            });
            let sinks = row_sinks.or(attention.sinks.map(|sinks| &self.vectors[sinks.0][..]));
            scalar::attend(past, sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]), out);
        }
    }

    /// Every group's key is made anew. `scratch` holds one, and then the scores.
    pub(super) fn index(&self, indexer: Indexer, queries: &[f32], scratch: &mut Vec<f32>, out: &mut [f32]) {
        let Indexer { state, key_norm, rope, group, top, .. } = indexer;
        let groups = (self.row.position as usize + 1) / group;
        scratch.resize(rope.head_dim + groups, 0.0);
        let (key, scores) = scratch.split_at_mut(rope.head_dim);
        for (first, score) in (0..).step_by(group).zip(&mut *scores) {
            key.fill(0.0);
            (first..first + group).for_each(|at| scalar::add_scaled(key, self.states.entry(state, self.row, at), 1.0));
            key.iter_mut().for_each(|sum| *sum /= group as f32);
            scalar::rms_norm(key, &self.vectors[key_norm.weight.0], key_norm.run, key_norm.epsilon);
            turn(key, first as u32, rope, &self.vectors[rope.frequencies.0]);
            *score = queries.chunks_exact(key.len()).map(|query| scalar::dot(query, key).max(0.0)).sum();
        }
        let beats =
            |other: usize, own: usize| scores[other] > scores[own] || scores[other] == scores[own] && other < own;
        let chosen = (0..groups).filter(|&own| (0..groups).filter(|&other| beats(other, own)).count() < top);
        out.iter_mut().zip(chosen).for_each(|(out, group)| *out = group as f32);
    }

    pub(super) fn convolve(&mut self, convolution: Convolution, input: &[f32], dynamic: &[f32], out: &mut [f32]) {
        let (taps, past) = (&self.vectors[convolution.taps.0], self.states.before(convolution.state, self.row, 0.0));
        for (channel, (taps, out)) in taps.chunks_exact(taps.len() / input.len()).zip(out).enumerate() {
            let values = past.iter().skip(channel).step_by(convolution.dilation * input.len());
            let own = dynamic.chunks(taps.len()).nth(channel * (dynamic.len() / taps.len()) / input.len());
            let tap = |index: usize| taps[index] + own.map_or(0.0, |own| own[taps.len() - 1 - index]);
            *out = values.chain([&input[channel]]).enumerate().map(|(index, value)| tap(index) * value).sum();
            *out += convolution.bias.map_or(0.0, |bias| self.vectors[bias.0][channel]);
        }
        if let Some(kept) = past.len().checked_sub(input.len()) {
            past.rotate_left(input.len());
            past[kept..].copy_from_slice(input);
        }
    }

    pub(super) fn delta(&mut self, rule: DeltaRule, [mixed, rates, strengths]: [&[f32]; 3], out: &mut [f32]) {
        let (DeltaRule { key_dim, value_dim, .. }, [queries, keys, values]) = (rule, rule.starts());
        let matrices = self.states.before(rule.state, self.row, 0.0).chunks_exact_mut(key_dim * value_dim);
        for (head, (matrix, out)) in matrices.zip(out.chunks_exact_mut(value_dim)).enumerate() {
            let [query, key] = [queries, keys].map(|start| &mixed[start + rule.key_head(head) * key_dim..][..key_dim]);
            let inputs = [query, key, &mixed[values + head * value_dim..][..value_dim]];
            let step = scalar::softplus(rates[head] + self.vectors[rule.rate_bias.0][head]);
            let decay = (self.vectors[rule.decay.0][head] * step).exp();
            match rule.skip {
                Some(skip) => scalar::mamba2(matrix, inputs, [decay, step, self.vectors[skip.0][head]], out),
                None => scalar::delta(matrix, inputs, [decay, scalar::sigmoid(strengths[head])], out),
            }
        }
    }

    /// The state holds the tokens before this one, the latest first.
    pub(super) fn ngrams(&mut self, ngrams: NgramTable, out: &mut [f32]) {
        let (hash, table) = (&self.program.circuit.ngram_hashes()[ngrams.hash], self.program.weight(ngrams.table));
        let past = self.states.before(ngrams.state, self.row, hash.boundary as f32);
        for (head, out) in out.chunks_exact_mut(table.columns).enumerate() {
            let len = 2 + head / (hash.sizes.len() / past.len());
            let earlier = (1..len).map(|back| match past[..back].contains(&(hash.boundary as f32)) {
                true => hash.boundary,
                false => past[back - 1] as u32,
            });
            let tokens = [self.row.token].into_iter().chain(earlier).zip(&hash.multipliers);
            let mixed = tokens.fold(0, |mixed, (token, &by)| mixed ^ u64::from(token).wrapping_mul(by));
            table.read_row((hash.offsets[head] + mixed % hash.sizes[head]) as usize, out);
        }
        past.rotate_right(1);
        past[0] = self.row.token as f32;
    }
}
