use std::fmt;

/// A condition that does not prevent opening a recording, but that the user should know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum RecordingWarning {
    /// The header has no usable channel positions.
    MissingGeometry { reason: String },
    /// The data file does not exist. Only [`inspect_recording`](super::inspect_recording) accepts that.
    MissingData,
    /// The options open a file as flat binary, although it has a header of `format`.
    HeaderIgnored { format: &'static str },
    /// The acquisition did not finish, so the header does not declare the length.
    UnfinishedAcquisition,
    /// The file is truncated after `sample_count` complete rows.
    Truncated { sample_count: u64 },
    /// The probe file lists only some of the neural channels: the first ones if `is_prefix`.
    PartialProbe { listed_count: usize, neural_count: usize, is_prefix: bool },
    /// CatGT has corrected the sampling delays.
    DelaysCorrected,
    /// CatGT may have corrected the sampling delays.
    DelaysUnknown,
    /// It is a SpikeGLX survey run.
    Survey,
}

impl RecordingWarning {
    /// The message, in which `format_option` spells each field of [`RecordingOptions`](super::RecordingOptions).
    pub fn format_message(&self, format_option: impl Fn(&str) -> String) -> String {
        match self {
            Self::MissingGeometry { reason } => format!("{reason}: give {}", format_option("probe_file")),
            Self::MissingData => "the data file is missing, so this is from the header alone".into(),
            Self::HeaderIgnored { format } => format!(
                "{} and {} make it a flat file: without them, its {format} header gives the geometry and gains",
                format_option("channel_count"),
                format_option("sample_rate")
            ),
            Self::UnfinishedAcquisition => {
                "the acquisition did not finish, so the file is used up to its last complete row".into()
            }
            Self::Truncated { sample_count } => {
                format!("the file is truncated, and its {sample_count} complete rows are used")
            }
            Self::PartialProbe { listed_count, neural_count, is_prefix } => format!(
                "there are positions for {listed_count} of {neural_count} channels, so {} {listed_count} channels are used",
                if *is_prefix { "the first" } else { "only those" }
            ),
            Self::DelaysCorrected => "CatGT has corrected the sampling delays".into(),
            Self::DelaysUnknown => "CatGT's supercat does not record whether the sampling delays were corrected".into(),
            Self::Survey => "it is a survey run, in which the channels move from bank to bank".into(),
        }
    }
}

impl fmt::Display for RecordingWarning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format_message(|option| format!("`{option}`")))
    }
}
