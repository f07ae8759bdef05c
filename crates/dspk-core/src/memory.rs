//! Allocation on a device and on the host, with exhaustion reported as an error.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytemuck::{Zeroable, try_zeroed_vec};
use cubecl::{MemoryScope, prelude::Client, server::Handle};

use crate::{Device, Error, Result, Runtime, panic_monitor::ALLOCATION_MARKER};

/// Every later page of a pool is as large as its largest buffer so far, so larger buffers bypass it.
const MAX_POOLED_BYTES: usize = 1 << 30;

/// Device memory with unspecified contents. A failure may be reported only when the handle is read.
pub(crate) fn allocate_device_memory(device: &Device, byte_count: usize) -> Result<Handle> {
    let client = device.client();
    let needs_own_allocation = device.has_bounds_checks() && device.runtime() != Runtime::Wgpu;
    if byte_count <= MAX_POOLED_BYTES && !needs_own_allocation {
        let handle = reserve_handle(device, byte_count);
        // A failure frees the pool's empty pages, so a retry may succeed. The check costs a round trip to the device
        // thread, so it is skipped until an allocation has failed.
        let has_failed =
            device.has_allocation_failed() && device.run_blocking_call(|client| client.check([&handle])).is_err();
        return Ok(if has_failed { reserve_handle(device, byte_count) } else { handle });
    }
    // Linux overcommits memory, and then kills the process.
    if device.capabilities().cpu_core_count.is_some() && exceeds_capacity(client, byte_count as u64) {
        return Err(Error::new_out_of_memory(byte_count as u64));
    }
    let reserve = |()| catch_unwind(AssertUnwindSafe(|| reserve_handle(device, byte_count))).ok();
    // CubeCL sets the allocation mode of the thread's stream, not of the client's.
    let stream = device.get_stream_id();
    let reserve_dedicated = || stream.executes(|| client.memory_dedicated_allocation((), reserve));
    let handle = device.run_blocking_call(|client| client.exclusive(reserve_dedicated))?;
    let handle = handle.ok_or_else(|| Error::new_out_of_memory(byte_count as u64))?;
    device.run_blocking_call(|client| client.check([&handle]))?;
    Ok(handle)
}

fn exceeds_capacity(client: &Client, byte_count: u64) -> bool {
    let bytes_in_use = client.memory_report(MemoryScope::Device).usage().bytes_in_use;
    client.properties().memory.max_memory().is_some_and(|capacity| bytes_in_use + byte_count > capacity)
}

fn reserve_handle(device: &Device, byte_count: usize) -> Handle {
    let client = device.client();
    match device.runtime() {
        // wgpu panics when it is out of memory, and the panic hook must recognise that as recoverable.
        Runtime::Wgpu => ALLOCATION_MARKER.executes(|| client.empty(byte_count)),
        _ => client.empty(byte_count),
    }
}

/// `byte_count` rounded up by at most an eighth on wgpu, which retains a staging buffer for every read that is longer
/// than all earlier ones. Gradually growing results would otherwise exhaust host memory.
pub(crate) fn round_to_size_class(device: &Device, byte_count: usize) -> usize {
    let rounded = byte_count.next_multiple_of((byte_count.next_power_of_two() / 16).max(1));
    let is_within_limit = (rounded as u64) < device.capabilities().max_buffer_bytes;
    if device.runtime() == Runtime::Wgpu && is_within_limit { rounded } else { byte_count }
}

/// `len` zeros on the host, or an error if the allocation fails.
pub fn allocate_zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    let describe = || format!("not enough host memory: cannot allocate {} bytes", len.saturating_mul(size_of::<T>()));
    try_zeroed_vec(len).map_err(|()| io::Error::new(io::ErrorKind::OutOfMemory, describe()).into())
}
