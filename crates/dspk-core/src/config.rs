//! The CubeCL configuration of a program that has none of its own.

use std::{
    env,
    path::Path,
    sync::{Once, OnceLock},
};

use cubecl::{
    config::{CubeClRuntimeConfig, RuntimeConfig, cache::CacheConfig, compilation::BoundsCheckMode},
    records::RecordLevel,
};

use crate::{backend::kernel_cache, runtime::Runtime};

/// Enables dspk's kernel cache, unless the program has a configuration file or has already configured or used CubeCL.
pub(crate) fn configure_cubecl(runtime: Runtime) {
    static USES_DEFAULTS: OnceLock<bool> = OnceLock::new();
    static CACHE_LOADED: Once = Once::new();
    let uses_defaults = *USES_DEFAULTS.get_or_init(|| {
        let mut config = CubeClRuntimeConfig::default();
        config.environment.records.level = RecordLevel::Off;
        #[cfg(any(feature = "cuda", feature = "hip"))]
        {
            config.compilation.cache = true;
        }
        // No directory can have this name, so the kernels stay in memory, where `kernel_cache` reads them.
        config.environment.path = CacheConfig::Directory("\0".into());
        !has_config_file() && CubeClRuntimeConfig::try_set(config.override_from_env())
    });
    if uses_defaults && matches!(runtime, Runtime::Cuda | Runtime::Hip) {
        CACHE_LOADED.call_once(kernel_cache::load_kernels);
    }
}

/// Whether CubeCL's search from the working directory upwards finds a configuration.
fn has_config_file() -> bool {
    let contains_config = |directory: &Path| {
        let has_section = |(name, section): &(&str, &str)| {
            CubeClRuntimeConfig::from_section_file_path(directory.join(name), section).is_ok()
        };
        CubeClRuntimeConfig::file_names().iter().any(|name| directory.join(name).is_file())
            || CubeClRuntimeConfig::section_file_names().iter().any(has_section)
    };
    env::current_dir().is_ok_and(|directory| directory.ancestors().any(contains_config))
}

/// Whether the configuration's `compilation.check_mode` requires bounds checks on every launch.
pub(crate) fn requires_bounds_checks() -> bool {
    !matches!(CubeClRuntimeConfig::get().compilation.check_mode, BoundsCheckMode::Auto)
}
