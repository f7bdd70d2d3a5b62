//! Tells publishers which subjects of a topic have readers.
//!
//! A shard counts a topic's readers once, for all its publishers. A publisher is sent the subjects as fast as
//! its connection takes them, and a change that is undone before it was sent is never sent.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use foldhash::HashMap;

use crate::access::forbidden;
use crate::demand::DemandCounter;
use crate::message::{Context, DemandAddress, DemandNotice, Notice};
use crate::{
    Account, ApiError, Caller, Charge, ClientSink, ConnectionId, FeedId, FeedNotice, LOOKUP_WORK,
    Millis, Name, Pattern, Resource, Resync, Slice, Stats, Step,
};

/// A subject stays wanted for this long after its last reader, so that one who reconnects causes nothing.
const LINGER_MS: u64 = 1000;

const NOTICE_WORK: usize = 400;
/// What a change takes while it waits to be sent.
const UNSENT_BYTES: u64 = 96;

pub(crate) struct Demands<Tag> {
    last_serial: u64,
    topics: HashMap<Name, Topic<Tag>>,
    topic_of: HashMap<FeedId, Name>,
    /// The topics that may have something to count or to send.
    due: BTreeSet<Name>,
    last_served: Option<Name>,
    /// The subjects without readers, in the order in which they stop being wanted.
    lingering: VecDeque<(Millis, Name, Arc<str>)>,
    /// The topics of the publishers that wait for room on each connection.
    blocked: HashMap<ConnectionId, BTreeSet<Name>>,
    /// The topics that have lost their last publisher, and are freed in slices.
    ended: Vec<Topic<Tag>>,
}

struct Topic<Tag> {
    counter: DemandCounter,
    wanted: Wanted<Tag>,
}

struct Wanted<Tag> {
    /// A subject that lingers has the time at which that ends.
    subjects: BTreeMap<Arc<str>, Option<Millis>>,
    publishers: BTreeMap<FeedId, Publisher<Tag>>,
}

struct Publisher<Tag> {
    conn: ConnectionId,
    tag: Tag,
    caller: Caller,
    /// How far it has been told what was wanted when it began. `None` once it has been told all.
    listed_to: Option<Bound<Arc<str>>>,
    /// The subjects up to there that have changed since, each with whether it is wanted.
    unsent: BTreeMap<Arc<str>, bool>,
    charge: Charge,
}

impl<Tag> Default for Demands<Tag> {
    fn default() -> Self {
        let (topics, topic_of, due, lingering, blocked, ended) = Default::default();
        Self { last_serial: 0, topics, topic_of, due, last_served: None, lingering, blocked, ended }
    }
}

fn check_rights(caller: &Caller, topic: &Name) -> Result<(), ApiError> {
    let refuse = || forbidden(format!("no rule lets you publish to {topic:?}"));
    caller.may_publish_some(topic, None).then_some(()).ok_or_else(refuse)
}

fn tell_relay(notice: DemandNotice, cx: &mut Context) {
    if let Some(relay) = cx.placement.relay() {
        cx.notify(relay, Notice::Demand(Box::new(notice)));
    }
}

impl<Tag: Copy> Demands<Tag> {
    pub(crate) fn open(
        &mut self,
        id: FeedId,
        (conn, tag): (ConnectionId, Tag),
        (caller, account): (&Caller, &Account),
        mut topic: Name,
        cx: &mut Context,
    ) -> Result<(), ApiError> {
        check_rights(caller, &topic)?;
        caller.scope(&mut topic);
        let entry = self.topics.entry(topic.clone()).or_insert_with(|| {
            self.last_serial += 1;
            let address =
                DemandAddress { topic: topic.clone(), shard: cx.shard, serial: self.last_serial };
            tell_relay(DemandNotice::Start(address.clone()), cx);
            let wanted = Wanted { subjects: BTreeMap::new(), publishers: BTreeMap::new() };
            Topic { counter: DemandCounter::start(address, account, cx), wanted }
        });
        let (caller, charge) = (caller.clone(), account.charge(Resource::Memory, 0));
        let publisher = Publisher {
            conn,
            tag,
            caller,
            listed_to: Some(Bound::Unbounded),
            unsent: BTreeMap::new(),
            charge,
        };
        entry.wanted.publishers.insert(id, publisher);
        self.topic_of.insert(id, topic.clone());
        self.due.insert(topic);
        Ok(())
    }

    pub(crate) fn close(&mut self, id: FeedId, cx: &mut Context) {
        let Some(name) = self.topic_of.remove(&id) else { return };
        let publishers =
            &mut self.topics.get_mut(&name).expect("a publisher has its topic").wanted.publishers;
        let conn = publishers.remove(&id).expect("a topic has its publishers").conn;
        // The connection's other publishers are blocked again when they next try.
        self.due.extend(self.blocked.remove(&conn).into_iter().flatten());
        if publishers.is_empty() {
            let topic = self.topics.remove(&name).expect("it was just found");
            topic.counter.stop(cx);
            tell_relay(DemandNotice::Stop(topic.counter.address().clone()), cx);
            self.ended.push(topic);
        }
    }

    /// A publisher whose rights change is told all over again what it may now know.
    pub(super) fn reauthorize(
        &mut self,
        id: FeedId,
        caller: &Caller,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(name) = self.topic_of.get(&id) else { return };
        let publisher =
            self.topics.get_mut(name).and_then(|topic| topic.wanted.publishers.get_mut(&id));
        let publisher = publisher.expect("a topic has its publishers");
        if let Err(error) = check_rights(caller, name) {
            out.notice(publisher.conn, publisher.tag, FeedNotice::Ended(error));
            return self.close(id, cx);
        }
        if !std::mem::replace(&mut publisher.caller, caller.clone()).publishes_as(caller, name) {
            out.notice(publisher.conn, publisher.tag, FeedNotice::Resync(Resync::RightsChanged));
            (publisher.listed_to, publisher.unsent) = (Some(Bound::Unbounded), BTreeMap::new());
            self.due.insert(name.clone());
        }
    }

    /// Handles a [`DemandNotice::Reader`] or a [`DemandNotice::Remote`].
    pub(super) fn on_report(&mut self, notice: DemandNotice, cx: &Context) {
        let (DemandNotice::Reader { to, .. } | DemandNotice::Remote { to, .. }) = &notice else {
            return;
        };
        let Some(topic) = self.topics.get_mut(&to.topic).filter(|it| it.counter.address() == to)
        else {
            return;
        };
        self.due.insert(to.topic.clone());
        cx.stats.charge(4 * LOOKUP_WORK);
        match notice {
            DemandNotice::Reader { feed, interest, is_open, .. } => {
                topic.counter.on_reader(feed, &interest, is_open)
            }
            DemandNotice::Remote { to, subjects, is_wanted } => {
                for subject in
                    subjects.into_iter().filter(|subject| topic.counter.count(subject, is_wanted))
                {
                    let lingering = topic.wanted.on_change(subject, is_wanted, cx);
                    self.lingering
                        .extend(lingering.map(|(at, subject)| (at, to.topic.clone(), subject)));
                }
            }
            DemandNotice::Start(_) | DemandNotice::Stop(_) => {}
        }
    }

    pub(crate) fn on_writable(&mut self, conn: ConnectionId) {
        self.due.extend(self.blocked.remove(&conn).into_iter().flatten());
    }

    /// Counts and sends for a slice. Returns when there is more to do.
    pub(crate) fn turn(
        &mut self,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Option<Millis> {
        if self.topics.is_empty()
            && self.ended.is_empty()
            && self.lingering.is_empty()
            && self.due.is_empty()
        {
            return None;
        }
        let (now, slice) = (cx.now.steady, cx.background_slice());
        while !slice.is_over(&cx.stats)
            && let Some((at, name, subject)) = self.lingering.pop_front_if(|(at, ..)| *at <= now)
        {
            cx.stats.charge(2 * LOOKUP_WORK);
            if self
                .topics
                .get_mut(&name)
                .is_some_and(|topic| topic.wanted.end_linger(&subject, at, &cx.stats))
            {
                self.due.insert(name);
            }
        }
        let slice = cx.background_slice();
        while !slice.is_over(&cx.stats)
            && let Some(name) = self.next_due()
        {
            if self.step(&name, cx, out) == Step::More {
                self.due.insert(name);
            }
        }
        while self
            .ended
            .pop_if(|topic| topic.free(cx.background_slice(), &cx.stats) == Step::Done)
            .is_some()
        {}
        match self.due.is_empty() && self.ended.is_empty() {
            true => self.lingering.front().map(|(at, ..)| *at),
            false => Some(now),
        }
    }

    /// The topics take turns.
    fn next_due(&mut self) -> Option<Name> {
        let after = self.last_served.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let name =
            self.due.range::<Name, _>((after, Bound::Unbounded)).chain(&self.due).next()?.clone();
        self.last_served = self.due.take(&name);
        Some(name)
    }

    fn step(&mut self, name: &Name, cx: &mut Context, out: &mut impl ClientSink<Tag>) -> Step {
        let Some(Topic { counter, wanted }) = self.topics.get_mut(name) else { return Step::Done };
        let mut step = counter.step(cx.background_slice(), &cx.stats, |subject, is_wanted| {
            let lingering = wanted.on_change(subject, is_wanted, cx);
            self.lingering.extend(lingering.map(|(at, subject)| (at, name.clone(), subject)));
        });
        let (slice, mut failed) = (Slice::of(2 * cx.background_work, &cx.stats), Vec::new());
        for (id, publisher) in &mut wanted.publishers {
            cx.stats.charge(LOOKUP_WORK / 4);
            if publisher.send(name, &wanted.subjects, slice, &cx.stats, out) == Step::Done {
                publisher.charge.set(0);
                continue;
            }
            publisher
                .charge
                .set((publisher.unsent.len() as u64 * UNSENT_BYTES).next_multiple_of(4096));
            if let Err(error) = publisher.charge.account().check(Resource::Memory, 0) {
                out.notice(publisher.conn, publisher.tag, FeedNotice::Ended(error));
                failed.push(*id);
            } else if out.has_room(publisher.conn) {
                step = Step::More;
            } else {
                self.blocked.entry(publisher.conn).or_default().insert(name.clone());
            }
        }
        failed.into_iter().for_each(|id| self.close(id, cx));
        step
    }
}

impl<Tag> Topic<Tag> {
    fn free(&mut self, slice: Slice, stats: &Stats) -> Step {
        while self.wanted.subjects.pop_first().is_some() {
            stats.charge(LOOKUP_WORK / 2);
            if slice.is_over(stats) {
                return Step::More;
            }
        }
        self.counter.free(slice, stats)
    }
}

impl<Tag> Wanted<Tag> {
    /// Handles a subject's first or last reader. Returns the subject, and a time, if it begins to linger.
    fn on_change(
        &mut self,
        subject: Arc<str>,
        is_wanted: bool,
        cx: &Context,
    ) -> Option<(Millis, Arc<str>)> {
        cx.stats.charge(2 * LOOKUP_WORK);
        let lingers_until = (!is_wanted).then(|| cx.now.steady.after(LINGER_MS));
        if self.subjects.insert(Arc::clone(&subject), lingers_until).is_none() {
            self.pass_on(&subject, true, &cx.stats);
        }
        Some((lingers_until?, subject))
    }

    /// Returns whether the subject has lingered until now.
    fn end_linger(&mut self, subject: &Arc<str>, at: Millis, stats: &Stats) -> bool {
        let has_lingered = self.subjects.get(subject) == Some(&Some(at));
        if has_lingered {
            self.subjects.remove(subject);
            self.pass_on(subject, false, stats);
        }
        has_lingered
    }

    fn pass_on(&mut self, subject: &Arc<str>, is_wanted: bool, stats: &Stats) {
        for publisher in self.publishers.values_mut() {
            stats.charge(LOOKUP_WORK);
            let is_listed = match &publisher.listed_to {
                Some(Bound::Excluded(last)) => subject <= last,
                other => other.is_none(),
            };
            if is_listed && publisher.unsent.remove(subject).is_none() {
                publisher.unsent.insert(Arc::clone(subject), is_wanted);
            }
        }
    }
}

impl<Tag: Copy> Publisher<Tag> {
    fn send(
        &mut self,
        topic: &Name,
        wanted: &BTreeMap<Arc<str>, Option<Millis>>,
        slice: Slice,
        stats: &Stats,
        out: &mut impl ClientSink<Tag>,
    ) -> Step {
        while self.listed_to.is_some() || !self.unsent.is_empty() {
            if slice.is_over(stats) || !out.has_room(self.conn) {
                return Step::More;
            }
            let next = self.unsent.pop_first().or_else(|| {
                let from = self.listed_to.take()?;
                let subject = wanted.range((from, Bound::Unbounded)).next()?.0;
                self.listed_to = Some(Bound::Excluded(Arc::clone(subject)));
                Some((Arc::clone(subject), true))
            });
            stats.charge(NOTICE_WORK);
            if let Some((subject, is_wanted)) =
                next.filter(|(subject, _)| self.may_know(topic, subject, stats))
            {
                out.notice(
                    self.conn,
                    self.tag,
                    FeedNotice::Demand { topic: topic.clone(), subject, is_wanted },
                );
            }
        }
        Step::Done
    }

    /// A publisher is told only of subjects that it may publish.
    fn may_know(&self, topic: &Name, subject: &str, stats: &Stats) -> bool {
        self.caller.name().is_none() || {
            stats.charge(NOTICE_WORK);
            self.caller.may_publish_some(topic, Pattern::parse("subject", subject).ok().as_ref())
        }
    }
}
