//! Element-wise operations on buffers.

use dspk_core::{Buffer, Element, LaunchGeometry, Real, Result};
use dspk_kernels::sparse::arrays::{fill_words, gather_arrays, get_signed_word_type};

use crate::launch::launch;

/// Sets every bit of `buffer` to `bit`. With all bits set, an index is `NONE` and a float is pending.
pub(super) fn fill_bits<T: Element>(buffer: &Buffer<T>, bit: bool) {
    let (device, word_type) = (buffer.device(), get_signed_word_type::<T>());
    let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), buffer.len());
    // In bounds: the words are as large as the buffer's elements.
    launch!(device, geometry, fill_words(buffer.as_arg(), buffer.len(), -i32::from(bit), geometry.mapping, word_type));
}

/// `source[k][indices[i]]` at `[k][i]`. `indices` must be a permutation of the last axis of `source`.
pub(super) fn permute_arrays<F: Real>(source: &Buffer<F>, indices: &Buffer<u32>) -> Result<Buffer<F>> {
    let (device, target) = (source.device(), Buffer::empty(source.device(), source.shape())?);
    if !source.is_empty() {
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), source.len());
        let (len, count, mapping) = (indices.len(), source.len() / indices.len(), geometry.mapping);
        device.throttle_launches()?;
        // In bounds: both buffers have `count` arrays of `len` elements, and each index is less than `len`.
        launch!(
            device,
            geometry,
            gather_arrays(source.as_arg(), indices.as_arg(), target.as_arg(), len, count, mapping, F::elem_type())
        );
    }
    Ok(target)
}
