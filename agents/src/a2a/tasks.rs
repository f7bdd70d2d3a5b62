//! A task's life: it is stored, sent to its agent, and ends exactly once.

use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_core::lite::{self, Lite};
use millrace_core::{ApiError, ErrorCode, EventBuf, Name, Request, Verb};
use millrace_frontend::{Principal, split_key};
use millrace_gateway::payload::{event_of, random_id, texts, unix_ms};
use serde::{Deserialize, Serialize};

use super::{A2aService, TASKS_MAX, agent_topic, check_segment};

const KEPT_MS: u64 = 24 * 60 * 60 * 1000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// When a table is this full, the oldest quarter of the finished tasks goes early.
const FULLNESS_MAX: f64 = 0.9;
/// After a start, responses that came before it are read before any task times out.
const START_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Task {
    owner: Option<String>,
    pub(super) agent: String,
    pub(super) parent: Option<String>,
    pub(super) context: Option<String>,
    pub(super) created_ms: u64,
    /// When its agent first reported progress.
    pub(super) working_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ending {
    pub(super) state: State,
    /// For a failure, its reason.
    pub(super) output: Option<String>,
    pub(super) at_ms: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    Submitted,
    Working,
    Completed,
    Failed,
    Cancelled,
}

/// A task as it stood at one moment.
#[derive(Clone)]
pub(super) struct Report {
    pub(super) key: String,
    pub(super) task: Rc<Task>,
    pub(super) ending: Option<Rc<Ending>>,
}

impl Report {
    pub(super) fn id(&self) -> &str {
        split_key(&self.key).1
    }

    pub(super) fn state(&self) -> State {
        let open = if self.task.working_ms.is_some() { State::Working } else { State::Submitted };
        self.ending.as_ref().map_or(open, |ending| ending.state)
    }

    pub(super) fn output(&self) -> Option<&str> {
        self.ending.as_ref()?.output.as_deref()
    }

    pub(super) fn updated_ms(&self) -> u64 {
        let ended_ms = self.ending.as_ref().map(|ending| ending.at_ms);
        ended_ms.or(self.task.working_ms).unwrap_or(self.task.created_ms)
    }
}

/// A task that is yet to be stored, with the event that asks its agent.
pub(super) struct Order {
    pub(super) report: Report,
    topic: Name,
    event: EventBuf,
}

impl A2aService {
    pub(super) async fn prepare(
        &self,
        principal: &Principal,
        (agent, message): (&str, &str),
        (parent, context): (Option<&str>, Option<&str>),
    ) -> Result<Order, ApiError> {
        check_segment("targetAgent", agent)?;
        parent.map(|parent| Name::new("parentTaskId", parent)).transpose()?;
        context.map(|context| Name::new("contextId", context)).transpose()?;
        let topic = agent_topic("request", agent)?;
        if !principal.caller.may(Verb::Publish, &topic, topic.as_str()) {
            return Err(ApiError::forbidden(format!("no rule lets you publish to {topic:?}")));
        }
        if !self.knows(principal, agent).await? {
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
        let report = Report { key, task: Rc::new(task), ending: None };
        let event = self.event_about(&report, ("request", "message/send"), &topic, message)?;
        Ok(Order { report, topic, event })
    }

    fn event_about(
        &self,
        report: &Report,
        (purpose, method): (&str, &str),
        topic: &Name,
        data: &str,
    ) -> Result<EventBuf, ApiError> {
        let (source, kind) =
            (format!("gateway/{}", self.id()), format!("org.apache.eventmesh.a2a.task.{purpose}"));
        let attributes = [
            ("id", Some(report.id())),
            ("source", Some(&*source)),
            ("type", Some(&*kind)),
            ("subject", Some(topic.as_str())),
            ("a2amethod", Some(method)),
            ("targetagent", Some(&*report.task.agent)),
            ("protocol", Some("A2A")),
            ("protocolversion", Some("0.3")),
            ("collaborationid", report.task.parent.as_deref()),
            ("a2acontextid", report.task.context.as_deref()),
        ];
        event_of(texts(attributes), data.as_bytes(), self.cx.event_bytes_max())
    }

    /// Returns when the task and its event are durable.
    pub(super) async fn send(
        &self,
        principal: &Principal,
        order: Order,
    ) -> Result<Report, ApiError> {
        let Order { report, topic, event } = order;
        // With a backend, this begins the reading of replies before there can be one.
        self.cx
            .core
            .request(&principal.as_operator(), Request::OpenLite(Lite::task_replies()))
            .await?;
        self.tasks.put(&report.key, &report.task).await?;
        let Err(error) = self.cx.publish_unsigned(principal, topic, event).await else {
            return Ok(report);
        };
        // If this fails too, the task times out.
        let _ = match error.status() {
            ..500 => self.tasks.remove(&report.key).await,
            _ => self.end(&report.key, State::Failed, Some(error.message.clone())).await,
        };
        Err(error)
    }

    pub(super) fn report(&self, key: &str) -> Option<Report> {
        Some(Report { key: key.into(), task: self.tasks.get(key)?, ending: self.endings.get(key) })
    }

    /// Another user's is as unknown as one that never was.
    pub(super) async fn find(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<Option<Report>, ApiError> {
        self.tasks.registry().refresh().await?;
        Ok(self
            .report(&principal.key(id))
            .filter(|report| principal.may_act_for(&report.task.owner)))
    }

    /// The visitor's tasks, the newest first.
    pub(super) async fn all(&self, principal: &Principal) -> Result<Vec<Report>, ApiError> {
        self.tasks.registry().refresh().await?;
        let tasks =
            self.tasks.select(&principal.key(""), |task, _| principal.may_act_for(&task.owner));
        let report =
            |(key, task): (String, _)| Report { ending: self.endings.get(&key), key, task };
        let mut reports = Vec::from_iter(tasks.into_iter().map(report));
        reports.sort_by_key(|report| std::cmp::Reverse(report.task.created_ms));
        Ok(reports)
    }

    /// Changes nothing if the task has ended.
    pub(super) async fn end(
        &self,
        key: &str,
        state: State,
        output: Option<String>,
    ) -> Result<(), ApiError> {
        self.endings.put_if_absent(key, &Ending { state, output, at_ms: unix_ms() }).await
    }

    /// Returns the cancelled task, unless it had ended otherwise or before.
    pub(super) async fn call_off(
        &self,
        principal: &Principal,
        report: &Report,
    ) -> Result<Option<Report>, ApiError> {
        if report.ending.is_some() {
            return Ok(None);
        }
        self.end(&report.key, State::Cancelled, None).await?;
        let Some(report) = self.report(&report.key).filter(|it| it.state() == State::Cancelled)
        else {
            return Ok(None);
        };
        let topic = agent_topic("cancel", &report.task.agent)?;
        let events = vec![self.event_about(&report, ("cancel", "tasks/cancel"), &topic, "")?];
        let notice =
            self.cx.core.request(&principal.as_operator(), Request::Publish { topic, events });
        if let Err(error) = notice.await {
            tracing::warn!(task = ?report.id(), %error, "cannot tell an agent that its task is cancelled");
        }
        Ok(Some(report))
    }

    pub(super) async fn time_out_tasks(&self) -> Result<(), ApiError> {
        let timeout = self.cx.config.task_timeout;
        if self.started.elapsed() < START_GRACE.min(timeout) {
            return Ok(());
        }
        let latest_ms = unix_ms().saturating_sub(timeout.as_millis() as u64);
        // Those that have ended behind an open one must not pile up.
        if self.open.borrow().len() > 2 * TASKS_MAX {
            self.open.borrow_mut().retain(|(_, key)| self.tasks.get(key).is_some());
        }
        let oldest = || self.open.borrow().first().cloned();
        while let Some(entry) = oldest() {
            if self.report(&entry.1).is_some_and(|report| report.ending.is_none()) {
                if entry.0 >= latest_ms {
                    break;
                }
                let reason =
                    format!("the agent did not respond in {}", humantime::format_duration(timeout));
                self.end(&entry.1, State::Failed, Some(reason)).await?;
                self.cx.stats.tasks_timed_out.add(1);
            }
            self.open.borrow_mut().remove(&entry);
        }
        Ok(())
    }

    pub(super) async fn sweep_tasks(&self) -> Result<(), ApiError> {
        let is_full = self.tasks.fullness().max(self.endings.fullness()) > FULLNESS_MAX;
        if !is_full && self.swept_at.get().is_some_and(|at| at.elapsed() < SWEEP_INTERVAL) {
            return Ok(());
        }
        self.swept_at.set(Some(Instant::now()));
        let mut ended = self.endings.select("", |_, _| true);
        ended.sort_by_key(|(_, ending)| ending.at_ms);
        let expired = ended.partition_point(|(_, ending)| ending.at_ms + KEPT_MS < unix_ms());
        let count = expired.max(if is_full { ended.len().div_ceil(4) } else { 0 });
        let keys = Vec::from_iter(ended.into_iter().take(count).map(|(key, _)| key));
        // In this order, or a crash in between would open them again.
        self.tasks.remove_all(&keys).await?;
        self.endings.remove_all(&keys).await?;
        self.cx.stats.tasks_evicted.add(count - expired);
        Ok(())
    }
}
