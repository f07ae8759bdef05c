//! The foundation of every dspk operation: a [`Device`], typed [`Buffer`]s on it, the
//! [`LaunchGeometry`] of its kernels, cancellation, and one [`Error`] type.

#[cfg(feature = "ndarray")]
mod array;
mod backend;
mod buffer;
mod cancellation;
mod capabilities;
pub mod checks;
mod config;
mod copy;
mod device;
mod discovery;
mod element;
mod error;
mod host_view;
mod launch;
mod memory;
mod panic_monitor;
mod runtime;
mod staging;
mod status;
mod stream;

pub use buffer::{Buffer, MAX_ELEMENTS};
pub use cancellation::CancellationToken;
pub use capabilities::Capabilities;
pub use copy::copy_parallel;
pub use cubecl::ir::ElemType;
pub use device::Device;
pub use element::{Element, Real};
pub use error::{Error, FileError, Result, SparseError};
pub use host_view::HostView;
pub use launch::{LaunchGeometry, WorkMapping};
pub use memory::allocate_zeroed;
pub use runtime::Runtime;
pub use status::Status;
