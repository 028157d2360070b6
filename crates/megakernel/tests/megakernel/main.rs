//! The megakernel's behaviour. Each conformance test is one body, run as `cpu::NAME` and as `gpu::NAME`.
//!
//! Ignored tests go by filter: `gpu::` needs a card, `portable::` a Vulkan or Metal device, and `nvrtc::` needs only NVRTC.

mod builtins;
mod cuda;
mod handlers;
mod io;
mod launcher;
mod portable;
mod readback;
mod rig;
mod ring;

macro_rules! conformance {
    ($($module:ident::$test:ident,)*) => {
        mod cpu {
            $(#[test] fn $test() {
                crate::$module::$test(&crate::rig::Rig::cpu());
            })*
        }
        mod gpu {
            $(#[test] #[ignore = "needs a GPU"] fn $test() {
                crate::$module::$test(&crate::rig::Rig::gpu());
            })*
        }
    };
}

conformance! {
    builtins::words_are_loaded_stored_added_and_swapped,
    builtins::a_copy_moves_exactly_its_range,
    builtins::a_bad_place_faults_its_slot_and_writes_nothing,
    builtins::a_fence_orders_slots_whatever_their_priorities,
    builtins::nothing_runs_after_a_shutdown,
    builtins::log_records_are_formatted_and_overflow_is_counted,
    handlers::a_handler_gets_every_argument_and_gives_every_result,
    handlers::a_handler_faults_its_slot_only,
    handlers::a_barrier_shows_each_block_what_the_others_wrote,
    handlers::a_missed_deadline_names_its_stage,
    handlers::a_grid_fault_releases_the_blocks_that_wait,
    handlers::copies_and_handlers_see_each_other_while_the_kernel_stays,
    handlers::bad_settings_and_requests_are_errors,
    io::files_are_read_and_written,
    io::bad_requests_get_error_numbers,
    io::a_slot_shows_that_it_waits_for_a_service,
    io::a_late_reply_faults_its_slot_and_reaches_no_other,
    io::an_ordinary_kernel_uses_the_queue,
    readback::a_readback_shows_the_buffers_as_laid_out,
    launcher::an_idle_kernel_leaves_and_comes_back,
    launcher::work_published_as_it_leaves_is_done_with_nobody_waiting,
    launcher::leave_finishes_the_work_and_frees_the_device,
    launcher::bounded_launches_lose_nothing,
    launcher::allocations_and_frees_do_not_wait_for_it,
    launcher::drop_stops_it,
    ring::slots_from_four_threads_are_each_done_once,
    ring::a_full_ring_pushes_back,
    ring::an_unknown_opcode_faults_its_slot_only,
    ring::high_priority_goes_first_and_low_is_not_starved,
    ring::masks_and_quotas_bind_their_tenant_only,
    ring::a_cancelled_slot_never_runs,
    ring::a_running_handler_can_see_that_it_is_cancelled,
    ring::a_round_trip_allocates_nothing,
}
