use rayon::prelude::*;

/// Bytes per parallel task.
const CHUNK_BYTES: usize = 1 << 18;

/// A copy of up to this size finishes before a worker thread could wake.
const MAX_SERIAL_BYTES: usize = 2 << 20;

/// `to.copy_from_slice(from)`, on all cores, because one core cannot saturate a GPU's bus.
pub fn copy_parallel<T: Copy + Send + Sync>(from: &[T], to: &mut [T]) {
    assert_eq!(from.len(), to.len());
    if size_of_val(to) <= MAX_SERIAL_BYTES {
        return to.copy_from_slice(from);
    }
    let chunk_len = CHUNK_BYTES.div_ceil(size_of::<T>());
    to.par_chunks_mut(chunk_len).zip(from.par_chunks(chunk_len)).for_each(|(to, from)| to.copy_from_slice(from));
}
