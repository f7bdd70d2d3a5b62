//! The native protocol.

/// How long a broker remembers the numbers of a publisher from which it has not heard.
pub const PUBLISHER_IDLE_MS: u64 = 15 * 60 * 1000;
