//! Reads one topic, with a reader for each queue, or with POP for each broker.
//!
//! A reader requests more only when its last batch is stored. A tail that is not advanced therefore
//! holds one response for each reader, and delays no other tail.
//!
//! While a broker of the route is away, the others are read, and the tail reports a partition as
//! unreachable. It does so too while it catches up on a broker that it did not know of.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all, try_join_all};
use millrace_core::{Name, TailFrom};
use tokio::sync::Notify;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::batch::{Batch, SubmittedBatch, TailContext};
use super::client::Client;
use super::error::Result;
use super::seek::{QueueClient, Start};
use super::task::{self, Task};
use super::topic::{Queue, ROUTE_TTL};
use super::{Consume, pop, pull};
use crate::{BackendError, Fetched, Report, TailId};

/// No further batch is added to a report once it holds this much.
const REPORT_BYTES: usize = 768 << 10;

/// The brokers of a new topic join its route within this time. One that joins later was away.
const CREATION_TIME: Duration = Duration::from_secs(2);

/// The handle to a running tail. Dropping it cancels the tail and its readers.
pub(super) struct Tail {
    advanced: Rc<Notify>,
    _task: Task,
}

impl Tail {
    pub(super) fn start(
        client: Rc<Client>,
        id: TailId,
        topic: &Name,
        from: TailFrom,
        consume: Consume,
    ) -> Self {
        let advanced = Rc::new(Notify::new());
        let name = client.name_of(topic);
        let mut sender = ReportSender {
            client: client.clone(),
            id,
            advanced: advanced.clone(),
            last_reported: (0, false),
        };
        let run = async move {
            // A topic that RocketMQ has no name for does not exist, and never will.
            let Ok((name, is_lite)) = name else {
                let (is_caught_up, starts_at_oldest) = (true, true);
                return sender
                    .report(Fetched { is_caught_up, starts_at_oldest, ..Fetched::default() })
                    .await;
            };
            let (tail, batches) = mpsc::unbounded_channel();
            let cx = TailContext { topic: client.topics.get(name), is_lite, client, tail };
            let mut readers = Readers {
                cx,
                from,
                consume,
                queues: HashSet::new(),
                tasks: HashMap::new(),
                unlocated: HashSet::new(),
                first_spawned_at: None,
            };
            let (first, progress) = readers.start().await;
            join(readers.watch_route(), sender.serve(first, progress, batches)).await;
        };
        Self { advanced, _task: task::spawn(run) }
    }

    pub(super) fn advance(&self) {
        self.advanced.notify_one();
    }
}

/// How far each reader has to go.
#[derive(Default)]
struct Progress {
    lags: BTreeMap<u32, u64>,
    /// The readers that have not yet fetched all that existed when the tail started.
    behind: HashSet<u32>,
    /// The readers that cannot reach their broker.
    unreachable: HashSet<u32>,
    /// The readers whose broker was away, and that have not caught up since.
    overdue: HashSet<u32>,
}

struct Readers {
    cx: TailContext,
    from: TailFrom,
    consume: Consume,
    /// The queues that have a reader.
    queues: HashSet<Queue>,
    tasks: HashMap<u32, Task>,
    /// The queues without a reader, because their broker does not respond.
    unlocated: HashSet<Queue>,
    first_spawned_at: Option<Instant>,
}

impl Readers {
    /// Starts readers for the queues that the topic has now, and returns the first report.
    async fn start(&mut self) -> (Fetched, Progress) {
        let TailContext { client, topic, .. } = &self.cx;
        let locate = async || {
            let _permit = client.lookups.acquire().await;
            topic.load_saved_route(client).await?;
            topic.find(client).await?;
            let (starts, failures) = self.locate_new().await;
            match failures.iter().find(|it| starts.is_empty() || !topic.is_missing(&it.0.broker)) {
                Some((_, error)) => Err(error.clone()),
                None => Ok((starts, failures)),
            }
        };
        let (starts, failures) = client.retry(&topic.name, locate).await;

        let (mut first, mut progress) = (Fetched::default(), Progress::default());
        self.unlocated.extend(failures.into_iter().map(|(queue, _)| queue));
        progress.overdue.extend(self.unlocated.iter().map(|queue| self.reader_of(queue)));
        progress.behind.clone_from(&progress.overdue);
        first.is_unreachable = !progress.overdue.is_empty();
        for Start { queue, position, end, lost, .. } in &starts {
            let next = &position.next;
            first.lost += lost;
            if self.consume == Consume::Pull {
                position.add_to(queue.partition(), &mut first);
            }
            if next < end {
                progress.behind.insert(self.reader_of(queue));
                *progress.lags.entry(self.reader_of(queue)).or_default() += end - next;
            }
        }
        (first.lag, first.is_caught_up) =
            (progress.lags.values().sum(), progress.behind.is_empty());
        first.starts_at_oldest = starts.iter().all(|it| it.position.next <= it.first);
        self.spawn_readers(starts);
        if let TailFrom::Time(_) = self.from {
            self.from = TailFrom::Records(Vec::new(), Vec::new());
        }
        (first, progress)
    }

    /// Refreshes the route, and starts a reader for each queue that appears.
    async fn watch_route(&mut self) {
        let TailContext { client, topic, .. } = self.cx.clone();
        let retry_interval = client.options.retry_interval.min(ROUTE_TTL);
        loop {
            let changed = topic.changed.notified();
            topic.save_route(&client);
            let (starts, failures) = self.locate_new().await;
            let is_complete = failures.is_empty();
            self.announce(&starts, failures.into_iter().map(|(queue, _)| queue).collect());
            self.spawn_readers(starts);
            let is_complete = is_complete && !self.queues.is_empty();
            let delay = if is_complete { ROUTE_TTL } else { retry_interval };
            if task::until(Instant::now() + delay, changed).await.is_none() {
                let _permit = client.lookups.acquire().await;
                // After an error, the known route stays in use until the next attempt.
                _ = topic.refresh(&client).await;
            }
        }
    }

    /// Locates the queues that have no reader, all or none on each broker. Also returns those for
    /// which that failed.
    async fn locate_new(&self) -> (Vec<Start>, Vec<(Queue, BackendError)>) {
        let mut new = self.cx.topic.readable();
        new.retain(|queue| !self.queues.contains(queue));
        let by_broker = Vec::from_iter(new.chunk_by(|a, b| a.broker == b.broker));
        let locate_all =
            |queues: &&[Queue]| try_join_all(queues.iter().map(|it| self.locate(it.clone())));
        let results = join_all(by_broker.iter().map(locate_all)).await;
        let (mut starts, mut failures) = (Vec::new(), Vec::new());
        for (queues, result) in by_broker.into_iter().zip(results) {
            match result {
                Ok(located) => starts.extend(located),
                Err(error) => failures.extend(queues.iter().map(|it| (it.clone(), error.clone()))),
            }
        }
        (starts, failures)
    }

    /// Notifies the tail of the queues that have been located since it started, and of those that
    /// cannot be.
    fn announce(&mut self, starts: &[Start], mut unlocated: HashSet<Queue>) {
        let is_established = self.first_spawned_at.is_some_and(|at| at.elapsed() >= CREATION_TIME);
        unlocated.retain(|queue| is_established || self.unlocated.contains(queue));
        let mut batches = BTreeMap::<u32, Batch>::new();
        // Each of these has now been located, or has left the route.
        for queue in self.unlocated.difference(&unlocated) {
            batches.entry(self.reader_of(queue)).or_default();
        }
        for queue in unlocated.difference(&self.unlocated) {
            batches.entry(self.reader_of(queue)).or_default().is_overdue = true;
        }
        for Start { queue, position, end, lost, .. } in starts {
            let is_new_broker = !self.queues.iter().any(|it| it.broker == queue.broker);
            let was_away = self.unlocated.contains(queue) || (is_established && is_new_broker);
            if was_away || *lost > 0 {
                let batch = batches.entry(self.reader_of(queue)).or_default();
                batch.is_overdue |= position.next < *end;
                batch.fetched.lag += end.saturating_sub(position.next);
                batch.fetched.lost += lost;
                if self.consume == Consume::Pull {
                    position.add_to(queue.partition(), &mut batch.fetched);
                }
            }
        }
        for (reader, mut batch) in batches {
            batch.fetched.is_caught_up = !batch.is_overdue;
            self.cx.notify(reader, batch);
        }
        self.unlocated = unlocated;
    }

    async fn locate(&self, queue: Queue) -> Result<Start> {
        let start = QueueClient::new(&self.cx, &queue).await?.locate(&self.from).await?;
        match self.consume {
            Consume::Pull => Ok(start),
            Consume::Pop => pop::init_group_offset(&self.cx, start).await,
        }
    }

    fn reader_of(&self, queue: &Queue) -> u32 {
        match self.consume {
            Consume::Pull => queue.partition(),
            Consume::Pop => queue.partition() - queue.id,
        }
    }

    fn spawn_readers(&mut self, starts: Vec<Start>) {
        self.queues.extend(starts.iter().map(|start| start.queue.clone()));
        for start in &starts {
            self.first_spawned_at.get_or_insert_with(Instant::now);
            let (reader, cx) = (self.reader_of(&start.queue), self.cx.clone());
            self.tasks.entry(reader).or_insert_with(|| match self.consume {
                Consume::Pull => task::spawn(pull::read(cx, reader, start.clone())),
                Consume::Pop => {
                    let broker = start.queue.broker.clone();
                    let own = starts.iter().filter(|it| it.queue.broker == broker);
                    let catch_up_offsets = own.filter(|it| it.position.next < it.end);
                    let catch_up_offsets =
                        catch_up_offsets.map(|it| (it.queue.id, it.end)).collect();
                    task::spawn(pop::read(cx, reader, broker, catch_up_offsets))
                }
            });
        }
    }
}

/// Merges the readers' batches into reports, and sends one at a time.
struct ReportSender {
    client: Rc<Client>,
    id: TailId,
    advanced: Rc<Notify>,
    /// The `lag` and `is_unreachable` of the last report.
    last_reported: (u64, bool),
}

impl ReportSender {
    async fn serve(
        &mut self,
        first: Fetched,
        mut progress: Progress,
        mut batches: UnboundedReceiver<SubmittedBatch>,
    ) {
        self.report(first).await;
        while let Some(first_batch) = batches.recv().await {
            let (mut fetched, mut bytes, mut confirmations) = (Fetched::default(), 0, Vec::new());
            let mut next = Some(first_batch);
            while let Some(SubmittedBatch { reader, batch, stored }) = next {
                let part = batch.fetched;
                fetched.events.extend(part.events);
                fetched.next.extend(part.next);
                fetched.checks.extend(part.checks);
                fetched.unreadable += part.unreadable;
                fetched.lost += part.lost;
                if part.is_unreachable {
                    progress.unreachable.insert(reader);
                } else {
                    progress.unreachable.remove(&reader);
                    progress.lags.insert(reader, part.lag);
                }
                if batch.is_overdue {
                    progress.overdue.insert(reader);
                } else if part.is_caught_up {
                    progress.overdue.remove(&reader);
                }
                if part.is_caught_up && progress.behind.remove(&reader) {
                    fetched.is_caught_up = progress.behind.is_empty();
                }
                confirmations.push(stored);
                bytes += batch.bytes;
                next = (bytes < REPORT_BYTES).then(|| batches.try_recv().ok()).flatten();
            }
            fetched.lag = progress.lags.values().fold(0, |sum, lag| sum.saturating_add(*lag));
            fetched.is_unreachable =
                !progress.unreachable.is_empty() || !progress.overdue.is_empty();
            self.report(fetched).await;
            for stored in confirmations {
                _ = stored.send(());
            }
        }
    }

    /// Sends a report and waits until the caller has stored it. A report without news is not sent.
    async fn report(&mut self, fetched: Fetched) {
        let Fetched { events, next, is_caught_up, unreadable, lost, .. } = &fetched;
        let state = (fetched.lag, fetched.is_unreachable);
        let has_changed =
            std::mem::replace(&mut self.last_reported, state) != state || *is_caught_up;
        if has_changed || !events.is_empty() || !next.is_empty() || *unreadable > 0 || *lost > 0 {
            (self.client.report)(Report::Fetched(self.id, fetched));
            self.advanced.notified().await;
        }
    }
}
