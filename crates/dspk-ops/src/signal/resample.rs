use dspk_core::{
    Buffer, Device, Result,
    checks::{check_limit, check_parameter},
};
use num_integer::gcd;

use super::{Band, Convolution, Window, WindowedSinc, compute_resampled_length};

const MAX_FACTOR: usize = 10_000;

/// The radius of the anti-aliasing filter, in periods of the lower sample rate.
const RADIUS: usize = 10;

/// Changes the sample rate by a rational factor, as SciPy's `resample_poly` with its defaults.
///
/// The first sample keeps its time, and the signal is zero beyond its ends.
#[derive(Clone)]
pub struct Resampler(pub(crate) Convolution);

impl Resampler {
    /// Multiplies the rate by `up` / `down`. In lowest terms, neither may be above 10,000.
    pub fn new(device: &Device, up: usize, down: usize) -> Result<Self> {
        check_parameter(up > 0 && down > 0, "the resampling factors", format_args!("{up}/{down}"), "non-zero")?;
        let (up, down) = (up / gcd(up, down), down / gcd(up, down));
        let factor = up.max(down);
        check_limit(format_args!("in the resampling ratio {up}/{down}, the factor"), factor, MAX_FACTOR)?;
        let design =
            WindowedSinc { taps: 2 * RADIUS * factor + 1, band: Band::LowPass(0.5), window: Window::Kaiser(5.0) };
        let taps = if factor == 1 { vec![1.0] } else { design.compute_taps(factor as f64)? };
        Convolution::new(device, &taps.iter().map(|tap| tap * up as f64).collect::<Vec<_>>(), up, down).map(Self)
    }

    /// The output length for a signal of `input_len` samples, rounded up.
    pub fn length(&self, input_len: u64) -> u64 {
        compute_resampled_length(input_len, self.0.layout.up, self.0.layout.down)
    }

    /// Resamples a complete signal.
    pub fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        self.0.apply(block)
    }
}
