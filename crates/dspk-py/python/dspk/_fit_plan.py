"""The steps of a fit, for distributing it over processes or machines."""

import json
import warnings
from collections.abc import Iterable
from typing import Any

from . import _dspk
from ._arrays import Tensor
from ._covariance import CovarianceAccumulator
from ._devices import DeviceLike
from ._fit_origin import FitOrigin, adapt_fit
from ._options import is_same_rate
from ._samples import as_samples, create_source

_ZEROED_CHANNEL_REASONS = {"dead": "are constant or far quieter than the rest", "digital": "take only two values"}


class FitPlan:
    """The result of screening a recording: the channels and samples of a fit, and their conditioning.

    `Whitener.plan` returns it, and it pickles. Its `stretches` can be accumulated in any process, and the sum of the
    accumulators passed to `Whitener.finish`.
    """

    # For a pickle without the attribute.
    _origin = FitOrigin()

    def __init__(self, plan: _dspk.FitPlan, sample_rate: float, device: DeviceLike, origin: FitOrigin) -> None:
        self._plan, self._sample_rate, self._device, self._origin = plan, sample_rate, device, origin

    @property
    def stretches(self) -> list[tuple[int, int]]:
        """The (start, stop) sample ranges of the fit."""
        return self._plan.sample_ranges

    @property
    def live_channels(self) -> list[int]:
        """The channels of the accumulators, in their order."""
        return self._plan.live_channels

    def accumulate(self, X: Tensor, stretches: Iterable[tuple[int, int]] | None = None) -> CovarianceAccumulator:
        """The moments of the conditioned samples in `stretches` of the planned recording, by default the plan's."""
        X, adapter = as_samples(X, self._device)
        ranges = self.stretches if stretches is None else [(start, stop) for start, stop in stretches]
        if any(min(pair) < 0 for pair in ranges):
            raise ValueError(f"samples are counted from 0, so {ranges} are not within the recording")
        plan, source = adapt_fit(self._plan, self._origin, X), create_source(X, adapter, self._sample_rate)
        return CovarianceAccumulator._holding(plan.accumulate_ranges(adapter.device, source, ranges))

    def _record_dropped_channels(self, dropped_channels: list[int]) -> None:
        """Lists in the report the excluded channels that the probe omits."""
        stored = json.loads(self._plan.to_json())
        stored["report"]["excluded_channels"] = dropped_channels
        self._plan = _dspk.FitPlan(json.dumps(stored))

    def _warn_of_zeroed_channels(self) -> None:
        report = json.loads(self._plan.to_json())["report"]
        for kind, reason in _ZEROED_CHANNEL_REASONS.items():
            if channels := report[f"{kind}_channels"]:
                warnings.warn(f"channels {channels} {reason}, so their output is zero", stacklevel=5)

    def _get_recipe(self) -> dict[str, Any]:
        """The conditioning of each sample before the covariance is computed."""
        conditioning = json.loads(self._plan.to_json())["conditioning"]
        return {
            "stored channels": conditioning["layout"]["channels"],
            "probe": [conditioning["probe"]["channels"][index] for index in self.live_channels],
            **{name: conditioning[name] for name in ("preset", "delays", "filter", "reference")},
        }

    def _check_same_recipe(self, other: "FitPlan") -> None:
        recipe, other_recipe = self._get_recipe(), other._get_recipe()
        columns, other_columns = ({channel["column"] for channel in each["probe"]} for each in (recipe, other_recipe))
        if differing := sorted(columns ^ other_columns):
            raise ValueError(f"channels {differing} are live in only a part of the samples: exclude them")
        if not is_same_rate(self._sample_rate, other._sample_rate):
            raise ValueError(f"cannot add samples at {other._sample_rate} Hz to a fit at {self._sample_rate} Hz")
        for name, step in recipe.items():
            if step != other_recipe[name]:
                raise ValueError(f"cannot add samples to a fit that differs in its {name}")
