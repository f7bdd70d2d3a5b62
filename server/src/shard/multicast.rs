//! The loop of the thread that sends the multicast lines.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use millrace_core::Millis;
use millrace_multicast::{LineConfig, Multicaster};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Channels, Mail, Milestone, read_clocks};
use crate::udp::LineSockets;

/// All lines as they are to be from now on. `started` is dropped when each of them is.
pub(crate) struct LineChange {
    pub(crate) lines: Vec<(LineConfig, LineSockets)>,
    pub(crate) started: mpsc::Sender<()>,
}

pub(crate) struct MulticastLoop {
    pub(crate) multicaster: Multicaster<LineSockets>,
    pub(crate) channels: Channels,
    pub(crate) started: Instant,
    /// How long the thread stays awake after its last mail.
    pub(crate) spin: Duration,
}

impl MulticastLoop {
    pub(crate) fn run(mut self) -> io::Result<()> {
        millrace_io::set_loop_policy();
        let waker = self.channels.waker().descriptor()?;
        let (mut change_reply, mut last_mail_at) = (None, self.started);
        self.channels.reach(Milestone::Started);
        loop {
            self.channels.waker().begin_turn();
            let (clocks, instant) = read_clocks(self.started);
            for mail in self.channels.mail() {
                last_mail_at = instant;
                match mail {
                    Mail::Messages(messages) => self.multicaster.core().receive(messages),
                    Mail::Change(step, reports) => self.multicaster.core().change(*step, reports),
                    Mail::Lines(change) => {
                        self.multicaster.configure(change.lines);
                        change_reply = Some(change.started);
                    }
                    // What a line has not sent by the end, its receivers request after the next start.
                    Mail::Drain => self.channels.reach(Milestone::Drained),
                    Mail::Close => return Ok(()),
                    _ => unreachable!("the multicast thread has neither logs nor connections"),
                }
            }
            let mut due = self.multicaster.turn(clocks);
            if !self.channels.pass_on(self.multicaster.core()) {
                due = due.min(Millis(clocks.steady.0 + 1));
            }
            change_reply.take_if(|_| self.multicaster.is_started());
            let is_idle = due > clocks.steady && instant - last_mail_at >= self.spin;
            let timeout = match is_idle && self.channels.waker().try_sleep() {
                true => Duration::from_millis(due.0).saturating_sub(self.started.elapsed()),
                false => Duration::ZERO,
            };
            self.wait(&waker, timeout);
        }
    }

    /// Waits for mail or a request, and notes which lines have one.
    fn wait(&self, waker: &OwnedFd, timeout: Duration) {
        let listening = || {
            self.multicaster.sockets().filter_map(|it| Some((it, it.requests.as_ref()?.as_fd())))
        };
        let descriptors = listening().map(|(_, socket)| socket).chain([waker.as_fd()]);
        let mut watched =
            Vec::from_iter(descriptors.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        // An interruption only ends the wait early.
        _ = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
        for ((line, _), socket) in listening().zip(&watched) {
            line.is_readable.set(!socket.revents().is_empty());
        }
        if watched.last().is_some_and(|waker| !waker.revents().is_empty()) {
            _ = rustix::io::read(waker, &mut [0; 8]);
        }
    }
}
