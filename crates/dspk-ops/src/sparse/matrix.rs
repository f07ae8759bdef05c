use std::{cmp::Ordering, fmt::Display, sync::Arc};

use dspk_core::{
    Error, MAX_ELEMENTS, Real, Result, SparseError,
    checks::{check_length, check_limit},
};
use rayon::prelude::*;
use sprs::{CsMat, CsMatViewI, SpIndex, TriMatI};

use super::{
    csr::{HostPattern, assemble_csr},
    host_vectors::{collect_parallel, find_invalid, reserve_vector},
};
use crate::eigen::Triangle;

/// The maximum row count of a sparse matrix.
pub const MAX_ROWS: usize = 100_000_000;

/// The maximum |a_ij − a_ji|, in units of ε √(a_ii a_jj). It allows for assembly in different summation orders.
pub(super) const SYMMETRY_TOLERANCE: f64 = 256.0;

/// Any integer type, as a row, a column or a row pointer.
pub trait Index: TryInto<usize> + Copy + Display + Sync {}
impl<I: TryInto<usize> + Copy + Display + Sync> Index for I {}

/// A validated sparse symmetric matrix on the host.
///
/// It is stored as canonical CSR: both triangles and the full diagonal, with sorted rows, summed duplicates and
/// finite values. The constructors read only the entries that their `triangle` selects.
#[derive(Clone, Debug, PartialEq)]
pub struct SymmetricMatrix<F> {
    pub(super) pattern: Arc<HostPattern>,
    values: Vec<F>,
}

impl<F: Real> SymmetricMatrix<F> {
    /// From CSR arrays, whose rows may be unsorted and contain duplicates.
    pub fn from_csr<P: Index, I: Index>(
        shape: (usize, usize), row_pointers: &[P], columns: &[I], values: &[F], triangle: Triangle,
    ) -> Result<Self> {
        let row_count = validate_sizes(shape, columns.len(), values.len())?;
        let row_offsets = convert_row_pointers(row_pointers, row_count, columns.len())?;
        let narrowed = columns.par_iter().map(|&column| convert_index(column, row_count).unwrap_or(u32::MAX));
        let pattern = HostPattern { row_offsets, columns: collect_parallel(narrowed) };
        if columns.len() < row_count {
            let has_diagonal = |&row: &usize| pattern.get_columns(row).contains(&(row as u32));
            return Err(SparseError::MissingDiagonal { row: (0..row_count).take_while(has_diagonal).count() }.into());
        }
        if let Some(entry) = find_invalid(&pattern.columns, |column| column == u32::MAX) {
            return Err(new_range_error(entry, pattern.get_coordinates(entry).0, columns[entry], row_count));
        }
        if triangle == Triangle::Both && pattern.is_canonical() {
            return Self::from_canonical(pattern, collect_parallel(values.par_iter().copied()));
        }
        Self::from_entries(row_count, iterate_triplets(&pattern, values).map(Ok), triangle)
    }

    /// From the row, column and value of each entry, in any order.
    pub fn from_triplets<I: Index>(
        shape: (usize, usize), rows: &[I], columns: &[I], values: &[F], triangle: Triangle,
    ) -> Result<Self> {
        let row_count = validate_sizes(shape, columns.len(), values.len())?;
        check_length("row indices, one per value", values.len(), rows.len())?;
        let convert_entry = |entry: usize| match [rows, columns].map(|axis| convert_index(axis[entry], row_count)) {
            [Some(row), Some(column)] => Ok((row, column, values[entry])),
            _ => Err(new_range_error(entry, rows[entry], columns[entry], row_count)),
        };
        Self::from_entries(row_count, (0..values.len()).map(convert_entry), triangle)
    }

    /// From a CSR or CSC matrix of `sprs`.
    pub fn from_sprs<I: SpIndex + Index, P: SpIndex + Index>(
        matrix: CsMatViewI<'_, F, I, P>, triangle: Triangle,
    ) -> Result<Self> {
        if matrix.is_csr() {
            return Self::from_csr(matrix.shape(), &matrix.proper_indptr(), matrix.indices(), matrix.data(), triangle);
        }
        let (rows, columns): (Vec<I>, Vec<I>) = matrix.iter().map(|(_, coordinates)| coordinates).unzip();
        Self::from_triplets(matrix.shape(), &rows, &columns, matrix.data(), triangle)
    }

    /// From `sprs` triplets, which `dspk_io::mtx::read` returns.
    pub fn from_sprs_triplets<I: SpIndex + Index>(matrix: &TriMatI<F, I>, triangle: Triangle) -> Result<Self> {
        Self::from_triplets(matrix.shape(), matrix.row_inds(), matrix.col_inds(), matrix.data(), triangle)
    }

    /// The full matrix as `sprs` CSR.
    pub fn to_sprs(&self) -> CsMat<F> {
        let widen = |indices: &[u32]| indices.iter().map(|&index| index as usize).collect();
        let row_count = self.pattern.get_row_count();
        CsMat::new((row_count, row_count), widen(self.starts()), widen(self.columns()), self.values.clone())
    }

    /// The same matrix in another precision. A value that overflows is an error.
    pub fn cast<G: Real>(&self) -> Result<SymmetricMatrix<G>> {
        let values: Vec<_> = self.values.iter().map(|&value| G::from_f64(value.into())).collect();
        check_entries_finite(&self.pattern, &values)?;
        Ok(SymmetricMatrix { pattern: self.pattern.clone(), values })
    }

    /// The number of rows, and of columns.
    pub fn get_row_count(&self) -> usize {
        self.pattern.get_row_count()
    }

    /// The row pointers: the offset of each row in [`columns`](Self::columns), followed by the entry count.
    pub fn starts(&self) -> &[u32] {
        &self.pattern.row_offsets
    }

    /// The column of each entry.
    pub fn columns(&self) -> &[u32] {
        &self.pattern.columns
    }

    /// The value of each entry.
    pub fn values(&self) -> &[F] {
        &self.values
    }

    fn from_entries(
        row_count: usize, input_entries: impl Iterator<Item = Result<(u32, u32, F)>>, triangle: Triangle,
    ) -> Result<Self> {
        let mut entries = Vec::new();
        for entry in input_entries {
            let (row, column, value) = entry?;
            if triangle == Triangle::Both || row == column {
                entries.push((row, column, value));
            } else if (row > column) == (triangle == Triangle::Lower) {
                entries.extend([(row, column, value), (column, row, value)]);
            }
        }
        check_limit("the symmetrised entry count", entries.len(), MAX_ELEMENTS)?;
        if entries.len() < row_count {
            // Allocates nothing per row, because `row_count` can be far larger than the input.
            let mut diagonal: Vec<_> = entries.iter().filter(|entry| entry.0 == entry.1).map(|entry| entry.0).collect();
            diagonal.sort_unstable();
            diagonal.dedup();
            let row = diagonal.into_iter().zip(0..).take_while(|(row, expected)| row == expected).count();
            return Err(SparseError::MissingDiagonal { row }.into());
        }
        let (pattern, values) = assemble_csr(row_count, &entries);
        Self::from_canonical(pattern, values)
    }

    /// Validates the values, and adds the transpose of each explicit zero that has none.
    fn from_canonical(pattern: HostPattern, values: Vec<F>) -> Result<Self> {
        check_entries_finite(&pattern, &values)?;
        if let Some(row) = pattern.iterate_rows_parallel().find_first(|&row| pattern.find_entry(row, row).is_none()) {
            return Err(SparseError::MissingDiagonal { row }.into());
        }
        if 2 * count_symmetric_pairs(&pattern, &values, Ordering::Greater)? + pattern.get_row_count() == values.len() {
            return Ok(Self { pattern: Arc::new(pattern), values });
        }
        count_symmetric_pairs(&pattern, &values, Ordering::Less)?;
        let entries = iterate_triplets(&pattern, &values).flat_map(|entry| [entry, (entry.1, entry.0, F::zero())]);
        Self::from_entries(pattern.get_row_count(), entries.map(Ok), Triangle::Both)
    }
}

/// Among the entries whose column compares to their row as `column_order`, counts those with a stored transpose.
/// Fails if one differs from its transpose, which is 0 unless it is stored.
fn count_symmetric_pairs<F: Real>(pattern: &HostPattern, values: &[F], column_order: Ordering) -> Result<usize> {
    let find_value = |row, column| pattern.find_entry(row, column).map(|entry| values[entry].into());
    let compute_root = |row| find_value(row, row).map_or(0.0, |a_ii: f64| a_ii.abs().sqrt());
    let tolerance = SYMMETRY_TOLERANCE * F::epsilon().into();
    let count_in_row = |row: usize| {
        let mut entries = pattern.iterate_entries(row).filter(|entry| entry.1.cmp(&row) == column_order);
        entries.try_fold(0, |pair_count, (entry, column)| {
            let transpose = find_value(column, row);
            let (a_ij, a_ji) = (values[entry].into(), transpose.unwrap_or(0.0));
            let is_close = a_ij == a_ji || (a_ij - a_ji).abs() <= tolerance * compute_root(row) * compute_root(column);
            is_close.then_some(pair_count + usize::from(transpose.is_some())).ok_or(entry)
        })
    };
    let pair_count = pattern.iterate_rows_parallel().map(count_in_row).reduce(|| Ok(0), |a, b| Ok(a? + b?));
    pair_count.map_err(|entry| {
        let (row, column) = pattern.get_coordinates(entry);
        SparseError::Asymmetric { row, column, value: values[entry].into(), transpose: find_value(column, row) }.into()
    })
}

fn iterate_triplets<F: Copy>(pattern: &HostPattern, values: &[F]) -> impl Iterator<Item = (u32, u32, F)> {
    (0..pattern.get_row_count()).flat_map(move |row| {
        pattern.iterate_entries(row).map(move |(entry, column)| (row as u32, column as u32, values[entry]))
    })
}

/// `index`, if it is in `0..len`.
fn convert_index(index: impl Index, len: usize) -> Option<u32> {
    index.try_into().ok().filter(|&index| index < len).map(|index| index as u32)
}

/// Returns the row count.
fn validate_sizes((row_count, column_count): (usize, usize), index_count: usize, value_count: usize) -> Result<usize> {
    if row_count != column_count {
        return Err(SparseError::NotSquare { row_count, column_count }.into());
    }
    check_limit("the row count", row_count, MAX_ROWS)?;
    check_length("column indices, one per value", value_count, index_count)?;
    check_limit("the entry count", value_count, MAX_ELEMENTS)?;
    Ok(row_count)
}

/// Converts each pointer once, so that the validated offsets are the ones that are used.
fn convert_row_pointers<P: Index>(row_pointers: &[P], row_count: usize, entry_count: usize) -> Result<Vec<u32>> {
    check_length("row pointers", row_count + 1, row_pointers.len())?;
    let (mut row_offsets, mut previous) = (reserve_vector(row_count + 1), 0);
    for (index, &pointer) in row_pointers.iter().enumerate() {
        let min = if index == row_count { entry_count as u32 } else { previous };
        let max = if index == 0 { 0 } else { entry_count };
        let Some(offset) = convert_index(pointer, max + 1).filter(|&offset| offset >= min) else {
            return Err(SparseError::InvalidRowPointer { index, value: pointer.to_string(), entry_count }.into());
        };
        row_offsets.push(offset);
        previous = offset;
    }
    Ok(row_offsets)
}

fn check_entries_finite<F: Real>(pattern: &HostPattern, values: &[F]) -> Result<()> {
    match find_invalid(values, |value| !value.is_finite()).map(|entry| pattern.get_coordinates(entry)) {
        Some((row, column)) => Err(SparseError::NonFiniteEntry { matrix: None, row, column }.into()),
        None => Ok(()),
    }
}

fn new_range_error(entry: usize, row: impl Display, column: impl Display, row_count: usize) -> Error {
    SparseError::EntryOutOfRange { entry, row: row.to_string(), column: column.to_string(), row_count }.into()
}
