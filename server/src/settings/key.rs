//! What the table can say about a key, apart from the syntax of its values.

/// Turns the value of another product's key into ours. `None` leaves it as it is.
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
    pub special_default: Option<SpecialDefault>,
    pub secret: bool,
}

/// The default that holds while `key`, which comes earlier in the table, has `value`.
#[derive(Debug)]
pub(super) struct SpecialDefault {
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

    pub(super) fn or_to(self, default: &'static str, when: (&'static str, &'static str)) -> Self {
        let (key, value) = when;
        Self { special_default: Some(SpecialDefault { key, value, default }), ..self }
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

    /// Every name under which the key can be set.
    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.name].into_iter().chain(self.fallback).chain(self.aliases.iter().copied())
    }

    /// `value` as it may be shown.
    pub(super) fn mask(&self, value: &str) -> String {
        let has_login = value.contains("://") && value.contains('@');
        if has_login || self.secret && !value.is_empty() { "********" } else { value }.to_owned()
    }
}
