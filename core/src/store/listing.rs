//! Fills a page of a listing. The scan travels from log to log, and does a slice of work at each step.

use foldhash::HashMap;
use uuid::Uuid;

use super::subscriptions::{GroupStatus, Subscriptions};
use super::topics::{TopicCatalog, TopicId};
use crate::api::{SubscriptionRow, TopicRow};
use crate::group::{Group, GroupId, Member};
use crate::message::{Command, Context, ListScan, ReturnTo};
use crate::{Answer, LOOKUP_WORK, ListKind, LogId, Mode, PageToken, Rows, Slice, Topics};

/// The work of making one row.
const ROW_WORK: usize = 4 * LOOKUP_WORK;

pub(super) struct Lister<'a> {
    pub(super) log: LogId,
    pub(super) topics: &'a TopicCatalog,
    pub(super) subscriptions: &'a Subscriptions,
}

impl Lister<'_> {
    pub(super) fn step(&self, mut scan: Box<ListScan>, to: ReturnTo, cx: &mut Context) {
        let (topics, groups, from) =
            (self.topics, self.subscriptions.statuses(self.topics), scan.listing.from.key);
        let single = scan.listing.topics.as_ref().and_then(Topics::single).cloned();
        let keys: Box<dyn Iterator<Item = u64>> = match (scan.listing.of, &single) {
            (ListKind::Subscriptions | ListKind::Groups, _) => {
                Box::new(groups.range(GroupId(from)..).map(|status| status.id.0))
            }
            (ListKind::RateLimits, _) => {
                Box::new(topics.rate_limited_topics(from as usize).map(|id| id as u64))
            }
            (ListKind::Topics, Some(topic)) => {
                Box::new(topics.find(topic.key()).into_iter().map(|id| id as u64))
            }
            (ListKind::Topics, None) => Box::new(from..topics.len() as u64),
        };
        let next_log = cx.placement.log_after(self.log).filter(|_| single.is_none());
        let mut next = next_log.map(|log| PageToken { log: log.0, key: 0 });
        let slice = Slice::new(&cx.stats);
        for key in keys {
            cx.stats.charge(2 * LOOKUP_WORK);
            if slice.is_over(&cx.stats) || scan.is_full() {
                next = Some(PageToken { log: self.log.0, key });
                break;
            }
            match scan.listing.of {
                ListKind::Groups => self.add_group(GroupId(key), &mut scan, cx),
                ListKind::Subscriptions => self.add_members(GroupId(key), &mut scan, cx),
                ListKind::Topics | ListKind::RateLimits => {
                    self.add_topic(key as usize, &mut scan, cx)
                }
            }
        }
        match next.filter(|_| !scan.is_full()) {
            Some(next) => {
                scan.listing.from = next;
                match LogId(next.log) {
                    log if log == self.log => cx.command_next_turn(log, Command::List(scan, to)),
                    log => cx.command(log, Command::List(scan, to)),
                }
            }
            None => cx.answer(to, Ok(Answer::Rows(Box::new(Rows { next, ..scan.rows })))),
        }
    }

    fn add_topic(&self, id: TopicId, scan: &mut ListScan, cx: &Context) {
        let (topic, groups) = (self.topics.name(id), self.subscriptions.groups());
        if topic.is_internal() || groups.is_topic_gone(id, self.topics) || !scan.is_about(topic) {
            return;
        }
        let subscribed =
            self.subscriptions.statuses(self.topics).on_topic(id).map(|it| it.subscription);
        let subscribed = subscribed
            .inspect(|_| cx.stats.charge(LOOKUP_WORK))
            .filter(|it| !it.source().is_forwarding());
        cx.stats.charge(ROW_WORK);
        scan.rows.topics.push(TopicRow {
            topic: topic.clone(),
            log: self.log,
            shard: cx.shard,
            head: self.topics.extent(id).head,
            bytes: self.topics.extent(id).bytes,
            subscriptions: subscribed.map(|entry| entry.group().member_count()).sum(),
            limit: self.topics.rate_limit(id),
        });
    }

    fn add_group(&self, id: GroupId, scan: &mut ListScan, cx: &Context) {
        let status = self.subscriptions.statuses(self.topics).get(id).expect("it was just listed");
        let (subscription, group) = (status.subscription, status.subscription.group());
        let is_counted = self.subscriptions.counts(group.topic());
        if group.id() == id
            && subscription.is_stored()
            && is_counted
            && scan.is_about(group.topic())
        {
            cx.stats.charge(ROW_WORK);
            let member = group.members().next().filter(|_| !group.is_queue_group());
            let row = self.row(&status, member.map(|(_, member)| member));
            scan.rows
                .subscriptions
                .push(SubscriptionRow { user: subscription.account().user().cloned(), ..row });
        }
    }

    fn row(&self, status: &GroupStatus<'_>, member: Option<&Member>) -> SubscriptionRow {
        let group = status.subscription.group();
        SubscriptionRow {
            member: member.map(|it| (it.client().clone(), Uuid::from_bytes(it.subscription()))),
            user: member.and_then(|it| self.subscriptions.clients()[it.client()].owner().cloned()),
            topic: self.topics.name(status.topic).clone(),
            pattern: Some(group.topic()).filter(|it| it.is_pattern()).cloned(),
            mode: Mode::of(group.definition().mode),
            group: group.definition().name.clone(),
            filter: group.filter().map(|filter| filter.source().to_owned()),
            members: group.member_count(),
            backlog_bytes_max: group.definition().backlog_bytes_max,
            is_live: member.is_some_and(Member::is_live),
            floor: status.floor,
            lag: status.lag,
            backlog_bytes: status.backlog_bytes,
            pending: 0,
            in_flight: 0,
        }
    }

    fn add_members(&self, id: GroupId, scan: &mut ListScan, cx: &Context) {
        let status = self.subscriptions.statuses(self.topics).get(id).expect("it was just listed");
        let GroupStatus { subscription, lag, .. } = status;
        let (group, topic) = (subscription.group(), self.topics.name(status.topic));
        // Every log has the pattern group. It needs a row only in the first, and only if no per-topic
        // group there has one.
        let is_redundant =
            topic.is_pattern() && (self.log.0 > 0 || subscription.has_topic_groups());
        if !subscription.is_stored() || is_redundant || !scan.is_about(topic) {
            return;
        }
        cx.stats.charge(ROW_WORK * group.member_count());
        let holders =
            status.active.into_iter().flat_map(Group::members).map(|(_, it)| (it.client(), it));
        let holders: HashMap<_, _> = holders.collect();
        // A queue group assigns events only when a member fetches, so each live one is shown its share.
        let assigned: usize =
            holders.values().map(|it| it.queued().len() + it.leased().len()).sum();
        let mut unassigned = lag.saturating_sub(assigned as u64);
        let mut live = group.scheduler().members().live().len() as u64;
        let mut row = |member: Option<&Member>| {
            let holder = member.and_then(|it| holders.get(it.client()));
            let (queued, in_flight) =
                holder.map_or((0, 0), |it| (it.queued().len(), it.leased().len()));
            let is_live = member.is_some_and(Member::is_live);
            let share = if is_live { unassigned.div_ceil(live) } else { 0 };
            (unassigned, live) = (unassigned - share, live - u64::from(is_live));
            let pending =
                if group.is_queue_group() { queued as u64 + share } else { lag - in_flight as u64 };
            SubscriptionRow { pending, in_flight, ..self.row(&status, member) }
        };
        if group.member_count() == 0 {
            scan.rows.subscriptions.push(row(None));
        }
        scan.rows.subscriptions.extend(group.members().map(|(_, member)| row(Some(member))));
    }
}
