//! Positions in a unit other than µm.

use std::path::Path;

use crate::{Channel, ErrorKind, ParseResult, Result, require};

/// In µm. The densest probes have a pitch of 6 µm, and channel maps of grid indices have a pitch of 1.
const MIN_PITCH: f64 = 0.9;
/// The number of sites whose nearest neighbour is searched for.
const MAX_PITCH_SAMPLE_COUNT: usize = 256;

/// Fails if `positions`, which are declared to be in µm, are so close together that they must be in mm or m.
///
/// A three-dimensional EEG or MEG montage in metres or on the unit sphere passes: it is whitened over
/// all channels or the K nearest, and neither depends on the unit.
pub fn check_position_unit(positions: &[[f64; 3]]) -> ParseResult<()> {
    let Some(pitch) = compute_pitch(positions) else { return Ok(()) };
    require!(
        pitch >= MIN_PITCH || is_head_montage(positions),
        "positions must be in µm, but neighbouring channels are {} apart: their unit is probably {}",
        pitch as f32,
        if pitch * 1e3 >= MIN_PITCH { "mm, or m for EEG" } else { "m" }
    );
    Ok(())
}

/// [`check_position_unit`] for the `channels` of the probe file at `path`.
pub(in crate::recording) fn check_probe_file(path: &Path, channels: &[Channel]) -> Result<()> {
    let positions: Vec<_> = channels.iter().filter_map(|channel| channel.position).collect();
    check_position_unit(&positions)
        .or_else(|reason| ErrorKind::new_implausible("position_unit", None).to_error(path, reason))
}

/// The median distance from a site to the nearest other position, unless all positions are equal.
fn compute_pitch(positions: &[[f64; 3]]) -> Option<f64> {
    let find_nearest = |site: &[f64; 3]| {
        let distances = positions.iter().map(|other| (0..3).map(|axis| (site[axis] - other[axis]).powi(2)).sum());
        distances.filter(|&squared: &f64| squared > 0.0).min_by(f64::total_cmp).map(f64::sqrt)
    };
    let step = positions.len().div_ceil(MAX_PITCH_SAMPLE_COUNT).max(1);
    let mut distances: Vec<_> = positions.iter().step_by(step).filter_map(find_nearest).collect();
    distances.sort_by(f64::total_cmp);
    distances.get(distances.len() / 2).copied()
}

/// Whether the bounding box has three comparable sides, and the size of a head in metres or of the unit sphere.
fn is_head_montage(positions: &[[f64; 3]]) -> bool {
    let mut extents = [0, 1, 2].map(|axis| {
        let coordinates = || positions.iter().map(|position| position[axis]);
        coordinates().fold(f64::MIN, f64::max) - coordinates().fold(f64::MAX, f64::min)
    });
    extents.sort_by(f64::total_cmp);
    let [min_extent, _, max_extent] = extents;
    (0.05..=2.0).contains(&max_extent) && min_extent >= max_extent / 5.0
}
