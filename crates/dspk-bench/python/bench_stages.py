"""Filters, resampling and spatial operators against torch, CuPy and SciPy."""

import json
from collections.abc import Callable
from typing import Any

import inputs
import numpy as np
import scipy.signal
import torch
from numpy.typing import NDArray
from server import Context, Server
from stages_peers import CpuPeers, GpuPeers, Operation, Peers
from timing import Call, time_median, time_median_cuda

CHANNEL_COUNT = 384


def design_operations() -> dict[str, Operation]:
    rate, positions, shape = inputs.SAMPLE_RATE, inputs.generate_positions(CHANNEL_COUNT), (CHANNEL_COUNT,) * 2
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    annuli = [np.flatnonzero((row > 30) & (row <= 55)).tolist() for row in distances]
    dense, sparse = np.random.default_rng(0).standard_normal(shape), np.zeros(shape)
    np.put_along_axis(sparse, inputs.find_nearest_channels(CHANNEL_COUNT), dense[:, :32], axis=1)

    def from_sos(sections: NDArray[Any]) -> Operation:
        return ("sections", sections.tolist())

    return {
        "High-pass, 300 Hz, order 3": from_sos(scipy.signal.butter(3, 300, "high", fs=rate, output="sos")),
        "Notch, 50 Hz, Q 30": from_sos(np.concatenate(scipy.signal.iirnotch(50, 30, rate))[None]),
        "Band-stop, 45 to 55 Hz, order 2": from_sos(scipy.signal.butter(2, [45, 55], "stop", fs=rate, output="sos")),
        "Elliptic low-pass, order 8": from_sos(scipy.signal.ellip(8, 0.1, 80, 6000, fs=rate, output="sos")),
        "FIR, 101 taps": ("taps", scipy.signal.firwin(101, 6000, fs=rate).tolist()),
        "FIR, 1001 taps": ("taps", scipy.signal.firwin(1001, 300, fs=rate).tolist()),
        "Resample to 2.5 kHz": ("resample", [1, 12]),
        "Resample to 25 kHz": ("resample", [5, 6]),
        "Local median": ("neighbours", ["median", annuli]),
        "Local mean": ("neighbours", ["mean", annuli]),
        "Matrix, 32 non-zeros per row": ("matrix", sparse.ravel().tolist()),
        "Matrix, dense": ("matrix", dense.ravel().tolist()),
    }


def time_stages(context: Context) -> None:
    block = inputs.generate_recording(inputs.BLOCK_LEN, CHANNEL_COUNT).astype(np.float32)
    operations = design_operations()
    request = "stages " + json.dumps({name: dict([operation]) for name, operation in operations.items()})

    def time_device(device: str, servers: list[Server], peers: Peers, time_call: Callable[[Call], float]) -> None:
        replies = {server.runtime: server.time_array(request, block) for server in servers}
        source = torch.from_numpy(block).to(device)
        target = torch.empty_like(source)
        copy_ms = time_call(lambda: target.copy_(source))
        for name, (kind, argument) in operations.items():
            peer_ms = {peer: time_call(run) for peer, run in peers.plan_operation(kind, argument).items()}
            output_fraction = argument[0] / argument[1] if kind == "resample" else 1
            for runtime, reply in replies.items():
                dspk_ms = reply[name]["ms"]
                metrics = {"bandwidth_percent": 100 * (1 + output_fraction) / 2 * copy_ms / dspk_ms}
                context.recorder.add_row("stages", runtime, {"operation": name}, dspk_ms, peer_ms, **metrics)
        for runtime in replies:
            gb_per_s = 2e-6 * block.nbytes / copy_ms
            context.recorder.add_row("stages", runtime, {"operation": "Memory copy"}, bandwidth_gb_per_s=gb_per_s)

    if inputs.HAS_CUDA and (servers := context.select_servers("cuda", "wgpu")):
        time_device("cuda", servers, GpuPeers(block), time_median_cuda)
    if servers := context.select_servers("cpu"):
        time_device("cpu", servers, CpuPeers(block), time_median)
