//! The kernel launcher, which contains the only `unsafe` kernel call.

/// `launch!(device, geometry, kernel(arguments))` queues a `#[cube(launch, launch_unchecked)]` kernel.
///
/// The caller guarantees that the kernel's indices are within its buffers, and states why in an `In bounds:`
/// comment. On a device [with bounds checks](dspk_core::Device::with_bounds_checks) they are checked too.
macro_rules! launch {
    ($device:expr, $geometry:expr, $kernel:ident($($argument:expr),+ $(,)?)) => {{
        let (device, geometry): (&dspk_core::Device, &dspk_core::LaunchGeometry) = (&$device, &$geometry);
        let (client, cube_count, cube_dim) = (device.client(), geometry.cube_count.clone(), geometry.cube_dim);
        let launch = if device.has_bounds_checks() { $kernel::launch } else { $kernel::launch_unchecked };
        // SAFETY: the caller's guarantee.
        unsafe { launch(client, cube_count, cube_dim, $($argument),+) }
    }};
}
pub(crate) use launch;
