//! A wrong channel count, or channel-major order.
//!
//! In the flat sequence of values, the next sample of a channel follows after a fixed stride: the channel count,
//! or 1 in channel-major order. Values that far apart are similar, since they share an offset and are correlated in
//! time. Neighbouring channels can be more similar still, but not across the end of a row, where the pair is the
//! last channel and the first. So another stride is accepted only if it is better there too.

use std::{f64::consts::GOLDEN_RATIO, ops::Range};

use super::excerpt::Excerpt;
use crate::{ErrorKind, Result, SampleType, recording::RecordingMetadata};

/// Strides are searched up to this, or up to two declared rows if that is more.
const MIN_SEARCH_LIMIT: usize = 1600;
/// A larger multiple of the declared stride could be the period of line noise or of a test tone.
const MAX_MULTIPLE: usize = 4;
/// In Hz. Periodic signals below this are common in valid recordings.
const MAX_INTERFERENCE_FREQUENCY: f64 = 1500.0;
/// The number of pairs from which the distance at each stride is estimated, and of the segments that supply them.
const SEARCH_PAIR_COUNT: usize = 4096;
const SEARCH_SEGMENT_COUNT: usize = 16;
/// Distances within this factor count as equal.
const DISTANCE_TOLERANCE: f32 = 1.06;
const MAX_CANDIDATE_COUNT: usize = 16;
/// The maximum number of rows from which a sign test takes a pair.
const MAX_TEST_ROW_COUNT: usize = 8192;
/// This many consecutive equal values mark blanked or saturated samples.
const BLANK_RUN_LENGTH: usize = 6;
/// A lag in rows at which white or high-pass filtered noise is uncorrelated. It is 1 modulo 2, 3 and 4.
const UNCORRELATED_LAG: usize = 13;
/// The minimum score of a sign test at which one kind of pair is more similar than another.
const MIN_SCORE: f64 = 0.06;
/// The maximum score at which two kinds of pair are equally similar.
const MAX_EQUAL_SCORE: f64 = 0.15;
/// The minimum number of standard deviations at which a score is significant.
const MIN_Z_SCORE: f64 = 4.0;

pub(super) fn check_channel_order(excerpt: &Excerpt, metadata: &RecordingMetadata) -> Result<()> {
    let RecordingMetadata { sample_type, stored_channel_count: channel_count, ref data_path, .. } = *metadata;
    let values = Values { excerpt, sample_type };
    if metadata.is_channel_major {
        let is_interleaved = channel_count > 1 && values.is_better_stride(channel_count, 1);
        let kind = ErrorKind::new_implausible("is_channel_major", Some(&false));
        return if is_interleaved { kind.to_error(data_path, "its channels are probably interleaved") } else { Ok(()) };
    }
    match values.infer_stride(channel_count, metadata.sample_rate) {
        None => Ok(()),
        Some(1) => ErrorKind::new_implausible("is_channel_major", Some(&true))
            .to_error(data_path, "it probably stores one channel after another, unless the channel count is wrong"),
        Some(stride) => {
            let is_factor_of_2 = stride == 2 * channel_count || 2 * stride == channel_count;
            let reason = format!(
                "its channel count is probably {stride}, not {channel_count}, including sync and auxiliary channels{}",
                if is_factor_of_2 { ", unless the sample type is wrong" } else { "" }
            );
            ErrorKind::new_implausible("channel_count", Some(&stride)).to_error(data_path, reason)
        }
    }
}

/// The pairs of values that start in one of `columns` of a row, and are `lag` values apart.
struct Pairs {
    columns: Range<usize>,
    lag: usize,
}

struct SignTest {
    /// The fraction of positive signs minus that of negative signs, without ties.
    score: f64,
    is_significant: bool,
}

impl SignTest {
    fn is_positive(&self) -> bool {
        self.is_significant && self.score > MIN_SCORE
    }

    fn is_balanced(&self) -> bool {
        !self.is_significant || self.score.abs() < MAX_EQUAL_SCORE
    }
}

#[derive(Clone, Copy)]
struct Values<'a> {
    excerpt: &'a Excerpt,
    sample_type: SampleType,
}

impl Values<'_> {
    /// The stride that the values have, if it is not `declared`.
    fn infer_stride(self, declared: usize, sample_rate: f64) -> Option<usize> {
        let distances = self.compute_distances(MIN_SEARCH_LIMIT.max(2 * declared + 1));
        let value_count = self.excerpt.data_bytes / self.sample_type.get_byte_count() as u64;
        let is_candidate = |&stride: &usize| {
            let is_minimum = distances[stride] <= distances[stride + 1]
                && (stride == 1 || distances[stride] < distances[stride - 1]);
            is_minimum
                && stride != declared
                && (stride <= MAX_MULTIPLE * declared || value_count.is_multiple_of(stride as u64))
        };
        let mut strides: Vec<_> = (1..distances.len().saturating_sub(1)).filter(is_candidate).collect();
        // The multiples of a stride are minima too, but no better than the multiples beside them.
        let is_multiple = |stride: usize| {
            let is_no_worse = |other: usize| {
                distances.get(other).is_none_or(|&distance| distance < DISTANCE_TOLERANCE * distances[stride])
            };
            let mut divisors = (2..=stride / 2).filter(|&divisor| stride.is_multiple_of(divisor));
            divisors.any(|divisor| [divisor, (stride - divisor).max(3 * divisor)].into_iter().all(is_no_worse))
        };
        strides.sort_by(|&a, &b| distances[a].total_cmp(&distances[b]));
        let candidates = strides.into_iter().filter(|&stride| !is_multiple(stride)).take(MAX_CANDIDATE_COUNT);
        let better: Vec<_> = candidates.filter(|&stride| self.is_better_stride(stride, declared)).collect();

        let max_multiple = MAX_MULTIPLE.min((sample_rate / MAX_INTERFERENCE_FREQUENCY) as usize);
        let is_conclusive = |&stride: &usize| {
            let multiple = stride / declared;
            !stride.is_multiple_of(declared)
                || multiple <= max_multiple
                    && (distances[declared] > 2.0 * distances[stride] || !self.is_oscillating(declared, multiple))
        };
        let best = *better.iter().find(|stride| is_conclusive(stride))?;
        // Under a wrong channel count, the distance to a neighbouring channel also looks like a stride.
        let is_undominated =
            |&stride: &usize| !better.iter().any(|&other| other != stride && self.is_better_stride(other, stride));
        let stride = better.iter().copied().filter(is_undominated).max().unwrap_or(best);
        // In channel-major order, simultaneous samples are one channel's length apart.
        Some(if (stride * declared) as u64 == value_count { 1 } else { stride })
    }

    /// For each stride from 0 to at most `limit`, the sum of √|difference|, which outliers do not dominate.
    fn compute_distances(self, limit: usize) -> Vec<f32> {
        let Some(first) = self.excerpt.windows.first() else { return Vec::new() };
        let value_count = first.count_values(self.sample_type);
        let limit = limit.min(value_count / 2);
        let pair_count = (SEARCH_PAIR_COUNT / SEARCH_SEGMENT_COUNT).min(value_count - limit);
        let mut distances = vec![0.0; limit + 1];
        for (segment, window) in self.excerpt.windows.iter().cycle().take(SEARCH_SEGMENT_COUNT).enumerate() {
            let start = (value_count - limit - pair_count) * segment / SEARCH_SEGMENT_COUNT;
            let indices = start..start + limit + pair_count;
            let values: Vec<_> = indices.map(|index| window.get_value(self.sample_type, index) as f32).collect();
            for (&value, later) in values.iter().zip(values.windows(limit + 1)) {
                distances.iter_mut().zip(later).for_each(|(distance, other)| *distance += (other - value).abs().sqrt());
            }
        }
        distances
    }

    /// Whether values `stride` apart are more similar than samples of one channel, in rows of `row_length`.
    ///
    /// This must hold equally for the pairs that span one more row end and for the rest, and against the next
    /// sample, the sample that is as many rows away, and an uncorrelated one.
    fn is_better_stride(self, stride: usize, row_length: usize) -> bool {
        let is_closer_than_references = |columns: &Range<usize>, row_lag: usize| {
            let pairs = Pairs { columns: columns.clone(), lag: stride };
            let lags = [1, row_lag.max(1), UNCORRELATED_LAG].map(|rows| rows * row_length);
            // Both ends of a pair serve as the reference, since channels differ in noise level.
            let mut references = lags.into_iter().flat_map(|lag| {
                [0, stride].map(|shift| Pairs { columns: columns.start + shift..columns.end + shift, lag })
            });
            references.all(|reference| self.run_sign_test(&pairs, &reference, row_length).is_positive())
        };
        if stride.is_multiple_of(row_length) {
            return is_closer_than_references(&(0..row_length), 1);
        }
        let (row_lag, boundary) = (stride / row_length, row_length - stride % row_length);
        let [inner, outer] = [0..boundary, boundary..row_length].map(|columns| Pairs { columns, lag: stride });
        is_closer_than_references(&outer.columns, row_lag + 1)
            && is_closer_than_references(&inner.columns, row_lag)
            && self.run_sign_test(&inner, &outer, row_length).is_balanced()
    }

    /// Whether samples fewer than `period` rows apart are anticorrelated, which different channels are not.
    fn is_oscillating(self, row_length: usize, period: usize) -> bool {
        let select_pairs = |row_lag: usize| Pairs { columns: 0..row_length, lag: row_lag * row_length };
        let mut lags = (1..period).flat_map(|lag| [(lag, lag + period), (lag, lag + UNCORRELATED_LAG - 1)]);
        lags.any(|(lag, later)| {
            self.run_sign_test(&select_pairs(later), &select_pairs(lag), row_length).score > MIN_SCORE
        })
    }

    /// Tests whether `pairs` differ less than `reference`. Each row gives one comparison, since those within a row are
    /// not independent.
    fn run_sign_test(self, pairs: &Pairs, reference: &Pairs, row_length: usize) -> SignTest {
        let (mut excess, mut count) = (0.0, 0.0);
        // The golden ratio's multiples cover the columns evenly, and without a period that a stride could share.
        let mut fractions = (0u32..).map(|index| (f64::from(index) * GOLDEN_RATIO).fract());
        let span = (pairs.columns.end + pairs.lag).max(reference.columns.end + reference.lag) + BLANK_RUN_LENGTH;
        for window in &self.excerpt.windows {
            let compute_difference = |index: usize, lag: usize| {
                let get_value = |index: usize| window.get_value(self.sample_type, index);
                // A longer lag spans more edges of blanked or saturated rows, in which all channels are equal.
                let is_blanked =
                    |index: usize| (1..BLANK_RUN_LENGTH).all(|step| get_value(index + step) == get_value(index));
                if is_blanked(index) || is_blanked(index + lag) {
                    f64::NAN
                } else {
                    (get_value(index + lag) - get_value(index)).abs()
                }
            };
            let first_value = window.offset / self.sample_type.get_byte_count() as u64;
            let first_row = (first_value.next_multiple_of(row_length as u64) - first_value) as usize;
            let rows = (first_row..window.count_values(self.sample_type).saturating_sub(span)).step_by(row_length);
            for (row, fraction) in rows.take(MAX_TEST_ROW_COUNT / self.excerpt.windows.len()).zip(&mut fractions) {
                let [column, reference_column] = [pairs, reference]
                    .map(|Pairs { columns, .. }| columns.start + (fraction * columns.len() as f64) as usize);
                let advantage = compute_difference(row + reference_column, reference.lag)
                    - compute_difference(row + column, pairs.lag);
                if advantage.abs() > 0.0 {
                    (excess, count) = (excess + advantage.signum(), count + 1.0);
                }
            }
        }
        SignTest { score: excess / count, is_significant: f64::abs(excess) > MIN_Z_SCORE * f64::sqrt(count) }
    }
}
