//! Many clients, bad clients, a failing device, and what an operator sees.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use dwell_server::Config;
use serde_json::{Value, json};

use crate::bad_input::refusal;
use crate::rig::{DEADLINE, ENDLESS, FATAL_FAULT, FAULT, Rig, Setup, assert_has, say, wait_until, with};
use crate::routes::{ALL, Route};

const CHAT: &str = "/v1/chat/completions";

#[test]
fn until_the_model_is_loaded_health_is_red_and_requests_are_told_to_wait() {
    let rig = Rig::loading(Setup::default());
    assert_eq!(rig.get("/health").json(503), json!({"status": "loading"}));
    assert_has(rig.get("/metrics").text(), &["\ndwell_ready 0\n"]);
    for route in ALL {
        let answer = rig.post(route.path(), &route.request("a"));
        assert!(answer.header("retry-after").is_some());
        refusal(route, answer, 503);
    }
    rig.load();
    assert_eq!(rig.get("/health").json(200), json!({"status": "ok"}));
}

#[test]
fn a_full_queue_refuses_with_a_time_to_retry_and_loses_nothing_that_it_took() {
    let rig = Rig::with(Setup { parallel: 1, queue: 2, ..Setup::default() });
    rig.allow(Some(0));
    let taken = ["a", "b", "c"].map(|text| (text, rig.begin(CHAT, &Route::Chat.request(&say(text)))));
    rig.wait_for_requests(3);
    for route in ALL {
        let answer = rig.stream(route.path(), &route.request("a"));
        assert_eq!(answer.header("retry-after"), Some("1"));
        assert_eq!(refusal(route, answer, 429)["type"], "rate_limit_error");
    }
    rig.allow(None);
    for (text, call) in taken {
        assert_eq!(Route::Chat.hear_whole(&call.answer().json(200)).text, text);
    }
    Route::Chat.ask(&rig, &Route::Chat.request(&say("d")));
}

#[test]
fn a_small_request_does_not_wait_for_another_ones_many_choices() {
    let rig = Rig::new();
    let _many = rig.begin(CHAT, &with(&Route::Chat.request(ENDLESS), json!({"n": 60})));
    wait_until(|| rig.service.status().running == 4);
    assert_eq!(Route::Chat.hear_whole(&rig.post(CHAT, &Route::Chat.request(&say("a"))).json(200)).text, "a");
    let status = rig.service.status();
    assert_eq!(status.queued + status.running, 60, "none of the choices has ended");
}

#[test]
fn the_bodies_being_read_are_bounded_together_and_a_large_one_waits_for_room() {
    let (rig, almost_whole) = (Rig::new(), vec![b' '; (32 << 20) - 1]);
    let length = (32 << 20).to_string();
    let held = |bytes: usize| rig.get("/metrics").text().contains(&format!("\ndwell_upload_bytes {bytes}\n"));
    let upload = || rig.send("POST /v1/messages", &[("content-length", &length)], &almost_whole);
    let _stalled = [(); 3].map(|()| upload());
    wait_until(|| held(3 * almost_whole.len()));
    let last = upload();
    let request = Route::Chat.request(&say("a"));
    thread::scope(|scope| {
        let large = scope.spawn(|| rig.post(CHAT, &with(&request, json!({"padding": " ".repeat(2 << 20)}))));
        // It waits with the last three bytes of the shared memory.
        wait_until(|| held(128 << 20));
        rig.post(CHAT, &request).json(200);
        assert_eq!(rig.prompts().len(), 1);
        drop(last);
        large.join().unwrap().json(200);
    });
}

#[test]
fn more_bodies_at_once_than_there_is_room_for_are_all_read() {
    let rig = Rig::new();
    let body = format!("]{}", " ".repeat(20 << 20));
    let chunked = format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    let kinds: [(&[_], _); 2] = [(&[], &body), (&[("transfer-encoding", "chunked")], &chunked)];
    let send = |(headers, bytes): (&[_], &String)| {
        let answer = rig.send("POST /v1/messages", headers, bytes).answer();
        assert_has(&refusal(Route::Messages, answer, 400)["message"], &["not valid JSON"]);
    };
    thread::scope(|scope| kinds.repeat(5).into_iter().for_each(|kind| drop(scope.spawn(move || send(kind)))));
}

#[test]
fn a_small_request_does_not_wait_for_large_bodies() {
    let (rig, large) = (Rig::new(), format!("{{\"padding\": [{}0]}}", "[0], ".repeat(400_000)));
    let length = (large.len() + 1).to_string();
    let mut calls = [(); 8].map(|()| rig.send("POST /v1/messages", &[("content-length", &length)], &large));
    let waiting = || {
        let page = rig.get("/metrics").text();
        page.lines().find_map(|line| line.strip_prefix("dwell_upload_bytes ")?.parse::<usize>().ok()).unwrap()
    };
    wait_until(|| waiting() == 8 * large.len());
    calls.iter_mut().for_each(|call| call.0.get_mut().write_all(b" ").unwrap());
    wait_until(|| waiting() != 8 * large.len());
    rig.post(CHAT, &Route::Chat.request(&say("a"))).json(200);
    assert!(waiting() >= 3 * large.len(), "large bodies that came first must still be waiting");
    calls.into_iter().for_each(|call| drop(call.answer().json(400)));
}

#[test]
fn a_small_request_does_not_wait_for_slow_grammars_which_still_succeed() {
    let rig = Rig::new();
    let values: Value = (0..3000).map(|index| json!({"a": index, "b": "x"})).collect();
    let slow = with(&Route::Chat.limited("a", 1), json!({"json_schema": {"enum": values}}));
    let [first, others @ ..] = [(); 5].map(|()| rig.begin(CHAT, &slow));
    let all_bodies = format!("\ndwell_upload_bytes {}\n", 5 * slow.to_string().len());
    wait_until(|| rig.get("/metrics").text().contains(&all_bodies));
    rig.post(CHAT, &Route::Chat.request(&say("a"))).json(200);
    assert_eq!(rig.prompts().len(), 1, "no slow one has reached the model");
    drop(others);
    first.answer().json(200);
    // The one that was compiling may have ended before the server saw the hang-up. The others were waiting their turn.
    let log = rig.log(6);
    assert!(log.iter().filter(|line| line.ends_with("end=cancelled")).count() >= 3, "{log:#?}");
}

/// A stream of 12 MB, which is more than the sockets between the two ends hold.
fn verbose() -> Value {
    with(&Route::Chat.limited(ENDLESS, 8000), json!({"stream": true, "logprobs": true, "top_logprobs": 20}))
}

#[test]
fn a_reader_that_stalls_holds_up_nobody_and_still_gets_everything() {
    let rig = Rig::with(Setup { parallel: 1, ..Setup::default() });
    let stalled = rig.post(CHAT, &verbose());
    assert_eq!(Route::Chat.ask(&rig, &Route::Chat.request(&say("next"))).text, "next");
    assert!(rig.log(2).iter().all(|line| line.contains("generated=5 ")), "the stalled one must still be open");
    let stream = stalled.text();
    assert_eq!((stream.matches(r#""content":"x""#).count(), stream.ends_with("data: [DONE]\n\n")), (8000, true));
}

#[test]
fn answers_that_wait_to_be_read_count_as_open_requests() {
    let rig = Rig::with(Setup { config: Config { open_requests: 1, ..Config::default() }, ..Setup::default() });
    let stalled = rig.post(CHAT, &verbose());
    rig.wait_for_requests(0);
    let request = Route::Chat.request(&say("a"));
    refusal(Route::Chat, rig.post(CHAT, &request), 429);
    drop(stalled);
    wait_until(|| rig.post(CHAT, &request).status == 200);
}

#[test]
fn what_open_requests_hold_is_bounded_together_and_one_that_does_not_fit_waits() {
    let rig =
        Rig::with(Setup { config: Config { open_request_bytes: 50_000, ..Config::default() }, ..Setup::default() });
    let (long, listed) = ("a".repeat(60_000), json!({"name": "f"}));
    let no_tools = json!({"type": "allowed_tools", "mode": "auto", "tools": []});
    for (route, heavy) in [
        (Route::Completions, json!({"json_schema": {"enum": Vec::from_iter(0..100)}})),
        (Route::Completions, json!({"json_schema": {"multipleOf": 997, "maximum": 1_000_000}})),
        (Route::Messages, json!({"tools": [listed, {"name": long, "defer_loading": true}]})),
        (Route::Responses, json!({"metadata": {"a": long}})),
        (Route::Responses, json!({"tools": [{"type": "function", "name": long}], "tool_choice": no_tools})),
    ] {
        rig.allow(Some(0));
        let request = with(&route.limited(&say("1"), 1), heavy);
        let first = rig.begin(route.path(), &request);
        rig.wait_for_requests(1);
        let [second, hangs_up] = [(); 2].map(|()| rig.begin(route.path(), &request));
        let both_bodies = format!("\ndwell_upload_bytes {}\n", 2 * request.to_string().len());
        wait_until(|| rig.get("/metrics").text().contains(&both_bodies));
        let plain = rig.begin(CHAT, &Route::Chat.request(&say("a")));
        rig.wait_for_requests(2);
        drop(hangs_up);
        let one_body = format!("\ndwell_upload_bytes {}\n", request.to_string().len());
        wait_until(|| rig.get("/metrics").text().contains(&one_body));
        rig.wait_for_requests(2);
        rig.allow(None);
        [first, plain, second].into_iter().for_each(|call| drop(call.answer().json(200)));
    }
}

#[test]
fn a_client_that_stops_sending_or_reading_is_given_up_on() {
    let config = Config { client_timeout: Duration::from_secs(1), ..Config::default() };
    let rig = Rig::with(Setup { config, ..Setup::default() });
    let _not_reading = rig.begin(CHAT, &verbose());
    let half_a_body = rig.send("POST /v1/responses", &[("content-length", "99")], "{");
    let mut half_a_head = TcpStream::connect(rig.address).unwrap();
    half_a_head.write_all(b"POST /v1/mess").unwrap();
    refusal(Route::Responses, half_a_body.answer(), 408);
    assert_eq!(half_a_head.read(&mut [0]).unwrap(), 0);
    assert!(rig.log(2).iter().any(|line| line.contains("/v1/chat/completions 499 ")));
}

#[test]
fn a_client_that_hangs_up_frees_its_place_within_a_step() {
    for (route, stream) in ALL.into_iter().zip([true, false, true, false]) {
        let rig = Rig::with(Setup { parallel: 1, ..Setup::default() });
        rig.allow(Some(3));
        let call = rig.begin(route.path(), &with(&route.request(ENDLESS), json!({"stream": stream})));
        wait_until(|| rig.service.status().generated_tokens >= 2);
        drop(call);
        assert_has(&rig.log(1)[0], &[route.path(), " 499 ", "end=cancelled"]);
        rig.allow(None);
        rig.wait_for_requests(0);
        assert!(rig.service.status().generated_tokens <= 4, "{:?}", rig.service.status());
    }
}

#[test]
fn a_client_that_hangs_up_in_the_queue_is_never_served() {
    let rig = Rig::with(Setup { parallel: 1, ..Setup::default() });
    rig.allow(Some(0));
    let first = rig.stream(CHAT, &Route::Chat.request(&say("first")));
    let waiting =
        [true, false].map(|stream| rig.begin(CHAT, &with(&Route::Chat.request(ENDLESS), json!({"stream": stream}))));
    rig.wait_for_requests(3);
    drop(waiting);
    rig.log(2);
    rig.allow(None);
    assert_eq!(Route::Chat.hear_stream(&first.events()).text, "first");
    rig.wait_for_requests(0);
    assert_eq!(rig.prompts().len(), 1);
}

#[test]
fn of_200_mixed_requests_32_at_a_time_none_is_lost_or_mixed_with_another() {
    let rig = Rig::with(Setup { parallel: 8, queue: 256, ..Setup::default() });
    let (next, answered) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let client = || {
        while let index @ ..200 = next.fetch_add(1, Ordering::Relaxed) {
            let (route, stream) = (ALL[index % 4], index / 4 % 2 == 0);
            let expected = format!("ответ {index} 🚆;").repeat(1 + index % 7);
            let prompt = "a shared start ".repeat(index % 3 * 20);
            if index % 5 == 0 {
                let mut answer = rig.stream(route.path(), &route.request(&(prompt + ENDLESS)));
                (0..index % 3).for_each(|_| drop(answer.event()));
                continue;
            }
            let request = route.request(&(prompt + &say(&expected)));
            let heard = match stream {
                true => route.hear_stream(&rig.stream(route.path(), &request).events()),
                false => route.hear_whole(&rig.post(route.path(), &request).json(200)),
            };
            assert_eq!((heard.tokens, &heard.text), (expected.len() as u64 + 1, &expected));
            answered.fetch_add(1, Ordering::Relaxed);
        }
    };
    thread::scope(|scope| (0..32).for_each(|_| drop(scope.spawn(client))));
    assert_eq!(answered.into_inner(), 160);
    let log = rig.log(200);
    assert_eq!((log.len(), log.iter().filter(|line| line.ends_with("end=stop")).count()), (200, 160));
    rig.wait_for_requests(0);
    assert_eq!(rig.service.status().cache_tokens_in_use, 0);
}

#[test]
fn a_device_fault_fails_the_requests_in_flight_and_no_later_one() {
    let rig = Rig::with(Setup { parallel: 8, ..Setup::default() });
    rig.allow(Some(0));
    let streams = ALL.map(|route| rig.stream(route.path(), &route.request(ENDLESS)));
    let unstreamed = rig.begin("/v1/messages", &Route::Messages.request(FAULT));
    rig.wait_for_requests(5);
    rig.allow(None);
    assert_eq!(refusal(Route::Messages, unstreamed.answer(), 500)["type"], "api_error");
    let [completions, chat, responses, messages] = streams.map(|stream| stream.events());
    for chunks in [completions, chat] {
        assert_eq!(
            (&chunks[chunks.len() - 2]["error"]["type"], &chunks[chunks.len() - 1]),
            (&json!("server_error"), &json!("[DONE]"))
        );
    }
    assert_eq!(responses.last().unwrap()["response"]["error"]["code"], "server_error");
    assert_has(&messages.last().unwrap()["error"]["message"], &["the scripted device failed"]);

    assert_eq!(Route::Chat.ask(&rig, &Route::Chat.request(&say("again"))).text, "again");
    assert_eq!(rig.get("/health").json(200), json!({"status": "ok"}));
    assert_has(rig.get("/metrics").text(), &["\ndwell_reloads_total 1\n"]);
}

#[test]
fn a_device_that_cannot_be_used_again_turns_health_red() {
    let rig = Rig::new();
    refusal(Route::Chat, rig.post(CHAT, &Route::Chat.request(FATAL_FAULT)), 500);
    wait_until(|| rig.service.status().failure.is_some());
    assert_eq!(rig.get("/health").json(503), json!({"status": "failed"}));
    refusal(Route::Chat, rig.post(CHAT, &Route::Chat.request("a")), 503);
}

#[test]
fn draining_answers_the_running_and_the_queued_and_takes_no_more() {
    let mut rig = Rig::with(Setup { parallel: 1, ..Setup::default() });
    let mut idle = TcpStream::connect(rig.address).unwrap();
    rig.allow(Some(2));
    let running = rig.stream(CHAT, &Route::Chat.request(&say("running")));
    let queued = rig.send(
        "POST /v1/responses",
        &[("connection", "keep-alive")],
        Route::Responses.request(&say("queued")).to_string(),
    );
    rig.wait_for_requests(2);
    let server = rig.server.take().unwrap();
    server.drain().begin();
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
    rig.allow(None);
    assert_eq!(Route::Chat.hear_stream(&running.events()).text, "running");
    assert_eq!(Route::Responses.hear_whole(&queued.answer().json(200)).text, "queued");
    server.wait();
    assert_eq!(rig.log(0).len(), 2);
}

#[test]
fn draining_does_not_wait_for_clients_that_have_stopped_sending_or_reading() {
    let config = Config { client_timeout: Duration::from_secs(86_400), ..Config::default() };
    let mut rig = Rig::with(Setup { config, ..Setup::default() });
    let half_heads = ["GET /hea", "GET /health HTTP/1.1\r\n\r\nGET /hea"].map(|sent| {
        let mut socket = TcpStream::connect(rig.address).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.write_all(sent.as_bytes()).map(|()| socket).unwrap()
    });
    let _not_reading = rig.post(CHAT, &verbose());
    let request = Route::Chat.request(&say("late")).to_string();
    let length = request.len().to_string();
    let [half_a_body, mut late] =
        [(); 2].map(|()| rig.send("POST /v1/chat/completions", &[("content-length", &length)], "{"));
    rig.wait_for_requests(0);
    wait_until(|| rig.get("/metrics").text().contains("\ndwell_upload_bytes 2\n"));

    let server = rig.server.take().unwrap();
    server.drain().begin();
    late.0.get_mut().write_all(&request.as_bytes()[1..]).unwrap();
    assert_eq!(Route::Chat.hear_whole(&late.answer().json(200)).text, "late");
    refusal(Route::Chat, half_a_body.answer(), 408);
    for mut socket in half_heads {
        socket.read_to_end(&mut Vec::new()).unwrap();
    }
    let stopping = thread::spawn(|| server.wait());
    wait_until(|| stopping.is_finished());
}

#[test]
fn each_request_logs_one_line_with_nothing_that_the_client_wrote() {
    let rig = Rig::new();
    let request = with(&Route::Chat.request(&format!("secret {}", say("secret"))), json!({"model": "secret"}));
    let answer = rig.post("/v1/chat/completions?secret", &request);
    let id = answer.header("x-request-id").unwrap().to_owned();
    assert_eq!(answer.json(200)["id"], format!("chatcmpl-{id}"));
    rig.post(CHAT, &with(&request, json!({"tool_choice": {"type": "function", "function": {"name": "secret"}}})))
        .json(400);
    rig.get("/v1/models/secret").json(200);
    let log = rig.log(3);
    let counts = format!("id={id} prompt={} cached=0 generated=7 first_token=", rig.last_prompt().len());
    assert_has(&log[0], &["Z POST /v1/chat/completions 200 ", &counts, "tokens/s=", "end=stop"]);
    assert_has(&log[1], &[" 400 ", "error=invalid_value"]);
    assert!(log.len() == 3 && !log.concat().contains("secret"), "{log:?}");
}

#[test]
fn an_unknown_route_logs_its_path_escaped_and_cut_but_not_its_query() {
    let rig = Rig::new();
    rig.get("/v1//a\"b\u{202e}%0a?secret").json(404);
    assert_has(&rig.log(1)[0], &[" GET unknown 404 ", r#" path="/v1//a\"b\u{202e}%0a" "#, "error=unknown_url"]);
    rig.get(&format!("/{}", "x".repeat(5000))).json(404);
    assert_has(&rig.log(2)[1], &[&format!(" path=\"/{}\" ", "x".repeat(199))]);
    assert_has(rig.get("/metrics").text(), &["dwell_requests_total{route=\"unknown\",status=\"404\"} 2\n"]);
}

#[test]
fn metrics_count_the_queue_the_tokens_the_cache_and_the_times() {
    let rig = Rig::with(Setup { parallel: 1, ..Setup::default() });
    let value = |name: &str| -> u64 {
        let page = rig.get("/metrics").text();
        page.lines().find_map(|line| line.strip_prefix(&format!("dwell_{name} "))).expect(&page).parse().unwrap()
    };
    rig.allow(Some(0));
    let request = Route::Chat.request(&("a".repeat(500) + &say("four")));
    let calls = [(); 2].map(|()| rig.begin(CHAT, &request));
    wait_until(|| (value("requests_running"), value("requests_queued")) == (1, 1));
    rig.allow(None);
    let usages = calls.map(|call| call.answer().json(200)["usage"].clone());
    let cached: u64 =
        usages.iter().map(|usage| usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()).sum();
    assert!(cached > 400);
    assert_eq!((value("cached_tokens_total"), value("generated_tokens_total")), (cached, 10));
    assert_eq!(value("prefilled_tokens_total") + cached, 2 * rig.last_prompt().len() as u64);
    for name in [
        "requests_total{route=\"/v1/chat/completions\",status=\"200\"}",
        "first_token_seconds_bucket{le=\"300\"}",
        "queue_seconds_count",
        "decode_tokens_per_second_bucket{le=\"+Inf\"}",
    ] {
        assert_eq!(value(name), 2, "{name}");
    }
}
