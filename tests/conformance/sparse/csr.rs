use std::{
    fmt,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use dspk_ops::{
    Device, Error, Result, SparseError,
    sparse::{Analysis, Ic0Options, Ordering, SolverOptions, SymmetricMatrix, Triangle, ic0, solve},
};
use dspk_tests::{
    matrices::create_rng,
    sparse::{generate_banded, generate_irregular},
};
use rand::seq::SliceRandom;

use super::{assert_sparse_error, download_f64, to_symmetric, upload_vectors};
use crate::{Suite, add_tests, assert_error_contains};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        all_input_formats_give_identical_matrix,
        malformed_csr_returns_error_with_location,
        indices_cannot_change_after_validation,
        device_values_are_validated,
        empty_and_tiny_systems_are_solved
    );
}

fn all_input_formats_give_identical_matrix(_: &Device) {
    let rng = &mut create_rng(2);
    let a = generate_irregular(60, 300, rng);
    let expected = to_symmetric::<f64>(&a);
    assert_eq!(expected.to_sprs(), a);
    assert_eq!(SymmetricMatrix::from_sprs(a.to_csc().view(), Triangle::Both).unwrap(), expected);
    for triangle in [Triangle::Both, Triangle::Lower, Triangle::Upper] {
        let is_stored =
            |i, j| [Triangle::Both, if i > j { Triangle::Lower } else { Triangle::Upper }].contains(&triangle);
        let stored = a.iter().filter(|&(_, (i, j))| i == j || is_stored(i, j));
        let mut duplicates: Vec<_> =
            stored.flat_map(|(value, (i, j))| [(i as i32, j as i32, value / 2.0); 2]).collect();
        duplicates.shuffle(rng);
        duplicates.sort_by_key(|entry| entry.0);
        let (rows, columns, values): (Vec<_>, Vec<_>, Vec<_>) = duplicates.into_iter().collect();
        let pointers: Vec<_> = (0..=60).map(|row| rows.partition_point(|&i| i < row) as i64).collect();
        assert_eq!(SymmetricMatrix::from_csr((60, 60), &pointers, &columns, &values, triangle).unwrap(), expected);
        assert_eq!(SymmetricMatrix::from_triplets((60, 60), &rows, &columns, &values, triangle).unwrap(), expected);
        assert_eq!(SymmetricMatrix::from_sprs(a.view(), triangle).unwrap(), expected);
    }
    let unpaired_zero = build_2x2(&[0, 1, 3], &[0, 0, 1], &[1.0, 0.0, 2.0]).unwrap();
    assert_eq!(unpaired_zero.values(), [1.0, 0.0, 0.0, 2.0]);
}

fn build_2x2(pointers: &[i64], columns: &[i64], values: &[f64]) -> Result<SymmetricMatrix<f64>> {
    SymmetricMatrix::from_csr((2, 2), pointers, columns, values, Triangle::Both)
}

fn malformed_csr_returns_error_with_location(_: &Device) {
    let (pointers, columns, values) = ([0, 2, 4], [0, 1, 0, 1], [2.0, 1.0, 1.0, 2.0]);
    let rectangular = SymmetricMatrix::from_csr((2, 3), &pointers, &columns, &values, Triangle::Both);
    assert_sparse_error(rectangular, SparseError::NotSquare { row_count: 2, column_count: 3 });
    assert_error_contains(build_2x2(&[0, 4], &columns, &values), "expected 3 row pointers, got 2");
    for (pointers, index) in [([1, 2, 4], 0), ([0, -1, 4], 1), ([0, 5, 4], 1), ([0, 4, 2], 2), ([0, 2, 3], 2)] {
        let expected = SparseError::InvalidRowPointer { index, value: pointers[index].to_string(), entry_count: 4 };
        assert_sparse_error(build_2x2(&pointers, &columns, &values), expected);
    }
    let descending = SymmetricMatrix::from_csr((3, 3), &[0, 3, 2, 4], &columns, &values, Triangle::Both);
    assert_error_contains(descending, "row pointer 2 is 2, but the row pointers must ascend");
    assert_error_contains(build_2x2(&pointers, &columns, &values[1..]), "3 column indices, one per value, got 4");
    assert_error_contains(
        build_2x2(&pointers, &[0, 1, 1 << 32, 1], &values),
        "entry 2, at row 1 and column 4294967296",
    );
    assert_error_contains(build_2x2(&pointers, &[0, -1, 0, 1], &values), "entry 1, at row 0 and column -1");
    let expected = SparseError::NonFiniteEntry { matrix: None, row: 1, column: 0 };
    assert_sparse_error(build_2x2(&pointers, &columns, &[2.0, 1.0, f64::NAN, 2.0]), expected);
    assert_error_contains(build_2x2(&pointers, &columns, &[2.0, 1.0, 1.001, 2.0]), "(0, 1) is 1.0 and (1, 0) is 1.001");
    assert_error_contains(build_2x2(&[0, 1, 3], &[0, 0, 1], &[2.0, 1.0, 2.0]), "only one triangle");
    assert_sparse_error(build_2x2(&[0, 2, 3], &[0, 1, 0], &values[..3]), SparseError::MissingDiagonal { row: 1 });
    let overflowing = build_2x2(&pointers, &columns, &[1e300, 1.0, 1.0, 2.0]).unwrap();
    assert_error_contains(overflowing.cast::<f32>(), "row 0, column 0");
    assert_error_contains(build_2x2(&[0, 1, 1], &[0], &[1.0]), "row 1 (counted from 0) has no diagonal");
    let build_one_entry = |n| SymmetricMatrix::from_triplets((n, n), &[0], &[0], &[1f32], Triangle::Both);
    assert_sparse_error(build_one_entry(100_000_000), SparseError::MissingDiagonal { row: 1 });
    assert!(matches!(build_one_entry(usize::MAX), Err(Error::LimitExceeded { limit: 100_000_000, .. })));
}

/// An index whose conversion returns the value of `.0` and then increments it.
#[derive(Clone, Copy)]
struct MutatingIndex<'a>(&'a AtomicUsize);

impl From<MutatingIndex<'_>> for usize {
    fn from(index: MutatingIndex<'_>) -> usize {
        index.0.fetch_add(1, Relaxed)
    }
}

impl fmt::Display for MutatingIndex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

fn indices_cannot_change_after_validation(_: &Device) {
    let indices = [0, 1, 2, 0, 1].map(AtomicUsize::new);
    let indices = indices.each_ref().map(MutatingIndex);
    let matrix = SymmetricMatrix::from_csr((2, 2), &indices[..3], &indices[3..], &[1.0, 2.0], Triangle::Both).unwrap();
    assert_eq!((matrix.starts(), matrix.columns()), (&[0, 1, 2][..], &[0, 1][..]));
}

fn device_values_are_validated(device: &Device) {
    let rng = &mut create_rng(3);
    let a = to_symmetric::<f32>(&generate_banded(5, 1, rng));
    for ordering in [Ordering::Natural, Ordering::Multicolour] {
        let analysis = Analysis::new(device, &a, ordering).unwrap();
        let upload_modified = |entry: usize, value: f32| {
            let mut values = a.values().repeat(2);
            values[13 + entry] = value;
            analysis.with_values(&device.upload(&values, &[2, 13]).unwrap())
        };
        assert_sparse_error(
            upload_modified(5, f32::NAN),
            SparseError::NonFiniteEntry { matrix: Some(1), row: 2, column: 1 },
        );
        assert_error_contains(upload_modified(6, f32::INFINITY), "row 2, column 2 (counted from 0) of matrix 1");
        assert_sparse_error(upload_modified(5, 7.0), SparseError::AsymmetricValues { matrix: 1, row: 1, column: 2 });
        assert_error_contains(analysis.with_values(&device.upload(&[0f32; 12], &[12]).unwrap()), "(batch, 13)");
        assert_sparse_error(
            analysis.upload(&[&a, &to_symmetric(&generate_banded(5, 2, rng))]),
            SparseError::PatternMismatch { matrix: 1 },
        );
        let pair = analysis.upload(&[&a, &a]).unwrap();
        assert_error_contains(pair.multiply(&upload_vectors(device, &[0.0; 15], &[5, 3])), "(k, 5), got [5, 3]");
        assert_error_contains(
            pair.multiply(&upload_vectors(device, &[0.0; 15], &[3, 5])),
            "a multiple of the matrix count 2, got 3",
        );
        assert_error_contains(
            pair.factor(&Ic0Options { shift: f64::NAN, ..Ic0Options::default() }),
            "shift must be finite and at least 0, got NaN",
        );
    }
}

fn empty_and_tiny_systems_are_solved(device: &Device) {
    for n in [0, 1, 3] {
        let indices: Vec<_> = (0..n).collect();
        let a = SymmetricMatrix::from_triplets((n, n), &indices, &indices, &vec![4f32; n], Triangle::Both).unwrap();
        for (ordering, system_count) in [(Ordering::Natural, 0), (Ordering::Natural, 2), (Ordering::Multicolour, 2)] {
            let rhs = upload_vectors(device, &vec![8.0; system_count * n], &[system_count, n]);
            let factor = ic0(device, &a, ordering, &Ic0Options::default()).unwrap();
            let solution = solve(&a, &rhs, &SolverOptions { ordering, ..SolverOptions::default() }).unwrap();
            let product = factor.analysis().upload(&[&a]).unwrap().multiply(&rhs).unwrap();
            approx::assert_relative_eq!(factor.lower(0).unwrap().data(), &vec![2.0; n][..]);
            for (vectors, value) in [(factor.apply(&rhs).unwrap(), 2.0), (solution.x, 2.0), (product, 32.0)] {
                approx::assert_relative_eq!(
                    download_f64(&vectors)[..],
                    vec![value; system_count * n][..],
                    max_relative = 1e-6
                );
            }
            assert_eq!(solution.reports.len(), system_count);
            let empty_batch = factor.analysis().upload::<f32>(&[]).unwrap();
            assert!(empty_batch.factor(&Ic0Options::default()).unwrap().reports().is_empty());
        }
    }
}
