//! Vulkan and Metal, which have no megakernel.

use dwell_megakernel::{IoQueue, Megakernel, PipelineError};
use dwell_runtime::{Device, Engine};

#[test]
#[ignore = "needs Vulkan or Metal"]
fn a_megakernel_and_its_io_queue_are_refused() {
    let device = Device::open(Engine::PORTABLE, 0).unwrap();
    // SAFETY: neither starts.
    let errors = unsafe { [Megakernel::builder().start(&device).err(), IoQueue::builder().start(&device).err()] };
    for error in errors {
        assert!(matches!(&error, Some(PipelineError::Invalid(it)) if it.contains("cannot run on a")), "{error:?}");
    }
}
