//! Exact scaling by powers of two.

use cubecl::prelude::*;

use super::float_bits::{get_float_format, make_power_of_two, prevent_reassociation};

/// A power of two, in two factors because it may overflow one.
#[derive(CubeType)]
pub struct Scale<F: Float, N: Size> {
    first: Vector<F, N>,
    second: Vector<F, N>,
}

#[cube]
impl<F: Float, N: Size> Scale<F, N> {
    /// The scale that leaves `headroom` powers of two between an entry of magnitude `max_abs` and overflow.
    pub fn from_headroom(max_abs: Vector<u32, N>, #[comptime] headroom: u32) -> Scale<F, N> {
        let format = get_float_format::<F>();
        let total = Vector::new(comptime![4 * format.bias - headroom]);
        Scale::<F, N>::from_exponent(total - (max_abs >> Vector::new(format.fraction)))
    }

    /// The reciprocal of `from_headroom(max_abs, headroom)`.
    pub fn invert_headroom(max_abs: Vector<u32, N>, #[comptime] headroom: u32) -> Scale<F, N> {
        let format = get_float_format::<F>();
        Scale::<F, N>::from_exponent((max_abs >> Vector::new(format.fraction)) + Vector::new(headroom))
    }

    /// 2 to the power `exponent` minus twice the exponent bias.
    pub fn from_exponent(exponent: Vector<u32, N>) -> Scale<F, N> {
        let half = exponent >> Vector::new(1u32);
        Scale::<F, N> { first: make_power_of_two::<F, N>(half), second: make_power_of_two::<F, N>(exponent - half) }
    }

    pub fn compute_sqrt(&self) -> Vector<F, N> {
        self.first.sqrt() * self.second.sqrt()
    }

    pub fn apply(&self, x: Vector<F, N>) -> Vector<F, N> {
        prevent_reassociation::<F, N>(x * self.first) * self.second
    }
}
