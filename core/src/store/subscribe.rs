//! Makes and removes subscriptions.

use millrace_wal::Offset;
use millrace_wal::record::{self, Disbanded, Joined, Left, Progress, Record};
use rand_chacha::rand_core::RngCore;
use uuid::Uuid;

use super::catalog::{Membership, Reading, Topic, Tracked};
use super::{Setback, Store};
use crate::group::{Group, GroupId, Limits};
use crate::message::{Command, Context, Notice};
use crate::{Answer, Code, Mode, Name, Options, Refusal, Start, Subscription};

const SUBSCRIPTIONS_PER_LOG_MAX: usize = 1_000_000;
const SUBSCRIPTIONS_PER_CLIENT_MAX: usize = 20_000;
const MEMBERS_MAX: usize = 10_000;

impl Store {
    pub(super) fn subscribe(
        &mut self,
        wanted: &Subscription,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        let (id, records) = match self.membership(&wanted.client, &wanted.topic) {
            Some(Membership { group, member, .. }) => {
                let group = &self.catalog.groups[&group].group;
                if (group.definition.mode, &group.definition.name)
                    != (wanted.mode as u8, &wanted.group)
                {
                    let message = "clientId already subscribes to this topic with another mode or group; unsubscribe first";
                    return Err(Refusal::new(Code::Conflict, message).into());
                }
                let redefined = self.redefine(group, wanted, group.members().len() - 1)?;
                (Uuid::from_bytes(group.member(member).subscription), vec![redefined])
            }
            None => {
                let (id, (group, mut records)) = (cx.random_uuid(), self.find_group(wanted, cx)?);
                let client = wanted.client.key().to_string();
                records.push(Record::Joined(Joined {
                    group: group.0,
                    client,
                    subscription: id.into_bytes(),
                }));
                (id, records)
            }
        };
        self.commit(records, cx)?;
        self.touch(&wanted.client, cx);
        Ok(Answer::Subscribed(id))
    }

    fn membership(&self, client: &Name, topic: &Name) -> Option<Membership> {
        let topic = self.catalog.topics.get_index_of(topic)?;
        self.catalog.clients.get(client)?.memberships.get(&topic).copied()
    }

    /// The group that a new subscription joins, and the records that make it ready.
    fn find_group(
        &self,
        wanted: &Subscription,
        cx: &mut Context,
    ) -> Result<(GroupId, Vec<Record>), Setback> {
        let catalog = &self.catalog;
        let of_client =
            catalog.clients.get(&wanted.client).map_or(0, |client| client.memberships.len());
        check_limit(
            of_client,
            SUBSCRIPTIONS_PER_CLIENT_MAX,
            "subscriptions of one clientId in one log",
        )?;
        check_limit(
            catalog.subscriptions.max(catalog.groups.len()),
            SUBSCRIPTIONS_PER_LOG_MAX,
            "subscriptions in one log",
        )?;
        let no_topic = Topic::default();
        let topic = catalog
            .topics
            .get(&wanted.topic)
            .map_or_else(|| self.check_topic_limit().map(|()| &no_topic), Ok)?;

        let mut records = Vec::new();
        let pools = topic
            .groups
            .iter()
            .filter(|_| wanted.mode == Mode::LoadBalance)
            .map(|id| &catalog.groups[id]);
        if let Some(pool) = { pools }
            .find(|pool| pool.group.is_pool() && pool.group.definition.name == wanted.group)
        {
            let members = pool.group.members().len();
            // Workers are all started with the same `start`; a late one must not move the others.
            if members > 0 || wanted.start.is_none() {
                check_limit(members, MEMBERS_MAX, "members of one group")?;
                return Ok((pool.group.id(), vec![self.redefine(&pool.group, wanted, members)?]));
            }
            records.extend(self.disbanding(pool));
        }

        let (first, not_before_ms) = self.start_of(topic, wanted.start);
        if first <= topic.extent.head && self.log.is_trimming() {
            return Err(Setback::AwaitTrim);
        }
        let id = cx.rng.next_u64();
        records.push(Record::Group(definition(id, first.0, not_before_ms, wanted)));
        // What lies before the group is measured when it reads its first event, which is at once.
        let (next, taken_bytes) = (first.min(topic.extent.head.next()).0, topic.extent.bytes);
        records.push(Record::Progress(Progress {
            group: id,
            next,
            taken_bytes,
            unsettled: Vec::new(),
        }));
        Ok((GroupId(id), records))
    }

    /// The first offset of a new group, and the time before which it skips events.
    fn start_of(&self, topic: &Topic, start: Option<Start>) -> (Offset, u64) {
        let groups = || topic.groups.iter().map(|id| &self.catalog.groups[id].group);
        match start {
            Some(Start::Earliest) => (Offset(1), 0),
            Some(Start::Offset(offset)) => (offset.max(Offset(1)), 0),
            Some(Start::Time(unix_ms)) => (Offset(1), unix_ms),
            // As in EventMesh, what was published while nobody subscribed goes to whoever comes next.
            None if groups().all(|group| group.members().len() == 0) => {
                (groups().map(Group::floor).fold(topic.floor, Offset::max).next(), 0)
            }
            None | Some(Start::Latest) => (topic.extent.head.next(), 0),
        }
    }

    fn redefine(
        &self,
        group: &Group,
        wanted: &Subscription,
        other_members: usize,
    ) -> Result<Record, Refusal> {
        let (theirs, ours) =
            (group.limits, Limits::new(&wanted.options, &wanted.topic, &self.broker.config));
        let differences = [
            ("exclusive", theirs.exclusive != ours.exclusive),
            ("ackTimeoutMs", theirs.ack_timeout_ms != ours.ack_timeout_ms),
            ("maxAttempts", theirs.attempts_max != ours.attempts_max),
            ("maxInFlight", theirs.inflight_max != ours.inflight_max),
            ("respectTtl", theirs.respect_ttl != ours.respect_ttl),
            ("maxBacklogBytes", theirs.backlog_bytes_max != ours.backlog_bytes_max),
            ("overflow", theirs.drop_oldest != ours.drop_oldest),
        ];
        if let Some((field, _)) =
            differences.iter().find(|(_, differs)| *differs && other_members > 0)
        {
            return Err(Refusal::new(
                Code::Conflict,
                format!("{field} differs from that of the group's other members"),
            ));
        }
        let record::Group { id, first, not_before_ms, .. } = group.definition;
        Ok(Record::Group(definition(id, first, not_before_ms, wanted)))
    }

    pub(super) fn unsubscribe(
        &mut self,
        client: &Name,
        topic: Option<&Name>,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        let groups: Vec<_> = match (topic, self.catalog.clients.get(client)) {
            (Some(topic), _) => {
                self.membership(client, topic).iter().map(|membership| membership.group).collect()
            }
            (None, Some(client)) => {
                client.memberships.values().map(|membership| membership.group).collect()
            }
            (None, None) => Vec::new(),
        };
        let records =
            groups.iter().flat_map(|id| self.leaving(&self.catalog.groups[id], client)).collect();
        self.commit(records, cx)?;
        for id in &groups {
            if let Some(tracked) = self.catalog.groups.get_mut(id) {
                tracked.emptied_at = cx.now.steady;
            }
        }
        Ok(Answer::Count(groups.len()))
    }

    /// The records that take `client` out of a group. A pool's position outlives its members.
    pub(super) fn leaving(&self, tracked: &Tracked, client: &Name) -> Vec<Record> {
        if tracked.group.is_pool() {
            vec![Record::Left(Left {
                group: tracked.group.id().0,
                client: client.key().to_string(),
            })]
        } else {
            self.disbanding(tracked).into()
        }
    }

    pub(super) fn disbanding(&self, tracked: &Tracked) -> [Record; 2] {
        let topic = record::Topic {
            floor: tracked.group.floor().0,
            ..self.catalog.topic_record(tracked.topic)
        };
        [Record::Topic(topic), Record::Disbanded(Disbanded { group: tracked.group.id().0 })]
    }

    /// Appends records as one batch, and then makes them true.
    pub(super) fn commit(&mut self, records: Vec<Record>, cx: &mut Context) -> Result<(), Setback> {
        if !records.is_empty() {
            self.log.append_records(&records)?;
        }
        for record in records {
            if let Record::Disbanded(Disbanded { group }) = record {
                self.forget(GroupId(group), cx);
            }
            self.catalog.apply(record);
        }
        self.announce_presence(cx);
        Ok(())
    }

    /// Lets go of what the store has in hand for a group that is about to be disbanded.
    fn forget(&mut self, id: GroupId, cx: &mut Context) {
        let tracked = self.catalog.groups.get_mut(&id).expect("only a known group is disbanded");
        cx.stats.pending.subtract(tracked.reported_pending);
        if let Some(at) = tracked.timer {
            self.timers.remove(&(at, id));
        }
        if let Reading::FromDisk(fetches) = &mut tracked.reading {
            fetches.drain(..).for_each(|fetch| cx.command(self.id, Command::Fetch(fetch)));
        }
    }

    pub(super) fn announce_presence(&mut self, cx: &mut Context) {
        for (client, present) in self.catalog.presence.drain(..) {
            for shard in cx.placement.shards() {
                cx.notify(
                    shard,
                    Notice::Presence { client: client.clone(), log: self.id, present },
                );
            }
        }
    }
}

fn check_limit(count: usize, max: usize, what: &str) -> Result<(), Refusal> {
    if count < max {
        Ok(())
    } else {
        Err(Refusal::new(Code::LimitReached, format!("there may be {max} {what}")))
    }
}

fn definition(id: u64, first: u64, not_before_ms: u64, wanted: &Subscription) -> record::Group {
    let Options {
        exclusive,
        drop_oldest,
        respect_ttl,
        ack_timeout_ms,
        attempts_max,
        inflight_max,
        backlog_bytes_max,
    } = wanted.options;
    record::Group {
        id,
        topic: wanted.topic.key().to_string(),
        name: wanted.group.clone(),
        mode: wanted.mode as u8,
        exclusive,
        drop_oldest,
        first,
        not_before_ms,
        respect_ttl,
        ack_timeout_ms,
        attempts_max,
        inflight_max,
        backlog_bytes_max,
    }
}
