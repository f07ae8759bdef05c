//! Finds the invalid samples of a block on the device.

use dspk_core::{Buffer, Device, Element, LaunchGeometry, Result};
use dspk_kernels::{
    components::mask::MASK_ROWS,
    invalid::{
        classify::{CLASSIFICATION_HALO, ClassifierInputLaunch, extend_mask, mark_flat_runs, mark_steps},
        criteria::{CRITERIA_ROWS, LOWER_LIMIT, MIN_FLAT_LEN, STEP_THRESHOLD, UPPER_LIMIT},
        scan::{SCAN_OVERLAP, ScanArgsLaunch, ScanConfig, scan_samples},
    },
};

use super::{ChannelCriteria, Mask};
use crate::{
    launch::launch,
    signal::{SampleDecoder, SampleType, get_element_type, to_shape_arg},
    tuning::signal::*,
};

/// A row with steps on one channel in this many, and on at least two, is a boundary between concatenated recordings.
const BOUNDARY_DIVISOR: usize = 4;

#[derive(Clone)]
pub(crate) struct Detector {
    /// The criteria table over the decoded channels.
    pub(super) channel_criteria: Buffer<f32>,
    /// The criteria table over the raw columns.
    column_criteria: Buffer<f32>,
    min_boundary_steps: u32,
    max_flat_len: usize,
}

impl Detector {
    /// `criteria` describe the first channels of `decoder`. The others are invalid only at a recording boundary.
    pub fn new(device: &Device, decoder: &SampleDecoder, criteria: &[ChannelCriteria]) -> Result<Self> {
        let upload_table = |width: usize, get_index: &dyn Fn(usize) -> Option<usize>| {
            let mut table = vec![f32::MAX; CRITERIA_ROWS * width];
            table[LOWER_LIMIT * width..][..width].fill(f32::MIN);
            for (channel, criteria) in criteria.iter().enumerate() {
                let Some(index) = get_index(channel) else { continue };
                let [lower_limit, upper_limit] = criteria.get_limits(decoder.sample_type);
                table[MIN_FLAT_LEN * width + index] = criteria.min_flat_len.map_or(f32::MAX, |len| len as f32);
                table[STEP_THRESHOLD * width + index] = criteria.step_threshold.unwrap_or(f32::MAX);
                table[LOWER_LIMIT * width + index] = lower_limit;
                table[UPPER_LIMIT * width + index] = upper_limit;
            }
            Buffer::from_vec(device, table, &[CRITERIA_ROWS, width])
        };
        let columns = &decoder.column_list;
        Ok(Self {
            channel_criteria: upload_table(columns.len(), &|channel| columns[channel].map(|_| channel))?,
            column_criteria: upload_table(decoder.stride, &|channel| columns[channel])?,
            min_boundary_steps: criteria.len().div_ceil(BOUNDARY_DIVISOR).max(2) as u32,
            max_flat_len: criteria.iter().filter_map(|criteria| criteria.min_flat_len).max().unwrap_or(0) as usize,
        })
    }

    /// The rows on each side that a sample's validity depends on.
    pub fn get_halo(&self) -> usize {
        CLASSIFICATION_HALO + self.max_flat_len
    }

    /// Queues a scan of `row_count` rows: raw ones of a 16-bit `sample_type`, or decoded ones of `Float32`. If all
    /// of the resulting flags are 0, no sample is invalid. A block that is too short to scan gets a set flag.
    pub fn scan_block(&self, bytes: &Buffer<u8>, row_count: usize, sample_type: SampleType) -> Result<Buffer<u32>> {
        let (device, capabilities) = (bytes.device(), bytes.device().capabilities());
        if row_count < SCAN_CHUNK_LEN {
            return device.upload_vector(&[1]);
        }
        let criteria = if sample_type.is_16_bit() { &self.column_criteria } else { &self.channel_criteria };
        let stride = criteria.shape()[1];
        assert!(
            sample_type.get_byte_count() <= size_of::<f32>()
                && row_count * stride * sample_type.get_byte_count() <= bytes.len()
        );
        let is_cpu = capabilities.cpu_core_count.is_some();
        // With vectors of two registers, a core runs independent dependency chains.
        let cpu_width = (2 * capabilities.get_vector_width(size_of::<f32>())).min(capabilities.max_vector_lanes);
        let width = if is_cpu { cpu_width.min(1 << stride.ilog2()) } else { 1 };
        let config = ScanConfig {
            packing: (!is_cpu && sample_type.is_16_bit()).then_some(sample_type),
            load_unroll: if is_cpu { 1 } else { SCAN_LOAD_UNROLL },
            plane_size: capabilities.plane_size,
        };
        let element_type = config.packing.map_or(get_element_type(sample_type), |_| u32::elem_type());
        let chunk_len = if !is_cpu && stride < SCAN_MIN_WIDE_STRIDE { SCAN_NARROW_CHUNK_LEN } else { SCAN_CHUNK_LEN };
        let item_count = ((row_count - chunk_len).div_ceil(chunk_len - SCAN_OVERLAP) + 1) * stride.div_ceil(width);
        let flags = Buffer::empty(device, &[item_count.div_ceil(config.plane_size)])?;
        let geometry = LaunchGeometry::with_unit_per_item(capabilities, item_count);
        let (args, mapping) = (ScanArgsLaunch { row_count, stride, chunk_len, item_count }, geometry.mapping);
        // In bounds: the rows were checked above, a vector is no wider than a row, and each plane has a flag.
        launch!(
            device,
            geometry,
            scan_samples(width, bytes.as_arg(), criteria.as_arg(), flags.as_arg(), args, config, mapping, element_type)
        );
        Ok(flags)
    }

    /// The invalid samples of a decoded `block` that is not empty, and starts at `first_sample`.
    pub fn classify_block(&self, block: &Buffer<f32>, first_sample: u64) -> Result<Mask> {
        let (device, row_count, channel_count) = (block.device(), block.shape()[0], block.shape()[1]);
        assert_eq!(channel_count, self.channel_criteria.shape()[1]);
        let allocate_mask = || Buffer::<u32>::empty(device, &[row_count.div_ceil(MASK_ROWS), channel_count]);
        let (flats, seeds, words) = (allocate_mask()?, allocate_mask()?, allocate_mask()?);
        let step_counts = Buffer::<u32>::empty(device, &[row_count])?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), words.len());
        let mapping = geometry.mapping;
        let create_input = || ClassifierInputLaunch {
            block: block.as_arg(),
            criteria: self.channel_criteria.as_arg(),
            shape: to_shape_arg(block),
        };
        // In bounds: the masks and the counts are sized from the block, and the criteria have its channels.
        launch!(device, geometry, mark_flat_runs(create_input(), flats.as_arg(), step_counts.as_arg(), mapping));
        launch!(
            device,
            geometry,
            mark_steps(create_input(), flats.as_arg(), seeds.as_arg(), words.as_arg(), step_counts.as_arg(), mapping)
        );
        launch!(
            device,
            geometry,
            extend_mask(
                create_input(),
                seeds.as_arg(),
                step_counts.as_arg(),
                words.as_arg(),
                self.min_boundary_steps,
                mapping
            )
        );
        device.throttle_launches()?;
        Ok(Mask::new(words, first_sample, row_count))
    }
}
