//! The channels of a recording and their properties.

use serde::{Deserialize, Serialize};

/// One channel of a probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    /// Its index in each row of the recording, counted from 0.
    pub column: usize,
    /// In µm. The third coordinate of a planar probe is 0.
    pub position: Option<[f64; 3]>,
    /// By default, no reference or neighbourhood spans different shanks.
    pub shank: u32,
    /// Channels of different kinds, such as EEG and MEG, are never compared for noise or referenced to each other.
    pub kind: u32,
    /// An excluded channel, such as a reference site, is not used by any operation, and its output is zero.
    pub excluded: bool,
    /// The sampling delay, as a fraction of the sample period.
    pub delay: f64,
    /// The gain. Operations use it only to detect a recording that a whitener was not fitted to.
    pub microvolts_per_count: Option<f64>,
}

/// The channels to process. Results have one channel for each, in this order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// Either all have a position or none has.
    pub channels: Vec<Channel>,
}

impl Probe {
    /// The first `channel_count` channels of a recording, with no geometry.
    pub fn from_channel_count(channel_count: usize) -> Self {
        Self { channels: (0..channel_count).map(|column| Channel { column, ..Channel::default() }).collect() }
    }

    /// The first channels of a recording, at `positions` in µm, on one shank.
    pub fn from_positions(positions: &[[f64; 2]]) -> Self {
        let to_channel = |(column, &[x, y]): (usize, &[f64; 2])| Channel {
            column,
            position: Some([x, y, 0.0]),
            ..Channel::default()
        };
        Self { channels: positions.iter().enumerate().map(to_channel).collect() }
    }

    /// Whether the channels have positions.
    pub fn has_geometry(&self) -> bool {
        self.channels.iter().any(|channel| channel.position.is_some())
    }
}
