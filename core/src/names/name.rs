//! The names of topics and clients.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use millrace_event::has_control;

use crate::ApiError;

const NAME_BYTES_MAX: usize = 249;
/// Dead-letter suffixes do not count towards a name's length, up to this.
const SUFFIXED_BYTES_MAX: usize = 512;
pub(crate) const DEAD_LETTER_SUFFIX: &str = "_DLQ";
/// Separates a tenant from a name. It is a control character, so no name can contain it.
const TENANT_SEPARATOR: char = '\u{1f}';

/// Separates a backend's topic from the number of a private mirror of it.
const PRIVATE_SEPARATOR: char = '\u{1e}';

/// Ends the name of the carrier topic of a parent's lite topics. Each lite topic is named like a
/// private copy of its carrier, so it is placed in the same log and no pattern selects it.
const CARRIER_MARK: char = '\u{1d}';

/// A name within a tenant. Its key, which the log stores, is the tenant, a separator and the name.
/// For the default tenant, the key is just the name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    pub(crate) const WILDCARDS: [char; 2] = ['*', '>'];

    /// Validates the name of a topic of the default tenant.
    pub fn topic(name: &str) -> Result<Self, ApiError> {
        if has_wildcard(name) {
            return Err(ApiError::parameter("topic must not contain * or >"));
        }
        Self::followed(name)
    }

    /// Validates the length and characters of a topic or of a pattern over topics.
    pub(crate) fn followed(name: &str) -> Result<Self, ApiError> {
        let counted = match name.len() {
            0..=SUFFIXED_BYTES_MAX => without_suffixes(name).len(),
            len => len,
        };
        Self::checked("topic", name, counted)
    }

    /// Validates any other name. Error messages refer to it as `field`.
    pub fn new(field: &str, name: &str) -> Result<Self, ApiError> {
        Self::checked(field, name, name.len())
    }

    fn checked(field: &str, name: &str, counted: usize) -> Result<Self, ApiError> {
        if name.is_empty() || counted > NAME_BYTES_MAX {
            return Err(ApiError::parameter(format!(
                "{field} must be 1 to {NAME_BYTES_MAX} bytes long"
            )));
        }
        if has_control(name) {
            return Err(ApiError::parameter(format!(
                "{field} must not contain control characters"
            )));
        }
        Ok(Self(name.into()))
    }

    pub(crate) fn from_key(key: &str) -> Self {
        Self(key.into())
    }

    pub(crate) fn key(&self) -> &Arc<str> {
        &self.0
    }

    /// Qualifies a name of the default tenant with another tenant.
    #[must_use]
    pub fn within(&self, tenant: &str) -> Self {
        Self(format!("{tenant}{TENANT_SEPARATOR}{}", self.0).into())
    }

    /// The name's tenant, or `None` for the default tenant.
    pub fn tenant(&self) -> Option<&str> {
        split_tenant(&self.0).0
    }

    /// The name as its tenant knows it.
    pub fn as_str(&self) -> &str {
        Self::in_key(&self.0)
    }

    /// The name in a key, such as a stored event's topic.
    pub fn in_key(key: &str) -> &str {
        split_tenant(shared(key)).1
    }

    /// The `clientId` under which events are forwarded to a backend. No client can use it.
    pub fn forwarder() -> Self {
        Self(format!("forwarding{PRIVATE_SEPARATOR}").into())
    }

    /// Stands in a catalog for a topic that was removed. It is internal, and no topic can have it.
    pub(crate) fn vacant() -> Self {
        Self(PRIVATE_SEPARATOR.to_string().into())
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.0.starts_with(PRIVATE_SEPARATOR)
    }

    pub(crate) fn private(&self, number: u64) -> Self {
        Self(format!("{}{PRIVATE_SEPARATOR}{number:x}", self.0).into())
    }

    /// The carrier topic, in which a backend stores this topic's lite topics.
    pub(crate) fn carrier(&self) -> Self {
        Self(format!("{}{CARRIER_MARK}", self.0).into())
    }

    /// Whether this names a carrier topic, or a lite topic in one.
    pub fn is_lite(&self) -> bool {
        self.0.ends_with(CARRIER_MARK)
    }

    /// The parent topic, if this names a carrier topic.
    pub fn lite_parent(&self) -> Option<Self> {
        self.0.strip_suffix(CARRIER_MARK).map(Self::from_key)
    }

    /// Names a lite topic in this carrier. The result never looks like a pattern or a dead-letter
    /// topic, whatever `name` is.
    pub(crate) fn lite(&self, name: &str) -> Self {
        let name = name.replace('*', "\u{1}").replace('>', "\u{2}");
        Self(format!("{}{PRIVATE_SEPARATOR}{name}{CARRIER_MARK}", self.0).into())
    }

    /// Whether the name of a topic or of a carrier topic can contain this character.
    pub fn can_hold(char: char) -> bool {
        char == CARRIER_MARK || !(char.is_control() || Self::WILDCARDS.contains(&char))
    }

    /// Whether this names a private mirror: a copy of a backend's topic for one subscription.
    pub fn is_private(&self) -> bool {
        self.0.contains(PRIVATE_SEPARATOR)
    }

    /// For a private mirror, the topic that it copies. Any other name is returned unchanged.
    #[must_use]
    pub fn to_shared(&self) -> Self {
        Self::from_key(self.shared())
    }

    pub(crate) fn shared(&self) -> &str {
        shared(&self.0)
    }

    /// Whether the catalog holds this name for the broker's own use, so that no pattern selects it.
    pub(crate) fn is_internal(&self) -> bool {
        self.is_pattern() || self.is_private() || self.is_lite()
    }

    /// Whether this is the catalog's entry for a pattern that is subscribed to.
    pub(crate) fn is_pattern(&self) -> bool {
        has_wildcard(&self.0)
    }

    /// The dead-letter topic of this topic.
    #[must_use]
    pub fn dead_letters(&self) -> Self {
        Self(format!("{}{DEAD_LETTER_SUFFIX}", self.shared()).into())
    }

    /// Whether this names a dead-letter topic.
    pub fn is_dead_letters(&self) -> bool {
        self.0.ends_with(DEAD_LETTER_SUFFIX)
    }

    /// For a dead-letter topic, the key of its source topic. For any other topic, its own key.
    pub(crate) fn source_key(&self) -> &str {
        without_suffixes(self.shared())
    }

    /// The key of the topic whose policy this one has: the source of dead letters, or the parent of
    /// a lite topic.
    pub(crate) fn policy_key(&self) -> &str {
        let key = self.source_key();
        key.strip_suffix(CARRIER_MARK).map_or(key, without_suffixes)
    }
}

fn has_wildcard(name: &str) -> bool {
    name.bytes().fold(false, |any, byte| any | Name::WILDCARDS.contains(&char::from(byte)))
}

/// `trim_end_matches` would first prepare a search, which costs more than the rest of a lookup.
fn without_suffixes(mut name: &str) -> &str {
    while let Some(rest) = name.strip_suffix(DEAD_LETTER_SUFFIX) {
        name = rest;
    }
    name
}

pub(crate) fn split_tenant(key: &str) -> (Option<&str>, &str) {
    key.split_once(TENANT_SEPARATOR).map_or((None, key), |(tenant, name)| (Some(tenant), name))
}

fn shared(key: &str) -> &str {
    key.split_once(PRIVATE_SEPARATOR).map_or(key, |(shared, _)| shared)
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Names appear quoted and escaped in log lines and error messages.
impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().trim_end_matches(CARRIER_MARK).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_length_limit_ignores_a_dead_letter_suffix() {
        let longest = "x".repeat(249);
        assert!(Name::topic(&longest).is_ok());
        assert!(Name::topic(&format!("{longest}_DLQ")).is_ok());
        assert!(Name::topic(&format!("{longest}x")).is_err());
        assert!(Name::topic(&"_DLQ".repeat(200)).is_err());
    }

    #[test]
    fn a_name_cannot_contain_the_tenant_separator() {
        assert_eq!(Name::from_key("acme\u{1f}fx").as_str(), "fx");
        assert!(Name::topic("acme\u{1f}fx").is_err());
        assert!(Name::new("clientId", "acme\u{1f}c1").is_err());
    }
}
