//! The stored rows of a task, and a snapshot that joins them.

use std::rc::Rc;

use millrace_frontend::split_key;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Task {
    pub(super) owner: Option<String>,
    pub(super) agent: String,
    pub(super) parent: Option<String>,
    pub(super) context: Option<String>,
    pub(super) created_ms: u64,
    /// When the agent first reported progress.
    pub(super) working_ms: Option<u64>,
}

/// How a task ended.
#[derive(Serialize, Deserialize)]
pub(super) struct TaskResult {
    pub(super) state: TaskState,
    /// The agent's response, or the reason for a failure.
    pub(super) output: Option<String>,
    pub(super) at_ms: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum TaskState {
    Submitted,
    Working,
    Completed,
    Failed,
    Cancelled,
}

/// A task and its result, as they were at one moment.
#[derive(Clone)]
pub(super) struct TaskSnapshot {
    pub(super) key: String,
    pub(super) task: Rc<Task>,
    pub(super) result: Option<Rc<TaskResult>>,
}

impl TaskSnapshot {
    pub(super) fn id(&self) -> &str {
        split_key(&self.key).1
    }

    pub(super) fn state(&self) -> TaskState {
        let open =
            if self.task.working_ms.is_some() { TaskState::Working } else { TaskState::Submitted };
        self.result.as_ref().map_or(open, |result| result.state)
    }

    pub(super) fn output(&self) -> Option<&str> {
        self.result.as_ref()?.output.as_deref()
    }

    pub(super) fn updated_ms(&self) -> u64 {
        let ended_ms = self.result.as_ref().map(|result| result.at_ms);
        ended_ms.or(self.task.working_ms).unwrap_or(self.task.created_ms)
    }
}
