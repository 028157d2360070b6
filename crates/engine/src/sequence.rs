//! A request inside the engine: its tokens, its sampling state, and the output that is not yet sent.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use dwell_exec::{Choice, Draw, Settings};
use dwell_kernels::sample::{Sampler, log_sum_exp};
use dwell_text::{Delta, ReplyParser};

use crate::error::Cause;
use crate::reply::{self, Sender};
use crate::speculation::Lookup;
use crate::token_filter::TokenFilter;
use crate::{Error, FinishReason, Model, Outcome, Part, Prompt, Reply, Request, Result, Sampling, Task, Token};

/// A template's generation prompt starts within this many tokens of the prompt's end.
const GENERATION_PROMPT_TOKENS: usize = 16;
/// The last tokens of a reply that are taken to show what its next will be like.
const RECENT_TOKENS: usize = 128;

pub(crate) struct Sequence {
    /// The prompt, then the reply so far. While a step verifies a draft, that follows.
    pub(crate) tokens: Vec<u32>,
    /// The length of the prefix that a regenerated reply, or the chat's next turn, is likely to share.
    pub(crate) stable_len: usize,
    /// Where the prompt's last message begins, or else 0.
    pub(crate) last_message: usize,
    pub(crate) prompt_len: usize,
    /// Sequences that were submitted together have the same group.
    pub(crate) group: u64,
    /// How many tokens at the end of the prompt still need their log-probabilities.
    pub(crate) unscored: usize,
    /// How many of the last tokens are a draft, and how many of those its grammar allows.
    drafted: usize,
    allowed: usize,
    lookup: Lookup,
    /// The drafted tokens of all its steps, and those that were accepted.
    speculated: (usize, usize),
    /// The length at which the reply ends, and why.
    limit: (usize, FinishReason),
    min_tokens: usize,
    /// The request's `requested_stops`, and then the model's own.
    stop: Vec<String>,
    requested_stops: usize,
    sampling: Sampling,
    seed: u64,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    parser: ReplyParser,
    filter: TokenFilter,
    submitted: Instant,
    /// When it was first scheduled, and how many tokens were cached then.
    admitted: Option<(Instant, usize)>,
    first_token: Option<Instant>,
    deltas: Vec<Delta>,
    pending: Vec<Result<Part>>,
    ended: bool,
    sender: Sender,
}

impl Sequence {
    /// Validates the request here, so that it cannot fail a step that others share.
    pub(crate) fn new(model: &Model, context: usize, prompt: &Prompt, request: &Request) -> Result<(Self, Reply)> {
        model.task().check(Task::Generate)?;
        model.check_prompt(&prompt.tokens, context)?;
        let sampling = request.sampling.map_or_else(|| model.sampling(), Ok)?;
        sampling.check()?;
        let (tokens, filter) = (prompt.tokens.clone(), TokenFilter::new(model, prompt, request)?);
        let (prompt_len, tokenizer) = (tokens.len(), model.tokenizer()?);
        // Templates render the generation prompt differently once it is history. It starts with a special token.
        let mut opening = prompt_len.saturating_sub(GENERATION_PROMPT_TOKENS)..prompt_len;
        let stable_len = opening.find(|&at| at > 0 && tokenizer.is_special(tokens[at])).unwrap_or(prompt_len - 1);
        let last_message = tokens[..stable_len].iter().rposition(|&token| tokenizer.is_special(token)).unwrap_or(0);
        let own_stops = model.stop_strings().filter(|_| !request.ignore_eos).map(String::from);
        let (sender, reply) = reply::channel();
        let mut sequence = Self {
            tokens,
            stable_len,
            last_message,
            prompt_len,
            group: 0,
            unscored: request.prompt_logprobs.map_or(0, |_| prompt_len - 1),
            drafted: 0,
            allowed: 0,
            lookup: Lookup::new(),
            speculated: (0, 0),
            limit: match request.max_tokens.filter(|&most| most <= context - prompt_len) {
                Some(most) => (prompt_len + most, FinishReason::Length),
                None => (context, FinishReason::ContextFull),
            },
            min_tokens: request.min_tokens,
            stop: request.stop.iter().cloned().chain(own_stops).collect(),
            requested_stops: request.stop.len(),
            sampling,
            // 32 bits, so that a seed survives JSON readers that hold numbers as doubles.
            seed: request.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32),
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            parser: prompt.parser.clone(),
            filter,
            submitted: Instant::now(),
            admitted: None,
            first_token: None,
            deltas: Vec::new(),
            pending: Vec::new(),
            ended: false,
            sender,
        };
        if request.max_tokens == Some(0) && sequence.unscored == 0 {
            sequence.admit(0);
            sequence.finish(FinishReason::Length);
            sequence.flush();
        }
        Ok((sequence, reply))
    }

    /// Whether it has ended or been cancelled.
    pub(crate) fn is_finished(&self) -> bool {
        self.ended || self.sender.is_cancelled()
    }

    pub(crate) fn has_grammar(&self) -> bool {
        self.filter.has_grammar()
    }

    pub(crate) fn wants_logits(&self) -> bool {
        self.logprobs.is_some() || self.unscored > 0
    }

    /// The first position whose logits it needs. Only the tokens before that can come from the prefix cache.
    pub(crate) fn first_output(&self) -> usize {
        self.tokens.len() - 1 - self.unscored - self.drafted
    }

    /// Records that it got a slot. Returns false if it is resuming after preemption.
    pub(crate) fn admit(&mut self, cached_tokens: usize) -> bool {
        let is_first = self.admitted.is_none();
        if is_first {
            self.admitted = Some((Instant::now(), cached_tokens));
            self.pending.push(Ok(Part::Started { cached_tokens }));
            let first = Token { id: self.tokens[0], is_end: false, logprob: None, top_logprobs: Vec::new() };
            self.pending.extend(self.prompt_logprobs.map(|_| Ok(Part::PromptToken(first))));
        }
        is_first
    }

    /// The most tokens that are worth drafting. The last of a reply needs no row.
    pub(crate) fn draft_limit(&self) -> usize {
        self.limit.0 - self.tokens.len() - 1
    }

    /// Looks up a draft of up to `most` tokens, and gives [their chances](Lookup::propose).
    pub(crate) fn propose(&mut self, most: usize) -> Vec<f32> {
        let forced = self.filter.forced().map_err(|error| self.fail(error)).unwrap_or_default();
        self.lookup.propose(&self.tokens, &forced, most)
    }

    /// Appends the first `len` tokens of that draft, for the next step to verify.
    pub(crate) fn append_proposed(&mut self, len: usize) {
        Vec::from_iter(self.lookup.draft().take(len)).into_iter().for_each(|token| self.append_draft(token));
    }

    pub(crate) fn append_draft(&mut self, token: u32) {
        self.tokens.push(token);
        self.drafted += 1;
        self.speculated.0 += 1;
    }

    /// The draw with which the model would choose the token after its draft, but for a grammar's mask. A drafter that
    /// takes the same random number agrees with the model at any temperature, as far as their logits do.
    pub(crate) fn draft_draw(&self) -> (Settings, Draw<'_>) {
        let (settings, draw) = self.draw(self.tokens.len(), 0);
        (settings, Draw { allowed: None, ..draw })
    }

    /// Whether its reply has of late had few other tokens. One in twenty costs a drafter that cannot choose them about as
    /// much as it saves.
    pub(crate) fn keeps_to_tokens_below(&self, bound: u32) -> bool {
        let recent = self.tokens[self.prompt_len..self.tokens.len() - self.drafted].iter().rev().take(RECENT_TOKENS);
        recent.clone().filter(|&&token| token >= bound).count() <= 1 + recent.len() / 20
    }

    /// Takes the draft off again once its step has ended, and gives the part of it that can be accepted.
    pub(crate) fn take_draft(&mut self) -> Vec<u32> {
        let mut draft = self.tokens.split_off(self.tokens.len() - std::mem::take(&mut self.drafted));
        draft.truncate(self.allowed);
        draft
    }

    /// Whether it has just chosen this token of its draft, and goes on.
    pub(crate) fn accepts(&mut self, token: u32) -> bool {
        let is_accepted = !self.ended && self.tokens.last() == Some(&token);
        self.speculated.1 += usize::from(is_accepted);
        is_accepted
    }

    /// The sampler's inputs for the next token, and for the one after each that is drafted. If the grammar fails, so
    /// does the sequence, and the tokens are ignored.
    pub(crate) fn draws(&mut self) -> impl Iterator<Item = (Settings, Draw<'_>)> {
        let next = self.tokens.len() - self.drafted;
        if !self.ended {
            self.allowed = self.filter.make_masks(&self.tokens[next..]).map_err(|error| self.fail(error)).unwrap_or(0);
        }
        let sequence = &*self;
        (next..=self.tokens.len()).map(move |position| sequence.draw(position, position - next))
    }

    fn draw(&self, position: usize, mask: usize) -> (Settings, Draw<'_>) {
        let (allowed, bias) = self.filter.adjustments(mask, position - self.prompt_len >= self.min_tokens);
        let recent = &self.tokens[position.saturating_sub(self.sampling.penalty_window)..position];
        (self.sampling.settings, Draw { seed: self.seed, position: position as u32, recent, allowed, bias })
    }

    /// Takes its next output: scores a token of the prompt, or appends the sampled one. `logits` are the output's, if it
    /// [wants](Self::wants_logits) them.
    pub(crate) fn append(&mut self, choice: Choice, logits: &[f32], sampler: &mut Sampler) {
        match choice {
            _ if self.ended => {}
            Choice::Token(_) if self.unscored > 0 => self.score(logits, sampler),
            Choice::Token(id) => self.push(id, logits, sampler),
            Choice::NothingAllowed => self.fail(Cause::NothingAllowed.into()),
            Choice::NotFinite => self.fail(Cause::NotFinite { tokens: self.first_output() + 1 }.into()),
        }
    }

    /// Says that a step is over, with the drafter's part in it. The first that gave it a token was the last of prefill.
    pub(crate) fn end_prefill(&mut self) {
        if self.generated() > 0 {
            self.first_token.get_or_insert_with(Instant::now);
        }
    }

    pub(crate) fn fail(&mut self, error: Error) {
        self.pending.push(Err(error));
        self.ended = true;
    }

    /// Sends the pending parts to the reader.
    pub(crate) fn flush(&mut self) {
        if !self.pending.is_empty() {
            self.sender.send(self.pending.drain(..));
        }
    }

    fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    fn score(&mut self, logits: &[f32], sampler: &mut Sampler) {
        let id = self.tokens[self.prompt_len - self.unscored];
        self.pending.push(Ok(Part::PromptToken(scored(id, self.prompt_logprobs, logits, sampler))));
        self.unscored -= 1;
        if self.unscored == 0 && self.limit.0 == self.prompt_len {
            self.finish(self.limit.1);
        }
    }

    fn push(&mut self, id: u32, logits: &[f32], sampler: &mut Sampler) {
        if self.generated() == self.min_tokens {
            self.parser.stop_at(&self.stop);
        }
        self.tokens.push(id);
        self.lookup.observe(id);
        let is_end = self.filter.is_end(id);
        self.pending.push(Ok(Part::Token(Token { is_end, ..scored(id, self.logprobs, logits, sampler) })));
        if is_end {
            self.finish(FinishReason::Stop);
        } else if let Some(index) = self.parser.push(id, &mut self.deltas) {
            self.finish(FinishReason::StopString(index));
        } else if self.tokens.len() == self.limit.0 {
            self.finish(self.limit.1);
        } else {
            self.queue_deltas();
            self.filter.accept(id);
        }
    }

    fn queue_deltas(&mut self) {
        self.pending.extend(self.deltas.drain(..).map(|delta| {
            Ok(match delta {
                Delta::Text(text) => Part::Text(text),
                Delta::Reasoning(text) => Part::Reasoning(text),
                Delta::ToolCall(name) => Part::ToolCall { name },
                Delta::ToolArguments(json) => Part::ToolArguments(json),
            })
        }));
    }

    fn finish(&mut self, reason: FinishReason) {
        let reason = match reason {
            FinishReason::StopString(_) => reason,
            // What was held back may have a stop string in it.
            _ => self.parser.finish(&mut self.deltas).map_or(reason, FinishReason::StopString),
        };
        let is_own = matches!(reason, FinishReason::StopString(index) if index >= self.requested_stops);
        let reason = if is_own { FinishReason::Stop } else { reason };
        self.queue_deltas();
        let now = Instant::now();
        let ((admitted, cached_tokens), first_token) =
            (self.admitted.unwrap_or((now, 0)), self.first_token.unwrap_or(now));
        self.pending.push(Ok(Part::Done(Outcome {
            reason,
            seed: self.seed,
            prompt_tokens: self.prompt_len,
            cached_tokens,
            completion_tokens: self.generated(),
            reasoning_tokens: self.parser.reasoning_tokens(),
            drafted_tokens: self.speculated.0,
            accepted_tokens: self.speculated.1,
            queued: admitted - self.submitted,
            prefill: first_token - admitted,
            decode: now - first_token,
        })));
        self.ended = true;
    }
}

/// A token, with its log-probability and the `top` alternatives if those are wanted.
fn scored(id: u32, top: Option<usize>, logits: &[f32], sampler: &mut Sampler) -> Token {
    let top_logprobs = top.map(|top| sampler.top_logprobs(logits, top).to_vec()).unwrap_or_default();
    // The two are summed differently, and a reader would notice a token that disagreed with itself.
    let listed = top_logprobs.iter().find(|top| top.0 == id).map(|top| top.1);
    let logprob = listed.or_else(|| top.map(|_| (f64::from(logits[id as usize]) - log_sum_exp(logits)) as f32));
    Token { id, is_end: false, logprob, top_logprobs }
}
