//! Where a model's experts live. It computes nothing with them. Internal to Dwell: nothing here is stable.
//!
//! Policy is plain data. A [`Cache`] cuts a number of bytes into slots for all [`Layer`]s, and answers a step's choice
//! of experts with groups of [`Placement`]s. A [`Placer`] runs such a cache for a GPU, and shares its misses out
//! between the bus and the CPU. [`HostStorage`] says how much of the host's memory holds experts, and how firmly.
//!
//! A [`Store`] has the bytes on the host, which a [`Reader`] brings from the model's files. If it cannot hold them all,
//! it holds those that the GPU lacks, and asks for a [`WriteBack`] of each that the GPU is about to evict.

mod cache;
mod counts;
mod filler;
mod map;
mod placer;
mod reader;
mod slots;
mod source;
mod split;
mod storage;
mod store;
mod write_back;

pub use cache::{Cache, Placement};
pub use counts::ExpertCounts;
pub use map::{ExpertStatus, Tier};
pub use placer::{Assignment, Misses, Placer, Slot};
pub use reader::{ReadError, Reader};
pub use slots::{Layer, TooSmall};
pub use source::Source;
pub use split::Rates;
pub use storage::{HostMemory, HostStorage};
pub use store::Store;
pub use write_back::{POOL_DIVISOR, WRITE_BACK_DIVISOR, WriteBack};
