//! Hands events to the producer, in order, once their topic is known to exist.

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

use super::client::{self, Quiet, TICK, fault_of, unavailable};
use super::ledger::{Ledger, Serial};
use super::{Error, Shared, creator, oauth, reader};
use crate::{Fault, FaultKind, Outgoing, ProduceId, Report, record};

/// Batches shrink no further than this.
const BATCH_BYTES_MIN: usize = 1024;

pub(super) type Producer = BaseProducer<Receipts>;

pub(super) enum Message {
    Write(Write),
    /// From the creator: whether a topic can now be written to.
    Prepared(Name, Result<(), Fault>),
    Stop,
}

pub(super) struct Write {
    pub(super) id: ProduceId,
    pub(super) topic: Name,
    pub(super) events: Vec<Outgoing>,
    pub(super) began: Instant,
}

struct Topic {
    name: Arc<str>,
    /// The writes that wait for the creator. `None` once it has answered.
    waiting: Option<VecDeque<(Serial, Vec<Outgoing>)>>,
}

struct Writer {
    shared: Arc<Shared>,
    ledger: Arc<Ledger>,
    producer: Arc<Producer>,
    records: record::Writer,
    topics: HashMap<Name, Topic>,
    next: Serial,
    creator: Sender<creator::Request>,
    reader: Sender<reader::Message>,
}

pub(super) fn start(
    shared: &Arc<Shared>,
    inbox: Receiver<Message>,
    address: Sender<Message>,
    reader: Sender<reader::Message>,
) -> Result<(), Error> {
    let ledger = Arc::new(Ledger::new(shared.clone()));
    let writer = Writer {
        producer: new_producer(shared, &ledger, shared.settings.batch_bytes())?,
        records: record::Writer::new(shared.config.format),
        topics: HashMap::default(),
        next: 0,
        creator: creator::start(shared, address)?,
        shared: shared.clone(),
        ledger,
        reader,
    };
    Ok(client::spawn("kafka-writer", move || writer.run(&inbox))?)
}

fn new_producer(
    shared: &Arc<Shared>,
    ledger: &Arc<Ledger>,
    batch_bytes: usize,
) -> Result<Arc<Producer>, Error> {
    let receipts = Receipts {
        shared: shared.clone(),
        ledger: ledger.clone(),
        incarnation: shared.health.incarnation(),
        batch_bytes,
        has_overfilled: AtomicBool::new(false),
        has_failed: AtomicBool::new(false),
    };
    let producer: Producer = shared.settings.producer(batch_bytes).create_with_context(receipts)?;
    let mut token = 0;
    Ok(client::attend("kafka-receipts", producer, move |producer| {
        oauth::supply(&producer.context().shared, producer.client(), &mut token);
        producer.poll(TICK);
    })?)
}

impl Writer {
    fn run(mut self, inbox: &Receiver<Message>) {
        let mut reviewed = Instant::now();
        loop {
            match inbox.recv_timeout(TICK.saturating_sub(reviewed.elapsed())) {
                Ok(Message::Write(write)) => self.write(write),
                Ok(Message::Prepared(topic, outcome)) => self.prepared(&topic, &outcome),
                Ok(Message::Stop) => return purge(&self.producer),
                Err(_) => {}
            }
            if reviewed.elapsed() >= TICK {
                reviewed = Instant::now();
                self.review(reviewed);
            }
        }
    }

    fn write(&mut self, Write { id, topic, events, began }: Write) {
        let name = match self.topics.get(&topic) {
            Some(known) => Ok(known.name.clone()),
            None => self.shared.names.to_backend(&topic).map(Arc::from),
        };
        let name = match name {
            Ok(name) if !events.is_empty() => name,
            name => {
                let faults = events.iter().filter_map(|_| name.clone().err());
                return (self.shared.report)(Report::Produced(id, faults.map(Err).collect()));
            }
        };
        let first = self.next;
        self.next += events.len();
        self.ledger.open(
            (id, name.clone()),
            first,
            events.len(),
            began + self.shared.common.produce_timeout,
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

    fn prepared(&mut self, topic: &Name, outcome: &Result<(), Fault>) {
        let Some(known) = self.topics.get_mut(topic) else { return };
        let name = known.name.clone();
        let mut waiting = known.waiting.take().unwrap_or_default();
        waiting.retain(|(first, _)| self.ledger.is_open(*first));
        match outcome {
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
            Err(fault) => {
                self.topics.remove(topic);
                let serials =
                    waiting.iter().flat_map(|(first, events)| *first..first + events.len());
                serials.for_each(|serial| self.ledger.settle(serial, Err(fault.clone())));
            }
        }
    }

    fn send(&mut self, topic: &str, first: Serial, events: &[Outgoing]) {
        for (serial, event) in (first..).zip(events) {
            let sent = self.records.write(event).and_then(|record| {
                let mut headers = OwnedHeaders::new_with_capacity(record.headers.len());
                for (key, value) in &record.headers {
                    headers = headers.insert(Header { key, value: Some(&**value) });
                }
                let record = BaseRecord {
                    key: record.key.as_deref(),
                    payload: record.value.as_deref(),
                    headers: Some(headers),
                    ..BaseRecord::with_opaque_to(topic, serial)
                };
                self.producer
                    .send(record)
                    .map_err(|(error, _)| self.producer.context().fail(&error))
            });
            if let Err(fault) = sent {
                self.ledger.settle(serial, Err(fault));
            }
        }
    }

    fn review(&mut self, now: Instant) {
        self.shared.confirmed.forget_old(now);
        let outage = self.shared.health.outage();
        // Nothing is gained by waiting for a server that refuses us. Other writes are given up now if
        // the next review could be too late.
        let is_denied = outage.as_ref().is_some_and(|fault| fault.kind == FaultKind::Denied);
        let by = now + if is_denied { self.shared.common.produce_timeout } else { 2 * TICK };
        let has_expired = self.ledger.expire(by, || outage.clone().unwrap_or_else(timed_out));
        let has_failed = self.producer.context().has_failed.swap(false, Ordering::Relaxed);
        if self.renew_producer() || has_expired || has_failed {
            // A topic may have been deleted, so each is made sure of again.
            self.topics.retain(|_, topic| {
                let Some(waiting) = &mut topic.waiting else { return false };
                waiting.retain(|(first, _)| self.ledger.is_open(*first));
                true
            });
        }
    }

    /// Replaces a producer that cannot go on as it is, and returns whether it did.
    fn renew_producer(&mut self) -> bool {
        let receipts = self.producer.context();
        let batch_bytes = if receipts.has_overfilled.load(Ordering::Relaxed) {
            BATCH_BYTES_MIN.max(receipts.batch_bytes / 4)
        } else if receipts.incarnation != self.shared.health.incarnation()
            || self.producer.client().fatal_error().is_some()
        {
            receipts.batch_bytes
        } else {
            return false;
        };
        purge(&self.producer);
        let renewed = new_producer(&self.shared, &self.ledger, batch_bytes);
        renewed.map(|it| self.producer = it).inspect_err(|error| tracing::warn!("{error}")).is_ok()
    }
}

/// Fails all that a producer holds, so that none of it is sent after later events.
fn purge(producer: &Producer) {
    producer.purge(PurgeConfig::default().queue().inflight().non_blocking());
}

fn timed_out() -> Fault {
    unavailable("Kafka has not confirmed the write in time")
}

/// Enters one producer's receipts in the ledger.
pub(super) struct Receipts {
    shared: Arc<Shared>,
    ledger: Arc<Ledger>,
    incarnation: u64,
    batch_bytes: usize,
    /// A topic takes less than `batch_bytes` at a time.
    has_overfilled: AtomicBool,
    has_failed: AtomicBool,
}

impl Receipts {
    fn fail(&self, error: &KafkaError) -> Fault {
        let fault = fault_of(error);
        self.has_failed.fetch_or(fault.kind == FaultKind::Unavailable, Ordering::Relaxed);
        match error.rdkafka_error_code() {
            Some(Code::MessageTimedOut) => self.shared.health.outage().unwrap_or_else(timed_out),
            _ => fault,
        }
    }
}

impl ClientContext for Receipts {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        Quiet.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        Quiet.error(error, reason);
    }
}

impl ProducerContext for Receipts {
    type DeliveryOpaque = Serial;

    fn delivery(&self, receipt: &DeliveryResult<'_>, serial: Serial) {
        let outcome = match receipt {
            Ok(record) => match (record.partition().try_into(), record.offset().try_into()) {
                (Ok(partition), Ok(offset)) => Ok(BackendOffset { partition, offset }),
                // librdkafka has only inferred this from a later batch's receipt, and can be wrong.
                _ => Err(unavailable("Kafka has not said where it stored the event")),
            },
            Err((error, record)) => Err(match self.fail(error) {
                // Kafka refuses whole batches, and librdkafka does not split them. Only a record that
                // fills a batch by itself is surely to blame.
                Fault { kind: FaultKind::TooLarge, .. }
                    if self.batch_bytes > BATCH_BYTES_MIN
                        && record.key_len() + record.payload_len() < self.batch_bytes =>
                {
                    self.has_overfilled.store(true, Ordering::Relaxed);
                    unavailable("the batch was too large for Kafka; later ones are smaller")
                }
                fault => fault,
            }),
        };
        self.ledger.settle(serial, outcome);
    }
}
