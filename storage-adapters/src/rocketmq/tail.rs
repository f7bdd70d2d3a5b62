//! Reads one topic, with a reader for each queue, or with POP for each broker.
//!
//! A reader requests more only when its last batch is stored. A tail that is not advanced therefore
//! holds one response for each reader, and delays no other tail.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::time::Instant;

use futures_util::future::{join, try_join_all};
use millrace_core::{Name, TailFrom};
use tokio::sync::Notify;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::batch::{SubmittedBatch, TailContext};
use super::client::Client;
use super::error::Result;
use super::seek::{QueueClient, Start};
use super::task::{self, Task};
use super::topic::{Queue, ROUTE_TTL};
use super::{Consume, pop, pull};
use crate::{Fetched, Report, TailId};

/// No further batch is added to a report once it holds this much.
const REPORT_BYTES: usize = 768 << 10;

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
            let mut readers =
                Readers { cx, from, consume, queues: HashSet::new(), tasks: HashMap::new() };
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
}

struct Readers {
    cx: TailContext,
    from: TailFrom,
    consume: Consume,
    /// The queues that have a reader.
    queues: HashSet<Queue>,
    tasks: HashMap<u32, Task>,
}

impl Readers {
    /// Starts readers for the queues that the topic has now, and returns the first report.
    async fn start(&mut self) -> (Fetched, Progress) {
        let TailContext { client, topic, .. } = &self.cx;
        let locate = async || {
            let _permit = client.lookups.acquire().await;
            topic.find(client).await?;
            try_join_all(topic.readable().into_iter().map(|queue| self.locate(queue))).await
        };
        let starts = client.retry(&topic.name, locate).await;

        let (mut first, mut progress) = (Fetched::default(), Progress::default());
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
            let new = topic.readable().into_iter().filter(|queue| !self.queues.contains(queue));
            let located = try_join_all(new.map(|queue| self.locate(queue))).await;
            let is_complete = located.map(|starts| self.spawn_readers(starts)).is_ok();
            let is_complete = is_complete && !self.queues.is_empty();
            let delay = if is_complete { ROUTE_TTL } else { retry_interval };
            if task::until(Instant::now() + delay, changed).await.is_none() {
                let _permit = client.lookups.acquire().await;
                // After an error, the known route stays in use until the next attempt.
                _ = topic.refresh(&client).await;
            }
        }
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
                if part.is_caught_up && progress.behind.remove(&reader) {
                    fetched.is_caught_up = progress.behind.is_empty();
                }
                confirmations.push(stored);
                bytes += batch.bytes;
                next = (bytes < REPORT_BYTES).then(|| batches.try_recv().ok()).flatten();
            }
            fetched.lag = progress.lags.values().fold(0, |sum, lag| sum.saturating_add(*lag));
            fetched.is_unreachable = !progress.unreachable.is_empty();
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
