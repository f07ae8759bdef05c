//! The `#[cube]` kernels of dspk. `dspk-ops` checks their arguments and launches them.
//!
//! Maths that several schedules share is written on `Vector`s. A GPU unit uses it with one lane;
//! a CPU core puts a different matrix in each lane.

// `#[cube]` generates undocumented items, and cannot take iterators or bundles of buffers.
#![allow(missing_docs, unused_assignments, clippy::needless_range_loop, clippy::too_many_arguments)]
// In a kernel `&&` evaluates both sides, and integers lack most of their methods.
#![allow(clippy::collapsible_if, clippy::manual_is_multiple_of)]

pub mod components;
pub mod dense;
pub mod eigen;
pub mod events;
pub mod invalid;
pub mod schur;
pub mod signal;
pub mod sparse;
