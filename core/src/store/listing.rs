//! Fills a page of a listing. The scan travels from log to log, and does a slice of work at each step.

use uuid::Uuid;

use super::subscriptions::Subscriptions;
use super::topics::{TopicCatalog, TopicId};
use crate::api::{SubscriptionRow, TopicRow};
use crate::group::{GroupId, Member};
use crate::message::{Command, Context, ListScan, ReturnTo};
use crate::{Answer, ListKind, LogId, Mode, PageToken, Rows, Topics};

/// How many topics or groups one step looks at.
const STEPS_MAX: usize = 512;

pub(super) struct Lister<'a> {
    pub(super) log: LogId,
    pub(super) topics: &'a TopicCatalog,
    pub(super) subscriptions: &'a Subscriptions,
}

impl Lister<'_> {
    pub(super) fn step(&self, mut scan: Box<ListScan>, to: ReturnTo, cx: &mut Context) {
        let (topics, groups, from) =
            (self.topics, self.subscriptions.groups(), scan.listing.from.key);
        let single = scan.listing.topics.as_ref().and_then(Topics::single).cloned();
        let keys: Box<dyn Iterator<Item = u64>> = match (scan.listing.of, &single) {
            (ListKind::Subscriptions, _) => {
                Box::new(groups.range(GroupId(from)..).map(|entry| entry.group().id().0))
            }
            (ListKind::RateLimits, _) => {
                Box::new(topics.rate_limited_topics(from as usize).map(|id| id as u64))
            }
            (ListKind::Topics, Some(topic)) => {
                Box::new(topics.find(topic.key()).into_iter().map(|id| id as u64))
            }
            (ListKind::Topics, None) => Box::new(from..topics.len() as u64),
        };
        let next_log = LogId(self.log.0 + 1);
        let mut next = (single.is_none() && cx.placement.has_log(next_log))
            .then_some(PageToken { log: next_log.0, key: 0 });
        for (step, key) in keys.enumerate() {
            if step == STEPS_MAX || scan.is_full() {
                next = Some(PageToken { log: self.log.0, key });
                break;
            }
            match scan.listing.of {
                ListKind::Subscriptions => self.add_group(GroupId(key), &mut scan),
                ListKind::Topics | ListKind::RateLimits => {
                    self.add_topic(key as usize, &mut scan, cx)
                }
            }
        }
        match next.filter(|_| !scan.is_full()) {
            Some(next) => {
                scan.listing.from = next;
                cx.command(LogId(next.log), Command::List(scan, to));
            }
            None => cx.answer(to, Ok(Answer::Rows(Box::new(Rows { next, ..scan.rows })))),
        }
    }

    fn add_topic(&self, id: TopicId, scan: &mut ListScan, cx: &Context) {
        let (topic, groups) = (self.topics.name(id), self.subscriptions.groups());
        if topic.is_internal() || groups.is_topic_gone(id, self.topics) || !scan.is_about(topic) {
            return;
        }
        let subscribed = groups.of_topic(id).filter(|entry| !entry.key().is_forwarding());
        scan.rows.topics.push(TopicRow {
            topic: topic.clone(),
            log: self.log,
            shard: cx.shard,
            head: self.topics.extent(id).head,
            bytes: self.topics.extent(id).bytes,
            subscriptions: subscribed.map(|entry| entry.group().members().len()).sum(),
            limit: self.topics.rate_limit(id),
        });
    }

    fn add_group(&self, id: GroupId, scan: &mut ListScan) {
        let (groups, clients) = (self.subscriptions.groups(), self.subscriptions.clients());
        let (group, key) = (groups[id].group(), groups[id].key());
        // Every log has the pattern group. It needs a row only in the first, and only if no per-topic
        // group there has one.
        let is_redundant =
            group.topic().is_pattern() && (self.log.0 > 0 || groups.has_topic_groups(id));
        if key.is_forwarding() || is_redundant || !scan.is_about(group.topic()) {
            return;
        }
        let extent = self.topics.extent(key.topic);
        let (floor, lag, backlog_bytes) = match groups.is_parked(id) {
            true => (extent.head, 0, 0),
            false => (group.floor(), group.lag(extent), group.backlog_bytes(extent)),
        };
        let row = |member: Option<&Member>| {
            let (queued, in_flight) =
                member.map_or((0, 0), |it| (it.queued().len(), it.leased().len()));
            SubscriptionRow {
                member: member.map(|it| (it.client().clone(), Uuid::from_bytes(it.subscription()))),
                user: member.and_then(|it| clients[it.client()].owner().cloned()),
                topic: group.topic().clone(),
                pattern: Some(self.topics.name(key.via)).filter(|it| it.is_pattern()).cloned(),
                mode: Mode::of(group.definition().mode),
                group: group.definition().name.clone(),
                filter: group.filter().map(|filter| filter.source().to_owned()),
                is_live: member.is_some_and(Member::is_live),
                floor,
                lag,
                backlog_bytes,
                pending: if group.is_queue_group() {
                    queued as u64
                } else {
                    lag - in_flight as u64
                },
                in_flight,
            }
        };
        if group.members().len() == 0 {
            scan.rows.subscriptions.push(row(None));
        }
        scan.rows.subscriptions.extend(group.members().map(|(_, member)| row(Some(member))));
    }
}
