//! Carries out the writes that are stored as records: subscribing, unsubscribing, seeking, setting
//! rate limits, deleting a topic, and taking over or releasing a group.
//!
//! Each first plans its records without changing anything, and then commits them as one batch. One
//! that concerns very many groups or topics does a part, and its [`Outcome`] says how it goes on.

mod backend;
mod operator;

use millrace_wal::AppendError;
use millrace_wal::record::{self, Record};

use super::apply::apply_record;
use super::commit_log::CommitLog;
use super::feeds::FeedSource;
use super::mirrors::Mirrors;
use super::ownership::{self, Ownership};
use super::subscriptions::{
    Authorization, IdleMembers, PatternWalker, Plan, Planner, Subscriptions, WRITE_RETRY_MS,
    new_group_id,
};
use super::topics::TopicCatalog;
use super::write_queue::{WaitFor, WriteError};
use crate::cluster::GroupKey;
use crate::group::GroupId;
use crate::message::{Context, Subscriber, Write};
use crate::{
    Answer, ApiError, Caller, Config, LOOKUP_WORK, Name, Slice, Start, Step, Subscription, Topics,
    log_errors,
};

/// How many groups an unsubscribe or a deletion removes at a time.
const REMOVALS_MAX: usize = 16;
/// The work of storing and applying one record.
const RECORD_WORK: usize = 15 * LOOKUP_WORK;

/// How far a write has come.
pub(super) enum Outcome {
    Done(Answer),
    /// It has done a part, and is to be carried out again for the next.
    Again,
    /// It has begun a walk of this pattern group. Afterwards it gets the answer, or if there is none is
    /// carried out again.
    Walking(GroupId, Option<Answer>),
    /// It is to be carried out again after a walk that another write has begun.
    Blocked(GroupId),
}

/// The log and the parts of a store that records change, borrowed for one call.
pub(super) struct Controller<'a> {
    pub(super) log: &'a mut CommitLog,
    pub(super) topics: &'a mut TopicCatalog,
    pub(super) subscriptions: &'a mut Subscriptions,
    pub(super) mirrors: &'a mut Mirrors,
    pub(super) ownership: &'a mut Ownership,
    pub(super) config: &'a Config,
}

impl Controller<'_> {
    fn planner(&self) -> Planner<'_> {
        self.subscriptions.planner(self.topics, self.log.wal())
    }

    fn is_in_cluster(&self) -> bool {
        self.config.instance_id.is_some()
    }

    /// Appends records as one batch, and applies them. In a cluster, the meta store keeps them instead.
    fn commit(&mut self, records: Vec<Record>, cx: &mut Context) -> Result<(), AppendError> {
        if !records.is_empty() && !self.is_in_cluster() {
            self.log.wal_mut().append_records(&records)?;
        }
        self.apply_records(records, cx);
        Ok(())
    }

    fn apply_records(&mut self, records: Vec<Record>, cx: &mut Context) {
        for record in records {
            if self.is_in_cluster() {
                self.ownership.before_record(&record, self.subscriptions, self.topics);
            }
            cx.stats.charge(RECORD_WORK);
            apply_record(record, self.topics, self.subscriptions, self.mirrors);
        }
        self.subscriptions.clients_mut().announce_presence(cx);
    }

    /// Carries out a write of the [`ControlQueue`](super::control_queue::ControlQueue), or a part of it.
    /// `removed` counts the subscriptions that its parts have ended.
    pub(super) fn execute(
        &mut self,
        write: &Write,
        removed: &mut usize,
        feeds: &mut FeedSource,
        cx: &mut Context,
    ) -> Result<Outcome, WriteError> {
        let result = match write {
            Write::Subscribe(request, subscriber) => self.subscribe(request, subscriber, cx),
            Write::Unsubscribe { client, topics, caller } => {
                self.unsubscribe(client, topics.as_ref(), caller, removed, cx)
            }
            Write::Seek { client, topics, start } => self.seek(client, topics, *start, cx),
            Write::RemoveGroup(key) => self.remove_group(key, cx),
            Write::DeleteTopic(topic) => self.delete_topic(topic, feeds, cx),
            _ => unreachable!("only the writes that have a key are queued"),
        };
        // A compaction cannot end without room.
        match (result, self.log.wal().allocation_error().and_then(log_errors::for_append_error)) {
            (Err(WriteError::Wait(WaitFor::Compaction)), Some(error)) => Err(error.into()),
            (result, _) => result,
        }
    }

    /// Frees what a write has prepared and not used, now that it is answered.
    pub(super) fn on_answered(&mut self, write: &Write) {
        if let Write::Subscribe(request, subscriber) = write
            && request.topics.single().is_none()
        {
            self.subscriptions.on_subscribe_answered(new_group_id(subscriber), self.topics);
        }
    }

    /// Takes a step of a group's walks, if it is a pattern group.
    pub(super) fn step_pattern(&mut self, id: GroupId, cx: &mut Context) {
        let Self { subscriptions, topics, log, .. } = self;
        let mut walker = PatternWalker { subscriptions, topics, log, stats: &cx.stats };
        for topic in walker.step(id, Slice::new(&cx.stats), cx.now.steady) {
            self.mirrors.end_if_unused(topic, self.topics, self.subscriptions.groups());
            self.topics.mark_maybe_unused(topic);
        }
    }

    /// A write that has made a pattern group busy is answered after the walk.
    fn after_walk(&self, id: Option<GroupId>, answer: Answer) -> Outcome {
        match id.filter(|id| self.is_busy(*id)) {
            Some(id) => Outcome::Walking(id, Some(answer)),
            None => Outcome::Done(answer),
        }
    }

    /// Makes the topic that a subscription or a rate limit is for. If the write fails after all, the end of
    /// the turn removes it again.
    fn admit(&mut self, name: &Name, user: Option<&Name>) -> Result<(), WriteError> {
        self.topics.admit(name, user, self.subscriptions)?;
        Ok(self.topics.record_new(self.log.wal_mut())?)
    }

    fn is_busy(&self, id: GroupId) -> bool {
        self.subscriptions.groups().get(id).is_some_and(|entry| entry.is_busy())
    }

    fn subscribe(
        &mut self,
        request: &Subscription,
        subscriber: &Subscriber,
        cx: &mut Context,
    ) -> Result<Outcome, WriteError> {
        self.admit(request.topics.name(), subscriber.caller.name())?;
        // With a backend, the subscription is made on one of the topic's mirrors.
        let (mut records, mut redirected) = (Vec::new(), None);
        if self.is_in_cluster() {
            redirected = Some(match self.find_group(&GroupKey::of(request)) {
                Some(id) => {
                    (Topics::from_key(self.subscriptions.groups()[id].group().topic().key()), None)
                }
                // The takeover that follows decides where a new group begins.
                None => (request.topics.clone(), Some(Start::Latest)),
            });
        } else if let Some(topic) =
            request.topics.single().filter(|it| self.mirrors.is_mirrored(it))
        {
            redirected = Some(self.choose_mirror(topic, request, subscriber, &mut records, cx)?);
        }
        let redirected =
            redirected.map(|(topics, start)| Subscription { topics, start, ..request.clone() });
        let request = redirected.as_ref().unwrap_or(request);

        let (client, caller) = (&request.client, &subscriber.caller);
        let owner_record = self.subscriptions.clients_mut().set_caller(client, caller)?;
        cx.stats
            .charge(RECORD_WORK + request.filter.as_ref().map_or(0, |it| 2 * it.compile_work()));
        let (id, planned) = match self.planner().subscribe(request, subscriber)? {
            Plan::Commit(id, records) => (id, records),
            Plan::Wait(group) => return Ok(Outcome::Blocked(group)),
            Plan::Prepare(definition, account) => {
                let (group, topic) = (
                    GroupId(definition.id),
                    self.topics.find_or_create(&definition.topic, self.subscriptions),
                );
                let mut changes = self.subscriptions.changes(self.topics);
                changes.prepare_pattern(definition, topic, &account, request.start);
                changes.set_filter(group, request.filter.clone());
                changes.set_view(group, subscriber.view.clone());
                return Ok(Outcome::Walking(group, None));
            }
        };
        records.extend(planned.into_iter().chain(owner_record));
        self.commit(records, cx)?;
        // A new client exists only now.
        self.subscriptions.clients_mut().set_caller(client, caller)?;
        self.subscriptions.consumers(self.topics).touch(client, cx.now.steady);
        Ok(self.after_walk(
            self.planner().find_subscription(client, &request.topics),
            Answer::Subscribed(id),
        ))
    }

    /// Ends a client's subscription to `selected`, or all its subscriptions.
    fn unsubscribe(
        &mut self,
        client: &Name,
        selected: Option<&Topics>,
        caller: &Caller,
        removed: &mut usize,
        cx: &mut Context,
    ) -> Result<Outcome, WriteError> {
        let (subscriptions, planner) = (&*self.subscriptions, self.planner());
        subscriptions.clients().check_owner(client, caller)?;
        let mirrored = selected.and_then(Topics::single).filter(|_| self.mirrors.is_enabled());
        let mirror = mirrored
            .and_then(|it| self.mirrors.internal_topic_of(client, it, self.topics, subscriptions));
        let mut ids: Vec<_> = match mirror.as_ref().or(selected) {
            Some(selected) => planner.find_subscription(client, selected).into_iter().collect(),
            None => {
                let all = subscriptions
                    .clients()
                    .get(client)
                    .into_iter()
                    .flat_map(|it| it.subscriptions(None));
                all.map(|(_, id)| id).take(REMOVALS_MAX).collect()
            }
        };
        // A pattern group may need a walk, so it ends this part.
        let pattern =
            ids.iter().position(|id| subscriptions.groups()[*id].group().topic().is_pattern());
        ids.truncate(pattern.map_or(usize::MAX, |index| index + 1));
        let Some(&last) = ids.last() else { return Ok(Outcome::Done(Answer::Count(*removed))) };
        if self.is_busy(last) {
            return Ok(Outcome::Blocked(last));
        }
        let is_counted =
            |id: &&GroupId| subscriptions.counts(subscriptions.groups()[**id].group().topic());
        let count = ids.iter().filter(is_counted).count();
        self.commit(ids.iter().flat_map(|id| planner.leave(*id, client)).collect(), cx)?;
        for id in ids {
            if let Some(entry) = self.subscriptions.groups_mut().get_mut(id) {
                entry.set_emptied_at(cx.now.steady);
            }
        }
        *removed += count;
        Ok(if self.is_busy(last) { Outcome::Walking(last, None) } else { Outcome::Again })
    }

    pub(super) fn remove_idle(&mut self, id: GroupId, idle: IdleMembers, cx: &mut Context) {
        let (IdleMembers { clients, is_group_idle }, planner) = (idle, self.planner());
        let records = match is_group_idle {
            true => planner.remove_group(id),
            false => clients.iter().flat_map(|client| planner.leave(id, client)).collect(),
        };
        let group = self.subscriptions.groups()[id].group();
        let (topic, group) = (group.topic().clone(), group.definition().name.clone());
        if self.commit(records, cx).is_ok() {
            tracing::warn!(
                ?topic,
                ?group,
                ?clients,
                "removed for being idle past millrace.subscription.idle.expiry"
            );
            cx.stats.subscriptions_expired.add(clients.len().max(1));
        } else if let Some(entry) = self.subscriptions.groups_mut().get_mut(id) {
            entry.set_check_members_at(cx.now.steady.after(WRITE_RETRY_MS));
        }
    }

    /// Refuses a fetch unless every group of the client has, or can take on, the view that follows from
    /// the caller's rights. It checks a slice of them, and remembers how far it has come.
    pub(super) fn authorize_fetch(
        &mut self,
        client: &Name,
        caller: &Caller,
        cx: &mut Context,
    ) -> Result<Step, ApiError> {
        let clients = self.subscriptions.clients_mut();
        let Some(Authorization::Through(last)) =
            clients.get(client).map(|it| it.authorization_for(caller))
        else {
            return Ok(Step::Done);
        };
        let mut records = Vec::from_iter(clients.set_caller(client, caller)?);
        let (planner, slice, mut reached) =
            (self.planner(), Slice::new(&cx.stats), Authorization::All);
        let mut checked = Ok(());
        for (topic, id) in self.subscriptions.clients()[client].subscriptions(last) {
            checked = planner.authorize(id, client, caller).map(|view| records.extend(view));
            cx.stats.charge(8 * LOOKUP_WORK);
            if checked.is_err() || slice.is_over(&cx.stats) {
                reached = Authorization::Through(Some(topic));
                break;
            }
        }
        if let Err(error) = checked {
            // The client takes nothing, so the other members of its groups must get its share.
            self.subscriptions.consumers(self.topics).deactivate(client);
            return Err(error);
        }
        if self.commit(records.clone(), cx).is_err() {
            // Rights hold on a full disk too. After a restart, the first fetch brings them again.
            for record in records {
                apply_record(record, self.topics, self.subscriptions, self.mirrors);
            }
        }
        self.subscriptions.clients_mut().set_authorization(client, reached);
        Ok(if reached == Authorization::All { Step::Done } else { Step::More })
    }

    /// Gives the log the time. A group whose start time the log has reached must not wait for it again
    /// when the clock is set back, so that time goes back too. It is stored first, in case of a crash.
    pub(super) fn set_clock(&mut self, cx: &mut Context) -> Result<(), AppendError> {
        let (now_ms, wal) = (cx.now.unix_ms, self.log.wal());
        if wal.is_ahead_of(now_ms) {
            let reached = now_ms + 1..=wal.time_ms();
            let definitions = self.subscriptions.groups().stored().map(|group| group.definition());
            let started = definitions.filter(|it| reached.contains(&it.not_before_ms));
            for definition in Vec::from_iter(started.cloned()) {
                let record = record::Group { not_before_ms: now_ms, ..definition };
                self.commit(vec![Record::Group(record)], cx)?;
            }
        }
        self.log.wal_mut().set_clock(now_ms);
        Ok(())
    }

    fn find_group(&self, key: &GroupKey) -> Option<GroupId> {
        ownership::find_group(key, self.subscriptions, self.topics, self.mirrors)
    }
}
