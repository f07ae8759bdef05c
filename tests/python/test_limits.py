"""Each limit raises a specific error before any large allocation, and a failed allocation raises MemoryError."""

import textwrap

import pytest

PREAMBLE = """
import resource, scipy.sparse

def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)

def limit_memory(extra_bytes):
    used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (1024 * used + extra_bytes,) * 2)

def print_outcome(call):
    try:
        print("success", *str(eval(call)).split())
    except Exception as error:
        print(type(error).__name__, error)

x, line = ones(100, 4), np.c_[np.zeros(8193), np.arange(8193)]
pipeline = dspk.Pipeline(30_000)
"""

# Each call, and the limit that its error must name.
LIMITS_BY_CALL = {
    "dspk.eigh(ones(30_000, 30_000))": "8192",
    "dspk.whitening_matrix(ones(8193, 8193))": "8192",
    "dspk.local_whitening_matrix(ones(30_000, 30_000), [[0]] * 30_000)": "8192",
    "dspk.schur(ones(30_000, 30_000))": "4096",
    "dspk.eigh(np.eye(2), max_sweeps=1001)": "1000",
    "dspk.covariance(ones(100_000, 8193))": "8192",
    "dspk.Whitener(30_000).fit(ones(100_000, 8193))": "8192",
    "pipeline.local_reference(line).apply(ones(10, 8193))": "8192",
    "pipeline.apply(ones(10, 10**9))": "65536",
    "dspk.levels(ones(10**15, 4))": "16777216",
    "pipeline.highpass(1e-3).apply(x)": "33554432",
    "pipeline.highpass(300, order=10**9).apply(x)": "12",
    "pipeline.sosfiltfilt([[1, 0, 0, 1, 0, 0]] * 25).apply(x)": "24",
    "pipeline.fir(10**9 + 1, 300).apply(x)": "262144",
    "pipeline.resample(10**9 + 7, 1).apply(x)": "10000",
    "dspk.quantiles(ones(2**32, 1), 0.5)": "4294967295",
    "dspk.quantiles(x, np.zeros(1025))": "1024",
    "dspk.detect_peaks(x, 30_000, noise=1, exclusion_ms=1e9)": "65536",
    "dspk.waveforms(x, ([5], [0]), 30_000, after_ms=1e9)": "65536",
    "dspk.WaveformComponents(dspk.Waveforms(ones(1, 1, 8193), [[0]], 0), 1)": "8192",
    "dspk.ic0(scipy.sparse.coo_array((10**8 + 1, 10**8 + 1)))": "100000000",
    "dspk.cg(scipy.sparse.eye_array(4), np.ones(4), maxiter=10**9)": "16777216",
    "dspk.waveforms(x, np.zeros((2, 10**5), int), 30_000, after_ms=2000)": "2147483648",
}


@pytest.fixture
def run_with_preamble(run_script):
    return lambda source, **env: run_script(PREAMBLE + textwrap.dedent(source), **env).splitlines()


def test_limit_errors_name_the_limit(run_with_preamble):
    # A first call starts the threads, whose stacks count as memory.
    output_lines = run_with_preamble(
        f"""
        dspk.cg(scipy.sparse.eye_array(4), np.ones(4)), pipeline.apply(ones(10**6, 4))
        limit_memory(400 << 20)
        for call in {list(LIMITS_BY_CALL)}:
            print_outcome(call)
        """,
        DSPK_RUNTIME="cpu",
    )
    results = zip(LIMITS_BY_CALL.items(), output_lines, strict=True)
    assert {call: line for (call, limit), line in results if limit not in line} == {}


def test_out_of_memory_raises_and_device_remains_usable(run_with_preamble):
    *failures, after = run_with_preamble(
        """
        wide = np.ones((20_000, 2, 100), "f4")
        long = np.ones((45_000_000, 2), "f4")
        dspk.covariance(wide[:1000]), pipeline.apply(ones(10**6, 4))
        limit_memory(300 << 20)
        for call in "dspk.covariance(wide)", "dspk.covariance(long)", "dspk.covariance(x).tolist()":
            print_outcome(call)
        """,
        DSPK_RUNTIME="cpu",
    )
    assert [failure.split()[0] for failure in failures] == ["MemoryError"] * 2
    assert after == f"success {[[0.0] * 4] * 4}"
