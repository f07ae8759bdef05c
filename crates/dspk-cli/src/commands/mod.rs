//! One module for each subcommand, and the modules that they share.

pub mod apply;
mod common;
pub mod demo;
pub mod detect;
pub mod devices;
pub mod eigh;
mod fit_options;
mod fitting;
pub mod ic0;
pub mod info;
pub mod schur;
pub mod solve;
pub mod whiten;
mod whitened_file;
pub mod zca;
