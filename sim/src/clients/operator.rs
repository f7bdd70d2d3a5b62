//! A client that lists dead letters and replays them.

use fastrand::Rng;
use millrace_core::{Answer, Offset, Request};

use super::{Client, Context, Phase};
use crate::network::Output;
use crate::oracle::{Browse, Oracle};
use crate::random::RngExt;

pub(super) struct Operator {
    replay_percent: u8,
    next_at: u64,
    waiting: Option<PendingRequest>,
}

enum PendingRequest {
    Browse(Browse),
    Replay { max: usize },
}

impl Operator {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        Self { replay_percent: rng.pick(&[0, 30, 70]), next_at: 0, waiting: None }
    }
}

impl Client for Operator {
    fn tick(&mut self, cx: &mut Context<'_>) {
        if cx.now < self.next_at || self.waiting.is_some() || cx.phase == Phase::Settling {
            return;
        }
        self.next_at = cx.within(400);
        let (topic, max) = (cx.rng.pick(&cx.plan.topics), cx.rng.pick(&[1, 5, 1000]));
        if cx.rng.percent(self.replay_percent) {
            self.waiting = Some(PendingRequest::Replay { max });
            cx.request(Request::ReplayDeadLetters { topic, max });
        } else {
            let after = Offset(cx.rng.pick(&[0, 0, 3, 20]));
            self.waiting = Some(PendingRequest::Browse(
                cx.oracle.dead_letters().on_browse(&topic, after, max),
            ));
            cx.request(Request::BrowseDeadLetters { topic, after, max });
        }
    }

    fn receive(&mut self, output: Output, cx: &mut Context<'_>) {
        match (self.waiting.take(), output) {
            (
                Some(PendingRequest::Browse(browse)),
                Output::Answer(_, Ok(Answer::DeadLetters(dead_letters))),
            ) => {
                cx.oracle.dead_letters().on_listed(&browse, &dead_letters);
            }
            (
                Some(PendingRequest::Replay { max }),
                Output::Answer(_, Ok(Answer::Replayed { replayed, .. })),
            ) => {
                assert!(replayed <= max, "{replayed} dead letters are replayed, of at most {max}");
            }
            (Some(_), Output::Answer(_, Err(_))) => {}
            (_, output) => panic!("the operator is sent {output:?}"),
        }
    }

    fn on_broker_gone(&mut self) {
        self.waiting = None;
    }

    fn unfinished(&self, _: &Oracle) -> Option<String> {
        self.waiting.as_ref().map(|_| "a request for dead letters has no answer".into())
    }
}
