//! What all tasks share: the settings, and the way to each name server and broker.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::fault::{accepted, denied, is_denied, unavailable};
use super::link::{Dialer, Link};
use super::task::{self, Backoff};
use super::topic::Topics;
use super::wire::{Cluster, Request, Response, ask, said};
use super::{ALPHABET, Config, DEFAULT_CLUSTER};
use crate::names::Names;
use crate::record::Reader;
use crate::{Common, Fault, FaultKind, Reporter};

/// However many tasks want a server that is away, it is dialled once in this time.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
const LOOKUPS_MAX: usize = 8;

/// The names under which we write and read.
pub(super) struct Groups {
    pub(super) send: String,
    pub(super) pull: String,
    pub(super) pop: String,
}

/// Writes have a connection of their own, so that a receipt never waits behind a backlog.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Traffic {
    Writes,
    Reads,
}

type Dialled = Shared<LocalBoxFuture<'static, Result<Rc<Link>, Fault>>>;

pub(super) struct Client {
    pub(super) config: Config,
    pub(super) common: Common,
    pub(super) report: Reporter,
    pub(super) names: Names,
    pub(super) groups: Groups,
    pub(super) topics: Topics,
    pub(super) records: RefCell<Reader>,
    /// Tails take turns to look for queues. Thousands at once would all time out, again and again.
    pub(super) lookups: Semaphore,
    dialer: Dialer,
    links: RefCell<HashMap<(String, Traffic), Dialled>>,
    /// The index of the name server that answered last.
    name_server: Cell<usize>,
    /// The cluster that was chosen for want of a configured one.
    chosen_cluster: RefCell<Option<String>>,
    /// For each broker, the last known address of its master.
    masters: RefCell<HashMap<String, String>>,
}

impl Client {
    pub(super) fn new(
        config: Config,
        common: Common,
        report: Reporter,
        dialer: Dialer,
        groups: Groups,
    ) -> Self {
        Self {
            names: Names::new(ALPHABET, common.namespace.as_deref()),
            records: Reader::new("rocketmq", common.event_bytes_max).into(),
            topics: Topics::default(),
            lookups: Semaphore::new(LOOKUPS_MAX),
            links: RefCell::default(),
            name_server: Cell::new(0),
            chosen_cluster: RefCell::default(),
            masters: RefCell::default(),
            config,
            common,
            report,
            dialer,
            groups,
        }
    }

    pub(super) fn backoff(&self) -> Backoff {
        Backoff::up_to(self.common.retry_interval)
    }

    /// Repeats a step in the reading of a topic until it succeeds.
    pub(super) async fn insist<T>(
        &self,
        topic: &str,
        mut step: impl AsyncFnMut() -> Result<T, Fault>,
    ) -> T {
        let (mut backoff, mut has_warned) = (self.backoff(), false);
        loop {
            match step().await {
                Ok(done) => return done,
                Err(fault) if fault.kind != FaultKind::Unavailable && !has_warned => {
                    tracing::warn!(topic, "cannot read: {fault}");
                    has_warned = true;
                }
                // An outage is reported once, not for each of thousands of queues.
                Err(fault) => tracing::debug!(topic, "cannot read: {fault}"),
            }
            backoff.wait().await;
        }
    }

    async fn link(&self, address: &str, traffic: Traffic) -> Result<Rc<Link>, Fault> {
        let is_usable = |dialled: &Dialled| {
            dialled.peek().is_none_or(|link| link.as_ref().is_ok_and(|link| link.is_open()))
        };
        let key = (address.to_owned(), traffic);
        let known = self.links.borrow().get(&key).filter(|it| is_usable(it)).cloned();
        let dial = || {
            let dialling = self.dialer.clone().dial(address.to_owned());
            let dialling = task::spawn_detached(async {
                let link = dialling.await;
                if link.is_err() {
                    sleep(REDIAL_PAUSE).await;
                }
                link
            });
            let dialled = dialling.boxed_local().shared();
            let mut links = self.links.borrow_mut();
            links.retain(|_, dialled| is_usable(dialled));
            links.insert(key, dialled.clone());
            dialled
        };
        known.unwrap_or_else(dial).await
    }

    /// The link to a broker's master.
    pub(super) async fn broker(&self, name: &str, traffic: Traffic) -> Result<Rc<Link>, Fault> {
        let master = self.masters.borrow().get(name).cloned();
        let away = || unavailable(format!("the RocketMQ broker {name} has no master"));
        self.link(&master.ok_or_else(away)?, traffic).await
    }

    pub(super) fn note_master(&self, broker: &str, master: Option<&String>) {
        if let Some(master) = master {
            self.masters.borrow_mut().insert(broker.to_owned(), master.clone());
        }
    }

    /// Tries each name server, beginning with the one that answered last.
    pub(super) async fn ask_name_server(&self, request: &Request) -> Result<Response, Fault> {
        let (servers, first) = (&self.config.name_servers, self.name_server.get());
        let mut outcome = Err(unavailable("RocketMQ has no name server"));
        for index in (first..servers.len()).chain(0..first) {
            let link = self.link(&servers[index], Traffic::Reads).await;
            outcome = async { link?.ask(request).await }.await;
            if outcome.is_ok() {
                self.name_server.set(index);
                break;
            }
        }
        outcome
    }

    /// The names of our cluster's brokers, of which there is at least one. It also learns of new masters.
    pub(super) async fn cluster(&self) -> Result<Vec<String>, Fault> {
        let response = accepted(self.ask_name_server(&Request::new(ask::CLUSTERS)).await?)?;
        let mut clusters = Cluster::decode_all(&response.body)?;
        for (broker, master) in clusters.values().flat_map(|cluster| &cluster.brokers) {
            self.note_master(broker, master.as_ref());
        }
        let names = Vec::from_iter(clusters.keys().map(String::as_str));
        let name = self.config.cluster.clone().unwrap_or_else(|| self.choose_cluster(&names));
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        let empty = || {
            unavailable(format!(
                "RocketMQ has no broker in the cluster {name}; its clusters: {known}"
            ))
        };
        Ok(clusters.remove(&name).ok_or_else(empty)?.brokers.into_keys().collect())
    }

    /// The choice is kept, so that topics do not go to another cluster while ours is away.
    fn choose_cluster(&self, names: &[&str]) -> String {
        let mut chosen = self.chosen_cluster.borrow_mut();
        match names {
            _ if names.contains(&DEFAULT_CLUSTER) => *chosen = Some(DEFAULT_CLUSTER.into()),
            [only] if chosen.is_none() => *chosen = Some((*only).into()),
            _ => {}
        }
        chosen.clone().unwrap_or(DEFAULT_CLUSTER.into())
    }
}

/// Makes a request in the name of a consumer group, which it creates if the broker does not.
pub(super) async fn call_as(
    group: &str,
    link: &Link,
    request: Request,
    due: Instant,
) -> Result<Response, Fault> {
    let request = request.with("consumerGroup", group);
    let response = link.call(&request, due).await?;
    if response.code != said::NO_GROUP {
        return Ok(response);
    }
    let settings = json!({ "groupName": group, "consumeEnable": true }).to_string();
    let response = link.ask(&Request::new(ask::CREATE_GROUP).with_body(settings)).await?;
    if is_denied(&response) {
        return Err(denied(format!(
            "RocketMQ lacks the consumer group {group}, and this account may not create it"
        )));
    }
    accepted(response)?;
    link.call(&request, due).await
}
