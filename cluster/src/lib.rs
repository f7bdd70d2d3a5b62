//! Makes this broker an instance of a cluster. It drives the core's relay, from threads that block.
//!
//! | File | Its threads |
//! |---|---|
//! | `session` | keep the lease |
//! | `view` | watch the meta store |
//! | `steward` | see what the view asks of this instance |
//! | `custody`, `rulings` | take groups on, decide petitions about them, and hand them over |
//! | `scribe` | write their progress |
//! | `desk` | take clients' petitions to the owners |
//! | `links` | carry petitions and deliveries between instances |
//! | `advice` | say how many instances there should be |
//!
//! Locks are taken in the order of [`Instance`]'s fields. Only the first two are held across a call.

#![forbid(unsafe_code)]

mod advice;
mod custody;
mod desk;
mod etcd;
#[cfg(test)]
mod golden;
mod keys;
mod links;
mod meta;
mod noise;
mod rulings;
mod scribe;
mod session;
mod status;
mod steward;
mod view;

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

pub use self::advice::{LagLimit, Work};
use self::custody::{Chore, Holding};
pub use self::etcd::Etcd;
use self::keys::Member;
use self::links::{Frame, Links};
pub use self::meta::{Change, Entry, Lease, MetaStore, Revision};
use self::noise::Secret;
pub use self::status::{Stats, Status};

/// Who this instance is, and its timing. Not `Debug`.
pub struct Config {
    /// Names this run.
    pub instance_id: InstanceId,
    /// Names the instance from run to run.
    pub id: String,
    /// Where other instances reach its listener.
    pub address: String,
    /// Where clients are to reach it, or empty.
    pub url: String,
    /// What instances know each other by.
    pub secret: String,
    /// Empty for none.
    pub namespace: String,
    /// How often the lease is renewed. It lasts three times this.
    pub keepalive_interval: Duration,
    /// How often a missing leader is replaced.
    pub leader_interval: Duration,
    /// For the scaling advice.
    pub work: Work,
}

impl Config {
    fn lease_time(&self) -> Duration {
        3 * self.keepalive_interval
    }
}

/// The broker around the instance. Any thread may call it.
pub trait Host: Send + Sync {
    /// Hands the relay something, without blocking.
    fn post(&self, input: Input);
    /// Lets the groups deliver and settle until then.
    fn set_delivery_lease(&self, until: Instant);
    /// Whether it reaches its backend.
    fn is_able(&self) -> bool;
    /// Refuses shared access rules that could not be put in force.
    fn check_rules(&self, rules: &str) -> Result<(), ApiError>;
    /// Puts them in force.
    fn apply_rules(&self, rules: &str);
}

/// This broker's part in its cluster.
pub struct Instance {
    enforced: Mutex<steward::Enforced>,
    pen: Mutex<scribe::Pen>,
    view: Mutex<view::View>,
    session: Mutex<Option<session::Session>>,
    holdings: Mutex<HashMap<GroupKey, Holding>>,
    /// The groups that a lane is about to settle, or that rest until some time after it has.
    settling: Mutex<HashMap<GroupKey, Option<Instant>>>,
    instructed: Mutex<HashMap<u64, mpsc::Sender<Result<GroupReport, ApiError>>>>,
    links: Links,

    view_changed: Condvar,
    is_leaving: AtomicBool,
    serials: AtomicU64,
    lanes: Vec<mpsc::Sender<(GroupKey, Chore)>>,
    desk: mpsc::SyncSender<(ControlRequester, ControlRequest)>,
    instance_id: InstanceId,
    member: Member,
    secret: Secret,
    config: Config,
    /// The meta store, which other parts of the broker keep rows in too.
    pub meta: Arc<dyn MetaStore>,
    host: Box<dyn Host>,
    /// What this instance knows of its cluster.
    pub status: Arc<Status>,
}

impl Instance {
    /// Starts the threads, which run on the caller's cores until the process ends. It joins when the
    /// meta store answers.
    pub fn start(
        config: Config,
        listener: TcpListener,
        meta: Arc<dyn MetaStore>,
        host: Box<dyn Host>,
        status: Arc<Status>,
    ) -> Arc<Self> {
        let (lanes, chores): (Vec<_>, Vec<_>) =
            (0..custody::LANES).map(|_| mpsc::channel()).unzip();
        let (desk, control_requests) = mpsc::sync_channel(desk::PETITIONS_QUEUED_MAX);
        let (enforced, pen, view, session, holdings, settling, instructed, links) =
            Default::default();
        let (view_changed, is_leaving, serials) = Default::default();
        let (id, address, url) = (config.id.clone(), config.address.clone(), config.url.clone());
        let member =
            Member { id, address, url, version: env!("CARGO_PKG_VERSION").into(), able: false };
        let (instance_id, secret) =
            (config.instance_id, Secret::new(&config.secret, &config.namespace));
        let this = Arc::new(Self {
            enforced,
            pen,
            view,
            session,
            holdings,
            settling,
            instructed,
            links,
            view_changed,
            is_leaving,
            serials,
            lanes,
            desk,
            instance_id,
            member,
            secret,
            config,
            meta,
            host,
            status,
        });

        this.spawn("session", |this| this.attend());
        this.spawn("view", |this| this.watch());
        this.spawn("steward", Self::steward);
        this.spawn("scribe", |this| this.keep_record());
        this.spawn("advice", |this| this.advise());
        this.spawn("links", move |this| this.welcome_guests(&listener));
        chores.into_iter().for_each(|chores| this.spawn("custody", |this| this.work(chores)));
        for control_requests in
            std::iter::repeat_n(Arc::new(Mutex::new(control_requests)), desk::CLERKS)
        {
            this.spawn("desk", move |this| this.serve_desk(&control_requests));
        }
        this
    }

    /// Takes what the relay hands back. It never blocks for long.
    pub fn hear(&self, output: Output) {
        match output {
            Output::PeerRequest(link, peer_request) => {
                self.links.send(link, Frame::PeerRequest(peer_request))
            }
            Output::PeerResponse(link, response) => {
                self.links.send(link, Frame::PeerResponse(response))
            }
            Output::Done(serial, found) => {
                if let Some(waiting) = lock(&self.instructed).remove(&serial) {
                    let _ = waiting.send(found);
                }
            }
            Output::ControlRequest(requester, control_request) => {
                if let Err(TrySendError::Full((requester, _))) =
                    self.desk.try_send((requester, control_request))
                {
                    let message = format!(
                        "{} changes to subscriptions are waiting already",
                        desk::PETITIONS_QUEUED_MAX
                    );
                    self.host.post(Input::Answer(
                        requester,
                        Err(ApiError::new(ErrorCode::LimitReached, message)),
                    ));
                }
            }
        }
    }

    /// Stops all groups, writes how far they have come, and ends the lease, so that the other instances
    /// take them on at once. The relay must still be running.
    pub fn leave(&self) {
        self.is_leaving.store(true, Ordering::SeqCst);
        let mut pen = lock(&self.pen);
        self.host.set_delivery_lease(Instant::now() - Duration::from_secs(1));
        let recorded = self.record_progress(&mut pen);
        let revoked = self.lease().map_or(Ok(()), |lease| self.meta.revoke(lease));
        match recorded.and(revoked) {
            Ok(()) => tracing::info!("left the cluster"),
            Err(error) => {
                tracing::warn!(error = ?format!("{error:#}"), "the groups move only when the lease runs out")
            }
        }
    }

    fn spawn(self: &Arc<Self>, name: &str, run: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let this = Arc::clone(self);
        thread::Builder::new()
            .name(name.into())
            .spawn(move || run(&this))
            .expect("the system has room for a thread");
    }

    /// It has no timeout: a group that the stores took on late would run without an owner.
    fn instruct(&self, instruction: Instruction) -> Result<GroupReport, ApiError> {
        let (serial, (answer, found)) =
            (self.serials.fetch_add(1, Ordering::Relaxed), mpsc::channel());
        lock(&self.instructed).insert(serial, answer);
        self.host.post(Input::Instruction(serial, instruction));
        found.recv().unwrap_or_else(|_| Err(ApiError::draining()))
    }

    fn read<T: DeserializeOwned>(&self, key: &str) -> anyhow::Result<Option<T>> {
        self.meta.list(key)?.0.first().map(Entry::parsed).transpose()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts")
}

/// What the stores did not refuse is the cluster's fault. Its details are the operator's business.
fn to_refusal(error: anyhow::Error) -> ApiError {
    error.downcast().unwrap_or_else(|error| {
        tracing::warn!(error = ?format!("{error:#}"), "cannot change what the cluster shares");
        ApiError::new(
            ErrorCode::ClusterUnavailable,
            "the meta store, the backend or the instance that owns the group is away",
        )
    })
}
