//! The old clients' subscriptions. Each is an ordinary one in the core, and a row here that says where
//! its events are pushed to, and whose heartbeats keep it.

mod envelope;
mod pusher;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use millrace_core::{
    Answer, ApiError, ErrorCode, Mode, Name, Options, Request, Subscription, Topics,
};
use millrace_frontend::{Principal, StoredIdentity, split_key};
use millrace_gateway::{Context, Table, start_maintenance};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, MutexGuard};
use xxhash_rust::xxh3::xxh3_64;

const SUBSCRIBERS_MAX: usize = 100_000;
/// Each may have a connection open.
const WEBHOOKS_MAX: usize = 4096;
const TOPICS_MAX: usize = 1024;
const SECRET_BYTES_MAX: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Subscriber {
    #[serde(rename = "badge")]
    identity: StoredIdentity,
    /// With whether each was asked for as `SYNC`.
    topics: BTreeMap<String, bool>,
    pub(super) hook: Option<Hook>,
    /// The gRPC client whose silence ends it.
    pub(super) process: Option<String>,
    /// Its webhook has answered 410, and is not called until it subscribes again.
    #[serde(default)]
    is_retired: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Hook {
    pub(super) url: String,
    pub(super) secret: Option<String>,
    pub(super) style: Style,
}

impl Hook {
    /// A gRPC client cannot name a secret, and its receiver is one of 1.x.
    pub(super) fn of_grpc(url: String) -> Self {
        Self { url, secret: None, style: Style::Form }
    }
}

/// What a webhook's receiver expects.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Style {
    /// The event's data, with its attributes as headers.
    Bare,
    /// The form of EventMesh 1.x.
    Form,
}

/// One topic in a request to subscribe or to unsubscribe.
pub(super) struct Item {
    pub(super) topics: Topics,
    pub(super) mode: Mode,
    pub(super) is_sync: bool,
}

impl Item {
    /// Reads an array of names or of objects. `field` names it.
    pub(super) fn list(field: &str, json: &[u8]) -> Result<Vec<Self>, ApiError> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Name(String),
            Object { topic: String, mode: Option<String>, r#type: Option<String> },
        }
        let refuse = || {
            ApiError::parameter(format!(
                "{field} must be a JSON array of up to {TOPICS_MAX} topics, or of objects that have one"
            ))
        };
        let written: Vec<Written> = serde_json::from_slice(json).map_err(|_| refuse())?;
        let is =
            |given: Option<String>, word| given.is_some_and(|it| it.eq_ignore_ascii_case(word));
        let item = |written| {
            let (topic, mode, kind) = match written {
                Written::Name(topic) => (topic, None, None),
                Written::Object { topic, mode, r#type } => (topic, mode, r#type),
            };
            let mode = if is(mode, "BROADCASTING") { Mode::Broadcast } else { Mode::LoadBalance };
            Ok(Self { topics: Topics::parse(&topic)?, mode, is_sync: is(kind, "SYNC") })
        };
        if written.len() > TOPICS_MAX {
            return Err(refuse());
        }
        written.into_iter().map(item).collect()
    }

    fn name(&self) -> &str {
        self.topics.name().as_str()
    }
}

/// A request to subscribe.
pub(super) struct Application<'a> {
    pub(super) client: &'a Name,
    /// The pool of the items that are not broadcast.
    pub(super) group: &'a str,
    pub(super) items: Vec<Item>,
    pub(super) hook: Option<Hook>,
    pub(super) process: Option<String>,
}

/// The `clientId` of one of the webhooks that share `group`.
pub(super) fn member_at(group: &str, url: &str) -> Result<Name, ApiError> {
    Name::new("the consumer group", &format!("{group}@{:016x}", xxh3_64(url.as_bytes())))
}

pub(super) struct Subscribers {
    cx: Rc<Context>,
    rows: Rc<Table<Subscriber>>,
    /// A row is read, changed and written under the lock that its key hashes to.
    locks: [Mutex<()>; 64],
    /// The rows that have a pusher on this instance.
    pushing: RefCell<HashSet<String>>,
}

impl Subscribers {
    pub(super) fn start(cx: &Rc<Context>) -> Rc<Self> {
        let this = Rc::new(Self {
            cx: Rc::clone(cx),
            rows: Table::new(&cx.registry, "subscribers", SUBSCRIBERS_MAX),
            locks: std::array::from_fn(|_| Mutex::default()),
            pushing: RefCell::default(),
        });
        start_maintenance(&this, async |this| {
            this.cx.stats.subscribers.set(this.rows.len() as u64);
            if this.cx.is_leader() {
                this.webhooks().into_iter().for_each(|key| this.start_pusher(key));
                this.expire().await?;
            }
            Ok(())
        });
        this
    }

    fn webhooks(&self) -> Vec<String> {
        self.rows.select("", |row, _| row.hook.is_some()).into_iter().map(|(key, _)| key).collect()
    }

    async fn lock(&self, key: &str) -> MutexGuard<'_, ()> {
        self.locks[xxh3_64(key.as_bytes()) as usize % self.locks.len()].lock().await
    }

    async fn own_row(
        &self,
        principal: &Principal,
        key: &str,
    ) -> Result<Option<Subscriber>, ApiError> {
        let row = self.rows.fetch(key).await?;
        row.iter()
            .try_for_each(|row| principal.check_owner("the consumer group", &row.identity.user))?;
        Ok(row.as_deref().cloned())
    }

    /// Adds to the client's topics, all or none.
    pub(super) async fn subscribe(
        self: &Rc<Self>,
        principal: &Principal,
        Application { client, group, items, hook, process }: Application<'_>,
    ) -> Result<(), ApiError> {
        Name::new("the consumer group", group)?;
        if items.is_empty() {
            return Err(ApiError::parameter("at least one topic is required"));
        }
        if let Some(Hook { url, secret, .. }) = &hook {
            if secret.as_ref().is_some_and(|secret| secret.len() > SECRET_BYTES_MAX) {
                return Err(ApiError::parameter(format!(
                    "secret may have {SECRET_BYTES_MAX} bytes"
                )));
            }
            self.cx.http.check("url", url).await?;
        }
        let key = principal.key(client.as_str());
        let _lock = self.lock(&key).await;
        let before = self.own_row(principal, &key).await?;
        let is_new_hook = hook.is_some() && before.as_ref().is_none_or(|row| row.hook.is_none());
        let held = before.map(|row| row.topics).unwrap_or_default();
        let mut topics = held.clone();
        topics.extend(items.iter().map(|item| (item.name().to_owned(), item.is_sync)));
        if topics.len() > TOPICS_MAX
            || (is_new_hook
                && self.rows.len() >= WEBHOOKS_MAX
                && self.webhooks().len() >= WEBHOOKS_MAX)
        {
            let message = format!(
                "there may be {WEBHOOKS_MAX} webhooks, and {TOPICS_MAX} topics for a subscriber"
            );
            return Err(ApiError::new(ErrorCode::LimitReached, message));
        }

        let (row, mut added) = (
            Subscriber { identity: principal.identity(), topics, hook, process, is_retired: false },
            Vec::new(),
        );
        let enrol = async {
            for item in &items {
                let group = if item.mode == Mode::LoadBalance { group } else { "" };
                let request = subscription(client.clone(), item.topics.clone(), item.mode, group);
                self.cx.submit(principal, request).await?;
                added.extend((!held.contains_key(item.name())).then(|| item.topics.clone()));
            }
            Ok(self.rows.put(&key, &row).await?)
        };
        let outcome = enrol.await;
        for topics in added.into_iter().filter(|_| outcome.is_err()) {
            // What cannot be taken back lapses by being idle.
            let _ = self.drop_topics(principal, client, Some(topics)).await;
        }
        self.start_pusher(key);
        outcome
    }

    /// Removes these topics of a client, or all if there are none. Returns how many it had.
    pub(super) async fn unsubscribe(
        &self,
        principal: &Principal,
        client: &Name,
        items: &[Item],
    ) -> Result<usize, ApiError> {
        let key = principal.key(client.as_str());
        let _lock = self.lock(&key).await;
        let (row, mut removed) = (self.own_row(principal, &key).await?, 0);
        let named = items.iter().map(|item| Some(item.topics.clone()));
        for topics in named.chain(items.is_empty().then_some(None)) {
            removed += self.drop_topics(principal, client, topics).await?;
        }
        let Some(mut row) = row else { return Ok(removed) };
        items.iter().for_each(|item| _ = row.topics.remove(item.name()));
        match items.is_empty() || row.topics.is_empty() {
            true => self.rows.remove(&key).await?,
            false => self.rows.put(&key, &row).await?,
        }
        Ok(removed)
    }

    async fn drop_topics(
        &self,
        principal: &Principal,
        client: &Name,
        topics: Option<Topics>,
    ) -> Result<usize, ApiError> {
        let request = Request::Unsubscribe { client: client.clone(), topics };
        let Answer::Count(count) = self.cx.submit(principal, request).await? else {
            return Ok(0);
        };
        Ok(count)
    }

    /// The visitor's wanted clients among those of `group`, without any whose subscriptions have been removed.
    pub(super) async fn members(
        &self,
        principal: &Principal,
        group: &str,
        is_wanted: impl Fn(&Subscriber) -> bool,
    ) -> Result<Vec<Name>, ApiError> {
        self.rows.registry().refresh().await?;
        let is_own =
            |row: &Subscriber, _| principal.may_act_for(&row.identity.user) && is_wanted(row);
        let rows = self.rows.select(&principal.key(&format!("{group}@")), is_own);
        let clients = rows.iter().flat_map(|(key, _)| client_in(key));
        Ok(clients
            .filter(|client| self.cx.core.has_subscriptions(&principal.caller, client))
            .collect())
    }

    /// Notes a sign of life.
    #[cfg(feature = "grpc")]
    pub(super) async fn touch(&self, principal: &Principal, client: &Name) -> Result<(), ApiError> {
        let (key, expiry) = (principal.key(client.as_str()), self.cx.config.grpc_idle_expiry);
        let stale = || self.rows.get_if(&key, |_, silence| silence > expiry / 10);
        if stale().is_some() {
            let _lock = self.lock(&key).await;
            if let Some(row) = stale() {
                self.rows.put_volatile(&key, &row).await?;
            }
        }
        Ok(())
    }

    async fn expire(&self) -> Result<(), ApiError> {
        let expiry = self.cx.config.grpc_idle_expiry;
        for (key, _) in self.rows.select("", |_, silence| silence > expiry) {
            let (operator, client) = (self.cx.operator(split_key(&key).0), client_in(&key)?);
            let is_over = |row: &Subscriber, silence| {
                // In a cluster, a subscription that is between two owners looks as if it were gone.
                let is_gone = self.cx.config.cluster.is_none()
                    && !self.cx.core.has_subscriptions(&operator, &client);
                silence > expiry && (row.process.is_some() || is_gone)
            };
            let _lock = self.lock(&key).await;
            if self.rows.get_if(&key, is_over).is_some() {
                tracing::info!(
                    ?client,
                    "an old client is removed, being silent or without subscriptions"
                );
                self.cx
                    .core
                    .request(&operator, Request::Unsubscribe { client, topics: None })
                    .await?;
                self.rows.remove(&key).await?;
                self.cx.stats.subscribers_expired.add(1);
            }
        }
        Ok(())
    }
}

fn client_in(key: &str) -> Result<Name, ApiError> {
    Name::new("clientId", split_key(key).1)
}

/// A subscription with the broker's own limits.
pub(super) fn subscription(client: Name, topics: Topics, mode: Mode, group: &str) -> Request {
    let (group, options) = (group.to_owned(), Options::default());
    let wanted = Subscription { client, topics, filter: None, mode, group, start: None, options };
    Request::Subscribe(Box::new(wanted))
}
