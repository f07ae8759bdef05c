"""The kernel cache, which only CUDA fills."""

import pytest

pytestmark = pytest.mark.cuda

SOLVE = """
assert np.allclose(dspk.eigvalsh([[2.0, 1], [1, 2]], device="cuda"), [1, 3])
assert np.allclose(dspk.covariance([[1.0], [5]], device="cuda"), 4)
"""


def test_kernels_are_cached_and_recompiled_if_corrupt(run_script, tmp_path):
    def run_and_list_written_files():
        before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("dspk/*/*")}
        run_script(SOLVE, XDG_CACHE_HOME=str(tmp_path))
        return [path for path in tmp_path.glob("dspk/*/*") if path.stat().st_mtime_ns != before.get(path)]

    kernels = run_and_list_written_files()
    assert len(kernels) >= 2 and not run_and_list_written_files()
    for path in kernels:
        contents = path.read_bytes()
        path.write_bytes(contents[: len(contents) // 2].ljust(len(contents), b"\0"))
    assert len(run_and_list_written_files()) == len(kernels)


def test_failed_cache_write_does_not_affect_results(run_script, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    run_script(limit + SOLVE, XDG_CACHE_HOME=str(tmp_path), CUDA_CACHE_DISABLE="1")
    assert {path.stat().st_size for path in tmp_path.glob("dspk/*/*")} == {100}
    run_script(SOLVE, XDG_CACHE_HOME=str(tmp_path))
