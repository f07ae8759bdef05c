"""Parsing of SpikeGLX and Open Ephys headers, against probeinterface's table of Neuropixels probes."""

import json
from importlib.resources import files
from xml.etree import ElementTree

import numpy as np
import probeinterface
import pytest
from recording_fixtures import (
    OEBIN_PATH,
    format_imro_table,
    format_table,
    write_open_ephys,
    write_open_ephys_settings,
    write_spikeglx,
)

CATALOGUE = json.loads((files("probeinterface") / "resources/neuropixels_probe_features.json").read_text())
PARTS = CATALOGUE["neuropixels_probes"]
FOUR_CHANNELS = np.zeros((10, 4))
DELAYS = [0, 0, 1 / 13, 1 / 13]


@pytest.fixture
def read_header(dspk, tmp_path):
    return lambda samples=FOUR_CHANNELS, **overrides: dspk.read_info(
        write_spikeglx(tmp_path / "a.bin", samples, **overrides)
    )


@pytest.mark.parametrize("part", PARTS)
def test_geometry_and_delays_match_probeinterface(read_header, part):
    features, probe = PARTS[part], probeinterface.neuropixels_tools.build_neuropixels_probe(part)
    mux = CATALOGUE["z_mux_tables"][features["mux_table_format_type"]]
    channel_count, columns, rows = (
        int(features[key]) for key in ("num_readout_channels", "cols_per_shank", "rows_per_shank")
    )
    has_lf = float(features["lf_sample_frequency_hz"]) > 0
    contacts = np.random.default_rng(0).permutation(probe.get_contact_count())[:100]
    site_indices = np.transpose(np.unravel_index(contacts, (int(features["num_shanks"]), rows, columns)))
    header = {
        "imDatPrb_pn": part,
        "acqApLfSy": f"{channel_count},{channel_count * has_lf},1",
        "snsShankMap": format_table("1,2,480", (f"{shank}:{column}:{row}:1" for shank, row, column in site_indices)),
    }
    cycles = [list(map(int, group.split())) for group in mux.strip("()").split(")(")[1:]]
    delays = [next(i for i, cycle in enumerate(cycles) if channel in cycle) for channel in range(100)]
    delays = np.array(delays) / (len(cycles) + has_lf)
    np.testing.assert_allclose(read_header(np.zeros((1, 100)), **header, muxTbl=mux)["delays"], delays)

    # Values that an older header omits are either derived correctly or reported as unknown.
    actual = read_header(np.zeros((1, 100)), **header)
    if actual["delays"] is not None:
        np.testing.assert_allclose(actual["delays"], delays)
    if actual["positions"] is None:
        assert "--probe" in actual["notes"][0]
    else:
        assert np.ptp(actual["positions"] - probe.contact_positions[contacts], axis=0).max() < 1e-9


NP2_HEADER = {"acqApLfSy": "384,0,1", "snsSaveChanSubset": "0:3,384", "imroTbl": "(21,384)(0 1 0 0)"}
LF_HEADER = {"snsApLfSy": "0,4,1", "snsSaveChanSubset": "384:387,768", "imSampRate": 2500}
ULTRA_HEADER = {"imDatPrb_type": 1110, "imroTbl": "(1110,2,0,1000,50,1)(0 0 0)(1 0 0)"}
PER_CHANNEL_GAINS = format_table("0,384", (f"{channel} 0 0 {50 * (channel + 1)} 250 1" for channel in range(384)))


@pytest.mark.parametrize(
    ("overrides", "volts", "max_count", "gains"),
    [
        pytest.param({"imMaxInt": None}, 0.6, 512, 500, id="1.0"),
        pytest.param(LF_HEADER, 0.6, 512, 250, id="1.0 lf"),
        pytest.param(
            {"imroTbl": PER_CHANNEL_GAINS, "snsSaveChanSubset": "1,4:5,9,768"}, 0.6, 512, [100, 250, 300, 500]
        ),
        pytest.param(ULTRA_HEADER, 0.6, 512, 1000, id="ultra"),
        pytest.param(ULTRA_HEADER | LF_HEADER, 0.6, 512, 50, id="ultra lf"),
        pytest.param(NP2_HEADER | {"imDatPrb_type": 24, "imMaxInt": None}, 0.5, 8192, 80, id="early 2.0"),
        pytest.param(NP2_HEADER | {"imDatPrb_type": 2013, "imMaxInt": 2048}, 0.62, 2048, 100, id="2.0"),
        pytest.param(
            {"imMaxInt": "", "imChan0apGain": "", "imroTbl": format_imro_table(125)}, 0.6, 512, 125, id="blank values"
        ),
    ],
)
def test_spikeglx_gains_match_header(read_header, overrides, volts, max_count, gains):
    actual = read_header(imAiRangeMax=volts, **overrides)
    np.testing.assert_allclose(actual["microvolts_per_count"], 1e6 * volts / max_count / np.array(gains))


@pytest.mark.parametrize(
    ("overrides", "delays"),
    [
        ({"catGTCmdline0": "<CatGT -dir=d -run=r -ap -gblcar>"}, [0] * 4),
        ({"catGTCmdline0": "<CatGT -ap>", "catGTCmdline1": "<CatGT -t=cat -ap -no_tshift>"}, [0] * 4),
        ({"catGTCmdline0": "<CatGT -ap -no_tshift>"}, DELAYS),
        ({"catGTCmdline0": "<CatGT -ap -aphipass=300 -gbldmx>"}, DELAYS),
        ({"catGTCmdline0": "<CatGT -ap -aphipass=300 -tshift>"}, [0] * 4),
        ({"catGTCmdline0": "<CatGT -dir=/data/old -no_tshift_runs/a -run=lopass=3 -ap>"}, [0] * 4),
        ({"catGTCmdline0": "<CatGT -run=mouse-tshift -ap -no_tshift>"}, DELAYS),
        ({"catGTCmdline": "<CatGT -supercat={d,r_g0}{d,s_g0} -ap>"}, None),
    ],
)
def test_delays_corrected_by_catgt_are_zero(read_header, overrides, delays):
    actual = read_header(**overrides)
    assert actual["delays"] == delays
    assert any("CatGT" in note for note in actual["notes"]) == (delays != DELAYS)


@pytest.mark.parametrize("shank_map", [None, "(1,2,480)"])
def test_older_lf_header_has_positions_and_delays(read_header, shank_map):
    actual = read_header(**LF_HEADER, snsShankMap=shank_map)
    assert (actual["positions"], actual["delays"]) == ([[27, 0], [59, 0], [11, 20], [43, 20]], [0, 0, 1 / 12, 1 / 12])


@pytest.mark.parametrize("part", ["NP1010", "NP1015", "NP1030", "NP1100", "NP1300"])
def test_geometry_is_derived_from_imro_banks(read_header, part):
    probe = probeinterface.neuropixels_tools.build_neuropixels_probe(part)
    banks = np.arange(384) // 50 % 2 * (probe.get_contact_count() > 384)
    imro_table = format_table("0,384", (f"{channel} {bank} 0 500 250 1" for channel, bank in enumerate(banks)))
    info = read_header(np.zeros((1, 384)), imDatPrb_pn=part, imroTbl=imro_table, snsShankMap=None)
    assert np.ptp(info["positions"] - probe.contact_positions[384 * banks + np.arange(384)], axis=0).max() == 0


def test_public_headers_give_the_same_sites_without_their_map(dspk, data_directory, tmp_path):
    for path in (data_directory / "probes/spikeglx").glob("*.meta"):
        lines = [line for line in path.read_text().splitlines() if not line.startswith(("~snsShankMap", "~snsGeomMap"))]
        (tmp_path / "a.meta").write_text("\n".join(lines))
        actual, expected = dspk.read_info(tmp_path / "a.meta"), dspk.read_info(path)
        for key in ("positions", "shanks", "excluded_channels"):
            assert actual[key] == expected[key], (path.name, key)


def test_lfp_made_from_ap_data_has_shorter_delays(read_header):
    actual = read_header(**NP2_HEADER, imDatPrb_pn="NP2000", imSampRate=2500)
    np.testing.assert_allclose(actual["delays"], np.array([0, 0, 1, 1]) / 16 / 12)


def test_standby_channels_are_excluded(read_header):
    assert read_header(imStdby="0:7,45", snsSaveChanSubset="7:8,44:45,768")["excluded_channels"] == [0, 3]


def test_non_imec_streams_require_neural_channels(dspk, read_header, tmp_path):
    nidq = {"typeThis": "nidq", "niSampRate": 25000, "niAiRangeMax": 2.5, "niMNGain": 200}
    actual = read_header(**nidq, snsMnMaXaDw="3,1,0,1", snsShankMap="(2,1,2)(0:0:0:1)(0:0:1:0)(1:0:0:1)")
    assert [actual[key] for key in ("shanks", "excluded_channels", "positions")] == [[0, 0, 1], [1], None]
    np.testing.assert_allclose(actual["microvolts_per_count"], [2.5e6 / 32768 / 200] * 3)
    for overrides in (nidq | {"snsMnMaXaDw": "0,0,4,1"}, {"typeThis": "obx"}):
        path = write_spikeglx(tmp_path / "a.bin", FOUR_CHANNELS, **overrides)
        assert "no neural channels" in dspk.assert_command_fails("info", path)
        assert dspk.read_info(path, "--channels", 5, "--sample-rate", 25000)["channels"] == 5


def generate_four_shank_sites(extra_y=0):
    """The sites of a 2.0 probe that records 96 channels on each shank."""
    site_indices = [(channel // 96, channel % 2, channel % 96 // 2) for channel in range(384)]
    return {
        f"CH{channel}": (f"0:{shank}", 8 + 32 * column + 250 * shank, 15 * row + extra_y * shank)
        for channel, (shank, column, row) in enumerate(site_indices)
    }


SHUFFLED = np.random.default_rng(0).permutation(384)
CHANNEL_SUBSET = np.arange(90, 200)


@pytest.mark.parametrize(
    ("version", "first_number", "channels"),
    [
        pytest.param("0.6.7", 1, np.arange(384), id="from 1"),
        pytest.param("1.0.1", 0, np.arange(384), id="from 0"),
        pytest.param("0.6.7", 1, SHUFFLED, id="channel map from 1"),
        pytest.param("1.0.1", 0, SHUFFLED, id="channel map from 0"),
        pytest.param("0.6.7", 1, CHANNEL_SUBSET, id="subset from 1"),
        pytest.param("1.0.1", 0, CHANNEL_SUBSET, id="subset from 0"),
        pytest.param("0.5.5", 1, np.arange(384), id="shanks added to y"),
    ],
)
def test_open_ephys_geometry_agrees_with_probeinterface(dspk, tmp_path, version, first_number, channels):
    write_open_ephys(
        tmp_path, {"ProbeA": np.zeros((1, len(channels)))}, [f"AP{first_number + channel}" for channel in channels]
    )
    recording_state = (
        "".join(str(int(channel in channels)) for channel in range(384)) if channels is CHANNEL_SUBSET else "ALL"
    )
    order, sites = (
        channels if channels is SHUFFLED else None,
        generate_four_shank_sites(extra_y=250 * (version < "0.6")),
    )
    settings = write_open_ephys_settings(tmp_path, ["ProbeA"], "NP2013", sites, version, order, recording_state)
    actual, probe = dspk.read_info(tmp_path), probeinterface.read_openephys_neuropixels(settings, stream_name="ProbeA")
    np.testing.assert_array_equal(actual["positions"], probe.contact_positions + [8, 0])
    assert actual["shanks"] == list(map(int, probe.shank_ids))
    np.testing.assert_allclose(actual["delays"], channels // 2 % 16 / 16)


def test_open_ephys_names_with_ambiguous_base_give_no_geometry(dspk, tmp_path):
    write_open_ephys(tmp_path, {"ProbeA": FOUR_CHANNELS}, ["AP5", "AP6", "AP7", "AP8"])
    write_open_ephys_settings(tmp_path, ["ProbeA"], "NP2013", generate_four_shank_sites())
    actual = dspk.read_info(tmp_path)
    assert actual["positions"] is None
    assert "count from 0 or from 1" in actual["notes"][0]


def test_each_shank_of_an_open_ephys_quad_base_is_a_stream(dspk, tmp_path):
    streams = [f"ProbeA-{shank + 1}" for shank in range(4)]
    write_open_ephys(tmp_path, dict.fromkeys(streams, FOUR_CHANNELS))
    sites = {f"CH{row}_{shank}": (0, 8 + 250 * shank, 15 * row) for shank in range(4) for row in range(4)}
    write_open_ephys_settings(tmp_path, streams, "NP2020", sites)
    actual = dspk.read_info(tmp_path, "--stream", "ProbeA-3")
    assert (actual["positions"], actual["shanks"]) == ([[508, 15 * row] for row in range(4)], [2] * 4)


@pytest.mark.parametrize("part", PARTS)
def test_reference_site_is_excluded_for_every_part(dspk, read_header, tmp_path, part):
    channel = int(PARTS[part]["on_shank_ref_chan"])
    write_open_ephys(tmp_path / "session", {"ProbeA": np.zeros((1, 384))}, [f"AP{number}" for number in SHUFFLED])
    write_open_ephys_settings(tmp_path / "session", ["ProbeA"], part, generate_four_shank_sites(), order=SHUFFLED)
    assert dspk.read_info(tmp_path / "session")["excluded_channels"] == np.flatnonzero(channel == SHUFFLED).tolist()
    info = read_header(np.zeros((1, 384)), imDatPrb_pn=part, snsShankMap=None)
    assert info["excluded_channels"] == ([channel] if channel >= 0 else [])


@pytest.mark.parametrize(("omitted", "has_geometry"), [("CH127", True), ("CH128", False)])
def test_open_ephys_settings_may_omit_only_the_reference_site(dspk, tmp_path, omitted, has_geometry):
    write_open_ephys(tmp_path, {"ProbeA": np.zeros((1, 384))})
    sites = generate_four_shank_sites()
    write_open_ephys_settings(tmp_path, ["ProbeA"], "NP2010", {name: sites[name] for name in sites if name != omitted})
    expected = [[x, y] for _, x, y in sites.values()] if has_geometry else None
    assert dspk.read_info(tmp_path)["positions"] == expected


@pytest.mark.parametrize("version", ["0.5.5", "0.6.4"])
def test_unnamed_open_ephys_streams_are_matched_to_probes(dspk, tmp_path, version):
    """A 1.0 probe with an AP and an LFP stream, a 2.0 probe with one stream, and another 1.0 probe."""
    parts, probe_indices, rates = ["NP1010", "NP2003", "NP1010"], [0, 0, 1, 2, 2], [30000, 2500, 30000, 30000, 2500]
    write_open_ephys(tmp_path, dict.fromkeys("01234", FOUR_CHANNELS))
    structure = json.loads((tmp_path / OEBIN_PATH).read_text())
    root = ElementTree.fromstring(f"<SETTINGS><VERSION>{version}</VERSION><PROCESSOR nodeId='100'/></SETTINGS>")
    for index, (stream, rate) in enumerate(zip(structure["continuous"], rates, strict=True)):
        stream["sample_rate"] = rate
        if version < "0.6":
            stream |= {"source_processor_sub_idx": index, "stream_name": None}
        else:
            ElementTree.SubElement(root[1], "STREAM", name=str(index), sample_rate=str(rate))
    for index, part in enumerate(parts):
        probe = ElementTree.SubElement(root[1], "NP_PROBE", probe_part_number=part)
        for tag in ("ELECTRODE_XPOS", "ELECTRODE_YPOS"):
            ElementTree.SubElement(probe, tag, {f"CH{channel}": str(100 * index + channel) for channel in range(4)})
    (tmp_path / OEBIN_PATH).write_text(json.dumps(structure))
    ElementTree.ElementTree(root).write(tmp_path / "settings.xml")
    assert [dspk.read_info(tmp_path, "--stream", name)["positions"][0][0] // 100 for name in "01234"] == probe_indices
