//! The ids and topics of A2A tasks, which the gateway and the access rules must read alike.

use crate::{ApiError, Name};

/// Agents answer tasks on topics below this, one for each task.
pub(super) const REPLIES: &str = "a2a/v1/gateway";

/// The id of a task for `agent`. `random` is 32 hex digits.
pub fn id(agent: &str, random: &str) -> String {
    format!("task-{agent}-{random}")
}

/// Where an agent gets its tasks (`request`), or hears that one is not wanted (`cancel`).
pub fn agent_topic(purpose: &str, agent: &str) -> Result<Name, ApiError> {
    Name::topic(&format!("a2a/v1/agent/{purpose}/{agent}"))
}

/// A reply's `a2a/v1/gateway/<status or response>/<gateway>/<task>`. EventMesh's gateway listens on
/// a topic that ends in `+`, and takes this from the subject.
pub fn reply_path<'a>(topic: &'a str, subject: &'a str) -> &'a str {
    if topic.ends_with("/+") { subject } else { topic }
}

pub(crate) fn is_reply(topic: &Name) -> bool {
    topic.as_str().strip_prefix(REPLIES).is_some_and(|rest| rest.starts_with('/'))
}

/// The agent of the task that a [`reply_path`] ends in, if that has an [`id`] which names one.
pub(crate) fn agent_in(path: &str) -> Option<&str> {
    let (agent, random) = path.rsplit('/').next()?.strip_prefix("task-")?.rsplit_once('-')?;
    (random.len() == 32).then_some(agent)
}
