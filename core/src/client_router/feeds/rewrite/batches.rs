//! Marks the events that are not the last of their batch, among those that one reader is sent.
//!
//! A page may end within a batch, and the rest may have nothing for the reader. So its last event is kept
//! back until that is known. While a batch is open in one log, the events of other logs count as part of it.

use millrace_wal::StoredEvent;
use smallvec::SmallVec;

use super::Input;
use super::outcome::changed;
use crate::{LogId, Parser, Stats, Value};

const MORE: &str = "emmore";

/// The work of marking an event, without its bytes.
const MARK_WORK: usize = 400;

/// For each log in which the reader is within a batch, the event that is kept back.
#[derive(Default)]
pub(super) struct OpenBatches(SmallVec<[(LogId, StoredEvent); 1]>);

impl OpenBatches {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_other_than(&self, log: LogId) -> bool {
        self.0.iter().any(|(other, _)| *other != log)
    }

    pub(super) fn mark(
        &mut self,
        events: &mut Vec<StoredEvent>,
        input: Input<'_>,
        parser: &mut Parser,
        stats: &Stats,
    ) {
        if let Some(index) = self.0.iter().position(|(log, _)| *log == input.log) {
            events.insert(0, self.0.swap_remove(index).1);
        }
        let end_of = |event: &StoredEvent| {
            input
                .batch_ends
                .get(input.batch_ends.partition_point(|end| *end < event.mark().position))
        };
        let has_others = !self.is_empty() || input.awaits_live;
        let kept = events.pop_if(|last| end_of(last).is_none());
        for index in 0..events.len() {
            let (event, next) = (&events[index], events.get(index + 1).or(kept.as_ref()));
            let has_more = has_others || next.is_some_and(|next| end_of(next) == end_of(event));
            if has_more || event.attribute(MORE).is_some() {
                stats.charge(MARK_WORK + event.json_len() / 4);
                events[index] = changed(
                    event,
                    None,
                    &[(MORE, has_more.then_some(Value::Boolean(true)))],
                    parser,
                );
            }
        }
        self.0.extend(kept.map(|event| (input.log, event)));
    }
}
