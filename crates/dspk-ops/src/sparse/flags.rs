//! The task counter and the error flags that the launches of one call have in common.

use dspk_core::{Buffer, Device, Element, Error, Result};
use dspk_kernels::{
    components::grid_sync::SPIN_TIMEOUT_POLLS,
    sparse::level_schedule::{FLAG_COUNT, LOOP_LIMIT_EXCEEDED, NON_FINITE_FLAG, SPIN_TIMED_OUT},
};

pub(super) struct DeviceFlags(pub Buffer<u32>);

impl DeviceFlags {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self(device.upload_vector(&[0; FLAG_COUNT])?))
    }

    /// Downloads `results`. Fails if a launch did not complete.
    pub fn read_results<T: Element>(&self, results: &Buffer<T>) -> Result<Vec<T>> {
        let (flags, results) = self.0.clone().into_host_with(results.clone())?;
        self.check_completed(&flags)?;
        Ok(results.to_vec())
    }

    /// Whether a triangular solve produced NaN or infinity. Fails if a launch did not complete.
    pub fn has_non_finite(&self) -> Result<bool> {
        let flags = self.0.to_vec()?;
        self.check_completed(&flags)?;
        Ok(flags[NON_FINITE_FLAG] != 0)
    }

    fn check_completed(&self, flags: &[u32]) -> Result<()> {
        if flags[LOOP_LIMIT_EXCEEDED] != 0 {
            self.0.device().check_loop_iterations(usize::MAX)?;
        }
        let describe_timeout = || format!("spin-wait on a row dependency timed out after {SPIN_TIMEOUT_POLLS} polls");
        if flags[SPIN_TIMED_OUT] == 0 { Ok(()) } else { Err(Error::Device(describe_timeout())) }
    }
}
