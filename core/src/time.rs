//! The time, which a shard's driver passes in.

/// Milliseconds since the broker started, on a clock that never jumps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Millis(pub u64);

impl Millis {
    /// The first reading at which `ms` have certainly passed. Readings are rounded down, so this
    /// adds one.
    #[must_use]
    pub fn after(self, ms: u64) -> Self {
        Self(self.0.saturating_add(ms).saturating_add(u64::from(ms > 0)))
    }
}

/// Both clocks at the start of a turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// The monotonic time, for timeouts.
    pub steady: Millis,
    /// The wall-clock time, for what is stored and what is compared with an event's `time`.
    pub unix_ms: u64,
}
