//! Tests of the public API.
//!
//! The ignored ones run libjpeg-turbo, OpenJPEG and OpenJPH, which `.ci/htj2k codecs` installs on their first use. Some
//! also read the images under `DWELL_TEST_DATA`. Those under `gpu::` need a CUDA card, and the same under `portable::`
//! a Vulkan or Metal device.

mod codecs;
mod damage;
mod devices;
mod file;
mod lossless;
mod lossy;
mod pixels;
mod profile;
mod properties;
mod ratio;
mod stability;
mod writer;

use std::path::PathBuf;

use dwell_transcode::{BatchProfile, Container, Error, Htj2k, Jpeg, Options, Pixels, Transcoder};

macro_rules! on_each_gpu {
    ($($test:ident,)*) => {
        on_each_gpu!(gpu, Gpu, "needs a GPU and DWELL_TEST_DATA", $($test)*);
        on_each_gpu!(portable, PORTABLE, "needs Vulkan or Metal, and DWELL_TEST_DATA", $($test)*);
    };
    ($module:ident, $engine:ident, $needs:literal, $($test:ident)*) => {
        mod $module {
            use std::sync::LazyLock;

            use crate::devices::{self, Card};

            static CARD: LazyLock<Card> = LazyLock::new(|| Card::open(dwell_runtime::Engine::$engine));

            $(#[test] #[ignore = $needs] fn $test() {
                devices::$test(&CARD);
            })*
        }
    };
}

on_each_gpu! {
    random_sizes_sampling_and_settings_give_the_cpus_bytes,
    the_sample_images_give_the_cpus_bytes,
    scans_that_are_hard_to_decode_in_parallel_give_the_cpus_bytes,
    coefficients_that_no_picture_has_give_the_cpus_bytes,
    a_scan_that_cannot_be_shared_out_is_decoded_in_turn_or_left_to_the_cpu,
    tiles_of_one_batch_keep_their_own_tables_and_colour,
    damage_gives_the_cpus_error_and_fails_no_other_tile,
    callers_share_the_card_and_each_gets_its_own_pictures,
    searches_for_a_psnr_or_a_ratio_give_the_cpus_bytes,
    searches_on_the_sample_images_give_the_cpus_bytes,
    a_missing_card_is_an_error,
    the_bands_are_the_cpus,
    the_timings_count_what_crossed_the_bus,
}

/// Users share these among threads, which a new private field must not take from them.
const _: () = {
    const fn is_shared<T: Send + Sync + std::fmt::Debug>() {}
    is_shared::<(Transcoder, Options, Jpeg<'_>, Htj2k, Pixels, BatchProfile, Error)>();
};

fn transcode(jpeg: &[u8], options: Options) -> Vec<u8> {
    Transcoder::new(options).unwrap().transcode(Jpeg::new(jpeg)).unwrap().to_vec()
}

/// The default options, for a bare codestream.
fn bare() -> Options {
    Options::new().container(Container::Codestream)
}

fn images() -> PathBuf {
    PathBuf::from(std::env::var_os("DWELL_TEST_DATA").expect("DWELL_TEST_DATA is set")).join("images")
}

fn image(name: &str) -> Vec<u8> {
    std::fs::read(images().join(name)).unwrap()
}

fn position(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).position(|window| window == part).expect("the bytes are there")
}

/// SplitMix64: a case is known by its seed.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: u32) -> u32 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ mixed >> 31) % u64::from(limit)) as u32
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.below(count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }
}
