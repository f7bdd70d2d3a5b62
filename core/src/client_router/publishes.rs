//! Keeps a shard's publishes to one topic in order, when some of them are requests.
//!
//! A request's event may be published only once the request waits on the shard of its correlation id,
//! and different shards confirm that in any order. So the event waits here, and whatever follows it to
//! the same topic waits behind it.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::message::{Command, Context, ReturnTo, Write};
use crate::{EventBuf, Name};

/// It has only the topics with a request that is not yet confirmed.
#[derive(Default)]
pub(super) struct Publishes(HashMap<Name, Queue>);

#[derive(Default)]
struct Queue {
    /// The number of the first in `waiting`.
    first: usize,
    waiting: VecDeque<(Vec<EventBuf>, State)>,
}

enum State {
    Unconfirmed,
    Ready(ReturnTo),
    Refused,
}

impl Publishes {
    pub(super) fn publish(
        &mut self,
        topic: Name,
        events: Vec<EventBuf>,
        to: ReturnTo,
        cx: &mut Context,
    ) {
        match self.0.get_mut(&topic) {
            Some(queue) => queue.waiting.push_back((events, State::Ready(to))),
            None => send(topic, events, to, cx),
        }
    }

    /// Holds a request's event. Returns the number by which to [confirm](Self::confirm) it.
    pub(super) fn hold(&mut self, topic: &Name, event: EventBuf) -> usize {
        let queue = self.0.entry(topic.clone()).or_default();
        queue.waiting.push_back((vec![event], State::Unconfirmed));
        queue.first + queue.waiting.len() - 1
    }

    /// Without `to` the request was refused, and its event is dropped.
    pub(super) fn confirm(
        &mut self,
        topic: &Name,
        number: usize,
        to: Option<ReturnTo>,
        cx: &mut Context,
    ) {
        let queue = self.0.get_mut(topic).expect("a request is held until it is confirmed");
        queue.waiting[number - queue.first].1 = to.map_or(State::Refused, State::Ready);
        while let Some((events, state)) =
            queue.waiting.pop_front_if(|(_, state)| !matches!(state, State::Unconfirmed))
        {
            queue.first += 1;
            if let State::Ready(to) = state {
                send(topic.clone(), events, to, cx);
            }
        }
        if queue.waiting.is_empty() {
            self.0.remove(topic);
        }
    }
}

fn send(topic: Name, events: Vec<EventBuf>, to: ReturnTo, cx: &mut Context) {
    let log = cx.placement.log_of(&topic);
    cx.command(log, Command::Write(Write::Publish { topic, events }, to));
}
