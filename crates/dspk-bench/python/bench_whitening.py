"""Whitening against torch and SciPy."""

import shutil
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import cusolver
import inputs
import numpy as np
import scipy.signal
import torch
import torch_whitening
from inputs import BLOCK_LEN, SAMPLE_RATE
from numpy.typing import NDArray
from result_file import Labels
from server import Context
from timing import time_median, time_median_cuda, time_process
from torch_whitening import STREAM_BLOCK_COUNT


def time_gpu_peers(channel_count: int) -> Iterator[tuple[str, str, NDArray[Any], float]]:
    """Yields each operation's label, its `dspk-bench` request and input, and the peer's time."""
    block = inputs.generate_recording(BLOCK_LEN, channel_count)
    preprocess, device_block = torch_whitening.Preprocessor("cuda"), torch.from_numpy(block).cuda()
    filtered = preprocess(device_block).contiguous()
    covariance = filtered @ filtered.T / BLOCK_LEN
    fit = torch_whitening.plan_local_fit(covariance)
    matrix, host_covariance = fit(), covariance.cpu().numpy()
    whiten_ms = time_median_cuda(lambda: matrix @ preprocess(device_block))

    def time_stream(is_pinned: bool) -> float:
        run = torch_whitening.plan_stream(torch.from_numpy(block), matrix, is_pinned=is_pinned)
        return time_median(run) / STREAM_BLOCK_COUNT

    yield "Whiten", "signal block", block, whiten_ms
    yield "Pinned to pinned, int16", "signal pinned", block, time_stream(True)
    if channel_count == 384:
        yield "Pageable to pinned, int16", "signal sustained", block, time_stream(False)
        yield "Whiten, Kilosort's recipe", "signal block kilosort4", block, whiten_ms
        yield "Covariance", "covariance", filtered.T.cpu().numpy(), time_median_cuda(lambda: filtered @ filtered.T)
        yield "Local fit", "local fit", host_covariance, time_median_cuda(fit)
        yield "Global fit", "global fit", host_covariance, cusolver.time_fastest_solver(covariance[None])


def time_gpu_blocks(context: Context) -> None:
    for channel_count in [384, 4, 32, 64, 1536]:
        servers = context.select_servers("cuda", "wgpu") if channel_count == 384 else context.select_servers("cuda")
        for operation, work, array, peer_ms in list(time_gpu_peers(channel_count)) if servers else []:
            labels: Labels = {"operation": operation, "channel_count": channel_count}
            # wgpu's staging buffers may be in device memory, in which case the pinned case has no transfer to time.
            for server in (server for server in servers if (server.runtime, work) != ("wgpu", "signal pinned")):
                dspk_ms = server.time_array(work, array)["ms"]
                context.recorder.add_row("whitening", server.runtime, labels, dspk_ms, {"torch": peer_ms})
        if channel_count == 384 and context.select_servers("cuda"):
            run = torch_whitening.plan_transfers(torch.from_numpy(inputs.generate_recording(BLOCK_LEN, channel_count)))
            labels = {"operation": "Transfers only, one block each way concurrently", "channel_count": channel_count}
            transfer_ms = time_median(run) / STREAM_BLOCK_COUNT
            context.recorder.add_row("whitening", "cuda", labels, None, {"torch": transfer_ms})


def time_cpu_peers(block: NDArray[np.int16]) -> dict[str, float]:
    preprocess, matrix = torch_whitening.Preprocessor("cpu"), torch.randn(block.shape[1], block.shape[1])
    sections = scipy.signal.butter(3, 300, "high", fs=SAMPLE_RATE, output="sos").astype(np.float32)

    def whiten_with_scipy() -> object:
        filtered = scipy.signal.sosfiltfilt(sections, block.astype(np.float32), axis=0)
        return (filtered - np.median(filtered, axis=1, keepdims=True)) @ matrix.numpy().T

    scipy_ms = time_median(whiten_with_scipy)
    return {"SciPy": scipy_ms, "torch": time_median(lambda: matrix @ preprocess(torch.from_numpy(block)))}


def time_cpu_blocks(context: Context) -> None:
    for server, channel_count in product(context.select_servers("cpu"), [4, 32, 64, 384]):
        block = inputs.generate_recording(BLOCK_LEN, channel_count)
        peer_ms, dspk_ms = time_cpu_peers(block), server.time_array("signal block", block)["ms"]
        labels: Labels = {"operation": "Whiten", "channel_count": channel_count}
        context.recorder.add_row("whitening", "cpu", labels, dspk_ms, peer_ms)


def time_steps(context: Context) -> None:
    """Each step on one block of 384 channels, and the causal whitener on 1 ms."""
    block = inputs.generate_recording(BLOCK_LEN, 384)
    for server in context.servers:
        times = server.time_array("signal stages", block) | {"causal": server.time_array("signal latency", block)["ms"]}
        for step, dspk_ms in times.items():
            context.recorder.add_row("whitening_steps", server.runtime, {"step": step}, dspk_ms)


def time_robustness(context: Context) -> None:
    for server, channel_count in product(context.servers, [384, 32]):
        times = server.time_array("signal robustness", inputs.generate_recording(BLOCK_LEN, channel_count))
        for case, dspk_ms in times.items():
            labels: Labels = {"channel_count": channel_count, "case": case}
            context.recorder.add_row("whitening_robustness", server.runtime, labels, dspk_ms)


def write_recording(context: Context, block: NDArray[np.int16], sample_count: int) -> tuple[Path, list[object]]:
    """Writes `sample_count` samples by repeating `block`. Returns the path, and the command that whitens it."""
    path, positions_path = context.scratch_directory / "recording.bin", context.scratch_directory / "positions.npy"
    np.save(positions_path, inputs.generate_positions(block.shape[1]))
    with path.open("wb") as file:
        for start in range(0, sample_count, len(block)):
            file.write(block[: sample_count - start].data)
    layout = ["--channels", block.shape[1], "--sample-rate", SAMPLE_RATE, "--positions", positions_path]
    return path, [context.binary_directory / "dspk", "whiten", path, *layout]


def time_last_run(command: list[object], output_directory: Path, run_count: int) -> tuple[float, float]:
    """`time_process` for the last of `run_count` runs. Earlier runs fill the kernel cache."""
    for _ in range(run_count):
        output_directory.mkdir(exist_ok=True)
        measurement = time_process(command)
        shutil.rmtree(output_directory)
    return measurement


def time_channel_scaling(context: Context) -> None:
    output_directory = context.scratch_directory / "output"
    for channel_count in [410, 4096]:
        block = inputs.generate_recording(SAMPLE_RATE + 7, channel_count)
        _, command = write_recording(context, block, 10 * len(block))
        for server in context.servers:
            options = ["-o", output_directory, "--runtime", server.runtime]
            dspk_ms, _ = time_last_run([*command, *options], output_directory, 2)
            context.recorder.add_row("whitening_scaling", server.runtime, {"channel_count": channel_count}, dspk_ms)


def time_files(context: Context) -> None:
    output_directory, block = context.scratch_directory / "output", inputs.generate_recording(60_000, 384)
    for seconds in context.file_seconds:
        path, command = write_recording(context, block, int(seconds * SAMPLE_RATE))
        peer_command = [sys.executable, torch_whitening.__file__, path, output_directory / "whitened.bin", 384]
        peer_ms = {"torch": time_last_run(peer_command, output_directory, 2)[0]} if seconds == 60 else {}
        for server in context.servers:
            options = ["-o", output_directory, "--runtime", server.runtime]
            dspk_ms, peak_mib = time_last_run([*command, *options], output_directory, 1 if seconds > 60 else 2)
            labels: Labels = {"duration": f"{seconds:g} s"}
            context.recorder.add_row("whitening_files", server.runtime, labels, dspk_ms, peer_ms, peak_mib=peak_mib)
