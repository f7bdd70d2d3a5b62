//! Opens, finds and ends sessions.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::{ApiError, ErrorCode, Name, Parser};
use millrace_frontend::{Principal, Response};
use millrace_gateway::Exchange;
use millrace_gateway::payload::random_id;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::directory::Agent;
use super::{Agents, id_in};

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
    pub(crate) async fn open_session(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (parser, principal) = (&mut Parser::default(), exchange.principal());
        let fields = exchange.fields(parser)?;
        let (client, model) = (id_in(&fields, "clientId")?, fields.filled("model")?);
        model.iter().try_for_each(|model| Name::new("model", model).map(drop))?;
        let agent = self.find_agent(&principal, &client, model.as_deref()).await?;
        // The access rules find the agent of a chunk by this form.
        let id = format!("{agent}:{}", random_id());
        let answer = json!({"sessionId": id, "agentId": agent, "instanceUrl": self.cx.config.url});
        let (owner, model) = (principal.user(), model.map(Into::into));
        let session =
            Session { owner, client, agent, model, generation: 0, unfinished_turn_ms: None };
        self.sessions.put(&principal.key(&id), &session).await?;
        Ok(Response::ok(answer))
    }

    pub(crate) async fn close_session(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (exchange.principal(), exchange.param(0));
        let session = self.own_session(&principal, id).await?;
        let key = principal.key(id);
        self.closing.borrow_mut().insert(key.clone());
        let removal = self.sessions.remove(&key).await;
        self.closing.borrow_mut().remove(&key);
        removal?;
        if let Some(agent) = self.agents.get(&principal.key(&session.agent)) {
            agent.load.set(agent.load.get().saturating_sub(1));
        }
        Ok(Response::ok_status("ok"))
    }

    /// Any instance can serve any session, so one at random spreads them evenly.
    pub(crate) async fn recommend(&self, _: &Exchange) -> Result<Response, ApiError> {
        let config = &self.cx.config;
        let urls = Vec::from_iter(config.cluster.iter().flat_map(|it| it.status.able_urls()));
        Ok(Response::ok(json!({"instanceUrl": fastrand::choice(&urls).unwrap_or(&config.url)})))
    }

    pub(super) async fn own_session(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<Session, ApiError> {
        self.sessions.registry().refresh().await?;
        let session =
            self.sessions.get_if(&principal.key(id), |it, idle| !self.has_expired(it, idle));
        let session = session.ok_or_else(unknown)?;
        principal.check_owner("sessionId", &session.owner)?;
        Ok(Session::clone(&session))
    }

    /// To write a row that is being removed would bring it back.
    pub(super) fn open_row(&self, key: &str) -> Option<Rc<Session>> {
        self.sessions.get(key).filter(|_| !self.closing.borrow().contains(key))
    }

    /// Returns the session's agent.
    pub(super) fn check_open(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<Rc<Agent>, ApiError> {
        let session = self.open_row(&principal.key(id)).ok_or_else(unknown)?;
        let gone =
            || ApiError::new(ErrorCode::AgentGone, "the session's agent has left; open another");
        self.agents.get(&principal.key(&session.agent)).ok_or_else(gone)
    }

    fn has_expired(&self, session: &Session, idle: Duration) -> bool {
        let turn = Duration::from_millis(session.unfinished_turn_ms.unwrap_or(0));
        idle > self.cx.config.session_idle_expiry + turn
    }

    pub(super) async fn expire_sessions(&self) -> Result<(), ApiError> {
        let removed = self.sessions.remove_where("", |it, idle| self.has_expired(it, idle)).await?;
        self.cx.stats.sessions_expired.add(removed);
        Ok(())
    }
}

fn unknown() -> ApiError {
    ApiError::new(ErrorCode::UnknownSession, "the session is closed or has expired")
}
