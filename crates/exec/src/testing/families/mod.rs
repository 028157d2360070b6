//! What each architecture's GGUF file holds, beyond the usual sizes. Even layers are recurrent or windowed where an
//! architecture has such, and odd ones attend to all positions.

mod bert;
mod sparse;

use dwell_model::testing::GgufWriter;

use super::RandomModel;

/// A tensor's name, its shape, and the size of what it makes.
pub(super) type Wanted = (String, Vec<usize>, f32);

const KEY_HEADS: usize = 2;
const VALUE_HEADS: usize = 4;
const KEY_DIM: usize = 24;
const VALUE_DIM: usize = 40;
/// The part of a key that rotates, in latent attention.
const LATENT_KEY_DIM: usize = 32;
const CHANNELS: usize = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM;
/// Of a shared expert, and of a layer's own embedding.
const SIDE_WIDTH: usize = 96;
const STREAMS: usize = 3;
const RANK: usize = 32;
const INDEX_HEADS: usize = 8;
const INDEX_DIM: usize = 40;
const NGRAM_SIZES: [u64; 4] = [53, 59, 61, 67];
const NGRAM_DIM: usize = 32;
/// Of Inkling's relative position bias, in a layer that attends to all positions.
const EXTENT: usize = 40;
const RELATIVE_DIM: usize = 12;

struct Tensors<'a> {
    model: &'a RandomModel,
    prefix: String,
    all: Vec<Wanted>,
}

impl Tensors<'_> {
    fn add(&mut self, name: &str, shape: &[usize], gain: f32) {
        self.all.push((format!("{}{name}", self.prefix), shape.into(), gain));
    }

    fn weight(&mut self, name: &str, shape: &[usize], gain: f32) {
        self.add(&format!("{name}.weight"), shape, gain);
    }

    fn norms(&mut self, names: &[&str], width: usize) {
        names.iter().for_each(|name| self.weight(name, &[width], 1.0));
    }

    /// A norm, or else the hyper-connection that takes its place.
    fn before(&mut self, norm: &str, connection: &str) {
        let wide = STREAMS * self.model.hidden;
        if self.model.architecture != "qwen4exp" {
            return self.norms(&[norm], self.model.hidden);
        }
        self.weight(&format!("{connection}_norm"), &[wide], 1.0);
        self.weight(&format!("{connection}_down"), &[RANK, wide], 4.0);
        self.weight(&format!("{connection}_up"), &[wide, RANK], 2.0);
        if !self.prefix.is_empty() {
            self.weight(&format!("{connection}_inject"), &[STREAMS, wide], 3.0);
        }
    }

    fn outside_layers(&mut self) {
        let RandomModel { architecture, hidden, head_dim, vocabulary, layers, .. } = *self.model;
        self.weight("token_embd", &[vocabulary, hidden], 4.0);
        self.before("output_norm", "output_hc");
        if !self.model.tied {
            self.weight("output", &[vocabulary, hidden], 4.0);
        }
        match architecture {
            "qwen3" if self.model.pooling == 4 => self.weight("cls.output", &[2, hidden], 1.0),
            "llama" => self.weight("rope_freqs", &[head_dim / 2], 2.0),
            "gemma4" => self.weight("rope_freqs", &[head_dim], 2.0),
            "gemma4-assistant" => {
                self.weight("rope_freqs", &[head_dim], 2.0);
                self.weight("nextn.pre_projection", &[hidden, 2 * hidden], 0.1);
                self.weight("nextn.post_projection", &[hidden, hidden], 1.0);
            }
            "deepseek4" => self.last_hyper_connection(),
            "phi3" => self.norms(&["rope_factors_short", "rope_factors_long"], head_dim * 3 / 8),
            "inkling2_loop" => self.norms(&["token_embd_norm", "output_res_query"], hidden),
            "qwen4exp" => self.weight("per_layer_token_embd", &[256, NGRAM_DIM], 4.0),
            _ => {}
        }
        if self.model.is_small_gemma() {
            self.weight("per_layer_token_embd", &[vocabulary, layers * SIDE_WIDTH], 2.0);
            self.weight("per_layer_model_proj", &[layers * SIDE_WIDTH, hidden], 1.0);
            self.weight("per_layer_proj_norm", &[SIDE_WIDTH], 1.0);
        }
    }

    fn attention(&mut self, layer: usize) {
        let RandomModel { architecture, hidden, heads, kv_heads, .. } = *self.model;
        let is_global_gemma = architecture.starts_with("gemma4") && layer % 2 == 1;
        let head_dim = self.model.head_dim << u8::from(is_global_gemma);
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        if architecture == "phi3" {
            self.weight("attn_qkv", &[queries + 2 * keys, hidden], 1.5);
        } else {
            let gain = if architecture == "inkling2_loop" { 1.0 } else { 2.0 };
            self.weight("attn_q", &[queries << u8::from(self.model.is_hybrid()), hidden], gain);
            self.weight("attn_k", &[keys, hidden], 2.0);
            if !is_global_gemma || self.model.is_small_gemma() {
                self.weight("attn_v", &[keys, hidden], 1.0);
            }
        }
        self.weight("attn_output", &[hidden, queries], 2.0);
        let norms = match architecture {
            "gemma4" | "gemma4-assistant" => Some(([head_dim; 2], 2.5 / (head_dim as f32).sqrt())),
            "minimax-m2" | "olmoe" => Some(([queries, keys], 2.5)),
            "llama" | "granite" | "granitemoe" | "gpt-oss" | "nemotron_h" | "phi3" | "qwen2" | "qwen2moe" => None,
            "inkling2_loop" => None,
            _ => Some(([head_dim; 2], 2.5)),
        };
        if let Some(([query, key], gain)) = norms {
            self.weight("attn_q_norm", &[query], gain);
            self.weight("attn_k_norm", &[key], 1.5);
        }
        if matches!(architecture, "gpt-oss" | "glm4moe" | "qwen2" | "qwen2moe") {
            for (name, width) in [("attn_q.bias", queries), ("attn_k.bias", keys), ("attn_v.bias", keys)] {
                self.add(name, &[width], 0.3);
            }
        }
        if architecture == "gpt-oss" {
            self.add("attn_output.bias", &[hidden], 0.3);
            self.weight("attn_sinks", &[heads], 8.0);
        }
        if architecture == "qwen4exp" {
            self.weight("indexer.q_proj", &[INDEX_HEADS * INDEX_DIM, hidden], 1.0);
            self.weight("indexer.k_proj", &[INDEX_DIM, hidden], 1.0);
            self.norms(&["indexer.q_norm", "indexer.k_norm"], INDEX_DIM);
        }
    }

    /// A latent is twice as wide as a head. The queries have a low rank where there are experts.
    fn latent_attention(&mut self, turned: usize) {
        let RandomModel { hidden, heads, head_dim, .. } = *self.model;
        let (latent, queries) = (2 * head_dim, heads * (KEY_DIM + turned));
        if self.model.has_experts() {
            self.weight("attn_q_a", &[SIDE_WIDTH, hidden], 1.0);
            self.weight("attn_q_a_norm", &[SIDE_WIDTH], 1.0);
            self.weight("attn_q_b", &[queries, SIDE_WIDTH], 2.0);
            self.weight("attn_k_b", &[heads, latent, KEY_DIM], (KEY_DIM as f32 / latent as f32).sqrt());
            self.weight("attn_v_b", &[heads, VALUE_DIM, latent], 1.0);
        } else {
            self.weight("attn_q", &[queries, hidden], 2.0);
            self.weight("attn_kv_b", &[heads * (KEY_DIM + VALUE_DIM), latent], 1.0);
        }
        self.weight("attn_kv_a_mqa", &[latent + turned, hidden], 1.5);
        self.weight("attn_kv_a_norm", &[latent], 1.5);
        self.weight("attn_output", &[hidden, heads * VALUE_DIM], 2.0);
    }

    fn delta_net(&mut self) {
        let hidden = self.model.hidden;
        self.weight("attn_qkv", &[CHANNELS, hidden], 1.5);
        self.weight("attn_gate", &[VALUE_HEADS * VALUE_DIM, hidden], 1.5);
        match self.model.architecture {
            "qwen3next" => self.weight("ssm_ba", &[2 * VALUE_HEADS, hidden], 1.0),
            _ => ["ssm_beta", "ssm_alpha"].into_iter().for_each(|name| self.weight(name, &[VALUE_HEADS, hidden], 1.0)),
        }
        self.weight("ssm_conv1d", &[CHANNELS, 4], 1.0);
        self.add("ssm_dt.bias", &[VALUE_HEADS], 0.5);
        self.add("ssm_a", &[VALUE_HEADS], -0.03);
        self.weight("ssm_norm", &[VALUE_DIM], 1.0);
        self.weight("ssm_out", &[hidden, VALUE_HEADS * VALUE_DIM], 2.0);
    }

    fn short_convolution(&mut self) {
        let hidden = self.model.hidden;
        self.weight("shortconv.in_proj", &[3 * hidden, hidden], 1.0);
        self.weight("shortconv.conv", &[hidden, 3], 1.0);
        self.weight("shortconv.out_proj", &[hidden, hidden], 2.0);
    }

    /// What Inkling has besides attention and experts. All its layers but the first run twice, and each is a block.
    fn inkling_layer(&mut self, layer: usize) {
        let RandomModel { hidden, heads, kv_heads, head_dim, window, .. } = *self.model;
        let is_full = layer % 2 == 1;
        self.weight("attn_gate", &[heads * head_dim, hidden], 1.5);
        self.weight("attn_sink_proj", &[heads, hidden], 4.0);
        self.weight("attn_rel", &[heads * RELATIVE_DIM, hidden], 1.0);
        self.weight("attn_rel_bias", &[if is_full { EXTENT } else { window }, RELATIVE_DIM], 2.0);
        self.norms(&["attn_q_clip"], heads * head_dim);
        self.norms(&["attn_rel_clip"], heads * RELATIVE_DIM);
        self.norms(&["ffn_res_query"], hidden);
        for (name, channels) in [
            ("attn_k", kv_heads * head_dim),
            ("attn_v", kv_heads * head_dim),
            ("attn_post", hidden),
            ("ffn_post", hidden),
        ] {
            self.weight(&format!("{name}_conv"), &[channels, 4], 2.0);
        }
        if is_full {
            self.norms(&["attn_k_inp_norm", "attn_v_inp_norm"], hidden);
            ["attn_k_conv_proj", "attn_v_conv_proj"]
                .iter()
                .for_each(|name| self.weight(name, &[kv_heads * 4, hidden], 1.0));
        }
        if layer > 0 {
            self.weight("attn_res_query", &[if is_full { 3 * hidden } else { hidden }], 1.0);
            self.weight("loop_msg_query", &[4 * hidden], 1.0);
            for input in ["q", "k", "v", "ffn"] {
                self.weight(&format!("loop_{input}_ctrl_down"), &[RANK, 2 * hidden], 1.0);
                self.weight(&format!("loop_{input}_ctrl_gain"), &[hidden, RANK], 1.0);
                self.weight(&format!("loop_{input}_ctrl_forget"), &[hidden, RANK], 0.5);
            }
        }
    }

    fn ngrams(&mut self) {
        let (hidden, found) = (self.model.hidden, NGRAM_SIZES.len() * NGRAM_DIM);
        self.weight("ple_key", &[STREAMS * hidden, found], 1.0);
        self.weight("ple_value", &[hidden, found], 1.0);
        self.norms(&["ple_norm_key", "ple_norm_query", "ple_norm_conv"], STREAMS * hidden);
        self.weight("ple_conv1d", &[STREAMS * hidden, 3], 1.0);
    }

    fn dense(&mut self, suffix: &str, width: usize) {
        let hidden = self.model.hidden;
        if self.model.architecture == "phi3" {
            self.weight("ffn_up", &[2 * width, hidden], 1.2);
        } else {
            self.weight(&format!("ffn_gate{suffix}"), &[width, hidden], 1.5);
            self.weight(&format!("ffn_up{suffix}"), &[width, hidden], 1.0);
        }
        self.weight(&format!("ffn_down{suffix}"), &[hidden, width], 2.0);
    }

    fn experts(&mut self) {
        let RandomModel { architecture, hidden, width, experts, .. } = *self.model;
        self.weight("ffn_gate_inp", &[experts, hidden], 1.0);
        // So large that some products are clamped.
        let boost = if architecture == "gpt-oss" { 3.0 } else { 1.0 };
        self.weight("ffn_gate_exps", &[experts, width, hidden], 1.5 * boost);
        self.weight("ffn_up_exps", &[experts, width, hidden], boost);
        // Inkling's repeated layers magnify a tipped tie between experts, and any rounding, more than others do.
        let gain = if self.model.architecture == "inkling2_loop" { 0.2 } else { 3.0 / boost / boost };
        self.weight("ffn_down_exps", &[experts, hidden, width], gain);
        match architecture {
            "gpt-oss" => {
                self.add("ffn_gate_inp.bias", &[experts], 1.0);
                for (name, width) in [("gate", width), ("up", width), ("down", hidden)] {
                    self.add(&format!("ffn_{name}_exps.bias"), &[experts, width], 8.0);
                }
            }
            "gemma4" => {
                self.dense("", width);
                self.norms(&["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], hidden);
                self.add("ffn_gate_inp.scale", &[hidden], (hidden as f32).sqrt());
                self.add("ffn_down_exps.scale", &[experts], 1.0);
            }
            "glm4moe" | "deepseek2" => {
                self.dense("_shexp", width);
                if architecture == "glm4moe" || self.model.normalize {
                    self.add("exp_probs_b.bias", &[experts], 1.0);
                }
            }
            "inkling2_loop" | "lfm2" | "minimax-m2" => self.add("exp_probs_b.bias", &[experts], 1.0),
            "qwen2moe" | "qwen35moe" | "qwen3next" | "qwen4exp" => {
                self.dense("_shexp", SIDE_WIDTH);
                self.weight("ffn_gate_inp_shexp", &[1, hidden], 1.0);
            }
            _ => {}
        }
    }

    /// Each layer is one block, and so two of them stand for one of the other architectures', but for its head. Where shares are not
    /// normalised, experts are behind a latent, and the convolution has no bias.
    fn nemotron_layers(&mut self, layer: usize) {
        let RandomModel { hidden, width, experts, normalize, .. } = *self.model;
        self.prefix = format!("blk.{}.", 2 * layer);
        self.norms(&["attn_norm"], hidden);
        if layer.is_multiple_of(2) && layer < self.model.layers {
            let inner = VALUE_HEADS * VALUE_DIM;
            self.weight("ssm_in", &[inner + CHANNELS + VALUE_HEADS, hidden], 1.5);
            self.weight("ssm_conv1d", &[CHANNELS, 4], 1.0);
            if normalize {
                self.add("ssm_conv1d.bias", &[CHANNELS], -0.3);
            }
            for (name, gain) in [("ssm_dt.bias", -2.0), ("ssm_a", -0.2), ("ssm_d", 1.0)] {
                self.add(name, &[VALUE_HEADS], gain);
            }
            self.norms(&["ssm_norm"], inner);
            self.weight("ssm_out", &[hidden, inner], 2.0);
        } else {
            self.attention(layer);
        }
        if layer < self.model.layers {
            self.prefix = format!("blk.{}.", 2 * layer + 1);
        }
        self.norms(&[if layer < self.model.layers { "attn_norm" } else { "post_attention_norm" }], hidden);
        let (suffix, latent) = (if experts > 0 { "_shexp" } else { "" }, if normalize { hidden } else { SIDE_WIDTH });
        self.weight(&format!("ffn_up{suffix}"), &[width, hidden], 1.0);
        self.weight(&format!("ffn_down{suffix}"), &[hidden, width], 1.0);
        if experts > 0 {
            self.weight("ffn_gate_inp", &[experts, hidden], 1.0);
            self.add("exp_probs_b.bias", &[experts], 1.0);
            self.weight("ffn_up_exps", &[experts, width, latent], 1.0);
            self.weight("ffn_down_exps", &[experts, latent, width], 2.0);
        }
        if experts > 0 && !normalize {
            self.weight("ffn_latent_down", &[latent, hidden], 1.0);
            self.weight("ffn_latent_up", &[hidden, latent], 1.0);
        }
    }

    fn layer(&mut self, layer: usize) {
        let RandomModel { architecture, hidden, width, .. } = *self.model;
        if architecture == "nemotron_h" {
            return self.nemotron_layers(layer);
        }
        self.prefix = format!("blk.{layer}.");
        if self.model.is_sparse() {
            return self.sparse_layer(layer);
        }
        if architecture == "qwen4exp" && layer == 0 {
            self.ngrams();
        }
        if architecture == "inkling2_loop" {
            self.inkling_layer(layer);
        }
        self.before("attn_norm", "hc_attn");
        if self.model.is_hybrid() && layer.is_multiple_of(2) && layer < self.model.layers {
            self.delta_net()
        } else if architecture == "lfm2" && layer.is_multiple_of(2) {
            self.short_convolution()
        } else if architecture == "deepseek2" {
            self.latent_attention(LATENT_KEY_DIM)
        } else {
            self.attention(layer)
        }
        let renamed = self.model.is_hybrid() || matches!(architecture, "gpt-oss" | "glm4moe");
        self.before(if renamed { "post_attention_norm" } else { "ffn_norm" }, "hc_ffn");
        match self.model.has_experts() && (architecture, layer) != ("glm4moe", 0) {
            true => self.experts(),
            false => self.dense("", width),
        }
        if architecture.starts_with("gemma") {
            self.norms(&["post_attention_norm", "post_ffw_norm"], hidden);
        }
        if architecture.starts_with("gemma4") {
            self.weight("layer_output_scale", &[1], 0.7);
        }
        if self.model.is_small_gemma() {
            self.weight("inp_gate", &[SIDE_WIDTH, hidden], 1.0);
            self.weight("proj", &[hidden, SIDE_WIDTH], 1.0);
            self.weight("post_norm", &[hidden], 1.0);
        }
    }
}

impl RandomModel {
    fn is_hybrid(&self) -> bool {
        matches!(self.architecture, "qwen35" | "qwen35moe" | "qwen3next" | "qwen4exp")
    }

    fn is_small_gemma(&self) -> bool {
        self.architecture == "gemma4" && self.experts == 0
    }

    fn has_mtp_layer(&self) -> bool {
        self.has_mtp && self.architecture != "gemma4"
    }

    fn has_experts(&self) -> bool {
        self.experts > 0
    }

    pub(super) fn wanted(&self) -> Vec<Wanted> {
        let mut tensors = Tensors { model: self, prefix: String::new(), all: Vec::new() };
        if self.architecture == "bert" {
            tensors.bert();
            return tensors.all;
        }
        tensors.outside_layers();
        (0..self.layers).for_each(|layer| tensors.layer(layer));
        if self.has_mtp_layer() {
            tensors.layer(self.layers);
            tensors.weight("nextn.eh_proj", &[self.hidden, 2 * self.hidden], 1.0);
            tensors.norms(&["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"], self.hidden);
        }
        tensors.all
    }

    pub(super) fn settings(&self) -> GgufWriter {
        let mut file = GgufWriter::new();
        file.key("general.architecture", self.architecture);
        let key = |name: &str| format!("{}.{name}", self.architecture);
        let head_dim = self.head_dim << u8::from(self.architecture.starts_with("gemma4"));
        let is_nemotron = self.architecture == "nemotron_h";
        let mut sizes = vec![
            ("block_count", (self.layers << u8::from(is_nemotron)) + usize::from(self.has_mtp_layer())),
            ("context_length", self.context),
            ("embedding_length", self.hidden),
            ("feed_forward_length", self.width),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", head_dim),
            ("attention.value_length", head_dim),
        ];
        sizes.extend((self.pooling > 0).then_some(("pooling_type", self.pooling as usize)));
        sizes.extend(self.has_mtp_layer().then_some(("nextn_predict_layers", 1)));
        let mut scalars = vec![("attention.layer_norm_rms_epsilon", 1e-5), ("rope.freq_base", 5000.0)];
        if self.has_experts() {
            sizes.extend([("expert_count", self.experts), ("expert_used_count", self.top_k)]);
            sizes.push(("expert_feed_forward_length", self.width));
            file.key(&key("expert_weights_norm"), self.normalize);
        }
        if self.is_hybrid() || is_nemotron {
            sizes.extend([("ssm.conv_kernel", 4), ("ssm.group_count", KEY_HEADS), ("ssm.state_size", KEY_DIM)]);
            sizes.extend([("ssm.time_step_rank", VALUE_HEADS), ("ssm.inner_size", VALUE_HEADS * VALUE_DIM)]);
        }
        if self.is_hybrid() {
            sizes.extend([("rope.dimension_count", head_dim / 4), ("expert_shared_feed_forward_length", SIDE_WIDTH)]);
        }
        match self.architecture {
            "gemma3" => {
                sizes.push(("attention.sliding_window", self.window));
                let sliding = Vec::from_iter((0..self.layers).map(|layer| layer % 2 == 0));
                file.key(&key("attention.sliding_window_pattern"), sliding);
            }
            "inkling2_loop" => {
                sizes.extend([("vocab_size", self.vocabulary), ("attention.sliding_window", self.window)]);
                sizes.extend([("attention.relative_length", RELATIVE_DIM), ("attention.relative_extent", EXTENT)]);
                sizes.extend([("attention.log_scale_floor", 16), ("attn_res.block_size", 1), ("loop.start", 1)]);
                sizes.extend([("loop.end", self.layers), ("loop.count", 2), ("loop.gate_rank", RANK)]);
                // About half of the heads are clipped.
                scalars
                    .extend([("attention.qk_clip", 2.0 * (head_dim as f32).sqrt()), ("attention.relative_clip", 3.5)]);
                scalars.extend([("activation.situ_beta", 2.0), ("activation.situ_linear_beta", 3.0)]);
                scalars.extend([("expert_weights_scale", 1.5), ("final_logit_softcapping", 5.0)]);
            }
            "minimax-m2" => sizes.push(("rope.dimension_count", head_dim / 2)),
            "nemotron_h" => {
                sizes.push(("expert_shared_feed_forward_length", self.width));
                sizes.extend((!self.normalize).then_some(("moe_latent_size", SIDE_WIDTH)));
                scalars.push(("expert_weights_scale", 1.5));
            }
            "phi3" => {
                sizes.extend([("rope.dimension_count", head_dim * 3 / 4), ("rope.scaling.original_context_length", 64)])
            }
            "granite" | "granitemoe" => {
                scalars.extend([("embedding_scale", 3.0), ("residual_scale", 0.7), ("logit_scale", 2.0)]);
                scalars.push(("attention.scale", 0.8 / (head_dim as f32).sqrt()));
            }
            "gpt-oss" => {
                sizes
                    .extend([("attention.sliding_window", self.window), ("rope.scaling.original_context_length", 256)]);
                scalars.push(("rope.scaling.factor", 4.0));
            }
            "gemma4" | "gemma4-assistant" => {
                sizes.push(("embedding_length_out", self.hidden));
                sizes.extend([("attention.sliding_window", self.window), ("attention.key_length_swa", self.head_dim)]);
                scalars.push(("final_logit_softcapping", 5.0));
                let sliding = Vec::from_iter((0..self.layers).map(|layer| layer % 2 == 0));
                file.key(&key("attention.sliding_window_pattern"), sliding);
                if self.is_small_gemma() {
                    sizes.push(("embedding_length_per_layer_input", SIDE_WIDTH));
                    sizes.push(("attention.shared_kv_layers", self.layers.saturating_sub(2)));
                }
            }
            "glm4moe" => {
                sizes.extend([("leading_dense_block_count", 1), ("rope.dimension_count", head_dim / 2)]);
                scalars.push(("expert_weights_scale", 1.5));
            }
            "deepseek2" => {
                sizes.extend([("attention.kv_lora_rank", 2 * head_dim), ("rope.dimension_count", LATENT_KEY_DIM)]);
                sizes.push(("attention.key_length_mla", KEY_DIM + LATENT_KEY_DIM));
                sizes.extend([("attention.value_length_mla", VALUE_DIM), ("expert_shared_count", 1)]);
                sizes.push(("attention.q_lora_rank", if self.has_experts() { SIDE_WIDTH } else { 0 }));
                sizes.extend([("expert_group_count", self.experts / 3), ("expert_group_used_count", 2)]);
                sizes.extend((!self.has_experts()).then_some(("expert_feed_forward_length", self.width)));
                scalars.push(("expert_weights_scale", 1.5));
            }
            "qwen4exp" => {
                sizes.extend([("hyper_connection.count", STREAMS), ("hyper_connection.low_rank", RANK)]);
                sizes.extend([
                    ("attention.indexer.head_count", INDEX_HEADS),
                    ("attention.indexer.key_length", INDEX_DIM),
                ]);
                // Groups of three straddle pages.
                sizes.extend([("attention.indexer.top_k", 15), ("attention.compress_ratios", 3)]);
                sizes.extend([
                    ("ple.heads_per_ngram", 2),
                    ("ple.conv_kernel", 3),
                    ("ple.eos_token_id", self.vocabulary - 1),
                ]);
                file.key(
                    &key("ple.layer_multipliers"),
                    [0x7a_1b2c_3d4e_5f61_u64, 0x31_4159_2653_5897, 0x27_1828_1828_4591],
                );
                file.key(&key("ple.head_vocab_sizes"), NGRAM_SIZES)
                    .key(&key("ple.head_offsets"), [0_u64, 53, 112, 173]);
            }
            _ if self.is_sparse() => self.sparse_settings(&mut file, &mut sizes),
            _ => {}
        }
        for (name, size) in sizes {
            file.key(&key(name), size as u32);
        }
        for (name, scalar) in scalars {
            file.key(&key(name), scalar);
        }
        file
    }
}
