//! The layout of a criteria table, which has a column for each channel.

/// `f32::MAX` disables the criterion in rows [`MIN_FLAT_LEN`] and [`STEP_THRESHOLD`].
pub const CRITERIA_ROWS: usize = 4;
/// A run of at least this many equal samples is flat.
pub const MIN_FLAT_LEN: usize = 0;
/// A larger difference between consecutive samples is not noise.
pub const STEP_THRESHOLD: usize = 1;
/// A sample at or beyond these is saturated.
pub const LOWER_LIMIT: usize = 2;
pub const UPPER_LIMIT: usize = 3;

/// A step exceeds this multiple of the sum of the two adjacent differences, which a band-limited signal cannot.
pub const STEP_ISOLATION: f32 = 2.0;
