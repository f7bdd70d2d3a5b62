//! The builder with which the table describes a key: its names, defaults and secrecy.

/// Converts the value of another product's key to ours. `None` leaves it unchanged.
pub(super) type Conversion = fn(&str) -> Option<String>;

/// A key's names and defaults. Defaults are text, so they pass the same checks as any value.
#[derive(Debug, Default)]
pub(super) struct Key {
    pub name: &'static str,
    pub default: &'static str,
    /// Other products' names for this key.
    pub aliases: &'static [&'static str],
    pub alias_conversion: Option<Conversion>,
    /// A key that gives the value when no source sets this one.
    pub fallback: Option<&'static str>,
    pub conditional_default: Option<ConditionalDefault>,
    pub secret: bool,
    /// Whether SIGHUP applies a change.
    pub reloads: bool,
}

/// A default that applies when `key`, which must come earlier in the table, has `value`.
#[derive(Debug)]
pub(super) struct ConditionalDefault {
    pub key: &'static str,
    pub value: &'static str,
    pub default: &'static str,
}

pub(super) fn key(name: &'static str) -> Key {
    Key { name, ..Key::default() }
}

impl Key {
    pub(super) fn defaults_to(self, default: &'static str) -> Self {
        Self { default, ..self }
    }

    pub(super) fn defaults_to_when(
        self,
        default: &'static str,
        when: (&'static str, &'static str),
    ) -> Self {
        let (key, value) = when;
        Self { conditional_default: Some(ConditionalDefault { key, value, default }), ..self }
    }

    pub(super) fn aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    pub(super) fn converted_by(self, conversion: Conversion) -> Self {
        Self { alias_conversion: Some(conversion), ..self }
    }

    pub(super) fn falls_back_on(self, key: &'static str) -> Self {
        Self { fallback: Some(key), ..self }
    }

    pub(super) fn secret(self) -> Self {
        Self { secret: true, ..self }
    }

    pub(super) fn reloads(self) -> Self {
        Self { reloads: true, ..self }
    }

    /// Every name under which the key can be set.
    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.name].into_iter().chain(self.fallback).chain(self.aliases.iter().copied())
    }

    /// Returns `value`, or asterisks if the key is secret or the value is a URL with a login.
    pub(super) fn mask(&self, value: &str) -> String {
        let has_login = value.contains("://") && value.contains('@');
        if has_login || self.secret && !value.is_empty() { "********" } else { value }.to_owned()
    }
}
