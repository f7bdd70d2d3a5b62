//! Reads agents' replies and applies them to their tasks.
//!
//! All replies of a tenant go to one lite topic. Its position advances only past replies whose
//! effect is stored, so a response that was accepted is never lost.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use millrace_core::lite::task::reply_path;
use millrace_core::lite::{Lite, LitePoll, ReadMode, StoredEntry};
use millrace_core::{ApiError, ErrorCode, Parser, Parts, Request, is_json};
use millrace_gateway::Context;
use millrace_gateway::payload::CONTENT_TYPE;

use super::task::TaskState;
use super::tasks::Tasks;
use super::watch::Watchers;

/// The event type of a response that reports a failure.
const FAILURE_TYPE: &str = "org.apache.eventmesh.a2a.task.failure";
const POLL_TIMEOUT_MS: u64 = 30_000;
const RETRY_DELAY: Duration = Duration::from_secs(1);

struct Reply {
    task: String,
    state: TaskState,
    text: String,
}

impl Reply {
    fn parse(entry: &StoredEntry) -> Option<Self> {
        let (topic, mut parser) = (entry.topic()?, Parser::default());
        let json = entry.to_event(&mut parser);
        let parts = Parts::of_json(&mut parser, &json).ok()?;
        let topic = reply_path(&topic, parts.get("subject").unwrap_or_default());
        let state = match topic.split('/').nth(3)? {
            "status" => TaskState::Working,
            "response" if parts.get("type") == Some(FAILURE_TYPE) => TaskState::Failed,
            "response" => TaskState::Completed,
            _ => return None,
        };
        let is_json = parts.get(CONTENT_TYPE).is_none_or(is_json);
        let string = is_json.then(|| serde_json::from_slice(parts.bytes()).ok()).flatten();
        let text = string.unwrap_or_else(|| String::from_utf8_lossy(parts.bytes()).into());
        Some(Self { task: topic.rsplit('/').next()?.into(), state, text })
    }
}

pub(super) struct ReplyReader {
    cx: Rc<Context>,
    tasks: Rc<Tasks>,
    watchers: Rc<Watchers>,
    /// The tenants whose replies are being read.
    tenants: RefCell<HashSet<String>>,
}

impl ReplyReader {
    pub(super) fn new(cx: &Rc<Context>, tasks: &Rc<Tasks>, watchers: &Rc<Watchers>) -> Self {
        Self {
            cx: Rc::clone(cx),
            tasks: Rc::clone(tasks),
            watchers: Rc::clone(watchers),
            tenants: RefCell::default(),
        }
    }

    /// Reads a tenant's replies for as long as it has tasks. Does nothing if they are being read.
    pub(super) fn start(self: &Rc<Self>, tenant: &str) {
        if self.tenants.borrow().contains(tenant) {
            return;
        }
        let (this, tenant) = (Rc::clone(self), tenant.to_owned());
        self.tenants.borrow_mut().insert(tenant.clone());
        tokio::task::spawn_local(async move {
            let prefix = format!("{tenant}/");
            while this.tasks.has_any(&prefix) && !this.cx.is_draining() {
                if let Err(error) = this.read_batch(&tenant).await {
                    tracing::debug!(%error, "cannot read the replies to tasks");
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
            this.tenants.borrow_mut().remove(&tenant);
        });
    }

    async fn read_batch(&self, tenant: &str) -> Result<(), ApiError> {
        let (core, operator) = (&self.cx.core, self.cx.operator(tenant));
        let (lite, reading) = (Lite::task_replies(), ReadMode::Peek);
        let entries = core.poll_lite(
            &operator,
            LitePoll { lite, reading, max: 256, timeout_ms: POLL_TIMEOUT_MS },
        );
        let entries = entries.await?;
        // Another instance may have stored a task a moment ago.
        self.tasks.refresh().await?;
        let (mut outcome, mut last_applied) = (Ok(()), None);
        for entry in &entries {
            outcome = self.apply(tenant, entry).await;
            if outcome.is_err() {
                break;
            }
            last_applied = Some(entry.offset());
        }
        if let Some(last_applied) = last_applied {
            core.request(&operator, Request::AdvanceLite(Lite::task_replies(), last_applied))
                .await?;
        }
        outcome
    }

    async fn apply(&self, tenant: &str, entry: &StoredEntry) -> Result<(), ApiError> {
        let open = Reply::parse(entry).and_then(|reply| {
            let snapshot = self.tasks.snapshot(&format!("{tenant}/{}", reply.task))?;
            snapshot.result.is_none().then_some((reply, snapshot))
        });
        let Some((Reply { state, text, .. }, snapshot)) = open else {
            self.cx.stats.task_replies_ignored.add(1);
            return Ok(());
        };
        if state != TaskState::Working {
            return match self.tasks.end(&snapshot.key, state, Some(text)).await {
                Err(error) if error.code == ErrorCode::TooLarge => {
                    let reason = "the agent's response is too large to keep".into();
                    self.tasks.end(&snapshot.key, TaskState::Failed, Some(reason)).await
                }
                outcome => outcome,
            };
        }
        self.tasks.mark_working(&snapshot).await?;
        self.watchers.notify_progress(&snapshot.key, &text);
        Ok(())
    }
}
