//! A group, with the state that the store keeps for it only in memory.

use millrace_wal::{AppendError, Log};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::backlogs::Cap;
use super::patterns::{PatternGroup, Stage};
use super::tasks::Lane;
use crate::group::{Extent, Group, GroupId, GroupRead, MemberId};
use crate::message::Fetch;
use crate::store::topics::TopicId;
use crate::{Account, ApiError, Charge, Config, Millis, Name, Resource, Stats};

/// About what a group takes with its indexes and timer, and what each of its members adds.
pub(super) const GROUP_BYTES: usize = 2048;
pub(super) const MEMBER_BYTES: usize = 384;
/// The work of putting one unsettled event into a record, or into what retention keeps.
pub(super) const RUN_WORK: usize = 20;

/// What the indexes of a window keep from its first event on.
const USED_WINDOW_BYTES: usize = 2048;

/// A window is charged in steps of this size, so that most events change no shared counter.
const WINDOW_STEP_BYTES: usize = 4096;

/// Which topic a group reads, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GroupSource {
    pub(crate) topic: TopicId,
    /// What was subscribed to: the topic itself, or a pattern.
    pub(crate) via: TopicId,
}

impl GroupSource {
    pub(crate) fn direct(topic: TopicId) -> Self {
        Self { topic, via: topic }
    }

    pub(super) fn forwarding(topic: TopicId) -> Self {
        Self { topic, via: TopicId::MAX }
    }

    /// Whether a client subscribed to this itself, so that the group is stored in full.
    pub(crate) fn is_direct(self) -> bool {
        self.topic == self.via
    }

    pub(crate) fn is_forwarding(self) -> bool {
        self.via == TopicId::MAX
    }
}

/// The id of the group that a pattern group has on one topic.
pub(crate) fn topic_group_id(pattern_group: GroupId, topic: &Name) -> GroupId {
    GroupId(xxh3_64_with_seed(topic.key().as_bytes(), pattern_group.0))
}

/// The id of the group that forwards a topic to the backend.
pub(crate) fn forwarding_group_id(topic: &Name) -> GroupId {
    topic_group_id(GroupId(0), topic)
}

/// The state of a group's one read from the disk.
#[derive(Default)]
pub(super) enum DiskRead {
    #[default]
    Idle,
    /// The fetches wait for the read, since they would otherwise report that there is nothing. Each
    /// comes with the number of reads that it has waited for.
    InProgress(GroupRead, Vec<(Fetch, u8)>),
    Failed {
        error: ApiError,
        retry_at: Millis,
    },
}

/// How a per-topic group stands to its pattern group.
#[derive(Clone, Copy)]
pub(super) struct PatternLink {
    pub(super) pattern_group: GroupId,
    /// The version of the pattern group that it has taken over.
    pub(super) version: u64,
    /// It has the pattern group's members. It needs them only to deliver.
    pub(super) has_members: bool,
    /// When it was last fetched from, or had unsettled events.
    pub(super) used_at: Millis,
}

/// How far a check of a group's members has come.
pub(super) struct MemberCheck {
    pub(super) from: MemberId,
    /// When the first of the earlier members may fall silent or idle, and when all of them will be idle.
    pub(super) next_at: Millis,
    pub(super) all_idle_at: Millis,
}

pub(crate) struct GroupEntry {
    group: Group,
    source: GroupSource,
    /// Present for a pattern group.
    pub(super) pattern: Option<Box<PatternGroup>>,
    /// Present for a per-topic group.
    pub(super) link: Option<PatternLink>,
    pub(super) disk_read: DiskRead,
    /// The filter index can find the group's filter.
    pub(super) may_park: bool,
    /// The group has been removed, and only its window is left to free.
    pub(super) is_discarded: bool,
    pub(super) timer: Option<Millis>,
    /// When to check again which members are live, and which are idle.
    check_members_at: Millis,
    /// When a member last unsubscribed. An empty group is idle from then on.
    emptied_at: Millis,
    /// What the group has added to the gauge of pending deliveries, or to that of forwarding.
    reported_pending: usize,
    pub(super) member_check: Option<Box<MemberCheck>>,
    has_used_window: bool,
    memory: Charge,
}

impl GroupEntry {
    pub(super) fn new(group: Group, source: GroupSource, account: &Account) -> Box<Self> {
        let (pattern, link, disk_read, may_park, is_discarded, timer) = Default::default();
        let (check_members_at, emptied_at, reported_pending) = Default::default();
        let memory = account.charge(Resource::Memory, GROUP_BYTES as u64);
        Box::new(Self {
            group,
            source,
            pattern,
            link,
            disk_read,
            may_park,
            is_discarded,
            timer,
            check_members_at,
            emptied_at,
            reported_pending,
            member_check: None,
            has_used_window: false,
            memory,
        })
    }

    pub(crate) fn group(&self) -> &Group {
        &self.group
    }

    pub(crate) fn group_mut(&mut self) -> &mut Group {
        &mut self.group
    }

    pub(crate) fn source(&self) -> GroupSource {
        self.source
    }

    /// Whether the log has the group's own record.
    pub(crate) fn is_stored(&self) -> bool {
        self.source.is_direct() && self.pattern.as_ref().is_none_or(|it| it.stage == Stage::Stored)
    }

    pub(crate) fn is_pattern(&self) -> bool {
        self.pattern.is_some()
    }

    /// Whether this is a pattern group with a walk under way that changes have to wait for.
    pub(crate) fn is_busy(&self) -> bool {
        self.pattern.as_ref().is_some_and(|it| it.is_busy())
    }

    pub(crate) fn has_topic_groups(&self) -> bool {
        self.pattern.as_ref().is_some_and(|it| !it.topics.is_empty())
    }

    pub(super) fn pattern_mut(&mut self) -> &mut PatternGroup {
        self.pattern.as_mut().expect("it is a pattern group")
    }

    /// The account that pays for the group: that of the user or client that made it.
    pub(crate) fn account(&self) -> &Account {
        self.memory.account()
    }

    pub(super) fn set_account(&mut self, account: &Account) {
        self.memory = account.charge(Resource::Memory, self.memory.amount());
    }

    pub(super) fn lane(&self) -> Lane {
        Lane::of(self.account(), self.source.via)
    }

    /// Appends the group's progress.
    pub(super) fn save(&mut self, wal: &mut Log, stats: &Stats) -> Result<(), AppendError> {
        stats.charge(RUN_WORK * self.group.progress_len());
        wal.append_records(&[self.group.progress()])
            .inspect_err(|_| self.group.on_save_failed())?;
        self.group.mark_saved();
        Ok(())
    }

    /// Charges the account for what the group takes now. A direct member pays for itself.
    pub(super) fn update_charge(&mut self) {
        let own = match self.link {
            Some(_) => self.group.member_count() * MEMBER_BYTES,
            None => {
                self.group.filter().map_or(0, |filter| filter.memory_bytes())
                    + self.pattern.as_ref().map_or(0, |pattern| pattern.position_bytes)
            }
        };
        self.has_used_window |= self.group.pending() > 0;
        let window = self.group.window_bytes() / WINDOW_STEP_BYTES * WINDOW_STEP_BYTES
            + usize::from(self.has_used_window) * USED_WINDOW_BYTES;
        self.memory.set((GROUP_BYTES + own + window) as u64);
    }

    /// At which size the group's backlog refuses publishes. While it has yet to find an event that it
    /// wants, it has no real backlog, and only retention limits how far it may fall behind.
    pub(super) fn cap(&self, is_searching: bool, config: &Config) -> Cap {
        let definition = self.group.definition();
        match definition.backlog_bytes_max {
            _ if definition.drop_oldest => Cap::Never,
            cap if is_searching => Cap::Bytes(cap.unwrap_or(0).max(config.retention_bytes)),
            Some(bytes) => Cap::Bytes(bytes),
            None => Cap::Default,
        }
    }

    pub(super) fn check_members_at(&self) -> Millis {
        self.check_members_at
    }

    pub(crate) fn set_check_members_at(&mut self, at: Millis) {
        self.check_members_at = at;
    }

    pub(super) fn emptied_at(&self) -> Millis {
        self.emptied_at
    }

    pub(crate) fn set_emptied_at(&mut self, at: Millis) {
        self.emptied_at = at;
    }

    /// When the group next needs a step, if nothing else happens.
    pub(super) fn deadline(&self) -> Millis {
        let read_retry_at = match self.disk_read {
            DiskRead::Failed { retry_at, .. } => Some(retry_at),
            DiskRead::Idle | DiskRead::InProgress(..) => None,
        };
        let deadlines = [self.group.scheduler().deadline(), read_retry_at];
        deadlines.into_iter().flatten().fold(self.check_members_at, Millis::min)
    }

    /// Without a `topic`, takes a group that has been removed out of the gauges.
    pub(super) fn update_gauges(&mut self, topic: Option<Extent>, stats: &Stats) {
        let (gauge, pending) = match self.source.is_forwarding() {
            true => (&stats.forward_lag, topic.map(|topic| self.group.lag(topic) as usize)),
            false => (&stats.pending, topic.map(|_| self.group.pending())),
        };
        let pending = pending.unwrap_or(0);
        gauge.add(pending.wrapping_sub(std::mem::replace(&mut self.reported_pending, pending)));
    }
}
