//! The connections of one thread, and the poll that serves them.
//!
//! Publishers take the first tokens, consumers those after, and followers the rest.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::iter::repeat_n;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mio::{Events, Poll, Token};

use crate::client::{self, Client, Follower, Place, Publisher};
use crate::clock::Clock;
use crate::connection::Connection;
use crate::plan::Plan;
use crate::tally::Tally;

/// Connections opened before waiting for their handshakes: few enough for any accept queue.
const WAVE: usize = 128;
const READ_BYTES: usize = 256 * 1024;
const READY_SOCKETS_MAX: usize = 1024;

pub(crate) struct Fleet<'a> {
    pub tally: Tally,
    plan: &'a Plan,
    clock: Clock,
    poll: Poll,
    ready: Events,
    /// Shared by all connections, so that it stays in the cache.
    buffer: Box<[u8]>,
    publishers: Vec<Connection<Publisher>>,
    consumers: Vec<Connection<dyn Client>>,
    followers: Vec<Connection<Follower>>,
    /// A publisher's index, once for each further event that it may send.
    vacancies: VecDeque<usize>,
    unflushed: Vec<usize>,
}

impl<'a> Fleet<'a> {
    pub(crate) fn new(plan: &'a Plan, clock: Clock, tally: Tally) -> Result<Self> {
        Ok(Self {
            tally,
            plan,
            clock,
            poll: Poll::new().context("cannot create a poll")?,
            ready: Events::with_capacity(READY_SOCKETS_MAX),
            buffer: vec![0; READ_BYTES].into(),
            publishers: Vec::new(),
            consumers: Vec::new(),
            followers: Vec::new(),
            vacancies: VecDeque::new(),
            unflushed: Vec::new(),
        })
    }

    pub(crate) fn connect_consumers(&mut self) -> Result<()> {
        let plan = self.plan;
        self.connect_in_waves(plan.workload.consumers() as usize, |fleet, index| {
            let token = Token(plan.workload.publishers as usize + index);
            let client = |output: &mut _| client::consumer(plan, index, output);
            fleet
                .consumers
                .push(Connection::open(plan, client)?.register(fleet.poll.registry(), token)?);
            Ok(())
        })
    }

    pub(crate) fn connect_publishers(&mut self) -> Result<()> {
        let plan = self.plan;
        self.connect_in_waves(plan.workload.publishers as usize, |fleet, index| {
            let client = |output: &mut _| Box::new(Publisher::new(plan, index as u32, output));
            let connection = Connection::open(plan, client)?;
            fleet.publishers.push(connection.register(fleet.poll.registry(), Token(index))?);
            Ok(())
        })?;
        let rounds = 0..plan.workload.pipeline_depth();
        self.vacancies = rounds.flat_map(|_| 0..self.publishers.len()).collect();
        Ok(())
    }

    pub(crate) fn connect_followers(&mut self, count: u32, place: &Place) -> Result<()> {
        self.connect_in_waves(count as usize, |fleet, _| fleet.add_follower(place.clone()))
    }

    /// Sends the handshake, and does not wait for its answer.
    pub(crate) fn add_follower(&mut self, place: Place) -> Result<()> {
        let mut follower = Connection::follow(self.plan, place)?;
        follower.flush()?;
        self.wake_follower(follower)
    }

    pub(crate) fn followers(&self) -> impl Iterator<Item = &Follower> {
        self.followers.iter().map(|follower| &*follower.client)
    }

    /// Cuts their connections, and returns how far each had got.
    pub(crate) fn drop_followers(&mut self) -> Vec<Place> {
        self.followers.drain(..).map(|follower| follower.client.place.clone()).collect()
    }

    /// Stops reading from their connections, which stay open for as long as the caller keeps them.
    pub(crate) fn stall_followers(&mut self) -> Result<Vec<Connection<Follower>>> {
        self.followers.drain(..).map(|follower| follower.deregister(self.poll.registry())).collect()
    }

    pub(crate) fn wake_follower(&mut self, follower: Connection<Follower>) -> Result<()> {
        let token = Token(self.first_follower_token() + self.followers.len());
        self.followers.push(follower.register(self.poll.registry(), token)?);
        Ok(())
    }

    fn first_follower_token(&self) -> usize {
        self.plan.workload.publishers as usize + self.plan.workload.consumers() as usize
    }

    fn connect_in_waves(
        &mut self,
        count: usize,
        connect: impl Fn(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        for first in (0..count).step_by(WAVE) {
            (first..count.min(first + WAVE)).try_for_each(|index| connect(self, index))?;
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
        // Newest first, since that is where the waiting ones are.
        while self.consumers.iter().rev().any(|each| each.client.is_waiting())
            || self.followers.iter().rev().any(|each| each.client.is_waiting())
            || self.publishers.iter().rev().any(|each| each.client.is_waiting())
        {
            let Some(patience) = timeout.checked_sub(self.clock.now() - start) else {
                bail!("the server did not answer {request} within {timeout:?}");
            };
            self.serve(patience)?;
        }
        Ok(())
    }

    pub(crate) fn can_publish(&self) -> bool {
        !self.vacancies.is_empty()
    }

    /// Queues an event on the publisher that has been free longest. The next `serve` sends it.
    pub(crate) fn publish(&mut self, due: Duration, now: Duration) {
        let index = self.vacancies.pop_front().expect("the caller has checked `can_publish`");
        let publisher = &mut self.publishers[index];
        // Output that is already there is either listed or waiting for room in the socket.
        if publisher.output.is_empty() {
            self.unflushed.push(index);
        }
        publisher.client.publish(&mut publisher.output, &mut self.tally, due, now);
    }

    /// Sends what is queued, then serves the sockets that are ready, waiting a while if none is.
    pub(crate) fn serve(&mut self, wait: Duration) -> Result<()> {
        for index in self.unflushed.drain(..) {
            self.publishers[index].flush().with_context(|| format!("publisher {index}"))?;
        }
        match self.poll.poll(&mut self.ready, Some(wait)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            polled => polled.context("cannot poll")?,
        }
        for readiness in &self.ready {
            let Token(token) = readiness.token();
            if let Some(index) = token.checked_sub(self.first_follower_token()) {
                self.followers[index]
                    .serve(readiness, &mut self.buffer, &mut self.tally, self.clock)
                    .with_context(|| format!("follower {index}"))?;
            } else if let Some(index) = token.checked_sub(self.plan.workload.publishers as usize) {
                self.consumers[index]
                    .serve(readiness, &mut self.buffer, &mut self.tally, self.clock)
                    .with_context(|| format!("reader {index}"))?;
            } else {
                let publisher = &mut self.publishers[token];
                let unanswered = publisher.client.unanswered();
                publisher
                    .serve(readiness, &mut self.buffer, &mut self.tally, self.clock)
                    .with_context(|| format!("publisher {token}"))?;
                self.vacancies.extend(repeat_n(token, unanswered - publisher.client.unanswered()));
            }
        }
        Ok(())
    }
}
