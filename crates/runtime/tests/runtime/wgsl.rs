//! What needs no Vulkan or Metal device: the options, the translation to Metal, and a machine without either.

use dwell_runtime::internal::translate_to_metal;
use dwell_runtime::{Device, Engine, Error, Fabric, PortableOptions};

#[test]
fn options_parse_in_any_order_and_an_unknown_one_is_an_error() {
    let parse = |text: &str| text.parse::<PortableOptions>();
    assert_eq!(parse("").unwrap(), PortableOptions::default());
    assert_eq!(parse("amd-limits, bounds-checks").unwrap(), parse("bounds-checks,amd-limits").unwrap());
    assert_ne!(parse("no-subgroups").unwrap(), parse("no-matrices").unwrap());
    assert!(parse("no-subgroups,fast").unwrap_err().to_string().contains("no option \"fast\"\nhelp: "));
}

#[test]
fn each_kernel_translates_to_metal_unless_it_uses_what_metal_lacks() {
    let kernels = translate_to_metal("kernels.wgsl", crate::rig::WGSL).unwrap();
    assert_eq!(kernels.iter().filter(|text| text.contains("kernel void")).count(), 3);
    let doubles =
        "@group(0) @binding(0) var<storage, read_write> out: f64; @compute @workgroup_size(1) fn f() { out *= 2; }";
    assert!(matches!(translate_to_metal("doubles.wgsl", doubles), Err(Error::Compile { .. })));
}

#[test]
fn the_other_systems_api_lists_nothing_and_says_which_to_use() {
    let (other, fabric) =
        (if Engine::PORTABLE == Engine::Metal { Engine::Vulkan } else { Engine::Metal }, Fabric::resolve());
    assert_eq!(fabric.as_ref().unwrap().portable_gpus(other).unwrap(), []);
    let error = Device::open(other, 0).unwrap_err();
    assert!(matches!(error, Error::NoDevice { count: 0, .. }) && error.to_string().contains(", so use "), "{error}");
    assert!(matches!(fabric.unwrap().portable_gpus(Engine::Gpu), Err(Error::Invalid(_))));
    assert!(matches!(Device::cpu(1).unwrap().load_wgsl("a.wgsl", ""), Err(Error::WrongDevice { .. })));
}
