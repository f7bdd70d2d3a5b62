//! Gives each key of the table its value, then accounts for whatever else was set.

use super::key::Key;
use super::scope::{self, OTHER_STORAGE};
use super::sources::{Assignment, Origin, Sources};
use super::syntax::Syntax;
use super::{BackendKind, KafkaClient, Loaded, References, Settings, SettingsError};

/// How one key was settled.
#[derive(Debug)]
pub(super) struct Row {
    pub key: Key,
    /// The value, masked if it is a secret.
    pub shown: String,
    /// Where it was set, and under which name if not its own.
    pub origin: String,
}

pub(super) struct Resolver {
    sources: Sources,
    references: References,
    rows: Vec<Row>,
}

impl Resolver {
    pub(super) fn new(sources: Sources, mut references: References) -> Result<Self, SettingsError> {
        // Any other value may need it, so it cannot wait for its place in the table.
        if let Some(given) = sources.clone().claim("millrace.environment", &["environment"]) {
            references.name_environment(given.resolved(&references)?.value);
        }
        Ok(Self { sources, references, rows: Vec::new() })
    }

    pub(super) fn resolve<T>(&mut self, key: Key, syntax: Syntax<T>) -> Result<T, SettingsError> {
        let own = self.sources.claim(key.name, key.aliases);
        let fallback = key.fallback.and_then(|name| self.sources.claim(name, &[]));
        let given = own.or(fallback).unwrap_or_else(|| self.default(&key));

        let given = given.resolved(&self.references)?;
        if given.is_secret && syntax.is_path {
            let problem = "it takes a path, not a file's text or a secret; leave out file:".into();
            return Err(SettingsError::Unresolved {
                key: given.name,
                origin: given.origin,
                problem,
            });
        }
        let key = Key { secret: key.secret || given.is_secret, ..key };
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

    /// Accounts for each key that was set and is not in the table.
    pub(super) fn finish(self, settings: Settings) -> Result<Loaded, SettingsError> {
        let known = Vec::from_iter(self.rows.iter().flat_map(|row| row.key.names()));
        let backend = settings.backend();

        let (mut kafka_client, mut warnings) = (KafkaClient::default(), Vec::new());
        for stray in self.sources.unclaimed() {
            let name = format!("{} (from {})", stray.name, stray.origin);
            let is_kafka = backend == Some(BackendKind::Kafka);
            let problem = match is_foreign(&stray.name) {
                true => "does not apply to Millrace".to_owned(),
                false => match kafka_client.claim(if is_kafka {
                    stray.resolved(&self.references)?
                } else {
                    stray
                }) {
                    Ok(()) if is_kafka => continue,
                    Ok(()) => OTHER_STORAGE.to_owned(),
                    Err(stray) => {
                        format!("is unknown; the nearest key is {}", nearest(&stray.name, &known))
                    }
                },
            };
            warnings.push(format!("{name} {problem}"));
        }
        let kafka_client =
            if backend == Some(BackendKind::Kafka) { kafka_client } else { KafkaClient::default() };
        warnings.extend(scope::warnings(&settings, &kafka_client, &self.rows));
        Ok(Loaded {
            settings,
            warnings,
            kafka_client,
            references: self.references,
            rows: self.rows,
        })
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

/// Whether a key is meant for Kafkorama, JSON Streams, Solace or EventMesh's connector worker. It only
/// warns, so that existing files can be brought along.
fn is_foreign(name: &str) -> bool {
    const KEYS: [&str; 6] = [
        "broker_url",
        "broker_vpn",
        "dev_mode",
        "kafka.num.stream.threads",
        "native.ssl",
        "plugins",
    ];
    let name = name.to_ascii_lowercase();
    let bare = name.strip_prefix("millrace.").unwrap_or(&name);
    KEYS.contains(&bare)
        || ["mongodb.", "eventmesh.connector."].iter().any(|it| bare.starts_with(it))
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
