//! Which agents the gateway knows: those with a card that has not lapsed, and those that subscribe to
//! their requests.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::{
    Answer, ApiError, ErrorCode, Fields, ListKind, Listing, PageToken, Parser, Request, Verb,
};
use millrace_frontend::{Principal, Response, split_key};
use millrace_gateway::Exchange;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{A2aService, agent_topic, check_segment, shapes};

/// A card that has lapsed can be revived by a heartbeat for this many times its life.
const PURGE_FACTOR: u32 = 60;

/// Its key is `<agent>/<org>/<unit>`.
#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    owner: Option<String>,
    name: Option<String>,
    version: Option<String>,
    description: Option<String>,
    /// As text, since a tree of it could take a hundred times the memory.
    json: Box<RawValue>,
}

fn key_of(principal: &Principal, [org, unit, agent]: [&str; 3]) -> Result<String, ApiError> {
    let segments = [("orgId", org), ("unitId", unit), ("agentId", agent)];
    segments.into_iter().try_for_each(|(field, name)| check_segment(field, name))?;
    Ok(principal.key(&format!("{agent}/{org}/{unit}")))
}

fn key_in_path(exchange: &Exchange) -> Result<String, ApiError> {
    key_of(&exchange.principal(), [0, 1, 2].map(|place| exchange.param(place)))
}

/// Those who may ask an agent, and those who may be it, see its card.
fn may_see(principal: &Principal, agent: &str) -> bool {
    agent_topic("request", agent).is_ok_and(|topic| {
        [Verb::Publish, Verb::Subscribe]
            .iter()
            .any(|verb| principal.caller.may(*verb, &topic, topic.as_str()))
    })
}

fn no_card() -> ApiError {
    ApiError::new(ErrorCode::NotFound, "there is no such card, or it has lapsed")
}

impl A2aService {
    fn card_life(&self) -> Duration {
        2 * self.cx.config.agent_liveness
    }

    /// Clients call an agent by its id or by the name on its card.
    async fn card_of(
        &self,
        principal: &Principal,
        agent: &str,
    ) -> Result<Option<Rc<Card>>, ApiError> {
        self.cards.registry().refresh().await?;
        let by_id = self
            .cards
            .select(&principal.key(&format!("{agent}/")), |_, age| age < self.card_life());
        let is_named =
            |card: &Card, age| age < self.card_life() && card.name.as_deref() == Some(agent);
        let found = by_id
            .into_iter()
            .next()
            .or_else(|| self.cards.select(&principal.key(""), is_named).pop());
        Ok(found.map(|(_, card)| card))
    }

    pub(super) async fn knows(&self, principal: &Principal, agent: &str) -> Result<bool, ApiError> {
        if self.card_of(principal, agent).await?.is_some() {
            return Ok(true);
        }
        let mut topic = agent_topic("request", agent)?;
        if let Some(instance) = &self.cx.config.cluster {
            principal.caller.scope(&mut topic);
            return Ok(instance.has_subscribers(topic));
        }
        let topics = Some(topic.into());
        let listing =
            Listing { of: ListKind::Subscriptions, topics, from: PageToken::default(), max: 1 };
        let answer =
            self.cx.core.request(&principal.as_operator(), Request::List(Box::new(listing)));
        Ok(matches!(answer.await?, Answer::Rows(rows) if !rows.subscriptions.is_empty()))
    }

    async fn own_card(
        &self,
        principal: &Principal,
        key: &str,
    ) -> Result<Option<Rc<Card>>, ApiError> {
        let card = self.cards.fetch(key).await?;
        card.iter().try_for_each(|card| principal.check_owner("the card", &card.owner))?;
        Ok(card)
    }

    pub(crate) async fn put_card(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, key) = (exchange.principal(), key_in_path(exchange)?);
        let mut parser = Parser::default();
        let json = parser.parse(&exchange.request.body)?;
        let fields = Fields::of_object(json)?;
        let text = |name| Some(fields.json(name)?.as_str()?.into_owned());
        let json = RawValue::from_string(json.raw().into())
            .map_err(|it| ApiError::parameter(it.to_string()))?;
        let (name, version, description) = (text("name"), text("version"), text("description"));
        let card = Card { owner: principal.user(), name, version, description, json };
        let name = card.name.as_deref().filter(|name| check_segment("name", name).is_ok());
        for agent in [exchange.param(2)].into_iter().chain(name) {
            let topic = agent_topic("request", agent)?;
            if !principal.caller.may(Verb::Subscribe, &topic, topic.as_str()) {
                return Err(ApiError::forbidden(format!(
                    "no rule lets you subscribe to {topic:?}"
                )));
            }
        }
        self.own_card(&principal, &key).await?;
        self.cards.put(&key, &card).await?;
        Ok(Response::empty())
    }

    pub(crate) async fn get_card(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        self.cards.registry().refresh().await?;
        let is_visible = may_see(&exchange.principal(), exchange.param(2));
        let card = self
            .cards
            .get_if(&key_in_path(exchange)?, |_, age| is_visible && age < self.card_life());
        Ok(Response::new(200, &card.ok_or_else(no_card)?.json))
    }

    pub(crate) async fn delete_card(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let key = key_in_path(exchange)?;
        self.own_card(&exchange.principal(), &key).await?.ok_or_else(no_card)?;
        self.cards.remove(&key).await?;
        Ok(Response::empty())
    }

    pub(crate) async fn list_cards(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let principal = exchange.principal();
        self.cards.registry().refresh().await?;
        let row = |(key, card): (String, Rc<Card>)| {
            let (id, namespace) =
                split_key(&key).1.split_once('/').filter(|(id, _)| may_see(&principal, id))?;
            let Card { name, version, description, .. } = &*card;
            let name = name.as_deref().unwrap_or(id);
            Some(
                json!({"namespace": namespace, "id": id, "name": name, "version": version, "description": description, "status": "online"}),
            )
        };
        let cards = self.cards.select(&principal.key(""), |_, age| age < self.card_life());
        Ok(Response::ok(cards.into_iter().filter_map(row).collect()))
    }

    pub(crate) async fn card_heartbeat(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, mut parser) = (exchange.principal(), Parser::default());
        let fields = exchange.fields(&mut parser)?;
        let [org, unit, agent] = ["orgId", "unitId", "agentId"].map(|name| fields.required(name));
        let key = key_of(&principal, [&org?, &unit?, &agent?])?;
        let Some(card) = self.own_card(&principal, &key).await? else {
            return Ok(Response::ok(
                json!({"ok": false, "error": "the agent has no card; post it again"}),
            ));
        };
        self.cards.put_volatile(&key, &card).await?;
        Ok(Response::ok(json!({"ok": true})))
    }

    /// The card of the public protocol. Its URL is the one by which the client has come.
    pub(crate) async fn public_card(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, agent, config) = (exchange.principal(), exchange.param(0), &self.cx.config);
        check_segment("the agent's name", agent)?;
        if !may_see(&principal, agent) || !self.knows(&principal, agent).await? {
            return Err(ApiError::new(ErrorCode::NotFound, "there is no such agent"));
        }
        let is_secure = config.has_tls || exchange.header("x-forwarded-proto") == Some("https");
        let (scheme, host) = (if is_secure { "https" } else { "http" }, exchange.header("host"));
        let url = format!(
            "{scheme}://{}{}/a2a/agents/{agent}",
            host.unwrap_or("localhost"),
            config.context_path
        );
        let own = self.card_of(&principal, agent).await?;
        let own: Value =
            own.and_then(|card| serde_json::from_str(card.json.get()).ok()).unwrap_or_default();
        Ok(Response::ok(shapes::card(agent, &own, &url, config.a2a_needs_credential)))
    }

    pub(super) async fn purge_cards(&self) -> Result<(), ApiError> {
        let is_gone = |_: &Card, age| age > self.card_life() * PURGE_FACTOR && self.cx.is_leader();
        self.cards.remove_where("", is_gone).await.map(drop)
    }
}
