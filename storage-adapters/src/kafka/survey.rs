//! Asks the server about topics, partitions and offsets, on connections that no fetch holds up.
//! When there is nothing to ask, it checks that the server still answers.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::metadata::{Metadata, MetadataTopic};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::client::{self, Fetcher, Quiet, SILENCE, TICK};
use super::{Error, Shared, reader};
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
    /// The partitions whose offsets are not needed, in order.
    pub(super) settled: Vec<u32>,
}

/// Each partition that a tail's topic has, and its offsets if they are needed and can be had.
pub(super) type Answer = Vec<(u32, Option<Span>)>;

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
}

/// The thread ends when every sender is dropped.
pub(super) fn start(shared: &Arc<Shared>) -> Result<Sender<Job>, Error> {
    let client: BaseConsumer<_> =
        shared.settings.observer().create_with_context(Watch(shared.clone()))?;
    let client = client::attend("kafka-health", client, |client| {
        client.poll(TICK);
        client.context().0.health.tick();
    })?;
    let (address, inbox) = mpsc::channel();
    let survey = Survey { shared: shared.clone(), client };
    client::spawn("kafka-survey", move || survey.run(&inbox))?;
    Ok(address)
}

impl Survey {
    fn run(&self, inbox: &Receiver<Job>) {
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

    fn locate(&self, inquiries: &[Inquiry]) -> KafkaResult<Vec<(TailId, Answer)>> {
        let questions = inquiries.iter().flat_map(|inquiry| &inquiry.questions);
        let names: HashSet<_> = questions.map(|question| &*question.topic).collect();
        let metadata = self.describe(&Vec::from_iter(names))?;
        let topics: HashMap<_, _> = metadata.topics().iter().map(|it| (it.name(), it)).collect();
        let mut answers = Vec::new();
        for Inquiry { fetcher, questions } in inquiries {
            let found = questions.iter().map(|it| (it, topics.get(&*it.topic).copied()));
            let found = Vec::from_iter(found);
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
        questions: &[(&Question, Option<&MetadataTopic>)],
    ) -> KafkaResult<Vec<(TailId, Answer)>> {
        let mut wanted = Vec::new();
        let mut grown = Vec::new();
        for &(question, topic) in questions {
            let partitions = topic.map(MetadataTopic::partitions).unwrap_or_default();
            // One partition without a leader would hold up the request for all.
            let led = partitions.iter().filter(|it| it.leader() >= 0).map(|it| it.id());
            let open =
                led.filter(|id| question.settled.binary_search(&id.cast_unsigned()).is_err());
            wanted.extend(open.map(|id| (question, id)));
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
        let answer = |&(question, topic): &(&Question, Option<&MetadataTopic>)| {
            let ids = topic.into_iter().flat_map(MetadataTopic::partitions).map(|it| it.id());
            (question.tail, ids.map(|id| (id.cast_unsigned(), span(question, id))).collect())
        };
        Ok(questions.iter().map(answer).collect())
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
