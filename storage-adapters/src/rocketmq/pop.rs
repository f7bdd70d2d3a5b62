//! Reads all of a topic's queues on one broker with POP, for which the broker keeps the position.
//!
//! A popped message is invisible for a while, and is then delivered again unless it was acked. We
//! ack it only when the caller has stored it, and keep it invisible until then.

use std::collections::HashMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use millrace_core::BackendOffset;
use tokio::time::sleep;

use super::batch::{Batch, LONG_POLL, LONG_POLL_TIMEOUT, TailContext};
use super::client::call_as_group;
use super::connection::REQUEST_TIMEOUT;
use super::error::{Result, ensure_ok, response_error};
use super::pool::Traffic;
use super::seek::{Position, QueueClient, Start};
use super::task;
use super::topic::{Queue, RETRY_QUEUE};
use super::wire::{Message, ReceiptHandle, Request, Response, request_code, response_code};

/// The most messages that a broker allows in one pop.
const MESSAGES_MAX: u32 = 32;
/// How long a popped message stays invisible. Messages that were in flight at a crash are delayed
/// by this long.
const INVISIBLE_TIME: Duration = Duration::from_secs(15);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(4);
/// The poll time until the tail has caught up. With none at all, a busy broker may respond without
/// checking its queues.
const SHORT_POLL: Duration = Duration::from_secs(1);

/// Sets our group's offset to `start`, unless the group already has an offset in that queue, which
/// is then used.
pub(super) async fn init_group_offset(cx: &TailContext, mut start: Start) -> Result<Start> {
    let (group, queue) = (&cx.client.groups.pop, QueueClient::new(cx, &start.queue).await?);
    let call = |request| {
        call_as_group(group, &queue.connection, request, Instant::now() + REQUEST_TIMEOUT)
    };
    let get = queue.request(request_code::GROUP_OFFSET).with("setZeroIfNotFound", false);
    let committed = call(get).await?;
    if committed.code == response_code::NOT_FOUND {
        // A broker auto-creates a missing group for a pull, which needs no admin rights, but not
        // for the offset update.
        queue.pull(group, start.end, 1, Duration::ZERO).await?;
        let set =
            queue.request(request_code::SET_GROUP_OFFSET).with("commitOffset", start.position.next);
        ensure_ok(call(set).await?)?;
    } else {
        let next = ensure_ok(committed)?.number("offset")?;
        (start.position, start.lost) = (Position { next, stored_at: None }, 0);
    }
    Ok(start)
}

/// Runs a reader. `catch_up_offsets` has, by queue id, the end of each queue in which the group is
/// behind.
pub(super) async fn read(
    cx: TailContext,
    reader: u32,
    broker: Rc<str>,
    catch_up_offsets: HashMap<u32, u64>,
) {
    let mut pop_reader = PopReader { cx, reader, broker, catch_up_offsets, remaining: 0 };
    let mut receipts = Vec::new();
    loop {
        // The next pop need not wait for the last one's acks.
        let started_at = Instant::now();
        let pop = pop_reader.cx.retry(reader, async |has_failed| pop_reader.pop(has_failed).await);
        let acks = join_all(receipts.iter().map(|receipt| pop_reader.ack(receipt)));
        let (response, _) = join(pop, acks).await;
        let Some(response) = response else {
            receipts.clear();
            pop_reader.wait_until_in_route().await;
            continue;
        };
        receipts = pop_reader.process(&response).await;
        if response.body.is_empty() {
            sleep(pop_reader.cx.idle_delay(&response).saturating_sub(started_at.elapsed())).await;
        }
    }
}

struct PopReader {
    cx: TailContext,
    reader: u32,
    broker: Rc<str>,
    catch_up_offsets: HashMap<u32, u64>,
    /// How many more messages the broker had at the last pop.
    remaining: u64,
}

impl PopReader {
    /// Returns `None` if the broker has left the topic's route.
    async fn pop(&self, has_failed: bool) -> Result<Option<Response>> {
        let TailContext { client, topic, .. } = &self.cx;
        if !self.is_in_route() {
            return Ok(None);
        }
        let is_current = self.catch_up_offsets.is_empty() && self.remaining == 0 && !has_failed;
        let poll_time = if is_current { LONG_POLL } else { SHORT_POLL };
        let request = Request::new(request_code::POP)
            .with("topic", &topic.name)
            .with("queueId", -1) // All of them.
            .with("maxMsgNums", MESSAGES_MAX)
            .with("invisibleTime", INVISIBLE_TIME.as_millis())
            .with("pollTime", poll_time.as_millis())
            .with("bornTime", 0) // The broker's own, so that clocks need not agree.
            .with("initMode", 0) // Where the group has no position, the oldest message.
            .with("expType", "TAG")
            .with("exp", "*");
        let connection = client.broker(&self.broker, Traffic::Reads).await?;
        let deadline = Instant::now() + LONG_POLL_TIMEOUT;
        let response = call_as_group(&client.groups.pop, &connection, request, deadline).await?;
        match response.code {
            response_code::OK
            | response_code::NOTHING_NEW
            | response_code::POLL_EXPIRED
            | response_code::NO_TOPIC => Ok(Some(response)),
            _ => Err(response_error(&response)),
        }
    }

    /// Waits until the broker is in the route again. Meanwhile it does not keep its tail from
    /// catching up.
    async fn wait_until_in_route(&mut self) {
        self.catch_up_offsets.clear();
        self.submit(&[], 0, 0).await;
        loop {
            let changed = self.cx.topic.changed.notified();
            if self.is_in_route() {
                return;
            }
            changed.await;
        }
    }

    fn is_in_route(&self) -> bool {
        self.cx.topic.is_readable(&Queue { broker: self.broker.clone(), id: 0 })
    }

    /// Submits a response's messages, and returns their receipt handles once all are stored.
    async fn process(&mut self, response: &Response) -> Vec<ReceiptHandle> {
        let group = &self.cx.client.groups.pop;
        let (mut messages, mut receipts, mut malformed) = (Vec::new(), Vec::new(), 0);
        for message in Message::decode_all(response.body.clone()) {
            match message
                .and_then(|it| Ok((ReceiptHandle::of(&it, response, &self.broker, group)?, it)))
            {
                Ok((receipt, message)) => {
                    let id = if receipt.is_retry() { RETRY_QUEUE } else { message.queue };
                    if self.catch_up_offsets.get(&id).is_some_and(|end| message.offset + 1 >= *end)
                    {
                        self.catch_up_offsets.remove(&id);
                    }
                    let queue = Queue { broker: self.broker.clone(), id: id.min(RETRY_QUEUE) };
                    let backend_offset =
                        BackendOffset { partition: queue.partition(), offset: message.offset };
                    messages.push((message, backend_offset));
                    receipts.push(receipt);
                }
                Err(_) => malformed += 1,
            }
        }
        if response.body.is_empty()
            && let Err(error) = self.update_catch_up_offsets().await
        {
            tracing::debug!(topic = self.cx.topic.name, "cannot read: {error}");
        }

        self.remaining = response.number("restNum").unwrap_or(0);
        let mut submission = pin!(self.submit(&messages, malformed, self.remaining));
        // A renewal is never cancelled, since its response holds the only receipt handle that is
        // valid afterwards.
        while task::until(Instant::now() + RENEWAL_INTERVAL, &mut submission).await.is_none() {
            let renewals = join_all(receipts.iter_mut().map(|receipt| self.renew(receipt))).await;
            if let Some(error) = renewals.into_iter().find_map(Result::err) {
                tracing::debug!(
                    topic = self.cx.topic.name,
                    "a message may be delivered twice: {error}"
                );
            }
        }
        receipts
    }

    /// Removes the catch-up offsets that the group has reached. An empty response proves nothing,
    /// since a busy broker sends one too. But messages below such an offset may be in flight from
    /// an earlier run, or lost, so the group's offset decides.
    async fn update_catch_up_offsets(&mut self) -> Result<()> {
        let TailContext { client, topic, .. } = &self.cx;
        for (id, target) in self.catch_up_offsets.clone() {
            let queue_request =
                |code| Request::new(code).with("topic", &topic.name).with("queueId", id);
            let position =
                queue_request(request_code::GROUP_OFFSET).with("consumerGroup", &client.groups.pop);
            let end = queue_request(request_code::END_OFFSET);
            let end = self.call_broker(&end).await?.number("offset")?;
            if end < target || self.call_broker(&position).await?.number("offset")? >= target {
                self.catch_up_offsets.remove(&id);
            }
        }
        Ok(())
    }

    async fn submit(&self, messages: &[(Message, BackendOffset)], malformed: u64, remaining: u64) {
        let mut batch = Batch::default();
        batch.fetched.unreadable = malformed;
        for (index, (message, backend_offset)) in messages.iter().enumerate() {
            if batch.is_full() {
                batch.fetched.lag = remaining + (messages.len() - index) as u64;
                self.cx.submit(self.reader, std::mem::take(&mut batch)).await;
            }
            self.cx.add_message(&mut batch, message, *backend_offset);
        }
        (batch.fetched.lag, batch.fetched.is_caught_up) =
            (remaining, self.catch_up_offsets.is_empty());
        self.cx.submit(self.reader, batch).await;
    }

    async fn renew(&self, receipt: &mut ReceiptHandle) -> Result<()> {
        let request = self.receipt_request(receipt, request_code::SET_INVISIBLE_TIME);
        let response =
            self.call_broker(&request.with("invisibleTime", INVISIBLE_TIME.as_millis())).await?;
        Ok(receipt.renew(&response)?)
    }

    async fn ack(&self, receipt: &ReceiptHandle) {
        let request = self.receipt_request(receipt, request_code::ACK);
        let (started_at, mut backoff) = (Instant::now(), self.cx.client.backoff());
        while let Err(error) = self.call_broker(&request).await {
            if started_at.elapsed() > INVISIBLE_TIME {
                let topic = &self.cx.topic.name;
                return tracing::debug!(topic, "a message will be delivered twice: {error}");
            }
            backoff.wait().await;
        }
    }

    fn receipt_request(&self, receipt: &ReceiptHandle, code: i32) -> Request {
        receipt.request(code, &self.cx.client.groups.pop, &self.cx.topic.name)
    }

    async fn call_broker(&self, request: &Request) -> Result<Response> {
        let connection = self.cx.client.broker(&self.broker, Traffic::Reads).await?;
        ensure_ok(connection.call_until(request, Instant::now() + INVISIBLE_TIME).await?)
    }
}
