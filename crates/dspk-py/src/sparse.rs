//! Incomplete Cholesky factors and conjugate gradients. Multiple right-hand sides are the rows of an array.

use dspk_ops::{
    Real,
    sparse::{
        Analysis, Breakdown, CgOptions, DeviceMatrix, Factor, Ic0Options, Index, Ordering, Outcome, SymmetricMatrix,
        Triangle, conjugate_gradients,
    },
};
use numpy::{Element, PyArray1, PyReadonlyArray1};
use pyo3::{exceptions::PyTypeError, prelude::*};

use self::AnyFactorisation::{F32, F64};
use crate::{
    array::DeviceArray,
    context::DeviceContext,
    dense::parse_triangle,
    device::Device,
    error::parse_choice,
    process::{ForkSafe, run_without_gil},
};

#[derive(FromPyObject)]
enum Pattern<'py> {
    I32(PyReadonlyArray1<'py, i32>, PyReadonlyArray1<'py, i32>),
    I64(PyReadonlyArray1<'py, i64>, PyReadonlyArray1<'py, i64>),
}

#[derive(FromPyObject)]
enum Values<'py> {
    F32(PyReadonlyArray1<'py, f32>),
    F64(PyReadonlyArray1<'py, f64>),
}

/// The shape, the row offsets and columns, the values, and the triangle to read.
type Csr<'py> = ((usize, usize), Pattern<'py>, Values<'py>, Option<String>);

fn parse_csr<F: Real + Element>(
    (shape, pattern, _, triangle): &Csr<'_>, values: &PyReadonlyArray1<'_, F>,
) -> PyResult<SymmetricMatrix<F>> {
    fn build_matrix<F: Real, I: Index + Element>(
        shape: (usize, usize), [row_offsets, columns]: [&PyReadonlyArray1<'_, I>; 2], values: &[F], triangle: Triangle,
    ) -> PyResult<SymmetricMatrix<F>> {
        let (py, row_offsets, columns) = (row_offsets.py(), row_offsets.as_slice()?, columns.as_slice()?);
        run_without_gil(py, || SymmetricMatrix::from_csr(shape, row_offsets, columns, values, triangle))
    }
    let (values, triangle) = (values.as_slice()?, parse_triangle(triangle.as_deref())?);
    match pattern {
        Pattern::I32(row_offsets, columns) => build_matrix(*shape, [row_offsets, columns], values, triangle),
        Pattern::I64(row_offsets, columns) => build_matrix(*shape, [row_offsets, columns], values, triangle),
    }
}

struct Factorisation<F> {
    matrix: DeviceMatrix<F>,
    factor: Factor<F>,
}

enum AnyFactorisation {
    F32(Factorisation<f32>),
    F64(Factorisation<f64>),
}

macro_rules! dispatch_float {
    ($any:expr, |$typed:ident| $body:expr) => {
        match &*$any {
            F32($typed) => $body,
            F64($typed) => $body,
        }
    };
}

/// A matrix on a device, and a factor on the same pattern.
#[pyclass(frozen, module = "dspk._dspk")]
pub struct SparseSystem {
    context: &'static DeviceContext,
    factorisation: ForkSafe<AnyFactorisation>,
}

impl<F: Real> Factorisation<F> {
    fn new(
        py: Python<'_>, device: &Device, matrix: &SymmetricMatrix<F>, options: &(Ordering, Ic0Options),
    ) -> PyResult<Self> {
        device.context.run(py, || {
            let matrix = Analysis::new(&device.context.device, matrix, options.0)?.upload(&[matrix])?;
            Ok(Self { factor: matrix.factor(&options.1)?, matrix })
        })
    }

    fn with_matrix(&self, py: Python<'_>, context: &DeviceContext, matrix: &SymmetricMatrix<F>) -> PyResult<Self> {
        let matrix = context.run(py, || self.factor.analysis().upload(&[matrix]))?;
        Ok(Self { matrix, factor: self.factor.clone() })
    }
}

/// Whether a system reached the tolerance, its iterations, and its relative residual.
type SolveReport = (bool, usize, f64);

#[pymethods]
impl SparseSystem {
    #[new]
    fn new(
        py: Python<'_>, device: &Device, matrix: Csr<'_>, ordering: &str, shift: f64, drop_tolerance: f64,
        breakdown: &str,
    ) -> PyResult<Self> {
        let orderings =
            [("natural", Ordering::Natural), ("multicolor", Ordering::Multicolour), ("fastest", Ordering::Fastest)];
        let breakdowns = [("raise", Breakdown::Fail), ("shift", Breakdown::Shift), ("replace", Breakdown::Replace)];
        let ordering = parse_choice("ordering", ordering, &orderings)?;
        let breakdown = parse_choice("breakdown", breakdown, &breakdowns)?;
        let options = &(ordering, Ic0Options { shift, drop_tolerance, breakdown });
        let factorisation = match &matrix.2 {
            Values::F32(values) => F32(Factorisation::new(py, device, &parse_csr(&matrix, values)?, options)?),
            Values::F64(values) => F64(Factorisation::new(py, device, &parse_csr(&matrix, values)?, options)?),
        };
        Ok(Self { context: device.context, factorisation: ForkSafe::new(factorisation) })
    }

    /// The same factor with another matrix of its pattern and type.
    fn with_matrix(&self, py: Python<'_>, matrix: Csr<'_>) -> PyResult<Self> {
        let context = self.context;
        let factorisation = match (&*self.factorisation, &matrix.2) {
            (F32(typed), Values::F32(values)) => F32(typed.with_matrix(py, context, &parse_csr(&matrix, values)?)?),
            (F64(typed), Values::F64(values)) => F64(typed.with_matrix(py, context, &parse_csr(&matrix, values)?)?),
            _ => return Err(PyTypeError::new_err("the matrix and the factor differ in float type")),
        };
        Ok(Self { context, factorisation: ForkSafe::new(factorisation) })
    }

    /// The relative shift, the number of replaced pivots, and the permutation if there is one.
    fn get_report<'py>(&self, py: Python<'py>) -> (f64, usize, Option<Bound<'py, PyArray1<u32>>>) {
        let (report, analysis) =
            dispatch_float!(self.factorisation, |typed| (typed.factor.reports()[0], typed.factor.analysis()));
        let permutation = analysis.permutation().map(|rows| PyArray1::from_slice(py, rows));
        (report.relative_shift, report.replaced_pivots, permutation)
    }

    /// The values, columns and row offsets of L.
    fn get_lower_factor<'py>(&self, py: Python<'py>) -> PyResult<[Bound<'py, PyAny>; 3]> {
        dispatch_float!(self.factorisation, |typed| {
            let (row_offsets, columns, values) = self.context.run(py, || typed.factor.lower(0))?.into_raw_storage();
            let [columns, row_offsets] =
                [columns, row_offsets].map(|indices| PyArray1::from_vec(py, indices).into_any());
            Ok([PyArray1::from_vec(py, values).into_any(), columns, row_offsets])
        })
    }

    fn solve_triangular(
        &self, py: Python<'_>, rhs: &DeviceArray, forward: bool, backward: bool,
    ) -> PyResult<DeviceArray> {
        self.context.run(py, || {
            dispatch_float!(self.factorisation, |typed| Ok(DeviceArray::from_queued(&match (forward, backward) {
                (true, true) => typed.factor.apply(&rhs.as_buffer()?)?,
                (true, false) => typed.factor.forward(&rhs.as_buffer()?)?,
                _ => typed.factor.backward(&rhs.as_buffer()?)?,
            })))
        })
    }

    fn solve_pcg(
        &self, py: Python<'_>, rhs: &DeviceArray, initial_guess: Option<&DeviceArray>, tolerance: Option<f64>,
        max_iterations: Option<usize>,
    ) -> PyResult<(DeviceArray, Vec<SolveReport>)> {
        let options =
            CgOptions { tolerance, max_iterations: max_iterations.unwrap_or(CgOptions::default().max_iterations) };
        self.context.run(py, || {
            dispatch_float!(self.factorisation, |typed| {
                let (x0, b) = (initial_guess.map(DeviceArray::as_buffer).transpose()?, rhs.as_buffer()?);
                let solution = conjugate_gradients(&typed.matrix, &typed.factor, &b, x0.as_ref(), &options)?;
                let reports = solution.reports.iter();
                let reports =
                    reports.map(|report| (report.outcome == Outcome::Converged, report.iterations, report.residual));
                Ok((DeviceArray::from_queued(&solution.x), reports.collect()))
            })
        })
    }
}
