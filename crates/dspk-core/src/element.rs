use std::fmt::{Debug, Display};

use cubecl::{ir::ElemType, prelude::Scalar};

mod sealed {
    pub trait Sealed {}
}

/// A type that a [`Buffer`](crate::Buffer) can store.
pub trait Element: bytemuck::Pod + Debug + Send + Sync + sealed::Sealed {
    /// CubeCL's name for the type.
    fn elem_type() -> ElemType;
}

macro_rules! impl_element {
    ($($element:ty),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            fn elem_type() -> ElemType {
                <$element>::elem_type_native()
            }
        }
    )*};
}
impl_element!(u8, i16, u16, i32, u32, f32, f64);

/// `f32` or `f64`.
pub trait Real: Element + num_traits::Float + Into<f64> + Display {
    /// The nearest value to `value`.
    fn from_f64(value: f64) -> Self;
}

impl Real for f32 {
    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    fn from_f64(value: f64) -> Self {
        value
    }
}
