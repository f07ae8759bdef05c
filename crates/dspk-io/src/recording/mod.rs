//! Recording formats: SpikeGLX, Open Ephys binary, `.npy` and flat binary.

mod discovery;
mod format;
mod metadata;
mod neuropixels;
mod numpy;
mod open_ephys;
mod options;
pub mod plausibility;
mod probe_options;
mod reader;
mod spikeglx;
mod warning;

pub use format::inspect_recording;
pub use metadata::{MAX_STORED_CHANNELS, RecordingMetadata};
pub use options::RecordingOptions;
pub use reader::FileRecording;
pub use warning::RecordingWarning;
