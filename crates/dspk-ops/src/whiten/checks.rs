//! Checks that fail with the [`Error`] variant of their name, unless their first argument is true.

use std::fmt::Display;

use dspk_core::{Error, Result};

pub(super) fn check_stored_data(is_valid: bool, name: &'static str, reason: impl Display) -> Result<()> {
    if is_valid { Ok(()) } else { Err(Error::InvalidStoredData { name, reason: reason.to_string() }) }
}

pub(super) fn check_sufficient_data(is_sufficient: bool, reason: impl Display) -> Result<()> {
    let operation = "whitening";
    if is_sufficient { Ok(()) } else { Err(Error::InsufficientData { operation, reason: reason.to_string() }) }
}

pub(super) fn check_supported(is_supported: bool, operation: impl Display, reason: impl Display) -> Result<()> {
    if is_supported { Ok(()) } else { Err(Error::new_unsupported(operation, reason)) }
}
