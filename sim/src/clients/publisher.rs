//! A client that publishes events and batches on one connection, and retries what may not have been
//! stored. Some publishers are like those of the native protocol: their events are binary and numbered.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use millrace_core::{
    Answer, ApiError, AttributeSet, ConnectionId, EventBuf, Events, Name, Numbering, Parser,
    Request, RequestId,
};

use super::{Client, Context, Phase};
use crate::interest::{COLOURS, SUBJECTS};
use crate::network::Output;
use crate::oracle::{Effect, EventSpec, Oracle, PublishId};
use crate::plan;
use crate::random::RngExt;

/// Enough topics for a checkpoint to need several turns.
const COLD_TOPICS: usize = 2000;

/// Enough subjects for a snapshot to need several pages.
const RARE_SUBJECTS: usize = 600;

/// How many of an event's attributes it has in common with others.
const SHARED_ATTRIBUTES: usize = 4;

pub(super) struct Publisher {
    behaviour: Behaviour,
    conn: Option<ConnectionId>,
    next_at: u64,
    waiting: Vec<(RequestId, PublishId, Batch)>,
    retries: VecDeque<Batch>,
    /// The numbered batches that had no answer when the broker went.
    to_resend: Vec<(PublishId, Batch)>,
    next_number: u64,
    /// A publish was accepted in the settling phase, which shows that the broker can write again.
    has_resumed: bool,
    parser: Parser,
}

struct Behaviour {
    is_native: bool,
    pause_ms: u64,
    waiting_max: usize,
    batch_percent: u8,
    key_percent: u8,
    ttl_percent: u8,
    rare_percent: u8,
    /// How often an event leaves its subject's snapshot unchanged.
    keep_percent: u8,
    /// How often an event deletes its subject.
    delete_percent: u8,
    /// How often the publisher writes to a topic that nobody reads.
    cold_percent: u8,
}

struct Batch {
    topic: Name,
    events: Vec<EventSpec>,
    is_from_settling: bool,
    /// The number of its first event, when it was last sent.
    first: u64,
}

impl Publisher {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        let uses_many_topics = rng.percent(4);
        Self {
            behaviour: Behaviour {
                is_native: rng.bool(),
                pause_ms: if uses_many_topics { 4 } else { rng.pick(&[20, 60, 200]) },
                waiting_max: if uses_many_topics { 16 } else { rng.pick(&[1, 4, 16]) },
                batch_percent: if uses_many_topics { 0 } else { rng.pick(&[0, 10, 40]) },
                key_percent: rng.pick(&[0, 50, 100]),
                ttl_percent: rng.pick(&[0, 0, 0, 10]),
                rare_percent: rng.pick(&[0, 10, 80]),
                keep_percent: rng.pick(&[0, 10, 50]),
                delete_percent: rng.pick(&[0, 5, 30]),
                cold_percent: if uses_many_topics { 95 } else { 3 },
            },
            conn: None,
            next_at: 0,
            waiting: Vec::new(),
            retries: VecDeque::new(),
            to_resend: Vec::new(),
            next_number: 0,
            has_resumed: false,
            parser: Parser::default(),
        }
    }

    fn draw_batch(&self, cx: &mut Context<'_>) -> Batch {
        let Context { rng, oracle, .. } = cx;
        let topic = match rng.percent(self.behaviour.cold_percent) {
            true => plan::topic(&format!("cold{}", rng.usize(..COLD_TOPICS))),
            false => rng.pick(&cx.plan.topics),
        };
        let count = if rng.percent(self.behaviour.batch_percent) { rng.usize(2..10) } else { 1 };
        let event = |_| EventSpec {
            id: oracle.new_serial(),
            subject: match rng.percent(self.behaviour.rare_percent) {
                true => format!("w/{}", rng.usize(..RARE_SUBJECTS)),
                false => rng.pick(&SUBJECTS).into(),
            },
            colour: rng.pick(&COLOURS),
            effect: match rng.u8(..100).checked_sub(self.behaviour.keep_percent) {
                None => Effect::Keep,
                Some(rest) if rest < self.behaviour.delete_percent => Effect::Delete,
                Some(_) => Effect::Replace,
            },
            key: rng.percent(self.behaviour.key_percent).then(|| rng.u8(..5)),
            ttl_ms: rng.percent(self.behaviour.ttl_percent).then(|| rng.u64(1..500)),
            padding: if rng.percent(2) { rng.usize(..6000) } else { rng.usize(..150) },
        };
        let mut events: Vec<_> = (0..count).map(event).collect();
        if count > 1 && rng.percent(10) {
            events.push(rng.pick(&events));
        }
        Batch { topic, events, is_from_settling: cx.phase == Phase::Settling, first: 0 }
    }

    fn publish(&mut self, mut batch: Batch, cx: &mut Context<'_>) {
        let (publish, texts) = cx.oracle.publishes().on_publish(cx.id, &batch.topic, &batch.events);
        batch.first = self.next_number;
        self.next_number += texts.len() as u64;
        self.send(publish, batch, &texts, cx);
    }

    fn push_event(
        &mut self,
        events: &mut Events,
        text: &str,
        bytes_max: usize,
    ) -> Result<(), ApiError> {
        let json = self.parser.parse(text.as_bytes())?;
        if !self.behaviour.is_native {
            return events.push_json(json, bytes_max);
        }
        let (event, mut buffer) = (EventBuf::new(json, bytes_max)?, Vec::new());
        let (attributes, data) =
            (event.view().attributes(), event.view().data(&mut self.parser, &mut buffer));
        let set = Arc::new(
            AttributeSet::new(attributes.clone().take(SHARED_ATTRIBUTES)).expect("they are valid"),
        );
        events.push_binary(
            &mut self.parser,
            &set,
            attributes.skip(SHARED_ATTRIBUTES),
            data,
            bytes_max,
        )
    }

    fn send(&mut self, publish: PublishId, batch: Batch, texts: &[String], cx: &mut Context<'_>) {
        let conn = *self.conn.get_or_insert_with(|| cx.connect());
        let mut events = Events::with_capacity(0);
        for text in texts {
            self.push_event(&mut events, text, cx.plan.config.event_bytes_max)
                .expect("it is valid");
        }
        if self.behaviour.is_native {
            let floor = self.waiting.first().map_or(batch.first, |(.., oldest)| oldest.first);
            let publisher = (cx.id.0 as u128).to_le_bytes();
            events.set_numbering(Numbering {
                publisher,
                first: batch.first,
                floor,
                is_atomic: true,
            });
        }
        let request = Request::Publish { topic: batch.topic.clone(), events };
        let request_id = cx.process.request(cx.id, conn, request);
        tracing::debug!("{}: {:?} sends {publish:?} as {request_id:?}", cx.now, cx.id);
        self.waiting.push((request_id, publish, batch));
    }
}

impl Client for Publisher {
    fn tick(&mut self, cx: &mut Context<'_>) {
        for (publish, batch) in std::mem::take(&mut self.to_resend) {
            let texts = cx.oracle.publishes().on_resent(publish);
            self.send(publish, batch, &texts, cx);
        }
        if cx.now < self.next_at
            || self.waiting.len() == self.behaviour.waiting_max
            || self.has_resumed
        {
            return;
        }
        self.next_at = cx.within(self.behaviour.pause_ms);
        let batch = self.retries.pop_front().unwrap_or_else(|| self.draw_batch(cx));
        self.publish(batch, cx);
    }

    fn receive(&mut self, output: Output, cx: &mut Context<'_>) {
        let Output::Answer(request_id, answer) = output else {
            panic!("a publisher is sent {output:?}")
        };
        let index = self.waiting.iter().position(|(waiting, ..)| *waiting == request_id);
        let (_, publish, mut batch) = self.waiting.remove(index.expect("the request is pending"));
        match answer {
            Ok(Answer::Accepted(receipt)) => {
                cx.oracle.publishes().on_accepted(publish, receipt);
                self.has_resumed |= batch.is_from_settling;
                // Retry as if the answer had been lost, sometimes with one more event in the batch.
                if cx.rng.percent(8) {
                    let more = self.draw_batch(cx).events;
                    batch.events.extend(more.into_iter().take(cx.rng.usize(..2)));
                    self.retries.push_back(batch);
                }
            }
            Ok(other) => panic!("a publish is answered {other:?}"),
            Err(error) => {
                cx.oracle.publishes().on_refused(publish, &error);
                self.next_at = cx.within(100).max(self.next_at);
                self.retries.extend(cx.rng.bool().then_some(batch));
            }
        }
    }

    fn on_broker_gone(&mut self) {
        self.conn = None;
        match self.behaviour.is_native {
            true => self.to_resend.extend(self.waiting.drain(..).map(|(_, id, batch)| (id, batch))),
            false => self.retries.extend(self.waiting.drain(..).map(|(.., batch)| batch)),
        }
    }

    fn unfinished(&self, _: &Oracle) -> Option<String> {
        match self.waiting.first() {
            Some((_, publish, _)) => Some(format!("{publish:?} has no answer")),
            None => (!self.has_resumed).then(|| "no publish is accepted".into()),
        }
    }
}
