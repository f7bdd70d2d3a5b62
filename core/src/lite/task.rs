//! The ids and topics of A2A tasks, which the A2A service and the access rules must parse the same
//! way.

use crate::{ApiError, Name};

/// Agents reply on topics below this prefix, one for each task.
pub(super) const REPLIES: &str = "a2a/v1/gateway";

/// The id of a task for `agent`. `random` is 32 hex digits.
pub fn id(agent: &str, random: &str) -> String {
    format!("task-{agent}-{random}")
}

/// The topic on which an agent receives its tasks (`request`) or their cancellations (`cancel`).
pub fn agent_topic(purpose: &str, agent: &str) -> Result<Name, ApiError> {
    Name::topic(&format!("a2a/v1/agent/{purpose}/{agent}"))
}

/// The path of a reply, `a2a/v1/gateway/<status or response>/<gateway>/<task>`. It is usually the
/// topic. EventMesh's own gateway listens on a topic that ends in `+`, and takes the path from the
/// subject.
pub fn reply_path<'a>(topic: &'a str, subject: &'a str) -> &'a str {
    if topic.ends_with("/+") { subject } else { topic }
}

pub(crate) fn is_reply(topic: &Name) -> bool {
    topic.as_str().strip_prefix(REPLIES).is_some_and(|rest| rest.starts_with('/'))
}

/// The agent that is named in the task [`id`] at the end of a [`reply_path`], if any.
pub(crate) fn agent_in(path: &str) -> Option<&str> {
    let (agent, random) = path.rsplit('/').next()?.strip_prefix("task-")?.rsplit_once('-')?;
    (random.len() == 32).then_some(agent)
}
