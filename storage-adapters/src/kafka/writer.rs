//! The thread that passes events to the producer, in order, once their topic is known to exist.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use foldhash::HashMap;
use millrace_core::{BackendOffset, Name};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, ProducerContext, PurgeConfig};
use rdkafka::{ClientContext, Message as _};

use super::client::{self, LogContext, TICK, from_kafka_error, unavailable};
use super::in_flight::{InFlightWrites, Sequence};
use super::{Error, Shared, creator, oauth, reader};
use crate::{BackendError, ErrorKind, OutgoingEvent, ProduceId, Report, record};

/// Batches shrink no further than this.
const BATCH_BYTES_MIN: usize = 1024;

pub(super) type Producer = BaseProducer<DeliveryContext>;

pub(super) enum Message {
    Write(Write),
    /// From the creator: whether a topic can now be written to.
    Prepared(Name, Result<(), BackendError>),
    Stop,
}

pub(super) struct Write {
    pub(super) id: ProduceId,
    pub(super) topic: Name,
    pub(super) events: Vec<OutgoingEvent>,
    pub(super) started_at: Instant,
}

struct Topic {
    name: Arc<str>,
    /// The writes that wait for the creator. `None` once it has responded.
    waiting: Option<VecDeque<(Sequence, Vec<OutgoingEvent>)>>,
}

struct Writer {
    shared: Arc<Shared>,
    in_flight: Arc<InFlightWrites>,
    producer: Arc<Producer>,
    records: record::Writer,
    topics: HashMap<Name, Topic>,
    next: Sequence,
    creator: Sender<creator::Request>,
    reader: Sender<reader::Message>,
}

pub(super) fn start(
    shared: &Arc<Shared>,
    inbox: Receiver<Message>,
    sender: Sender<Message>,
    reader: Sender<reader::Message>,
) -> Result<(), Error> {
    let in_flight = Arc::new(InFlightWrites::new(shared.clone()));
    let writer = Writer {
        producer: new_producer(shared, &in_flight, shared.settings.batch_bytes())?,
        records: record::Writer::new(shared.config.format),
        topics: HashMap::default(),
        next: 0,
        creator: creator::start(shared, sender)?,
        shared: shared.clone(),
        in_flight,
        reader,
    };
    Ok(client::spawn("kafka-writer", move || writer.run(&inbox))?)
}

fn new_producer(
    shared: &Arc<Shared>,
    in_flight: &Arc<InFlightWrites>,
    batch_bytes: usize,
) -> Result<Arc<Producer>, Error> {
    let context = DeliveryContext {
        shared: shared.clone(),
        in_flight: in_flight.clone(),
        cluster_generation: shared.health.cluster_generation(),
        batch_bytes,
        is_batch_too_large: AtomicBool::new(false),
        has_failed: AtomicBool::new(false),
    };
    let producer: Producer = shared.settings.producer(batch_bytes).create_with_context(context)?;
    let mut token_version = 0;
    Ok(client::spawn_poller("kafka-producer", producer, move |producer| {
        oauth::apply_token(&producer.context().shared, producer.client(), &mut token_version);
        producer.poll(TICK);
    })?)
}

impl Writer {
    fn run(mut self, inbox: &Receiver<Message>) {
        let mut ticked_at = Instant::now();
        loop {
            match inbox.recv_timeout(TICK.saturating_sub(ticked_at.elapsed())) {
                Ok(Message::Write(write)) => self.write(write),
                Ok(Message::Prepared(topic, result)) => self.on_prepared(&topic, &result),
                Ok(Message::Stop) => return purge(&self.producer),
                Err(_) => {}
            }
            if ticked_at.elapsed() >= TICK {
                ticked_at = Instant::now();
                self.on_tick(ticked_at);
            }
        }
    }

    fn write(&mut self, Write { id, topic, events, started_at }: Write) {
        let name = match self.topics.get(&topic) {
            Some(known) => Ok(known.name.clone()),
            None => self.shared.names.to_backend(&topic).map(Arc::from),
        };
        let name = match name {
            Ok(name) if !events.is_empty() => name,
            name => {
                let errors = events.iter().filter_map(|_| name.clone().err());
                return (self.shared.report)(Report::Produced(id, errors.map(Err).collect()));
            }
        };
        let first = self.next;
        self.next += events.len();
        self.in_flight.insert(
            (id, name.clone()),
            first,
            events.len(),
            started_at + self.shared.options.produce_timeout,
        );
        let topic = self.topics.entry(topic).or_insert_with_key(|topic| {
            let producer = self.producer.clone();
            _ = self.creator.send(creator::Request {
                topic: topic.clone(),
                name: name.clone(),
                producer,
            });
            Topic { name: name.clone(), waiting: Some(VecDeque::new()) }
        });
        match &mut topic.waiting {
            Some(waiting) => waiting.push_back((first, events)),
            None => self.send(&name, first, &events),
        }
    }

    fn on_prepared(&mut self, topic: &Name, result: &Result<(), BackendError>) {
        let Some(known) = self.topics.get_mut(topic) else { return };
        let name = known.name.clone();
        let mut waiting = known.waiting.take().unwrap_or_default();
        waiting.retain(|(first, _)| self.in_flight.contains(*first));
        match result {
            Ok(()) => {
                waiting.iter().for_each(|(first, events)| self.send(&name, *first, events));
                _ = self.reader.send(reader::Message::Exists(topic.clone()));
            }
            // The server may be back before these writes are due.
            Err(_) if !waiting.is_empty() && self.shared.health.outage().is_some() => {
                known.waiting = Some(waiting);
                let producer = self.producer.clone();
                _ = self.creator.send(creator::Request { topic: topic.clone(), name, producer });
            }
            Err(error) => {
                self.topics.remove(topic);
                let sequences =
                    waiting.iter().flat_map(|(first, events)| *first..first + events.len());
                sequences
                    .for_each(|sequence| self.in_flight.complete(sequence, Err(error.clone())));
            }
        }
    }

    fn send(&mut self, topic: &str, first: Sequence, events: &[OutgoingEvent]) {
        for (sequence, event) in (first..).zip(events) {
            let sent = self.records.write(event).and_then(|record| {
                let mut headers = OwnedHeaders::new_with_capacity(record.headers.len());
                for (key, value) in &record.headers {
                    headers = headers.insert(Header { key, value: Some(&**value) });
                }
                let record = BaseRecord {
                    key: record.key.as_deref(),
                    payload: record.value.as_deref(),
                    headers: Some(headers),
                    ..BaseRecord::with_opaque_to(topic, sequence)
                };
                self.producer
                    .send(record)
                    .map_err(|(error, _)| self.producer.context().on_failure(&error))
            });
            if let Err(error) = sent {
                self.in_flight.complete(sequence, Err(error));
            }
        }
    }

    fn on_tick(&mut self, now: Instant) {
        self.shared.recent_writes.expire(now);
        let outage = self.shared.health.outage();
        // Nothing is gained by waiting for a server that denies access. Other writes expire now if
        // the next tick could be too late.
        let is_denied = outage.as_ref().is_some_and(|error| error.kind == ErrorKind::Denied);
        let by = now + if is_denied { self.shared.options.produce_timeout } else { 2 * TICK };
        let has_expired = self.in_flight.expire(by, || outage.clone().unwrap_or_else(timed_out));
        let has_failed = self.producer.context().has_failed.swap(false, Ordering::Relaxed);
        if self.renew_producer() || has_expired || has_failed {
            // A topic may have been deleted, so each is checked again before its next write.
            self.topics.retain(|_, topic| {
                let Some(waiting) = &mut topic.waiting else { return false };
                waiting.retain(|(first, _)| self.in_flight.contains(*first));
                true
            });
        }
    }

    /// Replaces the producer if it can no longer be used as it is, and returns whether it did.
    fn renew_producer(&mut self) -> bool {
        let context = self.producer.context();
        let batch_bytes = if context.is_batch_too_large.load(Ordering::Relaxed) {
            BATCH_BYTES_MIN.max(context.batch_bytes / 4)
        } else if context.cluster_generation != self.shared.health.cluster_generation()
            || self.producer.client().fatal_error().is_some()
        {
            context.batch_bytes
        } else {
            return false;
        };
        purge(&self.producer);
        let renewed = new_producer(&self.shared, &self.in_flight, batch_bytes);
        renewed.map(|it| self.producer = it).inspect_err(|error| tracing::warn!("{error}")).is_ok()
    }
}

/// Fails all that a producer holds, so that none of it is sent after later events.
fn purge(producer: &Producer) {
    producer.purge(PurgeConfig::default().queue().inflight().non_blocking());
}

fn timed_out() -> BackendError {
    unavailable("Kafka has not confirmed the write in time")
}

/// Passes one producer's delivery reports to the writes in flight.
pub(super) struct DeliveryContext {
    shared: Arc<Shared>,
    in_flight: Arc<InFlightWrites>,
    cluster_generation: u64,
    batch_bytes: usize,
    /// Some topic accepts less than `batch_bytes` in one batch.
    is_batch_too_large: AtomicBool,
    has_failed: AtomicBool,
}

impl DeliveryContext {
    fn on_failure(&self, cause: &KafkaError) -> BackendError {
        let error = from_kafka_error(cause);
        self.has_failed.fetch_or(error.kind == ErrorKind::Unavailable, Ordering::Relaxed);
        match cause.rdkafka_error_code() {
            Some(Code::MessageTimedOut) => self.shared.health.outage().unwrap_or_else(timed_out),
            _ => error,
        }
    }
}

impl ClientContext for DeliveryContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        LogContext.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        LogContext.error(error, reason);
    }
}

impl ProducerContext for DeliveryContext {
    type DeliveryOpaque = Sequence;

    fn delivery(&self, report: &DeliveryResult<'_>, sequence: Sequence) {
        let result = match report {
            Ok(record) => match (record.partition().try_into(), record.offset().try_into()) {
                (Ok(partition), Ok(offset)) => Ok(BackendOffset { partition, offset }),
                // librdkafka has only inferred this from a later batch's ack, and can be wrong.
                _ => Err(unavailable("Kafka has not said where it stored the event")),
            },
            Err((error, record)) => Err(match self.on_failure(error) {
                // Kafka refuses whole batches, and librdkafka does not split them. Only a record
                // that fills a batch by itself is certainly too large.
                BackendError { kind: ErrorKind::TooLarge, .. }
                    if self.batch_bytes > BATCH_BYTES_MIN
                        && record.key_len() + record.payload_len() < self.batch_bytes =>
                {
                    self.is_batch_too_large.store(true, Ordering::Relaxed);
                    unavailable("the batch was too large for Kafka; later ones are smaller")
                }
                error => error,
            }),
        };
        self.in_flight.complete(sequence, result);
    }
}
