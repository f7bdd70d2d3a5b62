//! The shard that connects an instance's client routers and stores to the rest of the cluster.
//!
//! Each link between two instances has a *client side*, whose clients consume, and a *server side*,
//! whose stores own their groups.

mod client_side;
mod demand;
mod server_side;
mod wire;

use std::sync::Arc;

use slab::Slab;

use self::client_side::ClientSide;
use self::server_side::ServerSide;
use self::wire::LinkResponse;
pub use self::wire::{PeerRequest, PeerResponse};
use crate::cluster::{ControlRequest, GroupQuery, GroupReport, InstanceId, Instruction};
use crate::message::{
    Command, Context, DemandNotice, Notice, ReplyCommand, ReturnTo, Routed, Subscriber, Write,
};
use crate::{
    Answer, ApiError, BackendRequest, Broker, Caller, LogId, Message, Placement, RequestId,
};

/// Identifies a link to another instance. The relay's driver chooses the id, and must never reuse
/// it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u64);

/// The return address of a control request.
#[derive(Debug)]
pub struct ControlRequester(ReturnTo);

/// What the cluster passes to the relay.
#[derive(Debug)]
pub enum Input {
    /// This instance has connected to that one, and is the client side of the link.
    Connected(LinkId, InstanceId),
    /// This instance has accepted a link, and is its server side.
    Accepted(LinkId),
    /// A link of either kind has broken.
    Down(LinkId),
    /// A request from the client side of a link.
    PeerRequest(LinkId, PeerRequest),
    /// A response from the server side of a link.
    PeerResponse(LinkId, PeerResponse),
    /// A task for the stores, which ends in an [`Output::Done`] with this serial number.
    Instruction(u64, Instruction),
    /// The answer to a control request.
    Answer(ControlRequester, Result<Answer, ApiError>),
}

/// What the relay passes to the cluster.
#[derive(Debug)]
pub enum Output {
    /// A request to send to the server side of a link.
    PeerRequest(LinkId, PeerRequest),
    /// A response to send to the client side of a link.
    PeerResponse(LinkId, PeerResponse),
    /// Every store that an instruction went to has answered. If any failed, this has the first
    /// error.
    Done(u64, Result<GroupReport, ApiError>),
    /// A control request, which needs exactly one [`Input::Answer`].
    ControlRequest(ControlRequester, ControlRequest),
}

/// The relay's state machine. Its driver passes in messages and inputs, and then takes out messages
/// and outputs.
pub struct Relay {
    broker: Arc<Broker>,
    client_side: ClientSide,
    server_side: ServerSide,
    outbox: Outbox,
}

/// The relay's outgoing queues, to other shards and to the cluster.
struct Outbox {
    cx: Context,
    outputs: Vec<Output>,
    /// The requests that local shards have yet to answer, by request id.
    waiters: Slab<Waiter>,
}

/// Who waits for an answer from a local shard.
enum Waiter {
    Count(LinkId, u64),
    Instruction { serial: u64, answers_left: usize, report: Box<Result<GroupReport, ApiError>> },
}

impl Outbox {
    fn add_waiter(&mut self, waiter: Waiter) -> ReturnTo {
        ReturnTo::ClientRouter(self.cx.shard, RequestId(self.waiters.insert(waiter)))
    }

    fn respond(&mut self, link: LinkId, response: LinkResponse) {
        self.outputs.push(Output::PeerResponse(link, PeerResponse(response)));
    }

    /// Sends each log the same write, for the instruction with this serial number.
    fn write(&mut self, serial: u64, logs: Vec<LogId>, write: impl Fn() -> Write) {
        self.scatter(serial, logs, |to| Command::Write(write(), to));
    }

    fn scatter(&mut self, serial: u64, logs: Vec<LogId>, command: impl Fn(ReturnTo) -> Command) {
        let report = Box::new(Ok(GroupReport::default()));
        let to = self.add_waiter(Waiter::Instruction { serial, answers_left: logs.len(), report });
        logs.into_iter().for_each(|log| self.cx.command(log, command(to)));
    }

    fn on_answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        if let Waiter::Instruction { answers_left, report, .. } = &mut self.waiters[request_id.0] {
            *answers_left -= 1;
            match (&mut **report, answer) {
                (Ok(report), Ok(answer)) => report.add(answer),
                (Ok(_), Err(error)) => **report = Err(error),
                (Err(_), _) => {}
            }
            if *answers_left == 0
                && let Waiter::Instruction { serial, report, .. } =
                    self.waiters.remove(request_id.0)
            {
                self.outputs.push(Output::Done(serial, *report));
            }
        } else if let Waiter::Count(link, serial) = self.waiters.remove(request_id.0) {
            let count =
                answer.map(|answer| if let Answer::Count(count) = answer { count } else { 0 });
            self.respond(link, LinkResponse::Counted(serial, count));
        }
    }
}

impl GroupReport {
    fn add(&mut self, answer: Answer) {
        match answer {
            Answer::Count(count) => self.count += count,
            Answer::Subscribed(id) => self.subscription = Some(id),
            Answer::GroupReport(more) => {
                self.group_config = self.group_config.take().or(more.group_config);
                self.reports_left = self.reports_left.max(more.reports_left);
                self.group_positions.extend(more.group_positions);
                self.changed_configs.extend(more.changed_configs);
                self.lags.extend(more.lags);
            }
            _ => {}
        }
    }
}

impl Relay {
    /// Creates the relay. Subscription ids are only as unguessable as `seed`.
    pub fn new(placement: Arc<Placement>, broker: Arc<Broker>, seed: [u8; 32]) -> Self {
        let shard = placement.relay().expect("the placement is one of a cluster");
        let cx = Context::new(shard, placement, Arc::default(), seed);
        let outbox = Outbox { cx, outputs: Vec::new(), waiters: Slab::new() };
        Self {
            client_side: ClientSide::default(),
            server_side: ServerSide::new(Arc::clone(&broker)),
            broker,
            outbox,
        }
    }

    /// Handles messages from another shard.
    pub fn receive(&mut self, messages: Vec<Message>) {
        let Self { client_side, server_side, outbox, .. } = self;
        for Message(message) in messages {
            match message {
                Routed::Store(alias, command) => client_side.command(alias, command, outbox),
                Routed::ReplyRouter(ReplyCommand::Reply(reply)) => {
                    client_side.offer_reply(reply, outbox)
                }
                Routed::ClientRouter(Notice::Answer(request_id, answer)) => {
                    outbox.on_answer(request_id, answer)
                }
                Routed::ClientRouter(Notice::Demand(notice)) => match *notice {
                    DemandNotice::Start(address) => client_side.demand.start(address, outbox),
                    DemandNotice::Stop(address) => client_side.demand.stop(&address, outbox),
                    report => server_side.demand.on_reader(report, outbox),
                },
                Routed::ClientRouter(notice) => server_side.on_notice(notice, outbox),
                Routed::Cluster(control_request, to) => outbox
                    .outputs
                    .push(Output::ControlRequest(ControlRequester(to), *control_request)),
                other => unreachable!("the relay was sent {other:?}"),
            }
        }
    }

    /// Handles one input from the cluster.
    pub fn handle(&mut self, input: Input) {
        let Self { client_side, server_side, outbox, .. } = self;
        match input {
            Input::Connected(link, instance_id) => client_side.link_up(link, instance_id),
            Input::Accepted(link) => server_side.link_up(link, outbox),
            Input::Down(link) => {
                client_side.link_down(link, outbox);
                server_side.link_down(link, outbox);
            }
            Input::PeerRequest(link, PeerRequest(request)) => {
                server_side.on_request(link, request, outbox)
            }
            Input::PeerResponse(link, PeerResponse(response)) => {
                client_side.on_response(link, response, outbox)
            }
            Input::Answer(ControlRequester(to), answer) => outbox.cx.answer(to, answer),
            Input::Instruction(serial, instruction) => {
                if let Err(error) = self.instruct(serial, instruction) {
                    self.outbox.outputs.push(Output::Done(serial, Err(error)));
                }
            }
        }
    }

    fn instruct(&mut self, serial: u64, instruction: Instruction) -> Result<(), ApiError> {
        let outbox = &mut self.outbox;
        let placement = Arc::clone(&outbox.cx.placement);
        match instruction {
            Instruction::Subscribe(subscription, identity) => {
                let caller = identity.into_caller(&self.broker.tenants);
                let view = caller.view(&subscription.topics)?;
                let subscriber = Subscriber { id: outbox.cx.random_uuid(), caller, view };
                let write = || Write::Subscribe(subscription.clone(), subscriber.clone());
                outbox.write(serial, placement.logs_of(&subscription.topics), write);
            }
            Instruction::Unsubscribe(client, topics, identity) => {
                let caller = identity.into_caller(&self.broker.tenants);
                let write = || Write::Unsubscribe {
                    client: client.clone(),
                    topics: Some(topics.clone()),
                    caller: caller.clone(),
                };
                outbox.write(serial, placement.logs_of(&topics), write);
            }
            Instruction::TakeOwnership(group) => {
                let logs = placement.logs_of(&group.group_config.topics);
                outbox.write(serial, logs, || Write::TakeOwnership(Arc::clone(&group)));
            }
            Instruction::GroupQuery(group_query) => {
                let logs = match &group_query {
                    GroupQuery::Describe(key) => placement.logs_of(&key.topics)[..1].to_vec(),
                    GroupQuery::Release(key) => placement.logs_of(&key.topics),
                    GroupQuery::Report | GroupQuery::Lags => placement.logs().collect(),
                };
                outbox.scatter(serial, logs, |to| {
                    Command::GroupQuery(Box::new(group_query.clone()), to)
                });
            }
            Instruction::Limit(topic, limit) => {
                let write = || Write::Limit(topic.clone(), limit);
                outbox.write(serial, vec![placement.log_of(&topic)], write);
            }
            Instruction::Publish(topic, event) => {
                let write =
                    || Write::publish(topic.clone(), event.clone().into(), Caller::default());
                outbox.write(serial, vec![placement.log_of(&topic)], write);
            }
            Instruction::Follow(topics) => {
                outbox.cx.backend_request(BackendRequest::Follow(topics));
                outbox.outputs.push(Output::Done(serial, Ok(GroupReport::default())));
            }
        }
        Ok(())
    }

    /// The messages for each other shard, by its number.
    pub fn outboxes(&mut self) -> &mut [Vec<Message>] {
        &mut self.outbox.cx.outboxes
    }

    /// Takes the outputs for the cluster, in order.
    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outbox.outputs)
    }
}
