//! Serves feeds that are behind, a page at a time, from the cache or from the log.
//!
//! The store keeps nothing between two pages: each request says how far its feed has come.

use std::sync::Arc;

use foldhash::HashMap;
use millrace_wal::{Address, Mark, Position, Query, Route, StoredEvent, Stretch};

use super::{Reader, Store};
use crate::cache::{Depth, Pick, Role, Walk};
use crate::cursor::FeedPosition;
use crate::event::subject_of;
use crate::feed::UnsyncedEpoch;
use crate::message::{Context, Notice, Page, PageCursor, PageEnd, PageError, PageRequest};
use crate::{ApiError, Resync, Stats};

/// How much of the log one page goes through when most of it may be passed over.
const SIFT_BYTES: usize = 256 << 10;

/// A page whose events are being read.
pub(super) struct Paging {
    request: PageRequest,
    /// On a walk: its last pick, and how far the step went.
    step: Option<(Position, Position)>,
}

type Found = Result<(Vec<StoredEvent>, PageEnd), PageError>;

impl Store {
    pub(super) fn page(&mut self, mut request: PageRequest, cx: &mut Context) {
        if let Err(stop) = self.check_state(&request, cx.now) {
            return self.send_page(request, Err(stop), true, cx);
        }
        let (topics, at) = (&request.interest.topics, request.page_cursor.at);
        let head = self.head_of(topics);
        let is_at_head = match topics.single() {
            Some(_) => at.offset >= head.offset,
            None => at.position() >= head.position(),
        };
        if is_at_head && request.page_cursor.initial.is_none() {
            return self.send_page(request, Ok((Vec::new(), PageEnd::End)), true, cx);
        }
        if let Some(depth) = self.depth_for(&request) {
            return self.walk(request, depth, head, cx);
        }
        let end = request.conflates.then(|| request.page_cursor.end.unwrap_or(head));
        request.page_cursor = PageCursor { end, ..PageCursor::after(at) };
        let is_sifted = request.conflates || !request.interest.is_everything();
        let bytes_max = if is_sifted { SIFT_BYTES } else { request.bytes_max };
        match request.interest.topics.single().map(|topic| Arc::clone(topic.key())) {
            Some(topic) => {
                let (from, hint) = (at.offset.next(), at.position());
                let query = Query {
                    topic,
                    from,
                    not_before_ms: 0,
                    hint,
                    events_max: usize::MAX,
                    bytes_max,
                };
                if let Some((Reader::Feed(request), events)) =
                    self.read(query, Reader::Feed(request))
                {
                    self.on_topic_read(request, Ok(events), true, cx);
                }
            }
            None if at.position() < self.log.whole_from() => {
                self.send_page(request, Err(PageError::Resync(Resync::Retention)), true, cx);
            }
            None => drop(self.follow(
                Route::After(at.mark),
                SIFT_BYTES,
                Paging { request, step: None },
                cx,
            )),
        }
    }

    /// What to take from the cache, if that has all that the feed wants next.
    fn depth_for(&self, request: &PageRequest) -> Option<Depth> {
        let PageRequest { interest, page_cursor, conflates, .. } = request;
        if let Some(initial) = page_cursor.initial {
            let history = (initial.history as usize).min(self.broker.config.cache_events_max);
            return Some(Depth { role: initial.snapshot.then_some(Role::Snapshot), history });
        }
        let position = Some(page_cursor.at.position()).filter(|at| *at >= self.log.whole_from())?;
        if *conflates {
            let depth = Depth { role: Some(Role::Newest), history: 0 };
            return self.cache.knows_newest_after(position).then_some(depth);
        }
        let topic = self.catalog.topics.get_index_of(interest.topics.single()?)?;
        let subject = interest.selection.subject.as_ref()?.literal()?;
        self.cache
            .has_history_after(topic, subject, position)
            .then_some(Depth { role: None, history: usize::MAX })
    }

    fn walk(
        &mut self,
        mut request: PageRequest,
        depth: Depth,
        head: FeedPosition,
        cx: &mut Context,
    ) {
        // A feed that gets every event has no passes: it simply goes on until it meets the head.
        let page_cursor = &mut request.page_cursor;
        let is_pass = page_cursor.initial.is_some() || depth.role.is_some();
        let end = *page_cursor.end.insert(page_cursor.end.filter(|_| is_pass).unwrap_or(head));
        let (interest, catalog) = (&request.interest, &self.catalog);
        let topic = interest.topics.single().map(|topic| catalog.topics.get_index_of(topic));
        let (mut picks, reached) = match topic {
            Some(None) => (Vec::new(), end.position()),
            _ => self.cache.walk(&Walk {
                topic: topic.flatten(),
                covers: &|id| topic.is_some() || interest.topics.matches(catalog.name_of(id).key()),
                selection: &interest.selection,
                depth,
                after: page_cursor.walked,
                end: end.position(),
            }),
        };
        picks.retain(|pick| pick.offset > self.drops.void_through(pick.topic, catalog));
        let address = |pick: &Pick| Address {
            topic: Arc::clone(catalog.name_of(pick.topic).key()),
            offset: pick.offset,
            position: pick.position,
        };
        let addresses: Vec<_> = picks.iter().map(address).collect();
        let mut is_finished = reached == end.position();
        match picks.last() {
            Some(last) => {
                let (bytes_max, step) = (request.bytes_max, Some((last.position, reached)));
                let all_read =
                    self.follow(Route::Through(addresses), bytes_max, Paging { request, step }, cx);
                is_finished &= all_read == Some(last.position) || picks.len() == 1;
            }
            None => {
                let page_end = request.page_cursor.walk_to(reached);
                self.send_page(request, Ok((Vec::new(), page_end)), true, cx);
            }
        }
        if is_pass && !is_finished {
            self.cache.hold(end.position());
        }
    }

    /// Returns how far it came, if that did not have to wait for the disk.
    fn follow(
        &mut self,
        route: Route,
        bytes_max: usize,
        paging: Paging,
        cx: &mut Context,
    ) -> Option<Position> {
        let Some(found) = self.log.follow(route, bytes_max, self.follows.vacant_key() as u64)
        else {
            self.follows.insert(paging);
            return None;
        };
        let end = found.as_ref().ok().map(|stretch| stretch.end.position);
        self.on_followed(paging, super::checked(found, cx), true, cx);
        end
    }

    pub(super) fn on_followed(
        &mut self,
        paging: Paging,
        found: Result<Stretch, ApiError>,
        is_prompt: bool,
        cx: &mut Context,
    ) {
        let Paging { mut request, step } = paging;
        let found = found.map_err(PageError::Refused).map(|Stretch { mut events, end }| {
            let Some((last_pick, reached)) = step else {
                return self.sift(&mut request, events, Some(end), &cx.stats);
            };
            request.page_cursor.at =
                events.last().map_or(request.page_cursor.at, FeedPosition::after);
            events.retain(|event| request.interest.matches(event, &cx.stats));
            (
                events,
                request.page_cursor.walk_to(if end.position == last_pick {
                    reached
                } else {
                    end.position
                }),
            )
        });
        self.send_page(request, found, is_prompt, cx);
    }

    pub(super) fn on_topic_read(
        &mut self,
        mut request: PageRequest,
        found: Result<Vec<StoredEvent>, ApiError>,
        is_prompt: bool,
        cx: &mut Context,
    ) {
        let found = found.map_err(PageError::Refused).and_then(|events| {
            // What retention kept of older segments has holes, which a later page would meet.
            let is_whole =
                events.first().is_some_and(|first| first.mark().position > self.log.whole_from())
                    && events[events.len() - 1].offset()
                        == request.page_cursor.at.offset + events.len() as u64;
            match is_whole {
                true => Ok(self.sift(&mut request, events, None, &cx.stats)),
                false => Err(PageError::Resync(Resync::Retention)),
            }
        });
        self.send_page(request, found, is_prompt, cx);
    }

    /// Keeps what a feed wants of some events from the log, until its page is full or its pass ends,
    /// and moves it on. Under a pattern, `scanned` is how far the read went.
    fn sift(
        &self,
        request: &mut PageRequest,
        mut events: Vec<StoredEvent>,
        scanned: Option<Mark>,
        stats: &Stats,
    ) -> (Vec<StoredEvent>, PageEnd) {
        let PageRequest { interest, conflates, page_cursor, bytes_max, .. } = request;
        let read = events.len();
        events.retain(|event| {
            page_cursor.end.is_none_or(|end| event.mark().position <= end.position())
        });
        let ends_pass = events.len() < read
            || (scanned.is_none()
                && events.last().map(|it| it.offset()) == page_cursor.end.map(|it| it.offset));
        let mut outdated = self.outdated(if *conflates { &events } else { &[] }).into_iter();
        let (mut bytes, mut is_all) = (0, true);
        events.retain(|event| {
            is_all &= bytes < *bytes_max;
            if !is_all {
                return false;
            }
            page_cursor.at = FeedPosition::after(event);
            let is_wanted = outdated.next() != Some(true)
                && interest.topics.matches(event.topic())
                && interest.matches(event, stats)
                && !self.is_deleted(event);
            bytes += if is_wanted { event.json().len() } else { 0 };
            is_wanted
        });
        if is_all {
            let scanned = scanned.map(|mark| FeedPosition { mark, ..FeedPosition::default() });
            page_cursor.at =
                page_cursor.end.filter(|_| ends_pass).or(scanned).unwrap_or(page_cursor.at);
        }
        (events, page_cursor.walk_to(page_cursor.at.position()))
    }

    fn is_deleted(&self, event: &StoredEvent) -> bool {
        let catalog = &self.catalog;
        !catalog.deleted.is_empty()
            && catalog
                .topics
                .get_index_of(event.topic())
                .is_some_and(|topic| event.offset() <= catalog.deleted_through(topic))
    }

    /// Whether each event's subject has a later one: among them, or for all that the cache knows.
    fn outdated(&self, events: &[StoredEvent]) -> Vec<bool> {
        let newest: HashMap<_, _> = events
            .iter()
            .map(|event| ((event.topic(), subject_of(event)), event.offset()))
            .collect();
        let is_outdated = |event: &StoredEvent| {
            let topic = self.catalog.topics.get_index_of(event.topic());
            newest[&(event.topic(), subject_of(event))] > event.offset()
                || topic.is_some_and(|topic| self.cache.is_outdated(topic, event))
        };
        events.iter().map(is_outdated).collect()
    }

    /// Only a prompt page may reach the head: after a wait for the disk, the feed may have closed,
    /// and nothing would ever remove its watcher.
    fn send_page(
        &mut self,
        mut request: PageRequest,
        mut found: Found,
        is_prompt: bool,
        cx: &mut Context,
    ) {
        let PageRequest { interest, page_cursor, watcher, conflates, .. } = &mut request;
        if let Ok((_, page_end)) = &mut found
            && page_cursor.initial.is_none()
        {
            let head = self.head_of(&interest.topics);
            let is_at_head = page_cursor.at.position() >= head.position()
                || (interest.topics.single().is_some() && page_cursor.at.offset >= head.offset);
            if is_at_head && is_prompt {
                self.watchers.add(&interest.topics, *watcher);
                (*page_cursor, *page_end) = (PageCursor::after(head), PageEnd::Head);
            } else if !*conflates {
                *page_end = PageEnd::Partway;
            }
        }
        // Events were left out for later ones that a crash may yet take back. To go on from a place
        // between them would then leave the reader with a stale subject, so it has to resync.
        let mut unsynced = None;
        if *conflates
            && page_cursor.initial.is_none()
            && self.log.synced() < self.log.tail().position
        {
            let epoch = self.log.fleeting_epoch();
            unsynced = Some(UnsyncedEpoch { epoch, head: self.head_of(&interest.topics).offset });
            if !matches!(found, Ok((_, PageEnd::Head))) {
                page_cursor.at.mark.epoch = epoch;
            }
        }
        let is_at_head = matches!(found, Ok((_, PageEnd::Head)));
        let head = is_at_head.then(|| self.head_bearings(&interest.topics)).flatten();
        let (shard, page) = (watcher.shard, Page { request, log: self.id, found, unsynced, head });
        cx.notify(shard, Notice::Page(Box::new(page)));
    }
}
