//! The reading of one topic: a reader for each queue, or with POP for each broker.
//!
//! A reader asks for more only when its last parcel is stored. A tail that is not advanced therefore
//! holds one response for each reader, and holds up no other tail.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::time::Instant;

use futures_util::future::{join, try_join_all};
use millrace_core::{Name, TailFrom};
use tokio::sync::Notify;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::client::Client;
use super::parcel::{Courier, Delivery};
use super::seek::{Seeker, Start};
use super::task::{self, Task};
use super::topic::{Queue, ROUTE_LIFE};
use super::{Consume, pop, pull};
use crate::{Fault, Fetched, Report, TailId};

/// A report takes no further parcel once it holds this much.
const REPORT_BYTES: usize = 768 << 10;

/// Dropping it ends the tail and its readers.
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
        let mut outlet =
            Outlet { client: client.clone(), id, advanced: advanced.clone(), said: (0, false) };
        let run = async move {
            // A topic that RocketMQ has no name for does not exist, and never will.
            let Ok((name, is_lite)) = name else {
                let (is_caught_up, starts_at_oldest) = (true, true);
                return outlet
                    .report(Fetched { is_caught_up, starts_at_oldest, ..Fetched::default() })
                    .await;
            };
            let (tail, deliveries) = mpsc::unbounded_channel();
            let courier = Courier { topic: client.topics.get(name), is_lite, client, tail };
            let mut readers =
                Readers { courier, from, consume, queues: HashSet::new(), tasks: HashMap::new() };
            let (first, progress) = readers.begin().await;
            join(readers.watch(), outlet.serve(first, progress, deliveries)).await;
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
    /// Those that have not yet had all that was there when the tail began.
    behind: HashSet<u32>,
    /// Those that cannot reach their broker.
    cut_off: HashSet<u32>,
}

struct Readers {
    courier: Courier,
    from: TailFrom,
    consume: Consume,
    /// Those that have a reader.
    queues: HashSet<Queue>,
    tasks: HashMap<u32, Task>,
}

impl Readers {
    /// Starts on the queues that the topic has now. Returns what the first report says.
    async fn begin(&mut self) -> (Fetched, Progress) {
        let Courier { client, topic, .. } = &self.courier;
        let locate = async || {
            let _turn = client.lookups.acquire().await;
            topic.find(client).await?;
            try_join_all(topic.readable().into_iter().map(|queue| self.locate(queue))).await
        };
        let starts = client.insist(&topic.name, locate).await;

        let (mut first, mut progress) = (Fetched::default(), Progress::default());
        for Start { queue, position, end, gone, .. } in &starts {
            let next = &position.next;
            first.gone += gone;
            if self.consume == Consume::Pull {
                position.note(queue.partition(), &mut first);
            }
            if next < end {
                progress.behind.insert(self.reader_of(queue));
                *progress.lags.entry(self.reader_of(queue)).or_default() += end - next;
            }
        }
        (first.lag, first.is_caught_up) =
            (progress.lags.values().sum(), progress.behind.is_empty());
        first.starts_at_oldest = starts.iter().all(|it| it.position.next <= it.first);
        self.launch(starts);
        if let TailFrom::Time(_) = self.from {
            self.from = TailFrom::Records(Vec::new(), Vec::new());
        }
        (first, progress)
    }

    /// Starts on each queue that appears.
    async fn watch(&mut self) {
        let Courier { client, topic, .. } = self.courier.clone();
        let retry_interval = client.common.retry_interval.min(ROUTE_LIFE);
        loop {
            let changed = topic.changed.notified();
            let new = topic.readable().into_iter().filter(|queue| !self.queues.contains(queue));
            let located = try_join_all(new.map(|queue| self.locate(queue))).await;
            let is_settled = located.map(|starts| self.launch(starts)).is_ok();
            let is_settled = is_settled && !self.queues.is_empty();
            let pause = if is_settled { ROUTE_LIFE } else { retry_interval };
            if task::until(Instant::now() + pause, changed).await.is_none() {
                let _turn = client.lookups.acquire().await;
                // The known route serves until the next attempt.
                _ = topic.refresh(&client).await;
            }
        }
    }

    async fn locate(&self, queue: Queue) -> Result<Start, Fault> {
        let start = Seeker::new(&self.courier, &queue).await?.locate(&self.from).await?;
        match self.consume {
            Consume::Pull => Ok(start),
            Consume::Pop => pop::seat_group(&self.courier, start).await,
        }
    }

    fn reader_of(&self, queue: &Queue) -> u32 {
        match self.consume {
            Consume::Pull => queue.partition(),
            Consume::Pop => queue.partition() - queue.id,
        }
    }

    fn launch(&mut self, starts: Vec<Start>) {
        self.queues.extend(starts.iter().map(|start| start.queue.clone()));
        for start in &starts {
            let (reader, courier) = (self.reader_of(&start.queue), self.courier.clone());
            self.tasks.entry(reader).or_insert_with(|| match self.consume {
                Consume::Pull => task::spawn(pull::read(courier, reader, start.clone())),
                Consume::Pop => {
                    let broker = start.queue.broker.clone();
                    let own = starts.iter().filter(|it| it.queue.broker == broker);
                    let goals = own.filter(|it| it.position.next < it.end);
                    let goals = goals.map(|it| (it.queue.id, it.end)).collect();
                    task::spawn(pop::read(courier, reader, broker, goals))
                }
            });
        }
    }
}

/// The caller's end of a tail.
struct Outlet {
    client: Rc<Client>,
    id: TailId,
    advanced: Rc<Notify>,
    /// The `lag` and `is_cut_off` of the last report.
    said: (u64, bool),
}

impl Outlet {
    async fn serve(
        &mut self,
        first: Fetched,
        mut progress: Progress,
        mut deliveries: UnboundedReceiver<Delivery>,
    ) {
        self.report(first).await;
        while let Some(delivery) = deliveries.recv().await {
            let (mut fetched, mut bytes, mut waiting) = (Fetched::default(), 0, Vec::new());
            let mut next = Some(delivery);
            while let Some(Delivery { reader, parcel, stored }) = next {
                let part = parcel.fetched;
                fetched.events.extend(part.events);
                fetched.next.extend(part.next);
                fetched.checks.extend(part.checks);
                fetched.unreadable += part.unreadable;
                fetched.gone += part.gone;
                if part.is_cut_off {
                    progress.cut_off.insert(reader);
                } else {
                    progress.cut_off.remove(&reader);
                    progress.lags.insert(reader, part.lag);
                }
                if part.is_caught_up && progress.behind.remove(&reader) {
                    fetched.is_caught_up = progress.behind.is_empty();
                }
                waiting.push(stored);
                bytes += parcel.bytes;
                next = (bytes < REPORT_BYTES).then(|| deliveries.try_recv().ok()).flatten();
            }
            fetched.lag = progress.lags.values().fold(0, |sum, lag| sum.saturating_add(*lag));
            fetched.is_cut_off = !progress.cut_off.is_empty();
            self.report(fetched).await;
            for stored in waiting {
                _ = stored.send(());
            }
        }
    }

    /// Returns once the caller has stored it, or at once if it says nothing.
    async fn report(&mut self, fetched: Fetched) {
        let Fetched { events, next, is_caught_up, unreadable, gone, .. } = &fetched;
        let state = (fetched.lag, fetched.is_cut_off);
        let is_news = std::mem::replace(&mut self.said, state) != state || *is_caught_up;
        if is_news || !events.is_empty() || !next.is_empty() || *unreadable > 0 || *gone > 0 {
            (self.client.report)(Report::Fetched(self.id, fetched));
            self.advanced.notified().await;
        }
    }
}
