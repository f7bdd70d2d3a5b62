//! Kafka's settings as the caller gives them, and the error for settings that cannot be used.

use std::{fmt, io};

use rdkafka::error::KafkaError;

use crate::record::Format;

/// The settings that only Kafka has.
#[derive(Clone, Default)]
pub struct Config {
    /// The bootstrap servers, each as `host:port`, with commas between them.
    pub servers: String,
    /// How events are written.
    pub format: Format,
    /// The partition count of the topics that we create, in place of the cluster's default.
    pub partitions: Option<u32>,
    /// The replication factor of the topics that we create, in place of the cluster's default.
    pub replication_factor: Option<u16>,
    /// Further client properties, by librdkafka's names or, for security, by Java's. If a name
    /// repeats, the last value wins.
    pub properties: Vec<(String, String)>,
    /// The HTTP client for calls to an OAuth token server.
    pub web: Option<ureq::Agent>,
}

/// Leaves out the properties' values, which may be secret.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("servers", &self.servers)
            .field("format", &self.format)
            .field("partitions", &self.partitions)
            .field("replication_factor", &self.replication_factor)
            .field("properties", &self.properties.iter().map(|(key, _)| key).collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}

/// Why a client cannot be created. It never contains a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One property is invalid.
    #[error("the Kafka setting {key} is refused: {problem}")]
    Property {
        /// The property's name.
        key: String,
        /// What is wrong with it.
        problem: String,
    },
    /// librdkafka refuses the combination of properties.
    #[error("the Kafka client cannot start: {0}")]
    Client(String),
    /// A thread cannot be started.
    #[error("the Kafka client cannot start a thread: {0}")]
    Thread(#[from] io::Error),
}

impl From<KafkaError> for Error {
    fn from(error: KafkaError) -> Self {
        match error {
            // The last field is the value, which may be secret.
            KafkaError::ClientConfig(_, problem, key, _) => Self::Property { key, problem },
            KafkaError::ClientCreation(problem) => Self::Client(problem),
            other => Self::Client(other.to_string()),
        }
    }
}
