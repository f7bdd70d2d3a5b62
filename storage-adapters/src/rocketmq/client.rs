//! What all tasks share: the settings, and the way to each name server and broker.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Instant;

use millrace_core::Name;
use serde_json::json;
use tokio::sync::Semaphore;

use super::fault::{accepted, denied, is_denied, unavailable};
use super::link::{Dialer, Link};
use super::pool::{ConnectionPool, Traffic};
use super::task::Backoff;
use super::topic::Topics;
use super::wire::{Cluster, Message, Request, Response, ask, said};
use super::{ALPHABET, Config, DEFAULT_CLUSTER, lite};
use crate::names::Names;
use crate::record::Reader;
use crate::{Common, Fault, FaultKind, Reporter};

const LOOKUPS_MAX: usize = 8;

/// The names under which we write and read.
pub(super) struct Groups {
    pub(super) send: String,
    pub(super) pull: String,
    pub(super) pop: String,
}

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
    pool: ConnectionPool,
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
            pool: ConnectionPool::new(dialer),
            name_server: Cell::new(0),
            chosen_cluster: RefCell::default(),
            masters: RefCell::default(),
            config,
            common,
            report,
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

    /// Returns RocketMQ's name for a topic, and whether that name is the parent of Lite Topics.
    pub(super) fn name_of(&self, topic: &Name) -> Result<(String, bool), Fault> {
        let parent = topic.lite_parent().filter(|_| self.config.has_lite_topics);
        Ok((self.names.to_backend(parent.as_ref().unwrap_or(topic))?, parent.is_some()))
    }

    /// Returns the lite topic that a message belongs to.
    pub(super) fn lite_of<'a>(&self, message: &'a Message) -> Option<&'a str> {
        message.property(lite::PROPERTY).filter(|_| self.config.has_lite_topics)
    }

    /// The link to a broker's master.
    pub(super) async fn broker(&self, name: &str, traffic: Traffic) -> Result<Rc<Link>, Fault> {
        let master = self.masters.borrow().get(name).cloned();
        let away = || unavailable(format!("the RocketMQ broker {name} has no master"));
        self.pool.get(&master.ok_or_else(away)?, traffic).await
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
            let link = self.pool.get(&servers[index], Traffic::Reads).await;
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
