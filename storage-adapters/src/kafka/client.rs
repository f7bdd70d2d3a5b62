//! What all of librdkafka's clients have in common: their threads, their log and their errors.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use rdkafka::ClientContext;
use rdkafka::client::Client;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;

use super::{Error, Shared, oauth};
use crate::{BackendError, ErrorKind};

/// How often a waiting thread wakes to check its timers.
pub(super) const TICK: Duration = Duration::from_millis(100);
/// A server that has not responded within this time counts as unreachable.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);

/// A consumer that only fetches. It joins no group and commits no offsets.
pub(super) type Fetcher = BaseConsumer<LogContext>;

/// Forwards a client's log lines and errors to our log, at the debug level. The errors that matter
/// are also reported in other ways.
pub(super) struct LogContext;

impl ClientContext for LogContext {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", facility, "{message}");
    }

    fn error(&self, _: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", "{reason}");
    }
}

impl ConsumerContext for LogContext {}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(work).map(drop)
}

/// Starts a thread that serves a client's callbacks by calling `poll` repeatedly. When no other
/// thread holds the client any more, this one closes it, however long that takes.
pub(super) fn spawn_poller<C: Send + Sync + 'static>(
    name: &str,
    client: C,
    mut poll: impl FnMut(&C) + Send + 'static,
) -> io::Result<Arc<C>> {
    let client = Arc::new(client);
    let held = client.clone();
    spawn(name, move || {
        while Arc::strong_count(&held) > 1 {
            poll(&held);
        }
    })?;
    Ok(client)
}

pub(super) fn new_fetcher(shared: &Arc<Shared>) -> Result<Arc<Fetcher>, Error> {
    let fetcher: Fetcher = shared.settings.fetcher().create_with_context(LogContext)?;
    let (shared, mut token_version) = (shared.clone(), 0);
    Ok(spawn_poller("kafka-fetcher", fetcher, move |fetcher| {
        oauth::apply_token(&shared, fetcher.client(), &mut token_version);
        fetcher.poll(TICK);
    })?)
}

/// Fetches the metadata of at least these topics, which also refreshes the client's own cache.
pub(super) fn describe<C: ClientContext>(
    client: &Client<C>,
    topics: &[&str],
) -> KafkaResult<Metadata> {
    let only = topics.first().filter(|_| topics.len() == 1);
    let metadata = client.fetch_metadata(only.copied(), REQUEST_TIMEOUT)?;
    // A broker that has just started knows of no broker and no topic.
    if metadata.brokers().is_empty() {
        return Err(KafkaError::MetadataFetch(Code::BrokerNotAvailable));
    }
    Ok(metadata)
}

pub(super) fn unavailable(message: impl Into<String>) -> BackendError {
    BackendError { kind: ErrorKind::Unavailable, message: message.into() }
}

pub(super) fn from_kafka_error(error: &KafkaError) -> BackendError {
    from_kafka_code(error.rdkafka_error_code().unwrap_or(Code::Fail))
}

pub(super) fn from_kafka_code(code: Code) -> BackendError {
    let kind = match code {
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => ErrorKind::TooLarge,
        Code::InvalidTopic | Code::InvalidRecord | Code::InvalidMessage => ErrorKind::Invalid,
        Code::Authentication
        | Code::SaslAuthenticationFailed
        | Code::TopicAuthorizationFailed
        | Code::ClusterAuthorizationFailed => ErrorKind::Denied,
        _ => ErrorKind::Unavailable,
    };
    BackendError { kind, message: format!("Kafka: {code}") }
}
