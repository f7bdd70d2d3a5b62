//! A shard's part in changing the policies of a running broker.
//!
//! A topic is on the same shard in every set, so each shard can decide alone which of its logs gets a
//! write. Tables may change only if no topic exists that would change its set. The caller sends every
//! shard each [`ChangeStep`] in turn, and the next only when all have reported.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use crate::client_router::ClientRouter;
use crate::message::{Command, Context, Routed, Write};
use crate::{
    LOOKUP_WORK, LogId, LogSet, Message, Name, PatternGroups, PayloadLimit, PayloadLimits,
    Placement, SetId, Store,
};

/// The steps of a change, in their order. New values need only `Reconfigure`, and a change that is given
/// up goes on with `ReleaseWrites`.
pub enum ChangeStep {
    /// Holds back the requests that change subscriptions in several logs, and waits for those that are
    /// under way. The pattern groups then stand still.
    HoldRequests,
    /// Holds back the writes to topics that this placement gives another set, so that none can come
    /// into being, and then looks for one that exists.
    Check(Arc<Placement>),
    /// Adds the stores of new sets. They must have been given the pattern groups.
    Attach(Vec<Store>),
    /// Routes by the placement that was checked, and has the open feeds follow it.
    Switch(Arc<Placement>),
    /// Lets the writes go on.
    ReleaseWrites,
    /// Lets the requests go on, which therefore overtake no write.
    ReleaseRequests,
    /// Gives the stores of these sets their new settings.
    Reconfigure(Vec<(SetId, Arc<LogSet>)>),
    /// Replaces the limits that multicast lines put on their topics' events. It stands alone.
    LimitPayloads(Vec<PayloadLimit>),
}

/// A shard's report of a step. Only [`ChangeStep::Check`] fills it in.
#[derive(Debug, Default)]
pub struct ChangeReport {
    /// A topic that would have to move.
    pub moving: Option<Name>,
    /// The pattern groups of the shard's logs in the default set.
    pub pattern_groups: Vec<(LogId, PatternGroups)>,
}

#[derive(Default)]
pub(crate) struct PolicyChange {
    /// The step that has yet to be reported.
    pending: Option<(Pending, Sender<ChangeReport>)>,
    /// While writes are held back, the placements before and after the change.
    between: Option<[Arc<Placement>; 2]>,
    held_writes: Vec<(LogId, Command)>,
    /// Whether the placement has ever changed. A write that another shard routed by an earlier one
    /// may be on its way for any length of time.
    has_switched: bool,
}

enum Pending {
    Requests,
    Check(Check),
}

/// The walk over the topics of a shard's stores.
#[derive(Default)]
struct Check {
    store: usize,
    topic: usize,
    groups: PatternGroups,
    report: ChangeReport,
}

impl PolicyChange {
    pub(crate) fn begin_step<Tag: Copy>(
        &mut self,
        step: ChangeStep,
        reports: Sender<ChangeReport>,
        stores: &mut Vec<Store>,
        client_router: &mut ClientRouter<Tag>,
        cx: &mut Context,
    ) {
        self.pending = None;
        match step {
            ChangeStep::HoldRequests => {
                client_router.hold_requests();
                return self.pending = Some((Pending::Requests, reports));
            }
            ChangeStep::Check(next) => {
                self.between = Some([Arc::clone(&cx.placement), next]);
                // A write that waits for room may yet create its topic.
                let mut waiting =
                    stores.iter().flat_map(Store::waiting_writes).filter_map(topic_of);
                let moving = waiting.find(|topic| self.would_move(topic)).cloned();
                let report = ChangeReport { moving, ..ChangeReport::default() };
                return self.pending =
                    Some((Pending::Check(Check { report, ..Check::default() }), reports));
            }
            ChangeStep::Attach(new) => {
                stores.extend(new);
                stores.sort_unstable_by_key(Store::id);
            }
            ChangeStep::Switch(placement) => {
                (cx.placement, self.has_switched) = (placement, true);
                client_router.feeds.on_placement_changed();
            }
            ChangeStep::ReleaseWrites => {
                self.between = None;
                for (log, command) in self.held_writes.drain(..).rev() {
                    cx.inbox.push_front(Message(Routed::Store(log, command)));
                }
            }
            ChangeStep::LimitPayloads(limits) => {
                client_router.payload_limits = PayloadLimits::new(limits)
            }
            ChangeStep::ReleaseRequests => client_router.release_requests(cx),
            ChangeStep::Reconfigure(sets) => {
                for (id, set) in &sets {
                    let own = stores.iter_mut().filter(|store| store.set_id() == *id);
                    own.for_each(|store| store.reconfigure(set));
                }
            }
        }
        // The send fails only if the caller has stopped waiting.
        let _ = reports.send(ChangeReport::default());
    }

    /// Whether commands must pass through [`Self::admit`].
    pub(crate) fn is_routing(&self) -> bool {
        self.has_switched || self.between.is_some()
    }

    /// Returns a command with the log that it is now for, unless it is held back.
    pub(crate) fn admit(
        &mut self,
        log: LogId,
        command: Command,
        cx: &Context,
    ) -> Option<(LogId, Command)> {
        let topic = match &command {
            Command::Write(write, _) => topic_of(write),
            Command::Read(read, _) => Some(&read.topic),
            Command::Lite(command) => Some(command.internal_topic()),
            _ => None,
        };
        match topic {
            Some(topic) if self.would_move(topic) => {
                self.held_writes.push((log, command));
                None
            }
            Some(topic) => Some((cx.placement.log_beside(log, topic), command)),
            None => Some((log, command)),
        }
    }

    fn would_move(&self, topic: &Name) -> bool {
        self.between.as_ref().is_some_and(|[old, new]| old.set_of(topic) != new.set_of(topic))
    }

    /// Goes on with the step that is pending. Returns whether it needs another turn at once.
    pub(crate) fn turn<Tag: Copy>(
        &mut self,
        stores: &[Store],
        client_router: &ClientRouter<Tag>,
        cx: &Context,
    ) -> bool {
        let Some((mut pending, reports)) = self.pending.take() else { return false };
        let report = match &mut pending {
            Pending::Requests => (!client_router.has_wide_requests()).then(ChangeReport::default),
            Pending::Check(check) => self.check(check, stores, cx),
        };
        match report {
            Some(report) => drop(reports.send(report)),
            None => self.pending = Some((pending, reports)),
        }
        matches!(self.pending, Some((Pending::Check(_), _)))
    }

    /// Takes a slice of the walk. Returns the report once it has ended.
    fn check(&self, check: &mut Check, stores: &[Store], cx: &Context) -> Option<ChangeReport> {
        let slice = cx.background_slice();
        while let Some(store) = stores.get(check.store).filter(|_| check.report.moving.is_none()) {
            if slice.is_over(&cx.stats) {
                return None;
            }
            let is_default = store.set_id() == SetId::DEFAULT;
            if check.topic >= store.topic_ids_end() {
                let groups = std::mem::take(&mut check.groups);
                check.report.pattern_groups.extend(is_default.then(|| (store.id(), groups)));
                (check.store, check.topic) = (check.store + 1, 0);
                continue;
            }
            let topic = store.topic_with_id(check.topic);
            check.report.moving = topic.filter(|topic| self.would_move(topic)).cloned();
            if is_default {
                store.add_pattern_groups(check.topic, &mut check.groups, &cx.stats);
            }
            cx.stats.charge(LOOKUP_WORK * (1 + cx.placement.sets().tables.len()));
            check.topic += 1;
        }
        Some(std::mem::take(&mut check.report))
    }
}

/// The topic that a write is for, if it is for only one and its order matters.
fn topic_of(write: &Write) -> Option<&Name> {
    match write {
        Write::Publish { topic, .. }
        | Write::PublishLite(topic, ..)
        | Write::Limit(topic, ..)
        | Write::DeleteTopic(topic, ..)
        | Write::Follow(topic, ..) => Some(topic),
        Write::Subscribe(subscription, _) => subscription.topics.single(),
        Write::Unsubscribe { topics, .. } => topics.as_ref()?.single(),
        Write::RemoveGroup(key) => key.topics.single(),
        Write::Seek { topics, .. } => topics.single(),
        Write::Will(change) => Some(&change.topic),
        Write::MarkStale(scan) => Some(&scan.topic),
        Write::StoreWill(_)
        | Write::ScanDeadLetters(_)
        | Write::Mirror(_)
        | Write::TakeOwnership(_) => None,
    }
}
