"""Lazy SpikeInterface preprocessors that run on dspk.

A device does not survive a fork, so they have SpikeInterface start its workers with "spawn". As with any use of
that, a script needs an `if __name__ == "__main__":` guard. `pool_engine="thread"` needs none, and starts faster.
A worker that is forked regardless runs dspk in a subprocess.
"""

import functools
import warnings
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from spikeinterface.core import BaseRecording, BaseRecordingSegment, concatenate_recordings, get_random_data_chunks
from spikeinterface.core.core_tools import define_function_handling_dict_from_class
from spikeinterface.preprocessing.basepreprocessor import BasePreprocessor, BasePreprocessorSegment
from spikeinterface.preprocessing.whiten import compute_sklearn_covariance_matrix

from ._covariance import CovarianceAccumulator
from ._delegate import call_in_subprocess
from ._dspk import is_forked_process
from ._linalg import local_whitening_matrix, whitening_matrix
from ._options import MICROMETRES_PER_UNIT, is_same_rate, materialize_iterators, select_channels
from ._pipeline import Pipeline, WhitenerPipeline, warn_of_saturation
from ._whitener import Whitener

__all__ = ["PreprocessRecording", "WhitenRecording", "preprocess", "traces", "whiten"]

# In samples. SpikeInterface shortens the random chunks of every segment to the shortest segment.
_MIN_FITTED_SEGMENT_LENGTH = 1000


def _find_root_recordings(recording: BaseRecording) -> list[BaseRecording]:
    """The recordings at the start of the chain that gives `recording`."""
    arguments = [value if isinstance(value, list) else [value] for value in recording._kwargs.values()]
    parents = [parent for values in arguments if values and isinstance(values[0], BaseRecording) for parent in values]
    return [root for parent in parents for root in _find_root_recordings(parent)] or [recording]


class _Traces:
    """A segment as an array that is read in slices, minus the optional `mean` of each channel."""

    def __init__(self, segment: BaseRecordingSegment, recording: BaseRecording, mean: Any = None) -> None:
        self._segment, self._recording, self._mean = segment, recording, mean
        self.shape = (int(segment.get_num_samples()), int(recording.get_num_channels()))
        self.dtype = np.dtype(recording.get_dtype() if mean is None else np.float32)

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        samples = self._segment.get_traces(start, stop, slice(None))
        return samples if self._mean is None else samples - self._mean

    def _find_sources(self) -> list["_Traces"]:
        """The segments that `out` must not overlap."""
        return [_Traces(segment, root) for root in _find_root_recordings(self._recording) for segment in root.segments]


def traces(recording: BaseRecording, segment_index: int = 0) -> Any:
    """A segment of `recording`, as a lazy array that `Whitener`, `Pipeline` and the other operations take."""
    return _Traces(recording.segments[segment_index], recording)


class _Segment(BasePreprocessorSegment):  # type: ignore[misc]
    def __init__(self, parent_segment: BaseRecordingSegment, preprocessor: "_Preprocessor", segment_index: int) -> None:
        super().__init__(parent_segment)
        self._preprocessor, self._segment_index = preprocessor, segment_index

    def get_traces(self, start_frame: int | None, end_frame: int | None, channel_indices: Any) -> Any:
        start, stop, _ = slice(start_frame, end_frame).indices(self.get_num_samples())
        arguments = self._segment_index, start, stop, channel_indices
        # SpikeInterface forks despite `_preferred_mp_context` after a step that drops it, such as `aggregate_channels`.
        if is_forked_process():
            return call_in_subprocess(self._preprocessor, "_compute_traces", *arguments)
        return self._preprocessor._compute_traces(*arguments)


def _resolve_output_type(recording: BaseRecording, dtype: DTypeLike | None, int_scale: float | None) -> np.dtype[Any]:
    output_type = np.dtype(recording.get_dtype() if dtype is None else dtype)
    if output_type.kind not in "if":
        raise ValueError(f"whitened samples cannot be {output_type}: choose a float or signed dtype")
    if output_type.kind == "i" and int_scale is None:
        raise ValueError(f"whitened samples are near 1, so {output_type} needs an int_scale. Or choose a float dtype")
    return output_type


def _get_positions(recording: BaseRecording) -> NDArray[np.float64] | None:
    """Each channel's position in µm, with all of its coordinates."""
    if not recording.has_probe():
        locations = recording.get_property("location")
        return None if locations is None else np.asarray(locations, np.float64)
    locations = recording.get_channel_locations(axes="xyz" if recording.has_3d_probe() else "xy")
    return np.asarray(locations, np.float64) * MICROMETRES_PER_UNIT[recording.get_probes()[0].si_units]


def _select_long_segments(recording: BaseRecording) -> BaseRecording:
    """`recording` without the segments that are too short to contribute to a fit."""
    lengths = [segment.get_num_samples() for segment in recording.segments]
    min_length = min(_MIN_FITTED_SEGMENT_LENGTH, max(lengths) // 2)
    return recording.select_segments([index for index, length in enumerate(lengths) if length >= min_length])


class _Preprocessor(BasePreprocessor):  # type: ignore[misc]
    def __init__(
        self,
        recording: BaseRecording,
        pipeline: Pipeline,
        dtype: np.dtype[Any],
        scale: float | None,
        device: str | None,
        mean: Any = None,
        columns: list[int] | None = None,
    ) -> None:
        """`columns` has the channel of `recording` for each output of `pipeline`, by default all in order."""
        has_all_channels = columns is None or columns == list(range(recording.get_num_channels()))
        template = recording if has_all_channels else recording.select_channels(recording.channel_ids[columns])
        super().__init__(template, dtype=dtype)
        self._preferred_mp_context = "spawn"
        if scale is not None and dtype != np.int16:
            pipeline = pipeline.mix(scale * np.eye(self.get_num_channels()))
        self._pipeline, self._scale, self._device = pipeline, scale, device
        self._inputs = [_Traces(segment, recording, mean) for segment in recording.segments]
        for segment_index, segment in enumerate(recording.segments):
            self.add_recording_segment(_Segment(segment, self, segment_index))

    def _compute_traces(self, segment_index: int, start: int, stop: int, channel_indices: Any) -> Any:
        dtype, samples = self.get_dtype(), self._inputs[segment_index]
        int16_scale = self._scale if dtype == np.int16 else None
        result, saturated_count = self._pipeline._compute_output(samples, start, stop, int16_scale, None, self._device)
        if channel_indices is not None:
            result = result[:, channel_indices]
        if dtype.kind == "i" and dtype != np.int16:
            rounded = result.round().astype(np.float64)
            # The largest int64 would round up to 2**63 in float64.
            result = rounded.clip(np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.nextafter(2.0**63, 0)))
            saturated_count = int(np.count_nonzero(result != rounded))
        warn_of_saturation(saturated_count, dtype, "int_scale")
        return result.astype(dtype, copy=False)


def _solve_regularized(
    chunks: NDArray[Any], whitener: Whitener, regularize_kwargs: dict[str, Any] | None
) -> NDArray[np.float32]:
    """W from scikit-learn's estimate of the covariance, with the neighbourhoods and epsilon of `whitener`."""
    estimator = dict(regularize_kwargs or {"method": "GraphicalLassoCV"})
    covariance = compute_sklearn_covariance_matrix(chunks, estimator).astype(np.float32)
    options = {"epsilon": whitener.report_["epsilon"], "null_space": "amplify", "device": whitener.device}
    if whitener.radius is None:
        return np.asarray(whitening_matrix(covariance, **options))
    return np.asarray(local_whitening_matrix(covariance, whitener.components_ != 0, **options))


class WhitenRecording(_Preprocessor):
    """Replaces `spikeinterface.preprocessing.whiten`, with the same arguments and, with a seed, chunks.

    `W` has each channel's filter in a column, as it does there. Distances on a 3-D probe use all three coordinates, and
    integer output saturates with a RuntimeWarning. `device` names a `dspk.Device`.
    """

    _precomputable_kwarg_names: ClassVar = ["W", "M"]

    def __init__(
        self,
        recording: BaseRecording,
        dtype: DTypeLike | None = None,
        apply_mean: bool = False,
        regularize: bool = False,
        regularize_kwargs: dict[str, Any] | None = None,
        mode: Literal["global", "local"] = "global",
        radius_um: float = 100.0,
        int_scale: float | None = None,
        eps: float | None = None,
        W: ArrayLike | None = None,
        M: ArrayLike | None = None,
        device: str | None = None,
        **random_chunk_kwargs: Any,
    ) -> None:
        output_type, channel_count = _resolve_output_type(recording, dtype, int_scale), recording.get_num_channels()
        if mode not in ("global", "local"):
            raise ValueError(f"mode must be 'global' or 'local', not {mode!r}")
        if regularize and not apply_mean:
            raise ValueError("regularize needs apply_mean")
        if W is None:
            chunks = get_random_data_chunks(_select_long_segments(recording), concatenated=True, **random_chunk_kwargs)
            whitener = Whitener(preset="spikeinterface", epsilon=eps, fit_samples=[(0, len(chunks))], device=device)
            if mode == "local":
                whitener.set_params(positions=_get_positions(recording), radius=radius_um)
            M = None
            if apply_mean:
                M = CovarianceAccumulator().add(chunks, device=device).mean[None].astype(np.float32)
                chunks = chunks - M
            whitener.fit(chunks)
            W = (_solve_regularized(chunks, whitener, regularize_kwargs) if regularize else whitener.components_).T
        matrix, mean = np.asarray(W), None if M is None else np.asarray(M, np.float32)
        if matrix.shape != (channel_count, channel_count):
            raise ValueError(f"W must have shape {(channel_count, channel_count)}, not {matrix.shape}")
        super().__init__(recording, Pipeline().mix(matrix.T), output_type, int_scale, device, mean)
        self._kwargs = {
            "recording": recording,
            "dtype": output_type.name,
            "apply_mean": apply_mean,
            "regularize": regularize,
            "regularize_kwargs": regularize_kwargs,
            "mode": mode,
            "radius_um": radius_um,
            "int_scale": None if int_scale is None else float(int_scale),
            "eps": eps,
            "W": matrix.tolist(),
            "M": None if mean is None else mean.tolist(),
            "device": device,
            **random_chunk_kwargs,
        }


def _materialize_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: materialize_iterators(value) for name, value in options.items()}


def _fit_whitener(recording: BaseRecording, device: str | None, options: dict[str, Any]) -> Whitener:
    gains = recording.get_channel_gains()
    metadata = {
        "sample_rate": recording.get_sampling_frequency(),
        "positions": _get_positions(recording),
        "shanks": recording.get_channel_groups(),
        # Some readers give 0 or NaN for an unknown gain.
        "gains": np.abs(gains) if gains is not None and (np.abs(gains) > 0).all() else None,
    }
    columns = list(select_channels("channels", options.get("channels"), recording.get_num_channels()))
    per_channel = {name: values[columns] for name, values in metadata.items() if np.ndim(values) > 0}
    params: dict[str, Any] = metadata | per_channel | {"device": device} | options
    recording = _select_long_segments(recording)
    lengths = [segment.get_num_samples() for segment in recording.segments]
    if params.get("preset") is not None:
        # A preset keeps artefacts, so its filter should not cross the step between two segments.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "channels .* so their output is zero")
            whiteners = [Whitener(**params).fit(traces(recording, index)) for index in range(len(lengths))]
        plans = [whitener._get_fit_state()[0] for whitener in whiteners]
        if all(plan.live_channels == plans[0].live_channels for plan in plans):
            plans[0]._warn_of_zeroed_channels()
            return functools.reduce(Whitener.merge, whiteners)
    if (ranges := params.get("fit_samples")) is not None:
        if max((stop for _, stop in ranges), default=0) > min(lengths):
            raise ValueError(f"fit_samples {ranges} are not within a segment of {min(lengths)} samples")
        offsets = np.cumsum([0, *lengths[:-1]])
        params["fit_samples"] = [(offset + start, offset + stop) for offset in offsets for start, stop in ranges]
    # One screening of all segments gives them the same live channels.
    return Whitener(**params).fit(traces(concatenate_recordings([recording])))


class PreprocessRecording(_Preprocessor):
    """A raw recording filtered, referenced and whitened in one pass on the device.

    `whitener` is a fitted `dspk.Whitener`. Without one, a new one is fitted with `options`, on the recording's
    rate, positions, groups and gains, over all its segments. With `preset="spikeinterface"` this replaces
    `bandpass_filter`, `common_reference` and `whiten` together. The result has the whitener's channels, in its order.
    `dtype` and `int_scale` are as in `whiten`.
    """

    def __init__(
        self,
        recording: BaseRecording,
        whitener: Whitener | str | None = None,
        dtype: DTypeLike = "float32",
        int_scale: float | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        output_type = _resolve_output_type(recording, dtype, int_scale)
        if whitener is not None and options:
            raise ValueError(f"{sorted(options)} are options of a fit, and the whitener is fitted already")
        # SpikeInterface stores the arguments, and passes the whitener back as JSON.
        if isinstance(whitener, str):
            whitener = Whitener._from_json(whitener, device)
        self.whitener = whitener or _fit_whitener(recording, device, _materialize_options(options))
        fit, rate = self.whitener._fit, recording.get_sampling_frequency()
        # SpikeInterface's channels are in the file's order, unlike the slices of a `Recording` with a probe file.
        slice_columns = fit.origin.recording_columns or []
        origin = fit.origin if slice_columns == sorted(slice_columns) else fit.origin._replace(recording_columns=None)
        pipeline = WhitenerPipeline(fit.whitener, origin, includes_matrix=True)
        try:
            columns = pipeline._map_columns(traces(recording))
        except ValueError:
            counts = f"{fit.stored_channel_count} channels, but the recording has {recording.get_num_channels()}"
            raise ValueError(f"the whitener is for {counts}") from None
        if (origin.is_file or self.whitener.sample_rate is not None) and not is_same_rate(rate, pipeline._input_rate):
            raise ValueError(f"the whitener is for {pipeline._input_rate} Hz, but the recording is at {rate} Hz")
        super().__init__(recording, pipeline, output_type, int_scale, device, columns=columns)
        if self.whitener.report_["filter"] is not None:
            self.annotate(is_filtered=True)
        if self.get_property("offset_to_uV") is not None:
            self.set_channel_offsets(0)
        self._kwargs = {
            "recording": recording,
            "whitener": self.whitener._to_json(),
            "dtype": output_type.name,
            "int_scale": None if int_scale is None else float(int_scale),
            "device": device,
        }


whiten = define_function_handling_dict_from_class(WhitenRecording, "whiten")
_preprocess_each = define_function_handling_dict_from_class(PreprocessRecording, "preprocess")


@functools.wraps(_preprocess_each)
def preprocess(*args: Any, **options: Any) -> Any:
    # Every recording of a dictionary gets the same options.
    return _preprocess_each(*args, **_materialize_options(options))
