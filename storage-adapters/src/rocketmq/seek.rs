//! Finds the offset at which reading a queue starts, and where it continues if the broker has lost
//! messages.
//!
//! A broker that loses the end of a queue reuses those offsets for new messages. So a position is
//! an offset together with the store time of the message before it. The new messages are all
//! younger than that time, and the surviving ones are not.

use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_core::{BackendOffset, Check, TailFrom};

use super::batch::{LONG_POLL_TIMEOUT, TailContext};
use super::client::call_as_group;
use super::connection::Connection;
use super::error::{Result, ensure_ok, response_error};
use super::pool::Traffic;
use super::topic::Queue;
use super::wire::{Message, Request, Response, request_code, response_code};
use crate::Fetched;

/// Bits of a pull's `sysFlag`.
const MAY_SUSPEND: u32 = 2;
const HAS_SUBSCRIPTION: u32 = 4;

/// How far a queue has been read.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub(super) next: u64,
    /// When the message before `next` was stored, if that is known.
    pub(super) stored_at: Option<u64>,
}

impl Position {
    /// Adds the position to a report, from which a later tail gets it back.
    pub(super) fn add_to(self, partition: u32, fetched: &mut Fetched) {
        fetched.next.push(BackendOffset { partition, offset: self.next });
        fetched.checks.push(Check { partition, topic_id: 0, epoch: self.stored_at });
    }
}

/// Where reading a queue starts.
#[derive(Clone)]
pub(super) struct Start {
    pub(super) queue: Queue,
    pub(super) position: Position,
    /// The queue's first offset and its end at that moment.
    pub(super) first: u64,
    pub(super) end: u64,
    /// How many of the requested messages no longer exist.
    pub(super) lost: u64,
    /// Messages stored before this time are skipped. RocketMQ 4 finds the message nearest to a
    /// time, which may be the one before it.
    pub(super) not_before: u64,
}

/// Where reading continues after the broker has deleted or lost messages.
pub(super) struct Correction {
    pub(super) position: Position,
    pub(super) end: u64,
    /// How many messages were lost. A truncation counts as one, since nothing shows how many were
    /// written and never read.
    pub(super) lost: u64,
}

/// A queue's range of offsets, and the store time of one message if that exists.
struct Sample {
    first: u64,
    end: u64,
    stored_at: Option<u64>,
}

/// Sends requests about one queue, over one connection to its broker.
pub(super) struct QueueClient<'a> {
    cx: &'a TailContext,
    queue: &'a Queue,
    pub(super) connection: Rc<Connection>,
}

impl<'a> QueueClient<'a> {
    pub(super) async fn new(cx: &'a TailContext, queue: &'a Queue) -> Result<Self> {
        let connection = cx.client.broker(&queue.broker, Traffic::Reads).await?;
        Ok(Self { cx, queue, connection })
    }

    pub(super) async fn locate(&self, from: &TailFrom) -> Result<Start> {
        let end = self.offset(self.request(request_code::END_OFFSET)).await?;
        // The request for the first offset needs a right that ACL 2.0 does not give a mere subscriber.
        let first = if end == 0 { 0 } else { self.sample(end).await?.first.min(end) };
        let (next, stored_at, not_before) = match *from {
            TailFrom::Time(ms) if first < end => (self.offset_at(ms, first, end).await?, None, ms),
            TailFrom::Time(_) => (first, None, 0),
            TailFrom::Records(ref offsets, ref checks) => {
                let partition = self.queue.partition();
                let check = checks.iter().find(|check| check.partition == partition);
                match offsets.iter().find(|backend_offset| backend_offset.partition == partition) {
                    Some(backend_offset) => {
                        (backend_offset.offset, check.and_then(|check| check.epoch), 0)
                    }
                    None => (first, None, 0),
                }
            }
        };
        let wanted = Position { next, stored_at };
        let is_in_range = stored_at.is_none() && (first..=end).contains(&next);
        let Correction { position, end, lost } = if is_in_range {
            Correction { position: self.position_at(next, first).await?, end, lost: 0 }
        } else {
            self.correct(wanted).await?.unwrap_or(Correction { position: wanted, end, lost: 0 })
        };
        Ok(Start { queue: self.queue.clone(), position, first, end, lost, not_before })
    }

    /// Returns `None` if the broker still has the message before this position.
    pub(super) async fn correct(&self, position: Position) -> Result<Option<Correction>> {
        let Sample { first, end, stored_at } = self.sample(position.next.saturating_sub(1)).await?;
        if position.next < first {
            let (lost, position) =
                (first - position.next, Position { next: first, stored_at: None });
            return Ok(Some(Correction { position, end, lost }));
        }
        let is_replaced =
            stored_at.zip(position.stored_at).is_some_and(|(found, known)| found != known);
        if position.next <= end && !is_replaced {
            return Ok(None);
        }
        let next = match position.stored_at {
            // An older message in the place of ours means that the broker's clock went back.
            Some(known) if first < end && stored_at.is_none_or(|found| found > known) => {
                let near = self.offset_at(known.saturating_add(1), first, end).await?;
                let is_old = self.sample(near).await?.stored_at.is_some_and(|it| it <= known);
                near + u64::from(is_old)
            }
            _ => first,
        };
        Ok(Some(Correction { position: self.position_at(next, first).await?, end, lost: 1 }))
    }

    /// Pulls up to `count` messages for a group, without changing the group's committed offset.
    pub(super) async fn pull(
        &self,
        group: &str,
        offset: u64,
        count: u32,
        poll_time: Duration,
    ) -> Result<Response> {
        let request = (self.request(request_code::PULL))
            .with("queueOffset", offset)
            .with("maxMsgNums", count)
            .with("sysFlag", HAS_SUBSCRIPTION | if poll_time.is_zero() { 0 } else { MAY_SUSPEND })
            .with("suspendTimeoutMillis", poll_time.as_millis())
            .with("commitOffset", 0)
            .with("subscription", "*")
            .with("expressionType", "TAG")
            .with("subVersion", 0);
        let response =
            call_as_group(group, &self.connection, request, Instant::now() + LONG_POLL_TIMEOUT)
                .await?;
        match response.code {
            response_code::OK
            | response_code::NOTHING_NEW
            | response_code::PULL_AGAIN
            | response_code::OFFSET_MOVED => Ok(response),
            // The topic was deleted, or the broker has lost it. Its queues count as empty.
            response_code::NO_TOPIC => Ok(response),
            _ => Err(response_error(&response)),
        }
    }

    pub(super) fn request(&self, code: i32) -> Request {
        Request::new(code).with("topic", &self.cx.topic.name).with("queueId", self.queue.id)
    }

    async fn position_at(&self, next: u64, first: u64) -> Result<Position> {
        let stored_at = if next > first { self.sample(next - 1).await?.stored_at } else { None };
        Ok(Position { next, stored_at })
    }

    async fn sample(&self, offset: u64) -> Result<Sample> {
        let response = self.pull(&self.cx.client.groups.pull, offset, 1, Duration::ZERO).await?;
        let (first, end) = bounds(&response)?;
        let mut messages = Message::decode_all(response.body).into_iter().flatten();
        let stored_at = messages.find(|it| it.offset == offset).map(|it| it.stored_at);
        Ok(Sample { first, end, stored_at })
    }

    async fn offset_at(&self, ms: u64, first: u64, end: u64) -> Result<u64> {
        let request =
            self.request(request_code::OFFSET_AT_TIME).with("timestamp", ms.min(i64::MAX as u64));
        Ok(self.offset(request).await?.clamp(first, end))
    }

    async fn offset(&self, request: Request) -> Result<u64> {
        Ok(ensure_ok(self.connection.call(&request).await?)?.number("offset")?)
    }
}

/// Returns a queue's first offset and its end, from the response to a pull.
pub(super) fn bounds(response: &Response) -> Result<(u64, u64)> {
    if response.code == response_code::NO_TOPIC {
        return Ok((0, 0));
    }
    Ok((response.number("minOffset")?, response.number("maxOffset")?))
}
