//! Finds and removes the publisher's credentials, which EventMesh 1.x and its SDKs put into each
//! event.

use crate::{EventBuf, Parser};

const NAMES: [&str; 5] = ["username", "passwd", "password", "token", "authorization"];

/// Whether EventMesh 1.x uses this attribute name for a credential.
pub fn is_login(name: &str) -> bool {
    NAMES.iter().any(|it| it.eq_ignore_ascii_case(name))
}

impl EventBuf {
    /// Whether the event has attributes that mark it as one of EventMesh 1.x. In other events,
    /// `username` or `token` are ordinary names.
    pub fn may_have_login(&self) -> bool {
        self.view()
            .attributes()
            .any(|(name, _)| matches!(name, "passwd" | "protocoltype" | "protocoldesc"))
    }

    /// Removes every extension that [`is_login`].
    pub fn remove_login(&mut self, parser: &mut Parser) {
        if self.view().attributes().any(|(name, _)| NAMES.contains(&name)) {
            self.remove(parser, &NAMES);
        }
    }
}
