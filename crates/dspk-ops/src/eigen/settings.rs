//! Converts options to kernel parameters.

use dspk_core::{
    Real, Result,
    checks::{check_parameter, check_range},
};
use dspk_kernels::{
    dense::cholesky::{BOTH_TRIANGLES, LOWER_TRIANGLE, UPPER_TRIANGLE},
    eigen::params::{ASCENDING, BY_MAGNITUDE, DESCENDING, EigenParamsLaunch},
};

use super::options::{Compute, EigenOptions, Order, Triangle};
use crate::cholesky::settings::CholeskySettings;

#[derive(Clone, Copy, Debug)]
pub(crate) struct EigenSettings {
    pub cholesky: CholeskySettings,
    pub options: EigenOptions,
}

impl EigenSettings {
    pub fn new(mut cholesky: CholeskySettings, options: &EigenOptions) -> Result<Self> {
        check_parameter((0.0..1.0).contains(&options.tolerance), "tolerance", options.tolerance, "in [0, 1)")?;
        check_range("max_sweeps", options.max_sweeps, 1, 1000)?;
        cholesky.triangle = match options.triangle {
            Triangle::Both => BOTH_TRIANGLES,
            Triangle::Lower => LOWER_TRIANGLE,
            Triangle::Upper => UPPER_TRIANGLE,
        };
        Ok(Self { cholesky, options: *options })
    }

    pub fn to_params<F: Real>(self) -> EigenParamsLaunch {
        let Self { cholesky, options } = self;
        let tolerance = options.tolerance.max(cholesky.rounding_error);
        EigenParamsLaunch {
            cholesky: cholesky.to_params(),
            sort_order: match options.order {
                Order::Descending => DESCENDING,
                Order::Ascending => ASCENDING,
                Order::DescendingMagnitude => BY_MAGNITUDE,
            },
            has_vectors: (options.compute == Compute::ValuesAndVectors).into(),
            max_sweeps: options.max_sweeps,
            tolerance: tolerance as f32,
            shifted_tolerance: options.tolerance.max(cholesky.rounding_error.min(16.0 * F::epsilon().into())) as f32,
            // The cosine that remains after such a sweep is a sum of products of one cosine and one angle.
            small_rotation: (tolerance.sqrt() / 2.0) as f32,
        }
    }
}
