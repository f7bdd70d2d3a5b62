//! Gives each key of the table its value, then accounts for whatever else was set.

use super::key::Key;
use super::sources::{Assignment, Origin, Sources};
use super::syntax::Syntax;
use super::{SettingsError, unsupported};

/// How one key was settled.
#[derive(Debug)]
pub(super) struct Row {
    pub key: Key,
    /// The value, masked if it is a secret.
    pub shown: String,
    /// Where it was set, and under which name if not its own.
    pub origin: String,
}

pub(super) struct Resolver<'a> {
    sources: Sources<'a>,
    rows: Vec<Row>,
}

impl<'a> Resolver<'a> {
    pub(super) fn new(sources: Sources<'a>) -> Self {
        Self { sources, rows: Vec::new() }
    }

    pub(super) fn resolve<T>(&mut self, key: Key, syntax: Syntax<T>) -> Result<T, SettingsError> {
        let own = self.sources.claim(key.name, key.aliases);
        let fallback = key.fallback.and_then(|name| self.sources.claim(name, &[]));
        let given = own.or(fallback).unwrap_or_else(|| self.default(&key));

        if let Some(form) = indirection(&given.value) {
            return Err(given.unsupported(form, "give the value itself"));
        }
        if let Some(value) =
            key.unsupported_values.iter().find(|value| value.eq_ignore_ascii_case(&given.value))
        {
            return Err(given.unsupported(value, &format!("expected {}", syntax.allowed)));
        }

        let renamed = !given.is_named(key.name);
        let conversion = key.alias_conversion.filter(|_| renamed);
        let converted = conversion.and_then(|convert| convert(&given.value));
        let text = converted.as_deref().unwrap_or(&given.value);
        let Some(value) = syntax.parse(text) else {
            return Err(SettingsError::BadValue {
                value: key.mask(&given.value),
                key: given.name,
                origin: given.origin,
                allowed: syntax.allowed,
            });
        };

        let alias = if renamed { format!(", as {}", given.name) } else { String::new() };
        let origin = format!("{}{alias}", given.origin);
        self.rows.push(Row { shown: key.mask(text), origin, key });
        Ok(value)
    }

    /// Returns the rows, and a warning for each key that was set to no effect.
    pub(super) fn finish(mut self) -> Result<(Vec<Row>, Vec<String>), SettingsError> {
        unsupported::refuse_missing_features(&mut self.sources)?;
        let backends = unsupported::claim_backend_keys(&mut self.sources);
        let known = self.rows.iter().flat_map(|row| row.key.names()).chain(unsupported::names());
        let known: Vec<_> = known.collect();

        let mut warnings = Vec::new();
        for stray in backends.into_iter().chain(self.sources.unclaimed()) {
            if unsupported::is_kafka_client_key(&stray.name) {
                return Err(stray.unsupported("a backend", "remove the key"));
            }
            let problem = match unsupported::why_inapplicable(&stray.name) {
                Some(reason) => reason.to_owned(),
                None => format!("is unknown; the nearest key is {}", nearest(&stray.name, &known)),
            };
            warnings.push(format!("{} (from {}) {problem}", stray.name, stray.origin));
        }
        Ok((self.rows, warnings))
    }

    fn default(&self, key: &Key) -> Assignment {
        let special = key.special_default.as_ref().filter(|special| {
            let mut rows = self.rows.iter();
            rows.any(|row| {
                row.key.name == special.key && row.shown.eq_ignore_ascii_case(special.value)
            })
        });
        let default = special.map_or(key.default, |special| special.default);
        Assignment::new(key.name, default, Origin::Default)
    }
}

/// Names the way in which `value` points elsewhere, if it does. Taking such a value literally
/// would make a guessable token out of `${TOKEN}`.
fn indirection(value: &str) -> Option<&'static str> {
    let value = value.to_ascii_lowercase();
    if value.contains("${") {
        Some("a ${...} reference")
    } else if value.starts_with("file:") {
        Some("a file: reference")
    } else if value.starts_with("arn:aws") {
        Some("an AWS ARN")
    } else {
        None
    }
}

/// Leaves the prefixes out of the comparison, since they are easily forgotten or mixed up.
fn nearest<'k>(name: &str, known: &[&'k str]) -> &'k str {
    let bare = |key: &str| key.to_lowercase().replace("millrace.", "").replace("eventmesh.", "");
    let name = bare(name);
    let likeness = |key| strsim::normalized_damerau_levenshtein(&name, &bare(key));
    // Of equals `max_by` takes the last, and a key is listed before its aliases.
    let best = known.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.expect("the table has keys")
}
