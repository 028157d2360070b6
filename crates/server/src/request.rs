//! A generation request, independent of the API that it came by.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};

use dwell_engine::internal::{self, Bans, Infill};
use dwell_engine::{Chat, Message, Model, Prompt, ReplyFormat, Request, Sampling, Service, ToolChoice};
use serde_json::{Map, Value};

use crate::Backend;
use crate::error::{Kind, Result};
use crate::field::Field;
use crate::line_limits::LineLimits;
use crate::truncation::{self, Truncation};

/// The replies to one request: `n` for each of its prompts.
pub(crate) const MAX_CHOICES: usize = 128;
pub(crate) const MAX_TOP_LOGPROBS: usize = 20;
/// In the prompts, or the non-streamed replies, of a request with several choices. Each takes about 90 bytes of text.
const MAX_LOGPROBS: usize = 1 << 22;
const MAX_BIASED_TEXT_TOKENS: usize = 64;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub(crate) struct GenerateRequest {
    pub(crate) inputs: Vec<Input>,
    /// For inputs of text or tokens. A chat has its own.
    pub(crate) format: ReplyFormat,
    /// For each input.
    pub(crate) choices: usize,
    pub(crate) stream: bool,
    /// Whether to leave the model's reasoning out of the output.
    pub(crate) hides_reasoning: bool,
    pub(crate) sampling: Sampling,
    pub(crate) seed: Option<u64>,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) min_tokens: usize,
    pub(crate) ignore_eos: bool,
    pub(crate) stop: Vec<String>,
    pub(crate) stop_tokens: BTreeSet<u32>,
    pub(crate) logit_bias: Vec<(u32, f32)>,
    /// If there are none, any token is allowed.
    pub(crate) allowed_tokens: Vec<u32>,
    pub(crate) bad_words: Vec<String>,
    /// If log-probabilities are wanted, the number of alternatives to give with each token.
    pub(crate) logprobs: Option<usize>,
    /// The same for the tokens of the prompts.
    pub(crate) prompt_logprobs: Option<usize>,
    /// Tokens that go before each prompt.
    pub(crate) earlier_tokens: Vec<u32>,
    /// Whether the output needs the prompts' tokens.
    pub(crate) keeps_prompts: bool,
    pub(crate) line_limits: LineLimits,
    /// With it, a chat or earlier tokens that do not fit the context are shortened, and not refused.
    pub(crate) truncation: Option<Truncation>,
}

pub(crate) enum Input {
    Chat(Box<ChatRequest>),
    Text(String),
    Tokens(Vec<u32>),
    Infill(Infill),
}

/// What a [`Chat`] borrows. Messages and tools have the form of OpenAI's chat completions.
#[derive(Clone)]
pub(crate) struct ChatRequest {
    pub(crate) messages: Vec<Message>,
    pub(crate) tools: Vec<Value>,
    /// Those that the template does not list. There are none unless it lists some.
    pub(crate) deferred_tools: Vec<Value>,
    pub(crate) tool_choice: ToolChoice,
    pub(crate) parallel_tool_calls: bool,
    pub(crate) format: ReplyFormat,
    pub(crate) reasoning_effort: Option<String>,
    pub(crate) variables: Map<String, Value>,
    /// Whether a final assistant message is the start of the reply.
    pub(crate) continue_final_message: bool,
}

impl GenerateRequest {
    /// Parses the fields that all APIs share.
    pub(crate) fn new(body: &Field, backend: &Backend, inputs: Vec<Input>, max_tokens: &Field) -> Result<Self> {
        body.get("model").string()?;
        let seed = body.get("seed");
        // llama.cpp's clients write -1 for a fresh seed, and for no limit.
        let seed = seed.value.as_u64().or(seed.integer()?.filter(|&seed| seed != -1).map(i64::cast_unsigned));
        let n_predict = body.get("n_predict");
        let max_tokens = if max_tokens.is_present() { max_tokens } else { &n_predict };
        let max_tokens = match max_tokens.integer()? {
            None | Some(-1) => None,
            // To llama.cpp it means until the context is full.
            Some(-2) if max_tokens.value == n_predict.value => None,
            Some(count) => Some(usize::try_from(count).map_err(|_| max_tokens.must_be("0 or more"))?),
        };
        let model = backend.service.model();
        let tokens = |key| body.get(key).items()?.iter().map(|id| id.token(model)).collect::<Result<Vec<_>>>();
        let bad_words = body.get("bad_words").items()?;
        Ok(Self {
            inputs,
            format: ReplyFormat::Text,
            choices: 1,
            stream: body.get("stream").boolean()?.unwrap_or(false),
            hides_reasoning: false,
            sampling: sampling(body, backend.sampling)?,
            seed: seed.or(backend.seed),
            max_tokens,
            min_tokens: body.get("min_tokens").count(0..=u32::MAX as usize)?.unwrap_or(0),
            ignore_eos: body.get("ignore_eos").boolean()?.unwrap_or(false),
            stop_tokens: BTreeSet::from_iter(tokens("stop_token_ids")?),
            stop: stop_strings(&body.either("stop_sequences", "stop"))?,
            logit_bias: logit_bias(&body.get("logit_bias"), model)?,
            allowed_tokens: tokens("allowed_token_ids")?,
            bad_words: bad_words.iter().map(|word| word.required_string().map(str::to_owned)).collect::<Result<_>>()?,
            logprobs: None,
            prompt_logprobs: None,
            earlier_tokens: Vec::new(),
            keeps_prompts: false,
            line_limits: LineLimits::default(),
            truncation: None,
        })
    }

    /// Reads llama.cpp's and Ollama's `repeat_last_n`, where -1 is the whole context.
    pub(crate) fn set_penalty_window(&mut self, fields: &Field) -> Result<()> {
        let window = fields.get("repeat_last_n").integer()?.map(|count| usize::try_from(count).unwrap_or(usize::MAX));
        self.sampling = window.into_iter().fold(self.sampling, Sampling::penalty_window);
        Ok(())
    }

    /// Rejects a request whose log-probabilities could fill memory before the response is sent.
    pub(crate) fn check_logprobs(&self, field: &Field, backend: &Backend) -> Result<()> {
        let replies = self.inputs.len() * self.choices;
        let Some(top) = self.logprobs.filter(|_| replies > 1 && !self.stream) else { return Ok(()) };
        let most = MAX_LOGPROBS / replies / (top + 1);
        if self.max_tokens.unwrap_or(usize::MAX).min(backend.service.context()) > most {
            return Err(field.unsupported(&format!("stream these {replies} choices, or limit each to {most} tokens")));
        }
        Ok(())
    }

    /// Turns its inputs into prompts, which can take long.
    pub(crate) fn prompts(&mut self, service: &Service, cancel: &AtomicBool) -> Result<Vec<Prompt>> {
        // What is left free for the reply, where part of a prompt may be dropped.
        let reply = self.max_tokens.unwrap_or(usize::MAX).min(service.context() / 4).max(1);
        let prompt = |input| match (input, &mut self.truncation) {
            (Input::Chat(chat), Some(truncation)) => truncation.prompt(&chat, service, reply, cancel),
            (input, _) => input.prompt(service, reply, cancel),
        };
        let mut prompts: Vec<_> = self.inputs.drain(..).map(prompt).collect::<Result<_>>()?;
        let mut earlier = std::mem::take(&mut self.earlier_tokens);
        if let (Some(_), [prompt]) = (&self.truncation, &prompts[..]) {
            truncation::drop_earliest(&mut earlier, prompt.tokens().len(), reply, service.context());
        }
        prompts.iter_mut().try_for_each(|prompt| internal::prepend(service.model(), &earlier, prompt))?;
        let tokens: usize = prompts.iter().map(|prompt| prompt.tokens().len() * self.choices).sum();
        if prompts.len() * self.choices > 1 && self.prompt_logprobs.is_some_and(|top| tokens * (top + 1) > MAX_LOGPROBS)
        {
            return Err(Kind::Unsupported.with_message(format!(
                "`echo` would give more than {MAX_LOGPROBS} log-probabilities\nhelp: send fewer prompts at once, or lower \
                 `logprobs` or `n`"
            )));
        }
        if self.format != ReplyFormat::Text {
            service.model().constrain(&mut prompts, &self.format, Some(cancel))?;
        }
        if !(self.allowed_tokens.is_empty() && self.bad_words.is_empty()) {
            internal::ban(service.model(), &mut prompts, self.bans(service, cancel)?)?;
        }
        Ok(prompts)
    }

    fn bans(&mut self, service: &Service, cancel: &AtomicBool) -> Result<Bans> {
        let tokenizer = internal::tokenizer(service.model())?;
        let mut bans = Bans::new(&std::mem::take(&mut self.allowed_tokens), tokenizer);
        for word in std::mem::take(&mut self.bad_words) {
            if cancel.load(Ordering::Relaxed) {
                return Err(Kind::Cancelled.with_message("it was cancelled"));
            }
            bans.add_word(&word, service.context(), tokenizer);
        }
        Ok(bans)
    }

    /// The engine's request for one of an input's choices.
    pub(crate) fn for_choice(&self, choice: usize) -> Request {
        let request =
            Request::default().sampling(self.sampling).min_tokens(self.min_tokens).ignore_eos(self.ignore_eos);
        let request = request.stop_tokens(self.stop_tokens.iter().copied());
        let request = request.stop(self.stop.clone()).logit_bias(self.logit_bias.clone());
        let request = self.seed.map(|seed| seed.wrapping_add(choice as u64)).into_iter().fold(request, Request::seed);
        let request = self.max_tokens.into_iter().fold(request, Request::max_tokens);
        let request = self.prompt_logprobs.into_iter().fold(request, Request::prompt_logprobs);
        self.logprobs.into_iter().fold(request, Request::logprobs)
    }
}

impl Input {
    /// A gap to fill, if the model can do that. `field` is what asked for it.
    pub(crate) fn infill(infill: Infill, field: &Field, backend: &Backend) -> Result<Self> {
        match internal::tokenizer(backend.service.model())?.can_infill() {
            true => Ok(Self::Infill(infill)),
            false => Err(field.unsupported("this model has no tokens for fill-in-the-middle")),
        }
    }

    /// Renders and tokenises it, which can take long. A gap's other files leave `reply` tokens of the context free.
    pub(crate) fn prompt(self, service: &Service, reply: usize, cancel: &AtomicBool) -> Result<Prompt> {
        let (model, context) = (service.model(), service.context());
        Ok(match self {
            Self::Text(text) => model.text_prompt_within(&text, context),
            Self::Tokens(tokens) => model.token_prompt(tokens),
            Self::Chat(mut request) => model.chat_prompt_within(&request.as_chat(cancel), context),
            Self::Infill(infill) => internal::infill_prompt(model, &infill, context, reply),
        }?)
    }
}

impl ChatRequest {
    /// Its settings are moved into the chat.
    pub(crate) fn as_chat<'a>(&'a mut self, cancel: &'a AtomicBool) -> Chat<'a> {
        let chat = Chat::new(&self.messages)
            .cancel_flag(cancel)
            .tools(&self.tools)
            .deferred_tools(&self.deferred_tools)
            .tool_choice(std::mem::take(&mut self.tool_choice))
            .parallel_tool_calls(self.parallel_tool_calls)
            .format(std::mem::take(&mut self.format))
            .continue_final_message(self.continue_final_message);
        let chat = self.reasoning_effort.as_deref().into_iter().fold(chat, Chat::reasoning_effort);
        std::mem::take(&mut self.variables).into_iter().fold(chat, |chat, (name, value)| chat.variable(&name, value))
    }

    /// A chat with no messages yet, and the settings that all chat APIs share.
    pub(crate) fn new(body: &Field) -> Result<Self> {
        Ok(Self {
            messages: Vec::new(),
            tools: Vec::new(),
            deferred_tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: body.get("parallel_tool_calls").boolean()?.unwrap_or(true),
            format: ReplyFormat::Text,
            reasoning_effort: body.get("reasoning_effort").string()?.map(str::to_owned),
            variables: body.get("chat_template_kwargs").object()?.cloned().unwrap_or_default(),
            continue_final_message: body.get("continue_final_message").boolean()?.unwrap_or(false),
        })
    }

    /// Sets `tool_choice`, once the tools are known. `field` is where it was read.
    pub(crate) fn set_tool_choice(&mut self, choice: ToolChoice, field: &Field) -> Result<()> {
        let is_known =
            |name: &str| self.tools.iter().chain(&self.deferred_tools).any(|tool| tool["function"]["name"] == name);
        match &choice {
            ToolChoice::Required if self.tools.is_empty() => {
                return Err(field.must_be("auto or none, as `tools` has nothing that the model can call"));
            }
            ToolChoice::Named(name) if !is_known(name) => {
                return Err(field.must_be(&format!("one of the functions in `tools`, which {name:?} is not")));
            }
            _ => self.tool_choice = choice,
        }
        Ok(())
    }
}

fn sampling(body: &Field, mut sampling: Sampling) -> Result<Sampling> {
    type Set = fn(Sampling, f32) -> Sampling;
    let settings: [(&str, Set, &str); 7] = [
        ("temperature", Sampling::temperature, "0 or more"),
        ("top_p", Sampling::top_p, "from 0 to 1"),
        ("min_p", Sampling::min_p, "from 0 to 1"),
        ("frequency_penalty", Sampling::frequency_penalty, "finite"),
        ("presence_penalty", Sampling::presence_penalty, "finite"),
        ("repetition_penalty", Sampling::repeat_penalty, "above 0"),
        ("repeat_penalty", Sampling::repeat_penalty, "above 0"),
    ];
    for (key, set, range) in settings {
        let field = body.get(key);
        sampling = field.number()?.into_iter().fold(sampling, set);
        sampling.check().map_err(|_| field.must_be(range))?;
    }
    // Clients turn top-k off with 0 or with -1.
    let top_k = body.get("top_k").integer()?.map(|count| usize::try_from(count).unwrap_or(0));
    Ok(top_k.into_iter().fold(sampling, Sampling::top_k))
}

fn stop_strings(field: &Field) -> Result<Vec<String>> {
    let strings = match field.value.as_str() {
        Some(string) => vec![string],
        None => field.items()?.iter().map(Field::required_string).collect::<Result<_>>()?,
    };
    if strings.len() > MAX_STOP_STRINGS || strings.iter().any(|string| string.len() > MAX_STOP_BYTES) {
        return Err(field.must_be(&format!("at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_BYTES} bytes")));
    }
    Ok(strings.into_iter().filter(|string| !string.is_empty()).map(str::to_owned).collect())
}

/// An object, or llama.cpp's list of pairs. A key is a token's id, or a text whose tokens all get the bias.
fn logit_bias(field: &Field, model: &Model) -> Result<Vec<(u32, f32)>> {
    // Keys such as "5" and "05" are one token, so that the vocabulary bounds what each choice holds.
    let (mut biases, vocabulary) = (BTreeMap::new(), model.vocabulary());
    let mut add = |key: &Value, bias: &Field| -> Result<()> {
        let tokens = match key.as_str().map(|text| (text, text.parse::<i64>())) {
            Some((text, Err(_))) => internal::tokenizer(model)?.encode_without_bos(text, MAX_BIASED_TEXT_TOKENS).ok(),
            Some((_, Ok(id))) => u32::try_from(id).ok().map(|id| vec![id]),
            None => key.as_u64().and_then(|id| u32::try_from(id).ok()).map(|id| vec![id]),
        };
        let tokens = tokens.filter(|tokens| tokens.iter().all(|&token| (token as usize) < vocabulary));
        let tokens = tokens
            .ok_or_else(|| field.must_be(&format!("keyed by token ids below {vocabulary}, or by short texts")))?;
        let amount = if bias.value == false {
            Some(f32::NEG_INFINITY)
        } else {
            bias.number()?.filter(|bias| bias.abs() <= 100.0)
        };
        let amount = amount.ok_or_else(|| bias.must_be("from -100 to 100"))?;
        biases.extend(tokens.into_iter().map(|token| (token, amount)));
        Ok(())
    };
    if field.value.is_array() {
        field.items()?.iter().try_for_each(|pair| add(&pair.value[0], &pair.with_value(&pair.value[1])))?;
    } else {
        field
            .object()?
            .into_iter()
            .flat_map(Map::keys)
            .try_for_each(|key| add(&key.as_str().into(), &field.get(key)))?;
    }
    Ok(Vec::from_iter(biases))
}
