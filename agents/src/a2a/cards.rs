//! Agent cards. An agent is known if it has a card that has not expired, or if it subscribes to its
//! request topic.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::lite::task::agent_topic;
use millrace_core::{
    Answer, ApiError, ErrorCode, Fields, ListKind, Listing, PageToken, Parser, Request, Verb,
};
use millrace_frontend::{Principal, Response, split_key};
use millrace_gateway::{Context, Exchange, Table};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::messages;

const SEGMENT_BYTES_MAX: usize = 128;

/// A heartbeat can renew an expired card until the card is this many times as old as its TTL.
const PURGE_FACTOR: u32 = 60;

/// A stored agent card. Its key is `<agent>/<org>/<unit>`.
#[derive(Serialize, Deserialize)]
struct Card {
    owner: Option<String>,
    name: Option<String>,
    version: Option<String>,
    description: Option<String>,
    /// The card is kept as text, since a parsed tree could take a hundred times the memory.
    json: Box<RawValue>,
}

/// Checks that `name` can be one level of a topic. The error calls it `field`.
pub(super) fn check_segment(field: &str, name: &str) -> Result<(), ApiError> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=SEGMENT_BYTES_MAX).contains(&name.len()) && name.bytes().all(is_legal) {
        return Ok(());
    }
    Err(ApiError::parameter(format!(
        "{field} must be 1 to {SEGMENT_BYTES_MAX} letters, digits and ._-"
    )))
}

fn card_key(principal: &Principal, [org, unit, agent]: [&str; 3]) -> Result<String, ApiError> {
    let segments = [("orgId", org), ("unitId", unit), ("agentId", agent)];
    segments.into_iter().try_for_each(|(field, name)| check_segment(field, name))?;
    Ok(principal.key(&format!("{agent}/{org}/{unit}")))
}

fn key_in_path(exchange: &Exchange) -> Result<String, ApiError> {
    card_key(&exchange.principal(), [0, 1, 2].map(|index| exchange.param(index)))
}

/// A card is visible to whoever may publish or subscribe to the agent's request topic.
fn may_see(principal: &Principal, agent: &str) -> bool {
    agent_topic("request", agent).is_ok_and(|topic| {
        [Verb::Publish, Verb::Subscribe]
            .iter()
            .any(|verb| principal.caller.may(*verb, &topic, topic.as_str()))
    })
}

fn card_not_found() -> ApiError {
    ApiError::new(ErrorCode::NotFound, "there is no such card, or it has lapsed")
}

pub(super) struct Cards {
    cx: Rc<Context>,
    cards: Rc<Table<Card>>,
}

impl Cards {
    pub(super) fn new(cx: &Rc<Context>) -> Self {
        Self {
            cx: Rc::clone(cx),
            cards: Table::with_owners(&cx.registry, "cards", 10_000, |it| it.owner.as_deref()),
        }
    }

    fn ttl(&self) -> Duration {
        2 * self.cx.config.agent_liveness
    }

    /// Finds an unexpired card by the agent's id, or else by the name on the card.
    async fn find(&self, principal: &Principal, agent: &str) -> Result<Option<Rc<Card>>, ApiError> {
        self.cards.registry().refresh().await?;
        let by_id =
            self.cards.select(&principal.key(&format!("{agent}/")), |_, age| age < self.ttl());
        let is_named = |card: &Card, age| age < self.ttl() && card.name.as_deref() == Some(agent);
        let found = by_id
            .into_iter()
            .next()
            .or_else(|| self.cards.select(&principal.key(""), is_named).pop());
        Ok(found.map(|(_, card)| card))
    }

    pub(super) async fn is_known(
        &self,
        principal: &Principal,
        agent: &str,
    ) -> Result<bool, ApiError> {
        if self.find(principal, agent).await?.is_some() {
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

    /// Returns the card at `key`, if there is one. Fails if it belongs to another user.
    async fn fetch_owned(
        &self,
        principal: &Principal,
        key: &str,
    ) -> Result<Option<Rc<Card>>, ApiError> {
        let card = self.cards.fetch(key).await?;
        card.iter().try_for_each(|card| principal.check_owner("the card", &card.owner))?;
        Ok(card)
    }

    pub(super) async fn put(&self, exchange: &Exchange) -> Result<Response, ApiError> {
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
        self.fetch_owned(&principal, &key).await?;
        self.cards.put(&key, &card).await?;
        Ok(Response::empty())
    }

    pub(super) async fn get(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        self.cards.registry().refresh().await?;
        let is_visible = may_see(&exchange.principal(), exchange.param(2));
        let card =
            self.cards.get_if(&key_in_path(exchange)?, |_, age| is_visible && age < self.ttl());
        Ok(Response::new(200, &card.ok_or_else(card_not_found)?.json))
    }

    pub(super) async fn delete(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let key = key_in_path(exchange)?;
        self.fetch_owned(&exchange.principal(), &key).await?.ok_or_else(card_not_found)?;
        self.cards.remove(&key).await?;
        Ok(Response::empty())
    }

    pub(super) async fn list(&self, exchange: &Exchange) -> Result<Response, ApiError> {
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
        let cards = self.cards.select(&principal.key(""), |_, age| age < self.ttl());
        Ok(Response::ok(cards.into_iter().filter_map(row).collect()))
    }

    pub(super) async fn heartbeat(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, mut parser) = (exchange.principal(), Parser::default());
        let fields = exchange.fields(&mut parser)?;
        let [org, unit, agent] = ["orgId", "unitId", "agentId"].map(|name| fields.required(name));
        let key = card_key(&principal, [&org?, &unit?, &agent?])?;
        let Some(card) = self.fetch_owned(&principal, &key).await? else {
            return Ok(Response::ok(
                json!({"ok": false, "error": "the agent has no card; post it again"}),
            ));
        };
        self.cards.put_volatile(&key, &card).await?;
        Ok(Response::ok(json!({"ok": true})))
    }

    /// Serves the card in the form of the public protocol. Its URL is the one that the client used.
    pub(super) async fn get_public(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, agent, config) = (exchange.principal(), exchange.param(0), &self.cx.config);
        check_segment("the agent's name", agent)?;
        if !may_see(&principal, agent) || !self.is_known(&principal, agent).await? {
            return Err(ApiError::new(ErrorCode::NotFound, "there is no such agent"));
        }
        let is_secure = config.has_tls || exchange.header("x-forwarded-proto") == Some("https");
        let (scheme, host) = (if is_secure { "https" } else { "http" }, exchange.header("host"));
        let url = format!(
            "{scheme}://{}{}/a2a/agents/{agent}",
            host.unwrap_or("localhost"),
            config.context_path
        );
        let posted = self.find(&principal, agent).await?;
        let posted: Value =
            posted.and_then(|card| serde_json::from_str(card.json.get()).ok()).unwrap_or_default();
        Ok(Response::ok(messages::card(agent, &posted, &url, config.a2a_needs_credential)))
    }

    pub(super) async fn purge(&self) -> Result<(), ApiError> {
        let is_gone = |_: &Card, age| age > self.ttl() * PURGE_FACTOR && self.cx.is_leader();
        self.cards.remove_where("", is_gone).await.map(drop)
    }
}
