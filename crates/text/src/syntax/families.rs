//! Each model family's markers, and how its template is recognised.

use super::{CallSyntax, Headers, Messages, ReplySyntax, Step, Tags};
use crate::tokenizer::Tokenizer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ToolFormat {
    Harmony,
    Gemma,
    QwenXml,
    Glm,
    Mistral,
    MistralList,
    Granite,
    Llama,
    Hermes,
    MiniMax,
    Pythonic,
    /// V3 and R1, which put the arguments in a code block.
    DeepSeekV3,
    DeepSeekV31,
    /// DeepSeek V3.2 and V4, which differ in the name of the tag around their calls.
    Dsml(&'static str),
    Kimi,
    Inkling,
}

/// The marker before DeepSeek's calls.
pub(crate) const DEEPSEEK_CALLS: &str = "<｜tool▁calls▁begin｜>";

/// The markers that identify each format in a template's source. The first entry whose markers are all present wins.
const SIGNATURES: [(&[&str], ToolFormat); 19] = [
    (&["<|channel|>", "<|message|>"], ToolFormat::Harmony),
    (&["<|tool_call>", "<|\"|>"], ToolFormat::Gemma),
    (&["<tool_call>", "<function=", "<parameter="], ToolFormat::QwenXml),
    (&["<tool_call>", "<arg_key>"], ToolFormat::Glm),
    (&["[TOOL_CALLS]", "[ARGS]"], ToolFormat::Mistral),
    (&["[TOOL_CALLS]"], ToolFormat::MistralList),
    (&["<|tool_call|>"], ToolFormat::Granite),
    (&["<tool_call>"], ToolFormat::Hermes),
    (&["\"parameters\": dictionary"], ToolFormat::Llama),
    (&["<minimax:tool_call>", "<invoke name="], ToolFormat::MiniMax),
    (&["<|tool_call_start|>"], ToolFormat::Pythonic),
    // LFM2's templates that list tools but write no calls.
    (&["<|tool_list_start|>"], ToolFormat::Pythonic),
    (&["List of tools: [", "<|im_start|>"], ToolFormat::Pythonic),
    (&["｜DSML｜", "function_calls>"], ToolFormat::Dsml("function_calls")),
    (&["｜DSML｜", "tool_calls>"], ToolFormat::Dsml("tool_calls")),
    (&[DEEPSEEK_CALLS, "```json"], ToolFormat::DeepSeekV3),
    (&[DEEPSEEK_CALLS], ToolFormat::DeepSeekV31),
    (&["<|tool_calls_section_begin|>"], ToolFormat::Kimi),
    (&["<|message_model|>", "<|content_text|>"], ToolFormat::Inkling),
];

/// The markers that open and close reasoning. The last pair is the default.
const REASONING: [(&str, &str); 4] = [
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("Here is my thought process:", "Here is my response:"),
    ("<think>", "</think>"),
];

impl ToolFormat {
    pub(crate) fn of(template: &str) -> Option<Self> {
        SIGNATURES
            .iter()
            .find(|(markers, _)| markers.iter().all(|marker| template.contains(marker)))
            .map(|&(_, tool_format)| tool_format)
    }
}

/// A template's reasoning markers, and whether its source contains them.
pub(crate) fn reasoning_markers(template: &str) -> ((&'static str, &'static str), bool) {
    let named = REASONING.into_iter().find(|(open, _)| template.contains(open));
    (named.unwrap_or(REASONING[REASONING.len() - 1]), named.is_some())
}

impl ReplySyntax {
    /// Only for the formats whose replies are a series of messages.
    pub(crate) fn set_messages(&mut self, tool_format: ToolFormat, tokenizer: &Tokenizer) {
        let mut marker = |text: &str| self.marker(text, tokenizer);
        self.messages = match tool_format {
            ToolFormat::Harmony => Some(Messages {
                start: marker("<|start|>assistant"),
                headers: Headers::Harmony {
                    channel: marker("<|channel|>"),
                    constrain: marker("<|constrain|>"),
                    message: marker("<|message|>"),
                },
                end: marker("<|end|>"),
            }),
            ToolFormat::Inkling => Some(Messages {
                start: marker("<|message_model|>"),
                headers: Headers::Inkling {
                    reasoning: marker("<|content_thinking|>"),
                    text: marker("<|content_text|>"),
                    call: marker("<|content_invoke_tool_json|>"),
                },
                end: marker("<|end_message|>"),
            }),
            _ => None,
        };
    }

    pub(crate) fn set_calls(&mut self, tool_format: ToolFormat, tokenizer: &Tokenizer) {
        let mut marker = |text: &str| self.marker(text, tokenizer);
        let plain = CallSyntax::default();
        let calls = match tool_format {
            ToolFormat::Hermes => CallSyntax {
                opens: vec![(marker("<tool_call>"), 0)],
                steps: vec![Step::Marker(marker("\n")), Step::JsonCall("arguments")],
                close: marker("\n</tool_call>"),
                ..plain
            },
            ToolFormat::Granite => CallSyntax {
                opens: vec![(marker("<|tool_call|>"), 0), (marker("<tool_call>"), 0)],
                steps: vec![Step::JsonCall("arguments")],
                in_list: true,
                ..plain
            },
            ToolFormat::MistralList => CallSyntax {
                opens: vec![(marker("[TOOL_CALLS]"), 0)],
                steps: vec![Step::JsonCall("arguments")],
                in_list: true,
                ..plain
            },
            ToolFormat::Mistral => CallSyntax {
                opens: vec![(marker("[TOOL_CALLS]"), 0)],
                steps: vec![Step::Name, Step::Id(marker("[CALL_ID]")), Step::Marker(marker("[ARGS]")), Step::Arguments],
                ..plain
            },
            ToolFormat::Llama => CallSyntax { steps: vec![Step::JsonCall("parameters")], ..plain },
            ToolFormat::Harmony => CallSyntax { steps: vec![Step::Arguments], ..plain },
            ToolFormat::Gemma => CallSyntax {
                opens: vec![(marker("<|tool_call>"), 0)],
                steps: vec![Step::Marker(marker("call:")), Step::Name, Step::Arguments],
                close: marker("<tool_call|>"),
                quote: Some(marker("<|\"|>")),
                ..plain
            },
            ToolFormat::QwenXml => CallSyntax {
                opens: vec![(marker("<tool_call>"), 0), (marker("<function="), 1)],
                steps: vec![
                    Step::Marker(marker("\n<function=")),
                    Step::Name,
                    Step::Marker(marker(">")),
                    Step::Parameters(Tags {
                        key: marker("\n<parameter="),
                        between: vec![marker(">")],
                        kinds: None,
                        padding: "\n",
                        close: marker("</parameter>"),
                        end: marker("\n</function>"),
                    }),
                ],
                close: marker("\n</tool_call>"),
                ..plain
            },
            ToolFormat::Glm => CallSyntax {
                opens: vec![(marker("<tool_call>"), 0)],
                steps: vec![
                    Step::Name,
                    Step::Parameters(Tags {
                        key: marker("\n<arg_key>"),
                        between: vec![marker("</arg_key>"), marker("\n<arg_value>")],
                        kinds: None,
                        padding: "",
                        close: marker("</arg_value>"),
                        end: marker("\n</tool_call>"),
                    }),
                ],
                ..plain
            },
            ToolFormat::MiniMax => CallSyntax {
                opens: vec![(marker("<minimax:tool_call>"), 0)],
                steps: vec![
                    Step::Marker(marker("\n<invoke name=\"")),
                    Step::Name,
                    Step::Marker(marker("\">")),
                    Step::Parameters(Tags {
                        key: marker("\n<parameter name=\""),
                        between: vec![marker("\">")],
                        kinds: None,
                        padding: "",
                        close: marker("</parameter>"),
                        end: marker("\n</invoke>"),
                    }),
                ],
                next: Some((marker("\n<invoke name=\""), 1)),
                close: marker("\n</minimax:tool_call>"),
                ..plain
            },
            ToolFormat::Pythonic => CallSyntax {
                opens: vec![(marker("<|tool_call_start|>"), 0)],
                steps: vec![Step::Marker(marker("[")), Step::Marker(marker(" ")), Step::Name, Step::Keywords],
                next: Some((marker(","), 1)),
                close: marker("]<|tool_call_end|>"),
                ..plain
            },
            ToolFormat::DeepSeekV3 => CallSyntax {
                opens: vec![(marker(DEEPSEEK_CALLS), 0)],
                steps: vec![
                    Step::Marker(marker("<｜tool▁call▁begin｜>")),
                    Step::Marker(marker("function<｜tool▁sep｜>")),
                    Step::Name,
                    Step::Marker(marker("\n```json")),
                    Step::Marker(marker("\n")),
                    Step::Arguments,
                ],
                ends: vec![marker("\n```"), marker("<｜tool▁call▁end｜>")],
                next: Some((marker("\n<｜tool▁call▁begin｜>"), 1)),
                close: marker("<｜tool▁calls▁end｜>"),
                ..plain
            },
            ToolFormat::DeepSeekV31 => CallSyntax {
                opens: vec![(marker(DEEPSEEK_CALLS), 0)],
                steps: vec![
                    Step::Marker(marker("<｜tool▁call▁begin｜>")),
                    Step::Name,
                    Step::Marker(marker("<｜tool▁sep｜>")),
                    Step::Arguments,
                ],
                ends: vec![marker("<｜tool▁call▁end｜>")],
                next: Some((marker("<｜tool▁call▁begin｜>"), 1)),
                close: marker("<｜tool▁calls▁end｜>"),
                ..plain
            },
            ToolFormat::Dsml(tag) => CallSyntax {
                opens: vec![(marker(&format!("<｜DSML｜{tag}>")), 0)],
                steps: vec![
                    Step::Marker(marker("\n<｜DSML｜invoke name=\"")),
                    Step::Name,
                    Step::Marker(marker("\">")),
                    // A call with no arguments has an empty line.
                    Step::Marker(marker("\n")),
                    Step::Parameters(Tags {
                        key: marker("\n<｜DSML｜parameter name=\""),
                        between: vec![marker("\""), marker(" string=")],
                        kinds: Some([marker("\"true\">"), marker("\"false\">")]),
                        padding: "",
                        close: marker("</｜DSML｜parameter>"),
                        end: marker("\n</｜DSML｜invoke>"),
                    }),
                ],
                next: Some((marker("\n<｜DSML｜invoke name=\""), 1)),
                close: marker(&format!("\n</｜DSML｜{tag}>")),
                ..plain
            },
            ToolFormat::Kimi => CallSyntax {
                opens: vec![(marker("<|tool_calls_section_begin|>"), 0), (marker("<|tool_call_begin|>"), 1)],
                steps: vec![
                    Step::Marker(marker("<|tool_call_begin|>")),
                    Step::NumberedName,
                    Step::Marker(marker("<|tool_call_argument_begin|>")),
                    Step::Arguments,
                ],
                ends: vec![marker("<|tool_call_end|>")],
                next: Some((marker("<|tool_call_begin|>"), 1)),
                close: marker("<|tool_calls_section_end|>"),
                ..plain
            },
            ToolFormat::Inkling => CallSyntax { steps: vec![Step::JsonCall("args")], sorts_keys: true, ..plain },
        };
        self.calls = Some(calls);
    }
}
