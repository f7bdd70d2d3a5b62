//! A client that subscribes, receives deliveries, and acks, nacks, rejects, extends or forgets
//! them. Now and then it unsubscribes, and starts again under a new client id.

mod consumer;
mod subscriptions;

use std::collections::BTreeSet;

use fastrand::Rng;
use millrace_core::{Answer, DeliveryId, DeliveryUpdate, ErrorCode, Request, RequestId};

use self::consumer::Consumer;
use self::subscriptions::Subscriptions;
use super::{Client, Context, Phase};
use crate::network::Output;
use crate::oracle::{GroupId, Oracle, Response};
use crate::plan::Plan;
use crate::random::RngExt;

pub(super) struct Worker {
    subscriptions: Subscriptions,
    consumer: Consumer,
    behaviour: Behaviour,
    /// Each delivery in progress: when the work ends, its id and its attempt. The worker keeps them
    /// when the broker restarts.
    held: Vec<(u64, DeliveryId, u32)>,
    waiting: Vec<(RequestId, Sent)>,
}

struct Sent {
    response: Response,
    ids: Vec<DeliveryId>,
    attempt: Option<u32>,
    ms: u64,
}

struct Behaviour {
    work_ms: u64,
    forget_percent: u8,
    nack_percent: u8,
    reject_percent: u8,
    extend_percent: u8,
    names_attempts: bool,
}

impl Worker {
    pub(super) fn draw(plan: &Plan, queue_groups: &[GroupId], rng: &mut Rng) -> Self {
        let consumer = Consumer::draw(rng);
        Self {
            subscriptions: Subscriptions::draw(plan, queue_groups, consumer.reconnects_early, rng),
            consumer,
            behaviour: Behaviour {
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
            let named_attempt = self.behaviour.names_attempts.then_some(attempt);
            let mut is = |percent| cx.phase == Phase::Faults && cx.rng.percent(percent);
            if is(self.behaviour.forget_percent) {
                continue;
            } else if is(self.behaviour.reject_percent) {
                self.send(Response::Reject, vec![id], named_attempt, cx);
            } else if is(self.behaviour.nack_percent) {
                let delay_ms = cx.rng.pick(&[0, 10, 300]);
                self.send(Response::Nack { delay_ms }, vec![id], named_attempt, cx);
            } else if is(self.behaviour.extend_percent) {
                let timeout_ms = cx.rng.pick(&[5, 100, 1500]);
                self.send(Response::Extend { timeout_ms }, vec![id], named_attempt, cx);
                self.held.push((cx.within(timeout_ms), id, attempt));
            } else {
                acks.push(id);
            }
        }
        if !acks.is_empty() {
            self.send(Response::Ack, acks, None, cx);
        }
    }

    fn send(
        &mut self,
        response: Response,
        ids: Vec<DeliveryId>,
        attempt: Option<u32>,
        cx: &mut Context<'_>,
    ) {
        cx.oracle.deliveries().on_response_sent(response, &ids, attempt);
        let update_request = |update| Request::UpdateDelivery { id: ids[0], attempt, update };
        let request_id = cx.request(match response {
            Response::Ack => Request::Ack(ids.clone()),
            Response::Nack { delay_ms } => update_request(DeliveryUpdate::Retry { delay_ms }),
            Response::Reject => update_request(DeliveryUpdate::Reject),
            Response::Extend { timeout_ms } => {
                update_request(DeliveryUpdate::Extend { timeout_ms: Some(timeout_ms) })
            }
        });
        self.waiting.push((request_id, Sent { response, ids, attempt, ms: cx.now }));
    }

    fn on_answer(&mut self, request_id: RequestId, count: usize, cx: &mut Context<'_>) {
        let index = self.waiting.iter().position(|(waiting, _)| *waiting == request_id);
        let (_, sent) = self.waiting.remove(index.expect("the request is pending"));
        cx.oracle.deliveries().on_response_answered(
            sent.response,
            &sent.ids,
            (sent.attempt, sent.ms),
            count,
        );
    }
}

impl Client for Worker {
    fn tick(&mut self, cx: &mut Context<'_>) {
        if self.subscriptions.has_left() {
            self.consumer.disconnect(cx);
            if self.consumer.is_closed() {
                self.subscriptions.start_new_member(cx);
            }
        }
        if let Some(member) = self.subscriptions.member().filter(|_| !self.subscriptions.has_left())
        {
            self.consumer.tick(member, cx);
        }
        self.subscriptions.tick(cx);
        if self.held.iter().any(|(at, ..)| *at <= cx.now) {
            self.finish_work(cx);
        }
    }

    fn receive(&mut self, output: Output, cx: &mut Context<'_>) {
        let ids = match output {
            Output::Answer(request_id, answer) if self.subscriptions.awaits(request_id) => {
                return self.subscriptions.on_answer(answer, cx);
            }
            Output::Answer(request_id, Ok(Answer::Count(count))) => {
                return self.on_answer(request_id, count, cx);
            }
            Output::Answer(request_id, Err(error)) if error.code == ErrorCode::StaleAttempt => {
                return self.on_answer(request_id, 0, cx);
            }
            output => self.consumer.receive(output, cx),
        };
        let work_ms = if cx.phase == Phase::Faults { self.behaviour.work_ms } else { 0 };
        self.held.extend(ids.into_iter().map(|(id, attempt)| (cx.within(work_ms), id, attempt)));
    }

    fn disconnect(&mut self, cx: &mut Context<'_>) {
        self.consumer.disconnect(cx);
    }

    fn on_broker_gone(&mut self) {
        self.waiting.clear();
        self.subscriptions.on_broker_gone();
        self.consumer.on_broker_gone();
    }

    fn unfinished(&self, _: &Oracle) -> Option<String> {
        let is_busy = !self.waiting.is_empty() || !self.held.is_empty();
        self.subscriptions
            .unfinished()
            .or_else(|| is_busy.then(|| "a worker is still at work".into()))
    }
}
