//! Checks that input without a header is consistent with the declared options.
//!
//! Each check fails only on positive evidence for other options. Input without such evidence,
//! such as white noise, a constant or a few rows, passes.

mod channel_order;
mod excerpt;
mod positions;
mod sample_type;
mod signatures;

use excerpt::Excerpt;
pub use positions::check_position_unit;
pub(super) use positions::check_probe_file;
pub(super) use signatures::check_format;

use super::RecordingMetadata;
use crate::{Result, WithPath};

/// Fails if the content of a flat file contradicts its declared header size, sample type, channel count or order.
pub(super) fn check_flat_file(metadata: &RecordingMetadata) -> Result<()> {
    let excerpt = Excerpt::read(metadata).with_path(&metadata.data_path)?;
    // Each check assumes that the previous ones have passed.
    signatures::check_text(&excerpt, metadata)?;
    sample_type::check_sample_type(&excerpt, metadata)?;
    channel_order::check_channel_order(&excerpt, metadata)
}
