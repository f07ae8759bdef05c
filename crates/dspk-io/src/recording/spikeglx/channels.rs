//! The positions, gains and delays of the neural channels of a SpikeGLX stream.

use std::collections::{HashMap, HashSet};

use super::meta::{Meta, Table, parse_value};
use crate::{
    Channel, ParseResult,
    recording::{
        RecordingMetadata,
        neuropixels::{Generation, Grid, PHASE_3A, get_reference_channels},
    },
    require,
};

/// The nominal sample rate of the AP band of every Neuropixels probe, in Hz.
const AP_SAMPLE_RATE: f64 = 30_000.0;

pub(super) fn set_imec_channels(meta: &Meta, metadata: &mut RecordingMetadata) -> ParseResult<()> {
    let (stored_count, [ap_count, lf_count, sync_count]) =
        (metadata.stored_channel_count, meta.parse_counts("snsApLfSy")?);
    check_total_count("snsApLfSy", ap_count + lf_count + sync_count, stored_count)?;
    require!((ap_count > 0) != (lf_count > 0), "it has {ap_count} AP and {lf_count} LF channels, but needs one kind");
    let [acquired_ap_count, acquired_lf_count, _] = meta.parse_counts("acqApLfSy")?;
    let (has_lf_band, is_lf_band) = (acquired_lf_count > 0, acquired_lf_count > 0 && lf_count > 0);
    // LF channels are numbered after the AP channels, unless the LFP was derived from AP data offline.
    let readouts = parse_saved_channels(meta, stored_count)?.into_iter().map(|saved| saved % acquired_ap_count.max(1));
    let readouts: Vec<_> = readouts.take(ap_count + lf_count).collect();
    let (imro, mux) = (meta.parse_table("imroTbl")?, meta.parse_table("muxTbl")?.map_or(Vec::new(), |mux| mux.entries));
    let unit_gain_scale = compute_unit_gain_scale(meta, has_lf_band)?;
    let standby_readouts: HashSet<_> = meta.parse_channel_list("imStdby")?.into_iter().collect();

    let cycle_count = (mux.len() + usize::from(has_lf_band && !is_lf_band)) as f64;
    let mux_delays: HashMap<_, _> = (mux.iter().enumerate())
        .flat_map(|(cycle, group)| group.iter().map(move |&readout| (readout as usize, cycle as f64 / cycle_count)))
        .collect();
    let part_number = get_part_number(meta);
    let (generation, grid) = (Generation::from_part_number(part_number), Grid::from_part_number(part_number));
    let get_delay =
        |readout| mux_delays.get(&readout).copied().or_else(|| Some(generation?.compute_delay(readout, is_lf_band)));
    // LFP that was derived from AP data has the AP band's delays, relative to a longer sample period.
    let decimation = if is_lf_band { 1.0 } else { (AP_SAMPLE_RATE / metadata.sample_rate).round().max(1.0) };
    let to_channel = |(column, &readout): (usize, &usize)| {
        let gain = parse_gain(meta, imro.as_ref().filter(|_| has_lf_band), readout, is_lf_band)?;
        // Probes without an LF band have one fixed gain.
        let gain = gain.or((!has_lf_band).then_some(if is_np2_prototype(meta) { 80.0 } else { 100.0 }));
        Ok(Channel {
            column,
            excluded: standby_readouts.contains(&readout),
            microvolts_per_count: unit_gain_scale.zip(gain).map(|(scale, gain)| scale / gain),
            delay: get_delay(readout).unwrap_or(0.0) / decimation,
            ..Channel::default()
        })
    };
    metadata.has_delays = readouts.iter().all(|&readout| get_delay(readout).is_some());
    metadata.probe.channels = readouts.iter().enumerate().map(to_channel).collect::<ParseResult<_>>()?;

    let channels = &mut metadata.probe.channels;
    if apply_site_map(meta, channels, |column| readouts[column], acquired_ap_count, grid.as_ref())? {
        return Ok(());
    }
    for (channel, readout) in channels.iter_mut().zip(readouts) {
        channel.excluded |= get_reference_channels(part_number).contains(&readout);
        let electrode = imro.as_ref().and_then(|imro| find_electrode(imro, readout, acquired_ap_count, has_lf_band));
        if let (Some((shank, electrode)), Some(grid)) = (electrode, &grid) {
            let (row, column) = (electrode / grid.column_count, electrode % grid.column_count);
            channel.position = Some(grid.compute_position(shank, column as f64, row as f64));
            channel.shank = shank as u32;
        }
    }
    Ok(())
}

/// Only the MN channels are neural. There may be none.
pub(super) fn set_nidq_channels(meta: &Meta, metadata: &mut RecordingMetadata) -> ParseResult<()> {
    let counts @ [neural_count, ..] = meta.parse_counts::<4>("snsMnMaXaDw")?;
    check_total_count("snsMnMaXaDw", counts.iter().sum(), metadata.stored_channel_count)?;
    let channels = &mut metadata.probe.channels;
    channels.truncate(neural_count);
    if neural_count > 0 {
        let (max_volts, max_count) = (meta.parse_required::<f64>("niAiRangeMax")?, meta.parse_optional("niMaxInt")?);
        let scale = max_volts * 1e6 / max_count.unwrap_or(32768.0) / meta.parse_required::<f64>("niMNGain")?;
        channels.iter_mut().for_each(|channel| channel.microvolts_per_count = Some(scale));
        apply_site_map(meta, channels, |column| column, neural_count, None)?;
    }
    Ok(())
}

fn check_total_count(key: &str, total_count: usize, stored_count: usize) -> ParseResult<()> {
    require!(total_count == stored_count, "{key} lists {total_count} channels, but nSavedChans is {stored_count}");
    Ok(())
}

/// The index of the acquired channel in each stored column.
fn parse_saved_channels(meta: &Meta, stored_count: usize) -> ParseResult<Vec<usize>> {
    const KEY: &str = "snsSaveChanSubset";
    if meta.get_text(KEY).is_none_or(|text| text == "*" || text.eq_ignore_ascii_case("all")) {
        return Ok((0..stored_count).collect());
    }
    let saved_channels = meta.parse_channel_list(KEY)?;
    check_total_count(KEY, saved_channels.len(), stored_count).map(|()| saved_channels)
}

/// Phase 3A headers have no part number, and the geometry of a 1.0 probe.
fn get_part_number<'a>(meta: &Meta<'a>) -> &'a str {
    meta.get_text("imDatPrb_pn").unwrap_or(match meta.get_text("imDatPrb_type") {
        None if meta.get_text("imProbeOpt").is_some() => PHASE_3A,
        None | Some("0") => "NP1000",
        Some("21" | "24") => "NP2000",
        Some(_) => "",
    })
}

/// Whether it is a pre-commercial 2.0 probe, with 14 bits and a gain of 80.
fn is_np2_prototype(meta: &Meta) -> bool {
    matches!(meta.get_text("imDatPrb_type"), Some("21" | "24"))
}

/// Microvolts per count at a gain of 1. In older headers, the probe type implies the ADC's range.
fn compute_unit_gain_scale(meta: &Meta, has_lf_band: bool) -> ParseResult<Option<f64>> {
    let default_max_count = if has_lf_band { Some(512.0) } else { is_np2_prototype(meta).then_some(8192.0) };
    let max_volts: f64 = meta.parse_required("imAiRangeMax")?;
    Ok(meta.parse_optional("imMaxInt")?.or(default_max_count).map(|max_count| max_volts * 1e6 / max_count))
}

/// The gain of a `readout` channel in `imro`, or else that of channel 0.
fn parse_gain(meta: &Meta, imro: Option<&Table>, readout: usize, is_lf_band: bool) -> ParseResult<Option<f64>> {
    let field = 3 + usize::from(is_lf_band);
    let imro_gain = match imro {
        Some(table) if table.header.len() == 6 => Some(parse_value("imroTbl", table.header[field])?),
        _ => imro.and_then(|table| table.entries.get(readout)?.get(field).copied()),
    };
    Ok(imro_gain.or(meta.parse_optional(if is_lf_band { "imChan0lfGain" } else { "imChan0apGain" })?))
}

/// The shank, and the index of the electrode on it, that `imro` connects to a `readout` channel.
fn find_electrode(imro: &Table, readout: usize, channel_count: usize, has_lf_band: bool) -> Option<(f64, usize)> {
    let entry = imro.entries.get(readout).filter(|entry| entry.first() == Some(&(readout as f64)))?;
    match (has_lf_band, &entry[1..]) {
        // A 1.0 probe, whose entries lack the filter flag in Phase 3A.
        (true, &[bank, _, _, _] | &[bank, _, _, _, _]) => {
            Some((0.0, (bank * channel_count as f64 + entry[0]) as usize))
        }
        // A 2.0 probe with one shank, or with four.
        (false, &[_, _, electrode]) => Some((0.0, electrode as usize)),
        (false, &[shank, _, _, electrode]) => Some((shank, electrode as usize)),
        _ => None,
    }
}

/// Applies the header's `snsGeomMap` or `snsShankMap` to `channels`, and returns whether it has one.
fn apply_site_map(
    meta: &Meta, channels: &mut [Channel], get_readout: impl Fn(usize) -> usize, acquired_count: usize,
    grid: Option<&Grid>,
) -> ParseResult<bool> {
    let geometry = meta.parse_table("snsGeomMap")?;
    let shank_pitch =
        geometry.as_ref().map(|map| parse_value::<f64>("snsGeomMap", map.header.get(2).unwrap_or(&""))).transpose()?;
    // Older headers of the LF band have no map, or one without entries.
    let Some(map) = geometry.or(meta.parse_table("snsShankMap")?).filter(|map| !map.entries.is_empty()) else {
        return Ok(false);
    };
    let (site_count, channel_count) = (map.entries.len(), channels.len());
    let is_consistent = site_count == channel_count || site_count == acquired_count;
    require!(is_consistent, "its map has {site_count} sites, but there are {channel_count} neural channels");
    for channel in channels {
        let entry =
            map.entries.get(if site_count == channel_count { channel.column } else { get_readout(channel.column) });
        let Some(&[shank, x, y, used_flag]) = entry.map(Vec::as_slice) else {
            return Err(format!("its map has no complete entry for channel {}", channel.column));
        };
        channel.shank = shank as u32;
        channel.excluded |= used_flag == 0.0;
        // snsGeomMap has µm, and snsShankMap the column and the row.
        channel.position = match shank_pitch {
            Some(pitch) => Some([shank * pitch + x, y, 0.0]),
            None => grid.map(|grid| grid.compute_position(shank, x, y)),
        };
    }
    Ok(true)
}
