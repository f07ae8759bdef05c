//! Predicates that select the tests that a device can run.

use dspk_ops::Device;

pub fn is_cpu(device: &Device) -> bool {
    device.capabilities().cpu_core_count.is_some()
}

pub fn is_gpu(device: &Device) -> bool {
    !is_cpu(device)
}

pub fn has_full_planes(device: &Device) -> bool {
    device.capabilities().plane_size == 32
}

/// Whether the device can run long loops. Software Vulkan cannot.
pub fn supports_long_loops(device: &Device) -> bool {
    device.capabilities().max_loop_iterations == usize::MAX
}
