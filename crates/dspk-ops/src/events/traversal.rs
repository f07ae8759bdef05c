//! How a block is partitioned among a device's units.

use dspk_core::{Device, LaunchGeometry};
use dspk_kernels::events::traversal::{RUN_LEN, Traversal};

use crate::tuning::events::CPU_ROW_UNROLL;

/// The launch that traverses `row_count` rows of `pitch` vectors in runs.
pub(super) fn plan_traversal(device: &Device, row_count: usize, pitch: usize) -> (LaunchGeometry, Traversal) {
    let capabilities = device.capabilities();
    let (run_items, row_unroll) =
        if capabilities.cpu_core_count.is_some() { (1, CPU_ROW_UNROLL) } else { (pitch, RUN_LEN) };
    let geometry = LaunchGeometry::with_unit_per_item(capabilities, row_count.div_ceil(RUN_LEN) * run_items);
    let traversal = Traversal { mapping: geometry.mapping, row_unroll };
    (geometry, traversal)
}
