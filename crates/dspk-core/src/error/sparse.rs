/// The defect of a sparse matrix or system. Indices are counted from 0, in the caller's numbering.
///
/// `matrix` is the index in a batch. `String` fields are indices of the caller's integer type.
#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages define the fields")]
pub enum SparseError {
    /// The shape is not square.
    #[error("the matrix is {row_count} × {column_count}, not square")]
    NotSquare { row_count: usize, column_count: usize },
    /// The CSR row pointers are malformed.
    #[error("row pointer {index} is {value}, but the row pointers must ascend from 0 to the entry count {entry_count}")]
    InvalidRowPointer { index: usize, value: String, entry_count: usize },
    /// The row or column index of an entry is out of range.
    #[error("entry {entry}, at row {row} and column {column}, is outside the {row_count} × {row_count} matrix")]
    EntryOutOfRange { entry: usize, row: String, column: String, row_count: usize },
    /// A diagonal entry is not stored.
    #[error("row {row} (counted from 0) has no diagonal entry")]
    MissingDiagonal { row: usize },
    /// An entry is NaN or infinite. `matrix` is `None` on the host.
    #[error("the value at row {row}, column {column} (counted from 0){} is NaN or infinite", format_matrix(*.matrix))]
    NonFiniteEntry { matrix: Option<usize>, row: usize, column: usize },
    /// An entry on the host differs from its transpose, which is `None` if it is not stored.
    #[error(
        "the matrix is not symmetric: ({row}, {column}) is {value:?} and ({column}, {row}) is {:?}, counted from 0{}",
        .transpose.unwrap_or(0.0),
        if .transpose.is_none() { ". If only one triangle is stored, specify which" } else { "" }
    )]
    Asymmetric { row: usize, column: usize, value: f64, transpose: Option<f64> },
    /// An entry on the device differs from its transpose.
    #[error("matrix {matrix} is not symmetric: ({row}, {column}) differs from ({column}, {row}), counted from 0")]
    AsymmetricValues { matrix: usize, row: usize, column: usize },
    /// A matrix has a different pattern from its analysis.
    #[error("matrix {matrix} does not have the pattern that was analysed")]
    PatternMismatch { matrix: usize },
    /// A matrix and its preconditioner do not have the same analysis.
    #[error("the matrix and the factor come from different analyses")]
    AnalysisMismatch,
    /// A pivot is not finite. `matrix` is `None` for a single matrix.
    #[error("the factor overflows in row {row} (counted from 0){}", format_matrix(*.matrix))]
    FactorOverflow { matrix: Option<usize>, row: usize },
    /// A right-hand side or an initial guess, identified by `name`, contains NaN or infinity.
    #[error("row {row} of {name} {vector} (counted from 0) is NaN or infinite")]
    NonFiniteVector { name: &'static str, vector: usize, row: usize },
}

/// The suffix that names a `matrix` of a batch in a message.
pub(super) fn format_matrix(matrix: Option<usize>) -> String {
    matrix.map(|matrix| format!(" of matrix {matrix}")).unwrap_or_default()
}
