//! The runtime's behaviour. Each conformance test is one body, run as `cpu::NAME`, `gpu::NAME` and `portable::NAME`.
//!
//! Ignored tests go by filter: `gpu::` needs a CUDA card, `portable::` a Vulkan or Metal device, and `nvrtc::` only
//! NVRTC. `::huge` commits 9 GiB.

mod allocations;
mod banks;
mod batches;
mod buffers;
mod cuda;
mod host;
mod launches;
mod nvrtc;
mod rig;
mod waits;
mod wgsl;

macro_rules! conformance {
    ($($(#[$on_cpu:meta])* $module:ident::$test:ident,)*) => {
        mod cpu {
            $(#[test] $(#[$on_cpu])* fn $test() {
                crate::$module::$test(&crate::rig::Rig::cpu(3));
            })*
        }
        mod gpu {
            $(#[test] #[ignore = "needs a GPU"] fn $test() {
                crate::$module::$test(&crate::rig::Rig::gpu());
            })*
        }
        mod portable {
            mod own;

            $(#[test] #[ignore = "needs Vulkan or Metal"] fn $test() {
                crate::$module::$test(&crate::rig::Rig::portable());
            })*
        }
    };
}

conformance! {
    batches::a_chain_of_dependent_kernels_replays,
    batches::batches_nest_and_outlive_their_parts,
    batches::a_dependency_waits_for_every_earlier_command,
    batches::an_empty_batch_completes,
    batches::a_batch_takes_commands_from_its_own_device_only,
    batches::nesting_cannot_pass_a_million_commands,
    batches::a_profile_has_one_span_for_each_command,
    buffers::new_buffers_are_zeroed_and_aligned,
    buffers::reads_and_writes_stay_in_range,
    buffers::an_absurd_allocation_is_an_error,
    buffers::concurrent_copies_are_never_torn,
    buffers::fills_and_copies_touch_exactly_their_ranges,
    buffers::a_split_buffer_is_one_run_of_bytes,
    buffers::empty_out_of_range_and_overlapping_transfers_are_errors,
    buffers::a_shared_buffer_is_one_allocation_for_both_devices,
    #[ignore = "commits 9 GiB of memory"]
    buffers::huge_fills_and_copies_pass_four_gib,
    launches::every_block_runs_once_with_its_arguments,
    launches::a_command_keeps_its_buffers_until_it_retires,
    launches::a_kernel_reads_and_writes_ranges_of_one_buffer,
    launches::bad_launches_are_errors,
    launches::any_thread_may_use_a_queue,
    launches::a_queue_describes_itself,
    waits::a_completion_is_pending_until_its_work_ends,
    waits::a_wait_orders_two_queues,
    waits::a_wait_inside_a_batch_holds_back_what_follows,
    waits::this_device_waits_for_the_cpu,
    waits::the_cpu_waits_for_this_device,
    waits::a_held_queue_does_not_hold_up_another,
    waits::a_kept_completion_stays_complete,
    waits::two_devices_take_turns_without_the_host,
}
