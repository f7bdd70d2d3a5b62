//! The registered agents, and the choice of an agent for a new session.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use millrace_core::lite::{Lite, SessionLiteKind};
use millrace_core::{ApiError, ErrorCode, Fields, Name, Parser, Request, Verb};
use millrace_frontend::{Principal, Response, split_key};
use millrace_gateway::{Context, Exchange, Table};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The limit leaves room in a lite topic's name for the prefix and suffix around an id.
const ID_BYTES_MAX: usize = 200;
const BINDING_TTL: Duration = Duration::from_secs(30 * 60);
/// An agent is removed after this many liveness timeouts without a heartbeat.
const PURGE_FACTOR: u32 = 120;
const CAPABILITIES_MAX: usize = 512;
const CAPABILITIES_BYTES_MAX: usize = 16 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Agent {
    pub(super) owner: Option<String>,
    capabilities: Vec<String>,
    capacity: u32,
    is_ready: bool,
    /// The session count of its last heartbeat, adjusted by the sessions that this instance has
    /// opened and closed since.
    load: Cell<u32>,
}

fn parse_count(fields: &Fields<'_>, name: &str) -> Result<Option<u32>, ApiError> {
    fields.number(name, 0..=i32::MAX as u32)
}

pub(super) fn parse_id(fields: &Fields<'_>, field: &str) -> Result<String, ApiError> {
    let id = fields.required(field)?;
    if id.is_empty() || id.len() > ID_BYTES_MAX {
        return Err(ApiError::parameter(format!("{field} must be 1 to {ID_BYTES_MAX} bytes long")));
    }
    Name::new(field, &id).map(|_| id.into_owned())
}

pub(super) fn prompt_topic(agent: &str) -> Result<Lite, ApiError> {
    Lite::of_session(SessionLiteKind::Prompts, agent)
}

pub(super) struct Directory {
    cx: Rc<Context>,
    agents: Rc<Table<Agent>>,
    /// For each `clientId`, the key of the agent that it was last assigned.
    bindings: Rc<Table<String>>,
}

impl Directory {
    pub(super) fn new(cx: &Rc<Context>) -> Self {
        Self {
            cx: Rc::clone(cx),
            agents: Table::with_owners(&cx.registry, "agents", 10_000, |it| it.owner.as_deref()),
            bindings: Table::new(&cx.registry, "bindings", 100_000),
        }
    }

    pub(super) fn count(&self) -> usize {
        self.agents.len()
    }

    pub(super) fn get(&self, key: &str) -> Option<Rc<Agent>> {
        self.agents.get(key)
    }

    /// Lowers an agent's load after one of its sessions has closed.
    pub(super) fn release(&self, key: &str) {
        if let Some(agent) = self.agents.get(key) {
            agent.load.set(agent.load.get().saturating_sub(1));
        }
    }

    pub(super) async fn register(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (parser, principal) = (&mut Parser::default(), exchange.principal());
        let fields = exchange.fields(parser)?;
        let (id, capabilities) = (parse_id(&fields, "agentId")?, fields.texts("capabilities")?);
        let bytes: usize = capabilities.iter().map(|it| it.len()).sum();
        if capabilities.len() > CAPABILITIES_MAX || bytes > CAPABILITIES_BYTES_MAX {
            let message = format!(
                "there may be {CAPABILITIES_MAX} capabilities, of {CAPABILITIES_BYTES_MAX} bytes in all"
            );
            return Err(ApiError::parameter(message));
        }
        let agent = Agent {
            owner: principal.user(),
            capabilities: capabilities.into_iter().map(Into::into).collect(),
            capacity: parse_count(&fields, "capacity")?.unwrap_or(100),
            is_ready: false,
            load: Cell::new(0),
        };
        principal.caller.check_lite(Verb::Subscribe, &prompt_topic(&id)?)?;
        self.fetch_owned(&principal, &id).await?;
        self.cx.submit(&principal, Request::OpenLite(prompt_topic(&id)?)).await?;
        self.agents.put(&principal.key(&id), &agent).await?;
        let (prompts, answers) =
            (SessionLiteKind::Prompts.parent(), SessionLiteKind::Answers.parent());
        Ok(Response::ok(json!({"parent": prompts, "clientParent": answers})))
    }

    pub(super) async fn ready(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (key, agent) = self.agent_in_request(exchange).await?;
        self.agents
            .put(&key, &Agent { is_ready: true, ..agent.ok_or_else(unknown_agent)? })
            .await?;
        Ok(Response::ok_status("ok"))
    }

    pub(super) async fn heartbeat(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let load = parse_count(&exchange.fields(&mut Parser::default())?, "activeSessions")?;
        let (key, agent) = self.agent_in_request(exchange).await?;
        let load = Cell::new(load.unwrap_or(0));
        self.agents.put_volatile(&key, &Agent { load, ..agent.ok_or_else(unknown_agent)? }).await?;
        Ok(Response::ok_status("ok"))
    }

    pub(super) async fn unregister(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        if let (key, Some(_)) = self.agent_in_request(exchange).await? {
            self.agents.remove(&key).await?;
            self.bindings
                .remove_where(&exchange.principal().key(""), |agent, _| *agent == key)
                .await?;
        }
        Ok(Response::ok_status("ok"))
    }

    /// Returns the key of the agent that the request names, and the agent if it is registered.
    async fn agent_in_request(
        &self,
        exchange: &Exchange,
    ) -> Result<(String, Option<Agent>), ApiError> {
        let (id, principal) =
            (parse_id(&exchange.fields(&mut Parser::default())?, "agentId")?, exchange.principal());
        Ok((principal.key(&id), self.fetch_owned(&principal, &id).await?))
    }

    /// Returns the agent, if it is registered. Fails if it belongs to another user.
    async fn fetch_owned(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<Option<Agent>, ApiError> {
        let agent = self.agents.fetch(&principal.key(id)).await?;
        agent.iter().try_for_each(|agent| principal.check_owner("agentId", &agent.owner))?;
        Ok(agent.as_deref().cloned())
    }

    /// Chooses the agent for a new session, raises its load and returns its id. A client keeps its
    /// last agent if it can, and otherwise gets the least loaded one.
    pub(super) async fn assign(
        &self,
        principal: &Principal,
        client: &str,
        model: Option<&str>,
    ) -> Result<String, ApiError> {
        self.agents.registry().refresh().await?;
        let is_free = |agent: &Agent, age| {
            let Agent { capabilities, .. } = agent;
            let fits = |model| capabilities.is_empty() || capabilities.iter().any(|it| it == model);
            agent.is_ready
                && age < self.cx.config.agent_liveness
                && agent.load.get() < agent.capacity
                && model.is_none_or(fits)
        };
        let may_prompt = |key: &str| {
            prompt_topic(split_key(key).1)
                .and_then(|it| principal.caller.check_lite(Verb::Publish, &it))
        };
        let bound = self.bindings.get_if(&principal.key(client), |_, age| age < BINDING_TTL);
        let bound = bound.filter(|key| may_prompt(key).is_ok());
        if let Some((agent, key)) =
            bound.and_then(|key| Some((self.agents.get_if(&key, is_free)?, key)))
        {
            agent.load.set(agent.load.get() + 1);
            return Ok(split_key(&key).1.to_owned());
        }
        let mut free = self.agents.select(&principal.key(""), is_free);
        fastrand::shuffle(&mut free);
        free.sort_by_key(|(_, agent)| agent.load.get());
        let Some((key, agent)) = free.iter().find(|(key, _)| may_prompt(key).is_ok()) else {
            free.first().map(|(key, _)| may_prompt(key)).transpose()?;
            return Err(ApiError::new(
                ErrorCode::NoAgent,
                "no live agent has room and fits the model",
            ));
        };
        agent.load.set(agent.load.get() + 1);
        // If this write fails, the client only loses its preference for this agent.
        let _ = self.bindings.put_volatile(&principal.key(client), key).await;
        Ok(split_key(key).1.to_owned())
    }

    pub(super) async fn expire(&self) -> Result<(), ApiError> {
        let age_max = self.cx.config.agent_liveness * PURGE_FACTOR;
        let removed = self.agents.remove_where("", |_, age| age > age_max).await?;
        self.cx.stats.agents_expired.add(removed);
        self.bindings.remove_where("", |_, age| age > BINDING_TTL).await.map(drop)
    }
}

fn unknown_agent() -> ApiError {
    ApiError::new(ErrorCode::UnknownAgent, "agentId is not registered")
}
