//! Events on their way to the backend: those of publishers who wait, and those forwarded from the log.
//!
//! Each topic has a *lane*. An idle one sends at once. While a batch is under way, the next gathers
//! until it is full or old. A publisher hears of a failure; a forwarded event is sent again, and so is
//! everything after it, which keeps the order.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use millrace_core::{
    ApiError, BackendOffset, Delivery, DeliveryUpdate, ErrorCode, EventBuf, Millis, Name,
    Publisher, Request,
};

use super::{Link, NO_REQUEST_ID};
use crate::{Fault, FaultKind, Outgoing, ProduceId};

/// How long a publish may wait for its turn, and then how long for the backend.
pub const PRODUCE_TIMEOUT: Duration = Duration::from_secs(8);

/// Forwarding takes no more from the logs while it holds this much. Publishers have their own credit.
const FORWARD_BYTES_MAX: usize = 32 << 20;

/// When the backend has stored nothing of what waits for this long, forwarding takes events from the
/// logs only once in this time. They could only queue up, and each would cost its shard a wake-up.
const STALL_MS: u64 = 100;

const FIRST_RETRY_MS: u64 = 50;

type Outcome = Result<BackendOffset, Fault>;

#[derive(Default)]
pub(super) struct Writes {
    lanes: HashMap<Name, Lane>,
    /// The lanes that have something queued, in the order in which they get to send.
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
    is_draining: bool,
}

#[derive(Default)]
struct Lane {
    /// Each with when it came.
    queue: VecDeque<(Millis, Item)>,
    queued_events: usize,
    flights: VecDeque<Flight>,
    /// It is in `Writes::waiting`.
    is_waiting: bool,
    /// Forwarded events to send again, once the flights behind the first of them are back.
    failed: Vec<Delivery>,
    retry_ms: u64,
    retry_at: Millis,
}

enum Item {
    Publish(Vec<EventBuf>, Publisher),
    Forward(Delivery),
}

struct Flight {
    id: ProduceId,
    /// Whom to tell, each with how many of the events are theirs.
    publishers: Vec<(Publisher, usize)>,
    deliveries: Vec<Delivery>,
    outcomes: Option<Vec<Outcome>>,
}

impl Writes {
    /// From when forwarding takes more events from the logs, unless it has to hear something first.
    pub(super) fn takes_more_at(&self, now: Millis) -> Option<Millis> {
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
        events: Vec<EventBuf>,
        publisher: Publisher,
        link: &Link,
    ) {
        self.enqueue(&topic, Item::Publish(events, publisher), link.now);
    }

    pub(super) fn forward(&mut self, delivery: Delivery, now: Millis) {
        if self.forward_bytes == 0 {
            self.progressed_at = now;
        }
        self.taken_at = now;
        self.forward_bytes += delivery.event().json().len();
        self.enqueue(&delivery.topic.clone(), Item::Forward(delivery), now);
    }

    fn enqueue(&mut self, topic: &Name, item: Item, now: Millis) {
        let lane = self.lanes.entry(topic.clone()).or_default();
        lane.queued_events += item.events();
        lane.queue.push_back((now, item));
        if !std::mem::replace(&mut lane.is_waiting, true) {
            self.waiting.push_back(topic.clone());
        }
    }

    /// Sends the batches that are due. Returns when the next is.
    pub(super) fn turn(&mut self, link: &mut Link) -> Millis {
        let (mut due, mut served) = (Millis(u64::MAX), Vec::new());
        for _ in 0..self.waiting.len() {
            let topic = self.waiting.pop_front().expect("they were just counted");
            let mut lane = self.lanes.remove(&topic).expect("a waiting lane exists");
            lane.refuse_hopeless(link);
            let flights = lane.flights.len();
            while self.due_at(&lane, link).is_some_and(|at| at <= link.now) {
                self.last_id += 1;
                lane.send(ProduceId(self.last_id), &topic, link);
                self.topics.insert(ProduceId(self.last_id), topic.clone());
                self.paused_until = link.now.after(link.tuning.throttle_ms);
            }
            due = [self.due_at(&lane, link), lane.deadline()]
                .into_iter()
                .flatten()
                .fold(due, Millis::min);
            lane.is_waiting = !lane.queue.is_empty();
            match lane.is_waiting {
                // Under a throttle, those that have not had a turn come first.
                true if lane.flights.len() > flights => served.push(topic.clone()),
                true => self.waiting.push_back(topic.clone()),
                false => {}
            }
            if !lane.is_empty() {
                self.lanes.insert(topic, lane);
            }
        }
        self.waiting.extend(served);
        due
    }

    /// When a lane may send, unless it has to hear something first.
    fn due_at(&self, lane: &Lane, link: &Link) -> Option<Millis> {
        let (since, first) =
            lane.queue.front().filter(|_| lane.failed.is_empty() && link.fault.is_none())?;
        if self.is_draining {
            return matches!(first, Item::Publish(..)).then_some(link.now);
        }
        let is_ready = lane.flights.is_empty() || lane.queued_events >= link.tuning.batch_events;
        let ready_at = if is_ready { *since } else { since.after(link.tuning.batch_timeout_ms) };
        Some(ready_at.max(lane.retry_at).max(self.paused_until))
    }

    /// `note` hears of each event that a publisher is told is stored.
    pub(super) fn on_produced(
        &mut self,
        id: ProduceId,
        outcomes: Vec<Outcome>,
        link: &mut Link,
        mut note: impl FnMut(&Name, BackendOffset),
    ) {
        let topic = self.topics.remove(&id).expect("a backend reports on a write once");
        let lane = self.lanes.get_mut(&topic).expect("a lane lives while it has flights");
        let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
        if failed < outcomes.len() {
            self.progressed_at = link.now;
        }
        link.status.stats.produced.add(outcomes.len() - failed);
        link.status.stats.produce_failed.add(failed);
        let flight =
            lane.flights.iter_mut().find(|flight| flight.id == id).expect("a write has its flight");

        let mut rest = &outcomes[..];
        for (publisher, count) in flight.publishers.drain(..) {
            let own = rest.split_off(..count).expect("a backend reports on each event");
            own.iter().flatten().for_each(|origin| note(&topic, *origin));
            link.core.answer_publisher(publisher, verdict(own));
        }
        flight.outcomes = Some(outcomes);
        while let Some(flight) = lane.flights.pop_front_if(|flight| flight.outcomes.is_some()) {
            self.forward_bytes -= lane.settle(flight, link);
        }
        if lane.flights.is_empty() && !lane.failed.is_empty() {
            lane.retry(link);
            self.waiting.extend((!std::mem::replace(&mut lane.is_waiting, true)).then_some(topic));
        } else if lane.is_empty() {
            self.lanes.remove(&topic);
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

impl Lane {
    fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.flights.is_empty()
    }

    fn pop(&mut self) -> Option<Item> {
        let (_, item) = self.queue.pop_front()?;
        self.queued_events -= item.events();
        Some(item)
    }

    /// When its first publisher has waited too long.
    fn deadline(&self) -> Option<Millis> {
        let (since, Item::Publish(..)) = self.queue.front()? else { return None };
        Some(since.after(PRODUCE_TIMEOUT.as_millis() as u64))
    }

    fn refuse_hopeless(&mut self, link: &mut Link) {
        while self.deadline().is_some_and(|at| at <= link.now || link.fault.is_some())
            && let Some(Item::Publish(events, publisher)) = self.pop()
        {
            link.status.stats.produce_failed.add(events.len());
            let throttled = || {
                ApiError::new(
                    ErrorCode::BackendUnavailable,
                    "millrace.adapter.throttle lets no more through",
                )
            };
            link.core.answer_publisher(
                publisher,
                Err(link.fault.as_ref().map_or_else(throttled, refusal)),
            );
        }
    }

    fn send(&mut self, id: ProduceId, topic: &Name, link: &mut Link) {
        let mut flight =
            Flight { id, publishers: Vec::new(), deliveries: Vec::new(), outcomes: None };
        let mut events = Vec::new();
        while events.len() < link.tuning.batch_events
            && let Some(item) = self.pop()
        {
            match item {
                Item::Publish(drafts, publisher) => {
                    flight.publishers.push((publisher, drafts.len()));
                    events.extend(drafts.into_iter().map(Outgoing::Published));
                }
                Item::Forward(delivery) => {
                    events.push(Outgoing::Forwarded(
                        delivery.stored().expect("it forwards its own logs").clone(),
                    ));
                    flight.deliveries.push(delivery);
                }
            }
        }
        self.flights.push_back(flight);
        link.backend.produce(id, topic, events);
    }

    /// Acks what the backend has, up to the first event that must go again. Returns its JSON bytes.
    fn settle(&mut self, flight: Flight, link: &mut Link) -> usize {
        let (mut acked, mut bytes) = (Vec::new(), 0);
        for (delivery, outcome) in
            flight.deliveries.into_iter().zip(flight.outcomes.into_iter().flatten())
        {
            let is_final = outcome
                .as_ref()
                .err()
                .is_none_or(|fault| matches!(fault.kind, FaultKind::TooLarge | FaultKind::Invalid));
            if !is_final || !self.failed.is_empty() {
                self.failed.push(delivery);
                continue;
            }
            (bytes, self.retry_ms) = (bytes + delivery.event().json().len(), 0);
            let (Err(fault), id) = (outcome, delivery.id) else {
                acked.push(delivery.id);
                continue;
            };
            tracing::warn!(topic = ?delivery.topic, offset = delivery.offset().0, %fault, "the backend will not take an event");
            // A letter about a letter would be refused too, and so on for ever.
            if delivery.topic.is_dead_letters() {
                link.status.stats.letters_refused.add(1);
                acked.push(id);
            } else {
                link.request(
                    NO_REQUEST_ID,
                    Request::UpdateDelivery { id, attempt: None, update: DeliveryUpdate::Reject },
                );
            }
        }
        if !acked.is_empty() {
            link.request(NO_REQUEST_ID, Request::Ack(acked));
        }
        bytes
    }

    fn retry(&mut self, link: &Link) {
        self.retry_ms = (2 * self.retry_ms).max(FIRST_RETRY_MS).min(link.tuning.retry_interval_ms);
        self.retry_at = link.now.after(self.retry_ms);
        self.queued_events += self.failed.len();
        self.failed
            .drain(..)
            .rev()
            .for_each(|it| self.queue.push_front((link.now, Item::Forward(it))));
    }
}

/// A refusal other than 503 says that nothing was stored, so a batch gets one only if that is so.
fn verdict(outcomes: &[Outcome]) -> Result<BackendOffset, ApiError> {
    let last = outcomes.last().expect("a publish has an event");
    let Some(fault) = outcomes.iter().find_map(|outcome| outcome.as_ref().err()) else {
        return last.clone().map_err(|fault| refusal(&fault));
    };
    let kinds: BTreeSet<_> =
        outcomes.iter().map(|it| it.as_ref().err().map(|fault| fault.kind as u8)).collect();
    match kinds.len() {
        1 => Err(refusal(fault)),
        _ => Err(ApiError::new(
            ErrorCode::BackendUnavailable,
            format!("the backend may have stored a part of the batch: {fault}"),
        )),
    }
}

fn refusal(fault: &Fault) -> ApiError {
    let code = match fault.kind {
        FaultKind::Unavailable => ErrorCode::BackendUnavailable,
        FaultKind::Denied => ErrorCode::BackendDenied,
        FaultKind::TooLarge => ErrorCode::TooLarge,
        FaultKind::Invalid => ErrorCode::InvalidParameter,
    };
    ApiError::new(code, &*fault.message)
}
