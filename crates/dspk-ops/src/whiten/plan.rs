//! The state of a fit between its planning and its solution.

use std::{ops::Range, sync::OnceLock};

use dspk_core::{
    Device, Error, Result,
    checks::{check_length, check_non_negative, check_parameter},
};
use serde::{Deserialize, Serialize};

use super::{
    Neighbourhood, Report, conditioning::Conditioning, neighbours::compute_neighbour_lists, selection::Selection,
};
use crate::{dense::check_neighbours, pipeline::Pipeline, versioned::Version};

/// A fit whose channels, samples and conditioning are selected.
///
/// It is independent of any device and can be serialised, so each of its [`stretches`](Self::stretches) can be
/// accumulated anywhere, and the accumulators merged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FitPlan {
    pub(super) version: Version<2>,
    pub(super) conditioning: Conditioning,
    pub(super) report: Report,
    pub(super) block_samples: Option<usize>,
    #[serde(default)]
    pub(super) selection: Selection,
    #[serde(skip)]
    pub(super) neighbour_cache: NeighbourCache,
}

/// It is derived from the other fields of a plan, so it does not affect equality.
#[derive(Clone, Debug, Default)]
pub(super) struct NeighbourCache(OnceLock<Option<Vec<Vec<usize>>>>);

impl PartialEq for NeighbourCache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl FitPlan {
    pub(super) fn validate(&self) -> Result<()> {
        self.conditioning.validate()?;
        let Report { epsilon, stretches, neighbourhood, .. } = &self.report;
        check_non_negative("epsilon", *epsilon)?;
        check_parameter(!stretches.is_empty(), "the number of stretches to fit from", 0, "at least 1")?;
        self.check_fit_ranges(stretches)?;
        if let Neighbourhood::Lists(lists) = neighbourhood {
            check_length("neighbour lists (one per channel)", self.conditioning.probe.channels.len(), lists.len())?;
            check_neighbours(lists)?;
        }
        self.selection.validate(self.conditioning.live.len())
    }

    pub(super) fn check_fit_ranges(&self, ranges: &[Range<u64>]) -> Result<()> {
        let sample_count = self.conditioning.layout.samples;
        let expected = format_args!("non-empty and within a recording of {sample_count} samples");
        let invalid_range = ranges.iter().find(|range| range.is_empty() || range.end > sample_count);
        invalid_range.map_or(Ok(()), |range| {
            Err(Error::new_invalid_parameter("a range of fit samples", format!("{range:?}"), expected))
        })
    }

    /// The neighbour lists of local whitening. The first call must follow the screening of the channels.
    pub(super) fn get_neighbour_lists(&self) -> Option<&[Vec<usize>]> {
        let Self { conditioning, report, .. } = self;
        self.neighbour_cache.0.get_or_init(|| compute_neighbour_lists(conditioning, &report.neighbourhood)).as_deref()
    }

    pub(super) fn build_pipeline(&self, device: &Device) -> Result<Pipeline> {
        Ok(self.block_samples.into_iter().fold(self.conditioning.build_pipeline(device)?, Pipeline::with_block_samples))
    }

    /// The filter and reference without W, over the probe's channels. Those that are not live are zero.
    pub fn conditioning(&self, device: &Device) -> Result<Pipeline> {
        self.conditioning.expand_to_probe(self.build_pipeline(device)?)
    }

    /// The choices so far. The rank and the fitted sample count are set only by [`finish`](Self::finish).
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The sample ranges of the complete fit.
    pub fn stretches(&self) -> &[Range<u64>] {
        &self.report.stretches
    }

    /// The probe's index of each channel of the accumulators.
    pub fn get_live_channels(&self) -> &[usize] {
        &self.conditioning.live
    }
}
