//! Where the reading of a queue begins, and where it goes on if the broker has lost messages.
//!
//! A broker that loses the end of a queue gives those offsets to new messages. So a position is an
//! offset together with the store time of the message before it. The new messages are all younger
//! than that, and those that survived are not.

use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_core::{BackendOffset, Check, TailFrom};

use super::client::call_as;
use super::fault::{accepted, refusal};
use super::link::Link;
use super::parcel::{Courier, HOLD_PATIENCE};
use super::pool::Traffic;
use super::topic::Queue;
use super::wire::{Message, Request, Response, ask, said};
use crate::{Fault, Fetched};

const MAY_HOLD: u32 = 2;
const HAS_SUBSCRIPTION: u32 = 4;

/// How far a queue has been read.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub(super) next: u64,
    /// When the message before `next` was stored, if that is known.
    pub(super) stored_at: Option<u64>,
}

impl Position {
    /// Adds it to a report, from which a later tail gets it back.
    pub(super) fn note(self, partition: u32, fetched: &mut Fetched) {
        fetched.next.push(BackendOffset { partition, offset: self.next });
        fetched.checks.push(Check { partition, topic_id: 0, epoch: self.stored_at });
    }
}

/// Where the reading of a queue begins.
#[derive(Clone)]
pub(super) struct Start {
    pub(super) queue: Queue,
    pub(super) position: Position,
    /// The queue's first offset and its end at that moment.
    pub(super) first: u64,
    pub(super) end: u64,
    /// How many messages were asked for and are no longer there.
    pub(super) gone: u64,
    /// RocketMQ 4 finds the message nearest to a time, which may be the one before it.
    pub(super) not_before: u64,
}

/// Where reading goes on after the broker has dropped or lost messages.
pub(super) struct Correction {
    pub(super) position: Position,
    pub(super) end: u64,
    /// A loss counts as one, since nothing tells how much was written and never read.
    pub(super) gone: u64,
}

/// The offsets that a queue has, and the store time of one message, if it is there.
struct Sample {
    first: u64,
    end: u64,
    stored_at: Option<u64>,
}

/// One queue, over one connection to its broker.
pub(super) struct Seeker<'a> {
    courier: &'a Courier,
    queue: &'a Queue,
    pub(super) link: Rc<Link>,
}

impl<'a> Seeker<'a> {
    pub(super) async fn new(courier: &'a Courier, queue: &'a Queue) -> Result<Self, Fault> {
        let link = courier.client.broker(&queue.broker, Traffic::Reads).await?;
        Ok(Self { courier, queue, link })
    }

    pub(super) async fn locate(&self, from: &TailFrom) -> Result<Start, Fault> {
        let end = self.offset(self.about(ask::END_OFFSET)).await?;
        // The request for the first offset needs a right that ACL 2.0 does not give a mere subscriber.
        let first = if end == 0 { 0 } else { self.sample(end).await?.first.min(end) };
        let (next, stored_at, not_before) = match *from {
            TailFrom::Time(ms) if first < end => (self.offset_at(ms, first, end).await?, None, ms),
            TailFrom::Time(_) => (first, None, 0),
            TailFrom::Records(ref origins, ref checks) => {
                let partition = self.queue.partition();
                let check = checks.iter().find(|check| check.partition == partition);
                match origins.iter().find(|origin| origin.partition == partition) {
                    Some(origin) => (origin.offset, check.and_then(|check| check.epoch), 0),
                    None => (first, None, 0),
                }
            }
        };
        let wanted = Position { next, stored_at };
        let is_sure = stored_at.is_none() && (first..=end).contains(&next);
        let Correction { position, end, gone } = if is_sure {
            Correction { position: self.position_at(next, first).await?, end, gone: 0 }
        } else {
            self.correct(wanted).await?.unwrap_or(Correction { position: wanted, end, gone: 0 })
        };
        Ok(Start { queue: self.queue.clone(), position, first, end, gone, not_before })
    }

    /// There is none if the broker still has all that it had at this position.
    pub(super) async fn correct(&self, position: Position) -> Result<Option<Correction>, Fault> {
        let Sample { first, end, stored_at } = self.sample(position.next.saturating_sub(1)).await?;
        if position.next < first {
            let (gone, position) =
                (first - position.next, Position { next: first, stored_at: None });
            return Ok(Some(Correction { position, end, gone }));
        }
        let is_replaced = stored_at.zip(position.stored_at).is_some_and(|(is, was)| is != was);
        if position.next <= end && !is_replaced {
            return Ok(None);
        }
        let next = match position.stored_at {
            // An older message in the place of ours means that the broker's clock went back.
            Some(was) if first < end && stored_at.is_none_or(|is| is > was) => {
                let near = self.offset_at(was.saturating_add(1), first, end).await?;
                let is_old = self.sample(near).await?.stored_at.is_some_and(|it| it <= was);
                near + u64::from(is_old)
            }
            _ => first,
        };
        Ok(Some(Correction { position: self.position_at(next, first).await?, end, gone: 1 }))
    }

    /// Asks for up to `count` messages in the name of a group, whose own position stays as it is.
    pub(super) async fn pull(
        &self,
        group: &str,
        offset: u64,
        count: u32,
        hold: Duration,
    ) -> Result<Response, Fault> {
        let request = (self.about(ask::PULL))
            .with("queueOffset", offset)
            .with("maxMsgNums", count)
            .with("sysFlag", HAS_SUBSCRIPTION | if hold.is_zero() { 0 } else { MAY_HOLD })
            .with("suspendTimeoutMillis", hold.as_millis())
            .with("commitOffset", 0)
            .with("subscription", "*")
            .with("expressionType", "TAG")
            .with("subVersion", 0);
        let response = call_as(group, &self.link, request, Instant::now() + HOLD_PATIENCE).await?;
        match response.code {
            said::OK | said::NOTHING_NEW | said::PULL_AGAIN | said::OFFSET_MOVED => Ok(response),
            // The topic was deleted, or the broker has lost it. Its queues count as empty.
            said::NO_TOPIC => Ok(response),
            _ => Err(refusal(&response)),
        }
    }

    pub(super) fn about(&self, code: i32) -> Request {
        Request::new(code).with("topic", &self.courier.topic.name).with("queueId", self.queue.id)
    }

    async fn position_at(&self, next: u64, first: u64) -> Result<Position, Fault> {
        let stored_at = if next > first { self.sample(next - 1).await?.stored_at } else { None };
        Ok(Position { next, stored_at })
    }

    async fn sample(&self, offset: u64) -> Result<Sample, Fault> {
        let response =
            self.pull(&self.courier.client.groups.pull, offset, 1, Duration::ZERO).await?;
        let (first, end) = bounds(&response)?;
        let mut messages = Message::decode_all(response.body).into_iter().flatten();
        let stored_at = messages.find(|it| it.offset == offset).map(|it| it.stored_at);
        Ok(Sample { first, end, stored_at })
    }

    async fn offset_at(&self, ms: u64, first: u64, end: u64) -> Result<u64, Fault> {
        let request = self.about(ask::OFFSET_AT_TIME).with("timestamp", ms.min(i64::MAX as u64));
        Ok(self.offset(request).await?.clamp(first, end))
    }

    async fn offset(&self, request: Request) -> Result<u64, Fault> {
        Ok(accepted(self.link.ask(&request).await?)?.number("offset")?)
    }
}

/// A queue's first offset and its end, by the response to a pull.
pub(super) fn bounds(response: &Response) -> Result<(u64, u64), Fault> {
    if response.code == said::NO_TOPIC {
        return Ok((0, 0));
    }
    Ok((response.number("minOffset")?, response.number("maxOffset")?))
}
