//! Seeded damage to good files: each result is a clear error, or a checkpoint that keeps its promises.

use dwell_model::{Checkpoint, Value};
use tempfile::tempdir;

use crate::{CONFIG, gguf, safetensors, write};

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    fn damage(&mut self, bytes: &mut Vec<u8>) {
        const EDGES: [u64; 8] = [0, 1, 9, 1 << 24, u32::MAX as u64, 1 << 40, i64::MAX as u64, u64::MAX];
        let (at, edge) = (self.below(bytes.len()), EDGES[self.below(EDGES.len())]);
        let (removed, inserted) = match self.below(6) {
            0 => (1, vec![bytes[at] ^ 1 << self.below(8)]),
            1 => (1, vec![self.below(16) as u8]),
            2 => (8, edge.to_le_bytes().into()),
            3 => (4, edge.to_le_bytes()[..4].into()),
            4 => (1, edge.to_string().into_bytes()),
            _ => (1, Vec::new()),
        };
        bytes.splice(at..bytes.len().min(at + removed), inserted);
    }
}

fn walk(value: &Value) {
    if let Some(array) = value.as_array() {
        assert_eq!(array.iter().inspect(walk).count(), array.len());
        assert!(array.strings().is_none_or(|strings| strings.count() == array.len()));
    }
    assert!(!matches!(value, Value::Null), "an array that passed its check failed to read");
}

#[test]
fn damaged_files_never_panic() {
    let folder = tempdir().unwrap();
    write(&folder, "config.json", CONFIG);
    let mut random = Random(7);
    for good in [gguf::SAMPLE.to_vec(), safetensors::sample()] {
        let (mut opened, mut refused) = (0, 0);
        for _ in 0..5000 {
            let mut bytes = good.clone();
            (0..=random.below(3)).for_each(|_| random.damage(&mut bytes));
            let path = write(&folder, "model", bytes);
            match Checkpoint::open(&path) {
                Ok(checkpoint) => {
                    opened += 1;
                    ["words", "scores", "nested"].iter().filter_map(|key| checkpoint.value(key)).for_each(walk);
                    for tensor in checkpoint.tensor_names().filter_map(|name| checkpoint.tensor(name).ok()?) {
                        assert_eq!(tensor.format.array_bytes(&tensor.shape), Some(tensor.data.len()));
                    }
                }
                Err(error) => {
                    refused += 1;
                    assert_eq!(error.to_string().lines().count(), 2, "{error}");
                }
            }
            std::fs::remove_file(path).unwrap();
        }
        assert!(opened > 20 && refused > 1000, "{opened} opened and {refused} were refused");
    }
}
