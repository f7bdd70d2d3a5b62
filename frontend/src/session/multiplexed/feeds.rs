//! The commands that open and change the feeds of a connection.

use std::sync::atomic::Ordering::Relaxed;

use millrace_core::{
    Answer, ApiError, ErrorCode, FeedId, FeedRequest, FeedUpdate, Name, Step, SubjectList,
};
use millrace_protocol::native::Head;

use super::{Multiplexed, Pending, Sequel, check_limit};
use crate::api::{AnswerKind, Format, LIST_STEP_WORK, ListEdit};
use crate::session::{Context, Core, Flow};
use crate::transport::Transport;

/// What a demand takes on all shards, without its subjects, and the work of starting it.
const DEMAND_BYTES: usize = 2000;
const DEMAND_WORK: usize = 8000;

/// What the list of a waiting update does not have in common with the one before, beside its new entries.
const UPDATE_BYTES: usize = 16 << 10;

pub(super) struct OpenFeed {
    pub(super) id: FeedId,
    memory_bytes: usize,
    /// In the native protocol, the head of the last event that it was sent.
    pub(super) head: Option<Box<Head>>,
    kind: Kind,
}

enum Kind {
    Plain,
    /// It has its watch list as the last update will leave it, and how many logs index that.
    Listed(SubjectList, u16),
    Demand,
}

pub(super) struct Editing {
    id: Option<i64>,
    feed: i64,
    edit: Box<ListEdit>,
    command: Command,
}

enum Command {
    Feed { request: Box<FeedRequest>, bytes: usize },
    Update { interval_ms: Option<u32> },
}

impl Multiplexed {
    pub(super) fn start_feed(
        &mut self,
        feed: i64,
        request: Box<FeedRequest>,
        subjects: Option<Box<ListEdit>>,
        bytes: usize,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        self.check_new_feed(feed, cx)?;
        let Some(edit) = subjects else { return self.open_feed(feed, *request, bytes, cx, core) };
        self.editing = Some(Box::new(Editing {
            id: Some(feed),
            feed,
            edit,
            command: Command::Feed { request, bytes },
        }));
        Ok(())
    }

    pub(super) fn start_update(
        &mut self,
        id: Option<i64>,
        feed: i64,
        (subjects, interval_ms): (Option<Box<ListEdit>>, Option<u32>),
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        self.check_waiting()?;
        match (self.feeds.get(&feed).map(|feed| &feed.kind), subjects) {
            (None | Some(Kind::Demand), _) => Err(ApiError::unknown_feed()),
            (_, None) => {
                self.update_feed(id, feed, FeedUpdate { subjects: None, interval_ms }, cx, core)
            }
            (Some(Kind::Plain), Some(_)) => {
                Err(ApiError::parameter("add and remove need a feed that was opened with subjects"))
            }
            (Some(Kind::Listed(list, _)), Some(mut edit)) => {
                edit.begin_with(list.clone());
                self.editing = Some(Box::new(Editing {
                    id,
                    feed,
                    edit,
                    command: Command::Update { interval_ms },
                }));
                Ok(())
            }
        }
    }

    /// Reads on in the watch list of the last command, and starts that command once it is through.
    pub(super) fn continue_editing(
        &mut self,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Flow {
        while let Some(mut editing) = self.editing.take() {
            let id = editing.id;
            let result = match editing.edit.step() {
                Ok(Step::More) => {
                    cx.shard.pacing.charge(LIST_STEP_WORK);
                    self.editing = Some(editing);
                    if cx.may_continue() { continue } else { return Flow::Blocked }
                }
                Ok(Step::Done) => self.finish_editing(*editing, cx, core),
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                cx.observe_error(&error, false);
                self.answer_now(id, Err(error), cx);
            }
        }
        Flow::NeedsInput
    }

    fn finish_editing(
        &mut self,
        Editing { id, feed, edit, command }: Editing,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        let change = edit.into_change();
        match command {
            Command::Feed { mut request, bytes } => {
                request.selection.subjects = Some(change.list);
                self.open_feed(feed, *request, bytes, cx, core)
            }
            Command::Update { interval_ms } => self.update_feed(
                id,
                feed,
                FeedUpdate { subjects: Some(change), interval_ms },
                cx,
                core,
            ),
        }
    }

    fn check_new_feed(&self, feed: i64, cx: &Context<'_, impl Transport>) -> Result<(), ApiError> {
        let max = cx.config.connection_feeds_max.load(Relaxed);
        check_limit(self.feeds.len(), max, "feeds (millrace.connection.feeds.max)")?;
        if self.feeds.contains_key(&feed) {
            let message = "id names a feed that is open; cancel that first";
            return Err(ApiError::new(ErrorCode::Conflict, message));
        }
        Ok(())
    }

    fn open_feed(
        &mut self,
        feed: i64,
        request: FeedRequest,
        bytes: usize,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        let memory_bytes = cx.admit_feed(&request, core)?;
        let listed =
            |list: &SubjectList| Kind::Listed(list.clone(), core.log_count(&request.topics) as u16);
        let kind = request.selection.subjects.as_ref().map_or(Kind::Plain, listed);
        let tag = self.pending.insert(Pending {
            id: Some(feed),
            kind: AnswerKind::Plain,
            sequel: Sequel::Feed(feed),
        });
        let format = Format::Multiplexed { feed, framing: self.framing };
        let id = cx.open_feed(tag as u64, bytes, format, request, core);
        self.feeds.insert(feed, OpenFeed { id, memory_bytes, head: None, kind });
        // The socket counts as a reader only from its first feed or subscription on.
        cx.transport.shape(cx.conn.id, true);
        Ok(())
    }

    fn update_feed(
        &mut self,
        id: Option<i64>,
        feed: i64,
        update: FeedUpdate,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        let open = self.feeds.get_mut(&feed).ok_or_else(ApiError::unknown_feed)?;
        let mut waiting_bytes = 0;
        if let (Kind::Listed(list, logs), Some(change)) = (&mut open.kind, &update.subjects) {
            let [added, removed] =
                [&change.added, &change.removed].map(|it| usize::from(*logs) * it.memory_bytes());
            if added > 0 {
                cx.check_memory(added + UPDATE_BYTES)?;
            }
            // What is removed stays in use until the update is applied.
            let mut counted = 0;
            cx.hold_memory(&mut counted, added + UPDATE_BYTES);
            (open.memory_bytes, waiting_bytes) =
                (open.memory_bytes + added - removed, removed + UPDATE_BYTES);
            list.clone_from(&change.list);
        }
        self.waiting_count += 1;
        let tag = self.pending.insert(Pending {
            id,
            kind: AnswerKind::Plain,
            sequel: Sequel::Update(waiting_bytes),
        });
        cx.update_feed(tag as u64, open.id, update, core);
        Ok(())
    }

    pub(super) fn open_demand(
        &mut self,
        feed: i64,
        topic: Name,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        self.check_new_feed(feed, cx)?;
        cx.shard.pacing.charge(DEMAND_WORK);
        cx.admit_memory(DEMAND_BYTES)?;
        let (format, account) = (Format::Multiplexed { feed, framing: self.framing }, cx.account());
        let opened = core.open_demand((cx.conn.id, format), (cx.caller(), &account), topic);
        let id = opened.inspect_err(|_| cx.release_memory(DEMAND_BYTES))?;
        self.feeds.insert(
            feed,
            OpenFeed { id, memory_bytes: DEMAND_BYTES, head: None, kind: Kind::Demand },
        );
        self.answer_now(Some(feed), Ok(Answer::Opened), cx);
        Ok(())
    }

    pub(super) fn remove_feed(
        &mut self,
        id: i64,
        cx: &mut Context<'_, impl Transport>,
    ) -> Option<FeedId> {
        let feed = self.feeds.remove(&id)?;
        cx.release_memory(feed.memory_bytes);
        Some(feed.id)
    }
}
