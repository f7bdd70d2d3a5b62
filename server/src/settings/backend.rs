//! The backend's settings: which backend is used, the Kafka client's properties, and conflicts.

use std::fmt;

use super::sources::Assignment;
use super::{BackendKind, Settings, SettingsError, Storage, check_conflicts};

/// The prefixes that mark a key as a Kafka client property, and whether each prefix is part of the
/// property's name.
const KAFKA_PREFIXES: [(&str, bool); 6] = [
    ("millrace.kafka.", false),
    ("eventmesh.server.kafka.", false),
    ("kafka.", false),
    ("security.", true),
    ("sasl.", true),
    ("ssl.", true),
];

/// The properties that are passed on to the Kafka client, under the client's own names.
#[derive(Clone, Default)]
pub(crate) struct KafkaClient(Vec<(String, Assignment)>);

impl KafkaClient {
    /// Returns the client's name for `key`, or `None` if it is not a Kafka property.
    fn property_name(key: &str) -> Option<String> {
        let name = key.to_ascii_lowercase();
        KAFKA_PREFIXES.iter().find_map(|&(prefix, keeps_prefix)| {
            name.strip_prefix(prefix)
                .map(|rest| if keeps_prefix { &name[..] } else { rest }.to_owned())
        })
    }

    pub(super) fn is_property(key: &str) -> bool {
        Self::property_name(key).is_some()
    }

    /// Adds an assignment if it is a Kafka property, replacing any earlier one of that name.
    pub(super) fn add(&mut self, assignment: Assignment) {
        if let Some(property) = Self::property_name(&assignment.name) {
            self.0.retain(|(other, _)| *other != property);
            self.0.push((property, assignment));
        }
    }

    pub(crate) fn properties(&self) -> Vec<(String, String)> {
        self.0.iter().map(|(name, assignment)| (name.clone(), assignment.value.clone())).collect()
    }

    /// Whether `security.protocol` names this layer: `ssl` or `sasl`.
    pub(super) fn protocol_has(&self, layer: &str) -> bool {
        let protocol = self.0.iter().find(|(name, _)| name == "security.protocol");
        protocol
            .is_some_and(|(_, assignment)| assignment.value.to_ascii_lowercase().contains(layer))
    }

    /// Warns of `ssl.*` and `sasl.*` properties, which the client ignores unless
    /// `security.protocol` includes that layer.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(name, Assignment { origin, .. })| {
            let layer = name
                .split('.')
                .next()
                .filter(|it| ["ssl", "sasl"].contains(it) && !self.protocol_has(it))?;
            Some(format!(
                "{name} (from {origin}) is unused, since security.protocol has no {}",
                layer.to_uppercase()
            ))
        })
    }

    /// Returns each property as `key=value`, with secrets masked, and its origin.
    pub(super) fn shown(&self) -> impl Iterator<Item = (String, String)> {
        self.0.iter().map(|(name, assignment)| {
            let is_secret = assignment.is_secret
                || ["password", "secret", "jaas", ".key", "token", "config"]
                    .iter()
                    .any(|part| name.contains(part));
            let value = if is_secret { "********" } else { &assignment.value };
            (format!("millrace.kafka.{name}={value}"), assignment.origin.to_string())
        })
    }
}

impl fmt::Debug for KafkaClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.shown()).finish()
    }
}

impl BackendKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Kafka => "kafka",
            Self::RocketMq => "rocketmq",
            Self::RocketMq5 => "rocketmq5",
        }
    }
}

impl Settings {
    /// The backend that stores the events, if `eventmesh.storage.type` names one.
    pub(crate) fn storage_backend(&self) -> Option<BackendKind> {
        match self.storage {
            Storage::Backend(kind) => Some(kind),
            Storage::Wal | Storage::Memory => None,
        }
    }

    /// The backend that stores the events, or that they are forwarded to.
    pub(crate) fn backend(&self) -> Option<BackendKind> {
        self.storage_backend().or(self.forward_to)
    }

    pub(super) fn check_backend(&self) -> Result<(), SettingsError> {
        let is_store = self.storage_backend().is_some();
        check_conflicts(&[
            (
                self.forward_topics.is_empty() != self.forward_to.is_none(),
                "millrace.forward.topics and millrace.forward.to are set together or not at all",
            ),
            (
                is_store && self.forward_to.is_some(),
                "millrace.forward.to copies the broker's own log, so eventmesh.storage.type must be wal or memory",
            ),
            (
                !is_store && !self.backend_topics.is_empty(),
                "millrace.backend.topics needs a backend as eventmesh.storage.type",
            ),
            (
                is_store && self.dedup_window.is_some(),
                "millrace.dedup.window works on the broker's own log, so eventmesh.storage.type must be wal or memory",
            ),
            (
                self.rocketmq_access_key.is_some() != self.rocketmq_secret_key.is_some(),
                "millrace.rocketmq.access.key and millrace.rocketmq.secret.key are set together or not at all",
            ),
        ])
    }
}
