//! Requests about lite topics, and the polls that wait for their entries.

use std::collections::BTreeMap;

use millrace_wal::Offset;

use crate::lite::{Entry, Lite, LitePoll, StoredEntry};
use crate::message::{Consumer, Context, LiteCommand, LiteFetch, ReturnTo, Write};
use crate::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, ConsumerId, Events, Name, Parser,
    RequestId, Verb,
};

/// Identifies a poll of a lite topic on its shard. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LitePollId(ConsumerId);

#[derive(Default)]
pub(crate) struct LitePolls {
    last_id: u64,
    waiting: BTreeMap<ConsumerId, Waiting>,
}

struct Waiting {
    request_id: RequestId,
    conn: ConnectionId,
    lite: Lite,
}

impl LitePolls {
    pub(crate) fn open(
        &mut self,
        (request_id, conn): (RequestId, ConnectionId),
        caller: &Caller,
        LitePoll { mut lite, reading, max, timeout_ms }: LitePoll,
        cx: &mut Context,
    ) -> LitePollId {
        self.last_id += 1;
        let id = ConsumerId(self.last_id);
        if let Err(error) = caller.check_lite(Verb::Subscribe, &lite) {
            cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), Err(error));
            return LitePollId(id);
        }
        caller.scope(&mut lite.parent);
        let (consumer, deadline) =
            (Consumer { shard: cx.shard, id }, cx.now.steady.after(timeout_ms));
        let fetch = LiteFetch {
            topic: lite.internal_topic(),
            consumer,
            reading,
            max: max.max(1),
            deadline,
        };
        send(LiteCommand::Fetch(fetch), cx);
        self.waiting.insert(id, Waiting { request_id, conn, lite });
        LitePollId(id)
    }

    /// Answers a poll at once, with no entries.
    pub(crate) fn cancel(&mut self, LitePollId(id): LitePollId, cx: &mut Context) {
        self.end(id, Ok(Answer::Entries(Vec::new())), cx);
    }

    pub(crate) fn reauthorize(
        &mut self,
        LitePollId(id): LitePollId,
        caller: &Caller,
        cx: &mut Context,
    ) {
        let result = self.waiting.get(&id).map(|it| caller.check_lite(Verb::Subscribe, &it.lite));
        if let Some(Err(error)) = result {
            self.end(id, Err(error), cx);
        }
    }

    pub(crate) fn drain(&mut self, cx: &mut Context) {
        while let Some(&id) = self.waiting.keys().next() {
            self.cancel(LitePollId(id), cx);
        }
    }

    fn end(&mut self, id: ConsumerId, answer: Result<Answer, ApiError>, cx: &mut Context) {
        if let Some(Waiting { request_id, lite, .. }) = self.waiting.remove(&id) {
            send(LiteCommand::Cancel(lite.internal_topic(), Consumer { shard: cx.shard, id }), cx);
            cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), answer);
        }
    }

    pub(super) fn on_entries<Tag>(
        &mut self,
        (id, locked): (ConsumerId, Option<Name>),
        entries: Result<Vec<StoredEntry>, ApiError>,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let waiting = self.waiting.remove(&id);
        if let Some(topic) = locked {
            let is_connected = waiting.as_ref().is_some_and(|it| out.is_connected(it.conn));
            let last = entries.iter().flatten().last().filter(|_| is_connected);
            send(LiteCommand::Unlock(topic, last.map_or(Offset(0), StoredEntry::offset)), cx);
            // A half-closed client could still read the answer, and must not see entries that the
            // next poll also gets.
            if let Some(waiting) = waiting.as_ref().filter(|_| !is_connected) {
                return out.answer(waiting.request_id, Ok(Answer::Entries(Vec::new())));
            }
        }
        if let Some(waiting) = waiting {
            out.answer(waiting.request_id, entries.map(Answer::Entries));
        }
    }
}

pub(super) fn send(command: LiteCommand, cx: &mut Context) {
    cx.command(cx.placement.log_of(command.internal_topic()), command.into());
}

/// Turns a publish to an A2A task's reply topic into entries of the tenant's
/// [`Lite::task_replies`].
#[cold]
pub(super) fn redirect_a2a_task_replies(
    parser: &mut Parser,
    caller: &Caller,
    topic: &Name,
    events: &Events,
    bytes_max: usize,
) -> Result<(Name, Write), ApiError> {
    let mut lite = Lite::task_replies();
    caller.scope(&mut lite.parent);
    let entries = events.iter().map(|event| Entry::of_task_reply(parser, topic, event, bytes_max));
    let replies = lite.internal_topic();
    Ok((
        replies.clone(),
        Write::PublishLite(replies, entries.collect::<Result<_, _>>()?, Caller::default()),
    ))
}
