"""Writers of synthetic recordings in the SpikeGLX and Open Ephys formats."""

import json
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np

OEBIN_PATH = "experiment1/recording1/structure.oebin"


def append_sync_channel(samples):
    return np.column_stack([samples, np.arange(len(samples)) // 100 % 2 * 64]).astype("<i2")


def format_table(header, entries):
    return "".join(f"({group})" for group in [header, *entries])


def format_imro_table(gain=500):
    return format_table("0,384", (f"{channel} 0 0 {gain} 250 1" for channel in range(384)))


def format_shank_map(rows):
    return format_table("1,2,480", (f"0:{channel % 2}:{row}:1" for channel, row in enumerate(rows)))


def write_spikeglx(path, samples, **overrides):
    """The first channels of a Neuropixels 1.0 probe, and a sync word. An override of None removes its key."""
    path.parent.mkdir(exist_ok=True)
    append_sync_channel(samples).tofile(path)
    channel_count = samples.shape[1]
    header = {
        "typeThis": "imec",
        "imSampRate": 30000,
        "imAiRangeMax": 0.6,
        "imMaxInt": 512,
        "imDatPrb_type": 0,
        "imDatPrb_pn": "PRB_1_4_0480_1",
        "acqApLfSy": "384,384,1",
        "snsApLfSy": f"{channel_count},0,1",
        "nSavedChans": channel_count + 1,
        "snsSaveChanSubset": f"0:{channel_count - 1},768",
        "fileSizeBytes": path.stat().st_size,
        "imroTbl": format_imro_table(),
        "snsShankMap": format_shank_map(np.arange(channel_count) // 2),
    } | overrides
    prefixes = {key: "~" if key.endswith(("Tbl", "Map")) else "" for key, value in header.items() if value is not None}
    path.with_suffix(".meta").write_text("".join(f"{prefix}{key}={header[key]}\n" for key, prefix in prefixes.items()))
    return path


def write_open_ephys(directory, streams, names=None):
    """Streams from processor 100 to Record Node 101, each with a sync channel. Returns the file of each."""
    recording, files, entries = (directory / OEBIN_PATH).parent, [], []
    for stream, samples in streams.items():
        files.append(recording / "continuous" / stream / "continuous.dat")
        files[-1].parent.mkdir(parents=True)
        append_sync_channel(samples).tofile(files[-1])
        np.save(files[-1].with_name("sample_numbers.npy"), np.arange(len(samples)))
        labels = [*(names or (f"CH{channel + 1}" for channel in range(samples.shape[1]))), "CH_SYNC"]
        entries.append(
            {
                "folder_name": f"{stream}/",
                "stream_name": stream,
                "source_processor_id": 100,
                "recorded_processor_id": 101,
                "sample_rate": 30000,
                "num_channels": len(labels),
                "channels": [{"channel_name": label, "bit_volts": 0.195} for label in labels],
            }
        )
    (directory / OEBIN_PATH).write_text(json.dumps({"continuous": entries}))
    return files


def write_open_ephys_settings(
    directory, streams, part_number, sites, version="0.6.7", order=None, recording_state="ALL"
):
    """One probe, whose `sites` map names such as CH0 to a bank, an x and a y. `order` adds a Channel Map."""
    root = Element("SETTINGS")
    SubElement(SubElement(root, "INFO"), "VERSION").text = version
    chain = SubElement(root, "SIGNALCHAIN")

    def add_processor(name, node_id):
        node = SubElement(chain, "PROCESSOR", name=name, nodeId=str(node_id), libraryVersion="0.6.0")
        node.extend(Element("STREAM", name=stream) for stream in streams)
        return node

    editor = SubElement(add_processor("Neuropix-PXI", 100), "EDITOR")
    parent = editor if version < "1" else SubElement(editor, "CUSTOM_PARAMETERS")
    probe = SubElement(parent, "NP_PROBE", probe_part_number=part_number, probe_serial_number="7")
    for field, tag in enumerate(["CHANNELS", "ELECTRODE_XPOS", "ELECTRODE_YPOS"]):
        SubElement(probe, tag, {name: str(site[field]) for name, site in sites.items()})
    if order is not None:
        mapped = SubElement(SubElement(add_processor("Channel Map", 102), "CUSTOM_PARAMETERS"), "STREAM")
        mapped.extend(Element("CH", index=str(index), enabled="1") for index in order)
    recorded = SubElement(add_processor("Record Node", 101), "CUSTOM_PARAMETERS")
    recorded.extend(Element("STREAM", name=stream, recording_state=recording_state) for stream in streams)
    ElementTree(root).write(directory / "settings.xml")
    return directory / "settings.xml"
