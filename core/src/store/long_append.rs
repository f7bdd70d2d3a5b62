//! Publishes a large batch over several turns.
//!
//! A batch lies in the log in one piece, and nobody may read a part of it. So from its first event to
//! its last the store is *frozen*: it takes no command, finishes no job and does no maintenance. The
//! clients of this log wait as long as if the batch took one turn, and all others wait for a slice.
//!
//! Before that, while the batch is checked for duplicates, only the other writes wait.

use millrace_wal::{JobResult, StoredEvent};

use super::Store;
use super::appender::{Appender, BatchFlags};
use super::dedup::{BatchIdentities, Lookup};
use super::publishers::record_of;
use super::topics::TopicId;
use super::write_queue::{WaitFor, WriteError};
use crate::message::{Command, Context, ReturnTo, Write};
use crate::tables::ChunkedVec;
use crate::{Answer, Cursor, Events, LOOKUP_WORK, Receipt, Slice, Step};

/// A batch with more events or more JSON than this is long.
const SHORT_EVENTS_MAX: usize = 512;
const SHORT_BYTES_MAX: usize = 512 << 10;

/// How many events are looked up or announced between two looks at the slice.
const STEP_EVENTS: usize = 32;

/// The work of adding an event to the size that its batch reserves.
const SIZING_WORK: usize = 5;

pub(super) struct LongAppend {
    /// A [`Write::Publish`].
    write: Write,
    to: ReturnTo,
    stage: Stage,
    /// How many events the stage has dealt with.
    done: usize,
    /// The lookup of each event, or none if deduplication is off.
    lookups: Vec<Lookup>,
    identities: BatchIdentities,
    event_count: usize,
    flags: BatchFlags,
    stored: ChunkedVec<StoredEvent>,
    /// What has come for the store while it was frozen.
    held_commands: Vec<Command>,
    held_results: Vec<JobResult>,
    /// True if the store is to close after this batch.
    pub(super) is_last: bool,
}

#[derive(Clone, Copy)]
enum Stage {
    LookingUp,
    Appending {
        topic: TopicId,
        new_count: usize,
    },
    /// The batch is whole, and `announced` of its new events have been passed on.
    Announcing {
        topic: TopicId,
        announced: usize,
    },
}

pub(super) fn is_long(events: &Events) -> bool {
    events.len() > SHORT_EVENTS_MAX || (events.len() > 1 && events.json_bytes() > SHORT_BYTES_MAX)
}

impl LongAppend {
    pub(super) fn new(write: Write, to: ReturnTo) -> Box<Self> {
        Box::new(Self {
            write,
            to,
            stage: Stage::LookingUp,
            done: 0,
            lookups: Vec::new(),
            identities: BatchIdentities::default(),
            event_count: 0,
            flags: BatchFlags::default(),
            stored: ChunkedVec::default(),
            held_commands: Vec::new(),
            held_results: Vec::new(),
            is_last: false,
        })
    }

    pub(super) fn is_frozen(&self) -> bool {
        !matches!(self.stage, Stage::LookingUp)
    }

    pub(super) fn hold_command(&mut self, command: Command) {
        self.held_commands.push(command);
    }

    pub(super) fn hold_result(&mut self, result: JobResult) {
        self.held_results.push(result);
    }

    /// The batch itself, and the writes that are held behind it.
    pub(super) fn writes(&self) -> impl Iterator<Item = &Write> {
        let held = self.held_commands.iter().filter_map(|command| match command {
            Command::Write(write, _) => Some(write),
            _ => None,
        });
        [&self.write].into_iter().chain(held)
    }

    fn receipt(&self) -> Answer {
        let cursor = match self.lookups.last() {
            Some(Lookup::Seen(cursor)) => *cursor,
            Some(Lookup::SeenInBatch(index)) => Cursor::after(&self.stored[*index]),
            _ => Cursor::after(&self.stored[self.stored.len() - 1]),
        };
        Answer::Accepted(Receipt { cursor, duplicates: self.event_count - self.stored.len() })
    }
}

fn is_new(lookups: &[Lookup], index: usize) -> bool {
    lookups.get(index).is_none_or(|lookup| matches!(lookup, Lookup::New(_)))
}

impl Store {
    /// The long append, while it keeps the store from doing anything else.
    pub(super) fn frozen_by(&mut self) -> Option<&mut LongAppend> {
        self.long_append.as_deref_mut().filter(|append| append.is_frozen())
    }

    /// Takes a slice of the long append, if there is one. Once that has ended, the store takes up what
    /// has waited for it.
    pub(super) fn step_long_append(&mut self, cx: &mut Context) {
        let Some(mut append) = self.long_append.take() else { return };
        // The log's other clients wait, so this gets more than other background work.
        let slice = Slice::of(2 * cx.background_work, &cx.stats);
        let result = loop {
            match self.advance(&mut append, cx) {
                Ok(Step::More) if slice.is_over(&cx.stats) => {
                    return self.long_append = Some(append);
                }
                Ok(Step::More) => {}
                Ok(Step::Done) => break Ok(append.receipt()),
                Err(error) => break Err(error),
            }
        };
        let LongAppend { write, to, held_commands, held_results, is_last, .. } = *append;
        let later_writes = self.writes.take(WaitFor::Room);
        match result {
            Ok(answer) if self.log.publishes_await_sync() => {
                self.log.answer_after_sync(to, answer, cx)
            }
            Ok(answer) => cx.answer(to, Ok(answer)),
            Err(error) => self.writes.on_error(write, to, error, cx),
        }
        later_writes.into_iter().for_each(|(write, to)| self.write(write, to, cx));
        held_results.into_iter().for_each(|result| self.complete(result, cx));
        held_commands.into_iter().for_each(|command| self.receive(command, cx));
        if is_last {
            self.close();
        }
    }

    fn advance(&mut self, append: &mut LongAppend, cx: &mut Context) -> Result<Step, WriteError> {
        let LongAppend {
            write, stage, done, lookups, identities, event_count, flags, stored, ..
        } = append;
        let Write::Publish { topic: name, events, caller, progress } = write else {
            unreachable!("only a publish is long");
        };
        let Self { log, topics, subscriptions, feeds, dedup, publishers, refusing, .. } = self;
        let mut appender = Appender { log, topics, subscriptions, feeds, refusing };
        match stage {
            // If deduplication is turned on or off meanwhile, the batch goes on as it began.
            Stage::LookingUp if *done < events.len() && (*done > 0 || dedup.is_enabled()) => {
                let part = events.part(*done..events.len().min(*done + STEP_EVENTS));
                let deleted_through = || appender.topics.deleted_through_of(name);
                let time = (cx.now, appender.log.wal().corrections());
                lookups.extend(dedup.find_duplicates(
                    name,
                    part.clone(),
                    Some(identities),
                    deleted_through,
                    time,
                ));
                *done += part.len();
                cx.stats.charge(2 * LOOKUP_WORK * part.len());
            }
            Stage::LookingUp => {
                appender.check_log(cx)?;
                let new = || (0..events.len()).filter(|index| is_new(lookups, *index));
                let new_count = if lookups.is_empty() { events.len() } else { new().count() };
                *event_count = events.len();
                if new_count == 0 {
                    cx.stats.duplicates.add(events.len());
                    return Ok(Step::Done);
                }
                let new_events = || new().map(|index| events.at(index));
                *flags = appender.plan(name, (events, new_events()), new_count, *progress, cx)?;
                let topic = appender.reserve(name, caller.name(), new_events(), cx)?;
                appender.topics.spend_rate(topic, new_count);
                cx.stats.charge(SIZING_WORK * new_count);
                (*stage, *done) = (Stage::Appending { topic, new_count }, 0);
            }
            Stage::Appending { topic, new_count } if stored.len() < *new_count => {
                if is_new(lookups, *done) {
                    let is_continued =
                        stored.len() + 1 < *new_count || events.numbering().is_some();
                    let relations = (None, flags.of(stored.len()));
                    stored.push(appender.append(
                        *topic,
                        events.at(*done),
                        relations,
                        is_continued,
                        cx,
                    ));
                }
                *done += 1;
            }
            Stage::Appending { topic, .. } => {
                appender.end_numbered(record_of(events), caller.name(), publishers, cx);
                appender.check_log(cx)?;
                (*stage, *done) = (Stage::Announcing { topic: *topic, announced: 0 }, 0);
            }
            Stage::Announcing { topic, announced } if *done < *event_count => {
                let part = *done..(*done + STEP_EVENTS).min(*event_count);
                let new_count = part.clone().filter(|index| is_new(lookups, *index)).count();
                let new = (*announced..*announced + new_count).map(|index| &stored[index]);
                if !lookups.is_empty() {
                    dedup.remember(*topic, &lookups[part.clone()], new.clone(), &cx.stats);
                }
                appender.pass_on(*topic, new, cx);
                cx.stats.charge(LOOKUP_WORK * part.len());
                (*done, *announced) = (part.end, *announced + new_count);
            }
            Stage::Announcing { topic, .. } => {
                appender.deliver_when_due(*topic);
                cx.stats.published.add(stored.len());
                cx.stats.duplicates.add(*event_count - stored.len());
                return Ok(Step::Done);
            }
        }
        Ok(Step::More)
    }
}
