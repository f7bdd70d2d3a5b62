//! Kafka, through librdkafka.
//!
//! Many of that library's calls block, so the work is split between threads that exchange messages:
//!
//! - `writer` passes events to an idempotent producer, and `in_flight` collects their delivery reports;
//! - `creator` creates a missing topic before its first write;
//! - `reader` drains the partitions of each `tail`. They are assigned manually, so no group is joined;
//! - `metadata` fetches partitions and watermarks for the reader, and its results update `health`;
//! - `oauth` renews the token that all clients use.

mod admin;
mod client;
mod config;
mod creator;
mod ffi;
mod health;
mod in_flight;
mod metadata;
mod oauth;
mod partition;
mod reader;
mod recent_writes;
mod settings;
mod tail;
mod writer;

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use millrace_core::{Name, TailFrom};
use rdkafka::producer::BaseProducer;

use self::client::{Fetcher, LogContext};
pub use self::config::{Config, Error};

use self::health::Health;
use self::recent_writes::RecentWrites;
use self::settings::Settings;
use crate::names::{NameMapper, NamingRules};
use crate::{Backend, BackendOptions, OutgoingEvent, ProduceId, Reporter, TailId};

const NAMING_RULES: NamingRules = NamingRules {
    punctuation: ".-",
    separator: '.',
    bytes_max: 249,
    is_reserved: |name| {
        matches!(name, "." | ".." | "__consumer_offsets" | "__transaction_state")
            || matches!(name, "__cluster_metadata" | "__share_group_state")
    },
};

/// Checks the settings, and reads the files that they name. It connects to nothing.
pub fn check(config: &Config, options: &BackendOptions) -> Result<(), Error> {
    init_openssl();
    // librdkafka checks many properties only when it creates a client.
    let settings = Settings::new(config, options)?.offline();
    let _: BaseProducer = settings.producer(settings.batch_bytes()).create()?;
    let _: Fetcher = settings.fetcher().create_with_context(LogContext)?;
    Ok(())
}

/// Initialises OpenSSL before librdkafka does. Otherwise OpenSSL would free its state at exit,
/// while other threads still use it.
fn init_openssl() {
    openssl::init();
}

/// Starts a client, and does not wait for the server.
pub fn connect(
    config: Config,
    options: BackendOptions,
    report: Reporter,
) -> Result<Box<dyn Backend>, Error> {
    init_openssl();
    let shared = Arc::new(Shared {
        settings: Settings::new(&config, &options)?,
        names: NameMapper::new(NAMING_RULES, options.namespace.as_deref()),
        health: Health::new(report.clone(), options.retry_interval),
        recent_writes: RecentWrites::default(),
        tokens: oauth::Tokens::default(),
        config,
        options,
        report,
    });
    oauth::start(&shared)?;
    let (writer, writer_inbox) = mpsc::channel();
    let (reader, reader_inbox) = mpsc::channel();
    // If a later thread fails to start, dropping this ends the earlier ones.
    let kafka = Kafka { writer, reader, metadata: metadata::start(&shared)? };
    reader::start(&shared, reader_inbox, kafka.reader.clone(), kafka.metadata.clone())?;
    writer::start(&shared, writer_inbox, kafka.writer.clone(), kafka.reader.clone())?;
    Ok(Box::new(kafka))
}

/// What every thread needs.
struct Shared {
    config: Config,
    options: BackendOptions,
    settings: Settings,
    names: NameMapper,
    health: Health,
    recent_writes: RecentWrites,
    tokens: oauth::Tokens,
    report: Reporter,
}

struct Kafka {
    writer: Sender<writer::Message>,
    reader: Sender<reader::Message>,
    metadata: Sender<metadata::MetadataRequest>,
}

impl Backend for Kafka {
    fn produce(&mut self, id: ProduceId, topic: &Name, events: Vec<OutgoingEvent>) {
        let write = writer::Write { id, topic: topic.clone(), events, started_at: Instant::now() };
        _ = self.writer.send(writer::Message::Write(write));
    }

    fn tail(&mut self, id: TailId, topic: &Name, from: TailFrom, is_shared: bool) {
        _ = self.reader.send(reader::Message::Tail { id, topic: topic.clone(), from, is_shared });
    }

    fn advance(&mut self, id: TailId) {
        _ = self.reader.send(reader::Message::Advance(id));
    }

    fn untail(&mut self, id: TailId) {
        _ = self.reader.send(reader::Message::Untail(id));
    }

    fn refresh_policy(&mut self, id: TailId) {
        _ = self.reader.send(reader::Message::RefreshPolicy(id));
    }

    fn list_topics(&mut self) {
        _ = self.metadata.send(metadata::MetadataRequest::ListTopics);
    }
}

/// The threads are not joined, since closing a client waits for a server that hangs.
impl Drop for Kafka {
    fn drop(&mut self) {
        _ = self.writer.send(writer::Message::Stop);
        _ = self.reader.send(reader::Message::Stop);
    }
}
