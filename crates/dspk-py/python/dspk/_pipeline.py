"""Pipelines of signal operations that run block by block on the device."""

import copy
import json
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _dspk
from ._arrays import HostArrayAdapter, Tensor, check_real, get_sample_type, to_numpy
from ._devices import DeviceLike, resolve_device
from ._fit_origin import FitOrigin, adapt_fit, map_columns
from ._options import (
    NOMINAL_RATE,
    Channel,
    build_probe,
    create_channels,
    encode_labels,
    materialize_iterators,
    to_index_lists,
    to_json,
)
from ._recording import Recording
from ._samples import as_samples, check_orientation, create_source, prepare_output, resolve_range

Centre = Literal["median", "mean", "lower_median"]

# A stage as JSON, a channel matrix, or the name and arguments of a stage that needs a `Recording`'s metadata.
_Stage = str | NDArray[np.float32] | tuple[str, dict[str, Any]]

# The samples in one block of Kilosort's recipe, with its padding.
_KILOSORT_BLOCK_LEN = 60_122

# A larger tensor is processed in chunks, which bounds the intermediate results of the stages.
_MAX_CHUNK_ELEMENT_COUNT = 1 << 27

# An array counts as transposed only beyond both bounds, so that a short block of a dense probe does not.
_MAX_UNCHECKED_CHANNEL_COUNT = 2048
_MAX_CHANNELS_PER_SAMPLE = 16


def warn_of_saturation(
    saturated_count: int, dtype: DTypeLike, scale_name: str, warn: Callable[..., None] = warnings.warn
) -> None:
    """Emits a RuntimeWarning through `warn`, unless `saturated_count` is 0."""
    if saturated_count:
        message = f"{saturated_count} values saturated the {np.dtype(dtype)} output and were clipped"
        warn(f"{message}: lower {scale_name}, or use float32", RuntimeWarning, stacklevel=3)


class Pipeline:
    """A sequence of signal operations that runs on the device, without host transfers between the stages.

    Each method returns a new pipeline with one more stage, and `apply` runs it. Samples have shape
    (samples, channels) and are computed in float32. Stages with frequencies need the `sample_rate` in Hz, or a
    `Recording` as input. With a `sample_rate`, an array that is probably transposed is rejected, unless
    `skip_input_checks` is set. A pipeline pickles.
    """

    # For a pickle without these attributes.
    _skip_input_checks = False
    _needs_rate = False

    def __init__(self, sample_rate: float | None = None, *, skip_input_checks: bool = False) -> None:
        self._sample_rate, self._skip_input_checks = sample_rate, skip_input_checks
        self._stages: tuple[_Stage, ...] = ()
        # For each kind of input, the metadata of the last `Recording` and the stages on the device.
        self._chains: dict[tuple[Any, ...], tuple[str | None, _dspk.DevicePipeline]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chains": {}}

    def _with_stage(self, stage: dict[str, Any] | _Stage, *, needs_rate: bool = False) -> "Pipeline":
        pipeline = copy.copy(self)
        pipeline._stages += (to_json(stage) if isinstance(stage, dict) else stage,)
        pipeline._needs_rate |= needs_rate
        return pipeline

    def highpass(self, cutoff: float, *, order: int = 3) -> "Pipeline":
        """A Butterworth high-pass, forward and backward: SciPy's `butter` and `sosfiltfilt`."""
        return self._with_stage({"butterworth": {"order": order, "band": {"highpass": cutoff}}}, needs_rate=True)

    def lowpass(self, cutoff: float, *, order: int = 3) -> "Pipeline":
        """A Butterworth low-pass, forward and backward."""
        return self._with_stage({"butterworth": {"order": order, "band": {"lowpass": cutoff}}}, needs_rate=True)

    def bandpass(self, low: float, high: float, *, order: int = 3) -> "Pipeline":
        """A Butterworth band-pass of twice `order` poles, forward and backward."""
        return self._with_stage({"butterworth": {"order": order, "band": {"bandpass": (low, high)}}}, needs_rate=True)

    def bandstop(self, low: float, high: float, *, order: int = 3) -> "Pipeline":
        """A Butterworth band-stop of twice `order` poles, forward and backward."""
        return self._with_stage({"butterworth": {"order": order, "band": {"bandstop": (low, high)}}}, needs_rate=True)

    def notch(self, frequency: float, quality: float = 30.0) -> "Pipeline":
        """SciPy's `iirnotch`, forward and backward. `quality` is the frequency over the width at −3 dB."""
        return self._with_stage({"notch": {"frequency": frequency, "quality": quality}}, needs_rate=True)

    def sosfiltfilt(self, sos: ArrayLike) -> "Pipeline":
        """A custom filter, forward and backward: up to 24 sections, as SciPy's `output="sos"` gives them."""
        return self._with_stage({"sections": np.atleast_2d(to_numpy(sos))})

    def fir(
        self,
        taps: int,
        cutoff: float | tuple[float, float],
        kind: Literal["lowpass", "highpass", "bandpass", "bandstop"] = "lowpass",
        *,
        window: Literal["hamming", "hann", "blackman"] | tuple[Literal["kaiser"], float] = "hamming",
    ) -> "Pipeline":
        """A linear-phase filter as SciPy's `firwin` designs it, applied as by `convolve`."""
        window_json = window if isinstance(window, str) else dict([window])
        return self._with_stage({"fir": {"taps": taps, "band": {kind: cutoff}, "window": window_json}}, needs_rate=True)

    def convolve(self, taps: ArrayLike) -> "Pipeline":
        """A centred convolution with zeros beyond the ends, as SciPy's `convolve(mode="same")`."""
        return self._with_stage({"taps": taps})

    def resample(self, up: int, down: int) -> "Pipeline":
        """Multiplies the rate by `up` / `down`, as SciPy's `resample_poly`. Later stages use the new rate."""
        return self._with_stage({"resample": (up, down)})

    def common_reference(self, centre: Centre = "median", *, groups: ArrayLike | None = None) -> "Pipeline":
        """Subtracts at each sample the `centre` of all channels, or of those with the same label in `groups`.

        "lower_median" takes the lower of two middle values, as torch does.
        """
        labels = None if groups is None else encode_labels("groups", groups, np.size(groups))
        return self._with_stage({"reference": {"centre": centre, "groups": labels}})

    def local_reference(
        self,
        positions: ArrayLike | None = None,
        centre: Centre = "median",
        *,
        radii: tuple[float, float] = (30.0, 55.0),
        min_neighbors: int = 5,
        shanks: ArrayLike | None = None,
        exclude: Iterable[int] | None = None,
        neighbors: Iterable[Iterable[int]] | None = None,
    ) -> "Pipeline":
        """Subtracts from each channel the `centre` of an annulus around it on its shank, or of its `neighbors`.

        The annulus is beyond the first of the `radii` and within the second, in µm. Where it has fewer channels, the
        `min_neighbors` nearest beyond the first are used. The output of a channel in `exclude` is zero.
        Without `positions` and `neighbors`, a `Recording` supplies the positions, shanks and excluded channels.
        """
        if neighbors is not None:
            if not (positions is None and shanks is None and exclude is None):
                raise ValueError("neighbors cannot be combined with positions, shanks or exclude")
            return self._with_stage({"neighbours": {"centre": centre, "lists": to_index_lists(neighbors)}})
        annulus = {"centre": centre, "radii": radii, "fewest": min_neighbors}
        options = {"shanks": shanks, "exclude": materialize_iterators(exclude)}
        if positions is None:
            return self._with_stage(("local_reference", {"annulus": annulus, "options": options}))
        defaults, skip_checks = create_channels(len(to_numpy(positions))), self._skip_input_checks
        probe = build_probe(defaults, positions=positions, skip_input_checks=skip_checks, **options)
        return self._with_stage({"ring": annulus | {"probe": probe}})

    def correct_delays(self, delays: ArrayLike | None = None) -> "Pipeline":
        """Interpolates onto one clock. Channel i is sampled `delays[i]` of a sample period late.

        Without `delays`, a `Recording` supplies them.
        """
        return self._with_stage(("correct_delays", {}) if delays is None else {"delays": delays})

    def mix(self, matrix: Tensor) -> "Pipeline":
        """Maps each sample x to `matrix @ x`. Blocks of zeros in the matrix are skipped."""
        matrix = to_numpy(matrix)
        check_real(matrix)
        if matrix.ndim != 2:
            raise ValueError(f"expected a matrix of shape (outputs, channels), got {tuple(matrix.shape)}")
        return self._with_stage(np.array(matrix, np.float32, order="C"))

    @property
    def _input_rate(self) -> float:
        """The sample rate of an input array."""
        return NOMINAL_RATE if self._sample_rate is None else self._sample_rate

    def _create_input_stages(self, x: Tensor, device: _dspk.Device) -> _dspk.DevicePipeline:
        if isinstance(x, Recording):
            sample_rate = x._resolve_sample_rate(self._sample_rate)
            return _dspk.DevicePipeline(device, x.dtype.name, x.stored_channels, sample_rate, x.columns.tolist())
        if self._needs_rate and self._sample_rate is None:
            raise ValueError("a filter needs the pipeline's sample_rate, unless the input is from open_recording")
        return _dspk.DevicePipeline(device, get_sample_type(x), x.shape[1], self._input_rate, range(x.shape[1]))

    def _get_output_channels(self, recording: Recording) -> list[Channel]:
        """The metadata of the channels that the input stages produce for `recording`."""
        return recording._channels

    def _encode_file_stage(self, x: Tensor, name: str, arguments: dict[str, Any]) -> str:
        """The JSON of the stage of the method `name`, completed with the metadata of `x`."""
        channels = self._get_output_channels(x) if isinstance(x, Recording) else []
        if name == "correct_delays":
            if not channels or x.delays is None:
                raise ValueError("correct_delays needs delays, or a Recording whose header has them")
            return to_json({"delays": [channel["delay"] for channel in channels]})
        if not channels or channels[0]["position"] is None:
            raise ValueError("local_reference needs positions, neighbors, or a Recording that has positions")
        return to_json({"ring": arguments["annulus"] | {"probe": build_probe(channels, **arguments["options"])}})

    def _get_device_pipeline(self, x: Tensor, adapter: HostArrayAdapter) -> _dspk.DevicePipeline:
        """The stages on the device, for samples with the type and channels of `x`."""
        metadata = x._cache_key if isinstance(x, Recording) else None
        key = adapter.device, get_sample_type(x), x.shape[1], metadata is None
        cached_metadata, pipeline = self._chains.get(key, (None, None))
        if pipeline is None or cached_metadata != metadata:
            pipeline = self._create_input_stages(x, adapter.device)
            for stage in self._stages:
                if isinstance(stage, np.ndarray):
                    # `flatten` copies, since an unpickled array may be misaligned.
                    pipeline = pipeline.with_matrix(stage.flatten(), stage.shape[1])
                else:
                    pipeline = pipeline.with_stage(
                        stage if isinstance(stage, str) else self._encode_file_stage(x, *stage)
                    )
            self._chains[key] = metadata, pipeline
        if self._sample_rate is not None and not self._skip_input_checks:
            check_orientation(x, max(_MAX_UNCHECKED_CHANNEL_COUNT, _MAX_CHANNELS_PER_SAMPLE * x.shape[0]))
        return pipeline

    def _is_single_chunk(self, x: Tensor) -> bool:
        return bool(x.shape[0] * x.shape[1] <= _MAX_CHUNK_ELEMENT_COUNT)

    def apply(
        self,
        x: Tensor,
        *,
        start: int = 0,
        stop: int | None = None,
        int16_scale: float | None = None,
        out: NDArray[Any] | None = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Samples `start` to `stop` of the output for the recording `x`, of which only the required range is read.

        With `int16_scale` the result is multiplied by that and rounded to int16. A RuntimeWarning gives the number
        of values that saturate. `out` is a NumPy array or memory map to write it to, and must not overlap `x`.
        """
        result, saturated_count = self._compute_output(x, start, stop, int16_scale, out, device)
        warn_of_saturation(saturated_count, np.int16, "int16_scale")
        return result

    def _compute_output(
        self,
        x: Tensor,
        start: int,
        stop: int | None,
        int16_scale: float | None,
        out: NDArray[Any] | None,
        device: DeviceLike,
    ) -> tuple[Tensor, int]:
        """The result of `apply`, and the number of saturated values in it."""
        x, adapter = as_samples(x, device)
        pipeline = self._get_device_pipeline(x, adapter)
        output_len, channel_count = pipeline.get_output_len(x.shape[0]), pipeline.channel_count
        start, stop = resolve_range(start, stop, output_len)
        if not adapter.is_on_device or out is not None:
            result = prepare_output(out, (stop - start, channel_count), int16_scale, x)
            source = create_source(x, adapter, self._input_rate)
            saturated_count = pipeline.stream_into(source, start, stop, int16_scale, result)
            return adapter.from_numpy(result) if out is None else out, saturated_count
        if stop - start == output_len and self._is_single_chunk(x):
            block, saturated_count = pipeline.apply(adapter.upload_array(x, get_sample_type(x)), int16_scale)
            return adapter.download_array(block), saturated_count
        source, chunks, saturated_count = create_source(x, adapter, self._input_rate), [], 0
        chunk_len = max(_MAX_CHUNK_ELEMENT_COUNT // max(x.shape[1], channel_count), 1)
        for offset in range(start, max(stop, start + 1), chunk_len):
            block, count = pipeline.read_range(source, offset, min(offset + chunk_len, stop), int16_scale)
            chunks.append(adapter.download_array(block))
            saturated_count += count
        return chunks[0] if len(chunks) == 1 else adapter.concatenate_arrays(chunks), saturated_count


class CausalFilter:
    """Filters blocks as they arrive, as SciPy's `sosfilt` with its state preserved between calls.

    `sos` is as in `Pipeline.sosfiltfilt`. The filter starts from the steady state of its first sample.
    """

    def __init__(self, sos: ArrayLike, channels: int, *, device: DeviceLike = None) -> None:
        self._device, self._channel_count, self._decoder = resolve_device(device), channels, Pipeline()
        sections = np.atleast_2d(to_numpy(sos))
        self._filter = _dspk.CausalFilter(self._device, to_json(sections), max(channels, 0))
        self._dc_gain = np.prod(sections[:, :3].sum(axis=1) / sections[:, 3:].sum(axis=1))
        self._offsets: NDArray[np.float64] | None = None

    def process(self, block: Tensor) -> Tensor:
        """Filters the next samples, of shape (samples, channels). Invalid input leaves the state unchanged."""
        block, adapter = as_samples(block, self._device, self._channel_count)
        offsets, dtype = self._offsets, get_sample_type(block)
        if offsets is None and block.shape[0] > 0:
            # For types that float32 cannot represent, the first sample is subtracted before rounding.
            offsets = to_numpy(block[:1])[0].astype(np.float64) * (dtype in ("int32", "float64"))
        has_offsets = offsets is not None and offsets.any()
        decoder = self._decoder._get_device_pipeline(np.empty((0, self._channel_count), "f4"), adapter)
        with np.errstate(over="ignore", invalid="ignore"):
            centred = block[:] - adapter.from_numpy(offsets) if has_offsets else block
            samples, _ = decoder.apply(adapter.upload_array(centred, "float32"), None)
        result, self._offsets = adapter.download_array(self._filter.apply(samples)), offsets
        if offsets is None or not has_offsets:
            return result
        return result + adapter.from_numpy(np.float32(self._dc_gain * offsets))


class WhitenerPipeline(Pipeline):
    """A pipeline that starts with the stages of a fit. W is one of them if `includes_matrix`."""

    # For a pickle without the attribute.
    _origin = FitOrigin()

    def __init__(self, whitener: _dspk.Whitener, origin: FitOrigin, *, includes_matrix: bool) -> None:
        # The fit fixes the channel count, so a transposed array fails `_map_columns`.
        super().__init__(whitener.sample_rate, skip_input_checks=True)
        self._whitener, self._origin, self._is_whole = whitener, origin, includes_matrix
        self._follows_kilosort = json.loads(whitener.get_report())["preset"] == "kilosort4"

    def _map_columns(self, x: Tensor) -> list[int]:
        """The stored column of `x` for each channel of the fit. Raises ValueError if the channel counts differ."""
        return map_columns(self._origin, self._whitener.stored_channel_count, self._whitener.columns, x)

    def _create_input_stages(self, x: Tensor, device: _dspk.Device) -> _dspk.DevicePipeline:
        self._map_columns(x)
        whitener = adapt_fit(self._whitener, self._origin, x)
        if isinstance(x, Recording):
            whitener.check_file(x._file, to_json({"channels": x._channels if self._origin.checks_probe else []}))
        return whitener.create_pipeline(device, get_sample_type(x), self._is_whole)

    def _get_output_channels(self, recording: Recording) -> list[Channel]:
        """The fit's channels, with the file's delays, and with its geometry if the fit has none."""
        file_channels = {channel["column"]: channel for channel in recording._channels}
        channels: list[Channel] = json.loads(self._whitener.to_json())["conditioning"]["probe"]["channels"]
        columns = self._map_columns(recording)
        if file_channels.keys() >= set(columns):
            fields = ["delay", *(("position", "shank") if channels[0]["position"] is None else ())]
            for channel, column in zip(channels, columns, strict=True):
                channel.update({field: file_channels[column][field] for field in fields})
        return channels

    def _is_single_chunk(self, x: Tensor) -> bool:
        return super()._is_single_chunk(x) and (not self._follows_kilosort or x.shape[0] <= _KILOSORT_BLOCK_LEN)
