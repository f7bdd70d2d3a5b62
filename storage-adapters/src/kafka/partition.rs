//! Reads one partition, and detects when its log has been truncated.
//!
//! After an unclean leader election, the new leader truncates the log and writes other records at
//! the same offsets. Those carry its epoch, which is higher than any before. So whenever fetching
//! starts, the last record is read again. If it has changed, the partition is searched for the
//! first record of a later epoch.
//!
//! Offsets without a record are those of a transaction's markers or of compacted records, which a
//! consumer cannot tell apart. They can hide a tombstone only if the partition has been unread for as
//! long as Kafka keeps one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use millrace_core::{BackendOffset, EventBuf};
use rdkafka::consumer::Consumer;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::admin::CleanupPolicy;
use super::client::{Fetcher, LogContext};
use super::ffi::{headers, leader_epoch};
use super::metadata::Watermarks;
use crate::record::{self, RecordMetadata};
use crate::{Fetched, FetchedEvent};

/// The least that a record counts towards a byte limit, so that records without an event also reach
/// it.
const RECORD_BYTES_MIN: usize = 128;

/// A partition that was just found at its end counts as read for this much longer, so that the time
/// between two polls never seems enough for a tombstone to come and go.
const READ_MARGIN_MS: u64 = 5000;

/// What the partitions of one tail share.
pub(super) struct Source {
    pub(super) topic: Arc<str>,
    pub(super) fetcher: Arc<Fetcher>,
    /// Called when a partition's queue stops being empty.
    pub(super) on_readable: Arc<dyn Fn() + Send + Sync>,
    /// `None` while it is not known.
    pub(super) policy: Option<CleanupPolicy>,
}

impl Source {
    pub(super) fn is_compacted(&self) -> bool {
        matches!(self.policy, Some(CleanupPolicy::Compact { .. }))
    }
}

/// The position just after a record.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) next: u64,
    /// The leader epoch of the record before `next`, if it was read.
    pub(super) epoch: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Reading,
    /// Fetching starts at the last record read, to compare its epoch.
    Verifying,
    /// The log was truncated, at or after this position. It is `None` before the search has
    /// started.
    Searching(Option<Position>),
}

/// A record that was taken from librdkafka's queue, and is not yet in a report.
struct BufferedRecord {
    after: Position,
    time_ms: i64,
    bytes: usize,
    /// The error has the record's placeholder, if it has one.
    event: Result<EventBuf, Option<EventBuf>>,
}

#[derive(Default)]
pub(super) struct Partition {
    id: u32,
    /// `None` until the position has been checked against fresh watermarks: before fetching starts,
    /// and after a fetch error.
    queue: Option<PartitionQueue<LogContext>>,
    buffer: VecDeque<BufferedRecord>,
    buffered_bytes: usize,
    /// Every record before this has been reported.
    pub(super) position: Position,
    phase: Phase,
    /// The last known high watermark.
    pub(super) end: u64,
    /// The last item taken from the queue was the end-of-partition marker.
    pub(super) is_at_end: bool,
    /// The last poll found the queue empty.
    is_drained: bool,
    /// Where a fetch last met a batch that could not be decoded.
    corrupt_at: Option<u64>,
    /// Lost records that the next report must count.
    pub(super) lost: u64,
    /// The records that are yet to be read were written after this Unix time. 0 if that is unknown.
    read_until_ms: u64,
    /// The next report must say that a tombstone may have expired unread.
    pub(super) may_miss_deletions: bool,
}

impl Partition {
    pub(super) fn new(id: u32, position: Position) -> Self {
        Self { id, position, ..Self::default() }
    }

    pub(super) fn is_fetching(&self) -> bool {
        self.queue.is_some()
    }

    /// Whether all records up to `target` have been reported, and the position is verified.
    pub(super) fn has_reached(&self, target: u64) -> bool {
        self.phase == Phase::Reading
            && (self.position.next >= target || (self.is_at_end && self.buffer.is_empty()))
    }

    /// Whether a record is known to follow the buffered ones. `confirmed` is the offset after our
    /// last confirmed write.
    pub(super) fn has_more(&self, confirmed: u64) -> bool {
        let buffer_end = self.buffer_end().next;
        !self.is_drained || buffer_end < confirmed || (!self.is_at_end && buffer_end < self.end)
    }

    fn buffer_end(&self) -> Position {
        self.buffer.back().map_or(self.position, |last| last.after)
    }

    /// Starts fetching, from the nearest offset that the broker has.
    pub(super) fn resume(&mut self, watermarks: Watermarks, source: &Source) -> KafkaResult<()> {
        let Position { next, epoch } = self.position;
        // A record found by its time may be newer than the end that was read before it.
        let end = watermarks.high.max(watermarks.at_time.unwrap_or(0));
        let start = Position { next: watermarks.low, epoch: None };
        let from;
        (self.phase, from) = match self.phase {
            Phase::Searching(Some(found)) if (watermarks.low..=end).contains(&found.next) => {
                (self.phase, found.next)
            }
            _ if next < watermarks.low || (next > end && epoch.is_none()) => {
                self.lost += watermarks.low.saturating_sub(next).max(1);
                self.position = start;
                (Phase::Reading, watermarks.low)
            }
            Phase::Searching(_) => (Phase::Searching(Some(start)), watermarks.low),
            _ if next > end => (Phase::Searching(Some(start)), watermarks.low),
            _ if epoch.is_some() && next > watermarks.low => (Phase::Verifying, next - 1),
            _ => (Phase::Reading, next),
        };
        let (Source { topic, fetcher, on_readable, .. }, id) = (source, self.id.cast_signed());
        // Split off first, so that no record reaches the fetcher's common queue.
        let queue = fetcher.split_partition_queue(topic, id);
        let mut queue = queue.ok_or(KafkaError::MessageConsumption(Code::UnknownPartition))?;
        let on_readable = Arc::clone(on_readable);
        queue.set_nonempty_callback(move || on_readable());
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, id, Offset::Offset(from.cast_signed()))?;
        fetcher.incremental_assign(&list)?;
        self.queue = Some(queue);
        Ok(())
    }

    /// Stops fetching. The buffered records are dropped, and fetched again after a resume.
    pub(super) fn stop(&mut self, source: &Source) {
        self.buffer.clear();
        (self.buffered_bytes, self.is_at_end, self.is_drained) = (0, false, true);
        if self.queue.take().is_some() {
            let mut list = TopicPartitionList::new();
            list.add_partition(&source.topic, self.id.cast_signed());
            if let Err(error) = source.fetcher.incremental_unassign(&list) {
                tracing::warn!("Kafka: {error}");
            }
        }
    }

    /// Takes records from the queue until `bytes_max` are buffered. Returns whether it took any.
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
        let (mut bytes, before, mut can_continue) =
            (self.buffered_bytes, self.buffered_bytes, true);
        self.is_drained = false;
        while bytes < bytes_max && can_continue {
            match queue.poll(Duration::ZERO) {
                None => {
                    self.is_drained = true;
                    break;
                }
                Some(Ok(message)) => {
                    match self.is_new(&message) {
                        Some(true) => bytes += self.buffer_record(&message, records, source),
                        Some(false) => bytes += RECORD_BYTES_MIN,
                        None => can_continue = false,
                    }
                    let time_ms = message.timestamp().to_millis().and_then(|it| it.try_into().ok());
                    self.read_until_ms = self.read_until_ms.max(time_ms.unwrap_or(0));
                }
                Some(Err(error)) => can_continue = self.on_error(&error, source),
            }
        }
        self.queue = Some(queue);
        if !can_continue {
            let buffer = (std::mem::take(&mut self.buffer), self.buffered_bytes);
            self.stop(source);
            (self.buffer, self.buffered_bytes) = buffer;
        }
        bytes > before
    }

    /// Whether a record lies beyond the position. `None` means that fetching must restart at
    /// another offset.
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
            // Compaction may have removed the last record, which leaves nothing to compare.
            _ => {
                self.finish_verification();
                Some(after.next > self.position.next)
            }
        }
    }

    /// Records that nothing written until now can still be missed.
    pub(super) fn set_read_until_now(&mut self) {
        self.read_until_ms = unix_ms() + READ_MARGIN_MS;
    }

    /// Checks whether a tombstone may have expired between the buffered records and `offset`.
    fn check_gap(&mut self, offset: u64, source: &Source) {
        if let Some(CleanupPolicy::Compact { tombstone_retention_ms }) = source.policy
            && self.buffer_end().next < offset
            && self.read_until_ms.saturating_add(tombstone_retention_ms) <= unix_ms()
        {
            self.may_miss_deletions = true;
        }
    }

    fn finish_verification(&mut self) {
        if let Phase::Searching(Some(found)) = std::mem::take(&mut self.phase) {
            self.lost += self.position.next.saturating_sub(found.next);
            self.position = found;
        }
    }

    fn buffer_record(
        &mut self,
        message: &BorrowedMessage<'_>,
        records: &mut record::Reader,
        source: &Source,
    ) -> usize {
        let (after, time_ms) = (position_after(message), message.timestamp().to_millis());
        let backend_offset = BackendOffset { partition: self.id, offset: after.next - 1 };
        let (topic, is_compacted) = (&*source.topic, source.is_compacted());
        let metadata = RecordMetadata { topic, backend_offset, time_ms, is_compacted };
        let (key, value) = (message.key(), message.payload());
        let event = records.read_raw(key, value, headers(message), metadata);
        let event = event
            .map_err(|error| records.placeholder(key, value, headers(message), metadata, &error));
        self.is_at_end = false;
        self.check_gap(backend_offset.offset, source);
        self.push(after, time_ms, event)
    }

    fn push(
        &mut self,
        after: Position,
        time_ms: Option<i64>,
        event: Result<EventBuf, Option<EventBuf>>,
    ) -> usize {
        let kept = event.as_ref().map_or_else(Option::as_ref, Some);
        let bytes = kept.map_or(0, |it| it.json_len()).max(RECORD_BYTES_MIN);
        self.buffer.push_back(BufferedRecord {
            after,
            time_ms: time_ms.unwrap_or(0),
            bytes,
            event,
        });
        self.buffered_bytes += bytes;
        bytes
    }

    /// Returns whether fetching can continue.
    fn on_error(&mut self, error: &KafkaError, source: &Source) -> bool {
        let topic = &*source.topic;
        match error {
            KafkaError::PartitionEOF(_) => {
                self.finish_verification();
                self.check_gap(self.end, source);
                (self.is_at_end, self.end) = (true, self.buffer_end().next);
                true
            }
            KafkaError::MessageConsumption(Code::AutoOffsetReset | Code::LogTruncation) => false,
            KafkaError::MessageConsumption(
                code @ (Code::BadMessage | Code::BadCompression | Code::NotImplemented),
            ) => {
                self.skip_corrupt(*code, topic);
                false
            }
            _ => {
                tracing::warn!(topic, partition = self.id, "a fetch from Kafka failed: {error}");
                true
            }
        }
    }

    /// librdkafka would fetch a corrupt batch again for ever, so it is skipped one record at a
    /// time. The first failure skips nothing, since the corruption may have happened in transit.
    fn skip_corrupt(&mut self, code: Code, topic: &str) {
        let offset = self.buffer_end().next;
        match &mut self.phase {
            Phase::Verifying => self.position.epoch = None,
            Phase::Searching(found) => found.iter_mut().for_each(|found| found.next += 1),
            Phase::Reading if self.corrupt_at.replace(offset) != Some(offset) => {}
            Phase::Reading => {
                tracing::warn!(
                    topic,
                    partition = self.id,
                    offset,
                    "a record cannot be decoded: {code}"
                );
                self.push(Position { next: offset + 1, epoch: None }, None, Err(None));
                self.corrupt_at = Some(offset + 1);
            }
        }
    }

    /// The timestamp of the first buffered record.
    pub(super) fn first_time_ms(&self) -> Option<i64> {
        self.buffer.front().map(|first| first.time_ms)
    }

    /// Moves the first buffered record into a report, and returns its size in bytes.
    pub(super) fn report_first(&mut self, fetched: &mut Fetched) -> usize {
        let Some(BufferedRecord { after, time_ms, bytes, event }) = self.buffer.pop_front() else {
            return 0;
        };
        let backend_offset = BackendOffset { partition: self.id, offset: after.next - 1 };
        let is_placeholder = event.is_err();
        fetched.unreadable += u64::from(is_placeholder);
        if let Ok(event) | Err(Some(event)) = event {
            let time_ms = time_ms.try_into().unwrap_or(0);
            fetched.events.push(FetchedEvent { event, backend_offset, time_ms, is_placeholder });
        }
        self.position = after;
        self.buffered_bytes -= bytes;
        bytes
    }
}

fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

fn position_after(message: &BorrowedMessage<'_>) -> Position {
    Position { next: message.offset().cast_unsigned() + 1, epoch: leader_epoch(message) }
}
