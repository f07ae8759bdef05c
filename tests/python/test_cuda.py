"""CUDA tensors by DLPack."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import dspk
import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from synthetic import RATE, generate_laplacian, generate_spd

pytestmark = pytest.mark.cuda

# Delays a stream, so that work which does not synchronise with it runs first.
STALL_CYCLES = 100_000_000


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")


@pytest.fixture
def forbid_host_transfers(monkeypatch):
    for name in (
        "dspk._arrays.HostArrayAdapter.upload_array",
        "dspk._arrays.HostArrayAdapter.download_array",
        "dspk._samples.to_numpy",
    ):
        monkeypatch.setattr(name, lambda *_: pytest.fail("the data went through the host"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
def test_eigh_accepts_any_gpu_layout_and_type(cupy, forbid_host_transfers, dtype):
    a = np.random.default_rng(0).integers(-9, 9, (3, 4, 10, 10)).astype(dtype)
    slices = [np.s_[:, :, :5, :5], np.s_[1, 1:, ::2, 1::2], np.s_[2, 3, 5:, 5:], np.s_[:0], np.s_[1:2, 1:]]
    for on_gpu in (torch.from_numpy(a).cuda(), cupy.asarray(a)):
        for index in slices:
            values, vectors = dspk.eigh(on_gpu[index].swapaxes(-1, -2))
            assert type(values) is type(vectors) is type(on_gpu) and values.device == on_gpu.device
            expected = np.linalg.eigvalsh(a[index].astype(float), "U")
            assert_allclose(torch.from_dlpack(values).cpu().numpy(), expected, atol=1e-4)


def test_inputs_of_changing_size_do_not_overwrite_earlier_results():
    batches = [torch.from_numpy(generate_spd(count, 4)).cuda() * count for count in (1, 2, 3, 1, 900, 1000, 600, 900)]
    for a, (values, vectors) in [(a, dspk.eigh(a)) for a in batches]:
        torch.testing.assert_close(vectors * values[:, None] @ vectors.mT, a)


def test_input_copy_waits_for_torch_stream():
    source, a = (
        torch.from_numpy(generate_spd(100, 5)).cuda(),
        torch.zeros(100, 5, 5, dtype=torch.float64, device="cuda"),
    )
    expected = dspk.eigvalsh(source)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        a.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(STALL_CYCLES)
            a.copy_(source)
            assert torch.equal(dspk.eigvalsh(a), expected)


def test_input_copy_waits_for_cupy_stream(cupy):
    source, a = cupy.asarray(generate_spd(100, 5)), cupy.zeros((100, 5, 5))
    expected = dspk.eigvalsh(source).get()
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        a[...] = 0
        cupy.cuda.Device().synchronize()
        with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr) if stream.ptr else None):
            torch.cuda._sleep(STALL_CYCLES)
            a[...] = source
            assert_array_equal(dspk.eigvalsh(a).get(), expected)


def test_fit_waits_for_the_producer_stream(synthetic):
    source = torch.tensor(synthetic.samples).cuda()
    expected, x = dspk.Whitener(RATE).fit(source).components_, torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL_CYCLES)
        x.copy_(source)
        assert_array_equal(dspk.Whitener(RATE).fit(x).components_, expected)


def test_released_result_is_not_reused_while_a_stream_reads_it():
    double = dspk.Pipeline().mix(2 * np.eye(64))
    ones, zeros = torch.ones(400_000, 64, device="cuda"), torch.zeros(400_000, 64, device="cuda")
    copy, result = torch.empty_like(ones), double.apply(ones)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5 * STALL_CYCLES)
        copy.copy_(result)
    del result
    for _ in range(4):
        double.apply(zeros)
    torch.cuda.synchronize()
    assert (copy == 2).all()


def test_memory_is_reused_and_released():
    a, device = torch.eye(32, device="cuda").repeat(10_000, 1, 1), dspk.Device("cuda")

    def get_reserved_after(call_count):
        for _ in range(call_count):
            dspk.eigh(a)
        return device.memory_reserved()

    steady_state_bytes = get_reserved_after(20)
    assert get_reserved_after(200) <= steady_state_bytes
    device.release_memory()
    assert device.memory_reserved() < steady_state_bytes


def test_whitener_processes_cuda_tensors_without_host_transfers(synthetic, cupy, request, monkeypatch):
    whitener = dspk.Whitener(RATE, synthetic.positions, device="cuda").fit(synthetic.samples)
    expected, tensor = whitener.transform(synthetic.samples), torch.tensor(synthetic.samples).cuda()
    kilosort = dspk.Whitener(RATE, synthetic.positions, preset="kilosort4", device="cuda").fit(synthetic.samples)
    expected_kilosort = kilosort.transform(synthetic.samples)
    request.getfixturevalue("forbid_host_transfers")
    assert_array_equal(dspk.Whitener(RATE, synthetic.positions).fit(tensor).components_, whitener.components_)
    assert_allclose(kilosort.transform(tensor).cpu().numpy(), expected_kilosort, atol=1e-4)
    monkeypatch.setattr("dspk._pipeline._MAX_CHUNK_ELEMENT_COUNT", 400_000)
    assert_allclose(whitener.transform(tensor, start=7, stop=25_000).cpu().numpy(), expected[7:25_000], atol=1e-4)
    monkeypatch.setattr("dspk._pipeline._MAX_CHUNK_ELEMENT_COUNT", 1 << 27)
    for x in (tensor, tensor.T.contiguous().T, tensor.double(), cupy.asarray(synthetic.samples)):
        assert_allclose(torch.from_dlpack(whitener.transform(x)).cpu().numpy(), expected, atol=1e-4)
    assert whitener.inverse_transform(whitener.transform(tensor)).is_cuda
    assert whitener.transform(tensor[:7], int16_scale=200).dtype == torch.int16
    moments = dspk.CovarianceAccumulator().add(tensor)
    assert_allclose(moments.covariance, np.cov(synthetic.samples.T, bias=True), atol=1e-2)
    assert dspk.oas(tensor[:100].float()).shrinkage.shape == ()


def test_sparse_solves_stay_on_the_gpu(cupy, forbid_host_transfers):
    a, b = generate_laplacian(20), np.random.default_rng(0).normal(size=(400, 2))
    on_gpu = importlib.import_module("cupyx.scipy.sparse").csr_matrix(scipy.sparse.csr_matrix(a))
    for matrix, right in [(a, torch.from_numpy(b).cuda()), (on_gpu, cupy.asarray(b))]:
        x, info = dspk.cg(matrix, right)
        assert info == 0 and type(x) is type(dspk.ic0(matrix, device="cuda").solve(right[:, 1])) is type(right)
        assert_allclose(a @ torch.from_dlpack(x).cpu().numpy(), b, atol=1e-6)


def test_device_other_than_the_tensors_is_rejected():
    with pytest.raises(ValueError, match="cuda:0"):
        dspk.eigh(torch.eye(3, device="cuda"), device="cpu")


def test_results_outlive_the_interpreter(run_script):
    assert "2.0" in run_script("""
        import torch, cupy
        results = dspk.eigh(torch.eye(4, device="cuda") * 2), dspk.eigh(cupy.asarray(np.eye(4)))
        print(results[0][0][0].item())
    """)


def test_schur_and_events_stay_on_the_gpu(synthetic, cupy, request):
    a, pipeline = np.random.default_rng(0).normal(size=(3, 6, 6)), dspk.Pipeline(RATE).highpass(300)
    options = {"positions": synthetic.positions, "pipeline": pipeline}

    def compute_results(a, x):
        peaks = dspk.detect_peaks(x, **options)
        waves = dspk.waveforms(x, peaks, **options)
        scores = dspk.WaveformComponents(waves, 40, 1).transform(waves)
        quantiles = dspk.quantiles(x, 0.3, stretches=[(5, 900), (2000, 2500)])
        no_peaks = dspk.detect_peaks(x, threshold=1e3, **options)
        return [*dspk.schur(a, sort="lhp"), *dspk.eig(a), *peaks, *waves[:2], scores, quantiles, *no_peaks]

    expected = compute_results(a, synthetic.samples)
    request.getfixturevalue("forbid_host_transfers")
    for upload in (lambda array: torch.tensor(array).cuda(), cupy.asarray):
        for actual, reference in zip(compute_results(upload(a), upload(synthetic.samples)), expected, strict=True):
            assert torch.from_dlpack(actual).is_cuda
            assert_allclose(torch.from_dlpack(actual).cpu().numpy(), reference, atol=0.1)


class Producer:
    """A CuPy array of another library, whose `__dlpack__` has no `max_version`."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.device = array, array.shape, array.dtype, array.device

    def __array_namespace__(self):
        return importlib.import_module("cupy")

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def test_unversioned_dlpack_producer_is_accepted(cupy, forbid_host_transfers):
    a = generate_spd(7, 5)
    assert_allclose(dspk.eigvalsh(Producer(cupy.asarray(a)[2:])).get(), np.linalg.eigvalsh(a[2:]))


def test_threads_with_separate_streams_get_correct_results():
    def compute_error(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.eye(8, device="cuda").repeat(20_000, 1, 1)
            errors = [(dspk.eigvalsh(a * (seed + step)) - seed - step).abs().max() for step in range(20)]
            return torch.stack(errors).max().item()

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(compute_error, range(1, 17))) < 1e-4
