//! Carries the demand for topics between instances.
//!
//! The server side of a link counts its instance's readers as a client router would, and sends the changes.
//! The client side remembers what each link has reported, and takes that back when the link breaks.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::wire::{LinkRequest, LinkResponse, PeerRequest};
use super::{LinkId, Outbox, Output};
use crate::demand::DemandCounter;
use crate::message::{DemandAddress, DemandNotice, Notice};
use crate::{Account, Name, Slice};

/// The most subjects in one message.
const CHUNK_LEN: usize = 256;

/// What the other instances' readers want, for the publishers here.
#[derive(Default)]
pub(super) struct RemoteDemand {
    last_serial: u64,
    /// The links whose server sides know these messages.
    links: HashSet<LinkId>,
    topics: HashMap<Name, RemoteTopic>,
}

struct RemoteTopic {
    /// It tells the responses to the present request from those to an earlier one.
    serial: u64,
    counters: Vec<DemandAddress>,
    wanted: HashMap<LinkId, HashSet<Arc<str>>>,
}

fn request(link: LinkId, topic: &Name, serial: Option<u64>, outbox: &mut Outbox) {
    let request = LinkRequest::Demand { topic: topic.clone(), serial };
    outbox.outputs.push(Output::PeerRequest(link, PeerRequest(request)));
}

fn pass_on<'a>(
    counters: &[DemandAddress],
    subjects: impl IntoIterator<Item = &'a Arc<str>>,
    is_wanted: bool,
    outbox: &mut Outbox,
) {
    for chunk in Vec::from_iter(subjects.into_iter().cloned()).chunks(CHUNK_LEN) {
        for to in counters {
            let notice =
                DemandNotice::Remote { to: to.clone(), subjects: chunk.to_vec(), is_wanted };
            outbox.cx.notify(to.shard, Notice::Demand(Box::new(notice)));
        }
    }
}

impl RemoteDemand {
    pub(super) fn add_link(&mut self, link: LinkId, outbox: &mut Outbox) {
        if self.links.insert(link) {
            self.topics
                .iter()
                .for_each(|(name, topic)| request(link, name, Some(topic.serial), outbox));
        }
    }

    pub(super) fn link_down(&mut self, link: LinkId, outbox: &mut Outbox) {
        self.links.remove(&link);
        for topic in self.topics.values_mut() {
            pass_on(
                &topic.counters,
                &topic.wanted.remove(&link).unwrap_or_default(),
                false,
                outbox,
            );
        }
    }

    pub(super) fn start(&mut self, address: DemandAddress, outbox: &mut Outbox) {
        let topic = self.topics.entry(address.topic.clone()).or_insert_with(|| {
            self.last_serial += 1;
            self.links
                .iter()
                .for_each(|link| request(*link, &address.topic, Some(self.last_serial), outbox));
            RemoteTopic {
                serial: self.last_serial,
                counters: Vec::new(),
                wanted: HashMap::default(),
            }
        });
        pass_on(std::slice::from_ref(&address), topic.wanted.values().flatten(), true, outbox);
        topic.counters.push(address);
    }

    pub(super) fn stop(&mut self, address: &DemandAddress, outbox: &mut Outbox) {
        let Some(topic) = self.topics.get_mut(&address.topic) else { return };
        topic.counters.retain(|other| other != address);
        if topic.counters.is_empty() {
            self.topics.remove(&address.topic);
            self.links.iter().for_each(|link| request(*link, &address.topic, None, outbox));
        }
    }

    pub(super) fn on_wanted(
        &mut self,
        link: LinkId,
        (name, serial): (&Name, u64),
        subjects: Vec<String>,
        is_wanted: bool,
        outbox: &mut Outbox,
    ) {
        let Some(topic) = self.topics.get_mut(name).filter(|topic| topic.serial == serial) else {
            return;
        };
        let (wanted, mut subjects) = (
            topic.wanted.entry(link).or_default(),
            Vec::from_iter(subjects.into_iter().map(Arc::from)),
        );
        subjects.retain(|subject| {
            if is_wanted { wanted.insert(Arc::clone(subject)) } else { wanted.remove(subject) }
        });
        pass_on(&topic.counters, &subjects, is_wanted, outbox);
    }
}

/// What the readers here want, for the publishers on other instances.
#[derive(Default)]
pub(super) struct LocalDemand {
    last_serial: u64,
    /// Each topic's counter, and the links that have asked for it, with their serial numbers.
    topics: HashMap<Name, (DemandCounter, HashMap<LinkId, u64>)>,
}

fn respond(
    link: LinkId,
    (topic, serial): (&Name, u64),
    subjects: &[Arc<str>],
    is_wanted: bool,
    outbox: &mut Outbox,
) {
    for chunk in subjects.chunks(CHUNK_LEN) {
        let subjects = chunk.iter().map(|subject| subject.to_string()).collect();
        outbox.respond(
            link,
            LinkResponse::Wanted { topic: topic.clone(), serial, subjects, is_wanted },
        );
    }
}

impl LocalDemand {
    pub(super) fn start(
        &mut self,
        link: LinkId,
        (topic, serial): (Name, u64),
        account: &Account,
        outbox: &mut Outbox,
    ) {
        let (counter, links) = self.topics.entry(topic.clone()).or_insert_with(|| {
            self.last_serial += 1;
            let address = DemandAddress {
                topic: topic.clone(),
                shard: outbox.cx.shard,
                serial: self.last_serial,
            };
            (DemandCounter::start(address, account, &mut outbox.cx), HashMap::default())
        });
        links.insert(link, serial);
        respond(link, (&topic, serial), &Vec::from_iter(counter.subjects().cloned()), true, outbox);
    }

    /// Ends a link's request for one topic, or for all.
    pub(super) fn stop(&mut self, link: LinkId, topic: Option<&Name>, outbox: &mut Outbox) {
        self.topics.retain(|name, (counter, links)| {
            if topic.is_none_or(|topic| topic == name)
                && links.remove(&link).is_some()
                && links.is_empty()
            {
                counter.stop(&mut outbox.cx);
            }
            !links.is_empty()
        });
    }

    /// The relay has no clients to keep waiting, so it counts a whole list at once.
    pub(super) fn on_reader(&mut self, notice: DemandNotice, outbox: &mut Outbox) {
        let DemandNotice::Reader { to, feed, interest, is_open } = notice else { return };
        let Some((counter, links)) =
            self.topics.get_mut(&to.topic).filter(|(it, _)| *it.address() == to)
        else {
            return;
        };
        counter.on_reader(feed, &interest, is_open);
        let (stats, mut changes) = (&outbox.cx.stats, [Vec::new(), Vec::new()]);
        let _ = counter.step(Slice::of(usize::MAX / 2, stats), stats, |subject, is_wanted| {
            changes[usize::from(is_wanted)].push(subject)
        });
        for (link, serial) in &*links {
            for is_wanted in [true, false] {
                respond(
                    *link,
                    (&to.topic, *serial),
                    &changes[usize::from(is_wanted)],
                    is_wanted,
                    outbox,
                );
            }
        }
    }
}
