use dspk_core::{Error, Result, checks::check_non_negative};

use crate::{Channel, Probe, neighbours::NeighbourQuery};

/// For each channel, those on its shank within `radius` µm, itself included, in ascending order. Without a radius
/// that is only itself. An excluded channel has an empty list, and is in no other.
pub(super) fn list_neighbours(probe: &Probe, radius: Option<f64>) -> Result<Vec<Vec<u32>>> {
    crate::check_probe(probe, usize::MAX)?;
    check_non_negative("the radius", radius.unwrap_or(0.0))?;
    if radius.is_some() && !probe.has_geometry() {
        return Err(Error::MissingPositions { operation: "a radius" });
    }
    let build_list = |(index, centre): (u32, &Channel)| match radius {
        _ if centre.excluded => Vec::new(),
        None => vec![index],
        Some(radius) => {
            let is_candidate = |other: &Channel| !other.excluded && other.shank == centre.shank;
            let mut list =
                NeighbourQuery::from_radius(radius).find_neighbours(&probe.channels, index as usize, is_candidate);
            list.sort_unstable();
            list.into_iter().map(|other| other as u32).collect()
        }
    };
    Ok((0..).zip(&probe.channels).map(build_list).collect())
}
