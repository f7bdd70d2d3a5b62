//! A shard's queues to the other threads. None of them ever blocks the shard or drops anything:
//! what a full queue does not take is kept, in order, for the next turn.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{io, mem};

use anyhow::anyhow;
use millrace_core::{ChangeReport, ChangeStep, LogId, Message, Shard, ShardId};
use millrace_frontend::{FrontendMessage, Histogram, Notifier, Outgoing, Port};
use millrace_gateway::Input;
use millrace_io::{Accepted, Mailbox, Waker, Worker};
use millrace_wal::{Job, JobQueue, JobResult};

use super::LineChange;

const JOBS_QUEUED_MAX: usize = 64;

pub(crate) enum Mail {
    /// All the messages that one turn of another shard's core had for this one.
    Messages(Vec<Message>),
    Done(LogId, JobResult),
    Connection(Port, Accepted),
    Change(Box<ChangeStep>, mpsc::Sender<ChangeReport>),
    Frontend(Box<FrontendMessage>),
    Gateway(Box<Input>),
    Lines(Box<LineChange>),
    /// Asks the thread to finish its running requests, and to accept no new ones.
    Drain,
    /// Asks the thread to sync its logs and to stop.
    Close,
}

/// A stage in a thread's life, which it reports to the main thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Milestone {
    Started,
    Drained,
    Closed,
}

pub(crate) struct Channels {
    shard: ShardId,
    mailboxes: Arc<[Mailbox<Mail>]>,
    /// A log has a thread for each `JobQueue` in which it has had a job.
    disk_workers: Vec<DiskWorker>,
    helper_cores: Vec<usize>,
    syncs: Arc<[Histogram]>,
    has_waiting_jobs: bool,
    /// The jobs whose results have not come back.
    jobs: usize,
    /// The mail that a full queue did not take.
    unsent: Vec<(ShardId, Mail)>,
    milestones: mpsc::Sender<anyhow::Result<Milestone>>,
}

struct DiskWorker {
    log: LogId,
    queue: JobQueue,
    /// `None` until the thread has been started.
    worker: Option<Worker<Job>>,
    waiting: VecDeque<Job>,
}

impl Channels {
    /// Starts the threads of `logs` at once, on the cores of the calling thread. Any other log gets each
    /// of its threads with the first job for it, so a table that is not used costs none.
    pub(crate) fn new(
        shard: ShardId,
        mailboxes: &Arc<[Mailbox<Mail>]>,
        logs: impl Iterator<Item = LogId>,
        syncs: &Arc<[Histogram]>,
        milestones: mpsc::Sender<anyhow::Result<Milestone>>,
    ) -> io::Result<Self> {
        let mut channels = Self {
            shard,
            mailboxes: Arc::clone(mailboxes),
            disk_workers: Vec::new(),
            helper_cores: millrace_io::usable_cores()?,
            syncs: Arc::clone(syncs),
            has_waiting_jobs: false,
            jobs: 0,
            unsent: Vec::new(),
            milestones,
        };
        for (log, queue) in logs.flat_map(|log| JobQueue::ALL.map(|queue| (log, queue))) {
            let worker = channels.spawn_worker(log, queue)?;
            channels.disk_worker(log, queue).worker = Some(worker);
        }
        Ok(channels)
    }

    fn spawn_worker(&self, log: LogId, queue: JobQueue) -> io::Result<Worker<Job>> {
        let (mailboxes, shard) = (Arc::clone(&self.mailboxes), usize::from(self.shard.0));
        let syncs = (queue == JobQueue::Sync).then(|| Arc::clone(&self.syncs));
        let mut cores = Some(self.helper_cores.clone());
        let work = move |job: Job| {
            // A thread that a running shard starts has inherited that shard's core.
            let _ = cores.take().map(|cores| millrace_io::pin_to_cores(&cores));
            let (began, done) = (Instant::now(), job.run());
            syncs.iter().for_each(|syncs| syncs[usize::from(log.0)].observe(began.elapsed()));
            mailboxes[shard].post_blocking(Mail::Done(log, done))
        };
        Worker::spawn(format!("{queue:?}-{}", log.0).to_lowercase(), JOBS_QUEUED_MAX, work)
    }

    fn disk_worker(&mut self, log: LogId, queue: JobQueue) -> &mut DiskWorker {
        let found = self.disk_workers.iter().position(|it| (it.log, it.queue) == (log, queue));
        let index = found.unwrap_or_else(|| {
            self.disk_workers.push(DiskWorker {
                log,
                queue,
                worker: None,
                waiting: VecDeque::new(),
            });
            self.disk_workers.len() - 1
        });
        &mut self.disk_workers[index]
    }

    pub(super) fn shard(&self) -> ShardId {
        self.shard
    }

    pub(super) fn waker(&self) -> &Waker {
        self.mailboxes[usize::from(self.shard.0)].waker()
    }

    pub(super) fn mail(&self) -> impl Iterator<Item = Mail> {
        self.mailboxes[usize::from(self.shard.0)].take()
    }

    pub(super) fn on_jobs_done(&mut self, count: usize) {
        self.jobs -= count;
    }

    /// Whether a job or some mail waits for a thread that may run on this core. Those of the first so many
    /// `shards` have their own.
    pub(super) fn has_work_for_helpers_on(&self, cpu: usize, shards: usize) -> bool {
        self.helper_cores.contains(&cpu)
            && (self.jobs > 0 || self.mailboxes[shards..].iter().any(|it| !it.is_empty()))
    }

    pub(super) fn has_mail(&self) -> bool {
        !self.mailboxes[usize::from(self.shard.0)].is_empty()
    }

    pub(super) fn reach(&self, milestone: Milestone) {
        // The send fails only once the main thread has given up.
        let _ = self.milestones.send(Ok(milestone));
    }

    /// Stops the broker, which then exits with this error.
    pub(super) fn give_up(&self, error: anyhow::Error) {
        // The main thread waits for signals, and reads the error once it has had one.
        if self.milestones.send(Err(error)).is_ok() {
            let _ = signal_hook::low_level::raise(signal_hook::consts::SIGTERM);
        }
    }

    /// Returns a function with which any thread can wake this one.
    pub(crate) fn waker_fn(&self) -> impl Fn() + Send + Sync + use<> {
        let (mailboxes, index) = (Arc::clone(&self.mailboxes), usize::from(self.shard.0));
        move || mailboxes[index].waker().wake()
    }

    pub(super) fn notifier(&self) -> Notifier {
        let (mailboxes, index) = (Arc::clone(&self.mailboxes), usize::from(self.shard.0));
        Arc::new(move |message| mailboxes[index].post_blocking(Mail::Frontend(Box::new(message))))
    }

    /// Sends messages of a front end or to one, after those that a full queue has left over. Returns
    /// false if a queue was full.
    pub(super) fn send(&mut self, messages: impl Iterator<Item = Outgoing>) -> bool {
        // The gateway's mailbox is the last.
        let gateway = ShardId(self.mailboxes.len() as u16 - 1);
        let address = |message| match message {
            Outgoing::Shard(to, message) => (to, Mail::Frontend(Box::new(message))),
            Outgoing::Gateway(message) => {
                (gateway, Mail::Gateway(Box::new(Input::Frontend(message))))
            }
        };
        let mut full = Vec::new();
        for (to, mail) in mem::take(&mut self.unsent).into_iter().chain(messages.map(address)) {
            if full.contains(&to) {
                self.unsent.push((to, mail));
            } else if let Err(mail) = self.mailboxes[usize::from(to.0)].post(mail) {
                full.push(to);
                self.unsent.push((to, mail));
            }
        }
        self.unsent.is_empty()
    }

    /// Hands on the core's jobs and messages. Returns false if a queue was full.
    pub(super) fn pass_on<Tag: Copy>(&mut self, core: &mut Shard<Tag>) -> bool {
        while let Some((log, job)) = core.poll_job() {
            let queue = job.queue();
            if self.disk_worker(log, queue).worker.is_none() {
                match self.spawn_worker(log, queue) {
                    Ok(worker) => self.disk_worker(log, queue).worker = Some(worker),
                    Err(error) => self.give_up(anyhow!("cannot start a thread for a log: {error}")),
                }
            }
            self.disk_worker(log, queue).waiting.push_back(job);
            (self.has_waiting_jobs, self.jobs) = (true, self.jobs + 1);
        }
        if self.has_waiting_jobs {
            let offers = self.disk_workers.iter_mut().map(DiskWorker::offer);
            self.has_waiting_jobs = offers.filter(|all_taken| !all_taken).count() > 0;
        }
        self.pass_messages(core.outboxes()) && !self.has_waiting_jobs
    }

    /// Returns false if a queue was full.
    pub(super) fn pass_messages(&self, outboxes: &mut [Vec<Message>]) -> bool {
        let mut all_taken = true;
        for (outbox, mailbox) in
            outboxes.iter_mut().zip(&*self.mailboxes).filter(|(outbox, _)| !outbox.is_empty())
        {
            if let Err(Mail::Messages(refused)) = mailbox.post(Mail::Messages(mem::take(outbox))) {
                *outbox = refused;
                all_taken = false;
            }
        }
        all_taken
    }
}

impl DiskWorker {
    /// Returns whether the worker took every waiting job.
    fn offer(&mut self) -> bool {
        while let Some(worker) = &self.worker
            && let Some(job) = self.waiting.pop_front()
        {
            if let Err(refused) = worker.offer(job) {
                self.waiting.push_front(refused);
                return false;
            }
        }
        true
    }
}
