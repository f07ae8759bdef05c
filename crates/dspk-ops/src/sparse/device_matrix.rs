use std::sync::{Arc, atomic::AtomicBool};

use dspk_core::{Buffer, Error, LaunchGeometry, Real, Result, SparseError};
use dspk_kernels::sparse::{
    NONE,
    csr::{
        FIRST_ASYMMETRIC, FIRST_NON_FINITE, MAX_DIAGONAL, MIN_DIAGONAL, SplitValuesArgsLaunch, VALUE_STATS_LEN,
        split_values,
    },
};

use super::{
    analysis::Analysis,
    matrix::{SYMMETRY_TOLERANCE, SymmetricMatrix},
};
use crate::launch::launch;

/// The maximum difference between the exponents of diagonal entries at which the row-scaled factor fits f32.
const MAX_EXPONENT_RANGE: i32 = 128;

/// The values of one matrix, or of a batch, on the pattern of an [`Analysis`]. Clones share them.
#[derive(Clone, Debug)]
pub struct DeviceMatrix<F> {
    pub(super) analysis: Analysis,
    pub(super) lower: Buffer<F>,
    pub(super) upper: Buffer<F>,
    pub(super) diagonal: Buffer<F>,
    /// A power of two near 1 / √s, for the scale s of each matrix.
    pub(super) scales: Vec<f64>,
    /// Whether the diagonal of any matrix exceeds [`MAX_EXPONENT_RANGE`].
    pub(super) is_graded: bool,
    /// Its address identifies these values.
    pub(super) identity: Arc<()>,
    /// Whether a trial solve has completed without negative curvature.
    pub(super) is_definiteness_checked: Arc<AtomicBool>,
}

impl Analysis {
    /// Copies the values of one or more matrices to the device. Each must have the analysed pattern.
    pub fn upload<F: Real>(&self, matrices: &[&SymmetricMatrix<F>]) -> Result<DeviceMatrix<F>> {
        if let Some(matrix) = matrices.iter().position(|matrix| matrix.pattern != self.0.input) {
            return Err(SparseError::PatternMismatch { matrix }.into());
        }
        let values: Vec<_> = matrices.iter().map(|matrix| matrix.values()).collect();
        self.with_values(&Buffer::from_slices(self.device(), &values, &[matrices.len(), self.get_entry_count()])?)
    }

    /// Validates and copies device `values` of shape (entries) or (batch, entries), in the order of
    /// [`SymmetricMatrix::values`].
    pub fn with_values<F: Real>(&self, values: &Buffer<F>) -> Result<DeviceMatrix<F>> {
        let (device, row_count, entry_count) = (self.device(), self.get_row_count(), self.get_entry_count());
        device.check_same_device(values)?;
        let matrix_count = match *values.shape() {
            [len] if len == entry_count => 1,
            [matrix_count, len] if len == entry_count => matrix_count,
            ref shape => {
                let expected = format_args!("({entry_count}) or (batch, {entry_count})");
                return Err(Error::new_shape_mismatch("values", expected, shape));
            }
        };
        self.check_system_count(matrix_count)?;
        let triangle_len = self.0.transpose_indices.len();
        let allocate = |len| Buffer::empty(device, &[matrix_count, len]);
        let (lower, upper, diagonal) = (allocate(triangle_len)?, allocate(triangle_len)?, allocate(row_count)?);
        let stats =
            Buffer::from_vec(device, vec![NONE; matrix_count * VALUE_STATS_LEN], &[matrix_count, VALUE_STATS_LEN])?;
        if !values.is_empty() {
            let geometry =
                LaunchGeometry::with_unit_per_item(device.capabilities(), matrix_count * (triangle_len + row_count));
            // The margin covers the device's rounding, so that it accepts every matrix that the host accepts.
            let symmetry_tolerance = (1.01 * SYMMETRY_TOLERANCE * F::epsilon().into()) as f32;
            let args = SplitValuesArgsLaunch { row_count, triangle_len, matrix_count, symmetry_tolerance };
            let [values, lower, upper, diagonal] = [values, &lower, &upper, &diagonal].map(Buffer::as_arg);
            let (split, stats) = (self.0.get_split_arg(), stats.as_arg());
            // In bounds: the input indices are a permutation of the entries, and each output has `matrix_count` rows.
            launch!(
                device,
                geometry,
                split_values(values, split, lower, upper, diagonal, stats, args, geometry.mapping, F::elem_type())
            );
        }
        let stats = stats.to_vec()?;
        let ranges = stats.chunks(VALUE_STATS_LEN).enumerate().map(|(i, stats)| self.validate_values::<F>(i, stats));
        let exponent_ranges = ranges.collect::<Result<Vec<_>>>()?;
        Ok(DeviceMatrix {
            analysis: self.clone(),
            lower,
            upper,
            diagonal,
            // The scale s of a matrix is the geometric mean of its extreme diagonal entries.
            scales: exponent_ranges.iter().map(|(min, max)| 2f64.powi(-(min + max).div_euclid(4))).collect(),
            is_graded: exponent_ranges.iter().any(|(min, max)| max - min > MAX_EXPONENT_RANGE),
            identity: Arc::default(),
            is_definiteness_checked: Arc::default(),
        })
    }

    /// Returns the minimum and maximum exponent on the diagonal of `matrix`, or the defect that its `stats` report.
    fn validate_values<F: Real>(&self, matrix: usize, stats: &[u32]) -> Result<(i32, i32)> {
        let locate_entry =
            |field: usize| (stats[field] != NONE).then(|| self.0.input.get_coordinates(stats[field] as usize));
        if let Some((row, column)) = locate_entry(FIRST_NON_FINITE) {
            return Err(SparseError::NonFiniteEntry { matrix: Some(matrix), row, column }.into());
        }
        if let Some((row, column)) = locate_entry(FIRST_ASYMMETRIC) {
            return Err(SparseError::AsymmetricValues { matrix, row, column }.into());
        }
        let (fraction_bits, bias) = if size_of::<F>() == 4 { (23, 127) } else { (20, 1023) };
        let get_exponent = |high_word: u32| (high_word >> fraction_bits) as i32 - bias;
        Ok((get_exponent(stats[MIN_DIAGONAL]), get_exponent(!stats[MAX_DIAGONAL])))
    }
}

impl<F: Real> DeviceMatrix<F> {
    /// The pattern.
    pub fn analysis(&self) -> &Analysis {
        &self.analysis
    }

    /// The number of matrices in the batch.
    pub fn get_matrix_count(&self) -> usize {
        self.scales.len()
    }
}
