//! Detection and handling of invalid samples: flat runs, saturation and offset steps.

pub mod bridge;
pub mod causal;
pub mod classify;
pub mod criteria;
pub mod output;
pub mod scan;
