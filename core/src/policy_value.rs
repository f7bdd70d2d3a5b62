//! Shows the values of a policy in the forms of the policy file, so that they can be pasted into it.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::Config;

const SIZE_UNITS: [(u64, &str); 9] = [
    (1 << 40, "TiB"),
    (1_000_000_000_000, "TB"),
    (1 << 30, "GiB"),
    (1_000_000_000, "GB"),
    (1 << 20, "MiB"),
    (1_000_000, "MB"),
    (1 << 10, "KiB"),
    (1000, "kB"),
    (1, "B"),
];

const TIME_UNITS: [(u64, &str); 5] =
    [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")];

/// The value of one key of a policy. A count is a number in TOML and JSON, and the others are text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyValue {
    /// A size.
    Bytes(u64),
    /// A duration.
    Millis(u64),
    /// A number of events.
    Count(u64),
    /// One of the words that the key takes.
    Word(&'static str),
}

impl Config {
    /// The keys of a table other than `match` and `tenant`, with the values that are in force.
    /// Logs in memory have no `sync`.
    pub fn policy_values(&self) -> [(&'static str, Option<PolicyValue>); 8] {
        use PolicyValue::{Bytes, Count, Millis, Word};
        let sync = self.sync_interval_ms.map_or(Word("always"), Millis);
        [
            ("storage", Some(Word(if self.is_in_memory { "memory" } else { "disk" }))),
            ("sync", (!self.is_in_memory).then_some(sync)),
            ("retention_size", Some(Bytes(self.retention_bytes))),
            ("retention_age", Some(Millis(self.retention_ms))),
            ("snapshot", Some(Word(self.snapshot_mode.word()))),
            ("snapshot_size", Some(Bytes(self.snapshot_bytes))),
            ("history", Some(Count(self.cache_events_max as u64))),
            ("dedup_window", Some(Millis(self.dedup_window_ms.unwrap_or(0)))),
        ]
    }
}

/// A size or a duration has the largest unit in which it is a whole number.
impl fmt::Display for PolicyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (amount, units) = match *self {
            Self::Word(word) => return f.write_str(word),
            Self::Count(count) => return write!(f, "{count}"),
            Self::Bytes(0) | Self::Millis(0) => return f.write_str("0"),
            Self::Bytes(bytes) => (bytes, &SIZE_UNITS[..]),
            Self::Millis(ms) => (ms, &TIME_UNITS[..]),
        };
        let whole = units.iter().find(|(size, _)| amount.is_multiple_of(*size));
        let (size, unit) = whole.expect("the last unit is 1");
        write!(f, "{}{unit}", amount / size)
    }
}

impl Serialize for PolicyValue {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => serializer.serialize_u64(*count),
            _ => serializer.collect_str(self),
        }
    }
}
