//! Finds where a feed starts, and serves it a page at a time, from the cache or from the log, until it
//! reaches the head.
//!
//! The store keeps nothing between two pages: each request says how far its feed has come.

use std::sync::Arc;

use foldhash::HashMap;
use millrace_wal::{
    EventAddress, Mark, Position, ReadRequest, ScanRequest, ScanResult, StoredEvent,
};
use slab::Slab;

use super::snapshots::{Snapshots, literal_subject};
use super::watchers::Watchers;
use crate::cache::{Depth, Role, Walk};
use crate::feed::{FeedPosition, UnsyncedEpoch};
use crate::message::{
    Context, FeedStart, Interest, Notice, Page, PageCursor, PageEnd, PageError, PageRequest,
    ResumeFrom, Watcher,
};
use crate::store::commit_log::{CommitLog, Reader, check_read};
use crate::store::mirrors::Mirrors;
use crate::store::topics::TopicCatalog;
use crate::{ApiError, FeedId, Resync, Slice, Stats, Topics};

/// How much of the log one page goes through when most of it may be filtered out.
const SCAN_BYTES: usize = 64 << 10;

/// The work of reading an event for a page, and of all that is checked apart from a filter.
const EVENT_WORK: usize = 80;

/// A page that waits for a scan of the log.
pub(super) struct PageRead {
    request: PageRequest,
    /// For a step of a walk over the cache: the position of its last event, and how far it came.
    walk_step: Option<(Position, Position)>,
}

/// Where a page's events came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PageSource {
    /// They were in memory, so the page is sent in the turn of its request.
    Memory,
    Disk,
}

/// A page's events, where it ends, and its [`Page::batch_ends`].
type Found = Result<(Vec<StoredEvent>, PageEnd, Vec<Position>), PageError>;

fn nothing(page_end: PageEnd) -> Found {
    Ok((Vec::new(), page_end, Vec::new()))
}

pub(crate) struct Pager<'a> {
    pub(super) snapshots: &'a mut Snapshots,
    pub(super) watchers: &'a mut Watchers,
    pub(super) reads: &'a mut Slab<PageRead>,
    pub(super) log: &'a mut CommitLog,
    pub(super) topics: &'a TopicCatalog,
    pub(super) mirrors: &'a Mirrors,
}

impl Pager<'_> {
    fn head(&self, selected: &Topics) -> FeedPosition {
        self.topics.feed_head(selected, self.log.wal())
    }

    /// Adds a watcher, and answers with where its new feed starts.
    pub(crate) fn watch(
        &mut self,
        selected: &Topics,
        watcher: Watcher,
        feed: FeedId,
        after: Option<&ResumeFrom>,
        snapshot_of: Option<&Interest>,
        cx: &mut Context,
    ) {
        let (topics, mirrors) = (self.topics, self.mirrors);
        let mut position = match after {
            Some(after) => self.check_cursor(selected, after),
            None => Ok(self.head(selected)),
        };
        let offsets = after.and_then(|after| after.topic_offsets.as_ref());
        let offsets = offsets.filter(|_| position == Err(Resync::OtherHistory));
        if let Some(offsets) = offsets {
            position = mirrors.position_before(selected, offsets, topics, self.log.wal(), cx);
        }
        let error = snapshot_of.and_then(|interest| {
            self.snapshots.check_complete(interest, topics, mirrors, cx).err()
        });
        let (is_early, head) = (offsets.is_some(), mirrors.head_offsets(selected, topics));
        let feed_start = Box::new(FeedStart { position, is_early, head, error });
        self.watchers.add(selected, watcher);
        cx.notify(watcher.shard, Notice::Watching { feed, log: self.log.id(), feed_start });
    }

    /// The cursor's position in this log, if a feed can resume from it.
    fn check_cursor(&self, selected: &Topics, after: &ResumeFrom) -> Result<FeedPosition, Resync> {
        // The start of an empty log is a position in every log, so beside topic offsets it says nothing.
        let at =
            after.position.filter(|at| after.topic_offsets.is_none() || at.mark != Mark::default());
        let (at, wal) = (at.ok_or(Resync::OtherHistory)?, self.log.wal());
        if !wal.contains(at.mark) || at.offset > self.head(selected).offset {
            return Err(Resync::OtherHistory);
        }
        match selected.single() {
            Some(topic) if at.offset < self.topics.deleted_through_of(topic) => {
                Err(Resync::Retention)
            }
            // The reader may have had events beyond this position, which have no cursors of their own.
            None if wal.may_have_lost_after(at.position()) => Err(Resync::OtherHistory),
            // On one topic, the first page finds this out. Under a pattern, no log may send events
            // before it is known that all can.
            None if at.position() < wal.retention_floor() => Err(Resync::Retention),
            _ => Ok(at),
        }
    }

    pub(crate) fn page(&mut self, mut request: PageRequest, cx: &mut Context) {
        let (selected, at) = (&request.interest.topics, request.page_cursor.at);
        let head = self.head(selected);
        if let Err(error) = self.check_state(&request, head, cx) {
            return self.send(request, Err(error), PageSource::Memory, cx);
        }
        let is_at_head = match selected.single() {
            Some(_) => at.offset >= head.offset,
            None => at.position() >= head.position(),
        };
        if is_at_head && request.page_cursor.initial.is_none() {
            return self.send(request, nothing(PageEnd::End), PageSource::Memory, cx);
        }
        if let Some(depth) = self.cached_depth(&request) {
            return self.walk_cache(request, depth, head, cx);
        }
        let end = request.interest.conflates.then(|| request.page_cursor.end.unwrap_or(head));
        request.page_cursor = PageCursor { end, is_uneven: true, ..PageCursor::after(at) };
        if let Some(topic) = selected.single() {
            let is_filtered = !request.interest.is_everything();
            let query = ReadRequest {
                topic: Arc::clone(topic.key()),
                from: at.offset.next(),
                not_before_ms: 0,
                hint: at.position(),
                events_max: usize::MAX,
                bytes_max: if is_filtered { SCAN_BYTES } else { request.bytes_max },
            };
            let owner = (request.watcher.shard, request.conn);
            if let Some((request, events)) = self.log.read(query, owner, request, Reader::Feed) {
                self.on_topic_read(request, Ok(events), PageSource::Memory, cx);
            }
        } else if at.position() < self.log.wal().retention_floor() {
            self.send(request, Err(PageError::Resync(Resync::Retention)), PageSource::Memory, cx);
        } else {
            let read = PageRead { request, walk_step: None };
            self.scan(ScanRequest::After(at.mark), SCAN_BYTES, read, cx);
        }
    }

    /// Stops a feed before its next page, if that would leave its reader with a wrong state.
    fn check_state(
        &mut self,
        request: &PageRequest,
        head: FeedPosition,
        cx: &Context,
    ) -> Result<(), PageError> {
        let PageRequest { interest, page_cursor, state, .. } = request;
        let (at, resyncs_on_expiry) = match page_cursor.initial {
            None => (page_cursor.at, state.resyncs_on_expiry),
            // An expiry is found only after the snapshot, so that a long snapshot can come to an end.
            Some(_) => (page_cursor.end.unwrap_or(head), false),
        };
        let (snapshots, topics) = (&mut *self.snapshots, self.topics);
        if let Some(reason) =
            snapshots.find_drop_after(at, interest, resyncs_on_expiry, topics, &cx.stats)
        {
            return Err(PageError::Resync(reason));
        }
        let is_expected = request.asks_for_snapshot || snapshots.cache().keeps_snapshots();
        if page_cursor.initial.is_some_and(|it| it.snapshot) && is_expected && !state.is_partial {
            let result = snapshots.check_complete(interest, topics, self.mirrors, cx);
            return result.map_err(PageError::Refused);
        }
        Ok(())
    }

    /// What to take from the cache, if that has all that the feed wants next.
    fn cached_depth(&self, request: &PageRequest) -> Option<Depth> {
        let PageRequest { interest, page_cursor, .. } = request;
        let cache = self.snapshots.cache();
        if let Some(initial) = page_cursor.initial {
            let history = (initial.history as usize).min(cache.history_max());
            return Some(Depth { role: initial.snapshot.then_some(Role::Snapshot), history });
        }
        let position = page_cursor.at.position();
        if position < self.log.wal().retention_floor() {
            return None;
        }
        let topic = interest.topics.single().and_then(|topic| self.topics.find(topic.key()));
        if interest.conflates {
            let depth = Depth { role: Some(Role::Newest), history: 0 };
            return cache.knows_newest_after(topic, position).then_some(depth);
        }
        let is_cached = cache.has_history_after(topic?, literal_subject(interest)?, position)
            // Where a batch ends may show only in the events of other subjects.
            && !interest.options.marks_batches;
        is_cached.then_some(Depth { role: None, history: usize::MAX })
    }

    fn walk_cache(
        &mut self,
        mut request: PageRequest,
        depth: Depth,
        head: FeedPosition,
        cx: &mut Context,
    ) {
        // A *pass* ends at the head that its first page found. A feed that gets every event has no
        // passes, and simply goes on until it meets the head.
        let (cursor, interest, topics) = (&mut request.page_cursor, &request.interest, self.topics);
        let is_pass = cursor.initial.is_some() || depth.role.is_some();
        let end = cursor.end.insert(cursor.end.filter(|_| is_pass).unwrap_or(head)).position();
        let topic = interest.topics.single().map(|topic| topics.find(topic.key()));
        let (mut found, reached) = match topic {
            Some(None) => (Vec::new(), end),
            _ => self.snapshots.cache().walk(
                &Walk {
                    topic: topic.flatten(),
                    covers: &|id| topic.is_some() || interest.topics.matches(topics.name(id).key()),
                    selection: &interest.selection,
                    depth,
                    after: cursor.walked,
                    end,
                },
                &cx.stats,
            ),
        };
        found.retain(|event| event.offset > self.snapshots.discarded_through(event.topic, topics));
        let mut is_finished = reached == end;
        if let Some(last) = found.last() {
            let addresses = found.iter().map(|event| EventAddress {
                topic: Arc::clone(topics.name(event.topic).key()),
                offset: event.offset,
                position: event.position,
            });
            let (scan, bytes_max) =
                (ScanRequest::Addresses(addresses.collect()), request.bytes_max);
            let read = PageRead { request, walk_step: Some((last.position, reached)) };
            let walked = self.scan(scan, bytes_max, read, cx);
            is_finished &= walked == Some(reached)
                || (found.len() == 1 && !self.snapshots.cache().has_states());
        } else {
            let page_end = request.page_cursor.walk_to(reached);
            self.send(request, nothing(page_end), PageSource::Memory, cx);
        }
        if is_pass && !is_finished {
            self.snapshots.cache_mut().keep_for_walk(end);
        }
    }

    /// Returns how far the page came, unless it has to wait for the disk.
    fn scan(
        &mut self,
        scan: ScanRequest,
        bytes_max: usize,
        read: PageRead,
        cx: &mut Context,
    ) -> Option<Position> {
        let token = self.reads.vacant_key() as u64;
        let Some(found) = self.log.wal_mut().scan(scan, bytes_max, token) else {
            self.log.queue_read((read.request.watcher.shard, read.request.conn));
            self.reads.insert(read);
            return None;
        };
        Some(self.finish_scan(read, check_read(found, cx), PageSource::Memory, cx))
    }

    pub(crate) fn on_scanned(
        &mut self,
        token: u64,
        found: Result<ScanResult, ApiError>,
        cx: &mut Context,
    ) {
        let read = self.reads.remove(token as usize);
        self.finish_scan(read, found, PageSource::Disk, cx);
    }

    fn finish_scan(
        &mut self,
        PageRead { mut request, walk_step }: PageRead,
        found: Result<ScanResult, ApiError>,
        source: PageSource,
        cx: &mut Context,
    ) -> Position {
        let stats = &*cx.stats;
        let found = found.map_err(PageError::Refused).and_then(|ScanResult { events, end }| {
            let Some((last_event, reached)) = walk_step else {
                return self.select(&mut request, events, Some(end), stats);
            };
            let (events, is_cut_short) = self.fill(&mut request, events, stats, |_, _| {
                stats.charge(EVENT_WORK);
                true
            })?;
            let walked = match is_cut_short {
                true => request.page_cursor.at.position(),
                false if end.position == last_event => reached,
                false => end.position,
            };
            Ok((events, request.page_cursor.walk_to(walked), Vec::new()))
        });
        let walked = request.page_cursor.walked;
        self.send(request, found, source, cx);
        walked
    }

    pub(crate) fn on_topic_read(
        &mut self,
        mut request: PageRequest,
        found: Result<Vec<StoredEvent>, ApiError>,
        source: PageSource,
        cx: &mut Context,
    ) {
        let found = found.map_err(PageError::Refused).and_then(|events| {
            // Retention may have kept a small topic whole. If it left a hole, the page that meets it resyncs.
            let last_offset = request.page_cursor.at.offset + events.len() as u64;
            let is_whole = events.last().is_some_and(|last| last.offset() == last_offset);
            match is_whole {
                true => self.select(&mut request, events, None, &cx.stats),
                false => Err(PageError::Resync(Resync::Retention)),
            }
        });
        self.send(request, found, source, cx);
    }

    /// Keeps what a feed wants of some events from the log, until its page is full, its slice is over
    /// or its pass ends, and moves its cursor on. Under a pattern, `scanned` is how far the read went.
    fn select(
        &mut self,
        request: &mut PageRequest,
        mut events: Vec<StoredEvent>,
        scanned: Option<Mark>,
        stats: &Stats,
    ) -> Found {
        let (end, interest) = (request.page_cursor.end, &request.interest);
        let read_count = events.len();
        events.retain(|event| end.is_none_or(|end| event.mark().position <= end.position()));
        let ends_pass = events.len() < read_count
            || (scanned.is_none()
                && events.last().map(|it| it.offset()) == end.map(|it| it.offset));
        let mut outdated =
            self.find_outdated(if interest.conflates { &events } else { &[] }).into_iter();
        stats.charge(read_count * EVENT_WORK);
        let (topics, lists_ends, mut batch_ends) =
            (self.topics, interest.options.marks_batches && !interest.conflates, Vec::new());
        let (events, is_cut_short) = self.fill(request, events, stats, |event, interest| {
            batch_ends
                .extend((lists_ends && !event.flags().has_more).then(|| event.mark().position));
            outdated.next() != Some(true)
                && interest.topics.matches(event.topic())
                && !topics.is_event_deleted(event)
        })?;
        let cursor = &mut request.page_cursor;
        if !is_cut_short {
            let scanned = scanned.map(|mark| FeedPosition { mark, ..FeedPosition::default() });
            cursor.at = end.filter(|_| ends_pass).or(scanned).unwrap_or(cursor.at);
        }
        Ok((events, cursor.walk_to(cursor.at.position()), batch_ends))
    }

    /// Makes a page of those `events` that are candidates and that the feed wants, and moves its cursor
    /// past them. Also returns whether the page was full, or its slice over, before their end.
    fn fill(
        &mut self,
        request: &mut PageRequest,
        mut events: Vec<StoredEvent>,
        stats: &Stats,
        mut is_candidate: impl FnMut(&StoredEvent, &Interest) -> bool,
    ) -> Result<(Vec<StoredEvent>, bool), PageError> {
        let (slice, mut bytes, mut is_cut_short, mut error) = (Slice::new(stats), 0, false, None);
        events.retain_mut(|event| {
            is_cut_short |= bytes >= request.bytes_max || slice.is_over(stats);
            if is_cut_short {
                return false;
            }
            request.page_cursor.at = FeedPosition::after(event);
            let is_selected = is_candidate(event, &request.interest)
                && request.interest.matches(event, stats)
                && (self.snapshots.resolve_patch(event, request, self.topics, stats))
                    .unwrap_or_else(|reason| error.replace(reason).is_some());
            bytes += if is_selected { event.json_len() } else { 0 };
            is_selected
        });
        error.map_or(Ok((events, is_cut_short)), |reason| Err(PageError::Resync(reason)))
    }

    /// For each event, whether its subject has a later one, among these or in the cache.
    fn find_outdated(&self, events: &[StoredEvent]) -> Vec<bool> {
        let newest: HashMap<_, _> =
            events.iter().map(|it| ((it.topic(), it.subject()), it.offset())).collect();
        let is_outdated = |event: &StoredEvent| {
            let (topic, cache, view) =
                (self.topics.find(event.topic()), self.snapshots.cache(), event.view());
            let has_later = newest[&(event.topic(), event.subject())] > event.offset()
                || topic.is_some_and(|topic| cache.is_outdated(topic, &view));
            has_later && !topic.is_some_and(|topic| cache.is_last_of_state(topic, &view))
        };
        events.iter().map(is_outdated).collect()
    }

    /// Only a page from memory may make its feed live: during a wait for the disk the feed may have
    /// closed, and nothing would ever remove its watcher.
    fn send(
        &mut self,
        mut request: PageRequest,
        mut found: Found,
        source: PageSource,
        cx: &mut Context,
    ) {
        let PageRequest { interest, page_cursor: cursor, watcher, .. } = &mut request;
        let (selected, conflates, wal) = (&interest.topics, interest.conflates, self.log.wal());
        let may_have_missed = |of_state| {
            cursor
                .end
                .is_some_and(|end| self.snapshots.cache().may_have_missed(end.position(), of_state))
        };
        // The reader would apply the following patches to a state that it has not had.
        if cursor.initial.is_some_and(|it| it.snapshot) && !conflates && may_have_missed(true) {
            found = Err(PageError::Resync(Resync::MidSnapshot));
        }
        cursor.is_uneven |= may_have_missed(false);
        if let Ok((_, page_end, _)) = &mut found
            && cursor.initial.is_none()
        {
            let head = self.head(selected);
            let is_at_head = cursor.at.position() >= head.position()
                || (selected.single().is_some() && cursor.at.offset >= head.offset);
            if is_at_head && source == PageSource::Memory {
                self.watchers.add(selected, *watcher);
                (*cursor, *page_end) = (PageCursor::after(head), PageEnd::Head);
            } else if !conflates {
                *page_end = PageEnd::Partway;
            }
        }
        let is_live = matches!(found, Ok((_, PageEnd::Head, _)));
        // Events were left out for later ones that a crash may yet take back. To resume from between
        // them would then leave the reader with a stale subject, so such a cursor must lead to a resync.
        let mut unsynced = None;
        if conflates && cursor.initial.is_none() && wal.synced() < wal.tail().position {
            let epoch = wal.volatile_epoch();
            unsynced = Some(UnsyncedEpoch { epoch, head: self.head(selected).offset });
            if !is_live {
                cursor.at.mark.epoch = epoch;
            }
        }
        let head = if is_live { self.mirrors.head_offsets(selected, self.topics) } else { None };
        let (shard, log) = (watcher.shard, self.log.id());
        let mut batch_ends = Vec::new();
        let found = found.map(|(events, page_end, ends)| {
            batch_ends = ends;
            (events, page_end)
        });
        cx.notify(
            shard,
            Notice::Page(Box::new(Page { request, log, found, batch_ends, unsynced, head })),
        );
    }
}
