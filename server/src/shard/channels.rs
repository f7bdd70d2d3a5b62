//! A shard's queues to the other threads. None of them ever blocks the shard or drops anything:
//! what a full queue does not take is kept, in order, for the next turn.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{io, mem};

use millrace_core::{LogId, Message, Shard, ShardId};
use millrace_frontend::{FrontendMessage, Histogram, Notifier, Outgoing, Port};
use millrace_gateway::Input;
use millrace_io::{Mailbox, Waker, Worker};
use millrace_wal::{Job, JobQueue, JobResult};

const JOBS_QUEUED_MAX: usize = 64;

pub(crate) enum Mail {
    /// All the messages that one turn of another shard's core had for this one.
    Messages(Vec<Message>),
    Done(LogId, JobResult),
    Connection(Port, TcpStream),
    Frontend(Box<FrontendMessage>),
    Gateway(Box<Input>),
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
    /// Each of the shard's logs has a thread for each `JobQueue`.
    disk_workers: Vec<(LogId, Vec<DiskWorker>)>,
    has_waiting_jobs: bool,
    /// The mail that a full queue did not take.
    unsent: Vec<(ShardId, Mail)>,
    milestones: mpsc::Sender<anyhow::Result<Milestone>>,
}

struct DiskWorker {
    worker: Worker<Job>,
    waiting: VecDeque<Job>,
}

impl Channels {
    pub(crate) fn new(
        shard: ShardId,
        mailboxes: &Arc<[Mailbox<Mail>]>,
        logs: impl Iterator<Item = LogId>,
        syncs: &Arc<[Histogram]>,
        milestones: mpsc::Sender<anyhow::Result<Milestone>>,
    ) -> io::Result<Self> {
        let disk_worker = |log: LogId, queue: JobQueue| {
            let (name, mailboxes) =
                (format!("{queue:?}-{}", log.0).to_lowercase(), Arc::clone(mailboxes));
            let syncs = (queue == JobQueue::Sync).then(|| Arc::clone(syncs));
            let work = move |job: Job| {
                let (began, done) = (Instant::now(), job.run());
                syncs.iter().for_each(|syncs| syncs[usize::from(log.0)].observe(began.elapsed()));
                mailboxes[usize::from(shard.0)].post_blocking(Mail::Done(log, done))
            };
            Ok(DiskWorker {
                worker: Worker::spawn(name, JOBS_QUEUED_MAX, work)?,
                waiting: VecDeque::new(),
            })
        };
        let workers_of = |log| {
            Ok((
                log,
                JobQueue::ALL
                    .into_iter()
                    .map(|queue| disk_worker(log, queue))
                    .collect::<io::Result<_>>()?,
            ))
        };
        let disk_workers = logs.map(workers_of).collect::<io::Result<_>>()?;
        Ok(Self {
            shard,
            mailboxes: Arc::clone(mailboxes),
            disk_workers,
            has_waiting_jobs: false,
            unsent: Vec::new(),
            milestones,
        })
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
            let (_, disk_workers) = self
                .disk_workers
                .iter_mut()
                .find(|(own, _)| *own == log)
                .expect("a shard has jobs only for its logs");
            disk_workers[job.queue() as usize].waiting.push_back(job);
            self.has_waiting_jobs = true;
        }
        if self.has_waiting_jobs {
            let disk_workers =
                self.disk_workers.iter_mut().flat_map(|(_, disk_workers)| disk_workers);
            self.has_waiting_jobs =
                disk_workers.map(DiskWorker::offer).filter(|all_taken| !all_taken).count() > 0;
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
        while let Some(job) = self.waiting.pop_front() {
            if let Err(refused) = self.worker.offer(job) {
                self.waiting.push_front(refused);
                return false;
            }
        }
        true
    }
}
