//! Argument checks that return the matching [`Error`] variant. A `name` is formatted only on failure.

use std::fmt::Display;

use crate::error::{Error, Result};

/// Fails with [`Error::InvalidParameter`] unless `is_valid`.
pub fn check_parameter(is_valid: bool, name: impl Display, value: impl Display, expected: impl Display) -> Result<()> {
    if is_valid { Ok(()) } else { Err(Error::new_invalid_parameter(name, value, expected)) }
}

/// Fails with [`Error::InvalidParameter`] unless `value` is from `min` to `max`, inclusive.
pub fn check_range<T: PartialOrd + Display>(name: impl Display, value: T, min: T, max: T) -> Result<()> {
    check_parameter(min <= value && value <= max, name, &value, format_args!("from {min} to {max}"))
}

/// Fails with [`Error::InvalidParameter`] unless `value` is finite and positive.
pub fn check_positive(name: impl Display, value: f64) -> Result<()> {
    check_parameter(value.is_finite() && value > 0.0, name, value, "positive and finite")
}

/// Fails with [`Error::InvalidParameter`] unless `value` is finite and at least 0.
pub fn check_non_negative(name: impl Display, value: f64) -> Result<()> {
    check_parameter(value.is_finite() && value >= 0.0, name, value, "finite and at least 0")
}

/// Fails with [`Error::LengthMismatch`] unless `actual` equals `expected`.
pub fn check_length(name: impl Display, expected: usize, actual: usize) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(Error::LengthMismatch { name: name.to_string(), expected, actual }) }
}

/// Fails with [`Error::ShapeMismatch`] unless `actual` equals `expected`.
pub fn check_shape(name: impl Display, expected: &[usize], actual: &[usize]) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(Error::new_shape_mismatch(name, format_args!("{expected:?}"), actual)) }
}

/// Fails with [`Error::LimitExceeded`] if `actual` is over `limit`.
pub fn check_limit(name: impl Display, actual: usize, limit: usize) -> Result<()> {
    if actual <= limit {
        return Ok(());
    }
    Err(Error::LimitExceeded { name: name.to_string(), actual: actual as u64, limit: limit as u64 })
}

/// Fails with [`Error::IndexOutOfRange`] unless `index` is less than `len`.
pub fn check_index(name: impl Display, index: usize, len: usize) -> Result<()> {
    if index < len {
        return Ok(());
    }
    Err(Error::IndexOutOfRange { name: name.to_string(), index: index as u64, len: len as u64 })
}

/// Fails with [`Error::NonFinite`] unless all `values` are finite.
pub fn check_finite<T: Into<f64>>(name: impl Display, values: impl IntoIterator<Item = T>) -> Result<()> {
    let is_finite = values.into_iter().all(|value| value.into().is_finite());
    if is_finite { Ok(()) } else { Err(Error::NonFinite { name: name.to_string() }) }
}
