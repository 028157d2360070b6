//! `--device` and `--timings`.

use crate::slide_files::{Page, tiff};
use crate::{Sandbox, jpeg};

fn timings(sandbox: &Sandbox, line: &str) -> impl Fn(&str) -> u64 + use<> {
    let printed = sandbox.run(line).stderr;
    move |name| {
        let value = printed.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {printed}")).trim().parse().unwrap()
    }
}

#[test]
fn a_device_that_is_not_there_is_an_error_before_anything_is_written() {
    let sandbox = Sandbox::with(&["a.jpg"]);
    assert!(sandbox.fail("a.jpg -o out --device tpu").contains("auto, cpu, cuda[:N], vulkan[:N] or metal[:N]"));
    assert!(sandbox.fail("a.jpg -o out --device vulkan:999").contains("there is no Vulkan GPU 999"));
    assert!(sandbox.fail("a.jpg -o out --device Metal:999").contains("there is no Metal GPU 999"));
    assert!(sandbox.fail("a.jpg -o out --device cuda:999").contains("\nhelp: "));
    assert!(sandbox.fail("a.jpg -o out --device cuda:999 --ratio 3").contains("\nhelp: "));
    assert_eq!(sandbox.files(""), ["a.jpg"]);
    assert!(sandbox.run("a.jpg -o out --device cuda:999 --psnr 40").stderr.contains("--psnr works on the CPU"));
    assert_eq!(sandbox.files("out"), ["a.jph"]);
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn auto_looks_for_the_driver_only_when_there_is_much_to_do() {
    let sandbox = Sandbox::with(&["small/a.jpg"]);
    sandbox.write("small/a.svs", &crate::slide_files::svs());
    for name in ["large/a.jpg", "large/b.jpg", "large/c.jpg"] {
        sandbox.write(name, &[jpeg(4), vec![0; 6_000_000]].concat());
    }
    let looks = |line: &str| {
        let outcome =
            sandbox.finish(std::process::Command::new(crate::program()).args(line.split(' ')).env("LD_DEBUG", "libs"));
        assert_eq!(outcome.code, Some(0), "{line}");
        outcome.stderr.contains("libcuda")
    };
    assert!(!looks("small -o one --threads 1"));
    assert!(!looks("large -o two --threads 2"));
    assert!(!looks("large -o three --threads 1 --device cpu"));
    assert!(looks("large -o four --threads 1"));
    assert!(!looks("large -o four --threads 1"), "a rerun has nothing left to do");
}

#[test]
fn timings_are_printed_by_name_and_change_no_output() {
    let sandbox = Sandbox::with(&["in/a.jpg", "in/b.jpg"]);
    sandbox.write("in/c.jpg", &jpeg(255));
    sandbox.succeed("in -o plain --qstep 0.02");
    let field = timings(&sandbox, "in -o timed --qstep 0.02 --timings");
    assert_eq!([field("images"), field("gpu_images"), field("readback_bytes")], [3, 0, 0]);
    assert!(field("idct_row_lift_us") > 0);
    assert_eq!(sandbox.read("timed/c.jph"), sandbox.read("plain/c.jph"));

    let report: serde_json::Value =
        serde_json::from_str(&sandbox.succeed("bench in --repeat 2 --json --timings")).unwrap();
    assert_eq!((report["timings"].as_object().unwrap().len(), &report["timings"]["images"]), (3 + 21, &6.into()));
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_writes_the_cpus_files_and_names_the_same_bad_ones() {
    check_against_the_cpu("cuda");
}

mod portable {
    use super::*;

    const DEVICE: &str = if cfg!(target_os = "macos") { "metal" } else { "vulkan" };

    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn the_files_are_the_cpus_and_the_same_bad_ones_are_named() {
        check_against_the_cpu(DEVICE);
    }

    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn a_benchmark_names_the_device() {
        let report = Sandbox::with(&["a.jpg"]).succeed(&format!("bench a.jpg --repeat 2 --json --device {DEVICE}"));
        assert_eq!(serde_json::from_str::<serde_json::Value>(&report).unwrap()["device"], format!("{DEVICE}:0"));
    }
}

fn check_against_the_cpu(gpu: &str) {
    let sandbox = Sandbox::with(&[]);
    (0..600).for_each(|number| sandbox.write(&format!("in/{number}.jpg"), &jpeg(1 + (number % 3) as u8)));
    sandbox.write("in/a.svs", &tiff(&[Page::level(60, 50), Page::label(), Page::overview()], false, false));
    let (whole, mut level) = (jpeg(9), Page::level(40, 40));
    sandbox.write("in/cut.jpg", &[&whole[..whole.len() - 5], b"\xFF\xD9"].concat());
    let at = level.chunks[1234].len() - 3;
    level.chunks[1234].remove(at);
    sandbox.write("in/bad.svs", &tiff(&[level], false, false));

    for quality in ["--levels=5", "--qstep=0.014", "--psnr=40"] {
        let [cpu, gpu] = ["cpu", gpu].map(|device| {
            let outcome = sandbox.run(&format!("in -f -o {device} --device {device} {quality}"));
            let errors: Vec<_> =
                outcome.stderr.lines().filter(|line| line.starts_with("error")).map(String::from).collect();
            let files = sandbox.files(device).into_iter().map(|name| (sandbox.read(&format!("{device}/{name}")), name));
            (outcome.code, errors, files.collect::<Vec<_>>())
        });
        assert_eq!((gpu.0, gpu.1.len(), gpu.2.len()), (Some(1), 2, 603), "{:?}", gpu.1);
        assert!(cpu == gpu, "{quality}");
    }
    for (input, least) in [("in/a.svs", 3000), ("in/a.svs --psnr=40", 3000), ("in/1.jpg --ratio=3", 1)] {
        let field = timings(&sandbox, &format!("{input} -fo timed --device {gpu} --timings"));
        assert!(field("gpu_images") >= least && field("gpu_images") == field("images"), "{input}");
    }
}
