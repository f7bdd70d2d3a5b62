//! The half of a shard that stands for its clients. It authorizes each request, routes it to the
//! store or reply router that owns its state, and passes the results to the [`ClientSink`].

mod consumers;
mod demands;
mod feeds;
mod gather;
mod held;
mod lite_polls;
mod publish_order;

use millrace_wal::Value;

use self::consumers::Consumers;
pub(crate) use self::consumers::unfetch;
use self::demands::Demands;
use self::feeds::Feeds;
use self::gather::Gathers;
use self::held::HeldRequests;
pub use self::lite_polls::LitePollId;
use self::lite_polls::{LitePolls, redirect_a2a_task_replies};
use self::publish_order::PublishOrder;
use crate::access::ForwardedIdentity;
use crate::cluster::ControlRequest;
use crate::lite::task;
use crate::message::{
    Command, Context, DeadLetterScan, DemandNotice, IfUnknown, ListScan, LiteCommand, Notice,
    Registration, Reply, ReplyCommand, ReturnTo, Subscriber, WillAction, WillChange, WillCommand,
    Write,
};
use crate::{
    Answer, ApiError, Caller, ClientSink, ErrorCode, EventBuf, Events, Listing, LogId, Name,
    Parser, PayloadLimits, Request, RequestId, Rows, Topics,
};

const CORRELATION_ID: &str = "emcorrelationid";

/// A longer ack is divided, so that a store can take several turns over it.
const COMMAND_ACKS_MAX: usize = 1024;

/// The work of reducing a user's rules to the view of one feed.
const REAUTHORIZE_WORK: usize = 500;

pub(crate) struct ClientRouter<Tag> {
    pub(crate) feeds: Feeds<Tag>,
    pub(crate) demands: Demands<Tag>,
    pub(crate) consumers: Consumers<Tag>,
    pub(crate) lite_polls: LitePolls,
    pub(crate) payload_limits: PayloadLimits,
    publish_order: PublishOrder,
    gathers: Gathers,
    held: HeldRequests,
    parser: Parser,
}

impl<Tag: Copy> ClientRouter<Tag> {
    pub(crate) fn new() -> Self {
        Self {
            feeds: Feeds::new(),
            demands: Demands::default(),
            consumers: Consumers::new(),
            lite_polls: LitePolls::default(),
            payload_limits: PayloadLimits::default(),
            publish_order: PublishOrder::default(),
            gathers: Gathers::default(),
            held: HeldRequests::default(),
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
        if let Some(request) = self.held.admit(request_id, caller, request)
            && let Err(error) = self.route(request_id, caller, request, cx)
        {
            cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), Err(error));
        }
    }

    /// Holds back the requests that change subscriptions in several logs.
    pub(crate) fn hold_requests(&mut self) {
        self.held.hold();
    }

    /// Whether any such request has been sent to its logs, and is not answered yet.
    pub(crate) fn has_wide_requests(&self) -> bool {
        self.held.has_any_under_way()
    }

    pub(crate) fn release_requests(&mut self, cx: &mut Context) {
        for (request_id, caller, request) in self.held.release() {
            self.request(request_id, &caller, request, cx);
        }
    }

    fn route(
        &mut self,
        request_id: RequestId,
        caller: &Caller,
        mut request: Request,
        cx: &mut Context,
    ) -> Result<(), ApiError> {
        caller.authorize(&mut request, cx.now.steady)?;
        cx.stats.repaired.add(request.repaired_events());
        let to = ReturnTo::ClientRouter(cx.shard, request_id);
        let is_in_cluster = cx.placement.relay().is_some();
        match request {
            Request::Publish { topic, events } => self.publish(topic, events, caller, to, cx)?,
            Request::Will(topic, will) => {
                self.payload_limits.check(&topic, (&will.event).into())?;
                send_will(topic, WillAction::Leave(*will, caller.clone()), to, cx);
            }
            Request::WithdrawWills(topic, owner) => {
                send_will(topic, WillAction::Withdraw(owner), to, cx)
            }
            Request::Ack(ids) => {
                let by_log = cx.placement.group_by_log(ids);
                let mut acks = Vec::new();
                for (log, mut ids) in by_log {
                    while ids.len() > COMMAND_ACKS_MAX {
                        let part = ids.split_off(ids.len() - COMMAND_ACKS_MAX);
                        acks.push((log, Command::Ack(part, caller.clone(), to)));
                    }
                    acks.push((log, Command::Ack(ids, caller.clone(), to)));
                }
                acks.reverse();
                self.gathers.scatter(request_id, acks, cx);
            }
            Request::UpdateDelivery { id, attempt, update } => {
                let command =
                    Command::UpdateDelivery { id, attempt, update, caller: caller.clone(), to };
                match cx.placement.log_of_delivery(&id) {
                    Some(log) => cx.command(log, command),
                    None => cx.answer(to, Ok(Answer::Count(0))),
                }
            }
            Request::RequestReply { topic, event, timeout_ms } => {
                let (mut correlation, event) = self.correlate(event, cx)?;
                self.payload_limits.check(&topic, (&event).into())?;
                caller.scope(&mut correlation);
                let registration = Registration {
                    correlation,
                    subject: event.subject().into(),
                    sequence: self.publish_order.hold(&topic, event, caller.clone()),
                    topic,
                    timeout_ms,
                    requester: caller.name().cloned(),
                    shard: cx.shard,
                    request_id,
                };
                let shard = cx.placement.reply_router_of(&registration.correlation);
                cx.reply_command(shard, ReplyCommand::Register(Box::new(registration)));
            }
            Request::Reply { correlation, event } => {
                let (caller, if_unknown) = (caller.clone(), IfUnknown::Search);
                cx.reply(Box::new(Reply { correlation, event, caller, to, if_unknown }));
            }

            // In a cluster, the state that the instances share is changed through the relay.
            Request::Subscribe(subscription) => {
                self.consumers.check_owner(&subscription.client, caller)?;
                let view = caller.view(&subscription.topics)?;
                if is_in_cluster {
                    let identity = ForwardedIdentity::for_subscription(caller, &subscription);
                    cx.control_request(ControlRequest::Subscribe(subscription, identity), to);
                } else {
                    let subscriber =
                        Subscriber { id: cx.random_uuid(), caller: caller.clone(), view };
                    self.gathers.subscribe(request_id, subscription, subscriber, cx);
                }
            }
            Request::Unsubscribe { client, topics } => {
                self.consumers.check_owner(&client, caller)?;
                if is_in_cluster {
                    let identity = ForwardedIdentity::of(caller);
                    let request = ControlRequest::Unsubscribe { client, topics, identity };
                    cx.control_request(request, to);
                } else {
                    let commands = gather::unsubscribes(&client, topics, caller, request_id, cx);
                    self.gathers.scatter(request_id, commands, cx);
                }
            }
            Request::Seek { client, topics, start } if is_in_cluster => {
                cx.control_request(ControlRequest::Seek { client, topics, start }, to);
            }
            Request::Seek { client, topics, start } => {
                let seek = || Write::Seek { client: client.clone(), topics: topics.clone(), start };
                let commands = gather::writes(Some(&topics), seek, request_id, cx);
                self.gathers.scatter(request_id, commands, cx);
            }
            Request::RemoveGroup(key) if is_in_cluster => {
                cx.control_request(ControlRequest::RemoveGroup(key), to)
            }
            Request::RemoveGroup(key) => {
                let remove = || Write::RemoveGroup(Box::new(key.clone()));
                let commands = gather::writes(Some(&key.topics), remove, request_id, cx);
                self.gathers.scatter(request_id, commands, cx);
            }
            Request::Limit { topic, limit } if is_in_cluster => {
                cx.control_request(ControlRequest::Limit(topic, limit), to);
            }
            Request::Limit { topic, limit } => {
                cx.write(cx.placement.log_of(&topic), Write::Limit(topic, limit), to);
            }
            Request::ShareRules(text) => cx.control_request(ControlRequest::Rules(text), to),

            Request::PublishLite(publication) => {
                let (topic, entry) = (publication.0.internal_topic(), publication.1.envelope);
                cx.write(
                    cx.placement.log_of(&topic),
                    Write::PublishLite(topic, entry.into(), caller.clone()),
                    to,
                );
            }
            Request::OpenLite(lite) => {
                lite_polls::send(LiteCommand::Open(lite.internal_topic(), to), cx)
            }
            Request::AdvanceLite(lite, through) => {
                lite_polls::send(LiteCommand::Advance(lite.internal_topic(), through, to), cx);
            }

            Request::List(listing) => start_listing(*listing, caller, to, cx)?,
            Request::Read(read) => {
                cx.command(cx.placement.log_of(&read.topic), Command::Read(read, to))
            }
            Request::DeleteTopic(topic) => {
                cx.write(cx.placement.log_of(&topic), Write::DeleteTopic(topic), to);
            }
            Request::BrowseDeadLetters { topic, after, max } => {
                let scan = DeadLetterScan::browse(&topic, after, max);
                cx.write(cx.placement.log_of(&topic), Write::ScanDeadLetters(scan), to);
            }
            Request::ReplayDeadLetters { topic, max } => {
                let scan = DeadLetterScan::replay(&topic, max);
                cx.write(cx.placement.log_of(&topic), Write::ScanDeadLetters(scan), to);
            }
            Request::Follow(topic) => {
                cx.write(cx.placement.log_of(&topic), Write::Follow(topic), to);
            }
            Request::Mirror(update) => {
                let log = cx.placement.log_of(&update.internal_topic);
                cx.write(log, Write::Mirror(Box::new((*update).into())), to);
            }
        }
        Ok(())
    }

    fn publish(
        &mut self,
        topic: Name,
        events: Events,
        caller: &Caller,
        to: ReturnTo,
        cx: &mut Context,
    ) -> Result<(), ApiError> {
        self.payload_limits.check(&topic, events.iter())?;
        if let Some(bytes_max) = cx.placement.task_reply_bytes_max()
            && task::is_reply(&topic)
        {
            let (lite, write) =
                redirect_a2a_task_replies(&mut self.parser, caller, &topic, &events, bytes_max)?;
            cx.write(cx.placement.log_of(&lite), write, to);
        } else {
            self.publish_order.publish(topic, events, caller.clone(), to, cx);
        }
        Ok(())
    }

    /// Returns the event's correlation id, after adding an unguessable one if it has none.
    fn correlate(
        &mut self,
        mut event: EventBuf,
        cx: &mut Context,
    ) -> Result<(Name, EventBuf), ApiError> {
        match event.attribute(CORRELATION_ID) {
            Some(Value::Text(id)) => Ok((Name::new(CORRELATION_ID, id)?, event)),
            Some(_) => {
                Err(ApiError::new(ErrorCode::InvalidEvent, "emcorrelationid must be a string"))
            }
            None => {
                let id = format!("req-{}", cx.random_uuid().simple());
                event.extend(&mut self.parser, &[(CORRELATION_ID, &id)]);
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
            Notice::Answer(request_id, answer) => {
                if let Some(answer) = self.gathers.on_answer(request_id, answer, cx) {
                    self.held.on_answered(request_id);
                    out.answer(request_id, answer);
                }
            }
            Notice::ReauthorizeFeed(feed, caller) => {
                cx.stats.charge(REAUTHORIZE_WORK);
                self.feeds.reauthorize(feed, &caller, cx, out);
                self.demands.reauthorize(feed, &caller, cx, out);
            }
            Notice::UpdateFeed(feed, request_id, update) => {
                self.feeds.update(feed, request_id, *update, cx, out)
            }
            Notice::Demand(notice) => match *notice {
                DemandNotice::Start(address) => self.feeds.start_reporting(address),
                DemandNotice::Stop(address) => self.feeds.stop_reporting(&address),
                report => self.demands.on_report(report, cx),
            },
            Notice::WillLogin { log, id, login } => {
                cx.will_command(log, WillCommand::Login(id, out.restore_login(&login)))
            }
            Notice::ReauthorizeConsumer(id, caller) => {
                self.consumers.reauthorize(id, caller, cx, out)
            }
            Notice::Registered { topic, sequence, to } => {
                self.publish_order.confirm(&topic, sequence, to, cx)
            }
            Notice::Stored(request_id) => out.stored(request_id),
            Notice::Start(consumer) => self.consumers.start(consumer, cx, out),
            Notice::Presence { client, log, present, owner } => {
                self.consumers.on_presence((client, owner), log, present, cx, out)
            }
            Notice::Fetched(consumer, log, fetched) => {
                self.consumers.on_fetched(consumer, log, fetched, cx, out);
            }
            Notice::ClientResponded { client, log, age_ms } => {
                self.consumers.on_client_responded(&client, log, age_ms, cx)
            }
            Notice::Entries { poll, locked, entries } => {
                self.lite_polls.on_entries((poll, locked), entries, cx, out)
            }
            Notice::Ready(consumer, log) => self.consumers.on_ready(consumer, log, cx, out),
            Notice::Watching { feed, log, feed_start } => {
                self.feeds.on_watching(feed, log, *feed_start, cx, out)
            }
            Notice::Event { log, channel, event } => self.feeds.on_event(log, channel, event, cx),
            Notice::Lagged(channel, position) => self.feeds.on_lagged(channel, position),
            Notice::Tail(log, tail) => self.feeds.on_tail(log, tail),
            Notice::Stale { log, topic, is_stale } => self.feeds.on_stale(log, topic, is_stale),
            Notice::Page(page) => self.feeds.on_page(*page, cx, out),
        }
    }
}

pub(crate) fn send_will(topic: Name, action: WillAction, to: ReturnTo, cx: &mut Context) {
    cx.write(cx.placement.log_of(&topic), Write::Will(Box::new(WillChange { topic, action })), to);
}

/// Sends a listing to the first log of its page.
fn start_listing(
    listing: Listing,
    caller: &Caller,
    to: ReturnTo,
    cx: &mut Context,
) -> Result<(), ApiError> {
    let single = listing.topics.as_ref().and_then(Topics::single);
    let log = single.map_or(LogId(listing.from.log), |topic| cx.placement.log_of(topic));
    if !cx.placement.has_log(log) {
        return Err(ApiError::parameter("after must be as Next-After gave it"));
    }
    let scan = ListScan { listing, tenant: caller.tenant().cloned(), rows: Rows::default() };
    cx.command(log, Command::List(Box::new(scan), to));
    Ok(())
}
