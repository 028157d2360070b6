//! Tokenizers, chat templates, reply parsing and constrained decoding. Internal to Dwell: its API may change in any
//! release, except for [`Chat`], [`Message`], [`ReplyFormat`] and [`ToolChoice`], which `dwell-engine` exports.
//!
//! - [`Tokenizer`] is loaded from a checkpoint, encodes text, and knows the end tokens.
//! - [`ChatTemplate`] renders a [`Chat`] of [`Message`]s as a prompt.
//! - [`ReplyParser`] turns a stream of tokens into [`Delta`]s of text, reasoning and tool calls.
//! - [`Constraint`] masks the tokens that would violate a JSON Schema, a grammar or the syntax of a tool call.

mod added_tokens;
mod bpe;
mod charsmap;
mod chat;
mod constraint;
mod detokenizer;
mod error;
mod infill;
mod load;
mod model;
mod postprocessor;
mod pretokenizer;
mod reply;
mod stack;
mod syntax;
mod template;
mod tokenizer;
mod tools;
mod trie;
mod unigram;
mod vocabulary;
mod wordpiece;

pub use chat::{Chat, Message, ReplyFormat, ToolChoice};
pub use constraint::{Bans, Constraint};
pub use error::Error;
pub use infill::Infill;
pub use postprocessor::Encoding;
pub use reply::{Delta, ReplyParser};
pub use template::{ChatTemplate, Prepared};
pub use tokenizer::Tokenizer;
