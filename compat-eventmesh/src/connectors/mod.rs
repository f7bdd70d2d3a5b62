//! Connectors. The broker runs none: it keeps their definitions and offsets, and tells worker
//! processes which ones to run.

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
use self::scheduler::{Contact, Run};
use crate::subscribers::subscription;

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

/// The service that keeps connectors and assigns them to workers.
pub struct Connectors {
    /// For the tasks that a handler starts.
    this: Weak<Self>,
    cx: Rc<Context>,
    connectors: Rc<Table<Connector>>,
    workers: Rc<Table<Worker>>,
    runs: Rc<Table<Run>>,
    offsets: Rc<Table<String>>,
    /// By worker, on the instance that is in charge.
    contacts: RefCell<HashMap<String, Rc<Contact>>>,
    defining: Mutex<()>,
    scheduling: Mutex<()>,
}

impl Service for Connectors {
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
            runs: Table::new(registry, "runs", 2 * CONNECTORS_MAX),
            offsets: Table::new(registry, "offsets", 100_000),
            contacts: RefCell::default(),
            defining: Mutex::default(),
            scheduling: Mutex::default(),
        });
        start_maintenance(&this, async |this| {
            this.cx.stats.connectors.set(this.connectors.len() as u64);
            this.cx.stats.workers.set(this.live_workers("").len() as u64);
            this.schedule().await
        });
        this
    }
}

impl Connectors {
    fn live_workers(&self, prefix: &str) -> Vec<(String, Rc<Worker>)> {
        self.workers.select(prefix, |_, silence| silence < self.cx.config.worker_liveness)
    }

    fn is_live(&self, worker: &str) -> bool {
        let liveness = self.cx.config.worker_liveness;
        self.workers.get_if(worker, |_, silence| silence < liveness).is_some()
    }

    /// The change is stored by now, and upkeep makes up for a round of scheduling that fails.
    async fn answer(&self, status: &str) -> Result<Response, ApiError> {
        if self.connectors.len() <= PROMPTLY_SCHEDULED_MAX {
            let _ = self.schedule().await;
        }
        Ok(Response::ok_status(status))
    }

    pub(super) async fn list(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        self.connectors.registry().refresh().await?;
        let row = |(key, connector): (String, Rc<Connector>)| {
            let run = self.runs.get_if(&key, |run, _| self.is_live(&run.worker));
            connector.definition.summary(run.as_ref().map(|run| split_key(&run.worker).1))
        };
        let connectors = self.connectors.select(&exchange.principal().key(""), |_, _| true);
        Ok(Response::ok(connectors.into_iter().map(row).collect()))
    }

    pub(super) async fn put(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let definition = Definition::of(&exchange.fields(&mut Parser::default())?)?;
        let (principal, sink) = (exchange.principal(), definition.sink()?);
        let (key, _lock) = (principal.key(&definition.id), self.defining.lock().await);
        let before = self.connectors.fetch(&key).await?;
        let same = before.as_ref().filter(|before| before.definition == definition);
        let edition = same.map_or_else(random_id, |same| same.edition.clone());
        // The stock worker only polls. A client that someone else has subscribed is left to them.
        let mut is_subscribed = false;
        if let Some((client, topics)) = sink.clone() {
            is_subscribed = !self.cx.core.has_subscriptions(&principal.caller, &client)
                || self.sinks(&principal).any(|(other, _)| other == client);
            if is_subscribed {
                self.cx
                    .submit(&principal, subscription(client, topics, Mode::Broadcast, ""))
                    .await?;
            }
        }
        self.connectors.put(&key, &Connector { definition, edition, is_subscribed }).await?;
        if let Some(before) = before {
            self.unsubscribe_sink(&principal, &before).await?;
        }
        self.answer("created").await
    }

    /// Its offset stays, so that one which is defined again goes on where it was.
    pub(super) async fn delete(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, _lock) = (exchange.principal(), self.defining.lock().await);
        let key = principal.key(exchange.query().name("id")?.as_str());
        let Some(connector) = self.connectors.fetch(&key).await? else {
            return Ok(Response::ok(json!({"error": "not found"})));
        };
        self.connectors.remove(&key).await?;
        self.unsubscribe_sink(&principal, &connector).await?;
        self.answer("deleted").await
    }

    /// The subscriptions that the broker has made for the definitions that there are.
    fn sinks(&self, principal: &Principal) -> impl Iterator<Item = (Name, Topics)> {
        let connectors = self.connectors.select(&principal.key(""), |it, _| it.is_subscribed);
        connectors.into_iter().filter_map(|(_, connector)| connector.definition.sink().ok()?)
    }

    /// For a definition that is no more.
    async fn unsubscribe_sink(
        &self,
        principal: &Principal,
        connector: &Connector,
    ) -> Result<(), ApiError> {
        let is_spare =
            |sink: &_| connector.is_subscribed && self.sinks(principal).all(|other| other != *sink);
        if let Some((client, topics)) = connector.definition.sink()?.filter(is_spare) {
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
        let (key, _) = self.hear_from_worker(exchange).await?;
        // It has just started, and so runs nothing.
        self.contacts.borrow().get(&key).into_iter().for_each(|contact| contact.forget());
        self.answer("registered").await
    }

    pub(super) async fn heartbeat(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        match self.hear_from_worker(exchange).await? {
            (_, true) => self.answer("ok").await,
            (_, false) => Ok(Response::ok_status("ok")),
        }
    }

    /// Returns its key, and whether it was not live at this address.
    async fn hear_from_worker(&self, exchange: &Exchange) -> Result<(String, bool), ApiError> {
        let (principal, mut parser) = (self.worker_of(exchange)?, Parser::default());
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
        self.contacts.borrow().get(&key).into_iter().for_each(|contact| contact.forget());
        Ok((key, true))
    }

    pub(super) async fn leave(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) =
            (self.worker_of(exchange)?, exchange.fields(&mut Parser::default())?.name("id")?);
        self.workers.remove(&principal.key(id.as_str())).await?;
        self.answer("left").await
    }

    pub(super) async fn offset(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (self.worker_of(exchange)?, exchange.query().name("connectorId")?);
        let offset = self.offsets.fetch(&principal.key(id.as_str())).await?.unwrap_or_default();
        Ok(Response::ok(json!({"connectorId": id.as_str(), "offset": *offset})))
    }

    pub(super) async fn set_offset(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, mut parser) = (self.worker_of(exchange)?, Parser::default());
        let fields = exchange.fields(&mut parser)?;
        let key = principal.key(fields.name("connectorId")?.as_str());
        match fields.required("offset")? {
            offset if offset.is_empty() => self.offsets.remove(&key).await?,
            offset => self.offsets.put(&key, &offset.into()).await?,
        }
        Ok(Response::ok_status("ok"))
    }

    /// A worker is sent definitions with their secrets, so the traffic port serves it only when asked to.
    fn worker_of(&self, exchange: &Exchange) -> Result<Principal, ApiError> {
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
