//! The reading of one partition, and the proof that its offsets still mean what they did.
//!
//! A leader that was chosen out of sync cuts the log's tail, and writes other records at those offsets.
//! They bear its epoch, which is higher than any before. So a partition reads its last record again
//! whenever it starts to fetch. If that has changed, it looks for the first one of a later epoch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use millrace_core::{BackendOffset, EventBuf};
use rdkafka::consumer::Consumer;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::client::{Fetcher, Quiet};
use super::ffi::{headers, leader_epoch};
use super::survey::Span;
use crate::Fetched;
use crate::record::{self, Place};

/// What a record counts for at least, so that those without an event also end a turn.
const RECORD_BYTES_MIN: usize = 128;

/// What the partitions of one tail share.
pub(super) struct Source {
    pub(super) topic: Arc<str>,
    pub(super) fetcher: Arc<Fetcher>,
    /// Is called when a queue that was empty is so no longer.
    pub(super) stir: Arc<dyn Fn() + Send + Sync>,
}

/// The place after a record.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) next: u64,
    /// That record's leader epoch, if it was read.
    pub(super) epoch: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Reading,
    /// It fetches from its last record, to compare that.
    Verifying,
    /// The log was cut, and the cut is not before this.
    Searching(Option<Position>),
}

/// A record that was taken from the queue, and waits for its turn in a report.
struct Waiting {
    after: Position,
    time_ms: i64,
    bytes: usize,
    /// Absent if it is unreadable.
    event: Option<EventBuf>,
}

#[derive(Default)]
pub(super) struct Partition {
    id: u32,
    /// `None` while the survey must check the position, before fetching starts or after a refusal.
    queue: Option<PartitionQueue<Quiet>>,
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
    /// All before this has gone into reports.
    pub(super) position: Position,
    phase: Phase,
    /// The end, as last heard of.
    pub(super) end: u64,
    /// The last thing taken from the queue was that there is no more.
    pub(super) is_at_end: bool,
    /// The queue has been drained.
    is_drained: bool,
    /// Where a fetch last met a batch that could not be decoded.
    damage_at: Option<u64>,
    /// For the next report.
    pub(super) gone: u64,
}

impl Partition {
    pub(super) fn new(id: u32, position: Position) -> Self {
        Self { id, position, ..Self::default() }
    }

    pub(super) fn is_fetching(&self) -> bool {
        self.queue.is_some()
    }

    /// Whether it has reported all up to `goal`, and knows that position to be sound.
    pub(super) fn has_reached(&self, goal: u64) -> bool {
        self.phase == Phase::Reading
            && (self.position.next >= goal || (self.is_at_end && self.waiting.is_empty()))
    }

    /// Whether a record is known to follow those that wait. Kafka has `confirmed` the writes below that.
    pub(super) fn has_more(&self, confirmed: u64) -> bool {
        let taken = self.taken().next;
        !self.is_drained || taken < confirmed || (!self.is_at_end && taken < self.end)
    }

    fn taken(&self) -> Position {
        self.waiting.back().map_or(self.position, |last| last.after)
    }

    /// Starts to fetch, from the nearest place that the server has.
    pub(super) fn resume(&mut self, span: Span, source: &Source) -> KafkaResult<()> {
        let Position { next, epoch } = self.position;
        // A record found by its time may be newer than the end that was read before it.
        let end = span.end.max(span.at_time.unwrap_or(0));
        let start = Position { next: span.start, epoch: None };
        let from;
        (self.phase, from) = match self.phase {
            Phase::Searching(Some(found)) if (span.start..=end).contains(&found.next) => {
                (self.phase, found.next)
            }
            _ if next < span.start || (next > end && epoch.is_none()) => {
                self.gone += span.start.saturating_sub(next).max(1);
                self.position = start;
                (Phase::Reading, span.start)
            }
            Phase::Searching(_) => (Phase::Searching(Some(start)), span.start),
            _ if next > end => (Phase::Searching(Some(start)), span.start),
            _ if epoch.is_some() && next > span.start => (Phase::Verifying, next - 1),
            _ => (Phase::Reading, next),
        };
        let (Source { topic, fetcher, stir }, id) = (source, self.id.cast_signed());
        // Split off first, so that no record reaches the fetcher's common queue.
        let queue = fetcher.split_partition_queue(topic, id);
        let mut queue = queue.ok_or(KafkaError::MessageConsumption(Code::UnknownPartition))?;
        let stir = Arc::clone(stir);
        queue.set_nonempty_callback(move || stir());
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, id, Offset::Offset(from.cast_signed()))?;
        fetcher.incremental_assign(&list)?;
        self.queue = Some(queue);
        Ok(())
    }

    /// What waits is dropped, and is fetched again.
    pub(super) fn stop(&mut self, source: &Source) {
        self.waiting.clear();
        (self.waiting_bytes, self.is_at_end, self.is_drained) = (0, false, true);
        if self.queue.take().is_some() {
            let mut list = TopicPartitionList::new();
            list.add_partition(&source.topic, self.id.cast_signed());
            let outcome = source.fetcher.incremental_unassign(&list);
            _ = outcome.inspect_err(|error| tracing::warn!("Kafka: {error}"));
        }
    }

    /// Takes records from its queue until `bytes_max` wait. Returns whether it took any.
    pub(super) fn fill(
        &mut self,
        bytes_max: usize,
        records: &mut record::Reader,
        source: &Source,
    ) -> bool {
        let Some(queue) = self.queue.take() else {
            self.is_drained = true;
            return false;
        };
        let (mut bytes, before, mut is_sound) = (self.waiting_bytes, self.waiting_bytes, true);
        self.is_drained = false;
        while bytes < bytes_max && is_sound {
            match queue.poll(Duration::ZERO) {
                None => {
                    self.is_drained = true;
                    break;
                }
                Some(Ok(message)) => match self.is_new(&message) {
                    Some(true) => bytes += self.keep(&message, records, &source.topic),
                    Some(false) => bytes += RECORD_BYTES_MIN,
                    None => is_sound = false,
                },
                Some(Err(error)) => is_sound = self.on_error(&error, &source.topic),
            }
        }
        self.queue = Some(queue);
        if !is_sound {
            let waiting = (std::mem::take(&mut self.waiting), self.waiting_bytes);
            self.stop(source);
            (self.waiting, self.waiting_bytes) = waiting;
        }
        bytes > before
    }

    /// Whether a record lies beyond the position. `None` if fetching must start again elsewhere.
    fn is_new(&mut self, message: &BorrowedMessage<'_>) -> Option<bool> {
        if self.phase == Phase::Reading {
            return Some(true);
        }
        let (after, known) = (position_after(message), self.position);
        match self.phase {
            Phase::Searching(_) if after.next <= known.next && after.epoch <= known.epoch => {
                self.phase = Phase::Searching(Some(after));
                Some(false)
            }
            Phase::Verifying if after.next == known.next && after != known => {
                self.phase = Phase::Searching(None);
                None
            }
            // Compaction may have taken the last record, which leaves nothing to compare.
            _ => {
                self.end_check();
                Some(after.next > self.position.next)
            }
        }
    }

    fn end_check(&mut self) {
        if let Phase::Searching(Some(found)) = std::mem::take(&mut self.phase) {
            self.gone += self.position.next.saturating_sub(found.next);
            self.position = found;
        }
    }

    fn keep(
        &mut self,
        message: &BorrowedMessage<'_>,
        records: &mut record::Reader,
        topic: &str,
    ) -> usize {
        let (after, time_ms) = (position_after(message), message.timestamp().to_millis());
        let origin = BackendOffset { partition: self.id, offset: after.next - 1 };
        let place = Place { topic, origin, time_ms };
        let event = records.read_raw(message.key(), message.payload(), headers(message), place);
        let event =
            event.inspect_err(|it| tracing::debug!(topic, ?origin, "a record is unreadable: {it}"));
        self.is_at_end = false;
        self.push(after, time_ms, event.ok())
    }

    fn push(&mut self, after: Position, time_ms: Option<i64>, event: Option<EventBuf>) -> usize {
        let bytes = event.as_ref().map_or(0, |it| it.json().len()).max(RECORD_BYTES_MIN);
        self.waiting.push_back(Waiting { after, time_ms: time_ms.unwrap_or(0), bytes, event });
        self.waiting_bytes += bytes;
        bytes
    }

    /// Returns whether fetching can go on.
    fn on_error(&mut self, error: &KafkaError, topic: &str) -> bool {
        match error {
            KafkaError::PartitionEOF(_) => {
                self.end_check();
                (self.is_at_end, self.end) = (true, self.taken().next);
                true
            }
            KafkaError::MessageConsumption(Code::AutoOffsetReset | Code::LogTruncation) => false,
            KafkaError::MessageConsumption(
                code @ (Code::BadMessage | Code::BadCompression | Code::NotImplemented),
            ) => {
                self.pass_damage(*code, topic);
                false
            }
            _ => {
                tracing::warn!(topic, partition = self.id, "Kafka refuses a fetch: {error}");
                true
            }
        }
    }

    /// librdkafka would fetch a damaged batch again for ever, so it is passed a record at a time. The
    /// first failure passes none, since the damage may have been done on the way.
    fn pass_damage(&mut self, code: Code, topic: &str) {
        let offset = self.taken().next;
        match &mut self.phase {
            Phase::Verifying => self.position.epoch = None,
            Phase::Searching(found) => found.iter_mut().for_each(|found| found.next += 1),
            Phase::Reading if self.damage_at.replace(offset) != Some(offset) => {}
            Phase::Reading => {
                tracing::warn!(
                    topic,
                    partition = self.id,
                    offset,
                    "a record cannot be decoded: {code}"
                );
                self.push(Position { next: offset + 1, epoch: None }, None, None);
                self.damage_at = Some(offset + 1);
            }
        }
    }

    /// The timestamp of the first record that waits.
    pub(super) fn first_time_ms(&self) -> Option<i64> {
        self.waiting.front().map(|first| first.time_ms)
    }

    /// Moves that record into a report, and returns what it counts for there.
    pub(super) fn report_first(&mut self, fetched: &mut Fetched) -> usize {
        let Some(Waiting { after, bytes, event, .. }) = self.waiting.pop_front() else { return 0 };
        match event {
            Some(event) => fetched
                .events
                .push((event, BackendOffset { partition: self.id, offset: after.next - 1 })),
            None => fetched.unreadable += 1,
        }
        self.position = after;
        self.waiting_bytes -= bytes;
        bytes
    }
}

fn position_after(message: &BorrowedMessage<'_>) -> Position {
    Position { next: message.offset().cast_unsigned() + 1, epoch: leader_epoch(message) }
}
