//! Starts and stops connectors on the workers, so that they match the definitions.
//!
//! An [`Assignment`] is stored before its start command is sent, and is removed when its stop
//! command succeeds or its worker is dead. A connector has at most one assignment, so no two live
//! workers are told to run it, whichever instance is the leader and however often it restarts.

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

use super::placement::{preferred_worker, should_move};
use super::{ConnectorService, Worker};

const CALL_TIMEOUT: Duration = Duration::from_secs(7);
/// A worker is removed after this many liveness timeouts without a heartbeat.
const PURGE_FACTOR: u32 = 240;

/// Records that a worker may be running this revision of a connector.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub(super) worker: String,
    #[serde(rename = "edition")]
    revision: String,
}

/// What the leader knows about one worker.
#[derive(Default)]
pub(super) struct WorkerState {
    /// The connectors whose start the worker has confirmed.
    started: RefCell<HashSet<String>>,
    /// The connectors that the worker had when it was declared dead, with their revisions.
    stale: RefCell<BTreeMap<String, String>>,
    is_busy: Cell<bool>,
    failed_at: Cell<Option<Instant>>,
    checked_at: Cell<Option<Instant>>,
}

impl WorkerState {
    pub(super) fn reset(&self) {
        self.started.take();
        self.failed_at.take();
    }
}

/// The keys of the connectors that one worker must stop, and of those that it must be running.
#[derive(Default)]
struct Plan {
    stop: Vec<String>,
    start: Vec<String>,
}

impl ConnectorService {
    pub(super) async fn schedule(&self) -> Result<(), ApiError> {
        let _lock = self.scheduling_lock.lock().await;
        if !self.cx.is_leader() {
            self.worker_states.take();
            return Ok(());
        }
        let age_max = self.cx.config.worker_liveness * PURGE_FACTOR;
        self.workers.remove_where("", |_, age| age > age_max).await?;
        self.worker_states.borrow_mut().retain(|worker, _| self.workers.get(worker).is_some());
        // The assignment of a deleted connector is kept for its worker, which may come back still
        // running it.
        let orphans = self.assignments.select("", |it, _| !self.is_live(&it.worker)).into_iter();
        let orphans = orphans.filter(|(key, assignment)| {
            self.connectors.get(key).is_some() || self.workers.get(&assignment.worker).is_none()
        });
        let orphans = orphans.map(|(key, assignment)| {
            let state = self.worker_states.borrow().get(&assignment.worker).cloned();
            state.map(|it| it.stale.borrow_mut().insert(key.clone(), assignment.revision.clone()));
            key
        });
        self.assignments.remove_all(&Vec::from_iter(orphans)).await?;

        let mut by_tenant = BTreeMap::<_, Vec<_>>::new();
        for (key, worker) in self.live_workers("") {
            by_tenant.entry(format!("{}/", split_key(&key).0)).or_default().push((key, worker));
        }
        for (prefix, workers) in by_tenant {
            self.assign(&prefix, &workers).await?;
            for (plan, worker) in self.plans(&prefix, &workers).into_iter().zip(workers) {
                self.spawn_reconcile(worker, plan);
            }
        }
        Ok(())
    }

    async fn assign(&self, prefix: &str, workers: &[(String, Rc<Worker>)]) -> Result<(), ApiError> {
        let connectors = self.connectors.select(prefix, |_, _| true);
        let idle = connectors.iter().filter(|(key, _)| self.assignments.get(key).is_none());
        let writes = idle.map(async |(key, connector)| {
            let worker = workers[preferred_worker(split_key(key).1, workers.len())].0.clone();
            self.worker_states.borrow().get(&worker).map(|it| it.started.borrow_mut().remove(key));
            self.assignments
                .put(key, &Assignment { worker, revision: connector.revision.clone() })
                .await
        });
        try_join_all(writes).await.map(drop)
    }

    fn plans(&self, prefix: &str, workers: &[(String, Rc<Worker>)]) -> Vec<Plan> {
        let mut plans = Vec::from_iter(workers.iter().map(|_| Plan::default()));
        let mut current = Vec::new();
        for (key, assignment) in self.assignments.select(prefix, |_, _| true) {
            let Ok(index) = workers.binary_search_by_key(&&assignment.worker, |(key, _)| key)
            else {
                continue;
            };
            match self
                .connectors
                .get_if(&key, |connector, _| connector.revision == assignment.revision)
            {
                Some(_) => current.push((key, index)),
                None => plans[index].stop.push(key),
            }
        }
        let placed = Vec::from_iter(current.iter().map(|(key, index)| (split_key(key).1, *index)));
        for (moves, (key, index)) in should_move(&placed, workers.len()).into_iter().zip(current) {
            let Plan { stop, start } = &mut plans[index];
            (if moves { stop } else { start }).push(key);
        }
        plans
    }

    /// Spawns the task that reconciles one worker. Each worker has its own task, so one that hangs
    /// delays no other.
    fn spawn_reconcile(&self, (key, worker): (String, Rc<Worker>), plan: Plan) {
        let state = Rc::clone(self.worker_states.borrow_mut().entry(key.clone()).or_default());
        if state.is_busy.replace(true) {
            return;
        }
        let this = self.this.upgrade().expect("a method is running");
        tokio::task::spawn_local(async move {
            let interval = this.cx.config.worker_liveness / 3;
            let is_due =
                |at: &Cell<Option<Instant>>| at.get().is_none_or(|at| at.elapsed() >= interval);
            if is_due(&state.failed_at) && !this.reconcile((&key, &worker), &state, plan).await {
                state.failed_at.set(Some(Instant::now()));
            }
            if is_due(&state.checked_at) && state.checked_at.replace(Some(Instant::now())).is_some()
            {
                this.check_status(&key, &worker, &state).await;
            }
            state.is_busy.set(false);
        });
    }

    /// Sends a worker the commands of its plan. Returns whether all of them succeeded.
    async fn reconcile(
        &self,
        (worker_key, worker): (&str, &Worker),
        state: &WorkerState,
        plan: Plan,
    ) -> bool {
        // A slow worker may be declared dead between two calls.
        let is_assigned =
            |key: &str| self.assignments.get_if(key, |it, _| it.worker == worker_key).is_some();
        let mut is_done = true;
        for (key, revision) in state.stale.clone().take() {
            let is_current = self
                .assignments
                .get_if(&key, |it, _| it.worker == worker_key && it.revision == revision);
            if is_current.is_none() && self.stop(worker, &key).await != Some(true) {
                return false;
            }
            state.stale.borrow_mut().remove(&key);
        }
        for key in plan.stop {
            let Some(is_stopped) = self.stop(worker, &key).await else { return false };
            is_done &=
                is_stopped && is_assigned(&key) && self.assignments.remove(&key).await.is_ok();
            state.started.borrow_mut().remove(&key);
        }
        for key in plan.start {
            let is_wanted = |_: &_| is_assigned(&key) && !state.started.borrow().contains(&key);
            let Some(connector) = self.connectors.get(&key).filter(is_wanted) else { continue };
            let definition = json!(connector.definition);
            let Some(is_started) = self.send_command(worker, "start", definition).await else {
                return false;
            };
            state.started.borrow_mut().extend(is_started.then_some(key));
            is_done &= is_started;
        }
        is_done
    }

    async fn stop(&self, worker: &Worker, connector: &str) -> Option<bool> {
        self.send_command(worker, "stop", json!({"id": split_key(connector).1})).await
    }

    /// Sends a control command. Returns whether the worker accepted it, or `None` if it could not
    /// be sent or got no response.
    async fn send_command(
        &self,
        worker: &Worker,
        command: &str,
        body: serde_json::Value,
    ) -> Option<bool> {
        let request = Request::post(worker.url(&format!("/control/{command}")))
            .header(header::CONTENT_TYPE, "application/json");
        let request = request.body(body.to_string().into()).ok().filter(|_| self.cx.is_leader())?;
        let (accepted, cause) = match self.cx.http.call(request, CALL_TIMEOUT).await {
            Ok(response) => (Some(response.status().is_success()), response.status().to_string()),
            Err(error) => (None, format!("{error:#}")),
        };
        if accepted != Some(true) {
            self.cx.stats.worker_calls_failed.add(1);
            let (connector, worker) = (body["id"].as_str().unwrap_or_default(), &worker.address);
            tracing::warn!(
                ?connector,
                ?worker,
                ?cause,
                "cannot {command} a connector; it will be tried again"
            );
        }
        accepted
    }

    /// Asks a worker what it is running, since it may have restarted or been declared dead. Stops
    /// any connector that is now assigned to another worker.
    async fn check_status(&self, key: &str, worker: &Worker, state: &WorkerState) -> Option<()> {
        #[derive(Deserialize)]
        struct Status {
            id: String,
            running: Option<bool>,
        }
        let request = Request::get(worker.url("/control/status")).body(Vec::new()).ok()?;
        let response = self.cx.http.call(request, CALL_TIMEOUT).await.ok()?;
        let statuses: Vec<Status> = serde_json::from_slice(response.body()).ok()?;
        let running = statuses.into_iter().filter(|status| status.running != Some(false));
        let running: HashSet<_> =
            running.map(|it| format!("{}/{}", split_key(key).0, it.id)).collect();
        state.started.borrow_mut().retain(|connector| running.contains(connector));
        for connector in running {
            if self.assignments.get_if(&connector, |it, _| it.worker != key).is_some() {
                self.stop(worker, &connector).await?;
            }
        }
        Some(())
    }
}
