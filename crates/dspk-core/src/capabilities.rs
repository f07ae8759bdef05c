use cubecl::{
    features::{AtomicUsage, Plane},
    ir::{ElemType, FloatKind, Type},
    prelude::Client,
};

use crate::Element;

/// The limits and features of a device. Schedules are chosen from these, never from its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The core count of a CPU, where each unit is a host thread and barriers are expensive. `None` on a GPU.
    pub cpu_core_count: Option<usize>,
    /// The multiprocessor count of a GPU, or 128 if it does not report one.
    pub multiprocessor_count: usize,
    /// The number of consecutive units that can always shuffle values; 1 without plane operations.
    pub plane_size: usize,
    /// The maximum number of units in a cube.
    pub max_unit_count: usize,
    /// The maximum number of cubes along one axis of a launch.
    pub max_cube_count: usize,
    /// Shared memory per cube.
    pub shared_bytes: usize,
    /// The width of a vector load, and on a CPU of a SIMD register.
    pub vector_bytes: usize,
    /// The maximum number of lanes in a vector.
    pub max_vector_lanes: usize,
    /// The maximum size of a buffer.
    pub max_buffer_bytes: u64,
    /// The maximum total of a unit's loop iterations. Software Vulkan silently skips any further ones.
    pub max_loop_iterations: usize,
    /// Whether a cube's writes can be made visible to another cube of the same launch.
    pub has_grid_sync: bool,
    /// The size of the widest float with atomic loads and stores, or 0.
    pub atomic_float_bytes: usize,
    /// Whether a plane can multiply 16 × 16 by 16 × 8 matrices of f16.
    pub has_tensor_cores: bool,
    /// Whether kernels can compute in f64.
    pub has_float64: bool,
}

impl Capabilities {
    pub(crate) fn from_client(client: &Client) -> Self {
        let properties = client.properties();
        let hardware = &properties.hardware;
        let has_shuffles = properties.features.plane.contains(Plane::Ops);
        let is_atomic = |float| properties.atomic_type_usage(Type::atomic(float)).contains(AtomicUsage::LoadStore);
        let atomic_floats = [f32::elem_type(), f64::elem_type()].into_iter().take_while(|&float| is_atomic(float));
        let f16 = ElemType::Float(FloatKind::F16);
        let mut mma_configs = properties.features.matmul.mma.iter();
        Self {
            cpu_core_count: hardware.num_cpu_cores.map(|count| count as usize),
            multiprocessor_count: hardware.num_streaming_multiprocessors.unwrap_or(128) as usize,
            plane_size: if has_shuffles { hardware.plane_size_min.clamp(1, 32) as usize } else { 1 },
            max_unit_count: hardware.max_units_per_cube.min(hardware.max_cube_dim.0) as usize,
            max_cube_count: hardware.max_cube_count.0 as usize,
            shared_bytes: hardware.max_shared_memory_size,
            vector_bytes: match hardware.num_cpu_cores {
                Some(_) => hardware.load_width as usize / 8,
                None => 16,
            },
            max_vector_lanes: hardware.max_vector_size,
            max_buffer_bytes: properties.memory.max_page_size,
            max_loop_iterations: if properties.identity.name.starts_with("llvmpipe") { 65_535 } else { usize::MAX },
            has_grid_sync: has_shuffles && properties.features.device_memory_scope,
            atomic_float_bytes: 4 * atomic_floats.count(),
            has_tensor_cores: mma_configs.any(|mma| mma.a_type == f16 && (mma.m, mma.n, mma.k) == (16, 8, 16)),
            has_float64: properties.supports_type(f64::elem_type())
                && properties.supports_type(<u64 as cubecl::prelude::Scalar>::elem_type_native()),
        }
    }

    pub(crate) fn intersect_with(&self, limit: &Self) -> Self {
        Self {
            plane_size: self.plane_size.min(1 << limit.plane_size.max(1).ilog2()),
            multiprocessor_count: self.multiprocessor_count.min(limit.multiprocessor_count.max(1)),
            shared_bytes: self.shared_bytes.min(limit.shared_bytes),
            max_cube_count: self.max_cube_count.min(limit.max_cube_count.max(1)),
            max_buffer_bytes: self.max_buffer_bytes.min(limit.max_buffer_bytes),
            max_loop_iterations: self.max_loop_iterations.min(limit.max_loop_iterations),
            has_grid_sync: self.has_grid_sync && limit.has_grid_sync,
            has_tensor_cores: self.has_tensor_cores && limit.has_tensor_cores && limit.plane_size >= self.plane_size,
            has_float64: self.has_float64 && limit.has_float64,
            ..*self
        }
    }

    /// The number of elements of `size` bytes in a vector.
    pub fn get_vector_width(&self, size: usize) -> usize {
        self.vector_bytes / size
    }

    /// The widest vector of `size`-byte elements that divides a row of `len`.
    pub fn get_dividing_vector_width(&self, size: usize, len: usize) -> usize {
        self.get_vector_width(size).min(1 << len.max(1).trailing_zeros())
    }
}
