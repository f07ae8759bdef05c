//! The inverse of a matrix that some order of its rows and columns makes banded, as a local whitening matrix is.

use faer::{Col, Mat, linalg::solvers::DenseSolveCore};
use sprs::{TriMat, linalg::reverse_cuthill_mckee};

/// Smaller blocks would make the products inefficient.
const MIN_BLOCK_ORDER: usize = 32;

/// With fewer blocks a dense inverse is as fast.
const MIN_BLOCK_COUNT: usize = 8;

/// The relative residual up to which pivoting within the blocks alone was enough.
const MAX_RESIDUAL: f64 = 1e-9;

/// The inverse of a square `matrix` in O(n² × bandwidth), or `None` if it is not banded or needs a dense method.
pub(crate) fn invert_banded(matrix: &Mat<f64>) -> Option<Mat<f64>> {
    let n = matrix.nrows();
    let (order, bandwidth) = find_banded_order(matrix)?;
    let block_order = bandwidth.max(MIN_BLOCK_ORDER);
    let block_count = Some(n.div_ceil(block_order)).filter(|&count| count >= MIN_BLOCK_COUNT)?;
    let blocks: Vec<_> = order.chunks(block_order).collect();
    let get_block = |row: usize, column: usize| {
        Mat::from_fn(blocks[row].len(), blocks[column].len(), |i, j| matrix[(blocks[row][i], blocks[column][j])])
    };

    // Block tridiagonal elimination of [matrix | identity], where only the rows of the right-hand side are reordered.
    let (mut pivot_inverses, mut solution) = (Vec::<Mat<f64>>::new(), Vec::<Mat<f64>>::new());
    for (index, rows) in blocks.iter().enumerate() {
        let (mut pivot, mut rhs) = (get_block(index, index), Mat::zeros(rows.len(), n));
        if let Some(previous) = index.checked_sub(1) {
            let multiplier = get_block(index, previous) * &pivot_inverses[previous];
            pivot -= &multiplier * get_block(previous, index);
            rhs = -multiplier * &solution[previous];
        }
        rows.iter().enumerate().for_each(|(row, &column)| rhs[(row, column)] += 1.0);
        pivot_inverses.push(pivot.partial_piv_lu().inverse());
        solution.push(rhs);
    }
    let mut inverse = Mat::zeros(n, n);
    for index in (0..block_count).rev() {
        if let Some(next) = solution.split_off(index + 1).pop() {
            solution[index] -= get_block(index, index + 1) * next;
        }
        solution[index] = &pivot_inverses[index] * &solution[index];
        for column in 0..n {
            blocks[index]
                .iter()
                .enumerate()
                .for_each(|(i, &row)| inverse[(row, column)] = solution[index][(i, column)]);
        }
    }
    let test_vector = Col::from_fn(n, |index| (index as f64).cos());
    ((matrix * (&inverse * &test_vector) - &test_vector).norm_l2() < MAX_RESIDUAL * test_vector.norm_l2())
        .then_some(inverse)
}

/// The reverse Cuthill–McKee order and its bandwidth, or `None` if there are too many entries for a narrow band.
fn find_banded_order(matrix: &Mat<f64>) -> Option<(Vec<usize>, usize)> {
    let n = matrix.nrows();
    let mut pattern = TriMat::new((n, n));
    for (column, entries) in matrix.col_iter().enumerate() {
        for (row, _) in entries.iter().enumerate().filter(|&(_, &entry)| entry != 0.0) {
            pattern.add_triplet(row, column, 1u32);
            pattern.add_triplet(column, row, 1);
        }
        if pattern.nnz() * MIN_BLOCK_COUNT > 2 * n * (column + 1) {
            return None;
        }
    }
    let order = reverse_cuthill_mckee(pattern.to_csr::<usize>().view()).perm.vec();
    let mut positions = vec![0usize; n];
    order.iter().enumerate().for_each(|(position, &index)| positions[index] = position);
    let bandwidth =
        pattern.triplet_iter().map(|(_, (row, column))| positions[row].abs_diff(positions[column])).max()?;
    Some((order, bandwidth))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A non-symmetric band of half-width 9, with its rows and columns in a permuted order.
    fn generate_band(n: usize) -> Mat<f64> {
        Mat::from_fn(n, n, |row, column| match (row * 37 % n).abs_diff(column * 37 % n) {
            0 => 3.0,
            distance @ 1..10 => ((row + 2 * column) as f64).sin() / distance as f64,
            _ => 0.0,
        })
    }

    #[test]
    fn banded_inverse_equals_dense_inverse() {
        let matrix = generate_band(401);
        assert!((invert_banded(&matrix).unwrap() - matrix.partial_piv_lu().inverse()).norm_max() < 1e-12);
    }

    #[test]
    fn singular_and_dense_matrices_return_none() {
        let mut singular = generate_band(401);
        singular.col_mut(200).fill(0.0);
        assert!(invert_banded(&singular).is_none());
        assert!(invert_banded(&Mat::from_fn(300, 300, |row, column| 1.0 + f64::from(row == column))).is_none());
    }
}
