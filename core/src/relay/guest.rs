//! Lets this instance's edges consume from the logs of others, as if those were its own.
//!
//! Each such log gets an *alias*, a log number that leads here. When a link breaks, all that an edge
//! awaits from it is answered, and its logs are said to have no clients.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use millrace_wal::LooseEvent;
use slab::Slab;

use super::wire::{Asked, Badge, Deed, Parcel, PeerRequest, Told};
use super::{LinkId, Output, Post};
use crate::cluster::{ForwardedIdentity, InstanceId};
use crate::delivery::DeliveredEvent;
use crate::message::{Call, Command, Consumer, Fetch, Fetched, IfUnknown, Notice, Reply, ReturnTo};
use crate::{Answer, ApiError, Caller, Delivery, DeliveryUpdate, ErrorCode, LogId, Name};

const ALIASES_MAX: usize = (u16::MAX - LogId::FIRST_ALIAS) as usize;

#[derive(Default)]
pub(super) struct Guest {
    links: HashMap<LinkId, Link>,
    aliases: Slab<(LinkId, LogId)>,
    counting: HashMap<u64, Counting>,
    last_serial: u64,
}

struct Link {
    id: LinkId,
    instance_id: InstanceId,
    /// That of the host's messages, once it has named a client.
    version: u8,
    /// By the host's own numbers.
    aliases: HashMap<LogId, LogId>,
    /// Both with the alias of the log.
    clients: HashSet<(Name, LogId)>,
    fetching: HashSet<(Consumer, LogId)>,
    badges: HashMap<Badge, Caller>,
}

/// A deed that some hosts have yet to answer.
struct Counting {
    to: ReturnTo,
    links: Vec<LinkId>,
    /// It goes back to its switchboard if no host takes it.
    reply: Option<Box<Reply>>,
}

impl Link {
    fn ask(&self, asked: Asked, post: &mut Post) {
        post.outputs.push(Output::PeerRequest(self.id, PeerRequest(asked)));
    }

    fn badge(&mut self, caller: &Caller, post: &mut Post) -> Badge {
        let badge = FixedState::default().hash_one(caller.name()) as Badge;
        if self.badges.get(&badge) != Some(caller) {
            self.badges.insert(badge, caller.clone());
            self.ask(Asked::Introduce(badge, ForwardedIdentity::of(caller)), post);
        }
        badge
    }
}

impl Guest {
    pub(super) fn link_up(&mut self, id: LinkId, instance_id: InstanceId) {
        let (aliases, clients, fetching, badges) = Default::default();
        self.links
            .insert(id, Link { id, instance_id, version: 0, aliases, clients, fetching, badges });
    }

    pub(super) fn link_down(&mut self, id: LinkId, post: &mut Post) {
        let Some(link) = self.links.remove(&id) else { return };
        link.clients
            .into_iter()
            .for_each(|(client, log)| announce(&client, log, false, None, post));
        link.fetching
            .into_iter()
            .for_each(|(consumer, log)| fetched(consumer, log, Fetched::nothing(), post));
        self.aliases.retain(|_, (link, _)| *link != id);
        let lost = ApiError::new(
            ErrorCode::ClusterUnavailable,
            "the link to the instance that owns the subscription broke",
        );
        for serial in self.counting.keys().copied().collect::<Vec<_>>() {
            self.on_counted(serial, id, Err(lost.clone()), post);
        }
    }

    /// The link that an alias leads to, and the log's number there.
    fn resolve(&mut self, alias: LogId) -> Option<(&mut Link, LogId)> {
        let (link, log) = self.aliases.get(usize::from(alias.0 - LogId::FIRST_ALIAS))?;
        Some((self.links.get_mut(link)?, *log))
    }

    fn link_to(&self, instance_id: Option<InstanceId>) -> Option<LinkId> {
        self.links.values().find(|link| Some(link.instance_id) == instance_id).map(|link| link.id)
    }

    pub(super) fn command(&mut self, alias: LogId, command: Command, post: &mut Post) {
        match command {
            Command::Fetch(Fetch {
                caller,
                client,
                consumer,
                events_max,
                bytes_max,
                has_company,
            }) => {
                let Some((link, log)) = self.resolve(alias) else {
                    return fetched(consumer, alias, Fetched::nothing(), post);
                };
                link.fetching.insert((consumer, alias));
                let caller = link.badge(&caller, post);
                link.ask(
                    Asked::Fetch {
                        consumer,
                        log,
                        client,
                        caller,
                        events_max,
                        bytes_max,
                        has_company,
                    },
                    post,
                );
            }
            Command::Detach { consumer, hung_up, .. } => {
                if let Some((link, log)) = self.resolve(alias) {
                    link.ask(Asked::Detach { consumer, log, hung_up }, post);
                }
            }
            Command::Unfetch(consumer, ids) => {
                if let Some(link) = self.link_to(ids[0].instance_id) {
                    self.links[&link].ask(Asked::Unfetch(consumer, ids), post);
                }
            }
            Command::Ack(ids, caller, to) => {
                let links = Vec::from_iter(self.link_to(ids[0].instance_id));
                self.count(Deed::Ack(ids), &caller, Counting { to, links, reply: None }, post);
            }
            Command::UpdateDelivery { id, attempt, update, caller, to } => {
                let link = self.link_to(id.instance_id);
                let nack = |delay_ms, requeue| Deed::Nack { id, delay_ms, requeue, attempt };
                let deed = match update {
                    DeliveryUpdate::Retry { delay_ms } => nack(delay_ms, true),
                    DeliveryUpdate::Reject => nack(0, false),
                    DeliveryUpdate::Extend { .. }
                        if link.is_some_and(|it| self.links[&it].version < 1) =>
                    {
                        let message =
                            "the instance that owns the subscription cannot extend it yet";
                        return post.cx.answer(
                            to,
                            Err(ApiError::new(ErrorCode::ClusterUnavailable, message)),
                        );
                    }
                    DeliveryUpdate::Extend { timeout_ms } => {
                        Deed::Extend { id, timeout_ms, attempt }
                    }
                };
                let links = Vec::from_iter(link);
                self.count(deed, &caller, Counting { to, links, reply: None }, post);
            }
            Command::Answered(client, age_ms) => {
                if let Some((link, log)) = self.resolve(alias).filter(|(link, _)| link.version >= 1)
                {
                    link.ask(Asked::Answered { log, client, age_ms }, post);
                }
            }
            other => unreachable!("an edge only consumes from an alias, and sent {other:?}"),
        }
    }

    /// Offers a reply to every other instance.
    pub(super) fn search(&mut self, reply: Box<Reply>, post: &mut Post) {
        let deed = Deed::Reply {
            correlation: reply.correlation.clone(),
            json: reply.event.json().to_owned(),
        };
        let (caller, to, links) =
            (reply.caller.clone(), reply.to, self.links.keys().copied().collect());
        self.count(deed, &caller, Counting { to, links, reply: Some(reply) }, post);
    }

    fn count(&mut self, deed: Deed, caller: &Caller, counting: Counting, post: &mut Post) {
        if counting.links.is_empty() {
            return counting.end(Ok(0), post);
        }
        self.last_serial += 1;
        for id in &counting.links {
            let link = self.links.get_mut(id).expect("it was just found");
            let caller = link.badge(caller, post);
            link.ask(Asked::Count { serial: self.last_serial, caller, deed: deed.clone() }, post);
        }
        self.counting.insert(self.last_serial, counting);
    }

    fn on_counted(
        &mut self,
        serial: u64,
        link: LinkId,
        count: Result<usize, ApiError>,
        post: &mut Post,
    ) {
        let Some(counting) = self.counting.get_mut(&serial).filter(|it| it.links.contains(&link))
        else {
            return;
        };
        counting.links.retain(|other| *other != link);
        if counting.links.is_empty() || matches!(count, Ok(1..)) {
            self.counting.remove(&serial).expect("it was just found").end(count, post);
        }
    }

    pub(super) fn hear(&mut self, id: LinkId, told: Told, post: &mut Post) {
        let Some(link) = self.links.get_mut(&id) else { return };
        match told {
            Told::Presence { client, log, present, owner, version } => {
                link.version = version;
                if !link.aliases.contains_key(&log) && self.aliases.len() == ALIASES_MAX {
                    return tracing::error!(
                        "the other instances have over {ALIASES_MAX} logs, and some cannot be reached"
                    );
                }
                let new = || LogId(LogId::FIRST_ALIAS + self.aliases.insert((id, log)) as u16);
                let alias = *link.aliases.entry(log).or_insert_with(new);
                announce(&client, alias, present, owner, post);
                let _ = if present {
                    link.clients.insert((client, alias))
                } else {
                    link.clients.remove(&(client, alias))
                };
            }
            Told::Fetched { consumer, log, deliveries, more, isolation } => {
                if let Some(&alias) = link.aliases.get(&log)
                    && link.fetching.remove(&(consumer, alias))
                {
                    let deliveries =
                        deliveries.and_then(|all| all.into_iter().map(unpack).collect());
                    fetched(consumer, alias, Fetched { deliveries, more, isolation }, post);
                }
            }
            Told::Ready(consumer, log) => {
                if let Some(&alias) = link.aliases.get(&log) {
                    post.cx.notify(consumer.shard, Notice::Ready(consumer.id, alias));
                }
            }
            Told::Counted(serial, count) => self.on_counted(serial, id, count, post),
        }
    }
}

impl Counting {
    fn end(self, count: Result<usize, ApiError>, Post { cx, .. }: &mut Post) {
        match self.reply.filter(|_| !matches!(count, Ok(1..))) {
            Some(mut reply) => {
                reply.if_unknown = IfUnknown::Drop;
                cx.call(cx.placement.reply_router_of(&reply.correlation), Call::Reply(reply));
            }
            None => cx.answer(self.to, count.map(Answer::Count)),
        }
    }
}

fn unpack(Parcel(id, topic, attempt, archive): Parcel) -> Result<Delivery, ApiError> {
    let unreadable = || {
        ApiError::new(
            ErrorCode::ClusterUnavailable,
            "another instance sent an event in an unknown format",
        )
    };
    Ok(Delivery {
        id,
        topic,
        attempt,
        event: DeliveredEvent::Relayed(LooseEvent::new(&archive).ok_or_else(unreadable)?),
    })
}

fn fetched(consumer: Consumer, log: LogId, fetched: Fetched, post: &mut Post) {
    post.cx.notify(consumer.shard, Notice::Fetched(consumer.id, log, fetched));
}

fn announce(
    client: &Name,
    log: LogId,
    present: bool,
    owner: Option<Name>,
    Post { cx, .. }: &mut Post,
) {
    for shard in cx.placement.client_shards() {
        cx.notify(
            shard,
            Notice::Presence { client: client.clone(), log, present, owner: owner.clone() },
        );
    }
}
