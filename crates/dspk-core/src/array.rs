//! Conversions between buffers and `ndarray` arrays.

use ndarray::{Array, ArrayRef, ArrayViewMut, Dimension, IxDyn};

use crate::{Buffer, Device, Element, Error, Result};

impl<T: Element> Buffer<T> {
    /// Uploads `array`, which may have any memory order and strides, as a row-major buffer of the same shape.
    pub fn from_ndarray<D: Dimension>(device: &Device, array: &ArrayRef<T, D>) -> Result<Self> {
        match array.as_slice() {
            Some(data) => device.upload(data, array.shape()),
            None => Self::from_fill_fn(device, array.shape(), |target| {
                ArrayViewMut::from_shape(array.raw_dim(), target).map_err(std::io::Error::other)?.assign(array);
                Ok(())
            }),
        }
    }

    /// Copies the contents to an array, whose dimension `D` must have the buffer's number of axes.
    pub fn to_ndarray<D: Dimension>(&self) -> Result<Array<T, D>> {
        let expected = format_args!("({} axes)", D::NDIM.unwrap_or(self.shape().len()));
        Array::from_shape_vec(IxDyn(self.shape()), self.to_vec()?)
            .and_then(Array::into_dimensionality)
            .map_err(|_| Error::new_shape_mismatch("a buffer", expected, self.shape()))
    }
}
