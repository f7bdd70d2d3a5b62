//! The connections of one thread, and the poll that drives them.
//!
//! Publishers have the first tokens, consumers the next, and followers the rest.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mio::{Events, Poll, Token};

use crate::barrier::{Barrier, WAKE_UP};
use crate::client::{self, Client, FeedPosition, Follower, Publisher};
use crate::clock::Clock;
use crate::connection::{Connection, Readiness};
use crate::plan::Plan;
use crate::recorder::Recorder;

/// How many connections are opened before waiting for their handshakes. Any accept queue holds this
/// many.
const CONNECT_BATCH: usize = 128;
const READ_BYTES: usize = 256 * 1024;
const READY_SOCKETS_MAX: usize = 1024;
/// A publisher with this much unsent output is given no more events.
const UNSENT_BYTES_MAX: usize = 256 * 1024;
/// With shared memory, a thread looks at its rings for this long before it sleeps. While it does not
/// sleep, it polls its sockets this often.
const RING_SPIN: Duration = Duration::from_micros(200);
const SOCKET_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct ConnectionSet<'a> {
    pub recorder: Recorder,
    /// The time spent in non-blocking polls that found no work.
    pub spin_time: Duration,
    served_at: Duration,
    plan: &'a Plan,
    barrier: &'a Barrier,
    clock: Clock,
    poll: Poll,
    events: Events,
    polled_at: Duration,
    /// The connections to serve, by their tokens.
    ready: Vec<(usize, Readiness)>,
    /// Shared by all connections, so that it stays in the CPU cache.
    buffer: Box<[u8]>,
    /// The numbers that this thread's publishers and consumers have in the plan.
    own_publishers: Range<u64>,
    own_consumers: Range<u64>,
    publishers: Vec<Connection<Publisher>>,
    consumers: Vec<Connection<dyn Client>>,
    followers: Vec<Connection<Follower>>,
    /// The publishers that have had room since their last event, each of them once.
    free_publishers: VecDeque<usize>,
    unflushed: Vec<usize>,
}

impl Connection<Publisher> {
    fn has_room(&self) -> bool {
        self.client.may_publish() && self.output.len() < UNSENT_BYTES_MAX
    }

    /// Returns whether it has to be added to the free publishers. A flush can take a publisher's room and
    /// give it back while it is among them, and a second entry would bring it an event when it has none.
    fn becomes_free(&mut self) -> bool {
        self.has_room() && !std::mem::replace(&mut self.is_free, true)
    }
}

fn count(numbers: &Range<u64>) -> usize {
    (numbers.end - numbers.start) as usize
}

impl<'a> ConnectionSet<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        barrier: &'a Barrier,
        thread: usize,
        poll: Poll,
        clock: Clock,
        recorder: Recorder,
    ) -> Self {
        Self {
            recorder,
            spin_time: Duration::ZERO,
            served_at: clock.now(),
            plan,
            barrier,
            clock,
            poll,
            events: Events::with_capacity(READY_SOCKETS_MAX),
            polled_at: Duration::ZERO,
            ready: Vec::new(),
            buffer: vec![0; READ_BYTES].into(),
            own_publishers: plan.publishers_of(thread),
            own_consumers: plan.consumers_of(thread),
            publishers: Vec::new(),
            consumers: Vec::new(),
            followers: Vec::new(),
            free_publishers: VecDeque::new(),
            unflushed: Vec::new(),
        }
    }

    pub(crate) fn connect_consumers(&mut self) -> Result<()> {
        let (plan, first) = (self.plan, self.own_consumers.start as usize);
        self.connect_in_batches(count(&self.own_consumers), |connections, index| {
            let token = Token(count(&connections.own_publishers) + index);
            let client = |output: &mut _| client::consumer(plan, first + index, output);
            let connection = Connection::open(&plan.feeds, plan.timeout, client)?;
            connections.consumers.push(connection.register(connections.poll.registry(), token)?);
            Ok(())
        })
    }

    pub(crate) fn connect_publishers(&mut self) -> Result<()> {
        let (plan, first) = (self.plan, self.own_publishers.start as u32);
        self.connect_in_batches(count(&self.own_publishers), |connections, index| {
            let client =
                |output: &mut _| Box::new(Publisher::new(plan, first + index as u32, output));
            let connection = Connection::open(&plan.endpoint, plan.timeout, client)?;
            connections
                .publishers
                .push(connection.register(connections.poll.registry(), Token(index))?);
            connections.free_publishers.push_back(index);
            Ok(())
        })
    }

    pub(crate) fn connect_followers(&mut self, count: u32, position: &FeedPosition) -> Result<()> {
        self.connect_in_batches(count as usize, |connections, _| {
            connections.add_follower(position.clone())
        })
    }

    /// Sends the handshake, and does not wait for its answer.
    pub(crate) fn add_follower(&mut self, position: FeedPosition) -> Result<()> {
        let mut follower = Connection::follow(self.plan, position)?;
        follower.flush()?;
        self.resume_follower(follower)
    }

    pub(crate) fn followers(&self) -> impl Iterator<Item = &Follower> {
        self.followers.iter().map(|follower| &*follower.client)
    }

    /// Closes the followers' connections, and returns how far each had got.
    pub(crate) fn drop_followers(&mut self) -> Vec<FeedPosition> {
        self.followers.drain(..).map(|follower| follower.client.position.clone()).collect()
    }

    /// Stops reading from the followers' connections, which stay open for as long as the caller
    /// keeps them.
    pub(crate) fn stall_followers(&mut self) -> Result<Vec<Connection<Follower>>> {
        self.followers.drain(..).map(|follower| follower.deregister(self.poll.registry())).collect()
    }

    pub(crate) fn resume_follower(&mut self, follower: Connection<Follower>) -> Result<()> {
        let token = Token(self.first_follower_token() + self.followers.len());
        self.followers.push(follower.register(self.poll.registry(), token)?);
        Ok(())
    }

    fn first_follower_token(&self) -> usize {
        count(&self.own_publishers) + count(&self.own_consumers)
    }

    fn connect_in_batches(
        &mut self,
        count: usize,
        connect: impl Fn(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        for first in (0..count).step_by(CONNECT_BATCH) {
            (first..count.min(first + CONNECT_BATCH)).try_for_each(|index| connect(self, index))?;
            self.await_confirmations("a handshake")?;
        }
        Ok(())
    }

    /// Removes what the run would otherwise leave on the server.
    pub(crate) fn leave(&mut self) -> Result<()> {
        for consumer in &mut self.consumers {
            consumer.client.leave(&mut consumer.output);
            consumer.flush()?;
        }
        self.await_confirmations("an unsubscribe")
    }

    fn await_confirmations(&mut self, request: &str) -> Result<()> {
        let (start, timeout) = (self.clock.now(), self.plan.timeout);
        // Search from the newest, since those are the ones that are waiting.
        while self.consumers.iter().rev().any(|each| each.client.is_waiting())
            || self.followers.iter().rev().any(|each| each.client.is_waiting())
            || self.publishers.iter().rev().any(|each| each.client.is_waiting())
        {
            let Some(remaining) = timeout.checked_sub(self.clock.now() - start) else {
                bail!("the server did not answer {request} within {timeout:?}");
            };
            self.serve(remaining)?;
        }
        Ok(())
    }

    pub(crate) fn can_publish(&self) -> bool {
        !self.free_publishers.is_empty()
    }

    /// Queues an event on the publisher that has been free longest. The next `serve` sends it.
    pub(crate) fn publish(&mut self, due: Duration, now: Duration) {
        let index = self.free_publishers.pop_front().expect("the caller has checked `can_publish`");
        let publisher = &mut self.publishers[index];
        if !std::mem::replace(&mut publisher.is_unflushed, true) {
            self.unflushed.push(index);
        }
        publisher.client.publish(&mut publisher.output, &mut self.recorder, due, now);
        publisher.is_free = false;
        self.free_publishers.extend(publisher.becomes_free().then_some(index));
    }

    /// Sends what is queued, then serves the sockets that are ready. If none is, waits for up to
    /// `wait`.
    pub(crate) fn serve(&mut self, mut wait: Duration) -> Result<()> {
        let had_output = !self.unflushed.is_empty();
        for index in self.unflushed.drain(..) {
            let publisher = &mut self.publishers[index];
            publisher.flush().with_context(|| format!("publisher {index}"))?;
            if publisher.becomes_free() {
                self.free_publishers.push_back(index);
                wait = Duration::ZERO;
            }
        }
        self.ready.clear();
        let is_local = self.plan.endpoint.is_local() || self.plan.feeds.is_local();
        if is_local && self.await_rings(wait) {
            wait = Duration::ZERO;
        }
        if !is_local || !wait.is_zero() || self.served_at >= self.polled_at + SOCKET_POLL_INTERVAL {
            self.poll_sockets(wait)?;
        }
        self.serve_ready()?;
        while let Some(thread) = self.recorder.to_wake.pop_first() {
            self.barrier.wake(thread);
        }
        let before = std::mem::replace(&mut self.served_at, self.clock.now());
        if wait.is_zero() && !had_output && self.ready.is_empty() {
            self.spin_time += self.served_at - before;
        }
        Ok(())
    }

    /// Spins for a part of `wait`, and returns whether any rings are ready. If not, and `wait` is not
    /// zero, their sockets will say when they are.
    fn await_rings(&mut self, wait: Duration) -> bool {
        if self.find_ready_rings(false) || wait.is_zero() {
            return !self.ready.is_empty();
        }
        let (began, mut spun) = (self.clock.now(), Duration::ZERO);
        while spun < wait.min(RING_SPIN) && !self.find_ready_rings(false) {
            spun = self.clock.now() - began;
        }
        self.spin_time += spun;
        !self.ready.is_empty() || self.find_ready_rings(true)
    }

    fn find_ready_rings(&mut self, will_sleep: bool) -> bool {
        let publishers = self.publishers.iter_mut().map(|it| it.has_ready_rings(will_sleep));
        let consumers = self.consumers.iter_mut().map(|it| it.has_ready_rings(will_sleep));
        let first_consumer = count(&self.own_publishers);
        let ready =
            (0..).zip(publishers).chain((first_consumer..).zip(consumers)).filter(|it| it.1);
        let readiness = Readiness { is_readable: true, is_read_closed: false };
        // The readers go first, since their events are timed.
        self.ready.extend(ready.map(|(token, _)| (token, readiness)));
        self.ready.reverse();
        !self.ready.is_empty()
    }

    fn poll_sockets(&mut self, wait: Duration) -> Result<()> {
        self.polled_at = self.served_at;
        match self.poll.poll(&mut self.events, Some(wait)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            polled => polled.context("cannot poll")?,
        }
        self.ready.extend(self.events.iter().filter(|it| it.token() != WAKE_UP).map(|it| {
            let (is_readable, is_read_closed) = (it.is_readable(), it.is_read_closed());
            (it.token().0, Readiness { is_readable, is_read_closed })
        }));
        Ok(())
    }

    fn serve_ready(&mut self) -> Result<()> {
        for &(token, readiness) in &self.ready {
            if let Some(index) = token.checked_sub(self.first_follower_token()) {
                self.followers[index]
                    .serve(readiness, &mut self.buffer, &mut self.recorder, self.clock)
                    .with_context(|| format!("follower {index}"))?;
            } else if let Some(index) = token.checked_sub(count(&self.own_publishers)) {
                self.consumers[index]
                    .serve(readiness, &mut self.buffer, &mut self.recorder, self.clock)
                    .with_context(|| format!("reader {index}"))?;
            } else {
                let publisher = &mut self.publishers[token];
                publisher
                    .serve(readiness, &mut self.buffer, &mut self.recorder, self.clock)
                    .with_context(|| format!("publisher {token}"))?;
                self.free_publishers.extend((publisher.becomes_free()).then_some(token));
            }
        }
        Ok(())
    }
}
