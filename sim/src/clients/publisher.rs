//! Publishes events and batches on one connection, and sends again what may not have been stored.

use std::collections::VecDeque;

use fastrand::Rng;
use millrace_core::{Answer, ConnectionId, EventBuf, Name, Parser, Request, RequestId};

use super::{Client, Context, Phase};
use crate::dice::Dice;
use crate::interest::{COLOURS, SUBJECTS};
use crate::oracle::{Effect, EventSpec, Oracle, PublishId};
use crate::plan;
use crate::wire::Heard;

/// Enough for a checkpoint to need several turns.
const COLD_TOPICS: usize = 2000;

/// Enough for a snapshot to need several pages.
const RARE_SUBJECTS: usize = 600;

pub(super) struct Publisher {
    habits: Habits,
    conn: Option<ConnectionId>,
    next_at: u64,
    waiting: Vec<(RequestId, PublishId, Batch)>,
    retries: VecDeque<Batch>,
    /// Writing has to resume in the calm, which one accepted publish shows.
    has_resumed: bool,
    parser: Parser,
}

struct Habits {
    pause_ms: u64,
    waiting_max: usize,
    batch_percent: u8,
    key_percent: u8,
    ttl_percent: u8,
    rare_percent: u8,
    /// How often an event leaves the snapshot alone, and how often one deletes its subject.
    keep_percent: u8,
    delete_percent: u8,
    /// How often it writes to a topic that nobody follows.
    cold_percent: u8,
}

struct Batch {
    topic: Name,
    events: Vec<EventSpec>,
    is_from_calm: bool,
}

impl Publisher {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        let is_scatterer = rng.percent(4);
        Self {
            habits: Habits {
                pause_ms: if is_scatterer { 4 } else { rng.pick(&[20, 60, 200]) },
                waiting_max: if is_scatterer { 16 } else { rng.pick(&[1, 4, 16]) },
                batch_percent: if is_scatterer { 0 } else { rng.pick(&[0, 10, 40]) },
                key_percent: rng.pick(&[0, 50, 100]),
                ttl_percent: rng.pick(&[0, 0, 0, 10]),
                rare_percent: rng.pick(&[0, 10, 80]),
                keep_percent: rng.pick(&[0, 10, 50]),
                delete_percent: rng.pick(&[0, 5, 30]),
                cold_percent: if is_scatterer { 95 } else { 3 },
            },
            conn: None,
            next_at: 0,
            waiting: Vec::new(),
            retries: VecDeque::new(),
            has_resumed: false,
            parser: Parser::default(),
        }
    }

    fn draw_batch(&self, cx: &mut Context<'_>) -> Batch {
        let Context { rng, oracle, .. } = cx;
        let topic = match rng.percent(self.habits.cold_percent) {
            true => plan::topic(&format!("cold{}", rng.usize(..COLD_TOPICS))),
            false => rng.pick(&cx.plan.topics),
        };
        let count = if rng.percent(self.habits.batch_percent) { rng.usize(2..10) } else { 1 };
        let event = |_| EventSpec {
            id: oracle.new_serial(),
            subject: match rng.percent(self.habits.rare_percent) {
                true => format!("w/{}", rng.usize(..RARE_SUBJECTS)),
                false => rng.pick(&SUBJECTS).into(),
            },
            colour: rng.pick(&COLOURS),
            effect: match rng.u8(..100).checked_sub(self.habits.keep_percent) {
                None => Effect::Keep,
                Some(rest) if rest < self.habits.delete_percent => Effect::Delete,
                Some(_) => Effect::Replace,
            },
            key: rng.percent(self.habits.key_percent).then(|| rng.u8(..5)),
            ttl_ms: rng.percent(self.habits.ttl_percent).then(|| rng.u64(1..500)),
            padding: if rng.percent(2) { rng.usize(..6000) } else { rng.usize(..150) },
        };
        let mut events: Vec<_> = (0..count).map(event).collect();
        if count > 1 && rng.percent(10) {
            events.push(rng.pick(&events));
        }
        Batch { topic, events, is_from_calm: cx.phase == Phase::Calm }
    }

    fn send(&mut self, batch: Batch, cx: &mut Context<'_>) {
        let conn = *self.conn.get_or_insert_with(|| cx.connect());
        let (publish, texts) = cx.oracle.on_publish(cx.id, &batch.topic, &batch.events);
        let draft = |text: &String| {
            let json = self.parser.parse(text.as_bytes())?;
            EventBuf::new(json, cx.plan.config.event_bytes_max)
        };
        let events = texts.iter().map(draft).collect::<Result<_, _>>().expect("they are valid");
        let request = Request::Publish { topic: batch.topic.clone(), events };
        let request_id = cx.process.request(cx.id, conn, request);
        tracing::debug!("{}: {:?} sends {publish:?} as {request_id:?}", cx.now, cx.id);
        self.waiting.push((request_id, publish, batch));
    }
}

impl Client for Publisher {
    fn act(&mut self, cx: &mut Context<'_>) {
        if cx.now < self.next_at
            || self.waiting.len() == self.habits.waiting_max
            || self.has_resumed
        {
            return;
        }
        self.next_at = cx.within(self.habits.pause_ms);
        let batch = self.retries.pop_front().unwrap_or_else(|| self.draw_batch(cx));
        self.send(batch, cx);
    }

    fn hear(&mut self, heard: Heard, cx: &mut Context<'_>) {
        let Heard::Answer(request_id, answer) = heard else {
            panic!("a publisher is sent {heard:?}")
        };
        let place = self.waiting.iter().position(|(waiting, ..)| *waiting == request_id);
        let (_, publish, mut batch) = self.waiting.remove(place.expect("the ticket is its own"));
        match answer {
            Ok(Answer::Accepted(receipt)) => {
                cx.oracle.on_accepted(publish, receipt);
                self.has_resumed |= batch.is_from_calm;
                // As if the answer had been lost, perhaps with one more event since.
                if cx.rng.percent(8) {
                    let more = self.draw_batch(cx).events;
                    batch.events.extend(more.into_iter().take(cx.rng.usize(..2)));
                    self.retries.push_back(batch);
                }
            }
            Ok(other) => panic!("a publish is answered {other:?}"),
            Err(refusal) => {
                cx.oracle.on_refused(publish, &refusal);
                self.next_at = cx.within(100).max(self.next_at);
                self.retries.extend(cx.rng.bool().then_some(batch));
            }
        }
    }

    fn on_broker_gone(&mut self) {
        self.conn = None;
        self.retries.extend(self.waiting.drain(..).map(|(.., batch)| batch));
    }

    fn unfinished(&self, _: &Oracle) -> Option<String> {
        match self.waiting.first() {
            Some((_, publish, _)) => Some(format!("{publish:?} has no answer")),
            None => (!self.has_resumed).then(|| "no publish is accepted".into()),
        }
    }
}
