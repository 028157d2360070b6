//! The families with sparse latent attention: DeepSeek V3.2 and V4, GLM-5 and GLM-5.3-Flash.

use dwell_model::testing::GgufWriter;

use super::{INDEX_DIM, INDEX_HEADS, KEY_DIM, LATENT_KEY_DIM, RANK, SIDE_WIDTH, STREAMS, Tensors, VALUE_DIM};
use crate::testing::RandomModel;

/// The positions in a group that an indexer chooses. Groups of three straddle pages.
const GROUP: usize = 3;
/// Those of DeepSeek V4's layers, in turn. Only the first has an indexer, and the last is longer than a page.
const COMPRESS_RATIOS: [usize; 4] = [GROUP, 10, 0, 70];
const OUTPUT_GROUPS: usize = 2;

impl RandomModel {
    pub(super) fn is_sparse(&self) -> bool {
        matches!(self.architecture, "deepseek32" | "deepseek4" | "glm-dsa" | "glm5-next")
    }

    /// DeepSeek V4's head needs four.
    fn streams(&self) -> usize {
        STREAMS + usize::from(self.has_mtp)
    }

    fn compress_ratio(&self, layer: usize) -> usize {
        if layer < self.layers { COMPRESS_RATIOS[layer % 4] } else { 0 }
    }

    pub(super) fn sparse_settings(&self, file: &mut GgufWriter, sizes: &mut Vec<(&str, usize)>) {
        let key = |name: &str| format!("{}.{name}", self.architecture);
        sizes.extend([("attention.indexer.head_count", INDEX_HEADS), ("attention.indexer.key_length", INDEX_DIM)]);
        sizes.extend([("attention.indexer.top_k", 15), ("attention.q_lora_rank", SIDE_WIDTH)]);
        sizes.extend([("hyper_connection.count", self.streams()), ("expert_shared_count", 1)]);
        file.key(&key("expert_weights_scale"), 1.5_f32).key(&key("swiglu_clamp_exp"), [2.0_f32]);
        let turned = match self.architecture {
            "deepseek4" => {
                sizes.retain(|(name, _)| *name != "attention.head_count_kv");
                sizes.extend([("attention.sliding_window", self.window), ("attention.output_lora_rank", RANK)]);
                sizes.push(("attention.output_group_count", OUTPUT_GROUPS));
                let ratios = Vec::from_iter((0..self.layers).map(|layer| self.compress_ratio(layer) as u32));
                file.key(&key("attention.compress_ratios"), ratios);
                16
            }
            "glm5-next" => {
                sizes.extend([("attention.indexer.kpool", GROUP), ("kda.head_dim", VALUE_DIM), ("ssm.conv_kernel", 4)]);
                if self.normalize {
                    file.key(&key("kda.gate_lower_bound"), -2.0_f32);
                }
                0
            }
            _ => LATENT_KEY_DIM,
        };
        sizes.extend([("rope.dimension_count", turned), ("attention.kv_lora_rank", 2 * self.head_dim)]);
        sizes.extend([("attention.key_length_mla", KEY_DIM + turned), ("attention.value_length_mla", VALUE_DIM)]);
    }
}

impl Tensors<'_> {
    pub(super) fn sparse_layer(&mut self, layer: usize) {
        let RandomModel { architecture, hidden, width, layers, .. } = *self.model;
        self.norms(&["attn_norm", "ffn_norm"], hidden);
        if architecture == "deepseek4" || architecture == "glm5-next" && layer < layers {
            let coefficients = self.model.streams() * (2 + self.model.streams());
            ["hc_attn", "hc_ffn"].into_iter().for_each(|name| self.hyper_connection(name, coefficients, 3));
        }
        match architecture {
            "deepseek4" => self.compressed_attention(layer),
            "glm5-next" if layer.is_multiple_of(2) && layer < layers => self.kda(),
            // Of every two layers with sparse attention, the second uses the choice of the first.
            "glm5-next" => self.indexed_attention(0, layer % 4 == 1 || layer == layers),
            "glm-dsa" => self.indexed_attention(LATENT_KEY_DIM, true),
            _ => self.indexed_attention(LATENT_KEY_DIM, layer.is_multiple_of(2) || layer == layers),
        }
        if (architecture, layer) == ("glm5-next", 0) {
            return self.dense("", width);
        }
        self.experts();
        self.dense("_shexp", width);
        match (architecture, layer) {
            ("deepseek4", 0) => self.weight("ffn_gate_tid2eid", &[self.model.vocabulary, self.model.top_k], 0.0),
            _ => self.add("exp_probs_b.bias", &[self.model.experts], 1.0),
        }
    }

    pub(super) fn last_hyper_connection(&mut self) {
        self.hyper_connection("output_hc", self.model.streams(), 1);
    }

    fn hyper_connection(&mut self, name: &str, coefficients: usize, scales: usize) {
        self.weight(&format!("{name}_fn"), &[coefficients, self.model.streams() * self.model.hidden], 1.0);
        self.weight(&format!("{name}_base"), &[coefficients], -0.5);
        self.weight(&format!("{name}_scale"), &[scales], 0.8);
    }

    fn index_queries(&mut self) {
        self.weight("indexer.attn_q_b", &[INDEX_HEADS * INDEX_DIM, SIDE_WIDTH], 1.0);
        self.weight("indexer.proj", &[INDEX_HEADS, self.model.hidden], 1.0);
    }

    fn indexed_attention(&mut self, turned: usize, has_indexer: bool) {
        self.latent_attention(turned);
        if has_indexer {
            self.index_queries();
            self.weight("indexer.attn_k", &[INDEX_DIM, self.model.hidden], 1.0);
            self.weight("indexer.k_norm", &[INDEX_DIM], 1.0);
            self.add("indexer.k_norm.bias", &[INDEX_DIM], 0.2);
        }
        if has_indexer && turned == 0 {
            self.weight("indexer_compressor_gate", &[INDEX_DIM, self.model.hidden], 1.5);
            self.weight("indexer_compressor_ape", &[GROUP, INDEX_DIM], 6.0);
        }
    }

    fn compressor(&mut self, name: &str, group: usize, spans: usize, dim: usize) {
        self.weight(&format!("{name}_compressor_kv"), &[spans * dim, self.model.hidden], 1.0);
        self.weight(&format!("{name}_compressor_gate"), &[spans * dim, self.model.hidden], 1.5);
        self.weight(&format!("{name}_compressor_ape"), &[group, spans * dim], 6.0);
        self.weight(&format!("{name}_compressor_norm"), &[dim], 2.0);
    }

    fn compressed_attention(&mut self, layer: usize) {
        let (RandomModel { hidden, heads, head_dim, .. }, group) =
            (self.model.clone(), self.model.compress_ratio(layer));
        self.weight("attn_q_a", &[SIDE_WIDTH, hidden], 1.0);
        self.weight("attn_q_a_norm", &[SIDE_WIDTH], 1.0);
        self.weight("attn_q_b", &[heads * head_dim, SIDE_WIDTH], 2.0);
        self.weight("attn_kv", &[head_dim, hidden], 1.5);
        self.weight("attn_kv_a_norm", &[head_dim], 2.0);
        self.weight("attn_sinks", &[heads], 3.0);
        self.weight("attn_output_a", &[OUTPUT_GROUPS * RANK, heads * head_dim / OUTPUT_GROUPS], 1.0);
        self.weight("attn_output_b", &[hidden, OUTPUT_GROUPS * RANK], 1.0);
        if group > 0 {
            self.compressor("attn", group, 1 + usize::from(group == GROUP), head_dim);
        }
        if group == GROUP {
            self.index_queries();
            self.compressor("indexer", group, 2, INDEX_DIM);
        }
    }

    fn kda(&mut self) {
        let (RandomModel { hidden, heads, .. }, width) = (self.model.clone(), self.model.heads * VALUE_DIM);
        for part in ["q", "k", "v"] {
            self.weight(&format!("attn_{part}"), &[width, hidden], 1.5);
            self.weight(&format!("ssm_conv1d_{part}"), &[width, 4], 1.0);
        }
        for part in ["f", "g"] {
            self.weight(&format!("ssm_{part}_a"), &[VALUE_DIM, hidden], 1.0);
            self.weight(&format!("ssm_{part}_b"), &[width, VALUE_DIM], 1.5);
        }
        self.weight("ssm_beta", &[heads, hidden], 1.0);
        self.add("ssm_dt.bias", &[width], -4.0);
        self.add("ssm_a", &[heads], -1.0);
        self.weight("ssm_norm", &[VALUE_DIM], 1.0);
        self.weight("attn_output", &[hidden, width], 2.0);
    }
}
