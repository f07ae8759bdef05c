//! Uploads through wgpu that are filled in place.
//!
//! CubeCL's uploads create a staging buffer each time, and copy into it on the thread that also launches kernels.

use std::{io, ops::RangeInclusive, sync::Arc};

use cubecl::{
    future::block_on,
    server::Handle,
    wgpu::{AutoCompiler, WgpuServer, wgpu},
};

use super::wgpu_queue::{Queue, lock_mutex};
use crate::{Device, Error, Result};

/// A smaller upload gains nothing, and pooled buffers for larger ones would retain too much memory.
const UPLOAD_BYTES: RangeInclusive<usize> = 1 << 20..=64 << 20;
const POOL_CAPACITY: usize = 6;

pub(crate) struct Uploader(Arc<Queue>);

impl Uploader {
    pub fn new(device: &Device, len: usize) -> Option<Self> {
        if UPLOAD_BYTES.contains(&len) { Queue::from_client(device.client()).map(Self) } else { None }
    }

    /// Writes all of `target`, which is new on the current stream.
    pub fn upload(self, device: &Device, target: Handle, fill: impl FnOnce(&mut [u8]) -> io::Result<()>) -> Result<()> {
        let len = target.size_in_used();
        let staging = self.take_pooled_buffer(len).map_or_else(|| self.create_buffer(len), Ok)?;
        let mut view = staging.get_mapped_range_mut(..len).map_err(|error| Error::Device(error.to_string()))?;
        // SAFETY: wgpu zeroed the memory, and nothing else uses it while the view lives.
        fill(unsafe { view.slice(..).as_raw_ptr().as_mut() })?;
        drop(view);
        staging.unmap();

        // Queued kernels may still use the memory that `target` reuses.
        device.flush()?;
        let resource = device.run_blocking_call(|client| client.get_resource::<WgpuServer<AutoCompiler>>(target))?;
        let mut encoder = self.0.setup.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(&staging, 0, &resource.resource().buffer, resource.resource().offset, len);
        self.0.setup.queue.submit([encoder.finish()]);
        staging.clone().map_async(wgpu::MapMode::Write, .., move |mapped| {
            if mapped.is_ok() {
                self.return_to_pool(staging);
            }
        });
        Ok(())
    }

    fn take_pooled_buffer(&self, len: u64) -> Option<wgpu::Buffer> {
        let mut pool = lock_mutex(&self.0.staging_pool);
        pool.iter().position(|buffer| buffer.size() >= len).map(|index| pool.remove(index))
    }

    fn create_buffer(&self, len: u64) -> Result<wgpu::Buffer> {
        let error_scope = self.0.setup.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let staging = self.0.setup.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: len.next_multiple_of(*UPLOAD_BYTES.start() as u64),
            usage: wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC,
            mapped_at_creation: true,
        });
        block_on(error_scope.pop()).map_or(Ok(staging), |_| Err(Error::new_out_of_memory(len)))
    }

    fn return_to_pool(&self, staging: wgpu::Buffer) {
        let mut pool = lock_mutex(&self.0.staging_pool);
        pool.insert(0, staging);
        pool.truncate(POOL_CAPACITY);
    }
}
