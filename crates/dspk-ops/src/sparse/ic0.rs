use std::sync::Arc;

use dspk_core::{
    Buffer, Device, Error, Real, Result, SparseError,
    checks::{check_index, check_parameter},
};
use dspk_kernels::sparse::{
    CubePrimitive, Float, NONE,
    arrays::get_unsigned_word_type,
    ic0::{
        FIRST_BAD_DIAGONAL, FIRST_BAD_PIVOT, FIRST_OVERFLOW, Ic0Features, Ic0InputsLaunch, Ic0OutputsLaunch,
        REPLACED_COUNTDOWN, REPORT_LEN, factor_levels, factor_sync_free, scale_chunks,
    },
};
use sprs::CsMat;

use super::{
    analysis::Analysis,
    arrays::{fill_bits, permute_arrays},
    csr::Uplo,
    device_matrix::DeviceMatrix,
    flags::DeviceFlags,
    level_schedule::{Operation, Schedule},
    matrix::SymmetricMatrix,
    ordering::Ordering,
    partition::{BatchShape, select_reduction_group},
};
use crate::launch::launch;

/// The α of the first retry. Each further retry doubles it.
const INITIAL_RELATIVE_SHIFT: f64 = 1e-3;

/// The response to a pivot that is not above ε a_ii, which can occur in a positive definite matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Breakdown {
    /// Fail with the index of the row.
    #[default]
    Fail,
    /// Restart on A + α diag(A), doubling α from 0.001 until every pivot is positive.
    Shift,
    /// Replace the pivot with a_ii and continue.
    Replace,
}

/// The parameters of an incomplete Cholesky factorisation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ic0Options {
    /// The value that is added to every diagonal entry.
    pub shift: f64,
    /// An entry with |L_ij| < `drop_tolerance` √a_ii becomes 0.
    pub drop_tolerance: f64,
    /// The response to a pivot that is not positive.
    pub breakdown: Breakdown,
}

/// The modifications that the factorisation of one matrix needed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FactorReport {
    /// The α for which A + α diag(A), plus any absolute shift, was factored.
    pub relative_shift: f64,
    /// The number of replaced pivots.
    pub replaced_pivots: usize,
    /// The first row whose pivot was not positive before any α or replacement.
    pub breakdown_row: Option<usize>,
    failure: Option<Failure>,
}

/// The cause of a failure, with its row.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    Diagonal(usize),
    Pivot(usize),
    Overflow(usize),
    ShiftExhausted(usize),
}

impl FactorReport {
    /// Whether the matrix has a factor.
    pub fn is_ok(&self) -> bool {
        self.failure.is_none()
    }

    /// Records the kernel's report `fields`. Returns whether to retry with the updated `relative_shift`.
    fn record_attempt(&mut self, fields: &[u32], analysis: &Analysis, breakdown: Breakdown) -> bool {
        let get_row = |field: usize| (fields[field] != NONE).then(|| analysis.get_input_row(fields[field]));
        self.breakdown_row = self.breakdown_row.or(get_row(FIRST_BAD_PIVOT));
        // With this α any positive definite matrix is diagonally dominant, and cannot break down.
        let is_dominant = self.relative_shift > analysis.0.schedule.stats.max_row_len as f64;
        self.failure = get_row(FIRST_BAD_DIAGONAL).map(Failure::Diagonal).or(match breakdown {
            Breakdown::Shift if is_dominant => get_row(FIRST_BAD_PIVOT).map(Failure::ShiftExhausted),
            Breakdown::Fail | Breakdown::Shift => get_row(FIRST_BAD_PIVOT).map(Failure::Pivot),
            Breakdown::Replace => get_row(FIRST_OVERFLOW).map(Failure::Overflow),
        });
        if breakdown == Breakdown::Replace {
            self.replaced_pivots = (NONE - fields[REPLACED_COUNTDOWN]) as usize;
        }
        let needs_retry = breakdown == Breakdown::Shift && matches!(self.failure, Some(Failure::Pivot(_)));
        if needs_retry {
            self.relative_shift = (2.0 * self.relative_shift).max(INITIAL_RELATIVE_SHIFT);
        }
        needs_retry
    }
}

/// L with P A Pᵀ ≈ L Lᵀ on the pattern of A, for one matrix or a batch. Clones share it.
///
/// P is the analysis's [permutation](Analysis::permutation), if it has one.
#[derive(Clone, Debug)]
pub struct Factor<F> {
    pub(super) analysis: Analysis,
    /// The strict triangles of L and Lᵀ.
    pub(super) lower: Buffer<F>,
    pub(super) upper: Buffer<F>,
    diagonal: Buffer<F>,
    pub(super) reciprocals: Buffer<F>,
    reports: Vec<FactorReport>,
    drops_entries: bool,
    /// These two are copied from the factored [`DeviceMatrix`].
    identity: Arc<()>,
    pub(super) is_graded: bool,
}

/// Analyses `matrix` and factors it.
pub fn ic0<F: Real>(
    device: &Device, matrix: &SymmetricMatrix<F>, ordering: Ordering, options: &Ic0Options,
) -> Result<Factor<F>> {
    Analysis::new(device, matrix, ordering)?.upload(&[matrix])?.factor(options)
}

impl<F: Real> DeviceMatrix<F> {
    /// The incomplete Cholesky factors, or an error with the first matrix and row that fail.
    pub fn factor(&self, options: &Ic0Options) -> Result<Factor<F>> {
        let factor = self.factor_each(options)?;
        factor.check_batch()?;
        Ok(factor)
    }

    /// [`factor`](Self::factor) for a batch in which some matrices may fail. [`Factor::lower`] returns the others.
    pub fn factor_each(&self, options: &Ic0Options) -> Result<Factor<F>> {
        for (name, value) in [("shift", options.shift), ("drop_tolerance", options.drop_tolerance)] {
            check_parameter(value >= 0.0 && F::from_f64(value).is_finite(), name, value, "finite and at least 0")?;
        }
        let allocate_like = |buffer: &Buffer<F>| Buffer::empty(self.analysis.device(), buffer.shape());
        let lower = allocate_like(&self.lower)?;
        let mut factor = Factor {
            analysis: self.analysis.clone(),
            upper: lower.clone(),
            lower,
            diagonal: allocate_like(&self.diagonal)?,
            reciprocals: allocate_like(&self.diagonal)?,
            reports: vec![FactorReport::default(); self.get_matrix_count()],
            drops_entries: options.drop_tolerance > 0.0,
            is_graded: self.is_graded,
            identity: self.identity.clone(),
        };
        loop {
            let (fields, mut needs_retry) = (self.run_factorisation(&mut factor, options)?, false);
            for (report, fields) in factor.reports.iter_mut().zip(fields.chunks(REPORT_LEN)) {
                needs_retry |= report.record_attempt(fields, &self.analysis, options.breakdown);
            }
            if !needs_retry {
                return Ok(factor);
            }
        }
    }

    /// Factors the batch with the relative shifts in `factor.reports`, and returns the kernel's reports.
    fn run_factorisation(&self, factor: &mut Factor<F>, options: &Ic0Options) -> Result<Vec<u32>> {
        let (pattern, device, matrix_count) = (&self.analysis.0, self.analysis.device(), self.get_matrix_count());
        let batch = BatchShape { system_count: matrix_count, matrix_count };
        let shifts = factor.reports.iter().map(|report| report.relative_shift);
        let parameters = [options.shift, options.drop_tolerance.powi(2)].into_iter().chain(shifts).map(F::from_f64);
        let parameters = Buffer::from_vec(device, parameters.collect(), &[2 + matrix_count])?;
        let reports = Buffer::from_vec(device, vec![NONE; matrix_count * REPORT_LEN], &[matrix_count, REPORT_LEN])?;
        let (flags, chunk_sums) = (DeviceFlags::new(device)?, pattern.long_rows.allocate_sums::<F>(matrix_count)?);
        let (config, ranges) = pattern.schedule.plan_launches(Operation::Factor, size_of::<F>(), matrix_count);
        let has_overlap = pattern.schedule.stats.has_overlap;
        let features = Ic0Features {
            drops_entries: factor.drops_entries,
            has_overlap,
            uses_dense_row: has_overlap && self.analysis.schedule::<F>(matrix_count) == Schedule::InOrder,
            checks_loop_limit: device.capabilities().max_loop_iterations < usize::MAX,
        };
        let dense_row = Buffer::empty(device, &[if features.uses_dense_row { self.diagonal.len() } else { 0 }])?;
        let (float, word) = (F::elem_type(), get_unsigned_word_type::<F>());
        for range in &ranges {
            device.throttle_launches()?;
            let chunks = pattern.long_rows.select_chunks(Uplo::Lower, Some(range.first_level), batch);
            if let Some((geometry, selection)) = chunks.filter(|_| config.splits_long_rows) {
                let (inputs, group) = (self.get_inputs_arg(&parameters), select_reduction_group(device.capabilities()));
                let [lower, reciprocals, sums] = [&factor.lower, &factor.reciprocals, &chunk_sums].map(Buffer::as_arg);
                // In bounds: the buffers have the batch's values on this pattern, and a sum for each of its chunks.
                launch!(
                    device,
                    geometry,
                    scale_chunks(inputs, selection, lower, reciprocals, sums, flags.0.as_arg(), group, features, float)
                );
            }
            let (levels, flags) = (pattern.get_levels_arg(range, batch), flags.0.as_arg());
            if config.is_sync_free() {
                if has_overlap {
                    fill_bits(&factor.lower, true);
                }
                fill_bits(&factor.reciprocals, true);
                let (inputs, long_rows) = (self.get_inputs_arg(&parameters), pattern.long_rows.as_arg(&chunk_sums));
                let outputs = factor.get_outputs_arg(&dense_row, &reports);
                // In bounds: the buffers have the batch's values on this pattern, and `word` is as large as `F`.
                launch!(
                    device,
                    range.geometry,
                    factor_sync_free(inputs, levels, long_rows, outputs, flags, config, features, float, word)
                );
            } else {
                let (inputs, long_rows) = (self.get_inputs_arg(&parameters), pattern.long_rows.as_arg(&chunk_sums));
                let (outputs, address_type) = (factor.get_outputs_arg(&dense_row, &reports), config.get_address_type());
                // In bounds: the buffers have the batch's values on this pattern, whose rows the slots list.
                launch!(
                    device,
                    range.geometry,
                    factor_levels(address_type, inputs, levels, long_rows, outputs, flags, config, features, float)
                );
            }
        }
        factor.upper = permute_arrays(&factor.lower, &pattern.transpose_indices)?;
        flags.read_results(&reports)
    }

    fn get_inputs_arg<K: Float>(&self, parameters: &Buffer<F>) -> Ic0InputsLaunch<K> {
        let lower = self.analysis.0.get_triangle_arg(Uplo::Lower, &self.lower);
        Ic0InputsLaunch { lower, diagonal: self.diagonal.as_arg(), parameters: parameters.as_arg() }
    }
}

impl<F: Real> Factor<F> {
    /// The pattern.
    pub fn analysis(&self) -> &Analysis {
        &self.analysis
    }

    /// The report of each matrix.
    pub fn reports(&self) -> &[FactorReport] {
        &self.reports
    }

    /// Fails with the cause if the matrix at `index` has no factor.
    pub fn check_matrix(&self, index: usize) -> Result<()> {
        check_index("the matrix index", index, self.reports.len())?;
        let matrix = (self.reports.len() > 1).then_some(index);
        let new_indefinite = |cause: &str, row: usize| {
            let suffix = matrix.map(|matrix| format!(" of matrix {matrix}")).unwrap_or_default();
            Error::Indefinite(format!("{cause} in row {row} (counted from 0){suffix}"))
        };
        Err(match self.reports[index].failure {
            None => return Ok(()),
            Some(Failure::Pivot(row)) => Error::Breakdown { matrix, row },
            Some(Failure::Diagonal(row)) => new_indefinite("the diagonal is not positive", row),
            Some(Failure::ShiftExhausted(row)) => new_indefinite("no shift makes the pivot positive", row),
            Some(Failure::Overflow(row)) => SparseError::FactorOverflow { matrix, row }.into(),
        })
    }

    pub(super) fn check_batch(&self) -> Result<()> {
        (0..self.reports.len()).try_for_each(|index| self.check_matrix(index))
    }

    /// Whether L_ij = a_ij / L_jj below the diagonal, for the entries of `matrix`.
    pub(super) fn is_scaled_copy_of(&self, matrix: &DeviceMatrix<F>) -> bool {
        Arc::ptr_eq(&self.identity, &matrix.identity)
            && !self.analysis.0.schedule.stats.has_overlap
            && !self.drops_entries
    }

    /// L of the matrix at `index`, as lower-triangular CSR on the host. Dropped entries are omitted.
    pub fn lower(&self, index: usize) -> Result<CsMat<F>> {
        self.check_matrix(index)?;
        let (strict, row_count) = (&self.analysis.0.lower, self.analysis.get_row_count());
        let (strict_offsets, strict_columns) =
            (strict.row_offsets.clone().into_host()?, strict.columns.clone().into_host()?);
        let download = |batch: &Buffer<F>| batch.slice_leading_rows(index + 1)?.into_host();
        let (strict_values, diagonal) = (download(&self.lower)?, download(&self.diagonal)?);
        let strict_values = &strict_values[index * strict_columns.len()..];
        let (mut row_offsets, mut columns, mut values) = (vec![0], Vec::new(), Vec::new());
        for row in 0..row_count {
            let entries = strict_offsets[row] as usize..strict_offsets[row + 1] as usize;
            for entry in entries.filter(|&entry| !self.drops_entries || !strict_values[entry].is_zero()) {
                columns.push(strict_columns[entry] as usize);
                values.push(strict_values[entry]);
            }
            columns.push(row);
            values.push(diagonal[index * row_count + row]);
            row_offsets.push(values.len());
        }
        CsMat::try_new((row_count, row_count), row_offsets, columns, values)
            .map_err(|error| Error::Device(error.3.to_string()))
    }

    fn get_outputs_arg<K: Float, C: CubePrimitive>(
        &self, dense_row: &Buffer<F>, reports: &Buffer<u32>,
    ) -> Ic0OutputsLaunch<K, C> {
        let [factor, reciprocals, diagonal] = [&self.lower, &self.reciprocals, &self.diagonal].map(Buffer::as_arg);
        Ic0OutputsLaunch { factor, reciprocals, diagonal, dense_row: dense_row.as_arg(), reports: reports.as_arg() }
    }
}
