//! The writes that change subscriptions, which may take several turns.
//!
//! Each has a *key*: its `clientId`, or for an operator's removal the topic. The writes of one key are carried
//! out in order, and keys take turns, so a client with a long subscribe holds up only itself.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::controller::{Controller, Outcome};
use super::feeds::FeedSource;
use super::subscriptions::Allowance;
use super::write_queue::WriteError;
use crate::group::GroupId;
use crate::message::{Context, ReturnTo, Write};
use crate::{Answer, ApiError, Name, SLICE_WORK};

#[derive(Default)]
pub(super) struct ControlQueue {
    by_key: HashMap<Name, Writes>,
    ready: VecDeque<Name>,
    /// The keys that wait for a pattern group's walk.
    by_group: HashMap<GroupId, Vec<Name>>,
    /// The keys that wait for the log.
    stalled: Vec<Name>,
    allowance: Allowance,
}

/// The writes of one key, and how far the first has come.
#[derive(Default)]
struct Writes {
    queue: VecDeque<(Write, ReturnTo)>,
    removed: usize,
    /// The write has begun the walk that it waits for, and so fails with it.
    is_walking: bool,
    result: Option<Result<Answer, ApiError>>,
}

/// The key of a write that belongs in this queue.
pub(super) fn key_of(write: &Write) -> Option<&Name> {
    match write {
        Write::Subscribe(request, _) => Some(&request.client),
        Write::Unsubscribe { client, .. } | Write::Seek { client, .. } => Some(client),
        Write::RemoveGroup(key) => Some(key.topics.name()),
        Write::DeleteTopic(topic) => Some(topic),
        _ => None,
    }
}

impl ControlQueue {
    /// Queues a write. If it is its key's only one, it goes first.
    pub(super) fn push(&mut self, key: Name, write: Write, to: ReturnTo) {
        let writes = self.by_key.entry(key.clone()).or_default();
        if writes.queue.is_empty() {
            self.ready.push_front(key);
        }
        writes.queue.push_back((write, to));
        self.allowance.grant(SLICE_WORK / 4);
    }

    /// Has the writes tried again that found no room in the log, or a compaction in their way.
    /// Returns whether any write is ready.
    pub(super) fn retry_stalled(&mut self) -> bool {
        self.ready.extend(self.stalled.drain(..));
        self.has_work()
    }

    pub(super) fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Write> {
        self.by_key.values().flat_map(|writes| &writes.queue).map(|(write, _)| write)
    }

    pub(super) fn end_turn(&mut self) {
        self.allowance.begin_turn(SLICE_WORK);
    }

    /// Carries out writes, for as long as this turn's allowance lasts.
    pub(super) fn run(
        &mut self,
        mut controller: Controller<'_>,
        feeds: &mut FeedSource,
        cx: &mut Context,
    ) {
        let slice = self.allowance.slice(&cx.stats);
        loop {
            while let Some((group, error)) = controller.subscriptions.pop_ended_walk() {
                self.on_walk_ended(group, error.as_ref());
            }
            let Some(key) = self.ready.pop_front_if(|_| !slice.is_over(&cx.stats)) else { break };
            self.advance(key, &mut controller, feeds, cx);
        }
        self.allowance.keep_rest(slice, &cx.stats);
    }

    fn on_walk_ended(&mut self, group: GroupId, error: Option<&ApiError>) {
        for key in self.by_group.remove(&group).unwrap_or_default() {
            let writes = self.by_key.get_mut(&key).expect("a key that waits has writes");
            if !std::mem::take(&mut writes.is_walking) {
                self.ready.push_back(key);
                continue;
            }
            if let Some(error) = error {
                writes.result = Some(Err(error.clone()));
            }
            self.ready.push_front(key);
        }
    }

    fn advance(
        &mut self,
        key: Name,
        controller: &mut Controller<'_>,
        feeds: &mut FeedSource,
        cx: &mut Context,
    ) {
        let writes = self.by_key.get_mut(&key).expect("a ready key has writes");
        let outcome = match writes.result.take() {
            Some(result) => result.map(Outcome::Done).map_err(WriteError::Refused),
            None => controller.execute(&writes.queue[0].0, &mut writes.removed, feeds, cx),
        };
        let result = match outcome {
            Ok(Outcome::Done(answer)) => Ok(answer),
            Err(WriteError::Refused(error)) => Err(error),
            Ok(Outcome::Again) => return self.ready.push_back(key),
            Ok(Outcome::Blocked(group)) => {
                return self.by_group.entry(group).or_default().push(key);
            }
            Ok(Outcome::Walking(group, answer)) => {
                (writes.is_walking, writes.result) = (true, answer.map(Ok));
                self.by_group.entry(group).or_default().push(key);
                // A short walk ends here, before any later command.
                return controller.step_pattern(group, cx);
            }
            Err(WriteError::Wait(_)) => return self.stalled.push(key),
        };
        let (write, to) = writes.queue.pop_front().expect("a ready key has writes");
        writes.removed = 0;
        if writes.queue.is_empty() {
            self.by_key.remove(&key);
        } else {
            self.ready.push_back(key);
        }
        controller.on_answered(&write);
        // In a cluster, the meta store keeps all that these writes change, apart from a deletion.
        let is_stored =
            controller.config.instance_id.is_none() || matches!(write, Write::DeleteTopic(_));
        match result {
            Ok(answer) if is_stored => controller.log.answer_after_sync(to, answer, cx),
            result => cx.answer(to, result),
        }
    }
}
