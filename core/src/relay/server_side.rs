//! The server side of the links: acts as the local client router for the consumers of other
//! instances. When a link breaks, all its consumers are treated as disconnected.

use std::sync::Arc;

use foldhash::HashMap;

use super::demand::LocalDemand;
use super::wire::{CallerId, EncodedDelivery, LinkRequest, LinkResponse, Operation, VERSION};
use super::{LinkId, Outbox, Waiter};
use millrace_wal::DetachedEvent;

use crate::client_router::send_will;
use crate::message::{Command, Consumer, Fetch, Fetched, IfUnknown, Notice, Reply, WillAction};
use crate::{Broker, Caller, ConsumerId, Delivery, DeliveryUpdate, EventBuf, LogId, Name, Parser};

pub(super) struct ServerSide {
    broker: Arc<Broker>,
    parser: Parser,
    links: HashMap<LinkId, Link>,
    /// The clients of this instance's logs, with their users.
    clients: HashMap<(Name, LogId), Option<Name>>,
    consumers: HashMap<ConsumerId, RemoteConsumer>,
    last_id: u64,
    pub(super) demand: LocalDemand,
}

#[derive(Default)]
struct Link {
    callers: HashMap<CallerId, Caller>,
    consumers: HashMap<(Consumer, LogId), ConsumerId>,
}

/// A consumer on another instance, as it is attached to one local log.
struct RemoteConsumer {
    link: LinkId,
    address: Consumer,
    log: LogId,
    client: Name,
    /// While this is true, the entry must stay until the store has answered.
    is_fetching: bool,
}

fn presence(client: &Name, log: LogId, present: bool, owner: &Option<Name>) -> LinkResponse {
    let (client, owner) = (client.clone(), owner.clone());
    LinkResponse::Presence { client, log, present, owner, version: VERSION }
}

impl ServerSide {
    pub(super) fn new(broker: Arc<Broker>) -> Self {
        let (parser, links, clients, consumers) = Default::default();
        Self {
            broker,
            parser,
            links,
            clients,
            consumers,
            last_id: 0,
            demand: LocalDemand::default(),
        }
    }

    pub(super) fn link_up(&mut self, id: LinkId, outbox: &mut Outbox) {
        self.links.insert(id, Link::default());
        // Every version takes this message, and it tells the client side ours at once.
        outbox.respond(id, presence(&Name::forwarder(), LogId(0), false, &None));
        for ((client, log), owner) in &self.clients {
            outbox.respond(id, presence(client, *log, true, owner));
        }
    }

    pub(super) fn link_down(&mut self, id: LinkId, outbox: &mut Outbox) {
        self.demand.stop(id, None, outbox);
        for id in self.links.remove(&id).into_iter().flat_map(|link| link.consumers.into_values()) {
            if !self.consumers[&id].is_fetching {
                self.detach(id, true, outbox);
            }
        }
    }

    fn detach(&mut self, id: ConsumerId, hung_up: bool, Outbox { cx, .. }: &mut Outbox) {
        let RemoteConsumer { client, log, .. } =
            self.consumers.remove(&id).expect("a link lists only consumers that exist");
        let consumer = Consumer { shard: cx.shard, id };
        cx.command(log, Command::Detach { client, consumer, hung_up });
    }

    pub(super) fn on_request(&mut self, from: LinkId, request: LinkRequest, outbox: &mut Outbox) {
        let Some(link) = self.links.get_mut(&from) else { return };
        let shard = outbox.cx.shard;
        let caller_of = |caller_id| {
            let registered = link.callers.get(&caller_id).cloned();
            registered.unwrap_or_else(|| Caller::default().without_rights())
        };
        match request {
            LinkRequest::RegisterCaller(caller_id, identity) => {
                link.callers.insert(caller_id, identity.into_caller(&self.broker.tenants));
            }
            LinkRequest::Fetch {
                consumer,
                log,
                client,
                caller,
                events_max,
                bytes_max,
                has_other_deliveries,
            } if outbox.cx.placement.has_log(log) => {
                let caller = caller_of(caller);
                self.last_id += 1;
                let id = *link.consumers.entry((consumer, log)).or_insert(ConsumerId(self.last_id));
                let remote = RemoteConsumer {
                    link: from,
                    address: consumer,
                    log,
                    client: client.clone(),
                    is_fetching: true,
                };
                self.consumers.insert(id, remote);
                let consumer = Consumer { shard, id };
                let fetch =
                    Fetch { caller, client, consumer, events_max, bytes_max, has_other_deliveries };
                outbox.cx.command(log, Command::Fetch(fetch));
            }
            LinkRequest::Fetch { .. } => {
                tracing::error!("another instance fetches from a log that is not here")
            }
            LinkRequest::ClientResponded { log, client, age_ms } => {
                if outbox.cx.placement.has_log(log) {
                    outbox.cx.command(log, Command::ClientResponded(client, age_ms));
                }
            }
            LinkRequest::Unfetch(consumer, ids) => {
                if let Some(log) = ids.first().map(|id| id.log)
                    && let Some(&id) = link.consumers.get(&(consumer, log))
                {
                    outbox.cx.command(log, Command::Unfetch(Consumer { shard, id }, ids));
                }
            }
            LinkRequest::Detach { consumer, log, hung_up } => {
                if let Some(id) = link.consumers.remove(&(consumer, log)) {
                    self.detach(id, hung_up, outbox);
                }
            }
            LinkRequest::Demand { topic, serial: Some(serial) } => {
                self.demand.start(from, (topic, serial), &self.broker.unowned, outbox)
            }
            LinkRequest::Demand { topic, serial: None } => {
                self.demand.stop(from, Some(&topic), outbox)
            }
            LinkRequest::Count { serial, caller, operation } => {
                let (caller, waiter) = (caller_of(caller), Waiter::Count(from, serial));
                if self.start_operation(operation, caller, waiter, outbox).is_none() {
                    outbox.respond(from, LinkResponse::Counted(serial, Ok(0)));
                }
            }
        }
    }

    /// Starts an operation. Returns `None`, and does nothing, if it refers to no local log.
    fn start_operation(
        &mut self,
        operation: Operation,
        caller: Caller,
        waiter: Waiter,
        outbox: &mut Outbox,
    ) -> Option<()> {
        let placement = Arc::clone(&outbox.cx.placement);
        let log_of_delivery =
            |id| placement.log_of_delivery(id).filter(|log| placement.has_log(*log));
        match operation {
            Operation::Ack(ids) => {
                let (log, to) = (log_of_delivery(ids.first()?)?, outbox.add_waiter(waiter));
                outbox.cx.command(log, Command::Ack(ids, caller, to));
            }
            Operation::Nack { id, delay_ms, requeue, attempt } => {
                let (log, to) = (log_of_delivery(&id)?, outbox.add_waiter(waiter));
                let update = DeliveryUpdate::of_nack(delay_ms, requeue);
                outbox.cx.command(log, Command::UpdateDelivery { id, attempt, update, caller, to });
            }
            Operation::Extend { id, timeout_ms, attempt } => {
                let (log, to) = (log_of_delivery(&id)?, outbox.add_waiter(waiter));
                let update = DeliveryUpdate::Extend { timeout_ms };
                outbox.cx.command(log, Command::UpdateDelivery { id, attempt, update, caller, to });
            }
            Operation::FindWill { topic, publisher: [high, low] } => {
                let (publisher, to) =
                    (u128::from(high) << 64 | u128::from(low), outbox.add_waiter(waiter));
                send_will(topic, WillAction::Find(publisher), to, &mut outbox.cx);
            }
            Operation::Reply { correlation, json } => {
                let event = EventBuf::extended(&mut self.parser, &json, &[]).0;
                let (to, if_unknown) = (outbox.add_waiter(waiter), IfUnknown::Decline);
                outbox.cx.reply(Box::new(Reply { correlation, event, caller, to, if_unknown }));
            }
        }
        Some(())
    }

    pub(super) fn on_notice(&mut self, notice: Notice, outbox: &mut Outbox) {
        match notice {
            Notice::Presence { client, .. } if client == Name::forwarder() => {}
            Notice::Presence { client, log, present, owner } => {
                for link in self.links.keys() {
                    outbox.respond(*link, presence(&client, log, present, &owner));
                }
                if present {
                    self.clients.insert((client, log), owner);
                } else {
                    self.clients.remove(&(client, log));
                }
            }
            Notice::Fetched(consumer, _, fetched) => self.on_fetched(consumer, fetched, outbox),
            Notice::Ready(id, log) => {
                if let Some(remote) = self.consumers.get(&id) {
                    outbox.respond(remote.link, LinkResponse::Ready(remote.address, log));
                }
            }
            other => unreachable!("the relay has no feeds or requests, and was sent {other:?}"),
        }
    }

    fn on_fetched(
        &mut self,
        id: ConsumerId,
        Fetched { deliveries, more, isolation }: Fetched,
        outbox: &mut Outbox,
    ) {
        let Some(remote) = self.consumers.get_mut(&id) else { return };
        remote.is_fetching = false;
        let RemoteConsumer { link, address: consumer, log, .. } = *remote;
        if !self.links.contains_key(&link) {
            let ids = deliveries.iter().flatten().map(|delivery| delivery.id).collect();
            outbox.cx.command(log, Command::Unfetch(Consumer { shard: outbox.cx.shard, id }, ids));
            return self.detach(id, true, outbox);
        }
        let encode = |it: Delivery| {
            let archive = DetachedEvent::encode(&it.event());
            EncodedDelivery(it.id, it.topic, it.attempt, archive)
        };
        let deliveries = deliveries.map(|all| all.into_iter().map(encode).collect());
        outbox.respond(link, LinkResponse::Fetched { consumer, log, deliveries, more, isolation });
    }
}
