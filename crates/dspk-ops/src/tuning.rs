//! Thresholds that select schedules and size launches.
//!
//! Each is followed by a workload that reads it, and the change in that workload's time with the value halved and
//! doubled. CUDA and wgpu are an H200, and CPU is 16 Xeon cores. A shape is batch size × order, duration at 30 kHz ×
//! channels, or a grid. Dense workloads are f32 and sparse ones f64. Figures are medians of two or three runs, and
//! noise is about 5% on CUDA and 20% otherwise. Of several workloads, the most sensitive is given.

pub mod dense {
    /// Cubes of a GEMM that saturate a large GPU, and the minimum that uses its large tile.
    pub const SATURATION_CUBE_COUNT: usize = 2048; // wgpu covariance 2 s × 384: −5%, 0%
    pub const MIN_LARGE_TILE_COUNT: usize = SATURATION_CUBE_COUNT / 8; // CUDA ZCA 1 × 128: −11%, −8%

    /// Split-K tiles per CPU core, for load balance.
    pub const TILES_PER_CORE: usize = 8; // CPU covariance 2 s × 384: +7%, −4%

    /// A Cholesky update has 128 units up to this many columns in a chunk, and then 32.
    pub const MAX_WIDE_CUBE_COLUMN_COUNT: usize = 2048; // CUDA ZCA 48 × 384: −2%, −2%

    /// Below this order, single-launch Jacobi is faster than Newton–Schulz.
    pub const MIN_NEWTON_SCHULZ_ORDER: usize = 96; // CUDA ZCA 1 × 64: +154%, +3%

    /// The largest neighbourhood that is tridiagonalised, and the units for each.
    pub const MAX_TRIDIAGONAL_ORDER: usize = 64; // CUDA local ZCA 384 × 48: +54%, −1%
    pub const TRIDIAGONAL_UNIT_COUNT: usize = 256; // CUDA local ZCA 384 × 48: +5%, +44%

    /// Pivots per parallel update of the host's L D Lᵀ, and the minimum rows per task. Waking the threads takes longer than
    /// the update by one pivot.
    pub const RANK_PANEL_WIDTH: usize = 64; // CUDA fit 2 s × 384: +2%, −1%
    pub const RANK_ROWS_PER_TASK: usize = 32; // CUDA fit 2 s × 384: −4%, −2%

    /// The maximum samples in the gathered copy of a batch of channel groups, unless one has more.
    pub const MAX_GATHERED_LEN: usize = 32 << 20; // CUDA fit 2 s × 384: +2%, −3%
}

pub mod eigen {
    /// The maximum order for `Tier::Lanes` in any batch, and in one that fills half of all cores' lanes. Above the second,
    /// a vector of matrices exceeds a core's cache.
    pub const MAX_LANES_ORDER: usize = 32; // CPU eigh 16 × 24: +547%, −20%
    pub const MAX_BATCHED_LANES_ORDER: usize = 48; // CPU eigh 2000 × 40: +553%, −5%

    /// The 32-bit registers for one matrix, of a multiprocessor's 65,536. It allows n = 192 in f32: on an H100, a batch of
    /// 384 takes 1.91× as long at n = 193.
    pub const MAX_MATRIX_REGISTERS: usize = 37_000; // CUDA eigh 384 × 160: +22%, 0%

    /// A larger order is faster in `Tier::Blocked`, up to this batch size.
    pub const MAX_SMALL_BATCH_REGISTER_ORDER: usize = 144; // CUDA eigh 16 × 128: +74%, −1%
    pub const MAX_SMALL_BATCH_LEN: usize = 48; // CUDA eigh 16 × 192: −1%, −2%

    /// Bytes per column and unit when throughput matters more than latency, and the maximum for which two columns fit in 255
    /// registers. At most `MAX_BLOCK_UNIT_COUNT` units per cube can have that many.
    pub const UNIT_COLUMN_BYTES: usize = 192; // CUDA eigh 384 × 96: −2%, +66%
    pub const MAX_UNIT_COLUMN_BYTES: usize = 320; // CUDA eigh 48 × 384: +2%, 0%
    pub const MAX_BLOCK_UNIT_COUNT: usize = 256; // CUDA eigh 1 × 1024: +36%, +32%

    /// Rows per unit when latency matters more, across planes and within one.
    pub const LOW_LATENCY_ROW_COUNT: usize = 32; // CUDA eigh 16 × 64: −20%, +24%
    pub const LOW_LATENCY_PLANE_ROW_COUNT: usize = 4; // CUDA eigh 384 × 8: −6%, −3%

    /// The maximum units for one matrix, and for several packed into a cube. With more packed units, too few cubes are
    /// resident to hide each other's barriers.
    pub const MAX_GROUP_UNIT_COUNT: usize = 512; // CUDA eigh 384 × 160: +24%, −1%
    pub const MAX_PACKED_UNIT_COUNT: usize = 128; // CUDA eigh 4000 × 40: −3%, +25%

    /// Units, and columns in `Tier::Blocked`, that saturate a large GPU.
    pub const SATURATION_UNIT_COUNT: usize = 32_768; // CUDA eigh 384 × 8: −3%, −3%
    pub const SATURATION_COLUMN_COUNT: usize = 4096; // CUDA eigh 1 × 1024: 0%, +1%

    /// The maximum columns per block. It is doubled if every round is a launch.
    pub const MAX_BLOCK_WIDTH: usize = 16; // CUDA eigh 1 × 384: +47%, +11%

    /// The size of one chunk's factors on a CPU, and per multiprocessor on a GPU.
    pub const CPU_CHUNK_BYTES: usize = 24 << 20; // CPU eigh 64 × 128: −6%, −11%
    pub const MULTIPROCESSOR_CHUNK_BYTES: usize = 640 << 10; // CUDA eigh 48 × 384: −2%, 0%

    /// Sweeps before a GPU's first convergence check. Few large matrices need fewer, and an idle sweep costs no more than
    /// the check.
    pub const MIN_GPU_SWEEP_COUNT: u32 = 6; // CUDA eigh 16 × 192: +10%, +24%

    /// Sweeps after which the column norms approximate the eigenvalues, so that sorting them is useful. At n = 257 in f32,
    /// sorting reduces 8 or 9 sweeps to at most 7.
    pub const UNSORTED_SWEEP_COUNT: usize = 2; // CUDA eigh 16 × 192: +19%, +11%

    /// With fewer blocks, opening rounds cost more than the sweeps that they save. From the second count, columns of
    /// similar norm are several blocks apart, and the opening is longer.
    pub const MIN_SORTED_BLOCK_COUNT: usize = 8; // CUDA eigh 16 × 192: +2%, +23%
    pub const LONG_OPENING_BLOCK_COUNT: usize = 64; // CUDA eigh 16 × 192: −7%, −5%
}

pub mod events {
    /// Rows that a CPU core reads per pass over a row's vectors: a prefetcher does not follow a run's 32 rows at once.
    pub const CPU_ROW_UNROLL: usize = 2; // CPU levels 2 s × 384: −17%, −7%

    /// The maximum number of a recording's values that stay on the device between the passes of a statistic.
    pub const MAX_CACHED_VALUE_COUNT: u64 = 1 << 26; // Not measured.

    /// Device memory for the histograms of the quantiles that are selected in the same passes.
    pub const MAX_HISTOGRAM_BYTES: usize = 1 << 27; // CUDA quantiles 2 s × 384: 0%, +2%

    /// The minimum number of rows that amortises a private histogram of a core or cube: 4 per bin.
    pub const MIN_HISTOGRAM_RUN_LEN: usize = 1024; // CUDA quantiles 2 s × 384: −1%, +4%

    /// The maximum number of rows per cube, which keeps its loops short on any device.
    pub const MAX_HISTOGRAM_RUN_LEN: usize = 1 << 18; // CUDA quantiles 2 s × 384: +1%, +1%

    /// Every cube adds its histogram to global memory, so the cubes are few and large.
    pub const HISTOGRAM_CUBES_PER_MULTIPROCESSOR: usize = 3; // CUDA quantiles 2 s × 384: +14%, +3%
    pub const HISTOGRAM_UNIT_COUNT: usize = 512; // CUDA quantiles 2 s × 384: +7%, +6%

    /// Waveforms that one unit sums. Longer waveforms use their length, which keeps the partial covariances about as
    /// large as the waveforms.
    pub const WAVEFORM_CHUNK_LEN: usize = 128; // CUDA components 2 s × 384: −24%, −15%

    /// Units that project one waveform, which is too short to occupy a plane.
    pub const PROJECTION_LANE_COUNT: usize = 8; // CUDA components 2 s × 384: +3%, −14%

    /// The minimum number of channels per host thread when noise levels are tracked.
    pub const MIN_TRACKED_CHANNELS_PER_THREAD: usize = 32; // Not measured.
}

pub mod pipeline {
    /// Values in a block on a GPU, which are enough to saturate it.
    pub const GPU_BLOCK_VALUE_COUNT: usize = 12 << 20; // CUDA stream 20 s × 384: +12%, +11%

    /// Values in a block on a CPU, which are few enough to stay in its cache.
    pub const CPU_BLOCK_VALUE_COUNT: usize = 3 << 20; // CPU stream 4 s × 384: −4%, −2%

    /// Maximum values in a block that is extended to [`MIN_WHITENING_BLOCK_LEN`].
    pub const MAX_EXTENDED_BLOCK_VALUE_COUNT: usize = 32 << 20; // CUDA stream 20 s × 384: −4%, +1%

    /// The block length of 384 channels on a CPU, so that margins are no larger a fraction of the work on a wider probe.
    pub const MIN_WHITENING_BLOCK_LEN: usize = 8192; // CPU stream 4 s × 384: +3%, +14%

    /// Target ratio of a block's length to its margin, which bounds the redundant work.
    pub const BLOCK_TO_MARGIN_RATIO: usize = 8; // CUDA fit 2 s × 384: +7%, 0%

    /// Blocks in flight on a GPU, to overlap upload, compute and download.
    pub const GPU_WORKER_COUNT: usize = 3; // CUDA stream 20 s × 384: +32%, −2%

    /// In a block of fewer values, an H100 finishes a stage before the host can start an asynchronous read.
    pub const MIN_OVERLAPPED_VALUE_COUNT: usize = 3 << 20; // CUDA whitening 2 s × 384: −3%, −3%

    /// Order of the block-diagonal matrix into which local ZCA batches channel groups.
    pub const LOCAL_ZCA_BATCH_ORDER: usize = 512; // CUDA fit 2 s × 384: +1%, +5%

    /// Minimum neighbour lists in one rayon task.
    pub const MIN_NEIGHBOUR_LISTS_PER_TASK: usize = 64; // CUDA fit 2 s × 384: −12%, 0%
}

pub mod schur {
    /// Above this order, a chain of bulges in a window is faster than a single bulge in a packed matrix.
    pub const MAX_PACKED_ORDER: usize = 256; // CUDA Schur 1 × 300: 0%, +12%

    /// Up to this order, Z is small enough to be in shared memory at any batch size.
    pub const MAX_SHARED_Z_ORDER: usize = 16; // CUDA Schur 10000 × 8: +2%, −1%

    /// Up to this order, one cube applies a Hessenberg reflector faster than two launches.
    pub const MAX_CUBE_REDUCTION_ORDER: usize = 256; // CUDA Schur 16 × 300: +3%, +25%

    /// Above this order, an f32 window has the wide width, which is the most that a unit's registers allow.
    pub const MAX_NARROW_WINDOW_ORDER: usize = 192; // CUDA Schur 16 × 300: 0%, −8%
    pub const NARROW_WINDOW_WIDTH: usize = 32; // Not measured.
    pub const WIDE_WINDOW_WIDTH: usize = 64; // CUDA Schur 1 × 300: −4%, +26%
    pub const MAX_WINDOW_HEIGHT: usize = 128; // CUDA Schur 1 × 300: −1%, +4%

    /// A chain of b bulges is faster in an active block of at least b² times this many rows.
    pub const ROWS_PER_SQUARED_BULGE: usize = 8; // CUDA Schur 16 × 300: +1%, +9%

    /// The maximum workspace for a CPU core's vector of matrices.
    pub const MAX_CORE_WORKSPACE_BYTES: usize = 16 << 20; // CPU Schur 256 × 64: +5%, −23%

    /// Units per cube. Above the maximum, each would have too few registers.
    pub const MIN_UNIT_COUNT: usize = 8; // CUDA Schur 10000 × 8: +2%, +1%
    pub const MAX_UNIT_COUNT: usize = 512; // CUDA Schur 16 × 300: −3%, +23%

    /// The shared memory that a driver may reserve for each cube.
    pub const CUBE_OVERHEAD_BYTES: usize = 1024; // CUDA Schur 4000 × 24: −1%, −3%

    /// With this many resident units a multiprocessor is bound by throughput, so the register sweep gains nothing.
    pub const SATURATION_UNIT_COUNT: usize = 384; // CUDA Schur 1000 × 32: +16%, −1%

    /// With fewer resident units, doubling the occupancy by packing the matrices outweighs two more launches.
    pub const MIN_RESIDENT_UNIT_COUNT: usize = 256; // CUDA Schur 16 × 300: +1%, −2%

    /// Up to this many matrices per multiprocessor, a cube has a unit for each column of H and each row of Z.
    pub const MAX_LOW_OCCUPANCY_MATRIX_COUNT: usize = 2; // CUDA Schur 16 × 300: −3%, −3%

    /// From this many rows in a batch, a plane per line of a reflection would discard most of what it loads, so a line
    /// gets `NARROW_REFLECTION_LANE_COUNT` units.
    pub const MIN_NARROW_REFLECTION_ROW_COUNT: usize = 2048; // CUDA Schur 16 × 300: −2%, −2%
    pub const NARROW_REFLECTION_LANE_COUNT: usize = 8; // CUDA Schur 16 × 300: −2%, +1%

    /// Bulge steps per multiprocessor, and block swaps per matrix, in one launch. A display driver's watchdog aborts
    /// launches that take seconds.
    pub const STEPS_PER_LAUNCH: usize = 1 << 18; // CUDA Schur 1 × 300: −3%, −1%
    pub const SWAPS_PER_LAUNCH: usize = 4096; // Not measured.
}

pub mod signal {
    /// Above this settling length, GPU filter chunks that amortise their warm-up are too few to saturate the device, so
    /// their states are scanned.
    pub const FILTER_MAX_WARM_UP_LEN: usize = 1024; // CUDA 300 Hz high-pass 2 s × 4: +25%, +2%

    /// Units per multiprocessor below which a shorter filter also scans its states, and its chunk length then. The scan
    /// halves the time for 4 channels.
    pub const FILTER_SATURATION_UNIT_COUNT: usize = 192; // CUDA whitening 2 s × 32: +7%, +2%
    pub const FILTER_SHORT_SCAN_CHUNK_LEN: usize = 96; // CUDA 300 Hz high-pass 2 s × 4: −4%, +7%

    /// Bounds on a filter's chunk length, for a scan of a long filter, a GPU warm-up and a CPU.
    pub const FILTER_MIN_SCAN_CHUNK_LEN: usize = 256; // CUDA order-8 band-pass 2 s × 384: +2%, +18%
    pub const FILTER_MAX_SCAN_CHUNK_LEN: usize = 1 << 14; // CUDA whitening 2 s × 384: +3%, +4%
    pub const FILTER_MIN_WARM_UP_CHUNK_LEN: usize = 128; // CUDA 300 Hz high-pass 2 s × 4: +2%, −4%
    pub const FILTER_MIN_CPU_CHUNK_LEN: usize = 2048; // CPU 10 Hz high-pass 2 s × 384: +14%, +9%

    /// Loads that a GPU filter overlaps. A cascade of more sections hides their latency, and is slow to compile unrolled.
    pub const FILTER_LOAD_UNROLL: usize = 32; // CUDA 300 Hz high-pass 2 s × 384: +11%, +47%
    pub const FILTER_LONG_CASCADE_LOAD_UNROLL: usize = 4; // CUDA order-8 band-pass 2 s × 384: +29%, −24%
    pub const FILTER_MAX_UNROLLED_SECTIONS: usize = 6; // CUDA order-8 band-pass 2 s × 384: 0%, −33%

    /// Above this settling length, a CPU filter's vectors are 2 registers wide, not 4.
    pub const FILTER_MAX_WIDE_SETTLING_LEN: usize = 4096; // CPU 300 Hz high-pass 2 s × 384: +2%, +2%

    /// Above this many taps, overlap-save is faster than direct convolution.
    pub const FIR_MAX_DIRECT_TAP_COUNT: usize = 128; // CUDA 193-tap FIR 2 s × 384: +2%, +82%

    /// Outputs per polyphase item. A GPU gains more from twice the units than from more reuse.
    pub const POLYPHASE_CPU_GROUP_LEN: usize = 16; // CPU 97-tap FIR 2 s × 384: −1%, +45%
    pub const POLYPHASE_GPU_GROUP_LEN: usize = 8; // CUDA 97-tap FIR 2 s × 384: +5%, +3%

    /// The maximum channels and units per overlap-save cube.
    pub const FFT_MAX_BATCH_LEN: usize = 4; // CUDA 193-tap FIR 2 s × 384: +129%, 0%
    pub const FFT_MAX_UNIT_COUNT: usize = 512; // CUDA 193-tap FIR 2 s × 384: +15%, +144%

    /// The maximum rows per item of a local median's sorting network.
    pub const LOCAL_MEDIAN_MAX_VECTOR_WIDTH: usize = 8; // CUDA median of 12, 2 s × 384: 0%, 0%

    /// Up to this mean input count, a channel matrix in register tiles is memory-bound on a GPU.
    pub const CHANNEL_MATRIX_MAX_SPARSE_INPUT_COUNT: usize = 48; // CUDA 64-input matrix 2 s × 384: −1%, +39%

    /// A channel matrix's rows per unit, row groups per dense CPU panel, and tiles per GPU panel.
    pub const CHANNEL_MATRIX_TILE_HEIGHT: usize = 8; // CUDA 32-input matrix 2 s × 384: +8%, +7%
    pub const CHANNEL_MATRIX_PANEL_HEIGHT: usize = 6; // CPU 384-input matrix 2 s × 384: +2%, −3%
    pub const CHANNEL_MATRIX_PANEL_WIDTH: usize = 8; // CUDA 32-input matrix 2 s × 384: +6%, 0%

    /// Rows per unit of the scan for invalid samples, and the loads that a GPU unit overlaps. Below `SCAN_MIN_WIDE_STRIDE`
    /// columns, a GPU needs the shorter chunks for occupancy.
    pub const SCAN_CHUNK_LEN: usize = 129; // CUDA whitening 2 s × 384: −1%, +184%
    pub const SCAN_NARROW_CHUNK_LEN: usize = 33; // CUDA whitening 2 s × 32: +7%, +212%
    pub const SCAN_MIN_WIDE_STRIDE: usize = 128; // CUDA whitening 2 s × 384: +1%, −2%
    pub const SCAN_LOAD_UNROLL: usize = 16; // CUDA whitening 2 s × 384: +1%, 0%
}

pub mod sparse {
    /// Elements per host thread task, in element-wise passes.
    pub const HOST_CHUNK_LEN: usize = 1 << 16; // Not measured.
    /// Rows per host thread task: in passes that read entries, and in those that read only row lengths.
    pub const HOST_CHUNK_ROW_COUNT: usize = 4096; // Not measured.
    pub const HOST_STATS_CHUNK_ROW_COUNT: usize = 32_768; // CUDA analysis 100³: −16%, −3%
    /// The minimum mean rows per level for multicolour ordering. Below it, the natural factor is almost exact.
    pub const MIN_MULTICOLOUR_LEVEL_WIDTH: usize = 16; // Not measured.

    /// Rows per level, over all systems, that saturate a GPU.
    pub const SATURATION_ROW_COUNT: usize = 16_384; // CUDA TRSV 100³: +2%, +3%
    /// Rows that a GPU processes in the time of one launch. Wider levels are launched separately.
    pub const ROWS_PER_LAUNCH: usize = 131_072; // CUDA TRSV 1000 × 1000: +2%, 0%
    /// The minimum mean rows per level at which a CPU divides levels among its cores.
    pub const MIN_CPU_LEVEL_WIDTH: usize = 8192; // Not measured.
    /// The maximum level count at which each level can have separate launches.
    pub const MAX_LAUNCHED_LEVEL_COUNT: usize = 32; // wgpu TRSV 100³: +2%, +6%
    /// Entries that a GPU lane loads together in a throughput-bound kernel.
    pub const LOAD_UNROLL: usize = 4; // CUDA unfused PCG 32³: 0%, +3%
    /// The maximum lanes per row in IC(0). Each lane keeps this many values in registers.
    pub const MAX_FACTOR_LANE_COUNT: usize = 16; // CUDA IC(0) 48³ 27-point: +343%, +3%

    /// The minimum level count for the sync-free schedule.
    pub const MIN_SYNC_FREE_LEVEL_COUNT: usize = 5; // CUDA TRSV 100³: −3%, −6%
    /// Levels of the mean width that the cubes of a sync-free launch cover.
    pub const LOOKAHEAD_LEVEL_COUNT: usize = 16; // CUDA TRSV 100³: +6%, +4%
    /// Sync-free units per multiprocessor when latency-bound, and when throughput-bound. More polling slows the cache.
    pub const POLLING_UNIT_COUNT: usize = 512; // CUDA TRSV 100³: +17%, +17%
    pub const SATURATION_UNIT_COUNT: usize = 2048; // Not measured.
    pub const MAX_RESIDENT_CUBE_COUNT: usize = 32; // CUDA TRSV 1000 × 1000: 0%, +2%

    /// Units per cube of a launch by level: by default, and for levels with at most these mean lane counts.
    pub const LEVEL_UNIT_COUNT: usize = 256; // wgpu TRSV 100³: +14%, −2%
    pub const NARROW_LEVEL_UNIT_COUNT: usize = 64; // Not measured.
    pub const MAX_NARROW_LEVEL_LANE_COUNT: usize = 32; // wgpu TRSV 100³: +4%, +16%
    pub const MEDIUM_LEVEL_UNIT_COUNT: usize = 1024; // wgpu TRSV 30³: +90%, 0%
    pub const MAX_MEDIUM_LEVEL_LANE_COUNT: usize = 4096; // wgpu TRSV 100³: +2%, −5%
    /// Steps of one cube that take about as long as one launch.
    pub const STEPS_PER_LAUNCH: usize = 4; // CUDA PCG 100³: +1%, 0%

    /// Units per vector partition on a GPU with plane operations, and without.
    pub const REDUCTION_UNIT_COUNT: usize = 256; // CUDA unfused PCG 32³: −3%, 0%
    pub const PLANELESS_REDUCTION_UNIT_COUNT: usize = 32; // Not measured.
    /// The maximum partitions per vector in PCG, in which every group reduces the partial sums of all partitions.
    pub const MAX_PCG_PARTITION_COUNT: usize = 1024; // CUDA unfused PCG 32³: +1%, +4%
    /// The minimum rows per partition on a CPU, which amortises waking a core.
    pub const MIN_CPU_PARTITION_LEN: usize = 16_384; // Not measured.

    /// The maximum partitions of a fused sweep, whose partial sums one cube reduces.
    pub const MAX_SWEEP_PARTITION_COUNT: usize = 4096; // CUDA PCG 100³: +1%, +21%
    /// Units per cube of a fused sweep. It is small because a cube occupies its resources until its slowest plane ends.
    pub const SWEEP_UNIT_COUNT: usize = 128; // CUDA PCG 100³: +6%, +7%
    /// The maximum entries that a unit of a fused sweep loads together. More would lower occupancy.
    pub const MAX_SWEEP_LOAD_UNROLL: usize = 7; // Not measured.
    /// The maximum level count for fused sweeps with a launch per level. Above it, merging narrow levels is faster.
    pub const MAX_SWEEP_LAUNCH_COUNT: usize = 16; // wgpu PCG 64³: +7%, +2%
    /// Sliced ELLPACK may have up to `MAX_PADDING_RATIO` × entries + `PADDING_ALLOWANCE` entries.
    pub const MAX_PADDING_RATIO: usize = 3; // CUDA PCG 100³: 0%, 0%
    pub const PADDING_ALLOWANCE: usize = 1 << 18; // CUDA PCG 100³: +1%, 0%

    /// PCG iterations between flushes. Without them the device idles after a readback until a batch of launches is full.
    pub const ITERATIONS_PER_FLUSH: usize = 4; // CUDA unfused PCG 32³: −5%, −2%
    /// Fused iterations between readbacks: the predicted count plus a margin, up to a limit that grows from an initial one.
    pub const FUSED_ITERATION_MARGIN: usize = 3; // CUDA PCG 100³: −2%, 0%
    pub const INITIAL_FUSED_QUEUE_DEPTH: usize = 32; // CUDA PCG 100³: 0%, −2%
    pub const MAX_FUSED_QUEUE_DEPTH: usize = 128; // CUDA PCG 100³: 0%, 0%
    /// Unfused iterations between readbacks: a fraction of the predicted count, up to a multiple of those completed.
    pub const UNFUSED_QUEUE_FRACTION: f64 = 0.75; // CUDA unfused PCG 32³: +2%, +19%
    pub const UNFUSED_QUEUE_GROWTH: usize = 3; // CUDA unfused PCG 32³: +6%, −3%
    pub const MAX_UNFUSED_QUEUE_DEPTH: usize = 64; // CUDA unfused PCG 32³: +2%, 0%
}
