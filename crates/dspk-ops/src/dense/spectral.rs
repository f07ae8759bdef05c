//! Functions of a matrix by its spectral decomposition: a weight f(λ) for each eigenvector.

use dspk_core::{
    Buffer, Device, LaunchGeometry, Real, Result,
    checks::{check_non_negative, check_parameter, check_range},
};
use dspk_kernels::dense::matrix_function::{
    EPSILON, EXPONENT, INVERSE_SQUARE_ROOT, NEEDS_UNIFORM_SHIFT, NOISE_FLOOR, RECIPROCAL, SpectralFunctionParamsLaunch,
    ZERO_NULLS, add_uniform_shifts, apply_spectral_function, write_weighted_rows,
};

use super::{
    gemm::{Gemm, Operand},
    results::{Algorithm, Matrices},
    uncertainty::Uncertainty,
};
use crate::{
    cholesky::settings::{CholeskySettings, Spectrum},
    eigen::{EigenBuffers, EigenOptions, EigenPlan},
    launch::launch,
};

/// Negative eigenvalues up to this multiple of the floor are attributed to rounding.
const ROUNDING_FLOOR_RATIO: f32 = 8.0;

/// The relative error of an f64 entry that is recognised as a rounded f32.
const WIDENED_ENTRY_ERROR: f64 = 2.0 * f32::EPSILON as f64;

/// The function of each eigenvalue. `code` and `null_policy` are the kernel's constants.
pub(super) struct SpectralFunction {
    pub code: u32,
    pub null_policy: u32,
    pub epsilon: f64,
    pub exponent: f64,
    pub uncertainty: Uncertainty,
}

impl SpectralFunction {
    pub fn check_parameters(&self) -> Result<()> {
        check_non_negative("epsilon", self.epsilon)?;
        check_parameter(self.exponent.is_finite(), "exponent", self.exponent, "finite")?;
        self.uncertainty.compute_relative_floor::<f64>(1).map(drop)
    }
}

pub(super) struct SpectralPlan<F> {
    eigen: EigenPlan<F>,
    function: SpectralFunction,
    parameters: Buffer<F>,
    uniform_shifts: Buffer<F>,
    pub weights: Buffer<F>,
    reports: Buffer<u32>,
}

impl<F: Real> SpectralPlan<F> {
    pub fn new(device: &Device, shape: &[usize], sizes: Option<&[usize]>, function: SpectralFunction) -> Result<Self> {
        function.check_parameters()?;
        let settings = CholeskySettings::new::<F>(shape, Spectrum::Semidefinite, function.uncertainty.relative_error)?;
        let mut eigen = EigenPlan::from_settings(device, shape, settings, &EigenOptions::default())?;
        if let Some(sizes) = sizes {
            eigen = eigen.with_sizes(sizes)?;
        }
        let mut parameters = [0.0; 3];
        parameters[EPSILON] = function.epsilon;
        parameters[NOISE_FLOOR] = function.uncertainty.noise_floor;
        parameters[EXPONENT] = function.exponent;
        Ok(Self {
            eigen,
            function,
            parameters: device.upload(&parameters.map(F::from_f64), &[3])?,
            uniform_shifts: Buffer::empty(device, &[settings.matrix_count])?,
            weights: Buffer::empty(device, &[settings.matrix_count, settings.n])?,
            reports: Buffer::empty(device, &[settings.matrix_count])?,
        })
    }

    /// Decomposes `input` and calls `write_output`, which uses the first `component_count` eigenvectors. Returns
    /// `output` with the report of each matrix of `input`.
    pub fn run(
        &self, input: &Buffer<F>, output: &Buffer<F>, component_count: usize,
        write_output: impl Fn(&EigenBuffers<F>) -> Result<()>,
    ) -> Result<Matrices<F>> {
        let run_pass = |shifted: Option<&Buffer<F>>| {
            let eigen = self.eigen.launch(shifted.unwrap_or(input))?;
            self.compute_weights(input, eigen, component_count, shifted.is_some())?;
            write_output(eigen)?;
            output.check()?;
            self.reports.to_vec()
        };
        let mut reports = if input.is_empty() { vec![0; self.reports.len()] } else { run_pass(None)? };
        if reports.iter().any(|report| report & NEEDS_UNIFORM_SHIFT != 0) {
            reports = run_pass(Some(&self.shift_uniformly(input)?))?;
        }
        Ok(Matrices { matrices: output.clone(), reports, algorithm: Algorithm::Jacobi })
    }

    fn compute_weights(
        &self, input: &Buffer<F>, eigen: &EigenBuffers<F>, component_count: usize, is_shifted: bool,
    ) -> Result<()> {
        let (device, settings) = (input.device(), self.eigen.get_cholesky_settings());
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), settings.matrix_count);
        let SpectralFunction { code, null_policy, uncertainty, .. } = self.function;
        let relative_floor = uncertainty.compute_relative_floor::<F>(settings.n)?;
        // An f64 matrix may have been computed in f32.
        let f32_floor = Uncertainty::default().compute_relative_floor::<f32>(settings.n)?;
        let inverts_signal = null_policy == ZERO_NULLS && matches!(code, INVERSE_SQUARE_ROOT | RECIPROCAL);
        let widened_error = if inverts_signal { WIDENED_ENTRY_ERROR } else { 0.0 };
        let widened = Uncertainty { relative_error: uncertainty.relative_error.or(Some(widened_error)), ..uncertainty };
        let params = SpectralFunctionParamsLaunch {
            function: code,
            null_policy,
            relative_floor,
            widened_floor: widened.compute_relative_floor::<F>(settings.n)?,
            max_rounding_error: f32_floor.max(ROUNDING_FLOOR_RATIO * relative_floor),
            inverts_signal: inverts_signal.into(),
            component_count: component_count as u32,
            is_shifted: is_shifted.into(),
        };
        // In bounds: the eigensolver's plan has checked the shape of `input`, and all other buffers match it.
        launch!(
            device,
            geometry,
            apply_spectral_function(
                input.as_arg(),
                eigen.sizes.as_arg(),
                eigen.values.as_arg(),
                eigen.vectors.as_arg(),
                eigen.reports.as_arg(),
                self.parameters.as_arg(),
                self.uniform_shifts.as_arg(),
                self.weights.as_arg(),
                self.reports.as_arg(),
                params,
                settings.to_params(),
                geometry.mapping,
                F::elem_type()
            )
        );
        Ok(())
    }

    /// A + δI for each matrix, with the δ of the first pass.
    fn shift_uniformly(&self, input: &Buffer<F>) -> Result<Buffer<F>> {
        let (device, CholeskySettings { matrix_count, n, .. }) = (input.device(), self.eigen.get_cholesky_settings());
        let shifted = Buffer::empty(device, input.shape())?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), shifted.len());
        let [input, shifts, output] = [input, &self.uniform_shifts, &shifted].map(Buffer::as_arg);
        // In bounds: `input` and `output` have the plan's shape, and there is one shift per matrix.
        launch!(
            device,
            geometry,
            add_uniform_shifts(input, shifts, output, matrix_count, n, geometry.mapping, F::elem_type())
        );
        Ok(shifted)
    }

    /// V diag(weights) Vᵀ.
    pub fn compute_function(&self, input: &Buffer<F>) -> Result<Matrices<F>> {
        let output = Buffer::empty(input.device(), input.shape())?;
        self.run(input, &output, self.eigen.get_cholesky_settings().n, |eigen| {
            let vectors = Operand::from_columns(&eigen.vectors);
            Gemm { weights: Some(&self.weights), ..Gemm::new(vectors, vectors) }.launch(&output)
        })
    }

    /// The first `rank` rows of diag(weights) Vᵀ, or all of them.
    pub fn compute_leading_rows(&self, input: &Buffer<F>, rank: Option<usize>) -> Result<Matrices<F>> {
        let (device, settings) = (input.device(), self.eigen.get_cholesky_settings());
        rank.map_or(Ok(()), |rank| check_range("rank", rank, 1, settings.n))?;
        let (row_count, mut shape) = (rank.unwrap_or(settings.n), input.shape().to_vec());
        shape[input.shape().len() - 2] = row_count;
        let output = Buffer::empty(device, &shape)?;
        self.run(input, &output, row_count, |eigen| {
            let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), output.len());
            let [vectors, weights, rows] = [&eigen.vectors, &self.weights, &output].map(Buffer::as_arg);
            let (params, mapping) = (settings.to_params(), geometry.mapping);
            // In bounds: `row_count` is at most n, and `output` has that many rows per matrix.
            launch!(
                device,
                geometry,
                write_weighted_rows(vectors, weights, rows, row_count, params, mapping, F::elem_type())
            );
            Ok(())
        })
    }
}
