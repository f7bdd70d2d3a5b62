//! Writing. Events pass two lines: their topic's, until its queues are known, and then their queue's.
//!
//! A broker handles one connection's requests in any order, so each queue has one batch in flight, and
//! what gathers meanwhile is the next. A batch is sent again only if it is known not to be stored.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::rc::Rc;
use std::time::Instant;

use millrace_core::{BackendOffset, Name};
use tokio::task::spawn_local;

use super::client::Client;
use super::fault::{accepted, refusal, unavailable};
use super::pool::Traffic;
use super::topic::{Queue, Topic};
use super::wire::{Outbound, REQUEST_BYTES_MAX, Request, Response, ask, said};
use super::{lite, task};
use crate::{Fault, FaultKind, Outgoing, ProduceId, Report, Reporter};

/// Well below a broker's default limit of 4 MiB, which holds for a batch as a whole.
const BATCH_BYTES: usize = 512 << 10;
/// Leaves room in a frame for the header.
const EVENT_BYTES_MAX: usize = REQUEST_BYTES_MAX - (64 << 10);
/// A longer key is not worth a place in the broker's index.
const KEY_BYTES_MAX: usize = 255;

/// One call of `produce`. It reports when the last of its events lets go of it.
struct Write {
    id: ProduceId,
    due: Instant,
    events: Vec<Outgoing>,
    /// For Lite Topics, the properties and the body of each event's message. Otherwise empty.
    lites: Vec<(String, Vec<u8>)>,
    outcomes: RefCell<Vec<Option<Result<BackendOffset, Fault>>>>,
    report: Reporter,
}

impl Write {
    fn fail(&self, fault: &Fault) {
        self.outcomes.borrow_mut().fill(Some(Err(fault.clone())));
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        let outcomes = self.outcomes.take().into_iter();
        let outcomes = outcomes.map(|it| it.unwrap_or_else(|| Err(late())));
        (self.report)(Report::Produced(self.id, outcomes.collect()));
    }
}

/// One event of a write.
struct Entry {
    write: Rc<Write>,
    index: usize,
}

impl Entry {
    fn event(&self) -> &Outgoing {
        &self.write.events[self.index]
    }

    fn settle(self, outcome: Result<BackendOffset, Fault>) {
        self.write.outcomes.borrow_mut()[self.index] = Some(outcome);
    }

    /// A structured CloudEvent, which RocketMQ's tools can find by its key.
    fn message(&self) -> Outbound<'_> {
        if let Some((properties, body)) = self.write.lites.get(self.index) {
            return Outbound { body, properties: properties.clone() };
        }
        let event = self.event();
        let mut message = Outbound { body: event.json().as_bytes(), properties: String::new() };
        message.push_property("content-type", "application/cloudevents+json");
        if let Some(key) = event.key().filter(|key| key.len() <= KEY_BYTES_MAX) {
            message.push_property("KEYS", &key);
        }
        message
    }
}

/// First come, first served. A line exists, and has a task, only until it is found empty.
struct Lines<K, T>(RefCell<HashMap<K, VecDeque<T>>>);

impl<K: Clone + Eq + Hash, T> Lines<K, T> {
    /// Returns whether the line is new, and so needs a task.
    fn join(&self, key: &K, items: impl IntoIterator<Item = T>) -> bool {
        let mut lines = self.0.borrow_mut();
        let is_new = !lines.contains_key(key);
        lines.entry(key.clone()).or_default().extend(items);
        is_new
    }

    /// Takes from the front of a line, or ends it.
    fn serve<R>(&self, key: &K, take: impl FnOnce(&mut VecDeque<T>) -> Option<R>) -> Option<R> {
        let mut lines = self.0.borrow_mut();
        let taken = take(lines.get_mut(key)?);
        if taken.is_none() {
            lines.remove(key);
        }
        taken
    }
}

pub(super) struct Writer {
    client: Rc<Client>,
    topics: Lines<String, Rc<Write>>,
    queues: Lines<(String, Queue), Entry>,
}

impl Writer {
    pub(super) fn new(client: Rc<Client>) -> Self {
        Self { client, topics: Lines(RefCell::default()), queues: Lines(RefCell::default()) }
    }

    pub(super) fn write(
        self: &Rc<Self>,
        id: ProduceId,
        topic: &Name,
        events: Vec<Outgoing>,
        began: Instant,
    ) {
        let client = &self.client;
        let outcomes = RefCell::new(vec![None; events.len()]);
        let due = began + client.common.produce_timeout;
        let mut write =
            Write { id, due, events, lites: Vec::new(), outcomes, report: client.report.clone() };
        let prepared = client.name_of(topic).and_then(|(name, is_lite)| {
            let lites = write.events.iter().filter(|_| is_lite).map(lite::write);
            write.lites = lites.collect::<Result<_, _>>()?;
            Ok((client.topics.get(name), is_lite))
        });
        let (topic, is_lite) = match prepared {
            Ok(prepared) => prepared,
            Err(fault) => return write.fail(&fault),
        };
        topic.is_lite.set(topic.is_lite.get() || is_lite);
        if self.topics.join(&topic.name, [Rc::new(write)]) {
            spawn_local(self.clone().serve_topic(topic));
        }
    }

    async fn serve_topic(self: Rc<Self>, topic: Rc<Topic>) {
        while let Some(write) = self.topics.serve(&topic.name, VecDeque::pop_front) {
            let locate = async || self.queues_of(&topic).await.map_err(Setback::Passing);
            match self.persist(write.due, locate).await {
                Ok(queues) => self.deal(&topic, &queues, &write),
                Err(fault) => write.fail(&fault),
            }
        }
    }

    /// At least one queue.
    async fn queues_of(&self, topic: &Rc<Topic>) -> Result<Vec<Queue>, Fault> {
        topic.load_saved_route(&self.client).await?;
        let mut queues = topic.writable();
        if queues.is_empty() {
            topic.create(&self.client).await?;
            queues = topic.writable();
        } else if topic.claim_refresh() {
            let (topic, client) = (topic.clone(), self.client.clone());
            spawn_local(async move { topic.refresh(&client).await });
        }
        if queues.is_empty() {
            return Err(unavailable(format!("RocketMQ has no writable queue of {}", topic.name)));
        }
        topic.save_route(&self.client);
        Ok(queues)
    }

    fn deal(self: &Rc<Self>, topic: &Rc<Topic>, queues: &[Queue], write: &Rc<Write>) {
        let mut hands: Vec<_> = queues.iter().map(|_| Vec::new()).collect();
        for (index, event) in write.events.iter().enumerate() {
            let entry = Entry { write: write.clone(), index };
            if event.json().len() > EVENT_BYTES_MAX {
                let message = format!("a RocketMQ frame holds an event of {EVENT_BYTES_MAX} bytes");
                entry.settle(Err(Fault { kind: FaultKind::TooLarge, message }));
            } else {
                let key = event.key().unwrap_or_default();
                let index = if write.lites.is_empty() {
                    crc32fast::hash(key.as_bytes()) as usize % queues.len()
                } else {
                    lite::queue_of(&key, queues.len())
                };
                hands[index].push(entry);
            }
        }
        for (queue, hand) in queues.iter().zip(hands).filter(|(_, hand)| !hand.is_empty()) {
            if self.queues.join(&(topic.name.clone(), queue.clone()), hand) {
                spawn_local(self.clone().serve_queue(topic.clone(), queue.clone()));
            }
        }
    }

    async fn serve_queue(self: Rc<Self>, topic: Rc<Topic>, queue: Queue) {
        let (line, partition) = ((topic.name.clone(), queue.clone()), queue.partition());
        let mut batch_bytes = BATCH_BYTES;
        while let Some(batch) = self.queues.serve(&line, |line| take_batch(line, batch_bytes)) {
            let request = self.request(&topic, &queue, &batch);
            let due = batch[0].write.due;
            match self.persist(due, async || self.send(&topic, &queue, &request, due).await).await {
                Ok(first) => {
                    for (entry, offset) in batch.into_iter().zip(first..) {
                        entry.settle(Ok(BackendOffset { partition, offset }));
                    }
                }
                // The broker's limit is lower than usual, and each event alone may be within it.
                Err(fault) if fault.kind == FaultKind::TooLarge && batch.len() > 1 => {
                    batch_bytes /= 2;
                    self.queues.serve(&line, |line| {
                        batch.into_iter().rev().for_each(|entry| line.push_front(entry));
                        Some(())
                    });
                }
                Err(fault) => {
                    // Those behind must not overtake events that their caller may send again.
                    let is_passing = fault.kind == FaultKind::Unavailable;
                    let take = |line: &mut _| Some(std::mem::take(line));
                    let behind = is_passing.then(|| self.queues.serve(&line, take)).flatten();
                    for entry in batch.into_iter().chain(behind.unwrap_or_default()) {
                        entry.settle(Err(fault.clone()));
                    }
                }
            }
        }
    }

    fn request(&self, topic: &Topic, queue: &Queue, batch: &[Entry]) -> Request {
        let send = |code| Request::send(code, &self.client.groups.send, &topic.name, queue.id);
        let request = if let [only] = batch {
            let Outbound { body, properties } = only.message();
            send(ask::SEND).with("i", properties).with_body(body)
        } else {
            let mut body = Vec::new();
            batch.iter().for_each(|entry| entry.message().put_in(&mut body));
            send(ask::SEND_BATCH).with("m", true).with_body(body)
        };
        // The topic is its own model, so that one broker cannot create it with other queues than ours.
        request.with("c", &topic.name).with("d", 1)
    }

    /// Returns the offset of the batch's first message.
    async fn send(
        &self,
        topic: &Topic,
        queue: &Queue,
        request: &Request,
        due: Instant,
    ) -> Result<u64, Setback> {
        let client = &self.client;
        let link = client.broker(&queue.broker, Traffic::Writes).await.map_err(Setback::Passing)?;
        let response = link.call(request, due).await.map_err(Setback::Final)?;
        match response.code {
            said::NO_TOPIC => {
                topic.restore(client, &queue.broker).await.map_err(Setback::Passing)?;
                Err(Setback::Passing(refusal(&response)))
            }
            said::BUSY | said::STORE_UNAVAILABLE | said::GOING_AWAY => {
                Err(Setback::Passing(refusal(&response)))
            }
            // Also fails a message that is stored, but not yet flushed or copied as configured.
            _ => first_offset(response).map_err(Setback::Final),
        }
    }

    /// Repeats an attempt while that is safe, may help, and there is time.
    async fn persist<T>(
        &self,
        due: Instant,
        mut attempt: impl AsyncFnMut() -> Result<T, Setback>,
    ) -> Result<T, Fault> {
        let (mut backoff, mut last) = (self.client.backoff(), None);
        while Instant::now() < due {
            match task::until(due, attempt()).await {
                Some(Ok(done)) => return Ok(done),
                Some(Err(Setback::Passing(fault))) if fault.kind == FaultKind::Unavailable => {
                    last = Some(fault);
                    task::until(due, backoff.wait()).await;
                }
                Some(Err(Setback::Passing(fault) | Setback::Final(fault))) => return Err(fault),
                None => break,
            }
        }
        Err(last.unwrap_or_else(late))
    }
}

enum Setback {
    /// Nothing was stored.
    Passing(Fault),
    /// Another attempt could store the events twice.
    Final(Fault),
}

/// At least one entry, unless the line is empty. A broker would not deal a batch out to Lite Topics.
fn take_batch(line: &mut VecDeque<Entry>, bytes_max: usize) -> Option<Vec<Entry>> {
    let mut bytes = 0;
    let fitting = line.iter().take_while(|entry| {
        bytes += entry.event().json().len();
        bytes <= bytes_max && entry.write.lites.is_empty()
    });
    let len = fitting.count().max(1);
    (!line.is_empty()).then(|| line.drain(..len).collect())
}

fn first_offset(response: Response) -> Result<u64, Fault> {
    Ok(accepted(response)?.number("queueOffset")?)
}

fn late() -> Fault {
    unavailable("RocketMQ did not confirm the write in time")
}
