//! The subscriptions of legacy clients. Each is an ordinary subscription in the core, plus a
//! registry row that says where its events are pushed and whose heartbeats keep it alive.

mod pusher;
mod webhook;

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
/// Webhooks have a lower limit than subscribers, since each may hold a connection open.
const WEBHOOKS_MAX: usize = 4096;
const TOPICS_MAX: usize = 1024;
const SECRET_BYTES_MAX: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Subscriber {
    #[serde(rename = "badge")]
    identity: StoredIdentity,
    /// The subscribed topics, each with whether its type is `SYNC`.
    topics: BTreeMap<String, bool>,
    #[serde(rename = "hook")]
    pub(super) webhook: Option<Webhook>,
    /// The process of a gRPC client. The subscriber expires when that process stops sending
    /// heartbeats.
    pub(super) process: Option<String>,
    /// Whether the webhook has responded with 410. It is then not called until it subscribes again.
    #[serde(default, rename = "is_retired")]
    is_disabled: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Webhook {
    pub(super) url: String,
    pub(super) secret: Option<String>,
    #[serde(rename = "style")]
    pub(super) format: PushFormat,
}

impl Webhook {
    /// A gRPC client cannot set a secret, and its receiver expects the 1.x form.
    pub(super) fn for_grpc(url: String) -> Self {
        Self { url, secret: None, format: PushFormat::Form }
    }
}

/// The request format that a webhook's receiver expects.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum PushFormat {
    /// The CloudEvents binary mode: the event's data is the body, and its attributes are headers.
    #[serde(rename = "Bare")]
    Binary,
    /// The form of EventMesh 1.x.
    Form,
}

/// One topic in a request to subscribe or to unsubscribe.
pub(super) struct SubscriptionItem {
    pub(super) topics: Topics,
    pub(super) mode: Mode,
    pub(super) is_sync: bool,
}

impl SubscriptionItem {
    /// Parses a JSON array of topic names or of objects. An error calls the array `field`.
    pub(super) fn parse_list(field: &str, json: &[u8]) -> Result<Vec<Self>, ApiError> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum RawItem {
            Name(String),
            Object { topic: String, mode: Option<String>, r#type: Option<String> },
        }
        let invalid = || {
            ApiError::parameter(format!(
                "{field} must be a JSON array of up to {TOPICS_MAX} topics, or of objects that have one"
            ))
        };
        let raw: Vec<RawItem> = serde_json::from_slice(json).map_err(|_| invalid())?;
        let is =
            |given: Option<String>, word| given.is_some_and(|it| it.eq_ignore_ascii_case(word));
        let item = |raw| {
            let (topic, mode, kind) = match raw {
                RawItem::Name(topic) => (topic, None, None),
                RawItem::Object { topic, mode, r#type } => (topic, mode, r#type),
            };
            let mode = if is(mode, "BROADCASTING") { Mode::Broadcast } else { Mode::LoadBalance };
            Ok(Self { topics: Topics::parse(&topic)?, mode, is_sync: is(kind, "SYNC") })
        };
        if raw.len() > TOPICS_MAX {
            return Err(invalid());
        }
        raw.into_iter().map(item).collect()
    }

    fn name(&self) -> &str {
        self.topics.name().as_str()
    }
}

/// A request to subscribe.
pub(super) struct SubscribeRequest<'a> {
    pub(super) client: &'a Name,
    /// The queue group for the items that are not broadcast.
    pub(super) group: &'a str,
    pub(super) items: Vec<SubscriptionItem>,
    pub(super) webhook: Option<Webhook>,
    pub(super) process: Option<String>,
}

/// Returns the `clientId` of the webhook at `url`, as a member of `group`.
pub(super) fn webhook_client_id(group: &str, url: &str) -> Result<Name, ApiError> {
    Name::new("the consumer group", &format!("{group}@{:016x}", xxh3_64(url.as_bytes())))
}

pub(super) struct Subscribers {
    cx: Rc<Context>,
    rows: Rc<Table<Subscriber>>,
    /// A row is read, changed and written under the lock that its key hashes to.
    locks: [Mutex<()>; 64],
    /// The keys of the rows that have a push task on this instance.
    pushing: RefCell<HashSet<String>>,
}

impl Subscribers {
    pub(super) fn start(cx: &Rc<Context>) -> Rc<Self> {
        let this = Rc::new(Self {
            cx: Rc::clone(cx),
            rows: Table::with_owners(&cx.registry, "subscribers", SUBSCRIBERS_MAX, |it| {
                it.identity.user.as_deref()
            }),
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
        self.rows
            .select("", |row, _| row.webhook.is_some())
            .into_iter()
            .map(|(key, _)| key)
            .collect()
    }

    fn has_room_for_webhook(&self, principal: &Principal) -> bool {
        let StoredIdentity { user, tenant, .. } = principal.identity();
        let all = self.rows.select("", |row, _| row.webhook.is_some());
        let is_own = |it: &StoredIdentity| user.is_some() && it.user == user && it.tenant == tenant;
        let own = all.iter().filter(|(_, row)| is_own(&row.identity)).count();
        millrace_gateway::has_share(own, WEBHOOKS_MAX.saturating_sub(all.len()))
    }

    async fn lock(&self, key: &str) -> MutexGuard<'_, ()> {
        self.locks[xxh3_64(key.as_bytes()) as usize % self.locks.len()].lock().await
    }

    /// Returns the row at `key`, if there is one. Fails if it belongs to another user.
    async fn fetch_owned(
        &self,
        principal: &Principal,
        key: &str,
    ) -> Result<Option<Subscriber>, ApiError> {
        let row = self.rows.fetch(key).await?;
        row.iter()
            .try_for_each(|row| principal.check_owner("the consumer group", &row.identity.user))?;
        Ok(row.as_deref().cloned())
    }

    /// Adds topics to a client's subscription. Either all are added or none is.
    pub(super) async fn subscribe(
        self: &Rc<Self>,
        principal: &Principal,
        SubscribeRequest { client, group, items, webhook, process }: SubscribeRequest<'_>,
    ) -> Result<(), ApiError> {
        Name::new("the consumer group", group)?;
        if items.is_empty() {
            return Err(ApiError::parameter("at least one topic is required"));
        }
        if let Some(Webhook { url, secret, .. }) = &webhook {
            if secret.as_ref().is_some_and(|secret| secret.len() > SECRET_BYTES_MAX) {
                return Err(ApiError::parameter(format!(
                    "secret may have {SECRET_BYTES_MAX} bytes"
                )));
            }
            self.cx.http.check("url", url).await?;
        }
        let key = principal.key(client.as_str());
        let _lock = self.lock(&key).await;
        let before = self.fetch_owned(principal, &key).await?;
        let is_new_webhook =
            webhook.is_some() && before.as_ref().is_none_or(|row| row.webhook.is_none());
        let existing = before.map(|row| row.topics).unwrap_or_default();
        let mut topics = existing.clone();
        topics.extend(items.iter().map(|item| (item.name().to_owned(), item.is_sync)));
        if topics.len() > TOPICS_MAX || (is_new_webhook && !self.has_room_for_webhook(principal)) {
            let message = format!(
                "there may be {WEBHOOKS_MAX} webhooks, some of which are kept for other users, and \
                 {TOPICS_MAX} topics for a subscriber"
            );
            return Err(ApiError::new(ErrorCode::LimitReached, message));
        }

        let (row, mut added) = (
            Subscriber {
                identity: principal.identity(),
                topics,
                webhook,
                process,
                is_disabled: false,
            },
            Vec::new(),
        );
        let apply = async {
            for item in &items {
                let group = if item.mode == Mode::LoadBalance { group } else { "" };
                let request =
                    subscribe_request(client.clone(), item.topics.clone(), item.mode, group);
                self.cx.submit(principal, request).await?;
                added.extend((!existing.contains_key(item.name())).then(|| item.topics.clone()));
            }
            self.rows.put(&key, &row).await
        };
        let outcome = apply.await;
        for topics in added.into_iter().filter(|_| outcome.is_err()) {
            // If the rollback fails, the subscription expires once it has been idle.
            let _ = self.remove_subscriptions(principal, client, Some(topics)).await;
        }
        self.start_pusher(key);
        outcome
    }

    /// Unsubscribes a client from `items`, or from everything if `items` is empty. Returns how many
    /// subscriptions were removed.
    pub(super) async fn unsubscribe(
        &self,
        principal: &Principal,
        client: &Name,
        items: &[SubscriptionItem],
    ) -> Result<usize, ApiError> {
        let key = principal.key(client.as_str());
        let _lock = self.lock(&key).await;
        let (row, mut removed) = (self.fetch_owned(principal, &key).await?, 0);
        let named = items.iter().map(|item| Some(item.topics.clone()));
        for topics in named.chain(items.is_empty().then_some(None)) {
            removed += self.remove_subscriptions(principal, client, topics).await?;
        }
        let Some(mut row) = row else { return Ok(removed) };
        items.iter().for_each(|item| _ = row.topics.remove(item.name()));
        match items.is_empty() || row.topics.is_empty() {
            true => self.rows.remove(&key).await?,
            false => self.rows.put(&key, &row).await?,
        }
        Ok(removed)
    }

    async fn remove_subscriptions(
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

    /// Returns the principal's clients in `group` that match `is_wanted` and still have
    /// subscriptions.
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
        let clients = rows.iter().flat_map(|(key, _)| client_from_key(key));
        Ok(clients
            .filter(|client| self.cx.core.has_subscriptions(&principal.caller, client))
            .collect())
    }

    /// Records that a client is alive. The row is written only once a tenth of the expiry has
    /// passed.
    #[cfg(feature = "grpc")]
    pub(super) async fn touch(&self, principal: &Principal, client: &Name) -> Result<(), ApiError> {
        let (key, expiry) = (principal.key(client.as_str()), self.cx.config.grpc_idle_expiry);
        let stale = || self.rows.get_if(&key, |_, age| age > expiry / 10);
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
        for (key, _) in self.rows.select("", |_, age| age > expiry) {
            let (operator, client) = (self.cx.operator(split_key(&key).0), client_from_key(&key)?);
            let is_expired = |row: &Subscriber, age| {
                // In a cluster, a subscription that is moving between two owners looks as if it
                // were gone.
                let is_gone = self.cx.config.cluster.is_none()
                    && !self.cx.core.has_subscriptions(&operator, &client);
                age > expiry && (row.process.is_some() || is_gone)
            };
            let _lock = self.lock(&key).await;
            if self.rows.get_if(&key, is_expired).is_some() {
                tracing::info!(
                    ?client,
                    "removing a legacy client that is idle or has no subscriptions"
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

fn client_from_key(key: &str) -> Result<Name, ApiError> {
    Name::new("clientId", split_key(key).1)
}

/// Builds a subscribe request with the broker's default options.
pub(super) fn subscribe_request(client: Name, topics: Topics, mode: Mode, group: &str) -> Request {
    let (group, options) = (group.to_owned(), Options::default());
    let wanted = Subscription { client, topics, filter: None, mode, group, start: None, options };
    Request::Subscribe(Box::new(wanted))
}
