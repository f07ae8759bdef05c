"""Kilosort4's accuracy on simulated recordings, with its own whitening matrix and with dspk's spike-free ones.

A unit's accuracy is matches / (matches + misses + false spikes) against its best cluster. The table gives the mean over
all units, and how many exceed 0.8. The default size needs a CUDA GPU.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import dspk
import inputs
import kilosort
import numpy as np
import torch
from numpy.typing import NDArray
from recorder import DEFAULT_OUTPUT_PATH, Recorder
from result_file import Labels

SAMPLE_RATE = 30_000
# In samples, relative to a spike's trough.
WAVEFORM_LAGS = range(-24, 66)
REFRACTORY_SAMPLES = 60
# In samples: 0.4 ms.
MATCH_TOLERANCE = 12
# In µm. Without a bound, a distant cluster would match by coincidence.
MATCH_RADIUS = 100.0
ARMS = ("Kilosort's W", "spike-free hook", "default Whitener")


class Condition(NamedTuple):
    """Amplitudes are multiples of the noise's standard deviation, and rates are in Hz. Both are log-normal."""

    name: str
    median_amplitude: float
    median_rate: float
    correlated_variance_fraction: float


CONDITIONS = (
    Condition("12σ, 5 Hz, 40%", 12.0, 5.0, 0.4),
    Condition("12σ, 15 Hz, 40%", 12.0, 15.0, 0.4),
    Condition("8σ, 8 Hz, 70%", 8.0, 8.0, 0.7),
)


class GroundTruth(NamedTuple):
    """Positions are in µm. `spike_trains` has each unit's sorted trough samples."""

    path: Path
    channel_positions: NDArray[np.float64]
    unit_positions: NDArray[np.float64]
    spike_trains: list[NDArray[np.int64]]


def generate_spike_train(generator: np.random.Generator, rate: float, sample_count: int) -> NDArray[np.int64]:
    """A Poisson process with a refractory period, clear of both ends of the recording."""
    mean_interval = SAMPLE_RATE / rate
    intervals = generator.exponential(mean_interval - REFRACTORY_SAMPLES, int(2 * sample_count / mean_interval) + 20)
    times = np.cumsum(intervals + REFRACTORY_SAMPLES).astype(np.int64)
    return times[times < sample_count - WAVEFORM_LAGS.stop]


def generate_templates(generator: np.random.Generator, offsets: NDArray[np.float64]) -> NDArray[np.float64]:
    """Shape (units, lags, channels), with a trough of -1. `offsets` is (units, channels, 2), from unit to channel."""

    def draw_uniform(low: float, high: float) -> NDArray[np.float64]:
        return generator.uniform(low, high, (len(offsets), 1, 1))

    distances = np.hypot(np.linalg.norm(offsets, axis=-1)[:, None], draw_uniform(10, 35))
    # In ms. The spike propagates along the shank, and widens with distance.
    times = 1e3 * np.array(WAVEFORM_LAGS)[:, None] / SAMPLE_RATE - draw_uniform(-2e-3, 2e-3) * offsets[:, None, :, 1]
    phases = times / (draw_uniform(0.09, 0.2) * (1 + distances / 300))
    repolarisation = draw_uniform(0.15, 0.5) * np.exp(-(((phases - draw_uniform(2.5, 4)) / 2.2) ** 2))
    templates = (repolarisation - np.exp(-(phases**2))) * np.exp(-distances / draw_uniform(20, 40))
    return np.asarray(templates / -templates.min(axis=(1, 2), keepdims=True))


def simulate_recording(path: Path, seed: int, options: argparse.Namespace) -> GroundTruth:
    """Writes int16 samples of `CONDITIONS[seed]` on a two-column probe without drift, with 8 counts of noise."""
    condition, generator = CONDITIONS[seed], np.random.default_rng(seed)
    channels, sample_count = np.arange(options.channels), options.seconds * SAMPLE_RATE
    channel_positions = np.column_stack([32.0 * (channels % 2), 20.0 * (channels // 2)])
    unit_positions = generator.uniform([-10, 0], channel_positions.max(axis=0) + [10, 0], (options.units, 2))
    amplitudes = generator.lognormal(np.log(condition.median_amplitude), 0.55, options.units).clip(4, 50)
    rates = generator.lognormal(np.log(condition.median_rate), 0.9, options.units).clip(1, 110)
    spike_trains = [generate_spike_train(generator, rate, sample_count) for rate in rates]
    templates = amplitudes[:, None, None] * generate_templates(generator, channel_positions - unit_positions[:, None])
    distances = np.linalg.norm(channel_positions[:, None] - channel_positions, axis=-1)
    fraction = condition.correlated_variance_fraction
    noise_factor = np.linalg.cholesky(fraction * np.exp(-distances / 50) + (1 - fraction) * np.eye(len(channels)))

    with torch.device(inputs.DEVICE):
        torch.manual_seed(seed)
        white = torch.randn(sample_count + 1, len(channels))
        # The mean of adjacent samples rolls off towards the Nyquist frequency, as an amplifier does.
        samples = (white[1:] + white[:-1]) @ torch.tensor(noise_factor.T / np.sqrt(2), dtype=torch.float32)
        del white
        for times, template in zip(spike_trains, torch.tensor(templates, dtype=torch.float32), strict=True):
            rows = torch.tensor(times[:, None] + WAVEFORM_LAGS)
            scales = 1 + 0.08 * torch.randn(len(times), 1, 1)
            samples.index_add_(0, rows.flatten(), (scales * template).flatten(0, 1))
        (8 * samples).round().to(torch.int16).numpy(force=True).tofile(path)
    return GroundTruth(path, channel_positions, unit_positions, spike_trains)


def count_matches(train: NDArray[np.int64], other_train: NDArray[np.int64]) -> int:
    """The spikes of `train` with one of the sorted `other_train` within `MATCH_TOLERANCE`."""
    starts = np.searchsorted(other_train, train - MATCH_TOLERANCE, "left")
    return int(np.count_nonzero(starts < np.searchsorted(other_train, train + MATCH_TOLERANCE, "right")))


def compute_accuracies(truth: GroundTruth, results_directory: Path) -> NDArray[np.float64]:
    """Each unit's accuracy against the best of the clusters within `MATCH_RADIUS`."""
    times, clusters, positions = (
        np.load(results_directory / f"spike_{name}.npy") for name in ("times", "clusters", "positions")
    )
    accuracies = np.zeros(len(truth.spike_trains))
    for cluster in np.unique(clusters):
        cluster_train = np.sort(times[clusters == cluster])
        distances = np.linalg.norm(truth.unit_positions - np.median(positions[clusters == cluster], axis=0), axis=1)
        for unit in np.flatnonzero(distances <= MATCH_RADIUS):
            train = truth.spike_trains[unit]
            match_count = count_matches(train, cluster_train)
            accuracies[unit] = max(accuracies[unit], match_count / (len(train) + len(cluster_train) - match_count))
    return accuracies


def select_whitening(arm: str, truth: GroundTruth) -> contextlib.AbstractContextManager[None]:
    if arm == ARMS[0]:
        return contextlib.nullcontext()
    if arm == ARMS[1]:
        return dspk.kilosort.whitening(covariance="spike-free")
    samples = np.memmap(truth.path, np.int16, "r").reshape(-1, len(truth.channel_positions))
    return dspk.kilosort.whitening(dspk.Whitener(SAMPLE_RATE, truth.channel_positions).fit(samples))


def sort_recording(arm: str, truth: GroundTruth) -> NDArray[np.float64]:
    """Runs Kilosort4 with its default settings but no drift correction, and returns each unit's accuracy."""
    # With a handler in place, Kilosort adds none for the console.
    logging.getLogger("kilosort").addHandler(logging.NullHandler())
    channel_count, (x, y) = len(truth.channel_positions), truth.channel_positions.T
    probe: dict[str, Any] = {"chanMap": np.arange(channel_count), "xc": x, "yc": y, "n_chan": channel_count}
    probe["kcoords"] = np.zeros(channel_count)
    results_directory = truth.path.with_name(f"{truth.path.stem}_{ARMS.index(arm)}")
    with select_whitening(arm, truth):
        settings = {"n_chan_bin": channel_count, "nblocks": 0}
        kilosort.run_kilosort(settings, probe, filename=truth.path, results_dir=results_directory)
    return compute_accuracies(truth, results_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, default=192)
    parser.add_argument("--seconds", type=int, default=90)
    parser.add_argument("--units", type=int, default=128)
    parser.add_argument("--recordings", type=int, default=len(CONDITIONS), choices=range(1, len(CONDITIONS) + 1))
    parser.add_argument("--jobs", type=int, default=1, help="the number of sorts that share the GPU at a time")
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT_PATH, help="the result file to create or update")
    options = parser.parse_args()
    # Worker processes inherit these.
    os.environ |= {"TQDM_DISABLE": "1", "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // options.jobs, 1))}
    sizes = " ".join(f"--{name} {getattr(options, name)}" for name in ("channels", "seconds", "units", "jobs"))
    recorder, runtime = Recorder(options.output, f"sorting_accuracy.py {sizes}"), inputs.DEVICE
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        futures: dict[tuple[str, str], Future[NDArray[np.float64]]] = {}
        for seed in range(options.recordings):
            truth = simulate_recording(Path(directory, f"{seed}.bin"), seed, options)
            futures |= {(CONDITIONS[seed].name, arm): pool.submit(sort_recording, arm, truth) for arm in ARMS}
        for (condition, arm), future in futures.items():
            accuracies = future.result()
            metrics = {"mean_accuracy": float(accuracies.mean()), "good_unit_count": int((accuracies > 0.8).sum())}
            labels: Labels = {"recording": condition, "whitening": arm}
            recorder.add_row("sorting_accuracy", runtime, labels, **metrics)


if __name__ == "__main__":
    main()
