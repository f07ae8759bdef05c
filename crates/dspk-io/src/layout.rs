//! The sample type and the dimensions of a recording.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// The type of each stored sample. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum SampleType {
    Int16,
    Uint16,
    Int32,
    Float32,
    Float64,
}

impl SampleType {
    /// Every sample type.
    pub const ALL: [Self; 5] = [Self::Int16, Self::Uint16, Self::Int32, Self::Float32, Self::Float64];

    /// The size of one sample.
    pub fn get_byte_count(self) -> usize {
        match self {
            Self::Int16 | Self::Uint16 => 2,
            Self::Int32 | Self::Float32 => 4,
            Self::Float64 => 8,
        }
    }

    /// Whether it is `Float32` or `Float64`.
    pub fn is_float(self) -> bool {
        matches!(self, Self::Float32 | Self::Float64)
    }

    /// Whether it is `Int16` or `Uint16`.
    pub fn is_16_bit(self) -> bool {
        self.get_byte_count() == 2
    }

    /// Whether rounding to f32 loses precision on a large offset.
    pub fn exceeds_f32(self) -> bool {
        matches!(self, Self::Int32 | Self::Float64)
    }

    /// Whether a plan for this type also accepts `other`. Both float types store values in the same unit.
    pub fn accepts(self, other: Self) -> bool {
        self == other || (self.is_float() && other.is_float())
    }
}

/// NumPy's name of the type.
impl fmt::Display for SampleType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Parses NumPy's name of the type, in any letter case.
impl FromStr for SampleType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let sample_type = Self::ALL.into_iter().find(|candidate| candidate.to_string().eq_ignore_ascii_case(name));
        sample_type.ok_or_else(|| format!("expected int16, uint16, int32, float32 or float64 samples, got {name}"))
    }
}

/// The dimensions of a recording: `samples` rows of `channels` values, one row for each time step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The type of each sample.
    pub sample_type: SampleType,
    /// The number of channels in each row, including sync and auxiliary channels.
    pub channels: usize,
    /// The number of rows.
    pub samples: u64,
    /// In Hz.
    pub sample_rate: f64,
}

impl Layout {
    /// The size of one row.
    pub fn get_row_bytes(&self) -> usize {
        self.channels * self.sample_type.get_byte_count()
    }
}
