//! Kilosort's and probeinterface's JSON probes.

use serde::Deserialize;

use super::{kilosort::KilosortMap, labels::convert_labels, unit::UnitParser};
use crate::{Channel, ParseResult, require};

/// The keys of both formats: probeinterface has `probes`, and Kilosort the rest.
#[derive(Deserialize)]
#[serde(expecting = "a Kilosort or probeinterface probe")]
struct ProbeFile {
    probes: Option<Vec<ProbeEntry>>,
    #[serde(rename = "chanMap")]
    columns: Option<Vec<f64>>,
    xc: Option<Vec<f64>>,
    yc: Option<Vec<f64>>,
    kcoords: Option<Vec<f64>>,
}

#[derive(Deserialize)]
struct ProbeEntry {
    #[serde(default)]
    si_units: String,
    contact_positions: Vec<Vec<f64>>,
    /// −1 marks a contact that is not recorded.
    device_channel_indices: Option<Vec<i64>>,
    shank_ids: Option<Vec<Label>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a shank is not a name or a number")]
enum Label {
    Name(String),
    Number(f64),
}

impl Label {
    fn to_text(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Number(number) => number.to_string(),
        }
    }
}

pub(super) fn parse_channels(text: &str, parse_unit: UnitParser) -> ParseResult<Vec<Channel>> {
    let file = serde_json::from_str(text).map_err(|error| format!("it is not JSON that describes a probe: {error}"))?;
    match file {
        ProbeFile { probes: Some(probes), .. } => convert_probe_group(&probes, parse_unit),
        ProbeFile { columns: Some(columns), xc: Some(x), yc: Some(y), kcoords: shanks, .. } => {
            KilosortMap { columns, index_base: 0.0, x, y, shanks, connected: None }.into_channels()
        }
        _ => Err("it has neither Kilosort's chanMap, xc and yc nor probeinterface's probes".into()),
    }
}

fn convert_probe_group(probes: &[ProbeEntry], parse_unit: UnitParser) -> ParseResult<Vec<Channel>> {
    let wired_count = probes.iter().filter(|probe| probe.device_channel_indices.is_some()).count();
    require!(wired_count == 0 || wired_count == probes.len(), "only some of its probes have device_channel_indices");
    let (mut channels, mut labels) = (Vec::new(), Vec::new());
    for (probe_index, probe) in probes.iter().enumerate() {
        let (count, unit) = (probe.contact_positions.len(), parse_unit(&probe.si_units)?);
        let lengths = [probe.device_channel_indices.as_ref().map(Vec::len), probe.shank_ids.as_ref().map(Vec::len)];
        require!(
            lengths.into_iter().flatten().all(|length| length == count),
            "the lists of probe {probe_index} differ in length"
        );
        for (contact, position) in probe.contact_positions.iter().enumerate() {
            require!(matches!(position.len(), 2 | 3), "contact {contact} has {} coordinates", position.len());
            let device_channel =
                probe.device_channel_indices.as_ref().map_or(channels.len() as i64, |indices| indices[contact]);
            let Ok(column) = usize::try_from(device_channel) else { continue };
            let position = Some([0, 1, 2].map(|axis| position.get(axis).map_or(0.0, |x| x * unit)));
            channels.push(Channel { column, position, ..Channel::default() });
            let shank = probe.shank_ids.as_ref().map_or("0".into(), |ids| ids[contact].to_text());
            labels.push(if probes.len() > 1 { format!("{probe_index}/{shank}") } else { shank });
        }
    }
    channels.iter_mut().zip(convert_labels(&labels)).for_each(|(channel, shank)| channel.shank = shank);
    channels.sort_by_key(|channel| channel.column);
    Ok(channels)
}
