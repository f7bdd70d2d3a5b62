//! Compaction: chooses the events of expired files that stay, and rewrites the files to hold little
//! else. All of it runs on a helper thread.

mod retain_set;
mod selection;
mod shares;

use std::cmp::Reverse;
use std::io;
use std::sync::Arc;

use foldhash::HashMap;

pub use self::retain_set::RetainSet;
use self::retain_set::Rules;
use self::selection::{OldFile, Selection, parts_in};
use self::shares::Shares;
use crate::file_id::FileId;
use crate::segment::{Segment, Writer};
use crate::{Corruption, Position, SizeBudget};

/// How many topics a [`CompactionReport`] names.
const REPORTED_TOPICS_MAX: usize = 256;

/// What passes from one compaction of a log to the next.
pub(crate) struct Compactor {
    budget: Arc<SizeBudget>,
    shares: Shares,
    /// What this log has added to the budget's count of needed bytes.
    needed_bytes: u64,
}

/// The work of one compaction.
pub(crate) struct Compaction {
    pub(crate) compactor: Box<Compactor>,
    /// All sealed files. The first `kept_before` are what earlier compactions kept, and the first
    /// `replaced` are compacted now.
    pub(crate) sealed: Arc<Vec<Arc<Segment>>>,
    pub(crate) kept_before: usize,
    pub(crate) replaced: usize,
    pub(crate) retained: RetainSet,
    /// Events that arrived before this time are past their age.
    pub(crate) since_ms: u64,
    pub(crate) segment_bytes: usize,
}

/// The result of a compaction: `kept` replaces the first `replaced` sealed files.
pub(crate) struct Compacted {
    pub(crate) compactor: Box<Compactor>,
    pub(crate) replaced: usize,
    pub(crate) kept: Vec<Arc<Segment>>,
    /// The end of the newest event in the uncompacted segments among them, if they have any.
    pub(crate) events_end: Option<Position>,
    /// How many entries it went through, which measures what it costs to run it again.
    pub(crate) entries: usize,
    /// Whether it left some rewriting to the next compaction.
    pub(crate) is_partial: bool,
    pub(crate) report: CompactionReport,
}

/// What a compaction found.
#[derive(Debug, Default)]
pub struct CompactionReport {
    /// Whether it retired any files. The caller should then drop the events that are
    /// [`StoredEvent::is_retired`](crate::StoredEvent::is_retired).
    pub has_retired: bool,
    /// The dead letters that it removed before their age, because their owners had too many.
    pub evicted_dead_letters: usize,
    /// The topics of which [`RetainSet::add_range`] kept the most, each with those bytes.
    pub largest_backlogs: Vec<(Arc<str>, u64)>,
}

impl Compactor {
    /// Until the first compaction knows better, all of `kept_bytes` counts as needed.
    pub(crate) fn new(budget: &Arc<SizeBudget>, kept_bytes: u64) -> Box<Self> {
        budget.update_needed(0, kept_bytes);
        let (budget, shares) = (Arc::clone(budget), Shares::default());
        Box::new(Self { budget, shares, needed_bytes: kept_bytes })
    }
}

impl Compaction {
    /// It cannot fail: a file that cannot be read or rewritten stays as it is.
    pub(crate) fn run(self) -> Compacted {
        let Self { mut compactor, sealed, kept_before, replaced, retained, .. } = self;
        let Compactor { budget, shares, needed_bytes } = &mut *compactor;
        let (old, remaining) = sealed.split_at(replaced);
        shares.count(&old[kept_before..], remaining);

        let (mut entries, mut selections, mut damaged_bytes) = (retained.len(), Vec::new(), 0);
        for file in old {
            match file.index() {
                Ok(index) => {
                    entries += index.all_runs().len() + index.frame_starts().len() / 32;
                    selections.push(Selection::new(OldFile::new(file, index, self.since_ms)));
                }
                Err(corruption) => {
                    tracing::error!(%corruption, "retention leaves a damaged file alone");
                    damaged_bytes += file.len() as u64;
                }
            }
        }
        let rules = retained.into_rules();
        let largest_backlogs = keep_needed(&mut selections, &rules);
        shares.keep_dead_letters(&mut selections, &rules, budget);
        let needed = damaged_bytes + selections.iter().map(|it| it.bytes).sum::<u64>();
        budget.update_needed(std::mem::replace(needed_bytes, needed), needed);
        shares.keep_events(&mut selections, &rules, budget);

        let mut rewriter = Rewriter::new(self.segment_bytes as u64, budget);
        let mut readable = selections.iter().peekable();
        for file in old {
            match readable.next_if(|selection| selection.file.segment.id == file.id) {
                Some(selection) => rewriter.add(selection),
                None => rewriter.leave(file),
            }
        }
        rewriter.merge();
        let Rewriter { kept, is_partial, .. } = rewriter;
        let is_gone = |id| kept.binary_search_by_key(&id, |file: &Arc<Segment>| file.id).is_err();
        let gone = selections.iter().filter(|selection| is_gone(selection.file.segment.id));
        let evicted_dead_letters = gone.map(|selection| selection.evicted_dead_letters).sum();
        let has_retired = old.iter().any(|file| is_gone(file.id));
        let report = CompactionReport { has_retired, evicted_dead_letters, largest_backlogs };
        let events_end = events_end(&old[kept_before..]);
        Compacted { compactor, replaced, kept, events_end, entries, is_partial, report }
    }
}

/// Keeps the events that the caller needs. Returns the largest backlogs among them.
fn keep_needed(selections: &mut [Selection<'_>], rules: &Rules) -> Vec<(Arc<str>, u64)> {
    let mut backlogs = HashMap::<&Arc<str>, u64>::default();
    for selection in selections {
        for (topic, run) in selection.file.index.all_runs() {
            let Some((topic, rules)) = rules.topics.get_key_value(topic) else { continue };
            for part in parts_in(run, &rules.backlog) {
                *backlogs.entry(topic).or_default() += selection.keep(part);
            }
            parts_in(run, &rules.events).for_each(|part| _ = selection.keep(part));
        }
    }
    let mut backlogs = Vec::from_iter(backlogs);
    backlogs.sort_unstable_by_key(|(topic, bytes)| (Reverse(*bytes), *topic));
    let largest = backlogs.into_iter().take(REPORTED_TOPICS_MAX);
    largest.map(|(topic, bytes)| (Arc::clone(topic), bytes)).collect()
}

/// The end of the newest event in some uncompacted segments. A corrupt segment counts as having
/// events up to its end.
fn events_end(segments: &[Arc<Segment>]) -> Option<Position> {
    let end_in = |segment: &Arc<Segment>| -> Result<_, Corruption> {
        let last = segment.index()?.frame_starts().iter().map(|at| at.to_native() as usize).max();
        last.map(|at| Ok(segment.event(at)?.mark().position)).transpose()
    };
    let mut newest_first = segments.iter().rev();
    newest_first.find_map(|it| end_in(it).unwrap_or_else(|_| Some(it.end())))
}

/// Turns selections into files, in order. Small ones are merged, or one idle subscriber would leave a
/// file behind for every segment ever written.
struct Rewriter<'a> {
    segment_bytes: u64,
    /// How much more may be copied. The copies exist beside their originals until the compaction
    /// ends, so this bounds how far it takes the log beyond its budget.
    copy_bytes_left: u64,
    merging: Vec<&'a Selection<'a>>,
    merging_bytes: u64,
    kept: Vec<Arc<Segment>>,
    is_partial: bool,
}

impl<'a> Rewriter<'a> {
    fn new(segment_bytes: u64, budget: &SizeBudget) -> Self {
        let copy_bytes_left = segment_bytes.max(budget.bytes_per_log() / 16);
        let (merging, merging_bytes, kept, is_partial) = Default::default();
        Self { segment_bytes, copy_bytes_left, merging, merging_bytes, kept, is_partial }
    }

    fn add(&mut self, selection: &'a Selection<'a>) {
        let file = selection.file.segment;
        if selection.is_most_of_file() && file.len() as u64 >= self.segment_bytes / 8 {
            self.leave(file);
        } else if !selection.is_empty() {
            self.merging.push(selection);
            self.merging_bytes += selection.bytes;
            if self.merging_bytes >= self.segment_bytes / 2 {
                self.merge();
            }
        }
    }

    fn leave(&mut self, file: &Arc<Segment>) {
        self.merge();
        self.kept.push(Arc::clone(file));
    }

    fn merge(&mut self) {
        let (selections, bytes) = (std::mem::take(&mut self.merging), self.merging_bytes);
        self.merging_bytes = 0;
        let Some(last) = selections.last() else { return };
        let is_worthwhile = selections.len() > 1 || !last.is_most_of_file();
        self.is_partial |= is_worthwhile && self.copy_bytes_left == 0;
        if is_worthwhile && self.copy_bytes_left > 0 {
            let last = last.file.segment;
            let id = FileId { rewrite: last.id.rewrite + 1, ..last.id };
            match rewrite(&selections, last, id) {
                Ok(file) => {
                    self.copy_bytes_left = self.copy_bytes_left.saturating_sub(bytes);
                    return self.kept.push(file);
                }
                Err(error) => {
                    tracing::warn!(file = last.disk.path(&id.name()), %error, "cannot rewrite old segments");
                    // A leftover is removed at the next start.
                    let _ = last.disk.remove(&id.name());
                }
            }
        }
        self.kept.extend(selections.iter().map(|selection| Arc::clone(selection.file.segment)));
    }
}

fn rewrite(selections: &[&Selection<'_>], last: &Segment, id: FileId) -> io::Result<Arc<Segment>> {
    let events = selections
        .iter()
        .flat_map(|it| it.frame_starts().into_iter().map(|at| it.file.segment.event(at as usize)))
        .collect::<Result<Vec<_>, _>>()
        .map_err(io::Error::other)?;
    let len = Writer::copy_bytes(&events);
    let capacity = len.next_multiple_of(last.disk.page_bytes());
    let mut writer = Writer::create(&last.disk, &last.corrections, id, capacity)?;
    last.disk.grow(&id.name(), &writer.segment().mapping, 0..capacity)?;
    writer.copy(&events);
    let file = writer.seal();
    file.sync()?;
    file.mapping.on_sealed();
    file.disk.rewrite_and_truncate(&file.name, len..len)?;
    file.index().map_err(io::Error::other)?;
    Ok(file)
}
