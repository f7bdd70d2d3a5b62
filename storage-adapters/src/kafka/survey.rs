//! Asks the server about topics, partitions and offsets, on connections that no fetch holds up.
//! When there is nothing to ask, it checks that the server still answers.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::{Metadata, MetadataPartition, MetadataTopic};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::admin::Admin;
use super::client::{self, Fetcher, Quiet, SILENCE, TICK};
use super::{Error, Shared, ffi, oauth, reader};
use crate::{Report, TailId};

/// How often an idle survey checks on the server.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Any topic would do: it need neither exist nor be ours to see.
const PROBED_TOPIC: &str = "__consumer_offsets";

pub(super) enum Job {
    ListTopics,
    /// Is answered by one [`reader::Message::Surveyed`].
    Locate(Vec<Inquiry>, Sender<reader::Message>),
}

/// Questions on behalf of one fetcher, each about another topic.
pub(super) struct Inquiry {
    pub(super) fetcher: Arc<Fetcher>,
    pub(super) questions: Vec<Question>,
}

pub(super) struct Question {
    pub(super) tail: TailId,
    pub(super) topic: Arc<str>,
    /// The Unix milliseconds to find the offsets of.
    pub(super) time: Option<u64>,
    /// How many partitions the fetcher knows of.
    pub(super) known: usize,
    pub(super) asks_policy: bool,
}

pub(super) struct Answer {
    /// Absent if there is no such topic.
    pub(super) topic_id: Option<u64>,
    /// Absent unless it was asked for, and the server has said.
    pub(super) is_compacted: Option<bool>,
    /// Each partition, and its offsets if they can be had.
    pub(super) partitions: Vec<(u32, Option<Span>)>,
}

/// The offsets of a partition's records.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) end: u64,
    /// The first record at or after the time in question, or else the end.
    pub(super) at_time: Option<u64>,
}

type Offsets = HashMap<(String, i32), Offset>;

struct Survey {
    shared: Arc<Shared>,
    client: Arc<BaseConsumer<Watch>>,
    admin: Admin,
}

/// A question, and what the server has said of its topic. Each part is absent as in an [`Answer`].
#[derive(Clone, Copy)]
struct Subject<'a> {
    question: &'a Question,
    partitions: &'a [MetadataPartition],
    topic_id: Option<u64>,
    is_compacted: Option<bool>,
}

/// The thread ends when every sender is dropped.
pub(super) fn start(shared: &Arc<Shared>) -> Result<Sender<Job>, Error> {
    let client: BaseConsumer<_> =
        shared.settings.observer().create_with_context(Watch(shared.clone()))?;
    let mut token = 0;
    let client = client::attend("kafka-health", client, move |client| {
        oauth::supply(&client.context().0, client.client(), &mut token);
        client.poll(TICK);
        client.context().0.health.tick();
    })?;
    let (address, inbox) = mpsc::channel();
    let mut survey = Survey { shared: shared.clone(), client, admin: Admin::new(shared) };
    client::spawn("kafka-survey", move || survey.run(&inbox))?;
    Ok(address)
}

impl Survey {
    fn run(&mut self, inbox: &Receiver<Job>) {
        let mut pause = Duration::ZERO;
        loop {
            match inbox.recv_timeout(pause) {
                // An attempt for each of many requests would keep the reader's job waiting for long.
                Ok(Job::ListTopics) if self.shared.health.outage().is_some() => {}
                Ok(Job::ListTopics) => self.list_topics(),
                Ok(Job::Locate(inquiries, reader)) => {
                    let answers = self.locate(&inquiries).unwrap_or_default();
                    let incarnation = self.shared.health.incarnation();
                    _ = reader.send(reader::Message::Surveyed { answers, incarnation });
                }
                Err(RecvTimeoutError::Timeout) => drop(self.describe(&[PROBED_TOPIC])),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.admin.close_if_idle();
            pause = if self.shared.health.outage().is_some() { TICK } else { PROBE_INTERVAL };
        }
    }

    fn describe(&self, topics: &[&str]) -> KafkaResult<Metadata> {
        let client = self.client.client();
        client::describe(client, topics)
            .inspect(|_| self.shared.health.answered(client.fetch_cluster_id(Duration::ZERO)))
            .inspect_err(|_| self.shared.health.unanswered())
    }

    fn list_topics(&self) {
        if let Ok(metadata) = self.describe(&[]) {
            let topics = metadata.topics().iter().map(MetadataTopic::name);
            let topics = topics.filter_map(|name| self.shared.names.to_topic(name));
            (self.shared.report)(Report::Topics(topics.collect()));
        }
    }

    fn locate<'a>(&mut self, inquiries: &'a [Inquiry]) -> KafkaResult<Vec<(TailId, Answer)>> {
        let questions = inquiries.iter().flat_map(|inquiry| &inquiry.questions);
        let names = Vec::from_iter(HashSet::from_iter(questions.clone().map(|it| &*it.topic)));
        let metadata = self.describe(&names)?;
        let topics: HashMap<_, _> = metadata.topics().iter().map(|it| (it.name(), it)).collect();
        let ids = ffi::topic_ids(self.client.client(), &names, SILENCE);
        let ids = HashMap::from_iter(ids.map_err(KafkaError::MetadataFetch)?);
        let asking =
            questions.filter(|it| it.asks_policy && ids.get(&*it.topic).is_some_and(Result::is_ok));
        let policies = self.admin.are_compacted(HashSet::from_iter(asking.map(|it| &*it.topic)))?;
        let subject = |question: &'a Question| {
            let topic = &question.topic;
            let partitions = topics.get(&**topic).map(|it| it.partitions()).unwrap_or_default();
            // The two answers may come from different brokers, and count only if they agree.
            let topic_id = match (ids.get(&**topic)?, partitions) {
                (Ok(id), [_, ..]) => Some(*id),
                (Err(Code::UnknownTopicOrPartition), []) => None,
                _ => return None,
            };
            let is_compacted = policies.get(&**topic).copied();
            Some(Subject { question, partitions, topic_id, is_compacted })
        };
        let mut answers = Vec::new();
        for Inquiry { fetcher, questions } in inquiries {
            let found = Vec::from_iter(questions.iter().filter_map(subject));
            match self.inquire(fetcher, &found) {
                Ok(more) => answers.extend(more),
                // One partition's error fails the whole lookup. So one at random asks alone.
                Err(_) if found.len() > 1 => {
                    let chosen = fastrand::usize(..found.len());
                    answers
                        .extend(self.inquire(fetcher, &found[chosen..=chosen]).unwrap_or_default());
                }
                Err(error) => tracing::debug!("Kafka does not tell its offsets: {error}"),
            }
        }
        Ok(answers)
    }

    fn inquire(
        &self,
        fetcher: &Fetcher,
        subjects: &[Subject<'_>],
    ) -> KafkaResult<Vec<(TailId, Answer)>> {
        let mut wanted = Vec::new();
        let mut grown = Vec::new();
        for &Subject { question, partitions, .. } in subjects {
            // One partition without a leader would hold up the request for all.
            let led = partitions.iter().filter(|it| it.leader() >= 0);
            wanted.extend(led.map(|partition| (question, partition.id())));
            grown.extend((partitions.len() > question.known).then_some(&*question.topic));
        }
        // The fetcher would find new partitions by itself, but only after seconds.
        if !grown.is_empty() {
            client::describe(fetcher.client(), &grown)?;
        }
        // A record that comes between these requests must not lie before the end that stands in for
        // a time without records.
        let ends = self.offsets(&wanted, |_| Some(Offset::End))?;
        let starts = self.offsets(&wanted, |_| Some(Offset::Beginning))?;
        let timed = self.offsets(&wanted, |question| {
            question.time.map(|ms| Offset::Offset(ms.try_into().unwrap_or(i64::MAX)))
        })?;
        let span = |question: &Question, id: i32| {
            let key = (question.topic.to_string(), id);
            let number = |offsets: &Offsets| offsets.get(&key)?.to_raw()?.try_into().ok();
            let (start, end) = (number(&starts)?, number(&ends)?);
            let at_time = match question.time {
                Some(_) if timed.get(&key)? == &Offset::End => Some(end),
                Some(_) => Some(number(&timed)?),
                None => None,
            };
            Some(Span { start, end: end.max(start), at_time })
        };
        let answer = |&Subject { question, partitions, topic_id, is_compacted }: &Subject<'_>| {
            let partitions =
                partitions.iter().map(|it| (it.id().cast_unsigned(), span(question, it.id())));
            (question.tail, Answer { topic_id, is_compacted, partitions: partitions.collect() })
        };
        Ok(subjects.iter().map(answer).collect())
    }

    /// Kafka takes the beginning and the end for special times.
    fn offsets(
        &self,
        wanted: &[(&Question, i32)],
        time: impl Fn(&Question) -> Option<Offset>,
    ) -> KafkaResult<Offsets> {
        let mut list = TopicPartitionList::new();
        for (question, partition) in wanted {
            if let Some(time) = time(question) {
                list.add_partition(&question.topic, *partition).set_offset(time)?;
            }
        }
        if list.count() > 0 {
            list = self.client.offsets_for_times(list, SILENCE)?;
        }
        let found = list.elements().into_iter().filter(|it| it.error().is_ok());
        Ok(found.map(|it| ((it.topic().to_owned(), it.partition()), it.offset())).collect())
    }
}

/// Passes the survey's connection errors to the health.
struct Watch(Arc<Shared>);

impl ClientContext for Watch {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        Quiet.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if let Some(code) = error.rdkafka_error_code() {
            self.0.health.hear(code, reason);
        }
        Quiet.error(error, reason);
    }
}

impl ConsumerContext for Watch {}
