//! Kafka, through librdkafka.
//!
//! Many of that library's calls block, so the work is split between threads, which speak in messages:
//!
//! - the `writer` hands events to an idempotent producer, and its `ledger` awaits their receipts;
//! - the `creator` makes sure of a topic before its first write;
//! - the `reader` drains each `tail`'s partitions, which are assigned by hand: no group is joined;
//! - the `survey` finds partitions and offsets for the reader, and thereby learns the server's `health`;
//! - `oauth` renews the token of them all.

mod admin;
mod client;
mod config;
mod confirmed;
mod creator;
mod ffi;
mod health;
mod ledger;
mod oauth;
mod partition;
mod reader;
mod settings;
mod survey;
mod tail;
mod writer;

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use millrace_core::{Name, TailFrom};
use rdkafka::producer::BaseProducer;

use self::client::{Fetcher, Quiet};
pub use self::config::{Config, Error};

use self::confirmed::Confirmed;
use self::health::Health;
use self::settings::Settings;
use crate::names::{Alphabet, Names};
use crate::{Backend, Common, Outgoing, ProduceId, Reporter, TailId};

const ALPHABET: Alphabet = Alphabet {
    punctuation: ".-",
    separator: '.',
    bytes_max: 249,
    is_reserved: |name| {
        matches!(name, "." | ".." | "__consumer_offsets" | "__transaction_state")
            || matches!(name, "__cluster_metadata" | "__share_group_state")
    },
};

/// Checks the settings, and reads the files that they name. It connects to nothing.
pub fn check(config: &Config, common: &Common) -> Result<(), Error> {
    keep_openssl_until_the_end();
    // librdkafka checks many properties only when it creates a client.
    let settings = Settings::new(config, common)?.offline();
    let _: BaseProducer = settings.producer(settings.batch_bytes()).create()?;
    let _: Fetcher = settings.fetcher().create_with_context(Quiet)?;
    Ok(())
}

/// Started by librdkafka, OpenSSL would free itself at exit, under threads that still use it.
fn keep_openssl_until_the_end() {
    openssl::init();
}

/// Starts a client, and does not wait for the server.
pub fn connect(
    config: Config,
    common: Common,
    report: Reporter,
) -> Result<Box<dyn Backend>, Error> {
    keep_openssl_until_the_end();
    let shared = Arc::new(Shared {
        settings: Settings::new(&config, &common)?,
        names: Names::new(ALPHABET, common.namespace.as_deref()),
        health: Health::new(report.clone(), common.retry_interval),
        confirmed: Confirmed::default(),
        tokens: oauth::Tokens::default(),
        config,
        common,
        report,
    });
    oauth::start(&shared)?;
    let (writer, writer_inbox) = mpsc::channel();
    let (reader, reader_inbox) = mpsc::channel();
    // If a later thread fails to start, dropping this ends the earlier ones.
    let kafka = Kafka { writer, reader, survey: survey::start(&shared)? };
    reader::start(&shared, reader_inbox, kafka.reader.clone(), kafka.survey.clone())?;
    writer::start(&shared, writer_inbox, kafka.writer.clone(), kafka.reader.clone())?;
    Ok(Box::new(kafka))
}

/// What every thread needs.
struct Shared {
    config: Config,
    common: Common,
    settings: Settings,
    names: Names,
    health: Health,
    confirmed: Confirmed,
    tokens: oauth::Tokens,
    report: Reporter,
}

struct Kafka {
    writer: Sender<writer::Message>,
    reader: Sender<reader::Message>,
    survey: Sender<survey::Job>,
}

impl Backend for Kafka {
    fn produce(&mut self, id: ProduceId, topic: &Name, events: Vec<Outgoing>) {
        let write = writer::Write { id, topic: topic.clone(), events, began: Instant::now() };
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

    fn list_topics(&mut self) {
        _ = self.survey.send(survey::Job::ListTopics);
    }
}

/// The threads are not joined, since closing a client waits for a server that hangs.
impl Drop for Kafka {
    fn drop(&mut self) {
        _ = self.writer.send(writer::Message::Stop);
        _ = self.reader.send(reader::Message::Stop);
    }
}
