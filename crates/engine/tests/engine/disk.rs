//! Prefixes that outlive their engine, in files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use dwell_engine::{DeviceChoice, Engine, EngineBuilder, Event, Format, Model, Part, Request, Service, Speculation};
use dwell_exec::testing::{Random, RandomModel, decoders};
use tempfile::{TempDir, tempdir};

use crate::rig::*;

const ROOMY: u64 = 1 << 30;
/// What the file of a scripted page or state counts as.
const FILE_BYTES: u64 = 4096;

fn scripted(kind: Kind) -> EngineBuilder {
    script(kind, builder(), |tokens| Some(next(tokens)))
}

fn serve(engine: &EngineBuilder, dir: &TempDir, bytes: u64) -> Service {
    let no_warning = |event: Event<'_>| assert!(!matches!(event, Event::Warning(_)), "{event:?}");
    Service::builder(engine.clone()).cache_dir(dir.path(), bytes).start(no_warning).unwrap()
}

/// A prompt whose state is saved after `len` tokens.
fn chat(seed: u64, len: usize) -> Vec<u32> {
    [letters(seed, len), vec![TURN, 1]].concat()
}

/// The most recently used is first, and so a prefix's start comes before its end.
fn files(dir: &TempDir) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(dir.path().join("prefixes").read_dir().unwrap().map(|file| file.unwrap().path()));
    paths.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().modified().unwrap()));
    paths
}

fn set_modified(path: &Path, time: SystemTime) {
    File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

#[test]
fn a_prefix_survives_a_restart_and_then_grows() {
    for (kind, expected) in [(Kind::Attention, [960, 640, 1472]), (Kind::Recurrent, [1000, 0, 1500])] {
        let (engine, dir) = (scripted(kind), tempdir().unwrap());
        assert_eq!(ask(&serve(&engine, &dir, ROOMY), &chat(1, 1000), 5), 0);
        let cached = [1500, 700, 1500].map(|len| {
            let service = serve(&engine, &dir, ROOMY);
            let cached = ask(&service, &chat(1, len), 5);
            let status = service.status();
            assert_eq!([status.restored_tokens, status.cached_tokens], [cached as u64; 2]);
            assert_eq!(status.prefilled_tokens, (len + 2 - cached) as u64);
            cached
        });
        assert_eq!(cached, expected, "{kind:?}");
    }
}

#[test]
fn the_disk_adds_to_what_memory_has_and_serves_a_service_that_has_slept() {
    for (kind, expected) in [(Kind::Attention, 960), (Kind::Recurrent, 1000)] {
        let (engine, dir) = (scripted(kind), tempdir().unwrap());
        let sleepy = Service::builder(engine.clone()).cache_dir(dir.path(), ROOMY).sleep_after(Duration::ZERO);
        let sleepy = sleepy.start(|_| {}).unwrap();
        ask(&sleepy, &chat(1, 1000), 5);
        wait_until(&sleepy, |status| status.asleep);
        assert_eq!(ask(&sleepy, &chat(1, 1000), 5), expected);

        let service = serve(&engine, &dir, ROOMY);
        assert_eq!([30, 1000].map(|len| ask(&service, &chat(1, len), 5)), [0, expected]);
        assert_eq!(service.status().restored_tokens, expected as u64 - 30);
    }
}

#[test]
fn a_damaged_file_is_a_miss_and_is_written_again() {
    /// It also gets the bytes of another file.
    type Damage = fn(&mut Vec<u8>, &[u8]);
    let damages: &[Damage] = &[
        |bytes, _| bytes.clear(),
        |bytes, _| _ = bytes.pop(),
        |bytes, _| bytes.push(0),
        |bytes, _| bytes[48..].fill(0),
        |bytes, _| *bytes.last_mut().unwrap() ^= 1,
        // The magic, the version, the checksum and the key.
        |bytes, _| bytes[0] ^= 1,
        |bytes, _| bytes[8] = 2,
        |bytes, _| bytes[12] ^= 1,
        |bytes, _| bytes[47] ^= 1,
        |bytes, other| *bytes = other.into(),
    ];
    // The third page, and the state.
    for (kind, is_state, left, whole) in
        [(Kind::Attention, false, 128, 256), (Kind::Recurrent, false, 0, 300), (Kind::Recurrent, true, 0, 300)]
    {
        let (engine, dir) = (scripted(kind), tempdir().unwrap());
        let cached = || ask(&serve(&engine, &dir, ROOMY), &chat(1, 300), 1);
        cached();
        for (index, damage) in damages.iter().enumerate() {
            let files = files(&dir);
            let is_small = |path: &&PathBuf| path.metadata().unwrap().len() < PAGE_BYTES;
            let path = if is_state { files.iter().find(is_small).unwrap() } else { &files[2] };
            let mut bytes = fs::read(path).unwrap();
            damage(&mut bytes, &fs::read(&files[0]).unwrap());
            fs::write(path, bytes).unwrap();
            assert_eq!([cached(), cached()], [left, whole], "{kind:?}, damage {index}");
        }
    }
}

#[test]
fn the_folder_stays_within_its_size_and_loses_the_ends_of_the_oldest_prefixes() {
    let (engine, dir) = (scripted(Kind::Attention), tempdir().unwrap());
    let cached = |seed, pages: usize| {
        let cached = ask(&serve(&engine, &dir, 10 * FILE_BYTES), &chat(seed, 64 * pages), 1) / 64;
        assert!(files(&dir).len() <= 10);
        cached
    };
    // The third takes two pages from the second, since the first has been used again.
    assert_eq!([1, 2, 1, 3, 1, 2].map(|seed| cached(seed, 4)), [0, 0, 4, 0, 4, 2]);
    assert_eq!([cached(4, 30), cached(4, 30)], [0, 10]);
}

#[test]
fn what_a_killed_writer_or_a_wrong_clock_left_is_deleted_in_time_and_other_files_are_not() {
    let (engine, dir) = (scripted(Kind::Attention), tempdir().unwrap());
    let (key, now, day) = ("0".repeat(64), SystemTime::now(), Duration::from_secs(86_400));
    fs::create_dir(dir.path().join("prefixes")).unwrap();
    let paths =
        [(format!("{key}abc.tmp"), now - day), (format!("{key}.kv"), now + day), ("notes.kv".into(), now - day)];
    let paths = paths.map(|(name, time)| {
        let path = dir.path().join("prefixes").join(name);
        fs::write(&path, "DWELL").unwrap();
        set_modified(&path, time);
        path
    });
    assert_eq!([(); 2].map(|()| ask(&serve(&engine, &dir, 4 * FILE_BYTES), &chat(1, 256), 1)), [0, 256]);
    assert_eq!(paths.map(|path| path.exists()), [false, false, true]);
}

#[test]
fn a_folder_that_cannot_be_written_gets_one_warning_and_is_used_once_it_can() {
    let (engine, dir, (warn, warnings)) = (scripted(Kind::Attention), tempdir().unwrap(), mpsc::channel());
    let (in_the_way, builder) = (dir.path().join("prefixes"), Service::builder(engine.clone()));
    fs::write(&in_the_way, "").unwrap();
    let report = move |event: Event<'_>| {
        if let Event::Warning(text) = event {
            warn.send(text.to_owned()).unwrap();
        }
    };
    let service = builder.cache_dir(dir.path(), ROOMY).start(report).unwrap();
    assert_eq!([1, 1].map(|seed| ask(&service, &chat(seed, 200), 1)), [0, 201]);
    assert!(warnings.recv_timeout(PATIENCE).unwrap().starts_with("cannot keep prefixes in "));
    fs::remove_file(in_the_way).unwrap();
    ask(&service, &chat(2, 200), 1);
    drop(service);
    assert_eq!(warnings.iter().count(), 0);
    assert_eq!(ask(&serve(&engine, &dir, ROOMY), &chat(2, 200), 1), 192);
}

#[cfg(unix)]
#[test]
fn only_the_user_can_read_the_files_or_their_names() {
    use std::os::unix::fs::PermissionsExt;
    let (engine, dir) = (scripted(Kind::Recurrent), tempdir().unwrap());
    let (folder, mode) =
        (dir.path().join("prefixes"), |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777);
    fs::create_dir(&folder).unwrap();
    for path in [dir.path(), &folder] {
        fs::set_permissions(path, PermissionsExt::from_mode(0o777)).unwrap();
    }
    ask(&serve(&engine, &dir, ROOMY), &chat(1, 64), 1);
    assert_eq!([mode(dir.path()), mode(&folder)], [0o777, 0o700]);
    assert_eq!(Vec::from_iter(files(&dir).iter().map(|path| mode(path))), [0o600; 4]);
}

#[test]
fn a_stream_goes_on_while_anothers_prefix_is_read_and_written() {
    for kind in KINDS {
        let ((gate, engine), dir) = (Gate::new(kind, builder()), tempdir().unwrap());
        ask(&serve(&engine, &dir, ROOMY), &chat(1, 640), 1);
        let (before, service) = (files(&dir).len(), serve(&engine, &dir, ROOMY));
        let (_stream, reply) = (gate.enter(&service), submit(&service, &chat(1, 768), 1).unwrap());
        // The stream has a token in each step, or else the gate would not be reached.
        let start = service.status();
        while dir.path().join("prefixes").read_dir().unwrap().count() < before + 2 {
            gate.step();
            std::thread::sleep(Duration::from_millis(20));
        }
        let status = service.status();
        assert_eq!(status.generated_tokens - start.generated_tokens, status.steps - start.steps + 1);
        drop(gate);
        let (tokens, _, outcome) = read(reply);
        assert!(tokens == expected(&chat(1, 768), 1) && outcome.cached_tokens >= 640, "{kind:?}");
    }
}

/// Their caches are small, so that pages are evicted, and sequences preempted, while they are read and written.
#[test]
fn two_busy_services_share_a_folder_and_delete_each_others_files() {
    for kind in KINDS {
        let engine = scripted(kind).context(640).cache_tokens(1024).spill_memory(4 * PAGE_BYTES);
        let (engine, dir) = (&engine, &tempdir().unwrap());
        ask(&serve(engine, dir, ROOMY), &chat(1, 500), 1);
        let restored = std::thread::scope(|scope| {
            let run = move |seed| {
                let (service, mut random) = (serve(engine, dir, 48 * FILE_BYTES), Random(seed));
                ask(&service, &chat(1, 500), 1);
                for _ in 0..15 {
                    let prompts = [(); 5].map(|()| chat(1 + random.below(6) as u64, 100 * (1 + random.below(5))));
                    let mut replies = Vec::from_iter(prompts.iter().map(|it| (it, submit(&service, it, 70).unwrap())));
                    replies.remove(random.below(5));
                    replies.into_iter().for_each(|(prompt, reply)| assert_eq!(read(reply).0, expected(prompt, 70)));
                }
                service.status().restored_tokens
            };
            [1, 2].map(|seed| scope.spawn(move || run(seed))).map(|thread| thread.join().unwrap())
        });
        assert!(restored.iter().sum::<u64>() > 0, "{kind:?}");
    }
}

/// The cached tokens of a prompt of 130, and the log-probabilities of a reply that a bias holds to one token.
fn answer(engine: EngineBuilder, dir: &TempDir) -> (usize, Vec<f32>) {
    let service = serve(&engine.threads(1).context(192), dir, ROOMY);
    let prompt = service.model().token_prompt(chat(1, 130)).unwrap();
    let request = Request::default().max_tokens(4).logprobs(0).logit_bias(vec![(b'e'.into(), 1000.0)]);
    let (mut cached, mut logprobs) = (0, Vec::new());
    for part in service.submit(&prompt, &request).unwrap() {
        match part.unwrap() {
            Part::Token(token) => logprobs.extend(token.logprob),
            Part::Done(outcome) => cached = outcome.cached_tokens,
            _ => {}
        }
    }
    (cached, logprobs)
}

fn on(device: DeviceChoice, model: &Model) -> EngineBuilder {
    Engine::builder(model).device(device)
}

/// Between the two, only the rows of a step differ.
#[track_caller]
fn check_restart(engine: EngineBuilder, dir: &TempDir, name: &str) {
    let [(missed, computed), (cached, restored)] = [(); 2].map(|()| answer(engine.clone(), dir));
    assert!(missed == 0 && cached >= 128, "{name}: {missed} and {cached} cached");
    let mut apart = Vec::from_iter(computed.iter().zip(&restored).map(|(a, b)| (a - b).abs()));
    // The median, since rounding may tip a near-tie between experts.
    apart.sort_by(f32::total_cmp);
    assert!(apart[2] < 0.02, "{name}: {restored:?} is not {computed:?}");
}

#[test]
fn every_architecture_answers_the_same_after_a_restart() {
    let dir = tempdir().unwrap();
    for name in decoders() {
        check_restart(on(DeviceChoice::Cpu, &open(&RandomModel::new(name)).0), &dir, name);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn so_it_does_on_a_gpu_which_takes_no_file_of_the_cpu() {
    let dir = &tempdir().unwrap();
    std::thread::scope(|scope| {
        for name in decoders() {
            scope.spawn(move || {
                let (model, _file) = open(&RandomModel::new(name));
                answer(on(DeviceChoice::Cpu, &model), dir);
                check_restart(on(DeviceChoice::Cuda(0), &model), dir, name);
            });
        }
    });
}

#[test]
fn each_model_and_each_setting_has_prefixes_of_its_own() {
    let small = |seed| RandomModel { hidden: 64, width: 64, seed, ..RandomModel::new("qwen3") };
    let (dir, folder) = (tempdir().unwrap(), tempdir().unwrap());
    let path = folder.path().join("m.gguf");
    // Every version has the same name and time, as in an image that is built to be reproducible.
    let replace = |model: RandomModel| {
        let new = folder.path().join("new");
        model.write(&new).unwrap();
        set_modified(&new, SystemTime::UNIX_EPOCH + Duration::from_secs(1));
        fs::rename(new, &path).unwrap();
        Model::open(&path).unwrap()
    };
    let (first, cpu) = (replace(small(1)), |model: &Model| on(DeviceChoice::Cpu, model));
    let engines = [
        ("the model", cpu(&first)),
        ("the KV cache's format", cpu(&Model::builder(&path).kv_cache(Format::Q8_0).open(|_| {}).unwrap())),
        ("YaRN", cpu(&Model::builder(&path).yarn(4.0, None).open(|_| {}).unwrap())),
        ("a drafter", cpu(&first).draft_model(&first)),
        ("other weights", cpu(&replace(small(2)))),
        ("another quantisation", cpu(&replace(small(1).with_format(Format::Q8_0)))),
    ];
    engines.into_iter().for_each(|(name, engine)| check_restart(engine, &dir, name));
    let tuned = cpu(&first).sequences(2).cache_tokens(512).speculate(Speculation::Off);
    assert_eq!(answer(tuned, &dir).0, 128);
}
