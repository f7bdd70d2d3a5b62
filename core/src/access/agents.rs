//! Keeps one user from writing to or reading from another user's session or task.
//!
//! Session and task ids contain the name of their agent. Any shard of any instance can therefore
//! check a reply against the rules, without the gateway's registry. Only the gateway knows which
//! user registered an agent, so each chunk is also tagged with the user who wrote it.

use super::{Caller, Verb, forbidden};
use crate::lite::{Content, Entry, Lite, SessionLiteKind, task};
use crate::{ApiError, EventRefs, Frame, FrameKind, Name, Parser};

impl Caller {
    /// Refuses access to a session's lite topics through the plain lite routes, which would bypass
    /// the check of the session's owner.
    pub(super) fn check_route(&self, verb: Verb, lite: &Lite) -> Result<(), ApiError> {
        if self.name().is_none() || lite.is_from_session {
            return Ok(());
        }
        let routes = match (lite.session_kind(), verb) {
            (Some(SessionLiteKind::Prompts), Verb::Publish)
            | (Some(SessionLiteKind::Answers), Verb::Subscribe) => "/session/stream",
            (Some(SessionLiteKind::Chunks), _) => "/session/publish and /session/subscribe",
            _ => return Ok(()),
        };
        let (parent, name) = (lite.parent(), lite.name());
        Err(forbidden(format!("{name:?} of {parent:?} belongs to sessions; use {routes}")))
    }

    /// Refuses a chunk whose writer may not act as the session's agent. Tags an accepted entry with
    /// its writer.
    pub(super) fn authorize_chunk(&self, lite: &Lite, entry: &mut Entry) -> Result<(), ApiError> {
        let Some(user) =
            self.name().filter(|_| lite.session_kind() == Some(SessionLiteKind::Answers))
        else {
            return Ok(());
        };
        let parser = &mut Parser::default();
        if let Content::Frame(bytes) = Entry::unwrap(parser, entry.envelope.view())?
            && let Frame { kind: FrameKind::Chunk, parts, .. } = Frame::decode(&mut &bytes[..])?
            && let Some((agent, _)) = parts.get("sid").and_then(|id| id.rsplit_once(':'))
        {
            self.check_lite(Verb::Subscribe, &Lite::of_session(SessionLiteKind::Prompts, agent)?)
                .map_err(|it| {
                forbidden(format!("only the session's agent may write its chunks: {it}"))
            })?;
        }
        entry.set_owner(parser, user.as_str())
    }

    /// Refuses replies to the tasks of an agent whose requests the caller may not read.
    pub(super) fn check_task_replies(
        &self,
        topic: &Name,
        events: EventRefs<'_>,
    ) -> Result<(), ApiError> {
        if !task::is_reply(topic) {
            return Ok(());
        }
        let path_of = |subject| task::reply_path(topic.as_str(), subject);
        for agent in events.map(|event| path_of(event.subject())).filter_map(task::agent_in) {
            let requests = task::agent_topic("request", agent)?;
            if !self.may(Verb::Subscribe, &requests, requests.as_str()) {
                return Err(forbidden(format!(
                    "only the task's agent may reply: no rule lets you subscribe to {requests:?}"
                )));
            }
        }
        Ok(())
    }
}
