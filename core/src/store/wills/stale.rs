//! Marks the subjects of a publisher that is gone, by publishing each one's snapshot again with `emstale`.
//!
//! The marks are ordinary events, so they reach every reader, and last as long as the snapshots. One is
//! appended only while its original is still the snapshot, so it never replaces a newer price.

use std::sync::Arc;

use millrace_protocol::patch::{self, REPLACE};
use millrace_wal::{EventAddress, StoredEvent};

use crate::cache::{Depth, FoundEvent, Role, Walk};
use crate::event::{STALE, STALE_ID_PREFIX, flag};
use crate::message::{
    Context, PublishProgress, ReturnTo, StaleCursor, StaleScan, WillCommand, Write,
};
use crate::store::Store;
use crate::store::commit_log::Reader;
use crate::{
    Answer, ApiError, Data, Encoding, EventBuf, Events, Selection, Value, Verb, mark_for_snapshot,
};

/// How much of the log one step reads.
const STEP_BYTES: usize = 16 << 10;

/// The work of making a mark, without its bytes.
const MARK_WORK: usize = 1000;

impl Store {
    /// Reads the next snapshots, or marks those that it has read.
    pub(in crate::store) fn mark_stale(
        &mut self,
        mut scan: Box<StaleScan>,
        to: ReturnTo,
        cx: &mut Context,
    ) {
        let (log, id) = scan.will;
        let start = StaleCursor { walked: Default::default(), end: self.log.wal().tail().position };
        let StaleCursor { walked, end } = scan.cursor.unwrap_or(start);
        let Some(topic) = self.topics.find(scan.topic.key()) else {
            return cx.answer(to, Ok(Answer::Count(0)));
        };
        let Some(read) = scan.read.take() else {
            let (depth, selection) =
                (Depth { role: Some(Role::Snapshot), history: 0 }, &Selection::default());
            let walk = Walk {
                topic: Some(topic),
                covers: &|_| true,
                selection,
                depth,
                after: walked,
                end,
            };
            let (found, reached) = self.feeds.snapshots().cache().walk(&walk, &cx.stats);
            // If none of them can be read, the walk goes on beyond them.
            scan.cursor = Some(StaleCursor { walked: reached, end });
            let address = |it: &FoundEvent| EventAddress {
                topic: Arc::clone(scan.topic.key()),
                offset: it.offset,
                position: it.position,
            };
            let addresses = Vec::from_iter(found.iter().map(address));
            if addresses.is_empty() {
                return self.on_stale_read(scan, to, Ok(Vec::new()), cx);
            }
            if let Some((reader, found)) =
                self.log.fetch(addresses, STEP_BYTES, Reader::Stale(scan, to), cx)
            {
                self.on_read(reader, found, cx);
            }
            return;
        };
        let walked = read.last().map_or(walked, |event| event.mark().position);
        cx.will_command(
            log,
            WillCommand::Marking(id, (walked < end).then_some(StaleCursor { walked, end })),
        );

        let snapshots = self.feeds.snapshots();
        let is_due = |event: &&StoredEvent| {
            let view = event.view();
            view.text_attribute("source") == Some(&scan.source)
                && view.text_attribute("id") != Some(&scan.event_id)
                && flag(&view, STALE) != Some(true)
                && view.offset > snapshots.discarded_through(topic, &self.topics)
                && snapshots.cache().is_snapshot(topic, &view)
                && scan.caller.may(Verb::Publish, &scan.topic, view.subject())
        };
        let due = Vec::from_iter(read.iter().filter(is_due));
        if due.is_empty() {
            return cx.answer(to, Ok(Answer::Count(0)));
        }
        let events = Events::from_iter(due.into_iter().map(|event| self.mark_of(event, id, cx)));
        let progress = PublishProgress { is_own: true, ..PublishProgress::default() };
        self.write_now(
            Write::Publish { topic: scan.topic, events, caller: scan.caller, progress },
            to,
            cx,
        );
    }

    /// The scan queues up as a write again, since earlier writes may yet replace what it has read.
    pub(in crate::store) fn on_stale_read(
        &mut self,
        mut scan: Box<StaleScan>,
        to: ReturnTo,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        match found {
            Ok(events) => {
                scan.read = Some(events);
                self.write(Write::MarkStale(scan), to, cx);
            }
            Err(error) => cx.answer(to, Err(error)),
        }
    }

    fn mark_of(&mut self, event: &StoredEvent, will: u64, cx: &Context) -> EventBuf {
        cx.stats.charge(MARK_WORK + 2 * event.json_len());
        // The copy has no hidden attributes.
        let copy = EventBuf::extended(&mut self.parser, &event.view().json(), &[]).0;
        let mut buffer = Vec::new();
        let data = match self.feeds.snapshots().cache().merges() {
            true => Data { encoding: Encoding::Json, bytes: patch::EMPTY },
            false => copy.view().data(&mut self.parser, &mut buffer),
        };
        let id = format!("{STALE_ID_PREFIX}{will:x}-{}", event.offset());
        let changes = [
            ("id", Some(Value::Text(&id))),
            (STALE, Some(Value::Boolean(true))),
            (REPLACE, None),
            ("emsignature", None),
            ("emcorrelationid", None),
        ];
        let mut mark = EventBuf::derived(copy.view(), &changes, data);
        mark_for_snapshot(&mut mark);
        mark
    }
}
