"""IC(0) and conjugate gradients, against SciPy."""

import dspk
import numpy as np
import pytest
import scipy.sparse.linalg as solvers
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from synthetic import generate_laplacian

A = generate_laplacian(20)
B = np.random.default_rng(0).normal(size=(400, 3))

# Positive definite, but with a negative pivot in IC(0).
KERSHAW = sparse.csr_array([[3, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]])


@pytest.mark.parametrize("ordering", ["natural", "multicolor"])
def test_ic0_factor_matches_the_matrix_on_its_pattern(device, ordering):
    factor = dspk.ic0(A.astype("float32"), ordering=ordering, device=device)
    lower, order = factor.L.toarray(), factor.permutation
    permuted = A.toarray()[np.ix_(order, order)]
    assert lower.dtype == np.float32
    assert_array_equal(lower != 0, np.tril(permuted) != 0)
    assert_allclose((lower @ lower.T)[permuted != 0], permuted[permuted != 0], atol=1e-5)
    assert_allclose(lower @ factor.forward(B), B[order], atol=1e-5)
    assert_allclose(lower.T @ factor.backward(B)[order], B, atol=1e-5)
    assert_allclose(lower @ lower.T @ (factor @ B)[order], B[order], atol=1e-5)


def test_ic0_accepts_any_sparse_format():
    expected, wide = dspk.ic0(A).L.toarray(), A.copy()
    wide.indices, wide.indptr = wide.indices.astype("int64"), wide.indptr.astype("int64")
    for form in (A.tocsc(), A.tocoo(), A.todia(), sparse.lil_matrix(A), A.astype(int), A.toarray(), wide):
        assert_array_equal(dspk.ic0(form).L.toarray(), expected)
    assert_array_equal(dspk.ic0(sparse.triu(A), UPLO="U").L.toarray(), expected)


def test_ic0_factor_preconditions_scipy_solvers():
    plain, preconditioned, factor = [], [], dspk.ic0(A)
    solvers.cg(A, B[:, 0], rtol=1e-10, callback=plain.append)
    x, info = solvers.cg(A, B[:, 0], rtol=1e-10, M=factor, callback=preconditioned.append)
    assert isinstance(factor, solvers.LinearOperator) and info == 0 and len(preconditioned) < len(plain) / 2
    assert_allclose(A @ x, B[:, 0], atol=1e-8)
    assert solvers.bicg(A, B[:, 0], M=factor)[1] == 0


def test_cg_matches_a_direct_solve():
    expected, factor = solvers.spsolve(A, B), dspk.ic0(A)
    x, info = dspk.cg(A, B[:, 0])
    assert info == 0
    assert_allclose(x, expected[:, 0], atol=1e-6)
    for result in (dspk.cg(A, B, rtol=1e-12), factor.cg(B, rtol=1e-12), dspk.cg(2 * A, 2 * B, rtol=1e-12, M=factor)):
        assert_allclose(result.x, expected, atol=1e-10)
        assert result.iterations.shape == (3,) and (result.residual <= 1e-12).all()
    stagnated = dspk.cg(A.astype("float32"), B.astype("float32"), rtol=1e-12)
    assert stagnated.x.dtype == np.float32 and stagnated.info > 0


def test_cg_starts_from_x0():
    expected, factor = solvers.spsolve(A, B), dspk.ic0(A)
    assert dspk.cg(A, B[:, 0], expected[:, 0]).iterations == 0
    cold, warm = factor.cg(B), factor.cg(B, x0=expected + 1e-5)
    assert (0 < warm.iterations).all() and (warm.iterations < cold.iterations).all()
    assert_allclose(warm.x, expected, atol=1e-6)


def test_breakdown_raises_shifts_or_replaces_the_pivot():
    with pytest.raises(LinAlgError, match="row 3"):
        dspk.ic0(KERSHAW)
    assert dspk.ic0(KERSHAW, breakdown="shift").relative_shift > 0
    assert dspk.ic0(KERSHAW, breakdown="replace").replaced_pivots == 1
    assert_allclose(KERSHAW @ dspk.cg(KERSHAW, [1, 2, 3, 4]).x, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: dspk.cg(A, B, maxiter=2), LinAlgError, "did not converge"),
        (lambda: dspk.cg(-A, B), LinAlgError, "not positive definite"),
        (lambda: dspk.cg(A, B[1:]), ValueError, "shape"),
        (lambda: dspk.cg(A, B, B[:, 0]), ValueError, "x0 has shape"),
        (lambda: dspk.cg(A, B * 1j), ValueError, "real"),
        (lambda: dspk.cg(A @ A, B, M=dspk.ic0(A)), ValueError, "pattern"),
        (lambda: dspk.ic0(sparse.tril(A)), ValueError, "symmetric"),
        (lambda: dspk.ic0(A[1:]), ValueError, "square"),
        (lambda: dspk.ic0(A, ordering="best"), ValueError, "ordering"),
        (lambda: dspk.ic0(solvers.aslinearoperator(A)), TypeError, "entries"),
        (lambda: dspk.eigh(A), TypeError, "dense"),
    ],
)
def test_invalid_input_raises_and_names_the_cause(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()
