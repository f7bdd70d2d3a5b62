//! Reads all of a topic's queues on one broker, which keeps the position.
//!
//! A popped message is invisible for a while, and then comes again unless it was acked. It is acked
//! only when the caller has stored it, and kept invisible until then.

use std::collections::HashMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use millrace_core::BackendOffset;
use tokio::time::sleep;

use super::client::call_as;
use super::fault::{accepted, refusal};
use super::link::PATIENCE;
use super::parcel::{Courier, HOLD, HOLD_PATIENCE, Parcel};
use super::pool::Traffic;
use super::seek::{Position, Seeker, Start};
use super::task;
use super::topic::{Queue, RETRY_QUEUE};
use super::wire::{Message, Receipt, Request, Response, ask, said};
use crate::Fault;

/// The most that a broker allows.
const MESSAGES_MAX: u32 = 32;
/// Also how long the messages that were in flight at a crash are delayed.
const INVISIBLE: Duration = Duration::from_secs(15);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(4);
/// The hold until the tail has caught up. Without any, a busy broker may answer without looking.
const SHORT_HOLD: Duration = Duration::from_secs(1);

/// Puts our group at `start`, unless it has a position in that queue already, which then counts.
pub(super) async fn seat_group(courier: &Courier, mut start: Start) -> Result<Start, Fault> {
    let (group, seeker) = (&courier.client.groups.pop, Seeker::new(courier, &start.queue).await?);
    let call = |request| call_as(group, &seeker.link, request, Instant::now() + PATIENCE);
    let kept = call(seeker.about(ask::GROUP_OFFSET).with("setZeroIfNotFound", false)).await?;
    if kept.code == said::NOT_FOUND {
        // A broker creates a missing group for a pull, which needs no admin, and not for what follows.
        seeker.pull(group, start.end, 1, Duration::ZERO).await?;
        let set = seeker.about(ask::SET_GROUP_OFFSET).with("commitOffset", start.position.next);
        accepted(call(set).await?)?;
    } else {
        let next = accepted(kept)?.number("offset")?;
        (start.position, start.gone) = (Position { next, stored_at: None }, 0);
    }
    Ok(start)
}

/// `goals` has the end of each queue, by its id, in which the group is behind.
pub(super) async fn read(courier: Courier, reader: u32, broker: Rc<str>, goals: HashMap<u32, u64>) {
    let mut popper = Popper { courier, reader, broker, goals, rest: 0 };
    let mut receipts = Vec::new();
    loop {
        // The next pop need not wait for the last one's acks.
        let began = Instant::now();
        let pop = popper.courier.insist(reader, async |has_failed| popper.pop(has_failed).await);
        let acks = join_all(receipts.iter().map(|receipt| popper.ack(receipt)));
        let (response, _) = join(pop, acks).await;
        let Some(response) = response else {
            receipts.clear();
            popper.await_return().await;
            continue;
        };
        receipts = popper.take(&response).await;
        if response.body.is_empty() {
            sleep(popper.courier.idle_pause(&response).saturating_sub(began.elapsed())).await;
        }
    }
}

struct Popper {
    courier: Courier,
    reader: u32,
    broker: Rc<str>,
    goals: HashMap<u32, u64>,
    /// How many more messages the broker had at the last pop.
    rest: u64,
}

impl Popper {
    /// There is no response if the broker has left the topic.
    async fn pop(&self, has_failed: bool) -> Result<Option<Response>, Fault> {
        let Courier { client, topic, .. } = &self.courier;
        if !self.is_listed() {
            return Ok(None);
        }
        let is_current = self.goals.is_empty() && self.rest == 0 && !has_failed;
        let hold = if is_current { HOLD } else { SHORT_HOLD };
        let request = Request::new(ask::POP)
            .with("topic", &topic.name)
            .with("queueId", -1) // All of them.
            .with("maxMsgNums", MESSAGES_MAX)
            .with("invisibleTime", INVISIBLE.as_millis())
            .with("pollTime", hold.as_millis())
            .with("bornTime", 0) // The broker's own, so that clocks need not agree.
            .with("initMode", 0) // Where the group has no position, the oldest message.
            .with("expType", "TAG")
            .with("exp", "*");
        let link = client.broker(&self.broker, Traffic::Reads).await?;
        let due = Instant::now() + HOLD_PATIENCE;
        let response = call_as(&client.groups.pop, &link, request, due).await?;
        match response.code {
            said::OK | said::NOTHING_NEW | said::POLL_EXPIRED | said::NO_TOPIC => {
                Ok(Some(response))
            }
            _ => Err(refusal(&response)),
        }
    }

    /// A broker that has left the topic holds its tail back no longer.
    async fn await_return(&mut self) {
        self.goals.clear();
        self.deliver(&[], 0, 0).await;
        loop {
            let changed = self.courier.topic.changed.notified();
            if self.is_listed() {
                return;
            }
            changed.await;
        }
    }

    fn is_listed(&self) -> bool {
        self.courier.topic.is_readable(&Queue { broker: self.broker.clone(), id: 0 })
    }

    /// Delivers a response's messages, and returns their receipts once all are stored.
    async fn take(&mut self, response: &Response) -> Vec<Receipt> {
        let group = &self.courier.client.groups.pop;
        let (mut messages, mut receipts, mut garbled) = (Vec::new(), Vec::new(), 0);
        for message in Message::decode_all(response.body.clone()) {
            match message.and_then(|it| Ok((Receipt::of(&it, response, &self.broker, group)?, it)))
            {
                Ok((receipt, message)) => {
                    let id = if receipt.is_retry() { RETRY_QUEUE } else { message.queue };
                    if self.goals.get(&id).is_some_and(|end| message.offset + 1 >= *end) {
                        self.goals.remove(&id);
                    }
                    let queue = Queue { broker: self.broker.clone(), id: id.min(RETRY_QUEUE) };
                    let origin =
                        BackendOffset { partition: queue.partition(), offset: message.offset };
                    messages.push((message, origin));
                    receipts.push(receipt);
                }
                Err(_) => garbled += 1,
            }
        }
        if response.body.is_empty()
            && let Err(fault) = self.review_goals().await
        {
            tracing::debug!(topic = self.courier.topic.name, "cannot read: {fault}");
        }

        self.rest = response.number("restNum").unwrap_or(0);
        let mut delivery = pin!(self.deliver(&messages, garbled, self.rest));
        // A renewal is never cut short, since its answer holds the only receipt that then counts.
        while task::until(Instant::now() + RENEWAL_INTERVAL, &mut delivery).await.is_none() {
            let renewals = join_all(receipts.iter_mut().map(|receipt| self.renew(receipt))).await;
            if let Some(fault) = renewals.into_iter().find_map(Result::err) {
                tracing::debug!(
                    topic = self.courier.topic.name,
                    "a message may come twice: {fault}"
                );
            }
        }
        receipts
    }

    /// An empty answer proves nothing, since a busy broker gives one too. But what is below a goal may
    /// be in flight from an earlier run, or lost, so the group's position decides.
    async fn review_goals(&mut self) -> Result<(), Fault> {
        let Courier { client, topic, .. } = &self.courier;
        for (id, goal) in self.goals.clone() {
            let about = |code| Request::new(code).with("topic", &topic.name).with("queueId", id);
            let position = about(ask::GROUP_OFFSET).with("consumerGroup", &client.groups.pop);
            let end = self.ask(&about(ask::END_OFFSET)).await?.number("offset")?;
            if end < goal || self.ask(&position).await?.number("offset")? >= goal {
                self.goals.remove(&id);
            }
        }
        Ok(())
    }

    async fn deliver(&self, messages: &[(Message, BackendOffset)], garbled: u64, rest: u64) {
        let mut parcel = Parcel::default();
        parcel.fetched.unreadable = garbled;
        for (index, (message, origin)) in messages.iter().enumerate() {
            if parcel.is_full() {
                parcel.fetched.lag = rest + (messages.len() - index) as u64;
                self.courier.deliver(self.reader, std::mem::take(&mut parcel)).await;
            }
            self.courier.pack(&mut parcel, message, *origin);
        }
        (parcel.fetched.lag, parcel.fetched.is_caught_up) = (rest, self.goals.is_empty());
        self.courier.deliver(self.reader, parcel).await;
    }

    async fn renew(&self, receipt: &mut Receipt) -> Result<(), Fault> {
        let request = self.about(receipt, ask::SET_INVISIBLE_TIME);
        let response = self.ask(&request.with("invisibleTime", INVISIBLE.as_millis())).await?;
        Ok(receipt.renew(&response)?)
    }

    async fn ack(&self, receipt: &Receipt) {
        let request = self.about(receipt, ask::ACK);
        let (began, mut backoff) = (Instant::now(), self.courier.client.backoff());
        while let Err(fault) = self.ask(&request).await {
            if began.elapsed() > INVISIBLE {
                let topic = &self.courier.topic.name;
                return tracing::debug!(topic, "a message will come twice: {fault}");
            }
            backoff.wait().await;
        }
    }

    fn about(&self, receipt: &Receipt, code: i32) -> Request {
        receipt.request(code, &self.courier.client.groups.pop, &self.courier.topic.name)
    }

    async fn ask(&self, request: &Request) -> Result<Response, Fault> {
        let link = self.courier.client.broker(&self.broker, Traffic::Reads).await?;
        accepted(link.call(request, Instant::now() + INVISIBLE).await?)
    }
}
