//! Builds dead letters, and scans a dead-letter topic to list them or to replay them.
//!
//! A scan reads one page in each turn, and travels in a message from one page to the next.

use std::collections::BTreeSet;

use millrace_wal::record::{self, Record, Span};
use millrace_wal::{DeadLetter, Offset, ReadRequest, StoredEvent, Value};

use super::commit_log::{CommitLog, Reader};
use super::subscriptions::GroupTable;
use super::topics::{TopicCatalog, TopicId, stored_bytes_max};
use super::write_queue::{WaitFor, WriteError, WriteQueue};
use crate::group::{DeadLetterReason, Group, GroupId, READ_EVENTS_MAX};
use crate::message::{Command, Context, DeadLetterScan, ReturnTo, ScanMode, Write};
use crate::{Answer, ApiError, BackendOffset, EventBuf, Name, Parser};

/// The most JSON in one batch of dead letters, and in one page of a scan.
const PAGE_BYTES_MAX: usize = 64 << 10;
/// The most JSON in one listing.
const LIST_BYTES_MAX: usize = 16 << 20;
/// A page of a replay ends early if its groups' progress would take more than this.
const PROGRESS_BYTES_MAX: usize = 256 << 10;
/// The room for the record of which dead letters a page has replayed.
const SPANS_BYTES_MAX: usize = 16 << 10;
/// The work of making one dead letter or of replaying it, and of parsing each of its bytes.
const DEAD_LETTER_WORK: usize = 1000;
const BYTE_WORK: usize = 3;

/// One batch of a group's due dead letters for `topic`, and the room that they take in the log.
pub(super) fn build(
    group: &Group,
    topic: &Name,
    parser: &mut Parser,
) -> (Vec<(EventBuf, DeadLetter)>, usize) {
    let (mut built, mut bytes) = (Vec::new(), 0);
    for due in group.scheduler().due_dead_letters().take(READ_EVENTS_MAX) {
        // The last client is not stored, so after a restart any member stands in for it.
        let client = due.last_client.or_else(|| group.members().next().map(|(_, it)| it.client()));
        let reason = match due.reason {
            DeadLetterReason::Exhausted => "max_attempts",
            DeadLetterReason::Rejected => "rejected",
        };
        let extensions = [
            ("emdlqtopic", Value::Text(group.topic().as_str())),
            ("emdlqclient", Value::Text(client.map_or("", Name::as_str))),
            ("emdlqreason", Value::Text(reason)),
            ("emdlqattempts", Value::Integer(due.attempts.try_into().unwrap_or(i32::MAX))),
        ];
        let (mut event, original_len) =
            EventBuf::extended(parser, &due.event.view().json(), &extensions);
        if let Some(backend_offset) = BackendOffset::of_original(&due.event.view()) {
            backend_offset.add_to_dead_letter(&mut event);
        }
        bytes += stored_bytes_max(topic, event.view());
        let (group, offset, original_len) = (group.id().0, due.offset.0, original_len as u32);
        built.push((event, DeadLetter { group, offset, original_len }));
        if bytes >= PAGE_BYTES_MAX {
            break;
        }
    }
    (built, bytes)
}

/// The work of building and appending a batch of dead letters.
pub(super) fn batch_work(count: usize, bytes: usize) -> usize {
    count * DEAD_LETTER_WORK + bytes * BYTE_WORK
}

pub(super) struct Scanner<'a> {
    pub(super) log: &'a mut CommitLog,
    pub(super) topics: &'a mut TopicCatalog,
    pub(super) groups: &'a mut GroupTable,
    pub(super) writes: &'a mut WriteQueue,
}

impl Scanner<'_> {
    /// Reads the scan's next page, or ends the scan.
    pub(super) fn step(&mut self, mut scan: Box<DeadLetterScan>, to: ReturnTo, cx: &mut Context) {
        if let Some(topic) = self.topics.find(scan.topic.key())
            && let Some(replayed) = self.topics.replayed(topic).get(&scan.from.0)
        {
            scan.from = Offset(*replayed.end()).next();
        }
        if scan.left == 0 || scan.from > self.topics.extent_of(&scan.topic).deliverable {
            return self.finish(*scan, to, cx);
        }
        let query = ReadRequest {
            topic: scan.topic.key().clone(),
            from: scan.from,
            not_before_ms: 0,
            hint: scan.hint,
            events_max: READ_EVENTS_MAX,
            bytes_max: PAGE_BYTES_MAX,
        };
        if let Some((scan, page)) =
            self.log.read(query, "dead letters", scan, |it| Reader::DeadLetters(it, to))
        {
            self.on_read(scan, to, Ok(page), cx);
        }
    }

    pub(super) fn on_read(
        &mut self,
        mut scan: Box<DeadLetterScan>,
        to: ReturnTo,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        match found.map_err(WriteError::from).and_then(|page| self.handle_page(&mut scan, page, cx))
        {
            Ok(()) => cx
                .command_next_turn(self.log.id(), Command::Write(Write::ScanDeadLetters(scan), to)),
            // An error would say that nothing was done, and earlier pages were replayed.
            Err(WriteError::Refused(_))
                if matches!(scan.mode, ScanMode::Replay { replayed: 1.., .. }) =>
            {
                self.finish(*scan, to, cx);
            }
            Err(error) => self.writes.on_error(Write::ScanDeadLetters(scan), to, error, cx),
        }
    }

    fn finish(&mut self, scan: DeadLetterScan, to: ReturnTo, cx: &mut Context) {
        match scan.mode {
            ScanMode::Browse { dead_letters, .. } => {
                cx.answer(to, Ok(Answer::DeadLetters(dead_letters)))
            }
            ScanMode::Replay { replayed, skipped } => {
                cx.stats.replays_skipped.add(skipped);
                self.log.answer_after_sync(to, Answer::Replayed { replayed, skipped }, cx);
            }
        }
    }

    fn handle_page(
        &mut self,
        scan: &mut DeadLetterScan,
        mut page: Vec<StoredEvent>,
        cx: &Context,
    ) -> Result<(), WriteError> {
        cx.stats.charge(page.len() * DEAD_LETTER_WORK);
        // The topic may have been deleted and removed, also during the read.
        let Some(topic) = self.topics.find(scan.topic.key()) else {
            scan.left = 0;
            return Ok(());
        };
        page.retain(|event| event.offset() <= self.topics.extent(topic).deliverable);
        if page.is_empty() {
            scan.left = 0;
        }
        if let ScanMode::Replay { .. } = scan.mode {
            return self.replay(scan, topic, &page, cx);
        }
        for event in page {
            if self.advance(scan, topic, &event)
                && let ScanMode::Browse { dead_letters, bytes } = &mut scan.mode
            {
                *bytes += event.json_len();
                scan.left = if *bytes < LIST_BYTES_MAX { scan.left - 1 } else { 0 };
                dead_letters.push(event);
            }
        }
        Ok(())
    }

    /// Moves a scan past a dead letter. Returns whether to list or replay that one.
    fn advance(&self, scan: &mut DeadLetterScan, topic: TopicId, event: &StoredEvent) -> bool {
        scan.pass(event);
        scan.left > 0 && !self.topics.replayed(topic).contains(&event.offset().0)
    }

    /// Hands dead letters back to their groups, and stores that in one batch.
    fn replay(
        &mut self,
        scan: &mut DeadLetterScan,
        topic: TopicId,
        page: &[StoredEvent],
        cx: &Context,
    ) -> Result<(), WriteError> {
        if self.log.wal().is_compacting() || page.iter().any(StoredEvent::is_retired) {
            return Err(WriteError::Wait(WaitFor::Compaction));
        }
        let (mut group_ids, mut bytes, mut count) = (BTreeSet::new(), SPANS_BYTES_MAX, 0);
        while count < page.len() && bytes < PROGRESS_BYTES_MAX {
            if let Some(entry) = page[count]
                .view()
                .dead_letter
                .and_then(|it| self.groups.mark_dirty(GroupId(it.group), self.topics))
                && group_ids.insert(entry.group().id())
            {
                bytes += entry.group().progress_bytes_max(page.len());
            }
            count += 1;
        }
        self.log.wal_mut().reserve_for_records(bytes)?;

        let mut spans = Vec::new();
        for event in &page[..count] {
            if !self.advance(scan, topic, event) {
                continue;
            }
            let is_replayed = event.view().dead_letter.is_some_and(|original| {
                let entry = self.groups.mark_dirty(GroupId(original.group), self.topics);
                entry.is_some_and(|it| it.group_mut().replay(Offset(original.offset), event))
            });
            if let ScanMode::Replay { replayed, skipped } = &mut scan.mode {
                *(if is_replayed { replayed } else { skipped }) += 1;
            }
            if is_replayed {
                scan.left -= 1;
                spans.push(Span { first: event.offset().0, last: event.offset().0 });
            }
        }
        if spans.is_empty() {
            return Ok(());
        }
        cx.stats.replayed.add(spans.len());
        let record = record::Topic { replayed: spans, ..self.topics.record(topic) };
        let progress = group_ids.iter().map(|id| self.groups[*id].group().progress());
        let records = Vec::from_iter(progress.chain([Record::Topic(record.clone())]));
        self.log.wal_mut().append_records(&records).expect("room was reserved for them");
        self.topics.apply_topic(topic, &record);
        Ok(())
    }
}
