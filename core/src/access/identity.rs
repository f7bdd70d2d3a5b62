//! The form in which one instance of a cluster passes an authenticated caller to another.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Caller, Identity, Rule, Tenants, User, Verb};
use crate::{ApiError, Name, Subscription};

/// A caller's tenant, user name and rules for reading. A caller only consumes through another
/// instance, so its other rules are left out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ForwardedIdentity {
    tenant: Option<String>,
    user: Option<(Name, Vec<Rule>)>,
}

impl ForwardedIdentity {
    pub(crate) fn of(caller: &Caller) -> Self {
        let user = caller.as_user().map(|user| {
            let rules = user.rules.iter().flat_map(|rules| &rules.list);
            // Feeds are never forwarded, and an older instance cannot decode `Watch`.
            let rules = rules.filter(|it| it.decides(Verb::Subscribe));
            let rules = rules.map(|it| Rule { verb: Verb::Subscribe, ..it.clone() });
            (user.key.clone(), rules.collect())
        });
        Self { tenant: caller.tenant().map(|tenant| tenant.name().to_owned()), user }
    }

    /// Also has the rules for publishing, if the subscription sets a cap that needs that right.
    pub(crate) fn for_subscription(caller: &Caller, subscription: &Subscription) -> Self {
        let mut identity = Self::of(caller);
        if let (Some((_, forwarded)), Some(user)) = (&mut identity.user, caller.as_user())
            && subscription.options.backlog_bytes_max.is_some()
        {
            let rules = user.rules.iter().flat_map(|rules| &rules.list);
            forwarded.extend(rules.filter(|it| it.verb == Verb::Publish).cloned());
        }
        identity
    }

    /// Refuses a `clientId` whose `owner` is another user.
    pub fn check_owner(&self, owner: Option<&Name>) -> Result<(), ApiError> {
        let is_foreign =
            self.user.as_ref().zip(owner).is_some_and(|((user, _), owner)| user != owner);
        if is_foreign { Err(super::foreign_client()) } else { Ok(()) }
    }

    pub(crate) fn into_caller(self, tenants: &Tenants) -> Caller {
        let user = |(key, rules): (_, Vec<_>)| User {
            key,
            rules: vec![Arc::new(rules.into_iter().collect())],
        };
        let tenant = self.tenant.map(|name| tenants.get(&name));
        Caller(Some(Arc::new(Identity { tenant, user: self.user.map(user) })))
    }
}
