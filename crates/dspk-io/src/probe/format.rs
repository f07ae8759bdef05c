//! Selects the format of a probe file.

use std::path::Path;

use ndarray::{ArrayD, ArrayViewD};

use super::{PositionUnit, json, matlab, table, unit::UnitParser};
use crate::{Channel, ErrorKind, ParseResult, Probe, Result, WithPath, file, npy};

/// Reads a Kilosort `.mat` or `.json`, a probeinterface `.json`, a `.npy` of positions, or a table.
/// `unit` replaces the unit that the file states or implies.
pub fn read_probe(path: &Path, unit: Option<PositionUnit>) -> Result<Probe> {
    let parse_unit: UnitParser =
        if unit.is_some() { |_| Ok(1.0) } else { |name| name.parse().map(PositionUnit::to_micrometres) };
    let channels = match file::get_extension(path).as_str() {
        "mat" => matlab::parse_channels(&file::read_bytes(path, file::MAX_DOCUMENT_MIB)?),
        "json" => json::parse_channels(&file::read_text(path, file::MAX_DOCUMENT_MIB)?, parse_unit),
        "npy" => convert_array(&npy::read_f64(path)?),
        "prb" => {
            let reason = "a .prb file is Python code, which dspk does not run: \
                          convert it with probeinterface's write_probeinterface";
            return ErrorKind::UnsupportedFormat.to_error(path, reason);
        }
        _ => table::parse_channels(&file::read_text(path, file::MAX_TABLE_MIB)?, parse_unit),
    };
    let (mut channels, scale) = (channels.with_path(path)?, unit.map_or(1.0, PositionUnit::to_micrometres));
    channels.iter_mut().flat_map(|channel| channel.position.iter_mut().flatten()).for_each(|x| *x *= scale);
    match channels.iter().find(|channel| channel.position.into_iter().flatten().any(|x| !x.is_finite())) {
        Some(channel) => Err(format!("the position of channel {} is not finite", channel.column)).with_path(path),
        None if channels.is_empty() => Err("it lists no channels").with_path(path),
        None => Ok(Probe { channels }),
    }
}

fn convert_array(array: &ArrayD<f64>) -> ParseResult<Vec<Channel>> {
    let positions = match array.shape() {
        [_, 2 | 3] => array.view(),
        [2 | 3, _] => array.t(),
        shape => return Err(format!("expected positions of shape (channels, 2) or (channels, 3), got {shape:?}")),
    };
    let to_channel = |(column, row): (usize, ArrayViewD<f64>)| Channel {
        column,
        position: Some([0, 1, 2].map(|axis| row.get(axis).copied().unwrap_or(0.0))),
        ..Channel::default()
    };
    Ok(positions.outer_iter().enumerate().map(to_channel).collect())
}
