//! The reactor on io_uring.
//!
//! Each descriptor has one multishot poll. Sends never wait, so the kernel is done with their
//! bytes when the call that submits them returns, and the ring owns no buffer.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use io_uring::types::Fd;
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::{BatchedSend, Readiness, WATCHED};
use crate::SocketId;

const SUBMISSIONS: u32 = 256;
const COMPLETIONS: u32 = 8192;

/// A completion's user data is a [`SocketId`]. These slots mark completions that are not polls.
const SEND_SLOT: u32 = u32::MAX - 8;
const REMOVAL_SLOT: u32 = u32::MAX - 9;

pub(crate) struct Uring {
    ring: IoUring,
    /// The watched sockets by slot, for re-arming a poll that the kernel has ended.
    watched: Vec<Option<Watch>>,
    /// The loop's own descriptors, the waker and the timer, whose slots are the highest.
    internal: Vec<Watch>,
    readiness: Vec<Readiness>,
    ended_polls: Vec<SocketId>,
}

#[derive(Clone, Copy)]
struct Watch {
    id: SocketId,
    descriptor: RawFd,
    flags: EventFlags,
}

impl Uring {
    pub(super) fn new() -> io::Result<Self> {
        let ring = IoUring::builder()
            // Completions are made when we ask for them, instead of interrupting a turn.
            .setup_single_issuer()
            .setup_defer_taskrun()
            // Whether there are any can then be seen without a system call.
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETIONS)
            .build(SUBMISSIONS)?;
        let (watched, internal, readiness, ended_polls) = Default::default();
        Ok(Self { ring, watched, internal, readiness, ended_polls })
    }

    pub(super) fn watch(&mut self, descriptor: BorrowedFd<'_>, id: SocketId) -> io::Result<()> {
        let (slot, watch) =
            (id.slot as usize, Watch { id, descriptor: descriptor.as_raw_fd(), flags: WATCHED });
        if id.slot > SEND_SLOT {
            self.internal.push(watch);
        } else {
            self.watched.resize(self.watched.len().max(slot + 1), None);
            self.watched[slot] = Some(watch);
        }
        self.arm(watch);
        Ok(())
    }

    fn arm(&mut self, Watch { id, descriptor, flags }: Watch) {
        let poll = opcode::PollAdd::new(Fd(descriptor), flags.bits()).multi(true);
        // SAFETY: A poll refers to no memory.
        unsafe { self.push(&poll.build().user_data(id.to_bits())) };
    }

    /// Ends the socket's poll, which is then armed again like any that has ended.
    pub(super) fn change(&mut self, id: SocketId, flags: EventFlags) {
        self.watched[id.slot as usize].iter_mut().for_each(|watch| watch.flags = flags);
        self.cancel(id);
    }

    pub(super) fn unwatch(&mut self, id: SocketId) {
        self.watched[id.slot as usize] = None;
        self.cancel(id);
    }

    fn cancel(&mut self, id: SocketId) {
        // The poll holds the socket open. `PollRemove` would leave one armed whose wake-up is pending.
        let removal = opcode::AsyncCancel::new(id.to_bits()).build();
        let tag = SocketId { slot: REMOVAL_SLOT, generation: 0 };
        // SAFETY: A removal refers to no memory.
        unsafe { self.push(&removal.user_data(tag.to_bits())) };
    }

    pub(super) fn poll(
        &mut self,
        may_wait: bool,
        readiness: &mut Vec<Readiness>,
    ) -> io::Result<()> {
        while let Some(id) = self.ended_polls.pop() {
            let connection = self.watched.get(id.slot as usize).into_iter().flatten();
            if let Some(&watch) = connection.chain(&self.internal).find(|it| it.id == id) {
                self.arm(watch);
            }
        }
        let may_wait = may_wait && self.readiness.is_empty();
        let queue = self.ring.submission();
        let has_work = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if may_wait || has_work {
            self.enter(may_wait.into(), EnterFlags::GETEVENTS)?;
        }
        self.reap(&mut []);
        readiness.append(&mut self.readiness);
        Ok(())
    }

    /// Offers each socket its part of `bytes`, in order, and records how much it took.
    pub(crate) fn send_all(&mut self, bytes: &[u8], sends: &mut [BatchedSend]) {
        for (index, send) in sends.iter().enumerate() {
            let bytes = &bytes[send.bytes.clone()];
            let len = bytes.len().min(i32::MAX as usize) as u32;
            let entry = opcode::Send::new(Fd(send.socket), bytes.as_ptr(), len)
                .flags(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
                .build()
                .user_data(SocketId { slot: SEND_SLOT, generation: index as u32 }.to_bits());
            // SAFETY: The loop below ends only when each of these sends has completed, and `bytes`
            // is borrowed until then.
            unsafe { self.push(&entry) };
        }
        let mut flags = EnterFlags::empty();
        let mut left = sends.len();
        while left > 0 {
            self.enter_or_abort(flags);
            left -= self.reap(sends);
            // Some are left only if the completion queue overflowed.
            flags = EnterFlags::GETEVENTS;
        }
    }

    /// # Safety
    ///
    /// Whatever memory the entry refers to must stay valid until its completion.
    unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: The caller guarantees that the entry's memory stays valid.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            self.enter_or_abort(EnterFlags::empty());
        }
    }

    /// To return or unwind would free bytes that a queued send still points to.
    fn enter_or_abort(&mut self, flags: EnterFlags) {
        if let Err(error) = self.enter(0, flags) {
            eprintln!("error: io_uring takes no more requests: {error}");
            std::process::abort();
        }
    }

    fn enter(&mut self, wanted: u32, flags: EnterFlags) -> io::Result<()> {
        let queued = self.ring.submission().len() as u32;
        // SAFETY: No argument is passed, and whoever pushed an entry keeps its memory valid.
        let entered =
            unsafe { self.ring.submitter().enter::<()>(queued, wanted, flags.bits(), None) };
        match entered.as_ref().err().and_then(Errno::from_io_error) {
            // A signal, or a kernel that is short of memory: what was not taken stays queued.
            Some(Errno::INTR | Errno::AGAIN | Errno::BUSY | Errno::NOMEM) => Ok(()),
            _ => entered.map(drop),
        }
    }

    /// Returns how many of `sends` have completed.
    fn reap(&mut self, sends: &mut [BatchedSend]) -> usize {
        let mut sent = 0;
        for completion in self.ring.completion() {
            let (id, result) = (SocketId::from_bits(completion.user_data()), completion.result());
            let result = u32::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
            match id.slot {
                SEND_SLOT => {
                    sends[id.generation as usize].result = result.map(|len| len as usize);
                    sent += 1;
                }
                REMOVAL_SLOT => {}
                _ => {
                    // An overflowing completion queue ends polls. A new one reports the present state.
                    self.ended_polls.extend((!cqueue::more(completion.flags())).then_some(id));
                    let flags = result.ok().map(EventFlags::from_bits_retain);
                    self.readiness.extend(flags.map(|flags| Readiness { id, flags }));
                }
            }
        }
        sent
    }
}
