//! Brings the workers into line with the definitions.
//!
//! A [`Run`] is stored before its start is sent, and removed when its stop is answered or its worker is
//! dead. A connector has one run at most, so no two live workers are told to run it, whichever instance
//! is in charge and however often that restarts.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use http::{Request, header};
use millrace_core::ApiError;
use millrace_frontend::split_key;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::placement::{home_of, should_move};
use super::{Connectors, Worker};

const CALL_TIMEOUT: Duration = Duration::from_secs(7);
/// A worker is forgotten after this many times the silence that ends its liveness.
const PURGE_FACTOR: u32 = 240;

/// A worker may be running this edition of a connector.
#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) worker: String,
    edition: String,
}

/// How things stand with one worker.
#[derive(Default)]
pub(super) struct Contact {
    /// The connectors whose start it has answered.
    started: RefCell<HashSet<String>>,
    /// The runs that it had when it was taken for dead, with their editions.
    leftovers: RefCell<BTreeMap<String, String>>,
    is_busy: Cell<bool>,
    failed_at: Cell<Option<Instant>>,
    checked_at: Cell<Option<Instant>>,
}

impl Contact {
    pub(super) fn forget(&self) {
        self.started.take();
        self.failed_at.take();
    }
}

/// The keys of the connectors that one worker is to stop, and to be running.
#[derive(Default)]
struct Orders {
    stop: Vec<String>,
    run: Vec<String>,
}

impl Connectors {
    pub(super) async fn schedule(&self) -> Result<(), ApiError> {
        let _lock = self.scheduling.lock().await;
        if !self.cx.is_leader() {
            self.contacts.take();
            return Ok(());
        }
        let patience = self.cx.config.worker_liveness * PURGE_FACTOR;
        self.workers.remove_where("", |_, silence| silence > patience).await?;
        self.contacts.borrow_mut().retain(|worker, _| self.workers.get(worker).is_some());
        // That of a deleted connector waits for its worker, which may come back still running it.
        let orphans = self.runs.select("", |run, _| !self.is_live(&run.worker)).into_iter();
        let orphans = orphans.filter(|(key, run)| {
            self.connectors.get(key).is_some() || self.workers.get(&run.worker).is_none()
        });
        let orphans = orphans.map(|(key, run)| {
            let contact = self.contacts.borrow().get(&run.worker).cloned();
            contact.map(|it| it.leftovers.borrow_mut().insert(key.clone(), run.edition.clone()));
            key
        });
        self.runs.remove_all(&Vec::from_iter(orphans)).await?;

        let mut by_tenant = BTreeMap::<_, Vec<_>>::new();
        for (key, worker) in self.live_workers("") {
            by_tenant.entry(format!("{}/", split_key(&key).0)).or_default().push((key, worker));
        }
        for (prefix, workers) in by_tenant {
            self.place(&prefix, &workers).await?;
            for (orders, worker) in self.orders(&prefix, &workers).into_iter().zip(workers) {
                self.start_tending(worker, orders);
            }
        }
        Ok(())
    }

    async fn place(&self, prefix: &str, workers: &[(String, Rc<Worker>)]) -> Result<(), ApiError> {
        let connectors = self.connectors.select(prefix, |_, _| true);
        let idle = connectors.iter().filter(|(key, _)| self.runs.get(key).is_none());
        let placings = idle.map(async |(key, connector)| {
            let worker = workers[home_of(split_key(key).1, workers.len())].0.clone();
            self.contacts.borrow().get(&worker).map(|it| it.started.borrow_mut().remove(key));
            self.runs.put(key, &Run { worker, edition: connector.edition.clone() }).await
        });
        try_join_all(placings).await.map(drop)
    }

    fn orders(&self, prefix: &str, workers: &[(String, Rc<Worker>)]) -> Vec<Orders> {
        let mut orders = Vec::from_iter(workers.iter().map(|_| Orders::default()));
        let mut current = Vec::new();
        for (key, run) in self.runs.select(prefix, |_, _| true) {
            let Ok(place) = workers.binary_search_by_key(&&run.worker, |(key, _)| key) else {
                continue;
            };
            match self.connectors.get_if(&key, |connector, _| connector.edition == run.edition) {
                Some(_) => current.push((key, place)),
                None => orders[place].stop.push(key),
            }
        }
        let placed = Vec::from_iter(current.iter().map(|(key, place)| (split_key(key).1, *place)));
        for (moves, (key, place)) in should_move(&placed, workers.len()).into_iter().zip(current) {
            let Orders { stop, run } = &mut orders[place];
            (if moves { stop } else { run }).push(key);
        }
        orders
    }

    /// Each worker has a task of its own, so one that hangs delays no other.
    fn start_tending(&self, (key, worker): (String, Rc<Worker>), orders: Orders) {
        let contact = Rc::clone(self.contacts.borrow_mut().entry(key.clone()).or_default());
        if contact.is_busy.replace(true) {
            return;
        }
        let this = self.this.upgrade().expect("a method is running");
        tokio::task::spawn_local(async move {
            let rest = this.cx.config.worker_liveness / 3;
            let is_due =
                |at: &Cell<Option<Instant>>| at.get().is_none_or(|at| at.elapsed() >= rest);
            if is_due(&contact.failed_at) && !this.tend((&key, &worker), &contact, orders).await {
                contact.failed_at.set(Some(Instant::now()));
            }
            if is_due(&contact.checked_at)
                && contact.checked_at.replace(Some(Instant::now())).is_some()
            {
                this.check(&key, &worker, &contact).await;
            }
            contact.is_busy.set(false);
        });
    }

    /// Returns whether the worker did all that it was told.
    async fn tend(
        &self,
        (own, worker): (&str, &Worker),
        contact: &Contact,
        orders: Orders,
    ) -> bool {
        // A slow worker may be taken for dead between two calls.
        let is_its = |key: &str| self.runs.get_if(key, |run, _| run.worker == own).is_some();
        let mut is_done = true;
        for (key, edition) in contact.leftovers.clone().take() {
            let is_current =
                self.runs.get_if(&key, |run, _| run.worker == own && run.edition == edition);
            if is_current.is_none() && self.stop(worker, &key).await != Some(true) {
                return false;
            }
            contact.leftovers.borrow_mut().remove(&key);
        }
        for key in orders.stop {
            let Some(is_stopped) = self.stop(worker, &key).await else { return false };
            is_done &= is_stopped && is_its(&key) && self.runs.remove(&key).await.is_ok();
            contact.started.borrow_mut().remove(&key);
        }
        for key in orders.run {
            let is_wanted = |_: &_| is_its(&key) && !contact.started.borrow().contains(&key);
            let Some(connector) = self.connectors.get(&key).filter(is_wanted) else { continue };
            let definition = json!(connector.definition);
            let Some(is_started) = self.order(worker, "start", definition).await else {
                return false;
            };
            contact.started.borrow_mut().extend(is_started.then_some(key));
            is_done &= is_started;
        }
        is_done
    }

    async fn stop(&self, worker: &Worker, connector: &str) -> Option<bool> {
        self.order(worker, "stop", json!({"id": split_key(connector).1})).await
    }

    /// Returns whether the worker obeyed, unless it could not be asked.
    async fn order(&self, worker: &Worker, verb: &str, body: serde_json::Value) -> Option<bool> {
        let request = Request::post(worker.url(&format!("/control/{verb}")))
            .header(header::CONTENT_TYPE, "application/json");
        let request = request.body(body.to_string().into()).ok().filter(|_| self.cx.is_leader())?;
        let (obeyed, cause) = match self.cx.http.call(request, CALL_TIMEOUT).await {
            Ok(answer) => (Some(answer.status().is_success()), answer.status().to_string()),
            Err(error) => (None, format!("{error:#}")),
        };
        if obeyed != Some(true) {
            self.cx.stats.worker_calls_failed.add(1);
            let (connector, worker) = (body["id"].as_str().unwrap_or_default(), &worker.address);
            tracing::warn!(
                ?connector,
                ?worker,
                ?cause,
                "cannot {verb} a connector; it will be tried again"
            );
        }
        obeyed
    }

    /// Asks what a worker is running: it may have restarted, or been taken for dead.
    async fn check(&self, key: &str, worker: &Worker, contact: &Contact) -> Option<()> {
        #[derive(Deserialize)]
        struct Status {
            id: String,
            running: Option<bool>,
        }
        let request = Request::get(worker.url("/control/status")).body(Vec::new()).ok()?;
        let answer = self.cx.http.call(request, CALL_TIMEOUT).await.ok()?;
        let statuses: Vec<Status> = serde_json::from_slice(answer.body()).ok()?;
        let running = statuses.into_iter().filter(|status| status.running != Some(false));
        let running: HashSet<_> =
            running.map(|it| format!("{}/{}", split_key(key).0, it.id)).collect();
        contact.started.borrow_mut().retain(|connector| running.contains(connector));
        for connector in running {
            if self.runs.get_if(&connector, |run, _| run.worker != key).is_some() {
                self.stop(worker, &connector).await?;
            }
        }
        Some(())
    }
}
