//! Which channels are referenced together, and which are whitened together.
//!
//! All indices refer to the list of live channels.

use std::collections::HashMap;

use rayon::prelude::*;

use super::{Neighbourhood, Preset, Referencing, conditioning::Conditioning};
use crate::{Channel, neighbours::NeighbourQuery, signal::Centre, tuning::pipeline::MIN_NEIGHBOUR_LISTS_PER_TASK};

/// On fewer channels, a spike spans enough of them to shift the median, and would be subtracted.
const MIN_MEDIAN_CHANNEL_COUNT: usize = 32;

/// The centre to subtract and each channel's group, or `None` if no channel is referenced.
pub(super) fn select_reference_groups(
    live: &[Channel], referencing: Referencing, preset: Preset,
) -> Option<(Centre, Vec<Option<usize>>)> {
    let centre = match (referencing, preset) {
        (Referencing::None, _) => return None,
        (Referencing::Mean, _) => Centre::Mean,
        (_, Preset::Kilosort4) => Centre::LowerMedian,
        _ => Centre::Median,
    };
    let is_standard = preset == Preset::Standard;
    let min_group_len = if is_standard && referencing == Referencing::Auto { MIN_MEDIAN_CHANNEL_COUNT } else { 2 };
    let get_label = |channel: &Channel| is_standard.then_some((channel.shank, channel.kind));
    let mut members = HashMap::<_, Vec<usize>>::new();
    for (index, channel) in live.iter().enumerate() {
        members.entry(get_label(channel)).or_default().push(index);
    }
    let find_group = |channel| {
        Some(&members[&get_label(channel)]).filter(|group| group.len() >= min_group_len).map(|group| group[0])
    };
    let groups: Vec<_> = live.iter().map(find_group).collect();
    groups.iter().any(Option::is_some).then_some((centre, groups))
}

/// Each live channel's gain relative to the first of its reference group, or an empty list if all are equal or unknown.
pub(super) fn compute_reference_gains(live: &[Channel], groups: &[Option<usize>]) -> Vec<f32> {
    let compute_gain = |(channel, group): (&Channel, &Option<usize>)| match *group {
        Some(first) => Some((channel.microvolts_per_count? / live[first].microvolts_per_count?) as f32),
        None => Some(1.0),
    };
    let gains: Option<Vec<_>> = live.iter().zip(groups).map(compute_gain).collect();
    gains.filter(|gains| gains.iter().any(|&gain| gain != 1.0)).unwrap_or_default()
}

/// Each live channel's neighbours, or `None` where each shank or the entire probe is whitened jointly.
pub(super) fn compute_neighbour_lists(
    conditioning: &Conditioning, neighbourhood: &Neighbourhood,
) -> Option<Vec<Vec<usize>>> {
    let (live, probe_indices, preset) = (&conditioning.list_live_channels(), &conditioning.live, conditioning.preset);
    let run_query = |centre: usize, query: NeighbourQuery| {
        query.find_neighbours(live, centre, |other| preset != Preset::Standard || other.shank == live[centre].shank)
    };
    let find_neighbours = |centre: usize| match neighbourhood {
        Neighbourhood::Nearest(count) => Some(run_query(centre, NeighbourQuery::from_count(*count))),
        Neighbourhood::Radius(radius) => Some(run_query(centre, NeighbourQuery::from_radius(*radius))),
        Neighbourhood::Lists(lists) => Some(
            lists[probe_indices[centre]].iter().filter_map(|other| probe_indices.binary_search(other).ok()).collect(),
        ),
        Neighbourhood::Auto | Neighbourhood::Shank | Neighbourhood::Global => None,
    };
    (0..live.len()).into_par_iter().with_min_len(MIN_NEIGHBOUR_LISTS_PER_TASK).map(find_neighbours).collect()
}
