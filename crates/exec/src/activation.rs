//! The kernels' names for a circuit's activations.

use dwell_circuit::internal::Activation;
use dwell_kernels::Activation as Kernel;

pub(crate) fn activation_kernel(activation: Activation) -> Kernel {
    match activation {
        Activation::Silu => Kernel::Silu,
        Activation::Gelu => Kernel::Gelu,
        Activation::GeluErf => Kernel::GeluErf,
        Activation::Sigmoid => Kernel::Sigmoid,
        Activation::SquaredRelu => Kernel::SquaredRelu,
        Activation::SignedRoot => Kernel::SignedRoot,
        Activation::SqrtSoftplus => Kernel::SqrtSoftplus,
        Activation::SoftCap(cap) => Kernel::SoftCap(cap),
    }
}
