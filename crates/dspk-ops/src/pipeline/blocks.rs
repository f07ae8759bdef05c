//! Splits a recording into blocks, and overlaps their reading, copying, computing and writing.

use std::{ops::Range, panic::resume_unwind, sync::mpsc::sync_channel, thread};

use dspk_core::{CancellationToken, Device, Result};

use super::{Pipeline, check_block_count, count_samples, split_range};
use crate::{Recording, tuning::pipeline::GPU_WORKER_COUNT};

/// A callback that receives the completed and the total sample count of a pass over a recording.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64);

impl Pipeline {
    fn split_into_blocks(&self, ranges: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
        // Blocks that coincide with the segments evaluate each segment once.
        let segmentation = self.segmentation.filter(|_| self.sample_rate == self.layout.sample_rate);
        let block_len = match segmentation {
            Some(segmentation) => segmentation.segment_len,
            None => self.memory.select_block_len(self.is_on_cpu()),
        };
        check_block_count(count_samples(ranges), block_len)?;
        let split = |range: &Range<u64>| split_range(range.clone(), block_len, segmentation.map_or(range.start, |_| 0));
        Ok(ranges.iter().filter(|range| !range.is_empty()).flat_map(split).collect())
    }

    /// Splits `stretches` of the output into blocks, runs `work` on each, and passes the results to `consume` in
    /// order. `work` calls [`read`](Self::read), with an additional margin if it needs one.
    ///
    /// On a GPU several blocks are in flight, each on its own thread and stream, so that copies overlap kernels. No
    /// worker is more than one block ahead of `consume`. Workers inherit the caller's [`CancellationToken`], and a
    /// panic in `work` is propagated.
    pub fn for_each_block<T: Send>(
        &self, recording: &dyn Recording, stretches: &[Range<u64>], progress: Progress,
        work: impl Fn(&Range<u64>) -> Result<T> + Sync, mut consume: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        self.check_ranges(recording, stretches)?;
        let blocks = self.split_into_blocks(stretches)?;
        let (total_count, mut completed_count) = (count_samples(&blocks), 0);
        let is_serial = self.is_on_cpu() || self.memory.has_long_margins();
        let worker_count = blocks.len().min(if is_serial { 1 } else { GPU_WORKER_COUNT });
        let token = &CancellationToken::get_current();
        let process_block = |block| CancellationToken::check_current().and_then(|()| work(block));
        thread::scope(|scope| {
            let spawn_worker = |index: usize| {
                let (sender, receiver) = sync_channel(0);
                let mut results = blocks.iter().skip(index).step_by(worker_count).map(&process_block);
                // A send fails once the consumer has stopped.
                let send_results = move || results.try_for_each(|result| sender.send(result)).is_ok();
                (receiver, scope.spawn(move || token.run(|| Device::on_side_stream(index, send_results))))
            };
            let mut workers: Vec<_> = (0..worker_count).map(spawn_worker).collect();
            for (block, index) in blocks.iter().zip((0..worker_count).cycle()) {
                let Ok(result) = workers[index].0.recv() else {
                    resume_unwind(workers.swap_remove(index).1.join().expect_err("only a panic disconnects a worker"))
                };
                CancellationToken::check_current()?;
                consume(result?)?;
                completed_count += block.end - block.start;
                progress(completed_count, total_count);
            }
            Ok(())
        })
    }
}
