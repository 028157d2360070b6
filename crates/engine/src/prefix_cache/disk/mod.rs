//! The prefix cache's last tier: pages and checkpoints in files, which outlive the engine.
//!
//! Only threads of their own touch the disk. When a sequence gives up its slot, the writer finds what the folder lacks of
//! it, and asks the scheduler for those bytes a batch at a time. A new sequence gets a reader, which sends it what the
//! folder has beyond the tiers in memory. Either may fall short at any point, and that costs only a longer prefill.

mod folder;
mod identity;
mod keys;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, SystemTime};

use dwell_exec::{CacheBytes, Executor, PAGE_TOKENS, Result, Saved};

pub(crate) use self::folder::prepare;
use self::folder::{Folder, Writer};
pub(crate) use self::identity::identity;
pub(crate) use self::keys::Unit;
use self::keys::{Key, Keys};
use super::{Checkpoints, RadixTree};

/// What the writer, or a reader, has in flight and is given between two steps. It is at least one page.
const BATCH_BYTES: usize = 16 << 20;
/// The sequences that wait for the writer. Later ones are not written.
const MAX_JOBS: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct CacheDir {
    pub(crate) path: PathBuf,
    pub(crate) bytes: u64,
}

/// Some units of a sequence, the shortest first.
struct Job {
    tokens: Arc<[u32]>,
    units: Vec<Unit>,
}

/// For each unit of a job, its bytes if they are idle in memory.
type Copies = Vec<Option<Saved>>;

enum FromWriter {
    Wants(Job),
    Done(io::Result<()>),
}

pub(crate) struct DiskCache {
    folder: Folder,
    identity: Key,
    jobs: SyncSender<Job>,
    unfinished_jobs: usize,
    from_writer: Receiver<FromWriter>,
    wanted: Option<Job>,
    /// Held until the executor has filled them.
    copies: Option<Copies>,
    to_writer: Sender<Copies>,
    /// One that has not been reported. A run of failures has one.
    warning: Option<String>,
    is_failing: bool,
}

impl DiskCache {
    pub(crate) fn new(dir: &CacheDir, identity: Key, sizes: CacheBytes) -> io::Result<Self> {
        let folder = Folder::new(&dir.path, sizes);
        let ((jobs, waiting), (report, from_writer)) = (mpsc::sync_channel(MAX_JOBS), mpsc::channel());
        let (mut writer, (to_writer, answers)) = (Writer::new(folder.clone(), dir.bytes), mpsc::channel());
        thread::Builder::new().name("dwell-write".into()).spawn(move || {
            let ask = |job| report.send(FromWriter::Wants(job)).ok().and_then(|()| answers.recv().ok());
            waiting.iter().try_for_each(|job| report.send(FromWriter::Done(write(&mut writer, identity, &job, ask))))
        })?;
        let (unfinished_jobs, wanted, copies, warning, is_failing) = Default::default();
        Ok(Self {
            folder,
            identity,
            jobs,
            unfinished_jobs,
            from_writer,
            wanted,
            copies,
            to_writer,
            warning,
            is_failing,
        })
    }

    /// Has the computed `tokens` of a sequence written, or marked as used where they already are.
    pub(crate) fn keep(&mut self, tokens: &[u32], checkpoints: Option<&Checkpoints>) {
        let states = checkpoints.into_iter().flat_map(|saved| saved.along(tokens)).filter(|&len| len >= PAGE_TOKENS);
        let mut units = Vec::from_iter(states.flat_map(|len| [Unit::page(len), Unit::state(len)]));
        // Pages beyond the last state could never be used.
        let end =
            if checkpoints.is_some() { units.iter().map(|unit| unit.len).max().unwrap_or(0) } else { tokens.len() };
        units.extend(Unit::whole_pages(0, end));
        units.sort_unstable();
        units.dedup();
        if !units.is_empty() && self.jobs.try_send(Job { tokens: tokens[..end].into(), units }).is_ok() {
            self.unfinished_jobs += 1;
        }
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.unfinished_jobs > 0
    }

    /// Whether the writer waits for a call of [`Self::feed_writer`].
    pub(crate) fn is_waiting(&mut self) -> bool {
        for message in self.from_writer.try_iter() {
            match message {
                FromWriter::Wants(job) => self.wanted = Some(job),
                FromWriter::Done(outcome) => {
                    self.unfinished_jobs -= 1;
                    let was_failing = std::mem::replace(&mut self.is_failing, outcome.is_err());
                    if let (Err(error), false) = (outcome, was_failing) {
                        self.warning =
                            Some(format!("cannot keep prefixes in {}: {error}", self.folder.path().display()));
                    }
                }
            }
        }
        self.wanted.is_some() || self.copies.is_some()
    }

    /// Copies out what the writer wants. No step may be under way.
    pub(crate) fn feed_writer(
        &mut self,
        executor: &mut dyn Executor,
        pages: &RadixTree,
        checkpoints: Option<&Checkpoints>,
    ) -> Result<()> {
        if !self.is_waiting() {
            return Ok(());
        }
        if let Some(Job { tokens, units }) = self.wanted.take() {
            let found = pages.match_prefix(&tokens);
            let copy = |unit: Unit| match unit.is_state {
                true => Ok(checkpoints.and_then(|saved| saved.get(&tokens[..unit.len]))),
                false => pages.read_idle(executor, &found, unit.len),
            };
            self.copies = Some(units.into_iter().map(copy).collect::<Result<_>>()?);
        }
        // Earlier copies too may still be filling a spilled page or a checkpoint.
        if executor.pending_copies(usize::MAX)?.is_empty() {
            self.copies.take().into_iter().for_each(|copies| drop(self.to_writer.send(copies)));
        }
        Ok(())
    }

    pub(crate) fn take_warning(&mut self) -> Option<String> {
        self.warning.take()
    }

    /// Starts to read the longest prefix of `tokens` that the folder has, if that could add a page to the `cached` ones.
    pub(crate) fn read(&self, tokens: &[u32], cached: usize) -> Option<Reader> {
        if tokens.len() < cached + PAGE_TOKENS {
            return None;
        }
        let (folder, identity, tokens) = (self.folder.clone(), self.identity, tokens.to_vec());
        let batch = batch_pages(folder.sizes());
        let (sender, units) = mpsc::sync_channel(batch);
        let run = move || read(&folder, &Keys::new(identity, &tokens), cached, &sender);
        thread::Builder::new().name("dwell-read".into()).spawn(run).ok().map(|_| Reader { units, batch })
    }
}

/// Pages in their order, and for a model with states then the state after them. Dropping it stops its thread.
pub(crate) struct Reader {
    units: Receiver<(Unit, Saved)>,
    batch: usize,
}

impl Reader {
    /// A batch of what has been read, and whether it is the last. It never waits.
    pub(crate) fn take(&self) -> (Vec<(Unit, Saved)>, bool) {
        let mut units = Vec::new();
        while units.len() < self.batch {
            match self.units.try_recv() {
                Ok(unit) => units.push(unit),
                Err(error) => return (units, error == mpsc::TryRecvError::Disconnected),
            }
        }
        (units, false)
    }
}

fn batch_pages(sizes: CacheBytes) -> usize {
    (BATCH_BYTES / sizes.page.max(1)).clamp(1, 1024)
}

fn write(writer: &mut Writer, identity: Key, job: &Job, ask: impl Fn(Job) -> Option<Copies>) -> io::Result<()> {
    let (folder, keys, now) = (writer.folder().clone(), Keys::new(identity, &job.tokens), SystemTime::now());
    folder.create()?;
    // A prefix loses its end before its start, since that seems older. 100 ns is the unit of Windows.
    let used = |unit: Unit| now - Duration::from_nanos(100 * unit.len as u64);
    let missing = Vec::from_iter(job.units.iter().copied().filter(|&unit| !folder.touch(keys.entry(unit), used(unit))));
    for units in missing.chunks(batch_pages(folder.sizes())) {
        let Some(copies) = ask(Job { tokens: Arc::clone(&job.tokens), units: units.into() }) else { break };
        for (&unit, copy) in units.iter().zip(copies) {
            if let Some(copy) = copy
                && !writer.write(keys.entry(unit), &copy, used(unit))?
            {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn read(folder: &Folder, keys: &Keys, cached: usize, sender: &SyncSender<(Unit, Saved)>) -> Option<()> {
    folder.create().ok()?;
    let has = |unit: &Unit| folder.has(keys.entry(*unit));
    let load = |unit| folder.read(keys.entry(unit)).map(|bytes| (unit, bytes));
    let send_all =
        |mut units: &mut dyn Iterator<Item = Unit>| (&mut units).try_for_each(|unit| sender.send(load(unit)?).ok());
    if folder.sizes().state == 0 {
        return send_all(&mut Unit::whole_pages(cached, keys.len()));
    }
    let end = Unit::whole_pages(cached, keys.len()).find(|page| !has(page)).map_or(keys.len(), |page| page.len - 1);
    let mut states = (cached + PAGE_TOKENS..=end).rev().map(Unit::state);
    let state = states.find_map(|state| if has(&state) && has(&Unit::page(state.len)) { load(state) } else { None })?;
    let len = state.0.len;
    send_all(&mut Unit::whole_pages(cached, len - 1).chain([Unit::page(len)]))?;
    sender.send(state).ok()
}
