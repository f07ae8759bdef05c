"""Seeded inputs for both dspk and its peers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

SAMPLE_RATE = 30_000
BLOCK_LEN = 60_122
HAS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CUDA else "cpu"


def generate_matrices(kind: str, batch_size: int, n: int, dtype: str) -> NDArray[Any]:
    torch.manual_seed(n)

    def draw_normal(column_count: int) -> torch.Tensor:
        return torch.randn(batch_size, n, column_count, dtype=torch.float64, device=DEVICE)

    if kind == "definite":
        factor = torch.rand(batch_size, n, 2 * n, dtype=torch.float64, device=DEVICE) - 0.5
    elif kind == "singular":
        factor = draw_normal((n + 1) // 2)
    elif kind == "ill-conditioned":
        # A condition number of 1e6, times that of a Wishart matrix.
        factor = draw_normal(n) * torch.logspace(0, -3, n, dtype=torch.float64, device=DEVICE)
    elif kind == "neighbourhoods":
        # Covariances of n consecutive channels, as in local whitening.
        signal = torch.from_numpy(generate_recording(3000, batch_size + n - 1)).to(DEVICE).double()
        factor = (signal - signal.mean(0)).T.unfold(0, n, 1).mT
    else:
        assert kind == "indefinite"
        factor = None
    a = draw_normal(n) if factor is None else factor @ factor.mT
    result: NDArray[Any] = ((a + a.mT) / 2).to(getattr(torch, dtype)).cpu().numpy()
    return result


def generate_recording(sample_count: int, channel_count: int) -> NDArray[np.int16]:
    """The sum of common-mode, spatially correlated and independent noise."""
    torch.manual_seed(channel_count)
    index = torch.arange(channel_count, device=DEVICE)
    covariance = 225 + 400 * 0.9 ** (index[:, None] - index).abs() + torch.diag(36.0 + index % 7 * 4)
    signal = torch.randn(sample_count, channel_count, device=DEVICE) @ torch.linalg.cholesky(covariance).T
    samples: NDArray[np.int16] = (signal + index % 11 * 30).round().short().cpu().numpy()
    return samples


def generate_positions(channel_count: int) -> NDArray[np.float64]:
    index = np.arange(channel_count)
    return np.column_stack([np.array([27.0, 59.0, 11.0, 43.0])[index % 4], index // 2 * 20.0])


def find_nearest_channels(channel_count: int, neighbour_count: int = 32) -> NDArray[np.int64]:
    positions = generate_positions(channel_count)
    distances: NDArray[np.float64] = np.linalg.norm(positions[:, None] - positions, axis=-1)
    return distances.argsort(kind="stable")[:, :neighbour_count].copy()
