use std::ops::Range;

use dspk_core::{Buffer, Capabilities, Device, LaunchGeometry, Result, checks::check_parameter};
use dspk_kernels::signal::{
    filter::ChunkLayoutLaunch,
    filter_cpu::filter_zero_phase_cpu,
    filter_gpu::{ChunkMode, PassConfig, filter_pass_gpu},
};

use super::{
    Design, RawBlock, SampleDecoder, SampleType,
    block::{create_block, get_block_shape},
    get_element_type,
    sections::Sections,
};
use crate::{launch::launch, tuning::signal::*};

/// A zero-phase filter: forward and then backward, as SciPy's `sosfiltfilt`.
#[derive(Clone)]
pub struct Filter {
    sample_rate: f64,
    sections: Sections,
    table: Buffer<f32>,
    /// On a GPU: the chunk length of a state scan, and the state-transition matrix of one chunk.
    scan: Option<(usize, Buffer<f32>)>,
}

/// The raw or f32 input of a pass.
struct PassInput<'a> {
    bytes: Buffer<u8>,
    sample_type: SampleType,
    row_count: usize,
    stride: usize,
    /// The column of each channel, unless all columns are filtered.
    columns: Option<&'a Buffer<u32>>,
    /// Rows of odd reflection at each end.
    padding: usize,
}

impl PassInput<'_> {
    fn from_block(block: Buffer<f32>) -> Result<Self> {
        let (row_count, stride, sample_type) = (block.shape()[0], block.shape()[1], SampleType::Float32);
        Ok(Self { bytes: block.into_bytes()?, sample_type, row_count, stride, columns: None, padding: 0 })
    }

    fn get_padded_len(&self) -> usize {
        self.row_count + 2 * self.padding
    }
}

impl Filter {
    /// Designs the filter for a `sample_rate` in Hz.
    pub fn new(device: &Device, design: impl Into<Design>, sample_rate: f64) -> Result<Self> {
        let sections = design.into().to_sections(sample_rate)?;
        let mut scan = None;
        if device.capabilities().cpu_core_count.is_none() {
            let settling_len = sections.get_settling_length();
            // At this length, filtering a chunk costs about as much as propagating states to it.
            let balanced = (2 * settling_len.isqrt()).clamp(FILTER_MIN_SCAN_CHUNK_LEN, FILTER_MAX_SCAN_CHUNK_LEN);
            let chunk_len = if settling_len > FILTER_MAX_WARM_UP_LEN { balanced } else { FILTER_SHORT_SCAN_CHUNK_LEN };
            let chunk_len = chunk_len.next_multiple_of(FILTER_LOAD_UNROLL);
            scan = Some((chunk_len, device.upload_vector(&sections.compute_transition(chunk_len))?));
        }
        Ok(Self { table: device.upload_vector(&sections.to_table())?, sections, sample_rate, scan })
    }

    /// The sample rate of the design, in Hz.
    pub fn sample_rate(&self) -> f64 {
        self.sample_rate
    }

    /// The halo: the samples needed on each side of a range for its result to be independent of the block boundaries.
    pub fn margin(&self) -> usize {
        self.sections.get_settling_length().max(self.sections.get_padding())
    }

    /// Filters a complete signal, extending each end by its odd reflection.
    pub fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        self.apply_within(block, 0..block.shape().first().copied().unwrap_or(0))
    }

    /// Filters `block` and returns only `rows`. To filter a long signal in chunks, give each chunk a
    /// [`margin`](Self::margin) on both sides, up to the ends of the signal.
    pub fn apply_within(&self, block: &Buffer<f32>, rows: Range<usize>) -> Result<Buffer<f32>> {
        get_block_shape(block, self.table.device())?;
        self.filter_rows(PassInput::from_block(block.clone())?, rows)
    }

    /// Whether the DC gain is zero.
    pub(crate) fn removes_offset(&self) -> bool {
        self.sections.get_dc_gain() == 0.0
    }

    /// The fraction of white noise's variance that passes.
    pub(crate) fn compute_noise_gain(&self) -> f64 {
        self.sections.compute_noise_gain()
    }

    /// [`apply_within`](Self::apply_within) for the 16-bit samples that `decoder` selects from `raw`.
    pub(crate) fn apply_to_raw(
        &self, decoder: &SampleDecoder, raw: &RawBlock, rows: Range<usize>,
    ) -> Result<Buffer<f32>> {
        let &SampleDecoder { sample_type, stride, ref columns, .. } = decoder;
        let (bytes, columns) = (raw.bytes.clone(), Some(columns));
        self.filter_rows(PassInput { bytes, sample_type, row_count: raw.row_count, stride, columns, padding: 0 }, rows)
    }

    fn filter_rows(&self, mut input: PassInput, rows: Range<usize>) -> Result<Buffer<f32>> {
        let (device, row_count) = (self.table.device(), input.row_count);
        let expected = format_args!("within a block of {row_count} samples");
        check_parameter(rows.start <= rows.end && rows.end <= row_count, "rows", format_args!("{rows:?}"), expected)?;
        assert!(row_count * input.stride * input.sample_type.get_byte_count() <= input.bytes.len());
        let channel_count = input.columns.map_or(input.stride, Buffer::len);
        create_block(device, [rows.len(), channel_count], |output| {
            input.padding = self.sections.get_padding().min(row_count - 1);
            if device.capabilities().cpu_core_count.is_some() {
                return self.launch_cpu(&input, rows.start, output);
            }
            let end_row = (row_count + input.padding).min(rows.end.saturating_add(self.margin()));
            let forward = Buffer::empty(device, &[end_row - rows.start, channel_count])?;
            self.launch_pass_gpu(&input, rows.start, &forward, false)?;
            self.launch_pass_gpu(&PassInput::from_block(forward)?, 0, output, true)
        })
    }

    /// The layout for an output of shape (`output_len`, `pitch`) that starts at `first_row` of `input`.
    fn create_layout(
        &self, input: &PassInput, first_row: usize, [output_len, pitch]: [usize; 2], chunk_len: usize,
    ) -> ChunkLayoutLaunch {
        let &PassInput { row_count, stride, padding, .. } = input;
        let (start, settling_len) = (padding + first_row, self.margin().min(input.get_padded_len()));
        ChunkLayoutLaunch { row_count, stride, pitch, padding, start, end: start + output_len, chunk_len, settling_len }
    }

    /// Fills `output` with one pass over `input`, from `first_row` on.
    fn launch_pass_gpu(
        &self, input: &PassInput, first_row: usize, output: &Buffer<f32>, is_backward: bool,
    ) -> Result<()> {
        let (device, output_len, channel_count) = (output.device(), output.shape()[0], output.shape()[1]);
        let (section_count, settling_len) = (self.sections.len(), self.margin().min(input.get_padded_len()));
        let is_short = section_count <= FILTER_MAX_UNROLLED_SECTIONS;
        let load_unroll = if is_short { FILTER_LOAD_UNROLL } else { FILTER_LONG_CASCADE_LOAD_UNROLL };
        let launch_chunks = |mode, chunk_len, chunk_count: usize, final_states: &Buffer<f32>, target: &Buffer<f32>| {
            let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), chunk_count * channel_count);
            // In bounds: the positions are within the padded input, the padding is less than its row count, and the
            // table is a placeholder only for buffers that the kernel does not read.
            launch!(
                device,
                geometry,
                filter_pass_gpu(
                    input.bytes.as_arg(),
                    input.columns.map_or(self.table.as_arg(), Buffer::as_arg),
                    self.table.as_arg(),
                    self.scan.as_ref().map_or(&self.table, |(_, transition)| transition).as_arg(),
                    final_states.as_arg(),
                    target.as_arg(),
                    self.create_layout(input, first_row, [output_len, channel_count], chunk_len),
                    is_backward.into(),
                    input.columns.is_some().into(),
                    PassConfig { sample_type: input.sample_type, section_count, load_unroll, mode },
                    geometry.mapping,
                )
            );
        };
        // Chunks with a warm-up need only one launch, but may be too few to saturate the device.
        let warm_up_chunk_len = settling_len.max(FILTER_MIN_WARM_UP_CHUNK_LEN);
        let unit_count = output_len.div_ceil(warm_up_chunk_len) * channel_count;
        let is_saturated = unit_count >= FILTER_SATURATION_UNIT_COUNT * device.capabilities().multiprocessor_count;
        let needs_scan = self.sections.get_settling_length() > FILTER_MAX_WARM_UP_LEN
            || !is_saturated && settling_len > 2 * FILTER_SHORT_SCAN_CHUNK_LEN;
        let Some(&(chunk_len, _)) = self.scan.as_ref().filter(|_| needs_scan) else {
            launch_chunks(ChunkMode::WarmUp, warm_up_chunk_len, unit_count / channel_count, &self.table, output);
            return Ok(());
        };
        device.check_loop_iterations(chunk_len / load_unroll + settling_len / chunk_len + 4)?;
        let step_count = input.padding + if is_backward { input.row_count - first_row } else { first_row + output_len };
        let chunk_count = step_count.div_ceil(chunk_len);
        let final_states = Buffer::empty(device, &[chunk_count, 2 * section_count, channel_count])?;
        launch_chunks(ChunkMode::ZeroState, chunk_len, chunk_count, &self.table, &final_states);
        launch_chunks(ChunkMode::Scan, chunk_len, chunk_count, &final_states, output);
        Ok(())
    }

    /// Fills `output` with both passes over `input`, from `first_row` on.
    fn launch_cpu(&self, input: &PassInput, first_row: usize, output: &Buffer<f32>) -> Result<()> {
        let (device, output_len, channel_count) = (output.device(), output.shape()[0], output.shape()[1]);
        let (width, chunk_len) = select_cpu_tile(device.capabilities(), output_len, channel_count, self.margin());
        let layout = self.create_layout(input, first_row, [output_len, channel_count / width], chunk_len);
        let scratch_len = input.get_padded_len().min(chunk_len + 2 * layout.settling_len);
        let item_count = output_len.div_ceil(chunk_len) * layout.pitch;
        let geometry = LaunchGeometry::with_work_queue(device.capabilities(), item_count);
        let scratch = Buffer::<f32>::empty(device, &[geometry.cube_dim.x as usize, scratch_len, width])?;
        let queue = device.upload_vector(&[0u32])?;
        // In bounds: the positions are within the padded input, the padding is less than its row count and at most the
        // settling length, and each core's scratch fits a chunk with both halos.
        launch!(
            device,
            geometry,
            filter_zero_phase_cpu(
                width,
                input.bytes.as_arg(),
                input.columns.map_or(self.table.as_arg(), Buffer::as_arg),
                self.table.as_arg(),
                output.as_arg(),
                scratch.as_arg(),
                queue.as_arg(),
                layout,
                scratch_len,
                width,
                self.sections.len(),
                input.columns.is_some(),
                get_element_type(input.sample_type),
            )
        );
        Ok(())
    }
}

/// The vector width and the chunk length of a CPU item.
fn select_cpu_tile(
    capabilities: &Capabilities, output_len: usize, channel_count: usize, halo: usize,
) -> (usize, usize) {
    // With vectors of several registers, a core reads adjacent cache lines and runs independent dependency chains.
    let register_count = if halo > FILTER_MAX_WIDE_SETTLING_LEN { 2 } else { 4 };
    let max_width =
        (register_count * capabilities.get_vector_width(size_of::<f32>())).min(capabilities.max_vector_lanes);
    let width = max_width.min(1 << channel_count.trailing_zeros());
    // Chunks fit a core's cache, divide evenly among the cores, and are at least as long as the halo.
    let (core_count, pitch) = (capabilities.cpu_core_count.unwrap_or(1), channel_count / width);
    let item_count = output_len.div_ceil(halo.saturating_mul(4).max(FILTER_MIN_CPU_CHUNK_LEN)) * pitch;
    let chunk_count = (item_count.next_multiple_of(core_count) / pitch).min(output_len / halo).max(1);
    (width, output_len.div_ceil(chunk_count))
}
