"""Misdescribed flat files and positions are rejected with the cause, and valid ones are accepted."""

import re
import struct

import numpy as np
import pytest
from recording_fixtures import write_spikeglx
from scipy.signal import butter, lfilter, sosfilt

SAMPLE_RATE = 25_000


def generate_samples(channel_count=12, row_count=9000, scale=25.0, offset=0.0, correlation=0.5, pole=0.7, seed=0):
    """AR(1) noise with `pole`, correlated by `correlation` between neighbours, on offsets of up to ±`offset`."""
    generator = np.random.default_rng(seed)
    noise = generator.standard_normal((row_count, channel_count + 20))
    noise = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=1)[:, 20:]
    noise = lfilter([np.sqrt(1 - pole**2)], [1, -pole], noise, axis=0)
    return scale * noise + generator.uniform(-offset, offset, channel_count)


def encode_samples(samples, dtype):
    dtype = np.dtype(dtype)
    return (samples if dtype.kind == "f" else samples.round() + 32768 * (dtype.kind == "u")).astype(dtype).tobytes()


@pytest.fixture
def write_flat(tmp_path):
    """Writes a flat file, and returns the arguments that describe it."""

    def write(content, channel_count=12, dtype="int16", name="a.bin", sample_rate=SAMPLE_RATE):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name, "--channels", channel_count, "--sample-rate", sample_rate, "--dtype", dtype

    return write


def whiten_to_bytes(dspk, output_directory, *arguments):
    dspk("whiten", *arguments, "-o", output_directory, "--force")
    return (output_directory / "whitened.bin").read_bytes()


DTYPES = ["int16", "uint16", "int32", "float32", "float64"]


@pytest.mark.parametrize("declared", DTYPES)
@pytest.mark.parametrize("actual", DTYPES)
@pytest.mark.parametrize(("channel_count", "offset"), [(12, 0), (7, 60)])
def test_only_the_actual_sample_type_is_accepted(dspk, write_flat, actual, declared, channel_count, offset):
    content = encode_samples(generate_samples(channel_count, offset=offset), actual)
    arguments = write_flat(content, channel_count, declared)
    if actual == declared:
        assert dspk.read_info(*arguments)["samples"] == 9000
    else:
        assert re.search(f"--dtype[^.]* {actual}", dspk.assert_command_fails("info", *arguments))


@pytest.mark.parametrize("scale", [1e-13, 2e-5, 3e6])
@pytest.mark.parametrize("declared", ["int16", "int32"])
def test_float32_in_any_unit_is_recognised(dspk, write_flat, scale, declared):
    arguments = write_flat(encode_samples(generate_samples(scale=scale), "float32"), dtype=declared)
    assert "--dtype float32" in dspk.assert_command_fails("info", *arguments)


@pytest.mark.parametrize(("actual", "declared"), [("float32", "int16"), ("float64", "int16"), ("float64", "float32")])
def test_integer_valued_floats_are_recognised(dspk, write_flat, actual, declared):
    arguments = write_flat(encode_samples(generate_samples().round(), actual), dtype=declared)
    assert f"--dtype {actual}" in dspk.assert_command_fails("info", *arguments)


@pytest.mark.parametrize("dtype", DTYPES)
def test_big_endian_samples_are_rejected(dspk, write_flat, dtype):
    content = encode_samples(generate_samples(), np.dtype(dtype).newbyteorder(">"))
    assert "big-endian" in dspk.assert_command_fails("info", *write_flat(content, dtype=dtype))


@pytest.mark.parametrize(("actual", "declared"), [(65, 64), (64, 65), (35, 32), (32, 64), (64, 32), (5, 4), (385, 32)])
@pytest.mark.parametrize(("offset", "pole", "correlation"), [(0, 0.7, 0.5), (200, 0, 0), (20, 0.8, 0.9)])
def test_wrong_channel_count_names_the_actual_one(dspk, write_flat, actual, declared, offset, pole, correlation):
    if offset and not pole and declared % actual == 0:
        pole = 0.5  # In white noise, two rows are indistinguishable from one.
    content = encode_samples(
        generate_samples(actual, 130 * 64, offset=offset, pole=pole, correlation=correlation), "int16"
    )
    assert f"give --channels {actual}," in dspk.assert_command_fails("info", *write_flat(content, declared))


@pytest.mark.parametrize(("channel_count", "dtype"), [(2, "int16"), (9, "float32"), (96, "uint16")])
def test_channel_major_is_rejected_and_then_read(dspk, write_flat, tmp_path, channel_count, dtype):
    samples = generate_samples(channel_count, offset=300)
    arguments = write_flat(encode_samples(samples, dtype), channel_count, dtype)
    assert "omit --channel-major" in dspk.assert_command_fails("info", *arguments, "--channel-major")
    expected = whiten_to_bytes(dspk, tmp_path / "out", *arguments)
    write_flat(encode_samples(samples.T, dtype))
    assert "give --channel-major" in dspk.assert_command_fails("info", *arguments)
    assert whiten_to_bytes(dspk, tmp_path / "out", *arguments, "--channel-major") == expected


@pytest.mark.parametrize(
    "header",
    [b'{"rig": "B", "gain": 0.195}\n', "Unit: µV\r\nGain: 0.195\r\n".encode().ljust(480, b"\0"), b"x = 1; y = 2" * 900],
    ids=["json", "padded", "long"],
)
def test_text_header_is_rejected_and_then_skipped(dspk, write_flat, tmp_path, header):
    content = encode_samples(generate_samples(), "int16")
    expected = whiten_to_bytes(dspk, tmp_path / "out", *write_flat(content))
    arguments = write_flat(header + content)
    assert f"give --header-bytes {len(header)}," in dspk.assert_command_fails("info", *arguments)
    assert whiten_to_bytes(dspk, tmp_path / "out", *arguments, "--header-bytes", len(header)) == expected


def test_text_table_is_rejected(dspk, write_flat):
    text = "\n".join(",".join(f"{value:.1f}" for value in row) for row in generate_samples())
    assert "it is text" in dspk.assert_command_fails("info", *write_flat(text.encode()))


def test_layout_options_that_contradict_a_header_are_rejected(dspk, tmp_path):
    path = write_spikeglx(tmp_path / "a.ap.bin", generate_samples(4))
    assert "start at byte 0" in dspk.assert_command_fails("info", path, "--header-bytes", 10)
    assert "interleaved" in dspk.assert_command_fails("info", path, "--channel-major")


@pytest.mark.parametrize(
    ("name", "prefix", "expected"),
    [
        ("a.dat", b"BRSMPGRP\3\0", "Blackrock"),
        ("a.NS4", b"", "Blackrock"),
        ("a.bin", struct.pack("<I", 0xD69127AC), "Intan RHS"),
        ("a.bin", b"######## Neuralynx Data File Header", "Neuralynx"),
        ("a.raw", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("a.bin", struct.pack("<5i", -4, 2, 2, 12, 9000), "MDA"),
        ("a.bin", b"\x93NUMPY\1\0", "NumPy"),
    ],
)
def test_other_formats_are_named_without_advice_to_read_them_flat(dspk, write_flat, name, prefix, expected):
    arguments = write_flat(prefix + encode_samples(generate_samples(), "int16"), name=name)
    for message in (
        dspk.assert_command_fails("info", arguments[0]),
        dspk.assert_command_fails("info", *arguments, "--allow-truncated"),
    ):
        assert expected in message
        assert "--channels" not in message


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*/*.ns2", "Blackrock"), ("*/*.rhd", "Intan"), ("*/*CH1.continuous", "Open Ephys"), ("*/*/raw.mda", "MDA")],
)
def test_public_vendor_files_are_recognised_by_content(dspk, data_directory, write_flat, pattern, expected):
    [path] = (data_directory / "recordings").glob(pattern)
    assert expected in dspk.assert_command_fails("info", *write_flat(path.read_bytes()))


@pytest.mark.parametrize(("pattern", "channel_count"), [("**/amplifier.dat", 128), ("**/continuous.dat", 385)])
def test_public_recordings_pass_only_with_their_channel_count(dspk, data_directory, write_flat, pattern, channel_count):
    content = next(data_directory.glob(pattern)).read_bytes()
    assert dspk.read_info(*write_flat(content, channel_count))["channels"] == channel_count
    assert f"--channels {channel_count}," in dspk.assert_command_fails("info", *write_flat(content, channel_count - 1))


def replace_where(mask, value, **options):
    return np.where(mask, value, generate_samples(**options))


TIME, CHANNELS = np.arange(9000)[:, None], np.arange(12)
VALID_SAMPLES = {
    "white": generate_samples(pole=0, correlation=0),
    "white in time only": generate_samples(pole=0, correlation=0.98),
    "full scale": np.random.default_rng(1).integers(-32768, 32768, (9000, 12)),
    "differenced": np.diff(generate_samples(pole=0), axis=0),
    "anticorrelated": generate_samples(pole=-0.6),
    "line noise with small phase lags": generate_samples() + 2000 * np.sin(2 * np.pi * TIME / 17 + CHANNELS / 100),
    "noisy and quiet channel": generate_samples(2, pole=0) * [150, 0.1],
    "high-pass": sosfilt(butter(4, 0.3, "highpass", output="sos"), generate_samples(pole=0), axis=0),
    "low-pass": sosfilt(butter(4, 0.02, output="sos"), generate_samples(scale=2000), axis=0),
    "common mode": generate_samples(scale=3) + generate_samples(1, scale=2000, seed=1),
    "duplicated": np.tile(generate_samples(6), 2),
    "unequal noise": generate_samples(pole=0, correlation=0.9) * 1.5**CHANNELS,
    "under one count": generate_samples(scale=0.3, correlation=0.9),
    "blanked": replace_where(TIME % 500 < 300, 0, offset=500),
    "saturated": replace_where(TIME % 700 < 200, np.where(TIME // 20 % 2, 32767, -32768)),
    "dead odd channels": replace_where(CHANNELS % 2 == 1, 0),
    "digital": replace_where(CHANNELS == 11, np.where(TIME // 9 % 2, 32700, -32700), offset=400),
    "offset step": generate_samples() + (TIME > 4000) * 170 * CHANNELS,
    "large offsets": generate_samples(offset=32000),
    "offset of a valid float": generate_samples() + 16384,
    "offset of printable bytes": generate_samples(scale=5) + 0x4E50,
    "8 bits in 16": generate_samples(scale=4).round() * 256,
    "line noise": generate_samples() + 3000 * np.sin(2 * np.pi * TIME / 500 + CHANNELS),
    "test tone": generate_samples(scale=2) + 3000 * np.sin(2 * np.pi * TIME / 25),
    "constant": np.full((9000, 12), 7.0),
    "one channel": generate_samples(1),
    "two channels": generate_samples(2, correlation=0.95),
    "three rows": generate_samples(row_count=3),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", VALID_SAMPLES)
def test_valid_recording_is_accepted(dspk, write_flat, name, dtype):
    samples = VALID_SAMPLES[name].astype(float)
    assert dspk.read_info(*write_flat(encode_samples(samples, dtype), samples.shape[1], dtype))["samples"] == len(
        samples
    )


@pytest.mark.parametrize(("scale", "offset"), [(10, 2e8), (10, 2**30), (1e5, 2**30), (3e6, 0)])
@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
def test_wide_types_on_large_offsets_are_accepted(dspk, write_flat, scale, offset, dtype):
    content = encode_samples(generate_samples(scale=scale) + offset, dtype)
    assert dspk.read_info(*write_flat(content, dtype=dtype))["dtype"] == dtype


def test_line_noise_at_an_eeg_rate_is_accepted(dspk, write_flat):
    samples = generate_samples() + 4000 * np.sin(2 * np.pi * 50 * TIME / 200 + 1)
    assert dspk.read_info(*write_flat(encode_samples(samples, "int16"), sample_rate=200))["channels"] == 12


def test_one_option_overrides_every_check(dspk, write_flat, tmp_path):
    np.save(tmp_path / "xy.npy", np.outer(CHANNELS, [0, 0.02]))
    content = b"NEURALCD and other text." + encode_samples(generate_samples().T, "float32")
    info = dspk.read_info(*write_flat(content), "--positions", tmp_path / "xy.npy", "--skip-input-checks")
    assert (info["samples"], info["positions"][1]) == (18001, [0, 0.02])


def test_recording_with_a_header_is_not_checked(dspk, tmp_path):
    path = write_spikeglx(tmp_path / "a.ap.bin", generate_samples(4).round().astype("i2").byteswap())
    assert dspk.read_info(path)["samples"] == dspk.read_info(path, "--channels", 5, "--sample-rate", 30000)["samples"]
    path.with_suffix(".meta").unlink()
    assert "big-endian" in dspk.assert_command_fails("info", path, "--channels", 5, "--sample-rate", 30000)


@pytest.mark.parametrize(("pitch", "unit", "scale"), [(6, "mm", 1e3), (400, "mm", 1e3), (25, "m", 1e6)])
def test_positions_in_another_unit_are_rejected_and_then_converted(dspk, write_flat, tmp_path, pitch, unit, scale):
    positions = pitch * np.column_stack([CHANNELS % 3, CHANNELS // 3])
    np.savetxt(tmp_path / "xy.csv", positions / scale, delimiter=",")
    arguments = (*write_flat(bytes(240)), "--probe", tmp_path / "xy.csv")
    assert re.search(rf"probably {unit}\b.*--position-unit", dspk.assert_command_fails("info", *arguments))
    np.testing.assert_allclose(dspk.read_info(*arguments, "--position-unit", unit)["positions"], positions)


def test_position_unit_replaces_the_stated_unit(dspk, write_flat, tmp_path):
    (tmp_path / "xy.csv").write_text("x (mm),y (mm)\n0,0\n0,0.05\n")
    info = dspk.read_info(*write_flat(bytes(240), 2), "--probe", tmp_path / "xy.csv", "--position-unit", "mm")
    assert info["positions"] == [[0, 0], [0, 50]]


def generate_scalp_positions(radius):
    directions = np.random.default_rng(0).standard_normal((12, 3))
    directions[:, 2] = np.abs(directions[:, 2])
    return radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)


@pytest.mark.parametrize(
    "positions",
    [generate_scalp_positions(0.09), generate_scalp_positions(1), np.outer(CHANNELS, [0, 1]), np.zeros((12, 2))],
    ids=["EEG in metres", "unit sphere", "grid indices", "coincident"],
)
def test_positions_without_a_wrong_unit_are_accepted(dspk, write_flat, tmp_path, positions):
    np.save(tmp_path / "xy.npy", positions)
    assert (
        dspk.read_info(*write_flat(bytes(240)), "--positions", tmp_path / "xy.npy")["positions"] == positions.tolist()
    )
