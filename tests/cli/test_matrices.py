"""`dspk eigh` and `dspk zca` against NumPy and scikit-learn."""

import numpy as np
import pytest
from sklearn.covariance import ledoit_wolf, oas


def save_input(directory, array):
    np.save(directory / "input.npy", array)
    return directory / "input.npy"


def generate_symmetric(*shape):
    matrices = np.random.default_rng(1).standard_normal(shape)
    return matrices + np.swapaxes(matrices, -1, -2)


def generate_correlated(batch_size, sample_count, channel_count):
    rng = np.random.default_rng(2)
    return (
        rng.standard_normal((batch_size, sample_count, channel_count))
        @ rng.standard_normal((channel_count, channel_count))
        + 5
    )


@pytest.mark.parametrize(("shape", "dtype"), [((7, 7), "float64"), ((5, 40, 40), "float32")])
def test_eigh_preserves_shape_and_dtype(dspk, tmp_path, shape, dtype):
    matrices = generate_symmetric(*shape).astype(dtype)
    dspk("eigh", save_input(tmp_path, np.asfortranarray(matrices)), "-o", tmp_path / "out.npz")
    result = np.load(tmp_path / "out.npz")
    values, vectors = result["values"], result["vectors"]
    assert (values.dtype, vectors.dtype, vectors.shape) == (dtype, dtype, shape)
    tolerance = 10 * shape[-1] * np.finfo(dtype).eps * np.abs(values).max()
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrices.astype(float))[..., ::-1], rtol=0, atol=tolerance)
    np.testing.assert_allclose(matrices @ vectors, vectors * values[..., None, :], rtol=0, atol=tolerance)


def test_eigh_applies_triangle_order_and_values_only(dspk, tmp_path):
    matrix = generate_symmetric(6, 6)
    flags = ["--triangle", "lower", "--order", "ascending", "--values-only"]
    dspk("eigh", save_input(tmp_path, np.tril(matrix)), "-o", tmp_path / "out.npz", *flags)
    result = np.load(tmp_path / "out.npz")
    assert list(result) == ["values"]
    np.testing.assert_allclose(result["values"], np.linalg.eigvalsh(matrix), atol=1e-13)


@pytest.mark.parametrize("shape", [(0, 3, 3), (0, 0), (1, 1)])
def test_eigh_accepts_empty_and_scalar_matrices(dspk, tmp_path, shape):
    dspk("eigh", save_input(tmp_path, np.full(shape, -2.0)), "-o", tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["values"], np.full(shape[:-1], -2.0), strict=True)


@pytest.mark.parametrize(
    ("command", "array", "cause"),
    [
        ("eigh", np.ones((3, 4)), "3, 4"),
        ("eigh", np.stack([np.eye(2), np.full((2, 2), np.nan)]), "matrix 1"),
        ("eigh", np.triu(np.ones((3, 3))), "symmetric"),
        ("zca", np.diag([1.0, -1.0]), "not positive semidefinite"),
    ],
)
def test_invalid_matrix_names_cause_and_writes_no_output(dspk, tmp_path, command, array, cause):
    assert cause in dspk.assert_command_fails(command, save_input(tmp_path, array), "-o", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["input.npy"]


def test_eigh_reads_large_big_endian_fortran_batch(dspk, tmp_path):
    diagonals = np.sort(np.random.default_rng(0).integers(-999, 999, (20_001, 2)))[:, ::-1]
    matrices = np.asfortranarray(diagonals[:, :, None] * np.eye(2), ">i2")
    dspk("eigh", save_input(tmp_path, matrices), "-o", tmp_path / "out.npz", "--values-only")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["values"], diagonals, atol=1e-11)


def test_npy_with_trailing_bytes_is_rejected(dspk, tmp_path):
    path = save_input(tmp_path, np.eye(2))
    path.write_bytes(path.read_bytes() * 2)
    assert "160 bytes after its array" in dspk.assert_command_fails("eigh", path, "-o", tmp_path / "out.npz")


def test_existing_output_is_replaced_only_with_force(dspk, tmp_path):
    source, output = save_input(tmp_path, 4 * np.eye(2)), tmp_path / "w.npy"
    output.write_text("existing")
    assert "--force" in dspk.assert_command_fails("zca", source, "-o", output)
    assert output.read_text() == "existing"
    dspk("zca", source, "-o", output, "--force")
    np.testing.assert_allclose(np.load(output), np.eye(2) / 2)


@pytest.mark.parametrize(("flags", "rank"), [(["zca"], 9), (["cholesky"], 9), (["pca", "--rank", 4], 4)])
def test_zca_whitens_a_batch(dspk, tmp_path, flags, rank):
    covariances = np.array([np.cov(trial.T) for trial in generate_correlated(3, 100, 9)])
    dspk("zca", save_input(tmp_path, covariances), "-o", tmp_path / "w.npy", "--method", *flags)
    matrices = np.load(tmp_path / "w.npy")
    assert matrices.shape == (3, rank, 9)
    assert np.abs(matrices @ covariances @ matrices.mT - np.eye(rank)).max() < 1e-10


@pytest.mark.parametrize(("name", "oracle"), [("ledoit-wolf", ledoit_wolf), ("oas", oas)])
def test_shrinkage_matches_scikit_learn(dspk, tmp_path, name, oracle):
    trials = generate_correlated(3, 15, 20)
    dspk("zca", save_input(tmp_path, trials), "-o", tmp_path / "w.npy", "--from-samples", "--shrinkage", name)
    for matrix, trial in zip(np.load(tmp_path / "w.npy"), trials, strict=True):
        np.testing.assert_allclose(np.linalg.inv(matrix @ matrix), oracle(trial)[0], rtol=0, atol=1e-9)


def test_zca_whitens_ill_conditioned_meg_covariance(dspk, data_directory, tmp_path):
    source = data_directory / "covariance/test_erm-cov.npy"
    covariance = np.load(source)
    dspk("zca", source, "-o", tmp_path / "w.npy")
    matrix = np.load(tmp_path / "w.npy")
    assert np.abs(matrix @ covariance @ matrix.T - np.eye(366)).max() < 1e-4
