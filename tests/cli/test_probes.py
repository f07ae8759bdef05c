"""The files that `--probe` takes."""

import json

import numpy as np
import probeinterface
import pytest
from scipy.io import loadmat, savemat

POSITIONS = [[11.5, 0], [-43.25, 20], [250, 1040], [282, 3820.125]]
SHANKS = [0, 0, 1, 1]
TABLE = "x,y,shank\n11.5,0,0\n-43.25,20,0\n250,1040,1\n282,3820.125,1\n"
HEADERLESS_TABLE = "11.5,0\n-43.25,20\n250,1040\n282,3820.125\n"


@pytest.fixture
def build_arguments(tmp_path):
    """Builds the arguments of `dspk info` from the path or the contents of a probe file."""

    def build_list(probe, name="probe.csv", channel_count=4):
        if isinstance(probe, str | bytes):
            (tmp_path / name).write_bytes(probe.encode() if isinstance(probe, str) else probe)
            probe = tmp_path / name
        np.zeros((10, channel_count), np.int16).tofile(tmp_path / "a.bin")
        return (
            "info",
            tmp_path / "a.bin",
            "--json",
            "--channels",
            channel_count,
            "--sample-rate",
            30000,
            "--probe",
            probe,
        )

    return build_list


@pytest.fixture
def read_probe_info(dspk, build_arguments):
    return lambda *probe, **options: json.loads(dspk(*build_arguments(*probe, **options)).stdout)


@pytest.mark.parametrize("name", ["Linear16x1", "NP2", "neuropixPhase3A"])
def test_public_kilosort_map_agrees_with_scipy(read_probe_info, data_directory, name):
    path = data_directory / f"probes/kilosort/{name}_kilosortChanMap.mat"
    actual, arrays = read_probe_info(path, channel_count=385), loadmat(path, squeeze_me=True)
    columns = arrays["chanMap0ind"]
    assert actual["columns"] == columns.tolist()
    assert actual["positions"] == np.column_stack([arrays["xcoords"], arrays["ycoords"]]).tolist()
    assert actual["excluded_channels"] == columns[arrays["connected"] == 0].tolist()
    assert actual["shanks"] == arrays.get("kcoords", np.zeros(len(columns))).tolist()


@pytest.mark.parametrize(("shape", "is_compressed"), [("row", False), ("column", True)])
def test_kilosort_mat_indices_are_one_based(read_probe_info, tmp_path, shape, is_compressed):
    x, y = np.transpose(POSITIONS)
    arrays = {"chanMap": [3, 1, 4, 2], "xcoords": x, "ycoords": y, "kcoords": [1, 1, 2, 2], "name": "probe"}
    arrays["connected"] = np.array([True, True, False, True])
    savemat(tmp_path / "map.MAT", arrays, oned_as=shape, do_compression=is_compressed)
    actual = read_probe_info(tmp_path / "map.MAT")
    assert (actual["columns"], actual["positions"]) == ([2, 0, 3, 1], POSITIONS)
    assert (actual["shanks"], actual["excluded_channels"]) == ([1, 1, 2, 2], [3])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"chanMap": [0, 1], "xcoords": [0, 0], "ycoords": [0, 20]}, "counts from 1"),
        ({"chanMap": [1, 2], "xcoords": [0, 0]}, "ycoords"),
        ({"chanMap": [1, 2], "xcoords": [0, 0], "ycoords": [0]}, "differ in length"),
        ({"chanMap": [1, 2], "xcoords": [0, 0], "ycoords": [0, 20], "kcoords": "ab"}, "kcoords is not a plain array"),
        ({"chanMap": [1, 2], "xcoords": [0, 1j], "ycoords": [0, 20]}, "xcoords is not a plain array"),
        ({"chanMap": [1, 1], "xcoords": [0, 0], "ycoords": [0, 20]}, "channel 0 twice"),
        ({"chanMap": [1, 5], "xcoords": [0, 0], "ycoords": [0, 20]}, "the recording has 4 channels"),
    ],
)
def test_invalid_kilosort_mat_is_rejected(dspk, build_arguments, tmp_path, arrays, cause):
    savemat(tmp_path / "map.mat", arrays)
    assert cause in dspk.assert_command_fails(*build_arguments(tmp_path / "map.mat"))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32"])
def test_kilosort_mat_accepts_any_dtype_and_ignores_other_variables(read_probe_info, tmp_path, dtype):
    others = {"notes": {"rig": "left"}, "labels": np.array(["a", 1], object), "template": np.ones((600, 600))}
    arrays = {"chanMap": [2, 1], "xcoords": [0, 32], "ycoords": [100, 120]}
    arrays = {name: np.array(values, dtype) for name, values in arrays.items()}
    savemat(tmp_path / "map.mat", others | arrays, do_compression=True)
    actual = read_probe_info(tmp_path / "map.mat")
    assert (actual["columns"], actual["positions"]) == ([1, 0], [[0, 100], [32, 120]])


@pytest.mark.parametrize("is_compressed", [False, True])
def test_truncated_mat_is_rejected(dspk, build_arguments, tmp_path, is_compressed):
    arrays = {"chanMap": [1, 2], "xcoords": [0, 0], "ycoords": [0, 20], "connected": [1, 0]}
    savemat(tmp_path / "map.mat", arrays, do_compression=is_compressed)
    assert "truncated" in dspk.assert_command_fails(
        *build_arguments((tmp_path / "map.mat").read_bytes()[:-9], "cut.mat")
    )


@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">f4", ">i2", "<u8"])
@pytest.mark.parametrize("arrange", [np.ascontiguousarray, np.asfortranarray, np.transpose])
def test_npy_positions_accept_any_dtype_and_order(read_probe_info, tmp_path, dtype, arrange):
    positions = np.array([[11, 0], [43, 20], [250, 1040], [282, 3820]])
    np.save(tmp_path / "xy.npy", arrange(positions.astype(dtype)))
    assert read_probe_info(tmp_path / "xy.npy")["positions"] == positions.tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_kilosort_json_indices_are_zero_based(read_probe_info, encoding):
    x, y = np.transpose(POSITIONS).tolist()
    probe = {"chanMap": [2, 0, 3, 1], "xc": x, "yc": y, "kcoords": [0.0, 0.0, 1.0, 1.0], "n_chan": 4}
    actual = read_probe_info(json.dumps(probe).encode(encoding), "probe.json")
    assert (actual["columns"], actual["positions"], actual["shanks"]) == ([2, 0, 3, 1], POSITIONS, SHANKS)


def test_public_probeinterface_positions_match(read_probe_info, data_directory):
    path = data_directory / "probes/probeinterface_example.json"
    positions = np.vstack([probe.contact_positions for probe in probeinterface.read_probeinterface(path).probes])
    assert read_probe_info(path, channel_count=len(positions))["positions"] == positions.tolist()


def test_probeinterface_wiring_shanks_and_unit_are_applied(read_probe_info, tmp_path):
    probe = probeinterface.Probe(si_units="mm")
    probe.set_contacts(np.array(POSITIONS) / 1000, shank_ids=["left", "left", "right", "right"])
    probe.set_device_channel_indices([3, -1, 0, 1])
    probeinterface.write_probeinterface(tmp_path / "probe.json", probe)
    actual = read_probe_info(tmp_path / "probe.json")
    assert (actual["columns"], actual["shanks"]) == ([0, 1, 3], [1, 1, 0])
    np.testing.assert_allclose(actual["positions"], np.array(POSITIONS)[[2, 3, 0]])


def test_each_probe_of_a_group_is_a_shank(read_probe_info, tmp_path):
    group = probeinterface.ProbeGroup()
    for positions in (POSITIONS[:2], POSITIONS[2:]):
        probe = probeinterface.Probe()
        probe.set_contacts(positions)
        group.add_probe(probe)
    group.set_global_device_channel_indices([0, 1, 2, 3])
    probeinterface.write_probeinterface(tmp_path / "probe.json", group)
    actual = read_probe_info(tmp_path / "probe.json")
    assert (actual["positions"], actual["shanks"]) == (POSITIONS, SHANKS)


SAVED_TABLES = {
    "clean": TABLE,
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "spaces": TABLE.replace(",", "  "),
    "padded": TABLE.replace(",", " , "),
    "decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "capitals": TABLE.upper(),
    "crlf and bom": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "blank rows": TABLE.replace("\n", "\n\n,,\n"),
    "title": "Probe 2, mouse 17\n\n" + TABLE,
    "comments": "# " + TABLE + "# measured in 2024\n",
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in TABLE.splitlines()),
    "units in names": TABLE.replace("x,y", "X (µm),y_um"),
    "row of units": TABLE.replace("shank\n", "shank\nµm,µm,-\n"),
    "millimetres": "x,y,shank\nmm,mm,\n0.0115,0,0\n-0.04325,0.02,0\n0.25,1.04,1\n0.282,3.820125,1\n",
    "index and named shanks": ",shank,y,x\n0,a,0,11.5\n1,a,20,-43.25\n2,b,1040,250\n3,b,3820.125,282\n",
    "shanks typed in two ways": "x,y,shank\n11.5,0,Left\n-43.25,20,left.\n250,1040,RIGHT\n282,3820.125,right\n",
    "shuffled channels": "channel,x,y,shank\n3,282,3820.125,1\n0,11.5,0,0\n2,250,1040,1\n1,-43.25,20,0\n",
    "wiring": (
        "x,y,shank_ids,device_channel_indices\n282,3820.125,1,3\n9,9,0,-1\n11.5,0,0,0\n250,1040,1,2\n-43.25,20,0,1\n"
    ),
}
for channel_name in ["ChannelIndex", "chan_no", "Amp Channel", "ChID", "hwChan", "Ch #"]:
    SAVED_TABLES[channel_name] = SAVED_TABLES["shuffled channels"].replace("channel", channel_name)
SAVED_TABLES["ShankNum"] = TABLE.replace("shank", "ShankNum")
SAVED_TABLES["other integer columns"] = (
    "site,x,y,shank,kohm,good\n1,11.5,0,0,310,1\n2,-43.25,20,0,150,0\n3,250,1040,1,220,1\n4,282,3820.125,1,90,1\n"
)


@pytest.mark.parametrize("variant", SAVED_TABLES)
def test_table_format_variants_parse_identically(read_probe_info, variant):
    actual = read_probe_info(SAVED_TABLES[variant])
    np.testing.assert_allclose(actual["positions"], POSITIONS)
    assert (actual["columns"], actual["shanks"]) == ([0, 1, 2, 3], SHANKS)


@pytest.mark.parametrize(
    "text",
    [HEADERLESS_TABLE, "My probe\n" + HEADERLESS_TABLE, "x,y,shank_ids\n" + HEADERLESS_TABLE.replace("\n", ",\n")],
)
def test_table_without_shanks_has_one_shank(read_probe_info, text):
    actual = read_probe_info(text)
    assert (actual["positions"], actual["shanks"]) == (POSITIONS, [0] * 4)


BAD_FILES = {
    "three unnamed columns": ("p.csv", "0,0,0\n1,0,20\n", "add a header"),
    "channel and depth": ("p.csv", "Channel,Depth\n0,0\n1,20\n", "does not name both x and y"),
    "unknown channel column": ("p.csv", "Kanal,x,y\n2,0,0\n0,0,20\n1,0,40\n", 'column 1 ("Kanal") may contain channel'),
    "index with a gap": ("p.csv", "x,y,id\n0,0,0\n0,20,1\n0,60,3\n", 'column 3 ("id") may contain channel'),
    "channel number and depth": ("p.csv", "ChanNum,Depth\n0,0\n1,20\n", "does not name both x and y"),
    "unit without x and y": ("p.csv", "across (mm),along (mm)\n0,0\n0,0.02\n", "does not name both x and y"),
    "line break in a cell": ("p.csv", 'x,y,note\n0,0,"was at\n5,6"\n', "line 2 has a quote that is not closed"),
    "counted from 1": ("p.csv", "channel,x,y\n1,0,0\n2,0,20\n", "count them from 0"),
    "comma for thousands": ("p.csv", "x;y\n0;980\n0;1,000\n", 'line 3: "1,000" could have decimals or thousands'),
    "point for thousands": ("p.csv", "x;y\n0;980\n0;1.000\n", 'line 3: "1.000" could have decimals or thousands'),
    "spreadsheet error": ("p.csv", TABLE.replace("250", "#REF!"), 'line 4: "#REF!"'),
    "spreadsheet gap": ("p.csv", HEADERLESS_TABLE.replace("11.5", "#N/A"), 'line 1: "#N/A"'),
    "empty cell": ("p.csv", TABLE.replace("1040", ""), "line 4"),
    "missing shank": ("p.csv", TABLE.replace("1040,1", "1040,"), "line 4 has no shank"),
    "nan": ("p.csv", TABLE.replace("250", "nan"), "channel 2 is not finite"),
    "two x columns": ("p.csv", "x,x_um,y\n0,0,0\n", "could mean the same"),
    "unknown unit": ("p.csv", TABLE.replace("x,y", "x (cm),y (cm)"), '"cm"'),
    "windows micro sign": ("p.csv", TABLE.replace("x,y", "x (µm),y (µm)").encode("cp1252"), "UTF-8"),
    "utf-16": ("p.csv", TABLE.encode("utf-16"), "UTF-8"),
    "empty": ("p.csv", "", "no positions"),
    "too many rows": ("p.csv", HEADERLESS_TABLE * 2, "the recording has 4 channels"),
    "truncated json": ("p.json", '{"chanMap": [0, 1', "not JSON"),
    "other json": ("p.json", '{"x": [0]}', "chanMap"),
    "hdf5 mat": ("p.mat", "MATLAB 7.3 MAT-file", "-v7"),
    "not a mat": ("p.mat", TABLE, "not a MATLAB"),
    "npz": ("p.npy", b"PK\3\4", ".npz archive"),
    "oversized npy header": ("p.npy", b"\x93NUMPY\2\0\xff\xff\xff\xff", "over the limit of 10000"),
    "nested npy header": ("p.npy", b"\x93NUMPY\1\0\x40\0" + b"(" * 63 + b"\n", "not an array of plain numbers"),
    "oversized table": ("p.csv", HEADERLESS_TABLE * 200_000, "over the limit of 4 MiB"),
    "prb": ("p.prb", "channel_groups = {}", "does not run"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_invalid_probe_file_is_rejected_with_cause(dspk, build_arguments, case):
    name, contents, cause = BAD_FILES[case]
    assert cause in dspk.assert_command_fails(*build_arguments(contents, name))


def test_channels_omitted_by_probe_are_reported(read_probe_info):
    actual = read_probe_info(TABLE, channel_count=6)
    assert (actual["channels"], actual["stored_channels"]) == (4, 6)
    assert "4 of 6 channels" in actual["notes"][0]


def test_probe_file_preserves_header_gains_and_reference_sites(dspk, data_directory):
    header = data_directory / "probes/spikeglx/sample3B_g0_t0.imec1.ap.meta"
    actual = json.loads(
        dspk("info", header, "--json", "--probe", data_directory / "probes/kilosort/NP2_kilosortChanMap.mat").stdout
    )
    assert actual["positions"][:3] == [[0, 0], [32, 0], [0, 15]]
    assert actual["microvolts_per_count"] == [2.34375] * 384
    assert 191 in actual["excluded_channels"]


def test_output_follows_the_order_of_a_kilosort_map(dspk, tmp_path):
    order, samples = [2, 0, 3], np.random.default_rng(0).normal(0, 50, (3000, 4)).astype(np.int16)
    np.save(tmp_path / "a.npy", samples)
    (tmp_path / "p.json").write_text(json.dumps({"chanMap": order, "xc": [0, 0, 0], "yc": [0, 20, 40]}))
    output_directory = tmp_path / "out"
    dspk("whiten", tmp_path / "a.npy", "--sample-rate", 30000, "--probe", tmp_path / "p.json", "-o", output_directory)
    assert np.load(output_directory / "channel_map.npy").tolist() == order
    whitened = np.fromfile(output_directory / "whitened.bin", np.float32).reshape(3000, 3)
    assert (whitened.T @ samples).argmax(axis=1).tolist() == order
