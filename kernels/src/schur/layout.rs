//! The group of units that processes a matrix, and the matrix's layout in memory.
//!
//! Matrices in the lanes of a vector, or in the groups of one cube, run in lockstep: loops run as long as any of
//! them needs, and the others get identity transformations.

use cubecl::prelude::*;

use crate::components::{
    float_bits::get_magnitude,
    reduction::{reduce_max_plane, reduce_max_units},
};

/// Entries before a matrix, so that column −1 of its first row can be read.
pub const PADDING: usize = 8;

/// Columns after the border of Z that a sweep prefetches and does not use.
pub const PREFETCH_COLUMNS: usize = 2;

/// The length of the integer workspace, per row of a matrix.
pub const INTEGERS_PER_ROW: usize = 2;

/// Values per stored reflector, and per stored pair of shifts.
pub const REFLECTOR_LEN: usize = 4;
pub const SHIFT_LEN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemorySpace {
    /// Accessed by one unit, without barriers.
    Private,
    /// A cube's shared memory. The group has a unit for every row.
    Shared,
    Global,
}

/// How units are grouped, and what they compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SchurGroupLayout {
    pub memory: MemorySpace,
    /// Consecutive units per matrix.
    pub unit_count: usize,
    /// Groups per cube. More than one must fill exactly one plane.
    pub group_count: usize,
    pub plane_size: usize,
    /// Whether T and Z are computed, or only the eigenvalues.
    pub computes_form: bool,
    /// 0 disables balancing. After balancing, Z is not orthogonal.
    pub max_balancing_passes: usize,
    /// Whether each unit has its row of Z in private memory, which is slower but lets more groups be resident.
    pub has_private_z: bool,
    /// Whether a sweep in shared memory minimises latency (`register_sweep`) instead of the instruction count.
    pub uses_registers: bool,
    /// Used if the matrix is swept in global memory.
    pub window: WindowLayout,
}

impl SchurGroupLayout {
    /// The layout for a submatrix of H, which has no Z.
    pub fn to_subgroup(self, memory: MemorySpace, unit_count: usize) -> Self {
        Self { memory, unit_count, computes_form: false, ..self }
    }
}

/// A diagonal window in shared memory. Its group is a cube of at least `bulge_count` × `width` units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WindowLayout {
    /// Columns. The last bulge of a chain enters in the first.
    pub width: usize,
    /// Rows in shared memory at a time: at least `width`.
    pub height: usize,
    /// The maximum number of bulges in a chain.
    pub bulge_count: usize,
    /// A chain of b bulges needs an active block of b² times this many rows.
    pub rows_per_squared_bulge: usize,
}

impl WindowLayout {
    /// The steps of a bulge that stay inside the window.
    pub fn get_max_steps(self) -> usize {
        self.width - 4
    }

    pub fn get_pitch(self) -> usize {
        self.width + 1
    }

    /// The entries of shared memory that a sweep uses.
    pub fn get_shared_len(self) -> usize {
        self.height * self.get_pitch() + self.bulge_count * (self.get_max_steps() * REFLECTOR_LEN + SHIFT_LEN)
    }
}

/// The shape of a batch, and its layout in a workspace.
#[derive(CubeType, CubeLaunch)]
pub struct BatchLayout {
    pub batch_size: usize,
    pub n: usize,
    pub pitch: usize,
    /// Entries from one [`MatrixView`] to the next.
    pub view_stride: usize,
}

/// The pitch for matrices of up to `max_order` rows. It is odd, to distribute a column over banks and cache sets.
pub fn get_odd_pitch(max_order: usize) -> usize {
    (max_order + 1) | 1
}

/// The entries of a dense [`MatrixView`].
pub fn get_dense_len(matrix_order: usize, pitch: usize) -> usize {
    PADDING + (matrix_order + 1) * pitch
}

/// The entries of a packed [`MatrixView`].
pub fn get_packed_len(matrix_order: usize) -> usize {
    (matrix_order + 1) * (matrix_order + 4) / 2
}

/// The position of an n × n matrix H in one slice, and of the Schur vectors Zᵀ in another. Both have a border of one
/// row and one column of zeros, so that the last step of a sweep needs no special case.
#[derive(CubeType)]
pub struct MatrixView {
    pub origin: usize,
    pub pitch: usize,
    pub n: usize,
    /// This unit's index in its group.
    pub unit: usize,
    /// Whether each row starts at its subdiagonal entry, and so is one shorter than the previous row.
    #[cube(comptime)]
    pub is_packed: bool,
}

#[cube]
impl MatrixView {
    pub fn new_dense(origin: usize, pitch: usize, n: usize, unit: usize) -> MatrixView {
        MatrixView { origin, pitch, n, unit, is_packed: false }
    }

    /// A Hessenberg matrix of up to `max_order` rows, in the first [`get_packed_len`] entries.
    pub fn new_packed(n: usize, unit: usize, #[comptime] max_order: usize) -> MatrixView {
        let pitch = comptime![max_order + 1];
        MatrixView { origin: 1usize.runtime(), pitch: pitch.runtime(), n, unit, is_packed: true }
    }

    pub fn get_index(&self, row: usize, column: usize) -> usize {
        let mut index = self.origin + row * self.pitch + column;
        if comptime![self.is_packed] {
            index -= (row * row - row) / 2;
        }
        index
    }

    /// The distance from an entry of `row` to the one below it.
    pub fn get_row_stride(&self, row: usize) -> usize {
        if comptime![self.is_packed] { self.pitch - row } else { self.pitch }
    }

    pub fn get_z_index(&self, row: usize, column: usize, #[comptime] group: SchurGroupLayout) -> usize {
        if comptime![group.has_private_z] { column } else { self.get_index(column, row) }
    }

    /// The distance between consecutive entries of a row of Z.
    pub fn get_z_stride(&self, #[comptime] group: SchurGroupLayout) -> usize {
        self.get_z_index(0usize, 1usize, group) - self.get_z_index(0usize, 0usize, group)
    }
}

/// A barrier for the group, which makes its writes to the matrix visible.
#[cube]
pub fn sync_group(#[comptime] group: SchurGroupLayout) {
    if comptime![group.memory == MemorySpace::Global] {
        sync_storage();
    } else if comptime![group.memory == MemorySpace::Shared] {
        sync_cube();
    }
}

/// The maximum of `value` over the units of each matrix.
#[cube]
pub fn reduce_max_matrix<N: Size>(value: Vector<u32, N>, #[comptime] group: SchurGroupLayout) -> Vector<u32, N> {
    let mut result = value;
    if comptime![group.unit_count > 1] {
        result = Vector::new(reduce_max_units::<u32>(value.extract(0usize), group.unit_count, group.plane_size));
    }
    result
}

/// The maximum of `value` over the matrices in lockstep. It must be uniform within each group.
#[cube]
pub fn reduce_max_lockstep<N: Size>(value: Vector<u32, N>, #[comptime] group: SchurGroupLayout) -> usize {
    let mut result = value.extract(0usize);
    #[unroll]
    for lane in 1..N::value() {
        result = max(result, value.extract(lane));
    }
    if comptime![group.group_count > 1] {
        result = reduce_max_plane::<u32>(result, group.plane_size);
    }
    result as usize
}

/// 1 where `condition` is true, and 0 elsewhere.
#[cube]
pub fn to_flags<N: Size>(condition: Vector<bool, N>) -> Vector<u32, N> {
    select_many(condition, Vector::<u32, N>::new(1u32), Vector::<u32, N>::new(0u32))
}

#[cube]
pub fn splat_index<N: Size>(index: usize) -> Vector<u32, N> {
    Vector::<u32, N>::new(index as u32)
}

/// The maximum [`get_magnitude()`] of the entries of H.
#[cube]
pub fn find_max_abs<F: Float, N: Size>(
    h: &[Vector<F, N>], view: &MatrixView, #[comptime] group: SchurGroupLayout,
) -> Vector<u32, N> {
    let mut max_abs = Vector::<u32, N>::new(0u32);
    for row in 0..view.n {
        for column in range_stepped(view.unit, view.n, group.unit_count) {
            max_abs = max(max_abs, get_magnitude::<F, N>(h[view.get_index(row, column)]));
        }
    }
    reduce_max_matrix::<N>(max_abs, group)
}
