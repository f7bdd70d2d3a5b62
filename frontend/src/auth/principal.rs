//! A client that has logged in, and the part of its identity that may be stored.

use std::net::SocketAddr;
use std::sync::Arc;

use millrace_core::{ApiError, Caller, Name};
use serde::{Deserialize, Serialize};

/// An authenticated client.
#[derive(Clone)]
pub struct Principal {
    /// Its user, tenant and rights.
    pub caller: Caller,
    /// Present if the rights come from a JWT.
    pub grant: Option<Arc<Grant>>,
    /// Its address.
    pub peer: SocketAddr,
}

/// What a JWT lets its bearer read, and for how long. The field names are stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The topics and patterns.
    pub readable: Vec<String>,
    /// When the token expires, in Unix milliseconds.
    pub expires_at: Option<u64>,
}

/// Who a principal is, without its credential. The field names are stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredIdentity {
    /// Absent on a broker without access rules.
    pub user: Option<String>,
    /// Absent for the default tenant.
    pub tenant: Option<String>,
    /// Absent for a user of the access file.
    pub grant: Option<Grant>,
}

impl Principal {
    /// Creates a principal whose rights do not come from a JWT.
    pub fn new(caller: Caller, peer: SocketAddr) -> Self {
        Self { caller, grant: None, peer }
    }

    pub(crate) fn expires_at(&self) -> Option<u64> {
        self.grant.as_ref()?.expires_at
    }

    /// The user's name, to be stored as the owner of something.
    pub fn user(&self) -> Option<String> {
        self.caller.name().map(Name::as_str).map(str::to_owned)
    }

    /// What to store, so that its rights can be [restored](crate::Authenticator::restore) later.
    pub fn identity(&self) -> StoredIdentity {
        let tenant = self.caller.tenant().map(|tenant| tenant.name().to_owned());
        StoredIdentity { user: self.user(), tenant, grant: self.grant.as_deref().cloned() }
    }

    /// Prefixes a name with the tenant, to make a key that no other tenant can make.
    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.caller.tenant().map_or("", |tenant| tenant.name()))
    }

    /// Whether it may use what `owner` has created. Anyone may use what has no owner.
    pub fn may_act_for(&self, owner: &Option<String>) -> bool {
        self.caller.name().zip(owner.as_ref()).is_none_or(|(user, owner)| user.as_str() == owner)
    }

    /// Refuses what belongs to another user. `field` names it in the error.
    pub fn check_owner(&self, field: &str, owner: &Option<String>) -> Result<(), ApiError> {
        if self.may_act_for(owner) {
            Ok(())
        } else {
            Err(ApiError::forbidden(format!("{field} belongs to another user")))
        }
    }

    /// An operator of its tenant, for what the broker reads and writes on its behalf.
    pub fn as_operator(&self) -> Caller {
        Caller::operator(self.caller.tenant().cloned())
    }
}

/// Splits a [`Principal::key`] into the tenant and the name. No tenant's name has a slash.
pub fn split_key(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or(("", key))
}

/// Refuses an illegal name for a tenant. None may hold a separator of a backend's topic names, or one
/// tenant's topics there could pass for another's.
pub fn check_tenant(name: &str) -> Result<(), &'static str> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
    if name.len() <= 64 && name.bytes().all(is_legal) {
        Ok(())
    } else {
        Err("tenant must be up to 64 letters, digits, _ and -")
    }
}
