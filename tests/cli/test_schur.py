"""`dspk schur` against SciPy and NumPy."""

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.optimize
import scipy.sparse


def generate_normal(*shape):
    return np.random.default_rng(1).standard_normal(shape)


def run_schur(dspk, directory, source, *flags):
    if isinstance(source, np.ndarray):
        np.save(directory / "input.npy", source)
        source = directory / "input.npy"
    dspk("schur", source, "-o", directory / "out.npz", "--force", *flags)
    return dict(np.load(directory / "out.npz"))


def assert_same_spectrum(actual, expected, tolerance):
    distances = np.abs(actual[:, None] - expected)
    assert distances[scipy.optimize.linear_sum_assignment(distances)].max() <= tolerance


def assert_schur_decomposition(a, t, z):
    tolerance = 10 * len(a) * np.finfo(t.dtype).eps
    a, t, z = (matrix.astype(float) for matrix in (a, t, z))
    assert np.linalg.norm(a @ z - z @ t) <= tolerance * np.linalg.norm(a)
    assert np.abs(z.T @ z - np.eye(len(a))).max() <= tolerance
    assert not np.tril(t, -2).any()


@pytest.mark.parametrize(("dtype", "complex_type"), [("float32", "complex64"), ("float64", "complex128")])
def test_batch_matches_scipy_in_input_precision(dspk, tmp_path, dtype, complex_type):
    matrices = generate_normal(5, 20, 20).astype(dtype)
    result = run_schur(dspk, tmp_path, np.asfortranarray(matrices))
    assert {name: array.dtype for name, array in result.items()} == {
        "t": dtype,
        "z": dtype,
        "eigenvalues": complex_type,
    }
    for a, t, z, values in zip(matrices, *result.values(), strict=True):
        assert_schur_decomposition(a, t, z)
        assert_same_spectrum(values, scipy.linalg.eigvals(a.astype(float)), 1e3 * np.finfo(dtype).eps)
        assert np.count_nonzero(np.diag(t, -1)) == np.count_nonzero(np.diag(scipy.linalg.schur(a)[0], -1))


@pytest.mark.parametrize("region", ["iuc", "ouc", "lhp", "rhp"])
def test_sorted_subspace_matches_scipy(dspk, tmp_path, region):
    a = generate_normal(12, 12) / 2
    result = run_schur(dspk, tmp_path, a, "--sort", region)
    _, z, selected_count = scipy.linalg.schur(a, sort=region)
    assert result["selected"] == selected_count
    assert_schur_decomposition(a, result["t"], result["z"])
    assert scipy.linalg.subspace_angles(result["z"][:, :selected_count], z[:, :selected_count]).max() < 1e-12


def test_eigenvectors_match_numpy(dspk_on_each_runtime, tmp_path):
    a = generate_normal(9, 9).astype("float32")
    result = run_schur(dspk_on_each_runtime, tmp_path, a, "--eigenvectors", "--sort", "lhp")
    values, vectors = np.linalg.eig(a.astype(float))
    expected = vectors[:, np.abs(result["eigenvalues"][:, None] - values).argmin(axis=1)]
    anchors = expected[np.abs(expected).argmax(axis=0), range(9)]
    np.testing.assert_allclose(result["eigenvectors"], expected * np.sign(anchors.real), atol=1e-4)


def test_eigenvectors_are_balanced_and_z_stays_orthogonal(dspk, tmp_path):
    a, scales = generate_normal(3, 10, 10), 10.0 ** np.random.default_rng(2).permutation(np.arange(0, 30, 3))
    scaled = a * scales[:, None] / scales
    result = run_schur(dspk, tmp_path, scaled, "--eigenvectors")
    for index, values in enumerate(result["eigenvalues"]):
        assert_schur_decomposition(scaled[index], result["t"][index], result["z"][index])
        assert_same_spectrum(values, np.linalg.eigvals(a[index]), 1e-12)
        vectors = result["eigenvectors"][index] / scales[:, None]
        vectors /= np.linalg.norm(vectors, axis=0)
        np.testing.assert_allclose(a[index] @ vectors, vectors * values, atol=1e-12)


def test_eigenvectors_follow_the_sorted_diagonal(dspk, tmp_path):
    a = generate_normal(11, 11) * 3.0 ** np.arange(11)[:, None] / 3.0 ** np.arange(11)
    result = run_schur(dspk, tmp_path, a, "--eigenvectors", "--sort", "rhp")
    np.testing.assert_allclose(result["eigenvalues"].real, np.diag(result["t"]), atol=1e-7)
    np.testing.assert_allclose(a @ result["eigenvectors"], result["eigenvectors"] * result["eigenvalues"], atol=1e-10)


def test_values_only_balances(dspk, tmp_path):
    a, scales = generate_normal(10, 10), 10.0 ** np.arange(0, 40, 4)
    result = run_schur(dspk, tmp_path, a * scales[:, None] / scales, "--values-only")
    assert list(result) == ["eigenvalues"]
    assert_same_spectrum(result["eigenvalues"], np.linalg.eigvals(a), 1e-12)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.coo_array])
def test_matrix_market_input_is_decomposed(dspk, tmp_path, convert):
    a = np.triu(generate_normal(6, 6), -2)
    scipy.io.mmwrite(tmp_path / "a.mtx", convert(a))
    result = run_schur(dspk, tmp_path, tmp_path / "a.mtx")
    assert_schur_decomposition(a, result["t"], result["z"])


@pytest.mark.parametrize("name", ["bfwa62", "west0067", "west0479"])
def test_public_matrices_are_decomposed(dspk, tmp_path, data_directory, name):
    a = scipy.io.mmread(data_directory / f"mtx/{name}.mtx").toarray()
    result = run_schur(dspk, tmp_path, data_directory / f"mtx/{name}.mtx")
    assert_schur_decomposition(a, result["t"], result["z"])
    assert_same_spectrum(result["eigenvalues"], scipy.linalg.eigvals(a), 1e-9 * np.linalg.norm(a))


@pytest.mark.parametrize("shape", [(0, 3, 3), (0, 0), (1, 1)])
def test_empty_and_scalar_matrices_are_accepted(dspk, tmp_path, shape):
    result = run_schur(dspk, tmp_path, np.full(shape, -2.0), "--eigenvectors", "--sort", "lhp")
    np.testing.assert_array_equal(result["eigenvalues"], np.full(shape[:-1], -2.0 + 0j), strict=True)
    np.testing.assert_array_equal(result["eigenvectors"], np.full(shape, 1.0 + 0j), strict=True)


@pytest.mark.parametrize(
    ("array", "flags", "cause"),
    [
        (np.ones((3, 4)), [], "3, 4"),
        (np.array(1.0), [], "square"),
        (np.eye(2) * 1j, [], "its type is"),
        (np.stack([np.eye(2), np.full((2, 2), np.inf)]), [], "matrix 1 contains NaN or infinity"),
        (np.full((2, 2), np.nan), ["--values-only"], "matrix 0 contains NaN or infinity"),
        (np.roll(np.eye(8), 1, axis=0), ["--max-sweeps-per-row", "1"], "matrix 0 did not converge"),
        (np.eye(2), ["--values-only", "--eigenvectors"], "cannot be used with"),
    ],
)
def test_invalid_input_names_cause_and_writes_no_output(dspk, tmp_path, array, flags, cause):
    np.save(tmp_path / "input.npy", array)
    assert cause in dspk.assert_command_fails("schur", tmp_path / "input.npy", "-o", tmp_path / "out.npz", *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["input.npy"]


@pytest.mark.parametrize("size", ["2 3", "1000000 1000000"])
def test_sparse_shape_is_checked_before_dense_conversion(dspk, tmp_path, size):
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate real general\n{size} 1\n1 1 1.0\n")
    assert "square matrix of up to 4096 rows" in dspk.assert_command_fails(
        "schur", tmp_path / "a.mtx", "-o", tmp_path / "out.npz"
    )
