"""The preprocessors, against SpikeInterface's."""

import pickle

import dspk
import numpy as np
import probeinterface
import pytest
import spikeinterface as si
import spikeinterface.preprocessing as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_relative_error
from synthetic import RATE

CHUNKS = {"seed": 1, "num_chunks_per_segment": 4, "chunk_size": 5_000}


@pytest.fixture(scope="module")
def raw(synthetic, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("raw") / f"{index}.bin" for index in range(2)]
    for path, segment in zip(paths, np.split(synthetic.samples, [40_000]), strict=True):
        segment.tofile(path)
    recording = si.read_binary(paths, RATE, "int16", 40)
    recording.set_dummy_probe_from_locations(synthetic.positions)
    return recording


@pytest.fixture(scope="module")
def filtered(raw):
    return sp.bandpass_filter(raw, dtype="float32")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "local", "radius_um": 60},
        {"apply_mean": True, "eps": 3.0},
        {"dtype": "int16", "int_scale": 200},
        {"dtype": "int32", "int_scale": 1e5},
        {"dtype": "float64", "int_scale": 3},
        {"W": np.tri(40), "M": np.ones((1, 40))},
        {"apply_mean": True, "regularize": True, "regularize_kwargs": {"method": "OAS"}},
    ],
)
def test_whiten_matches_spikeinterface(raw, filtered, options):
    recording = raw.astype("float32") if options.get("apply_mean") else filtered
    actual, reference = (
        dspk.spikeinterface.whiten(recording, **options, **CHUNKS),
        sp.whiten(recording, **options, **CHUNKS),
    )
    assert actual.get_dtype() == reference.get_dtype()
    assert_array_equal(actual.get_channel_locations(), reference.get_channel_locations())
    assert compute_relative_error(np.array(actual._kwargs["W"]), np.array(reference._kwargs["W"])) < 1e-4
    for selection in (
        {"segment_index": 0},
        {"segment_index": 1, "start_frame": 9, "end_frame": 99, "channel_ids": [7, 2]},
    ):
        traces = actual.get_traces(**selection)
        assert traces.dtype == reference.get_dtype()
        assert compute_relative_error(traces.astype(float), reference.get_traces(**selection)) < 1e-3


def test_whiten_is_lazy_and_accepts_groups(filtered, monkeypatch):
    groups = dspk.spikeinterface.whiten({"a": filtered, "b": filtered.select_channels([0, 1])}, **CHUNKS)
    assert groups["b"].get_traces(0, 0, 5).shape == (5, 2)
    monkeypatch.setattr(type(filtered.segments[0]), "get_traces", lambda *_: pytest.fail("it was read"))
    assert pickle.loads(pickle.dumps(groups["a"]))._kwargs["W"] == groups["a"]._kwargs["W"]


def test_integer_output_requires_int_scale(raw):
    with pytest.raises(ValueError, match="int_scale"):
        dspk.spikeinterface.whiten(raw)


def test_preprocess_matches_the_spikeinterface_chain(raw, filtered):
    actual = dspk.spikeinterface.preprocess(raw, preset="spikeinterface")
    referenced = sp.common_reference(filtered)
    samples = np.vstack([referenced.get_traces(index) for index in range(2)]).astype(float)
    values, vectors = np.linalg.eigh(samples.T @ samples / len(samples))
    expected = samples[40_000:] @ (vectors / np.sqrt(values)) @ vectors.T
    assert compute_relative_error(actual.get_traces(1, 100, 20_000), expected[100:20_000]) < 1e-3
    assert actual.is_filtered()
    with pytest.raises(ValueError, match="channels"):
        dspk.spikeinterface.preprocess(raw.select_channels([0, 1]), actual.whitener)


def test_one_preprocessor_can_read_another(raw):
    twice = dspk.spikeinterface.preprocess(dspk.spikeinterface.preprocess(raw), highpass=None, neighbors="all")
    assert_allclose(twice.get_traces(0).std(0), 1, atol=0.1)


@pytest.mark.filterwarnings("ignore:Your processing chain")
@pytest.mark.parametrize("engine", ["process", "thread"])
def test_parallel_save_equals_lazy_traces(raw, filtered, tmp_path, engine):
    both = [dspk.spikeinterface.whiten(filtered, **CHUNKS), dspk.spikeinterface.preprocess(raw)]
    # A later step inherits the choice of how workers start.
    joined = sp.scale(si.append_recordings([part.astype("float32") for part in both]), gain=2.0)
    jobs = {"n_jobs": 2, "pool_engine": engine, "chunk_size": 7_000, "progress_bar": False}
    saved = joined.save(folder=tmp_path / "saved", **jobs)
    joined.dump(tmp_path / "lazy.json")
    for index in range(4):
        assert_allclose(saved.get_traces(index), joined.get_traces(index), atol=2e-3)
    assert_array_equal(si.load(tmp_path / "lazy.json").get_traces(3), joined.get_traces(3))


def create_recording(segments, locations=None):
    recording = si.NumpyRecording(list(segments), RATE)
    if locations is not None:
        recording.set_property("location", locations)
    return recording


@pytest.mark.parametrize("source", ["location", "um", "mm"])
def test_neighborhoods_use_all_three_coordinates(synthetic, source):
    positions = np.column_stack([synthetic.positions, 70.0 * (np.arange(40) % 3)])
    recording = create_recording([synthetic.samples[:8_000].astype("f4")], positions if source == "location" else None)
    if source != "location":
        probe = probeinterface.Probe(ndim=3, si_units=source)
        probe.set_contacts(positions / {"um": 1, "mm": 1e3}[source], plane_axes=np.tile(np.eye(3)[:2], (40, 1, 1)))
        probe.set_device_channel_indices(np.arange(40))
        recording.set_probe(probe)
    expected = np.linalg.norm(positions[:, None] - positions, axis=2) <= 80
    assert_array_equal(dspk.spikeinterface.preprocess(recording, radius=80).whitener.components_ != 0, expected)
    for options in ({}, {"apply_mean": True, "regularize": True, "regularize_kwargs": {"method": "OAS"}}):
        whitened = dspk.spikeinterface.whiten(recording, mode="local", radius_um=80, **options, **CHUNKS)
        assert_array_equal(np.array(whitened._kwargs["W"]) != 0, expected)


def test_regularized_local_whitening_matches_spikeinterface(filtered):
    def create_options():
        return {"mode": "local", "apply_mean": True, "regularize": True, "regularize_kwargs": {"method": "OAS"}}

    actual, expected = (
        call(filtered, **create_options(), **CHUNKS) for call in (dspk.spikeinterface.whiten, sp.whiten)
    )
    assert compute_relative_error(np.array(actual._kwargs["W"]), np.array(expected._kwargs["W"])) < 1e-4


@pytest.mark.parametrize("preset", [None, "kilosort4", "spikeinterface"])
def test_short_segments_do_not_change_the_fit(synthetic, preset):
    segments = [synthetic.samples[:3], synthetic.samples[:20_000], synthetic.samples[:1]]
    actual, expected = (
        dspk.spikeinterface.preprocess(create_recording(each, synthetic.positions), preset=preset)
        for each in (segments, segments[1:2])
    )
    assert_array_equal(actual.get_traces(1), expected.get_traces(0))
    for index in (0, 2):
        assert actual.get_traces(index).shape == segments[index].shape and np.isfinite(actual.get_traces(index)).all()


def test_short_segment_does_not_shorten_the_random_chunks(synthetic):
    actual, expected = (
        dspk.spikeinterface.whiten(create_recording(segments), dtype="float32", **CHUNKS)
        for segments in ([synthetic.samples, synthetic.samples[:7]], [synthetic.samples])
    )
    assert actual._kwargs["W"] == expected._kwargs["W"]


def test_preset_accepts_a_channel_that_is_constant_in_one_segment(synthetic):
    segments = np.split(synthetic.samples.copy(), [10_000])
    segments[0][:, 17] = 0
    actual = dspk.spikeinterface.preprocess(create_recording(segments), preset="spikeinterface")
    assert_allclose(actual.get_traces(1).std(axis=0), 1, atol=0.1)


def test_channel_that_is_dead_in_one_segment_is_whitened_in_the_others(synthetic):
    segments = np.split(synthetic.samples.copy(), [20_000, 45_000])
    segments[0][:, 17] = 3
    segments[1] += np.arange(40, dtype="int16") * 50
    actual = dspk.spikeinterface.preprocess(create_recording(segments, synthetic.positions))
    expected = dspk.spikeinterface.preprocess(
        create_recording(np.split(synthetic.samples, [20_000, 45_000]), synthetic.positions)
    )
    assert compute_relative_error(actual.get_traces(2), expected.get_traces(2)) < 0.05


def test_gains_and_groups_are_passed_to_the_whitener(synthetic):
    recording, gains, groups = create_recording([synthetic.samples[:8_000]]), 1 + np.arange(40) % 4, np.arange(40) // 20
    recording.set_channel_gains(gains)
    recording.set_channel_groups(groups)
    actual = dspk.spikeinterface.preprocess(recording, reference="median").whitener
    expected = dspk.Whitener(RATE, reference="median", gains=gains, shanks=groups).fit(synthetic.samples[:8_000])
    assert_array_equal(actual.components_, expected.components_)


@pytest.mark.parametrize(
    ("options", "channel_ids"),
    [({"preset": "kilosort4", "exclude": [0, 1, 2]}, range(3, 40)), ({"channels": range(39, 9, -1)}, range(39, 9, -1))],
)
def test_result_has_the_channels_of_the_whitener(raw, synthetic, options, channel_ids):
    actual = dspk.spikeinterface.preprocess(raw, **options)
    for each in (actual, pickle.loads(pickle.dumps(actual))):
        assert list(each.channel_ids) == list(channel_ids)
        assert_array_equal(each.get_channel_locations(), synthetic.positions[channel_ids])
        assert_array_equal(each.get_traces(0), actual.whitener.transform(synthetic.samples[:40_000]))


def test_generator_option_applies_to_every_group(raw):
    groups = dspk.spikeinterface.preprocess({"a": raw, "b": raw}, exclude=(channel for channel in (6, 7)))
    assert [group.whitener.report_["excluded_channels"] for group in groups.values()] == [[6, 7], [6, 7]]


@pytest.mark.parametrize(("dtype", "scale"), [("int8", 50), ("int16", 20_000), ("int32", 1e9), ("int64", 1e19)])
def test_integer_output_warns_of_saturation(filtered, dtype, scale):
    expected = scale * dspk.spikeinterface.whiten(filtered, **CHUNKS).get_traces(0, 0, 500).astype(float)
    with pytest.warns(RuntimeWarning, match=f"saturated the {dtype} output.*int_scale"):
        actual = dspk.spikeinterface.whiten(filtered, dtype=dtype, int_scale=scale, **CHUNKS).get_traces(0, 0, 500)
    assert_allclose(actual, expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), atol=0.51 + 1e-5 * scale)


def test_out_that_maps_the_source_file_is_rejected(raw, filtered):
    out = np.memmap(raw.get_binary_description()["file_paths"][0], "int16", "r+", shape=(40_000, 40))
    with pytest.raises(ValueError, match="out must not overlap"):
        dspk.Pipeline().apply(dspk.spikeinterface.traces(filtered), int16_scale=1, out=out)


def test_aggregated_groups_are_saved_by_forked_workers(run_script, synthetic, tmp_path):
    np.save(tmp_path / "samples.npy", synthetic.samples[:20_000])
    # The script has no `__main__` guard, as is usual where workers are forked.
    output = run_script("""
        import spikeinterface as si
        raw = si.NumpyRecording([np.load("samples.npy")], 30_000)
        raw.set_channel_groups(np.arange(40) // 20)
        joined = si.aggregate_channels(dspk.spikeinterface.preprocess(raw.split_by("group")))
        saved = joined.save(folder="saved", n_jobs=2, chunk_size=6_000, progress_bar=False, verbose=False)
        print(np.abs(saved.get_traces() - joined.get_traces()).max())
    """)
    assert float(output.split()[-1]) < 1e-3
