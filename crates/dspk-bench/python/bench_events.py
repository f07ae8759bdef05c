"""Statistics, peaks, waveforms and components of one block, against the peers and the memory bandwidth."""

import math
from collections.abc import Callable
from importlib.util import find_spec

import inputs
import numpy as np
import torch
from events_peers import Array, CuPy, NumPy, Peer, SpikeInterface, Torch
from numpy.typing import NDArray
from server import Context, Server
from timing import time_median

CHANNEL_COUNT, SPIKE_COUNT = 384, 8000

# Each operation's label, and dspk's number of passes over the block. Those with none read and write waveforms.
OPERATIONS = {
    "levels": ("Mean and RMS", 1),
    "quantile": ("One quantile", 4),
    "noise": ("Noise level", 8),
    "by_channel": ("Peaks, by channel", 1),
    "exclusive": ("Peaks, locally exclusive", 1),
    "waveforms": ("Waveforms", 0),
    "components": ("Five components, fitted and projected", 0),
}


def generate_spiking_block() -> NDArray[np.float32]:
    """Noise of unit variance, and about ten spikes per second per channel."""
    rng, positions, lags = np.random.default_rng(0), inputs.generate_positions(CHANNEL_COUNT), np.arange(40)
    block = rng.standard_normal((inputs.BLOCK_LEN, CHANNEL_COUNT), dtype=np.float32)
    waveform = 0.3 * np.exp(-(((lags - 22) / 8) ** 2)) - np.exp(-(((lags - 10) / 4) ** 2))
    starts = rng.integers(100, inputs.BLOCK_LEN - 140, SPIKE_COUNT)
    for start, centre in zip(starts, rng.integers(CHANNEL_COUNT, size=SPIKE_COUNT), strict=True):
        channels = slice(max(centre - 10, 0), centre + 11)
        amplitudes = rng.uniform(6, 20) * np.exp(-np.linalg.norm(positions[channels] - positions[centre], axis=1) / 25)
        block[start : start + 40, channels] += np.outer(waveform, amplitudes)
    block[:64] = block[-64:] = 0
    return block


def time_peer(peer: Peer, operation: str, dspk_checksum: float) -> float:
    """The time of the peer's fastest implementation. Fails if any checksum differs from dspk's."""

    def time_implementation(run: Callable[[], Array]) -> float:
        result = run()
        checksum = float((result**2 if operation == "components" else abs(result)).sum())
        if not math.isclose(checksum, dspk_checksum, rel_tol=1e-4):
            raise RuntimeError(f"{operation}: {peer.name}'s checksum is {checksum}, and dspk's is {dspk_checksum}")
        # Like dspk, the peer downloads statistics and peaks, and leaves the other results on the device.
        return time_median(lambda: peer.wait_for_result(run(), should_download=OPERATIONS[operation][1] > 0))

    return min(map(time_implementation, peer.get_implementations()[operation]))


def measure_bytes_per_ms(device: str) -> float:
    """Reads 1 GiB, which exceeds every cache."""
    ones = torch.ones(1 << 28, device=device)
    return ones.nbytes / time_median(lambda: ones.sum().item())


def time_events(context: Context) -> None:
    block = generate_spiking_block()

    def time_device(device: str, servers: list[Server], peers: list[Peer]) -> None:
        bytes_per_ms = measure_bytes_per_ms(device)
        replies = {server.runtime: server.time_array("events all", block) for server in servers}
        for operation, (label, pass_count) in OPERATIONS.items():
            checksum = replies[servers[0].runtime][operation]["checksum"]
            supporting_peers = [peer for peer in peers if operation in peer.get_implementations()]
            peer_ms = {peer.name: time_peer(peer, operation, checksum) for peer in supporting_peers}
            byte_count = pass_count * block.nbytes or 2 * peers[0].waveforms.nbytes
            for runtime, reply in replies.items():
                dspk_ms = reply[operation]["ms"]
                metrics = {"bandwidth_percent": 100 * byte_count / dspk_ms / bytes_per_ms}
                context.recorder.add_row("events", runtime, {"operation": label}, dspk_ms, peer_ms, **metrics)
        for runtime in replies:
            gb_per_s = bytes_per_ms / 1e6
            context.recorder.add_row("events", runtime, {"operation": "Memory read"}, bandwidth_gb_per_s=gb_per_s)

    if inputs.HAS_CUDA and (servers := context.select_servers("cuda", "wgpu")):
        time_device("cuda", servers, [Torch(block), CuPy(block)])
    if servers := context.select_servers("cpu"):
        time_device("cpu", servers, [NumPy(block), *([SpikeInterface(block)] if find_spec("spikeinterface") else [])])
