//! Lossy output, against the usual route and against its targets.

use dwell_transcode::{Jpeg, Options, Quality};

use crate::codecs::{Plane, cjpeg, decode, djpeg, openjpeg, psnr, usual_route, worst_error};
use crate::writer::{Content, Recipe, YUV420};
use crate::{Random, bare, image, transcode};

#[test]
#[ignore = "needs the codecs and DWELL_TEST_DATA"]
fn size_and_psnr_match_openjph_at_the_same_step() {
    let photographs =
        ["flower_420", "flower_gray", "monkey12", "pil_flower2", "testorig"].map(|name| format!("jpeg/{name}.jpg"));
    for name in (0..109).step_by(9).map(|tile| format!("tiles/tile_{tile:05}.jpg")).chain(photographs) {
        let jpeg = image(&name);
        let (precision, pixels) = (Jpeg::new(&jpeg).info().unwrap().precision, djpeg(&jpeg, &[]));
        for step in [0.02, 0.05] {
            let (ours, theirs) = (transcode(&jpeg, bare().quality(Quality::Step(step))), usual_route(&jpeg, step));
            assert!(
                ours.len() * 100 <= theirs.len() * 103,
                "{name} at {step}: {} and {} bytes",
                ours.len(),
                theirs.len()
            );
            let (ours, theirs) = (
                psnr(&decode(&ours, precision, 1), &pixels, precision),
                psnr(&openjpeg(&theirs, &[]), &pixels, precision),
            );
            assert!(ours >= theirs - 0.3, "{name} at {step}: {ours} and {theirs} dB");
        }
    }
}

/// Black marks on white, in the upper half of a page.
fn page(width: u32, height: u32) -> Vec<u8> {
    let ink = |x: u32, y: u32| y < height / 2 && y % 16 < 10 && Random(u64::from(y / 3 * width + x / 2)).one_in(3);
    let pixels = (0..width * height).flat_map(|at| [if ink(at % width, at / width) { 0 } else { 255 }; 3]);
    cjpeg(&format!("P6\n{width} {height}\n255\n").bytes().chain(pixels).collect::<Vec<_>>(), &["-quality", "70"])
}

#[test]
#[ignore = "needs the codecs"]
fn pure_black_and_white_leave_no_wrapped_specks() {
    let mut jpegs = vec![page(300, 200)];
    for content in [1, 2, 3, 8, 33].map(Content::Chequers).into_iter().chain([0, 255].map(|v| Content::Flat([v; 4]))) {
        for (sampling, adobe) in [(&[(1, 1)][..], None), (&[(1, 1); 3], Some(0)), (&YUV420, None)] {
            jpegs.push(Recipe { content, adobe, step: 24, ..Recipe::new(131, 67, sampling) }.bytes());
        }
    }
    for (index, jpeg) in jpegs.iter().enumerate() {
        let pixels = djpeg(jpeg, &[]);
        assert_eq!(worst_error(&decode(&transcode(jpeg, bare()), 8, 0), &pixels), 0, "{index}");
        for (step, limit) in [(0.00001, 3), (0.002, 4), (0.02, 24), (0.05, 56)] {
            let worst = worst_error(&decode(&transcode(jpeg, bare().quality(Quality::Step(step))), 8, 1), &pixels);
            assert!(worst <= limit, "{index} at {step}: a sample is {worst} out");
        }
    }
}

#[test]
#[ignore = "needs the codecs and DWELL_TEST_DATA"]
fn a_psnr_is_reached_and_hardly_passed() {
    let cases = [
        (image("tiles/tile_00003.jpg"), bare(), &[25.0, 35.0, 42.0, 48.0, 50.0, 56.0, 70.0][..]),
        (image("jpeg/monkey12.jpg"), bare().levels(2), &[40.0, 60.0]),
        (image("jpeg/testorig.jpg"), bare().tile(45, 37).levels(7), &[33.0, 44.0]),
        (image("jpeg/flower_420.jpg"), bare(), &[40.0, 53.0]),
        (image("jpeg/flower_gray.jpg"), Options::iiif(), &[45.0]),
        (page(1500, 1100), bare(), &[30.0, 45.0]),
    ];
    for (index, (jpeg, options, targets)) in cases.into_iter().enumerate() {
        let (precision, pixels) = (Jpeg::new(&jpeg).info().unwrap().precision, djpeg(&jpeg, &[]));
        for &target in targets {
            let file = transcode(&jpeg, options.clone().quality(Quality::Psnr(target)));
            let excess = psnr(&decode(&file, precision, 1), &pixels, precision) - f64::from(target);
            assert!((0.0..0.3).contains(&excess), "case {index} is {excess} dB above {target}");
        }
    }
}

#[test]
#[ignore = "needs the codecs"]
fn a_psnr_is_reached_on_pictures_with_almost_nothing_in_them() {
    let flat = Recipe { content: Content::Flat([200, 90, 140, 0]), ..Recipe::new(64, 64, &YUV420) };
    for jpeg in [flat, Recipe::new(1, 1, &YUV420), Recipe::new(3, 2, &[(1, 1)])].map(|recipe| recipe.bytes()) {
        for target in [30.0, 48.0, 80.0] {
            let file = transcode(&jpeg, bare().quality(Quality::Psnr(target)));
            assert!(psnr(&decode(&file, 8, 1), &djpeg(&jpeg, &[]), 8) >= f64::from(target), "{target}");
        }
    }
}

#[test]
#[ignore = "needs the codecs"]
fn a_psnr_is_reached_in_the_area_that_it_is_asked_for() {
    // Most of each picture is flat padding. The second is several patches.
    for (side, (width, height), options) in [(256, (40, 72), bare()), (700, (530, 90), bare().tile(300, 300))] {
        let shade = |x, y| if x < width && y < height { 64 + Random(u64::from(y * side + x)).below(128) } else { 255 };
        let pixels = (0..side * side).map(|at| shade(at % side, at / side) as u8);
        let jpeg = cjpeg(&format!("P5\n{side} {side}\n255\n").bytes().chain(pixels).collect::<Vec<_>>(), &[]);
        let seen = |all: Vec<Plane>| [Plane::new(width as usize, height as usize, |x, y| all[0].at(x, y))];
        for target in [36.0, 52.0] {
            let file = transcode(&jpeg, options.clone().quality(Quality::Psnr(target)).psnr_area(width, height));
            let excess = psnr(&seen(decode(&file, 8, 1)), &seen(djpeg(&jpeg, &[])), 8) - f64::from(target);
            assert!((0.0..0.3).contains(&excess), "{side} is {excess} dB above {target}");
        }
    }
}
