//! Routes messages between the parts of a broker, on the same shard or across shards.

use std::collections::VecDeque;
use std::sync::Arc;

use rand_chacha::ChaCha12Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::{Command, Message, Notice, Reply, ReplyCommand, ReturnTo, Routed, WillCommand, Write};
use crate::cluster::ControlRequest;
use crate::{
    Answer, ApiError, BackendRequest, ErrorCode, LogId, Millis, Now, Placement, SLICE_WORK,
    ShardId, Slice, Stats,
};

/// What every part of a shard borrows: the time, the counters, and the queues to the other parts.
pub(crate) struct Context {
    pub(crate) shard: ShardId,
    pub(crate) now: Now,
    /// When the shard last resumed after its thread was paused.
    pub(crate) resumed_at: Millis,
    pub(crate) placement: Arc<Placement>,
    pub(crate) stats: Arc<Stats>,
    /// What each kind of background work may do in this turn: a slice, and more after a turn that
    /// was long because of its input.
    pub(crate) background_work: usize,
    pub(crate) rng: ChaCha12Rng,
    /// The messages for this shard, from itself and from others.
    pub(crate) inbox: VecDeque<Message>,
    /// Those that it has put off until the next turn.
    pub(crate) next_turn: Vec<Message>,
    pub(crate) outboxes: Vec<Vec<Message>>,
}

impl Context {
    pub(crate) fn new(
        shard: ShardId,
        placement: Arc<Placement>,
        stats: Arc<Stats>,
        seed: [u8; 32],
    ) -> Self {
        Self {
            shard,
            now: Now::default(),
            resumed_at: Millis(0),
            stats,
            background_work: SLICE_WORK,
            rng: ChaCha12Rng::from_seed(seed),
            inbox: VecDeque::new(),
            next_turn: Vec::new(),
            outboxes: placement.shards().map(|_| Vec::new()).collect(),
            placement,
        }
    }

    pub(crate) fn background_slice(&self) -> Slice {
        Slice::of(self.background_work, &self.stats)
    }

    pub(crate) fn command(&mut self, log: LogId, command: Command) {
        self.send(self.placement.shard_of(log), Routed::Store(log, command));
    }

    /// Has one of this shard's stores go on with a long command after the turn has ended.
    pub(crate) fn command_next_turn(&mut self, log: LogId, command: Command) {
        self.next_turn.push(Message(Routed::Store(log, command)));
    }

    pub(crate) fn write(&mut self, log: LogId, write: Write, to: ReturnTo) {
        self.command(log, Command::Write(write, to));
    }

    pub(crate) fn notify(&mut self, shard: ShardId, notice: Notice) {
        self.send(shard, Routed::ClientRouter(notice));
    }

    pub(crate) fn reply_command(&mut self, shard: ShardId, reply_command: ReplyCommand) {
        self.send(shard, Routed::ReplyRouter(reply_command));
    }

    /// Sends a reply to the reply router of its correlation id.
    pub(crate) fn reply(&mut self, reply: Box<Reply>) {
        let shard = self.placement.reply_router_of(&reply.correlation);
        self.reply_command(shard, ReplyCommand::Reply(reply));
    }

    pub(crate) fn backend_request(&mut self, backend_request: BackendRequest) {
        let adapter = self.placement.adapter().expect("a broker that mirrors has an adapter");
        self.send(adapter, Routed::Adapter(Box::new(backend_request)));
    }

    pub(crate) fn control_request(&mut self, control_request: ControlRequest, to: ReturnTo) {
        match self.placement.relay() {
            Some(relay) => self.send(relay, Routed::Cluster(Box::new(control_request), to)),
            None => self.answer(
                to,
                Err(ApiError::new(ErrorCode::Unsupported, "this broker is in no cluster")),
            ),
        }
    }

    pub(crate) fn answer(&mut self, to: ReturnTo, answer: Result<Answer, ApiError>) {
        match to {
            ReturnTo::ClientRouter(shard, request_id) => {
                self.notify(shard, Notice::Answer(request_id, answer))
            }
            ReturnTo::ReplyRouter(shard, serial) => {
                self.reply_command(shard, ReplyCommand::Published(serial, answer))
            }
            ReturnTo::Will(log, id) => self.will_command(log, WillCommand::Answered(id, answer)),
            ReturnTo::Nobody => {}
        }
    }

    pub(crate) fn will_command(&mut self, log: LogId, command: WillCommand) {
        self.command(log, Command::Will(Box::new(command)));
    }

    fn send(&mut self, shard: ShardId, message: Routed) {
        if shard == self.shard {
            self.inbox.push_back(Message(message));
        } else {
            self.outboxes[usize::from(shard.0)].push(Message(message));
        }
    }

    pub(crate) fn random_uuid(&mut self) -> uuid::Uuid {
        let mut bytes = [0; 16];
        self.rng.fill_bytes(&mut bytes);
        uuid::Builder::from_random_bytes(bytes).into_uuid()
    }
}
