use dspk_core::{
    Buffer, Device, Error, LaunchGeometry, Result,
    checks::{check_index, check_parameter, check_range},
};
use dspk_kernels::signal::{local::*, reference::MAX_MEDIAN_PASS_COUNT};

use super::{
    Centre, ChannelMatrix,
    block::{create_block, get_row_count, to_shape_arg},
};
use crate::{Channel, Probe, eigen::MAX_MATRIX_ORDER, launch::launch, neighbours::NeighbourQuery, tuning::signal::*};

/// The neighbourhood of each channel in a [`LocalReference`]. The default is SpikeInterface's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Annulus {
    /// The exclusive inner radius in µm, which keeps a spike out of its channel's reference. 30 by default.
    pub inner: f64,
    /// The inclusive outer radius in µm. 55 by default.
    pub outer: f64,
    /// The minimum neighbour count, made up from the nearest channels beyond `outer`. 5 by default.
    pub fewest: usize,
}

impl Default for Annulus {
    fn default() -> Self {
        Self { inner: 30.0, outer: 55.0, fewest: 5 }
    }
}

impl Annulus {
    /// Each channel's neighbours on the same shank and of the same kind, ordered by distance and then by index. An
    /// excluded channel has an empty list, and is in no list.
    pub fn find_neighbours(&self, probe: &Probe) -> Result<Vec<Vec<usize>>> {
        let Self { inner, outer, fewest: min_count } = *self;
        let radii = format_args!("{inner} and {outer} µm");
        check_parameter(inner >= 0.0 && inner < outer, "the annulus radii", radii, "such that 0 ≤ inner < outer")?;
        crate::check_probe(probe, usize::MAX)?;
        if !probe.has_geometry() {
            return Err(Error::MissingPositions { operation: "a local reference" });
        }
        let query = NeighbourQuery { inner_radius: inner, outer_radius: outer, min_count, max_count: usize::MAX };
        let find_neighbours = |(index, centre): (usize, &Channel)| {
            query.find_neighbours(&probe.channels, index, |other| {
                !centre.excluded && !other.excluded && (other.shank, other.kind) == (centre.shank, centre.kind)
            })
        };
        Ok(probe.channels.iter().enumerate().map(find_neighbours).collect())
    }
}

/// Subtracts from each channel the mean or median of its neighbours. A channel without neighbours is unchanged.
pub struct LocalReference(Method);

enum Method {
    Mean(Box<ChannelMatrix>),
    Median(Box<LocalMedian>),
}

/// Neighbour lists in the format of [`subtract_local_median`].
struct LocalMedian {
    centre: Centre,
    list_len: usize,
    neighbours: Buffer<u32>,
    counts: Buffer<u32>,
}

impl LocalReference {
    /// For blocks with the channels of `probe`. The output of an excluded channel is zero.
    pub fn new(device: &Device, centre: Centre, probe: &Probe, annulus: &Annulus) -> Result<Self> {
        let is_excluded: Vec<_> = probe.channels.iter().map(|channel| channel.excluded).collect();
        Self::from_valid_lists(device, centre, &annulus.find_neighbours(probe)?, &is_excluded)
    }

    /// From a list of distinct neighbours for each channel.
    pub fn from_neighbours(device: &Device, centre: Centre, neighbours: &[Vec<usize>]) -> Result<Self> {
        let channel_count = neighbours.len();
        check_range("the channel count of a local reference", channel_count, 1, MAX_MATRIX_ORDER)?;
        for (channel, list) in neighbours.iter().enumerate() {
            let mut is_listed = vec![false; channel_count];
            for &index in list {
                check_index(format_args!("a neighbour of channel {channel}"), index, channel_count)?;
                if std::mem::replace(&mut is_listed[index], true) {
                    return Err(Error::DuplicateIndex { name: format!("channel {channel}'s neighbour list"), index });
                }
            }
        }
        Self::from_valid_lists(device, centre, neighbours, &vec![false; channel_count])
    }

    fn from_valid_lists(device: &Device, centre: Centre, lists: &[Vec<usize>], is_excluded: &[bool]) -> Result<Self> {
        if centre != Centre::Mean {
            return Ok(Self(Method::Median(Box::new(LocalMedian::new(device, centre, lists, is_excluded)?))));
        }
        let mut matrix = vec![0.0; lists.len() * lists.len()];
        for (channel, (row, list)) in matrix.chunks_mut(lists.len()).zip(lists).enumerate() {
            row[channel] = if is_excluded[channel] { 0.0 } else { 1.0 };
            list.iter().for_each(|&other| row[other] -= 1.0 / list.len() as f32);
        }
        Ok(Self(Method::Mean(Box::new(ChannelMatrix::new(device, &matrix, lists.len())?))))
    }

    /// References a block.
    pub fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        match &self.0 {
            Method::Mean(matrix) => matrix.apply(block),
            Method::Median(median) => median.apply(block),
        }
    }
}

impl LocalMedian {
    fn new(device: &Device, centre: Centre, lists: &[Vec<usize>], is_excluded: &[bool]) -> Result<Self> {
        let max_len = lists.iter().map(Vec::len).max().unwrap_or(0).max(1);
        // Rounded up by at most a quarter, so that similar probes share a compiled kernel.
        let list_len = max_len.next_multiple_of((max_len.next_power_of_two() / 8).max(2));
        device.check_loop_iterations(MAX_MEDIAN_PASS_COUNT * list_len)?;
        let (mut neighbours, mut counts) = (vec![HIGH_PADDING; list_len * lists.len()], Vec::new());
        for (channel, list) in lists.iter().enumerate() {
            let low_count = if list_len <= MAX_NETWORK_LEN { (list_len - list.len()) / 2 } else { 0 };
            let entries = list.iter().map(|&other| other as u32).chain(std::iter::repeat_n(LOW_PADDING, low_count));
            entries.enumerate().for_each(|(slot, entry)| neighbours[slot * lists.len() + channel] = entry);
            counts.push(if is_excluded[channel] { EXCLUDED } else { list.len() as u32 });
        }
        let (neighbours, counts) = (device.upload_vector(&neighbours)?, device.upload_vector(&counts)?);
        Ok(Self { centre, list_len, neighbours, counts })
    }

    fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        let (device, channel_count) = (self.counts.device(), self.counts.len());
        let row_count = get_row_count(block, device, channel_count)?;
        create_block(device, [row_count, channel_count], |output| {
            let max_width = if self.list_len <= MAX_NETWORK_LEN { LOCAL_MEDIAN_MAX_VECTOR_WIDTH } else { 1 };
            let width = device.capabilities().get_vector_width(size_of::<f32>()).min(max_width);
            let item_count = row_count.div_ceil(width) * channel_count;
            let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), item_count);
            // In bounds: every neighbour is a channel or padding, and the kernel clamps its rows.
            launch!(
                device,
                geometry,
                subtract_local_median(
                    width,
                    block.as_arg(),
                    self.neighbours.as_arg(),
                    self.counts.as_arg(),
                    output.as_arg(),
                    to_shape_arg(block),
                    self.centre,
                    self.list_len,
                    geometry.mapping,
                )
            );
            Ok(())
        })
    }
}
