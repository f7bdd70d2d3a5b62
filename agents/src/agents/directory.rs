//! Which agents there are, and which of them a new session gets.

use std::cell::Cell;
use std::time::Duration;

use millrace_core::lite::Traffic;
use millrace_core::{ApiError, ErrorCode, Fields, Parser, Request, Verb};
use millrace_frontend::{Principal, Response, split_key};
use millrace_gateway::Exchange;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Agents, id_in, prompts_of};

const BINDING_LIFE: Duration = Duration::from_secs(30 * 60);
/// An agent is removed after this many times the silence that ends its liveness.
const PURGE_FACTOR: u32 = 120;
const CAPABILITIES_MAX: usize = 512;
const CAPABILITIES_BYTES_MAX: usize = 16 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Agent {
    pub(super) owner: Option<String>,
    capabilities: Vec<String>,
    capacity: u32,
    is_ready: bool,
    /// Its last report, with the sessions that this instance has opened and closed since.
    pub(super) load: Cell<u32>,
}

fn count_in(fields: &Fields<'_>, name: &str) -> Result<Option<u32>, ApiError> {
    fields.number(name, 0..=i32::MAX as u32)
}

impl Agents {
    pub(crate) async fn register(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (parser, principal) = (&mut Parser::default(), exchange.principal());
        let fields = exchange.fields(parser)?;
        let (id, capabilities) = (id_in(&fields, "agentId")?, fields.texts("capabilities")?);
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
            capacity: count_in(&fields, "capacity")?.unwrap_or(100),
            is_ready: false,
            load: Cell::new(0),
        };
        principal.caller.check_lite(Verb::Subscribe, &prompts_of(&id)?)?;
        self.own_agent(&principal, &id).await?;
        self.cx.submit(&principal, Request::OpenLite(prompts_of(&id)?)).await?;
        self.agents.put(&principal.key(&id), &agent).await?;
        let (prompts, answers) = (Traffic::Prompts.parent(), Traffic::Answers.parent());
        Ok(Response::ok(json!({"parent": prompts, "clientParent": answers})))
    }

    pub(crate) async fn ready(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (key, agent) = self.named_agent(exchange).await?;
        self.agents.put(&key, &Agent { is_ready: true, ..agent.ok_or_else(unknown)? }).await?;
        Ok(Response::ok_status("ok"))
    }

    pub(crate) async fn heartbeat(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let load = count_in(&exchange.fields(&mut Parser::default())?, "activeSessions")?;
        let (key, agent) = self.named_agent(exchange).await?;
        let load = Cell::new(load.unwrap_or(0));
        self.agents.put_volatile(&key, &Agent { load, ..agent.ok_or_else(unknown)? }).await?;
        Ok(Response::ok_status("ok"))
    }

    pub(crate) async fn unregister(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        if let (key, Some(_)) = self.named_agent(exchange).await? {
            self.agents.remove(&key).await?;
            self.bindings
                .remove_where(&exchange.principal().key(""), |agent, _| *agent == key)
                .await?;
        }
        Ok(Response::ok_status("ok"))
    }

    async fn named_agent(&self, exchange: &Exchange) -> Result<(String, Option<Agent>), ApiError> {
        let (id, principal) =
            (id_in(&exchange.fields(&mut Parser::default())?, "agentId")?, exchange.principal());
        Ok((principal.key(&id), self.own_agent(&principal, &id).await?))
    }

    async fn own_agent(&self, principal: &Principal, id: &str) -> Result<Option<Agent>, ApiError> {
        let agent = self.agents.fetch(&principal.key(id)).await?;
        agent.iter().try_for_each(|agent| principal.check_owner("agentId", &agent.owner))?;
        Ok(agent.as_deref().cloned())
    }

    /// Returns the id of the agent for a new session, whose load it raises.
    pub(super) async fn find_agent(
        &self,
        principal: &Principal,
        client: &str,
        model: Option<&str>,
    ) -> Result<String, ApiError> {
        self.agents.registry().refresh().await?;
        let is_free = |agent: &Agent, silence| {
            let Agent { capabilities, .. } = agent;
            let fits = |model| capabilities.is_empty() || capabilities.iter().any(|it| it == model);
            agent.is_ready
                && silence < self.cx.config.agent_liveness
                && agent.load.get() < agent.capacity
                && model.is_none_or(fits)
        };
        let may_prompt = |key: &str| {
            prompts_of(split_key(key).1)
                .and_then(|it| principal.caller.check_lite(Verb::Publish, &it))
        };
        let bound = self.bindings.get_if(&principal.key(client), |_, age| age < BINDING_LIFE);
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
        // A client without a binding only loses its preference.
        let _ = self.bindings.put_volatile(&principal.key(client), key).await;
        Ok(split_key(key).1.to_owned())
    }

    pub(super) async fn expire_agents(&self) -> Result<(), ApiError> {
        let patience = self.cx.config.agent_liveness * PURGE_FACTOR;
        let removed = self.agents.remove_where("", |_, silence| silence > patience).await?;
        self.cx.stats.agents_expired.add(removed);
        self.bindings.remove_where("", |_, age| age > BINDING_LIFE).await.map(drop)
    }
}

fn unknown() -> ApiError {
    ApiError::new(ErrorCode::UnknownAgent, "agentId is not registered")
}
