use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cubecl::{Device as Target, future::block_on, prelude::Client, server::ServerError};
use cubecl_environment::stream::StreamId;

use crate::{
    CancellationToken, Capabilities, Error, Result, Runtime,
    backend::kernel_cache,
    config::requires_bounds_checks,
    discovery::{SOURCES, Source, get_unavailable_reason},
    panic_monitor::PanicMonitor,
    stream::{MAIN_STREAM, Streams, get_side_stream},
};

/// A GPU or the host's cores, ready to run kernels. Clones share the device.
///
/// Any thread may use it. The work of all threads runs in the order that it was queued, from one memory pool.
#[derive(Clone)]
pub struct Device(Arc<DeviceState>);

#[derive(Clone)]
struct DeviceState {
    streams: Streams,
    runtime: Runtime,
    capabilities: Capabilities,
    panic_monitor: PanicMonitor,
    has_allocation_failed: Arc<AtomicBool>,
    has_bounds_checks: bool,
}

impl Device {
    /// The runtime named by `DSPK_RUNTIME`, or else the [best](Self::open_best) device present.
    pub fn auto() -> Result<Self> {
        Self::from_name(&std::env::var("DSPK_RUNTIME").unwrap_or_default())
    }

    /// The best device of the runtime called `name`, or of any runtime if `name` is empty or `auto`.
    pub fn from_name(name: &str) -> Result<Self> {
        if name.is_empty() || name.eq_ignore_ascii_case("auto") { Self::open_best() } else { Self::open(name.parse()?) }
    }

    /// The first that works of CUDA, HIP, a GPU through wgpu, the CPU and software Vulkan.
    pub fn open_best() -> Result<Self> {
        let describe_runtimes = || Runtime::ALL.map(|runtime| get_unavailable_reason(runtime).to_string()).join("; ");
        list_targets(None)
            .find_map(|(source, target)| Self::from_target(source, &target).ok())
            .ok_or_else(|| Error::NoDevice(describe_runtimes()))
    }

    /// The best device of `runtime`, or an error that names what is missing.
    pub fn open(runtime: Runtime) -> Result<Self> {
        Self::open_by_index(runtime, 0)
    }

    /// Device `index` of `runtime`, without starting the others. On CUDA, `index` is the ordinal that torch and CuPy use.
    pub fn open_by_index(runtime: Runtime, index: usize) -> Result<Self> {
        match list_targets(Some(runtime)).nth(index) {
            Some((source, target)) => Self::from_target(source, &target),
            None if index == 0 => Err(get_unavailable_reason(runtime)),
            None => Err(Error::Unavailable { runtime, reason: format!("it has no device number {index}") }),
        }
    }

    /// Every device that works, best first.
    pub fn open_all() -> Vec<Self> {
        list_targets(None).filter_map(|(source, target)| Self::from_target(source, &target).ok()).collect()
    }

    /// Runs dspk on the caller's own CubeCL `client`, which belongs to `runtime`.
    ///
    /// From any thread, dspk queues its work on the stream that `client` uses on the calling thread.
    pub fn from_client(client: Client, runtime: Runtime) -> Self {
        // A client reveals its stream only through the handles that it creates.
        Self::new(&client, runtime, client.empty(1).stream)
    }

    fn from_target(source: Source, target: &Target) -> Result<Self> {
        Ok(Self::new(&source.start_client(target)?, source.runtime, MAIN_STREAM))
    }

    fn new(client: &Client, runtime: Runtime, stream: StreamId) -> Self {
        Self(Arc::new(DeviceState {
            streams: Streams::new(client, stream),
            runtime,
            capabilities: Capabilities::from_client(client),
            panic_monitor: PanicMonitor::from_client(client),
            has_allocation_failed: Arc::default(),
            has_bounds_checks: requires_bounds_checks(),
        }))
    }

    /// The same device, with only the capabilities that it has in common with `limit`.
    ///
    /// This shows how an operation is scheduled, or rejected, on a smaller device.
    pub fn restrict_capabilities(&self, limit: Capabilities) -> Self {
        let capabilities = self.capabilities().intersect_with(&limit);
        Self(Arc::new(DeviceState { capabilities, ..DeviceState::clone(&self.0) }))
    }

    /// The same device, for debugging: dspk launches its kernels in CubeCL's checked mode, which clamps buffer indices.
    ///
    /// CubeCL's LLVM back end ignores that mode, so except on wgpu each buffer also gets an allocation of its own,
    /// where a memory checker detects an overrun.
    pub fn with_bounds_checks(&self) -> Self {
        Self(Arc::new(DeviceState { has_bounds_checks: true, ..DeviceState::clone(&self.0) }))
    }

    /// Whether [`with_bounds_checks`](Self::with_bounds_checks) or CubeCL's `compilation.check_mode` is in effect.
    pub fn has_bounds_checks(&self) -> bool {
        self.0.has_bounds_checks
    }

    /// The runtime that drives the device.
    pub fn runtime(&self) -> Runtime {
        self.0.runtime
    }

    /// The vendor's name for the device.
    pub fn name(&self) -> &str {
        &self.client().properties().identity.name
    }

    /// The device's limits and features.
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    /// The CubeCL client of the current stream. Kernels that you launch on it run in order with dspk's.
    pub fn client(&self) -> &Client {
        &self.0.streams.get_current().1
    }

    /// The stream of [`client`](Self::client).
    pub fn get_stream_id(&self) -> StreamId {
        self.0.streams.get_current().0
    }

    /// Runs `work` on one of a few streams that dspk reserves for overlapping blocks.
    ///
    /// Each has its own memory pool. [Wait](crate::Buffer::wait) for a buffer before another stream uses it.
    pub fn on_side_stream<T>(index: usize, work: impl FnOnce() -> T) -> T {
        get_side_stream(index).executes(work)
    }

    /// Runs a client `call` that blocks on the device thread, and reports any failure before or during it.
    pub(crate) fn run_blocking_call<T>(&self, call: impl FnOnce(&Client) -> Result<T, ServerError>) -> Result<T> {
        let (monitor, client) = (&self.0.panic_monitor, self.client());
        let result = monitor.run_call(|| call(client));
        kernel_cache::save_kernels();
        if matches!(result, Err(Error::OutOfMemory(_))) {
            // Freeing the pool's empty pages may let the next attempt succeed.
            monitor.run_call(|| client.memory_cleanup())?;
            monitor.run_call(|| self.wait_for(client.sync()))?;
            self.0.has_allocation_failed.store(true, Relaxed);
        }
        result
    }

    /// Whether an allocation has ever failed on wgpu. The other runtimes free their empty pages before they fail.
    pub(crate) fn has_allocation_failed(&self) -> bool {
        self.runtime() == Runtime::Wgpu && self.0.has_allocation_failed.load(Relaxed)
    }

    /// Blocks on a `future` that the device completes.
    pub(crate) fn wait_for<T>(&self, future: impl Future<Output = T>) -> T {
        #[cfg(feature = "wgpu")]
        if let Some(queue) = crate::backend::wgpu_queue::Queue::from_client(self.client()) {
            let mut future = std::pin::pin!(future);
            return queue.spin_on(future.as_mut()).unwrap_or_else(|| block_on(future));
        }
        block_on(future)
    }

    /// Submits the queued work to the device now, instead of batching it with later work.
    pub fn flush(&self) -> Result<()> {
        self.run_blocking_call(Client::flush)
    }

    /// Call between the launches of a long chain. It polls for cancellation, and flushes on a CPU, whose cores
    /// spin on a queued launch and would starve the thread that queues the next one.
    pub fn throttle_launches(&self) -> Result<()> {
        CancellationToken::check_current()?;
        if self.capabilities().cpu_core_count.is_some() {
            self.flush()?;
        }
        Ok(())
    }

    /// Fails unless a unit can run `iteration_count` loop iterations in one launch.
    pub fn check_loop_iterations(&self, iteration_count: usize) -> Result<()> {
        let limit = self.capabilities().max_loop_iterations;
        if iteration_count <= limit {
            return Ok(());
        }
        let reason = format_args!("it truncates loops after {limit} iterations: use the cpu runtime");
        Err(Error::new_unsupported(format_args!("an input this large on {self}"), reason))
    }
}

/// The devices of `runtime`, or of all runtimes, best first.
fn list_targets(runtime: Option<Runtime>) -> impl Iterator<Item = (Source, Target)> {
    let sources = SOURCES.into_iter().filter(move |source| runtime.is_none_or(|runtime| source.runtime == runtime));
    sources.flat_map(|source| source.list_targets().map(move |target| (source, target)))
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.runtime())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
