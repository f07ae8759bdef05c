//! Queries on the statistics of screening windows.

use crate::signal::windows::Window;

/// Whether `channel` has enough valid samples in `window` for a meaningful variance.
pub(super) fn is_usable(window: &Window, channel: usize) -> bool {
    !window.is_flat(channel) && 4.0 * window.channels[channel].valid_count >= window.get_len() as f32
}

/// The minimum and the maximum raw sample of `channel`.
pub(super) fn find_extremes(windows: &[Window], channel: usize) -> [f32; 2] {
    let stats = windows.iter().map(|window| &window.channels[channel]);
    stats.fold([f32::INFINITY, f32::NEG_INFINITY], |[min, max], stats| {
        [min.min(stats.min_value), max.max(stats.max_value)]
    })
}
