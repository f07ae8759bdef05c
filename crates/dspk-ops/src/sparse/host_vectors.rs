//! Allocation and parallel passes for long vectors on the host.

use rayon::prelude::*;

use crate::tuning::sparse::HOST_CHUNK_LEN;

/// An empty vector with this `capacity`. It requests huge pages, because faulting in small pages takes longer
/// than a typical pass over them.
pub(super) fn reserve_vector<T>(capacity: usize) -> Vec<T> {
    let vector = Vec::<T>::with_capacity(capacity);
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE_BYTES: usize = 2 << 20;
        let offset = vector.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
        let bytes = (capacity * size_of::<T>()).saturating_sub(offset) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        if bytes > 0 {
            // SAFETY: the range is within the allocation, and the advice does not change its contents.
            unsafe { libc::madvise(vector.as_ptr().byte_add(offset).cast_mut().cast(), bytes, libc::MADV_HUGEPAGE) };
        }
    }
    vector
}

pub(super) fn allocate_indices(len: usize) -> Vec<u32> {
    let mut indices = reserve_vector(len);
    indices.resize(len, 0);
    indices
}

pub(super) fn collect_parallel<T: Send>(items: impl IndexedParallelIterator<Item = T>) -> Vec<T> {
    let mut vector = reserve_vector(items.len());
    items.with_min_len(HOST_CHUNK_LEN).collect_into_vec(&mut vector);
    vector
}

/// The index of the first item that `is_invalid`. Such items are rare, so each chunk is tested without a branch.
pub(super) fn find_invalid<T: Copy + Sync>(items: &[T], is_invalid: impl Fn(T) -> bool + Sync) -> Option<usize> {
    let has_invalid = |chunk: &[T]| chunk.iter().fold(false, |any, &item| any | is_invalid(item));
    let chunk_index = items.par_chunks(HOST_CHUNK_LEN).position_first(has_invalid)?;
    (chunk_index * HOST_CHUNK_LEN..items.len()).find(|&index| is_invalid(items[index]))
}

/// The exclusive prefix sum of `lengths`, followed by their total.
pub(super) fn compute_prefix_sum(lengths: impl ExactSizeIterator<Item = u32>) -> Vec<u32> {
    let (mut offsets, mut total) = (reserve_vector(lengths.len() + 1), 0);
    offsets.push(0);
    offsets.extend(lengths.map(|length| {
        total += length;
        total
    }));
    offsets
}
