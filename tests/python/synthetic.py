"""Seeded inputs."""

import numpy as np
import scipy.sparse

RATE = 30_000


def generate_spd(*shape, dtype="float64", seed=0):
    """Positive definite matrices of shape (*leading, n, n), for `shape` = (*leading, n)."""
    factor = np.random.default_rng(seed).normal(size=(*shape, 2 * shape[-1] + 1))
    return (factor @ factor.swapaxes(-1, -2)).astype(dtype)


def generate_laplacian(grid_size):
    """The five-point matrix of a square grid."""
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(grid_size, grid_size))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line))


class SyntheticRecording:
    """An int16 recording with correlated noise, offsets and spikes. No two distances on its probe are tied."""

    def __init__(self, channel_count, sample_count, seed=0):
        random, index = np.random.default_rng(seed), np.arange(channel_count)
        self.positions = np.column_stack([index % 2 * 32.0, index // 2 * 20.0]) + random.uniform(
            0, 3, (channel_count, 2)
        )
        self.distances = np.linalg.norm(self.positions[:, None] - self.positions, axis=-1)
        covariance = 100 + 300 * np.exp(-self.distances / 60) + np.diag(80.0 + index % 5 * 20)
        signal = random.normal(size=(sample_count, channel_count)) @ np.linalg.cholesky(covariance).T
        time = np.arange(-20, 40)
        waveform = -np.exp(-((time / 4) ** 2)) + 0.3 * np.exp(-(((time - 12) / 8) ** 2))
        for count, centre in enumerate(range(200, sample_count - 200, 450)):
            attenuation = np.exp(-self.distances[count % 4 * (channel_count // 4) + 2] / 35)
            signal[centre + time] += 300 * np.outer(waveform, attenuation)
        self.samples = (signal + index % 7 * 25).round().astype(np.int16)
        self.samples.flags.writeable = False

    def find_nearest(self, count):
        return self.distances.argsort()[:, :count]
