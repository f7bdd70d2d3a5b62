//! EventMesh 1.x and its SDKs put the publisher's credentials into each event.

use super::{EventBuf, Parser};

const NAMES: [&str; 5] = ["username", "passwd", "password", "token", "authorization"];

/// Whether an event of EventMesh 1.x keeps a part of a login under this name.
pub fn is_login(name: &str) -> bool {
    NAMES.iter().any(|it| it.eq_ignore_ascii_case(name))
}

impl EventBuf {
    /// Whether it has the marks of EventMesh 1.x. In other events, `username` or `token` are ordinary names.
    pub fn may_have_login(&self) -> bool {
        self.attributes()
            .any(|(name, _)| matches!(name, "passwd" | "protocoltype" | "protocoldesc"))
    }

    /// Removes every extension that [`is_login`].
    pub fn remove_login(&mut self, parser: &mut Parser) {
        if self.attributes().any(|(name, _)| NAMES.contains(&name)) {
            self.remove(parser, &NAMES);
        }
    }
}
