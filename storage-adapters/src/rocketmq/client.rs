//! The state that all tasks share: the settings, and the connections to name servers and brokers.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Instant;

use millrace_core::Name;
use serde_json::json;
use tokio::sync::Semaphore;

use super::connection::{Connection, Connector};
use super::error::{Result, denied, ensure_ok, is_denied, unavailable};
use super::pool::{ConnectionPool, Traffic};
use super::task::Backoff;
use super::topic::Topics;
use super::wire::{Cluster, Message, Request, Response, request_code, response_code};
use super::{Config, DEFAULT_CLUSTER, NAMING_RULES, lite};
use crate::names::NameMapper;
use crate::record::Reader;
use crate::{BackendOptions, ErrorKind, Reporter};

const LOOKUPS_MAX: usize = 8;

/// The names of our producer group and our two consumer groups.
pub(super) struct Groups {
    pub(super) send: String,
    pub(super) pull: String,
    pub(super) pop: String,
}

pub(super) struct Client {
    pub(super) config: Config,
    pub(super) options: BackendOptions,
    pub(super) report: Reporter,
    pub(super) names: NameMapper,
    pub(super) groups: Groups,
    pub(super) topics: Topics,
    pub(super) records: RefCell<Reader>,
    /// Limits how many tails look up their queues at once. Thousands together would all time out,
    /// again and again.
    pub(super) lookups: Semaphore,
    pool: ConnectionPool,
    /// The index of the name server that responded last.
    name_server: Cell<usize>,
    /// The cluster that was chosen because none is configured.
    chosen_cluster: RefCell<Option<String>>,
    /// For each broker, the last known address of its master.
    masters: RefCell<HashMap<String, String>>,
}

impl Client {
    pub(super) fn new(
        config: Config,
        options: BackendOptions,
        report: Reporter,
        connector: Connector,
        groups: Groups,
    ) -> Self {
        Self {
            names: NameMapper::new(NAMING_RULES, options.namespace.as_deref()),
            records: Reader::new("rocketmq", options.event_bytes_max).into(),
            topics: Topics::default(),
            lookups: Semaphore::new(LOOKUPS_MAX),
            pool: ConnectionPool::new(connector),
            name_server: Cell::new(0),
            chosen_cluster: RefCell::default(),
            masters: RefCell::default(),
            config,
            options,
            report,
            groups,
        }
    }

    pub(super) fn backoff(&self) -> Backoff {
        Backoff::up_to(self.options.retry_interval)
    }

    /// Retries a step in reading a topic until it succeeds.
    pub(super) async fn retry<T>(
        &self,
        topic: &str,
        mut step: impl AsyncFnMut() -> Result<T>,
    ) -> T {
        let (mut backoff, mut has_warned) = (self.backoff(), false);
        loop {
            match step().await {
                Ok(done) => return done,
                Err(error) if error.kind != ErrorKind::Unavailable && !has_warned => {
                    tracing::warn!(topic, "cannot read: {error}");
                    has_warned = true;
                }
                // An outage is reported once, not for each of thousands of queues.
                Err(error) => tracing::debug!(topic, "cannot read: {error}"),
            }
            backoff.wait().await;
        }
    }

    /// Returns RocketMQ's name for a topic, and whether that name is the parent of Lite Topics.
    pub(super) fn name_of(&self, topic: &Name) -> Result<(String, bool)> {
        let parent = topic.lite_parent().filter(|_| self.config.has_lite_topics);
        Ok((self.names.to_backend(parent.as_ref().unwrap_or(topic))?, parent.is_some()))
    }

    /// Returns the lite topic that a message belongs to.
    pub(super) fn lite_of<'a>(&self, message: &'a Message) -> Option<&'a str> {
        message.property(lite::PROPERTY).filter(|_| self.config.has_lite_topics)
    }

    /// Returns the connection to a broker's master.
    pub(super) async fn broker(&self, name: &str, traffic: Traffic) -> Result<Rc<Connection>> {
        let master = self.masters.borrow().get(name).cloned();
        let no_master = || unavailable(format!("the RocketMQ broker {name} has no master"));
        self.pool.get(&master.ok_or_else(no_master)?, traffic).await
    }

    pub(super) fn set_master(&self, broker: &str, master: Option<&String>) {
        if let Some(master) = master {
            self.masters.borrow_mut().insert(broker.to_owned(), master.clone());
        }
    }

    /// Sends a request to each name server in turn, starting with the one that responded last.
    pub(super) async fn call_name_server(&self, request: &Request) -> Result<Response> {
        let (servers, first) = (&self.config.name_servers, self.name_server.get());
        let mut result = Err(unavailable("RocketMQ has no name server"));
        for index in (first..servers.len()).chain(0..first) {
            let connection = self.pool.get(&servers[index], Traffic::Reads).await;
            result = async { connection?.call(request).await }.await;
            if result.is_ok() {
                self.name_server.set(index);
                break;
            }
        }
        result
    }

    /// Returns the names of our cluster's brokers, of which there is at least one. It also updates
    /// the addresses of all masters.
    pub(super) async fn cluster(&self) -> Result<Vec<String>> {
        let response =
            ensure_ok(self.call_name_server(&Request::new(request_code::CLUSTERS)).await?)?;
        let mut clusters = Cluster::decode_all(&response.body)?;
        for (broker, master) in clusters.values().flat_map(|cluster| &cluster.brokers) {
            self.set_master(broker, master.as_ref());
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

    /// The choice is kept, so that no topic is created in another cluster while ours is down.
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

/// Sends a request for a consumer group, and creates the group if the broker does not do that
/// itself.
pub(super) async fn call_as_group(
    group: &str,
    connection: &Connection,
    request: Request,
    deadline: Instant,
) -> Result<Response> {
    let request = request.with("consumerGroup", group);
    let response = connection.call_until(&request, deadline).await?;
    if response.code != response_code::NO_GROUP {
        return Ok(response);
    }
    let settings = json!({ "groupName": group, "consumeEnable": true }).to_string();
    let response =
        connection.call(&Request::new(request_code::CREATE_GROUP).with_body(settings)).await?;
    if is_denied(&response) {
        return Err(denied(format!(
            "RocketMQ lacks the consumer group {group}, and this account may not create it"
        )));
    }
    ensure_ok(response)?;
    connection.call_until(&request, deadline).await
}
