//! The geometry of Neuropixels probes, from the `settings.xml` of an Open Ephys experiment.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use roxmltree::{Document, Node};

use super::stream::Stream;
use crate::{
    Channel, ParseResult, file,
    recording::{
        RecordingMetadata,
        neuropixels::{Generation, SHANK_PITCH, get_reference_channels},
    },
    require,
};

/// In Hz. The LFP band has 2500 Hz, and the AP band 30000 Hz.
const MIN_AP_SAMPLE_RATE: f64 = 10_000.0;

/// Sets the positions, shanks, delays and reference sites of the channels. On failure, `metadata` is unchanged.
pub(super) fn apply_geometry(
    structure_path: &Path, stream: &Stream, metadata: &mut RecordingMetadata,
) -> ParseResult<()> {
    let channels = &metadata.probe.channels;
    let text = file::read_text(&get_settings_path(structure_path), file::MAX_DOCUMENT_MIB)
        .map_err(|error| error.to_string())?;
    let document = Document::parse(&text).map_err(|error| format!("settings.xml is malformed: {error}"))?;
    let source = find_source(&document, stream)?;
    let [xs, ys, banks] = ["ELECTRODE_XPOS", "ELECTRODE_YPOS", "CHANNELS"].map(|tag| source.collect_by_channel(tag));
    require!(!xs.is_empty(), "settings.xml has no electrode positions");
    let (generation, reference_channels) =
        (Generation::from_part_number(source.get_part_number()), get_reference_channels(source.get_part_number()));
    let is_lfp = stream.sample_rate < MIN_AP_SAMPLE_RATE;
    let is_legacy = is_before_0_6(&document);

    // A Channel Map reorders and drops channels, and a Record Node drops them. Neither renames them.
    let names: Vec<_> = channels.iter().map(|channel| stream.channels[channel.column].channel_name.as_str()).collect();
    let numbers = names.iter().map(|name| parse_channel_number(name).ok_or(format!("channel {name} has no number")));
    let numbers = numbers.collect::<ParseResult<Vec<_>>>()?;
    let index_base = infer_index_base(&numbers, &xs, is_legacy, &list_saved_channels(&document, stream))?;

    let add_geometry = |((channel, name), number): ((&Channel, &&str), &usize)| {
        let readout = number - index_base;
        let excluded = reference_channels.contains(&readout);
        // Some versions omit the reference site. It has the x of channel − 4, and the y and shank of channel − 1.
        let get_entry = |values: &BTreeMap<usize, &'_ str>, distance: usize| {
            values
                .get(&readout)
                .or_else(|| excluded.then(|| values.get(&(readout - distance))).flatten())
                .map(|value| value.trim().to_owned())
        };
        let parse_coordinate = |values, distance| get_entry(values, distance)?.parse::<f64>().ok();
        let (Some(x), Some(y)) = (parse_coordinate(&xs, 4), parse_coordinate(&ys, 1)) else {
            return Err(format!("settings.xml has no position for channel {name}"));
        };
        let parse_bank_suffix = || get_entry(&banks, 1)?.split_once(':')?.1.parse().ok();
        let shank = source.shank.or_else(parse_bank_suffix).unwrap_or(0);
        // Versions before 0.6 added the shank pitch to y as well.
        let y = if is_legacy { y - SHANK_PITCH * f64::from(shank) } else { y };
        let delay = generation.map_or(0.0, |generation| generation.compute_delay(readout, is_lfp));
        Ok(Channel { position: Some([x, y, 0.0]), shank, delay, excluded, ..*channel })
    };
    metadata.probe.channels =
        channels.iter().zip(&names).zip(&numbers).map(add_geometry).collect::<ParseResult<_>>()?;
    metadata.has_delays = generation.is_some();
    Ok(())
}

/// The first experiment has `settings.xml`, and experiment N has `settings_N.xml`.
fn get_settings_path(structure_path: &Path) -> PathBuf {
    let experiment = structure_path.ancestors().nth(2).unwrap_or(structure_path);
    let name = experiment.file_name().unwrap_or_default().to_string_lossy();
    match name.strip_prefix("experiment").filter(|&number| number != "1") {
        Some(number) => experiment.with_file_name(format!("settings_{number}.xml")),
        None => experiment.with_file_name("settings.xml"),
    }
}

fn is_before_0_6(document: &Document) -> bool {
    let version = document.descendants().find(|node| node.has_tag_name("VERSION")).and_then(|node| node.text());
    version.is_some_and(|version| ["0.4", "0.5"].iter().any(|prefix| version.trim().starts_with(prefix)))
}

/// The number in a name such as AP7, LFP7 or CH7.
fn parse_channel_number(name: &str) -> Option<usize> {
    name.trim_start_matches(char::is_alphabetic).parse().ok()
}

/// Whether the numbers in the channels' names count from 0 or from 1, which differs between versions.
fn infer_index_base(
    numbers: &[usize], x_by_channel: &BTreeMap<usize, &str>, is_legacy: bool, saved: &[usize],
) -> ParseResult<usize> {
    let is_shifted_by =
        |index_base: usize| numbers.iter().copied().eq(saved.iter().take(numbers.len()).map(|i| i + index_base));
    if numbers.contains(&0) || is_shifted_by(0) {
        Ok(0)
    } else if is_legacy || is_shifted_by(1) || numbers.iter().max() > x_by_channel.keys().next_back() {
        Ok(1)
    } else {
        Err("it is unclear whether the names of the saved channels count from 0 or from 1".into())
    }
}

fn find_processor<'a>(document: &'a Document, id: Option<u64>) -> Option<Node<'a, 'a>> {
    let id = id?.to_string();
    let has_id = |node: &Node| node.attribute("nodeId").or(node.attribute("NodeId")) == Some(&id);
    document.descendants().find(|node| node.has_tag_name("PROCESSOR") && has_id(node))
}

/// The channels that the Record Node saved, or an empty list if it saved all.
fn list_saved_channels(document: &Document, stream: &Stream) -> Vec<usize> {
    let nodes = find_processor(document, stream.recorded_processor_id).into_iter().flat_map(|node| node.descendants());
    let mut matching = nodes.filter(|node| node.attribute("name") == stream.stream_name.as_deref());
    let flags = matching.find_map(|node| node.attribute("recording_state")).unwrap_or_default();
    flags.match_indices('1').map(|(channel, _)| channel).collect()
}

/// The source of one stream: a probe, or one shank of a Quad Base probe.
#[derive(Clone, Copy)]
struct Source<'a> {
    probe: Node<'a, 'a>,
    shank: Option<u32>,
}

impl<'a> Source<'a> {
    fn list_sources(probe: Node<'a, 'a>) -> Vec<Self> {
        let mut shanks: BTreeSet<_> = iterate_attributes(probe, "ELECTRODE_XPOS").map(|(_, shank, _)| shank).collect();
        shanks.extend(shanks.is_empty().then_some(None));
        shanks.into_iter().map(|shank| Self { probe, shank }).collect()
    }

    fn get_part_number(self) -> &'a str {
        self.probe.attribute("probe_part_number").unwrap_or_default()
    }

    fn collect_by_channel(self, tag: &'a str) -> BTreeMap<usize, &'a str> {
        let matching = iterate_attributes(self.probe, tag).filter(|&(_, shank, _)| shank == self.shank);
        matching.map(|(channel, _, value)| (channel, value)).collect()
    }
}

/// The channel, shank and value of each attribute of a probe's child `tag`. Names are `CH7`, or `CH7_2` with a shank.
fn iterate_attributes<'a>(probe: Node<'a, 'a>, tag: &'a str) -> impl Iterator<Item = (usize, Option<u32>, &'a str)> {
    let all_attributes = probe.children().filter(move |node| node.has_tag_name(tag)).flat_map(|node| node.attributes());
    all_attributes.filter_map(|attribute| {
        let mut parts = attribute.name().strip_prefix("CH")?.split('_');
        Some((parts.next()?.parse().ok()?, parts.next().map(str::parse).transpose().ok()?, attribute.value()))
    })
}

/// A processor lists its probes in the order of its streams, and a probe's LFP stream follows its AP stream.
fn find_source<'a>(document: &'a Document, stream: &Stream) -> ParseResult<Source<'a>> {
    let processor =
        find_processor(document, stream.source_processor_id).ok_or("settings.xml lacks the stream's source")?;
    let is_probe = |node: &Node| node.has_tag_name("NP_PROBE") && node.attribute("isEnabled") != Some("0");
    let sources: Vec<_> = processor.descendants().filter(is_probe).flat_map(Source::list_sources).collect();
    require!(!sources.is_empty(), "the stream is not from the Neuropix-PXI or OneBox plugin");
    let is_probe_stream =
        |node: &Node| node.has_tag_name("STREAM") && node.attribute("name").is_some_and(|name| !name.contains("ADC"));
    let streams: Vec<_> = processor.children().filter(is_probe_stream).collect();
    let source = match (&sources[..], &streams[..]) {
        ([source], []) => Some(source),
        (_, []) => stream.source_processor_sub_idx.and_then(|index| {
            let count_streams = |source: &Source| {
                if Generation::from_part_number(source.get_part_number()) == Some(Generation::Two) { 1 } else { 2 }
            };
            sources.iter().flat_map(|source| std::iter::repeat_n(source, count_streams(source))).nth(index)
        }),
        _ => {
            let count_probes = |streams: &[Node]| streams.iter().filter(|node| !is_lfp_stream(node)).count();
            let index = streams.iter().position(|node| node.attribute("name") == stream.stream_name.as_deref());
            let index = index.filter(|_| count_probes(&streams) == sources.len());
            index.and_then(|index| sources.get(count_probes(&streams[..=index]).checked_sub(1)?))
        }
    };
    source
        .copied()
        .ok_or(format!("it is unclear which of the {} probes in settings.xml produced this stream", sources.len()))
}

fn is_lfp_stream(stream: &Node) -> bool {
    let sample_rate = stream.attribute("sample_rate").and_then(|rate| rate.parse::<f64>().ok());
    sample_rate.is_some_and(|rate| rate < MIN_AP_SAMPLE_RATE)
        || stream.attribute("name").is_some_and(|name| name.ends_with("-LFP"))
}
