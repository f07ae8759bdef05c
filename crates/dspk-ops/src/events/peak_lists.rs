//! Lists of peaks, on the host and on the device.

use dspk_core::{
    Buffer, Device, Result,
    checks::{check_index, check_length},
};
use dspk_kernels::events::peaks::PEAK_LIST_COUNT;

use crate::signal::get_block_shape;

/// Events in order of time, and then of channel. The three lists have equal lengths.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Peaks {
    /// Sample indices, from 0.
    pub samples: Vec<u64>,
    /// Indices into the probe's channels.
    pub channels: Vec<u32>,
    /// The sample's value, with its sign.
    pub amplitudes: Vec<f32>,
}

impl Peaks {
    pub(super) fn append(&mut self, other: Self) {
        self.samples.extend(other.samples);
        self.channels.extend(other.channels);
        self.amplitudes.extend(other.amplitudes);
    }

    /// The number of events.
    pub fn len(&self) -> usize {
        self.samples.len()
    }

    /// Whether there are no events.
    pub fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    /// Fails unless every peak is within `sample_count` samples and `channel_count` channels.
    pub(super) fn check_bounds(&self, sample_count: u64, channel_count: usize) -> Result<()> {
        check_length("peak channels, one per peak sample", self.len(), self.channels.len())?;
        for (event, (&sample, &channel)) in self.samples.iter().zip(&self.channels).enumerate() {
            check_index(format_args!("the sample of peak {event}"), sample as usize, sample_count as usize)?;
            check_index(format_args!("the channel of peak {event}"), channel as usize, channel_count)?;
        }
        Ok(())
    }
}

/// The peaks of one block, on its device.
#[derive(Clone, Debug)]
pub struct BlockPeaks {
    /// Their rows, their channels and the bits of their amplitudes. Kernels index by them, so they stay private.
    pub(super) lists: Buffer<u32>,
    pub(super) block_shape: [usize; 2],
}

impl BlockPeaks {
    /// Uploads `peaks`, which may be in any order, for a (samples, channels) block. Missing amplitudes are 0.
    pub fn new(block: &Buffer<f32>, peaks: &Peaks) -> Result<Self> {
        let block_shape = get_block_shape(block, block.device())?;
        peaks.check_bounds(block_shape[0] as u64, block_shape[1])?;
        let count = peaks.len();
        let lists = Buffer::from_fill_fn(block.device(), &[PEAK_LIST_COUNT, count], |lists| {
            for event in 0..count {
                lists[event] = peaks.samples[event] as u32;
                lists[count + event] = peaks.channels[event];
                lists[2 * count + event] = peaks.amplitudes.get(event).map_or(0, |amplitude| amplitude.to_bits());
            }
            Ok(())
        })?;
        Ok(Self { lists, block_shape })
    }

    /// Uninitialised lists for `count` peaks.
    pub(super) fn allocate_lists(device: &Device, block_shape: [usize; 2], count: usize) -> Result<Self> {
        Ok(Self { lists: Buffer::empty(device, &[PEAK_LIST_COUNT, count])?, block_shape })
    }

    /// The number of events.
    pub fn len(&self) -> usize {
        self.lists.shape()[1]
    }

    /// Whether there are no events.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The peaks on the host, with samples counted from the block's first.
    pub fn to_host(&self) -> Result<Peaks> {
        let lists = self.lists.clone().into_host()?;
        let get_list = |index: usize| &lists[index * self.len()..][..self.len()];
        Ok(Peaks {
            samples: get_list(0).iter().map(|&row| row.into()).collect(),
            channels: get_list(1).to_vec(),
            amplitudes: bytemuck::cast_slice(get_list(2)).to_vec(),
        })
    }
}
