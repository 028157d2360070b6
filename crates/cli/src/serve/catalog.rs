//! The models that `dwell serve` offers, and how it loads them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use dwell_engine::{Engine, EngineBuilder, Model, ModelBuilder, Service, ServiceBuilder, Task, internal};
use dwell_model::{Entry, Library, Source};
use dwell_runtime::Device;
use dwell_server::{Backend, Catalog, Listing};
use ring::digest::{SHA256, digest};

use super::Args;
use crate::output::{Failure, Result};
use crate::{progress, units};

pub(super) struct Served {
    args: Args,
    template: Option<String>,
    draft: Option<Model>,
    library: Library,
    /// The models of the command line.
    named: Vec<Listing>,
    /// With `--all`, the library's models by name and digest. One that Dwell cannot run has no listing.
    opened: Mutex<HashMap<(String, String), Option<Listing>>>,
    /// The host's free memory before any model was loaded.
    host_budget: u64,
}

impl Served {
    /// Downloads and checks the models of the command line. If there is only one, it is loaded too.
    pub(super) fn new(args: Args, template: Option<String>) -> Result<(Self, Option<Backend>)> {
        if args.has_several() && args.speculation.drafts.draft.is_some() {
            return Err(Failure::Error(
                "--draft is for one model, and several are served\nhelp: serve only that one".into(),
            ));
        }
        let host_budget = Device::cpu(1).and_then(|cpu| cpu.free_memory()).map_err(dwell_engine::Error::from)?;
        let draft = args.speculation.drafts.open(&args.load)?;
        let (library, named, opened) = (Library::from_environment(), Vec::new(), Mutex::default());
        let (mut served, mut loaded) = (Self { args, template, draft, library, named, opened, host_budget }, None);
        for (name, given) in served.args.names()? {
            let model = served.args.load.open(&given, served.template.clone(), served.args.speculation.speculate)?;
            if model.task() == Task::Generate && !model.has_chat_template()? {
                progress::warning(&format!(
                    "{} has no chat template, so it can only complete text\nhelp: pass one with --chat-template-file",
                    given.display()
                ));
            }
            let listing = served.listing(name, served.local_path(&given, &model)?, &model);
            if !served.args.has_several() {
                loaded = served.load(&listing, &model, &[])?;
            }
            served.named.push(listing);
        }
        Ok((served, loaded))
    }

    /// A path by which a model opens again, with no request to the hub, even if its files are gone by then.
    fn local_path(&self, given: &Path, model: &Model) -> Result<PathBuf> {
        let path = match self.library.resolve(given).map_err(dwell_engine::Error::from)? {
            Source::Path(path) | Source::Listed(Entry { path, .. }) => path,
            Source::Hub(_) => internal::checkpoint(model).path().into(),
        };
        absolute(&path)
    }

    fn listing(&self, name: String, path: PathBuf, model: &Model) -> Listing {
        let (args, checkpoint) = (&self.args, internal::checkpoint(model));
        let context = match args.ctx {
            // It is meant for the chat models, and must not change where a text is cut, and so its embedding.
            Some(tokens) if args.has_several() && model.task() != Task::Generate => tokens.min(model.default_context()),
            Some(tokens) if args.has_several() => tokens.min(model.context_length()),
            tokens => tokens.unwrap_or(model.default_context().min(args.cache_tokens.unwrap_or(usize::MAX))),
        };
        let bytes = model.costs(1).weight_bytes;
        let modified = path.metadata().and_then(|file| file.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
        let digest = digest(&SHA256, format!("{path:?} {bytes} {modified:?}").as_bytes());
        Listing {
            name,
            digest: digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect(),
            path,
            context,
            task: model.task(),
            bytes,
            modified,
            format: checkpoint.container().to_string().to_lowercase(),
            architecture: checkpoint.architecture().into(),
            quantization: checkpoint.quantization().unwrap_or_default(),
            parameters: checkpoint.parameters(),
            parameter_size: units::parameters(checkpoint.parameters()),
        }
    }

    fn listing_of(&self, entry: Entry) -> Option<Listing> {
        let Entry { name, path, bytes, modified, digest, .. } = entry;
        let path = absolute(&path).ok()?;
        match self.args.load.builder(&path).open(|_| {}) {
            Ok(model) => Some(Listing { bytes, modified, digest, ..self.listing(name, path, &model) }),
            Err(error) => {
                let error = error.to_string();
                progress::note(format_args!("not serving {name}: {}", error.lines().next().unwrap_or_default()));
                None
            }
        }
    }
}

impl Catalog for Served {
    fn list(&self) -> Vec<Listing> {
        if !self.args.all {
            return self.named.clone();
        }
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let listing = |entry: Entry| {
            opened.entry((entry.name.clone(), entry.digest.clone())).or_insert_with(|| self.listing_of(entry)).clone()
        };
        self.library.list().into_iter().filter_map(listing).collect()
    }

    fn open(&self, listing: &Listing) -> dwell_engine::Result<Model> {
        self.template.iter().fold(self.args.load.builder(&listing.path), ModelBuilder::chat_template).open(|_| {})
    }

    fn load(&self, listing: &Listing, model: &Model, loaded: &[Arc<Backend>]) -> dwell_engine::Result<Option<Backend>> {
        let (args, sampling) = (&self.args, self.args.sampling.apply(model.sampling()?));
        let engine = args.device.apply(Engine::builder(model)).sequences(args.parallel);
        // Left to the engine, the default context shrinks if the model exceeds the memory.
        let engine = if args.ctx.is_some() { engine.context(listing.context) } else { engine };
        let engine = args.cache_tokens.into_iter().fold(engine, EngineBuilder::cache_tokens);
        let engine = args
            .spill_memory
            .into_iter()
            .fold(args.speculation.apply(engine, self.draft.as_ref()), EngineBuilder::spill_memory);
        let service = match args.models_max {
            _ if !args.has_several() => {
                args.sleep_idle_seconds.into_iter().fold(Service::builder(engine), ServiceBuilder::sleep_after)
            }
            Some(most) if loaded.len() >= most => return Ok(None),
            // It will have the device to itself.
            Some(1) => Service::builder(engine),
            _ => {
                let others = Vec::from_iter(loaded.iter().map(|backend| backend.service.status()));
                let Some(engine) = internal::beside(engine, &others, self.host_budget)? else { return Ok(None) };
                Service::builder(engine)
            }
        };
        let service = args.cache_dir.iter().fold(service, |service, dir| service.cache_dir(dir, args.cache_dir_size));
        let service = progress::start(service.queue(args.queue))?;
        let (parallel, name, seed) = (args.parallel, listing.name.clone(), args.sampling.seed);
        let (capacity, digest) = (parallel.saturating_add(args.queue), listing.digest.clone());
        Ok(Some(Backend { service, parallel, capacity, name, digest, sampling, seed }))
    }
}

/// A relative path that no longer exists could be taken for a repository.
fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|error| Failure::Error(format!("cannot find {}: {error}", path.display())))
}
