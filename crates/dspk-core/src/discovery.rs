//! Finding the devices of each runtime without failing on a missing driver.

use std::{env, path::Path, str::FromStr};

use cubecl::{Device as Target, device::WgpuDeviceKind, prelude::Client};

use crate::{Error, Result, Runtime, config::configure_cubecl, panic_monitor::catch_startup_panic};

/// A class of devices to search.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Source {
    pub runtime: Runtime,
    /// A Vulkan driver that emulates a GPU on the host's cores.
    pub is_emulated: bool,
}

/// Fastest first. An emulated GPU is slower than the CPU runtime on the same cores.
pub(crate) const SOURCES: [Source; 5] = [
    Source { runtime: Runtime::Cuda, is_emulated: false },
    Source { runtime: Runtime::Hip, is_emulated: false },
    Source { runtime: Runtime::Wgpu, is_emulated: false },
    Source { runtime: Runtime::Cpu, is_emulated: false },
    Source { runtime: Runtime::Wgpu, is_emulated: true },
];

impl Source {
    /// The devices of this class, best first. Each is probed only when the iterator reaches it.
    pub fn list_targets(self) -> Box<dyn Iterator<Item = Target>> {
        fn list_by_index(find: fn(usize) -> Option<Target>) -> impl Iterator<Item = Target> {
            (0..).map_while(find)
        }
        configure_cubecl(self.runtime);
        #[cfg(all(feature = "wgpu", target_os = "linux"))]
        if self.runtime == Runtime::Wgpu {
            crate::backend::wayland::silence_connection_errors();
        }
        let wgpu = |kind| Target::wgpu(kind).ok();
        match self.runtime {
            Runtime::Cuda => Box::new(list_by_index(|index| Target::cuda(index).ok())),
            Runtime::Hip => Box::new(list_by_index(|index| Target::rocm(index).ok())),
            Runtime::Cpu => Box::new(Target::cpu().into_iter()),
            Runtime::Wgpu if self.is_emulated => Box::new(wgpu(WgpuDeviceKind::Cpu).into_iter()),
            Runtime::Wgpu if is_nvidia_hidden() => Box::new(std::iter::empty()),
            Runtime::Wgpu => {
                let kinds = [WgpuDeviceKind::DiscreteGpu, WgpuDeviceKind::IntegratedGpu, WgpuDeviceKind::VirtualGpu];
                let list_kind =
                    move |kind: fn(usize) -> WgpuDeviceKind| (0..).map_while(move |index| wgpu(kind(index)));
                Box::new(kinds.into_iter().flat_map(list_kind))
            }
        }
    }

    /// Starts a device. CubeCL panics when a driver is present but broken.
    pub fn start_client(self, target: &Target) -> Result<Client> {
        let start = || {
            #[cfg(feature = "wgpu")]
            crate::backend::wgpu_queue::Queue::register_target(target);
            target.client()
        };
        catch_startup_panic(start).map_err(|cause| Error::Unavailable {
            runtime: self.runtime,
            reason: format!("its driver failed to start: {cause}"),
        })
    }
}

/// Whether `CUDA_VISIBLE_DEVICES` hides every NVIDIA GPU. None should be used then, and
/// NVIDIA's Vulkan driver crashes if one is opened.
fn is_nvidia_hidden() -> bool {
    let Ok(visible) = env::var("CUDA_VISIBLE_DEVICES") else { return false };
    let has_visible_gpu = || match Runtime::Cuda.is_compiled() {
        true => Target::cuda(0).is_ok(),
        false => visible.starts_with(|first: char| first.is_ascii_digit() || "GM".contains(first)),
    };
    Path::new("/dev/nvidiactl").exists() && !has_visible_gpu()
}

/// Why `runtime` has no device.
pub(crate) fn get_unavailable_reason(runtime: Runtime) -> Error {
    let reason = match runtime {
        _ if !runtime.is_compiled() => format!("this build lacks the `{runtime}` feature"),
        Runtime::Cuda | Runtime::Wgpu if is_nvidia_hidden() => "CUDA_VISIBLE_DEVICES hides every GPU".into(),
        Runtime::Cuda => "no NVIDIA driver with a GPU was found".into(),
        Runtime::Hip => "no ROCm driver with a GPU was found".into(),
        Runtime::Wgpu => "no Vulkan, Metal or DirectX 12 driver was found".into(),
        Runtime::Cpu => "no processor was found".into(),
    };
    Error::Unavailable { runtime, reason }
}

impl FromStr for Runtime {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let runtime = Self::ALL.into_iter().find(|runtime| runtime.name().eq_ignore_ascii_case(name.trim()));
        runtime.ok_or_else(|| Error::new_invalid_parameter("runtime", format!("{name:?}"), "cuda, wgpu, cpu or hip"))
    }
}
