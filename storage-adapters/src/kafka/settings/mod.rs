//! Builds the properties of each librdkafka client from our defaults, the user's properties, and
//! the fixed ones that the guarantees depend on.

mod jaas;
mod jks;
#[cfg(test)]
mod tests;
mod tls;

use std::collections::BTreeMap;
use std::fmt::Display;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;

pub(super) use self::jaas::OAuthGrant;
use super::config::{Config, Error};
use crate::BackendOptions;

type Properties = BTreeMap<String, String>;

/// The default batch size: well below a topic's default limit, and enough to fill a fast link.
const BATCH_BYTES: usize = 256 << 10;

/// librdkafka's other names for properties that are set here.
const ALIASES: [(&str, &str); 7] = [
    ("request.required.acks", "acks"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("fetch.max.wait.ms", "fetch.wait.max.ms"),
    ("auto.commit.enable", "enable.auto.commit"),
];

/// A property, the values that the user may give it (the first is the default), and why no others.
const FIXED: [(&str, &[&str], &str); 11] = [
    ("acks", &["all", "-1"], "a write counts only when every replica in sync has it"),
    ("enable.idempotence", &["true"], "retries must neither repeat nor reorder events"),
    (
        "partitioner",
        &["murmur2", "consistent", "fnv1a"],
        "events with the same key, or none, must share a partition, as with murmur2, consistent and fnv1a",
    ),
    ("delivery.report.only.error", &["false"], "every write needs its receipt"),
    ("transactional.id", &[], "events are not written in transactions"),
    ("message.timeout.ms", &[], "the broker sets the time that a write may take"),
    ("allow.auto.create.topics", &["false"], "writes create topics, and reads never do"),
    ("enable.auto.commit", &["false"], "the broker keeps its own positions"),
    ("enable.auto.offset.store", &["false"], "the broker keeps its own positions"),
    ("auto.offset.reset", &["error"], "records that are gone must be counted"),
    ("enable.partition.eof", &["true"], "a tail must know when it has caught up"),
];

pub(super) struct Settings {
    properties: Properties,
    group_id: String,
    batch_bytes: usize,
    pub(super) grant: Option<OAuthGrant>,
}

impl Settings {
    pub(super) fn new(config: &Config, options: &BackendOptions) -> Result<Self, Error> {
        let mut given = Properties::new();
        for (key, value) in &config.properties {
            let alias = ALIASES.iter().find(|(alias, _)| alias == key);
            given.insert(alias.map_or(&**key, |(_, name)| name).to_owned(), value.clone());
        }
        for (key, allowed, reason) in FIXED {
            let value = match given.get(key) {
                None => allowed.first(),
                Some(value) => {
                    let chosen = allowed.iter().find(|it| it.eq_ignore_ascii_case(value));
                    Some(chosen.ok_or_else(|| invalid_property(key, reason))?)
                }
            };
            given.extend(value.map(|value| (key.to_owned(), (*value).to_owned())));
        }
        let grant = jaas::translate(&mut given)?;
        tls::translate(&mut given, &options.tls)?;

        let batch_bytes = given.remove("batch.size").map_or(Ok(BATCH_BYTES), |it| it.parse());
        let batch_bytes = batch_bytes.map_err(|error| invalid_property("batch.size", error))?;
        // librdkafka requires a group id even for manually assigned partitions. It never joins that
        // group.
        let group_id = given.remove("group.id").unwrap_or_else(|| match &options.namespace {
            Some(namespace) => format!("{namespace}.millrace"),
            None => "millrace".to_owned(),
        });
        let mut properties = defaults(config, options);
        properties.extend(given);
        if properties["bootstrap.servers"].trim().is_empty() {
            return Err(invalid_property("bootstrap.servers", "it names no server"));
        }
        Ok(Self { properties, group_id: group_id + &options.group_suffix, batch_bytes, grant })
    }

    /// Returns settings for clients that contact no server and request no Kerberos ticket.
    pub(super) fn offline(mut self) -> Self {
        self.properties.remove("bootstrap.servers");
        self.properties.insert(jaas::RELOGIN.into(), "0".into());
        self
    }

    pub(super) fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    pub(super) fn producer(&self, batch_bytes: usize) -> ClientConfig {
        let mut config = self.base_config();
        config.set("batch.size", batch_bytes.to_string()).set("enable.idempotence", "true");
        config
    }

    pub(super) fn fetcher(&self) -> ClientConfig {
        let mut config = self.base_config();
        config.set("group.id", &self.group_id);
        config
    }

    /// The properties that all clients share. They suffice for one that neither produces nor
    /// fetches.
    pub(super) fn base_config(&self) -> ClientConfig {
        let mut config: ClientConfig = self.properties.clone().into_iter().collect();
        config.remove("enable.idempotence").set_log_level(RDKafkaLogLevel::Debug);
        config
    }
}

fn defaults(config: &Config, options: &BackendOptions) -> Properties {
    let retry_ms = options.retry_interval.as_millis().clamp(1, 3_600_000);
    // The broker decides what is too large, so our own limit leaves room for a key and headers.
    let record_bytes = options.event_bytes_max.saturating_mul(2).clamp(1 << 20, 1_000_000_000);
    let defaults: [(_, &dyn Display); _] = [
        ("bootstrap.servers", &config.servers),
        ("client.id", &"millrace"),
        ("enable.metrics.push", &false),
        ("socket.keepalive.enable", &true),
        ("socket.nagle.disable", &true),
        ("reconnect.backoff.ms", &retry_ms.min(100)),
        ("reconnect.backoff.max.ms", &retry_ms),
        // This is how soon the producer uses a partition that was added.
        ("topic.metadata.refresh.interval.ms", &5000),
        ("message.max.bytes", &record_bytes),
        ("message.timeout.ms", &options.produce_timeout.as_millis().clamp(1, i32::MAX as u128)),
        // Batches still form while earlier requests are in flight.
        ("linger.ms", &0),
        // The caller limits what is in flight.
        ("queue.buffering.max.messages", &i32::MAX),
        ("queue.buffering.max.kbytes", &i32::MAX),
        // The broker responds as soon as it has a record. But a partition that is new, or whose
        // queue has room again, must wait for the fetch in flight.
        ("fetch.wait.max.ms", &50),
        ("fetch.queue.backoff.ms", &10),
        ("check.crcs", &true),
        // This limit applies to each partition.
        ("queued.max.messages.kbytes", &2048),
        ("fetch.max.bytes", &record_bytes.max(16 << 20)),
    ];
    defaults.into_iter().map(|(key, value)| (key.to_owned(), value.to_string())).collect()
}

fn invalid_property(key: &str, problem: impl Display) -> Error {
    Error::Property { key: key.to_owned(), problem: problem.to_string() }
}
