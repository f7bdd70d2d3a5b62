//! A topic's route: its queues on each broker, and the partition number of each queue.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::sync::Notify;

use super::client::Client;
use super::create;
use super::error::{Result, denied, ensure_ok, unavailable};
use super::saved_routes::{self, QueueCounts};
use super::wire::{self, BrokerQueues, Cluster, Request, request_code, response_code};
use crate::{BackendError, ErrorKind, Report};

/// How often the route of a topic in use is read again.
pub(super) const ROUTE_TTL: Duration = Duration::from_secs(10);
/// How long a broker stays in a route after the name server has dropped it. If it were removed at
/// once, every broker restart would move keys to other queues, and so break their order.
const MISSING_BROKER_GRACE: Duration = Duration::from_secs(120);
const PARTITIONS_PER_BROKER: u32 = 1000;
/// Stands for a broker's retry queue, from which POP delivers a message again.
pub(super) const RETRY_QUEUE: u32 = PARTITIONS_PER_BROKER - 1;

/// One of a topic's queues.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Queue {
    pub(super) broker: Rc<str>,
    pub(super) id: u32,
}

impl Queue {
    /// Returns the queue's partition number, which fits an `i32`. Cursors store it, so it depends
    /// only on the broker's name and the queue's id, and not on which other brokers exist.
    pub(super) fn partition(&self) -> u32 {
        crc32fast::hash(self.broker.as_bytes()) % 2_000_000 * PARTITIONS_PER_BROKER + self.id
    }
}

/// The topics in use, by RocketMQ's names.
#[derive(Default)]
pub(super) struct Topics(RefCell<HashMap<String, Rc<Topic>>>);

impl Topics {
    pub(super) fn get(&self, name: String) -> Rc<Topic> {
        let new = |name: &String| Rc::new(Topic { name: name.clone(), ..Topic::default() });
        self.0.borrow_mut().entry(name).or_insert_with_key(new).clone()
    }

    pub(super) fn remove_unused(&self) {
        self.0
            .borrow_mut()
            .retain(|_, topic| Rc::strong_count(topic) > 1 || topic.age() < MISSING_BROKER_GRACE);
    }
}

/// The queues by broker name. For a broker that the name server no longer lists, also since when.
type Route = BTreeMap<Rc<str>, (BrokerQueues, Option<Instant>)>;

#[derive(Default)]
pub(super) struct Topic {
    pub(super) name: String,
    route: RefCell<Route>,
    /// What the topic's file of saved routes holds, once the first write or tail has read it.
    saved: RefCell<Option<QueueCounts>>,
    /// When the route was last requested.
    requested_at: Cell<Option<Instant>>,
    /// Lite Topics have been written to it, so if it is missing it is created as their parent.
    pub(super) is_lite: Cell<bool>,
    /// Notified when the readable queues change.
    pub(super) changed: Notify,
}

impl Topic {
    pub(super) fn readable(&self) -> Vec<Queue> {
        self.queues(|entry| entry.readable)
    }

    pub(super) fn is_readable(&self, queue: &Queue) -> bool {
        self.route.borrow().get(&queue.broker).is_some_and(|(it, _)| queue.id < it.readable)
    }

    /// Whether the name server has dropped a broker that is still in the route.
    pub(super) fn is_missing(&self, broker: &str) -> bool {
        self.route.borrow().get(broker).is_some_and(|(_, missing_since)| missing_since.is_some())
    }

    pub(super) fn writable(&self) -> Vec<Queue> {
        self.queues(|entry| entry.writable)
    }

    fn queues(&self, count: fn(&BrokerQueues) -> u32) -> Vec<Queue> {
        let route = self.route.borrow();
        let queues = route.iter().flat_map(|(broker, (entry, _))| {
            (0..count(entry)).map(|id| Queue { broker: broker.clone(), id })
        });
        queues.collect()
    }

    fn age(&self) -> Duration {
        self.requested_at.get().map_or(Duration::MAX, |requested_at| requested_at.elapsed())
    }

    /// Returns whether the route is due for a refresh, which the caller must then do.
    pub(super) fn claim_refresh(&self) -> bool {
        let is_due = self.age() >= ROUTE_TTL;
        if is_due {
            self.requested_at.set(Some(Instant::now()));
        }
        is_due
    }

    /// Reads the route, and returns how many brokers it lists.
    pub(super) async fn refresh(&self, client: &Client) -> Result<usize> {
        self.requested_at.set(Some(Instant::now()));
        let request = Request::new(request_code::ROUTE).with("topic", &self.name);
        let response = client.call_name_server(&request).await?;
        let entries = match response.code {
            response_code::NO_TOPIC => Vec::new(),
            _ => BrokerQueues::decode_all(&ensure_ok(response)?.body)?,
        };
        check_numbering(&self.name, &entries)?;
        let (count, before) = (entries.len(), self.readable());
        // While the whole cluster is down, keys have nowhere to move, so no broker's grace period
        // runs.
        let is_outage =
            count == 0 && !self.route.borrow().is_empty() && client.cluster().await.is_err();
        let mut route = self.route.borrow_mut();
        for (_, missing_since) in route.values_mut() {
            *missing_since = (!is_outage).then(|| missing_since.unwrap_or_else(Instant::now));
        }
        for entry in entries {
            client.set_master(&entry.broker, entry.master.as_ref());
            route.insert(entry.broker.as_str().into(), (entry, None));
        }
        route.retain(|_, (_, missing_since)| {
            missing_since.is_none_or(|it| it.elapsed() < MISSING_BROKER_GRACE)
        });
        drop(route);
        if self.readable() != before {
            self.changed.notify_waiters();
        }
        Ok(count)
    }

    /// Before the first use, reads the route and adds the brokers that an earlier process knew.
    pub(super) async fn load_saved_route(&self, client: &Client) -> Result<()> {
        let Some(folder) = &client.config.routes_dir else { return Ok(()) };
        if self.saved.borrow().is_some() {
            return Ok(());
        }
        let saved = saved_routes::load(folder, &self.name).unwrap_or_else(|error| {
            tracing::warn!(topic = self.name, "cannot read the saved route: {error}");
            QueueCounts::new()
        });
        if !saved.is_empty() {
            self.refresh(client).await?;
        }
        for (broker, &writable) in &saved {
            // A broker that took no writes may still hold messages.
            let readable = writable.max(1);
            let entry = BrokerQueues { broker: broker.clone(), master: None, readable, writable };
            self.route.borrow_mut().entry(broker.as_str().into()).or_insert((entry, None));
        }
        self.saved.replace(Some(saved));
        Ok(())
    }

    /// Saves the queues that keys are spread over, if they have changed.
    pub(super) fn save_route(&self, client: &Client) {
        let Some(folder) = &client.config.routes_dir else { return };
        let route = self.route.borrow();
        let counts = || route.iter().map(|(broker, (entry, _))| (&**broker, entry.writable));
        let is_saved = self.saved.borrow().as_ref().is_some_and(|saved| {
            saved.len() == route.len()
                && counts().all(|(broker, count)| saved.get(broker) == Some(&count))
        });
        if !is_saved {
            let counts = counts().map(|(broker, count)| (broker.to_owned(), count)).collect();
            if let Err(error) = saved_routes::save(folder, &self.name, &counts) {
                tracing::warn!(topic = self.name, "cannot save the route: {error}");
            }
            self.saved.replace(Some(counts));
        }
    }

    /// Reads the route. If there is none, returns brokers that are known to lack the topic.
    pub(super) async fn find(&self, client: &Client) -> Result<Option<Vec<String>>> {
        if self.refresh(client).await? > 0 {
            return Ok(None);
        }
        // A name server that has just started knows no topic. But a broker registers together with
        // its topics, so a missing route is conclusive for the brokers that were listed before it
        // was requested.
        let brokers = client.cluster().await?;
        Ok((self.refresh(client).await? == 0).then_some(brokers))
    }

    /// Creates the topic on every broker of our cluster that allows it, unless it exists.
    pub(super) async fn create(&self, client: &Client) -> Result<()> {
        let Some(brokers) = self.find(client).await? else { return Ok(()) };
        self.create_on(client, &brokers).await
    }

    /// Creates the topic again on a broker that reports it missing, and on all brokers if none has
    /// it.
    pub(super) async fn restore(&self, client: &Client, broker: &str) -> Result<()> {
        let mut brokers = self.find(client).await?.unwrap_or_default();
        if !brokers.iter().any(|listed| listed == broker) {
            brokers.push(broker.to_owned());
        }
        self.create_on(client, &brokers).await
    }

    async fn create_on(&self, client: &Client, brokers: &[String]) -> Result<()> {
        let deadline = Instant::now() + client.options.produce_timeout;
        let creations =
            brokers.iter().map(|broker| create::on_broker(client, self, broker, deadline));
        let created = try_join_all(creations).await?.into_iter().filter(|done| *done).count();
        if created == 0 {
            return Err(denied(format!(
                "RocketMQ lacks the topic {}, and this account may not create it",
                self.name
            )));
        }
        // Keys are spread over the known queues, so all queues must be known before the first
        // write.
        let mut backoff = client.backoff();
        while self.refresh(client).await? < created {
            if Instant::now() > deadline {
                return Err(unavailable("RocketMQ's name server does not list a new topic"));
            }
            backoff.wait().await;
        }
        Ok(())
    }
}

/// Refuses a route in which two queues would have one partition number.
fn check_numbering(topic: &str, entries: &[BrokerQueues]) -> Result<()> {
    let mut seen = HashMap::new();
    for BrokerQueues { broker, readable, writable, .. } in entries {
        let first = Queue { broker: broker.as_str().into(), id: 0 };
        let problem = match seen.insert(first.partition(), broker) {
            Some(other) => format!("the brokers {other} and {broker} need less similar names"),
            None if *readable.max(writable) > RETRY_QUEUE => {
                format!("the broker {broker} has more than {RETRY_QUEUE}")
            }
            None => continue,
        };
        let message = format!("the queues of {topic} cannot be numbered: {problem}");
        return Err(BackendError { kind: ErrorKind::Invalid, message });
    }
    Ok(())
}

/// Reports the topics in our namespace.
pub(super) async fn list(client: Rc<Client>) {
    let body = async |code| {
        ensure_ok(client.call_name_server(&Request::new(code)).await?).map(|response| response.body)
    };
    let list = async {
        let mut names = wire::topic_list(&body(request_code::TOPICS).await?)?;
        // Each cluster and each broker has topics of its own.
        for (name, cluster) in Cluster::decode_all(&body(request_code::CLUSTERS).await?)? {
            let is_clusters =
                |topic: &str| matches!(topic.strip_prefix(&name), Some("" | "_REPLY_TOPIC"));
            names.retain(|topic| !is_clusters(topic) && !cluster.brokers.contains_key(topic));
        }
        Result::<_>::Ok(names.iter().filter_map(|name| client.names.to_topic(name)).collect())
    };
    match list.await {
        Ok(topics) => (client.report)(Report::Topics(topics)),
        Err(error) => tracing::debug!("cannot list topics: {error}"),
    }
}
