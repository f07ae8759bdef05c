"""The Schur form and general eigenvalues, against SciPy."""

import dspk
import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose, assert_array_equal

A = np.random.default_rng(0).normal(size=(2, 3, 7, 7)) / 2


def sort_rounded(values):
    return np.sort_complex(np.asarray(values, complex).round(4))


def test_schur_form_reconstructs_the_input(device):
    t, z = dspk.schur(A.astype("float32"), device=device)
    assert t.dtype == z.dtype == np.float32 and not np.tril(t, -2).any()
    assert_allclose(z @ t @ z.swapaxes(-1, -2), A, atol=1e-5)
    assert_allclose(z @ z.swapaxes(-1, -2), np.broadcast_to(np.eye(7), A.shape), atol=1e-5)
    triangular, _ = scipy.linalg.rsf2csf(t[1, 2], z[1, 2])
    assert_allclose(sort_rounded(np.diag(triangular)), sort_rounded(np.linalg.eigvals(A[1, 2])), atol=2e-4)


@pytest.mark.parametrize("sort", ["lhp", "rhp", "iuc", "ouc", lambda x: x > 0.3, lambda _, imaginary: imaginary > 0])
def test_sort_selects_the_same_subspace_as_scipy(sort):
    counts = dspk.schur(A, sort=sort)[2]
    for index in np.ndindex(2, 3):
        (t, z, count), (_, expected_z, expected_count) = (
            dspk.schur(A[index], sort=sort),
            scipy.linalg.schur(A[index], sort=sort),
        )
        assert type(count) is int and count == expected_count == counts[index]
        assert_allclose(z @ t @ z.T, A[index], atol=1e-13)
        assert_allclose(z[:, :count] @ z[:, :count].T, expected_z[:, :count] @ expected_z[:, :count].T, atol=1e-11)


def test_eig_matches_numpy():
    values, vectors = dspk.eig(A)
    assert values.dtype == vectors.dtype == np.complex128
    assert_allclose(A @ vectors, vectors * values[..., None, :], atol=1e-13)
    assert_array_equal(sort_rounded(dspk.eigvals(A)), sort_rounded(np.linalg.eigvals(A)))
    assert dspk.eigvals(torch.from_numpy(A[0, 0]).float()).dtype == torch.complex64
    assert dspk.eig(A[:0]).eigenvectors.shape == (0, 3, 7, 7)


def test_eig_balances_badly_scaled_matrices(device):
    scales = 10.0 ** np.array([3, -6, 0, 7, -2, 5, -8])
    values, vectors = dspk.eig((A * scales[:, None] / scales).astype("float32"), device=device)
    assert_allclose(np.linalg.norm(vectors, axis=-2), 1, atol=1e-5)
    unscaled = vectors / scales[:, None]
    unscaled /= np.linalg.norm(unscaled, axis=-2, keepdims=True)
    assert_allclose(A @ unscaled, unscaled * values[..., None, :], atol=1e-5)


def test_invalid_input_raises_and_names_the_cause():
    with pytest.raises(np.linalg.LinAlgError, match="matrix 0 .*NaN"):
        dspk.schur(A[0, 0] * np.nan)
    with pytest.raises(ValueError, match="rsf2csf"):
        dspk.schur(A, "complex")
    with pytest.raises(ValueError, match="lhp"):
        dspk.schur(A, sort="left")
    with pytest.raises(ZeroDivisionError):
        dspk.schur(A, sort=lambda real: real / 0)
