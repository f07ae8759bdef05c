//! A progress bar, drawn only on a terminal and only after a step has run for `PROGRESS_DELAY`.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const PROGRESS_DELAY: Duration = Duration::from_millis(300);

/// The progress callback for `step`. Dropping it clears the bar.
pub fn new_bar(step: &'static str) -> impl FnMut(u64, u64) {
    let style =
        ProgressStyle::with_template("{msg:10} {wide_bar} {percent:>3}% {eta:>4}").expect("the template is fixed");
    let bar = ProgressBar::no_length().with_style(style).with_message(step).with_finish(ProgressFinish::AndClear);
    move |completed_count, total_count| {
        if bar.elapsed() > PROGRESS_DELAY {
            bar.set_length(total_count);
            bar.set_position(completed_count);
        }
    }
}
