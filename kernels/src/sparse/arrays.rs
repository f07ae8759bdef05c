//! Element-wise operations on buffers.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::indexing::get_item_index;

/// `target[k][i] = source[k][indices[i]]`, for `array_count` arrays of `array_len` elements.
#[cube(launch, launch_unchecked)]
pub fn gather_arrays<F: Float>(
    source: &[F], indices: &[u32], target: &mut [F], array_len: usize, array_count: usize,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let index = get_item_index(mapping);
    if index < array_len * array_count {
        let position = index % array_len;
        target[index] = source[index - position + indices[position] as usize];
    }
}

/// Sets the first `len` words of `target` to the sign extension of `value`.
#[cube(launch, launch_unchecked)]
pub fn fill_words<W: Int>(
    target: &mut [W], len: usize, value: i32, #[comptime] mapping: WorkMapping, #[define(W)] _word: ElemType,
) {
    let index = get_item_index(mapping);
    if index < len {
        target[index] = W::cast_from(value);
    }
}

/// The signed integer type that is as large as `T`.
pub fn get_signed_word_type<T>() -> ElemType {
    if size_of::<T>() == 4 { i32::elem_type_native() } else { i64::elem_type_native() }
}

/// The unsigned integer type that is as large as `T`.
pub fn get_unsigned_word_type<T>() -> ElemType {
    if size_of::<T>() == 4 { u32::elem_type_native() } else { u64::elem_type_native() }
}
