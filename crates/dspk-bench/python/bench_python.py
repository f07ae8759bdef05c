"""The Python package against the Rust calls that it wraps, and against torch, NumPy and SpikeInterface."""

import subprocess
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import inputs
import numpy as np
import torch
from inputs import SAMPLE_RATE
from numpy.typing import NDArray
from server import Context
from timing import time_median, time_median_cuda

# As (batch size, matrix order).
CUDA_SHAPES = [(1, 4), (384, 32), (10_000, 16), (10_000, 32), (384, 96), (1, 384)]
OTHER_SHAPES = [(1, 4), (384, 32), (10_000, 8), (64, 128)]
CHANNEL_COUNT = 384


def select_runtime(context: Context) -> str:
    return (context.select_servers("cuda") or context.servers)[0].runtime


def plan_call(array: NDArray[Any], runtime: str) -> Callable[[Any], Any]:
    import dspk

    if array.ndim == 3:
        return partial(dspk.eigh, device=runtime)
    return dspk.Whitener(SAMPLE_RATE, inputs.generate_positions(CHANNEL_COUNT), device=runtime).fit(array).transform


def time_calls(context: Context) -> None:
    if not find_spec("dspk"):
        print("Skipped: the Python package is not installed. Run `scripts/dev wheel`.")
        return
    runtime = select_runtime(context)
    shapes = CUDA_SHAPES if runtime == "cuda" else OTHER_SHAPES
    cases = {f"`eigh`, {size} × {n}": inputs.generate_matrices("definite", size, n, "float32") for size, n in shapes}
    cases["`Whitener.transform`, one block"] = inputs.generate_recording(inputs.BLOCK_LEN, CHANNEL_COUNT)
    paths = [context.scratch_directory / f"call-{index}.npy" for index in range(len(cases))]
    for path, array in zip(paths, cases.values(), strict=True):
        np.save(path, array)
    stdout = subprocess.check_output([context.binary_directory / "dspk-bench-calls", runtime, *paths], text=True)
    rust_device_ms, rust_host_ms = np.array(stdout.split(), float).reshape(-1, 2).T.tolist()

    def add_call(name: str, call: str, python_ms: float, rust_ms: float, peer_ms: dict[str, float]) -> None:
        metrics = {"rust_ms": rust_ms, "overhead_us": 1e3 * (python_ms - rust_ms)}
        context.recorder.add_row(name, runtime, {"call": call}, python_ms, peer_ms, **metrics)

    if runtime == "cuda":
        for (call, array), rust_ms in zip(cases.items(), rust_device_ms, strict=True):
            tensor = torch.from_numpy(array).cuda()
            python_ms = time_median(partial(plan_call(array, runtime), tensor))
            peer_ms = {"torch": time_median_cuda(partial(torch.linalg.eigh, tensor))} if array.ndim == 3 else {}
            add_call("python_tensors", call, python_ms, rust_ms, peer_ms)
    for (call, array), rust_ms in zip(cases.items(), rust_host_ms, strict=True):
        python_ms = time_median(partial(plan_call(array, runtime), array))
        # NumPy loops over the batch, so the time of the first 100 matrices is scaled up.
        scale = len(array) / len(array[:100])
        peer_ms = {"NumPy": scale * time_median(partial(np.linalg.eigh, array[:100]))} if array.ndim == 3 else {}
        add_call("python_arrays", call, python_ms, rust_ms, peer_ms)


def time_get_traces(context: Context) -> None:
    if not (find_spec("dspk") and find_spec("spikeinterface")):
        print("Skipped: `get_traces` needs the Python package and SpikeInterface.")
        return
    import spikeinterface as si
    import spikeinterface.preprocessing as sp
    from dspk.spikeinterface import preprocess, whiten

    runtime = select_runtime(context)
    raw = si.NumpyRecording(inputs.generate_recording(3 * SAMPLE_RATE, CHANNEL_COUNT), SAMPLE_RATE)
    floats = si.NumpyRecording(raw.get_traces().astype("float32"), SAMPLE_RATE)
    referenced = sp.common_reference(sp.bandpass_filter(raw, dtype="float32"))
    chunk_options = {"seed": 0, "num_chunks_per_segment": 2}
    pairs = {
        "`whiten`": (sp.whiten(floats, **chunk_options), whiten(floats, device=runtime, **chunk_options)),
        "`bandpass_filter`, `common_reference` and `whiten`": (
            sp.whiten(referenced, **chunk_options),
            preprocess(raw, preset="spikeinterface", device=runtime),
        ),
    }
    for steps, pair in pairs.items():
        peer_ms, dspk_ms = (time_median(partial(item.get_traces, 0, SAMPLE_RATE, 2 * SAMPLE_RATE)) for item in pair)
        context.recorder.add_row("python_get_traces", runtime, {"steps": steps}, dspk_ms, {"SpikeInterface": peer_ms})
