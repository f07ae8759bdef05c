//! Extracting the samples around each event, on its neighbouring channels.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::indexing::get_item_index;

/// The channel index of a padding waveform.
pub const NO_CHANNEL: u32 = u32::MAX;

#[derive(CubeLaunch, CubeType)]
pub struct WaveformLayout {
    pub row_count: usize,
    pub channel_count: usize,
    pub event_count: usize,
    pub neighbour_count: usize,
    pub waveform_len: usize,
    /// The index of the peak in a waveform.
    pub peak_offset: usize,
}

/// Fills `waveforms` and their `channel_indices`. `peaks` lists the events' rows and then their channels,
/// `neighbours` has shape (channels, neighbours), and N divides `waveform_len`.
///
/// Consecutive units read neighbouring channels, to coalesce. A CPU core copies a waveform, and a GPU unit one vector.
#[cube(launch, launch_unchecked)]
pub fn extract_waveforms<N: Size>(
    block: &[f32], peaks: &[u32], neighbours: &[u32], waveforms: &mut [Vector<f32, N>], channel_indices: &mut [u32],
    layout: &WaveformLayout, #[comptime] mapping: WorkMapping,
) {
    let pitch = layout.waveform_len / N::value();
    let part_count = if comptime![mapping.is_contiguous] { 1usize.runtime() } else { pitch };
    let neighbour = get_item_index(mapping) % layout.neighbour_count;
    let part = get_item_index(mapping) / layout.neighbour_count % part_count;
    let event = get_item_index(mapping) / layout.neighbour_count / part_count;
    if event < layout.event_count {
        let channel = neighbours[peaks[layout.event_count + event] as usize * layout.neighbour_count + neighbour];
        if part == 0 {
            channel_indices[event * layout.neighbour_count + neighbour] = channel;
        }
        // A negative row wraps to beyond `row_count`.
        let start = peaks[event] as usize - layout.peak_offset;
        for vector in range_stepped(part, pitch, part_count) {
            let row = start + vector * N::value();
            let mut values = Vector::<f32, N>::new(0.0f32);
            if channel != NO_CHANNEL {
                #[unroll]
                for i in 0..N::value() {
                    let value = block[min(row + i, layout.row_count - 1) * layout.channel_count + channel as usize];
                    values.insert(i, select(row + i < layout.row_count, value, 0.0f32));
                }
            }
            waveforms[(event * layout.neighbour_count + neighbour) * pitch + vector] = values;
        }
    }
}
