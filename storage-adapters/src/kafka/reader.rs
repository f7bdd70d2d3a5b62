//! The thread that serves every tail, and requests the metadata that they need.
//!
//! A consumer can read a partition at only one offset. So all shared tails use one fetcher, and
//! each other tail has its own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use millrace_core::{Name, TailFrom};

use super::client::{self, Fetcher, TICK};
use super::metadata::{MetadataRequest, QueryBatch, TopicInfo};
use super::partition::Source;
use super::tail::Tail;
use super::{Error, Shared};
use crate::{Fetched, Report, TailId, record};

/// How often all tails look for new topics and partitions, and measure their lag.
const METADATA_INTERVAL: Duration = Duration::from_secs(1);
/// How often all tails are polled for a report, even if no record has arrived.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) enum Message {
    Tail {
        id: TailId,
        topic: Name,
        from: TailFrom,
        is_shared: bool,
    },
    Advance(TailId),
    Untail(TailId),
    RefreshPolicy(TailId),
    /// One of a tail's partitions has records in its queue.
    Readable(TailId),
    /// The writer has found or created this topic.
    Exists(Name),
    /// The response to a [`MetadataRequest::Locate`].
    Metadata {
        infos: Vec<(TailId, TopicInfo)>,
        cluster_generation: u64,
    },
    Stop,
}

struct Entry {
    tail: Tail,
    topic: Name,
    is_shared: bool,
    /// The tail's last report is not yet stored.
    is_storing: bool,
}

struct Reader {
    shared: Arc<Shared>,
    sender: Sender<Message>,
    metadata: Sender<MetadataRequest>,
    records: record::Reader,
    tails: HashMap<TailId, Entry>,
    /// The fetcher of the shared tails, created for the first of them.
    fetcher: Option<Arc<Fetcher>>,
    /// The requests for tails whose fetcher could not be created. They are retried.
    postponed: Vec<Message>,
    /// The tails to include in the next metadata request.
    needs_metadata: HashSet<TailId>,
    is_request_in_flight: bool,
    refreshed_all_at: Instant,
    polled_all_at: Instant,
    cluster_generation: u64,
}

pub(super) fn start(
    shared: &Arc<Shared>,
    inbox: Receiver<Message>,
    sender: Sender<Message>,
    metadata: Sender<MetadataRequest>,
) -> Result<(), Error> {
    let shared = shared.clone();
    Ok(client::spawn("kafka-reader", move || {
        let mut reader = Reader {
            records: record::Reader::new("kafka", shared.options.event_bytes_max),
            shared,
            sender,
            metadata,
            tails: HashMap::default(),
            fetcher: None,
            postponed: Vec::new(),
            needs_metadata: HashSet::default(),
            is_request_in_flight: false,
            refreshed_all_at: Instant::now(),
            polled_all_at: Instant::now(),
            cluster_generation: 0,
        };
        loop {
            match inbox.recv_timeout(TICK) {
                Ok(Message::Stop) => return,
                Ok(message) => reader.handle(message),
                Err(_) => {}
            }
            reader.run_timers();
        }
    })?)
}

impl Reader {
    fn handle(&mut self, message: Message) {
        match message {
            Message::Tail { id, topic, from, is_shared } => {
                self.start_tail(id, topic, from, is_shared)
            }
            Message::Advance(id) => {
                self.tails.entry(id).and_modify(|entry| entry.is_storing = false);
                self.poll_tail(id);
            }
            Message::Untail(id) => {
                self.tails.remove(&id);
                self.postponed
                    .retain(|it| !matches!(it, Message::Tail { id: it, .. } if *it == id));
            }
            Message::RefreshPolicy(id) => {
                self.tails.entry(id).and_modify(|entry| entry.tail.refresh_policy());
            }
            Message::Readable(id) => self.poll_tail(id),
            Message::Exists(topic) => {
                let tails = self.tails.iter().filter(|(_, entry)| entry.topic == topic);
                self.needs_metadata.extend(tails.map(|(id, _)| id));
            }
            Message::Metadata { infos, cluster_generation } => {
                self.on_metadata(infos, cluster_generation)
            }
            Message::Stop => {}
        }
    }

    fn start_tail(&mut self, id: TailId, topic: Name, from: TailFrom, is_shared: bool) {
        let Ok(name) = self.shared.names.to_backend(&topic) else {
            // No such topic can exist.
            let fetched = Fetched { is_caught_up: true, ..Fetched::default() };
            return (self.shared.report)(Report::Fetched(id, fetched));
        };
        let fetcher = match self.fetcher.clone().filter(|_| is_shared) {
            Some(fetcher) => Ok(fetcher),
            None => client::new_fetcher(&self.shared),
        };
        let Ok(fetcher) = fetcher.inspect_err(|error| tracing::warn!("{error}")) else {
            return self.postponed.push(Message::Tail { id, topic, from, is_shared });
        };
        if is_shared {
            self.fetcher = Some(fetcher.clone());
        }
        let sender = self.sender.clone();
        let on_readable = Arc::new(move || drop(sender.send(Message::Readable(id))));
        let tail =
            Tail::new(Source { topic: name.into(), fetcher, on_readable, policy: None }, from);
        self.tails.insert(id, Entry { tail, topic, is_shared, is_storing: false });
        self.needs_metadata.insert(id);
    }

    fn poll_tail(&mut self, id: TailId) {
        let Some(entry) = self.tails.get_mut(&id).filter(|entry| !entry.is_storing) else { return };
        let (fetched, has_stopped) =
            entry.tail.poll_report(&mut self.records, &self.shared.recent_writes);
        self.needs_metadata.extend(has_stopped.then_some(id));
        if let Some(fetched) = fetched {
            entry.is_storing = true;
            (self.shared.report)(Report::Fetched(id, fetched));
        }
    }

    fn on_metadata(&mut self, infos: Vec<(TailId, TopicInfo)>, cluster_generation: u64) {
        self.is_request_in_flight = false;
        if std::mem::replace(&mut self.cluster_generation, cluster_generation) != cluster_generation
        {
            self.tails.values_mut().for_each(|entry| entry.tail.start_over());
            self.needs_metadata.extend(self.tails.keys());
            return;
        }
        for (id, info) in infos {
            self.tails.entry(id).and_modify(|entry| entry.tail.on_metadata(&info));
            self.poll_tail(id);
        }
    }

    /// Polls the tails and sends the next metadata request, when each is due.
    fn run_timers(&mut self) {
        // A tail that gets no metadata must report that, and one that waited for a confirmed write
        // may continue.
        if self.polled_all_at.elapsed() >= POLL_INTERVAL {
            self.polled_all_at = Instant::now();
            Vec::from_iter(self.tails.keys().copied())
                .into_iter()
                .for_each(|id| self.poll_tail(id));
        }
        if self.is_request_in_flight {
            return;
        }
        if self.refreshed_all_at.elapsed() >= METADATA_INTERVAL {
            self.refreshed_all_at = Instant::now();
            std::mem::take(&mut self.postponed).into_iter().for_each(|tail| self.handle(tail));
            self.needs_metadata.extend(self.tails.keys());
        }
        if self.needs_metadata.is_empty() {
            return;
        }
        let mut batches: HashMap<Option<TailId>, QueryBatch> = HashMap::default();
        for id in self.needs_metadata.drain() {
            let Some(Entry { tail, is_shared, .. }) = self.tails.get_mut(&id) else { continue };
            let new = || QueryBatch { fetcher: tail.fetcher().clone(), queries: Vec::new() };
            let batch = batches.entry((!*is_shared).then_some(id)).or_insert_with(new);
            batch.queries.push(tail.query(id));
        }
        let request = MetadataRequest::Locate(batches.into_values().collect(), self.sender.clone());
        self.is_request_in_flight = self.metadata.send(request).is_ok();
    }
}
