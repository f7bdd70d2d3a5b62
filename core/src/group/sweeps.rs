//! Changes that concern many of a group's unsettled events, and so are made over several turns.
//!
//! A group assigns and delivers nothing while it has a sweep to finish, so its clients cannot tell
//! that the change took more than one step.

use std::collections::VecDeque;

use millrace_wal::Offset;

use super::members::MemberId;
use super::scheduler::{STATE_CHANGE_WORK, Scheduler};
use super::window::Entry;
use crate::message::Consumer;
use crate::{Slice, Stats, Step};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sweep {
    /// Retries what a member's stream had not acked when it closed.
    HangUp(MemberId, Consumer),
    /// Gives a leaving member's events to the others.
    Leave(MemberId),
    /// Applies new options to the events that are not with a client.
    Reassign,
    /// Settles the events that the group no longer wants.
    Recheck,
    /// Lets go of the events whose files retention has replaced.
    Unload { has_found_one: bool },
}

/// Each sweep, with the offset from which it goes on.
#[derive(Default)]
pub(super) struct Sweeps(VecDeque<(Sweep, Offset)>);

impl Sweeps {
    /// Queues a sweep. One over the whole window starts over if it is queued already.
    pub(super) fn add(&mut self, sweep: Sweep) {
        if !matches!(sweep, Sweep::HangUp(..) | Sweep::Leave(_)) {
            self.0.retain(|(other, _)| *other != sweep);
        }
        self.0.push_back((sweep, Offset(0)));
    }

    pub(super) fn step(
        &mut self,
        scheduler: &mut Scheduler,
        is_wanted: impl Fn(Offset, &Entry) -> bool,
        slice: Slice,
        stats: &Stats,
    ) -> Step {
        while let Some((sweep, from)) = self.0.front_mut() {
            if slice.is_over(stats) {
                return Step::More;
            }
            stats.charge(2 * STATE_CHANGE_WORK);
            match sweep.advance(*from, scheduler, &is_wanted) {
                Some(offset) => *from = offset.next(),
                None => _ = self.0.pop_front(),
            }
        }
        Step::Done
    }
}

impl Sweep {
    /// Handles the sweep's next event, and returns its offset. Returns `None` at the end.
    fn advance(
        &mut self,
        from: Offset,
        scheduler: &mut Scheduler,
        is_wanted: impl Fn(Offset, &Entry) -> bool,
    ) -> Option<Offset> {
        let offset = match *self {
            Self::Leave(member) => return scheduler.release_one(member).then_some(from),
            Self::HangUp(member, _) => {
                scheduler.members().get(member)?.leased().first_from(from)?
            }
            _ => scheduler.window().entries_from(from).next()?.0,
        };
        match self {
            Self::HangUp(_, consumer) => scheduler.retry_if_held_by(offset, *consumer),
            Self::Reassign => scheduler.reassign(offset),
            Self::Recheck if !is_wanted(offset, scheduler.window().get(offset)?) => {
                scheduler.settle(offset);
            }
            Self::Unload { has_found_one } => {
                *has_found_one |= scheduler.unload_if_retired(offset, *has_found_one);
            }
            Self::Recheck | Self::Leave(_) => {}
        }
        Some(offset)
    }
}
