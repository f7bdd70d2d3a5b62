//! The time, as the caller hands it in.

/// Milliseconds since the broker started, on a clock that never jumps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Millis(pub u64);

impl Millis {
    /// The first reading at which `ms` have surely passed. Readings are rounded down, hence the one.
    #[must_use]
    pub fn after(self, ms: u64) -> Self {
        Self(self.0.saturating_add(ms).saturating_add(u64::from(ms > 0)))
    }
}

/// Both clocks at the start of a turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// For timeouts.
    pub steady: Millis,
    /// For what is stored, and what is compared with an event's `time`.
    pub unix_ms: u64,
}
