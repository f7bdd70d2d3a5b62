//! Creates missing topics before their first write, and waits until the producer knows their
//! partitions.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use foldhash::HashMap;
use millrace_core::Name;
use rdkafka::admin::{AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::MetadataTopic;
use rdkafka::producer::Producer as _;

use super::Shared;
use super::admin::Admin;
use super::client::{self, REQUEST_TIMEOUT, from_kafka_code, from_kafka_error};
use super::writer::{Message, Producer};
use crate::BackendError;

/// As a partition count or replication factor, this selects the cluster's default.
const CLUSTER_DEFAULT: i32 = -1;
/// The delay between two checks of a topic that is being created.
const RETRY_DELAY: Duration = Duration::from_millis(10);
/// How long writes wait for a partition's leader that is elected but does not yet respond as
/// leader.
const LEADERS_WAIT: Duration = Duration::from_secs(2);

/// A topic to prepare. The writer gets one [`Message::Prepared`] in response.
pub(super) struct Request {
    pub(super) topic: Name,
    pub(super) name: Arc<str>,
    pub(super) producer: Arc<Producer>,
}

struct TopicCreator {
    shared: Arc<Shared>,
    writer: Sender<Message>,
    admin: Admin,
}

/// The thread ends when the sender is dropped.
pub(super) fn start(shared: &Arc<Shared>, writer: Sender<Message>) -> io::Result<Sender<Request>> {
    let (sender, inbox) = mpsc::channel();
    let mut creator = TopicCreator { shared: shared.clone(), writer, admin: Admin::new(shared) };
    client::spawn("kafka-creator", move || {
        while let Ok(first) = inbox.recv_timeout(REQUEST_TIMEOUT).or_else(|_| {
            creator.admin.close();
            inbox.recv()
        }) {
            let mut requests = iter::once(first).chain(inbox.try_iter()).collect();
            if let Err(error) = creator.prepare(&mut requests) {
                let error = from_kafka_error(&error);
                requests.iter().for_each(|request| creator.respond(request, Err(error.clone())));
                creator.admin.close();
                thread::sleep(RETRY_DELAY);
            }
        }
    })?;
    Ok(sender)
}

/// Waits until each partition's leader responds. A new leader appears in the metadata a moment
/// before it leads. It would then refuse a producer's first batch and accept the second, which
/// librdkafka takes as an ack for both.
fn await_leaders<'a>(producer: &Producer, topics: impl Iterator<Item = &'a MetadataTopic>) {
    let deadline = Instant::now() + LEADERS_WAIT;
    for topic in topics {
        for partition in topic.partitions().iter().filter(|it| it.leader() >= 0) {
            while let Some(left) = deadline.checked_duration_since(Instant::now())
                && producer.client().fetch_watermarks(topic.name(), partition.id(), left).is_err()
            {
                thread::sleep(RETRY_DELAY);
            }
        }
    }
}

impl TopicCreator {
    fn respond(&self, request: &Request, result: Result<(), BackendError>) {
        _ = self.writer.send(Message::Prepared(request.topic.clone(), result));
    }

    /// Prepares the requested topics, and removes each request that it has responded to.
    fn prepare(&mut self, requests: &mut Vec<Request>) -> KafkaResult<()> {
        let mut created = None;
        while let Some(newest) = requests.last() {
            let names: Vec<_> = requests.iter().map(|request| &*request.name).collect();
            let metadata = client::describe(newest.producer.client(), &names)?;
            let is_ready = |topic: &&MetadataTopic| {
                topic.partitions().iter().any(|partition| partition.leader() >= 0)
            };
            let ready = metadata.topics().iter().filter(is_ready);
            await_leaders(&newest.producer, ready.clone().filter(|it| names.contains(&it.name())));
            let ready = ready.map(|topic| (topic.name(), Ok(())));
            self.respond_to_known(requests, ready.collect());
            match created {
                _ if requests.is_empty() => {}
                None => {
                    let refused = self.create(requests, metadata.brokers()[0].id())?;
                    let refused =
                        refused.iter().map(|(name, it)| (&**name, Err(from_kafka_code(*it))));
                    self.respond_to_known(requests, refused.collect());
                    created = Some(Instant::now());
                }
                Some(at) if at.elapsed() < REQUEST_TIMEOUT => thread::sleep(RETRY_DELAY),
                Some(_) => return Err(KafkaError::MetadataFetch(Code::LeaderNotAvailable)),
            }
        }
        Ok(())
    }

    fn respond_to_known(
        &self,
        requests: &mut Vec<Request>,
        known: HashMap<&str, Result<(), BackendError>>,
    ) {
        requests.retain(|request| {
            known.get(&*request.name).inspect(|&it| self.respond(request, it.clone())).is_none()
        });
    }

    /// Creates the topics, and returns those that the broker refuses.
    fn create(&mut self, requests: &[Request], broker: i32) -> KafkaResult<Vec<(String, Code)>> {
        let admin = self.admin.client()?;
        // KRaft treats the operation timeout as a deadline, so without one it creates nothing.
        let admin_options = AdminOptions::new()
            .request_timeout(Some(self.shared.options.produce_timeout.max(2 * REQUEST_TIMEOUT)))
            .operation_timeout(Some(REQUEST_TIMEOUT));
        let create = |partitions: i32, replicas: i32| {
            let new = |name| NewTopic::new(name, partitions, TopicReplication::Fixed(replicas));
            let topics: Vec<_> = requests.iter().map(|request| new(&request.name)).collect();
            pollster::block_on(admin.create_topics(&topics, &admin_options))
        };
        let config = &self.shared.config;
        let partitions = config.partitions.map(|count| count.try_into().unwrap_or(i32::MAX));
        let replicas = config.replication_factor.map(i32::from);
        let results = match create(
            partitions.unwrap_or(CLUSTER_DEFAULT),
            replicas.unwrap_or(CLUSTER_DEFAULT),
        ) {
            // Before Kafka 2.4, the client must read the cluster's defaults and send them back.
            Err(KafkaError::AdminOp(Code::UnsupportedFeature)) => {
                let broker = [ResourceSpecifier::Broker(broker)];
                let described =
                    pollster::block_on(admin.describe_configs(&broker, &admin_options))?
                        .pop()
                        .and_then(Result::ok);
                let default = |key| described.as_ref()?.get(key)?.value.as_ref()?.parse().ok();
                create(
                    partitions.or_else(|| default("num.partitions")).unwrap_or(1),
                    replicas.or_else(|| default("default.replication.factor")).unwrap_or(1),
                )
            }
            results => results,
        };
        let refused = results?.into_iter().filter_map(Result::err);
        Ok(refused.filter(|(_, code)| *code != Code::TopicAlreadyExists).collect())
    }
}
