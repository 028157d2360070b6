//! Counts the heap allocations of one test's threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use dwell_runtime::{Engine, Kernel};

use crate::rig::{ONE, Rig, run, start};

thread_local! {
    static COUNTER: Cell<Option<&'static AtomicUsize>> = const { Cell::new(None) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let Some(counter) = COUNTER.get() {
            counter.fetch_add(1, Ordering::SeqCst);
        }
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// A counter of the allocations on this thread and on every CPU worker of the rig.
fn count(rig: &Rig) -> &'static AtomicUsize {
    let counter = &*Box::leak(Box::default());
    if rig.device.engine() == Engine::Cpu {
        let workers = rig.device.info().processors;
        let all_here = Arc::new(Barrier::new(workers));
        let enrol = Kernel::host("enrol", move |_| {
            COUNTER.set(Some(counter));
            all_here.wait();
        });
        // SAFETY: the kernel uses no buffer.
        unsafe { rig.queue.dispatch(&enrol, [workers as u32, 1, 1], ONE, &[]) }.unwrap().wait().unwrap();
    }
    COUNTER.set(Some(counter));
    counter
}

#[test]
fn a_replay_on_the_cpu_allocates_nothing() {
    a_replay_and_its_copies_allocate_nothing(&Rig::cpu(3));
}

#[test]
#[ignore = "needs a GPU"]
fn a_replay_on_a_gpu_allocates_nothing() {
    a_replay_and_its_copies_allocate_nothing(&Rig::gpu());
}

/// Not so on Vulkan and Metal, where wgpu records a command buffer for each replay.
fn a_replay_and_its_copies_allocate_nothing(rig: &Rig) {
    let (local, shared) = (rig.allocate(64), rig.shared(64));
    let single = rig.step(&local, &shared, 1);
    let wait = rig.queue.prepare_wait(&start(&single)).unwrap();
    let copy = rig.queue.prepare_copy(&shared, 0, &local, 0, 64).unwrap();
    let batch = rig.batch(&[(wait, true), (single.clone(), true), (copy, true)]);
    run(&batch);

    let counter = count(rig);
    let before = counter.load(Ordering::SeqCst);
    for _ in 0..200 {
        shared.write(0, &[1; 64]).unwrap();
        local.write(0, &[2; 64]).unwrap();
        start(&single);
        run(&batch);
        shared.read(0, &mut [0; 64]).unwrap();
        local.read(0, &mut [0; 64]).unwrap();
    }
    assert_eq!(counter.load(Ordering::SeqCst), before);
    rig.step(&local, &shared, 1);
    assert!(counter.load(Ordering::SeqCst) > before, "preparing allocates, so the counter must see it");
}
