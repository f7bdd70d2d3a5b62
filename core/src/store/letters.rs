//! Dead letters: writing them, listing them, and sending them back.

use std::collections::BTreeSet;

use millrace_wal::record::{self, Progress, Record, Span};
use millrace_wal::{DeadLetter, NoRoom, Offset, Query, StoredEvent, Value};

use super::publish::stored_bytes_max;
use super::{AfterSync, Reader, Setback, Store};
use crate::group::{GroupId, READ_EVENTS_MAX, Reason};
use crate::message::{Command, Context, LetterScan, Purpose, ReturnTo, Write};
use crate::{Answer, ApiError, BackendOffset, EventBuf, Name};

/// The most JSON in one batch of dead letters, and in one page of a scan.
const PAGE_BYTES_MAX: usize = 1 << 20;
/// The most JSON in one listing.
const BROWSE_BYTES_MAX: usize = 16 << 20;
/// A page of a replay ends early if its groups' progress would take more than this.
const PROGRESS_BYTES_MAX: usize = 8 << 20;

impl Store {
    /// Appends a group's doomed events to the dead-letter topic, in one batch with the progress that
    /// settles them: a crash leaves each event either unsettled or a letter, never both or neither.
    pub(super) fn write_dead_letters(
        &mut self,
        id: GroupId,
        cx: &mut Context,
    ) -> Result<(), NoRoom> {
        let group = &self.catalog.groups[&id].group;
        if group.doomed().next().is_none() {
            return Ok(());
        }
        // Finding out now spares building letters again and again while the disk is full.
        self.log.reserve_in_exchange(0)?;
        let topic = group.topic.dead_letters();
        let (mut letters, mut bytes) = (Vec::new(), 0);
        for (offset, entry, event, reason) in group.doomed().take(READ_EVENTS_MAX) {
            // Who had it last is not stored, so after a restart any member stands in.
            let client = entry
                .last_client()
                .or_else(|| group.members().next().map(|(_, member)| &member.client));
            let reason = match reason {
                Reason::Exhausted => "max_attempts",
                Reason::Rejected => "rejected",
            };
            let extensions = [
                ("emdlqtopic", Value::Text(group.topic.as_str())),
                ("emdlqclient", Value::Text(client.map_or("", Name::as_str))),
                ("emdlqreason", Value::Text(reason)),
                ("emdlqattempts", Value::Integer(entry.attempts.try_into().unwrap_or(i32::MAX))),
            ];
            let (mut draft, original_len) =
                EventBuf::extended(&mut self.parser, event.json(), &extensions);
            BackendOffset::behind(event)
                .into_iter()
                .for_each(|origin| origin.note_in_letter(&mut draft));
            bytes += stored_bytes_max(&topic, &draft);
            letters.push((
                draft,
                DeadLetter { group: id.0, offset: offset.0, original_len: original_len as u32 },
            ));
            if bytes >= PAGE_BYTES_MAX {
                break;
            }
        }
        self.log.reserve_in_exchange(bytes + Progress::stored_bytes_max(group.pending()))?;

        let topic = self.catalog.topic(topic.key());
        let first = self.catalog.topics[topic].extent.head.next();
        let stored: Vec<_> = letters
            .iter()
            .map(|(draft, letter)| self.append(topic, draft, Some(*letter), true, cx))
            .collect();
        let group = &mut self.catalog.mark_dirty(id).expect("just found").group;
        for (place, (_, letter)) in (0..).zip(&letters) {
            group.settle_by_letter(Offset(letter.offset), first + place);
        }
        self.log
            .append_records(&[Record::Progress(group.progress())])
            .expect("the batch reserved room for it");
        self.announce(topic, stored.iter(), cx);
        cx.stats.dead_lettered.add(stored.len());
        Ok(())
    }

    pub(super) fn scan_letters(
        &mut self,
        mut scan: Box<LetterScan>,
        to: ReturnTo,
        cx: &mut Context,
    ) {
        let topic = self.catalog.topics.get_index_of(&scan.topic);
        if let Some(replayed) =
            topic.and_then(|topic| self.catalog.replayed[&topic].get(&scan.from.0))
        {
            scan.from = Offset(*replayed.end()).next();
        }
        if scan.left == 0 || scan.from > self.catalog.extent_of(&scan.topic).deliverable {
            return self.finish_scan(*scan, to, cx);
        }
        let query = Query {
            topic: scan.topic.key().clone(),
            from: scan.from,
            not_before_ms: 0,
            hint: scan.hint,
            events_max: READ_EVENTS_MAX,
            bytes_max: PAGE_BYTES_MAX,
        };
        if let Some((reader, events)) = self.read(query, Reader::Letters(scan, to)) {
            self.on_read(reader, Ok(events), cx);
        }
    }

    pub(super) fn on_letters_read(
        &mut self,
        mut scan: Box<LetterScan>,
        to: ReturnTo,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        let result = found.map_err(Setback::from).and_then(|mut page| {
            let topic = self.catalog.topic(scan.topic.key());
            page.retain(|letter| letter.offset() <= self.catalog.topics[topic].extent.deliverable);
            if page.is_empty() {
                scan.left = 0;
            }
            match scan.purpose {
                Purpose::Browse { .. } => self.browse_page(&mut scan, page),
                Purpose::Replay { .. } => self.replay_page(&mut scan, &page, cx)?,
            }
            Ok(())
        });
        match result {
            Ok(()) => cx.command(self.id, Command::Write(Write::ScanLetters(scan), to)),
            // A refusal would say that nothing was done.
            Err(Setback::Refused(_))
                if matches!(scan.purpose, Purpose::Replay { replayed: 1.., .. }) =>
            {
                self.finish_scan(*scan, to, cx);
            }
            Err(setback) => self.set_back(Write::ScanLetters(scan), to, setback, cx),
        }
    }

    fn finish_scan(&mut self, scan: LetterScan, to: ReturnTo, cx: &mut Context) {
        match scan.purpose {
            Purpose::Browse { letters, .. } => cx.answer(to, Ok(Answer::Letters(letters))),
            Purpose::Replay { replayed, skipped } => {
                cx.stats.replays_skipped.add(skipped);
                self.after_sync(AfterSync::Answer(to, Answer::Replayed { replayed, skipped }), cx);
            }
        }
    }

    fn is_replayed(&self, topic: &Name, letter: &StoredEvent) -> bool {
        let topic = self.catalog.topics.get_index_of(topic);
        topic.is_some_and(|topic| self.catalog.replayed[&topic].contains(&letter.offset().0))
    }

    fn browse_page(&self, scan: &mut LetterScan, page: Vec<StoredEvent>) {
        for letter in page {
            scan.pass(&letter);
            let is_listed = scan.left > 0 && !self.is_replayed(&scan.topic, &letter);
            if let (true, Purpose::Browse { letters, bytes }) = (is_listed, &mut scan.purpose) {
                *bytes += letter.json().len();
                scan.left = if *bytes < BROWSE_BYTES_MAX { scan.left - 1 } else { 0 };
                letters.push(letter);
            }
        }
    }

    /// Hands letters back to their groups, and stores that in one batch.
    fn replay_page(
        &mut self,
        scan: &mut LetterScan,
        page: &[StoredEvent],
        cx: &Context,
    ) -> Result<(), Setback> {
        if self.log.is_trimming() || page.iter().any(StoredEvent::is_retired) {
            return Err(Setback::AwaitTrim);
        }
        let group_of = |letter: &StoredEvent| letter.letter().map(|origin| GroupId(origin.group));
        let (mut groups, mut bytes) = (BTreeSet::new(), PAGE_BYTES_MAX / 64);
        let fits = page.iter().take_while(|letter| {
            let fits = bytes < PROGRESS_BYTES_MAX;
            if let Some(tracked) = group_of(letter).and_then(|id| self.catalog.groups.get(&id))
                && fits
                && groups.insert(tracked.group.id())
            {
                bytes += Progress::stored_bytes_max(tracked.group.pending() + page.len());
            }
            fits
        });
        let page = &page[..fits.count()];
        self.log.claim(bytes)?;

        let mut spans = Vec::new();
        for letter in page {
            scan.pass(letter);
            if scan.left == 0 || self.is_replayed(&scan.topic, letter) {
                continue;
            }
            let tracked = group_of(letter).and_then(|id| self.catalog.mark_dirty(id));
            let is_taken = tracked.zip(letter.letter()).is_some_and(|(tracked, origin)| {
                tracked.group.replay(Offset(origin.offset), letter.clone())
            });
            if let Purpose::Replay { replayed, skipped } = &mut scan.purpose {
                *(if is_taken { replayed } else { skipped }) += 1;
            }
            if is_taken {
                scan.left -= 1;
                spans.push(Span { first: letter.offset().0, last: letter.offset().0 });
            }
        }
        if spans.is_empty() {
            return Ok(());
        }
        cx.stats.replayed.add(spans.len());
        let topic = self.catalog.topic(scan.topic.key());
        let topic =
            Record::Topic(record::Topic { replayed: spans, ..self.catalog.topic_record(topic) });
        let progress =
            groups.iter().map(|id| Record::Progress(self.catalog.groups[id].group.progress()));
        let records: Vec<_> = progress.chain([topic.clone()]).collect();
        self.log.append_records(&records).expect("room was claimed for them");
        self.catalog.apply(topic);
        Ok(())
    }
}
