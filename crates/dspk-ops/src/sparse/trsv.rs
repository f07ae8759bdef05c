//! Triangular solves (TRSV) with a factor.

use dspk_core::{Buffer, Error, Real, Result, SparseError};
use dspk_kernels::sparse::{
    Float,
    arrays::get_unsigned_word_type,
    level_schedule::ScheduleConfig,
    trsv::{TrsvInputsLaunch, solve_levels, solve_sync_free},
};

use super::{
    arrays::fill_bits,
    csr::Uplo,
    flags::DeviceFlags,
    ic0::Factor,
    level_schedule::{LaunchRange, Operation},
    partition::BatchShape,
};
use crate::launch::launch;

impl<F: Real> Factor<F> {
    /// y = L⁻¹ P b, for each vector b in `rhs`.
    pub fn forward(&self, rhs: &Buffer<F>) -> Result<Buffer<F>> {
        self.solve_triangles(rhs, &[Uplo::Lower])
    }

    /// x = Pᵀ L⁻ᵀ y, for each vector y in `rhs`.
    pub fn backward(&self, rhs: &Buffer<F>) -> Result<Buffer<F>> {
        self.solve_triangles(rhs, &[Uplo::Upper])
    }

    /// The preconditioner: [`forward`](Self::forward) and then [`backward`](Self::backward).
    pub fn apply(&self, rhs: &Buffer<F>) -> Result<Buffer<F>> {
        self.solve_triangles(rhs, &[Uplo::Lower, Uplo::Upper])
    }

    fn solve_triangles(&self, rhs: &Buffer<F>, triangles: &[Uplo]) -> Result<Buffer<F>> {
        self.check_batch()?;
        let analysis = &self.analysis;
        let batch = analysis.validate_vectors(rhs, self.reports().len())?;
        let flags = DeviceFlags::new(analysis.device())?;
        let mut vectors = if triangles.contains(&Uplo::Lower) { analysis.permute_vectors(rhs)? } else { rhs.clone() };
        for &uplo in triangles {
            let x = Buffer::empty(analysis.device(), rhs.shape())?;
            TrsvPlan::new(self, uplo, batch.system_count)?.launch(&vectors, &x, &flags)?;
            vectors = x;
        }
        if triangles.contains(&Uplo::Upper) {
            vectors = analysis.restore_order(vectors)?;
        }
        if flags.has_non_finite()? {
            return Err(diagnose_non_finite(rhs, "right-hand side"));
        }
        vectors.check().map(|()| vectors)
    }
}

/// A solve with one triangle, for vectors in elimination order.
pub(super) struct TrsvPlan<'a, F> {
    factor: &'a Factor<F>,
    uplo: Uplo,
    values: &'a Buffer<F>,
    batch: BatchShape,
    config: ScheduleConfig,
    ranges: Vec<LaunchRange>,
    chunk_sums: Buffer<F>,
}

impl<'a, F: Real> TrsvPlan<'a, F> {
    pub fn new(factor: &'a Factor<F>, uplo: Uplo, system_count: usize) -> Result<Self> {
        let (pattern, batch) = (&factor.analysis.0, BatchShape { system_count, matrix_count: factor.reports().len() });
        let (config, ranges) = pattern.schedule.plan_launches(Operation::Solve(uplo), size_of::<F>(), system_count);
        let values = if uplo == Uplo::Upper { &factor.upper } else { &factor.lower };
        let chunk_sums = pattern.long_rows.allocate_sums(system_count)?;
        Ok(Self { factor, uplo, values, batch, config, ranges, chunk_sums })
    }

    pub fn launch(&self, rhs: &Buffer<F>, x: &Buffer<F>, flags: &DeviceFlags) -> Result<()> {
        let Self { factor, uplo, values, batch, config, .. } = *self;
        let (pattern, device) = (&factor.analysis.0, factor.analysis.device());
        let (float, word, address_type) = (F::elem_type(), get_unsigned_word_type::<F>(), config.get_address_type());
        for range in &self.ranges {
            if config.splits_long_rows {
                pattern.multiply_long_rows(uplo, Some(range.first_level), batch, values, x, &self.chunk_sums);
            }
            device.throttle_launches()?;
            let (geometry, flags) = (&range.geometry, flags.0.as_arg());
            if config.is_sync_free() {
                fill_bits(x, true);
                let inputs = self.get_inputs_arg(range, rhs);
                // In bounds: `rhs` and `x` have the batch's vectors, and `word` is as large as `F`.
                launch!(device, geometry, solve_sync_free(inputs, x.as_arg(), flags, config, float, word));
            } else {
                let inputs = self.get_inputs_arg(range, rhs);
                // In bounds: `rhs` and `x` have the batch's vectors, whose rows the slots list.
                launch!(device, geometry, solve_levels(address_type, inputs, x.as_arg(), flags, config, float));
            }
        }
        Ok(())
    }

    fn get_inputs_arg<K: Float>(&self, range: &LaunchRange, rhs: &Buffer<F>) -> TrsvInputsLaunch<K> {
        let pattern = &self.factor.analysis.0;
        TrsvInputsLaunch {
            factor: pattern.get_triangle_arg(self.uplo, self.values),
            reciprocals: self.factor.reciprocals.as_arg(),
            long_rows: pattern.long_rows.as_arg(&self.chunk_sums),
            rhs: rhs.as_arg(),
            levels: pattern.get_levels_arg(range, self.batch),
        }
    }
}

/// The error for a solve that produced NaN or infinity from the input `vectors`, which messages call `name`.
pub(super) fn diagnose_non_finite<F: Real>(vectors: &Buffer<F>, name: &'static str) -> Error {
    let row_count = vectors.shape().last().copied().unwrap_or(1);
    let float_type = if size_of::<F>() == 4 { "float32" } else { "float64" };
    match vectors.to_vec().map(|values| values.iter().position(|value| !value.is_finite())) {
        Ok(Some(i)) => SparseError::NonFiniteVector { name, vector: i / row_count, row: i % row_count }.into(),
        Ok(None) => Error::Overflow { name: "the solution".into(), float_type },
        Err(error) => error,
    }
}
