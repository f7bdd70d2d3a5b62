//! Events on their way to the backend: those of publishers who wait, and those forwarded from the log.
//!
//! Each topic has a queue. An idle queue sends at once. While a batch is in flight, the next one
//! grows until it is full or old. A failure is returned to a publisher, while a forwarded event is
//! sent again with the later events of its key, which keeps their order.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;

use millrace_core::{
    ApiError, BackendOffset, Delivery, DeliveryUpdate, ErrorCode, EventBuf, Events, Millis, Name,
    Publisher, Request,
};

use super::{Context, NO_REQUEST_ID};
use crate::{BackendError, ErrorKind, OutgoingEvent, ProduceId};

/// How long a publish may wait in its queue, and then again how long for the backend.
pub const PRODUCE_TIMEOUT: Duration = Duration::from_secs(8);

/// Forwarding takes no more from the logs while it holds this much. Publishers have their own credit.
const FORWARD_BYTES_MAX: usize = 32 << 20;

/// When the backend has stored nothing for this long while events wait, forwarding takes events
/// from the logs only once per this time. They could only queue up, and each would cost its shard a
/// wake-up.
const STALL_MS: u64 = 100;

const FIRST_RETRY_MS: u64 = 50;

/// The least time between two warnings that forwarded events are sent again.
const WARNING_INTERVAL_MS: u64 = 10_000;

type EventResult = Result<BackendOffset, BackendError>;

#[derive(Default)]
pub(super) struct Writes {
    queues: HashMap<Name, TopicQueue>,
    /// The topics that have something queued, in the order in which they get to send.
    waiting: VecDeque<Name>,
    topics: BTreeMap<ProduceId, Name>,
    last_id: u64,
    forward_bytes: usize,
    /// The end of the throttle's pause.
    paused_until: Millis,
    /// When the backend last stored an event, or when forwarding last had nothing waiting.
    progressed_at: Millis,
    /// When forwarding last took events from the logs.
    taken_at: Millis,
    next_warning_at: Millis,
    is_draining: bool,
}

#[derive(Default)]
struct TopicQueue {
    /// Each item, with the time at which it was queued.
    items: VecDeque<(Millis, Item)>,
    queued_events: usize,
    in_flight: VecDeque<InFlightBatch>,
    /// The topic is in `Writes::waiting`.
    is_waiting: bool,
    /// Forwarded events to send again, once all batches in flight have completed.
    failed: Vec<Delivery>,
    /// The keys of those events. All events without one count as having the empty key.
    failed_keys: HashSet<String>,
    retry_ms: u64,
    retry_at: Millis,
}

enum Item {
    Publish(Vec<EventBuf>, Publisher),
    Forward(Delivery),
}

struct InFlightBatch {
    id: ProduceId,
    /// The publishers to answer, each with its number of events.
    publishers: Vec<(Publisher, usize)>,
    deliveries: Vec<Delivery>,
    results: Option<Vec<EventResult>>,
}

impl Writes {
    /// Returns when forwarding may take more events from the logs, or `None` if it must first wait
    /// for the backend.
    pub(super) fn next_intake_at(&self, now: Millis) -> Option<Millis> {
        let is_stalled = self.forward_bytes > 0 && now >= self.progressed_at.after(STALL_MS);
        let has_room = self.forward_bytes < FORWARD_BYTES_MAX && !self.is_draining;
        has_room.then(|| if is_stalled { self.taken_at.after(STALL_MS) } else { now })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.topics.is_empty()
    }

    pub(super) fn drain(&mut self) {
        self.is_draining = true;
    }

    pub(super) fn publish(
        &mut self,
        topic: Name,
        events: Events,
        publisher: Publisher,
        cx: &Context,
    ) {
        self.enqueue(&topic, Item::Publish(events.to_owned_events().collect(), publisher), cx.now);
    }

    pub(super) fn forward(&mut self, delivery: Delivery, now: Millis) {
        if self.forward_bytes == 0 {
            self.progressed_at = now;
        }
        self.taken_at = now;
        self.forward_bytes += delivery.event().json_len;
        self.enqueue(&delivery.topic.clone(), Item::Forward(delivery), now);
    }

    fn enqueue(&mut self, topic: &Name, item: Item, now: Millis) {
        let queue = self.queues.entry(topic.clone()).or_default();
        queue.queued_events += item.events();
        queue.items.push_back((now, item));
        if !std::mem::replace(&mut queue.is_waiting, true) {
            self.waiting.push_back(topic.clone());
        }
    }

    /// Sends the batches that are due. Returns when the next is.
    pub(super) fn turn(&mut self, cx: &mut Context) -> Millis {
        let (mut due, mut served) = (Millis(u64::MAX), Vec::new());
        for _ in 0..self.waiting.len() {
            let topic = self.waiting.pop_front().expect("they were just counted");
            let mut queue = self.queues.remove(&topic).expect("a waiting topic has a queue");
            queue.fail_expired_publishes(cx);
            let batches_before = queue.in_flight.len();
            while self.due_at(&queue, cx).is_some_and(|at| at <= cx.now) {
                self.last_id += 1;
                queue.send(ProduceId(self.last_id), &topic, cx);
                self.topics.insert(ProduceId(self.last_id), topic.clone());
                self.paused_until = cx.now.after(cx.config.throttle_ms);
            }
            due = [self.due_at(&queue, cx), queue.deadline()]
                .into_iter()
                .flatten()
                .fold(due, Millis::min);
            queue.is_waiting = !queue.items.is_empty();
            if queue.is_waiting && queue.in_flight.len() > batches_before {
                // Under a throttle, the topics that have not yet sent come first.
                served.push(topic.clone());
            } else if queue.is_waiting {
                self.waiting.push_back(topic.clone());
            }
            if !queue.is_empty() {
                self.queues.insert(topic, queue);
            }
        }
        self.waiting.extend(served);
        due
    }

    /// Returns when a queue may send its next batch, or `None` if it is empty or must first wait
    /// for the backend.
    fn due_at(&self, queue: &TopicQueue, cx: &Context) -> Option<Millis> {
        let (since, first) =
            queue.items.front().filter(|_| queue.failed.is_empty() && cx.outage.is_none())?;
        if self.is_draining {
            return matches!(first, Item::Publish(..)).then_some(cx.now);
        }
        let is_ready = queue.in_flight.is_empty() || queue.queued_events >= cx.config.batch_events;
        let ready_at = if is_ready { *since } else { since.after(cx.config.batch_timeout_ms) };
        Some(ready_at.max(queue.retry_at).max(self.paused_until))
    }

    /// Handles the results of a write. `on_confirmed` is called for each published event that was
    /// stored.
    pub(super) fn on_produced(
        &mut self,
        id: ProduceId,
        results: Vec<EventResult>,
        cx: &mut Context,
        mut on_confirmed: impl FnMut(&Name, BackendOffset),
    ) {
        let topic = self.topics.remove(&id).expect("a backend reports on a write once");
        let queue =
            self.queues.get_mut(&topic).expect("a queue exists while it has batches in flight");
        let failed = results.iter().filter(|result| result.is_err()).count();
        if failed < results.len() {
            self.progressed_at = cx.now;
        }
        cx.status.stats.produced.add(results.len() - failed);
        cx.status.stats.produce_failed.add(failed);
        let batch = queue
            .in_flight
            .iter_mut()
            .find(|batch| batch.id == id)
            .expect("a write in flight has a batch");

        let mut rest = &results[..];
        for (publisher, count) in batch.publishers.drain(..) {
            let own = rest.split_off(..count).expect("a backend reports on each event");
            own.iter().flatten().for_each(|backend_offset| on_confirmed(&topic, *backend_offset));
            cx.core.answer_publisher(publisher, publish_result(own));
        }
        if !batch.deliveries.is_empty()
            && self.next_warning_at <= cx.now
            && let Some(error) = results.iter().find_map(transient_error)
        {
            self.next_warning_at = cx.now.after(WARNING_INTERVAL_MS);
            tracing::warn!(?topic, failed, %error, "cannot forward some events; they will be sent again");
        }
        batch.results = Some(results);
        while let Some(batch) = queue.in_flight.pop_front_if(|batch| batch.results.is_some()) {
            self.forward_bytes -= queue.settle(batch, cx);
        }
        if queue.in_flight.is_empty() && !queue.failed.is_empty() {
            queue.retry(cx);
            self.waiting.extend((!std::mem::replace(&mut queue.is_waiting, true)).then_some(topic));
        } else if queue.is_empty() {
            self.queues.remove(&topic);
        }
    }
}

impl Item {
    fn events(&self) -> usize {
        match self {
            Self::Publish(events, _) => events.len(),
            Self::Forward(_) => 1,
        }
    }
}

impl TopicQueue {
    fn is_empty(&self) -> bool {
        self.items.is_empty() && self.in_flight.is_empty()
    }

    fn pop(&mut self) -> Option<Item> {
        let (_, item) = self.items.pop_front()?;
        self.queued_events -= item.events();
        Some(item)
    }

    /// When the first queued publish times out.
    fn deadline(&self) -> Option<Millis> {
        let (since, Item::Publish(..)) = self.items.front()? else { return None };
        Some(since.after(PRODUCE_TIMEOUT.as_millis() as u64))
    }

    fn fail_expired_publishes(&mut self, cx: &mut Context) {
        while self.deadline().is_some_and(|at| at <= cx.now || cx.outage.is_some())
            && let Some(Item::Publish(events, publisher)) = self.pop()
        {
            cx.status.stats.produce_failed.add(events.len());
            let throttled = "millrace.adapter.throttle lets no more through";
            let error = match &cx.outage {
                Some(outage) => to_api_error(outage),
                None => ApiError::new(ErrorCode::BackendUnavailable, throttled),
            };
            cx.core.answer_publisher(publisher, Err(error));
        }
    }

    fn send(&mut self, id: ProduceId, topic: &Name, cx: &mut Context) {
        let mut batch =
            InFlightBatch { id, publishers: Vec::new(), deliveries: Vec::new(), results: None };
        let mut events = Vec::new();
        while events.len() < cx.config.batch_events
            && let Some(item) = self.pop()
        {
            match item {
                Item::Publish(published, publisher) => {
                    batch.publishers.push((publisher, published.len()));
                    events.extend(published.into_iter().map(OutgoingEvent::Published));
                }
                Item::Forward(delivery) => {
                    events.push(to_outgoing(&delivery));
                    batch.deliveries.push(delivery);
                }
            }
        }
        self.in_flight.push_back(batch);
        cx.backend.produce(id, topic, events);
    }

    /// Acks the forwarded events that the backend has stored, except those that follow a failed
    /// event of their key. Returns the JSON bytes of the events that are settled.
    fn settle(&mut self, batch: InFlightBatch, cx: &mut Context) -> usize {
        let (mut acked, mut bytes) = (Vec::new(), 0);
        for (delivery, result) in
            batch.deliveries.into_iter().zip(batch.results.into_iter().flatten())
        {
            let has_failed = transient_error(&result).is_some();
            if has_failed || !self.failed.is_empty() {
                let event = to_outgoing(&delivery);
                let key = event.key().unwrap_or_default();
                if has_failed || self.failed_keys.contains(&*key) {
                    self.failed_keys.insert(key.into_owned());
                    self.failed.push(delivery);
                    continue;
                }
            }
            (bytes, self.retry_ms) = (bytes + delivery.event().json_len, 0);
            let (Err(error), id) = (result, delivery.id) else {
                acked.push(delivery.id);
                continue;
            };
            tracing::warn!(topic = ?delivery.topic, offset = delivery.offset().0, %error, "the backend permanently refuses an event");
            // The dead letter of a dead letter would be refused too, and so on for ever.
            if delivery.topic.is_dead_letters() {
                cx.status.stats.dead_letters_refused.add(1);
                acked.push(id);
            } else {
                cx.request(
                    NO_REQUEST_ID,
                    Request::UpdateDelivery { id, attempt: None, update: DeliveryUpdate::Reject },
                );
            }
        }
        if !acked.is_empty() {
            cx.request(NO_REQUEST_ID, Request::Ack(acked));
        }
        bytes
    }

    fn retry(&mut self, cx: &Context) {
        self.retry_ms = (2 * self.retry_ms).max(FIRST_RETRY_MS).min(cx.config.retry_interval_ms);
        self.retry_at = cx.now.after(self.retry_ms);
        self.queued_events += self.failed.len();
        self.failed_keys.clear();
        self.failed
            .drain(..)
            .rev()
            .for_each(|it| self.items.push_front((cx.now, Item::Forward(it))));
    }
}

fn to_outgoing(delivery: &Delivery) -> OutgoingEvent {
    OutgoingEvent::Forwarded(delivery.stored().expect("it forwards its own logs").clone())
}

/// The error of an event, if sending that again may succeed.
fn transient_error(result: &EventResult) -> Option<&BackendError> {
    result.as_ref().err().filter(|it| !matches!(it.kind, ErrorKind::TooLarge | ErrorKind::Invalid))
}

/// Returns the result of one publish. Any error other than 503 means that nothing was stored, so a
/// batch gets such an error only if all its events failed in the same way.
fn publish_result(results: &[EventResult]) -> Result<BackendOffset, ApiError> {
    let last = results.last().expect("a publish has an event");
    let Some(error) = results.iter().find_map(|result| result.as_ref().err()) else {
        return last.clone().map_err(|error| to_api_error(&error));
    };
    if results.iter().all(|result| result.as_ref().is_err_and(|other| other.kind == error.kind)) {
        return Err(to_api_error(error));
    }
    let message = format!("the backend may have stored a part of the batch: {error}");
    Err(ApiError::new(ErrorCode::BackendUnavailable, message))
}

fn to_api_error(error: &BackendError) -> ApiError {
    let code = match error.kind {
        ErrorKind::Unavailable => ErrorCode::BackendUnavailable,
        ErrorKind::Denied => ErrorCode::BackendDenied,
        ErrorKind::TooLarge => ErrorCode::TooLarge,
        ErrorKind::Invalid => ErrorCode::InvalidParameter,
    };
    ApiError::new(code, &*error.message)
}
