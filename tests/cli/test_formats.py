"""The recordings that dspk opens."""

import shutil

import numpy as np
import probeinterface
import pytest
from recording_fixtures import OEBIN_PATH, write_open_ephys, write_spikeglx

RATE_OPTIONS = ("--sample-rate", 30000)
FLAT_OPTIONS = ("--channels", 4, *RATE_OPTIONS)

# The stored channel count and the reference sites of each header.
HEADERS = {
    "NP1_saved_only_subset_of_channels.meta": (152, []),
    "sample3A_g0_t0.imec.ap.meta": (385, [36, 75, 112, 151, 188, 227, 264, 303, 340, 379]),
    "sample3B_g0_t0.imec1.ap.meta": (385, [191]),
    "sample3B_version202304.ap.meta": (385, [191]),
    "sampleNP2.1_g0_t0.imec.ap.meta": (385, [127]),
    "sampleNP2.4_4shanks_appVersion20230905.ap.meta": (385, []),
    "sampleNP2.4_4shanks_while_acquiring_incomplete.ap.meta": (385, [127]),
    "sampleNP2QB.imec.ap.meta": (1540, []),
}


def whiten_recording(dspk, path, *options):
    output_directory = path.with_name(path.name + "_out")
    dspk("whiten", path, "-o", output_directory, *options)
    return np.fromfile(output_directory / "whitened.bin", np.float32).reshape(-1, 4)


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    return (rng.normal(0, 50, (3000, 4)) @ (np.eye(4) + 0.3)).round().astype(np.int16)


@pytest.fixture(scope="module")
def expected(dspk, samples, tmp_path_factory):
    path = tmp_path_factory.mktemp("flat") / "int16.bin"
    samples.tofile(path)
    result = whiten_recording(dspk, path, *FLAT_OPTIONS)
    np.testing.assert_allclose(np.cov(result.T), np.eye(4), atol=0.02)
    return result


def truncate_file(path, byte_count):
    path.write_bytes(path.read_bytes()[:-byte_count])


def test_every_public_header_is_listed(data_directory):
    assert {path.name for path in (data_directory / "probes/spikeglx").glob("*.meta")} == set(HEADERS)


@pytest.mark.parametrize("name", HEADERS)
def test_spikeglx_header_agrees_with_probeinterface(dspk, data_directory, name):
    path = data_directory / "probes/spikeglx" / name
    actual, probe = dspk.read_info(path), probeinterface.read_spikeglx(path)
    fields = dict(line.split("=", 1) for line in path.read_text().splitlines() if "=" in line)
    assert actual["channels"] == probe.get_contact_count()
    assert (actual["stored_channels"], actual["excluded_channels"]) == HEADERS[name]
    assert actual["sample_rate"] == float(fields["imSampRate"])

    # SpikeGLX measures x from the shank's edge, and probeinterface from its first column.
    offsets = np.unique(actual["positions"] - probe.contact_positions, axis=0)
    assert offsets.tolist() in ([[11, 0]], [[27, 0]])
    assert actual["shanks"] == (
        [0] * actual["channels"] if probe.shank_ids is None else list(map(int, probe.shank_ids))
    )

    annotations = probe.annotations
    gain = annotations["adc_range_vpp"] * 1e6 / 2 ** annotations["adc_bit_depth"] / annotations["ap_gain"]
    np.testing.assert_allclose(actual["microvolts_per_count"], [gain] * actual["channels"])
    # A 1.0 probe's ADCs use a thirteenth cycle for LFP.
    cycle_count = {12: 13, 16: 16}[annotations["num_channels_per_adc"]]
    np.testing.assert_allclose(actual["delays"], probe.contact_annotations["adc_sample_order"] / cycle_count)


@pytest.mark.parametrize(
    "encode",
    [
        pytest.param(lambda text: text.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(lambda text: text.encode("utf-8-sig"), id="bom"),
        pytest.param(lambda text: text.replace("~", "").encode(), id="no tildes"),
        pytest.param(lambda text: (text + "userNotes=Maus für 20 µm\n").encode("cp1252"), id="windows notes"),
    ],
)
def test_spikeglx_header_encoding_variants_parse_identically(dspk, tmp_path, samples, encode):
    header = write_spikeglx(tmp_path / "a.ap.bin", samples).with_suffix(".meta")
    expected_info = dspk.read_info(header)
    header.write_bytes(encode(header.read_text()))
    assert dspk.read_info(header) == expected_info


def test_spikeglx_opens_by_bin_meta_or_directory_and_excludes_sync(dspk, tmp_path, samples, expected):
    path = write_spikeglx(tmp_path / "a.ap.bin", samples)
    assert dspk.read_info(path) == dspk.read_info(path.with_suffix(".meta")) == dspk.read_info(tmp_path)
    np.testing.assert_allclose(whiten_recording(dspk, path), expected, atol=1e-3)


def test_options_that_contradict_header_are_rejected(dspk, tmp_path, samples):
    path = write_spikeglx(tmp_path / "a.ap.bin", samples)
    assert "5 stored channels" in dspk.assert_command_fails("info", path, *FLAT_OPTIONS)
    assert "30000 Hz" in dspk.assert_command_fails("info", path, "--sample-rate", 2500)
    assert "int16" in dspk.assert_command_fails("info", path, "--dtype", "float32")


def test_header_overridden_by_options_is_reported(dspk, tmp_path, samples):
    actual = dspk.read_info(write_spikeglx(tmp_path / "a.ap.bin", samples), "--channels", 5, *RATE_OPTIONS)
    assert (actual["format"], actual["channels"]) == ("flat binary", 5)
    assert "SpikeGLX header" in actual["notes"][0]


def test_truncated_spikeglx_requires_allow_truncated(dspk, tmp_path, samples):
    path = write_spikeglx(tmp_path / "a.ap.bin", samples)
    truncate_file(path, 1003)
    assert "truncated: its header states 30000 bytes, and it has 28997" in dspk.assert_command_fails("info", path)
    actual = dspk.read_info(path, "--allow-truncated")
    assert actual["samples"] == 2899
    assert "truncated" in actual["notes"][0]


@pytest.mark.parametrize("options", [[], ["--allow-truncated"]])
def test_spikeglx_longer_than_header_is_rejected(dspk, tmp_path, samples, options):
    path = write_spikeglx(tmp_path / "a.ap.bin", samples)
    path.write_bytes(path.read_bytes() * 2)
    assert "states 30000 bytes, but it has 60000" in dspk.assert_command_fails("info", path, *options)


def test_unfinished_spikeglx_is_read_to_last_complete_sample(dspk, tmp_path, samples, expected):
    path = write_spikeglx(tmp_path / "a.ap.bin", samples, fileSizeBytes=None)
    path.write_bytes(path.read_bytes() + b"\1\2\3")
    assert "did not finish" in dspk.read_info(path)["notes"][0]
    np.testing.assert_allclose(whiten_recording(dspk, path), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("nSavedChans=5", "", "no nSavedChans"),
        ("nSavedChans=5", "nSavedChans=6", "nSavedChans is 6"),
        ("imSampRate=30000", "imSampRate=fast", "imSampRate"),
        ("(0:1:1:1)", "(0:1", "snsShankMap is truncated"),
        ("(0:1:1:1)", "", "3 sites"),
        ("imMaxInt=512", "imMaxInt=0", "gain of inf"),
        ("(0:1:1:1)", "(0:nan:1:1)", "not finite"),
    ],
)
def test_corrupt_spikeglx_header_is_rejected(dspk, tmp_path, samples, old, new, cause):
    header = write_spikeglx(tmp_path / "a.ap.bin", samples).with_suffix(".meta")
    header.write_text(header.read_text().replace(old, new))
    assert cause in dspk.assert_command_fails("info", header)


@pytest.mark.parametrize(
    "relative_path",
    [
        "",
        "experiment1",
        "experiment1/recording1",
        OEBIN_PATH,
        "experiment1/recording1/continuous/Neuropix-PXI-100.ProbeA-AP/continuous.dat",
    ],
)
def test_public_open_ephys_opens_from_any_level(dspk, data_directory, relative_path):
    actual = dspk.read_info(data_directory / "neuropixels" / relative_path)
    assert [actual[key] for key in ("channels", "stored_channels", "samples", "sample_rate")] == [384, 385, 1000, 30000]
    np.testing.assert_array_equal(actual["positions"], np.load(data_directory / "neuropixels/channel_positions.npy"))
    np.testing.assert_allclose(actual["microvolts_per_count"], [0.195] * 384, rtol=1e-6)


def test_open_ephys_header_opens_without_samples(dspk, data_directory, tmp_path):
    actual = dspk.read_info(shutil.copy(data_directory / "neuropixels" / OEBIN_PATH, tmp_path))
    assert (actual["channels"], actual["samples"], actual["positions"]) == (384, None, None)


def test_open_ephys_streams_are_listed_and_selected(dspk, tmp_path, samples, expected):
    streams = {"ProbeA-AP": samples[:500], "ProbeA-LFP": samples[:100], "ProbeB-AP": samples}
    directory = tmp_path / "session"
    write_open_ephys(directory / "Record Node 101", streams)
    message = dspk.assert_command_fails("info", directory)
    assert all(word in message for word in ["--stream", *streams])
    assert "2 of its streams match" in dspk.assert_command_fails("info", directory, "--stream", "ProbeA")
    assert "0 of its streams match" in dspk.assert_command_fails("info", directory, "--stream", "ProbeC")
    assert dspk.read_info(directory, "--stream", "lfp")["samples"] == 100
    np.testing.assert_allclose(whiten_recording(dspk, directory, "--stream", "ProbeB"), expected, atol=1e-3)


def test_stream_option_selects_among_recordings(dspk, tmp_path, samples):
    write_open_ephys(tmp_path / "monday", {"ProbeA": samples[:100]})
    write_open_ephys(tmp_path / "tuesday", {"ProbeA": samples[:200]})
    write_spikeglx(tmp_path / "run_g0_t0.imec0.ap.bin", samples[:300])
    lengths = [dspk.read_info(tmp_path, "--stream", name)["samples"] for name in ("monday", "tuesday", "imec0.ap")]
    assert lengths == [100, 200, 300]
    assert dspk.read_info(tmp_path / "run_g0_t0.imec0.ap.bin", "--stream", "imec0")["samples"] == 300
    assert "single stream" in dspk.assert_command_fails(
        "info", tmp_path / "run_g0_t0.imec0.ap.bin", "--stream", "imec1"
    )


def test_symlinked_recording_is_deduplicated(dspk, tmp_path, samples):
    path = write_spikeglx(tmp_path / "run/a.ap.bin", samples)
    (tmp_path / "latest").symlink_to("run")
    (tmp_path / "run/up").symlink_to("..")
    assert dspk.read_info(tmp_path)["data"] == str(path)


def test_truncated_open_ephys_requires_allow_truncated(dspk, tmp_path, samples):
    [path] = write_open_ephys(tmp_path, {"ProbeA": samples})
    truncate_file(path, 1000)
    assert "truncated" in dspk.assert_command_fails("info", tmp_path)
    assert dspk.read_info(tmp_path, "--allow-truncated")["samples"] == 2900


def test_unfinished_open_ephys_is_read_to_last_complete_sample(dspk, tmp_path, samples):
    [path] = write_open_ephys(tmp_path, {"ProbeA": samples})
    np.save(path.with_name("sample_numbers.npy"), np.arange(0))
    truncate_file(path, 3)
    actual = dspk.read_info(tmp_path)
    assert actual["samples"] == 2999
    assert any("did not finish" in note for note in actual["notes"])


@pytest.mark.parametrize(("dtype", "offset"), [("uint16", 32768), ("int32", 0), ("float32", 0)])
def test_flat_types_give_the_same_result(dspk, tmp_path, samples, expected, dtype, offset):
    path = tmp_path / "flat.dat"
    (samples.astype(int) + offset).astype(dtype).tofile(path)
    np.testing.assert_allclose(whiten_recording(dspk, path, *FLAT_OPTIONS, "--dtype", dtype), expected, atol=1e-3)


def test_flat_file_with_partial_row_requires_allow_truncated(dspk, tmp_path, samples):
    path = tmp_path / "flat.dat"
    path.write_bytes(samples.tobytes()[:-2])
    assert "not a whole number of rows of 4 int16" in dspk.assert_command_fails("info", path, *FLAT_OPTIONS)
    assert dspk.read_info(path, *FLAT_OPTIONS, "--allow-truncated")["samples"] == 2999


@pytest.mark.parametrize(
    ("arrange", "options"),
    [
        pytest.param(np.ascontiguousarray, [], id="c"),
        pytest.param(np.asfortranarray, [], id="fortran"),
        pytest.param(lambda samples: samples.T.astype(np.float64, order="C"), ["--channels", 4], id="float64 rows"),
        pytest.param(lambda samples: samples.T, ["--channels", 4], id="fortran rows"),
    ],
)
def test_npy_result_is_independent_of_memory_order(dspk, tmp_path, samples, expected, arrange, options):
    np.save(tmp_path / "a.npy", arrange(samples))
    np.testing.assert_allclose(whiten_recording(dspk, tmp_path / "a.npy", *RATE_OPTIONS, *options), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (np.zeros((100, 4), np.int16), [], "--sample-rate"),
        (np.zeros((4, 100), np.int16), RATE_OPTIONS, "--channels"),
        (np.zeros(100, np.int16), RATE_OPTIONS, "(samples, channels)"),
        (np.zeros((100, 4), ">i2"), RATE_OPTIONS, "little-endian"),
        (np.zeros((100, 4), np.complex64), RATE_OPTIONS, "<c8"),
        (np.zeros(100, "i2,i2"), RATE_OPTIONS, "records"),
    ],
)
def test_ambiguous_or_unsupported_npy_is_rejected(dspk, tmp_path, array, options, cause):
    np.save(tmp_path / "a.npy", array)
    assert cause in dspk.assert_command_fails("info", tmp_path / "a.npy", *options)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version_opens(dspk, tmp_path, samples, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, samples, version)
    actual = dspk.read_info(tmp_path / "a.npy", *RATE_OPTIONS)
    assert (actual["samples"], actual["channels"]) == samples.shape


def test_truncated_npy_opens_only_in_c_order_with_allow_truncated(dspk, tmp_path, samples):
    for order in "CF":
        np.save(tmp_path / f"{order}.npy", samples.copy(order))
        truncate_file(tmp_path / f"{order}.npy", 80)
        assert "truncated" in dspk.assert_command_fails("info", tmp_path / f"{order}.npy", *RATE_OPTIONS)
    assert dspk.read_info(tmp_path / "C.npy", *RATE_OPTIONS, "--allow-truncated")["samples"] == 2990
    assert "no row is complete" in dspk.assert_command_fails(
        "info", tmp_path / "F.npy", *RATE_OPTIONS, "--allow-truncated"
    )


@pytest.mark.parametrize(("name", "cause"), [("a.cbin", "mtscomp"), ("a.nwb", ".nwb files"), ("a.RHD", ".rhd files")])
def test_unsupported_formats_are_not_read_as_flat_files(dspk, tmp_path, samples, name, cause):
    samples.tofile(tmp_path / name)
    assert cause in dspk.assert_command_fails("info", tmp_path / name, *FLAT_OPTIONS)
