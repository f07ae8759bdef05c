use std::{fmt, io, path::PathBuf};

/// Why a recording or a probe file cannot be opened.
///
/// In each variant, `path` is the file or directory, `reason` describes the cause, and an option is the name of a
/// field of `RecordingOptions`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum FileError {
    /// The path, the data file of a header, or a file of the options does not exist.
    NotFound { path: PathBuf, reason: String },
    /// The operating system reported another error.
    Io { path: PathBuf, reason: String, kind: io::ErrorKind },
    /// The content is invalid or over a limit.
    Malformed { path: PathBuf, reason: String },
    /// The format is not one that dspk reads.
    UnsupportedFormat { path: PathBuf, reason: String },
    /// The file opens only with all of `options`.
    MissingOptions { path: PathBuf, reason: String, options: &'static [&'static str] },
    /// `option` is out of range, or contradicts the header.
    InvalidOption { path: PathBuf, reason: String, option: &'static str },
    /// The option `stream` does not select exactly one of `streams`.
    AmbiguousStream { path: PathBuf, reason: String, streams: Vec<String> },
    /// The data is shorter than its header declares. If `is_recoverable`, `allow_truncated` uses its complete rows.
    Truncated { path: PathBuf, reason: String, expected_bytes: u64, actual_bytes: u64, is_recoverable: bool },
    /// The data ends within a row.
    PartialRow { path: PathBuf, reason: String },
    /// The content contradicts the options. `value` is the probable value of `option`.
    Implausible { path: PathBuf, reason: String, option: Option<&'static str>, value: Option<String> },
}

impl FileError {
    /// The message, in which `format_option` spells each option, for a front end with its own flags or keywords.
    pub fn format_message(&self, format_option: impl Fn(&str) -> String) -> String {
        let (path, reason, advice) = match self {
            Self::NotFound { path, reason }
            | Self::Io { path, reason, .. }
            | Self::Malformed { path, reason }
            | Self::UnsupportedFormat { path, reason }
            | Self::Truncated { path, reason, is_recoverable: false, .. } => (path, reason, String::new()),
            Self::MissingOptions { path, reason, options } => {
                let names: Vec<_> = options.iter().map(|option| format_option(option)).collect();
                (path, reason, format!(": give {}", names.join(" and ")))
            }
            Self::InvalidOption { path, reason, option } => {
                (path, reason, format!(": check {}", format_option(option)))
            }
            Self::AmbiguousStream { path, reason, streams } => {
                (path, reason, format!("; choose one with {}:\n  {}", format_option("stream"), streams.join("\n  ")))
            }
            Self::Truncated { path, reason, .. } => {
                (path, reason, format!("; {} uses its complete rows", format_option("allow_truncated")))
            }
            Self::PartialRow { path, reason } => {
                let [header_bytes, allow_truncated] = ["header_bytes", "allow_truncated"].map(format_option);
                let advice = format!(
                    ": the channel count or the sample type is wrong, the file has a header (see {header_bytes}), \
                     or it is truncated (see {allow_truncated})"
                );
                (path, reason, advice)
            }
            Self::Implausible { path, reason, option, value } => {
                let correction = match (option.map(&format_option), value.as_deref()) {
                    (None, _) => String::new(),
                    (Some(name), Some("false")) => format!(": omit {name}"),
                    (Some(name), Some("true") | None) => format!(": give {name}"),
                    (Some(name), Some(value)) => format!(": give {name} {value}"),
                };
                let skip_option = format_option("skip_input_checks");
                (path, reason, format!("{correction}, or give {skip_option} if the input is as declared"))
            }
        };
        format!("{}: {reason}{advice}", path.display())
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format_message(|option| format!("`{option}`")))
    }
}
