//! The names of topics and clients.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use crate::ApiError;

const NAME_BYTES_MAX: usize = 249;
/// Dead-letter suffixes do not count towards a name's length, up to this.
const SUFFIXED_BYTES_MAX: usize = 512;
pub(crate) const DEAD_LETTER_SUFFIX: &str = "_DLQ";
/// A control character, so no name can hold it.
const TENANT_SEPARATOR: char = '\u{1f}';

/// Another, which stands between a backend's topic and the number of a private mirror of it.
const PRIVATE_SEPARATOR: char = '\u{1e}';

/// A third, which ends the name of the topic that carries a parent's lite topics. Each of those is
/// named like a private copy of its carrier, and so is placed with it and selected by no pattern.
const CARRIER_MARK: char = '\u{1d}';

/// A name within a tenant. Its key, which the log stores, is `tenant`, a separator and the name; for
/// the default tenant, just the name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    pub(crate) const WILDCARDS: [char; 2] = ['*', '>'];

    /// Checks the name of a topic of the default tenant.
    pub fn topic(name: &str) -> Result<Self, ApiError> {
        if has_wildcard(name) {
            return Err(ApiError::parameter("topic must not contain * or >"));
        }
        Self::followed(name)
    }

    /// Checks the length and characters of a topic or of a pattern over topics.
    pub(crate) fn followed(name: &str) -> Result<Self, ApiError> {
        let counted = match name.len() {
            0..=SUFFIXED_BYTES_MAX => without_suffixes(name).len(),
            len => len,
        };
        Self::checked("topic", name, counted)
    }

    /// Checks the name of anything else, which messages call `field`.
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

    /// The same name, which must be one of the default tenant, in another.
    pub(crate) fn within(&self, tenant: &str) -> Self {
        Self(format!("{tenant}{TENANT_SEPARATOR}{}", self.0).into())
    }

    /// Absent for the default tenant.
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

    pub(crate) fn private(&self, number: u64) -> Self {
        Self(format!("{}{PRIVATE_SEPARATOR}{number:x}", self.0).into())
    }

    /// The topic in which a backend carries this one's lite topics.
    pub(crate) fn carrier(&self) -> Self {
        Self(format!("{}{CARRIER_MARK}", self.0).into())
    }

    /// Whether it is a carrier, or a lite topic in one.
    pub fn is_lite(&self) -> bool {
        self.0.ends_with(CARRIER_MARK)
    }

    /// The parent, if it is a carrier.
    pub fn lite_parent(&self) -> Option<Self> {
        self.0.strip_suffix(CARRIER_MARK).map(Self::from_key)
    }

    /// A lite topic in this carrier. No name makes it pass for a pattern or for dead letters.
    pub(crate) fn lite(&self, name: &str) -> Self {
        let name = name.replace('*', "\u{1}").replace('>', "\u{2}");
        Self(format!("{}{PRIVATE_SEPARATOR}{name}{CARRIER_MARK}", self.0).into())
    }

    /// Whether a topic's or a carrier's name can hold this character.
    pub fn can_hold(char: char) -> bool {
        char == CARRIER_MARK || !(char.is_control() || Self::WILDCARDS.contains(&char))
    }

    /// Whether it names a copy of a backend's topic that one subscription has to itself.
    pub fn is_private(&self) -> bool {
        self.0.contains(PRIVATE_SEPARATOR)
    }

    /// The topic that it is a private copy of, or else itself.
    #[must_use]
    pub fn to_shared(&self) -> Self {
        Self::from_key(self.shared())
    }

    pub(crate) fn shared(&self) -> &str {
        shared(&self.0)
    }

    /// Whether it is in the catalog for the broker's own ends, so that no pattern selects it.
    pub(crate) fn is_internal(&self) -> bool {
        self.is_pattern() || self.is_private() || self.is_lite()
    }

    /// Whether it stands in the catalog for a pattern that is subscribed to.
    pub(crate) fn is_pattern(&self) -> bool {
        has_wildcard(&self.0)
    }

    /// The topic that takes this one's dead letters.
    #[must_use]
    pub fn dead_letters(&self) -> Self {
        Self(format!("{}{DEAD_LETTER_SUFFIX}", self.shared()).into())
    }

    /// Whether it is a dead-letter topic.
    pub fn is_dead_letters(&self) -> bool {
        self.0.ends_with(DEAD_LETTER_SUFFIX)
    }

    /// The key of the topic that this one holds the dead letters of, or else its own.
    pub(crate) fn source_key(&self) -> &str {
        without_suffixes(self.shared())
    }
}

/// The first test is there because it compiles to vector instructions.
pub(crate) fn has_control(text: &str) -> bool {
    let is_plain = text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    !is_plain && text.contains(char::is_control)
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

/// Quoted and escaped, which is how names appear in logs and messages.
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
    fn no_name_can_pose_as_another_tenants() {
        assert_eq!(Name::from_key("acme\u{1f}fx").as_str(), "fx");
        assert!(Name::topic("acme\u{1f}fx").is_err());
        assert!(Name::new("clientId", "acme\u{1f}desk").is_err());
    }
}
