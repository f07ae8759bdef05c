"""The examples of docs/python.md, run in order."""

import re
from pathlib import Path

import dspk
import numpy as np
import pytest
from oracles import compute_relative_error
from recording_fixtures import write_spikeglx
from synthetic import RATE, SyntheticRecording

MANUAL = Path(__file__).parents[2] / "docs/python.md"


@pytest.mark.filterwarnings("ignore")
def test_manual_examples_run_and_give_the_documented_results(tmp_path, monkeypatch):
    synthetic = SyntheticRecording(channel_count=16, sample_count=70_000)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kilosort.preprocessing.whitening_local", lambda *_, **__: pytest.fail("Kilosort solved it"))
    synthetic.samples.tofile("raw.bin")
    write_spikeglx(tmp_path / "run_g0_t0.imec0.ap.bin", synthetic.samples)
    x, y = synthetic.positions.T
    probe = {"chanMap": np.arange(16), "xc": x, "yc": y, "kcoords": np.zeros(16), "n_chan": 16}
    names = {"samples": synthetic.samples, "positions": synthetic.positions, "probe": probe}
    names["settings"] = {
        "n_chan_bin": 16,
        "nblocks": 0,
        "batch_size": 14_000,
        "template_sizes": 1,
        "nearest_templates": 9,
    }
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        exec(example, names)  # noqa: S102

    assert names["saved"].get_num_samples() == 70_000
    assert np.allclose(names["deviations"], names["whitened"].std(0), atol=0.01)
    assert names["recording"].shape == (70_000, 16) and len(names["spikes"].samples) > 100
    ops, spikes = names["results"][:2]
    expected = dspk.Whitener(RATE, synthetic.positions, preset="kilosort4", fit_samples=[(0, 14_000)])
    assert compute_relative_error(np.asarray(ops["Wrot"].cpu()), expected.fit(synthetic.samples).components_) < 1e-2
    assert len(spikes) > 100
