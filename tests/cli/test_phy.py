"""Templates from `whitened.bin`, unwhitened by phy."""

import numpy as np
from phylib.io.model import TemplateModel
from test_plausibility import generate_samples


def test_phy_unwhitens_with_the_transposed_inverse(dspk, tmp_path):
    positions = np.outer(np.arange(10), [0, 20])
    np.save(tmp_path / "xy.npy", positions)
    np.save(tmp_path / "a.npy", generate_samples(10, correlation=0.9) * np.linspace(1, 3, 10))
    options = ["--sample-rate", 30000, "--positions", tmp_path / "xy.npy", "--neighbors", 4, "--fit-only"]
    dspk("whiten", tmp_path / "a.npy", *options, "-o", tmp_path / "out")
    matrix, inverse = (np.load(tmp_path / f"out/whitening_mat{suffix}.npy") for suffix in ("", "_inv"))
    expected = np.random.default_rng(0).standard_normal((2, 41, 10))
    sorting = {
        "spike_times": np.uint64([50, 90]),
        "spike_templates": np.uint32([0, 1]),
        "templates": np.float32(expected @ matrix.T),
        "channel_positions": positions,
        "channel_map": np.arange(10),
        "whitening_mat_inv": inverse.T,
    }
    for name, values in sorting.items():
        np.save(tmp_path / f"{name}.npy", values)
    actual = TemplateModel(dir_path=tmp_path, sample_rate=30000, n_channels_dat=10).get_template(1)
    np.testing.assert_allclose(actual.template, expected[1][:, actual.channel_ids], atol=1e-4)
    assert not np.allclose(inverse, inverse.T, rtol=0.05)
