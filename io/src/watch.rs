//! Waits for sockets without a task for each.
//!
//! A [`Watch`] holds one of monoio's readiness futures and polls it with a waker that only notes a
//! token. The event loop is thus the single task, nothing runs between a completion and the turn
//! that handles it, and a watch that is renewed goes to the kernel with the loop's next wait.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Waker, ready};
use std::{mem, ptr};

thread_local! {
    static WOKEN: RefCell<Woken> = const { RefCell::new(Woken { tokens: Vec::new(), event_loop: None }) };
}

struct Woken {
    tokens: Vec<usize>,
    event_loop: Option<Waker>,
}

/// Swaps the tokens woken since the last call into `tokens`, which must be empty.
pub(crate) fn take_woken(tokens: &mut Vec<usize>) {
    WOKEN.with_borrow_mut(|woken| mem::swap(&mut woken.tokens, tokens));
}

pub(crate) fn poll_any_woken(context: &Context<'_>) -> Poll<()> {
    WOKEN.with_borrow_mut(|woken| {
        if !woken.tokens.is_empty() {
            return Poll::Ready(());
        }
        woken.event_loop = Some(context.waker().clone());
        Poll::Pending
    })
}

fn wake(token: usize) {
    let event_loop = WOKEN.with_borrow_mut(|woken| {
        woken.tokens.push(token);
        woken.event_loop.take()
    });
    if let Some(waker) = event_loop {
        waker.wake();
    }
}

fn waker(token: usize) -> Waker {
    static VTABLE: RawWakerVTable = RawWakerVTable::new(
        |token| RawWaker::new(token, &VTABLE),
        |token| wake(token.addr()),
        |token| wake(token.addr()),
        |_| {},
    );
    // SAFETY: The data is a number that is never dereferenced and owns nothing, and the functions
    // touch only their own thread's queue, so they are sound from any thread.
    unsafe { Waker::new(ptr::without_provenance(token), &VTABLE) }
}

type PollReady = dyn FnMut(&mut Context<'_>) -> Poll<()>;

/// A wait for one socket in one direction, which can be renewed without allocating.
pub(crate) struct Watch {
    poll_ready: Box<PollReady>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Waiting,
    /// It was ready as soon as it was armed.
    Ready,
}

impl Watch {
    pub(crate) fn new<F: Future + 'static>(wait: impl Fn() -> F + 'static) -> Self {
        let mut future = Box::pin(wait());
        let poll_ready = move |context: &mut Context<'_>| {
            // An error counts as ready: the read or write that follows will meet it.
            ready!(future.as_mut().poll(context));
            future.set(wait());
            Poll::Ready(())
        };
        Self { poll_ready: Box::new(poll_ready), state: State::Idle }
    }

    /// Has `token` woken, once, when the socket is ready.
    pub(crate) fn arm(&mut self, token: usize) {
        if self.state == State::Idle {
            self.state = State::Waiting;
            if self.poll(token) {
                self.state = State::Ready;
                wake(token);
            }
        }
    }

    /// Whether a woken token really means that the socket is ready. If so, the watch is spent.
    pub(crate) fn fired(&mut self, token: usize) -> bool {
        let fired =
            self.state == State::Ready || (self.state == State::Waiting && self.poll(token));
        if fired {
            self.state = State::Idle;
        }
        fired
    }

    fn poll(&mut self, token: usize) -> bool {
        (self.poll_ready)(&mut Context::from_waker(&waker(token))).is_ready()
    }
}
