//! Sends events. An event waits in two backlogs: its topic's, until the route is known, and then
//! its queue's.
//!
//! A broker handles one connection's requests in any order, so each queue has one batch in flight,
//! and what arrives meanwhile forms the next. A batch is sent again only if it is known not to be
//! stored.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::rc::Rc;
use std::time::Instant;

use millrace_core::{BackendOffset, Name};
use tokio::task::spawn_local;

use super::client::Client;
use super::error::{Result, ensure_ok, response_error, unavailable};
use super::pool::Traffic;
use super::topic::{Queue, Topic};
use super::wire::{
    OutboundMessage, REQUEST_BYTES_MAX, Request, Response, request_code, response_code,
};
use super::{lite, task};
use crate::{BackendError, ErrorKind, OutgoingEvent, ProduceId, Report, Reporter};

/// Well below a broker's default limit of 4 MiB, which holds for a batch as a whole.
const BATCH_BYTES: usize = 512 << 10;
/// Leaves room in a frame for the header.
const EVENT_BYTES_MAX: usize = REQUEST_BYTES_MAX - (64 << 10);
/// A longer key is not sent for the broker's index.
const KEY_BYTES_MAX: usize = 255;

/// One call of `produce`. Its events share it, and it sends its report when the last of them is
/// dropped.
struct Write {
    id: ProduceId,
    deadline: Instant,
    events: Vec<OutgoingEvent>,
    /// For Lite Topics, the properties and the body of each event's message. Otherwise empty.
    lite_messages: Vec<(String, Vec<u8>)>,
    results: RefCell<Vec<Option<Result<BackendOffset>>>>,
    report: Reporter,
}

impl Write {
    fn fail(&self, error: &BackendError) {
        self.results.borrow_mut().fill(Some(Err(error.clone())));
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        let results = self.results.take().into_iter();
        let results = results.map(|it| it.unwrap_or_else(|| Err(timed_out())));
        (self.report)(Report::Produced(self.id, results.collect()));
    }
}

/// One event of a write.
struct Entry {
    write: Rc<Write>,
    index: usize,
}

impl Entry {
    fn event(&self) -> &OutgoingEvent {
        &self.write.events[self.index]
    }

    fn complete(self, result: Result<BackendOffset>) {
        self.write.results.borrow_mut()[self.index] = Some(result);
    }

    /// A structured CloudEvent, which RocketMQ's tools can find by its key.
    fn message(&self) -> OutboundMessage<'_> {
        if let Some((properties, body)) = self.write.lite_messages.get(self.index) {
            return OutboundMessage { body: body.into(), properties: properties.clone() };
        }
        let event = self.event();
        let mut message = OutboundMessage {
            body: millrace_core::into_bytes(event.view().json()),
            properties: String::new(),
        };
        message.push_property("content-type", "application/cloudevents+json");
        if let Some(key) = event.key().filter(|key| key.len() <= KEY_BYTES_MAX) {
            message.push_property("KEYS", &key);
        }
        message
    }
}

/// A FIFO backlog for each key. A backlog exists, and has a task, only until it is found empty.
struct Backlogs<K, T>(RefCell<HashMap<K, VecDeque<T>>>);

impl<K: Clone + Eq + Hash, T> Backlogs<K, T> {
    /// Appends items. Returns whether the backlog is new, and so needs a task.
    fn push(&self, key: &K, items: impl IntoIterator<Item = T>) -> bool {
        let mut backlogs = self.0.borrow_mut();
        let is_new = !backlogs.contains_key(key);
        backlogs.entry(key.clone()).or_default().extend(items);
        is_new
    }

    /// Runs `take` on a backlog, and removes the backlog if that returns `None`.
    fn take_with<R>(&self, key: &K, take: impl FnOnce(&mut VecDeque<T>) -> Option<R>) -> Option<R> {
        let mut backlogs = self.0.borrow_mut();
        let taken = take(backlogs.get_mut(key)?);
        if taken.is_none() {
            backlogs.remove(key);
        }
        taken
    }
}

pub(super) struct Writer {
    client: Rc<Client>,
    topics: Backlogs<String, Rc<Write>>,
    queues: Backlogs<(String, Queue), Entry>,
}

impl Writer {
    pub(super) fn new(client: Rc<Client>) -> Self {
        Self { client, topics: Backlogs(RefCell::default()), queues: Backlogs(RefCell::default()) }
    }

    pub(super) fn write(
        self: &Rc<Self>,
        id: ProduceId,
        topic: &Name,
        events: Vec<OutgoingEvent>,
        started_at: Instant,
    ) {
        let client = &self.client;
        let results = RefCell::new(vec![None; events.len()]);
        let deadline = started_at + client.options.produce_timeout;
        let mut write = Write {
            id,
            deadline,
            events,
            lite_messages: Vec::new(),
            results,
            report: client.report.clone(),
        };
        let prepared = client.name_of(topic).and_then(|(name, is_lite)| {
            let lite_messages = write.events.iter().filter(|_| is_lite).map(lite::write);
            write.lite_messages = lite_messages.collect::<Result<_, _>>()?;
            Ok((client.topics.get(name), is_lite))
        });
        let (topic, is_lite) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return write.fail(&error),
        };
        topic.is_lite.set(topic.is_lite.get() || is_lite);
        if self.topics.push(&topic.name, [Rc::new(write)]) {
            spawn_local(self.clone().serve_topic(topic));
        }
    }

    async fn serve_topic(self: Rc<Self>, topic: Rc<Topic>) {
        while let Some(write) = self.topics.take_with(&topic.name, VecDeque::pop_front) {
            let locate = async || self.queues_of(&topic).await.map_err(SendError::Retryable);
            match self.retry_until(write.deadline, locate).await {
                Ok(queues) => self.assign_to_queues(&topic, &queues, &write),
                Err(error) => write.fail(&error),
            }
        }
    }

    /// Returns the topic's writable queues, of which there is at least one.
    async fn queues_of(&self, topic: &Rc<Topic>) -> Result<Vec<Queue>> {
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

    fn assign_to_queues(self: &Rc<Self>, topic: &Rc<Topic>, queues: &[Queue], write: &Rc<Write>) {
        let mut by_queue: Vec<_> = queues.iter().map(|_| Vec::new()).collect();
        for (index, event) in write.events.iter().enumerate() {
            let entry = Entry { write: write.clone(), index };
            if event.json_len() > EVENT_BYTES_MAX {
                let message = format!("a RocketMQ frame holds an event of {EVENT_BYTES_MAX} bytes");
                entry.complete(Err(BackendError { kind: ErrorKind::TooLarge, message }));
            } else {
                let key = event.key().unwrap_or_default();
                let index = if write.lite_messages.is_empty() {
                    crc32fast::hash(key.as_bytes()) as usize % queues.len()
                } else {
                    lite::queue_of(&key, queues.len())
                };
                by_queue[index].push(entry);
            }
        }
        for (queue, entries) in
            queues.iter().zip(by_queue).filter(|(_, entries)| !entries.is_empty())
        {
            if self.queues.push(&(topic.name.clone(), queue.clone()), entries) {
                spawn_local(self.clone().serve_queue(topic.clone(), queue.clone()));
            }
        }
    }

    async fn serve_queue(self: Rc<Self>, topic: Rc<Topic>, queue: Queue) {
        let (key, partition) = ((topic.name.clone(), queue.clone()), queue.partition());
        let mut batch_bytes = BATCH_BYTES;
        while let Some(batch) =
            self.queues.take_with(&key, |backlog| take_batch(backlog, batch_bytes))
        {
            let request = self.request(&topic, &queue, &batch);
            let deadline = batch[0].write.deadline;
            let send = async || self.send(&topic, &queue, &request, deadline).await;
            match self.retry_until(deadline, send).await {
                Ok(first) => {
                    for (entry, offset) in batch.into_iter().zip(first..) {
                        entry.complete(Ok(BackendOffset { partition, offset }));
                    }
                }
                // The broker's limit is lower than usual, and each event alone may be within it.
                Err(error) if error.kind == ErrorKind::TooLarge && batch.len() > 1 => {
                    batch_bytes /= 2;
                    self.queues.take_with(&key, |backlog| {
                        batch.into_iter().rev().for_each(|entry| backlog.push_front(entry));
                        Some(())
                    });
                }
                Err(error) => {
                    // Later events must not overtake those that the caller may send again, so they
                    // fail too.
                    let is_transient = error.kind == ErrorKind::Unavailable;
                    let take = |backlog: &mut _| Some(std::mem::take(backlog));
                    let behind = is_transient.then(|| self.queues.take_with(&key, take)).flatten();
                    for entry in batch.into_iter().chain(behind.unwrap_or_default()) {
                        entry.complete(Err(error.clone()));
                    }
                }
            }
        }
    }

    fn request(&self, topic: &Topic, queue: &Queue, batch: &[Entry]) -> Request {
        let send = |code| Request::send(code, &self.client.groups.send, &topic.name, queue.id);
        let request = if let [only] = batch {
            let OutboundMessage { body, properties } = only.message();
            send(request_code::SEND).with("i", properties).with_body(body)
        } else {
            let mut body = Vec::new();
            batch.iter().for_each(|entry| entry.message().append_to(&mut body));
            send(request_code::SEND_BATCH).with("m", true).with_body(body)
        };
        // The topic is its own template, so that a broker cannot auto-create it with a different
        // queue count.
        request.with("c", &topic.name).with("d", 1)
    }

    /// Returns the offset of the batch's first message.
    async fn send(
        &self,
        topic: &Topic,
        queue: &Queue,
        request: &Request,
        deadline: Instant,
    ) -> Result<u64, SendError> {
        let client = &self.client;
        let connection =
            client.broker(&queue.broker, Traffic::Writes).await.map_err(SendError::Retryable)?;
        let response = connection.call_until(request, deadline).await.map_err(SendError::Fatal)?;
        match response.code {
            response_code::NO_TOPIC => {
                topic.restore(client, &queue.broker).await.map_err(SendError::Retryable)?;
                Err(SendError::Retryable(response_error(&response)))
            }
            response_code::BUSY | response_code::STORE_UNAVAILABLE | response_code::GOING_AWAY => {
                Err(SendError::Retryable(response_error(&response)))
            }
            // This also fails a message that is stored, but not yet flushed or replicated as
            // configured.
            _ => first_offset(response).map_err(SendError::Fatal),
        }
    }

    /// Retries an attempt while that is safe, may help, and the deadline has not passed.
    async fn retry_until<T>(
        &self,
        deadline: Instant,
        mut attempt: impl AsyncFnMut() -> Result<T, SendError>,
    ) -> Result<T> {
        let (mut backoff, mut last) = (self.client.backoff(), None);
        while Instant::now() < deadline {
            match task::until(deadline, attempt()).await {
                Some(Ok(done)) => return Ok(done),
                Some(Err(SendError::Retryable(error))) if error.kind == ErrorKind::Unavailable => {
                    last = Some(error);
                    task::until(deadline, backoff.wait()).await;
                }
                Some(Err(SendError::Retryable(error) | SendError::Fatal(error))) => {
                    return Err(error);
                }
                None => break,
            }
        }
        Err(last.unwrap_or_else(timed_out))
    }
}

enum SendError {
    /// Nothing was stored, so the request may be sent again.
    Retryable(BackendError),
    /// Another attempt could store the events twice.
    Fatal(BackendError),
}

/// Takes at least one entry, unless the backlog is empty. Messages for Lite Topics go singly, since
/// a broker does not distribute a batch to them.
fn take_batch(backlog: &mut VecDeque<Entry>, bytes_max: usize) -> Option<Vec<Entry>> {
    let mut bytes = 0;
    let fitting = backlog.iter().take_while(|entry| {
        bytes += entry.event().json_len();
        bytes <= bytes_max && entry.write.lite_messages.is_empty()
    });
    let len = fitting.count().max(1);
    (!backlog.is_empty()).then(|| backlog.drain(..len).collect())
}

fn first_offset(response: Response) -> Result<u64> {
    Ok(ensure_ok(response)?.number("queueOffset")?)
}

fn timed_out() -> BackendError {
    unavailable("RocketMQ did not confirm the write in time")
}
