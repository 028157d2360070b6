//! What only the Vulkan and Metal back end does.

use dwell_runtime::internal::open_losable;
use dwell_runtime::{Argument, Device, Engine, Error, Fabric, HostBank, HostResidency, Kernel, PortableInfo};
use dwell_runtime::{PreparedGpu, Result};

use crate::rig::{ONE, Rig, bytes, run, start, stepped, words};

const OUT: &str = "@group(0) @binding(0) var<storage, read_write> out: array<u32>;";

fn with(options: &str) -> Device {
    Device::open_portable(Engine::PORTABLE, 0, options.parse().unwrap()).unwrap()
}

fn limits(device: &Device) -> &PortableInfo {
    device.info().portable.as_ref().unwrap()
}

fn kernel(device: &Device, text: &str) -> Result<Kernel> {
    device.load_wgsl("test.wgsl", text)?.kernel("main")
}

/// Runs one block of `main`.
fn launch(device: &Device, text: &str, threads: u32, arguments: &[Argument<'_>]) {
    let (queue, kernel) = (device.queue().unwrap(), kernel(device, text).unwrap());
    // SAFETY: each test sizes its buffers for its kernel, or has the bounds checked.
    run(&unsafe { queue.prepare(&kernel, [1; 3], [threads as u16, 1, 1], arguments) }.unwrap());
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

fn prepare_step(rig: &Rig, to: Argument<'_>, from: Argument<'_>, blocks: u32) -> Result<PreparedGpu> {
    // SAFETY: whoever dispatches it has passed a word for each block, in ranges that differ.
    unsafe { rig.queue.prepare(&rig.kernel("step"), [blocks, 1, 1], ONE, &[to, from, Argument::U32(1)]) }
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn the_listing_has_the_device_and_opening_it_twice_shares_its_buffers() {
    let (rig, listed) = (Rig::portable(), Fabric::resolve().unwrap().portable_gpus(Engine::PORTABLE).unwrap());
    println!("{:#?}", listed[0]);
    assert_eq!((&listed[0], rig.device.engine(), rig.device.ordinal()), (rig.device.info(), Engine::PORTABLE, 0));
    assert!(listed.is_sorted_by_key(|info| info.portable.as_ref().unwrap().kind));
    let beyond = Device::open(Engine::PORTABLE, listed.len());
    assert!(matches!(beyond, Err(Error::NoDevice { count, .. }) if count == listed.len()));

    let buffer = Device::open(Engine::PORTABLE, 0).unwrap().allocate(4).unwrap();
    run(&rig.queue.prepare_fill(&buffer, 0, 4, 1).unwrap());
    assert_eq!(bytes(&buffer), [1; 4]);
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn each_device_refuses_the_memory_and_code_of_another() {
    let (rig, cpu, (other, _)) = (Rig::portable(), Rig::cpu(1), open_losable(Engine::PORTABLE, 0).unwrap());
    let refused = |error| assert!(matches!(error, Error::WrongDevice { .. }), "{error}");
    refused(rig.queue.prepare_fill(&cpu.allocate(4), 0, 4, 0).unwrap_err());
    refused(rig.queue.prepare_fill(&other.allocate(4).unwrap(), 0, 4, 0).unwrap_err());
    refused(cpu.queue.prepare_fill(&rig.allocate(4), 0, 4, 0).unwrap_err());
    // SAFETY: nothing is dispatched, and no word is used.
    unsafe {
        refused(rig.queue.prepare(&Kernel::host("host", |_| {}), [1; 3], ONE, &[]).unwrap_err());
        refused(cpu.queue.prepare(&rig.kernel("step"), [1; 3], ONE, &[]).unwrap_err());
        refused(other.queue().unwrap().prepare(&rig.kernel("step"), [1; 3], ONE, &[]).unwrap_err());
        assert_says(rig.allocate(8).atomic_words(), "cannot address");
    }
    assert_says(Fabric::resolve().unwrap().allocate(4, &[rig.device.clone(), other]), "cannot share a buffer");
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn what_only_cuda_can_do_is_an_error() {
    let kernel = Rig::portable().kernel("step");
    assert_says(kernel.cooperative(), "WGSL kernel: its blocks are not all resident");
    assert_says(kernel.resident_blocks(1), "WGSL kernel: its blocks are not all resident");
    assert_says(kernel.with_dependent_launch(), "WGSL kernel: it cannot start early");
    assert_says(kernel.with_shared_memory(4), "WGSL kernel: it has no dynamic shared memory");
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn a_bad_shader_is_an_error_that_names_the_place() {
    let rig = Rig::portable();
    let main = |text: &str| kernel(&rig.device, &format!("{OUT}\n{text}"));
    assert_says(main("\n@compute @workgroup_size(1) fn main() { absent(); }"), "test.wgsl(3): error: no definition");
    assert_says(main("fn f() -> u32 { }"), "test.wgsl(2): error: Function");
    assert!(matches!(rig.module().kernel("scramble"), Err(Error::NoKernel { .. })));
    let uses = |declaration: &str| main(&format!("{declaration}; @compute @workgroup_size(1) fn main() {{ out[0] = it[0]; }}"));
    assert_says(uses("@group(0) @binding(1) var<uniform> it: vec4u"), "uses it, which is not a storage buffer");
    assert_says(uses("@group(1) @binding(0) var<storage> it: vec4u"), "uses it, which is not a storage buffer");
    let large = "struct Large { a: mat4x4f, b: mat4x4f, c: u32 } var<immediate> it: Large;
        @compute @workgroup_size(1) fn main() { out[0] = it.c; }";
    assert_says(main(large), "has 144 bytes of values");
    assert_says(main("override n = 1; @compute @workgroup_size(n) fn main() {}"), "override in its workgroup size");
    assert_says(main("@compute @workgroup_size(64, 64, 4) fn main() {}"), "has 16384 threads in a block");
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn launches_are_checked_against_the_kernel() {
    let rig = Rig::portable();
    let (kernel, buffer) = (rig.kernel("step"), rig.allocate(512));
    // SAFETY: nothing is dispatched.
    let prepare = |block, arguments: &[Argument<'_>]| unsafe { rig.queue.prepare(&kernel, [1; 3], block, arguments) };
    let (whole, salt) = (Argument::Buffer(&buffer), Argument::U32(0));
    prepare(ONE, &[whole, whole, salt]).unwrap();
    assert_says(prepare([2, 1, 1], &[whole, whole, salt]), "is not its workgroup size, [1, 1, 1]");
    assert_says(prepare(ONE, &[whole, salt]), "no buffer is given for binding 1");
    assert_says(prepare(ONE, &[whole, whole]), "values of [4] bytes, but got []");
    assert_says(prepare(ONE, &[whole, whole, Argument::U64(0)]), "values of [4] bytes, but got [8]");
    assert_says(prepare(ONE, &[whole, Argument::BufferAt(&buffer, 4), salt]), "not a multiple of 256");
    assert_says(prepare(ONE, &[whole, Argument::BufferAt(&buffer, 512), salt]), "has 0 bytes, but its type takes 4");
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn a_buffer_larger_than_a_binding_is_passed_by_ranges() {
    let rig = Rig::portable();
    let most = limits(&rig.device).max_binding_bytes;
    let end = most.next_multiple_of(256) + 256;
    let (large, small) = (rig.device.allocate_split(end + 8, &[end - 256]).unwrap(), rig.upload(&[1, 2]));
    assert_says(prepare_step(&rig, Argument::Buffer(&large), Argument::Buffer(&small), 2), "Argument::BufferRange");
    run(&prepare_step(&rig, Argument::BufferRange(&large, end, 8), Argument::Buffer(&small), 2).unwrap());
    run(&rig.queue.prepare_copy(&small, 0, &large, end, 8).unwrap());
    assert_eq!(words(&small), stepped(vec![1, 2], [1]));
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn a_binding_ends_with_its_range_and_cannot_cross_a_cut() {
    let rig = Rig::portable();
    let (buffer, small) = (rig.device.allocate_split(1024, &[512]).unwrap(), rig.allocate(4));
    let across = Argument::BufferRange(&buffer, 256, 260);
    assert_says(prepare_step(&rig, across, Argument::Buffer(&small), 1), "the end of an allocation at offset 512");
    let text = format!("{OUT} @compute @workgroup_size(1) fn main() {{ out[0] = arrayLength(&out); }}");
    launch(&rig.device, &text, 1, &[Argument::BufferRange(&buffer, 256, 40)]);
    launch(&rig.device, &text, 1, &[Argument::BufferAt(&buffer, 512)]);
    assert_eq!((words(&buffer)[64], words(&buffer)[128]), (10, 128));
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn a_pinned_bank_is_worked_on_in_place() {
    const LEN: usize = (1 << 20) + 12;
    let (rig, mut bank) = (Rig::portable(), HostBank::new(LEN).unwrap());
    bank.bytes_mut()[1 << 20..].copy_from_slice(&[1u32, 2, 3].map(u32::to_ne_bytes).concat());
    let bank = bank.settle(HostResidency::Pinned, &rig.device);
    assert_eq!(bank.residency, HostResidency::Pinned, "{:?}", bank.refusals);
    let (head, tail) = (Argument::BufferRange(&bank.buffer, 0, 12), Argument::BufferAt(&bank.buffer, 1 << 20));
    run(&prepare_step(&rig, head, tail, 3).unwrap());
    assert_eq!(words(&bank.buffer)[..3], stepped(vec![1, 2, 3], [1]));

    // The pages must stay until the GPU is done with them.
    let copy = rig.allocate(12);
    start(&rig.store_later(&copy, 0, 0, 2000));
    let done = start(&rig.queue.prepare_copy(&copy, 0, &bank.buffer, 1 << 20, 12).unwrap());
    drop(bank);
    done.wait().unwrap();
    assert_eq!(words(&copy), [1, 2, 3]);
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn more_than_is_free_is_an_error_and_the_device_goes_on() {
    let rig = Rig::portable();
    let too_much = rig.device.info().total_memory as usize + 1;
    assert!(matches!(rig.device.allocate(too_much), Err(Error::OutOfMemory { len, .. }) if len == too_much));
    assert_eq!(words(&rig.upload(&[7])), [7]);
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn a_lost_device_fails_every_wait_and_call_and_holds_up_no_other() {
    let ((device, lose), cpu) = (open_losable(Engine::PORTABLE, 0).unwrap(), Rig::cpu(1));
    let (queue, buffer, flag) = (device.queue().unwrap(), device.allocate(4).unwrap(), cpu.allocate(4));
    let fill = queue.prepare_fill(&buffer, 0, 4, 1).unwrap();
    let (held, latch) = cpu.held(&flag, 1);
    start(&queue.prepare_wait(&start(&held)).unwrap());
    let pending = start(&fill);
    let after = Rig::cpu(1);
    let passed = start(&after.queue.prepare_wait(&pending).unwrap());

    let lost = |result: Result<()>| assert!(matches!(result, Err(Error::DeviceLost { .. })), "{result:?}");
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| pending.wait());
        lose();
        lost(waiting.join().unwrap());
    });
    passed.wait().unwrap();
    latch.open();
    run(&cpu.batch(&[]));
    lost(pending.poll().map(drop));
    // SAFETY: nothing else uses the buffer.
    lost(unsafe { fill.dispatch() }.map(drop));
    lost(buffer.read(0, &mut [0; 4]));
    lost(buffer.write(0, &[0; 4]));
    lost(device.allocate(4).map(drop));
    lost(queue.prepare_fill(&buffer, 0, 4, 1).map(drop));
    lost(kernel(&device, "@compute @workgroup_size(1) fn main() {}").map(drop));
    assert_eq!(words(&Rig::portable().upload(&[7])), [7]);
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn subgroups_have_a_listed_size_and_can_be_taken_away() {
    let text = format!(
        "{OUT} @compute @workgroup_size(128) fn main(@builtin(local_invocation_index) thread: u32) {{
            out[thread] = subgroupAdd(1u);
        }}"
    );
    let (full, plain) = (with(""), with("no-subgroups"));
    assert_eq!((limits(&plain).subgroup_sizes, &limits(&plain).matrix_sides[..]), (None, &[][..]));
    assert!(matches!(kernel(&plain, &text), Err(Error::Compile { .. })));
    let (least, most) = limits(&full).subgroup_sizes.expect("the device has subgroups");
    let out = full.allocate(512).unwrap();
    launch(&full, &text, 128, &[Argument::Buffer(&out)]);
    assert!(words(&out).iter().all(|size| (least..=most).contains(size)), "{:?}", words(&out));
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn listed_cooperative_matrices_multiply_and_can_be_taken_away() {
    let text = |side: u32| {
        format!(
            "enable f16; enable wgpu_cooperative_matrix;
            @group(0) @binding(0) var<storage, read_write> sums: array<f32>;
            @group(0) @binding(1) var<storage> factors: array<f16>;
            @compute @workgroup_size(THREADS) fn main() {{
                let a = coopLoad<coop_mat{side}x{side}<f16, A>>(&factors[0], {side});
                let b = coopLoad<coop_mat{side}x{side}<f16, B>>(&factors[0], {side});
                let c = coopLoad<coop_mat{side}x{side}<f32, C>>(&sums[0], {side});
                coopStore(coopMultiplyAdd(a, b, c), &sums[0], {side});
            }}"
        )
    };
    let (full, plain) = (with(""), with("no-matrices"));
    assert!(limits(&plain).matrix_sides.is_empty());
    assert!(matches!(kernel(&plain, &text(8).replace("THREADS", "64")), Err(Error::Compile { .. })));
    assert!(limits(&with("apple-limits")).matrix_sides.iter().all(|&side| side == 8));
    assert!(limits(&with("amd-limits")).matrix_sides.iter().all(|&side| side == 16));
    for side in [8, 16].into_iter().filter(|side| !limits(&full).matrix_sides.contains(side)) {
        assert!(matches!(kernel(&full, &text(side).replace("THREADS", "64")), Err(Error::Compile { .. })));
    }
    for &side in &limits(&full).matrix_sides {
        const TWO: u16 = 0x4000;
        let (count, (_, threads)) = ((side * side) as usize, limits(&full).subgroup_sizes.unwrap());
        let (sums, factors) = (full.allocate(4 * count).unwrap(), full.allocate(2 * count).unwrap());
        factors.write(0, &TWO.to_ne_bytes().repeat(count)).unwrap();
        let text = text(side).replace("THREADS", &threads.to_string());
        launch(&full, &text, threads, &[Argument::Buffer(&sums), Argument::Buffer(&factors)]);
        assert_eq!(words(&sums), vec![(4.0 * side as f32).to_bits(); count]);
    }
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn bounds_checks_keep_a_store_inside_its_binding_or_variable() {
    let text = format!(
        "{OUT} var<workgroup> pair: array<u32, 2>; var<immediate> index: u32;
        @compute @workgroup_size(1) fn main() {{
            out[64 * index] = 1;
            pair[1] = 0;
            pair[index] = 7;
            out[0] = pair[1];
        }}"
    );
    let device = with("bounds-checks");
    let out = device.allocate(1024).unwrap();
    launch(&device, &text, 1, &[Argument::BufferRange(&out, 0, 256), Argument::U32(2)]);
    // An index into a variable is clamped.
    assert_eq!((words(&out)[0], words(&out)[128]), (7, 0));
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn a_kernel_beyond_apples_or_amds_limits_is_refused() {
    let shared = |words: u32| {
        format!("{OUT} var<workgroup> all: array<u32, {words}>; @compute @workgroup_size(1) fn main() {{ out[0] = all[out[1]]; }}")
    };
    for device in [with("apple-limits"), with("amd-limits")] {
        kernel(&device, &shared(8192)).unwrap();
        assert_says(kernel(&device, &shared(8196)), "has 32784 bytes of workgroup memory");
        assert_eq!(limits(&device).max_grid, 65_535);
    }
    let buffers = |count: u32| {
        let declare = |n| format!("@group(0) @binding({n}) var<storage, read_write> b{n}: u32;");
        let (all, stores): (String, String) = (0..count).map(|n| (declare(n), format!("b{n} = 1;"))).unzip();
        kernel(&with("apple-limits"), &format!("{all} @compute @workgroup_size(1) fn main() {{ {stores} }}"))
    };
    buffers(29).unwrap();
    assert_says(buffers(30), "has 30 buffers");
    assert!(limits(&with("amd-limits")).max_binding_bytes < 1 << 31);
}
