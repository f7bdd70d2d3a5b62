//! Resolves each key of the table to its value, then checks the keys that are left over.

use super::key::Key;
use super::sources::{Assignment, Origin, Sources};
use super::syntax::Syntax;
use super::unused::{self, OTHER_STORAGE};
use super::{
    BackendKind, KafkaClient, LoadedSettings, References, Settings, SettingsError, lint, unknown,
};

/// A key with its effective value, for the report and the warnings.
#[derive(Debug)]
pub(super) struct ResolvedKey {
    pub key: Key,
    /// The value, masked if it is a secret.
    pub shown: String,
    /// Where the key was set, and under which alias, if any.
    pub origin: String,
    /// Whether a source sets it.
    pub is_set: bool,
}

pub(super) struct Resolver {
    /// The sources before any key was taken from them.
    all: Sources,
    sources: Sources,
    references: References,
    keys: Vec<ResolvedKey>,
}

impl Resolver {
    pub(super) fn new(sources: Sources) -> Result<Self, SettingsError> {
        let mut references = sources.references();
        // Any value may refer to `${ENV}`, so this key is resolved ahead of the table.
        if let Some(assignment) = sources.clone().take("millrace.environment", &["environment"]) {
            references.set_environment(assignment.resolved(&references)?.value);
        }
        Ok(Self { all: sources.clone(), sources, references, keys: Vec::new() })
    }

    pub(super) fn resolve<T>(&mut self, key: Key, syntax: Syntax<T>) -> Result<T, SettingsError> {
        let own = self.sources.take(key.name, key.aliases);
        let fallback = key.fallback.and_then(|name| self.sources.take(name, &[]));
        let assignment = own.or(fallback).unwrap_or_else(|| self.default_assignment(&key));

        let assignment =
            assignment.strip_quotes_and_comment(|text| syntax.parse(text).is_some())?;
        let assignment = assignment.resolved(&self.references)?;
        if syntax.is_path {
            let problem = if assignment.is_secret {
                Some("it takes a path, not a file's text or a secret; leave out file:")
            } else {
                lint::check_path(&assignment.value).err()
            };
            if let Some(problem) = problem {
                return Err(assignment.into_error(problem));
            }
        }
        let key = Key { secret: key.secret || assignment.is_secret, ..key };
        let is_alias = !assignment.is_named(key.name);
        let conversion = key.alias_conversion.filter(|_| is_alias);
        let converted = conversion.and_then(|convert| convert(&assignment.value));
        let text = converted.as_deref().unwrap_or(&assignment.value);
        let Some(value) = syntax.parse(text) else {
            return Err(SettingsError::BadValue {
                value: key.mask(&assignment.value),
                key: assignment.name,
                origin: assignment.origin,
                allowed: syntax.allowed,
            });
        };

        let alias = if is_alias { format!(", as {}", assignment.name) } else { String::new() };
        let origin = format!("{}{alias}", assignment.origin);
        let is_set = assignment.origin != Origin::Default;
        self.keys.push(ResolvedKey { shown: key.mask(text), origin, is_set, key });
        Ok(value)
    }

    /// Handles each key that was set but is not in the table: it goes to the Kafka client, gives a
    /// warning, or is an error.
    pub(super) fn finish(self, settings: Settings) -> Result<LoadedSettings, SettingsError> {
        let known = Vec::from_iter(self.keys.iter().flat_map(|resolved| resolved.key.names()));
        let backend = settings.backend();

        let (mut kafka_client, mut warnings) = (KafkaClient::default(), Vec::new());
        let unknown_variables = self.sources.remaining_variables().filter_map(|variable| {
            Some((variable.to_owned(), unknown::variable_warning(variable, &known)?))
        });
        let unknown_variables = unknown_variables.collect();
        let is_kafka = backend == Some(BackendKind::Kafka);
        for assignment in self.sources.into_remaining() {
            let name = format!("{} (from {})", assignment.name, assignment.origin);
            if unknown::is_foreign(&assignment.name) {
                warnings.push(format!("{name} does not apply to Millrace"));
            } else if !KafkaClient::is_property(&assignment.name) {
                warnings.push(unknown_key_warning(assignment, &known)?);
            } else if is_kafka {
                kafka_client.add(
                    assignment.strip_quotes_and_comment(|_| true)?.resolved(&self.references)?,
                );
            } else {
                warnings.push(format!("{name} {OTHER_STORAGE}"));
            }
        }
        warnings.extend(unused::warnings(&settings, &kafka_client, &self.keys));
        Ok(LoadedSettings {
            settings,
            warnings,
            kafka_client,
            references: self.references,
            sources: self.all,
            keys: self.keys,
            unknown_variables,
        })
    }

    fn default_assignment(&self, key: &Key) -> Assignment {
        let conditional = key.conditional_default.as_ref().filter(|conditional| {
            let mut keys = self.keys.iter();
            keys.any(|resolved| {
                resolved.key.name == conditional.key
                    && resolved.shown.eq_ignore_ascii_case(conditional.value)
            })
        });
        let default = conditional.map_or(key.default, |conditional| conditional.default);
        Assignment::new(key.name, default, Origin::Default)
    }
}

/// Returns the warning for an unknown key, or an error if it must stop the broker from starting.
fn unknown_key_warning(
    assignment: Assignment,
    known: &[&'static str],
) -> Result<String, SettingsError> {
    // A shell's `export NAME=value` reads as the key `export`.
    let exported = assignment.value.split_once('=').filter(|_| assignment.is_named("export"));
    let key = exported.map_or(assignment.name.clone(), |(name, _)| format!("export {name}"));
    let name = key.trim_start_matches("export ").trim_start_matches("-D");
    let (is_fatal, nearest) = (unknown::is_fatal(name), unknown::nearest(name, known));
    let error = SettingsError::Unknown { key, origin: assignment.origin, nearest };
    if is_fatal { Err(error) } else { Ok(error.to_string()) }
}
