//! Prints a line of progress to stderr every second.

use std::time::Duration;

use crate::recorder::{Counts, Recorder};
use crate::report::Rates;

const INTERVAL: Duration = Duration::from_secs(1);

/// The progress of one phase.
pub(crate) struct Progress {
    /// Nothing is printed if this is `None`.
    label: Option<&'static str>,
    shown_at: Duration,
    shown: Counts,
}

impl Progress {
    pub(crate) fn new(label: Option<&'static str>, now: Duration) -> Self {
        Self { label, shown_at: now, shown: Counts::default() }
    }

    pub(crate) fn update(&mut self, recorder: &Recorder, now: Duration) {
        let Some(label) = self.label.filter(|_| now - self.shown_at >= INTERVAL) else { return };
        let counts = recorder.window.counts;
        let Rates { accepted, delivered, .. } =
            Rates::between(self.shown, counts, now - self.shown_at);
        // Formatted first: stderr is unbuffered, and a write for each piece would delay an event.
        let line = format!(
            "{:>5.1}s  {label:<9} {accepted:>9.0} accepted/s {delivered:>9.0} delivered/s \
             {:>6} in flight\n",
            now.as_secs_f64(),
            recorder.in_flight(),
        );
        eprint!("{line}");
        (self.shown_at, self.shown) = (now, counts);
    }
}
