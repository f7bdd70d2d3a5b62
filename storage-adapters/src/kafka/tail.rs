//! The reading of one topic.
//!
//! Each partition has a queue of its own in librdkafka, which stops fetching for a queue that is
//! full. A tail that is not drained therefore holds up no other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_core::{Origin, TailFrom};
use rdkafka::consumer::Consumer;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};

use super::client::{Fetcher, Quiet};
use super::survey::{Answer, Question, Span};
use crate::record::{self, Place, Record};
use crate::{Fetched, TailId};

/// A report is closed once it holds this much.
const REPORT_BYTES: usize = 1 << 20;
/// What a record counts towards that at least, so that unreadable ones also end a turn.
const RECORD_BYTES_MIN: usize = 128;

pub(super) struct Tail {
    topic: Arc<str>,
    fetcher: Arc<Fetcher>,
    /// Is called when a queue that was empty is so no longer.
    stir: Arc<dyn Fn() + Send + Sync>,
    from: TailFrom,
    stage: Stage,
    partitions: BTreeMap<u32, Partition>,
    /// The partition to drain first, so that a busy one starves no other.
    turn: u32,
    gone: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Locating,
    CatchingUp,
    CaughtUp,
}

#[derive(Default)]
struct Partition {
    /// `None` while the survey must check `next`, before fetching starts or after Kafka refused it.
    queue: Option<PartitionQueue<Quiet>>,
    next: u64,
    reported: Option<u64>,
    /// The end, as last heard of.
    end: u64,
    /// The end when the tail began, until that is reached.
    goal: Option<u64>,
    /// The last thing taken from the queue was that there is no more.
    is_at_end: bool,
}

impl Tail {
    pub(super) fn new(
        topic: Arc<str>,
        from: TailFrom,
        fetcher: Arc<Fetcher>,
        stir: Arc<dyn Fn() + Send + Sync>,
    ) -> Self {
        let partitions = BTreeMap::new();
        Self { topic, fetcher, stir, from, stage: Stage::Locating, partitions, turn: 0, gone: 0 }
    }

    pub(super) fn fetcher(&self) -> &Arc<Fetcher> {
        &self.fetcher
    }

    pub(super) fn question(&self, tail: TailId) -> Question {
        let fetching = self.partitions.iter().filter(|(_, partition)| partition.queue.is_some());
        Question {
            tail,
            topic: self.topic.clone(),
            time: match self.from {
                TailFrom::Time(ms) if self.stage == Stage::Locating => Some(ms),
                _ => None,
            },
            known: fetching.clone().count(),
            settled: fetching.filter(|(_, it)| it.is_at_end).map(|(id, _)| *id).collect(),
        }
    }

    pub(super) fn learn(&mut self, answer: &Answer) {
        let is_first = self.stage == Stage::Locating;
        if is_first && answer.iter().any(|(_, span)| span.is_none()) {
            return;
        }
        // A partition that has vanished keeps its position, to be checked if it comes back.
        for (&id, partition) in self.partitions.range_mut(answer.len() as u32..) {
            partition.stop(&self.fetcher, &self.topic, id);
            (partition.goal, partition.end) = (None, 0);
        }
        for (id, span) in answer.iter().filter_map(|(id, span)| Some((*id, (*span)?))) {
            let partition = self.partitions.entry(id).or_insert_with(|| Partition {
                next: first_offset(&self.from, id, span),
                goal: is_first.then_some(span.end),
                ..Partition::default()
            });
            partition.end = span.end;
            if partition.queue.is_none() {
                self.gone += partition.fit(span);
                self.resume(id).unwrap_or_else(|error| tracing::warn!("Kafka: {error}"));
            }
        }
        if is_first {
            self.stage = Stage::CatchingUp;
        }
    }

    /// Forgets positions that belong to a cluster which is no more.
    pub(super) fn start_over(&mut self) {
        if self.stage != Stage::Locating {
            self.from = TailFrom::Records(Vec::new());
        }
        for (&id, partition) in &mut self.partitions {
            partition.stop(&self.fetcher, &self.topic, id);
            self.gone += u64::from(partition.next > 0);
            *partition = Partition { reported: partition.reported, ..Partition::default() };
        }
    }

    fn resume(&mut self, id: u32) -> KafkaResult<()> {
        let unknown = || KafkaError::MessageConsumption(Code::UnknownPartition);
        let partition = self.partitions.get_mut(&id).ok_or_else(unknown)?;
        // Split off first, so that no record reaches the fetcher's common queue.
        let queue = self.fetcher.split_partition_queue(&self.topic, id.cast_signed());
        let mut queue = queue.ok_or_else(unknown)?;
        let stir = self.stir.clone();
        queue.set_nonempty_callback(move || stir());
        let mut list = TopicPartitionList::new();
        let offset = Offset::Offset(partition.next.cast_signed());
        list.add_partition_offset(&self.topic, id.cast_signed(), offset)?;
        self.fetcher.incremental_assign(&list)?;
        partition.queue = Some(queue);
        Ok(())
    }

    /// The next report, if there is anything to say. `None` means that every queue is empty.
    pub(super) fn take(&mut self, records: &mut record::Reader) -> Option<Fetched> {
        if self.stage == Stage::Locating {
            return None;
        }
        let mut fetched = Fetched { gone: std::mem::take(&mut self.gone), ..Fetched::default() };
        let mut room = REPORT_BYTES;
        for ids in [self.turn..u32::MAX, 0..self.turn] {
            for (&id, partition) in self.partitions.range_mut(ids) {
                if room > 0 {
                    self.turn = id + 1;
                    if !partition.drain(&self.topic, id, records, &mut fetched, &mut room) {
                        partition.stop(&self.fetcher, &self.topic, id);
                    }
                }
                if partition.reported.replace(partition.next) != Some(partition.next) {
                    fetched.next.push(Origin { partition: id, offset: partition.next });
                }
                partition.goal.take_if(|goal| partition.is_at_end || partition.next >= *goal);
                fetched.lag += partition.end.saturating_sub(partition.next);
            }
        }
        if self.stage == Stage::CatchingUp && self.partitions.values().all(|it| it.goal.is_none()) {
            (self.stage, fetched.is_caught_up) = (Stage::CaughtUp, true);
        }
        let has_moved = !fetched.next.is_empty() || room < REPORT_BYTES;
        (has_moved || fetched.is_caught_up || fetched.gone > 0).then_some(fetched)
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        for (&id, partition) in &mut self.partitions {
            partition.stop(&self.fetcher, &self.topic, id);
        }
    }
}

fn first_offset(from: &TailFrom, id: u32, span: Span) -> u64 {
    let chosen = match from {
        TailFrom::Time(_) => span.at_time,
        TailFrom::Records(origins) => {
            origins.iter().find(|it| it.partition == id).map(|it| it.offset)
        }
    };
    chosen.unwrap_or(span.start)
}

impl Partition {
    /// Moves a position that the server does not have to its start. Returns how many records are gone.
    fn fit(&mut self, span: Span) -> u64 {
        // A record found by its time may be newer than the end that was read before it.
        let end = span.end.max(span.at_time.unwrap_or(0));
        let gone = if self.next > end { 1 } else { span.start.saturating_sub(self.next) };
        if gone > 0 {
            self.next = span.start;
        }
        gone
    }

    fn stop(&mut self, fetcher: &Fetcher, topic: &str, id: u32) {
        self.is_at_end = false;
        if self.queue.take().is_some() {
            let mut list = TopicPartitionList::new();
            list.add_partition(topic, id.cast_signed());
            _ = fetcher.incremental_unassign(&list).inspect_err(|it| tracing::warn!("Kafka: {it}"));
        }
    }

    /// Returns whether the position is still good.
    fn drain(
        &mut self,
        topic: &str,
        id: u32,
        records: &mut record::Reader,
        fetched: &mut Fetched,
        room: &mut usize,
    ) -> bool {
        while *room > 0
            && let Some(taken) = self.queue.as_ref().and_then(|queue| queue.poll(Duration::ZERO))
        {
            let message = match taken {
                Ok(message) => message,
                Err(KafkaError::PartitionEOF(_)) => {
                    (self.is_at_end, self.end) = (true, self.next);
                    continue;
                }
                Err(KafkaError::MessageConsumption(Code::AutoOffsetReset)) => return false,
                // librdkafka would fetch that batch again for ever, so it is passed a record at a time.
                Err(KafkaError::MessageConsumption(
                    code @ (Code::BadMessage | Code::BadCompression | Code::NotImplemented),
                )) => {
                    tracing::warn!(
                        topic,
                        partition = id,
                        offset = self.next,
                        "a record cannot be decoded: {code}"
                    );
                    fetched.unreadable += 1;
                    self.next += 1;
                    return false;
                }
                Err(error) => {
                    tracing::warn!(topic, partition = id, "Kafka refuses a fetch: {error}");
                    continue;
                }
            };
            let origin = Origin { partition: id, offset: message.offset().cast_unsigned() };
            (self.next, self.is_at_end) = (origin.offset + 1, false);
            let place = Place { topic, origin, time_ms: message.timestamp().to_millis() };
            let mut bytes = RECORD_BYTES_MIN;
            match records.read(&to_record(&message), place) {
                Ok(draft) => {
                    bytes = bytes.max(draft.json().len());
                    fetched.events.push((draft, origin));
                }
                Err(refusal) => {
                    tracing::debug!(topic, ?origin, "a record is unreadable: {refusal}");
                    fetched.unreadable += 1;
                }
            }
            *room = room.saturating_sub(bytes);
        }
        true
    }
}

fn to_record<'a>(message: &'a BorrowedMessage<'_>) -> Record<'a> {
    let headers = message.headers().into_iter().flat_map(|all| {
        let legible =
            (0..all.count()).filter(|index| millrace_io::kafka::has_text_name(message, *index));
        legible.filter_map(|index| all.try_get(index))
    });
    Record {
        key: message.key().map(Into::into),
        value: message.payload().map(Into::into),
        headers: headers.filter_map(|it| Some((it.key.into(), it.value?.into()))).collect(),
    }
}
