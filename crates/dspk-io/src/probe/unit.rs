use std::str::FromStr;

use crate::ParseResult;

/// Converts the name of a unit to its length in µm.
pub(super) type UnitParser = fn(&str) -> ParseResult<f64>;

/// The unit of the positions in a probe file. It parses from `um`, `mm` or `m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum PositionUnit {
    Micrometre,
    Millimetre,
    Metre,
}

impl PositionUnit {
    pub(super) fn to_micrometres(self) -> f64 {
        match self {
            Self::Micrometre => 1.0,
            Self::Millimetre => 1e3,
            Self::Metre => 1e6,
        }
    }
}

impl FromStr for PositionUnit {
    type Err = String;

    fn from_str(unit: &str) -> Result<Self, String> {
        match unit.trim().to_lowercase().as_str() {
            "" | "um" | "µm" | "μm" | "micron" | "microns" => Ok(Self::Micrometre),
            name if name.starts_with("micromet") => Ok(Self::Micrometre),
            name if name.contains(char::REPLACEMENT_CHARACTER) => {
                Err("its unit is not UTF-8 text: save it as CSV in UTF-8, or write um".into())
            }
            "mm" => Ok(Self::Millimetre),
            "m" => Ok(Self::Metre),
            _ => Err(format!("positions are in {unit:?}, and only um, mm and m are supported")),
        }
    }
}
