//! `ndarray` arrays as recordings.

use std::io;

use dspk_io::Layout;
use ndarray::{ArrayView2, Axis, Slice};

use crate::{recording::Recording, signal::Sample};

/// A [`Recording`] in an array of shape (samples, channels), with any memory order and strides.
///
/// For an array of shape (channels, samples), pass its transpose, `array.t()`.
#[derive(Clone, Copy, Debug)]
pub struct ArraySamples<'a, S> {
    array: ArrayView2<'a, S>,
    sample_rate: f64,
}

impl<'a, S: Sample> ArraySamples<'a, S> {
    /// Borrows `array`, without a copy. `sample_rate` is in Hz.
    pub fn new(array: ArrayView2<'a, S>, sample_rate: f64) -> Self {
        Self { array, sample_rate }
    }
}

impl<S: Sample + Sync> Recording for ArraySamples<'_, S> {
    fn layout(&self) -> Layout {
        let (sample_count, channels) = self.array.dim();
        Layout { sample_type: S::TYPE, channels, samples: sample_count as u64, sample_rate: self.sample_rate }
    }

    fn read(&self, first: u64, bytes: &mut [u8]) -> io::Result<()> {
        let row_count = bytes.len() / (self.array.ncols() * size_of::<S>()).max(1);
        if first.saturating_add(row_count as u64) > self.array.nrows() as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let rows = self.array.slice_axis(Axis(0), Slice::from(first as usize..first as usize + row_count));
        let rows = rows.as_standard_layout();
        let source: &[u8] = bytemuck::cast_slice(rows.as_slice().expect("a standard layout is contiguous"));
        dspk_core::copy_parallel(source, &mut bytes[..source.len()]);
        Ok(())
    }
}
