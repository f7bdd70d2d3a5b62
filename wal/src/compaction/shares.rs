//! Chooses the old events that stay although nobody needs them: the newest of each topic, and the
//! newest dead letters of each owner, up to a fair share.
//!
//! What is learnt of a file is remembered from one compaction to the next, so a segment is counted
//! once, and a dead letter is read once.

use std::hash::BuildHasher;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::retain_set::Rules;
use super::selection::{OldFile, Selection, parts_in};
use crate::file_id::FileId;
use crate::index::Run;
use crate::segment::Segment;
use crate::{SizeBudget, Sizes};

/// The owner of the dead letters of all groups that are gone.
const GONE: u64 = u64::MAX;
/// That owner has at most one part in so many of the room for dead letters.
const GONE_PARTS: u64 = 8;

/// Events in one file that have one owner.
#[derive(Clone, Copy)]
struct Piece<'a> {
    /// The index of the file's selection.
    file: usize,
    run: Run<'a>,
    owner: u64,
}

/// A stretch of dead letters that one group made.
struct GroupSpan {
    group: u64,
    count: usize,
    bytes: u32,
}

/// What one log knows of its topics' and its dead letters' sizes.
#[derive(Default)]
pub(crate) struct Shares {
    /// A topic is known by the hash of its key, which takes less memory.
    hasher: RandomState,
    /// The bytes of each topic in the uncompacted segments up to `counted_through`.
    uncompacted: HashMap<u64, u64>,
    counted_through: u32,
    /// The spans of each run of dead letters, by its file and its start in the index.
    spans: HashMap<(FileId, usize), Vec<GroupSpan>>,
    reported_topics: Sizes,
    reported_owners: Sizes,
}

impl Shares {
    /// Takes the `expired` segments out of the count, and adds the new ones of those that remain.
    pub(super) fn count(&mut self, expired: &[Arc<Segment>], remaining: &[Arc<Segment>]) {
        let is_counted = |file: &&Arc<Segment>| file.id.segment <= self.counted_through;
        let runs = |file| Segment::index(file).into_iter().flat_map(|index| index.all_runs());
        for (topic, run) in expired.iter().filter(is_counted).flat_map(|file| runs(file)) {
            let bytes = self.uncompacted.entry(self.hasher.hash_one(topic)).or_default();
            *bytes -= u64::from(run.bytes);
        }
        self.uncompacted.retain(|_, bytes| *bytes > 0);
        for (topic, run) in remaining.iter().filter(|it| !is_counted(it)).flat_map(|it| runs(it)) {
            let bytes = self.uncompacted.entry(self.hasher.hash_one(topic)).or_default();
            *bytes += u64::from(run.bytes);
        }
        let newest = remaining.last().or(expired.last());
        self.counted_through = newest.map_or(self.counted_through, |file| file.id.segment);
    }

    /// Keeps the old events that are among their topic's newest, up to its fair share.
    pub(super) fn keep_events(
        &mut self,
        selections: &mut [Selection<'_>],
        rules: &Rules,
        budget: &SizeBudget,
    ) {
        let files = Vec::from_iter(selections.iter().map(|selection| selection.file));
        let hasher = &self.hasher;
        let pieces = || {
            newest_first(&files).filter_map(|(file, topic, run)| {
                let run = match rules.topics.get(topic) {
                    Some(rules) if !rules.dead_letters.is_empty() => return None,
                    Some(rules) => run.within(rules.deleted_through.saturating_add(1), u64::MAX),
                    None => run,
                };
                let run = files[file].within_age(run);
                (run.len() > 0).then(|| Piece { file, run, owner: hasher.hash_one(topic) })
            })
        };
        let mut old = sizes_of(pieces());
        let newer = |topic: &u64| self.uncompacted.get(topic).copied().unwrap_or(0);
        let mut sizes = Sizes::from_iter(self.uncompacted.values().copied());
        for (topic, bytes) in &old {
            sizes.change(newer(topic), newer(topic) + bytes);
        }
        for (topic, _) in rules.topics.iter().filter(|(_, rules)| !rules.dead_letters.is_empty()) {
            sizes.change(newer(&hasher.hash_one(&**topic)), 0);
        }
        let all = budget.topics.update(&mut self.reported_topics, &sizes);
        let share = all.fair_share(budget.room_for_topics());
        old.iter_mut().for_each(|(topic, room)| *room = share.saturating_sub(newer(topic)));
        keep_newest(selections, pieces(), old);
    }

    /// Keeps the newest old dead letters of each owner, up to a fair share.
    pub(super) fn keep_dead_letters(
        &mut self,
        selections: &mut [Selection<'_>],
        rules: &Rules,
        budget: &SizeBudget,
    ) {
        let files = Vec::from_iter(selections.iter().map(|selection| selection.file));
        let pieces = self.find_dead_letters(&files, rules);
        let (mut owners, room) = (sizes_of(pieces.iter().copied()), budget.room_for_dead_letters());
        owners.entry(GONE).and_modify(|bytes| *bytes = (*bytes).min(room / GONE_PARTS));
        let sizes = Sizes::from_iter(owners.values().copied());
        let all = budget.dead_letter_owners.update(&mut self.reported_owners, &sizes);
        let share = all.fair_share(room);
        owners.values_mut().for_each(|bytes| *bytes = share.min(*bytes));
        keep_newest(selections, pieces.iter().copied(), owners);
        for Piece { file, run, .. } in pieces {
            selections[file].evicted_dead_letters += selections[file].count_left_out(run);
        }
    }

    /// The dead letters that are within their age and were not replayed, newest first.
    fn find_dead_letters<'a>(&mut self, files: &[OldFile<'a>], rules: &Rules) -> Vec<Piece<'a>> {
        let (mut known, mut pieces) = (mem::take(&mut self.spans), Vec::new());
        for (file, topic, run) in newest_first(files) {
            let offsets = rules.topics.get(topic).map(|rules| &rules.dead_letters);
            let Some(offsets) = offsets.filter(|offsets| !offsets.is_empty()) else { continue };
            let (segment, first_of_age) = (files[file].segment, files[file].within_age(run).first);
            let key = (segment.id, run.start);
            let spans = known.remove(&key).unwrap_or_else(|| read_spans(segment, run));
            let (mut at, run_pieces) = (0, pieces.len());
            for &GroupSpan { group, count, bytes } in &spans {
                let span = Run { bytes, ..run.part(at..at + count) }.within(first_of_age, u64::MAX);
                let owner = rules.owners.get(&group).copied().unwrap_or(GONE);
                pieces.extend(parts_in(span, offsets).map(|run| Piece { file, run, owner }));
                at += count;
            }
            pieces[run_pieces..].reverse();
            self.spans.insert(key, spans);
        }
        pieces
    }
}

/// The runs of all files, each with its file's index and its topic. A topic's newest comes first.
fn newest_first<'a>(files: &[OldFile<'a>]) -> impl Iterator<Item = (usize, &'a str, Run<'a>)> {
    files.iter().enumerate().rev().flat_map(|(index, file)| {
        file.index.all_runs().rev().map(move |(topic, run)| (index, topic, run))
    })
}

fn sizes_of<'a>(pieces: impl Iterator<Item = Piece<'a>>) -> HashMap<u64, u64> {
    let mut sizes = HashMap::default();
    pieces.for_each(|piece| *sizes.entry(piece.owner).or_default() += u64::from(piece.run.bytes));
    sizes
}

/// A damaged dead letter counts as one of a group that is gone.
fn read_spans(segment: &Arc<Segment>, run: Run<'_>) -> Vec<GroupSpan> {
    let mut spans = Vec::<GroupSpan>::new();
    for at in run.frame_starts {
        let event = segment.event(at.to_native() as usize).ok();
        let group =
            event.as_ref().and_then(|event| event.view().dead_letter).map_or(0, |it| it.group);
        let bytes = event.map_or(0, |event| event.stored_bytes() as u32);
        match spans.last_mut() {
            Some(span) if span.group == group => {
                (span.count, span.bytes) = (span.count + 1, span.bytes + bytes);
            }
            _ => spans.push(GroupSpan { group, count: 1, bytes }),
        }
    }
    spans
}

/// Keeps each owner's newest events, without a gap, while they fit in its room.
///
/// What is left of the rooms is then put together, and buys one more event for some owners, newest
/// first. Otherwise, with so many owners that a share is less than one event, none would stay.
fn keep_newest<'a>(
    selections: &mut [Selection<'_>],
    newest_first: impl Iterator<Item = Piece<'a>>,
    mut rooms: HashMap<u64, u64>,
) {
    let (mut left_over, mut next_events) = (0, Vec::new());
    for Piece { file, run, owner } in newest_first {
        let room = rooms.get_mut(&owner).expect("each owner was counted");
        if *room >= u64::from(run.bytes) {
            *room -= u64::from(run.bytes);
            selections[file].keep(run);
        } else if *room > 0 {
            let older = run.len() - (*room * run.len() as u64 / u64::from(run.bytes)) as usize;
            let newest = run.part(older..run.len());
            left_over += mem::take(room) - u64::from(newest.bytes);
            selections[file].keep(newest);
            next_events.push((file, run.part(older - 1..older)));
        }
    }
    for (file, event) in next_events {
        if let Some(rest) = left_over.checked_sub(event.bytes.into()) {
            left_over = rest;
            selections[file].keep(event);
        }
    }
}
