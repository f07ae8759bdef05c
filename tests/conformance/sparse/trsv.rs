use dspk_ops::{
    Device, Error, Real, SparseError,
    sparse::{Analysis, Ic0Options, Ordering, Schedule, ic0},
};
use dspk_tests::{
    matrices::create_rng,
    sparse::{build_laplacian, compute_max_abs, compute_residual, generate_banded, generate_grid},
};
use sprs::CsMat;

use super::{
    PatternCase, add_pattern_tests, add_schedule_tests, assert_factor_matches, assert_sparse_error, download_f64,
    generate_vectors, select_cases, supports_long_loops, to_f64, to_symmetric, upload_vectors,
};
use crate::{Suite, add_tests};

pub(super) fn register(suite: &mut Suite) {
    add_pattern_tests::<f32>(
        suite,
        "trsv::trsv_and_spmv_are_backward_stable",
        trsv_and_spmv_are_backward_stable::<f32>,
    );
    add_pattern_tests::<f64>(
        suite,
        "trsv::trsv_and_spmv_are_backward_stable",
        trsv_and_spmv_are_backward_stable::<f64>,
    );
    add_schedule_tests::<f32>(
        suite,
        "trsv::batch_matrices_take_consecutive_vectors",
        batch_matrices_take_consecutive_vectors,
    );
    add_schedule_tests::<f32>(suite, "trsv::nan_and_overflow_return_errors", nan_and_overflow_return_errors);
    add_tests!(suite, long_rows_are_summed_accurately);
    add_tests!(suite, if supports_long_loops; multi_chunk_rows_are_summed_accurately);
}

/// Asserts that A x = b row by row, for each pair of vectors.
#[track_caller]
fn assert_backward_stable<F: Real>(a: &CsMat<f64>, x: &[f64], b: &[f64], name: &str) {
    assert_eq!(x.len(), b.len());
    for (x, b) in x.chunks(a.rows()).zip(b.chunks(a.rows())) {
        let error = compute_max_abs(compute_residual(a, x, b).iter().map(|(residual, abs_sum)| residual / abs_sum))
            / F::epsilon().into();
        assert!(error <= 20.0, "{name}: the error is {error} ε");
    }
}

fn trsv_and_spmv_are_backward_stable<F: Real>(device: &Device, schedule: Schedule) {
    let cases = select_cases::<F>(device, schedule, [(Ordering::Natural, 3), (Ordering::Multicolour, 1)]);
    for PatternCase { name, matrix, analysis, system_count } in cases {
        let values = analysis.upload(&[&matrix]).unwrap();
        let factor = values.factor(&Ic0Options::default()).unwrap();
        let l = to_f64(&factor.lower(0).unwrap());
        let permute = |vectors: Vec<f64>| match analysis.permutation() {
            Some(permutation) => permutation.iter().map(|&row| vectors[row as usize]).collect(),
            None => vectors,
        };
        let b = generate_vectors::<F>(device, system_count, matrix.get_row_count());
        let y = factor.forward(&b).unwrap();
        let x = download_f64(&factor.backward(&y).unwrap());
        assert_eq!(download_f64(&factor.apply(&b).unwrap()), x, "{name}");
        assert_backward_stable::<F>(&l, &download_f64(&y), &permute(download_f64(&b)), name);
        assert_backward_stable::<F>(&l.transpose_view().to_csr(), &permute(x), &download_f64(&y), name);
        let product = download_f64(&values.multiply(&b).unwrap());
        assert_backward_stable::<F>(&to_f64(&matrix.to_sprs()), &download_f64(&b), &product, name);
    }
}

fn batch_matrices_take_consecutive_vectors(device: &Device, schedule: Schedule) {
    let batch: Vec<_> =
        (0..3).map(|seed| to_symmetric::<f32>(&generate_grid([9, 8, 7], true, &mut create_rng(seed)))).collect();
    let analysis = Analysis::new(device, &batch[0], Ordering::Natural).unwrap();
    assert_eq!(analysis.schedule::<f32>(3 * 20), schedule);
    let values = analysis.upload(&batch.iter().collect::<Vec<_>>()).unwrap();
    let factor = values.factor(&Ic0Options::default()).unwrap();
    let b = generate_vectors::<f32>(device, 3 * 20, 504).reshape(&[3, 20, 504]).unwrap();
    let (y, product) = (factor.forward(&b).unwrap(), values.multiply(&b).unwrap());
    assert_eq!((y.shape(), product.shape()), (b.shape(), b.shape()));
    for (index, matrix) in batch.iter().enumerate() {
        let [b, y, product] =
            [&b, &y, &product].map(|vectors| download_f64(vectors)[index * 20 * 504..][..20 * 504].to_vec());
        assert_backward_stable::<f32>(&to_f64(&factor.lower(index).unwrap()), &y, &b, "forward");
        assert_backward_stable::<f32>(&to_f64(&matrix.to_sprs()), &b, &product, "product");
    }
}

fn long_rows_are_summed_accurately(device: &Device) {
    assert_long_rows_are_accurate(device, 1023);
}

fn multi_chunk_rows_are_summed_accurately(device: &Device) {
    assert_long_rows_are_accurate(device, 40_000);
}

/// Rows 0 and n / 2 are dense. With equal terms, the rounding errors of an uncompensated sum all have the same sign.
fn assert_long_rows_are_accurate(device: &Device, n: usize) {
    let list_edges = |weight| (1..n).filter(|&i| i != n / 2).flat_map(move |i| [(i, 0, weight), (i, n / 2, weight)]);
    let batch = [0.7, 0.2].map(|weight| to_symmetric::<f32>(&build_laplacian(n, list_edges(weight), 0.3)));
    let values = Analysis::new(device, &batch[0], Ordering::Natural).unwrap().upload(&[&batch[0], &batch[1]]).unwrap();
    // With more cores than systems, a CPU divides the four levels among them once they average 8192 rows.
    let is_in_order = device.capabilities().cpu_core_count.is_some_and(|count| count <= 4 || n < 4 * 8192);
    let expected_schedule = if is_in_order { Schedule::InOrder } else { Schedule::Levels };
    assert_eq!(values.analysis().schedule::<f32>(4), expected_schedule);
    let (factor, b) =
        (values.factor(&Ic0Options::default()).unwrap(), upload_vectors(device, &vec![1.1; 4 * n], &[4, n]));
    let results =
        [factor.forward(&b), factor.backward(&b), values.multiply(&b), Ok(b)].map(|x| download_f64(&x.unwrap()));
    for (index, matrix) in batch.iter().enumerate() {
        let [y, x, product, b] = results.each_ref().map(|vectors| &vectors[2 * index * n..][..2 * n]);
        let (a, l) = (to_f64(&matrix.to_sprs()), to_f64(&factor.lower(index).unwrap()));
        assert_factor_matches(&factor, index, &a, "factor");
        assert_backward_stable::<f32>(&l, y, b, "forward");
        assert_backward_stable::<f32>(&l.transpose_view().to_csr(), x, b, "backward");
        assert_backward_stable::<f32>(&a, b, product, "product");
    }
}

fn nan_and_overflow_return_errors(device: &Device, schedule: Schedule) {
    let a = generate_banded(50, 1, &mut create_rng(11)).map(|value| value * 1e-20);
    let factor = ic0(device, &to_symmetric::<f32>(&a), Ordering::Natural, &Ic0Options::default()).unwrap();
    assert_eq!(factor.analysis().schedule::<f32>(2), schedule);
    let mut rhs = [1f32; 100];
    // The sync-free schedule uses the same bits to mark a pending value.
    rhs[57] = f32::from_bits(u32::MAX);
    let expected = SparseError::NonFiniteVector { name: "right-hand side", vector: 1, row: 7 };
    assert_sparse_error(factor.apply(&device.upload(&rhs, &[2, 50]).unwrap()), expected);
    let result = factor.apply(&upload_vectors(device, &[1e30; 50], &[50]));
    assert!(matches!(result, Err(Error::Overflow { float_type: "float32", .. })), "{result:?}");
}
