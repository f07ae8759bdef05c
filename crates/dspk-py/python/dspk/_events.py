"""Channel statistics, peak detection, waveforms and their principal components."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import _dspk
from ._arrays import Tensor, select_adapter, to_numpy
from ._devices import DeviceLike
from ._options import build_probe, create_channels, is_same_rate, to_json
from ._pipeline import Pipeline
from ._recording import Recording
from ._samples import as_samples, create_source, resolve_range

Ranges = Iterable[tuple[int, int]] | None


class Levels(NamedTuple):
    """Each channel's mean, and its root mean square about zero."""

    mean: Tensor
    rms: Tensor


class Peaks(NamedTuple):
    """Events sorted by time, then by channel. An amplitude is the signed value of the sample."""

    samples: Tensor
    channels: Tensor
    amplitudes: Tensor


class Waveforms(NamedTuple):
    """`values` of shape (events, neighbours, samples), whose peaks are at index `samples_before`.

    `channels`, of shape (events, neighbours), has the channel of each waveform, or -1 for padding.
    """

    values: Tensor
    channels: Tensor
    samples_before: int


class _PipelineOutput:
    """The lazy output of `pipeline` for the samples `x`."""

    def __init__(self, x: Tensor, pipeline: Pipeline | None, device: DeviceLike, ranges: Ranges = None) -> None:
        (self._x, self.adapter), self._pipeline = as_samples(x, device), pipeline or Pipeline()
        self.pipeline = self._pipeline._get_device_pipeline(self._x, self.adapter)
        sample_count = self.pipeline.get_output_len(self._x.shape[0])
        self.ranges = [(0, sample_count)] if ranges is None else [resolve_range(*pair, sample_count) for pair in ranges]
        self.source = create_source(self._x, self.adapter, self._pipeline._input_rate)

    def build_probe(self, **options: Any) -> tuple[dict[str, Any], bool]:
        """The probe of the output channels with `options` applied, and whether it has positions."""
        defaults = self._pipeline._get_output_channels(self._x) if isinstance(self._x, Recording) else []
        # A stage that changes the channel count invalidates the file's metadata.
        if len(defaults) != self.pipeline.channel_count:
            defaults = create_channels(self.pipeline.channel_count)
        probe = build_probe(defaults, **options)
        return probe, probe["channels"][0]["position"] is not None

    def convert_result(self, values: ArrayLike, dtype: str) -> Tensor:
        return self.adapter.from_numpy(np.asarray(values).astype(dtype, copy=False))


def levels(
    x: Tensor, *, pipeline: Pipeline | None = None, stretches: Ranges = None, device: DeviceLike = None
) -> Levels:
    """The mean and RMS of each channel of `x`, which has shape (samples, channels) and any length.

    They are computed after `pipeline`, over the (start, stop) ranges `stretches` of its output, by default all of it.
    """
    output = _PipelineOutput(x, pipeline, device, stretches)
    mean, rms = _dspk.compute_levels(output.pipeline, output.source, output.ranges)
    return Levels(output.convert_result(mean, "float64"), output.convert_result(rms, "float64"))


def noise_levels(
    x: Tensor, *, pipeline: Pipeline | None = None, stretches: Ranges = None, device: DeviceLike = None
) -> Tensor:
    """Each channel's median absolute deviation, scaled to the σ of Gaussian noise. The arguments are as in `levels`."""
    output = _PipelineOutput(x, pipeline, device, stretches)
    return output.convert_result(_dspk.compute_noise_levels(output.pipeline, output.source, output.ranges), "float32")


def quantiles(
    x: Tensor, q: ArrayLike, *, pipeline: Pipeline | None = None, stretches: Ranges = None, device: DeviceLike = None
) -> Tensor:
    """Exact quantiles of each channel, as `numpy.quantile(x, q, axis=0)`. The other arguments are as in `levels`."""
    output, fractions = _PipelineOutput(x, pipeline, device, stretches), to_numpy(q)
    rows = _dspk.compute_quantiles(output.pipeline, output.source, output.ranges, fractions.ravel().tolist())
    return output.convert_result(np.reshape(rows, (*fractions.shape, output.pipeline.channel_count)), "float32")


def _resolve_pipeline(x: Tensor, sample_rate: float | None, pipeline: Pipeline | None) -> Pipeline:
    """`pipeline`, or an empty one, after checking that the sample rate is known and consistent."""
    pipeline = pipeline or Pipeline(sample_rate)
    if isinstance(x, Recording):
        x._resolve_sample_rate(sample_rate)
    elif pipeline._sample_rate is None and sample_rate is None:
        raise ValueError("sample_rate is required, as an argument or in the pipeline")
    elif sample_rate is not None and not is_same_rate(sample_rate, pipeline._input_rate):
        raise ValueError(f"the pipeline was not created for a sample_rate of {sample_rate}")
    return pipeline


def detect_peaks(
    x: Tensor,
    sample_rate: float | None = None,
    positions: ArrayLike | None = None,
    *,
    pipeline: Pipeline | None = None,
    noise: ArrayLike | None = None,
    threshold: float = 5.0,
    sign: Literal["negative", "positive", "both"] = "negative",
    radius: float | None = 50.0,
    exclusion_ms: float = 1.0,
    shanks: ArrayLike | None = None,
    exclude: Iterable[int] | None = None,
    device: DeviceLike = None,
) -> Peaks:
    """The peaks of `x`, or of the output of `pipeline`, that exceed `threshold` times each channel's `noise`.

    A peak must be the maximum within `exclusion_ms` and, on its shank, `radius` µm, as in SpikeInterface's
    "locally_exclusive". Without a radius or `positions` only its channel is compared, as in "by_channel". By default
    the noise is measured on valid samples and tracked over time. An explicit `noise` is constant.
    `sample_rate` defaults to the pipeline's. A `Recording` supplies it, and `positions`, `shanks` and `exclude`.
    """
    output = _PipelineOutput(x, _resolve_pipeline(x, sample_rate, pipeline), device)
    probe, has_positions = output.build_probe(positions=positions, shanks=shanks, exclude=exclude)
    exclusion = {"radius": radius} if radius is not None and has_positions else "by_channel"
    options = to_json(
        [probe, {"threshold": threshold, "sign": sign, "exclusion": exclusion, "exclusion_ms": exclusion_ms}]
    )
    fixed_levels = None
    if noise is not None:
        noise = to_numpy(noise)
        fixed_levels = np.asarray(
            np.full(output.pipeline.channel_count, noise) if np.ndim(noise) == 0 else noise
        ).tolist()
    samples, channels, amplitudes = _dspk.detect_peaks(output.pipeline, output.source, fixed_levels, options)
    indices = (output.convert_result(values, "int64") for values in (samples, channels))
    return Peaks._make((*indices, output.convert_result(amplitudes, "float32")))


def _to_unsigned_indices(name: str, values: Tensor, dtype: str, min_value: int = 0) -> Any:
    """Integers as a flat array of the unsigned `dtype`, in which -1 wraps to the maximum."""
    indices = to_numpy(values).ravel()
    is_integer = indices.dtype.kind in "iu"
    if indices.size and (not is_integer or indices.min() < min_value or indices.max() >= np.iinfo(dtype).max):
        raise ValueError(f"{name} must be integers of at least {min_value}, and within the recording")
    return indices.astype(dtype)


def waveforms(
    x: Tensor,
    peaks: Peaks | tuple[ArrayLike, ArrayLike],
    sample_rate: float | None = None,
    positions: ArrayLike | None = None,
    *,
    pipeline: Pipeline | None = None,
    before_ms: float = 0.7,
    after_ms: float = 1.3,
    radius: float | None = 50.0,
    shanks: ArrayLike | None = None,
    exclude: Iterable[int] | None = None,
    device: DeviceLike = None,
) -> Waveforms:
    """The samples around `peaks`, which are from `detect_peaks` or a pair of sample and channel indices in any order.

    Each event has the channels on its shank within `radius` µm, or only its channel without a radius or `positions`.
    The other arguments are as in `detect_peaks`. Values beyond the recording's ends are zero.
    """
    output = _PipelineOutput(x, _resolve_pipeline(x, sample_rate, pipeline), device)
    probe, has_positions = output.build_probe(positions=positions, shanks=shanks, exclude=exclude)
    options = to_json([probe, before_ms, after_ms, radius if has_positions else None])
    indices = _to_unsigned_indices("samples", peaks[0], "uint64"), _to_unsigned_indices("channels", peaks[1], "uint32")
    values, channels, samples_before = _dspk.extract_waveforms(output.pipeline, output.source, *indices, options)
    channels = output.convert_result(channels.view(np.int32).reshape(values.shape[:2]), "int64")
    return Waveforms(output.adapter.download_array(values), channels, samples_before)


class WaveformComponents:
    """The first `n_components` principal components of the `waveforms` on each of `n_channels` channels.

    `mean` has shape (channels, samples), `components` (channels, n_components, samples), and `variance`
    (channels, n_components). A channel with n waveforms has at most n − 1 components, and the rest are zero.
    """

    def __init__(
        self, waveforms: Waveforms, n_channels: int, n_components: int = 5, *, device: DeviceLike = None
    ) -> None:
        if min(n_channels, n_components) < 1:
            raise ValueError(f"n_channels and n_components must be at least 1, not {n_channels} and {n_components}")
        values, adapter = select_adapter(waveforms.values, device)
        self._device, channels = adapter.device, _to_unsigned_indices("channels", waveforms.channels, "uint32", -1)
        self._components = _dspk.Components(adapter.upload_array(values, "float32"), channels, n_channels, n_components)
        self.mean, self.components, self.variance = map(adapter.download_array, self._components.get_arrays())

    def transform(self, waveforms: Waveforms) -> Tensor:
        """Each waveform's scores on its channel's components, of shape (events, neighbours, n_components)."""
        values, adapter = select_adapter(waveforms.values, self._device)
        channels = _to_unsigned_indices("channels", waveforms.channels, "uint32", -1)
        return adapter.download_array(
            self._components.project_waveforms(adapter.upload_array(values, "float32"), channels)
        )
