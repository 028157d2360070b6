//! Single launches and their arguments.

use dwell_runtime::{Argument, Engine, Error, QueueCommand};

use crate::rig::{ONE, Rig, run, start, stepped, words};

pub(crate) fn every_block_runs_once_with_its_arguments(rig: &Rig) {
    let (out, unrelated) = (rig.allocate(rig.alignment() + 24 * 32), rig.allocate(4));
    let pair = [11u32.to_ne_bytes(), 12u32.to_ne_bytes()].concat();
    let arguments = [
        Argument::BufferAt(&out, rig.alignment()),
        Argument::U32(7),
        Argument::Retain(&unrelated),
        Argument::I32(-8),
        Argument::U64(9 << 32),
        Argument::F32(2.5),
        Argument::Bytes(&pair),
    ];
    // SAFETY: there are eight words for each of the 24 blocks.
    unsafe { rig.queue.dispatch(&rig.kernel("echo"), [4, 3, 2], [5, 6, 7], &arguments) }.unwrap().wait().unwrap();
    let mut expected = vec![0; rig.alignment() / 4];
    for z in 0..2 {
        for y in 0..3 {
            expected.extend((0..4).flat_map(|x| [100 * x + 10 * y + z + 1, 567, 7, 8, 9, 5, 11, 12]));
        }
    }
    assert_eq!(words(&out), expected);
}

pub(crate) fn a_command_keeps_its_buffers_until_it_retires(rig: &Rig) {
    let (result, scratch) = (rig.allocate(8), rig.allocate(4));
    let (passed, retained) = (rig.allocate(8), rig.upload(&[1, 2]));
    let address = Argument::U64(retained.device_address(&rig.device).unwrap());
    // WGSL cannot follow an address.
    let address = if rig.is_portable() { Argument::Buffer(&retained) } else { address };
    let first =
        rig.launch("step", 2, &[Argument::Buffer(&passed), address, Argument::U32(5), Argument::Retain(&retained)]);
    let second = rig.step(&result, &passed, 6);
    let (held, latch) = rig.held(&scratch, 1);
    start(&held);
    start(&first);
    let done = start(&second);
    drop((first, second, passed, retained));
    assert!(!done.poll().unwrap());
    latch.open();
    done.wait().unwrap();
    assert_eq!(words(&result), stepped(vec![1, 2], [5, 6]));
}

pub(crate) fn a_kernel_reads_and_writes_ranges_of_one_buffer(rig: &Rig) {
    let buffer = rig.upload(&[1, 2, 3, 0].repeat(32));
    let [to, from] = [256, 0].map(|offset| Argument::BufferRange(&buffer, offset, 12));
    run(&rig.launch("step", 3, &[to, from, Argument::U32(4)]));
    assert_eq!(words(&buffer)[64..68], [10, 13, 7, 0]);
    let beyond = [Argument::BufferRange(&buffer, 256, 257), from, Argument::U32(4)];
    // SAFETY: nothing is dispatched.
    let refused = unsafe { rig.queue.prepare(&rig.kernel("step"), [1; 3], ONE, &beyond) };
    assert!(matches!(refused, Err(Error::OutOfRange { .. })));
}

pub(crate) fn bad_launches_are_errors(rig: &Rig) {
    let (kernel, buffer) = (rig.kernel("store_later"), rig.allocate(4));
    let prepare = |grid, block, offset| {
        let arguments = [Argument::BufferAt(&buffer, offset), Argument::U32(0), Argument::U32(0)];
        // SAFETY: nothing is dispatched.
        unsafe { rig.queue.prepare(&kernel, grid, block, &arguments) }
    };
    assert!(matches!(prepare([1, 0, 1], ONE, 0), Err(Error::Invalid(_))));
    assert!(matches!(prepare([1; 3], [1, 1, 0], 0), Err(Error::Invalid(_))));
    assert!(matches!(prepare([u32::MAX; 3], ONE, 0), Err(Error::Invalid(_))));
    assert!(matches!(prepare([1; 3], ONE, 5), Err(Error::OutOfRange { .. })));
    assert!(matches!(kernel.with_shared_memory(1 << 30), Err(Error::Invalid(_))));
}

pub(crate) fn any_thread_may_use_a_queue(rig: &Rig) {
    let (device, queue, kernel) = (&rig.device, &rig.queue, &rig.kernel("step"));
    let work = |salt| {
        let buffers = [device.allocate(20).unwrap(), device.allocate(20).unwrap()];
        for turn in 0..100 {
            let [to, from] = [(turn + 1) % 2, turn % 2].map(|index| Argument::Buffer(&buffers[index]));
            // SAFETY: both buffers have five words, and only this queue uses them.
            let command = unsafe { queue.prepare(kernel, [5, 1, 1], ONE, &[to, from, Argument::U32(salt)]) }.unwrap();
            if turn % 10 == 9 { run(&command) } else { drop(start(&command)) }
        }
        words(&buffers[0])
    };
    std::thread::scope(|scope| {
        for (salt, thread) in [1, 2, 3, 4].map(|salt| (salt, scope.spawn(move || work(salt)))) {
            assert_eq!(thread.join().unwrap(), stepped(vec![0; 5], [salt; 100]));
        }
    });
}

pub(crate) fn a_queue_describes_itself(rig: &Rig) {
    let (info, on_gpu) = (rig.queue.device().info(), rig.device.engine() == Engine::Gpu);
    assert_eq!(info, rig.device.info());
    assert_eq!(rig.queue.family_ordinal(), 0);
    let form = match rig.device.engine() {
        Engine::Cpu => QueueCommand::HostBlocks,
        Engine::Gpu => QueueCommand::CudaGraph,
        _ => QueueCommand::CommandBuffer,
    };
    assert_eq!((rig.queue.command(), info.portable.is_some()), (form, rig.is_portable()));
    assert_eq!(info.compute_capability.is_some(), on_gpu);
    assert!(!info.name.is_empty() && info.processors > 0);
    assert!((1..=info.total_memory).contains(&rig.device.free_memory().unwrap()));
}

#[test]
fn every_handle_can_be_shared_between_threads() {
    use dwell_runtime::{Buffer, Compiler, Completion, Cubin, Device, Fabric, Kernel, Module};
    use dwell_runtime::{HostBank, PreparedGpu, Profile, ProfiledGpu, Queue, SettledBank, Source};
    fn shareable<T: std::fmt::Debug + Send + Sync + 'static>() {}
    shareable::<(Buffer, Compiler, Completion, Cubin, Device, Error, Fabric, Kernel, Module)>();
    shareable::<(HostBank, PreparedGpu, Profile, ProfiledGpu, Queue, SettledBank, Source)>();
    fn unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    unwind_safe::<(Argument<'_>, Buffer, Completion, Device, Queue, SettledBank)>();
}
