use dspk_core::{Buffer, LaunchGeometry, Real, Result};
use dspk_kernels::{
    components::status,
    schur::{layout::BatchLayoutLaunch, reorder::reorder_blocks},
};
use num_complex::Complex64;

use super::{
    results::Schur,
    schedule::{new_cube_group, new_serial_group},
};
use crate::{batch::check_reports, launch::launch, tuning::schur::SWAPS_PER_LAUNCH};

/// An upper bound on the iterations of a unit's loops in one swap.
const ITERATIONS_PER_SWAP: usize = 32;

/// The regions of the complex plane that SciPy's `sort` accepts by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Region {
    /// |λ| ≤ 1: the stable modes of a system in discrete time.
    InsideUnitCircle,
    /// |λ| > 1.
    OutsideUnitCircle,
    /// Re λ < 0: the stable modes of a system in continuous time.
    LeftHalfPlane,
    /// Re λ ≥ 0.
    RightHalfPlane,
}

impl Region {
    /// Whether `value` lies in the region.
    pub fn contains(self, value: Complex64) -> bool {
        match self {
            Self::InsideUnitCircle => value.norm() <= 1.0,
            Self::OutsideUnitCircle => value.norm() > 1.0,
            Self::LeftHalfPlane => value.re < 0.0,
            Self::RightHalfPlane => value.re >= 0.0,
        }
    }
}

impl<F: Real> Schur<F> {
    /// Moves the eigenvalues that `select` accepts to the leading rows, in place, and returns their count for each
    /// matrix. That many columns of Z then span their invariant subspace.
    ///
    /// A complex pair moves if either member is accepted. The order within both groups is preserved. It fails if any
    /// matrix has failed, in this call or before.
    pub fn reorder(&mut self, select: impl Fn(Complex64) -> bool) -> Result<Vec<usize>> {
        let counts = self.reorder_each(select)?;
        check_reports(&self.reports)?;
        Ok(counts)
    }

    /// As [`reorder`](Self::reorder), but failures of single matrices are reported only in
    /// [`statuses`](Self::statuses).
    ///
    /// A matrix that had already failed is unchanged, and has count 0. One that becomes
    /// [`Inseparable`](crate::Status::Inseparable) is a valid Schur form, partly reordered.
    pub fn reorder_each(&mut self, select: impl Fn(Complex64) -> bool) -> Result<Vec<usize>> {
        let (batch_size, n) = self.check_dimensions()?;
        if self.t.is_empty() {
            return Ok(vec![0; batch_size]);
        }
        let (mut flags, mut accepted) = (Vec::with_capacity(batch_size * n), Vec::with_capacity(n));
        for (spectrum, &report) in self.eigenvalues.clone().into_host()?.chunks(2 * n).zip(&self.reports) {
            let values = spectrum.chunks(2).map(|parts| Complex64::new(parts[0].into(), parts[1].into()));
            accepted.clear();
            accepted.extend(values.clone().map(|value| report == status::OK && select(value)));
            flags.extend(values.enumerate().map(|(k, value)| {
                let conjugate = (k + usize::from(value.im > 0.0)).saturating_sub(usize::from(value.im < 0.0));
                u32::from(accepted[k] | accepted[conjugate.min(n - 1)])
            }));
        }
        let counts = flags.chunks(n).map(|flags| flags.iter().sum::<u32>() as usize).collect();
        let new_reports = self.swap_blocks(&Buffer::from_vec(self.t.device(), flags, &[batch_size, n])?)?;
        for (report, new) in self.reports.iter_mut().zip(new_reports).filter(|(report, _)| **report == status::OK) {
            *report = new;
        }
        Ok(counts)
    }

    /// Swaps blocks until the `selected` rows are the leading ones, and returns each matrix's status.
    fn swap_blocks(&self, selected: &Buffer<u32>) -> Result<Vec<u32>> {
        let (batch_size, n) = self.check_dimensions()?;
        let (device, limits) = (self.t.device(), self.t.device().capabilities());
        let (group, geometry) = if limits.cpu_core_count.is_some() {
            (new_serial_group(limits), LaunchGeometry::with_unit_per_item(limits, batch_size))
        } else {
            let group = new_cube_group(limits, n);
            (group, LaunchGeometry::from_cube_count(limits, batch_size, group.unit_count))
        };
        let max_swaps = SWAPS_PER_LAUNCH.min((limits.max_loop_iterations / (ITERATIONS_PER_SWAP + 2 * n)).max(5) - 4);
        let reports = Buffer::<u32>::empty(device, &[batch_size])?;
        // Every swap moves a selected row past an unselected one, so there are at most n² / 4.
        for _ in 0..n * n / 4 / max_swaps + 1 {
            let [t, z, values] = [&self.t, &self.z, &self.eigenvalues].map(Buffer::as_arg);
            let (flags, batch) = (selected.as_arg(), BatchLayoutLaunch { batch_size, n, pitch: n, view_stride: n * n });
            // In bounds: the shapes are checked, and n bounds the blocks that the kernel reads from T.
            launch!(
                device,
                geometry,
                reorder_blocks(
                    1,
                    t,
                    z,
                    values,
                    flags,
                    reports.as_arg(),
                    batch,
                    max_swaps as u32,
                    group,
                    F::elem_type()
                )
            );
            if !reports.clone().into_host()?.contains(&status::NOT_CONVERGED) {
                break;
            }
        }
        reports.to_vec()
    }
}
