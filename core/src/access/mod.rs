//! Authorization: who makes a request, and what they may do.
//!
//! Every entry point of a [`Shard`](crate::Shard) takes a [`Caller`], and the client router
//! authorizes it before anything else, so no transport can skip the check. Names arrive as their
//! tenant knows them, and leave this module as keys that include the tenant. A reader's rights are
//! reduced to a [`View`] once, and again only when its caller changes.

mod agents;
mod identity;
mod rules;
mod tenant;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::identity::ForwardedIdentity;
pub(crate) use self::rules::View;
pub use self::rules::{Rule, Rules, Verb};
pub(crate) use self::tenant::Tenants;
pub use self::tenant::{ConnectionPermit, Quota, Tenant};
use crate::api::GroupName;
use crate::lite::Lite;
use crate::{ApiError, ErrorCode, EventRefs, Millis, Name, Pattern, Request, Topics};

/// The identity and rights behind a request. The default is the anonymous caller of a broker
/// without access rules, who may do anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Caller(Option<Arc<Identity>>);

#[derive(Debug, PartialEq, Eq)]
struct Identity {
    tenant: Option<Arc<Tenant>>,
    /// `None` for an operator, who may do anything.
    user: Option<User>,
}

#[derive(Debug, PartialEq, Eq)]
struct User {
    key: Name,
    /// These are evaluated as one list. They are separate so that all users can share the rules
    /// that apply to everyone.
    rules: Vec<Arc<Rules>>,
}

pub(crate) fn forbidden(message: impl Into<String>) -> ApiError {
    ApiError::new(ErrorCode::Forbidden, message)
}

pub(crate) fn foreign_client() -> ApiError {
    forbidden("clientId belongs to another user")
}

impl Caller {
    /// Creates a user who may do what `rules` allow, and nothing else.
    pub fn user(name: &Name, tenant: Option<Arc<Tenant>>, rules: Vec<Arc<Rules>>) -> Self {
        let key = tenant.as_ref().map_or_else(|| name.clone(), |it| name.within(it.name()));
        Self(Some(Arc::new(Identity { tenant, user: Some(User { key, rules }) })))
    }

    /// Creates an operator, who may do anything within a tenant.
    pub fn operator(tenant: Option<Arc<Tenant>>) -> Self {
        Self(Some(Arc::new(Identity { tenant, user: None })))
    }

    /// Returns the same user with no rights.
    #[must_use]
    pub fn without_rights(&self) -> Self {
        let key = self.name().cloned().unwrap_or_else(|| Name::from_key(""));
        let user = Some(User { key, rules: Vec::new() });
        Self(Some(Arc::new(Identity { tenant: self.tenant().cloned(), user })))
    }

    /// The caller's tenant, or `None` for the default tenant.
    pub fn tenant(&self) -> Option<&Arc<Tenant>> {
        self.0.as_ref()?.tenant.as_ref()
    }

    /// The user's name, or `None` for a caller to whom no rules apply.
    pub fn name(&self) -> Option<&Name> {
        self.as_user().map(|user| &user.key)
    }

    fn as_user(&self) -> Option<&User> {
        self.0.as_ref()?.user.as_ref()
    }

    /// Whether the caller may use something that belongs to `owner`. Anyone may use what has no
    /// owner.
    pub(crate) fn may_act_for(&self, owner: Option<&Name>) -> bool {
        self.name().zip(owner).is_none_or(|(user, owner)| user == owner)
    }

    /// Qualifies a name with the caller's tenant.
    pub fn scope(&self, name: &mut Name) {
        if let Some(tenant) = self.tenant() {
            *name = name.within(tenant.name());
        }
    }

    pub(crate) fn scope_topics(&self, topics: &mut Topics) {
        self.scope(topics.name_mut());
    }

    /// Whether the rules allow this action. An empty `subject` stands for an event without one.
    pub fn may(&self, verb: Verb, topic: &Name, subject: &str) -> bool {
        self.as_user()
            .is_none_or(|user| rules::is_allowed(&user.rules, verb, topic.as_str(), subject))
    }

    /// Whether the caller may publish some subject to a topic, or anything to all that a pattern selects.
    pub(crate) fn may_publish_to(&self, topics: &Topics) -> bool {
        self.view_for(Verb::Publish, topics, None)
            .is_ok_and(|part| part.is_none() || topics.single().is_some())
    }

    /// Whether the caller may publish to a topic with some subject that a pattern matches, or with any.
    pub(crate) fn may_publish_some(&self, topic: &Name, subjects: Option<&Pattern>) -> bool {
        self.view_for(Verb::Publish, &topic.clone().into(), subjects).is_ok()
    }

    /// Whether both callers may publish the same subjects to a topic.
    pub(crate) fn publishes_as(&self, other: &Self, topic: &Name) -> bool {
        let [own, others] =
            [self, other].map(|it| it.view_for(Verb::Publish, &topic.clone().into(), None).ok());
        own == others
    }

    /// Refuses an action on a lite topic that the caller may not take.
    pub fn check_lite(&self, verb: Verb, lite: &Lite) -> Result<(), ApiError> {
        self.check_lite_rules(verb, lite)?;
        self.check_route(verb, lite)
    }

    fn check_lite_rules(&self, verb: Verb, lite: &Lite) -> Result<(), ApiError> {
        let (parent, name) = (lite.parent(), lite.name());
        let action = if verb == Verb::Subscribe { "subscribe" } else { "publish" };
        self.may(verb, parent, name).then_some(()).ok_or_else(|| {
            forbidden(format!("no rule lets you {action} to {parent:?} with the subject {name:?}"))
        })
    }

    /// The part of these topics that the caller may subscribe to, or `None` if that is all of them.
    pub(crate) fn view(&self, topics: &Topics) -> Result<Option<View>, ApiError> {
        self.view_for(Verb::Subscribe, topics, None)
    }

    /// Like [`Self::view`], for a feed or a snapshot, which may select some subjects only.
    pub(crate) fn feed_view(
        &self,
        topics: &Topics,
        subject: Option<&Pattern>,
    ) -> Result<Option<View>, ApiError> {
        self.view_for(Verb::Watch, topics, subject)
    }

    fn view_for(
        &self,
        verb: Verb,
        topics: &Topics,
        subject: Option<&Pattern>,
    ) -> Result<Option<View>, ApiError> {
        let Some(user) = self.as_user() else { return Ok(None) };
        View::of(&user.rules, verb, topics, subject).map_err(|()| {
            let action = if verb == Verb::Watch { "watch or subscribe" } else { "subscribe" };
            let part = if subject.is_some() { "these subjects of " } else { "" };
            forbidden(format!("no rule lets you {action} to {part}{:?}", topics.name()))
        })
    }

    /// Checks a request against the caller's rules and quotas, and qualifies its names with the
    /// tenant.
    pub(crate) fn authorize(&self, request: &mut Request, now: Millis) -> Result<(), ApiError> {
        match request {
            _ if self.0.is_none() => {}
            Request::Publish { topic, events } => {
                self.authorize_events(Verb::Publish, topic, events.iter(), now)?
            }
            Request::RequestReply { topic, event, .. } => {
                self.authorize_events(Verb::Request, topic, (&*event).into(), now)?
            }
            Request::Will(topic, will) => {
                self.check_events(Verb::Publish, topic, (&will.event).into())?;
                self.scope(topic);
            }
            Request::WithdrawWills(topic, _) => self.scope(topic),
            Request::PublishLite(publication) => {
                let (lite, entry) = &mut **publication;
                self.check_lite(Verb::Publish, lite)?;
                self.authorize_chunk(lite, entry)?;
                self.tenant().iter().try_for_each(|it| it.charge_events(1, now))?;
                self.scope(&mut lite.parent);
            }
            Request::OpenLite(lite) => {
                self.check_lite_rules(Verb::Subscribe, lite)
                    .or_else(|_| self.check_lite_rules(Verb::Publish, lite))?;
                self.scope(&mut lite.parent);
            }
            Request::AdvanceLite(lite, _) => {
                self.check_lite(Verb::Subscribe, lite)?;
                self.scope(&mut lite.parent);
            }
            Request::Subscribe(subscription) => {
                self.scope(&mut subscription.client);
                self.scope_topics(&mut subscription.topics);
            }
            Request::Unsubscribe { client, topics } => {
                self.scope(client);
                topics.iter_mut().for_each(|topics| self.scope_topics(topics));
            }
            Request::Reply { correlation, .. } => self.scope(correlation),
            // A delivery id contains no name. The store checks who owns the delivery.
            Request::Ack(_) | Request::UpdateDelivery { .. } => {}
            _ if self.as_user().is_some() => return Err(forbidden("only an operator may do this")),
            Request::BrowseDeadLetters { topic, .. }
            | Request::ReplayDeadLetters { topic, .. }
            | Request::DeleteTopic(topic)
            | Request::Limit { topic, .. }
            | Request::Follow(topic) => self.scope(topic),
            Request::Seek { client, topics, .. } => {
                self.scope(client);
                self.scope_topics(topics);
            }
            Request::RemoveGroup(key) => {
                self.scope_topics(&mut key.topics);
                if let GroupName::Client(client) = &mut key.name {
                    self.scope(client);
                }
            }
            Request::List(listing) => {
                listing.topics.iter_mut().for_each(|topics| self.scope_topics(topics))
            }
            Request::Read(read) => self.scope(&mut read.topic),
            Request::ShareRules(_) => {}
            Request::Mirror(update) => self.scope(&mut update.internal_topic),
        }
        Ok(())
    }

    /// Refuses a batch unless the rules let the caller publish every event in it.
    pub fn check_events(
        &self,
        verb: Verb,
        topic: &Name,
        events: EventRefs<'_>,
    ) -> Result<(), ApiError> {
        let differ = events.len() > 1
            && self
                .as_user()
                .is_some_and(|it| rules::depends_on_subject(&it.rules, verb, topic.as_str()));
        let mut subjects =
            events.clone().take(if differ { usize::MAX } else { 1 }).map(|it| it.subject());
        if let Some(subject) = subjects.find(|it| !self.may(verb, topic, it)) {
            let verb = if verb == Verb::Request { "send a request" } else { "publish" };
            return Err(forbidden(match subject {
                "" => format!("no rule lets you {verb} to {topic:?} without a subject"),
                _ => format!("no rule lets you {verb} to {topic:?} with the subject {subject:?}"),
            }));
        }
        self.check_task_replies(topic, events)
    }

    fn authorize_events(
        &self,
        verb: Verb,
        topic: &mut Name,
        events: EventRefs<'_>,
        now: Millis,
    ) -> Result<(), ApiError> {
        self.check_events(verb, topic, events.clone())?;
        self.tenant().iter().try_for_each(|it| it.charge_events(events.len(), now))?;
        self.scope(topic);
        Ok(())
    }
}
