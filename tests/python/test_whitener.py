"""The whitener, against SciPy in float64 and under scikit-learn's conventions."""

import pickle
import subprocess
import sys

import dspk
import numpy as np
import pandas
import pytest
import sklearn.base
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_local_zca, compute_relative_error, compute_zca
from scipy.signal import butter, sosfiltfilt
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted
from synthetic import RATE


@pytest.fixture(scope="module")
def conditioned(synthetic):
    filtered = sosfiltfilt(butter(3, 300, "highpass", fs=RATE, output="sos"), synthetic.samples.astype(float), axis=0)
    return filtered - np.median(filtered, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def fitted(synthetic):
    return dspk.Whitener(RATE, synthetic.positions, neighbors=8).fit(synthetic.samples)


def test_default_covariance_omits_spikes(device, synthetic, conditioned):
    # The recording has a spike every 450 samples, from sample 200 on.
    noise = conditioned[(np.arange(len(conditioned)) - 140) % 450 >= 140]
    expected = compute_local_zca(np.cov(noise.T, bias=True), synthetic.find_nearest(32))
    whitener = dspk.Whitener(RATE, synthetic.positions, device=device).fit(synthetic.samples)
    assert compute_relative_error(whitener.components_, expected) < 0.015
    restored = pickle.loads(pickle.dumps(whitener))
    assert restored.merge(whitener).report_["covariance"] == "spike-free"
    assert compute_relative_error(restored.components_, whitener.components_) < 1e-5
    with pytest.raises(ValueError, match="needs the sample_rate"):
        dspk.Whitener(covariance="spike-free").fit(synthetic.samples)


def test_default_recipe_with_total_covariance_matches_the_oracle(device, synthetic, conditioned):
    whitener = dspk.Whitener(RATE, synthetic.positions, covariance="total", device=device)
    whitened = whitener.fit_transform(synthetic.samples)
    w = compute_local_zca(np.cov(conditioned.T, bias=True), synthetic.find_nearest(32))
    assert compute_relative_error(whitener.components_, w) < 1e-4
    assert whitened.dtype == np.float32 and compute_relative_error(whitened, conditioned @ w.T) < 1e-4
    assert compute_relative_error(whitener.inverse_transform(whitened), conditioned) < 1e-4
    assert_allclose(whitener.mixing_ @ whitener.components_, np.eye(40), atol=1e-4)
    assert (
        compute_relative_error(whitener.pipeline(whiten=False).apply(synthetic.samples, device=device), conditioned)
        < 1e-4
    )
    assert (whitener.n_features_in_, whitener.n_samples_seen_) == (40, 70_000)


def test_fit_without_sample_rate_is_plain_zca(synthetic):
    whitener = dspk.Whitener().fit(synthetic.samples)
    assert compute_relative_error(whitener.components_, compute_zca(np.cov(synthetic.samples.T, bias=True))) < 1e-4
    assert (
        compute_relative_error(whitener.inverse_transform(whitener.transform(synthetic.samples)), synthetic.samples)
        < 1e-5
    )


class LazyRecording:
    """Samples that can only be read in slices, as those of HDF5 or Zarr."""

    def __init__(self, samples, fails_from=np.inf):
        self.samples, self.shape, self.dtype, self.fails_from = samples, samples.shape, samples.dtype, fails_from

    def __getitem__(self, rows):
        if rows.stop > self.fails_from:
            raise ZeroDivisionError("from the reader")
        return self.samples[rows]


def test_whitener_accepts_any_layout_and_type(synthetic, fitted, tmp_path):
    x, expected = synthetic.samples, fitted.transform(synthetic.samples)
    np.save(tmp_path / "x.npy", np.pad(x, ((0, 0), (0, 1))))
    forms = [np.load(tmp_path / "x.npy", "r")[:, :40], np.asfortranarray(x), x[::-1].copy()[::-1], LazyRecording(x)]
    forms += [np.asfortranarray(x[::-1, ::-1], dtype)[::-1, ::-1] for dtype in ("i2", "f4", "f8")]
    for form in forms + [x.astype(dtype) for dtype in (">i2", "i4", "i8", "f2", "f4", "f8", object)]:
        assert_array_equal(fitted.transform(form), expected)
    for form in (forms[0], LazyRecording(x), x.astype(float)):
        assert_allclose(sklearn.base.clone(fitted).fit(form).components_, fitted.components_, atol=1e-7)
    with pytest.raises(ZeroDivisionError, match="from the reader"):
        fitted.transform(LazyRecording(x, fails_from=100))


@pytest.mark.parametrize("preset", [None, "kilosort4"])
def test_transform_of_a_range_equals_a_slice_of_the_full_output(synthetic, preset):
    whitener = dspk.Whitener(RATE, synthetic.positions, preset=preset).fit(synthetic.samples)
    full = whitener.transform(synthetic.samples)
    for start, stop in [(0, 1), (500, 500), (59_000, 61_000), (69_999, 70_000), (100, 65_000)]:
        assert_allclose(whitener.transform(synthetic.samples, start=start, stop=stop), full[start:stop], atol=1e-4)


def test_int16_output_is_written_to_a_memory_map(synthetic, fitted, tmp_path):
    out = np.memmap(tmp_path / "out.bin", "int16", "w+", shape=synthetic.samples.shape)
    assert fitted.transform(synthetic.samples, int16_scale=200, out=out) is out
    assert_allclose(out, 200 * fitted.transform(synthetic.samples), atol=0.51)
    with pytest.raises(ValueError, match="overlap"):
        fitted.transform(out, int16_scale=200, out=out)
    for invalid_out in (out, np.empty((40, 70_000), "f4").T, np.broadcast_to(np.float32(0), out.shape)):
        with pytest.raises(ValueError, match="out must"):
            fitted.transform(synthetic.samples, out=invalid_out)


def test_options_determine_the_report_and_neighborhoods(synthetic):
    x = np.column_stack([synthetic.samples[:, 0], synthetic.samples])
    x[:, 8] = 5
    options = {"highpass": 500, "reference": "mean", "shanks": ["a", "b"] * 20, "radius": 50, "epsilon": 2}
    with pytest.warns(UserWarning, match=r"channels \[7\] are constant"):
        whitener = dspk.Whitener(RATE, synthetic.positions, channels=range(1, 41), exclude=[3], **options).fit(x)
    report = whitener.report_
    assert (report["excluded_channels"], report["dead_channels"], report["reference"]) == ([3], [7], "mean")
    assert (report["filter"]["band"], report["epsilon"]) == ({"highpass": 500}, 2)
    is_neighbor = (synthetic.distances <= 50) & (np.arange(40)[:, None] % 2 == np.arange(40) % 2)
    is_neighbor[[3, 7]] = is_neighbor[:, [3, 7]] = False
    assert_array_equal(whitener.components_ != 0, is_neighbor)
    assert not whitener.transform(x)[:, [3, 7]].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_rate": 1000}, "would erase"),
        ({"sample_rate": -1}, "sample rate"),
        ({"highpass": 300}, "needs the sample_rate"),
        ({"preset": "mine"}, "mine"),
        ({"reference": "mode"}, "reference"),
        ({"neighbors": 8}, "positions"),
        ({"neighbors": -1}, "-1"),
        ({"positions": np.zeros((3, 2))}, "each of the 40"),
        ({"epsilon": np.nan}, "NaN"),
        ({"exclude": [40]}, "from 0 to 39"),
        ({"fit_samples": [(0, 70_001)]}, "within a recording of 70000 .*70001"),
    ],
)
def test_invalid_option_is_rejected(synthetic, options, message):
    with pytest.raises(ValueError, match=message):
        dspk.Whitener(**options).fit(synthetic.samples)


def test_invalid_samples_are_rejected(synthetic, fitted):
    x = synthetic.samples.astype(float)
    x[65_432, 9] = np.nan
    for call in (fitted.transform, sklearn.base.clone(fitted).fit):
        with pytest.raises(ValueError, match="sample 65432 of channel 9"):
            call(x)
    with pytest.raises(ValueError, match="39 features"):
        fitted.transform(x[:, 1:])
    with pytest.raises(ValueError, match="shape"):
        fitted.transform(x[0])


def test_partial_fit_and_merge_equal_one_fit(synthetic):
    full, blocks = dspk.Whitener().fit(synthetic.samples), np.split(synthetic.samples, [20, 5_000, 41_000])
    incremental = dspk.Whitener()
    for block in blocks:
        incremental = pickle.loads(pickle.dumps(incremental.partial_fit(block)))
    merged = dspk.Whitener().fit(synthetic.samples[:9_000]).merge(dspk.Whitener().fit(synthetic.samples[9_000:]))
    for whitener in (incremental, merged):
        assert whitener.n_samples_seen_ == 70_000
        assert compute_relative_error(whitener.components_, full.components_) < 1e-4
    with pytest.raises(ValueError, match=r"channels \[4\] are live in only a part"), pytest.warns(UserWarning):
        incremental.partial_fit(blocks[1] * (np.arange(40) != 4))
    with pytest.raises(ValueError, match="filter"):
        incremental.merge(dspk.Whitener(RATE).fit(blocks[1]))
    assert incremental.n_samples_seen_ == 70_000
    assert incremental.fit(blocks[1]).n_samples_seen_ == len(blocks[1])


@pytest.mark.filterwarnings("ignore")
def test_whitener_passes_scikit_learn_estimator_checks():
    checks_of_message_wording = {"check_complex_data", "check_estimators_empty_data_messages"}
    results = check_estimator(dspk.Whitener(), on_fail=None)
    assert {result["check_name"] for result in results if result["status"] == "failed"} <= checks_of_message_wording


def test_few_observations_are_whitened():
    x = np.random.default_rng(0).normal(size=(9, 4)) * [1, 5, 0, 2]
    assert_allclose(np.cov(dspk.Whitener().fit_transform(x).T, bias=True), np.diag([1, 1, 0, 1]), atol=1e-5)


def test_whitener_follows_scikit_learn_conventions(synthetic, fitted):
    unfitted = sklearn.base.clone(fitted.set_params(device=dspk.Device()))
    assert unfitted.get_params().keys() == fitted.get_params().keys() and "neighbors=8" in repr(unfitted)
    check_is_fitted(fitted)
    for use in (check_is_fitted, lambda whitener: whitener.transform(synthetic.samples)):
        with pytest.raises(NotFittedError):
            use(unfitted)
    assert not hasattr(unfitted, "components_")
    with pytest.raises(ValueError, match="no parameter"):
        unfitted.set_params(colour=1)
    steps = make_pipeline(dspk.Whitener(), PCA(3)).fit(synthetic.samples)
    assert steps.transform(synthetic.samples[:5]).shape == (5, 3)
    assert_allclose(steps[-1].explained_variance_, 1, atol=1e-2)


def test_saved_and_pickled_whiteners_give_the_same_output(synthetic, fitted, tmp_path):
    fitted.save(tmp_path / "w.json")
    loaded = dspk.Whitener.load(tmp_path / "w.json")
    for restored in (loaded, pickle.loads(pickle.dumps(fitted))):
        assert restored.neighbors == 8
        assert_array_equal(restored.transform(synthetic.samples), fitted.transform(synthetic.samples))
    assert [path.name for path in tmp_path.iterdir()] == ["w.json"]
    with pytest.raises(ValueError, match="pickle"):
        loaded.partial_fit(synthetic.samples)
    (tmp_path / "w.json").write_text("{}")
    with pytest.raises(ValueError, match="not a valid saved whitener"):
        dspk.Whitener.load(tmp_path / "w.json")


def test_whitener_files_are_interchangeable_with_the_command(synthetic, fitted, tmp_path):
    def run_command(*arguments):
        subprocess.run([sys.executable, "-m", "dspk", *arguments], cwd=tmp_path, check=True, capture_output=True)

    synthetic.samples.tofile(tmp_path / "x.bin")
    fitted.save(tmp_path / "w.json")
    flat = ["x.bin", "--channels", "40", "--sample-rate", str(RATE)]
    run_command("apply", *flat, "--whitener", "w.json", "-o", "applied")
    run_command("whiten", *flat, "-o", "fitted")
    for directory, whitener in [("applied", fitted), ("fitted", dspk.Whitener.load(tmp_path / "fitted"))]:
        written = np.fromfile(tmp_path / directory / "whitened.bin", "float32").reshape(-1, 40)
        assert_allclose(whitener.transform(synthetic.samples), written, atol=1e-4)


def test_causal_output_is_independent_of_block_boundaries(synthetic, fitted):
    x, causal = synthetic.samples[:300], fitted.causal(64)
    output = np.vstack([causal.process(block) for block in np.split(x, [30, 31, 200])])
    assert_allclose(output, fitted.causal().process(x), atol=1e-5)
    assert 0.7 < output[100:].std() < 3


def test_set_output_returns_data_frames(synthetic):
    frame = pandas.DataFrame(synthetic.samples[:2_000, :5], index=np.arange(2_000) * 3)
    whitener = sklearn.base.clone(dspk.Whitener().set_output(transform="pandas")).fit(frame)
    actual = whitener.transform(frame, start=10, stop=30)
    assert list(actual.index) == list(range(30, 90, 3)) and list(actual) == list(whitener.get_feature_names_out())
    assert_array_equal(actual, whitener.set_output(transform="default").transform(frame)[10:30])
    with sklearn.config_context(transform_output="pandas"):
        assert isinstance(dspk.Whitener().fit_transform(synthetic.samples[:2_000]), pandas.DataFrame)
        assert isinstance(whitener.transform(frame), np.ndarray)
    with pytest.raises(ValueError, match="'arrow'"):
        whitener.set_output(transform="arrow")


def test_kilosort4_preset_omits_excluded_channels(synthetic, tmp_path):
    x, retained = synthetic.samples[:9_000], np.delete(np.arange(40), [0, 21, 22])
    expected = dspk.Whitener(RATE, synthetic.positions[retained], preset="kilosort4").fit(x[:, retained])
    actual = dspk.Whitener(RATE, synthetic.positions, preset="kilosort4", exclude=[0, 21, 22]).fit(x)
    actual.save(tmp_path / "w.json")
    for each in (actual, dspk.Whitener.load(tmp_path / "w.json")):
        assert_allclose(each.transform(x), expected.transform(x[:, retained]), atol=1e-4)
        assert each.report_["excluded_channels"] == [0, 21, 22]
    assert actual.partial_fit(x).n_samples_seen_ == 18_000
    is_neighbor = synthetic.distances < 45
    for neighbors in (is_neighbor, is_neighbor[np.ix_(retained, retained)]):
        matrix = actual.set_params(neighbors=neighbors).fit(x).components_
        assert_array_equal(matrix != 0, is_neighbor[np.ix_(retained, retained)])


def test_reference_with_gains_equals_that_in_microvolts(synthetic):
    gains, x = 2.0 ** (np.arange(40) % 3), synthetic.samples[:20_000].astype(np.float32)
    actual = dspk.Whitener(RATE, gains=gains).fit(x / gains).pipeline(whiten=False).apply(x / gains)
    assert compute_relative_error(actual * gains, dspk.Whitener(RATE).fit(x).pipeline(whiten=False).apply(x)) < 1e-4
