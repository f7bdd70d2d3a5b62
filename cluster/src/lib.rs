//! Makes this broker an instance of a cluster. It drives the core's relay from blocking threads.
//!
//! | Module | What its threads do |
//! |---|---|
//! | `session` | keep the lease alive, register this instance and campaign for leader |
//! | `state` | watch the meta store and keep a copy of the cluster state |
//! | `reconciler` | compare that state with what this instance has, after each change |
//! | `ownership` | acquire groups and hand them over |
//! | `committer` | commit the owned groups' positions |
//! | `control_router` | send clients' control requests to the owners of their groups |
//! | `control_handler` | handle those requests on the owner, on the threads of `ownership` |
//! | `links` | carry control requests and deliveries between instances |
//! | `advice` | compute how many instances there should be |
//!
//! Locks are taken in the order of [`Instance`]'s fields. Only the first two are held across a call to
//! the meta store or the stores.

#![forbid(unsafe_code)]

mod advice;
mod committer;
mod control_handler;
mod control_router;
mod etcd;
#[cfg(test)]
mod golden;
mod keys;
mod links;
mod meta;
mod noise;
mod ownership;
mod reconciler;
mod session;
mod state;
mod status;

use std::collections::HashMap;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, TrySendError};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use millrace_core::cluster::{ControlRequest, GroupKey, GroupReport, InstanceId, Instruction};
use millrace_core::relay::{ControlRequester, Input, Output};
use millrace_core::{ApiError, ErrorCode};
use serde::de::DeserializeOwned;

pub use self::advice::{AdviceConfig, LagLimit};
pub use self::etcd::Etcd;
use self::keys::Member;
use self::links::{Frame, Links};
pub use self::meta::{Change, Entry, Lease, MetaStore, Revision};
use self::noise::Secret;
use self::ownership::{Claim, GroupJob};
pub use self::status::{Stats, Status};

/// This instance's identity and timing. It is not `Debug`, because it holds the secret.
pub struct Config {
    /// Identifies this process. A restart gets a new one.
    pub instance_id: InstanceId,
    /// The instance's name, which stays the same across restarts.
    pub id: String,
    /// The address at which other instances reach its listener.
    pub address: String,
    /// The URL at which clients reach it, or empty.
    pub url: String,
    /// The shared secret with which instances authenticate each other.
    pub secret: String,
    /// The deployment's namespace, or empty.
    pub namespace: String,
    /// How often the lease is kept alive. Its TTL is three times this.
    pub keepalive_interval: Duration,
    /// How often this instance campaigns if there is no leader.
    pub leader_interval: Duration,
    /// The settings of the scaling advice.
    pub work: AdviceConfig,
}

impl Config {
    fn lease_ttl(&self) -> Duration {
        3 * self.keepalive_interval
    }
}

/// What an instance needs from the broker that it runs in. Any thread may call it.
pub trait LocalBroker: Send + Sync {
    /// Sends an input to the relay, without blocking.
    fn send_to_relay(&self, input: Input);
    /// Allows the owned groups to deliver and settle events until this time.
    fn set_delivery_lease(&self, until: Instant);
    /// Whether the broker reaches its backend.
    fn is_backend_up(&self) -> bool;
    /// Validates shared access rules without applying them.
    fn check_rules(&self, rules: &str) -> Result<(), ApiError>;
    /// Applies shared access rules.
    fn apply_rules(&self, rules: &str);
}

/// This broker's part in its cluster.
pub struct Instance {
    applied: Mutex<reconciler::AppliedSettings>,
    positions: Mutex<committer::PendingPositions>,
    state: Mutex<state::ClusterState>,
    session: Mutex<Option<session::Session>>,
    claims: Mutex<HashMap<GroupKey, Claim>>,
    /// The groups that must not get another reconcile job yet: `None` while one is queued, and then
    /// the time until which the next one waits.
    reconciling: Mutex<HashMap<GroupKey, Option<Instant>>>,
    /// The threads that wait for the stores to carry out an instruction, by its id.
    pending_instructions: Mutex<HashMap<u64, mpsc::Sender<Result<GroupReport, ApiError>>>>,
    links: Links,

    state_changed: Condvar,
    is_leaving: AtomicBool,
    next_instruction_id: AtomicU64,
    workers: Vec<mpsc::Sender<(GroupKey, GroupJob)>>,
    control_queue: mpsc::SyncSender<(ControlRequester, ControlRequest)>,
    instance_id: InstanceId,
    member: Member,
    secret: Secret,
    config: Config,
    /// The meta store. Other parts of the broker keep rows in it too.
    pub meta: Arc<dyn MetaStore>,
    broker: Box<dyn LocalBroker>,
    /// What this instance knows of its cluster.
    pub status: Arc<Status>,
}

impl Instance {
    /// Starts the threads, which run on the caller's cores until the process ends. The instance
    /// joins the cluster once the meta store responds.
    pub fn start(
        config: Config,
        listener: TcpListener,
        meta: Arc<dyn MetaStore>,
        broker: Box<dyn LocalBroker>,
        status: Arc<Status>,
    ) -> Arc<Self> {
        let (workers, job_queues): (Vec<_>, Vec<_>) =
            (0..ownership::WORKERS).map(|_| mpsc::channel()).unzip();
        let (control_queue, control_requests) =
            mpsc::sync_channel(control_router::QUEUED_REQUESTS_MAX);
        let (applied, positions, state, session, claims, reconciling, pending_instructions, links) =
            Default::default();
        let (state_changed, is_leaving, next_instruction_id) = Default::default();
        let (id, address, url) = (config.id.clone(), config.address.clone(), config.url.clone());
        let member = Member {
            id,
            address,
            url,
            version: env!("CARGO_PKG_VERSION").into(),
            is_backend_up: false,
        };
        let (instance_id, secret) =
            (config.instance_id, Secret::new(&config.secret, &config.namespace));
        let this = Arc::new(Self {
            applied,
            positions,
            state,
            session,
            claims,
            reconciling,
            pending_instructions,
            links,
            state_changed,
            is_leaving,
            next_instruction_id,
            workers,
            control_queue,
            instance_id,
            member,
            secret,
            config,
            meta,
            broker,
            status,
        });

        this.spawn("session", |this| this.run_session());
        this.spawn("watch", |this| this.run_watch());
        this.spawn("reconciler", Self::run_reconciler);
        this.spawn("committer", |this| this.run_committer());
        this.spawn("advice", |this| this.run_advisor());
        this.spawn("links", move |this| this.accept_links(&listener));
        for jobs in job_queues {
            this.spawn("ownership", |this| this.run_worker(jobs));
        }
        let control_requests = Arc::new(Mutex::new(control_requests));
        for queue in std::iter::repeat_n(control_requests, control_router::THREADS) {
            this.spawn("control", move |this| this.run_control_router(&queue));
        }
        this
    }

    /// Handles an output of the relay. It never blocks for long.
    pub fn handle_output(&self, output: Output) {
        match output {
            Output::PeerRequest(link, peer_request) => {
                self.links.send(link, Frame::PeerRequest(peer_request))
            }
            Output::PeerResponse(link, response) => {
                self.links.send(link, Frame::PeerResponse(response))
            }
            Output::Done(id, report) => {
                if let Some(waiting) = lock(&self.pending_instructions).remove(&id) {
                    let _ = waiting.send(report);
                }
            }
            Output::ControlRequest(requester, control_request) => {
                if let Err(TrySendError::Full((requester, _))) =
                    self.control_queue.try_send((requester, control_request))
                {
                    let message = format!(
                        "{} changes to subscriptions are waiting already",
                        control_router::QUEUED_REQUESTS_MAX
                    );
                    self.broker.send_to_relay(Input::Answer(
                        requester,
                        Err(ApiError::new(ErrorCode::LimitReached, message)),
                    ));
                }
            }
        }
    }

    /// Stops all groups, commits their positions and revokes the lease, so that the other instances
    /// take them over at once. The relay must still be running.
    pub fn leave(&self) {
        self.is_leaving.store(true, Ordering::SeqCst);
        let mut positions = lock(&self.positions);
        self.broker.set_delivery_lease(Instant::now() - Duration::from_secs(1));
        let committed = self.commit_positions(&mut positions);
        let revoked = self.lease().map_or(Ok(()), |lease| self.meta.revoke(lease));
        match committed.and(revoked) {
            Ok(()) => tracing::info!("left the cluster"),
            Err(error) => {
                tracing::warn!(error = ?format!("{error:#}"), "cannot leave cleanly, so the groups move only when the lease expires")
            }
        }
    }

    fn spawn(self: &Arc<Self>, name: &str, run: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let this = Arc::clone(self);
        thread::Builder::new()
            .name(name.into())
            .spawn(move || run(&this))
            .expect("the system can start a thread");
    }

    /// Has the stores carry out an instruction, and waits for their report. There is no timeout,
    /// because a group that the stores acquired after one would run without an owner.
    fn instruct(&self, instruction: Instruction) -> Result<GroupReport, ApiError> {
        let id = self.next_instruction_id.fetch_add(1, Ordering::Relaxed);
        let (sender, report) = mpsc::channel();
        lock(&self.pending_instructions).insert(id, sender);
        self.broker.send_to_relay(Input::Instruction(id, instruction));
        report.recv().unwrap_or_else(|_| Err(ApiError::draining()))
    }

    fn read<T: DeserializeOwned>(&self, key: &str) -> anyhow::Result<Option<T>> {
        self.meta.list(key)?.0.first().map(Entry::parse_value).transpose()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts")
}

/// Passes on an error from the stores. Any other error is logged for the operator, and the client
/// learns only that the cluster is unavailable.
fn to_api_error(error: anyhow::Error) -> ApiError {
    error.downcast().unwrap_or_else(|error| {
        tracing::warn!(error = ?format!("{error:#}"), "cannot change the cluster's shared state");
        ApiError::new(
            ErrorCode::ClusterUnavailable,
            "the meta store, the backend or the instance that owns the group is away",
        )
    })
}
