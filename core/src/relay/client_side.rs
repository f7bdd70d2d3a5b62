//! The client side of the links: lets this instance's client routers consume from the logs of other
//! instances as if they were local.
//!
//! Each remote log gets an *alias*, a log id that is routed here. When a link breaks, every request
//! in flight on it is answered, and its logs are reported to have no clients.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use millrace_wal::DetachedEvent;
use slab::Slab;

use super::demand::RemoteDemand;
use super::wire::{CallerId, EncodedDelivery, LinkRequest, LinkResponse, Operation, PeerRequest};
use super::{LinkId, Outbox, Output};
use crate::api::DeliveredEvent;
use crate::cluster::{ForwardedIdentity, InstanceId};
use crate::message::{
    Command, Consumer, Fetch, Fetched, IfUnknown, Notice, Reply, ReturnTo, WillCommand,
};
use crate::{Answer, ApiError, Caller, Delivery, DeliveryUpdate, ErrorCode, LogId, Name};

const ALIASES_MAX: usize = (u16::MAX - LogId::FIRST_ALIAS) as usize;

#[derive(Default)]
pub(super) struct ClientSide {
    links: HashMap<LinkId, Link>,
    aliases: Slab<(LinkId, LogId)>,
    pending: HashMap<u64, PendingOperation>,
    last_serial: u64,
    pub(super) demand: RemoteDemand,
}

struct Link {
    id: LinkId,
    instance_id: InstanceId,
    /// The protocol version of the server side, which its first `Presence` message gives.
    version: u8,
    /// The alias of each remote log, by the log's id on its own instance.
    aliases: HashMap<LogId, LogId>,
    /// This set and the next identify a log by its alias.
    clients: HashSet<(Name, LogId)>,
    fetching: HashSet<(Consumer, LogId)>,
    callers: HashMap<CallerId, Caller>,
}

/// An operation that some peers have yet to answer.
struct PendingOperation {
    to: ReturnTo,
    links: Vec<LinkId>,
    /// For a reply, the reply itself, which goes back to its reply router if no peer accepts it.
    reply: Option<Box<Reply>>,
}

impl Link {
    fn send(&self, request: LinkRequest, outbox: &mut Outbox) {
        outbox.outputs.push(Output::PeerRequest(self.id, PeerRequest(request)));
    }

    /// Returns the caller's id on this link, and first registers the caller with the peer if
    /// needed.
    fn caller_id(&mut self, caller: &Caller, outbox: &mut Outbox) -> CallerId {
        let caller_id = FixedState::default().hash_one(caller.name()) as CallerId;
        if self.callers.get(&caller_id) != Some(caller) {
            self.callers.insert(caller_id, caller.clone());
            let identity = ForwardedIdentity::of(caller);
            self.send(LinkRequest::RegisterCaller(caller_id, identity), outbox);
        }
        caller_id
    }
}

impl ClientSide {
    pub(super) fn link_up(&mut self, id: LinkId, instance_id: InstanceId) {
        let (aliases, clients, fetching, callers) = Default::default();
        self.links
            .insert(id, Link { id, instance_id, version: 0, aliases, clients, fetching, callers });
    }

    pub(super) fn link_down(&mut self, id: LinkId, outbox: &mut Outbox) {
        let Some(link) = self.links.remove(&id) else { return };
        self.demand.link_down(id, outbox);
        for (client, log) in link.clients {
            notify_presence(&client, log, false, None, outbox);
        }
        for (consumer, log) in link.fetching {
            notify_fetched(consumer, log, Fetched::nothing(), outbox);
        }
        self.aliases.retain(|_, (link, _)| *link != id);
        let message = "the link to the instance that owns the subscription broke";
        let lost = ApiError::new(ErrorCode::ClusterUnavailable, message);
        for serial in self.pending.keys().copied().collect::<Vec<_>>() {
            self.on_counted(serial, id, Err(lost.clone()), outbox);
        }
    }

    /// The link that an alias leads to, and the log's id on that instance.
    fn resolve(&mut self, alias: LogId) -> Option<(&mut Link, LogId)> {
        let (link, log) = self.aliases.get(usize::from(alias.0 - LogId::FIRST_ALIAS))?;
        Some((self.links.get_mut(link)?, *log))
    }

    fn link_to(&self, instance_id: Option<InstanceId>) -> Option<LinkId> {
        self.links.values().find(|link| Some(link.instance_id) == instance_id).map(|link| link.id)
    }

    pub(super) fn command(&mut self, alias: LogId, command: Command, outbox: &mut Outbox) {
        match command {
            Command::Fetch(fetch) => {
                let Fetch { caller, client, consumer, events_max, bytes_max, has_other_deliveries } =
                    fetch;
                let Some((link, log)) = self.resolve(alias) else {
                    return notify_fetched(consumer, alias, Fetched::nothing(), outbox);
                };
                link.fetching.insert((consumer, alias));
                let caller = link.caller_id(&caller, outbox);
                link.send(
                    LinkRequest::Fetch {
                        consumer,
                        log,
                        client,
                        caller,
                        events_max,
                        bytes_max,
                        has_other_deliveries,
                    },
                    outbox,
                );
            }
            Command::Detach { consumer, hung_up, .. } => {
                if let Some((link, log)) = self.resolve(alias) {
                    link.send(LinkRequest::Detach { consumer, log, hung_up }, outbox);
                }
            }
            Command::Unfetch(consumer, ids) => {
                if let Some(link) = self.link_to(ids[0].instance_id) {
                    self.links[&link].send(LinkRequest::Unfetch(consumer, ids), outbox);
                }
            }
            Command::Ack(ids, caller, to) => {
                let pending = PendingOperation::on(self.link_to(ids[0].instance_id), to);
                self.start_operation(Operation::Ack(ids), &caller, pending, outbox);
            }
            Command::UpdateDelivery { id, attempt, update, caller, to } => {
                let link = self.link_to(id.instance_id);
                let nack = |delay_ms, requeue| Operation::Nack { id, delay_ms, requeue, attempt };
                let operation = match update {
                    DeliveryUpdate::Retry { delay_ms } => nack(delay_ms, true),
                    DeliveryUpdate::Reject => nack(0, false),
                    DeliveryUpdate::Extend { .. }
                        if link.is_some_and(|it| self.links[&it].version < 1) =>
                    {
                        let message =
                            "the instance that owns the subscription cannot extend it yet";
                        let error = ApiError::new(ErrorCode::ClusterUnavailable, message);
                        return outbox.cx.answer(to, Err(error));
                    }
                    DeliveryUpdate::Extend { timeout_ms } => {
                        Operation::Extend { id, timeout_ms, attempt }
                    }
                };
                self.start_operation(operation, &caller, PendingOperation::on(link, to), outbox);
            }
            Command::ClientResponded(client, age_ms) => {
                if let Some((link, log)) = self.resolve(alias).filter(|(link, _)| link.version >= 1)
                {
                    link.send(LinkRequest::ClientResponded { log, client, age_ms }, outbox);
                }
            }
            Command::Will(ref command)
                if let WillCommand::Find(topic, publisher, to) = &**command =>
            {
                let links = self
                    .links
                    .values()
                    .filter(|link| link.version >= 2)
                    .map(|link| link.id)
                    .collect();
                let operation = Operation::FindWill {
                    topic: topic.clone(),
                    publisher: [(publisher >> 64) as u64, *publisher as u64],
                };
                self.start_operation(
                    operation,
                    &Caller::default(),
                    PendingOperation { to: *to, links, reply: None },
                    outbox,
                );
            }
            other => {
                unreachable!("a client router only consumes from an alias, and sent {other:?}")
            }
        }
    }

    /// Offers a reply to every other instance.
    pub(super) fn offer_reply(&mut self, reply: Box<Reply>, outbox: &mut Outbox) {
        let operation = Operation::Reply {
            correlation: reply.correlation.clone(),
            json: reply.event.json().into_owned(),
        };
        let (caller, to, links) =
            (reply.caller.clone(), reply.to, self.links.keys().copied().collect());
        let pending = PendingOperation { to, links, reply: Some(reply) };
        self.start_operation(operation, &caller, pending, outbox);
    }

    fn start_operation(
        &mut self,
        operation: Operation,
        caller: &Caller,
        pending: PendingOperation,
        outbox: &mut Outbox,
    ) {
        if pending.links.is_empty() {
            return pending.end(Ok(0), outbox);
        }
        self.last_serial += 1;
        for id in &pending.links {
            let link = self.links.get_mut(id).expect("it was just found");
            let caller = link.caller_id(caller, outbox);
            let (serial, operation) = (self.last_serial, operation.clone());
            link.send(LinkRequest::Count { serial, caller, operation }, outbox);
        }
        self.pending.insert(self.last_serial, pending);
    }

    fn on_counted(
        &mut self,
        serial: u64,
        link: LinkId,
        count: Result<usize, ApiError>,
        outbox: &mut Outbox,
    ) {
        let Some(pending) = self.pending.get_mut(&serial).filter(|it| it.links.contains(&link))
        else {
            return;
        };
        pending.links.retain(|other| *other != link);
        if pending.links.is_empty() || matches!(count, Ok(1..)) {
            self.pending.remove(&serial).expect("it was just found").end(count, outbox);
        }
    }

    pub(super) fn on_response(&mut self, id: LinkId, response: LinkResponse, outbox: &mut Outbox) {
        let Some(link) = self.links.get_mut(&id) else { return };
        match response {
            LinkResponse::Presence { client, log, present, owner, version } => {
                link.version = version;
                if version >= 2 {
                    self.demand.add_link(id, outbox);
                }
                if client == Name::forwarder() {
                    return;
                }
                if !link.aliases.contains_key(&log) && self.aliases.len() == ALIASES_MAX {
                    return tracing::error!(
                        "the other instances have over {ALIASES_MAX} logs, and some cannot be reached"
                    );
                }
                let new = || LogId(LogId::FIRST_ALIAS + self.aliases.insert((id, log)) as u16);
                let alias = *link.aliases.entry(log).or_insert_with(new);
                notify_presence(&client, alias, present, owner, outbox);
                if present {
                    link.clients.insert((client, alias));
                } else {
                    link.clients.remove(&(client, alias));
                }
            }
            LinkResponse::Fetched { consumer, log, deliveries, more, isolation } => {
                if let Some(&alias) = link.aliases.get(&log)
                    && link.fetching.remove(&(consumer, alias))
                {
                    let deliveries =
                        deliveries.and_then(|all| all.into_iter().map(decode).collect());
                    let fetched = Fetched { deliveries, more, isolation };
                    notify_fetched(consumer, alias, fetched, outbox);
                }
            }
            LinkResponse::Ready(consumer, log) => {
                if let Some(&alias) = link.aliases.get(&log) {
                    outbox.cx.notify(consumer.shard, Notice::Ready(consumer.id, alias));
                }
            }
            LinkResponse::Wanted { topic, serial, subjects, is_wanted } => {
                self.demand.on_wanted(id, (&topic, serial), subjects, is_wanted, outbox)
            }
            LinkResponse::Counted(serial, count) => self.on_counted(serial, id, count, outbox),
        }
    }
}

impl PendingOperation {
    fn on(link: Option<LinkId>, to: ReturnTo) -> Self {
        Self { to, links: Vec::from_iter(link), reply: None }
    }

    fn end(self, count: Result<usize, ApiError>, Outbox { cx, .. }: &mut Outbox) {
        match self.reply.filter(|_| !matches!(count, Ok(1..))) {
            Some(mut reply) => {
                reply.if_unknown = IfUnknown::Drop;
                cx.reply(reply);
            }
            None => cx.answer(self.to, count.map(Answer::Count)),
        }
    }
}

fn decode(
    EncodedDelivery(id, topic, attempt, archive): EncodedDelivery,
) -> Result<Delivery, ApiError> {
    let Some(event) = DetachedEvent::decode(&archive) else {
        let message = "another instance sent an event in an unknown format";
        return Err(ApiError::new(ErrorCode::ClusterUnavailable, message));
    };
    Ok(Delivery { id, topic, attempt, event: DeliveredEvent::Relayed(event) })
}

fn notify_fetched(consumer: Consumer, log: LogId, fetched: Fetched, outbox: &mut Outbox) {
    outbox.cx.notify(consumer.shard, Notice::Fetched(consumer.id, log, fetched));
}

fn notify_presence(
    client: &Name,
    log: LogId,
    present: bool,
    owner: Option<Name>,
    Outbox { cx, .. }: &mut Outbox,
) {
    for shard in cx.placement.client_shards() {
        let (client, owner) = (client.clone(), owner.clone());
        cx.notify(shard, Notice::Presence { client, log, present, owner });
    }
}
