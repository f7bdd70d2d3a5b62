//! Subscribes, takes deliveries, and acks, nacks, rejects, extends or forgets them. Now and then
//! it unsubscribes, and a worker with another name takes its place.

mod intake;
mod seats;

use std::collections::BTreeSet;

use fastrand::Rng;
use millrace_core::{Answer, DeliveryId, DeliveryUpdate, ErrorCode, Request, RequestId};

use self::intake::Intake;
use self::seats::Seats;
use super::{Client, Context, Phase};
use crate::dice::Dice;
use crate::oracle::{GroupId, Oracle, Verdict};
use crate::plan::Plan;
use crate::wire::Heard;

pub(super) struct Worker {
    seats: Seats,
    intake: Intake,
    habits: Habits,
    /// Deliveries and when it will be done with each. It keeps them when the broker restarts.
    held: Vec<(u64, DeliveryId, u32)>,
    waiting: Vec<(RequestId, Sent)>,
}

struct Sent {
    verdict: Verdict,
    ids: Vec<DeliveryId>,
    attempt: Option<u32>,
    ms: u64,
}

struct Habits {
    work_ms: u64,
    forget_percent: u8,
    nack_percent: u8,
    reject_percent: u8,
    extend_percent: u8,
    names_attempts: bool,
}

impl Worker {
    pub(super) fn draw(plan: &Plan, pools: &[GroupId], rng: &mut Rng) -> Self {
        let intake = Intake::draw(rng);
        Self {
            seats: Seats::draw(plan, pools, intake.is_hasty, rng),
            intake,
            habits: Habits {
                work_ms: rng.pick(&[0, 5, 5, 60]),
                forget_percent: rng.pick(&[0, 0, 0, 2, 2, 20, 100]),
                nack_percent: rng.pick(&[0, 5, 30]),
                reject_percent: rng.pick(&[0, 2, 15]),
                extend_percent: rng.pick(&[0, 0, 20]),
                names_attempts: rng.bool(),
            },
            held: Vec::new(),
            waiting: Vec::new(),
        }
    }

    fn finish_work(&mut self, cx: &mut Context<'_>) {
        let now = cx.now;
        let done: Vec<_> = self.held.extract_if(.., |(at, ..)| *at <= now).collect();
        let (mut acks, mut seen) = (Vec::new(), BTreeSet::new());
        for (_, id, attempt) in done.into_iter().filter(|(_, id, _)| seen.insert(id.to_string())) {
            let named = self.habits.names_attempts.then_some(attempt);
            let mut is = |percent| cx.phase == Phase::Storm && cx.rng.percent(percent);
            if is(self.habits.forget_percent) {
                continue;
            } else if is(self.habits.reject_percent) {
                self.send(Verdict::Reject, vec![id], named, cx);
            } else if is(self.habits.nack_percent) {
                let delay_ms = cx.rng.pick(&[0, 10, 300]);
                self.send(Verdict::Nack { delay_ms }, vec![id], named, cx);
            } else if is(self.habits.extend_percent) {
                let timeout_ms = cx.rng.pick(&[5, 100, 1500]);
                self.send(Verdict::Extend { timeout_ms }, vec![id], named, cx);
                self.held.push((cx.within(timeout_ms), id, attempt));
            } else {
                acks.push(id);
            }
        }
        if !acks.is_empty() {
            self.send(Verdict::Ack, acks, None, cx);
        }
    }

    fn send(
        &mut self,
        verdict: Verdict,
        ids: Vec<DeliveryId>,
        attempt: Option<u32>,
        cx: &mut Context<'_>,
    ) {
        cx.oracle.on_verdict_sent(verdict, &ids, attempt);
        let amend = |update| Request::UpdateDelivery { id: ids[0], attempt, update };
        let request_id = cx.request(match verdict {
            Verdict::Ack => Request::Ack(ids.clone()),
            Verdict::Nack { delay_ms } => amend(DeliveryUpdate::Retry { delay_ms }),
            Verdict::Reject => amend(DeliveryUpdate::Reject),
            Verdict::Extend { timeout_ms } => {
                amend(DeliveryUpdate::Extend { timeout_ms: Some(timeout_ms) })
            }
        });
        self.waiting.push((request_id, Sent { verdict, ids, attempt, ms: cx.now }));
    }

    fn on_answer(&mut self, request_id: RequestId, count: usize, cx: &mut Context<'_>) {
        let place = self.waiting.iter().position(|(waiting, _)| *waiting == request_id);
        let (_, sent) = self.waiting.remove(place.expect("the ticket is its own"));
        cx.oracle.on_verdict_answered(sent.verdict, &sent.ids, (sent.attempt, sent.ms), count);
    }
}

impl Client for Worker {
    fn act(&mut self, cx: &mut Context<'_>) {
        if self.seats.are_vacated() {
            self.intake.hang_up(cx);
            if self.intake.is_closed() {
                self.seats.take_anew(cx);
            }
        }
        if let Some(member) = self.seats.member().filter(|_| !self.seats.are_vacated()) {
            self.intake.act(member, cx);
        }
        self.seats.act(cx);
        if self.held.iter().any(|(at, ..)| *at <= cx.now) {
            self.finish_work(cx);
        }
    }

    fn hear(&mut self, heard: Heard, cx: &mut Context<'_>) {
        let ids = match heard {
            Heard::Answer(request_id, answer) if self.seats.awaits(request_id) => {
                return self.seats.on_answer(answer, cx);
            }
            Heard::Answer(request_id, Ok(Answer::Count(count))) => {
                return self.on_answer(request_id, count, cx);
            }
            Heard::Answer(request_id, Err(refusal)) if refusal.code == ErrorCode::StaleAttempt => {
                return self.on_answer(request_id, 0, cx);
            }
            heard => self.intake.hear(heard, cx),
        };
        let work_ms = if cx.phase == Phase::Storm { self.habits.work_ms } else { 0 };
        self.held.extend(ids.into_iter().map(|(id, attempt)| (cx.within(work_ms), id, attempt)));
    }

    fn hang_up(&mut self, cx: &mut Context<'_>) {
        self.intake.hang_up(cx);
    }

    fn on_broker_gone(&mut self) {
        self.waiting.clear();
        self.seats.on_broker_gone();
        self.intake.on_broker_gone();
    }

    fn unfinished(&self, _: &Oracle) -> Option<String> {
        let is_busy = !self.waiting.is_empty() || !self.held.is_empty();
        self.seats.unfinished().or_else(|| is_busy.then(|| "a worker is still at work".into()))
    }
}
