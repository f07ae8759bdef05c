use std::fmt;

/// The outcome for one matrix of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
#[non_exhaustive]
pub enum Status {
    /// The result is valid.
    Ok = 0,
    /// The input contains NaN or infinity.
    NotFinite = 1,
    /// The two triangles differ by more than rounding.
    NotSymmetric = 2,
    /// The input has a negative eigenvalue that rounding cannot explain.
    NotSemidefinite = 3,
    /// The iteration limit was reached.
    NotConverged = 4,
    /// The result does not fit the float type.
    Overflow = 5,
    /// The operation needs full rank and the input does not have it.
    Singular = 6,
    /// Two eigenvalues are too close to trade places accurately.
    Inseparable = 7,
}

impl Status {
    /// The status that a kernel wrote as `code`.
    pub fn from_code(code: u32) -> Self {
        match code {
            0 => Self::Ok,
            1 => Self::NotFinite,
            2 => Self::NotSymmetric,
            3 => Self::NotSemidefinite,
            5 => Self::Overflow,
            6 => Self::Singular,
            7 => Self::Inseparable,
            _ => Self::NotConverged,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ok => "was solved",
            Self::NotFinite => "contains NaN or infinity",
            Self::NotSymmetric => "is not symmetric",
            Self::NotSemidefinite => "is not positive semidefinite",
            Self::NotConverged => "did not converge",
            Self::Overflow => "has a result too large for its float type",
            Self::Singular => "is singular",
            Self::Inseparable => "has eigenvalues too close to reorder",
        })
    }
}
