//! The options of `dspk whiten` that control the fit.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use dspk_io::npy;
use dspk_ops::{
    WhitenOptions,
    whiten::{Covariance, Delays, Filtering, Neighbourhood, Preset, Referencing},
};

#[derive(Clone, Copy, ValueEnum)]
enum PresetName {
    Kilosort4,
    Spikeinterface,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    Local,
    Global,
}

#[derive(Clone, Copy, ValueEnum)]
enum ReferenceName {
    /// The median of each shank with at least 32 live channels
    Auto,
    Median,
    Mean,
    None,
}

#[derive(Clone, Copy, ValueEnum)]
enum CovarianceName {
    /// Spike-free if the standard preset high-passes spike-band data, otherwise total
    Auto,
    SpikeFree,
    Total,
}

#[derive(Args)]
#[command(next_help_heading = "Fit")]
pub struct FitOptions {
    /// Use a sorter's preprocessing instead of the standard preset
    #[arg(long, ignore_case = true)]
    preset: Option<PresetName>,
    /// Whiten each channel against its neighbours, or against all [default: local, given positions]
    #[arg(long, ignore_case = true)]
    mode: Option<Mode>,
    /// Neighbours of each channel, itself included [default: 32]
    #[arg(long, alias = "neighbours", value_name = "K", group = "neighbourhood")]
    neighbors: Option<usize>,
    /// Use all neighbours within this distance instead
    #[arg(long, value_name = "UM", group = "neighbourhood")]
    radius: Option<f64>,
    /// Explicit neighbours: a JSON list of lists, or a .npy of shape (channels, K) padded with -1
    #[arg(long, alias = "neighbour-lists", value_name = "FILE", group = "neighbourhood")]
    neighbor_lists: Option<PathBuf>,
    /// High-pass cut-off, or none [default: 300; required below 10 kHz]
    #[arg(long, value_name = "HZ|none", value_parser = parse_filtering)]
    highpass: Option<Filtering>,
    /// The common reference
    #[arg(long, ignore_case = true, default_value = "auto")]
    reference: ReferenceName,
    /// Added to each eigenvalue, in the file's unit squared [default: 0, or the preset's]
    #[arg(long)]
    epsilon: Option<f64>,
    /// Correct the sampling delays of the channels of a Neuropixels probe
    #[arg(long)]
    pub correct_delays: bool,
    /// Whether the covariance excludes the samples around spikes
    #[arg(long, ignore_case = true, default_value = "auto")]
    covariance: CovarianceName,
    /// Treat flat runs, saturation and offset steps as signal
    #[arg(long)]
    keep_invalid: bool,
    /// Do not detect or remove harmonics of the mains frequency
    #[arg(long)]
    keep_line_noise: bool,
    /// Estimate the covariance from these samples, such as 0:60000,900000:960000
    #[arg(long, value_name = "FROM:TO", value_delimiter = ',', value_parser = parse_sample_range)]
    fit_samples: Vec<Range<u64>>,
}

fn parse_filtering(text: &str) -> Result<Filtering> {
    Ok(if text.eq_ignore_ascii_case("none") { Filtering::None } else { Filtering::HighPass(text.parse()?) })
}

fn parse_sample_range(text: &str) -> Result<Range<u64>> {
    let (start, end) = text.split_once(':').context("expected FROM:TO")?;
    Ok(start.trim().parse()?..end.trim().parse()?)
}

impl FitOptions {
    pub fn list_files(&self) -> impl Iterator<Item = &Path> {
        self.neighbor_lists.as_deref().into_iter()
    }

    pub fn to_whiten_options(&self) -> Result<WhitenOptions> {
        let preset = match self.preset {
            None => Preset::Standard,
            Some(PresetName::Kilosort4) => Preset::Kilosort4,
            Some(PresetName::Spikeinterface) => Preset::SpikeInterface,
        };
        let lists = self
            .neighbor_lists
            .as_deref()
            .map(|path| read_neighbour_lists(path).with_context(|| path.display().to_string()));
        let neighbourhood = (self.neighbors.map(Neighbourhood::Nearest))
            .or(self.radius.map(Neighbourhood::Radius))
            .or(lists.transpose()?.map(Neighbourhood::Lists));
        let neighbourhood = match (self.mode, neighbourhood) {
            (Some(Mode::Global), Some(_)) => bail!("--mode global takes no neighbours"),
            (Some(Mode::Global), None) => Neighbourhood::Global,
            (_, Some(neighbourhood)) => neighbourhood,
            (Some(Mode::Local), None) if preset == Preset::SpikeInterface => Neighbourhood::Radius(100.0),
            (Some(Mode::Local), None) => Neighbourhood::Nearest(32),
            (None, None) => Neighbourhood::Auto,
        };
        Ok(WhitenOptions {
            preset,
            filter: self.highpass.unwrap_or_default(),
            reference: match self.reference {
                ReferenceName::Auto => Referencing::Auto,
                ReferenceName::Median => Referencing::Median,
                ReferenceName::Mean => Referencing::Mean,
                ReferenceName::None => Referencing::None,
            },
            neighbourhood,
            epsilon: self.epsilon,
            delays: if self.correct_delays { Delays::Correct } else { Delays::Keep },
            covariance: match self.covariance {
                CovarianceName::Auto => Covariance::Auto,
                CovarianceName::SpikeFree => Covariance::SpikeFree,
                CovarianceName::Total => Covariance::Total,
            },
            keeps_invalid: self.keep_invalid,
            keeps_line_noise: self.keep_line_noise,
            stretches: Some(self.fit_samples.clone()).filter(|ranges| !ranges.is_empty()),
            block_samples: None,
        })
    }
}

fn read_neighbour_lists(path: &Path) -> Result<Vec<Vec<usize>>> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")) {
        return Ok(serde_json::from_str(&fs::read_to_string(path)?)?);
    }
    let table = npy::read_f64(path).map_err(|error| anyhow::anyhow!(error.reason))?;
    ensure!(table.ndim() == 2, "expected shape (channels, K), got {:?}", table.shape());
    ensure!(table.iter().all(|&entry| entry >= -1.0 && entry.fract() == 0.0), "every entry must be a channel or -1");
    Ok(table
        .outer_iter()
        .map(|row| row.iter().filter(|&&entry| entry >= 0.0).map(|&entry| entry as usize).collect())
        .collect())
}
