//! Millrace's native protocol. An event's bytes are its data.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};
use millrace_client::{Data, Error, FeedNotice, FeedOptions, Incoming, Session, Template};

use super::{FeedDriver, Interest, OnAnswer, OnEvent, PublishDriver};
use crate::codec::native;
use crate::event::SubjectName;
use crate::plan::Plan;

pub(super) struct Publish {
    session: Session,
    template: Template,
    subject: Option<SubjectName>,
    /// The ids of the publishes that have no answer, in the order of their numbers.
    unanswered: VecDeque<usize>,
    /// The topic and the data of an event for which the session had no room.
    held: Option<(String, Vec<u8>)>,
    failure: Option<Error>,
}

impl Publish {
    pub(super) fn open(plan: &Plan, output: &mut Vec<u8>) -> Self {
        let (session, template) =
            (native::open(&plan.endpoint.headers, output), Template::new("/load", "load.test"));
        Self {
            session,
            template,
            subject: None,
            unanswered: VecDeque::new(),
            held: None,
            failure: None,
        }
    }

    #[inline]
    fn publish(&mut self, topic: &str, data: &[u8]) {
        let event = self.template.event(Data::bytes(data));
        let event = self.subject.as_ref().map_or(event, |subject| event.subject(subject.as_str()));
        match self.session.publish(topic, event) {
            Ok(_) => {}
            Err(Error::Full) => self.held = Some((topic.into(), data.into())),
            Err(error) => self.failure = Some(error),
        }
    }
}

impl PublishDriver for Publish {
    fn route(&self, topic: &str) -> String {
        topic.to_owned()
    }

    fn set_subject(&mut self, subject: SubjectName) {
        self.subject = Some(subject);
    }

    fn write(&mut self, topic: &str, id: usize, event: &[u8], _: &mut Vec<u8>) {
        assert!(self.held.is_none(), "a publisher without room is given no event");
        self.unanswered.push_back(id);
        self.publish(topic, event);
    }

    fn flush(&mut self, output: &mut Vec<u8>) {
        native::flush(&mut self.session, output);
    }

    fn has_room(&self) -> bool {
        self.held.is_none() && self.failure.is_none()
    }

    fn receive(&mut self, input: &mut [u8], _: &mut Vec<u8>, on: OnAnswer) -> Result<()> {
        native::receive(&mut self.session, input, |_, incoming| {
            let Incoming::Published(mut numbers, result) = incoming else { return Ok(()) };
            numbers.try_for_each(|_| {
                let id = self.unanswered.pop_front().context("the server answered no request")?;
                on(id, result.as_ref().err().map(Error::to_string))
            })
        })?;
        if let Some((topic, data)) = self.held.take() {
            self.publish(&topic, &data);
        }
        self.failure.take().map_or(Ok(()), |error| Err(error.into()))
    }

    fn is_open(&self) -> bool {
        self.session.is_connected()
    }
}

pub(super) struct Follow {
    session: Session,
    is_live: bool,
}

impl Follow {
    pub(super) fn open(headers: &str, interest: Interest, output: &mut Vec<u8>) -> Self {
        let (mut session, Interest { topic, subject, filter, .. }) =
            (native::open(headers, output), interest);
        session.feed(FeedOptions { subject, filter, ..FeedOptions::new(topic) });
        Self { session, is_live: false }
    }
}

impl FeedDriver for Follow {
    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnEvent) -> Result<()> {
        native::receive(&mut self.session, input, |_, incoming| {
            match incoming {
                Incoming::Event(_, _, message) => on(message.data().bytes),
                Incoming::Feed(_, FeedNotice::Live(_)) => self.is_live = true,
                Incoming::Feed(_, notice) => bail!("the server broke off a feed: {notice:?}"),
                _ => {}
            }
            Ok(())
        })?;
        native::flush(&mut self.session, output);
        Ok(())
    }

    fn is_open(&self) -> bool {
        self.is_live
    }
}
