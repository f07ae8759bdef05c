//! Neighbour search among the channels of a probe.

use crate::probe::Channel;

/// Selects channels by their distance from a centre, in µm.
#[derive(Clone, Copy)]
pub(crate) struct NeighbourQuery {
    /// Neighbours are strictly further than this.
    pub inner_radius: f64,
    /// Neighbours are at most this far, unless fewer than `min_count` are.
    pub outer_radius: f64,
    pub min_count: usize,
    pub max_count: usize,
}

impl NeighbourQuery {
    /// All channels within `radius`, the centre included.
    pub fn from_radius(radius: f64) -> Self {
        Self { inner_radius: f64::NEG_INFINITY, outer_radius: radius, min_count: 0, max_count: usize::MAX }
    }

    /// The `count` nearest channels, the centre included.
    pub fn from_count(count: usize) -> Self {
        Self { max_count: count, ..Self::from_radius(f64::INFINITY) }
    }

    /// The indices of the neighbours of `channels[centre]` that satisfy `is_candidate`, nearest first. Ties go to
    /// the centre, and then to the lower index.
    pub fn find_neighbours(
        self, channels: &[Channel], centre: usize, is_candidate: impl Fn(&Channel) -> bool,
    ) -> Vec<usize> {
        let origin = channels[centre].position.unwrap_or_default();
        let mut within_count = 0;
        let mut keys = Vec::new();
        for (index, channel) in channels.iter().enumerate().filter(|(_, channel)| is_candidate(channel)) {
            let position = channel.position.unwrap_or_default();
            let squared: f64 = (0..3).map(|axis| (position[axis] - origin[axis]).powi(2)).sum();
            let is_within = squared.sqrt() <= self.outer_radius;
            if squared.sqrt() > self.inner_radius && (is_within || self.min_count > 0) {
                within_count += usize::from(is_within);
                // Non-negative floats have the same order as their bits.
                keys.push((squared.to_bits(), index != centre, index));
            }
        }
        let count = within_count.max(self.min_count).min(self.max_count);
        if count < keys.len() {
            keys.select_nth_unstable(count);
            keys.truncate(count);
        }
        keys.sort_unstable();
        keys.into_iter().map(|(.., index)| index).collect()
    }
}
