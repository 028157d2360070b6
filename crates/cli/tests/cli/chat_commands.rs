//! The commands of `dwell chat`, and its wrapping of words.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::helper::{Sandbox, letters};
use crate::library::stock;
use crate::terminal::Terminal;
use crate::watch::{PARROT, parrot};

/// As the first release with `/save` wrote it. Every later one must load it.
const VERSION_1: &str = r#"{"format": "dwell-chat", "version": 1, "model": "other.gguf",
  "settings": {"max-tokens": 3, "stop": ["z"], "think": "off", "temp": 0.2, "top-k": 5, "top-p": 0.9, "min-p": 0.1,
    "repeat-penalty": 1.1, "frequency-penalty": 0.5, "presence-penalty": -1000.0, "penalty-window": 1, "seed": 7},
  "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b", "reasoning_content": "r"}]}"#;

fn chat(sandbox: &Sandbox, options: &str) -> Terminal {
    Terminal::start(sandbox, &format!("chat {PARROT} {options}"))
}

impl Terminal {
    /// Types a line, and waits for a text after its echo.
    #[track_caller]
    fn says(&mut self, line: &str, text: &str) {
        self.enter(&format!("{line}\r"));
        self.screen.until("\x1b[?2004l");
        self.screen.until(text);
    }

    fn saved(&mut self, sandbox: &Sandbox, file: &str) -> Value {
        self.says(&format!("/save {file}"), "saved ");
        serde_json::from_slice(&sandbox.read(file)).unwrap()
    }
}

fn contents(saved: &Value) -> Vec<&str> {
    saved["messages"].as_array().unwrap().iter().map(|message| message["content"].as_str().unwrap()).collect()
}

#[test]
fn an_unknown_command_is_an_error_at_a_terminal_and_a_message_in_a_pipe() {
    let sandbox = parrot();
    let mut terminal = chat(&sandbox, "-n 3");
    terminal.says("/modle x", "/modle is not a command");
    terminal.says("//modle x", "xxx");
    terminal.says("/etc/hosts", "sss");
    assert_eq!(contents(&terminal.saved(&sandbox, "c.json")), ["/modle x", "xxx", "/etc/hosts", "sss"]);
    terminal.enter("/bye\r");
    assert_eq!(terminal.screen.exit_code(), Some(0));

    let piped =
        sandbox.pipe(&format!("chat {PARROT} -n 2"), "/modle x\n/bye\n/save y\n/clear z\n/exit\nw\n").succeeds();
    assert_eq!(piped.stdout, "xx\nee\nyy\nzz\n");
}

#[test]
fn set_changes_the_next_reply_and_a_bad_value_changes_nothing() {
    let sandbox = parrot();
    let mut terminal = chat(&sandbox, "-n 3");
    terminal.says("/set parameter num_predict 5", "max-tokens 5");
    terminal.says("/set temperature=0.2", "temp 0.2,");
    terminal.says("/set temp -1", "the temperature must be");
    terminal.says("/set top_k many", "expected a whole number");
    terminal.says("/set colour red", "there is no setting \"colour\"");
    terminal.says("/set seed", "seed needs a value");
    terminal.says(r#"/set schema {"type":"colour"}"#, "cannot be enforced");
    terminal.says("a", "aaaaa\r\n");
    terminal.says(r#"/set stop "\n""#, r#"stop ["\n"]"#);
    terminal.says("/set stop bb", r#"stop ["\n","bb"]"#);
    terminal.says("/set nothink", "think off");
    terminal.says("/unset temp", "ctx ");
    terminal.says("/system Be brief.", "set the system prompt");
    terminal.says("/system", "Be brief.");
    terminal.says("/set ctx 64", "ctx 64");
    terminal.says(&letters(70), "the context holds 64");
    terminal.enter("b\r");
    let saved = terminal.saved(&sandbox, "c.json");
    assert_eq!(contents(&saved), ["Be brief.", "a", "aaaaa", "b", ""]);
    let settings = json!({"max-tokens": 5, "stop": ["\n", "bb"], "think": "off", "presence-penalty": -1000.0, "penalty-window": 1});
    assert_eq!(saved["settings"], settings);
    terminal.says(r#"/set schema {"const": 12}"#, "schema");
    // After any other byte the model could start with a newline, which stops it.
    terminal.says("1", "12");
}

#[test]
fn the_system_prompt_reaches_the_model() {
    let sandbox = parrot();
    sandbox.write("t.jinja", "{% for m in messages | reverse %}[{{ m.content }}{% endfor %}");
    let mut terminal = chat(&sandbox, "-n 3");
    terminal.says("/system s", "set the");
    terminal.says("a", "sss");
    terminal.says("/unset system", "removed");
    terminal.says("/retry", "aaa");
}

#[test]
fn triple_quotes_hold_several_lines_at_a_terminal_and_are_text_in_a_pipe() {
    let sandbox = parrot();
    let mut terminal = chat(&sandbox, "-n 3");
    for (command, file) in [("/set system", "a.json"), ("/system", "b.json")] {
        terminal.enter(&format!("{command} \"\"\"Be\r"));
        terminal.says(&format!("{file}\"\"\""), "set the system prompt");
        assert_eq!(contents(&terminal.saved(&sandbox, file)), [format!("Be\n{file}")]);
    }
    for line in [r#"""""#, "/bye", "", "  a"] {
        terminal.enter(&format!("{line}\r"));
    }
    terminal.says(r#"""""#, "aaa");
    terminal.says(r#"is """ b"#, "bbb");
    assert_eq!(contents(&terminal.saved(&sandbox, "c.json"))[1..], ["/bye\n\n  a", "aaa", r#"is """ b"#, "bbb"]);
    assert_eq!(sandbox.pipe(&format!("chat {PARROT} -n 2"), "\"\"\"a\nb").succeeds().stdout, "aa\nbb\n");
}

#[test]
fn files_go_before_the_next_message_only() {
    let sandbox = parrot();
    sandbox.write("my notes.txt", "\u{feff}one\r\ntwo\r\n");
    sandbox.write("photo.png", b"\x89PNG\0");
    sandbox.write("long", letters(200));
    let mut terminal = chat(&sandbox, "-n 2 --ctx 128");
    for path in ["my notes.txt", "'my notes.txt'", r"~/my\ notes.txt"] {
        terminal.says(&format!("/file {path}"), "goes before your next message");
    }
    terminal.says("/file photo.png", "not UTF-8");
    terminal.says("/file absent", "cannot read absent");
    terminal.says("/file /dev/zero", "takes the path of a text file");
    terminal.says("a", "aa");
    terminal.says("/file long", "goes before");
    terminal.says("b", "dropped 1 attached file");
    terminal.says("c", "cc");
    assert_eq!(
        contents(&terminal.saved(&sandbox, "c.json")),
        ["one\ntwo\n\none\ntwo\n\none\ntwo\n\na", "aa", "c", "cc"]
    );
}

#[test]
fn model_switches_and_keeps_the_conversation_and_a_failure_keeps_the_model() {
    let sandbox = stock(parrot());
    let mut terminal = chat(&sandbox, "-n 3");
    terminal.says("a", "aaa");
    terminal.says("/model", "  qwen3:30b");
    terminal.says("/model qwen3:31b", "did you mean qwen3:30b");
    terminal.says("/model base", "no chat template");
    terminal.says("/model embed", "t5");
    terminal.says("/model o/absent", "dwell pull o/absent");
    terminal.says("b", "bbb");
    // This one's own template ends with a newline, which a reply leaves out.
    terminal.says("/model tiny", "Org/Tiny-GGUF:Q8_0 on ");
    terminal.enter("c\r");
    terminal.says("/model m.gguf", "m.gguf on ");
    terminal.says("d", "ddd");
    let saved = terminal.saved(&sandbox, "c.json");
    assert_eq!(
        Vec::from_iter(contents(&saved).iter().map(|text| text.trim())),
        ["a", "aaa", "b", "bbb", "c", "", "d", "ddd"]
    );
}

#[test]
fn a_chat_shows_and_saves_the_whole_name_of_its_model() {
    let sandbox = stock(Sandbox::new());
    let mut terminal = Terminal::start(&sandbox, "chat TINY");
    terminal.screen.until("Org/Tiny-GGUF:Q8_0 on ");
    assert_eq!(terminal.saved(&sandbox, "c.json")["model"], "Org/Tiny-GGUF:Q8_0");
}

#[test]
fn a_saved_chat_loads_whole_and_goes_on() {
    let sandbox = parrot();
    let file = ".local/state/dwell/chats/my trip.json";
    sandbox.write(file, format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n")));
    let mut terminal = chat(&sandbox, "-n 9");
    terminal.says("/load", "the saved chats are my trip");
    terminal.says("/load my trip", "loaded 1 turn; it was saved with another model: /model other.gguf");
    terminal.says("c", "ccc\r\n");
    terminal.says("/save", "saved 2 turns");
    let mut expected: Value = serde_json::from_str(&VERSION_1.replace("other.gguf", "m.gguf")).unwrap();
    let turn = [json!({"role": "user", "content": "c"}), json!({"role": "assistant", "content": "ccc"})];
    expected["messages"].as_array_mut().unwrap().extend(turn);
    assert_eq!(serde_json::from_slice::<Value>(&sandbox.read(file)).unwrap(), expected);
    assert_eq!(sandbox.path(file).metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn save_asks_before_it_replaces_a_file_and_keeps_the_turns_that_the_context_dropped() {
    let sandbox = parrot();
    sandbox.write("other.json", "precious");
    let mut terminal = chat(&sandbox, "-n 6 --ctx 64");
    for letter in ["a", "b", "c", "d"] {
        terminal.says(&format!("......{letter}"), &letter.repeat(6));
    }
    terminal.says("......e", "drops its oldest 3 turns");
    terminal.says("/save", "needs a name");
    terminal.says("/save trip", "saved 5 turns");
    terminal.says("/save absent/c.json", "cannot save the chat in absent/c.json");
    terminal.says("/save other.json", "Replace it?");
    terminal.says("", "not saved");
    assert_eq!(sandbox.read("other.json"), b"precious");
    terminal.says("/clear", "");
    terminal.says("/save trip", "Replace it?");
    terminal.says("y", "saved 0 turns");
}

#[test]
fn a_file_that_is_no_saved_chat_is_refused_and_the_chat_stays() {
    let sandbox = parrot();
    let mut terminal = chat(&sandbox, "-n 2");
    terminal.says("a", "aa");
    for (text, message) in [
        (VERSION_1.replace("\"version\": 1", "\"version\": 2"), "version 2, and this release reads up to 1"),
        (VERSION_1[..100].into(), "is not a saved chat: EOF"),
        ("[]".into(), "it lacks \"format\""),
        (VERSION_1.replace("assistant", "tool"), "turn 1 is not"),
        (VERSION_1.replace("0.2", "-1"), "the temperature must be"),
    ] {
        sandbox.write("bad.json", text);
        terminal.says("/load bad.json", message);
    }
    terminal.says("/load absent", "there is no saved chat absent");
    assert_eq!(contents(&terminal.saved(&sandbox, "c.json")), ["a", "aa"]);
}

#[test]
fn words_wrap_on_a_terminal_but_not_in_the_conversation() {
    let sandbox = Sandbox::new();
    sandbox.write("s.json", r#"{"const": "one two three four five six seven"}"#);
    for (flag, shown) in
        [("", "\"one two three four\r\nfive six seven\""), ("--no-wrap", "\"one two three four five six seven\"")]
    {
        let mut terminal = Terminal::start(&sandbox, &format!("chat m.gguf --schema s.json --seed 1 {flag}"));
        terminal.resize(20);
        terminal.says("a", shown);
        let saved = terminal.saved(&sandbox, &format!("c{flag}.json"));
        assert_eq!(contents(&saved)[1].trim(), "\"one two three four five six seven\"");
    }
}
