//! A hash of all that the bytes of a page or a state depend on, apart from its tokens.

use std::fs::Metadata;
use std::io;
use std::sync::OnceLock;
use std::time::SystemTime;

use dwell_exec::{CacheBytes, Program};
use dwell_model::{Checkpoint, Location};
use dwell_sys::fs::FileExt;
use ring::digest::{Context, SHA256};

use super::keys::{self, Key};

/// Hashing all weights would take minutes. These catch a file whose tools give every version the same time.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 4096;

pub(crate) fn identity<'a>(
    checkpoints: impl Iterator<Item = &'a Checkpoint>,
    program: &Program,
    device: &str,
    sizes: CacheBytes,
) -> io::Result<Key> {
    let mut hash = Context::new(&SHA256);
    // An executor's layout is its own, and may differ in any other build. An upgrade may later replace this one's file.
    static BUILD: OnceLock<Option<(u64, SystemTime)>> = OnceLock::new();
    let executable = BUILD.get_or_init(|| stamp(&std::env::current_exe().ok()?.metadata().ok()?).ok());
    let build = (env!("CARGO_PKG_VERSION"), executable.ok_or_else(|| io::Error::other("the program's file is gone"))?);
    let formats = Vec::from_iter(program.weights().iter().map(|weight| weight.format));
    // The circuit has the model's settings, with RoPE's frequencies, the KV cache's format and the drafter.
    hash.update(format!("{:?}", (build, device, sizes, formats, program.circuit())).as_bytes());
    // Through the open files, since their names may have passed to others.
    for Location { file, path, .. } in checkpoints.flat_map(Checkpoint::files) {
        let metadata = file.metadata()?;
        hash.update(format!("{:?}", (std::path::absolute(path)?, stamp(&metadata)?)).as_bytes());
        let mut sample = vec![0; SAMPLE_BYTES.min(metadata.len()) as usize];
        let stride = (metadata.len() - sample.len() as u64) / (SAMPLES - 1);
        for index in 0..SAMPLES {
            file.read_exact_at(&mut sample, index * stride)?;
            hash.update(&sample);
        }
    }
    Ok(keys::finish(hash))
}

fn stamp(file: &Metadata) -> io::Result<(u64, SystemTime)> {
    Ok((file.len(), file.modified()?))
}

#[cfg(test)]
mod tests {
    use dwell_exec::testing::{RandomModel, open};

    use super::*;

    #[test]
    fn another_device_has_another_identity_even_if_its_pages_are_as_large() {
        let checkpoint = open(&RandomModel::new("llama").gguf());
        let program = Program::load(&checkpoint, None).unwrap();
        let on = |device| identity([&checkpoint].into_iter(), &program, device, CacheBytes::default()).unwrap();
        assert!(on("NVIDIA H100") == on("NVIDIA H100") && on("NVIDIA H100") != on("NVIDIA H200"));
    }
}
