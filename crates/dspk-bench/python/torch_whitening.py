"""The peer for whitening: mean, median, FFT high-pass and local ZCA, tuned in torch.

As a script, it whitens from file to file: `torch_whitening.py IN.bin OUT.bin CHANNELS`.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import cusolver
import inputs
import numpy as np
import torch

MARGIN = 61
FFT_LEN = 60_750
STREAM_BLOCK_COUNT = 30


class Preprocessor:
    def __init__(self, device: str) -> None:
        # The squared gain of an order-3 Butterworth high-pass at 300 Hz.
        warped = torch.tan(torch.pi * torch.fft.rfftfreq(FFT_LEN, dtype=torch.float64))
        self.gain = (1 / (1 + (np.tan(np.pi * 300 / inputs.SAMPLE_RATE) / warped) ** 6)).float().to(device)

    def __call__(self, block: torch.Tensor) -> torch.Tensor:
        """From int16 samples × channels to float32 channels × samples."""
        signal = block.float()
        signal -= signal.mean(dim=0)
        signal -= signal.median(dim=1, keepdim=True).values
        spectrum = torch.fft.rfft(signal.T.contiguous(), FFT_LEN)
        spectrum *= self.gain
        filtered: torch.Tensor = torch.fft.irfft(spectrum, FFT_LEN)[:, : len(block)]
        return filtered


def plan_local_fit(covariance: torch.Tensor) -> Callable[[], torch.Tensor]:
    channel_count = len(covariance)
    neighbours = torch.from_numpy(inputs.find_nearest_channels(channel_count)).to(covariance.device)
    flat_indices = neighbours[:, :, None] * channel_count + neighbours[:, None, :]
    blocks = covariance.take(flat_indices)
    solve = cusolver.plan_jacobi(blocks) if covariance.is_cuda else None

    def run() -> torch.Tensor:
        torch.take(covariance, flat_indices, out=blocks)
        if solve:
            values, rows = solve(), blocks
        else:
            values, columns = torch.linalg.eigh(blocks)
            rows = columns.mT
        centre_rows = torch.bmm((rows[:, :, 0] * values.rsqrt()).unsqueeze(1), rows).squeeze(1)
        return torch.zeros_like(covariance).scatter_(1, neighbours, centre_rows)

    return run


def plan_stream(block: torch.Tensor, matrix: torch.Tensor, *, is_pinned: bool) -> Callable[[], None]:
    """Whitens to pinned int16 on three streams. Unless `is_pinned`, each block is first copied to pinned memory."""
    preprocess, scaled = Preprocessor("cuda"), (200 * matrix).T
    streams = [(torch.cuda.Stream(), block.pin_memory(), block.pin_memory()) for _ in range(3)]  # type: ignore[no-untyped-call]

    def run() -> None:
        for index in range(STREAM_BLOCK_COUNT):
            stream, pinned, output = streams[index % 3]
            if not is_pinned:
                stream.synchronize()
                pinned.copy_(block)
            with torch.cuda.stream(stream):
                whitened = preprocess(pinned.to("cuda", non_blocking=True)).T @ scaled
                output.copy_(whitened.short(), non_blocking=True)
        torch.cuda.synchronize()

    return run


def plan_transfers(block: torch.Tensor) -> Callable[[], None]:
    """The copies of `plan_stream` with no kernels between them: the limit that the bus sets."""
    copies = [(block.pin_memory(), block.cuda()), (block.cuda(), block.pin_memory())]
    streams = [torch.cuda.Stream() for _ in copies]  # type: ignore[no-untyped-call]

    def run() -> None:
        for stream, (source, target) in STREAM_BLOCK_COUNT * list(zip(streams, copies, strict=True)):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    return run


def whiten_file(source: Path, target: Path, channel_count: int) -> None:
    """Like dspk, it fits on up to a minute and writes float32."""
    data = np.memmap(source, np.int16, "c").reshape(-1, channel_count)
    preprocess, step = Preprocessor(inputs.DEVICE), inputs.BLOCK_LEN - 2 * MARGIN

    def filter_block(start: int) -> torch.Tensor:
        first = max(start - MARGIN, 0)
        block = torch.from_numpy(data[first : start + step + MARGIN]).to(inputs.DEVICE)
        return preprocess(block)[:, start - first : start - first + step]

    starts = range(0, len(data), step)
    fit_starts = starts[:: max(len(starts) // 30, 1)]
    covariance = torch.stack([x @ x.T / x.shape[1] for x in map(filter_block, fit_starts)]).mean(0)
    matrix = plan_local_fit(covariance)()
    host = torch.empty(step, channel_count, pin_memory=inputs.DEVICE == "cuda")
    with target.open("wb") as file:
        for start in starts:
            whitened = filter_block(start).T @ matrix.T
            file.write(host[: len(whitened)].copy_(whitened).numpy().data)


if __name__ == "__main__":
    whiten_file(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
