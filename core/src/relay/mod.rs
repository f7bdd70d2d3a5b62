//! The shard through which an instance's edges and stores reach the cluster, and are reached by it.

mod guest;
mod host;
mod wire;

use std::sync::Arc;

use slab::Slab;

use self::guest::Guest;
use self::host::{Host, tell};
use self::wire::Told;
pub use self::wire::{PeerRequest, PeerResponse};
use crate::cluster::{ControlRequest, GroupQuery, GroupReport, InstanceId, Instruction};
use crate::message::{Addressed, Call, Command, Context, Notice, ReturnTo, Subscriber, Write};
use crate::{Answer, ApiError, BackendRequest, Broker, LogId, Message, Placement, RequestId};

/// The caller's name for a link to another instance. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u64);

/// Whoever waits for the answer to a petition.
#[derive(Debug)]
pub struct ControlRequester(ReturnTo);

/// What the relay is handed.
#[derive(Debug)]
pub enum Input {
    /// This instance has become a guest of that one.
    GuestOf(LinkId, InstanceId),
    /// It has become the host of another.
    HostTo(LinkId),
    /// A link of either kind has broken.
    Down(LinkId),
    /// From a guest.
    PeerRequest(LinkId, PeerRequest),
    /// From a host.
    PeerResponse(LinkId, PeerResponse),
    /// It ends in [`Output::Done`] with this number.
    Instruction(u64, Instruction),
    /// Ends a petition.
    Answer(ControlRequester, Result<Answer, ApiError>),
}

/// What the relay hands back.
#[derive(Debug)]
pub enum Output {
    /// For a host.
    PeerRequest(LinkId, PeerRequest),
    /// For a guest.
    PeerResponse(LinkId, PeerResponse),
    /// Every store that an instruction was for has answered. This has the first refusal, if any.
    Done(u64, Result<GroupReport, ApiError>),
    /// It needs exactly one [`Input::Answer`].
    ControlRequest(ControlRequester, ControlRequest),
}

/// The caller hands in messages and inputs, and then takes out messages and outputs.
pub struct Relay {
    broker: Arc<Broker>,
    guest: Guest,
    host: Host,
    post: Post,
}

/// The ways out of the relay.
struct Post {
    cx: Context,
    outputs: Vec<Output>,
    /// By ticket.
    awaited: Slab<Purpose>,
}

/// What an answer from this instance is for.
enum Purpose {
    Count(LinkId, u64),
    Instruction { serial: u64, answers_left: usize, found: Box<Result<GroupReport, ApiError>> },
}

impl Post {
    fn expect(&mut self, purpose: Purpose) -> ReturnTo {
        ReturnTo::ClientRouter(self.cx.shard, RequestId(self.awaited.insert(purpose)))
    }

    fn scatter(&mut self, serial: u64, logs: Vec<LogId>, command: impl Fn(ReturnTo) -> Command) {
        let found = Box::new(Ok(GroupReport::default()));
        let to = self.expect(Purpose::Instruction { serial, answers_left: logs.len(), found });
        logs.into_iter().for_each(|log| self.cx.command(log, command(to)));
    }

    fn on_answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        if let Purpose::Instruction { answers_left, found, .. } = &mut self.awaited[request_id.0] {
            *answers_left -= 1;
            match (&mut **found, answer) {
                (Ok(found), Ok(answer)) => found.add(answer),
                (Ok(_), Err(refusal)) => **found = Err(refusal),
                (Err(_), _) => {}
            }
            if *answers_left == 0
                && let Purpose::Instruction { serial, found, .. } =
                    self.awaited.remove(request_id.0)
            {
                self.outputs.push(Output::Done(serial, *found));
            }
        } else if let Purpose::Count(link, serial) = self.awaited.remove(request_id.0) {
            let count =
                answer.map(|answer| if let Answer::Count(count) = answer { count } else { 0 });
            tell(link, Told::Counted(serial, count), self);
        }
    }
}

impl GroupReport {
    fn add(&mut self, answer: Answer) {
        match answer {
            Answer::Count(count) => self.count += count,
            Answer::Subscribed(id) => self.subscription = Some(id),
            Answer::GroupReport(more) => {
                let Self { group_config, group_positions, amended, reports_left, lags, .. } = *more;
                self.group_config = self.group_config.take().or(group_config);
                self.reports_left = self.reports_left.max(reports_left);
                self.group_positions.extend(group_positions);
                self.amended.extend(amended);
                self.lags.extend(lags);
            }
            _ => {}
        }
    }
}

impl Relay {
    /// Subscription ids are only as unguessable as `seed`.
    pub fn new(placement: Arc<Placement>, broker: Arc<Broker>, seed: [u8; 32]) -> Self {
        let shard = placement.relay().expect("the placement is one of a cluster");
        let cx = Context::new(shard, placement, Arc::default(), seed);
        let post = Post { cx, outputs: Vec::new(), awaited: Slab::new() };
        Self { guest: Guest::default(), host: Host::new(Arc::clone(&broker)), broker, post }
    }

    /// Takes in messages from another shard.
    pub fn receive(&mut self, messages: Vec<Message>) {
        let Self { guest, host, post, .. } = self;
        for Message(message) in messages {
            match message {
                Addressed::Store(alias, command) => guest.command(alias, command, post),
                Addressed::ReplyRouter(Call::Reply(reply)) => guest.search(reply, post),
                Addressed::ClientRouter(Notice::Answer(request_id, answer)) => {
                    post.on_answer(request_id, answer)
                }
                Addressed::ClientRouter(notice) => host.on_notice(notice, post),
                Addressed::Cluster(control_request, to) => post
                    .outputs
                    .push(Output::ControlRequest(ControlRequester(to), *control_request)),
                other => unreachable!("the relay was sent {other:?}"),
            }
        }
    }

    /// Takes in what the cluster has for it.
    pub fn handle(&mut self, input: Input) {
        let Self { guest, host, post, .. } = self;
        match input {
            Input::GuestOf(link, instance_id) => guest.link_up(link, instance_id),
            Input::HostTo(link) => host.link_up(link, post),
            Input::Down(link) => {
                guest.link_down(link, post);
                host.link_down(link, post);
            }
            Input::PeerRequest(link, PeerRequest(asked)) => host.hear(link, asked, post),
            Input::PeerResponse(link, PeerResponse(told)) => guest.hear(link, told, post),
            Input::Answer(ControlRequester(to), answer) => post.cx.answer(to, answer),
            Input::Instruction(serial, instruction) => {
                if let Err(refusal) = self.instruct(serial, instruction) {
                    self.post.outputs.push(Output::Done(serial, Err(refusal)));
                }
            }
        }
    }

    fn instruct(&mut self, serial: u64, instruction: Instruction) -> Result<(), ApiError> {
        let post = &mut self.post;
        let placement = Arc::clone(&post.cx.placement);
        match instruction {
            Instruction::Subscribe(wanted, identity) => {
                let caller = identity.into_caller(&self.broker.tenants);
                let view = caller.view(&wanted.topics, None)?;
                let subscriber = Subscriber { id: post.cx.random_uuid(), caller, view };
                let write = || Write::Subscribe(wanted.clone(), subscriber.clone());
                post.scatter(serial, placement.logs_of(&wanted.topics), |to| {
                    Command::Write(write(), to)
                });
            }
            Instruction::Unsubscribe(client, topics, identity) => {
                let caller = identity.into_caller(&self.broker.tenants);
                let write = || Write::Unsubscribe {
                    client: client.clone(),
                    topics: Some(topics.clone()),
                    caller: caller.clone(),
                };
                post.scatter(serial, placement.logs_of(&topics), |to| Command::Write(write(), to));
            }
            Instruction::TakeOwnership(adoption) => {
                let logs = placement.logs_of(&adoption.group_config.topics);
                post.scatter(serial, logs, |to| {
                    Command::Write(Write::TakeOwnership(Arc::clone(&adoption)), to)
                });
            }
            Instruction::GroupQuery(group_query) => {
                let logs = match &group_query {
                    GroupQuery::Describe(key) => placement.logs_of(&key.topics)[..1].to_vec(),
                    GroupQuery::Release(key) => placement.logs_of(&key.topics),
                    GroupQuery::Report | GroupQuery::Lags => placement.logs().collect(),
                };
                post.scatter(serial, logs, |to| {
                    Command::GroupQuery(Box::new(group_query.clone()), to)
                });
            }
            Instruction::Limit(topic, limit) => {
                let write = || Write::Limit(topic.clone(), limit);
                post.scatter(serial, vec![placement.log_of(&topic)], |to| {
                    Command::Write(write(), to)
                });
            }
            Instruction::Publish(topic, event) => {
                let write = || Write::Publish { topic: topic.clone(), events: vec![event.clone()] };
                post.scatter(serial, vec![placement.log_of(&topic)], |to| {
                    Command::Write(write(), to)
                });
            }
            Instruction::Follow(topics) => {
                post.cx.backend_request(BackendRequest::Follow(topics));
                post.outputs.push(Output::Done(serial, Ok(GroupReport::default())));
            }
        }
        Ok(())
    }

    /// The messages for each other shard, by its number.
    pub fn outboxes(&mut self) -> &mut [Vec<Message>] {
        &mut self.post.cx.outboxes
    }

    /// What it has for the cluster, in order.
    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.post.outputs)
    }
}
