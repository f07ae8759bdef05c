//! Validation of probes.

use std::collections::HashSet;

use dspk_core::{
    Error, Result,
    checks::{check_finite, check_limit, check_parameter},
};
pub use dspk_io::{Channel, Probe};

use crate::eigen::MAX_MATRIX_ORDER;

/// Fails unless `probe` has at most [`MAX_MATRIX_ORDER`] channels, with distinct columns below
/// `stored_channel_count`, and with finite positions on all channels or on none.
pub fn check_probe(probe: &Probe, stored_channel_count: usize) -> Result<()> {
    check_limit("channel count", probe.channels.len(), MAX_MATRIX_ORDER)?;
    check_channels(probe, stored_channel_count)
}

/// [`check_probe`] without the limit on the channel count.
pub(crate) fn check_channels(probe: &Probe, stored_channel_count: usize) -> Result<()> {
    check_parameter(!probe.channels.is_empty(), "the probe", "no channels", "non-empty")?;
    let (mut columns, has_geometry) = (HashSet::new(), probe.has_geometry());
    for (index, &Channel { column, position, .. }) in probe.channels.iter().enumerate() {
        if column >= stored_channel_count {
            let expected =
                format!("stored channels, counted from 0 (the recording has {stored_channel_count} channels)");
            return Err(Error::new_mismatch("the probe", expected, format_args!("channel {column}")));
        }
        if !columns.insert(column) {
            return Err(Error::DuplicateIndex { name: "the probe's channel map".into(), index: column });
        }
        let name = format_args!("the position of channel {index}");
        check_parameter(position.is_some() == has_geometry, name, "none", "set, as on other channels")?;
        check_finite(name, position.into_iter().flatten())?;
    }
    Ok(())
}
