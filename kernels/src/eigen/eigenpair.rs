//! Converts orthogonal columns to eigenvalues, sort keys and eigenvector signs.

use cubecl::prelude::*;

use super::{
    params::{ASCENDING, BY_MAGNITUDE, EigenParams},
    rotation::ColumnNorm,
};
use crate::{
    components::{
        float_bits::{get_float_format, get_magnitude, is_finite, make_power_of_two, splat_constant},
        status,
    },
    dense::{
        cholesky::{Shift, compute_inverse_scale},
        report::{ATTEMPT_SHIFT, SWEEPS_SHIFT},
    },
};

/// A sign key stores this minus the row, so that the first row has the largest key.
const ROW_BIAS: u32 = 1 << 14;

/// The low bits of a tie-breaker, which store the column index.
const COLUMN_BITS: u32 = 15;

/// Encodes the input `row` and the sign of a `component` within 0.1% of its vector's `max_abs`, and is 0 for other
/// components. The component with the largest key is made positive. The margin stops rounding from breaking ties.
#[cube]
pub fn compute_sign_key<F: Float, N: Size>(
    component: Vector<F, N>, max_abs: Vector<F, N>, row: Vector<u32, N>,
) -> Vector<u32, N> {
    let is_negative = component.less_than(&splat_constant::<F, N>(0.0f32));
    let sign = select_many(is_negative, Vector::new(1u32), Vector::new(0u32));
    let key = ((Vector::new(ROW_BIAS) - row) << Vector::new(1u32)) | sign;
    let is_near_max = component.abs().greater_equal(&(max_abs * splat_constant::<F, N>(0.999f32)));
    select_many(is_near_max, key, Vector::new(0u32))
}

/// The factor that normalises a column, or 1 for a padding column of zeros.
#[cube]
pub fn compute_inverse_norm<F: Float, N: Size>(squared_norm: Vector<F, N>) -> Vector<F, N> {
    let one = splat_constant::<F, N>(1.0f32);
    one / select_many(squared_norm.greater_than(&splat_constant::<F, N>(0.0f32)), squared_norm, one).sqrt()
}

/// An eigenvalue, its sort key and tie-breaker, and the sign of its vector.
#[derive(CubeType)]
pub struct Eigenpair<F: Float, N: Size> {
    /// In the input's units.
    pub value: Vector<F, N>,
    pub key: Vector<F, N>,
    pub tie: Vector<u32, N>,
    /// 1 or −1.
    pub sign: Vector<F, N>,
    pub status: Vector<u32, N>,
}

/// The eigenpair of `column`. `mean_diagonal` is Σ aᵢᵢ vᵢ² for its unit vector v, `sign_key` is the maximum over its
/// components, and `max_abs` is the magnitude that the matrix was scaled by.
#[cube]
pub fn compute_eigenpair<F: Float, N: Size>(
    norm: &ColumnNorm<F, N>, mean_diagonal: Vector<F, N>, sign_key: Vector<u32, N>, column: Vector<u32, N>,
    shift: &Shift<F, N>, max_abs: Vector<u32, N>, params: &EigenParams,
) -> Eigenpair<F, N> {
    let format = get_float_format::<F>();
    let zero = splat_constant::<F, N>(0.0f32);
    let one = splat_constant::<F, N>(1.0f32);
    let has_finite_norm = is_finite::<F, N>(max(get_magnitude(norm.squared), get_magnitude(norm.deferred_scale)));
    let is_used = has_finite_norm.vec_and(norm.squared.greater_than(&zero));

    let squared_norm = fma(-norm.squared, norm.deferred_scale / (one + norm.deferred_scale), norm.squared);
    let scaled = select_many(is_used, squared_norm - shift.evaluate(mean_diagonal), zero);
    let value = compute_inverse_scale::<F, N>(max_abs).apply(scaled);
    let key = select(params.sort_order == ASCENDING, -scaled, scaled);
    let key = select(params.sort_order == BY_MAGNITUDE, scaled.abs(), key);
    let min_key = -make_power_of_two::<F, N>(Vector::new(comptime![2 * format.bias]));

    let row = Vector::new(ROW_BIAS) - (sign_key >> Vector::new(1u32));
    let is_in_range = is_finite::<F, N>(get_magnitude(value));
    let range_status = select_many(is_in_range, Vector::new(status::OK), Vector::new(status::OVERFLOW));
    Eigenpair::<F, N> {
        value,
        key: select_many(is_used, key, min_key),
        tie: (row << Vector::new(COLUMN_BITS)) | column,
        sign: select_many((sign_key & Vector::new(1u32)).equal(&Vector::new(0u32)), one, -one),
        status: select_many(has_finite_norm, range_status, Vector::new(status::NOT_CONVERGED)),
    }
}

/// A matrix's report. `factor_status` takes precedence over `is_active` (not converged), and that over `column_status`.
#[cube]
pub fn pack_report<N: Size>(
    factor_status: Vector<u32, N>, is_active: Vector<bool, N>, column_status: Vector<u32, N>, attempt: Vector<u32, N>,
    sweep_count: Vector<u32, N>,
) -> Vector<u32, N> {
    let jacobi_status = select_many(is_active, Vector::new(status::NOT_CONVERGED), column_status);
    let code = select_many(factor_status.equal(&Vector::new(status::OK)), jacobi_status, factor_status);
    code | (attempt << Vector::new(ATTEMPT_SHIFT)) | (sweep_count << Vector::new(SWEEPS_SHIFT))
}
