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
use crate::{Fault, FaultKind};

/// How often threads look at the clock.
pub(super) const TICK: Duration = Duration::from_millis(100);
/// A server that has not answered in this time is taken to be away.
pub(super) const SILENCE: Duration = Duration::from_secs(4);

/// A consumer that only fetches.
pub(super) type Fetcher = BaseConsumer<Quiet>;

/// Sends a client's log and errors to ours, at the debug level. Those that matter become faults.
pub(super) struct Quiet;

impl ClientContext for Quiet {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", facility, "{message}");
    }

    fn error(&self, _: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", "{reason}");
    }
}

impl ConsumerContext for Quiet {}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(work).map(drop)
}

/// Gives a client a thread, which serves its callbacks by repeating `poll`. When nobody else holds
/// the client, that thread closes it, however long that takes.
pub(super) fn attend<C: Send + Sync + 'static>(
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

pub(super) fn fetcher(shared: &Arc<Shared>) -> Result<Arc<Fetcher>, Error> {
    let fetcher: Fetcher = shared.settings.fetcher().create_with_context(Quiet)?;
    let (shared, mut token) = (shared.clone(), 0);
    Ok(attend("kafka-fetcher", fetcher, move |fetcher| {
        oauth::supply(&shared, fetcher.client(), &mut token);
        fetcher.poll(TICK);
    })?)
}

/// Describes at least these topics, and brings the client's own view of them up to date.
pub(super) fn describe<C: ClientContext>(
    client: &Client<C>,
    topics: &[&str],
) -> KafkaResult<Metadata> {
    let only = topics.first().filter(|_| topics.len() == 1);
    let metadata = client.fetch_metadata(only.copied(), SILENCE)?;
    // A broker that has just started knows of no broker and no topic.
    if metadata.brokers().is_empty() {
        return Err(KafkaError::MetadataFetch(Code::BrokerNotAvailable));
    }
    Ok(metadata)
}

pub(super) fn unavailable(message: impl Into<String>) -> Fault {
    Fault { kind: FaultKind::Unavailable, message: message.into() }
}

pub(super) fn fault_of(error: &KafkaError) -> Fault {
    fault_of_code(error.rdkafka_error_code().unwrap_or(Code::Fail))
}

pub(super) fn fault_of_code(code: Code) -> Fault {
    let kind = match code {
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => FaultKind::TooLarge,
        Code::InvalidTopic | Code::InvalidRecord | Code::InvalidMessage => FaultKind::Invalid,
        Code::Authentication
        | Code::SaslAuthenticationFailed
        | Code::TopicAuthorizationFailed
        | Code::ClusterAuthorizationFailed => FaultKind::Denied,
        _ => FaultKind::Unavailable,
    };
    Fault { kind, message: format!("Kafka: {code}") }
}
