//! The card against the CPU, whose output the other tests hold against other people's codecs.

use std::collections::BTreeSet;

use dwell_runtime::{Device, Engine, GpuKind};
use dwell_transcode::{BatchProfile, ColorSpace, Error, Htj2k, Jpeg, Options, Outputs, Quality, Transcoder, Warning};

use crate::properties::{options, recipe};
use crate::writer::{Content, Recipe, YUV420, exif, segment};
use crate::{Random, bare, image, images, position, transcode};

const QUALITIES: [Quality; 2] = [Quality::Lossless, Quality::Step(0.014)];

pub(crate) struct Card {
    transcoder: Transcoder,
    /// How many random cases to try.
    cases: usize,
}

impl Card {
    pub(crate) fn open(engine: Engine) -> Self {
        let device = Device::open(engine, 0).unwrap();
        let is_software = device.info().portable.as_ref().is_some_and(|info| info.kind == GpuKind::Software);
        let cases = std::env::var("DWELL_CASES").map_or(if is_software { 60 } else { 400 }, |it| it.parse().unwrap());
        Self { transcoder: Transcoder::new(bare()).unwrap().on_device(engine, 0).unwrap(), cases }
    }

    fn with(&self, options: Options) -> Transcoder {
        self.transcoder.with_options(options).unwrap()
    }
}

fn wrap(files: &[Vec<u8>]) -> Vec<Jpeg<'_>> {
    files.iter().map(|file| Jpeg::new(file)).collect()
}

fn bytes(images: Vec<Result<Htj2k, Error>>) -> Vec<Result<Vec<u8>, Error>> {
    images.into_iter().map(|image| Ok(image?.to_vec())).collect()
}

fn gpu_images(profile: &BatchProfile) -> usize {
    profile.images.iter().flatten().filter(|image| image.is_from_gpu()).count()
}

/// The card must give the CPU's bytes and errors, and must itself have coded every sound JPEG that has no padding.
/// Returns their number.
fn assert_same(card: &Card, jpegs: &[Jpeg<'_>], options: &Options, case: &str) -> usize {
    let expected = Transcoder::new(options.clone()).unwrap().transcode_batch(jpegs);
    let sound = expected.iter().flatten().filter(|image| !image.warnings().contains(&Warning::ScanPadding)).count();
    let (gpu, expected) = (card.with(options.clone()), bytes(expected));
    let profile = gpu.profile_batch(jpegs, Outputs::Images);
    let coded = gpu_images(&profile);
    for made in [bytes(gpu.transcode_batch(jpegs)), bytes(profile.images)] {
        assert_eq!(made.len(), expected.len());
        for (index, (made, expected)) in made.iter().zip(&expected).enumerate() {
            let sizes = [made, expected].map(|result| result.as_ref().map(Vec::len));
            assert!(made == expected, "{case}, JPEG {index}: {sizes:?} with {options:?}");
        }
    }
    assert_eq!(coded, sound, "{case}: {options:?}");
    sound
}

pub(crate) fn random_sizes_sampling_and_settings_give_the_cpus_bytes(card: &Card) {
    let (cases, mut sound) = (card.cases, 0);
    for seed in 0..cases {
        let random = &mut Random(seed as u64);
        let first = Recipe { segments: vec![exif(1 + random.below(8) as u8)], ..recipe(random) };
        let second =
            Recipe { content: random.pick(&[Content::Noise, Content::Flat([200; 4])]), step: 7, ..first.clone() };
        let step = Quality::Step(random.pick(&[0.00001, 0.003, 0.014, 0.1, 0.5]));
        let quality = random.pick(&[Quality::Lossless, step]);
        let options = options(random, 3).quality(quality).keep_planes(random.one_in(4)).auto_orient(random.one_in(2));
        let files = [first.bytes(), recipe(random).bytes(), second.bytes()];
        sound += assert_same(card, &wrap(&files), &options, &format!("seed {seed}"));
    }
    assert!(sound > 2 * cases);
}

pub(crate) fn the_sample_images_give_the_cpus_bytes(card: &Card) {
    for folder in ["tiles", "jpeg"] {
        let paths = images().join(folder).read_dir().unwrap();
        let files: Vec<_> = paths.map(|entry| std::fs::read(entry.unwrap().path()).unwrap()).collect();
        for options in [Options::new(), Options::iiif().auto_orient(true).quality(Quality::Step(0.014))] {
            assert_eq!(assert_same(card, &wrap(&files), &options, folder), files.len());
        }
    }
}

pub(crate) fn scans_that_are_hard_to_decode_in_parallel_give_the_cpus_bytes(card: &Card) {
    let plain = Recipe::new(640, 400, &YUV420);
    let restarts = Recipe { restart_interval: 1, ..plain.clone() }.bytes();
    let (marker, end) = (position(&restarts, b"\xFF\xD3"), restarts.len() - 2);
    let files = [
        // Bits that repeat let a wrong guess stay wrong.
        Recipe { content: Content::Flat([128; 4]), ..plain.clone() }.bytes(),
        Recipe { content: Content::Chequers(4), ..plain.clone() }.bytes(),
        // Blocks that are longer than a thread's span.
        Recipe { content: Content::Noise, precision: 12, step: 1, size: (200, 90), ..plain.clone() }.bytes(),
        Recipe { restart_interval: 333, ..plain.clone() }.bytes(),
        Recipe::new(300, 200, &[(4, 4), (3, 2), (1, 4), (4, 4)]).bytes(),
        // What libjpeg forgives: zeros and fill bytes before a marker, and a restart after the last block.
        [&restarts[..marker], &[0; 900], b"\xFF\xFF", &restarts[marker..end], b"\xFF\xD7\xFF\xD9"].concat(),
    ];
    for quality in QUALITIES {
        assert_eq!(assert_same(card, &wrap(&files), &bare().quality(quality), "hard"), files.len());
    }
}

pub(crate) fn coefficients_that_no_picture_has_give_the_cpus_bytes(card: &Card) {
    // Under these tables any bits are symbols, each with a value of 15 bits, and a block takes 128 bytes.
    let table = |class: u8| segment(0xC4, &[&[class, 2][..], &[0; 15], &[15, 15]].concat());
    let wild = |seed| {
        let mut random = Random(seed);
        let (precision, most) = (random.pick(&[8, 12]), random.pick(&[2, 256]));
        let steps: Vec<_> = [0x10].into_iter().chain((0..128).map(|_| random.below(most) as u8)).collect();
        let frame = [precision, 0, 48, 0, 64, 3, 1, 0x22, 0, 2, 0x11, 0, 3, 0x11, 0];
        let header = [segment(0xDB, &steps), segment(0xC1, &frame), table(0), table(0x10)].concat();
        let scan: Vec<_> = (0..12 * 6 * 128).map(|_| random.below(255) as u8).collect();
        [&b"\xFF\xD8"[..], &header, &segment(0xDA, &[3, 1, 0, 2, 0, 3, 0, 0, 63, 0]), &scan, b"\xFF\xD9"].concat()
    };
    let files: Vec<_> = (0..12).map(wild).collect();
    for quality in [Quality::Lossless, Quality::Step(0.00001), Quality::Step(0.014)] {
        assert_eq!(assert_same(card, &wrap(&files), &bare().quality(quality), "wild"), files.len());
    }
}

pub(crate) fn a_scan_that_cannot_be_shared_out_is_decoded_in_turn_or_left_to_the_cpu(card: &Card) {
    // The chroma's table differs only in a symbol that is never used, so no thread can tell which component it is in.
    let stubborn = |side| {
        let recipe = Recipe { content: Content::Noise, step: 1, ..Recipe::new(side, side, &[(1, 1); 3]) };
        let mut jpeg = recipe.bytes();
        let scan = position(&jpeg, b"\xFF\xDA\0\x0C\x03");
        (jpeg[scan + 8], jpeg[scan + 10]) = (0x10, 0x10);
        let symbols: Vec<_> = (0..15).collect();
        let table = [&[1, 0, 0, 0, 0, 15][..], &[0; 11], &symbols].concat();
        jpeg.splice(scan..scan, segment(0xC4, &table));
        [jpeg]
    };
    assert_eq!(assert_same(card, &wrap(&stubborn(128)), &bare(), "small"), 1);

    let large = stubborn(1000);
    let profile = card.with(bare()).profile_batch(&wrap(&large), Outputs::Images);
    assert_eq!(gpu_images(&profile), 0);
    assert!(bytes(profile.images) == [Ok(transcode(&large[0], bare()))]);
}

pub(crate) fn tiles_of_one_batch_keep_their_own_tables_and_colour(card: &Card) {
    let recipes = [3, 9, 3, 40].map(|step| Recipe { step, ..Recipe::new(64, 48, &[(1, 1); 3]) });
    let tiles = recipes.each_ref().map(Recipe::without_tables);
    let tables = recipes.map(|recipe| [&b"\xFF\xD8"[..], &recipe.tables(), b"\xFF\xD9"].concat());
    let mut jpegs: Vec<_> = tiles.iter().zip(&tables).map(|(tile, tables)| Jpeg::new(tile).tables(tables)).collect();
    jpegs.extend([jpegs[0].color_space(ColorSpace::Rgb), Jpeg::new(&tiles[0])]);
    for quality in QUALITIES {
        assert_eq!(assert_same(card, &jpegs, &bare().quality(quality), "tables"), 5);
    }
}

pub(crate) fn damage_gives_the_cpus_error_and_fails_no_other_tile(card: &Card) {
    let small = Recipe { step: 12, ..Recipe::new(90, 70, &YUV420) };
    let kinds =
        [small.clone(), Recipe { restart_interval: 4, ..small.clone() }, Recipe { interleaved: false, ..small }];
    let real = [image("jpeg/testorig.jpg"), image("jpeg/testimgari.jpg")];
    for (kind, jpeg) in kinds.iter().map(Recipe::bytes).chain(real).enumerate() {
        let spoil = |seed| {
            let (mut random, mut bytes) = (Random(seed), jpeg.clone());
            let (at, any) = (random.below(bytes.len() as u32 - 40) as usize, random.below(256) as u8);
            match seed % 6 {
                0 => {}
                1 => bytes = [&jpeg[..at], &b"\xFF\xD9"[..2 * usize::from(any > 64)]].concat(),
                2 => drop(bytes.drain(at..at + 1 + usize::from(any % 30))),
                3 => bytes.insert(jpeg.len() - 2 - usize::from(any % 3), any),
                _ => bytes[at] = random.pick(&[0, 0xFF, any, jpeg[at] ^ 1 << (any % 8)]),
            }
            bytes
        };
        let files: Vec<_> = (0..300).map(spoil).collect();
        let options = bare().quality(QUALITIES[kind % 2]).max_pixels(1 << 17);
        let sound = assert_same(card, &wrap(&files), &options, &format!("kind {kind}"));
        assert!((50..250).contains(&sound), "{sound} are sound");
    }
}

pub(crate) fn callers_share_the_card_and_each_gets_its_own_pictures(card: &Card) {
    // Noise outgrows the first guess at the output's size, and 150 tiles are three batches.
    let tile = |step| Recipe { content: Content::Noise, step, ..Recipe::new(256, 256, &YUV420) }.bytes();
    let files = [2, 5, 11, 30, 90].map(tile);
    std::thread::scope(|scope| {
        for caller in 0..6 {
            let (jpegs, options) = (wrap(&files), bare().quality(QUALITIES[caller % 2]));
            scope.spawn(move || {
                let expected = bytes(Transcoder::new(options.clone()).unwrap().transcode_batch(&jpegs));
                let batch: Vec<_> = jpegs.iter().copied().cycle().skip(caller).take(150).collect();
                let pool = rayon::ThreadPoolBuilder::new().num_threads(1 + caller / 2).build().unwrap();
                let made = bytes(pool.install(|| card.with(options).transcode_batch(&batch)));
                assert!(made.iter().eq(expected.iter().cycle().skip(caller).take(150)), "caller {caller}");
            });
        }
    });
}

pub(crate) fn searches_for_a_psnr_or_a_ratio_give_the_cpus_bytes(card: &Card) {
    let (mut sound, mut steps) = (0, BTreeSet::new());
    for seed in 0..card.cases / 4 {
        let random = &mut Random(seed as u64);
        let first = Recipe { segments: vec![exif(1 + random.below(8) as u8)], ..recipe(random) };
        // The images of one batch need different numbers of trials, and not all take the same route.
        let like = |content, step| Recipe { content, step, ..first.clone() }.bytes();
        let files = [first.bytes(), like(Content::Noise, 7), like(Content::Flat([200; 4]), 3), recipe(random).bytes()];
        let psnr = Quality::Psnr(random.pick(&[20.0, 35.0, 44.0, 48.0, 52.0, 80.0]));
        let ratio = Quality::Ratio(random.pick(&[0.05, 0.5, 1.0, 10.0]));
        let quality = random.pick(&[psnr, psnr, ratio]);
        let options = options(random, 3).quality(quality).keep_planes(random.one_in(4)).auto_orient(random.one_in(2));
        let options =
            if random.one_in(4) { options.psnr_area(1 + random.below(90), 1 + random.below(90)) } else { options };
        sound += assert_same(card, &wrap(&files), &options, &format!("seed {seed}"));
        let images = card.with(options).transcode_batch(&wrap(&files));
        steps.extend(images.iter().flatten().filter_map(Htj2k::step).map(f32::to_bits));
    }
    assert!(sound > card.cases / 2 && steps.len() > card.cases / 4, "{sound} are sound, at {} steps", steps.len());
}

pub(crate) fn searches_on_the_sample_images_give_the_cpus_bytes(card: &Card) {
    // The photograph has more patches than the search's sample.
    let names = ["tiles/tile_00000.jpg", "tiles/tile_00035.jpg", "jpeg/flower_420_progr.jpg", "jpeg/monkey12.jpg"];
    let files = names.map(image);
    for quality in [Quality::Psnr(42.0), Quality::Psnr(51.0), Quality::Ratio(1.0)] {
        assert_eq!(assert_same(card, &wrap(&files), &Options::new().quality(quality), "samples"), files.len());
    }
}

pub(crate) fn a_missing_card_is_an_error(card: &Card) {
    let (engine, _) = card.transcoder.device();
    assert_eq!(card.transcoder.gpu(), (engine == Engine::Gpu).then_some(0));
    assert!(matches!(Transcoder::new(bare()).unwrap().on_device(engine, 999), Err(Error::NoGpu { .. })));
}

pub(crate) fn the_bands_are_the_cpus(card: &Card) {
    for seed in 0..40 {
        let random = &mut Random(seed);
        let files = [recipe(random).bytes(), b"GIF89a".to_vec(), recipe(random).bytes()];
        let options = options(random, 8).quality(Quality::Step(0.01)).keep_planes(random.one_in(4));
        let [cpu, gpu] = [Transcoder::new(options.clone()).unwrap(), card.with(options)]
            .map(|transcoder| transcoder.profile_batch(&wrap(&files), Outputs::ImagesAndBands));
        assert!(cpu.bands == gpu.bands && !gpu.bands[0].is_empty() && gpu_images(&gpu) == 2, "seed {seed}");
    }
}

pub(crate) fn the_timings_count_what_crossed_the_bus(card: &Card) {
    // Two batches of 64 tiles, each with 3 components of 16 bands and 25 blocks.
    let tile = Recipe { content: Content::Noise, step: 60, ..Recipe::new(256, 256, &YUV420) }.bytes();
    let (jpegs, gpu) = ([Jpeg::new(&tile); 128], card.with(bare().quality(Quality::Step(0.1))));
    let profile = gpu.profile_batch(&jpegs, Outputs::Images);
    let (timings, output) = (profile.timings, 128 * profile.images[0].as_ref().unwrap().byte_len());
    let transfers =
        [timings.pack_upload_transfers, timings.ht_status_readback_transfers, timings.ht_output_readback_transfers];
    assert_eq!((transfers, timings.ht_codeblock_dispatches), ([2; 3], 2));
    assert_eq!((timings.resident_dct_handoff_count, timings.resident_dwt_handoff_count), (128 * 3, 128 * 48));
    let near = |bytes: u64, expected: u64| bytes.abs_diff(expected) < expected / 10;
    assert!(near(timings.pack_upload_bytes, 128 * tile.len() as u64), "{timings:?}");
    assert!(near(timings.ht_status_readback_bytes, 128 * 75 * 4) && near(timings.ht_output_readback_bytes, output));
    let coding =
        [timings.ht_kernel_us, timings.ht_status_readback_us, timings.ht_compact_us, timings.ht_output_readback_us];
    let earlier =
        [timings.pack_upload_us, timings.idct_row_lift_us, timings.column_lift_us, timings.quantize_codeblock_us];
    assert!(!coding.contains(&0) && !earlier.contains(&0) && profile.gpu_huffman_us > 0, "{timings:?}");
    assert_eq!(timings.ht_encode_us, coding.iter().sum());
    assert_eq!((timings.readback_us, timings.readback_transfers, timings.readback_bytes), (0, 0, 0));
    assert!(profile.bands.iter().all(Vec::is_empty));

    let timings = gpu.profile_batch(&jpegs[..5], Outputs::ImagesAndBands).timings;
    // The working buffer is read back whole, and has room for the first low band beside each plane.
    assert_eq!((timings.readback_transfers, timings.readback_bytes), (1, 5 * 3 * (256 * 256 + 128 * 128) * 4));
    assert!(timings.readback_us > 0);
}
