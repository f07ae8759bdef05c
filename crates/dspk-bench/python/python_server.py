"""Times the Python package's calls for `bench_awkward_shapes.py`, with the request protocol of `dspk-bench`."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from timing import time_minimum

SAMPLE_RATE = 30_000


def load_input(path: Path) -> Any:
    return scipy.sparse.csr_array(scipy.io.mmread(path, spmatrix=False)) if path.suffix == ".mtx" else np.load(path)


def run_server(runtime: str) -> None:
    import dspk

    device = dspk.Device(runtime)

    def load_positions(x: Any) -> Any:
        return np.load(Path(request["path"]).with_name(f"positions-{x.shape[1]}.npy"))

    def fit_whitener(x: Any) -> dspk.Whitener:
        return dspk.Whitener(SAMPLE_RATE, load_positions(x), device=device).fit(x)

    def detect_peaks(x: Any) -> object:
        return dspk.detect_peaks(x, positions=load_positions(x), pipeline=fit_whitener(x).pipeline(), device=device)

    calls: dict[str, Callable[[Any], object]] = {
        "eigh": lambda a: dspk.eigh(a, device=device),
        "schur": lambda a: dspk.schur(a, device=device),
        "sqrtm": lambda a: dspk.sqrtm(a, device=device),
        "zca": lambda a: dspk.whitening_matrix(a, device=device),
        "ledoit_wolf": lambda x: dspk.ledoit_wolf(x, device=device),
        "whiten": lambda x: fit_whitener(x).transform(x),
        "bandpass": lambda x: dspk.Pipeline(SAMPLE_RATE).bandpass(300, 6000).apply(x, device=device),
        "convolve": lambda x: dspk.Pipeline().convolve(np.full(211, 1 / 211)).apply(x, device=device),
        "resample": lambda x: dspk.Pipeline().resample(7, 11).apply(x, device=device),
        "detect": detect_peaks,
        "cg": lambda a: dspk.cg(a, np.ones(a.shape[0]), device=device),
    }
    print(json.dumps({"device": device.name}), flush=True)
    for request in map(json.loads, sys.stdin):
        run = partial(calls[request["work"].split()[1]], load_input(Path(request["path"])))
        print(json.dumps(time_minimum(run)), flush=True)


if __name__ == "__main__":
    run_server(sys.argv[1])
