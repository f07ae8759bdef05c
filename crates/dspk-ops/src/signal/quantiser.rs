use dspk_core::{Buffer, LaunchGeometry, Result, checks::check_positive};
use dspk_kernels::signal::convert::{QUANTISE_CHUNK_LEN, quantise_samples};

use crate::launch::launch;

/// Scales f32 samples and rounds them to int16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantiser {
    scale: f32,
}

impl Quantiser {
    /// Each sample is multiplied by `scale`.
    pub fn new(scale: f32) -> Result<Self> {
        check_positive("int16 scale", scale.into()).map(|()| Self { scale })
    }

    /// The rounded samples, and partial counts whose sum is the number of saturated samples.
    pub fn apply(&self, block: &Buffer<f32>) -> Result<(Buffer<i16>, Buffer<u32>)> {
        let (device, len) = (block.device(), block.len());
        let output = Buffer::empty(device, block.shape())?;
        let counts = Buffer::empty(device, &[len.div_ceil(2 * QUANTISE_CHUNK_LEN)])?;
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), counts.len());
        // In bounds: the output has 2 bytes per sample, rounded up to a word, and each chunk has a count.
        launch!(
            device,
            geometry,
            quantise_samples(block.as_arg(), output.as_arg(), counts.as_arg(), len, self.scale, geometry.mapping)
        );
        Ok((output, counts))
    }
}
