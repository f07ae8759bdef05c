"""The parameters of a `Whitener`, encoded for the extension module."""

import numbers
from typing import Any

from ._options import Channel, build_probe, to_index_lists, to_json

_PROBE_PARAMS = ("channels", "positions", "shanks", "kinds", "exclude", "gains", "skip_input_checks")


def _encode_filter(highpass: Any, has_rate: bool) -> Any:
    if highpass is None:
        return "none"
    if isinstance(highpass, str):
        return "none" if highpass == "auto" and not has_rate else highpass
    if not has_rate:
        raise ValueError("a high-pass filter needs the sample_rate")
    return {"highpass": highpass}


def _encode_neighbourhood(neighbors: Any, radius: float | None) -> Any:
    if radius is not None:
        if not (isinstance(neighbors, str) and neighbors == "auto"):
            raise ValueError("pass either neighbors or radius")
        return {"radius": radius}
    if isinstance(neighbors, str):
        if neighbors not in ("auto", "shank", "all"):
            raise ValueError(f"neighbors must be 'auto', 'shank', 'all', a count or lists, not {neighbors!r}")
        return "global" if neighbors == "all" else neighbors
    return {"nearest": neighbors} if isinstance(neighbors, numbers.Number) else {"lists": to_index_lists(neighbors)}


def decode_neighbourhood(neighbourhood: str | dict[str, Any]) -> dict[str, Any]:
    """The `neighbors` or `radius` parameter that gives the `neighbourhood` of a report."""
    if isinstance(neighbourhood, str):
        return {"neighbors": "all" if neighbourhood == "global" else neighbourhood}
    ((kind, value),) = neighbourhood.items()
    return {"radius" if kind == "radius" else "neighbors": value}


def _drop_excluded_channels(options: dict[str, Any]) -> list[int]:
    """Removes the excluded channels from the probe in `options`, and returns their former indices."""
    channels, neighbourhood = options["probe"]["channels"], options["neighbourhood"]
    retained = [index for index, channel in enumerate(channels) if not channel["excluded"]]
    if not retained:
        raise ValueError(f"exclude lists all {len(channels)} channels")
    options["probe"]["channels"] = [channels[index] for index in retained]
    # Lists for the retained channels alone are in their numbering already.
    if isinstance(neighbourhood, dict) and len(neighbourhood.get("lists", ())) == len(channels) > len(retained):
        neighbourhood["lists"] = renumber_lists(neighbourhood["lists"], retained)
    return [index for index, channel in enumerate(channels) if channel["excluded"]]


def renumber_lists(lists: list[list[int]], indices: list[int]) -> list[list[int]]:
    """The neighbour lists of the channels `indices`, numbered by their order in `indices`."""
    new_indices = {old_index: new_index for new_index, old_index in enumerate(indices)}
    return [[new_indices[other] for other in lists[index] if other in new_indices] for index in indices]


def encode_options(params: dict[str, Any], defaults: list[Channel]) -> tuple[str, list[int]]:
    """The options as JSON, and the indices of the excluded channels that its probe omits. See `build_probe`."""
    has_rate, reference = params["sample_rate"] is not None, params["reference"]
    if params["covariance"] == "spike-free" and not has_rate:
        raise ValueError("covariance='spike-free' needs the sample_rate")
    delays = None if isinstance(params["delays"], str) else params["delays"]
    options = {
        "probe": build_probe(defaults, delays=delays, **{name: params[name] for name in _PROBE_PARAMS}),
        "preset": params["preset"] or "standard",
        "filter": _encode_filter(params["highpass"], has_rate),
        "reference": "none" if reference is None or (reference == "auto" and not has_rate) else reference,
        "covariance": params["covariance"],
        "keeps_invalid": bool(params["keep_invalid"]) or not has_rate,
        "keeps_line_noise": bool(params["keep_line_noise"]),
        "neighbourhood": _encode_neighbourhood(params["neighbors"], params["radius"]),
        "epsilon": params["epsilon"],
        "delays": "keep" if params["delays"] is None else "correct",
        "sample_ranges": params["fit_samples"],
    }
    # Kilosort's matrices have no row for a channel that is not connected.
    dropped_channels = _drop_excluded_channels(options) if params["preset"] == "kilosort4" else []
    return to_json(options), dropped_channels
