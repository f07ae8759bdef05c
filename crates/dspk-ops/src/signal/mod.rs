//! Operations on device blocks of f32 samples, of shape (samples, channels).
//!
//! Each is a plan that is created once and then applied to any number of blocks. They are fastest when the channel
//! count is a multiple of 16.

mod block;
mod causal;
mod channel_matrix;
mod convolution;
mod decoder;
mod delay;
mod design;
mod filter;
mod fir;
pub(crate) mod line_noise;
mod local;
pub(crate) mod noise;
mod quantiser;
mod reference;
mod resample;
mod sections;
pub(crate) mod windows;

pub(crate) use block::{concatenate_rows, crop_rows, get_block_shape, get_row_vector_width, to_shape_arg};
pub use causal::CausalFilter;
pub use channel_matrix::{ChannelMatrix, ChannelMatrixSchedule};
pub(crate) use convolution::{Convolution, compute_resampled_length};
pub(crate) use decoder::{RawBlock, get_element_type};
pub use decoder::{Sample, SampleDecoder};
pub use delay::DelayCorrection;
pub(crate) use design::check_sample_rate;
pub use design::{Band, Butterworth, Design};
pub use dspk_io::SampleType;
pub use dspk_kernels::signal::reference::Centre;
pub use filter::Filter;
pub use fir::{Fir, Window, WindowedSinc};
pub use local::{Annulus, LocalReference};
pub use quantiser::Quantiser;
pub use reference::Reference;
pub(crate) use reference::ReferenceInputs;
pub use resample::Resampler;
