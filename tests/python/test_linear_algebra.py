"""Dense linear algebra and covariances, against NumPy, SciPy and scikit-learn."""

import pickle

import dspk
import numpy as np
import pytest
import scipy.linalg
import sklearn.covariance
import torch
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_local_zca, compute_relative_error, compute_zca
from synthetic import generate_spd


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 1, 3, 5), (0, 5), (2, 0, 5), (0,), (3, 0), (1,)])
def test_eigh_matches_numpy_shapes_and_order(device, shape):
    a = generate_spd(*shape, dtype="float32") - 3 * np.eye(shape[-1], dtype="float32")
    actual, reference = dspk.eigh(a, device=device), np.linalg.eigh(a)
    for array, expected in zip(actual, reference, strict=True):
        assert (type(array), array.shape, array.dtype) == (np.ndarray, expected.shape, expected.dtype)
        assert array.flags.writeable and array.flags.c_contiguous
    assert_allclose(actual.eigenvalues, reference[0], atol=1e-4)
    assert_allclose(a @ actual.eigenvectors, actual.eigenvectors * actual.eigenvalues[..., None, :], atol=1e-4)
    assert_allclose(dspk.eigvalsh(a, device=device), reference[0], atol=1e-4)


@pytest.mark.parametrize("triangle", ["L", "U", "u"])
def test_eigh_reads_one_triangle(triangle):
    a = np.random.default_rng(0).normal(size=(3, 5, 5))
    assert_allclose(dspk.eigvalsh(a, triangle), np.linalg.eigvalsh(a, triangle), atol=1e-13)
    assert_array_equal(dspk.eigvalsh(a), dspk.eigvalsh(a, "L"))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u4", "i8", "u8", "f2", ">f4", ">f8", "longdouble"])
def test_eigvalsh_accepts_any_real_type(dtype):
    a = np.random.default_rng(1).integers(0, 9, (5, 5)).astype(dtype)
    values = dspk.eigvalsh(a)
    assert values.dtype == ("float32" if dtype in ("f2", ">f4") else "float64")
    assert_allclose(values, np.linalg.eigvalsh(a.astype(float)), atol=1e-4)


def test_eigvalsh_accepts_any_layout(tmp_path):
    a = np.random.default_rng(2).normal(size=(4, 10, 10))
    np.save(tmp_path / "a.npy", a[:, :5, :5])
    unaligned = np.frombuffer(b"\0" + a[0, :5, :5].tobytes(), offset=1).reshape(5, 5)
    views = [a[:, ::2, ::-2], a[0, :5, :5], a[0, :4:-1, :5], np.asfortranarray(a[:, :5, :5]), unaligned]
    views += [np.broadcast_to(a[0, 0, :5], (2, 5, 5)), np.load(tmp_path / "a.npy", "r"), a[0, :5, :5].tolist()]
    for view in views:
        assert_allclose(dspk.eigvalsh(view), np.linalg.eigvalsh(view), atol=1e-13)


def test_host_torch_input_returns_torch_tensors():
    a = torch.from_numpy(generate_spd(2, 3, 5, dtype="float32"))
    torch.testing.assert_close(dspk.eigvalsh(a.mT), torch.linalg.eigvalsh(a))
    assert dspk.eigvalsh(a.bfloat16()).dtype == torch.float32
    with pytest.raises(ValueError, match="detach"):
        dspk.eigh(a.requires_grad_())


@pytest.mark.parametrize("max_cost", [1, 1000])
def test_chunked_batch_matches_numpy_and_reports_the_batch_index(monkeypatch, max_cost):
    monkeypatch.setattr("dspk._batches._MAX_COST_PER_CORE", max_cost)
    monkeypatch.setattr("dspk._batches._MAX_COST_ON_GPU", max_cost)
    a = generate_spd(7, 11, 5)
    assert_allclose(dspk.eigvalsh(a), np.linalg.eigvalsh(a), rtol=1e-12)
    a[6, 9, 1, 0] = np.nan
    with pytest.raises(LinAlgError, match="matrix 75 .*NaN"):
        dspk.eigh(a)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: dspk.eigh(np.ones((2, 3))), LinAlgError, "square"),
        (lambda: dspk.eigh(np.ones(3)), LinAlgError, "square"),
        (lambda: dspk.eigh(np.eye(5) * 1j), ValueError, "real numbers"),
        (lambda: dspk.eigh([["a"]]), ValueError, "real numbers"),
        (lambda: dspk.eigh(np.ma.masked_equal(np.eye(5), 0)), ValueError, "masked"),
        (lambda: dspk.eigh(np.eye(5), "X"), ValueError, "UPLO"),
        (lambda: dspk.eigh(np.tri(5), None), LinAlgError, "matrix 0 is not symmetric"),
        (lambda: dspk.eigh(generate_spd(5), max_sweeps=1), LinAlgError, "did not converge"),
        (lambda: dspk.eigh(np.eye(5), device="abacus"), ValueError, "runtime must be .*abacus"),
        (lambda: dspk.eigh(np.eye(5), device="cpu:9"), RuntimeError, "no device number 9"),
        (lambda: dspk.sqrtm(-np.eye(5)), LinAlgError, "semidefinite"),
        (lambda: dspk.logm(np.ones((5, 5))), LinAlgError, "singular"),
        (lambda: dspk.whitening_matrix(np.eye(5), "svd"), ValueError, "method"),
        (lambda: dspk.whitening_matrix(np.eye(5), rank=2), ValueError, "pca"),
        (lambda: dspk.local_whitening_matrix(np.eye(2), [[0], [7]]), ValueError, "7"),
        (lambda: dspk.covariance(np.ones(4)), ValueError, "shape"),
    ],
)
def test_invalid_input_raises_and_names_the_cause(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()


def test_matrix_functions_match_scipy():
    a = generate_spd(2, 3, 5)
    pairs = [
        (dspk.sqrtm(a), scipy.linalg.sqrtm),
        (dspk.logm(a), scipy.linalg.logm),
        (dspk.pinvh(a), scipy.linalg.pinvh),
        (dspk.invsqrtm(a), lambda m: scipy.linalg.fractional_matrix_power(m, -0.5)),
        (dspk.powm(a, 1.3), lambda m: scipy.linalg.fractional_matrix_power(m, 1.3)),
    ]
    for actual, oracle in pairs:
        assert_allclose(actual[1, 2], oracle(a[1, 2]), atol=1e-11)
    assert_allclose(dspk.pinvh(np.ones((5, 5))), np.full((5, 5), 1 / 25), atol=1e-13)


def test_whitening_matrices_match_the_oracle(synthetic):
    c = generate_spd(3, 5)
    for method, rank in [("zca", None), ("cholesky", None), ("pca", None), ("pca", 2)]:
        w = dspk.whitening_matrix(c, method, rank=rank)
        assert_allclose(w @ c @ w.swapaxes(1, 2), np.tile(np.eye(rank or 5), (3, 1, 1)), atol=1e-12)
    assert compute_relative_error(dspk.whitening_matrix(c[0], epsilon=2), compute_zca(c[0] + 2 * np.eye(5))) < 1e-12
    c = np.cov(synthetic.samples.T)
    assert (
        compute_relative_error(
            dspk.local_whitening_matrix(c, synthetic.find_nearest(5)), compute_local_zca(c, synthetic.find_nearest(5))
        )
        < 1e-12
    )


def test_covariances_match_numpy_and_scikit_learn(device):
    x = np.random.default_rng(3).normal(2, np.arange(1, 6), (2, 3, 30, 5)).astype("float32")
    assert_allclose(dspk.covariance(x, device=device)[1, 2], np.cov(x[1, 2].T, bias=True), atol=1e-4)
    for name in ("ledoit_wolf", "oas"):
        expected = getattr(sklearn.covariance, name)(x[1, 2].astype(float))
        batched, single = getattr(dspk, name)(x, device=device), getattr(dspk, name)(x[1, 2], device=device)
        for batch_result, single_result, array in zip(batched, single, expected, strict=True):
            assert_allclose(batch_result[1, 2], array, atol=1e-4)
            assert single_result.shape == np.shape(array)


@pytest.mark.parametrize("shape", [(100_003, 3), (53, 211)])
def test_ledoit_wolf_of_one_long_or_wide_window_matches_scikit_learn(device, shape):
    x = (np.random.default_rng(4).laplace(size=shape) * np.linspace(1, 2, shape[1])).astype("float32")
    actual, reference = dspk.ledoit_wolf(x, device=device), sklearn.covariance.ledoit_wolf(x.astype(float))
    assert compute_relative_error(actual.covariance, reference[0]) < 1e-5
    assert_allclose(actual.shrinkage, reference[1], rtol=1e-4)


@pytest.mark.parametrize(("dtype", "offset"), [("int32", 2**31 - 999), ("int64", -(2**50)), ("float64", 1e13)])
def test_covariances_keep_their_accuracy_on_a_large_offset(dtype, offset):
    counts = np.random.default_rng(5).poisson([0.2, 1, 3, 9], (3001, 4))
    samples, expected = (counts + offset).astype(dtype), np.cov(counts.T, bias=True)
    assert_allclose(dspk.covariance(samples), expected, atol=1e-12)
    assert_allclose(dspk.CovarianceAccumulator().add(samples).covariance, expected, atol=1e-12)
    for name in ("ledoit_wolf", "oas"):
        for actual, reference in zip(
            getattr(dspk, name)(samples), getattr(sklearn.covariance, name)(counts), strict=True
        ):
            assert_allclose(actual, reference, atol=1e-12)


@pytest.mark.parametrize("function", [dspk.covariance, dspk.ledoit_wolf, dspk.oas])
def test_covariances_name_a_non_finite_sample(function):
    samples = np.random.default_rng(6).normal(size=(2, 3, 20, 5)).astype("float32")
    samples[1, 1, 7, 3] = -np.inf
    with pytest.raises(ValueError, match="channel 3 of window 4 .*NaN or infinity"):
        function(samples)


@pytest.mark.parametrize(("dtype", "condition", "tolerance"), [("float32", 1e4, 1e-3), ("float64", 1e8, 1e-7)])
def test_symmetric_functions_accept_a_congruence(dtype, condition, tolerance):
    rotation = np.linalg.qr(np.random.default_rng(7).normal(size=(20, 20)))[0]
    root = (rotation * np.geomspace(1, condition**-0.5, 20)) @ rotation.T
    whitening = np.linalg.inv(root).astype(dtype)
    product = whitening @ (root @ generate_spd(4, 20) @ root).astype(dtype) @ whitening
    values, vectors = np.linalg.eigh((product + product.swapaxes(1, 2)).astype(float) / 2)
    assert_allclose(dspk.logm(product), (vectors * np.log(values)[:, None]) @ vectors.swapaxes(1, 2), atol=tolerance)
    assert_allclose(dspk.eigvalsh(product, None), values, rtol=tolerance)
    factor = dspk.whitening_matrix(product, "cholesky")
    assert_allclose(factor @ product @ factor.swapaxes(1, 2), np.tile(np.eye(20), (4, 1, 1)), atol=tolerance)


def test_relative_error_widens_the_symmetry_tolerance():
    a = generate_spd(6) * (1 + 1e-5 * np.tri(6, k=-1))
    with pytest.raises(LinAlgError, match="not symmetric"):
        dspk.sqrtm(a)
    assert_allclose(dspk.sqrtm(a, relative_error=2e-6), scipy.linalg.sqrtm((a + a.T) / 2), atol=1e-12)


@pytest.mark.parametrize("max_cost", [1, 1 << 29])
def test_local_whitening_matrix_accepts_batch_axes(monkeypatch, device, max_cost):
    monkeypatch.setattr("dspk._batches._MAX_COST_PER_CORE", max_cost)
    monkeypatch.setattr("dspk._batches._MAX_COST_ON_GPU", max_cost)
    covariances = generate_spd(3, 2, 9, dtype="float32")
    lists = [list(range(max(channel - 2, 0), min(channel + 3, 9))) for channel in range(9)]
    actual = dspk.local_whitening_matrix(covariances, iter(lists), device=device)
    for index in np.ndindex(3, 2):
        assert compute_relative_error(actual[index], compute_local_zca(covariances[index].astype(float), lists)) < 1e-5
    assert dspk.local_whitening_matrix(covariances[:0], lists, device=device).shape == (0, 2, 9, 9)
    covariances[2, 0, 8, 8] = np.nan
    with pytest.raises(LinAlgError, match="matrix 4 .*NaN"):
        dspk.local_whitening_matrix(covariances, lists, device=device)


def test_accumulators_pickle_and_merge(synthetic):
    parts = [dspk.CovarianceAccumulator().add(array) for array in np.split(synthetic.samples, [0, 7, 30_000])]
    copies = pickle.loads(pickle.dumps(parts))
    assert_array_equal(copies[2].covariance, parts[2].covariance)
    total = sum(copies)
    assert (total.n_samples, copies[1].n_samples) == (len(synthetic.samples), 7)
    assert_allclose(total.mean, synthetic.samples.mean(0), atol=1e-4)
    assert compute_relative_error(total.covariance, np.cov(synthetic.samples.T, bias=True)) < 2e-6
    with pytest.raises(ValueError, match="channel 0 .*NaN"):
        total.add(np.full((4, 40), np.nan))
    with pytest.raises(ValueError, match=r"40.* 3\b|\b3 .*40"):
        total.add(np.ones((4, 3)))
    assert total.n_samples == len(synthetic.samples)
