//! The groups that this instance owns in a cluster.
//!
//! The meta store, not the log, says which groups there are. So each owned group's configuration and
//! offsets are reported to the cluster, and a group is taken over from where its last owner left it.

mod takeover;

use foldhash::HashSet;
use millrace_wal::record::{GroupRemoved, GroupView, MemberLeft, Record};
use uuid::Uuid;

pub(super) use self::takeover::Takeover;
use super::mirrors::Mirrors;
use super::subscriptions::{GroupEntry, Subscriptions, forwarding_group_id};
use super::topics::TopicCatalog;
use crate::cluster::{
    GroupConfig, GroupKey, GroupMember, GroupName, GroupPosition, GroupReport, Lag,
};
use crate::group::{GroupId, options_of};
use crate::{Mode, Name, Start, Topics};

/// The most groups in one report.
const REPORT_GROUPS_MAX: usize = 512;

#[derive(Default)]
pub(super) struct Ownership {
    /// The groups whose configuration may have changed since the last report.
    changed: HashSet<GroupKey>,
}

impl Ownership {
    /// Notes a record that is about to be applied. A store changes a group's configuration by
    /// itself when members expire, or come with other rights.
    pub(super) fn before_record(
        &mut self,
        record: &Record,
        subscriptions: &Subscriptions,
        topics: &TopicCatalog,
    ) {
        if let Record::MemberLeft(MemberLeft { group, .. })
        | Record::GroupRemoved(GroupRemoved { group })
        | Record::GroupView(GroupView { group, .. }) = record
        {
            self.changed.extend(
                subscriptions.groups().get(GroupId(*group)).and_then(|it| key_of(it, topics)),
            );
        }
    }

    /// Reports what has changed since the last call.
    pub(super) fn report(
        &mut self,
        subscriptions: &mut Subscriptions,
        topics: &TopicCatalog,
        mirrors: &Mirrors,
    ) -> GroupReport {
        let (due, left) = subscriptions.groups_mut().take_unreported(REPORT_GROUPS_MAX);
        GroupReport {
            reports_left: left.div_ceil(REPORT_GROUPS_MAX),
            changed_configs: self.changed.drain().collect(),
            ..report_positions(due, subscriptions, topics, mirrors)
        }
    }
}

/// Finds the group that the cluster knows by this key.
pub(super) fn find_group(
    key: &GroupKey,
    subscriptions: &Subscriptions,
    topics: &TopicCatalog,
    mirrors: &Mirrors,
) -> Option<GroupId> {
    let (topic, groups) = (key.topics.name(), subscriptions.groups());
    match &key.name {
        GroupName::Queue(name) => Some(mirrors.find_queue_group(topic, name, topics, groups)?.id()),
        GroupName::Client(client) => {
            subscriptions.clients().get(client)?.subscriptions(None).map(|(_, id)| id).find(|id| {
                let group = groups[*id].group();
                *group.topic().shared() == **topic.key() && !group.is_queue_group()
            })
        }
    }
}

fn key_of(subscription: &GroupEntry, topics: &TopicCatalog) -> Option<GroupKey> {
    let group = Some(subscription).filter(|it| !it.source().is_forwarding())?.group();
    let name = match group.is_queue_group() {
        true => GroupName::Queue(group.definition().name.clone()),
        false => GroupName::Client(group.members().next()?.1.client().clone()),
    };
    Some(GroupKey {
        topics: Topics::from_key(topics.name(subscription.source().topic).shared()),
        name,
    })
}

pub(super) fn config_of(id: GroupId, subscriptions: &Subscriptions) -> GroupConfig {
    let group = subscriptions.groups()[id].group();
    let members = group.members().map(|(_, member)| GroupMember {
        client: member.client().clone(),
        subscription: Uuid::from_bytes(member.subscription()),
        user: subscriptions.clients()[member.client()].owner().cloned(),
    });
    GroupConfig {
        id: id.0,
        topics: Topics::from_key(group.topic().shared()),
        mode: Mode::of(group.definition().mode),
        group: group.definition().name.clone(),
        options: options_of(group.definition()),
        filter: group.filter().cloned(),
        view: group.view().cloned(),
        members: members.collect(),
    }
}

pub(super) fn report_positions(
    ids: Vec<GroupId>,
    subscriptions: &mut Subscriptions,
    topics: &TopicCatalog,
    mirrors: &Mirrors,
) -> GroupReport {
    let positions =
        ids.into_iter().filter_map(|id| report_position(id, subscriptions, topics, mirrors));
    GroupReport { group_positions: positions.collect(), ..GroupReport::default() }
}

fn report_position(
    id: GroupId,
    subscriptions: &mut Subscriptions,
    topics: &TopicCatalog,
    mirrors: &Mirrors,
) -> Option<(GroupKey, Name, GroupPosition)> {
    let status = subscriptions.statuses(topics).get(id).filter(|it| it.active.is_some())?;
    let (key, topic) = (key_of(status.subscription, topics)?, status.topic);
    let has_passed_all = status.is_parked && status.lag == 0;
    let groups = subscriptions.groups_mut();
    let forwarding = forwarding_group_id(&groups[id].group().topic().dead_letters());
    let forwarded = groups.get(forwarding).map(|it| it.group().floor()).unwrap_or_default();
    groups.mark_reported(id);
    // The group's position moves again when the backend has the rest of its dead letters.
    if groups.get_mut(id)?.group_mut().confirm_dead_letters(forwarded) {
        groups.mark_unreported(id);
    }
    let (mirror, group) = (mirrors.get(topic)?, groups.get_mut(id)?.group_mut());
    let has_passed_all = has_passed_all || group.next() > topics.extent(topic).head;
    let position = match group.report_progress(has_passed_all.then(|| mirror.next())) {
        Some(progress) => GroupPosition::At(progress),
        None => GroupPosition::Start(Start::Time(mirror.since_ms())),
    };
    Some((key, group.topic().to_shared(), position))
}

/// Reports the groups that are behind, counting also the records that their mirrors lack.
pub(super) fn report_lags(
    subscriptions: &Subscriptions,
    topics: &TopicCatalog,
    mirrors: &Mirrors,
) -> GroupReport {
    let lags = subscriptions.statuses(topics).range(..).filter_map(|status| {
        let mirror = mirrors.get(status.topic)?;
        let events = status.lag + mirror.lag();
        if events == 0 || status.is_parked {
            return None;
        }
        let (key, partitions) = (key_of(status.subscription, topics)?, mirror.next().0.len());
        Some(Lag { key, topic: topics.name(status.topic).to_shared(), events, partitions })
    });
    GroupReport { lags: lags.collect(), ..GroupReport::default() }
}
