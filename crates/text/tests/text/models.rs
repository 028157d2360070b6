//! A tokenizer and a template for each family's way of writing a reply, and replies that are written so.

use std::collections::HashMap;

use dwell_text::{Chat, ChatTemplate, Delta, Message, Prepared, ReplyParser, Tokenizer};
use serde_json::{Map, Value, json};

use crate::fixtures::{Fixture, Random, byte_characters};

pub(crate) const END: u32 = 256;

/// The special tokens, from [`END`] on.
pub(crate) const SPECIAL_TOKENS: &str = "</s> <s> <|im_start|> <|im_end|> <|eot_id|> <|end_of_text|> <|python_tag|> <|tool_call|> \
    [TOOL_CALLS] [CALL_ID] [ARGS] <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|> \
    <|channel> <channel|> <|tool_call> <tool_call|> <|\"|> <eos> <turn|> <|tool_response> <|tool_call_start|> \
    <|tool_call_end|> <|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> \
    <|tool_calls_section_end|> <|message_model|> <|content_thinking|> <|content_text|> <|content_invoke_tool_json|> \
    <|end_message|> ｜DSML｜";

/// The lengths in bytes of the tokens that are made from samples.
const PART_LENGTHS: [usize; 5] = [2, 3, 4, 9, 30];

pub(crate) struct Family {
    /// What a template of the family holds.
    pub(crate) markers: &'static str,
    /// Reasoning that says "Hm, да.", and all that comes before the answer.
    pub(crate) reasoning: &'static str,
    /// A call of `write` with [`arguments`].
    pub(crate) call: &'static str,
    /// That call after the text "Ok 🚆", and then one of `list`; if the family can write that.
    pub(crate) text_and_calls: Option<&'static str>,
}

const THINK: &str = "<think>\nHm, да.\n</think>\n\n";

macro_rules! json_arguments {
    ($before:literal, $after:literal) => {
        concat!($before, r#"{"count": 3, "mode": "new", "path": "42", "tags": ["é\"\\\n<"]}"#, $after)
    };
}

pub(crate) const HERMES: Family = Family {
    markers: "<tool_call> <think>",
    reasoning: THINK,
    call: json_arguments!("<tool_call>\n{\"name\": \"write\", \"arguments\": ", "}\n</tool_call>"),
    text_and_calls: Some("Ok 🚆\n\nCALL\n<tool_call>\n{\"name\": \"list\", \"arguments\": {}}\n</tool_call>"),
};
pub(crate) const QWEN: Family = Family {
    markers: "<tool_call> <function= <parameter= <think>",
    reasoning: THINK,
    call: "<tool_call>\n<function=write>\n<parameter=count>\n3\n</parameter>\n<parameter=mode>\nnew\n</parameter>\n\
        <parameter=path>\n42\n</parameter>\n<parameter=tags>\n[\"é\\\"\\\\\\n<\"]\n</parameter>\n\
        </function>\n</tool_call>",
    text_and_calls: Some("Ok 🚆\n\nCALL\n<tool_call>\n<function=list>\n</function>\n</tool_call>"),
};
pub(crate) const HARMONY: Family = Family {
    markers: "<|channel|> <|message|>",
    reasoning: "<|channel|>analysis<|message|>Hm, да.<|end|><|start|>assistant",
    call: json_arguments!("<|channel|>commentary to=functions.write <|constrain|>json<|message|>", ""),
    text_and_calls: None,
};
pub(crate) const LLAMA: Family = Family {
    markers: "\"parameters\": dictionary <think>",
    reasoning: THINK,
    call: json_arguments!("{\"name\": \"write\", \"parameters\": ", "}"),
    text_and_calls: None,
};
pub(crate) const GRANITE: Family = Family {
    markers: "<|tool_call|> <think>",
    reasoning: THINK,
    call: json_arguments!("<|tool_call|>[{\"name\": \"write\", \"arguments\": ", "}]"),
    text_and_calls: Some(json_arguments!(
        "Ok 🚆<tool_call>[{\"name\": \"write\", \"arguments\": ",
        "}, {\"name\": \"list\", \"arguments\": {}}]"
    )),
};
const GLM: Family = Family {
    markers: "<tool_call> <arg_key> <think>",
    reasoning: "\n<think>Hm, да.</think>\n",
    call: "<tool_call>write\n<arg_key>count</arg_key>\n<arg_value>3</arg_value>\n\
        <arg_key>mode</arg_key><arg_value>new</arg_value><arg_key>path</arg_key>\n<arg_value>42</arg_value>\n\
        <arg_key>tags</arg_key>\n<arg_value>[\"é\\\"\\\\\\n<\"]</arg_value>\n</tool_call>",
    text_and_calls: Some("Ok 🚆\nCALL\n<tool_call>list</tool_call>"),
};
const GEMMA: Family = Family {
    markers: "<|tool_call> <|\"|> <|channel>thought",
    reasoning: "<|channel>thought\nHm, да.\n<channel|>",
    call: "<|tool_call>call:write{count:3,mode:<|\"|>new<|\"|>,path:<|\"|>42<|\"|>,tags:[<|\"|>é\"\\\n<<|\"|>]}\
        <tool_call|>",
    text_and_calls: Some("Ok 🚆CALL<|tool_call>call:list{}<tool_call|>"),
};
const MISTRAL: Family = Family {
    markers: "[TOOL_CALLS] [ARGS] [THINK]",
    reasoning: "[THINK]Hm, да.[/THINK]",
    call: json_arguments!("[TOOL_CALLS]write[CALL_ID]abcdefghi[ARGS]", ""),
    text_and_calls: Some("Ok 🚆CALL[TOOL_CALLS]list[ARGS]{}"),
};
const NEMO: Family = Family {
    markers: "[TOOL_CALLS] <think>",
    reasoning: THINK,
    call: json_arguments!("[TOOL_CALLS][{\"name\": \"write\", \"arguments\": ", "}]"),
    text_and_calls: None,
};
pub(crate) const MINIMAX: Family = Family {
    markers: "<minimax:tool_call> <invoke name= <think>",
    reasoning: THINK,
    call: "<minimax:tool_call>\n<invoke name=\"write\">\n<parameter name=\"count\">3</parameter>\n\
        <parameter name=\"mode\">new</parameter>\n<parameter name=\"path\">42</parameter>\n\
        <parameter name=\"tags\">[\"é\\\"\\\\\\n<\"]</parameter>\n</invoke>\n</minimax:tool_call>",
    text_and_calls: Some(
        "Ok 🚆\n<minimax:tool_call>\n<invoke name=\"write\">\n<parameter name=\"count\">3</parameter>\n\
        <parameter name=\"mode\">new</parameter>\n<parameter name=\"path\">42</parameter>\n\
        <parameter name=\"tags\">[\"é\\\"\\\\\\n<\"]</parameter>\n</invoke>\n\
        <invoke name=\"list\">\n</invoke>\n</minimax:tool_call>",
    ),
};
pub(crate) const PYTHONIC: Family = Family {
    markers: "<|tool_call_start|> <think>",
    reasoning: THINK,
    call: r#"<|tool_call_start|>[write(count=3, mode="new", path="42", tags=["é\"\\\n<"])]<|tool_call_end|>"#,
    text_and_calls: Some(
        r#"Ok 🚆<|tool_call_start|>[write(count=3,mode="new", path="42", tags=["é\"\\\n<"]), list()]<|tool_call_end|>"#,
    ),
};
pub(crate) const DEEPSEEK_V3: Family = Family {
    markers: "<｜tool▁calls▁begin｜> ```json <think>",
    reasoning: THINK,
    call: json_arguments!(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>write\n```json\n",
        "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    text_and_calls: Some(json_arguments!(
        "Ok 🚆<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>write\n```json\n",
        "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>list\n```json\n{}\n```\
        <｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )),
};
pub(crate) const DEEPSEEK_V31: Family = Family {
    markers: "<｜tool▁calls▁begin｜> <think>",
    reasoning: THINK,
    call: json_arguments!(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>",
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    text_and_calls: Some(json_arguments!(
        "Ok 🚆<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>",
        "<｜tool▁call▁end｜><｜tool▁call▁begin｜>list<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )),
};
macro_rules! dsml_calls {
    ($before:literal, $more:literal) => {
        concat!(
            $before,
            "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"write\">\n\
            <｜DSML｜parameter name=\"count\" string=\"false\">3</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"mode\" string=\"true\">new</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"path\" string=\"true\">42</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"tags\" string=\"false\">[\"é\\\"\\\\\\n<\"]</｜DSML｜parameter>\n</｜DSML｜invoke>\n",
            $more,
            "</｜DSML｜tool_calls>"
        )
    };
}
pub(crate) const DSML: Family = Family {
    markers: "｜DSML｜ tool_calls> <think>",
    reasoning: THINK,
    call: dsml_calls!("", ""),
    text_and_calls: Some(dsml_calls!("Ok 🚆\n\n", "<｜DSML｜invoke name=\"list\">\n\n</｜DSML｜invoke>\n")),
};
pub(crate) const KIMI: Family = Family {
    markers: "<|tool_calls_section_begin|> <think>",
    reasoning: THINK,
    call: json_arguments!(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.write:0<|tool_call_argument_begin|>",
        "<|tool_call_end|><|tool_calls_section_end|>"
    ),
    text_and_calls: Some(json_arguments!(
        "Ok 🚆<|tool_calls_section_begin|><|tool_call_begin|>functions.write:9<|tool_call_argument_begin|>",
        "<|tool_call_end|><|tool_call_begin|>functions.list:10<|tool_call_argument_begin|>{}<|tool_call_end|>\
        <|tool_calls_section_end|>"
    )),
};
pub(crate) const INKLING: Family = Family {
    markers: "<|message_model|> <|content_text|>",
    reasoning: "<|message_model|><|content_thinking|>Hm, да.<|end_message|>",
    call: json_arguments!(
        "<|message_model|>write<|content_invoke_tool_json|>{\"name\":\"write\",\"args\":",
        "}<|end_message|>"
    ),
    text_and_calls: Some(
        "<|message_model|><|content_text|>Ok 🚆<|end_message|>CALL\
        <|message_model|><|content_invoke_tool_json|>{\"name\":\"list\",\"args\":{}}<|end_message|>",
    ),
};
pub(crate) const FAMILIES: [Family; 16] = [
    HERMES,
    QWEN,
    GLM,
    GEMMA,
    HARMONY,
    LLAMA,
    GRANITE,
    MISTRAL,
    NEMO,
    MINIMAX,
    PYTHONIC,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    DSML,
    KIMI,
    INKLING,
];

impl Family {
    /// A reply that is the answer `text`.
    pub(crate) fn answer(&self, text: &str) -> String {
        match self.markers {
            markers if markers == HARMONY.markers => format!("<|channel|>final<|message|>{text}"),
            markers if markers == INKLING.markers => format!("<|message_model|><|content_text|>{text}<|end_message|>"),
            _ => text.into(),
        }
    }

    pub(crate) fn two_calls(&self) -> Option<String> {
        self.text_and_calls.map(|reply| {
            ["\n", "🚆", ">"].iter().fold(reply.into(), |reply: String, before| {
                reply.replace(&format!("{before}CALL"), &format!("{before}{}", self.call))
            })
        })
    }

    /// Its vocabulary has every short part of the family's replies, and the long parts too of `more`.
    pub(crate) fn model(&self, more: &[&str]) -> Model {
        self.model_with(SPECIAL_TOKENS, more)
    }

    pub(crate) fn model_with(&self, special_tokens: &str, more: &[&str]) -> Model {
        let template = format!(
            "{{# {} between <response></response> #}}{{{{ tools | tojson }}}}{{{{ messages | tojson }}}}{{{{ opening }}}}",
            self.markers
        );
        let own = [self.reasoning, self.call, self.text_and_calls.unwrap_or("")];
        Model::with_parts(&template, special_tokens, parts(&own, &PART_LENGTHS[..3]).chain(parts(more, &PART_LENGTHS)))
    }
}

fn parts<'a>(samples: &'a [&str], lengths: &'a [usize]) -> impl Iterator<Item = &'a [u8]> {
    samples.iter().flat_map(|sample| lengths.iter().flat_map(|&len| sample.as_bytes().windows(len)))
}

pub(crate) fn arguments() -> Value {
    json!({"count": 3, "mode": "new", "path": "42", "tags": ["é\"\\\n<"]})
}

pub(crate) fn tools(strict: bool) -> Vec<Value> {
    let properties = json!({
        "count": {"$ref": "#/$defs/count"},
        "mode": {"type": "string", "enum": ["new", "newer"]},
        "path": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
    });
    let parameters = json!({
        "type": "object", "properties": properties, "required": ["count", "path"], "additionalProperties": false,
        "$defs": {"count": {"type": "integer", "minimum": 1, "maximum": 20}},
    });
    let write = json!({"name": "write", "description": "Write", "parameters": parameters, "strict": strict});
    [write, json!({"name": "list", "strict": strict})].map(|f| json!({"type": "function", "function": f})).into()
}

pub(crate) fn question() -> [Message; 1] {
    [Message::new("user", "Go.")]
}

/// The pieces of a reply, joined.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Reply {
    pub(crate) reasoning: String,
    pub(crate) text: String,
    pub(crate) calls: Vec<(String, String)>,
    pub(crate) stop: Option<usize>,
}

impl Reply {
    pub(crate) fn parsed_calls(&self) -> Vec<(&str, Value)> {
        self.calls.iter().map(|(name, json)| (name.as_str(), serde_json::from_str(json).expect(json))).collect()
    }

    /// Each call's arguments must be a JSON object. If `reply` is too long to be held back, they may also be the
    /// beginning of one.
    pub(crate) fn check_calls(&self, reply: &str) {
        for (name, json) in &self.calls {
            let parsed = serde_json::from_str::<Map<_, _>>(json);
            let is_begun = parsed.as_ref().is_err_and(serde_json::Error::is_eof);
            assert!(parsed.is_ok() || (is_begun && reply.len() > 200), "{reply:?} called {name} with {json}");
        }
    }
}

pub(crate) struct Model {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) template: ChatTemplate,
    parts: HashMap<Vec<u8>, u32>,
}

impl Model {
    pub(crate) fn new(template: &str) -> Self {
        Self::with_parts(template, SPECIAL_TOKENS, std::iter::empty())
    }

    /// Token `b` is byte `b`. The special tokens follow, and then `runs`.
    fn with_parts<'a>(template: &str, special_tokens: &str, runs: impl Iterator<Item = &'a [u8]>) -> Self {
        let characters = byte_characters();
        let mut tokens: Vec<String> = characters.iter().map(char::to_string).collect();
        tokens.extend(special_tokens.split(' ').map(String::from));
        let mut kinds = [vec![1; 256], vec![3; tokens.len() - 256]].concat();
        let mut parts = HashMap::new();
        for part in runs {
            parts.entry(part.to_vec()).or_insert_with(|| {
                tokens.push(part.iter().map(|&byte| characters[usize::from(byte)]).collect());
                tokens.len() as u32 - 1
            });
        }
        kinds.resize(tokens.len(), 1);
        let fixture = Fixture::gguf(&json!({
            "model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": kinds, "merges": ["\u{1} \u{1}"],
            "eos_token_id": END, "bos_token_id": END + 1, "chat_template": template,
        }));
        Self { tokenizer: fixture.tokenizer().unwrap(), template: fixture.template().unwrap().unwrap(), parts }
    }

    pub(crate) fn prepare(&self, chat: &Chat) -> Prepared {
        self.template.prepare(chat, &self.tokenizer).unwrap()
    }

    /// One token for each byte, or spelt special token.
    pub(crate) fn tokens(&self, reply: &str) -> Vec<u32> {
        self.tokenizer.encode(reply, false).unwrap()
    }

    pub(crate) fn spell(&self, tokens: &[u32]) -> String {
        let bytes: Vec<_> = tokens.iter().flat_map(|&token| self.tokenizer.bytes(token)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The same text as `tokens`, with other borders.
    pub(crate) fn regroup(&self, mut tokens: &[u32], random: &mut Random) -> Vec<u32> {
        let mut grouped = Vec::new();
        while let [first, ..] = tokens {
            let run = tokens.iter().take(random.pick(&[1, 2, 3, 4, 9, 30])).map_while(|&token| token.try_into().ok());
            let run: Vec<u8> = run.collect();
            let part = |len| Some((*self.parts.get(run.get(..len)?)?, len));
            let (token, len) = PART_LENGTHS.into_iter().rev().find_map(part).unwrap_or((*first, 1));
            grouped.push(token);
            tokens = &tokens[len..];
        }
        grouped
    }

    pub(crate) fn read(parser: &ReplyParser, tokens: &[u32]) -> Reply {
        let (mut parser, mut deltas) = (parser.clone(), Vec::new());
        let stop =
            tokens.iter().find_map(|&token| parser.push(token, &mut deltas)).or_else(|| parser.finish(&mut deltas));
        let mut reply = Reply { stop, ..Reply::default() };
        for delta in deltas {
            match delta {
                Delta::Text(text) => reply.text += &text,
                Delta::Reasoning(text) => reply.reasoning += &text,
                Delta::ToolCall(name) => reply.calls.push((name, String::new())),
                Delta::ToolArguments(json) => reply.calls.last_mut().unwrap().1 += &json,
            }
        }
        reply
    }

    /// Whether the masks allow `tokens` and then an end.
    pub(crate) fn allows(&self, prepared: &Prepared, tokens: &[u32]) -> bool {
        let mut constraint = prepared.constraint.clone().unwrap();
        tokens.iter().chain(&[END]).all(|&token| {
            let allowed = is_set(constraint.mask().unwrap(), token);
            allowed && constraint.accept(token).map(|()| true).unwrap()
        })
    }
}

pub(crate) fn is_set(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}
