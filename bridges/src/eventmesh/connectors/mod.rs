//! Connectors. The broker runs none: it keeps their definitions and offsets, and tells worker
//! processes which ones to run.

mod definition;
mod placement;
mod scheduler;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use millrace_core::{Mode, Name, Parser, Request, Topics, Verb};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::definition::Definition;
use self::scheduler::{Contact, Run};
use super::common::{Common, start_upkeep};
use super::host::split_key;
use super::payload::random_id;
use super::registry::{Registry, Table};
use super::subscribers::subscription;
use super::visit::Visit;
use super::{Failure, Response, Visitor};

const CONNECTORS_MAX: usize = 10_000;
/// A round looks at every connector, so with more than this a change waits for the upkeep.
const PROMPTLY_SCHEDULED_MAX: usize = 100;
/// On the traffic port, a worker is whoever may publish to this topic.
const WORKERS_TOPIC: &str = "connectors";

#[derive(Serialize, Deserialize)]
struct Connector {
    definition: Definition,
    /// Changes when the definition does.
    edition: String,
    /// The broker has subscribed its sink.
    is_subscribed: bool,
}

#[derive(Serialize, Deserialize)]
struct Worker {
    address: String,
}

impl Worker {
    fn url(&self, path: &str) -> String {
        let scheme = if self.address.contains("://") { "" } else { "http://" };
        format!("{scheme}{}{path}", self.address.trim_end_matches('/'))
    }
}

pub(super) struct Connectors {
    common: Rc<Common>,
    connectors: Rc<Table<Connector>>,
    workers: Rc<Table<Worker>>,
    runs: Rc<Table<Run>>,
    offsets: Rc<Table<String>>,
    /// By worker, on the instance that is in charge.
    contacts: RefCell<HashMap<String, Rc<Contact>>>,
    defining: Mutex<()>,
    scheduling: Mutex<()>,
}

impl Connectors {
    pub(super) fn start(common: &Rc<Common>, registry: &Rc<Registry>) -> Rc<Self> {
        let this = Rc::new(Self {
            common: Rc::clone(common),
            connectors: Table::new(registry, "connectors", CONNECTORS_MAX),
            workers: Table::new(registry, "workers", 1000),
            runs: Table::new(registry, "runs", 2 * CONNECTORS_MAX),
            offsets: Table::new(registry, "offsets", 100_000),
            contacts: RefCell::default(),
            defining: Mutex::default(),
            scheduling: Mutex::default(),
        });
        start_upkeep(&this, async |this| {
            this.common.stats.connectors.set(this.connectors.len() as u64);
            this.common.stats.workers.set(this.live_workers("").len() as u64);
            this.schedule().await
        });
        this
    }

    fn live_workers(&self, prefix: &str) -> Vec<(String, Rc<Worker>)> {
        self.workers.select(prefix, |_, silence| silence < self.common.config.worker_liveness)
    }

    fn is_live(&self, worker: &str) -> bool {
        let liveness = self.common.config.worker_liveness;
        self.workers.get_if(worker, |_, silence| silence < liveness).is_some()
    }

    /// The change is stored by now, and upkeep makes up for a round of scheduling that fails.
    async fn answer(self: &Rc<Self>, status: &str) -> Result<Response, Failure> {
        if self.connectors.len() <= PROMPTLY_SCHEDULED_MAX {
            let _ = self.schedule().await;
        }
        Ok(Response::status(status))
    }

    pub(super) async fn list(&self, visit: &Visit) -> Result<Response, Failure> {
        self.connectors.registry().refresh().await?;
        let row = |(key, connector): (String, Rc<Connector>)| {
            let run = self.runs.get_if(&key, |run, _| self.is_live(&run.worker));
            connector.definition.summary(run.as_ref().map(|run| split_key(&run.worker).1))
        };
        let connectors = self.connectors.select(&visit.visitor().key(""), |_, _| true);
        Ok(Response::ok(connectors.into_iter().map(row).collect()))
    }

    pub(super) async fn put(self: &Rc<Self>, visit: &Visit) -> Result<Response, Failure> {
        let definition = Definition::of(&visit.fields(&mut Parser::default())?)?;
        let (visitor, sink) = (visit.visitor(), definition.sink()?);
        let (key, _lock) = (visitor.key(&definition.id), self.defining.lock().await);
        let before = self.connectors.fetch(&key).await?;
        let same = before.as_ref().filter(|before| before.definition == definition);
        let edition = same.map_or_else(random_id, |same| same.edition.clone());
        // The stock worker only polls. A client that someone else has subscribed is left to them.
        let mut is_subscribed = false;
        if let Some((client, topics)) = sink.clone() {
            is_subscribed = !self.common.link.has_subscriptions(&visitor.caller, &client)
                || self.sinks(&visitor).any(|(other, _)| other == client);
            if is_subscribed {
                self.common
                    .submit(&visitor, subscription(client, topics, Mode::Broadcast, ""))
                    .await?;
            }
        }
        self.connectors.put(&key, &Connector { definition, edition, is_subscribed }).await?;
        if let Some(before) = before {
            self.unsubscribe_sink(&visitor, &before).await?;
        }
        self.answer("created").await
    }

    /// Its offset stays, so that one which is defined again goes on where it was.
    pub(super) async fn delete(self: &Rc<Self>, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, _lock) = (visit.visitor(), self.defining.lock().await);
        let key = visitor.key(visit.query().name("id")?.as_str());
        let Some(connector) = self.connectors.fetch(&key).await? else {
            return Ok(Response::ok(json!({"error": "not found"})));
        };
        self.connectors.remove(&key).await?;
        self.unsubscribe_sink(&visitor, &connector).await?;
        self.answer("deleted").await
    }

    /// The subscriptions that the broker has made for the definitions that there are.
    fn sinks(&self, visitor: &Visitor) -> impl Iterator<Item = (Name, Topics)> {
        let connectors = self.connectors.select(&visitor.key(""), |it, _| it.is_subscribed);
        connectors.into_iter().filter_map(|(_, connector)| connector.definition.sink().ok()?)
    }

    /// For a definition that is no more.
    async fn unsubscribe_sink(
        &self,
        visitor: &Visitor,
        connector: &Connector,
    ) -> Result<(), Failure> {
        let is_spare =
            |sink: &_| connector.is_subscribed && self.sinks(visitor).all(|other| other != *sink);
        if let Some((client, topics)) = connector.definition.sink()?.filter(is_spare) {
            self.common
                .submit(visitor, Request::Unsubscribe { client, topics: Some(topics) })
                .await?;
        }
        Ok(())
    }

    pub(super) async fn list_workers(&self, visit: &Visit) -> Result<Response, Failure> {
        self.workers.registry().refresh().await?;
        let row = |(key, worker): (String, Rc<Worker>)| -> Value {
            json!({"id": split_key(&key).1, "address": worker.address})
        };
        Ok(Response::ok(self.live_workers(&visit.visitor().key("")).into_iter().map(row).collect()))
    }

    pub(super) async fn register(self: &Rc<Self>, visit: &Visit) -> Result<Response, Failure> {
        let (key, _) = self.hear_from_worker(visit).await?;
        // It has just started, and so runs nothing.
        self.contacts.borrow().get(&key).into_iter().for_each(|contact| contact.forget());
        self.answer("registered").await
    }

    pub(super) async fn heartbeat(self: &Rc<Self>, visit: &Visit) -> Result<Response, Failure> {
        match self.hear_from_worker(visit).await? {
            (_, true) => self.answer("ok").await,
            (_, false) => Ok(Response::status("ok")),
        }
    }

    /// Returns its key, and whether it was not live at this address.
    async fn hear_from_worker(&self, visit: &Visit) -> Result<(String, bool), Failure> {
        let (visitor, mut parser) = (self.worker_of(visit)?, Parser::default());
        let fields = visit.fields(&mut parser)?;
        let key = visitor.key(fields.name("id")?.as_str());
        let worker = Worker { address: fields.name("address")?.as_str().into() };
        let is_known = self.workers.get(&key).is_some_and(|known| known.address == worker.address);
        if is_known && self.is_live(&key) {
            self.workers.jot(&key, &worker).await?;
            return Ok((key, false));
        }
        self.common.outbound.check("address", &worker.url("/")).await?;
        self.workers.put(&key, &worker).await?;
        self.contacts.borrow().get(&key).into_iter().for_each(|contact| contact.forget());
        Ok((key, true))
    }

    pub(super) async fn leave(self: &Rc<Self>, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, id) =
            (self.worker_of(visit)?, visit.fields(&mut Parser::default())?.name("id")?);
        self.workers.remove(&visitor.key(id.as_str())).await?;
        self.answer("left").await
    }

    pub(super) async fn offset(&self, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, id) = (self.worker_of(visit)?, visit.query().name("connectorId")?);
        let offset = self.offsets.fetch(&visitor.key(id.as_str())).await?.unwrap_or_default();
        Ok(Response::ok(json!({"connectorId": id.as_str(), "offset": *offset})))
    }

    pub(super) async fn set_offset(&self, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, mut parser) = (self.worker_of(visit)?, Parser::default());
        let fields = visit.fields(&mut parser)?;
        let key = visitor.key(fields.name("connectorId")?.as_str());
        match fields.required("offset")? {
            offset if offset.is_empty() => self.offsets.remove(&key).await?,
            offset => self.offsets.put(&key, &offset.into()).await?,
        }
        Ok(Response::status("ok"))
    }

    /// A worker is sent definitions with their secrets, so the traffic port serves it only when asked to.
    fn worker_of(&self, visit: &Visit) -> Result<Visitor, Failure> {
        let visitor = visit.visitor();
        if !visit.inquiry.is_from_operator && !self.common.config.serves_workers_on_traffic_port {
            let message =
                "this route is on the admin port, unless millrace.connector.traffic.routes is on";
            return Err(Failure::new(404, "not_found", message));
        }
        if !visitor.caller.may(Verb::Publish, &Name::topic(WORKERS_TOPIC)?, "") {
            let message = format!("a worker needs the right to publish to {WORKERS_TOPIC:?}");
            return Err(Failure::forbidden(message));
        }
        Ok(visitor)
    }
}
