//! Lists of half-open ranges.

use std::ops::Range;

/// Appends `range`, or extends the last range if that ends at its start.
pub(crate) fn append_range<T: PartialEq>(ranges: &mut Vec<Range<T>>, range: Range<T>) {
    match ranges.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

/// `ranges` in the same order, with adjacent ones merged.
pub(crate) fn join_ranges<T: PartialEq>(ranges: impl IntoIterator<Item = Range<T>>) -> Vec<Range<T>> {
    let mut joined = Vec::new();
    ranges.into_iter().for_each(|range| append_range(&mut joined, range));
    joined
}
