//! Events whose ids are numbers.

use crate::{Value, event, ids, json, with};

/// A numbered event with a subject.
pub fn tick(number: u64, subject: &str) -> Value {
    with(event(number), json!({"subject": subject}))
}

/// The ids of some events or deliveries, as numbers.
pub fn numbers(events: &[Value]) -> Vec<u64> {
    ids(events).iter().map(|id| id.parse().unwrap()).collect()
}

/// The [`numbers`] of some events, in ascending order.
pub fn sorted(events: &[Value]) -> Vec<u64> {
    let mut found = numbers(events);
    found.sort_unstable();
    found
}

/// Collects a range of numbers, to compare with [`numbers`].
pub fn all(numbers: impl IntoIterator<Item = u64>) -> Vec<u64> {
    numbers.into_iter().collect()
}
