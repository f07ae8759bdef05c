//! Decoding raw samples to f32 on the device.

use std::sync::Arc;

use dspk_core::{
    Buffer, Device, ElemType, Element, Error, LaunchGeometry, Result,
    checks::{check_index, check_parameter},
};
use dspk_io::SampleType;
use dspk_kernels::signal::convert::{ALL_FINITE, NO_COLUMN, OFFSET_ROWS, RawShapeLaunch, decode_rows, select_offsets};

use super::block::{create_block, get_row_count};
use crate::launch::launch;

/// A buffer element type in which recordings are stored.
pub trait Sample: Element {
    /// The corresponding sample type.
    const TYPE: SampleType;
}

macro_rules! map_sample_types {
    ($($sample:ty => $name:ident),*) => {
        $(impl Sample for $sample {
            const TYPE: SampleType = SampleType::$name;
        })*

        pub(crate) fn get_element_type(sample_type: SampleType) -> ElemType {
            match sample_type {
                $(SampleType::$name => <$sample>::elem_type()),*
            }
        }
    };
}
map_sample_types!(i16 => Int16, u16 => Uint16, i32 => Int32, f32 => Float32, f64 => Float64);

/// Undecoded rows of a recording, on the device.
#[derive(Clone)]
pub(crate) struct RawBlock {
    pub bytes: Buffer<u8>,
    pub row_count: usize,
    /// The index of row 0 in the recording.
    pub first_sample: u64,
    pub sample_type: SampleType,
}

/// Selects channels from raw samples and converts them to f32.
#[derive(Clone)]
pub struct SampleDecoder {
    pub(crate) sample_type: SampleType,
    pub(crate) stride: usize,
    pub(crate) column_list: Arc<[Option<usize>]>,
    pub(super) columns: Buffer<u32>,
    /// Subtracted before rounding. The shape is (`OFFSET_ROWS`, channels).
    offsets: Option<Buffer<f32>>,
}

impl SampleDecoder {
    /// Output channel i is column `columns[i]` of the `stride` in each raw row, or zero for `None`.
    pub fn new(device: &Device, sample_type: SampleType, stride: usize, columns: &[Option<usize>]) -> Result<Self> {
        check_parameter(stride > 0, "the recording's channel count", stride, "at least 1")?;
        columns.iter().flatten().try_for_each(|&column| check_index("a selected channel", column, stride))?;
        let entries: Vec<_> = columns.iter().map(|column| column.map_or(NO_COLUMN, |column| column as u32)).collect();
        let column_list = columns.into();
        Ok(Self { sample_type, stride, column_list, columns: device.upload_vector(&entries)?, offsets: None })
    }

    /// A decoder that subtracts `offsets` from the first channels. An empty list subtracts nothing.
    pub(crate) fn with_offsets(&self, offsets: &[f64]) -> Result<Self> {
        if offsets.is_empty() {
            return Ok(Self { offsets: None, ..self.clone() });
        }
        let channel_count = self.columns.len();
        let mut table = vec![0.0; OFFSET_ROWS * channel_count];
        for (channel, &offset) in offsets.iter().enumerate().take(channel_count) {
            table[channel] = offset as f32;
            table[channel_count + channel] = (offset - f64::from(offset as f32)) as f32;
        }
        Ok(Self { offsets: Some(self.columns.device().upload_vector(&table)?), ..self.clone() })
    }

    /// A decoder that subtracts from each channel a typical sample of `raw`, which has at least one row.
    pub(crate) fn with_offsets_from(&self, raw: &RawBlock) -> Result<Self> {
        assert!(raw.row_count > 0);
        let (device, shape) = (self.columns.device(), self.get_shape_arg(raw, raw.row_count));
        let offsets = Buffer::empty(device, &[OFFSET_ROWS, shape.channel_count])?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), shape.channel_count);
        let (words, columns) = (raw.bytes.as_arg(), self.columns.as_arg());
        // In bounds: every column is less than the stride, and `get_shape_arg` checks the rows.
        launch!(
            device,
            geometry,
            select_offsets(words, columns, offsets.as_arg(), shape, raw.sample_type, geometry.mapping)
        );
        Ok(Self { offsets: Some(offsets), ..self.clone() })
    }

    fn get_shape_arg(&self, raw: &RawBlock, row_count: usize) -> RawShapeLaunch {
        assert!(raw.bytes.len() >= row_count * self.stride * raw.sample_type.get_byte_count());
        RawShapeLaunch { row_count, stride: self.stride, channel_count: self.columns.len() }
    }

    pub(crate) fn has_offsets(&self) -> bool {
        self.offsets.is_some()
    }

    /// The offset of each channel, or an empty list.
    pub(crate) fn download_offsets(&self) -> Result<Vec<f64>> {
        let table = self.offsets.as_ref().map(Buffer::to_vec).transpose()?.unwrap_or_default();
        let (leading, trailing) = table.split_at(table.len() / OFFSET_ROWS);
        Ok(leading.iter().zip(trailing).map(|(&leading, &trailing)| f64::from(leading) + f64::from(trailing)).collect())
    }

    /// Converts a block of shape (samples, stride). NaN or infinity in a selected channel is an error.
    pub fn apply<S: Sample>(&self, block: &Buffer<S>) -> Result<Buffer<f32>> {
        self.decode_block(&self.wrap_block(block)?)
    }

    /// Checks the sample type and shape of `block`, and wraps it as the start of a recording.
    pub(crate) fn wrap_block<S: Sample>(&self, block: &Buffer<S>) -> Result<RawBlock> {
        if !self.sample_type.accepts(S::TYPE) {
            return Err(Error::new_mismatch("sample type", self.sample_type, S::TYPE));
        }
        let row_count = get_row_count(block, self.columns.device(), self.stride)?;
        Ok(RawBlock { bytes: block.clone().into_bytes()?, row_count, first_sample: 0, sample_type: S::TYPE })
    }

    pub(crate) fn decode_block(&self, raw: &RawBlock) -> Result<Buffer<f32>> {
        let (device, is_float) = (raw.bytes.device(), raw.sample_type.is_float());
        create_block(device, [raw.row_count, self.columns.len()], |output| {
            let first_non_finite =
                if is_float { device.upload_vector(&[ALL_FINITE])? } else { Buffer::empty(device, &[1])? };
            self.launch(raw, output, &first_non_finite);
            match if is_float { first_non_finite.into_host()?[0] } else { ALL_FINITE } {
                ALL_FINITE => Ok(()),
                index => Err(Error::Sample {
                    channel: index as usize % self.stride,
                    sample: raw.first_sample + u64::from(index) / self.stride as u64,
                }),
            }
        })
    }

    /// `raw` has at least as many rows as `output`, which has this decoder's channel count.
    pub(crate) fn launch(&self, raw: &RawBlock, output: &Buffer<f32>, first_non_finite: &Buffer<u32>) {
        let (device, shape) = (output.device(), self.get_shape_arg(raw, output.shape()[0]));
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), shape.row_count);
        // In bounds: every column is less than the stride, `get_shape_arg` checks the rows, and buffers are padded to
        // a word. The placeholder for absent offsets is not read.
        launch!(
            device,
            geometry,
            decode_rows(
                raw.bytes.as_arg(),
                self.columns.as_arg(),
                self.offsets.as_ref().map_or(self.columns.as_arg(), Buffer::as_arg),
                output.as_arg(),
                first_non_finite.as_arg(),
                shape,
                raw.sample_type,
                self.has_offsets(),
                geometry.mapping,
            )
        );
    }
}
