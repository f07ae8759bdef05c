use faer::{Mat, linalg::solvers::DenseSolveCore};

use crate::banded::invert_banded;

/// A singular value below this fraction of the maximum is rounding error of an f32 matrix.
const RANK_TOLERANCE: f64 = 1e-5;

const TILE_WIDTH: usize = 16;

/// The pseudo-inverse of a row-major n × n whitening matrix, for the file that phy reads.
///
/// Columns are normalised before the rank is determined, so channels may differ in unit.
pub fn compute_pseudo_inverse(matrix: &[f32], n: usize) -> Vec<f32> {
    let get_entry = |row: usize, column: usize| f64::from(matrix[row * n + column]);
    let mut squares = vec![0.0; n];
    for row in matrix.chunks(n.max(1)) {
        squares.iter_mut().zip(row).for_each(|(sum, &weight)| *sum += f64::from(weight).powi(2));
    }
    let columns: Vec<_> = squares.into_iter().map(f64::sqrt).enumerate().filter(|&(_, norm)| norm > 0.0).collect();
    let rows: Vec<_> = (0..n).filter(|&row| (0..n).any(|column| get_entry(row, column) != 0.0)).collect();
    let mut balanced = Mat::zeros(rows.len(), columns.len());
    for (i, &row) in rows.iter().enumerate() {
        for (j, &(column, norm)) in
            columns.iter().enumerate().filter(|&(_, &(column, _))| get_entry(row, column) != 0.0)
        {
            balanced[(i, j)] = get_entry(row, column) / norm;
        }
    }
    let undo_balancing = |mut block: Mat<f64>| {
        for column in block.col_iter_mut() {
            column.iter_mut().zip(&columns).for_each(|(x, (_, norm))| *x /= norm);
        }
        block
    };

    let lu_inverse = (rows.len() == columns.len())
        .then(|| invert_banded(&balanced).unwrap_or_else(|| balanced.partial_piv_lu().inverse()));
    let inverse = match lu_inverse
        .filter(|inverse| compute_norm_bound(inverse) * compute_norm_bound(&balanced) * RANK_TOLERANCE < 1.0)
    {
        Some(inverse) => undo_balancing(inverse),
        None => {
            let svd = balanced.svd().expect("the SVD of a finite matrix converges");
            let values = svd.S().column_vector();
            let rank = values.iter().take_while(|&&value| value > RANK_TOLERANCE * values[0]).count();
            let scaled = Mat::from_fn(columns.len(), rank, |i, k| svd.V()[(i, k)] / values[k]);
            let inverse = undo_balancing(scaled * svd.U().get(.., ..rank).transpose());
            // Balancing changed the null space. Projecting it out gives the Moore–Penrose inverse.
            let null_basis = undo_balancing(svd.V().get(.., rank..).to_owned()).qr().compute_thin_Q();
            &inverse - &null_basis * (null_basis.transpose() * &inverse)
        }
    };
    let mut full_inverse = vec![0.0; n * n];
    // The inverse is in column-major order, so a few of its columns at a time stay in the cache.
    for (first_index, tile) in (0..).step_by(TILE_WIDTH).zip(rows.chunks(TILE_WIDTH)) {
        for (i, &(column, _)) in columns.iter().enumerate() {
            (first_index..).zip(tile).for_each(|(j, &row)| full_inverse[column * n + row] = inverse[(i, j)] as f32);
        }
    }
    full_inverse
}

/// An upper bound on the largest singular value. The Frobenius norm alone grows with n even for the identity.
fn compute_norm_bound(matrix: &Mat<f64>) -> f64 {
    let (mut row_sums, mut max_column_sum) = (vec![0.0; matrix.nrows()], 0.0);
    for column in matrix.col_iter() {
        row_sums.iter_mut().zip(column.iter()).for_each(|(sum, entry)| *sum += entry.abs());
        max_column_sum = column.norm_l1().max(max_column_sum);
    }
    let (frobenius, induced) = (matrix.norm_l2(), (row_sums.into_iter().fold(0.0, f64::max) * max_column_sum).sqrt());
    if frobenius.is_finite() { frobenius.min(induced) } else { frobenius }
}
