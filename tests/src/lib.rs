//! Generators and oracles for the conformance suite and the benchmarks.
//!
//! Everything here is f64 on the host, and shares no code with the product.

pub mod error_metrics;
pub mod events;
pub mod matrices;
pub mod schur;
pub mod signals;
pub mod sparse;

/// Runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/linear-algebra.md")]
#[doc = include_str!("../../docs/files.md")]
#[doc = include_str!("../../docs/rust.md")]
#[doc = include_str!("../../docs/schur.md")]
#[doc = include_str!("../../docs/sparse.md")]
#[doc = include_str!("../../docs/signals.md")]
#[doc = include_str!("../../docs/spikes.md")]
#[doc = include_str!("../../docs/whitening.md")]
struct Manual;
