//! The lifecycle of tasks. Each is stored, is sent to its agent, and ends exactly once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_core::lite::task::agent_topic;
use millrace_core::lite::{self, Lite};
use millrace_core::{ApiError, ErrorCode, EventBuf, Name, Request, Verb};
use millrace_frontend::Principal;
use millrace_gateway::payload::{event_of, random_id, texts, unix_ms};
use millrace_gateway::{Context, Table};

use super::cards::{Cards, check_segment};
use super::task::{Task, TaskResult, TaskSnapshot, TaskState};

const TASKS_MAX: usize = 100_000;
/// How long a task is kept after it has ended.
const RETENTION_MS: u64 = 24 * 60 * 60 * 1000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// When a table is this full, the oldest quarter of the ended tasks is removed early.
const FULLNESS_MAX: f64 = 0.9;
/// No task times out this soon after a start, so that the responses from before it are read first.
const START_GRACE: Duration = Duration::from_secs(10);

/// A task that is validated but not yet stored, with the request event for its agent.
pub(super) struct PendingTask {
    pub(super) snapshot: TaskSnapshot,
    topic: Name,
    event: EventBuf,
}

/// The id by which agents and clients know this service.
pub(super) fn gateway_id(cx: &Context) -> String {
    format!("gateway-{}", cx.config.a2a_port.unwrap_or_default())
}

pub(super) struct Tasks {
    cx: Rc<Context>,
    tasks: Rc<Table<Task>>,
    /// Results have their own table, so that the first one written for a task wins.
    results: Rc<Table<TaskResult>>,
    /// The creation times and keys of the tasks that had no result when they last changed.
    open: RefCell<BTreeSet<(u64, String)>>,
    started: Instant,
    swept_at: Cell<Option<Instant>>,
}

impl Tasks {
    pub(super) fn new(cx: &Rc<Context>) -> Self {
        let registry = if cx.config.shares_tasks { &cx.registry } else { &cx.local_registry };
        Self {
            cx: Rc::clone(cx),
            tasks: Table::with_owners(registry, "tasks", TASKS_MAX, |it| it.owner.as_deref()),
            results: Table::new(registry, "endings", 2 * TASKS_MAX),
            open: RefCell::default(),
            started: Instant::now(),
            swept_at: Cell::default(),
        }
    }

    /// Calls `listener` with the key of each task or result that changes.
    pub(super) fn on_change(&self, listener: impl Fn(&str) + Clone + 'static) {
        self.tasks.on_change(listener.clone());
        self.results.on_change(listener);
    }

    /// Catches up with what other instances have stored.
    pub(super) async fn refresh(&self) -> Result<(), ApiError> {
        self.tasks.registry().refresh().await
    }

    pub(super) fn has_any(&self, prefix: &str) -> bool {
        self.tasks.has_any(prefix)
    }

    /// Validates a new task and builds its request event. Nothing is stored yet.
    pub(super) async fn prepare(
        &self,
        cards: &Cards,
        principal: &Principal,
        (agent, message): (&str, &str),
        (parent, context): (Option<&str>, Option<&str>),
    ) -> Result<PendingTask, ApiError> {
        check_segment("targetAgent", agent)?;
        parent.map(|parent| Name::new("parentTaskId", parent)).transpose()?;
        context.map(|context| Name::new("contextId", context)).transpose()?;
        let topic = agent_topic("request", agent)?;
        if !principal.caller.may(Verb::Publish, &topic, topic.as_str()) {
            return Err(ApiError::forbidden(format!("no rule lets you publish to {topic:?}")));
        }
        if !cards.is_known(principal, agent).await? {
            let message =
                format!("the agent {agent:?} has no card, and does not subscribe to {topic:?}");
            return Err(ApiError::new(ErrorCode::UnknownTargetAgent, message));
        }
        let task = Task {
            owner: principal.user(),
            agent: agent.into(),
            parent: parent.map(Into::into),
            context: context.map(Into::into),
            created_ms: unix_ms(),
            working_ms: None,
        };
        let key = principal.key(&lite::task::id(agent, &random_id()));
        let snapshot = TaskSnapshot { key, task: Rc::new(task), result: None };
        let event = self.task_event(&snapshot, ("request", "message/send"), &topic, message)?;
        Ok(PendingTask { snapshot, topic, event })
    }

    fn task_event(
        &self,
        snapshot: &TaskSnapshot,
        (purpose, method): (&str, &str),
        topic: &Name,
        data: &str,
    ) -> Result<EventBuf, ApiError> {
        let (source, kind) = (
            format!("gateway/{}", gateway_id(&self.cx)),
            format!("org.apache.eventmesh.a2a.task.{purpose}"),
        );
        let attributes = [
            ("id", Some(snapshot.id())),
            ("source", Some(&*source)),
            ("type", Some(&*kind)),
            ("subject", Some(topic.as_str())),
            ("a2amethod", Some(method)),
            ("targetagent", Some(&*snapshot.task.agent)),
            ("protocol", Some("A2A")),
            ("protocolversion", Some("0.3")),
            ("collaborationid", snapshot.task.parent.as_deref()),
            ("a2acontextid", snapshot.task.context.as_deref()),
        ];
        event_of(texts(attributes), data.as_bytes(), self.cx.event_bytes_max())
    }

    /// Stores the task and publishes its event. Returns when both are durable.
    pub(super) async fn send(
        &self,
        principal: &Principal,
        pending: PendingTask,
    ) -> Result<TaskSnapshot, ApiError> {
        let PendingTask { snapshot, topic, event } = pending;
        // With a backend, opening the topic starts the reading of replies before any can exist.
        self.cx
            .core
            .request(&principal.as_operator(), Request::OpenLite(Lite::task_replies()))
            .await?;
        self.tasks.put(&snapshot.key, &snapshot.task).await?;
        let Err(error) = self.cx.publish_unsigned(principal, topic, event).await else {
            return Ok(snapshot);
        };
        // If this fails too, the task times out.
        let _ = match error.status() {
            ..500 => self.tasks.remove(&snapshot.key).await,
            _ => self.end(&snapshot.key, TaskState::Failed, Some(error.message.clone())).await,
        };
        Err(error)
    }

    pub(super) fn snapshot(&self, key: &str) -> Option<TaskSnapshot> {
        Some(TaskSnapshot {
            key: key.into(),
            task: self.tasks.get(key)?,
            result: self.results.get(key),
        })
    }

    pub(super) fn result(&self, key: &str) -> Option<Rc<TaskResult>> {
        self.results.get(key)
    }

    /// Finds a task by its id. Another user's task is treated as if it did not exist.
    pub(super) async fn find(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<Option<TaskSnapshot>, ApiError> {
        self.refresh().await?;
        Ok(self
            .snapshot(&principal.key(id))
            .filter(|snapshot| principal.may_act_for(&snapshot.task.owner)))
    }

    /// Returns the principal's tasks, the newest first.
    pub(super) async fn list(&self, principal: &Principal) -> Result<Vec<TaskSnapshot>, ApiError> {
        self.refresh().await?;
        let tasks =
            self.tasks.select(&principal.key(""), |task, _| principal.may_act_for(&task.owner));
        let snapshot =
            |(key, task): (String, _)| TaskSnapshot { result: self.results.get(&key), key, task };
        let mut snapshots = Vec::from_iter(tasks.into_iter().map(snapshot));
        snapshots.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.task.created_ms));
        Ok(snapshots)
    }

    /// Stores the time of the agent's first progress report. Later reports change nothing.
    pub(super) async fn mark_working(&self, snapshot: &TaskSnapshot) -> Result<(), ApiError> {
        if snapshot.task.working_ms.is_none() {
            let task = Task { working_ms: Some(unix_ms()), ..Task::clone(&snapshot.task) };
            self.tasks.put(&snapshot.key, &task).await?;
        }
        Ok(())
    }

    /// Stores the task's result, unless it already has one.
    pub(super) async fn end(
        &self,
        key: &str,
        state: TaskState,
        output: Option<String>,
    ) -> Result<(), ApiError> {
        self.results.put_if_absent(key, &TaskResult { state, output, at_ms: unix_ms() }).await
    }

    /// Cancels a task and notifies its agent. Returns `None` if the task had already ended, or if
    /// another result was stored first.
    pub(super) async fn cancel(
        &self,
        principal: &Principal,
        snapshot: &TaskSnapshot,
    ) -> Result<Option<TaskSnapshot>, ApiError> {
        if snapshot.result.is_some() {
            return Ok(None);
        }
        self.end(&snapshot.key, TaskState::Cancelled, None).await?;
        let Some(snapshot) =
            self.snapshot(&snapshot.key).filter(|it| it.state() == TaskState::Cancelled)
        else {
            return Ok(None);
        };
        let topic = agent_topic("cancel", &snapshot.task.agent)?;
        let events = vec![self.task_event(&snapshot, ("cancel", "tasks/cancel"), &topic, "")?];
        let publish = self.cx.core.request(
            &principal.as_operator(),
            Request::Publish { topic, events: events.into_iter().collect() },
        );
        if let Err(error) = publish.await {
            tracing::warn!(task = ?snapshot.id(), %error, "cannot notify an agent that its task is cancelled");
        }
        Ok(Some(snapshot))
    }

    /// Has the task checked for a timeout from now on, unless it has ended.
    pub(super) fn schedule_timeout(&self, snapshot: &TaskSnapshot) {
        if snapshot.result.is_none() {
            self.open.borrow_mut().insert((snapshot.task.created_ms, snapshot.key.clone()));
        }
    }

    /// Times out and removes old tasks. If instances share their tasks, only the leader does so.
    pub(super) async fn maintain(&self) -> Result<(), ApiError> {
        self.cx.stats.tasks.set(self.tasks.len() as u64);
        if self.cx.is_leader() || !self.tasks.registry().is_shared() {
            self.time_out().await?;
            self.sweep().await?;
        }
        Ok(())
    }

    async fn time_out(&self) -> Result<(), ApiError> {
        let timeout = self.cx.config.task_timeout;
        if self.started.elapsed() < START_GRACE.min(timeout) {
            return Ok(());
        }
        let cutoff_ms = unix_ms().saturating_sub(timeout.as_millis() as u64);
        // The loop below stops at the oldest open task, so ended tasks behind it could pile up.
        if self.open.borrow().len() > 2 * TASKS_MAX {
            self.open.borrow_mut().retain(|(_, key)| self.tasks.get(key).is_some());
        }
        let oldest = || self.open.borrow().first().cloned();
        while let Some(entry) = oldest() {
            if self.snapshot(&entry.1).is_some_and(|snapshot| snapshot.result.is_none()) {
                if entry.0 >= cutoff_ms {
                    break;
                }
                let reason =
                    format!("the agent did not respond in {}", humantime::format_duration(timeout));
                self.end(&entry.1, TaskState::Failed, Some(reason)).await?;
                self.cx.stats.tasks_timed_out.add(1);
            }
            self.open.borrow_mut().remove(&entry);
        }
        Ok(())
    }

    async fn sweep(&self) -> Result<(), ApiError> {
        let is_full = self.tasks.fullness().max(self.results.fullness()) > FULLNESS_MAX;
        if !is_full && self.swept_at.get().is_some_and(|at| at.elapsed() < SWEEP_INTERVAL) {
            return Ok(());
        }
        self.swept_at.set(Some(Instant::now()));
        let mut ended = self.results.select("", |_, _| true);
        ended.sort_by_key(|(_, result)| result.at_ms);
        let expired = ended.partition_point(|(_, result)| result.at_ms + RETENTION_MS < unix_ms());
        let count = expired.max(if is_full { ended.len().div_ceil(4) } else { 0 });
        let keys = Vec::from_iter(ended.into_iter().take(count).map(|(key, _)| key));
        // The tasks go first. Otherwise a crash between the two steps would reopen them.
        self.tasks.remove_all(&keys).await?;
        self.results.remove_all(&keys).await?;
        self.cx.stats.tasks_evicted.add(count - expired);
        Ok(())
    }
}
