//! Ranges of samples.

use std::ops::Range;

use dspk_core::{Result, checks::check_limit};

/// Maximum blocks in one pass over a recording, which are listed before it starts.
const MAX_BLOCK_COUNT: usize = 1 << 24;

pub(crate) fn check_block_count(sample_count: u64, block_len: usize) -> Result<()> {
    let name = format_args!("for {sample_count} samples in blocks of {block_len}, the block count");
    check_limit(name, sample_count.div_ceil(block_len as u64) as usize, MAX_BLOCK_COUNT)
}

/// The rows of `samples` in a block that starts at `first_sample`.
pub(crate) fn get_rows(samples: &Range<u64>, first_sample: u64) -> Range<usize> {
    (samples.start - first_sample) as usize..(samples.end - first_sample) as usize
}

/// Splits `range` at `origin` plus each multiple of `chunk_len`.
pub(crate) fn split_range(range: Range<u64>, chunk_len: usize, origin: u64) -> Vec<Range<u64>> {
    let aligned_start = range.start - (range.start - origin) % chunk_len as u64;
    let get_chunk = |start: u64| start.max(range.start)..range.end.min(start + chunk_len as u64);
    (aligned_start..range.end).step_by(chunk_len).map(get_chunk).collect()
}

pub(crate) fn count_samples(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// At most `count` evenly spaced indices below `len`.
pub(crate) fn select_evenly(count: u64, len: u64) -> impl Iterator<Item = u64> + Clone {
    let count = count.min(len);
    (0..count).map(move |index| (2 * index + 1) * len / (2 * count))
}

/// At most `count` evenly spaced subranges of `ranges`, each of `len` samples or the maximum length in `ranges`.
pub(crate) fn select_excerpts(ranges: &[Range<u64>], count: u64, len: usize) -> Vec<Range<u64>> {
    let get_len = |range: &Range<u64>| range.end - range.start;
    let len = ranges.iter().map(get_len).max().unwrap_or(0).clamp(1, len as u64);
    let mut indices = select_evenly(count, ranges.iter().map(|range| get_len(range) / len).sum()).peekable();
    let (mut excerpts, mut first_index) = (Vec::new(), 0);
    for range in ranges {
        let end_index = first_index + get_len(range) / len;
        while let Some(index) = indices.next_if(|&index| index < end_index) {
            let start = range.start + (index - first_index) * len;
            excerpts.push(start..start + len);
        }
        first_index = end_index;
    }
    excerpts
}
