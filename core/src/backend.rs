//! The words in which the core speaks of a backend.

/// The place of a record in a backend's topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    /// Counts from 0.
    pub partition: u32,
    /// The backend's own, within the partition.
    pub offset: u64,
}

/// Where reading a backend's topic begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TailFrom {
    /// In each partition, at the first record of this Unix time in milliseconds, or later.
    Time(u64),
    /// At these records. A partition that is not named is read from its start.
    Records(Vec<Origin>),
}
