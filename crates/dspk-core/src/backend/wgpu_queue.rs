//! The wgpu devices and queues under CubeCL's clients.

use std::{
    hint,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use cubecl::{
    Device as Target,
    prelude::Client,
    wgpu::{AutoGraphicsApi, RuntimeOptions, WgpuSetup, try_init_setup, wgpu},
};

/// For a longer wait, the latency of waking a thread is negligible.
const SPIN_TIMEOUT: Duration = Duration::from_millis(10);

/// The device idles until the first submission, and each submission costs as much as several launches.
const LAUNCHES_PER_SUBMIT: usize = 16;

static QUEUES: Mutex<Vec<Arc<Queue>>> = Mutex::new(Vec::new());

pub(crate) fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Queue {
    target: Target,
    client: Client,
    pub setup: WgpuSetup,
    /// Whether it is a software driver.
    is_emulated: bool,
    /// Staging buffers that are mapped, and no longer read by the device.
    pub staging_pool: Mutex<Vec<wgpu::Buffer>>,
}

impl Queue {
    /// Initialises a wgpu device through the only call that exposes its queue. Opening its client reports any failure.
    pub fn register_target(target: &Target) {
        let (Target::Wgpu(device), mut queues) = (target, lock_mutex(&QUEUES)) else { return };
        if queues.iter().all(|queue| queue.target != *target)
            && let Ok(setup) = try_init_setup::<AutoGraphicsApi>(
                device,
                RuntimeOptions { tasks_max: LAUNCHES_PER_SUBMIT, memory_config: Default::default() },
            )
        {
            let is_emulated = setup.adapter.get_info().device_type == wgpu::DeviceType::Cpu;
            let (target, client) = (target.clone(), target.client());
            queues.push(Arc::new(Self { target, client, setup, is_emulated, staging_pool: Mutex::default() }));
        }
    }

    pub fn from_client(client: &Client) -> Option<Arc<Self>> {
        lock_mutex(&QUEUES).iter().find(|queue| queue.client.service_id() == client.service_id()).cloned()
    }

    /// Polls `future` until [`SPIN_TIMEOUT`], as CUDA's driver does. CubeCL would signal it through two
    /// sleeping threads, and on a loaded host those can take a millisecond to wake.
    pub fn spin_on<T>(&self, mut future: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let start = Instant::now();
        while !self.is_emulated && start.elapsed() < SPIN_TIMEOUT {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                return Some(output);
            }
            // The queue's locks stay available to the thread that submits.
            (0..64).for_each(|_| hint::spin_loop());
            self.setup.device.poll(wgpu::PollType::Poll).ok()?;
        }
        None
    }
}
