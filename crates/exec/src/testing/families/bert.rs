//! BERT, whose heads are `hidden / heads` wide.

use super::{RandomModel, Tensors};

impl Tensors<'_> {
    fn biased(&mut self, name: &str, shape: &[usize], gain: f32) {
        self.weight(name, shape, gain);
        self.add(&format!("{name}.bias"), &shape[..1], 0.1);
    }

    pub(super) fn bert(&mut self) {
        let RandomModel { layers, hidden, width, vocabulary, context, pooling, .. } = *self.model;
        for (name, rows) in [("token_embd", vocabulary), ("position_embd", context), ("token_types", 2)] {
            self.weight(name, &[rows, hidden], 4.0);
        }
        self.biased("token_embd_norm", &[hidden], 1.0);
        if pooling == 4 {
            self.biased("cls", &[hidden, hidden], 1.0);
            self.biased("cls.output", &[1, hidden], 2.0);
        }
        for layer in 0..layers {
            self.prefix = format!("blk.{layer}.");
            for (name, gain) in [("attn_q", 2.0), ("attn_k", 2.0), ("attn_v", 1.0), ("attn_output", 1.0)] {
                self.biased(name, &[hidden, hidden], gain);
            }
            self.biased("ffn_up", &[width, hidden], 1.5);
            self.biased("ffn_down", &[hidden, width], 1.0);
            ["attn_output_norm", "layer_output_norm"].iter().for_each(|name| self.biased(name, &[hidden], 1.0));
        }
    }
}
