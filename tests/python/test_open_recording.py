"""`open_recording`, against NumPy memory maps, SpikeInterface's readers and the command."""

import json
import pickle
import subprocess
import sys
import tracemalloc

import dspk
import numpy as np
import pytest
import spikeinterface.extractors as se
from numpy.testing import assert_allclose, assert_array_equal
from recording_fixtures import format_table, write_open_ephys, write_spikeglx
from synthetic import RATE


def run_command(*arguments):
    process = subprocess.run([sys.executable, "-m", "dspk", *map(str, arguments)], capture_output=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_whitened(directory):
    return np.fromfile(directory / "whitened.bin", "f4").reshape(-1, len(np.load(directory / "channel_map.npy")))


@pytest.fixture(scope="module")
def samples(synthetic):
    return synthetic.samples[:20_000]


@pytest.fixture(scope="module")
def path(samples, tmp_path_factory):
    return write_spikeglx(tmp_path_factory.mktemp("spikeglx") / "run_g0_t0.imec0.ap.bin", samples)


@pytest.fixture(scope="module")
def recording(path):
    return dspk.open_recording(path, exclude=[7])


@pytest.fixture(scope="module")
def whitener(recording):
    return dspk.Whitener().fit(recording)


@pytest.fixture
def flat_path(samples, tmp_path):
    samples.tofile(tmp_path / "flat.bin")
    return tmp_path / "flat.bin"


@pytest.fixture
def permuted(synthetic, flat_path, tmp_path):
    """A flat file whose probe file permutes all of its channels."""
    order = np.random.default_rng(0).permutation(40)
    x, y = synthetic.positions[order].T.tolist()
    (tmp_path / "probe.json").write_text(json.dumps({"chanMap": order.tolist(), "xc": x, "yc": y}))
    return dspk.open_recording(flat_path, channels=40, sample_rate=RATE, probe=tmp_path / "probe.json")


def test_metadata_equals_that_of_the_info_command(path, recording):
    info = json.loads(run_command("info", "--json", path, "--exclude", 7))
    assert recording.shape == (info["samples"], info["channels"]) == (len(recording), 40)
    assert (recording.path, recording.dtype, recording.gains.tolist()) == (path, "int16", info["microvolts_per_count"])
    for name in ("format", "sample_rate", "stored_channels", "columns", "positions", "shanks", "delays"):
        assert np.asarray(getattr(recording, name)).tolist() == info[name]
    assert recording.excluded_channels == info["excluded_channels"] == [7]


def test_open_ephys_stream_is_selected_by_name(samples, tmp_path):
    write_open_ephys(tmp_path, {"ProbeA": samples[:500], "ProbeB": samples[500:900, :8]})
    with pytest.raises(ValueError, match=r"(?s)`stream`.*ProbeA.*ProbeB"):
        dspk.open_recording(tmp_path)
    with pytest.warns(UserWarning, match="no geometry.*`probe`"):
        actual = dspk.open_recording(str(tmp_path), stream="probeb")
    assert_array_equal(actual, samples[500:900, :8])
    assert_allclose(actual.gains, 0.195)
    assert actual.positions is None and actual.delays is None


def test_samples_and_gains_match_spikeinterface(samples, tmp_path):
    # SpikeInterface needs these keys too, and a header for all 384 channels.
    names = [f"AP{channel};{channel}:{channel}" for channel in range(384)] + ["SY0;768:384"]
    header = {"fileName": "run_g0_t0.imec0.ap.bin", "snsChanMap": format_table("384,384,1", names), "firstSample": 0}
    path = write_spikeglx(tmp_path / header["fileName"], np.tile(samples[:1000, :32], 12), **header)
    recording, expected = dspk.open_recording(path), se.read_spikeglx(tmp_path, stream_id="imec0.ap")
    assert_array_equal(recording[100:900], expected.get_traces(0, 100, 900))
    assert_allclose(recording.gains, expected.get_channel_gains())
    assert recording.sample_rate == expected.sampling_frequency


KEYS = [
    *(5, -1, np.int8(-3), np.uint64(7), (5, -2), ..., (), None, True),
    *np.s_[:, 10:20, -30:, 20:10, 5 : 10**9, ::7, ::-1, 900:3:-400, 19_000 :: 10**6],
    *(np.s_[:, 3], np.s_[..., -1], np.s_[3:9, ::-3], np.s_[3:9, 5:5], np.s_[None, 4, ..., None, 2:6]),
    *([7, 3, 7, -1], [], [[1, 2], [19_999, 0]], np.arange(20_000) % 3 == 0),
    *(np.s_[5:50, [9, 2, 9, -1]], np.s_[2, [4, 1]], np.s_[[1, 8000], [3, 4]], np.ix_([9, 1], [5, 6, 0])),
    *(np.s_[:9, np.arange(40) > 30], np.eye(20_000, 40, dtype=bool), np.s_[[1, 2], None, [3, 4]]),
]


@pytest.mark.parametrize("index", range(len(KEYS)))
def test_indexing_equals_that_of_a_memory_map(path, recording, index):
    actual, expected = recording[KEYS[index]], np.memmap(path, "<i2", "r").reshape(-1, 41)[:, :40][KEYS[index]]
    assert_array_equal(actual, np.asarray(expected), strict=True)
    assert np.isscalar(actual) == np.isscalar(expected)


@pytest.mark.parametrize("key", [20_000, -20_001, (0, 40), (0, 0, 0), 1.5, [20_000], "a", np.ones(3, bool)])
def test_invalid_key_raises_index_error(recording, key):
    with pytest.raises(IndexError):
        recording[key]


def test_recording_is_read_only_and_converts_with_a_copy(recording, samples):
    assert_array_equal(np.asarray(recording, "f4"), samples.astype("f4"), strict=True)
    with pytest.raises(TypeError):
        recording[0] = 0
    with pytest.raises(ValueError, match="copy"):
        np.asarray(recording, copy=False)


@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32", np.float64])
def test_flat_and_npy_layouts_are_read(samples, tmp_path, dtype):
    expected = (samples[:3000] + 1000).astype(dtype)
    (tmp_path / "x.dat").write_bytes(bytes(6) + expected.T.tobytes())
    np.save(tmp_path / "x.npy", expected)
    layout = {"channels": 40, "dtype": dtype, "header_bytes": 6, "channel_major": True}
    for name, options in [("x.dat", layout), ("x.npy", {})]:
        actual = dspk.open_recording(tmp_path / name, sample_rate=RATE, **options)
        assert_array_equal(actual[::-5], expected[::-5], strict=True)
        assert_allclose(dspk.levels(actual).mean, expected.mean(axis=0, dtype=float), rtol=1e-6)


def test_sparse_terabyte_file_is_read_only_where_indexed(samples, tmp_path):
    with open(tmp_path / "long.bin", "wb") as file:
        file.seek(80 * 10**10)
        file.write(samples[:2000].tobytes())
    recording = dspk.open_recording(tmp_path / "long.bin", channels=40, sample_rate=RATE, skip_input_checks=True)
    assert_array_equal(recording[:: 10**9, 3], [0] * 10 + [samples[0, 3]])
    assert_array_equal(dspk.Pipeline().apply(recording, start=10**10), samples[:2000])


def test_fit_and_statistics_allocate_no_python_copy(recording, samples):
    tracemalloc.start()
    dspk.detect_peaks(recording, pipeline=dspk.Whitener(neighbors=4).fit(recording).pipeline())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < samples.nbytes / 2


def test_per_channel_options_accept_arrays_and_files(synthetic, flat_path, tmp_path):
    arrays = {
        "positions": synthetic.positions / 1000,
        "shanks": np.arange(40) // 20,
        "bad_channels": np.arange(40) == 3,
    }
    for name, values in arrays.items():
        np.save(tmp_path / f"{name}.npy", values)
    for options in (arrays, {name: tmp_path / f"{name}.npy" for name in arrays}):
        actual = dspk.open_recording(
            flat_path, channels=40, sample_rate=RATE, position_unit="mm", exclude=[9], **options
        )
        assert_allclose(actual.positions, synthetic.positions)
        assert_array_equal(actual.shanks, arrays["shanks"])
        assert actual.excluded_channels == [3, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": None}, "`channels` and `sample_rate`"),
        ({"channels": 41}, "`header_bytes`.*`allow_truncated`|`channels`"),
        ({"channels": -1}, "channels must be"),
        ({"sample_rate": 0}, "`sample_rate`"),
        ({"dtype": "float32"}, "`dtype`.*`skip_input_checks`"),
        ({"dtype": ">i2"}, "dtype must be"),
        ({"dtype": "sample"}, "dtype must be"),
        ({"channel_major": True}, "`channel_major`"),
        ({"exclude": [40]}, "exclude must list channels from 0 to 39"),
        ({"bad_channels": [3, 4]}, "bad_channels must be a mask"),
        ({"positions": np.zeros((3, 2))}, "positions must have one entry"),
        ({"position_unit": "mm"}, "position_unit"),
        ({"probe": "probe.json", "positions": "xy.npy"}, "either probe or positions"),
    ],
)
def test_invalid_option_raises_and_names_the_keyword(flat_path, options, message):
    with pytest.raises(ValueError, match=message):
        dspk.open_recording(flat_path, **{"channels": 40, "sample_rate": RATE} | options)


def test_missing_file_raises_file_not_found_error(path, tmp_path):
    for arguments in ({"path": tmp_path / "missing"}, {"path": path, "probe": tmp_path / "missing"}):
        with pytest.raises(FileNotFoundError) as caught:
            dspk.open_recording(**arguments)
        assert caught.value.filename == str(tmp_path / "missing")


def test_truncated_file_needs_allow_truncated_and_warns(samples, tmp_path):
    path = write_spikeglx(tmp_path / "x.ap.bin", samples[:100], fileSizeBytes=82 * 200)
    with pytest.raises(ValueError, match="truncated.*`allow_truncated`"):
        dspk.open_recording(path)
    with pytest.warns(UserWarning, match="truncated, and its 100") as captured:
        assert len(dspk.open_recording(path, allow_truncated=True)) == 100
    assert [warning.filename for warning in captured] == [__file__]


@pytest.mark.parametrize(
    ("params", "flags"),
    [({}, []), ({"preset": "kilosort4"}, ["--preset", "kilosort4"]), ({"delays": "file"}, ["--correct-delays"])],
)
def test_whitener_equals_the_commands_and_is_interchangeable(path, recording, tmp_path, params, flags):
    run_command("whiten", path, "--exclude", 7, *flags, "-o", tmp_path / "fit")
    actual, expected = dspk.Whitener(**params).fit(recording), read_whitened(tmp_path / "fit")
    assert_array_equal(actual.components_, np.load(tmp_path / "fit/whitening_mat.npy"))
    actual.save(tmp_path / "saved.json")
    run_command("apply", path, "--whitener", tmp_path / "saved.json", "-o", tmp_path)
    assert (tmp_path / "whitened.bin").read_bytes() == expected.tobytes()
    for each in (actual, dspk.Whitener.load(tmp_path / "fit"), dspk.Whitener.load(tmp_path / "saved.json")):
        assert_array_equal(each.transform(recording), expected)


def test_peaks_equal_those_of_the_detect_command(path, recording, whitener, tmp_path):
    run_command("detect", path, "--exclude", 7, "-o", tmp_path)
    peaks = dspk.detect_peaks(recording, pipeline=whitener.pipeline())
    assert len(peaks.samples) > 30
    assert_array_equal(peaks.samples, np.load(tmp_path / "spike_times.npy"))
    assert_array_equal(recording.columns[peaks.channels], np.load(tmp_path / "spike_channels.npy"))


def test_file_fit_accepts_slices_and_stored_rows(path, recording, whitener, tmp_path):
    run_command("whiten", path, "--exclude", 7, "--fit-only", "-o", tmp_path)
    expected, stored_rows = whitener.transform(recording), np.memmap(path, "<i2", "r").reshape(-1, 41)
    assert whitener.n_features_in_ == 40
    for each in (pickle.loads(pickle.dumps(whitener)), dspk.Whitener.load(tmp_path)):
        for x in (recording[:], stored_rows):
            assert_array_equal(each.transform(x), expected)
        assert_array_equal(each.causal().process(recording[:300]), each.causal().process(stored_rows[:300]))
    with pytest.raises(ValueError, match="39 features.*40 or 41"):
        whitener.transform(recording[:, 1:])


def test_permuted_recording_is_equivalent_to_its_array(permuted, samples, tmp_path):
    array = np.asarray(permuted)
    assert_array_equal(array, samples[:, permuted.columns])
    array_fit, file_fit = dspk.Whitener(RATE, permuted.positions).fit(array), dspk.Whitener().fit(permuted)
    file_fit.save(tmp_path / "saved.json")
    expected = array_fit.transform(array)
    for each in (array_fit, file_fit, dspk.Whitener.load(tmp_path / "saved.json")):
        for x in (permuted, array):
            assert_allclose(each.transform(x), expected, atol=1e-4)
    plan = dspk.Whitener(RATE).plan(array)
    assert_allclose(plan.accumulate(permuted).covariance, plan.accumulate(array).covariance, atol=1e-3)


def test_spikeinterface_preprocess_accepts_a_file_fit(recording, whitener, permuted, samples):
    for opened, fitted in [(recording, whitener), (permuted, dspk.Whitener().fit(permuted))]:
        actual = dspk.spikeinterface.preprocess(se.NumpyRecording(samples, RATE), fitted)
        assert_array_equal(pickle.loads(pickle.dumps(actual)).get_traces(), fitted.transform(opened))
        assert list(actual.channel_ids) == opened.columns.tolist()


def test_explicit_arguments_replace_the_files_metadata(synthetic, recording, samples):
    params = {"positions": synthetic.positions[5:], "channels": range(5, 40), "neighbors": 6}
    actual = dspk.Whitener(exclude=[0], **params)
    expected = dspk.Whitener(RATE, exclude=[0, 2], **params)
    assert_allclose(actual.fit_transform(recording), expected.fit_transform(samples), atol=1e-4)


def test_contradicting_sample_rate_is_rejected(recording, samples):
    for call in (
        dspk.Whitener(25_000).fit,
        dspk.Whitener(25_000).fit(samples).transform,
        dspk.Pipeline(25_000).apply,
        lambda x: dspk.detect_peaks(x, 25_000),
    ):
        with pytest.raises(ValueError, match="25000"):
            call(recording)


def test_fit_without_sample_rate_applies_at_any_rate(samples, flat_path):
    whitener, recording = dspk.Whitener().fit(samples), dspk.open_recording(flat_path, channels=40, sample_rate=500)
    assert_allclose(whitener.transform(recording), whitener.transform(samples), atol=1e-5)


def test_whitener_rejects_a_file_with_another_layout_or_gain(whitener, samples, tmp_path):
    for x, overrides, message in [(samples[:, :38], {}, "41 stored channels"), (samples, {"imAiRangeMax": 1}, "µV")]:
        with pytest.raises(ValueError, match=message):
            whitener.transform(dspk.open_recording(write_spikeglx(tmp_path / "x.ap.bin", x, **overrides)))


def test_missing_metadata_is_reported(flat_path, samples):
    for x in (samples, dspk.open_recording(flat_path, channels=40, sample_rate=RATE)):
        for call, message in [
            (dspk.Whitener(RATE, delays="file").fit, "delays"),
            (dspk.Pipeline().correct_delays().apply, "delays"),
            (dspk.Pipeline().local_reference().apply, "positions"),
        ]:
            with pytest.raises(ValueError, match=message):
                call(x)


def test_operations_equal_those_on_an_array_with_explicit_metadata(device, recording, samples):
    geometry = {"positions": recording.positions, "exclude": [7]}
    implicit = dspk.Pipeline().correct_delays().highpass(300).local_reference()
    explicit = dspk.Pipeline(RATE).correct_delays(recording.delays).highpass(300).local_reference(**geometry)

    def compute_results(x, pipeline, geometry):
        options = {"pipeline": pickle.loads(pickle.dumps(pipeline)), "device": device}
        peaks = dspk.detect_peaks(x, **options, **geometry)
        assert len(peaks.samples) > 30
        return [
            pipeline.apply(x, start=50, device=device),
            dspk.noise_levels(x, **options),
            dspk.quantiles(x, [0.2, 0.9], **options),
            *dspk.levels(x, **options),
            *peaks,
            *dspk.waveforms(x, peaks, **options, **geometry),
            dspk.CovarianceAccumulator().add(x, device=device).covariance,
        ]

    results = compute_results(recording, implicit, {}), compute_results(samples, explicit, geometry)
    for actual, expected in zip(*results, strict=True):
        assert_array_equal(actual, expected)


def test_cached_pipeline_uses_each_recordings_metadata(flat_path, samples):
    pipeline = dspk.Pipeline().highpass(300)
    for rate in (RATE, 5_000):
        actual = pipeline.apply(dspk.open_recording(flat_path, channels=40, sample_rate=rate))
        assert_array_equal(actual, dspk.Pipeline(rate).highpass(300).apply(samples))


def test_covariances_equal_those_of_the_array(monkeypatch, recording, samples):
    monkeypatch.setattr("dspk._covariance._BLOCK_ELEMENT_COUNT", 300_000)
    assert_allclose(dspk.covariance(recording), np.cov(samples.T, bias=True), rtol=1e-10, strict=True)
    for function in (dspk.oas, dspk.ledoit_wolf):
        for actual, expected in zip(function(recording), function(samples), strict=True):
            assert_allclose(actual, expected, rtol=1e-10, strict=True)


def test_partial_fit_and_invalid_samples_accept_a_recording(recording, whitener, samples):
    assert dspk.Whitener().partial_fit(recording).partial_fit(recording).n_samples_seen_ == 2 * whitener.n_samples_seen_
    assert whitener.find_invalid_samples(recording) == whitener.find_invalid_samples(samples)


def test_out_that_maps_the_recordings_file_is_rejected(flat_path):
    recording, out = dspk.open_recording(flat_path, channels=40, sample_rate=RATE), np.memmap(flat_path, "i2", "r+")
    with pytest.raises(ValueError, match="out must not overlap"):
        dspk.Pipeline().apply(recording, stop=10, int16_scale=1, out=out[4000:4400].reshape(10, 40))


def test_pickle_stores_the_absolute_path_and_options(flat_path, samples, monkeypatch):
    monkeypatch.chdir(flat_path.parent)
    content = pickle.dumps(dspk.open_recording("flat.bin", channels=40, sample_rate=RATE, exclude=iter([4])))
    monkeypatch.chdir(flat_path.parent.parent)
    assert len(content) < 2000 and pickle.loads(content).excluded_channels == [4]
    assert_array_equal(pickle.loads(content), samples)


def test_forked_workers_can_read_and_compute(run_script, path):
    output = run_script(f"""
        import multiprocessing
        def compute_sum(recording):
            return int(recording[:].sum())
        def compute_device_sum(recording):
            return int(dspk.Pipeline().apply(recording).sum(dtype=float))
        recording = dspk.open_recording({str(path)!r})
        expected = compute_sum(recording)
        # The second fork follows the parent's first use of a device.
        for function in (compute_device_sum, compute_sum):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(pool.apply(function, [recording]) == expected == compute_device_sum(recording))
    """)
    assert output.split() == ["True", "True"]
