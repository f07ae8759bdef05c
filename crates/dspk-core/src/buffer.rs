use std::{fmt, io, marker::PhantomData, ops::Range};

use cubecl::{bytes::Bytes, prelude::BufferArg, server::Handle};

use crate::{
    Device, Element, Error, Result,
    checks::{check_length, check_parameter, check_range},
    copy_parallel,
    memory::{allocate_device_memory, allocate_zeroed, round_to_size_class},
    staging::allocate_staging_bytes,
};

/// The maximum element count of a buffer: kernels index in 32 bits.
pub const MAX_ELEMENTS: usize = 1 << 31;

/// wgpu copies only multiples of 32-bit words.
const WORD_BYTES: usize = 4;

/// Below the minimum, obtaining pinned memory takes longer than it saves. The maximum exists because pinned memory is
/// never returned to the system.
const MIN_PINNED_BYTES: usize = 16 << 10;
const MAX_PINNED_BYTES: usize = 1 << 30;

/// A row-major array of `T` on a device.
///
/// Clones and views share the memory. [`write`](Self::write) copies on write, so it changes no other buffer.
#[derive(Clone)]
pub struct Buffer<T> {
    device: Device,
    handle: Handle,
    shape: Vec<usize>,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// Allocates an array with unspecified contents.
    pub fn empty(device: &Device, shape: &[usize]) -> Result<Self> {
        let byte_count = Self::compute_byte_count(device, shape)?.max(64);
        Self::from_handle(device, allocate_device_memory(device, round_to_size_class(device, byte_count))?, shape)
    }

    /// Moves `data` to the device.
    pub fn from_vec(device: &Device, data: Vec<T>, shape: &[usize]) -> Result<Self> {
        let buffer = Self::empty(device, shape)?;
        buffer.write_in_place(data)?;
        Ok(buffer)
    }

    /// Uploads what `fill` writes, directly into the memory that the device reads from. It must write every element.
    pub fn from_fill_fn(
        device: &Device, shape: &[usize], fill: impl FnOnce(&mut [T]) -> io::Result<()>,
    ) -> Result<Self> {
        let buffer = Self::empty(device, shape)?;
        let byte_count = buffer.len() * size_of::<T>();
        #[cfg(feature = "wgpu")]
        if let Some(uploader) = crate::backend::wgpu_upload::Uploader::new(device, byte_count) {
            let target = buffer.truncate_handle(buffer.get_padded_bytes());
            uploader.upload(device, target, |bytes| fill(bytemuck::cast_slice_mut(&mut bytes[..byte_count])))?;
            return Ok(buffer);
        }
        if byte_count > MAX_PINNED_BYTES {
            let mut data = allocate_zeroed(buffer.len())?;
            fill(&mut data)?;
            buffer.write_in_place(data)?;
        } else if byte_count > 0 {
            let mut bytes = allocate_staging_bytes(device.client(), buffer.get_padded_bytes())?;
            fill(bytemuck::cast_slice_mut(&mut bytes[..byte_count]))?;
            buffer.write_bytes(bytes);
        }
        Ok(buffer)
    }

    /// Uploads the concatenation of `slices`.
    pub fn from_slices(device: &Device, slices: &[&[T]], shape: &[usize]) -> Result<Self> {
        check_element_count(slices.iter().map(|slice| slice.len()).sum(), shape)?;
        Self::from_fill_fn(device, shape, |mut remaining| {
            for slice in slices {
                let (target, tail) = remaining.split_at_mut(slice.len());
                copy_parallel(slice, target);
                remaining = tail;
            }
            Ok(())
        })
    }

    /// Wraps memory that the caller's own CubeCL code allocated on `device`, without a copy.
    pub fn from_handle(device: &Device, handle: Handle, shape: &[usize]) -> Result<Self> {
        let (byte_count, available_bytes) = (Self::compute_byte_count(device, shape)?, handle.size_in_used());
        if handle.service != device.client().service_id() {
            return Err(Error::new_mismatch("the handle's device", device, "another device"));
        }
        let (offset, alignment) = (handle.offset_start.unwrap_or(0), device.client().properties().memory.alignment);
        let expected = format_args!("aligned to {alignment} bytes");
        check_parameter(offset.is_multiple_of(alignment), "the handle's byte offset", offset, expected)?;
        let expected = format_args!("at least {byte_count} bytes for shape {shape:?}");
        check_parameter(available_bytes >= byte_count as u64, "the handle's size", available_bytes, expected)?;
        Ok(Self { device: device.clone(), handle, shape: shape.to_vec(), element: PhantomData })
    }

    /// The size of an array of `shape`, padded to a word, or an error if `device` cannot store it.
    fn compute_byte_count(device: &Device, shape: &[usize]) -> Result<usize> {
        let capabilities = device.capabilities();
        if T::elem_type() == f64::elem_type() && !capabilities.has_float64 {
            return Err(Error::NoFloat64 { device: device.to_string() });
        }
        let len = count_elements(shape);
        let limit = (capabilities.max_buffer_bytes as usize / size_of::<T>()).min(MAX_ELEMENTS);
        if len > limit {
            let message = format!("shape {shape:?} is over the limit of {limit} elements for one buffer on {device}");
            return Err(Error::OutOfMemory(message));
        }
        Ok((len * size_of::<T>()).next_multiple_of(WORD_BYTES))
    }

    /// Replaces the contents of this buffer. If its memory is shared, it moves to a new allocation first.
    pub fn write(&mut self, data: Vec<T>) -> Result<()> {
        if !self.is_shared() {
            return self.write_in_place(data);
        }
        *self = Self::from_vec(&self.device, data, &self.shape)?;
        Ok(())
    }

    fn write_in_place(&self, mut data: Vec<T>) -> Result<()> {
        check_element_count(data.len(), &self.shape)?;
        if !data.is_empty() {
            data.resize(self.get_padded_bytes() / size_of::<T>(), T::zeroed());
            self.write_bytes(Bytes::from_elems(data));
        }
        Ok(())
    }

    fn write_bytes(&self, bytes: Bytes) {
        self.device.client().write(&self.truncate_handle(self.get_padded_bytes()), bytes);
    }

    /// Whether a clone, a view or a caller's handle refers to the same allocation.
    pub(crate) fn is_shared(&self) -> bool {
        !self.handle.can_mut()
    }

    pub(crate) fn get_padded_bytes(&self) -> usize {
        (self.len() * size_of::<T>()).next_multiple_of(WORD_BYTES)
    }

    /// The handle may be longer than the contents, and a copy must match the length of its handle.
    pub(crate) fn truncate_handle(&self, byte_count: usize) -> Handle {
        self.handle.clone().offset_end(self.handle.size_in_used().saturating_sub(byte_count as u64))
    }

    /// A view with another `shape` of the same element count.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        check_element_count(self.len(), shape)?;
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }

    /// A view of the first `row_count` entries along the first axis.
    pub fn slice_leading_rows(&self, row_count: usize) -> Result<Self> {
        let Some((&max_row_count, row_shape)) = self.shape.split_first() else {
            return Err(Error::new_shape_mismatch("a buffer", "(rows, ...)", &self.shape));
        };
        check_range("row_count", row_count, 0, max_row_count)?;
        Ok(Self { shape: [&[row_count], row_shape].concat(), ..self.clone() })
    }

    /// A view of `rows` along the first axis. Its byte offset must be a multiple of the device's alignment, which is
    /// at most 512.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Self> {
        let leading = self.slice_leading_rows(rows.end)?;
        let shape = [&[rows.len()], &self.shape[1..]].concat();
        let offset = (leading.len() - count_elements(&shape)) * size_of::<T>();
        let handle = leading.truncate_handle(leading.get_padded_bytes()).offset_start(offset as u64);
        Self::from_handle(&self.device, handle, &shape)
    }

    /// The same memory as bytes.
    pub fn into_bytes(self) -> Result<Buffer<u8>> {
        let byte_count = self.len() * size_of::<T>();
        Buffer::from_handle(&self.device, self.handle, &[byte_count])
    }

    /// Reports whether the work that writes this buffer was queued successfully, without waiting for it.
    pub fn check(&self) -> Result<()> {
        self.device.run_blocking_call(|client| client.check([&self.handle]))
    }

    /// Waits for the work that writes this buffer, and reports whether any of it failed.
    pub fn wait(&self) -> Result<()> {
        self.device.run_blocking_call(|client| self.device.wait_for(client.sync_buffers([&self.handle])))
    }

    /// The buffer as a kernel argument.
    pub fn as_arg(&self) -> BufferArg {
        // SAFETY: every constructor checks that the handle contains `len` elements.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.len()) }
    }

    /// Whether both are in the same allocation, which a kernel must not bind as both input and output.
    pub fn shares_memory_with<U>(&self, other: &Buffer<U>) -> bool {
        self.handle.clone().binding().claim_key().0 == other.handle.clone().binding().claim_key().0
    }

    /// The CubeCL handle, for your own kernels.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// The device that stores the buffer.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        count_elements(&self.shape)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Device {
    /// Copies `data` to the device as a row-major array of `shape`.
    pub fn upload<T: Element>(&self, data: &[T], shape: &[usize]) -> Result<Buffer<T>> {
        match size_of_val(data) < MIN_PINNED_BYTES {
            true => Buffer::from_vec(self, data.to_vec(), shape),
            false => Buffer::from_slices(self, &[data], shape),
        }
    }

    /// Copies `data` to the device as a one-dimensional array.
    pub fn upload_vector<T: Element>(&self, data: &[T]) -> Result<Buffer<T>> {
        self.upload(data, &[data.len()])
    }

    /// Fails unless `buffer` is on this device.
    pub fn check_same_device<T: Element>(&self, buffer: &Buffer<T>) -> Result<()> {
        if buffer.device().client().service_id() == self.client().service_id() {
            return Ok(());
        }
        Err(Error::new_mismatch("the buffer's device", self, buffer.device()))
    }
}

fn check_element_count(len: usize, shape: &[usize]) -> Result<()> {
    check_length(format_args!("elements for shape {shape:?}"), count_elements(shape), len)
}

fn count_elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &axis_len| count.saturating_mul(axis_len))
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}>{:?} on {}", std::any::type_name::<T>(), self.shape, self.device)
    }
}
