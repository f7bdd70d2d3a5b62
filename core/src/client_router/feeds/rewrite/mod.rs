//! Rewrites the events of the feeds that have [`EventOptions`](crate::EventOptions).
//!
//! What a reader is sent for an event depends only on the event, the options, and what the reader holds of
//! its subject. Each such *outcome* is worked out once for a batch. Readers that keep up hold the same, so
//! they get the same events, and share their bytes like any others.

mod batches;
mod outcome;
mod sent;

use foldhash::HashMap;
use millrace_protocol::patch::Change;
use millrace_wal::{Merge, Position, StoredEvent};

use self::batches::OpenBatches;
use self::outcome::{Outcome, Rewriter};
use self::sent::{Holding, SentStates, SubjectKey, key_of};
use crate::message::Interest;
use crate::tables::ChunkedMap;
use crate::{FeedId, FeedRequest, LOOKUP_WORK, ListChange, LogId, Parser, Slice, Stats, Step};

/// The work of looking up and replacing what one reader holds of one subject.
const READER_EVENT_WORK: usize = 40;

#[derive(Default)]
pub(super) struct Rewrites {
    readers: ChunkedMap<FeedId, Box<Reader>>,
    batch: Batch,
    parser: Parser,
    /// What readers no longer hold, and is too much to free at once.
    discarded: Vec<SentStates>,
}

struct Reader {
    sent: SentStates,
    open_batches: OpenBatches,
}

/// Some events of one log, for the readers with one interest.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub(super) interest: &'a Interest,
    pub(super) log: LogId,
    pub(super) events: &'a [StoredEvent],
    /// Where published batches end, in rising order. It is set for an interest that marks them.
    pub(super) batch_ends: &'a [Position],
    /// Whether the events are a snapshot or a history.
    pub(super) is_initial: bool,
    /// Whether they all count as one batch, which the next `live` notice ends.
    pub(super) awaits_live: bool,
}

/// What has been worked out for the present input. It is empty between two inputs.
#[derive(Default)]
struct Batch {
    keys: Vec<SubjectKey>,
    outcomes: Vec<Outcome>,
    /// The index in `outcomes`, for an event's index and what a reader holds.
    known: HashMap<(usize, Holding), usize>,
    /// For each event, what the last reader held, and the index of that outcome.
    last: Vec<Option<(Holding, usize)>>,
    /// How many events the last reader skipped, and whether it had a batch open in another log.
    last_reader: Option<(usize, bool)>,
    /// What that reader was sent.
    output: Vec<StoredEvent>,
}

/// Whether the event is a patch that comes without its state.
pub(super) fn is_bare_patch(event: &StoredEvent) -> bool {
    event.flags().merge != Merge::None && !event.has_other_content()
}

impl Rewrites {
    pub(super) fn open(&mut self, feed: FeedId, request: &FeedRequest) {
        if request.options.rewrites() {
            let reader =
                Reader { sent: SentStates::new(request), open_batches: OpenBatches::default() };
            self.readers.insert(feed, Box::new(reader));
        }
    }

    pub(super) fn close(&mut self, feed: FeedId) {
        self.discarded.extend(self.readers.remove(&feed).map(|reader| reader.sent));
    }

    /// Notes that a reader has discarded all that it held.
    pub(super) fn reset(&mut self, feed: FeedId) {
        if let Some(reader) = self.readers.get_mut(&feed) {
            self.discarded.push(reader.sent.clear(false));
            reader.open_batches = OpenBatches::default();
        }
    }

    /// Notes that a reader is no longer sent some subjects, so that what it holds of them gets out of date.
    pub(super) fn forget(
        &mut self,
        feed: FeedId,
        interest: &Interest,
        change: &ListChange,
        stats: &Stats,
    ) {
        let ListChange { list, removed, .. } = change;
        /// Beyond this, it is quicker to forget all.
        const FORGOTTEN_MAX: usize = 1024;
        let Some(reader) = self.readers.get_mut(&feed).filter(|_| !removed.is_empty()) else {
            return;
        };
        match interest.topics.single() {
            Some(topic) if removed.pattern_count() == 0 && removed.len() <= FORGOTTEN_MAX => {
                stats.charge(removed.len() * LOOKUP_WORK);
                for subject in removed.subjects().filter(|subject| !list.matches(subject)) {
                    reader.sent.forget(key_of(topic.key(), subject));
                }
            }
            _ => self.discarded.push(reader.sent.clear(true)),
        }
    }

    /// Notes that a feed is conflated from now on. Without `delta`, what it holds was not remembered so far.
    pub(super) fn on_conflation(&mut self, feed: FeedId, interest: &Interest) {
        if let Some(reader) = self.readers.get_mut(&feed) {
            reader.sent.has_forgotten |= !interest.options.delta;
        }
    }

    /// Whether an event is kept back from the reader, until it is known if that ends its batch.
    pub(super) fn is_holding_back(&self, feed: FeedId) -> bool {
        self.readers.get(&feed).is_some_and(|reader| !reader.open_batches.is_empty())
    }

    /// Whether a live reader has to read these events by pages, for their states or for the end of their batch.
    pub(super) fn needs_pages(&self, feed: FeedId, input: Input<'_>, skip: usize) -> bool {
        let Input { interest, events, batch_ends, .. } = input;
        let last = events[events.len() - 1].mark().position;
        let lacks_state = |event: &StoredEvent| {
            let view = event.view();
            is_bare_patch(event)
                && view.flags.merge != Merge::Start
                && Change::of(|name| view.attribute(name)) == Change::Patch
                && !self.readers[&feed].sent.takes_patch(key_of(view.topic, view.subject()))
        };
        (interest.options.marks_batches && batch_ends.last().is_none_or(|end| *end < last))
            || (interest.options.delta
                && events[skip..].iter().filter(|it| is_bare_patch(it)).any(lacks_state))
    }

    /// Returns what a reader is to be sent of the input, without its first `skip` events, and whether that
    /// differs from what the last reader was sent. Call [`Self::end_input`] before passing another input.
    pub(super) fn rewrite(
        &mut self,
        feed: FeedId,
        input: Input<'_>,
        skip: usize,
        stats: &Stats,
    ) -> (&[StoredEvent], bool) {
        let Self { readers, batch, parser, .. } = self;
        let Reader { sent, open_batches } =
            &mut **readers.get_mut(&feed).expect("the feed has options");
        let rewriter = Rewriter { interest: input.interest, is_initial: input.is_initial, stats };
        let remembers = rewriter.remembers();
        if batch.last.is_empty() {
            batch.last.resize(input.events.len(), None);
            let views = input.events.iter().filter(|_| remembers).map(StoredEvent::view);
            batch.keys.extend(views.map(|event| key_of(event.topic, event.subject())));
        }
        let this_reader = (skip, open_batches.has_other_than(input.log));
        let mut is_new = batch.last_reader.replace(this_reader) != Some(this_reader);
        for (index, event) in input.events.iter().enumerate().skip(skip) {
            let key = batch.keys.get(index).copied();
            let held = key.and_then(|key| sent.get(key));
            let holding = if remembers { sent.holding(held) } else { Holding::default() };
            let chosen = match batch.last[index] {
                Some((last, chosen)) if last == holding => chosen,
                _ => {
                    is_new = true;
                    *batch.known.entry((index, holding)).or_insert_with(|| {
                        batch.outcomes.push(rewriter.rewrite(event, held, sent, parser));
                        batch.outcomes.len() - 1
                    })
                }
            };
            batch.last[index] = Some((holding, chosen));
            if let Some(key) = key {
                sent.apply(key, &batch.outcomes[chosen].held);
            }
        }
        stats.charge(LOOKUP_WORK + READER_EVENT_WORK * input.events.len());
        if is_new {
            let chosen =
                batch.last[skip..].iter().flatten().map(|(_, chosen)| &batch.outcomes[*chosen]);
            batch.output.clear();
            batch.output.extend(chosen.filter_map(|outcome| outcome.event.clone()));
            if input.interest.options.marks_batches {
                open_batches.mark(&mut batch.output, input, parser, stats);
            }
        }
        (&batch.output, is_new)
    }

    pub(super) fn end_input(&mut self) {
        let Batch { keys, outcomes, known, last, last_reader, output } = &mut self.batch;
        keys.clear();
        outcomes.clear();
        known.clear();
        last.clear();
        output.clear();
        *last_reader = None;
    }

    /// Frees a slice of what readers no longer hold.
    pub(super) fn free_discarded(&mut self, slice: Slice, stats: &Stats) -> Step {
        while let Some(sent) = self.discarded.last_mut() {
            if sent.free(slice, stats) == Step::More {
                return Step::More;
            }
            self.discarded.pop();
        }
        Step::Done
    }
}
