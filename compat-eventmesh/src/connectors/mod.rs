//! Connectors. The broker does not run them: it stores their definitions and offsets, and assigns
//! them to worker processes.

mod definition;
mod placement;
mod scheduler;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use millrace_core::{ApiError, ErrorCode, Mode, Name, Parser, Request, Topics, Verb};
use millrace_frontend::{Port, Principal, Response, RouteKind, split_key};
use millrace_gateway::payload::random_id;
use millrace_gateway::{Context, Exchange, Routes, Service, Table, start_maintenance};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::definition::Definition;
use self::scheduler::{Assignment, WorkerState};
use crate::subscribers::subscribe_request;

const CONNECTORS_MAX: usize = 10_000;
/// A scheduling round visits every connector. With more connectors than this, a change waits for
/// the next maintenance round.
const IMMEDIATE_SCHEDULING_MAX: usize = 100;
/// On the traffic port, a worker is whoever may publish to this topic.
const WORKERS_TOPIC: &str = "connectors";

#[derive(Serialize, Deserialize)]
struct Connector {
    definition: Definition,
    /// A random id that changes whenever the definition does.
    #[serde(rename = "edition")]
    revision: String,
    /// Whether the broker has created the subscription of the connector's sink.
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

/// The service that keeps connectors and assigns them to workers.
pub struct ConnectorService {
    /// Lets a handler, which has only `&self`, spawn tasks that own the service.
    this: Weak<Self>,
    cx: Rc<Context>,
    connectors: Rc<Table<Connector>>,
    workers: Rc<Table<Worker>>,
    assignments: Rc<Table<Assignment>>,
    offsets: Rc<Table<String>>,
    /// The state of each worker, by its key. Only the leader keeps this.
    worker_states: RefCell<HashMap<String, Rc<WorkerState>>>,
    definition_lock: Mutex<()>,
    scheduling_lock: Mutex<()>,
}

impl Service for ConnectorService {
    #[rustfmt::skip]
    fn routes(routes: &mut Routes<'_, Self>) {
        use {Port::*, RouteKind::*};
        routes.add(Traffic, "POST",   "/admin/connector-workers/heartbeat", Control, Self::heartbeat);
        routes.add(Traffic, "POST",   "/admin/connector-workers/leave",     Control, Self::leave);
        routes.add(Traffic, "GET",    "/connector/offset",                  Read,    Self::offset);
        routes.add(Traffic, "POST",   "/connector/offset",                  Control, Self::set_offset);
        routes.add(Admin,   "GET",    "/admin/connectors",                  Read,    Self::list);
        routes.add(Admin,   "POST",   "/admin/connectors",                  Control, Self::put);
        routes.add(Admin,   "DELETE", "/admin/connectors",                  Control, Self::delete);
        routes.add(Admin,   "GET",    "/admin/connector-workers",           Read,    Self::list_workers);
        routes.add(Admin,   "POST",   "/admin/connector-workers/register",  Control, Self::register);
        routes.add(Admin,   "POST",   "/admin/connector-workers/heartbeat", Control, Self::heartbeat);
        routes.add(Admin,   "POST",   "/admin/connector-workers/leave",     Control, Self::leave);
        routes.add(Admin,   "GET",    "/connector/offset",                  Read,    Self::offset);
        routes.add(Admin,   "POST",   "/connector/offset",                  Control, Self::set_offset);
    }

    fn start(cx: &Rc<Context>) -> Rc<Self> {
        let registry = &cx.registry;
        let this = Rc::new_cyclic(|this| Self {
            this: Weak::clone(this),
            cx: Rc::clone(cx),
            connectors: Table::new(registry, "connectors", CONNECTORS_MAX),
            workers: Table::new(registry, "workers", 1000),
            assignments: Table::new(registry, "runs", 2 * CONNECTORS_MAX),
            offsets: Table::new(registry, "offsets", 100_000),
            worker_states: RefCell::default(),
            definition_lock: Mutex::default(),
            scheduling_lock: Mutex::default(),
        });
        start_maintenance(&this, async |this| {
            this.cx.stats.connectors.set(this.connectors.len() as u64);
            this.cx.stats.workers.set(this.live_workers("").len() as u64);
            this.schedule().await
        });
        this
    }
}

impl ConnectorService {
    fn live_workers(&self, prefix: &str) -> Vec<(String, Rc<Worker>)> {
        self.workers.select(prefix, |_, age| age < self.cx.config.worker_liveness)
    }

    fn is_live(&self, worker: &str) -> bool {
        let liveness = self.cx.config.worker_liveness;
        self.workers.get_if(worker, |_, age| age < liveness).is_some()
    }

    /// Runs a scheduling round and responds. The change is already stored, so if the round fails,
    /// maintenance repeats it.
    async fn schedule_and_respond(&self, status: &str) -> Result<Response, ApiError> {
        if self.connectors.len() <= IMMEDIATE_SCHEDULING_MAX {
            let _ = self.schedule().await;
        }
        Ok(Response::ok_status(status))
    }

    pub(super) async fn list(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        self.connectors.registry().refresh().await?;
        let row = |(key, connector): (String, Rc<Connector>)| {
            let assignment = self.assignments.get_if(&key, |it, _| self.is_live(&it.worker));
            connector.definition.summary(assignment.as_ref().map(|it| split_key(&it.worker).1))
        };
        let connectors = self.connectors.select(&exchange.principal().key(""), |_, _| true);
        Ok(Response::ok(connectors.into_iter().map(row).collect()))
    }

    pub(super) async fn put(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let definition = Definition::parse(&exchange.fields(&mut Parser::default())?)?;
        let (principal, sink) = (exchange.principal(), definition.sink()?);
        let (key, _lock) = (principal.key(&definition.id), self.definition_lock.lock().await);
        let before = self.connectors.fetch(&key).await?;
        let same = before.as_ref().filter(|before| before.definition == definition);
        let revision = same.map_or_else(random_id, |same| same.revision.clone());
        // EventMesh's worker only polls, so the broker subscribes for it. A client that someone
        // else has subscribed is left alone.
        let mut is_subscribed = false;
        if let Some((client, topics)) = sink.clone() {
            is_subscribed = !self.cx.core.has_subscriptions(&principal.caller, &client)
                || self.sinks(&principal).any(|(other, _)| other == client);
            if is_subscribed {
                self.cx
                    .submit(&principal, subscribe_request(client, topics, Mode::Broadcast, ""))
                    .await?;
            }
        }
        self.connectors.put(&key, &Connector { definition, revision, is_subscribed }).await?;
        if let Some(before) = before {
            self.unsubscribe_sink(&principal, &before).await?;
        }
        self.schedule_and_respond("created").await
    }

    /// Deletes a connector. Its offset is kept, so that it resumes there if it is defined again.
    pub(super) async fn delete(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, _lock) = (exchange.principal(), self.definition_lock.lock().await);
        let key = principal.key(exchange.query().name("id")?.as_str());
        let Some(connector) = self.connectors.fetch(&key).await? else {
            return Ok(Response::ok(json!({"error": "not found"})));
        };
        self.connectors.remove(&key).await?;
        self.unsubscribe_sink(&principal, &connector).await?;
        self.schedule_and_respond("deleted").await
    }

    /// Returns the sink subscriptions that the broker has created for the current definitions.
    fn sinks(&self, principal: &Principal) -> impl Iterator<Item = (Name, Topics)> {
        let connectors = self.connectors.select(&principal.key(""), |it, _| it.is_subscribed);
        connectors.into_iter().filter_map(|(_, connector)| connector.definition.sink().ok()?)
    }

    /// Removes the sink subscription of a deleted or replaced definition, unless another one uses
    /// it.
    async fn unsubscribe_sink(
        &self,
        principal: &Principal,
        connector: &Connector,
    ) -> Result<(), ApiError> {
        let is_unused =
            |sink: &_| connector.is_subscribed && self.sinks(principal).all(|other| other != *sink);
        if let Some((client, topics)) = connector.definition.sink()?.filter(is_unused) {
            self.cx
                .submit(principal, Request::Unsubscribe { client, topics: Some(topics) })
                .await?;
        }
        Ok(())
    }

    pub(super) async fn list_workers(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        self.workers.registry().refresh().await?;
        let row = |(key, worker): (String, Rc<Worker>)| -> Value {
            json!({"id": split_key(&key).1, "address": worker.address})
        };
        Ok(Response::ok(
            self.live_workers(&exchange.principal().key("")).into_iter().map(row).collect(),
        ))
    }

    pub(super) async fn register(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (key, _) = self.record_heartbeat(exchange).await?;
        // The worker has just started, so it runs no connectors.
        self.worker_states.borrow().get(&key).into_iter().for_each(|state| state.reset());
        self.schedule_and_respond("registered").await
    }

    pub(super) async fn heartbeat(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        match self.record_heartbeat(exchange).await? {
            (_, true) => self.schedule_and_respond("ok").await,
            (_, false) => Ok(Response::ok_status("ok")),
        }
    }

    /// Records a heartbeat. Returns the worker's key, and whether the worker is new, has moved or
    /// was dead.
    async fn record_heartbeat(&self, exchange: &Exchange) -> Result<(String, bool), ApiError> {
        let (principal, mut parser) = (self.authorize_worker(exchange)?, Parser::default());
        let fields = exchange.fields(&mut parser)?;
        let key = principal.key(fields.name("id")?.as_str());
        let worker = Worker { address: fields.name("address")?.as_str().into() };
        let is_known = self.workers.get(&key).is_some_and(|known| known.address == worker.address);
        if is_known && self.is_live(&key) {
            self.workers.put_volatile(&key, &worker).await?;
            return Ok((key, false));
        }
        self.cx.http.check("address", &worker.url("/")).await?;
        self.workers.put(&key, &worker).await?;
        self.worker_states.borrow().get(&key).into_iter().for_each(|state| state.reset());
        Ok((key, true))
    }

    pub(super) async fn leave(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (
            self.authorize_worker(exchange)?,
            exchange.fields(&mut Parser::default())?.name("id")?,
        );
        self.workers.remove(&principal.key(id.as_str())).await?;
        self.schedule_and_respond("left").await
    }

    pub(super) async fn offset(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) =
            (self.authorize_worker(exchange)?, exchange.query().name("connectorId")?);
        let offset = self.offsets.fetch(&principal.key(id.as_str())).await?.unwrap_or_default();
        Ok(Response::ok(json!({"connectorId": id.as_str(), "offset": *offset})))
    }

    pub(super) async fn set_offset(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, mut parser) = (self.authorize_worker(exchange)?, Parser::default());
        let fields = exchange.fields(&mut parser)?;
        let key = principal.key(fields.name("connectorId")?.as_str());
        match fields.required("offset")? {
            offset if offset.is_empty() => self.offsets.remove(&key).await?,
            offset => self.offsets.put(&key, &offset.into()).await?,
        }
        Ok(Response::ok_status("ok"))
    }

    /// Checks that the caller may act as a worker. Workers receive definitions with their secrets,
    /// so the traffic port serves them only if a setting allows it.
    fn authorize_worker(&self, exchange: &Exchange) -> Result<Principal, ApiError> {
        let principal = exchange.principal();
        if !exchange.request.is_from_operator && !self.cx.config.serves_workers_on_traffic_port {
            let message =
                "this route is on the admin port, unless millrace.connector.traffic.routes is on";
            return Err(ApiError::new(ErrorCode::NotFound, message));
        }
        if !principal.caller.may(Verb::Publish, &Name::topic(WORKERS_TOPIC)?, "") {
            let message = format!("a worker needs the right to publish to {WORKERS_TOPIC:?}");
            return Err(ApiError::forbidden(message));
        }
        Ok(principal)
    }
}
