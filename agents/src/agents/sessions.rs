//! Opens, finds, closes and expires sessions.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use millrace_core::{ApiError, ErrorCode, Name, Parser};
use millrace_frontend::{Principal, Response};
use millrace_gateway::payload::random_id;
use millrace_gateway::{Context, Exchange, Table};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::directory::{Agent, Directory, parse_id};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Session {
    pub(super) owner: Option<String>,
    pub(super) client: String,
    pub(super) agent: String,
    pub(super) model: Option<String>,
    /// Selects which of the client's lite topics carries the answers.
    pub(super) generation: u16,
    /// The timeout of the last turn, or `None` if the agent has finished that turn.
    pub(super) unfinished_turn_ms: Option<u64>,
}

pub(super) struct Sessions {
    cx: Rc<Context>,
    directory: Rc<Directory>,
    sessions: Rc<Table<Session>>,
    /// The keys of the sessions whose rows are being removed.
    closing: RefCell<HashSet<String>>,
}

impl Sessions {
    pub(super) fn new(cx: &Rc<Context>, directory: &Rc<Directory>) -> Self {
        Self {
            cx: Rc::clone(cx),
            directory: Rc::clone(directory),
            sessions: Table::with_owners(&cx.registry, "sessions", 100_000, |it| {
                it.owner.as_deref()
            }),
            closing: RefCell::default(),
        }
    }

    pub(super) fn count(&self) -> usize {
        self.sessions.len()
    }

    pub(super) async fn fetch(&self, key: &str) -> Result<Option<Rc<Session>>, ApiError> {
        self.sessions.fetch(key).await
    }

    pub(super) async fn put(&self, key: &str, session: &Session) -> Result<(), ApiError> {
        self.sessions.put(key, session).await
    }

    /// Records that the agent has finished the session's turn, unless the session has closed.
    pub(super) async fn finish_turn(&self, key: &str, session: Session) {
        if self.get_open(key).is_some() {
            let session = Session { unfinished_turn_ms: None, ..session };
            // If this write fails, the next turn only starts a generation that it does not need.
            let _ = self.sessions.put_volatile(key, &session).await;
        }
    }

    pub(super) async fn open(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (parser, principal) = (&mut Parser::default(), exchange.principal());
        let fields = exchange.fields(parser)?;
        let (client, model) = (parse_id(&fields, "clientId")?, fields.filled("model")?);
        model.iter().try_for_each(|model| Name::new("model", model).map(drop))?;
        let agent = self.directory.assign(&principal, &client, model.as_deref()).await?;
        // The access rules rely on this form of the id to find the agent of a chunk.
        let id = format!("{agent}:{}", random_id());
        let body = json!({"sessionId": id, "agentId": agent, "instanceUrl": self.cx.config.url});
        let (owner, model) = (principal.user(), model.map(Into::into));
        let session =
            Session { owner, client, agent, model, generation: 0, unfinished_turn_ms: None };
        self.sessions.put(&principal.key(&id), &session).await?;
        Ok(Response::ok(body))
    }

    pub(super) async fn close(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (exchange.principal(), exchange.param(0));
        let session = self.fetch_owned(&principal, id).await?;
        let key = principal.key(id);
        self.closing.borrow_mut().insert(key.clone());
        let removal = self.sessions.remove(&key).await;
        self.closing.borrow_mut().remove(&key);
        removal?;
        self.directory.release(&principal.key(&session.agent));
        Ok(Response::ok_status("ok"))
    }

    /// Recommends a random instance. Any instance can serve any session, so this spreads them
    /// evenly.
    pub(super) async fn recommend(&self, _: &Exchange) -> Result<Response, ApiError> {
        let config = &self.cx.config;
        let urls = Vec::from_iter(config.cluster.iter().flat_map(|it| it.status.ready_urls()));
        Ok(Response::ok(json!({"instanceUrl": fastrand::choice(&urls).unwrap_or(&config.url)})))
    }

    /// Returns the session. Fails if it is unknown, has expired or belongs to another user.
    pub(super) async fn fetch_owned(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<Session, ApiError> {
        self.sessions.registry().refresh().await?;
        let session =
            self.sessions.get_if(&principal.key(id), |it, idle| !self.has_expired(it, idle));
        let session = session.ok_or_else(unknown_session)?;
        principal.check_owner("sessionId", &session.owner)?;
        Ok(Session::clone(&session))
    }

    /// Returns the session unless it is being closed, since a write would then bring its row back.
    fn get_open(&self, key: &str) -> Option<Rc<Session>> {
        self.sessions.get(key).filter(|_| !self.closing.borrow().contains(key))
    }

    /// Checks that the session is open and that its agent is registered, and returns the agent.
    pub(super) fn check_open(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<Rc<Agent>, ApiError> {
        let session = self.get_open(&principal.key(id)).ok_or_else(unknown_session)?;
        let gone =
            || ApiError::new(ErrorCode::AgentGone, "the session's agent has left; open another");
        self.directory.get(&principal.key(&session.agent)).ok_or_else(gone)
    }

    fn has_expired(&self, session: &Session, idle: Duration) -> bool {
        let turn = Duration::from_millis(session.unfinished_turn_ms.unwrap_or(0));
        idle > self.cx.config.session_idle_expiry + turn
    }

    pub(super) async fn expire(&self) -> Result<(), ApiError> {
        let removed = self.sessions.remove_where("", |it, idle| self.has_expired(it, idle)).await?;
        self.cx.stats.sessions_expired.add(removed);
        Ok(())
    }
}

fn unknown_session() -> ApiError {
    ApiError::new(ErrorCode::UnknownSession, "the session is closed or has expired")
}
