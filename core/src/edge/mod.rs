//! A shard's side of its clients: it sends their requests to the owners, and gathers the answers.

mod consumers;
mod feeds;

use std::collections::BTreeMap;

pub use consumers::ConsumerId;
use consumers::Consumers;
pub(crate) use feeds::ChannelId;
pub use feeds::FeedId;
use feeds::Feeds;
use foldhash::HashMap;
use millrace_wal::Value;
use uuid::Uuid;

use crate::message::{Ask, Call, Command, Context, Notice, ReturnTo, Write};
use crate::store::LetterScan;
use crate::{
    Answer, Draft, LogId, Name, Outlet, Parser, Refusal, Request, Subscription, Ticket, Topics,
};

const CORRELATION_ID: &str = "emcorrelationid";

pub(crate) struct Edge<Tag> {
    pub(crate) feeds: Feeds<Tag>,
    pub(crate) consumers: Consumers<Tag>,
    /// Requests that went to several logs.
    gathering: HashMap<Ticket, Gather>,
    parser: Parser,
}

struct Gather {
    answers_left: usize,
    answer: Option<Result<Answer, Refusal>>,
    /// A subscription to a pattern, and its id if it is new. If some logs refuse a new one, the
    /// others must forget it.
    undo: Option<(Box<Subscription>, Uuid)>,
}

impl<Tag: Copy> Edge<Tag> {
    pub(crate) fn new() -> Self {
        Self {
            feeds: Feeds::new(),
            consumers: Consumers::new(),
            gathering: HashMap::default(),
            parser: Parser::default(),
        }
    }

    pub(crate) fn request(&mut self, ticket: Ticket, request: Request, cx: &mut Context) {
        let to = ReturnTo::Edge(cx.shard, ticket);
        let placement = &cx.placement;
        let (log, write) = match request {
            Request::Publish { topic, events } => {
                (placement.log_of(&topic), Write::Publish { topic, events })
            }
            Request::Subscribe(wanted) => {
                let (logs, id) = (wanted.topics.logs(placement), cx.random_uuid());
                let command = |log| (log, Command::Write(Write::Subscribe(wanted.clone(), id), to));
                self.scatter(ticket, logs.into_iter().map(command).collect(), cx);
                self.gathering.entry(ticket).and_modify(|gather| gather.undo = Some((wanted, id)));
                return;
            }
            Request::Unsubscribe { client, topics } => {
                return self.scatter(ticket, unsubscribing(&client, topics, to, cx), cx);
            }
            Request::Follow(topic) => (placement.log_of(&topic), Write::Follow(topic)),
            Request::Mirror(mirrored) => {
                (placement.log_of(&mirrored.stream), mirrored.into_write())
            }
            Request::BrowseLetters { topic, after, max } => (
                placement.log_of(&topic),
                Write::ScanLetters(LetterScan::browse(&topic, after, max)),
            ),
            Request::ReplayLetters { topic, max } => {
                (placement.log_of(&topic), Write::ScanLetters(LetterScan::replay(&topic, max)))
            }
            Request::Ack(ids) => {
                let mut by_log = BTreeMap::<_, Vec<_>>::new();
                ids.into_iter().for_each(|id| by_log.entry(id.log).or_default().push(id));
                return self.scatter(
                    ticket,
                    by_log.into_iter().map(|(log, ids)| (log, Command::Ack(ids, to))).collect(),
                    cx,
                );
            }
            Request::Nack { id, delay_ms, requeue } => {
                return self.scatter(
                    ticket,
                    vec![(id.log, Command::Nack { id, delay_ms, requeue, to })],
                    cx,
                );
            }
            Request::Ask { topic, event, timeout_ms } => {
                return match self.correlate(event, cx) {
                    Ok((correlation, event)) => {
                        let home = cx.placement.switchboard_of(&correlation);
                        let ask =
                            Ask { correlation, topic, event, timeout_ms, shard: cx.shard, ticket };
                        cx.call(home, Call::Ask(Box::new(ask)));
                    }
                    Err(refusal) => cx.answer(to, Err(refusal)),
                };
            }
            Request::Reply { correlation, event } => {
                let home = placement.switchboard_of(&correlation);
                return cx.call(home, Call::Reply { correlation, event: Box::new(event), to });
            }
        };
        cx.command(log, Command::Write(write, to));
    }

    /// Sends commands to several logs. The ticket gets one answer for them all.
    fn scatter(&mut self, ticket: Ticket, mut commands: Vec<(LogId, Command)>, cx: &mut Context) {
        // The log in a delivery id is the client's word.
        commands.retain(|(log, _)| cx.placement.has_log(*log));
        match commands.len() {
            0 => cx.answer(ReturnTo::Edge(cx.shard, ticket), Ok(Answer::Count(0))),
            1 => {}
            answers_left => drop(
                self.gathering.insert(ticket, Gather { answers_left, answer: None, undo: None }),
            ),
        }
        commands.into_iter().for_each(|(log, command)| cx.command(log, command));
    }

    /// A request's own correlation id, or an unguessable one that is added to its event.
    fn correlate(&mut self, event: Draft, cx: &mut Context) -> Result<(Name, Draft), Refusal> {
        match event.attribute(CORRELATION_ID) {
            Some(Value::Text(id)) => Ok((Name::new(CORRELATION_ID, id)?, event)),
            Some(_) => Err(crate::event::invalid("emcorrelationid must be a string")),
            None => {
                let id = format!("req-{}", cx.random_uuid().simple());
                let (event, _) = Draft::extended(
                    &mut self.parser,
                    event.json(),
                    &[(CORRELATION_ID, Value::Text(&id))],
                );
                Ok((Name::new(CORRELATION_ID, &id)?, event))
            }
        }
    }

    pub(crate) fn handle(&mut self, notice: Notice, cx: &mut Context, out: &mut impl Outlet<Tag>) {
        match notice {
            Notice::Answer(ticket, answer) => self.on_answer(ticket, answer, cx, out),
            Notice::Stored(ticket) => out.stored(ticket),
            Notice::Start(consumer) => self.consumers.start(consumer, cx, out),
            Notice::Presence { client, log, present } => {
                self.consumers.on_presence(client, log, present, cx, out)
            }
            Notice::Fetched { consumer, log, deliveries, more } => {
                self.consumers.on_fetched(consumer, log, deliveries, more, cx, out);
            }
            Notice::Ready(consumer, log) => self.consumers.on_ready(consumer, log, cx, out),
            Notice::Watching { feed, log, place } => {
                self.feeds.on_watching((feed, log), place, cx, out)
            }
            Notice::Event { log, channel, event } => self.feeds.on_event(log, channel, event, cx),
            Notice::Lagged(channel, place) => self.feeds.on_lagged(channel, place, cx),
            Notice::Tail(log, tail) => self.feeds.on_tail(log, tail),
            Notice::Page(page) => self.feeds.on_page(*page, cx, out),
        }
    }

    fn on_answer(
        &mut self,
        ticket: Ticket,
        answer: Result<Answer, Refusal>,
        cx: &mut Context,
        out: &mut impl Outlet<Tag>,
    ) {
        let Some(Gather { mut answers_left, answer: earlier, mut undo }) =
            self.gathering.remove(&ticket)
        else {
            return out.answer(ticket, answer);
        };
        if let Ok(Answer::Subscribed(stored)) = answer {
            undo.take_if(|(_, new)| *new != stored);
        }
        let is_partial =
            matches!((&earlier, &answer), (Some(Ok(_)), Err(_)) | (Some(Err(_)), Ok(_)));
        if let Some((wanted, _)) = undo.take_if(|_| is_partial) {
            // The refusal waits for this, which could otherwise overtake a retry and remove that.
            let to = ReturnTo::Edge(cx.shard, ticket);
            for (log, command) in unsubscribing(&wanted.client, Some(wanted.topics), to, cx) {
                answers_left += 1;
                cx.command(log, command);
            }
        }
        let answer = match (earlier, answer) {
            (None, answer) | (Some(answer @ Err(_)), _) | (_, answer @ Err(_)) => answer,
            (Some(Ok(Answer::Count(sum))), Ok(Answer::Count(count))) => {
                Ok(Answer::Count(sum + count))
            }
            // They differ only if a crash cut the first subscribe short.
            (Some(Ok(Answer::Subscribed(one))), Ok(Answer::Subscribed(other))) => {
                Ok(Answer::Subscribed(one.min(other)))
            }
            other => panic!("a scattered command answered {other:?}"),
        };
        match answers_left - 1 {
            0 => out.answer(ticket, answer),
            answers_left => drop(
                self.gathering.insert(ticket, Gather { answers_left, answer: Some(answer), undo }),
            ),
        }
    }
}

/// Without `topics` it goes to every log, since a subscribe may be on its way to one that the edge
/// has not heard from.
fn unsubscribing(
    client: &Name,
    topics: Option<Topics>,
    to: ReturnTo,
    cx: &Context,
) -> Vec<(LogId, Command)> {
    let logs = topics
        .as_ref()
        .map_or_else(|| cx.placement.logs().collect(), |topics| topics.logs(&cx.placement));
    let write = || Write::Unsubscribe { client: client.clone(), topics: topics.clone() };
    logs.into_iter().map(|log| (log, Command::Write(write(), to))).collect()
}
