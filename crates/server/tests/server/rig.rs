//! A server on a port of its own, whose model says what its prompt tells it to.

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant, SystemTime};

use dwell_engine::{DeviceChoice, Engine, Model, Sampling, Service};
use dwell_exec::testing::RandomModel;
use dwell_server::{Backend, Catalog, Config, Listing, Server};
use serde_json::{Value, json};

use crate::client::{Answer, Call};

pub(crate) const DEADLINE: Duration = Duration::from_secs(120);
/// In a prompt, it makes the model write `x` for ever.
pub(crate) const ENDLESS: &str = "say:78+;";
/// In a prompt, it makes the device fail after one token.
pub(crate) const FAULT: &str = "say:78!;";
/// In a prompt, it makes the device fail after one token, and from then on.
pub(crate) const FATAL_FAULT: &str = "say:78#;";
const START: u32 = 256;
const END: u32 = 257;

/// It has Qwen's marks, shows all that it is given, and is as strict as Qwen3.5's about roles.
const TEMPLATE: &str = "\
{%- for tool in tools or [] %}tool {{ tool.function | tojson }}\n{% endfor %}\
{%- if enable_thinking is defined %}thinking {{ enable_thinking | tojson }}\n{% endif %}\
{%- if mood is defined %}mood {{ mood }}\n{% endif %}\
{%- for message in messages %}\
{%- if message.role not in ['system', 'user', 'assistant', 'tool'] or (message.role == 'system' and not loop.first) %}\
{{ raise_exception('a role is out of place') }}{% endif %}\
{%- if 'rude' in message.content %}{{ raise_exception('mind your manners') }}{% endif %}\
<|im_start|>{{ message.role }}\n\
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}\
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}\
</tool_call>{% endfor %}<|im_end|>\n\
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// In a prompt, it makes the model write this text, one token for each byte, and end. The last such order counts.
pub(crate) fn say(text: &str) -> String {
    format!("say:{};", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// A call as the model writes it.
pub(crate) fn tool_call(name: &str, arguments: &Value) -> String {
    format!("<tool_call>\n{}\n</tool_call>", json!({"name": name, "arguments": arguments}))
}

pub(crate) struct Setup {
    pub(crate) config: Config,
    pub(crate) parallel: usize,
    pub(crate) queue: usize,
    pub(crate) context: usize,
    /// If not, the model's random weights decide what it says.
    pub(crate) scripted: bool,
    /// More special tokens.
    pub(crate) markers: &'static [&'static str],
    /// That of the [model](RandomModel::pooling), which then embeds or reranks.
    pub(crate) pooling: u32,
}

impl Default for Setup {
    fn default() -> Self {
        let config = Config { ping_interval: DEADLINE, ..Config::default() };
        Self { config, parallel: 4, queue: 64, context: 16_384, scripted: true, markers: &[], pooling: 0 }
    }
}

pub(crate) struct Rig {
    pub(crate) address: SocketAddr,
    pub(crate) service: Service,
    pub(crate) server: Option<Server>,
    pub(crate) shelf: Shelf,
    log: Arc<Mutex<Vec<String>>>,
}

/// A catalog in which every name is the same model.
#[derive(Clone)]
pub(crate) struct Shelf {
    pub(crate) names: Arc<Mutex<Vec<&'static str>>>,
    /// What their digest repeats.
    pub(crate) version: Arc<Mutex<&'static str>>,
    /// How many fit together.
    room: usize,
    refusals: Arc<AtomicUsize>,
    model: Model,
    script: Arc<Script>,
    scripted: bool,
    parallel: usize,
    queue: usize,
    context: usize,
}

impl Shelf {
    fn new(model: Model, setup: &Setup) -> Self {
        let Setup { scripted, parallel, queue, context, .. } = *setup;
        let names = Arc::new(Mutex::new(vec!["tiny"]));
        Self {
            names,
            version: Arc::new(Mutex::new("ab")),
            room: 1,
            refusals: Arc::default(),
            model,
            script: Arc::default(),
            scripted,
            parallel,
            queue,
            context,
        }
    }

    /// How often a model has been found not to fit.
    pub(crate) fn refusals(&self) -> usize {
        self.refusals.load(Ordering::Relaxed)
    }

    fn digest(&self) -> String {
        self.version.lock().unwrap().repeat(32)
    }

    fn start(&self, name: &str) -> Backend {
        let engine = Engine::builder(&self.model).device(DeviceChoice::Cpu).threads(1);
        let mut engine = engine.sequences(self.parallel).context(self.context);
        if self.scripted {
            let script = Arc::clone(&self.script);
            engine = dwell_engine::testing::scripted(engine, move |tokens| script.next(tokens));
        }
        self.backend(name, Service::builder(engine).queue(self.queue).start(|_| {}).unwrap())
    }

    fn backend(&self, name: &str, service: Service) -> Backend {
        let (parallel, sampling) = (self.parallel, Sampling::default().temperature(0.0));
        let (capacity, digest) = (parallel + self.queue, self.digest());
        Backend { service, parallel, capacity, name: name.into(), digest, sampling, seed: None }
    }
}

impl Catalog for Shelf {
    fn list(&self) -> Vec<Listing> {
        let listing = |&name: &&str| Listing {
            name: name.into(),
            path: format!("/absent/{name}.gguf").into(),
            context: self.context,
            task: self.model.task(),
            bytes: 1000,
            modified: SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000),
            digest: self.digest(),
            format: "gguf".into(),
            architecture: "qwen3".into(),
            quantization: "F32".into(),
            parameters: 60_000,
            parameter_size: "60K".into(),
        };
        self.names.lock().unwrap().iter().map(listing).collect()
    }

    fn open(&self, listing: &Listing) -> dwell_engine::Result<Model> {
        if listing.name == "damaged" { Model::open(&listing.path) } else { Ok(self.model.clone()) }
    }

    fn load(&self, listing: &Listing, _: &Model, loaded: &[Arc<Backend>]) -> dwell_engine::Result<Option<Backend>> {
        // The first fits only alone, and the second not at all, which shows only when they are loaded.
        if (listing.name == "large" && !loaded.is_empty()) || listing.name == "huge" {
            return Err(dwell_exec::Error::OutOfHostMemory { len: 1 << 40, help: "free some" }.into());
        }
        self.refusals.fetch_add(usize::from(loaded.len() >= self.room), Ordering::Relaxed);
        Ok((loaded.len() < self.room).then(|| self.start(&listing.name)))
    }
}

#[derive(Default)]
struct Script {
    /// How many more tokens the model may choose before it blocks, if that is limited.
    allowance: Mutex<Option<usize>>,
    changed: Condvar,
    prompts: Mutex<Vec<String>>,
    is_broken: AtomicBool,
}

impl Script {
    fn next(&self, tokens: &[u32]) -> Option<u32> {
        let mut allowance = self.changed.wait_while(self.allowance.lock().unwrap(), |left| *left == Some(0)).unwrap();
        *allowance = allowance.map(|left| left - 1);
        drop(allowance);
        if self.is_broken.load(Ordering::Relaxed) {
            return None;
        }

        let spells = |tokens: &[u32], text: &str| text.bytes().map(u32::from).eq(tokens.iter().copied());
        let Some(order) = tokens.windows(4).rposition(|word| spells(word, "say:")) else { return Some(END) };
        let order_end = order + tokens[order..].iter().position(|&token| token == u32::from(b';')).unwrap();
        let turn = tokens.iter().rposition(|&token| token == START);
        let written = tokens.len() - turn.map_or(order_end + 1, |start| start + 1 + "assistant\n".len());
        if written == 0 {
            let bytes = tokens.iter().map(|&token| match token {
                START => b'{',
                END => b'}',
                // The model's other tokens are runs of capitals.
                _ => u8::try_from(token).unwrap_or(b'?'),
            });
            self.prompts.lock().unwrap().push(String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned());
        }
        let digits = &tokens[order + 4..order_end];
        let digit = |at: usize| char::from_u32(*digits.get(at)?)?.to_digit(16);
        match (digit(2 * written), digits.last().and_then(|&last| char::from_u32(last))) {
            (Some(high), _) => Some(16 * high + digit(2 * written + 1)?),
            (None, Some('+')) => Some(b'x'.into()),
            (None, Some(fault @ ('!' | '#'))) => {
                self.is_broken.store(fault == '#', Ordering::Relaxed);
                None
            }
            (None, _) => Some(END),
        }
    }
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(Setup::default())
    }

    pub(crate) fn with(setup: Setup) -> Self {
        let rig = Self::loading(setup);
        rig.load();
        rig
    }

    /// A server of these models, with none loaded. `room` of them fit together.
    pub(crate) fn several(setup: Setup, names: &[&'static str], room: usize) -> Self {
        let mut rig = Self::loading(setup);
        (*rig.shelf.names.lock().unwrap(), rig.shelf.room) = (names.into(), room);
        rig.server.as_ref().unwrap().serve(Box::new(rig.shelf.clone()), None);
        rig
    }

    /// A server that listens, but has no model until [`Self::load`].
    pub(crate) fn loading(setup: Setup) -> Self {
        let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
        let tiny =
            RandomModel { layers: 1, hidden: 64, width: 64, pooling: setup.pooling, ..RandomModel::new("qwen3") };
        let mut gguf = RandomModel { context: 32_768, vocabulary: 258 + setup.markers.len(), ..tiny }.gguf();
        if !setup.markers.is_empty() {
            // In a byte-level vocabulary, bytes that are not printable are spelt from U+0100 on.
            let mut spare = '\u{100}'..;
            let spell =
                |byte| if matches!(byte, 33..=126 | 161..=172 | 174..) { Some(char::from(byte)) } else { spare.next() };
            let special = ["<|im_start|>", "<|im_end|>"].iter().chain(setup.markers).map(|&text| text.to_owned());
            let tokens = Vec::from_iter((0..=255u8).filter_map(spell).map(String::from).chain(special));
            let kinds = Vec::from_iter((0..tokens.len()).map(|id| if id < 256 { 1 } else { 3 }));
            gguf.key("tokenizer.ggml.tokens", tokens).key("tokenizer.ggml.token_type", kinds);
            gguf.key("tokenizer.ggml.merges", Vec::<String>::new());
        }
        gguf.write(file.path()).unwrap();
        let model = Model::builder(file.path()).chat_template(TEMPLATE).open(|_| {}).unwrap();
        let shelf = Shelf::new(model, &setup);
        let service = shelf.start("tiny").service;

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, log) = (listener.local_addr().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let lines = Arc::clone(&log);
        let server = Server::start(listener, setup.config, Box::new(move |line| lines.lock().unwrap().push(line)));
        Self { address, service, server: Some(server.unwrap()), shelf, log }
    }

    pub(crate) fn load(&self) {
        let backend = self.shelf.backend("tiny", self.service.clone());
        self.server.as_ref().unwrap().serve(Box::new(self.shelf.clone()), Some(backend));
    }

    /// Lets the model choose this many more tokens, or any number.
    pub(crate) fn allow(&self, tokens: Option<usize>) {
        *self.shelf.script.allowance.lock().unwrap() = tokens;
        self.shelf.script.changed.notify_all();
    }

    /// The prompts that the model has answered, with `{` and `}` around each message.
    pub(crate) fn prompts(&self) -> Vec<String> {
        self.shelf.script.prompts.lock().unwrap().clone()
    }

    pub(crate) fn last_prompt(&self) -> String {
        self.prompts().pop().expect("a prompt")
    }

    /// The log, once it has this many lines.
    pub(crate) fn log(&self, lines: usize) -> Vec<String> {
        wait_until(|| self.log.lock().unwrap().len() >= lines);
        self.log.lock().unwrap().clone()
    }

    pub(crate) fn wait_for_requests(&self, count: usize) {
        wait_until(|| {
            let status = self.service.status();
            status.queued + status.running == count
        });
    }

    pub(crate) fn send(&self, line: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Call {
        Call::new(self.address, line, headers, body.as_ref())
    }

    pub(crate) fn get(&self, path: &str) -> Answer {
        self.send(&format!("GET {path}"), &[], "").answer()
    }

    pub(crate) fn begin(&self, path: &str, body: &Value) -> Call {
        self.send(&format!("POST {path}"), &[("content-type", "application/json")], body.to_string())
    }

    pub(crate) fn post(&self, path: &str, body: &Value) -> Answer {
        self.begin(path, body).answer()
    }

    pub(crate) fn stream(&self, path: &str, body: &Value) -> Answer {
        self.post(path, &with(body, json!({"stream": true, "stream_options": {"include_usage": true}})))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.allow(None);
        self.server.iter().for_each(|server| server.drain().begin());
    }
}

/// An object, with more fields or other values.
pub(crate) fn with(object: &Value, more: Value) -> Value {
    let mut object = object.clone();
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

#[track_caller]
pub(crate) fn wait_until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < DEADLINE, "it never came to hold");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub(crate) fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    let mut rest = &*text;
    for part in parts {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("expected {part:?}, in its order, in: {text}")).1;
    }
}
