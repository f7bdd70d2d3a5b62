//! Fills a listing's page. It travels from log to log, and does a slice of work at each step.

use uuid::Uuid;

use super::Store;
use super::catalog::{TopicId, Tracked};
use crate::group::{GroupId, Member};
use crate::listing::{SubscriptionRow, TopicRow};
use crate::message::{Command, Context, ListScan, ReturnTo};
use crate::{Answer, ListKind, LogId, Mode, PageToken, Rows, Topics};

/// How many topics or groups one step looks at.
const STEPS_MAX: usize = 512;

impl Store {
    pub(super) fn list(&self, mut scan: Box<ListScan>, to: ReturnTo, cx: &mut Context) {
        let (catalog, from) = (&self.catalog, scan.listing.from.key);
        let single = scan.listing.topics.as_ref().and_then(Topics::single).cloned();
        let keys: Box<dyn Iterator<Item = u64>> = match (scan.listing.of, &single) {
            (ListKind::Subscriptions, _) => {
                Box::new(catalog.groups.range(GroupId(from)..).map(|it| it.0.0))
            }
            (ListKind::RateLimits, _) => {
                Box::new(catalog.buckets.range(from as usize..).map(|it| *it.0 as u64))
            }
            (ListKind::Topics, Some(topic)) => {
                Box::new(catalog.topics.get_index_of(topic).into_iter().map(|id| id as u64))
            }
            (ListKind::Topics, None) => Box::new(from..catalog.topics.len() as u64),
        };
        let next_log = LogId(self.id.0 + 1);
        let mut next = (single.is_none() && cx.placement.has_log(next_log))
            .then_some(PageToken { log: next_log.0, key: 0 });
        for (step, key) in keys.enumerate() {
            if step == STEPS_MAX || scan.is_full() {
                next = Some(PageToken { log: self.id.0, key });
                break;
            }
            match scan.listing.of {
                ListKind::Subscriptions => {
                    self.list_group(&catalog.groups[&GroupId(key)], &mut scan)
                }
                ListKind::Topics | ListKind::RateLimits => {
                    self.list_topic(key as usize, &mut scan, cx)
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

    fn list_topic(&self, id: TopicId, scan: &mut ListScan, cx: &Context) {
        let (catalog, topic) = (&self.catalog, self.catalog.name_of(id));
        if topic.is_internal() || catalog.is_gone(id) || !scan.is_about(topic) {
            return;
        }
        let groups = catalog.topics[id].all_groups().map(|id| &catalog.groups[id]);
        let members =
            groups.filter(|it| !it.seat.is_forwarding()).map(|it| it.group.members().len());
        scan.rows.topics.push(TopicRow {
            topic: topic.clone(),
            log: self.id,
            shard: cx.shard,
            head: catalog.topics[id].extent.head,
            bytes: catalog.topics[id].extent.bytes,
            subscriptions: members.sum(),
            limit: catalog.buckets.get(&id).map(|bucket| bucket.limit),
        });
    }

    fn list_group(&self, tracked: &Tracked, scan: &mut ListScan) {
        let (Tracked { group, seat, .. }, catalog) = (tracked, &self.catalog);
        // Every log has a pattern's parent. It needs a row only where no child speaks for it.
        let is_redundant =
            group.topic.is_pattern() && (self.id.0 > 0 || !tracked.children.is_empty());
        if seat.is_forwarding() || is_redundant || !scan.is_about(&group.topic) {
            return;
        }
        let extent = catalog.topics[seat.topic].extent;
        let (floor, lag, backlog_bytes) = match tracked.is_dozing {
            true => (extent.head, 0, 0),
            false => (group.floor(), group.unsettled(extent), group.backlog_bytes(extent)),
        };
        let row = |member: Option<&Member>| {
            let (queued, in_flight) = member.map_or((0, 0), Member::queued_and_out);
            SubscriptionRow {
                member: member.map(|it| (it.client.clone(), Uuid::from_bytes(it.subscription))),
                user: member.and_then(|it| catalog.clients[&it.client].owner.clone()),
                topic: group.topic.clone(),
                pattern: Some(catalog.name_of(seat.via)).filter(|it| it.is_pattern()).cloned(),
                mode: Mode::of(group.definition.mode),
                group: group.definition.name.clone(),
                filter: group.filter().map(|filter| filter.source().to_owned()),
                is_live: member.is_some_and(Member::is_live),
                floor,
                lag,
                backlog_bytes,
                pending: if group.is_pool() { queued as u64 } else { lag - in_flight as u64 },
                in_flight,
            }
        };
        let members = group.members().map(|(_, member)| Some(member));
        let nobody = (group.members().len() == 0).then_some(None);
        scan.rows.subscriptions.extend(members.chain(nobody).map(row));
    }
}
