//! The thread that fetches topic metadata and watermarks, on connections that no fetch delays. When
//! it is idle, it checks that Kafka still responds.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::{Metadata, MetadataPartition, MetadataTopic};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::admin::{Admin, CleanupPolicy};
use super::client::{self, Fetcher, LogContext, REQUEST_TIMEOUT, TICK};
use super::{Error, Shared, ffi, oauth, reader};
use crate::{Report, TailId};

/// How often the idle thread checks that Kafka responds.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Any topic would do: it need not exist, and we need no right to see it.
const PROBED_TOPIC: &str = "__consumer_offsets";

pub(super) enum MetadataRequest {
    ListTopics,
    /// Fetches the partitions and watermarks of topics. The sender gets one
    /// [`reader::Message::Metadata`] in response.
    Locate(Vec<QueryBatch>, Sender<reader::Message>),
}

/// The queries for one fetcher's tails, each about a different topic.
pub(super) struct QueryBatch {
    pub(super) fetcher: Arc<Fetcher>,
    pub(super) queries: Vec<TopicQuery>,
}

pub(super) struct TopicQuery {
    pub(super) tail: TailId,
    pub(super) topic: Arc<str>,
    /// A time in Unix milliseconds, to look up each partition's offset at that time.
    pub(super) time: Option<u64>,
    /// How many of the topic's partitions the fetcher knows.
    pub(super) known_partitions: usize,
    pub(super) needs_policy: bool,
}

pub(super) struct TopicInfo {
    /// `None` if the topic does not exist.
    pub(super) topic_id: Option<u64>,
    /// `None` unless the query asked for the cleanup policy and the broker returned it.
    pub(super) policy: Option<CleanupPolicy>,
    /// Each partition, with its watermarks if they could be fetched.
    pub(super) partitions: Vec<(u32, Option<Watermarks>)>,
}

/// The offset of a partition's oldest record, and the offset after its newest.
#[derive(Clone, Copy)]
pub(super) struct Watermarks {
    pub(super) low: u64,
    pub(super) high: u64,
    /// The first offset at or after the query's time, or else `high`.
    pub(super) at_time: Option<u64>,
}

type Offsets = HashMap<(String, i32), Offset>;

struct MetadataClient {
    shared: Arc<Shared>,
    client: Arc<BaseConsumer<HealthContext>>,
    admin: Admin,
}

/// A query, and its topic's metadata. The fields are `None` in the same cases as in [`TopicInfo`].
#[derive(Clone, Copy)]
struct DescribedTopic<'a> {
    query: &'a TopicQuery,
    partitions: &'a [MetadataPartition],
    topic_id: Option<u64>,
    policy: Option<CleanupPolicy>,
}

/// The thread ends when every sender is dropped.
pub(super) fn start(shared: &Arc<Shared>) -> Result<Sender<MetadataRequest>, Error> {
    let client: BaseConsumer<_> =
        shared.settings.base_config().create_with_context(HealthContext(shared.clone()))?;
    let mut token_version = 0;
    let client = client::spawn_poller("kafka-health", client, move |client| {
        oauth::apply_token(&client.context().0, client.client(), &mut token_version);
        client.poll(TICK);
        client.context().0.health.tick();
    })?;
    let (sender, inbox) = mpsc::channel();
    let mut metadata_client =
        MetadataClient { shared: shared.clone(), client, admin: Admin::new(shared) };
    client::spawn("kafka-metadata", move || metadata_client.run(&inbox))?;
    Ok(sender)
}

impl MetadataClient {
    fn run(&mut self, inbox: &Receiver<MetadataRequest>) {
        let mut timeout = Duration::ZERO;
        loop {
            match inbox.recv_timeout(timeout) {
                // During an outage, a timeout for each of many such requests would delay the
                // reader's request for long.
                Ok(MetadataRequest::ListTopics) if self.shared.health.outage().is_some() => {}
                Ok(MetadataRequest::ListTopics) => self.list_topics(),
                Ok(MetadataRequest::Locate(batches, reader)) => {
                    let infos = self.locate(&batches).unwrap_or_default();
                    let cluster_generation = self.shared.health.cluster_generation();
                    _ = reader.send(reader::Message::Metadata { infos, cluster_generation });
                }
                Err(RecvTimeoutError::Timeout) => drop(self.describe(&[PROBED_TOPIC])),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.admin.close_if_idle();
            timeout = if self.shared.health.outage().is_some() { TICK } else { PROBE_INTERVAL };
        }
    }

    fn describe(&self, topics: &[&str]) -> KafkaResult<Metadata> {
        let client = self.client.client();
        client::describe(client, topics)
            .inspect(|_| self.shared.health.on_response(client.fetch_cluster_id(Duration::ZERO)))
            .inspect_err(|_| self.shared.health.on_no_response())
    }

    fn list_topics(&self) {
        if let Ok(metadata) = self.describe(&[]) {
            let topics = metadata.topics().iter().map(MetadataTopic::name);
            let topics = topics.filter_map(|name| self.shared.names.to_topic(name));
            (self.shared.report)(Report::Topics(topics.collect()));
        }
    }

    fn locate<'a>(&mut self, batches: &'a [QueryBatch]) -> KafkaResult<Vec<(TailId, TopicInfo)>> {
        let queries = batches.iter().flat_map(|batch| &batch.queries);
        let names = Vec::from_iter(HashSet::from_iter(queries.clone().map(|it| &*it.topic)));
        let metadata = self.describe(&names)?;
        let topics: HashMap<_, _> = metadata.topics().iter().map(|it| (it.name(), it)).collect();
        let ids = ffi::topic_ids(self.client.client(), &names, REQUEST_TIMEOUT);
        let ids = HashMap::from_iter(ids.map_err(KafkaError::MetadataFetch)?);
        let policy_queries =
            queries.filter(|it| it.needs_policy && ids.get(&*it.topic).is_some_and(Result::is_ok));
        let policies =
            self.admin.cleanup_policies(HashSet::from_iter(policy_queries.map(|it| &*it.topic)))?;
        let described = |query: &'a TopicQuery| {
            let topic = &query.topic;
            let partitions = topics.get(&**topic).map(|it| it.partitions()).unwrap_or_default();
            // The two responses may come from different brokers, and count only if they agree.
            let topic_id = match (ids.get(&**topic)?, partitions) {
                (Ok(id), [_, ..]) => Some(*id),
                (Err(Code::UnknownTopicOrPartition), []) => None,
                _ => return None,
            };
            let policy = policies.get(&**topic).copied();
            Some(DescribedTopic { query, partitions, topic_id, policy })
        };
        let mut infos = Vec::new();
        for QueryBatch { fetcher, queries } in batches {
            let found = Vec::from_iter(queries.iter().filter_map(described));
            match self.fetch_watermarks(fetcher, &found) {
                Ok(more) => infos.extend(more),
                // One partition's error fails the whole lookup, so one topic, chosen at random, is
                // retried alone.
                Err(_) if found.len() > 1 => {
                    let chosen = fastrand::usize(..found.len());
                    infos.extend(
                        self.fetch_watermarks(fetcher, &found[chosen..=chosen]).unwrap_or_default(),
                    );
                }
                Err(error) => tracing::debug!("cannot fetch watermarks from Kafka: {error}"),
            }
        }
        Ok(infos)
    }

    fn fetch_watermarks(
        &self,
        fetcher: &Fetcher,
        topics: &[DescribedTopic<'_>],
    ) -> KafkaResult<Vec<(TailId, TopicInfo)>> {
        let mut lookups = Vec::new();
        let mut grown = Vec::new();
        for &DescribedTopic { query, partitions, .. } in topics {
            // One partition without a leader would delay the request for all.
            let with_leader = partitions.iter().filter(|it| it.leader() >= 0);
            lookups.extend(with_leader.map(|partition| (query, partition.id())));
            grown.extend((partitions.len() > query.known_partitions).then_some(&*query.topic));
        }
        // The fetcher would find new partitions by itself, but only after seconds.
        if !grown.is_empty() {
            client::describe(fetcher.client(), &grown)?;
        }
        // The high watermarks come first. One stands in for a time without records, so a record
        // that arrives between these requests must not lie before it.
        let ends = self.offsets(&lookups, |_| Some(Offset::End))?;
        let starts = self.offsets(&lookups, |_| Some(Offset::Beginning))?;
        let timed = self.offsets(&lookups, |query| {
            query.time.map(|ms| Offset::Offset(ms.try_into().unwrap_or(i64::MAX)))
        })?;
        let watermarks = |query: &TopicQuery, id: i32| {
            let key = (query.topic.to_string(), id);
            let number = |offsets: &Offsets| offsets.get(&key)?.to_raw()?.try_into().ok();
            let (start, end) = (number(&starts)?, number(&ends)?);
            let at_time = match query.time {
                Some(_) if timed.get(&key)? == &Offset::End => Some(end),
                Some(_) => Some(number(&timed)?),
                None => None,
            };
            Some(Watermarks { low: start, high: end.max(start), at_time })
        };
        let mut infos = Vec::new();
        for &DescribedTopic { query, partitions, topic_id, policy } in topics {
            let ids = partitions.iter().map(MetadataPartition::id);
            let partitions = ids.map(|id| (id.cast_unsigned(), watermarks(query, id))).collect();
            infos.push((query.tail, TopicInfo { topic_id, policy, partitions }));
        }
        Ok(infos)
    }

    /// Sends one `ListOffsets` request. Kafka treats the beginning and the end as special
    /// timestamps.
    fn offsets(
        &self,
        lookups: &[(&TopicQuery, i32)],
        time: impl Fn(&TopicQuery) -> Option<Offset>,
    ) -> KafkaResult<Offsets> {
        let mut list = TopicPartitionList::new();
        for (query, partition) in lookups {
            if let Some(time) = time(query) {
                list.add_partition(&query.topic, *partition).set_offset(time)?;
            }
        }
        if list.count() > 0 {
            list = self.client.offsets_for_times(list, REQUEST_TIMEOUT)?;
        }
        let found = list.elements().into_iter().filter(|it| it.error().is_ok());
        Ok(found.map(|it| ((it.topic().to_owned(), it.partition()), it.offset())).collect())
    }
}

/// Passes this client's connection errors to [`Shared::health`].
struct HealthContext(Arc<Shared>);

impl ClientContext for HealthContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        LogContext.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if let Some(code) = error.rdkafka_error_code() {
            self.0.health.on_client_error(code, reason);
        }
        LogContext.error(error, reason);
    }
}

impl ConsumerContext for HealthContext {}
