//! Reading buffers on the host.

use std::ops::Deref;

use cubecl::{bytes::Bytes, server::Handle};

use crate::{
    Buffer, CancellationToken, Device, Element, Result,
    checks::check_length,
    copy_parallel,
    memory::{allocate_zeroed, round_to_size_class},
};

/// The contents of a [`Buffer`] as a slice. Later writes to the buffer's clones do not change it.
pub struct HostView<T> {
    bytes: Option<Bytes>,
    /// Prevents the pool from reusing memory that `bytes` may point into.
    buffer: Buffer<T>,
}

impl<T: Element> HostView<T> {
    /// On a CPU, `bytes` is the buffer's own memory, so it is copied unless `buffer` is its only owner.
    fn new(mut bytes: Option<Bytes>, buffer: Buffer<T>) -> Result<Self> {
        if buffer.device().capabilities().cpu_core_count.is_some() && buffer.is_shared() && !buffer.is_empty() {
            bytes = Some(Bytes::from_elems(copy_to_vec(cast_contents(&bytes, &buffer))?));
        }
        Ok(Self { bytes, buffer })
    }
}

impl<T: Element> Deref for HostView<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        cast_contents(&self.bytes, &self.buffer)
    }
}

impl<T: Element> Buffer<T> {
    /// Waits for the work that writes this buffer, and copies its contents to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let [bytes] = read_handles(self.device(), [self.get_read_handle()])?;
        copy_to_vec(cast_contents(&bytes, self))
    }

    /// [`to_vec`](Self::to_vec) into `target`, which must have the buffer's length.
    pub fn copy_to_slice(&self, target: &mut [T]) -> Result<()> {
        check_length("elements in the target slice", self.len(), target.len())?;
        let [bytes] = read_handles(self.device(), [self.get_read_handle()])?;
        copy_parallel(cast_contents(&bytes, self), target);
        Ok(())
    }

    /// [`to_vec`](Self::to_vec) without its final copy. The CPU runtime still copies if the memory is shared.
    pub fn into_host(self) -> Result<HostView<T>> {
        let [bytes] = read_handles(self.device(), [self.get_read_handle()])?;
        HostView::new(bytes, self)
    }

    /// [`into_host`](Self::into_host) for two buffers, in one round trip to the device.
    pub fn into_host_with<U: Element>(self, other: Buffer<U>) -> Result<(HostView<T>, HostView<U>)> {
        self.device().check_same_device(&other)?;
        let [bytes, other_bytes] = read_handles(self.device(), [self.get_read_handle(), other.get_read_handle()])?;
        Ok((HostView::new(bytes, self)?, HostView::new(other_bytes, other)?))
    }

    /// Queues a copy to the host, and returns a function that waits for it. Work that is queued in between keeps the
    /// device occupied. The buffer must not be empty.
    pub fn start_read(&self) -> Result<impl FnOnce() -> Result<HostView<T>>> {
        CancellationToken::check_current()?;
        let device = self.device();
        let pending = device.run_blocking_call(|_| Ok(device.client().read_async(vec![self.get_read_handle()])))?;
        Ok(move || HostView::new(device.run_blocking_call(|_| device.wait_for(pending))?.pop(), self.clone()))
    }

    fn get_read_handle(&self) -> Handle {
        self.truncate_handle(round_to_size_class(self.device(), self.get_padded_bytes()))
    }
}

/// The contents of each of `handles`, or `None` for an empty one.
fn read_handles<const N: usize>(device: &Device, handles: [Handle; N]) -> Result<[Option<Bytes>; N]> {
    CancellationToken::check_current()?;
    let has_contents = |handle: &Handle| handle.size_in_used() > 0;
    let requested: Vec<_> = handles.iter().filter(|handle| has_contents(handle)).cloned().collect();
    let mut contents = match requested.is_empty() {
        true => Vec::new().into_iter(),
        false => device.run_blocking_call(|client| device.wait_for(client.read_async(requested)))?.into_iter(),
    };
    Ok(handles.map(|handle| has_contents(&handle).then(|| contents.next()).flatten()))
}

fn cast_contents<'a, T: Element>(bytes: &'a Option<Bytes>, buffer: &Buffer<T>) -> &'a [T] {
    bytes.as_ref().map_or(&[], |bytes| bytemuck::cast_slice(&bytes[..buffer.len() * size_of::<T>()]))
}

fn copy_to_vec<T: Element>(values: &[T]) -> Result<Vec<T>> {
    let mut copy = allocate_zeroed(values.len())?;
    copy_parallel(values, &mut copy);
    Ok(copy)
}
