//! Buffers, copies and fills.

use dwell_runtime::{Error, Fabric};

use crate::rig::{Rig, bytes, run, words};

pub(crate) fn new_buffers_are_zeroed_and_aligned(rig: &Rig) {
    // Twice over, so that the second round gets memory that the first has soiled.
    for len in [0, 1, 1000, 3 << 20].repeat(2) {
        for buffer in [rig.allocate(len), rig.shared(len)] {
            assert_eq!(buffer.device_address(&rig.device).unwrap() % 256, 0);
            assert!(bytes(&buffer) == vec![0; len]);
            buffer.write(0, &vec![0xff; len]).unwrap();
        }
    }
}

pub(crate) fn reads_and_writes_stay_in_range(rig: &Rig) {
    for buffer in [rig.allocate(8), rig.shared(8)] {
        buffer.write(5, &[1, 2, 3]).unwrap();
        for offset in [6, 9, usize::MAX] {
            assert!(matches!(buffer.write(offset, &[9; 3]), Err(Error::OutOfRange { .. })));
            assert!(matches!(buffer.read(offset, &mut [0; 3]), Err(Error::OutOfRange { .. })));
        }
        let mut middle = [9; 3];
        buffer.read(4, &mut middle).unwrap();
        assert_eq!((middle, bytes(&buffer)), ([0, 1, 2], vec![0, 0, 0, 0, 0, 1, 2, 3]));
    }
}

pub(crate) fn an_absurd_allocation_is_an_error(rig: &Rig) {
    for len in [1 << 60, usize::MAX] {
        let shared = Fabric::resolve().unwrap().allocate(len, std::slice::from_ref(&rig.device));
        for result in [rig.device.allocate(len), shared] {
            assert!(matches!(result, Err(Error::OutOfMemory { .. })), "{result:?}");
        }
    }
    assert_eq!(words(&rig.upload(&[7])), [7]);
}

pub(crate) fn concurrent_copies_are_never_torn(rig: &Rig) {
    for buffer in [&rig.allocate(1 << 16), &rig.shared(1 << 16)] {
        std::thread::scope(|scope| {
            for value in 1..4 {
                scope.spawn(move || {
                    for _ in 0..200 {
                        buffer.write(0, &[value; 1 << 16]).unwrap();
                        let seen = bytes(buffer);
                        assert!(seen.iter().all(|&byte| byte == seen[0]));
                    }
                });
            }
        });
    }
}

pub(crate) fn fills_and_copies_touch_exactly_their_ranges(rig: &Rig) {
    const LEN: usize = (3 << 20) + 11;
    let pattern: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8).collect();
    let mut expected = vec![0; LEN];
    expected[1..LEN - 1].fill(0x5a);
    expected[7..LEN - 93].copy_from_slice(&pattern[3..LEN - 97]);
    expected.copy_within(0..50, 50);
    expected[1024..1 << 20].fill(3);
    expected.copy_within(0..1 << 20, 2 << 20);
    for source in [rig.allocate(LEN), rig.shared(LEN)] {
        source.write(0, &pattern).unwrap();
        for destination in [rig.allocate(LEN), rig.shared(LEN)] {
            run(&rig.queue.prepare_fill(&destination, 1, LEN - 2, 0x5a).unwrap());
            run(&rig.queue.prepare_copy(&destination, 7, &source, 3, LEN - 100).unwrap());
            run(&rig.queue.prepare_copy(&destination, 50, &destination, 0, 50).unwrap());
            // Aligned ranges may take another path.
            run(&rig.queue.prepare_fill(&destination, 1024, (1 << 20) - 1024, 3).unwrap());
            run(&rig.queue.prepare_copy(&destination, 2 << 20, &destination, 0, 1 << 20).unwrap());
            assert!(bytes(&destination) == expected, "from {source:?} to {destination:?}");
        }
    }
}

pub(crate) fn a_split_buffer_is_one_run_of_bytes(rig: &Rig) {
    let buffer = rig.device.allocate_split(2000, &[0, 256, 256, 768, 1024, 1792]).unwrap();
    let mut expected: Vec<u8> = (0..2000).map(|index| (index % 251) as u8).collect();
    buffer.write(1, &expected[1..]).unwrap();
    run(&rig.queue.prepare_fill(&buffer, 767, 258, 9).unwrap());
    run(&rig.queue.prepare_copy(&buffer, 1003, &buffer, 2, 900).unwrap());
    expected[767..1025].fill(9);
    expected.copy_within(2..902, 1003);
    assert!(bytes(&buffer) == expected);
    for cuts in [&[4][..], &[512, 256], &[2048]] {
        assert!(matches!(rig.device.allocate_split(2000, cuts), Err(Error::Invalid(_))));
    }
}

pub(crate) fn empty_out_of_range_and_overlapping_transfers_are_errors(rig: &Rig) {
    let (queue, a, b) = (&rig.queue, rig.allocate(16), rig.allocate(16));
    assert!(matches!(queue.prepare_copy(&a, 0, &b, 0, 0), Err(Error::EmptyRange)));
    assert!(matches!(queue.prepare_fill(&a, 0, 0, 1), Err(Error::EmptyRange)));
    for (offset, len) in [(0, 17), (16, 1), (usize::MAX, 2), (2, usize::MAX)] {
        assert!(matches!(queue.prepare_copy(&a, offset, &b, 0, len), Err(Error::OutOfRange { .. })));
        assert!(matches!(queue.prepare_copy(&a, 0, &b, offset, len), Err(Error::OutOfRange { .. })));
        assert!(matches!(queue.prepare_fill(&a, offset, len, 1), Err(Error::OutOfRange { .. })));
    }
    for (to, from) in [(0, 0), (7, 0), (0, 7)] {
        assert!(matches!(queue.prepare_copy(&a, to, &a.clone(), from, 8), Err(Error::Overlap { .. })));
    }
}

pub(crate) fn a_shared_buffer_is_one_allocation_for_both_devices(rig: &Rig) {
    let cpu = Rig::cpu(1);
    let fabric = Fabric::resolve().unwrap();
    let buffer = fabric.allocate(12, &[rig.device.clone(), cpu.device.clone()]).unwrap();
    run(&rig.store_later(&buffer, 0, 1, 0));
    run(&cpu.store_later(&buffer, 1, 2, 0));
    run(&rig.queue.prepare_copy(&buffer, 8, &buffer, 4, 4).unwrap());
    assert_eq!(words(&buffer), [1, 2, 2]);
    assert!(matches!(fabric.allocate(12, &[]), Err(Error::Invalid(_))));
}

pub(crate) fn huge_fills_and_copies_pass_four_gib(rig: &Rig) {
    const LEN: usize = (1 << 32) + 4099;
    const TO: usize = LEN + 5;
    let buffer = rig.allocate(TO + LEN + 1);
    let at = |offset| {
        let mut pair = [0xee; 2];
        buffer.read(offset, &mut pair).unwrap();
        pair
    };
    run(&rig.queue.prepare_fill(&buffer, 1, LEN, 7).unwrap());
    assert_eq!((at(0), at(LEN)), ([0, 7], [7, 0]));
    let marks = [(1 << 30) + 5, (1 << 31) + 9, (1 << 32) + 13];
    marks.iter().zip(1..).for_each(|(mark, value)| buffer.write(1 + mark, &[value]).unwrap());
    run(&rig.queue.prepare_copy(&buffer, TO, &buffer, 1, LEN).unwrap());
    assert_eq!((at(TO - 1), at(TO + LEN - 1)), ([0, 7], [7, 0]));
    assert_eq!(marks.map(|mark| at(TO + mark)), [[1, 7], [2, 7], [3, 7]]);
    assert!((1..=64).all(|border| at(TO + (border << 26) - 1) == [7, 7]));
}
