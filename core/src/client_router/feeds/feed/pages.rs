//! A feed while it is behind: the pages that it asks for, and what it does with them.

use std::sync::Arc;

use millrace_wal::Position;

use super::{Feed, Shared, Status};
use crate::client_router::feeds::fan_out::FanOut;
use crate::client_router::feeds::phase::Phase;
use crate::client_router::feeds::rewrite::Input;
use crate::feed::UnsyncedEpoch;
use crate::message::{Context, Page, PageEnd, PageError, PageRequest};
use crate::{ApiError, ClientSink, ErrorCode, EventBatch, LogId, Resync};

impl<Tag: Copy> Feed<Tag> {
    /// The request for the next page of a reader that is behind.
    pub(in super::super) fn page_request(
        &self,
        log: LogId,
        bytes_max: usize,
        fan_out: &FanOut<Tag>,
        cx: &Context,
    ) -> PageRequest {
        PageRequest {
            watcher: self.readers.watcher(log, fan_out, cx),
            feed: self.id,
            conn: self.conn,
            generation: self.generation,
            interest: Arc::clone(self.added_interest().unwrap_or(&self.interest)),
            state: self.state,
            asks_for_snapshot: self.initial.snapshot,
            page_cursor: self.readers.page_cursor(log),
            bytes_max,
        }
    }

    pub(in super::super) fn on_page(
        &mut self,
        Page { request, log, found, mut batch_ends, unsynced, head }: Page,
        shared: &mut Shared<Tag>,
        cx: &Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Status {
        if request.generation != self.generation {
            return Status::Open;
        }
        let (page_cursor, now) = (request.page_cursor, cx.now.steady);
        let (mut events, page_end) = match found {
            Ok(found) => found,
            Err(PageError::Resync(_)) if self.phase.is_snapshot_only() => {
                let message =
                    "a topic was deleted meanwhile, or the snapshot was read too slowly; ask again";
                return self.fail(ApiError::new(ErrorCode::Conflict, message), out);
            }
            Err(PageError::Resync(reason)) => return self.resync(reason, shared, cx, out),
            Err(PageError::Refused(error)) => return self.fail(error, out),
        };
        if let Some(failover) = &self.failover {
            failover.drop_received(log, &mut events);
        }
        // Added subjects are ahead of the others until the feed is live again.
        let awaits_live = self.is_adding() && !self.phase.is_live();
        self.drop_covered((log, page_cursor.at.position()), &mut events, &cx.stats);
        if page_end == PageEnd::Head
            || (page_end == PageEnd::End && !(self.phase.is_live() && page_cursor.is_uneven))
        {
            batch_ends.extend(self.interest.options.marks_batches.then_some(Position(u64::MAX)));
        }
        let (interest, is_initial) =
            (&*request.interest, matches!(self.phase, Phase::InitialState { .. }));
        self.send_page(
            Input {
                interest,
                log,
                events: &events,
                batch_ends: &batch_ends,
                is_initial,
                awaits_live,
            },
            unsynced,
            shared,
            cx,
            out,
        );
        if let Some(failover) = &mut self.failover {
            failover.on_sent(&events);
            if head.is_some_and(|head| !failover.on_head(log, &head, now)) {
                return self.resync(Resync::OtherHistory, shared, cx, out);
            }
        }
        match (page_end, &self.phase) {
            (PageEnd::Partway, _) => self.queue_read(log, page_cursor, shared),
            (PageEnd::Head, Phase::Live) => self.go_live(log, page_cursor.at, shared),
            (PageEnd::End, Phase::Live) => self.read_from(log, page_cursor.at, now, shared),
            (PageEnd::Head | PageEnd::End, _) => {
                let is_at_head = page_end == PageEnd::Head;
                return self.finish_phase(log, page_cursor.at, is_at_head, shared, cx, out);
            }
        }
        self.schedule(shared);
        Status::Open
    }

    fn send_page(
        &mut self,
        input: Input<'_>,
        unsynced: Option<UnsyncedEpoch>,
        shared: &mut Shared<Tag>,
        cx: &Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let events = match self.interest.options.rewrites() {
            true => shared.rewrites.rewrite(self.id, input, 0, &cx.stats).0,
            false => input.events,
        };
        if !events.is_empty() {
            let (kind, is_in_snapshot) = self.phase.event_kind();
            // The feed is not at the place of an added subject's history.
            let is_in_snapshot = is_in_snapshot || self.added_interest().is_some();
            let received =
                self.failover.as_ref().filter(|it| it.is_ahead()).map(|it| it.received());
            let batch = EventBatch {
                is_in_snapshot,
                unsynced,
                received,
                ..self.interest.batch(events, kind)
            };
            out.begin_events();
            out.events(self.conn, self.tag, batch, 0);
            cx.stats.feed_events.add(events.len());
            if let Some(timing) = &mut self.timing {
                timing.on_page_sent(self.readers.index_of(input.log), cx.now.steady);
            }
        }
        shared.rewrites.end_input();
    }
}
