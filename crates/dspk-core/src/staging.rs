//! Staging memory for uploads, which avoids an extra copy and page faults.

use std::{
    mem::{MaybeUninit, take},
    slice,
    sync::{Mutex, MutexGuard, PoisonError},
};

use cubecl::{
    bytes::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes},
    prelude::Client,
};

use crate::{Result, memory::allocate_zeroed};

/// The number of allocations that the pool retains, and the maximum length of one in words.
const POOL_CAPACITY: usize = 4;
const MAX_POOLED_WORDS: usize = 8 << 20;

fn lock_pool() -> MutexGuard<'static, Vec<Vec<u64>>> {
    static STAGING_POOL: Mutex<Vec<Vec<u64>>> = Mutex::new(Vec::new());
    STAGING_POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `len` bytes of unspecified content: pinned where the runtime has such memory, else pageable.
pub(crate) fn allocate_staging_bytes(client: &Client, len: usize) -> Result<Bytes> {
    let mut bytes = PooledAllocation::allocate_bytes(len, false)?;
    client.staging([&mut bytes].into_iter(), false);
    if matches!(bytes.property(), AllocationProperty::Pinned) {
        return Ok(bytes);
    }
    drop(bytes);
    PooledAllocation::allocate_bytes(len, true)
}

struct PooledAllocation {
    words: Vec<u64>,
    /// CubeCL provides pinned memory only by copying existing bytes into it. That copy would take
    /// longer than the transfer, so a placeholder allocation skips it.
    needs_copy: bool,
}

impl PooledAllocation {
    fn allocate_bytes(len: usize, needs_copy: bool) -> Result<Bytes> {
        let word_count = len.div_ceil(size_of::<u64>());
        let pooled = lock_pool().pop().filter(|pooled| pooled.len() >= word_count);
        let words = pooled.map_or_else(|| allocate_zeroed(word_count), Ok)?;
        // SAFETY: the controller owns at least `len` initialised bytes.
        Ok(unsafe { Bytes::from_controller(Box::new(Self { words, needs_copy }), len) })
    }
}

impl Drop for PooledAllocation {
    fn drop(&mut self) {
        let mut pool = lock_pool();
        if pool.len() < POOL_CAPACITY && self.words.len() <= MAX_POOLED_WORDS {
            pool.push(take(&mut self.words));
        }
    }
}

impl AllocationController for PooledAllocation {
    fn alloc_align(&self) -> usize {
        align_of::<u64>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Native
    }

    unsafe fn memory_mut(&mut self, _: AccessPolicy) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        // SAFETY: the range is the vector's own, and the caller writes only initialised bytes.
        Ok(unsafe { slice::from_raw_parts_mut(self.words.as_mut_ptr().cast(), size_of_val(&self.words[..])) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: the range is the vector's own.
        Ok(unsafe { slice::from_raw_parts(self.words.as_ptr().cast(), size_of_val(&self.words[..])) })
    }

    unsafe fn copy_into(&self, target: &mut [u8]) {
        if self.needs_copy {
            target.copy_from_slice(&bytemuck::cast_slice(&self.words)[..target.len()]);
        }
    }
}
