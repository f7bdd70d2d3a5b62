//! Keeps a shard's publishes to one topic in order, when some of them expect a reply.
//!
//! A request's event may be published only after the request is registered with the reply router of
//! its correlation id, and different shards confirm registrations in any order. The event therefore
//! waits here, and later publishes to the same topic wait behind it.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::message::{Context, ReturnTo, Write};
use crate::{Caller, EventBuf, Events, Name};

/// Holds a queue only for topics that have an unconfirmed request.
#[derive(Default)]
pub(super) struct PublishOrder(HashMap<Name, Queue>);

#[derive(Default)]
struct Queue {
    /// The sequence number of the first entry in `waiting`.
    first: usize,
    waiting: VecDeque<(Events, Caller, State)>,
}

enum State {
    Unconfirmed,
    Ready(ReturnTo),
    Refused,
}

impl PublishOrder {
    pub(super) fn publish(
        &mut self,
        topic: Name,
        events: Events,
        caller: Caller,
        to: ReturnTo,
        cx: &mut Context,
    ) {
        match self.0.get_mut(&topic) {
            Some(queue) => queue.waiting.push_back((events, caller, State::Ready(to))),
            None => send(topic, events, caller, to, cx),
        }
    }

    /// Holds a request's event. Returns the sequence number with which to [confirm](Self::confirm)
    /// it.
    pub(super) fn hold(&mut self, topic: &Name, event: EventBuf, caller: Caller) -> usize {
        let queue = self.0.entry(topic.clone()).or_default();
        queue.waiting.push_back((event.into(), caller, State::Unconfirmed));
        queue.first + queue.waiting.len() - 1
    }

    /// Releases a held event. If `to` is `None` the request was refused, and its event is dropped.
    pub(super) fn confirm(
        &mut self,
        topic: &Name,
        sequence: usize,
        to: Option<ReturnTo>,
        cx: &mut Context,
    ) {
        let queue = self.0.get_mut(topic).expect("a request is held until it is confirmed");
        queue.waiting[sequence - queue.first].2 = to.map_or(State::Refused, State::Ready);
        while let Some((events, caller, state)) =
            queue.waiting.pop_front_if(|(.., state)| !matches!(state, State::Unconfirmed))
        {
            queue.first += 1;
            if let State::Ready(to) = state {
                send(topic.clone(), events, caller, to, cx);
            }
        }
        if queue.waiting.is_empty() {
            self.0.remove(topic);
        }
    }
}

fn send(topic: Name, events: Events, caller: Caller, to: ReturnTo, cx: &mut Context) {
    cx.write(cx.placement.log_of(&topic), Write::publish(topic, events, caller), to);
}
