//! Progress on standard error.

use std::io::{IsTerminal, Write, stderr};
use std::time::Instant;

use flopgate_report::render::printable;
use indicatif::{ProgressBar, ProgressStyle};

/// One line. It is only ever called between timed spans.
pub fn say(text: impl AsRef<str>) {
    let _ = writeln!(stderr(), "{}", printable(text.as_ref()));
}

/// Runs `work`, and shows a bar of its frames on a terminal once it has taken a second.
pub fn over_frames<T>(work: impl FnOnce(flopgate_quality::Progress<'_>) -> T) -> T {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} frames, {eta} left")
        .expect("the template is valid");
    let bar = if stderr().is_terminal() {
        ProgressBar::no_length().with_style(style)
    } else {
        ProgressBar::hidden()
    };
    let clock = Instant::now();
    let result = work(&|done, total| {
        if clock.elapsed().as_secs() >= 1 {
            bar.set_length(total.unwrap_or(done).max(done));
            bar.set_position(done);
        }
    });
    bar.finish_and_clear();
    result
}
