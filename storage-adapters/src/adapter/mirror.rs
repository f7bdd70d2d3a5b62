//! One topic's tail as the adapter sees it: where it stands, and what each report means to its mirror.

use std::collections::BTreeMap;

use millrace_core::{BackendOffset, Check, Coverage, MirrorStep, MirrorUpdate, Name, TailFrom};

use crate::Fetched;

pub(super) struct Mirror {
    stream: Name,
    /// Where it begins while no partition is known.
    start: TailFrom,
    /// By partition, the first offset that has not come.
    next: BTreeMap<u32, u64>,
    checks: BTreeMap<u32, Check>,
    coverage: Option<Coverage>,
    stage: Stage,
    is_caught_up: bool,
    /// Its next report must come from a new tail, which starts at [`Self::tail_from`].
    must_restart: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Its first report will say whether a start at a time leaves out records.
    Locating,
    Following,
    /// It reads from `since_ms` up to `next`. Whether that is everything is known after a report.
    Rebuilding {
        since_ms: u64,
        is_whole: Option<bool>,
    },
}

impl Mirror {
    pub(super) fn new(stream: Name, start: TailFrom, coverage: Option<Coverage>) -> Self {
        let (stage, next, checks) = match &start {
            TailFrom::Time(_) => (Stage::Locating, &[][..], &[][..]),
            TailFrom::Records(next, checks) => (Stage::Following, &next[..], &checks[..]),
        };
        let next = next.iter().map(|next| (next.partition, next.offset)).collect();
        let checks = checks.iter().map(|check| (check.partition, *check)).collect();
        let (is_caught_up, must_restart) = (false, false);
        Self { stream, start, next, checks, coverage, stage, is_caught_up, must_restart }
    }

    pub(super) fn has_passed(&self, BackendOffset { partition, offset }: BackendOffset) -> bool {
        self.next.get(&partition) > Some(&offset)
    }

    /// Whether it has had all that the backend held when its tail began.
    pub(super) fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }

    /// Has it catch up anew, if its tail can be started again without harm. Returns whether it can.
    pub(super) fn doubt(&mut self) -> bool {
        if self.coverage.is_some() {
            (self.is_caught_up, self.must_restart) = (false, true);
        }
        self.coverage.is_some()
    }

    /// Where a new tail must start, if one must.
    pub(super) fn take_restart(&mut self) -> Option<TailFrom> {
        std::mem::take(&mut self.must_restart).then(|| self.tail_from())
    }

    fn tail_from(&self) -> TailFrom {
        match self.stage {
            // A search by time would pass over records that have none.
            Stage::Rebuilding { since_ms: 0, .. } => TailFrom::Records(Vec::new(), Vec::new()),
            Stage::Rebuilding { since_ms, .. } => TailFrom::Time(since_ms),
            _ if self.next.is_empty() => self.start.clone(),
            _ => TailFrom::Records(self.origins(), self.checks.values().copied().collect()),
        }
    }

    fn origins(&self) -> Vec<BackendOffset> {
        self.next.iter().map(|(&partition, &offset)| BackendOffset { partition, offset }).collect()
    }

    /// Makes of a report what the store is to append.
    pub(super) fn take_in(
        &mut self,
        mut fetched: Fetched,
        unix_ms: u64,
        is_in_cluster: bool,
    ) -> MirrorUpdate {
        if let Stage::Rebuilding { since_ms, is_whole } = self.stage {
            return self.rebuild(fetched, since_ms, is_whole);
        }
        self.next.extend(ends(&fetched));
        // Only the checks that have changed are worth a record in the log.
        fetched.checks.retain(|check| self.checks.insert(check.partition, *check) != Some(*check));
        let is_first = std::mem::replace(&mut self.stage, Stage::Following) == Stage::Locating;
        if let Some(coverage) = &mut self.coverage {
            if is_first {
                coverage.is_whole = starts_at_oldest(&fetched);
            }
            let wanted = coverage.rebuild_since_ms.take();
            // Where records are gone, so may be the newer values and the deletions of any subject.
            let lost = (fetched.gone > 0).then(|| unix_ms.saturating_sub(coverage.look_back_ms));
            let since_ms = wanted.into_iter().chain(lost).min();
            let needs_all = fetched.is_compacted && (since_ms.is_some() || !coverage.is_whole);
            let has_all = fetched.gone > 0 && fetched.starts_at_oldest;
            if let Some(since_ms) = (needs_all || has_all).then_some(0).or(since_ms) {
                return self.begin_rebuild(&fetched, since_ms);
            }
        }
        self.is_caught_up |= fetched.is_caught_up;
        let Fetched { events, next, checks, lag, starts_at_oldest, .. } = fetched;
        // Where the backend keeps the position, only the store knows what came before this tail.
        let leaves_out_none = next.is_empty() && (!is_first || starts_at_oldest);
        let is_whole = self.coverage.map_or(leaves_out_none, |coverage| coverage.is_whole);
        let step = MirrorStep::Advance { is_whole };
        let partition_offsets = is_in_cluster.then(|| self.next.clone().into());
        MirrorUpdate {
            stream: self.stream.clone(),
            step,
            events,
            next,
            checks,
            partition_offsets,
            lag,
        }
    }

    /// The report's events are left for the tail that follows the rebuild.
    fn begin_rebuild(&mut self, fetched: &Fetched, since_ms: u64) -> MirrorUpdate {
        for (_, BackendOffset { partition, offset }) in fetched.events.iter().rev() {
            self.next.insert(*partition, *offset);
            self.checks.entry(*partition).and_modify(|check| check.epoch = None);
        }
        self.stage = Stage::Rebuilding { since_ms, is_whole: (since_ms == 0).then_some(true) };
        (self.is_caught_up, self.must_restart) = (false, true);
        let (next, checks) = (self.origins(), self.checks.values().copied().collect());
        MirrorUpdate {
            next,
            checks,
            ..self.bare(MirrorStep::BeginRebuild { since_ms }, fetched.lag)
        }
    }

    fn rebuild(&mut self, fetched: Fetched, since_ms: u64, is_whole: Option<bool>) -> MirrorUpdate {
        let is_whole = is_whole.unwrap_or_else(|| starts_at_oldest(&fetched));
        self.stage = Stage::Rebuilding { since_ms, is_whole: Some(is_whole) };
        let Fetched { mut events, is_caught_up: is_last, lag, .. } = fetched;
        events.retain(|(_, origin)| self.has_passed(*origin));
        if is_last {
            (self.stage, self.must_restart) = (Stage::Following, true);
            self.coverage.iter_mut().for_each(|coverage| coverage.is_whole = is_whole);
        }
        MirrorUpdate { events, ..self.bare(MirrorStep::Rebuild { is_whole, is_last }, lag) }
    }

    fn bare(&self, step: MirrorStep, lag: u64) -> MirrorUpdate {
        let (events, next, checks) = Default::default();
        MirrorUpdate {
            stream: self.stream.clone(),
            step,
            events,
            next,
            checks,
            partition_offsets: None,
            lag,
        }
    }
}

/// Where a report leaves each partition that it names. Later entries count.
fn ends(fetched: &Fetched) -> impl Iterator<Item = (u32, u64)> {
    let after_events = fetched.events.iter().map(|(_, it)| (it.partition, it.offset + 1));
    after_events.chain(fetched.next.iter().map(|next| (next.partition, next.offset)))
}

/// For a tail's first report. Whatever the backend can tell, nothing comes before offset 0.
fn starts_at_oldest(fetched: &Fetched) -> bool {
    let mut starts = BTreeMap::from_iter(ends(fetched));
    starts.extend(fetched.events.iter().rev().map(|(_, it)| (it.partition, it.offset)));
    fetched.starts_at_oldest || starts.values().all(|offset| *offset == 0)
}
