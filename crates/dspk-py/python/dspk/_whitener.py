"""The whitener, as a scikit-learn transformer."""

import functools
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _dspk
from ._arrays import HostArrayAdapter, Tensor, get_sample_type
from ._covariance import CovarianceAccumulator
from ._devices import DeviceLike, resolve_device
from ._estimator import Transformer, create_not_fitted_error
from ._fit_origin import FitOrigin
from ._fit_plan import FitPlan
from ._locks import get_update_lock
from ._options import NOMINAL_RATE, create_channels, to_json
from ._pipeline import Pipeline, WhitenerPipeline, warn_of_saturation
from ._recording import Recording
from ._samples import as_samples, check_orientation, create_source
from ._whiten_options import encode_options


class _Fit:
    """The result of a fit. Derived values are cached, but not pickled."""

    def __init__(
        self,
        whitener: _dspk.Whitener,
        plan: FitPlan | None,
        moments: CovarianceAccumulator | None,
        origin: FitOrigin = FitOrigin(),  # noqa: B008 - immutable
    ) -> None:
        self.whitener, self.plan, self.moments, self.origin = whitener, plan, moments, origin
        self.stored_channel_count, self.channel_count = whitener.stored_channel_count, len(whitener.columns)
        self.pipeline = WhitenerPipeline(whitener, origin, includes_matrix=True)

    @property
    def conditioning(self) -> dict[str, Any]:
        """The stored layout, probe, live channels, filter and reference."""
        conditioning: dict[str, Any] = json.loads(self.whitener.to_json())["conditioning"]
        return conditioning

    @functools.cached_property
    def inverse_pipeline(self) -> Pipeline:
        return Pipeline().mix(self.whitener.compute_inverse().reshape(self.channel_count, -1))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fit, (self.whitener, self.plan, self.moments, self.origin)


class Whitener(Transformer):
    """Filters a recording, subtracts a common reference and whitens it: y = W x, in float32.

    Recordings have shape (samples, channels). They are read in blocks, so a memory map, or anything else that
    has a shape and can be sliced, may be of any length. Without a filter, the fitted `mean_` is subtracted.

    A `Recording` supplies `sample_rate`, `positions`, `shanks`, `kinds` and `gains`, and adds to `exclude`.

    Parameters
    ----------
    sample_rate
        In Hz. Without it an array's rows are independent observations, and "auto" means no filter and no reference.
    positions
        Of each channel, in µm. With them, each channel is whitened against its 32 nearest.
    preset
        "kilosort4" or "spikeinterface" follows that sorter for each option that has its default. By default, dead
        channels, gaps, artefacts and directions without signal are screened out.
    highpass
        The cut-off in Hz, or None for no filter. "auto" is 300 Hz, and an error below a rate of 10 kHz.
    reference
        The common reference of each shank. "auto" is the median, where there are at least 32 live channels.
    covariance
        "spike-free" omits the samples around spikes, so that W whitens the noise alone. "total" keeps them. "auto"
        is "spike-free" where the default recipe high-passes spike-band data.
    neighbors, radius
        Each channel's neighbourhood: a count of nearest channels, one list for each channel or an adjacency
        matrix, its "shank", "all", or those within `radius` µm.
    epsilon
        Added to each eigenvalue, in the recording's unit squared. None is 0, or the preset's.
    channels
        The columns of the probe's channels, or a mask of them. Other options and the result follow its order.
    exclude
        Channels, or a mask of them, to omit from the fit. Their output is zero; the "kilosort4" preset drops them.
    shanks, kinds
        A label for each channel. Kinds, such as EEG and MEG, are never compared or referenced to each other.
    delays
        The fraction of a sample period by which each channel is sampled late, which is corrected first. "file"
        corrects those of a `Recording`.
    gains
        In µV per count, for each channel or for all. The reference is computed in µV, and W applies to counts.
    fit_samples
        The (start, stop) ranges for the covariance of `fit`. By default, about a minute at most.
    keep_invalid
        Treats flat runs, saturation and offset steps as signal. By default they are zero in the output, if there is a
        `sample_rate` and no preset.
    keep_line_noise
        Never removes the harmonics of the mains frequency. By default they are removed where a spike-band fit finds
        them.
    skip_input_checks
        Accepts a recording with more channels than samples, and positions that seem to be in mm or m.
    device
        The device for arrays that are not on a GPU. See `Device`.
    """

    # The values for a version 1 pickle, which lacks these attributes.
    covariance: Literal["auto", "spike-free", "total"] = "total"
    gains: ArrayLike | None = None
    keep_invalid = False
    keep_line_noise = False
    skip_input_checks = False

    def __init__(
        self,
        sample_rate: float | None = None,
        positions: ArrayLike | None = None,
        *,
        preset: Literal["kilosort4", "spikeinterface"] | None = None,
        highpass: float | Literal["auto"] | None = "auto",
        reference: Literal["auto", "median", "mean"] | None = "auto",
        covariance: Literal["auto", "spike-free", "total"] = "auto",
        neighbors: int | Literal["auto", "shank", "all"] | Iterable[Iterable[int]] = "auto",
        radius: float | None = None,
        epsilon: float | None = None,
        channels: Iterable[int] | None = None,
        exclude: Iterable[int] | None = None,
        shanks: ArrayLike | None = None,
        kinds: ArrayLike | None = None,
        delays: ArrayLike | Literal["file"] | None = None,
        gains: ArrayLike | None = None,
        fit_samples: Iterable[tuple[int, int]] | None = None,
        keep_invalid: bool = False,
        keep_line_noise: bool = False,
        skip_input_checks: bool = False,
        device: DeviceLike = None,
    ) -> None:
        self.sample_rate = sample_rate
        self.positions = positions
        self.preset = preset
        self.highpass = highpass
        self.reference = reference
        self.covariance = covariance
        self.neighbors = neighbors
        self.radius = radius
        self.epsilon = epsilon
        self.channels = channels
        self.exclude = exclude
        self.shanks = shanks
        self.kinds = kinds
        self.delays = delays
        self.gains = gains
        self.fit_samples = fit_samples
        self.keep_invalid = keep_invalid
        self.keep_line_noise = keep_line_noise
        self.skip_input_checks = skip_input_checks
        self.device = device

    def fit(self, X: Tensor, y: object = None) -> "Whitener":
        """Fits W to a recording, and discards any earlier fit. `y` is ignored."""
        plan = self.plan(X)
        return self._solve_fit(plan, plan.accumulate(X), as_samples(X, self.device)[1].device)

    def partial_fit(self, X: Tensor, y: object = None) -> "Whitener":
        """Adds all the samples of `X` to the fit. Each call filters and screens its `X` as a separate recording.

        The first call determines the live channels. It is an error if one of those is dead in a later `X`.
        """
        X, adapter = as_samples(X, self.device)
        overrides: dict[str, Any] = {"fit_samples": [(0, X.shape[0])]}
        if self.__sklearn_is_fitted__():
            self._fit.pipeline._map_columns(X)
            # The kilosort4 preset would drop these channels, which renumbers the rest.
            if self.preset != "kilosort4":
                overrides["exclude"] = ~np.isin(range(self._fit.channel_count), self._get_fit_state()[0].live_channels)
        plan = self._create_plan(X, adapter, overrides)
        return self._extend_fit(plan, plan.accumulate(X), adapter.device)

    def merge(self, other: "Whitener") -> "Whitener":
        """Adds the samples that `other` was fitted on, and returns self. It must have the same recipe and channels."""
        return self._extend_fit(*other._get_fit_state(), resolve_device(self.device))

    def plan(self, X: Tensor) -> FitPlan:
        """The first step of `fit`: checks the options and screens the recording. See `FitPlan`."""
        return self._create_plan(*as_samples(X, self.device), {})

    def finish(self, plan: FitPlan, moments: CovarianceAccumulator) -> "Whitener":
        """The last step of `fit`: solves for W from the `moments` that `plan` accumulated, and returns self."""
        return self._solve_fit(plan, moments, resolve_device(self.device))

    def _create_plan(self, X: Tensor, adapter: HostArrayAdapter, overrides: dict[str, Any]) -> FitPlan:
        params, checks_probe = self.get_params() | overrides, not self.skip_input_checks
        if isinstance(self.delays, str) and (self.delays != "file" or not isinstance(X, Recording) or X.delays is None):
            raise ValueError("delays must be an array, or 'file' for a Recording whose header has delays")
        if isinstance(X, Recording):
            params["sample_rate"], defaults = X._resolve_sample_rate(self.sample_rate), X._channels
            checks_probe = checks_probe and self.positions is None and self.gains is None
            origin = FitOrigin(is_file=True, recording_columns=X.columns.tolist(), checks_probe=checks_probe)
        else:
            if self.sample_rate is not None and not self.skip_input_checks and not self._has_channel_count(X.shape[1]):
                check_orientation(X, X.shape[0])
            origin = FitOrigin(has_sample_rate=self.sample_rate is not None, checks_probe=checks_probe)
            defaults = create_channels(X.shape[1])
        rate = NOMINAL_RATE if params["sample_rate"] is None else params["sample_rate"]
        options, dropped_channels = encode_options(params, defaults)
        screened = _dspk.FitPlan.screen_recording(adapter.device, create_source(X, adapter, rate), options)
        plan = FitPlan(screened, rate, self.device, origin)
        if dropped_channels:
            plan._record_dropped_channels(dropped_channels)
        plan._warn_of_zeroed_channels()
        return plan

    def _has_channel_count(self, column_count: int) -> bool:
        """Whether a per-channel parameter or an earlier fit confirms that there are `column_count` channels."""
        per_channel: tuple[Any, ...] = (self.positions, self.shanks, self.kinds, self.delays, self.gains)
        is_fitted_width = self.__sklearn_is_fitted__() and self.n_features_in_ == column_count
        return is_fitted_width or any(np.shape(values)[:1] == (column_count,) for values in per_channel)

    def _solve_fit(self, plan: FitPlan, moments: CovarianceAccumulator, device: _dspk.Device) -> "Whitener":
        whitener = plan._plan.finish_fit(device, moments._moments)
        self._result = _Fit(whitener, plan, moments + CovarianceAccumulator(), plan._origin)
        return self

    def _get_fit_state(self) -> tuple[FitPlan, CovarianceAccumulator]:
        if self._fit.plan is None or self._fit.moments is None:
            raise ValueError("a saved whitener has no covariance to add to: pickle one that is to be fitted further")
        return self._fit.plan, self._fit.moments

    def _extend_fit(self, plan: FitPlan, moments: CovarianceAccumulator, device: _dspk.Device) -> "Whitener":
        with get_update_lock():
            if not self.__sklearn_is_fitted__():
                return self._solve_fit(plan, moments, device)
            current_plan, current_moments = self._get_fit_state()
            current_plan._check_same_recipe(plan)
            return self._solve_fit(current_plan, current_moments + moments, device)

    def transform(
        self,
        X: Tensor,
        *,
        start: int = 0,
        stop: int | None = None,
        int16_scale: float | None = None,
        out: NDArray[Any] | None = None,
    ) -> Tensor:
        """Whitens samples `start` to `stop` of a recording, reading the filter's margins too.

        With `int16_scale` the result is multiplied by that and rounded to int16. A RuntimeWarning gives the number
        of values that saturate. `out` is a NumPy array or memory map to write it to, and must not overlap `X`.
        """
        result, saturated_count = self._fit.pipeline._compute_output(X, start, stop, int16_scale, out, self.device)
        warn_of_saturation(saturated_count, np.int16, "int16_scale")
        return self._wrap_output(result, X, slice(start, stop)) if out is None else out

    def fit_transform(self, X: Tensor, y: object = None) -> Tensor:
        """`fit`, then `transform`."""
        return self.fit(X).transform(X)

    def inverse_transform(self, X: Tensor) -> Tensor:
        """Undoes W, by its pseudo-inverse, and adds `mean_`. The result is still filtered and referenced."""
        result, mean = self._fit.inverse_pipeline.apply(X, device=self.device), self.mean_
        return result + as_samples(result, self.device)[1].from_numpy(mean.astype(np.float32)) if mean.any() else result

    def find_invalid_samples(self, X: Tensor) -> dict[str, Any]:
        """The samples of `X` that `transform` zeroes, as `invalid_samples` in `report.json`."""
        X, adapter = as_samples(X, self.device)
        pipeline = self._fit.pipeline._get_device_pipeline(X, adapter)
        source = create_source(X, adapter, self._fit.whitener.sample_rate)
        return dict(json.loads(pipeline.find_invalid_samples(source)))

    def pipeline(self, *, whiten: bool = True) -> Pipeline:
        """The fitted filter, reference and, unless `whiten` is False, W. More stages can follow."""
        fit = self._fit
        return fit.pipeline if whiten else WhitenerPipeline(fit.whitener, fit.origin, includes_matrix=False)

    def causal(self, longest_block: int = 1024, dtype: str = "int16") -> "CausalWhitener":
        """A whitener for closed-loop use on samples of `dtype`. A block over `longest_block` samples is split."""
        sample_type = get_sample_type(np.empty(0, dtype))
        return CausalWhitener(self._fit, resolve_device(self.device), sample_type, longest_block)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically writes the fit as JSON, which `load` and `dspk apply --whitener` read."""
        text, temporary_path = self._to_json(), Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.part")
        try:
            temporary_path.write_text(text, encoding="utf-8")
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: DeviceLike = None) -> "Whitener":
        """Reads a file from `save`, or the `whitener.json` of `dspk whiten`, or the directory that contains it."""
        file = Path(path, "whitener.json") if Path(path).is_dir() else Path(path)
        return cls._from_json(file.read_text(encoding="utf-8"), device)

    def _to_json(self) -> str:
        params = {name: value for name, value in self.get_params().items() if name != "device"}
        python_keys = {"python": params, "python_origin": self._fit.origin._asdict()}
        return to_json(json.loads(self._fit.whitener.to_json()) | python_keys)

    @classmethod
    def _from_json(cls, text: str, device: DeviceLike) -> "Whitener":
        fitted, stored = _dspk.Whitener(text), json.loads(text)
        whitener = cls(device=device).set_params(**stored.get("python", {"sample_rate": fitted.sample_rate}))
        default_origin = {"has_sample_rate": whitener.sample_rate is not None, "is_file": "python" not in stored}
        whitener._result = _Fit(fitted, None, None, FitOrigin(**stored.get("python_origin", default_origin)))
        return whitener

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_result")

    @property
    def _fit(self) -> _Fit:
        if not self.__sklearn_is_fitted__():
            raise create_not_fitted_error("this Whitener is not fitted yet: call fit, partial_fit or load first")
        return self._result

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """A name for each channel of the result."""
        return np.array([f"whitener{channel}" for channel in range(self._fit.channel_count)], dtype=object)

    @property
    def n_features_in_(self) -> int:
        """The number of columns of the fitted samples."""
        return len(self._fit.origin.recording_columns or range(self._fit.stored_channel_count))

    @property
    def n_samples_seen_(self) -> int:
        """The number of samples in the covariance."""
        return int(self.report_["fitted_samples"])

    @property
    def components_(self) -> NDArray[np.float32]:
        """W, with each channel's filter in a row: the result is `(x - mean_) @ components_.T`."""
        return self._fit.whitener.get_matrix().reshape(self._fit.channel_count, -1)

    @property
    def mean_(self) -> NDArray[np.float64]:
        """The offset that is subtracted from each channel first. It is zero with a high-pass filter or a preset."""
        return np.array(self._fit.whitener.get_offsets())

    @property
    def mixing_(self) -> NDArray[np.float32]:
        """The inverse of W, or its pseudo-inverse."""
        return self._fit.whitener.compute_inverse().reshape(self._fit.channel_count, -1)

    @property
    def report_(self) -> dict[str, Any]:
        """The parameters of the fit, as in `report.json`. After several partial fits, the screening is the first's."""
        report: dict[str, Any] = json.loads(self._fit.whitener.get_report())
        return report


class CausalWhitener:
    """Whitens samples as they arrive. The filter runs forward only, and preserves its state between calls."""

    def __init__(self, fit: _Fit, device: _dspk.Device, dtype: str, max_block_len: int) -> None:
        self._fit, self._dtype = fit, dtype
        self._whitener = fit.whitener.create_causal(device, dtype, max(max_block_len, 0))

    def process(self, block: ArrayLike) -> NDArray[np.float32]:
        """Whitens the next samples, of shape (samples, channels). Invalid input leaves the state unchanged."""
        fit = self._fit
        samples, _ = as_samples(np.asarray(block), None, None if fit.origin.is_file else fit.stored_channel_count)
        if get_sample_type(samples) != self._dtype and not self._dtype.startswith("float"):
            raise ValueError(f"expected {self._dtype} samples, got {samples.dtype}")
        if fit.origin.is_file and (samples.shape[1] != fit.stored_channel_count or fit.origin.recording_columns):
            stored_rows = np.zeros((len(samples), fit.stored_channel_count), samples.dtype)
            stored_rows[:, fit.whitener.columns] = samples[:, fit.pipeline._map_columns(samples)]
            samples = stored_rows
        values = np.require(samples, self._dtype, ("C", "A")).ravel()
        return self._whitener.process_block(values, len(samples) * fit.channel_count).reshape(-1, fit.channel_count)
