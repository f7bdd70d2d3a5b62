//! Chooses a reader's next events from the cache. A reader keeps nothing but how far it has come.

use itertools::Itertools;
use millrace_wal::Position;

use super::subjects::{Held, Subject};
use super::trail::Entry;
use super::{Cache, Pick, Role, is_in_history};
use crate::Selection;

/// The most events that one step chooses, and the most entries that it looks at.
const PICKS_MAX: usize = 256;
const ENTRIES_MAX: usize = 4096;

/// What is wanted of each subject, as it was at the walk's end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Depth {
    pub(crate) role: Option<Role>,
    /// So many of its last events.
    pub(crate) history: usize,
}

pub(crate) struct Walk<'a> {
    /// `None` for all that `covers` admits.
    pub(crate) topic: Option<usize>,
    pub(crate) covers: &'a dyn Fn(usize) -> bool,
    /// Only its subject counts here.
    pub(crate) selection: &'a Selection,
    pub(crate) depth: Depth,
    pub(crate) after: Position,
    pub(crate) end: Position,
}

impl Walk<'_> {
    fn only_subject(&self) -> Option<(usize, &str)> {
        self.topic.zip(self.selection.subject.as_ref()?.literal())
    }
}

impl Cache {
    /// Takes a step. Returns its events, in the order of the log, and how far it has come.
    pub(crate) fn walk(&self, walk: &Walk<'_>) -> (Vec<Pick>, Position) {
        match walk.only_subject() {
            Some((topic, name)) => self.walk_subject(walk, topic, name),
            None => self.walk_trails(walk),
        }
    }

    /// Says that a walk to `end` takes more than one step, so that what it should see is kept.
    pub(crate) fn hold(&mut self, end: Position) {
        self.ghosts.wanted_through = self.ghosts.wanted_through.max(end);
    }

    /// Whether the newest event of each subject that has had one beyond `position` is known.
    pub(crate) fn knows_newest_after(&self, position: Position) -> bool {
        position >= self.known_from
    }

    /// Whether every event of a subject beyond `position` is in its history.
    pub(crate) fn has_history_after(&self, topic: usize, name: &str, position: Position) -> bool {
        let subject = self.subjects.find(topic, name).map(|id| &self.subjects[id]);
        position >= subject.map_or(self.known_from, |it| it.history_from).max(self.history_from)
    }

    fn walk_trails(&self, walk: &Walk<'_>) -> (Vec<Pick>, Position) {
        let Walk { topic, depth, after, end, .. } = *walk;
        let current = depth.role.iter().flat_map(|_| self.current.after(topic, after));
        let history = (depth.history > 0).then(|| self.history.after(topic, after));
        let entries = current
            .merge_by(history.into_iter().flatten(), |a, b| { a.position } <= { b.position })
            .dedup_by(|a, b| { a.position } == { b.position })
            .take_while(|entry| { entry.position } <= end);
        let mut picks = Vec::new();
        for (index, entry) in entries.enumerate() {
            picks.extend(self.choose(entry, walk).filter(|pick| (walk.covers)(pick.topic)));
            if picks.len() == PICKS_MAX || index == ENTRIES_MAX {
                return (picks, entry.position);
            }
        }
        (picks, end)
    }

    /// The choice by subject only spares reads: a ghost's subject may be gone, and is not asked.
    fn choose(&self, entry: Entry, walk: &Walk<'_>) -> Option<Pick> {
        let Entry { position, subject } = entry;
        let held = |subject: &Subject| {
            let in_role = walk.depth.role.map(|role| in_role(subject, role));
            in_role.filter(|held| held.position == position).or_else(|| {
                let is_wanted = walk.depth.history > 0 && is_in_history(&self.subjects, entry);
                let index = is_wanted.then(|| subject.history_through(position) - 1)?;
                wanted_history(subject, walk).contains(&index).then(|| subject.history(index))
            })
        };
        if let Some(subject) = self.subjects.get(subject)
            && let Some(held) = held(subject)
        {
            return walk
                .selection
                .matches_subject(&subject.name)
                .then(|| pick(subject.topic(), held));
        }
        let ghost = self.ghosts.as_of(subject, walk.depth.role?, position)?;
        (ghost.held.position == position && ghost.replaced_by.position > walk.end)
            .then(|| pick(ghost.topic, ghost.held))
    }

    /// One subject needs no trail.
    fn walk_subject(&self, walk: &Walk<'_>, topic: usize, name: &str) -> (Vec<Pick>, Position) {
        let Some(id) = self.subjects.find(topic, name) else { return (Vec::new(), walk.end) };
        let subject = &self.subjects[id];
        let wanted = wanted_history(subject, walk);
        let history = wanted.start.max(subject.history_through(walk.after))..wanted.end;
        let in_role = walk.depth.role.map(|role| {
            // A ghost may be of the slot's last holder. Within one topic, the reader sifts that out.
            let ghost = self.ghosts.as_of(id, role, walk.end).filter(|it| it.topic == topic);
            ghost.map_or(in_role(subject, role), |ghost| ghost.held)
        });
        let picks: Vec<_> = in_role
            .into_iter()
            .filter(|held| walk.after < held.position && held.position <= walk.end)
            .merge_by(history.map(|index| subject.history(index)), |a, b| a.position <= b.position)
            .dedup()
            .take(PICKS_MAX)
            .map(|held| pick(topic, held))
            .collect();
        let reached = picks.get(PICKS_MAX - 1).map_or(walk.end, |last| last.position);
        (picks, reached)
    }
}

fn in_role(subject: &Subject, role: Role) -> Held {
    match role {
        Role::Newest => subject.newest,
        Role::Snapshot => subject.snapshot,
    }
}

/// The numbers of the events of a subject's history that a walk wants.
fn wanted_history(subject: &Subject, walk: &Walk<'_>) -> std::ops::Range<usize> {
    let end = subject.history_through(walk.end);
    end.saturating_sub(walk.depth.history)..end
}

fn pick(topic: usize, Held { offset, position, .. }: Held) -> Pick {
    Pick { topic, offset, position }
}
