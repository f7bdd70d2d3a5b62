//! What agents say of their tasks. It all lands in one lite topic for each tenant, whose position
//! moves only past what has been stored, so a response that was accepted is never lost.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::lite::task::reply_path;
use millrace_core::lite::{Lite, LitePoll, Reading, StoredEntry};
use millrace_core::{ApiError, ErrorCode, Parser, Parts, Request, is_json};
use millrace_gateway::payload::{CONTENT_TYPE, unix_ms};

use super::A2aService;
use super::tasks::{State, Task};

/// The type of a response that reports a failure.
const FAILURE: &str = "org.apache.eventmesh.a2a.task.failure";
const POLL_MS: u64 = 30_000;
const RETRY: Duration = Duration::from_secs(1);

struct Reply {
    task: String,
    state: State,
    text: String,
}

impl Reply {
    fn of(entry: &StoredEntry) -> Option<Self> {
        let (topic, mut parser) = (entry.topic()?, Parser::default());
        let json = entry.to_event(&mut parser);
        let parts = Parts::of(&mut parser, &json).ok()?;
        let topic = reply_path(&topic, parts.get("subject").unwrap_or_default());
        let state = match topic.split('/').nth(3)? {
            "status" => State::Working,
            "response" if parts.get("type") == Some(FAILURE) => State::Failed,
            "response" => State::Completed,
            _ => return None,
        };
        let is_json = parts.get(CONTENT_TYPE).is_none_or(is_json);
        let string = is_json.then(|| serde_json::from_slice(parts.bytes()).ok()).flatten();
        let text = string.unwrap_or_else(|| String::from_utf8_lossy(parts.bytes()).into());
        Some(Self { task: topic.rsplit('/').next()?.into(), state, text })
    }
}

impl A2aService {
    pub(super) fn open_inbox(self: &Rc<Self>, tenant: &str) {
        if self.inboxes.borrow().contains(tenant) {
            return;
        }
        let (this, tenant) = (Rc::clone(self), tenant.to_owned());
        self.inboxes.borrow_mut().insert(tenant.clone());
        tokio::task::spawn_local(async move {
            let prefix = format!("{tenant}/");
            while this.tasks.has_any(&prefix) && !this.cx.is_draining() {
                if let Err(error) = this.read_inbox(&tenant).await {
                    tracing::debug!(%error, "cannot take in the replies to tasks");
                    tokio::time::sleep(RETRY).await;
                }
            }
            this.inboxes.borrow_mut().remove(&tenant);
        });
    }

    async fn read_inbox(&self, tenant: &str) -> Result<(), ApiError> {
        let (core, operator) = (&self.cx.core, self.cx.operator(tenant));
        let (lite, reading) = (Lite::task_replies(), Reading::Peek);
        let entries =
            core.poll_lite(&operator, LitePoll { lite, reading, max: 256, timeout_ms: POLL_MS });
        let entries = entries.await?;
        // Another instance may have stored a task a moment ago.
        self.tasks.registry().refresh().await?;
        let (mut outcome, mut through) = (Ok(()), None);
        for entry in &entries {
            outcome = self.take_in(tenant, entry).await;
            if outcome.is_err() {
                break;
            }
            through = Some(entry.offset());
        }
        if let Some(through) = through {
            core.request(&operator, Request::PassLite(Lite::task_replies(), through)).await?;
        }
        outcome
    }

    async fn take_in(&self, tenant: &str, entry: &StoredEntry) -> Result<(), ApiError> {
        let open = Reply::of(entry).and_then(|reply| {
            let report = self.report(&format!("{tenant}/{}", reply.task))?;
            report.ending.is_none().then_some((reply, report))
        });
        let Some((Reply { state, text, .. }, report)) = open else {
            self.cx.stats.task_replies_ignored.add(1);
            return Ok(());
        };
        if state != State::Working {
            return match self.end(&report.key, state, Some(text)).await {
                Err(error) if error.code == ErrorCode::TooLarge => {
                    let reason = "the agent's response is too large to keep".into();
                    self.end(&report.key, State::Failed, Some(reason)).await
                }
                outcome => outcome,
            };
        }
        if report.task.working_ms.is_none() {
            let mut task = Task::clone(&report.task);
            task.working_ms = Some(unix_ms());
            self.tasks.put(&report.key, &task).await?;
        }
        self.tell_progress(&report.key, &text);
        Ok(())
    }
}
