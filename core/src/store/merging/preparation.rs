//! The slow part of merging, for the few batches that need it: reading the snapshots that a topic had before
//! it merged, and working out the size of states that are near the limit.
//!
//! Only the later writes to the same topic wait for that. The topics take turns, one slice in each turn.

use std::ops::Bound;

use millrace_protocol::patch;
use millrace_wal::record::{self, Record};
use millrace_wal::{EventAddress, Merge, StoredEvent};

use super::{Merger, patches_by_subject};
use crate::message::{Context, Write};
use crate::store::Store;
use crate::store::commit_log::Reader;
use crate::store::write_queue::{WaitFor, WriteError};
use crate::{ApiError, ErrorCode, EventRefs, LOOKUP_WORK, Millis, Name, Step};

/// How many snapshots one read asks for, and how much it returns.
const READ_EVENTS_MAX: usize = 256;
const READ_BYTES: usize = 64 << 10;

const REST_MS: u64 = 10;

#[derive(Default)]
pub(crate) struct Preparations {
    /// The topic whose first waiting write is being prepared, or was last.
    topic: Option<Name>,
    /// For that write, the subjects whose sizes have yet to be checked, as indexes of their events.
    unchecked: Option<Vec<Vec<usize>>>,
    is_reading: bool,
    /// Set while the log has no room for the states that were read.
    rests_until: Millis,
    /// Why the last read has brought nothing.
    failure: Option<ApiError>,
}

impl Store {
    /// Takes a slice of the preparation. Returns whether more is due.
    pub(in crate::store) fn step_preparation(&mut self, cx: &mut Context) -> bool {
        let slice = cx.background_slice();
        while self.writes.has_unprepared()
            && !self.preparations.is_reading
            && self.preparations.rests_until <= cx.now.steady
            && !self.is_holding_writes()
        {
            let Preparations { topic, unchecked, failure, .. } = &mut self.preparations;
            if unchecked.is_none() && failure.is_none() {
                let after = topic.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
                *topic = self.writes.next_unprepared(after).cloned();
            }
            let Some(topic) = topic.clone() else { return false };
            if slice.is_over(&cx.stats) {
                return true;
            }
            let (mut write, to) = self.writes.pop_unprepared(&topic);
            match self.prepare(&topic, &write, cx) {
                Ok(Step::More) => self.writes.put_back_unprepared(topic, write, to),
                Ok(Step::Done) => {
                    if let Write::Publish { progress, .. } = &mut write {
                        progress.is_prepared = true;
                    }
                    self.preparations.unchecked = None;
                    self.write_now(write, to, cx);
                }
                Err(error) => {
                    self.preparations.unchecked = None;
                    match write {
                        Write::Mirror(_) => self.writes.push(WaitFor::Maintenance, write, to),
                        _ => cx.answer(to, Err(error)),
                    }
                }
            }
        }
        false
    }

    fn prepare(&mut self, topic: &Name, write: &Write, cx: &mut Context) -> Result<Step, ApiError> {
        let Self { preparations, feeds, topics, .. } = self;
        preparations.failure.take().map_or(Ok(()), Err)?;
        let events: EventRefs<'_> = match write {
            Write::Publish { events, .. } => events.iter(),
            Write::Mirror(batch) => batch.events[..].into(),
            _ => return Ok(Step::Done),
        };
        let Some(mut merger) = Merger::new(topic, feeds.snapshots(), topics, &cx.stats) else {
            return Ok(Step::Done);
        };
        let Some(unchecked) = &mut preparations.unchecked else {
            cx.stats.charge(events.len() * LOOKUP_WORK);
            let unread = events.clone().filter_map(|event| merger.unread_snapshot(event));
            let unread = Vec::from_iter(unread.take(READ_EVENTS_MAX));
            match unread.is_empty() {
                true => preparations.unchecked = Some(patches_by_subject(events)),
                false => self.read_snapshots(unread, cx),
            }
            return Ok(Step::More);
        };
        match (write, unchecked.pop()) {
            (Write::Publish { events, .. }, Some(indexes)) => merger
                .check_size(indexes.into_iter().map(|index| events.at(index)))
                .map(|()| Step::More),
            _ => Ok(Step::Done),
        }
    }

    fn read_snapshots(&mut self, mut addresses: Vec<EventAddress>, cx: &mut Context) {
        addresses.sort_unstable_by_key(|address| address.position);
        addresses.dedup_by_key(|address| address.position);
        self.preparations.is_reading = true;
        if let Some((reader, found)) = self.log.fetch(addresses, READ_BYTES, Reader::Snapshots, cx)
        {
            self.on_read(reader, found, cx);
        }
    }

    /// Makes states of the snapshots. A record has each, since a replay cannot read old events.
    pub(in crate::store) fn on_snapshots_read(
        &mut self,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        self.preparations.is_reading = false;
        let result =
            found.map_err(WriteError::from).and_then(|events| self.make_states(&events, cx));
        match result {
            Ok(()) => {}
            Err(WriteError::Refused(error)) => self.preparations.failure = Some(error),
            Err(WriteError::Wait(_)) => {
                self.preparations.rests_until = cx.now.steady.after(REST_MS)
            }
        }
    }

    fn make_states(&mut self, events: &[StoredEvent], cx: &Context) -> Result<(), WriteError> {
        let is_whole = |event: &&StoredEvent| event.flags().merge == Merge::None;
        let topic = events.first().and_then(|event| self.topics.find(event.topic()));
        let state_of = |event: &StoredEvent| record::MergedState {
            subject: event.subject().to_owned(),
            offset: event.offset().0,
            data: event.view().object(&mut self.parser).unwrap_or(patch::EMPTY).to_vec(),
        };
        let states = Vec::from_iter(events.iter().filter(is_whole).map(state_of));
        let Some(topic) = topic.filter(|_| !states.is_empty()) else {
            let message =
                "the subject's snapshot cannot be read; publish it whole, with \"emreplace\":true";
            return Err(ApiError::new(ErrorCode::SnapshotIncomplete, message).into());
        };
        cx.stats.charge(states.iter().map(|state| 4 * LOOKUP_WORK + state.data.len()).sum());
        let record =
            record::MergedStates { topic: self.topics.name(topic).key().to_string(), states };
        self.log.wal_mut().append_records(&[Record::MergedStates(record.clone())])?;
        record
            .states
            .iter()
            .for_each(|state| self.feeds.snapshots_mut().cache_mut().set_state(topic, state));
        Ok(())
    }
}
