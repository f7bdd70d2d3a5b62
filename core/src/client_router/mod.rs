//! A shard's side of its clients: it sends their requests to the owners, and gathers the answers.

mod consumers;
mod feeds;
mod lites;
mod publishes;

use std::collections::BTreeMap;

use consumers::Consumers;
pub(crate) use consumers::unfetch;
use feeds::Feeds;
use foldhash::HashMap;
pub use lites::LitePollId;
use lites::LitePolls;
use millrace_wal::Value;
use publishes::Publishes;

use crate::access::ForwardedIdentity;
use crate::cluster::ControlRequest;
use crate::message::{
    Ask, Call, Command, Context, IfUnknown, LiteCommand, Notice, Reply, ReturnTo, Subscriber, Write,
};
use crate::message::{LetterScan, ListScan};
use crate::{
    Answer, ApiError, Caller, ClientSink, DeliveryId, EventBuf, LogId, Name, Parser, Placement,
    Request, RequestId, Rows, Subscription, Topics,
};

const CORRELATION_ID: &str = "emcorrelationid";

pub(crate) struct ClientRouter<Tag> {
    pub(crate) feeds: Feeds<Tag>,
    pub(crate) consumers: Consumers<Tag>,
    pub(crate) lites: LitePolls,
    publishes: Publishes,
    /// Requests that went to several logs.
    gathering: HashMap<RequestId, Gather>,
    parser: Parser,
}

struct Gather {
    answers_left: usize,
    answer: Option<Result<Answer, ApiError>>,
    /// A subscription to a pattern, while it may be new. If some logs refuse a new one, the
    /// others must forget it.
    undo: Option<(Box<Subscription>, Subscriber)>,
}

impl<Tag: Copy> ClientRouter<Tag> {
    pub(crate) fn new() -> Self {
        Self {
            feeds: Feeds::new(),
            consumers: Consumers::new(),
            lites: LitePolls::default(),
            publishes: Publishes::default(),
            gathering: HashMap::default(),
            parser: Parser::default(),
        }
    }

    pub(crate) fn request(
        &mut self,
        request_id: RequestId,
        caller: &Caller,
        request: Request,
        cx: &mut Context,
    ) {
        if let Err(refusal) = self.route(request_id, caller, request, cx) {
            cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), Err(refusal));
        }
    }

    fn route(
        &mut self,
        request_id: RequestId,
        caller: &Caller,
        mut request: Request,
        cx: &mut Context,
    ) -> Result<(), ApiError> {
        caller.admit(&mut request, cx.now.steady)?;
        cx.stats.repaired.add(request.repaired_events());
        let (to, placement) = (ReturnTo::ClientRouter(cx.shard, request_id), &cx.placement);
        let is_shared = placement.relay().is_some();
        let (log, write) = match request {
            Request::ShareRules(text) => {
                cx.control_request(ControlRequest::Rules(text), to);
                return Ok(());
            }
            Request::Subscribe(wanted) if is_shared => {
                self.consumers.check_owner(&wanted.client, caller)?;
                caller.view(&wanted.topics, None)?;
                cx.control_request(
                    ControlRequest::Subscribe(wanted, ForwardedIdentity::of(caller)),
                    to,
                );
                return Ok(());
            }
            Request::Unsubscribe { client, topics } if is_shared => {
                self.consumers.check_owner(&client, caller)?;
                let identity = ForwardedIdentity::of(caller);
                cx.control_request(ControlRequest::Unsubscribe { client, topics, identity }, to);
                return Ok(());
            }
            Request::Seek { client, topics, start } if is_shared => {
                cx.control_request(ControlRequest::Seek { client, topics, start }, to);
                return Ok(());
            }
            Request::Limit { topic, limit } if is_shared => {
                cx.control_request(ControlRequest::Limit(topic, limit), to);
                return Ok(());
            }
            Request::Publish { topic, events } => match placement.task_reply_bytes_max() {
                Some(max) if lites::is_task_reply(&topic) => {
                    let (stream, write) =
                        lites::fold_task_replies(&mut self.parser, caller, (&topic, &events), max)?;
                    (placement.log_of(&stream), write)
                }
                _ => {
                    self.publishes.publish(topic, events, to, cx);
                    return Ok(());
                }
            },
            Request::PublishLite(publication) => {
                let (stream, entry) = (publication.0.stream(), publication.1.envelope);
                (placement.log_of(&stream), Write::PublishLite(stream, vec![entry]))
            }
            Request::OpenLite(lite) => {
                lites::send(LiteCommand::Open(lite.stream(), to), cx);
                return Ok(());
            }
            Request::PassLite(lite, through) => {
                lites::send(LiteCommand::Pass(lite.stream(), through, to), cx);
                return Ok(());
            }
            Request::Subscribe(wanted) => {
                self.consumers.check_owner(&wanted.client, caller)?;
                let (logs, view) =
                    (placement.logs_of(&wanted.topics), caller.view(&wanted.topics, None)?);
                let subscriber = Subscriber { id: cx.random_uuid(), caller: caller.clone(), view };
                let command = |log| {
                    (log, Command::Write(Write::Subscribe(wanted.clone(), subscriber.clone()), to))
                };
                self.scatter(request_id, logs.into_iter().map(command).collect(), cx);
                self.gathering
                    .entry(request_id)
                    .and_modify(|it| it.undo = Some((wanted, subscriber)));
                return Ok(());
            }
            Request::Unsubscribe { client, topics } => {
                self.consumers.check_owner(&client, caller)?;
                self.scatter(request_id, unsubscribing(&client, topics, caller, to, cx), cx);
                return Ok(());
            }
            Request::Seek { client, topics, start } => {
                let seek = || Write::Seek { client: client.clone(), topics: topics.clone(), start };
                let commands = placement
                    .logs_of(&topics)
                    .into_iter()
                    .map(|log| (log, Command::Write(seek(), to)));
                self.scatter(request_id, commands.collect(), cx);
                return Ok(());
            }
            Request::List(listing) => {
                let single = listing.topics.as_ref().and_then(Topics::single);
                let log = single.map_or(LogId(listing.from.log), |topic| placement.log_of(topic));
                if !placement.has_log(log) {
                    return Err(ApiError::parameter("after must be as Next-After gave it"));
                }
                let scan = ListScan {
                    listing: *listing,
                    tenant: caller.tenant().cloned(),
                    rows: Rows::default(),
                };
                cx.command(log, Command::List(Box::new(scan), to));
                return Ok(());
            }
            Request::Limit { topic, limit } => {
                (placement.log_of(&topic), Write::Limit(topic, limit))
            }
            Request::DeleteTopic(topic) => (placement.log_of(&topic), Write::DeleteTopic(topic)),
            Request::BrowseLetters { topic, after, max } => (
                placement.log_of(&topic),
                Write::ScanLetters(LetterScan::browse(&topic, after, max)),
            ),
            Request::ReplayLetters { topic, max } => {
                (placement.log_of(&topic), Write::ScanLetters(LetterScan::replay(&topic, max)))
            }
            Request::Ack(ids) => {
                let ack = |(log, ids)| (log, Command::Ack(ids, caller.clone(), to));
                self.scatter(request_id, by_log(ids, placement).map(ack).collect(), cx);
                return Ok(());
            }
            Request::UpdateDelivery { id, attempt, update } => {
                let amend =
                    Command::UpdateDelivery { id, attempt, update, caller: caller.clone(), to };
                let commands = Vec::from_iter(placement.log_for(&id).map(|log| (log, amend)));
                self.scatter(request_id, commands, cx);
                return Ok(());
            }
            Request::RequestReply { topic, event, timeout_ms } => {
                let (mut correlation, event) = self.correlate(event, cx)?;
                caller.scope(&mut correlation);
                let instance_id = cx.placement.reply_router_of(&correlation);
                let (asker, shard) = (caller.name().cloned(), cx.shard);
                let (subject, number) =
                    (event.subject().into(), self.publishes.hold(&topic, event));
                let ask = Ask {
                    correlation,
                    topic,
                    subject,
                    number,
                    timeout_ms,
                    asker,
                    shard,
                    request_id,
                };
                cx.call(instance_id, Call::Ask(Box::new(ask)));
                return Ok(());
            }
            Request::Reply { correlation, event } => {
                let instance_id = placement.reply_router_of(&correlation);
                let (caller, if_unknown) = (caller.clone(), IfUnknown::Search);
                cx.call(
                    instance_id,
                    Call::Reply(Box::new(Reply { correlation, event, caller, to, if_unknown })),
                );
                return Ok(());
            }
            Request::Follow(topic) => (placement.log_of(&topic), Write::Follow(topic)),
            Request::Mirror(mirrored) => {
                (placement.log_of(&mirrored.stream), Write::Mirror(Box::new((*mirrored).into())))
            }
        };
        cx.command(log, Command::Write(write, to));
        Ok(())
    }

    /// Sends commands to several logs. The ticket gets one answer for them all.
    fn scatter(
        &mut self,
        request_id: RequestId,
        commands: Vec<(LogId, Command)>,
        cx: &mut Context,
    ) {
        match commands.len() {
            0 => cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), Ok(Answer::Count(0))),
            1 => {}
            answers_left => drop(
                self.gathering
                    .insert(request_id, Gather { answers_left, answer: None, undo: None }),
            ),
        }
        commands.into_iter().for_each(|(log, command)| cx.command(log, command));
    }

    /// A request's own correlation id, or an unguessable one that is added to its event.
    fn correlate(
        &mut self,
        event: EventBuf,
        cx: &mut Context,
    ) -> Result<(Name, EventBuf), ApiError> {
        match event.attribute(CORRELATION_ID) {
            Some(Value::Text(id)) => Ok((Name::new(CORRELATION_ID, id)?, event)),
            Some(_) => Err(crate::event::invalid("emcorrelationid must be a string")),
            None => {
                let id = format!("req-{}", cx.random_uuid().simple());
                let (event, _) = EventBuf::extended(
                    &mut self.parser,
                    event.json(),
                    &[(CORRELATION_ID, Value::Text(&id))],
                );
                Ok((Name::new(CORRELATION_ID, &id)?, event))
            }
        }
    }

    pub(crate) fn handle(
        &mut self,
        notice: Notice,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        match notice {
            Notice::Answer(request_id, answer) => self.on_answer(request_id, answer, cx, out),
            Notice::ReviewFeed(feed, caller) => self.feeds.review(feed, &caller, cx, out),
            Notice::ReviewConsumer(id, caller) => self.consumers.review(id, caller, cx, out),
            Notice::Registered { topic, number, to } => {
                self.publishes.confirm(&topic, number, to, cx)
            }
            Notice::Stored(request_id) => out.stored(request_id),
            Notice::Start(consumer) => self.consumers.start(consumer, cx, out),
            Notice::Presence { client, log, present, owner } => {
                self.consumers.on_presence((client, owner), log, present, cx, out)
            }
            Notice::Fetched(consumer, log, fetched) => {
                self.consumers.on_fetched(consumer, log, fetched, cx, out);
            }
            Notice::Answered { client, log, age_ms } => {
                self.consumers.on_answered(&client, log, age_ms, cx)
            }
            Notice::Entries { poll, loan, entries } => {
                self.lites.on_entries((poll, loan), entries, cx, out)
            }
            Notice::Ready(consumer, log) => self.consumers.on_ready(consumer, log, cx, out),
            Notice::Watching { feed, log, feed_start } => {
                self.feeds.on_watching((feed, log), *feed_start, cx, out)
            }
            Notice::Event { log, channel, event } => self.feeds.on_event(log, channel, event, cx),
            Notice::Lagged(channel, place) => self.feeds.on_lagged(channel, place, cx),
            Notice::Tail(log, tail) => self.feeds.on_tail(log, tail),
            Notice::Stale { log, topic, is_stale } => self.feeds.on_stale(log, topic, is_stale),
            Notice::Page(page) => self.feeds.on_page(*page, cx, out),
        }
    }

    fn on_answer(
        &mut self,
        request_id: RequestId,
        answer: Result<Answer, ApiError>,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(Gather { mut answers_left, answer: earlier, mut undo }) =
            self.gathering.remove(&request_id)
        else {
            return out.answer(request_id, answer);
        };
        if let Ok(Answer::Subscribed(stored)) = answer {
            undo.take_if(|(_, new)| new.id != stored);
        }
        let is_partial =
            matches!((&earlier, &answer), (Some(Ok(_)), Err(_)) | (Some(Err(_)), Ok(_)));
        if let Some((wanted, subscriber)) = undo.take_if(|_| is_partial) {
            // The refusal waits for this, which could otherwise overtake a retry and remove that.
            let to = ReturnTo::ClientRouter(cx.shard, request_id);
            for (log, command) in
                unsubscribing(&wanted.client, Some(wanted.topics), &subscriber.caller, to, cx)
            {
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
            0 => out.answer(request_id, answer),
            answers_left => drop(
                self.gathering
                    .insert(request_id, Gather { answers_left, answer: Some(answer), undo }),
            ),
        }
    }
}

/// Deliveries by the log that settles them, without those that name none.
fn by_log(
    ids: impl IntoIterator<Item = DeliveryId>,
    placement: &Placement,
) -> impl Iterator<Item = (LogId, Vec<DeliveryId>)> {
    let mut sorted = BTreeMap::<_, Vec<_>>::new();
    ids.into_iter().for_each(|id| sorted.entry((id.instance_id, id.log)).or_default().push(id));
    sorted.into_values().filter_map(|ids| Some((placement.log_for(&ids[0])?, ids)))
}

/// Without `topics` it goes to every log, since a subscribe may be on its way to one that the edge
/// has not heard from.
fn unsubscribing(
    client: &Name,
    topics: Option<Topics>,
    caller: &Caller,
    to: ReturnTo,
    cx: &Context,
) -> Vec<(LogId, Command)> {
    let logs = topics
        .as_ref()
        .map_or_else(|| cx.placement.logs().collect(), |topics| cx.placement.logs_of(&topics));
    let write = || Write::Unsubscribe {
        client: client.clone(),
        topics: topics.clone(),
        caller: caller.clone(),
    };
    logs.into_iter().map(|log| (log, Command::Write(write(), to))).collect()
}
