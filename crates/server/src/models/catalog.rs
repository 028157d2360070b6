//! What the server is told about its models.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use dwell_engine::{Model, Result, Sampling, Service, Task};

/// The models that a server offers. A request can name only what is listed here. Every method may block.
pub trait Catalog: Send + Sync {
    /// The models, with names that differ. It is called again and again, so it may change.
    fn list(&self) -> Vec<Listing>;

    /// Opens a model's files.
    fn open(&self, listing: &Listing) -> Result<Model>;

    /// Loads a model, unless it does not fit beside those that are `loaded`. With none, it never gives `None`.
    fn load(&self, listing: &Listing, model: &Model, loaded: &[Arc<Backend>]) -> Result<Option<Backend>>;
}

/// What is known of a model without loading it.
#[derive(Clone, Debug)]
pub struct Listing {
    /// Its name in requests and responses.
    pub name: String,
    /// Where its files are. No client is told.
    pub path: PathBuf,
    /// The context that it is served with, unless that shrinks to fit the memory at load.
    pub context: usize,
    /// What it can be asked for.
    pub task: Task,
    /// The size of its files.
    pub bytes: u64,
    /// When they were written.
    pub modified: SystemTime,
    /// 64 hexadecimal digits that change when the files do.
    pub digest: String,
    /// `gguf` or `safetensors`.
    pub format: String,
    /// Its architecture, as its files name it.
    pub architecture: String,
    /// Such as `Q4_K_M`.
    pub quantization: String,
    /// The number of its weights.
    pub parameters: u64,
    /// That number for people, such as `30.5B`.
    pub parameter_size: String,
}

/// A loaded model, and the defaults for requests.
pub struct Backend {
    /// The engine.
    pub service: Service,
    /// The replies that it can run together.
    pub parallel: usize,
    /// The replies that it can run and queue together.
    pub capacity: usize,
    /// The name of its [`Listing`].
    pub name: String,
    /// The digest that its listing had when it was loaded.
    pub digest: String,
    /// The default sampling settings.
    pub sampling: Sampling,
    /// The default seed. Without it, each request gets a random one.
    pub seed: Option<u64>,
}
