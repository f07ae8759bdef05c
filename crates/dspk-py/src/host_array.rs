//! The memory of NumPy arrays, for use without the GIL.

use std::slice;

use dspk_core::copy_parallel;
use numpy::{
    PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods,
    npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE},
};
use pyo3::{exceptions::PyValueError, prelude::*};
use rayon::prelude::*;

/// The minimum size of one parallel task.
const MIN_TASK_BYTES: usize = 1 << 18;

/// Rows that are gathered together, so that each cache line of a column is fully used before its eviction.
const TILE_ROW_COUNT: usize = 32;

fn get_data_and_flags(array: &Bound<'_, PyUntypedArray>) -> (*mut u8, i32) {
    // SAFETY: the pointer is to a live array.
    let fields = unsafe { &*_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
    (fields.data.cast(), fields.flags)
}

/// A contiguous array, or a matrix of any strides, read row by row. As with NumPy's routines, the values
/// are unspecified if another thread writes to the array concurrently.
pub struct HostArray {
    /// NumPy does not move or free the memory of an array that has references.
    _owner: Py<PyUntypedArray>,
    address: usize,
    row_count: usize,
    column_count: usize,
    item_bytes: usize,
    row_stride: isize,
    column_stride: isize,
}

impl HostArray {
    pub fn from_array(array: &Bound<'_, PyUntypedArray>) -> Option<Self> {
        let (item_bytes, shape) = (array.dtype().itemsize(), array.shape());
        let (row_count, column_count) = (shape.first().copied().unwrap_or(1), shape.iter().skip(1).product::<usize>());
        let (row_stride, column_stride) = match *array.strides() {
            _ if array.is_c_contiguous() => ((column_count * item_bytes) as isize, item_bytes as isize),
            [row_stride, column_stride] => (row_stride, column_stride),
            _ => return None,
        };
        let address = get_data_and_flags(array).0.expose_provenance();
        Some(Self {
            _owner: array.clone().unbind(),
            address,
            row_count,
            column_count,
            item_bytes,
            row_stride,
            column_stride,
        })
    }

    /// A view of `array`, or of a copy if it is neither contiguous nor a matrix.
    pub fn from_array_or_copy(array: &Bound<'_, PyUntypedArray>) -> PyResult<Self> {
        match Self::from_array(array) {
            Some(view) => Ok(view),
            None => Self::from_array(array.call_method1("copy", ("C",))?.cast()?)
                .ok_or_else(|| PyValueError::new_err("the array's copy is not contiguous")),
        }
    }

    fn get_row_bytes(&self) -> usize {
        self.column_count * self.item_bytes
    }

    pub fn get_byte_count(&self) -> usize {
        self.row_count * self.get_row_bytes()
    }

    fn get_pointer(&self, row: usize, column: usize) -> *const u8 {
        let offset = row as isize * self.row_stride + column as isize * self.column_stride;
        std::ptr::with_exposed_provenance(self.address.wrapping_add_signed(offset))
    }

    /// Fills `output` with complete rows from row `first_row`. Returns false if there are too few.
    pub fn read_rows(&self, first_row: usize, output: &mut [u8]) -> bool {
        let row_bytes = self.get_row_bytes();
        if output.is_empty() {
            return true;
        }
        if first_row > self.row_count || output.len() > (self.row_count - first_row) * row_bytes {
            return false;
        }
        // SAFETY: the rows were checked to be within the array, and `len` spans only adjacent items.
        let get_slice = |row: usize, len: usize| unsafe { slice::from_raw_parts(self.get_pointer(row, 0), len) };
        let is_row_contiguous = self.column_stride == self.item_bytes as isize;
        match self.item_bytes {
            _ if is_row_contiguous && self.row_stride == row_bytes as isize => {
                copy_parallel(get_slice(first_row, output.len()), output)
            }
            _ if is_row_contiguous => {
                let rows =
                    output.par_chunks_mut(row_bytes).enumerate().with_min_len(MIN_TASK_BYTES.div_ceil(row_bytes));
                rows.for_each(|(row, output)| output.copy_from_slice(get_slice(first_row + row, output.len())));
            }
            2 => self.gather_items::<2>(first_row, output),
            4 => self.gather_items::<4>(first_row, output),
            8 => self.gather_items::<8>(first_row, output),
            _ => return false,
        }
        true
    }

    fn gather_items<const BYTES: usize>(&self, first_row: usize, output: &mut [u8]) {
        let tiles = output.as_chunks_mut().0.par_chunks_mut(TILE_ROW_COUNT * self.column_count).enumerate();
        let tiles = tiles.with_min_len(MIN_TASK_BYTES.div_ceil(TILE_ROW_COUNT * self.get_row_bytes()));
        // Memory that a GPU reads is slow to write out of order, so each tile is assembled in the cache.
        tiles.for_each_init(Vec::new, |tile, (index, output)| {
            tile.resize(output.len(), [0; BYTES]);
            for column in 0..self.column_count {
                let items = tile[column..].iter_mut().step_by(self.column_count);
                for (row, item) in (first_row + index * TILE_ROW_COUNT..).zip(items) {
                    // SAFETY: `read_rows` has checked the rows, and an item has `BYTES` bytes.
                    *item = unsafe { self.get_pointer(row, column).cast::<[u8; BYTES]>().read() };
                }
            }
            output.copy_from_slice(tile);
        });
    }
}

/// The bytes of an array for a result of `len` bytes.
pub fn as_output_bytes<'a>(array: &'a mut Bound<'_, PyUntypedArray>, len: usize) -> PyResult<&'a mut [u8]> {
    let (data, flags) = get_data_and_flags(array);
    let is_writable = array.is_c_contiguous() && flags & NPY_ARRAY_WRITEABLE != 0 && !array.dtype().has_object();
    if !is_writable || array.len() * array.dtype().itemsize() != len {
        return Err(PyValueError::new_err("out must be a writable array in C order, of the result's size"));
    }
    // SAFETY: the array has `len` bytes of plain data while it is borrowed. The package passes only arrays that it
    // has allocated, or has checked to overlap no input.
    Ok(if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(data, len) } })
}
