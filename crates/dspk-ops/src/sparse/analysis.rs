use std::{fmt, sync::Arc};

use dspk_core::{
    Buffer, Device, Error, Real, Result,
    checks::{check_limit, check_parameter},
};

use super::{
    arrays::permute_arrays,
    device_pattern::DevicePattern,
    level_schedule::Schedule,
    matrix::SymmetricMatrix,
    ordering::{Colouring, Ordering},
    partition::BatchShape,
};

/// The maximum element count of the vectors of one call, so that their padded slots can be indexed in 32 bits.
const MAX_VECTOR_ELEMENTS: usize = 1 << 30;

/// The pattern of a sparse symmetric matrix on a device, with its rows sorted by level.
///
/// It serves any values on that pattern, in either precision. Clones share it.
#[derive(Clone)]
pub struct Analysis(pub(super) Arc<DevicePattern>);

impl Analysis {
    /// Analyses the pattern of `matrix`, in time and memory linear in its size.
    pub fn new<F: Real>(device: &Device, matrix: &SymmetricMatrix<F>, ordering: Ordering) -> Result<Self> {
        let colouring = Colouring::from_ordering(&matrix.pattern, ordering, device.capabilities());
        Ok(Self(Arc::new(DevicePattern::new(device, &matrix.pattern, colouring)?)))
    }

    /// The device that stores the pattern.
    pub fn device(&self) -> &Device {
        self.0.get_device()
    }

    /// The number of rows.
    pub fn get_row_count(&self) -> usize {
        self.0.input.get_row_count()
    }

    /// The number of entries, in both triangles and the diagonal.
    pub fn get_entry_count(&self) -> usize {
        self.0.input.columns.len()
    }

    /// The number of levels, which is the length of the longest chain of dependent rows.
    pub fn get_level_count(&self) -> usize {
        self.0.schedule.stats.level_count
    }

    /// The ordering in use: natural or multicolour.
    pub fn get_ordering(&self) -> Ordering {
        if self.0.permutation.is_some() { Ordering::Multicolour } else { Ordering::Natural }
    }

    /// The caller's index of each row of the factor, unless the ordering is natural.
    pub fn permutation(&self) -> Option<&[u32]> {
        self.0.permutation.as_ref().map(|permutation| &permutation.host_indices[..])
    }

    /// The schedule for `system_count` matrices or right-hand sides of `F`.
    pub fn schedule<F: Real>(&self, system_count: usize) -> Schedule {
        self.0.schedule.select_schedule(size_of::<F>(), system_count)
    }

    pub(super) fn get_input_row(&self, row: u32) -> usize {
        self.permutation().map_or(row, |input_rows| input_rows[row as usize]) as usize
    }

    /// Checks that `vectors` fit a batch of `matrix_count` matrices on this pattern, and counts them.
    pub(super) fn validate_vectors<F: Real>(&self, vectors: &Buffer<F>, matrix_count: usize) -> Result<BatchShape> {
        self.device().check_same_device(vectors)?;
        let (n, shape) = (self.get_row_count(), vectors.shape());
        if shape.last() != Some(&n) {
            return Err(Error::new_shape_mismatch("vectors", format_args!("({n}) or (k, {n})"), shape));
        }
        let system_count = shape[..shape.len() - 1].iter().fold(1, |count: usize, &len| count.saturating_mul(len));
        let expected = format_args!("a multiple of the matrix count {matrix_count}");
        check_parameter(system_count.is_multiple_of(matrix_count), "the vector count", system_count, expected)?;
        self.check_system_count(system_count)?;
        Ok(BatchShape { system_count, matrix_count })
    }

    pub(super) fn check_system_count(&self, system_count: usize) -> Result<()> {
        let name = format_args!("with {system_count} systems of {} rows, the element count", self.get_row_count());
        check_limit(name, system_count.saturating_mul(self.get_row_count().max(1)), MAX_VECTOR_ELEMENTS)
    }

    /// `vectors` in elimination order. The result may alias them.
    pub(super) fn permute_vectors<F: Real>(&self, vectors: &Buffer<F>) -> Result<Buffer<F>> {
        match &self.0.permutation {
            Some(permutation) => permute_arrays(vectors, &permutation.indices),
            None => Ok(vectors.clone()),
        }
    }

    /// `vectors` in the caller's order.
    pub(super) fn restore_order<F: Real>(&self, vectors: Buffer<F>) -> Result<Buffer<F>> {
        match &self.0.permutation {
            Some(permutation) => permute_arrays(&vectors, &permutation.inverse_indices),
            None => Ok(vectors),
        }
    }
}

impl fmt::Debug for Analysis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Analysis of {} rows in {} levels on {}", self.get_row_count(), self.get_level_count(), self.device())
    }
}
