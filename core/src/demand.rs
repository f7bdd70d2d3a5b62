//! Counts the readers of each subject of one topic, across all shards.
//!
//! A subject is known by its text as a pattern, and a feed that names none wants `>`. So does one whose list
//! there is no memory for, since asking a publisher for too much is safe.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use crate::access::View;
use crate::message::{Context, DemandAddress, DemandNotice, Interest, Notice};
use crate::names::{ListEntry, ListFollower};
use crate::tables::ChunkedMap;
use crate::{
    Account, Charge, FeedId, LOOKUP_WORK, Pattern, Resource, ShardId, Slice, Stats, Step,
    SubjectList,
};

/// What a subject takes here and where its changes are passed on, beside its text.
const SUBJECT_BYTES: usize = 160;
const READER_BYTES: usize = 400;

/// A feed whose rights change is counted anew, as another reader.
type ReaderKey = ((ShardId, FeedId), Option<View>);

pub(crate) struct DemandCounter {
    address: DemandAddress,
    readers: ChunkedMap<ReaderKey, Reader>,
    /// The readers whose lists have changed.
    changed: VecDeque<ReaderKey>,
    counts: Counts,
}

#[derive(Default)]
struct Reader {
    list: ListFollower,
    is_open: bool,
    is_changed: bool,
}

struct Counts {
    by_subject: ChunkedMap<Arc<str>, u32>,
    bytes: usize,
    charge: Charge,
}

impl DemandCounter {
    /// Begins to count the readers on this instance.
    pub(crate) fn start(address: DemandAddress, account: &Account, cx: &mut Context) -> Self {
        for shard in cx.placement.client_shards() {
            cx.notify(shard, Notice::Demand(Box::new(DemandNotice::Start(address.clone()))));
        }
        let counts = Counts {
            by_subject: ChunkedMap::default(),
            bytes: 0,
            charge: account.charge(Resource::Memory, 0),
        };
        Self { address, readers: ChunkedMap::default(), changed: VecDeque::new(), counts }
    }

    pub(crate) fn stop(&self, cx: &mut Context) {
        for shard in cx.placement.client_shards() {
            cx.notify(shard, Notice::Demand(Box::new(DemandNotice::Stop(self.address.clone()))));
        }
    }

    pub(crate) fn address(&self) -> &DemandAddress {
        &self.address
    }

    pub(crate) fn subjects(&self) -> impl Iterator<Item = &Arc<str>> {
        self.counts.by_subject.keys()
    }

    pub(crate) fn on_reader(
        &mut self,
        feed: (ShardId, FeedId),
        interest: &Interest,
        is_open: bool,
    ) {
        static EVERYTHING: LazyLock<SubjectList> = LazyLock::new(|| {
            SubjectList::of(&Pattern::parse("subject", ">").expect("it is a pattern"))
        });
        let has_room = |list: &SubjectList| {
            self.counts.charge.account().has_spare_memory(2 * list.memory_bytes() as u64)
        };
        let list = match (&interest.selection.subjects, &interest.selection.subject) {
            _ if !is_open => SubjectList::default(),
            (Some(list), _) if has_room(list) => list.clone(),
            (_, Some(subject)) => SubjectList::of(subject),
            _ => EVERYTHING.clone(),
        };
        let key = (feed, interest.view.clone());
        let reader = self.readers.entry(key.clone()).or_insert_with(|| {
            self.counts.bytes += READER_BYTES;
            Reader::default()
        });
        reader.list.follow(list);
        reader.is_open = is_open;
        if !std::mem::replace(&mut reader.is_changed, true) {
            self.changed.push_back(key);
        }
    }

    /// Counts one reader more or less. Returns whether that was the subject's first or last.
    pub(crate) fn count(&mut self, subject: &Arc<str>, is_added: bool) -> bool {
        self.counts.count(subject, is_added)
    }

    /// Counts a slice of the changed lists. `on_change` is told when a subject has got its first reader, with
    /// true, or has lost its last.
    pub(crate) fn step(
        &mut self,
        slice: Slice,
        stats: &Stats,
        mut on_change: impl FnMut(Arc<str>, bool),
    ) -> Step {
        let Self { address, readers, changed, counts } = self;
        while !slice.is_over(stats)
            && let Some(key) = changed.pop_front()
        {
            stats.charge(2 * LOOKUP_WORK);
            let reader = readers.get_mut(&key).expect("a reader stays until it is counted");
            let step = reader.list.step(slice, stats, |entry, is_added| {
                stats.charge(2 * LOOKUP_WORK);
                let text = match entry {
                    ListEntry::Subject(_, subject)
                        if key
                            .1
                            .as_ref()
                            .is_some_and(|view| !view.allows(address.topic.as_str(), subject)) =>
                    {
                        return;
                    }
                    ListEntry::Subject(_, subject) if !subject.contains(['*', '>', '\\']) => {
                        Arc::clone(subject)
                    }
                    ListEntry::Subject(_, subject) => Pattern::of_name(subject).to_string().into(),
                    ListEntry::Pattern(pattern) => pattern.to_string().into(),
                };
                if counts.count(&text, is_added) {
                    on_change(text, is_added);
                }
            });
            reader.is_changed = step == Step::More;
            if reader.is_changed {
                changed.push_back(key);
            } else if !reader.is_open {
                readers.remove(&key);
                counts.bytes -= READER_BYTES;
            }
        }
        counts.charge.set(counts.bytes.next_multiple_of(4096) as u64);
        if changed.is_empty() { Step::Done } else { Step::More }
    }

    /// Frees a slice of a counter that has been stopped.
    pub(crate) fn free(&mut self, slice: Slice, stats: &Stats) -> Step {
        while !slice.is_over(stats) {
            let subjects = self.counts.by_subject.pop_part().map(|part| part.len());
            let Some(freed) = subjects.or_else(|| self.readers.pop_part().map(|part| part.len()))
            else {
                return Step::Done;
            };
            stats.charge(freed * LOOKUP_WORK);
        }
        Step::More
    }
}

impl Counts {
    fn count(&mut self, subject: &Arc<str>, is_added: bool) -> bool {
        let count = self.by_subject.entry(Arc::clone(subject)).or_default();
        *count = if is_added { *count + 1 } else { *count - 1 };
        match (*count, is_added) {
            (1, true) => self.bytes += SUBJECT_BYTES + subject.len(),
            (0, _) => {
                self.by_subject.remove(subject);
                self.bytes -= SUBJECT_BYTES + subject.len();
            }
            _ => return false,
        }
        true
    }
}
