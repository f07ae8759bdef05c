use std::fmt;

/// A back end that runs kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Runtime {
    /// NVIDIA GPUs.
    Cuda,
    /// AMD GPUs. Untested.
    Hip,
    /// Any GPU with Vulkan, Metal or DirectX 12.
    Wgpu,
    /// The host's cores, through a JIT compiler.
    Cpu,
}

impl Runtime {
    /// Every runtime, whether or not this build has it.
    pub const ALL: [Self; 4] = [Self::Cuda, Self::Hip, Self::Wgpu, Self::Cpu];

    /// The name of the runtime, which is also the name of its Cargo feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::Wgpu => "wgpu",
            Self::Cpu => "cpu",
        }
    }

    /// Whether this build has the runtime.
    pub fn is_compiled(self) -> bool {
        match self {
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Hip => cfg!(feature = "hip"),
            Self::Wgpu => cfg!(feature = "wgpu"),
            Self::Cpu => cfg!(feature = "cpu"),
        }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
