//! Which agents the gateway knows: those with a card that has not lapsed, and those that subscribe to
//! their requests.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::{
    Answer, ApiError, Fields, ListKind, Listing, PageToken, Parser, Request, Verb,
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Gateway, agent_topic, check_segment, shapes};
use crate::eventmesh::host::split_key;
use crate::eventmesh::visit::Visit;
use crate::eventmesh::{Failure, Response, Visitor};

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

fn key_of(visitor: &Visitor, [org, unit, agent]: [&str; 3]) -> Result<String, ApiError> {
    let segments = [("orgId", org), ("unitId", unit), ("agentId", agent)];
    segments.into_iter().try_for_each(|(field, name)| check_segment(field, name))?;
    Ok(visitor.key(&format!("{agent}/{org}/{unit}")))
}

fn key_in_path(visit: &Visit) -> Result<String, ApiError> {
    key_of(&visit.visitor(), [0, 1, 2].map(|place| visit.param(place)))
}

/// Those who may ask an agent, and those who may be it, see its card.
fn may_see(visitor: &Visitor, agent: &str) -> bool {
    agent_topic("request", agent).is_ok_and(|topic| {
        [Verb::Publish, Verb::Subscribe]
            .iter()
            .any(|verb| visitor.caller.may(*verb, &topic, topic.as_str()))
    })
}

fn no_card() -> Failure {
    Failure::new(404, "not_found", "there is no such card, or it has lapsed")
}

impl Gateway {
    fn card_life(&self) -> Duration {
        2 * self.common.config.agent_liveness
    }

    /// Clients call an agent by its id or by the name on its card.
    async fn card_of(&self, visitor: &Visitor, agent: &str) -> Result<Option<Rc<Card>>, ApiError> {
        self.cards.registry().refresh().await?;
        let by_id =
            self.cards.select(&visitor.key(&format!("{agent}/")), |_, age| age < self.card_life());
        let is_named =
            |card: &Card, age| age < self.card_life() && card.name.as_deref() == Some(agent);
        let found = by_id
            .into_iter()
            .next()
            .or_else(|| self.cards.select(&visitor.key(""), is_named).pop());
        Ok(found.map(|(_, card)| card))
    }

    pub(super) async fn knows(&self, visitor: &Visitor, agent: &str) -> Result<bool, ApiError> {
        if self.card_of(visitor, agent).await?.is_some() {
            return Ok(true);
        }
        let mut topic = agent_topic("request", agent)?;
        if let Some(instance) = &self.common.config.cluster {
            visitor.caller.scope(&mut topic);
            return Ok(instance.has_subscribers(topic));
        }
        let topics = Some(topic.into());
        let listing =
            Listing { of: ListKind::Subscriptions, topics, from: PageToken::default(), max: 1 };
        let answer =
            self.common.link.request(&visitor.as_operator(), Request::List(Box::new(listing)));
        Ok(matches!(answer.await?, Answer::Rows(rows) if !rows.subscriptions.is_empty()))
    }

    async fn own_card(&self, visitor: &Visitor, key: &str) -> Result<Option<Rc<Card>>, Failure> {
        let card = self.cards.fetch(key).await?;
        card.iter().try_for_each(|card| visitor.check_owner("the card", &card.owner))?;
        Ok(card)
    }

    pub(crate) async fn put_card(&self, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, key) = (visit.visitor(), key_in_path(visit)?);
        let mut parser = Parser::default();
        let json = parser.parse(&visit.inquiry.body)?;
        let fields = Fields::of_object(json)?;
        let text = |name| Some(fields.json(name)?.as_str()?.into_owned());
        let json = RawValue::from_string(json.raw().into())
            .map_err(|it| Failure::parameter(it.to_string()))?;
        let (name, version, description) = (text("name"), text("version"), text("description"));
        let card = Card { owner: visitor.user(), name, version, description, json };
        let name = card.name.as_deref().filter(|name| check_segment("name", name).is_ok());
        for agent in [visit.param(2)].into_iter().chain(name) {
            let topic = agent_topic("request", agent)?;
            if !visitor.caller.may(Verb::Subscribe, &topic, topic.as_str()) {
                return Err(Failure::forbidden(format!("no rule lets you subscribe to {topic:?}")));
            }
        }
        self.own_card(&visitor, &key).await?;
        self.cards.put(&key, &card).await?;
        Ok(Response::empty())
    }

    pub(crate) async fn get_card(&self, visit: &Visit) -> Result<Response, Failure> {
        self.cards.registry().refresh().await?;
        let is_visible = may_see(&visit.visitor(), visit.param(2));
        let card =
            self.cards.get_if(&key_in_path(visit)?, |_, age| is_visible && age < self.card_life());
        Ok(Response::new(200, &card.ok_or_else(no_card)?.json))
    }

    pub(crate) async fn delete_card(&self, visit: &Visit) -> Result<Response, Failure> {
        let key = key_in_path(visit)?;
        self.own_card(&visit.visitor(), &key).await?.ok_or_else(no_card)?;
        self.cards.remove(&key).await?;
        Ok(Response::empty())
    }

    pub(crate) async fn list_cards(&self, visit: &Visit) -> Result<Response, Failure> {
        let visitor = visit.visitor();
        self.cards.registry().refresh().await?;
        let row = |(key, card): (String, Rc<Card>)| {
            let (id, namespace) =
                split_key(&key).1.split_once('/').filter(|(id, _)| may_see(&visitor, id))?;
            let Card { name, version, description, .. } = &*card;
            let name = name.as_deref().unwrap_or(id);
            Some(
                json!({"namespace": namespace, "id": id, "name": name, "version": version, "description": description, "status": "online"}),
            )
        };
        let cards = self.cards.select(&visitor.key(""), |_, age| age < self.card_life());
        Ok(Response::ok(cards.into_iter().filter_map(row).collect()))
    }

    pub(crate) async fn card_heartbeat(&self, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, mut parser) = (visit.visitor(), Parser::default());
        let fields = visit.fields(&mut parser)?;
        let [org, unit, agent] = ["orgId", "unitId", "agentId"].map(|name| fields.required(name));
        let key = key_of(&visitor, [&org?, &unit?, &agent?])?;
        let Some(card) = self.own_card(&visitor, &key).await? else {
            return Ok(Response::ok(
                json!({"ok": false, "error": "the agent has no card; post it again"}),
            ));
        };
        self.cards.jot(&key, &card).await?;
        Ok(Response::ok(json!({"ok": true})))
    }

    /// The card of the public protocol. Its URL is the one by which the client has come.
    pub(crate) async fn public_card(&self, visit: &Visit) -> Result<Response, Failure> {
        let (visitor, agent, config) = (visit.visitor(), visit.param(0), &self.common.config);
        check_segment("the agent's name", agent)?;
        if !may_see(&visitor, agent) || !self.knows(&visitor, agent).await? {
            return Err(Failure::new(404, "not_found", "there is no such agent"));
        }
        let is_secure = config.has_tls || visit.header("x-forwarded-proto") == Some("https");
        let (scheme, host) = (if is_secure { "https" } else { "http" }, visit.header("host"));
        let url = format!(
            "{scheme}://{}{}/a2a/agents/{agent}",
            host.unwrap_or("localhost"),
            config.context_path
        );
        let own = self.card_of(&visitor, agent).await?;
        let own: Value =
            own.and_then(|card| serde_json::from_str(card.json.get()).ok()).unwrap_or_default();
        Ok(Response::ok(shapes::card(agent, &own, &url, config.a2a_needs_credential)))
    }

    pub(super) async fn purge_cards(&self) -> Result<(), ApiError> {
        let is_gone =
            |_: &Card, age| age > self.card_life() * PURGE_FACTOR && self.common.is_in_charge();
        self.cards.remove_where("", is_gone).await.map(drop)
    }
}
