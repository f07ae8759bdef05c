//! Code that only some runtimes need.

pub mod kernel_cache;
#[cfg(all(feature = "wgpu", target_os = "linux"))]
pub mod wayland;
#[cfg(feature = "wgpu")]
pub mod wgpu_queue;
#[cfg(feature = "wgpu")]
pub mod wgpu_upload;
