//! `dwell serve`: the HTTP server.

mod catalog;

use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use clap::builder::NonEmptyStringValueParser;
use dwell_engine::{Sampling, internal};
use dwell_server::{AllowedOrigin, Backend, Catalog, Config, Drain, Server};
use dwell_sys::signal;

use self::catalog::Served;
use crate::options::{
    DEFAULT_MODEL, DecodeOptions, LoadOptions, SpeculationOptions, TemplateOptions, non_negative, positive, sequences,
    short_name,
};
use crate::output::{Failure, Result};
use crate::sampling::SamplingOptions;
use crate::{progress, units};

const EXAMPLES: &str = "\
Examples:
  dwell serve
  dwell serve Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M --ctx 40960
  dwell serve -m chat.gguf -m code.gguf
  dwell serve --all --port 11434
  DWELL_API_KEY=secret dwell serve -m model.gguf --host 0.0.0.0 --parallel 32";

const KEY_VARIABLE: &str = "DWELL_API_KEY";
/// Open requests that are not in the engine: those being tokenised, and those that are done but not yet read.
const SPARE_REQUESTS: usize = 256;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(crate) struct Args {
    /// The models to serve, as for --model
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    models: Vec<PathBuf>,
    /// Address to listen on; 0.0.0.0 accepts connections from other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Require this API key on every route except /health and the page's own files [default: $DWELL_API_KEY, or none]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// Allow CORS requests from this origin, such as http://localhost:3000, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<AllowedOrigin>,
    /// Model name in the APIs; with several models, give one for each [default: the file or repository name]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    alias: Vec<String>,
    /// Maximum sequences to generate in parallel
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = sequences)]
    parallel: usize,
    /// Maximum sequences waiting in the queue; further requests get HTTP 429
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = non_negative::<usize>)]
    queue: usize,
    /// Context size per request, in tokens [default: the model's maximum, up to 32768]
    #[arg(short, long, value_name = "N", value_parser = positive)]
    ctx: Option<usize>,
    /// Size of the KV cache shared by all requests, in tokens [default: based on free memory]
    #[arg(long, value_name = "N", value_parser = positive)]
    cache_tokens: Option<usize>,
    /// RAM for prompt prefixes evicted from the KV cache, such as 8G; 0 disables it [default: based on free memory]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    spill_memory: Option<u64>,
    /// Also keep idle prompt prefixes in this folder, so that they survive a restart or a change of model [default: none]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Disk space for those prefixes, of all models together
    #[arg(long, value_name = "SIZE", default_value = "32GiB", requires = "cache_dir")]
    #[arg(value_parser = units::parse_size, allow_hyphen_values = true)]
    cache_dir_size: u64,
    /// Unload a model after this many idle seconds; the next request reloads it [default: never]
    #[arg(long, value_name = "S", value_parser = seconds)]
    sleep_idle_seconds: Option<Duration>,
    /// Send a keep-alive ping on streams that have been silent for this many seconds
    #[arg(long, value_name = "S", default_value = "10", value_parser = seconds)]
    ping_seconds: Duration,
    /// A name from `dwell list`, a GGUF file, a folder of safetensors, or a Hugging Face repository: owner/repo[:QUANT];
    /// may be repeated [default: as for `dwell run`]
    #[arg(short, long, help_heading = "Model")]
    model: Vec<PathBuf>,
    /// Serve every model that `dwell list` shows; a request's `model` chooses, and is loaded on demand
    #[arg(long, help_heading = "Model")]
    #[arg(conflicts_with_all = ["models", "model", "alias", "chat_template_file", "quantize", "yarn"])]
    all: bool,
    /// Maximum models loaded at once [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = "Model")]
    models_max: Option<usize>,
    #[command(flatten)]
    load: LoadOptions,
    #[command(flatten)]
    template: TemplateOptions,
    #[command(flatten)]
    device: DecodeOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    speculation: SpeculationOptions,
}

impl Args {
    /// Whether models are loaded on demand, and chosen by name.
    fn has_several(&self) -> bool {
        self.all || self.models.len() + self.model.len() > 1
    }

    /// Each model of the command line: its name for clients, and what was given. A path's folders are no client's business.
    fn names(&self) -> Result<Vec<(String, PathBuf)>> {
        let mut given = [&self.models[..], &self.model].concat();
        if given.is_empty() && !self.all {
            given.push(DEFAULT_MODEL.into());
        }
        let help = "give one --alias for each model, in their order";
        if !self.alias.is_empty() && self.alias.len() != given.len() {
            let (aliases, models) = (self.alias.len(), given.len());
            return Err(Failure::Error(format!(
                "the number of aliases is {aliases}, and that of models {models}\nhelp: {help}"
            )));
        }
        let names = if self.alias.is_empty() {
            given.iter().map(|path| short_name(path)).collect()
        } else {
            self.alias.clone()
        };
        match names.iter().enumerate().find(|(index, name)| names[..*index].contains(name)) {
            Some((_, name)) => Err(Failure::Error(format!("two models would be named {name}\nhelp: {help}"))),
            None => Ok(names.into_iter().zip(given).collect()),
        }
    }
}

pub(crate) fn run(args: Args) -> Result {
    // Whatever can be refused without the model is refused before it is downloaded or loaded.
    args.sampling.apply(Sampling::default()).check()?;
    args.device.check()?;
    args.names()?;
    let template = args.template.read()?;
    args.cache_dir.iter().try_for_each(|dir| prepare_cache_dir(dir))?;
    let config = Config {
        api_key: api_key(&args)?,
        origins: args.allow_origin.clone(),
        ping_interval: args.ping_seconds,
        open_requests: args.parallel.saturating_add(args.queue).saturating_add(SPARE_REQUESTS),
        // An only model puts itself to sleep instead, and needs no room made for it when it wakes.
        keep_alive: args.sleep_idle_seconds.filter(|_| args.has_several()),
        ..Config::default()
    };
    let failed = |error| Failure::Error(format!("cannot start the server: {error}"));
    let signals = signal::shutdown_requests().map_err(failed)?;
    let listener = listen(&args)?;
    let address = listener.local_addr().map_err(failed)?;
    progress::note(format_args!("listening on http://{address}"));
    if config.api_key.is_none() && !address.ip().to_canonical().is_loopback() {
        progress::warning(&format!(
            "there is no API key, so anybody who can reach {address} can use the model\n\
             help: set {KEY_VARIABLE} or --api-key, or leave out --host"
        ));
    }
    let log = Box::new(|line| progress::write(format_args!("{line}\n")));
    let server = Server::start(listener, config, log).map_err(failed)?;
    let is_loaded = Arc::new(AtomicBool::new(false));
    let (drain, watched) = (server.drain(), Arc::clone(&is_loaded));
    thread::spawn(move || handle_signals(signals, &drain, &watched));

    let (catalog, backend) = Served::new(args, template)?;
    let ready = match &backend {
        Some(Backend { service, name, .. }) => {
            format!("ready: {name} on {}, with a context of {} tokens", service.device(), service.context())
        }
        None => match Vec::from_iter(catalog.list().into_iter().map(|listing| listing.name)).join(", ") {
            names if names.is_empty() => "ready: there are no models yet; get one with `dwell pull`".into(),
            names => format!("ready: loading on demand {names}"),
        },
    };
    is_loaded.store(true, Ordering::SeqCst);
    server.serve(Box::new(catalog), backend);
    progress::note(ready);
    server.wait();
    Ok(())
}

fn prepare_cache_dir(dir: &Path) -> Result {
    internal::prepare_cache_dir(dir).map_err(|error| {
        let help = "give --cache-dir a folder of your own that you can write to";
        Failure::Error(format!("cannot keep prefixes in {}: {error}\nhelp: {help}", dir.display()))
    })
}

fn api_key(args: &Args) -> Result<Option<String>> {
    let (key, source) = match (&args.api_key, env::var_os(KEY_VARIABLE)) {
        (Some(key), _) => (key.clone(), "--api-key"),
        (None, Some(key)) => (key.to_string_lossy().into_owned(), KEY_VARIABLE),
        (None, None) => return Ok(None),
    };
    // An empty key is most likely a secret that failed to arrive, and must not open the server to all.
    let key = key.trim();
    if key.is_empty() || !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err(Failure::Error(format!(
            "{source} is empty, or has a character that no HTTP header can carry\n\
             help: use printable ASCII, or leave it out to serve with no key"
        )));
    }
    Ok(Some(key.to_owned()))
}

fn listen(args: &Args) -> Result<TcpListener> {
    TcpListener::bind((args.host.trim_matches(['[', ']']), args.port)).map_err(|error| {
        let help = match error.kind() {
            ErrorKind::AddrInUse => "stop the program that has the port, or choose another with --port",
            ErrorKind::PermissionDenied => "choose a --port above 1023",
            _ => "--host takes an address of this machine, with no scheme or port, such as 127.0.0.1 or 0.0.0.0",
        };
        Failure::Error(format!("cannot listen on {} port {}: {error}\nhelp: {help}", args.host, args.port))
    })
}

/// The first signal drains the server, and the second ends the process at once.
fn handle_signals(mut signals: impl Iterator<Item = i32>, drain: &Drain, is_loaded: &AtomicBool) {
    signals.next();
    if !is_loaded.load(Ordering::SeqCst) {
        // No request can be in flight, and a load cannot be cancelled.
        signal::exit(0);
    }
    drain.begin();
    // From another thread, so that a second signal works even if nobody reads standard error.
    thread::spawn(|| progress::note("finishing the requests in flight; press Ctrl-C again to stop at once"));
    if let Some(status) = signals.next() {
        signal::exit(status);
    }
}

fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds, 0.001 or more")
}
