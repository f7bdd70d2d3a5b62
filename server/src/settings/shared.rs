//! The syntaxes that a setting shares with the key of the policy file that replaces it.

use std::time::Duration;

use super::syntax::{DURATION_MAX, SIZE_MAX, Syntax, duration, number, size};

pub(crate) fn sync() -> Syntax<Option<Duration>> {
    duration("1ms", DURATION_MAX).or_word("always")
}

pub(crate) fn retention_size() -> Syntax<u64> {
    size("64KiB", SIZE_MAX)
}

pub(crate) fn retention_age() -> Syntax<Duration> {
    duration("100ms", DURATION_MAX)
}

pub(crate) fn snapshot_size() -> Syntax<u64> {
    size("0", SIZE_MAX)
}

pub(crate) fn history() -> Syntax<usize> {
    number(0..=1_000_000)
}

pub(crate) fn dedup_window() -> Syntax<Option<Duration>> {
    duration("0", DURATION_MAX).zero_is_off()
}
