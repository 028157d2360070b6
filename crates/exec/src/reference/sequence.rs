//! The ops that look back along a sequence.

use dwell_circuit::internal::{
    Attention, Compressor, Convolution, DeltaRule, Indexer, MeanKey, NgramTable, Pairing, Rope, State,
};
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

pub(super) fn turn(values: &mut [f32], position: usize, rope: Rope, frequencies: &[f32]) {
    for head in values.chunks_exact_mut(rope.head_dim) {
        let pairs = &mut head[..2 * frequencies.len()];
        scalar::rope(pairs, position as i32 + rope.offset, frequencies, rope.pairing == Pairing::Adjacent);
        pairs.iter_mut().for_each(|value| *value *= rope.magnitude);
    }
}

/// Drops the oldest of some rows for a new one.
fn push_row(past: &mut [f32], row: &[f32]) {
    if let Some(kept) = past.len().checked_sub(row.len()) {
        past.rotate_left(row.len());
        past[kept..].copy_from_slice(row);
    }
}

impl Place<'_> {
    pub(super) fn store(&mut self, attention: Attention, key: &[f32], value: &[f32], compressed: Option<&[f32]>) {
        if let Some((state, key)) = attention.compressed.zip(compressed) {
            self.states.completed(state, self.row).into_iter().for_each(|entry| entry.copy_from_slice(key));
        }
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
        [for_values, relative, row_sinks, _, groups]: [Option<&[f32]>; 5],
        group: Option<usize>,
        out: &mut [f32],
    ) {
        let state = self.program.circuit.states()[attention.state.0];
        let (kv_heads, head_dim) = state.heads().expect("the loader gives attention keys and values");
        let (width, end) = (kv_heads * head_dim, self.row.position as usize + 1);
        let start = if let State::Windowed { window, .. } = state { end.saturating_sub(window) } else { 0 };
        let is_chosen =
            |own: usize, whole: usize| groups.is_none_or(|all| all[..whole.min(all.len())].contains(&(own as f32)));
        let seen = |position: &usize| {
            let group = group.filter(|_| attention.compressed.is_none());
            group.is_none_or(|group| position / group == end / group || is_chosen(position / group, end / group))
        };
        let compressed = attention.compressed.into_iter().flat_map(|state| {
            let keys = self.states.groups(state, self.row);
            let whole = keys.len();
            keys.enumerate().filter(move |&(own, _)| is_chosen(own, whole)).map(|(_, key)| key)
        });
        let (value_dim, for_values) = (state.value_dim(), for_values.or(attention.shared_kv.then_some(queries)));
        let group_heads = out.len() / value_dim / kv_heads;
        for (head, out) in out.chunks_exact_mut(value_dim).enumerate() {
            let (kv_head, query) = (head / group_heads, &queries[head * head_dim..][..head_dim]);
            let for_value = for_values.and_then(|all| all.chunks(value_dim).nth(head));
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
            let far = compressed.clone().map(|key| (attention.scale * scalar::dot(for_value.unwrap_or(&[]), key), key));
            let sinks = row_sinks.or(attention.sinks.map(|sinks| &self.vectors[sinks.0][..]));
            scalar::attend(past.chain(far), sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]), out);
        }
    }

    /// A mean's pending state starts with the sum of the keys since the last whole group.
    pub(super) fn store_index_key(&mut self, Indexer { state, mean, group, .. }: Indexer, key: &[f32]) {
        let Some(MeanKey { pending, norm, rope, .. }) = mean else {
            return self.states.completed(state, self.row).into_iter().for_each(|entry| entry.copy_from_slice(key));
        };
        let first = self.row.position as usize / group * group;
        let (sum, entry) = self.states.before_and_completed(pending, state, self.row);
        if self.row.position as usize == first {
            sum.fill(0.0);
        }
        scalar::add_scaled(sum, key, 1.0);
        if let Some(entry) = entry {
            entry.iter_mut().zip(sum).for_each(|(entry, sum)| *entry = *sum / group as f32);
            scalar::rms_norm(entry, &self.vectors[norm.weight.0], norm.run, norm.epsilon);
            turn(entry, first, rope, &self.vectors[rope.frequencies.0]);
        }
    }

    /// `weights` may be empty.
    pub(super) fn index(
        &self,
        indexer: Indexer,
        queries: &[f32],
        weights: &[f32],
        scores: &mut Vec<f32>,
        out: &mut [f32],
    ) {
        let score = |key: &[f32]| {
            let heads = queries.chunks_exact(key.len()).enumerate();
            heads.map(|(head, query)| weights.get(head).unwrap_or(&1.0) * scalar::dot(query, key).max(0.0)).sum::<f32>()
        };
        scores.clear();
        scores.extend(self.states.groups(indexer.state, self.row).map(score));
        let (groups, top) = (scores.len(), indexer.top);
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
        push_row(past, input);
    }

    pub(super) fn compress(&mut self, compressor: Compressor, inputs: [&[f32]; 2], out: &mut [f32]) {
        let Compressor { states, position_bias, group, spans, .. } = compressor;
        let (end, width, dim) = (self.row.position as usize + 1, inputs[0].len(), out.len());
        for (at, out) in out.chunks_mut(1).enumerate().filter(|_| end.is_multiple_of(group)) {
            let rows = ((group * spans).saturating_sub(end)..group * spans).map(|row| {
                let column = row / group * dim + at;
                let [value, gate] = [0, 1].map(|input| {
                    let past = self.states.recurrent(states[input], self.row);
                    past.get(row * width + column).unwrap_or(&inputs[input][column])
                });
                (gate + self.vectors[position_bias.0][row % group * width + column], std::slice::from_ref(value))
            });
            scalar::attend(rows, f32::NEG_INFINITY, out);
        }
        states
            .into_iter()
            .zip(inputs)
            .for_each(|(state, input)| push_row(self.states.before(state, self.row, 0.0), input));
    }

    pub(super) fn delta(&mut self, rule: DeltaRule, [mixed, rates, strengths]: [&[f32]; 3], out: &mut [f32]) {
        let (DeltaRule { key_dim, value_dim, .. }, [queries, keys, values]) = (rule, rule.starts());
        let matrices = self.states.before(rule.state, self.row, 0.0).chunks_exact_mut(key_dim * value_dim);
        for (head, (matrix, out)) in matrices.zip(out.chunks_exact_mut(value_dim)).enumerate() {
            let [query, key] = [queries, keys].map(|start| &mixed[start + rule.key_head(head) * key_dim..][..key_dim]);
            let inputs = [query, key, &mixed[values + head * value_dim..][..value_dim]];
            let rate = |index: usize| rates[index] + self.vectors[rule.rate_bias.0][index];
            let (step, decay) = (scalar::softplus(rate(head)), self.vectors[rule.decay.0][head]);
            for (channel, line) in matrix.chunks_mut(value_dim).enumerate().filter(|_| rule.per_channel) {
                let factor = scalar::channel_decay(rate(head * key_dim + channel), decay, rule.bound);
                line.iter_mut().for_each(|element| *element *= factor);
            }
            let decay = if rule.per_channel { 1.0 } else { (decay * step).exp() };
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
