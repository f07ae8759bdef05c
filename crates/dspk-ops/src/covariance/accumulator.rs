use dspk_core::{Error, Real, Result};
use serde::{Deserialize, Serialize};

use super::validation::new_non_finite_error;
use crate::versioned::Version;

/// The mean and covariance of any number of samples, accumulated block by block.
///
/// Each block is reduced on the device and merged on the host in f64, so neither a long recording nor a large offset
/// costs accuracy. An accumulator references no device, so it can be serialised and merged in another process.
///
/// An f32 block whose channels are nearly collinear, as under a large common mode, is reduced in f64 if the device
/// supports it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CovarianceAccumulator {
    version: Version<2>,
    samples: u64,
    mean: Vec<f64>,
    covariance: Vec<f64>,
    /// From a `FitPlan`: groups of channels, each with the moments of its subset of the samples.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    groups: Vec<(Vec<usize>, Self)>,
}

impl CovarianceAccumulator {
    /// An accumulator with no samples. Its first block sets the number of channels.
    pub fn new() -> Self {
        Self::default()
    }

    /// The first `n` channels of a `padded` covariance and its `means`, in the layout of the kernels.
    pub(super) fn from_padded<F: Real>(sample_count: u64, padded: &[F], means: &[F], n: usize) -> Result<Self> {
        let pitch = padded.len().isqrt();
        if let Some(channel) = (0..n).find(|channel| !padded[channel * (pitch + 1)].is_finite()) {
            return Err(new_non_finite_error(channel, None));
        }
        let mean = (0..n).map(|channel| means[channel].into() + means[pitch + channel].into()).collect();
        let covariance = (0..n).flat_map(|row| &padded[row * pitch..][..n]).map(|&entry| entry.into()).collect();
        Ok(Self { samples: sample_count, mean, covariance, ..Self::default() })
    }

    /// The moments of the `included_count` samples that remain after the rows of zeros are removed.
    pub(super) fn remove_zero_rows(mut self, included_count: u64) -> Self {
        if included_count == 0 {
            return Self::default();
        }
        let (scale, n) = (self.samples as f64 / included_count as f64, self.channels());
        for (index, entry) in self.covariance.iter_mut().enumerate() {
            *entry = scale * (*entry + (1.0 - scale) * self.mean[index / n] * self.mean[index % n]);
        }
        self.mean.iter_mut().for_each(|mean| *mean *= scale);
        Self { samples: included_count, ..self }
    }

    pub(crate) fn with_groups(self, groups: impl Iterator<Item = (Vec<usize>, Self)>) -> Self {
        Self { groups: groups.collect(), ..self }
    }

    /// From a `FitPlan`: groups of channels, each with the moments of its subset of the samples.
    pub fn get_groups(&self) -> &[(Vec<usize>, Self)] {
        &self.groups
    }

    /// Multiplies each channel's deviations from its mean by its entry of `scales`, and adds `offsets` to the means.
    pub(crate) fn transform_channels(&mut self, scales: &[f64], offsets: &[f64]) {
        let n = self.channels();
        for (index, entry) in self.covariance.iter_mut().enumerate() {
            *entry *= scales[index / n] * scales[index % n];
        }
        self.mean.iter_mut().zip(offsets).for_each(|(mean, offset)| *mean += offset);
        for (members, moments) in &mut self.groups {
            let gather =
                |values: &[f64]| Vec::from_iter(members.iter().filter_map(|&member| values.get(member).copied()));
            moments.transform_channels(&gather(scales), &gather(offsets));
        }
    }

    /// Adds the samples of `other`.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.check_sizes()?;
        other.check_sizes()?;
        let is_empty = |moments: &Self| moments.samples == 0 && moments.groups.is_empty();
        if is_empty(other) {
            return Ok(());
        }
        if is_empty(self) {
            self.clone_from(other);
            return Ok(());
        }
        let n = self.channels();
        if other.channels() != n && self.samples > 0 && other.samples > 0 {
            let [expected, actual] = [n, other.channels()].map(|count| format!("{count} channels"));
            return Err(Error::new_mismatch("the accumulator's channel count", expected, actual));
        }
        // Groups are valid only if they cover all the samples.
        if !self.groups.iter().map(|group| &group.0).eq(other.groups.iter().map(|group| &group.0)) {
            self.groups.clear();
        }
        self.groups.iter_mut().zip(&other.groups).try_for_each(|(group, other)| group.1.merge(&other.1))?;
        if other.samples == 0 {
            return Ok(());
        }
        if self.samples == 0 {
            (self.samples, self.mean, self.covariance) = (other.samples, other.mean.clone(), other.covariance.clone());
            return Ok(());
        }
        self.samples += other.samples;
        let weight = other.samples as f64 / self.samples as f64;
        let delta: Vec<_> = other.mean.iter().zip(&self.mean).map(|(other_mean, mean)| other_mean - mean).collect();
        for row in 0..n {
            self.mean[row] += weight * delta[row];
            let entries = self.covariance[row * n..][..n].iter_mut().zip(&other.covariance[row * n..][..n]);
            for ((entry, other_entry), column_delta) in entries.zip(&delta) {
                *entry += weight * (other_entry - *entry + (1.0 - weight) * (delta[row] * column_delta));
            }
        }
        Ok(())
    }

    /// Validates the sizes, which deserialisation does not.
    pub(crate) fn check_sizes(&self) -> Result<()> {
        let new_error = |reason| Err(Error::InvalidStoredData { name: "covariance accumulator", reason });
        let (n, entry_count) = (self.channels(), self.covariance.len());
        if entry_count != n * n {
            return new_error(format!(
                "its mean and covariance differ in size: {n} channels and {entry_count} entries"
            ));
        }
        self.groups.iter().try_for_each(|(members, moments)| match moments.channels() {
            n if n == members.len() || moments.samples == 0 => moments.check_sizes(),
            n => new_error(format!("a group has {} members and {n} channels", members.len())),
        })
    }

    /// The number of channels, which is 0 before the first block.
    pub fn channels(&self) -> usize {
        self.mean.len()
    }

    /// The number of accumulated samples.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// The mean of each channel.
    pub fn mean(&self) -> &[f64] {
        &self.mean
    }

    /// The covariance, in row-major order.
    pub fn covariance(&self) -> &[f64] {
        &self.covariance
    }
}
