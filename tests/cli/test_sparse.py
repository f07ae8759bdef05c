"""`dspk ic0` and `dspk solve` against SciPy."""

import re

import numpy as np
import pytest
from scipy import io, sparse
from scipy.sparse.linalg import spsolve

KERSHAW = np.array([[3, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]])
BANNER = "%%MatrixMarket matrix coordinate real general\n"


def generate_laplacian(axis_len=12):
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(axis_len, axis_len))
    return sparse.csr_array(sparse.kronsum(line, line, "csr"))


def save_matrix(directory, matrix, **options):
    io.mmwrite(directory / "A.mtx", matrix, **options)
    return directory / "A.mtx"


def assert_ic0_factor(path, matrix):
    factor, dense = io.mmread(path).toarray(), matrix.toarray()
    np.testing.assert_array_equal(factor != 0, np.tril(dense != 0))
    np.testing.assert_allclose((factor @ factor.T)[dense != 0], dense[dense != 0], rtol=1e-14)


@pytest.mark.parametrize(
    ("stored", "options", "flags"),
    [
        (generate_laplacian(), {"symmetry": "symmetric"}, []),
        (generate_laplacian().astype(int), {"symmetry": "general"}, []),
        (generate_laplacian().toarray(), {"symmetry": "symmetric"}, []),
        (generate_laplacian().toarray(), {"symmetry": "general"}, []),
        (sparse.triu(generate_laplacian()), {}, ["--triangle", "upper"]),
    ],
)
def test_ic0_reads_every_storage(dspk, tmp_path, stored, options, flags):
    dspk("ic0", save_matrix(tmp_path, stored, **options), "-o", tmp_path / "L.mtx", *flags)
    assert_ic0_factor(tmp_path / "L.mtx", generate_laplacian())


def test_irregular_case_and_whitespace_are_accepted(dspk, tmp_path):
    text = "\ufeff%%matrixmarket  MATRIX coordinate Real Symmetric\n%\n\n 2 2 3\n1\t1 4\n% note\n\n1 2 +2.\n2 2 1E1"
    (tmp_path / "A.mtx").write_bytes(text.replace("\n", "\r\n").encode())
    dspk("ic0", tmp_path / "A.mtx", "-o", tmp_path / "L.mtx")
    np.testing.assert_array_equal(io.mmread(tmp_path / "L.mtx").toarray(), [[2, 0], [1, 3]])


def test_multicolour_factor_requires_permutation_output(dspk, tmp_path):
    command = [
        "ic0",
        save_matrix(tmp_path, generate_laplacian()),
        "-o",
        tmp_path / "L.mtx",
        "--ordering",
        "multicolour",
    ]
    assert "--permutation" in dspk.assert_command_fails(*command)
    assert "2 levels" in dspk(*command, "--permutation", tmp_path / "P.npy").stdout
    order = np.load(tmp_path / "P.npy")
    assert_ic0_factor(tmp_path / "L.mtx", generate_laplacian()[order][:, order])


def test_breakdown_is_always_reported(dspk, tmp_path):
    command = ["ic0", save_matrix(tmp_path, sparse.coo_array(KERSHAW)), "-o", tmp_path / "L.mtx", "--force"]
    assert "row 3" in dspk.assert_command_fails(*command)
    assert not (tmp_path / "L.mtx").exists()
    assert "pivots replaced 1, after a breakdown at row 3" in dspk(*command, "--breakdown", "replace").stdout
    shift = float(re.search(r"shift (\S+)", dspk(*command, "--breakdown", "shift").stdout)[1])
    assert_ic0_factor(tmp_path / "L.mtx", sparse.csr_array(KERSHAW + 3 * shift * np.eye(4)))


@pytest.mark.parametrize("shape", [(144,), (144, 3)])
def test_solve_preserves_right_hand_side_shape(dspk_on_each_runtime, tmp_path, shape):
    rhs = np.random.default_rng(0).standard_normal(shape)
    np.save(tmp_path / "B.npy", rhs)
    arguments = ["--rhs", tmp_path / "B.npy", "--tolerance", "1e-12", "-o", tmp_path / "X.npy"]
    assert "converged" in dspk_on_each_runtime("solve", save_matrix(tmp_path, generate_laplacian()), *arguments).stdout
    np.testing.assert_allclose(np.load(tmp_path / "X.npy"), spsolve(generate_laplacian(), rhs), atol=1e-10, strict=True)


@pytest.mark.parametrize(("name", "is_shifted"), [("494_bus", False), ("LFAT5", True), ("bcsstk13", True)])
def test_public_matrices_are_solved(dspk, data_directory, tmp_path, name, is_shifted):
    path = data_directory / "mtx" / f"{name}.mtx"
    stdout = dspk("solve", path, "-o", tmp_path / "X.npy").stdout
    residual = np.sqrt(np.mean((io.mmread(path) @ np.load(tmp_path / "X.npy") - 1) ** 2))
    assert residual < 1e-8
    assert float(re.search(r"true residual (\S+),", stdout)[1]) == pytest.approx(residual, rel=0.05)
    assert ("shift 0 " not in stdout) == is_shifted


def test_solve_reports_stagnation_and_failure(dspk, tmp_path):
    command = ["solve", save_matrix(tmp_path, generate_laplacian()), "-o", tmp_path / "X.npy"]
    assert "did not converge" in dspk.assert_command_fails(*command, "--max-iterations", 2)
    np.save(tmp_path / "B.npy", np.ones((3, 144)))
    assert "(144, k)" in dspk.assert_command_fails(*command, "--rhs", tmp_path / "B.npy")
    assert not (tmp_path / "X.npy").exists()
    process = dspk(*command, "--tolerance", "1e-18")
    assert "stalled" in process.stderr and "backward error" in process.stdout
    save_matrix(tmp_path, generate_laplacian() - sparse.eye_array(144))
    assert "not positive definite" in dspk.assert_command_fails(*command, "--force")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1 is not a Matrix Market banner"),
        (BANNER.replace("real", "complex") + "1 1 1\n1 1 1 0\n", "`complex`"),
        (BANNER + "% only a comment\n", "ends before"),
        (BANNER + "2 2\n", "line 2 should give"),
        (BANNER + "2 2 99999999999999\n1 1 1\n", "line 2 declares 99999999999999 entries"),
        (BANNER + "2 2 3\n1 1 1\n2 2 1\n", "ends after 2 of the 3"),
        (BANNER + "2 2 1\n1 1 1\n2 2 1\n", "line 4 is past"),
        (BANNER + "2 2 2\n1 1 1\n2 2 1,5\n", "line 4 should be"),
        (BANNER + "2 2 2\n0 0 1\n1 1 1\n", "line 3 should be"),
        (BANNER + "2 2 2\n1 1 1\n3 2 1\n", "row 3 and column 2, is outside"),
        (BANNER + "2 2 2\n1 1 1\n2 2 nan\n", "row 2 and column 2, is NaN"),
        (BANNER + "2 3 2\n1 1 1\n2 2 1\n", "not square"),
        (BANNER + "99999999 99999999 1\n1 1 1\n", "row 1 (counted from 0) has no diagonal"),
        (BANNER + "2 2 3\n1 1 1\n2 1 0.5\n2 2 1\n", "not symmetric"),
        (BANNER.replace("general", "symmetric") + "2 2 4\n1 1 4\n2 1 1\n1 2 1\n2 2 4\n", "lists both"),
    ],
)
def test_invalid_file_error_names_location(dspk, tmp_path, text, cause):
    (tmp_path / "A.mtx").write_text(text)
    message = dspk.assert_command_fails("ic0", tmp_path / "A.mtx", "-o", tmp_path / "L.mtx")
    assert cause in message and "A.mtx" in message
