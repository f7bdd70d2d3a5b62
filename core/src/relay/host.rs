//! Stands for the consumers of other instances, as if it were the edge that they are connected to.
//! When a link breaks, they have all hung up.

use std::sync::Arc;

use foldhash::HashMap;

use super::wire::{Asked, Badge, Deed, Parcel, PeerResponse, Told, VERSION};
use super::{LinkId, Output, Post, Purpose};
use crate::message::{Call, Command, Consumer, Fetch, Fetched, IfUnknown, Notice, Reply};
use crate::{Broker, Caller, ConsumerId, Delivery, DeliveryUpdate, EventBuf, LogId, Name, Parser};

pub(super) struct Host {
    broker: Arc<Broker>,
    parser: Parser,
    links: HashMap<LinkId, Link>,
    /// The clients of this instance's logs, with their users.
    clients: HashMap<(Name, LogId), Option<Name>>,
    visitors: HashMap<ConsumerId, Visitor>,
    last_id: u64,
}

#[derive(Default)]
struct Link {
    badges: HashMap<Badge, Caller>,
    visitors: HashMap<(Consumer, LogId), ConsumerId>,
}

/// A guest's consumer, in one log.
struct Visitor {
    link: LinkId,
    theirs: Consumer,
    log: LogId,
    client: Name,
    /// It must then stay until the store has answered.
    is_fetching: bool,
}

pub(super) fn tell(link: LinkId, told: Told, post: &mut Post) {
    post.outputs.push(Output::PeerResponse(link, PeerResponse(told)));
}

impl Host {
    pub(super) fn new(broker: Arc<Broker>) -> Self {
        let (parser, links, clients, visitors) = Default::default();
        Self { broker, parser, links, clients, visitors, last_id: 0 }
    }

    pub(super) fn link_up(&mut self, id: LinkId, post: &mut Post) {
        self.links.insert(id, Link::default());
        for ((client, log), owner) in &self.clients {
            tell(
                id,
                Told::Presence {
                    client: client.clone(),
                    log: *log,
                    present: true,
                    owner: owner.clone(),
                    version: VERSION,
                },
                post,
            );
        }
    }

    pub(super) fn link_down(&mut self, id: LinkId, post: &mut Post) {
        for id in self.links.remove(&id).into_iter().flat_map(|link| link.visitors.into_values()) {
            if !self.visitors[&id].is_fetching {
                self.detach(id, true, post);
            }
        }
    }

    fn detach(&mut self, id: ConsumerId, hung_up: bool, Post { cx, .. }: &mut Post) {
        let Visitor { client, log, .. } =
            self.visitors.remove(&id).expect("a listed visitor exists");
        cx.command(
            log,
            Command::Detach { client, consumer: Consumer { shard: cx.shard, id }, hung_up },
        );
    }

    pub(super) fn hear(&mut self, from: LinkId, asked: Asked, post: &mut Post) {
        let Some(link) = self.links.get_mut(&from) else { return };
        let shard = post.cx.shard;
        let caller_of = |badge| {
            link.badges.get(&badge).cloned().unwrap_or_else(|| Caller::default().stripped())
        };
        match asked {
            Asked::Introduce(badge, identity) => {
                drop(link.badges.insert(badge, identity.into_caller(&self.broker.tenants)))
            }
            Asked::Fetch { consumer, log, client, caller, events_max, bytes_max, has_company }
                if post.cx.placement.has_log(log) =>
            {
                let caller = caller_of(caller);
                self.last_id += 1;
                let id = *link.visitors.entry((consumer, log)).or_insert(ConsumerId(self.last_id));
                let visitor = Visitor {
                    link: from,
                    theirs: consumer,
                    log,
                    client: client.clone(),
                    is_fetching: true,
                };
                self.visitors.insert(id, visitor);
                let consumer = Consumer { shard, id };
                post.cx.command(
                    log,
                    Command::Fetch(Fetch {
                        caller,
                        client,
                        consumer,
                        events_max,
                        bytes_max,
                        has_company,
                    }),
                );
            }
            Asked::Fetch { .. } => {
                tracing::error!("another instance fetches from a log that is not here")
            }
            Asked::Answered { log, client, age_ms } => {
                if post.cx.placement.has_log(log) {
                    post.cx.command(log, Command::Answered(client, age_ms));
                }
            }
            Asked::Unfetch(consumer, ids) => {
                if let Some(log) = ids.first().map(|id| id.log)
                    && let Some(&id) = link.visitors.get(&(consumer, log))
                {
                    post.cx.command(log, Command::Unfetch(Consumer { shard, id }, ids));
                }
            }
            Asked::Detach { consumer, log, hung_up } => {
                if let Some(id) = link.visitors.remove(&(consumer, log)) {
                    self.detach(id, hung_up, post);
                }
            }
            Asked::Count { serial, caller, deed } => {
                let caller = caller_of(caller);
                if self.carry_out(deed, caller, Purpose::Count(from, serial), post).is_none() {
                    tell(from, Told::Counted(serial, Ok(0)), post);
                }
            }
        }
    }

    /// Does nothing with a deed that can be about nothing here.
    fn carry_out(
        &mut self,
        deed: Deed,
        caller: Caller,
        purpose: Purpose,
        post: &mut Post,
    ) -> Option<()> {
        let placement = Arc::clone(&post.cx.placement);
        let log_for = |id| placement.log_for(id).filter(|log| placement.has_log(*log));
        match deed {
            Deed::Ack(ids) => {
                let (log, to) = (log_for(ids.first()?)?, post.expect(purpose));
                post.cx.command(log, Command::Ack(ids, caller, to));
            }
            Deed::Nack { id, delay_ms, requeue, attempt } => {
                let (log, to) = (log_for(&id)?, post.expect(purpose));
                let update = DeliveryUpdate::of_nack(delay_ms, requeue);
                post.cx.command(log, Command::UpdateDelivery { id, attempt, update, caller, to });
            }
            Deed::Extend { id, timeout_ms, attempt } => {
                let (log, to) = (log_for(&id)?, post.expect(purpose));
                let update = DeliveryUpdate::Extend { timeout_ms };
                post.cx.command(log, Command::UpdateDelivery { id, attempt, update, caller, to });
            }
            Deed::Reply { correlation, json } => {
                let event = EventBuf::extended(&mut self.parser, &json, &[]).0;
                let (shard, to) = (placement.reply_router_of(&correlation), post.expect(purpose));
                let reply =
                    Reply { correlation, event, caller, to, if_unknown: IfUnknown::Decline };
                post.cx.call(shard, Call::Reply(Box::new(reply)));
            }
        }
        Some(())
    }

    pub(super) fn on_notice(&mut self, notice: Notice, post: &mut Post) {
        match notice {
            Notice::Presence { client, .. } if client == Name::forwarder() => {}
            Notice::Presence { client, log, present, owner } => {
                for link in self.links.keys() {
                    tell(
                        *link,
                        Told::Presence {
                            client: client.clone(),
                            log,
                            present,
                            owner: owner.clone(),
                            version: VERSION,
                        },
                        post,
                    );
                }
                let _ = if present {
                    self.clients.insert((client, log), owner)
                } else {
                    self.clients.remove(&(client, log))
                };
            }
            Notice::Fetched(consumer, _, fetched) => self.on_fetched(consumer, fetched, post),
            Notice::Ready(id, log) => {
                if let Some(visitor) = self.visitors.get(&id) {
                    tell(visitor.link, Told::Ready(visitor.theirs, log), post);
                }
            }
            other => unreachable!("the relay has no feeds or requests, and was sent {other:?}"),
        }
    }

    fn on_fetched(
        &mut self,
        id: ConsumerId,
        Fetched { deliveries, more, isolation }: Fetched,
        post: &mut Post,
    ) {
        let Some(visitor) = self.visitors.get_mut(&id) else { return };
        visitor.is_fetching = false;
        let Visitor { link, theirs: consumer, log, .. } = *visitor;
        if !self.links.contains_key(&link) {
            let ids = deliveries.iter().flatten().map(|delivery| delivery.id).collect();
            post.cx.command(log, Command::Unfetch(Consumer { shard: post.cx.shard, id }, ids));
            return self.detach(id, true, post);
        }
        let pack = |it: Delivery| {
            let archive = it.stored().expect("it is from a store").archive().to_vec();
            Parcel(it.id, it.topic, it.attempt, archive)
        };
        let deliveries = deliveries.map(|all| all.into_iter().map(pack).collect());
        tell(link, Told::Fetched { consumer, log, deliveries, more, isolation }, post);
    }
}
