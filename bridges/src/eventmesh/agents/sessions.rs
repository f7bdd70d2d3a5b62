//! Opens, finds and ends sessions.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::{ApiError, Name, Parser};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::directory::Agent;
use super::{Agents, id_in};
use crate::eventmesh::payload::random_id;
use crate::eventmesh::visit::Visit;
use crate::eventmesh::{Failure, Response, Visitor};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Session {
    pub(super) owner: Option<String>,
    pub(super) client: String,
    pub(super) agent: String,
    pub(super) model: Option<String>,
    /// Says which of the client's lite topics its answers come in.
    pub(super) generation: u16,
    /// The time that its last turn was given, unless the agent has finished that one.
    pub(super) unfinished_turn_ms: Option<u64>,
}

impl Agents {
    pub(crate) async fn open_session(&self, visit: &Visit) -> Result<Response, Failure> {
        let (parser, visitor) = (&mut Parser::default(), visit.visitor());
        let fields = visit.fields(parser)?;
        let (client, model) = (id_in(&fields, "clientId")?, fields.filled("model")?);
        model.iter().try_for_each(|model| Name::new("model", model).map(drop))?;
        let agent = self.find_agent(&visitor, &client, model.as_deref()).await?;
        // The access rules find the agent of a chunk by this form.
        let id = format!("{agent}:{}", random_id());
        let answer =
            json!({"sessionId": id, "agentId": agent, "instanceUrl": self.common.config.url});
        let (owner, model) = (visitor.user(), model.map(Into::into));
        let session =
            Session { owner, client, agent, model, generation: 0, unfinished_turn_ms: None };
        self.sessions.put(&visitor.key(&id), &session).await?;
        Ok(Response::ok(answer))
    }

    pub(crate) async fn close_session(&self, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, id) = (visit.visitor(), visit.param(0));
        let session = self.own_session(&visitor, id).await?;
        let key = visitor.key(id);
        self.closing.borrow_mut().insert(key.clone());
        let removal = self.sessions.remove(&key).await;
        self.closing.borrow_mut().remove(&key);
        removal?;
        if let Some(agent) = self.agents.get(&visitor.key(&session.agent)) {
            agent.load.set(agent.load.get().saturating_sub(1));
        }
        Ok(Response::status("ok"))
    }

    /// Any instance can serve any session, so one at random spreads them evenly.
    pub(crate) async fn recommend(&self, _: &Visit) -> Result<Response, Failure> {
        let config = &self.common.config;
        let urls = Vec::from_iter(config.cluster.iter().flat_map(|it| it.status.able_urls()));
        Ok(Response::ok(json!({"instanceUrl": fastrand::choice(&urls).unwrap_or(&config.url)})))
    }

    pub(super) async fn own_session(
        &self,
        visitor: &Visitor,
        id: &str,
    ) -> Result<Session, Failure> {
        self.sessions.registry().refresh().await?;
        let session =
            self.sessions.get_if(&visitor.key(id), |it, idle| !self.has_expired(it, idle));
        let session = session.ok_or_else(unknown)?;
        visitor.check_owner("sessionId", &session.owner)?;
        Ok(Session::clone(&session))
    }

    /// To write a row that is being removed would bring it back.
    pub(super) fn open_row(&self, key: &str) -> Option<Rc<Session>> {
        self.sessions.get(key).filter(|_| !self.closing.borrow().contains(key))
    }

    /// Returns the session's agent.
    pub(super) fn check_open(&self, visitor: &Visitor, id: &str) -> Result<Rc<Agent>, Failure> {
        let session = self.open_row(&visitor.key(id)).ok_or_else(unknown)?;
        let gone = || Failure::new(503, "agent_gone", "the session's agent has left; open another");
        self.agents.get(&visitor.key(&session.agent)).ok_or_else(gone)
    }

    fn has_expired(&self, session: &Session, idle: Duration) -> bool {
        let turn = Duration::from_millis(session.unfinished_turn_ms.unwrap_or(0));
        idle > self.common.config.session_idle_expiry + turn
    }

    pub(super) async fn expire_sessions(&self) -> Result<(), ApiError> {
        let removed = self.sessions.remove_where("", |it, idle| self.has_expired(it, idle)).await?;
        self.common.stats.sessions_expired.add(removed);
        Ok(())
    }
}

fn unknown() -> Failure {
    Failure::new(404, "unknown_session", "the session is closed or has expired")
}
