//! How a message leaves one part of a shard for another, on the same core or not.

use std::collections::VecDeque;
use std::sync::Arc;

use rand_chacha::ChaCha12Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::{Addressed, Call, Command, Message, Notice, ReturnTo};
use crate::cluster::ControlRequest;
use crate::{
    Answer, ApiError, BackendRequest, ErrorCode, LogId, Millis, Now, Placement, ShardId, Stats,
};

/// What every part of a shard has at hand: the time, the counters, and the way to the other parts.
pub(crate) struct Context {
    pub(crate) shard: ShardId,
    pub(crate) now: Now,
    /// When the shard last ran again after a pause.
    pub(crate) resumed_at: Millis,
    pub(crate) placement: Arc<Placement>,
    pub(crate) stats: Arc<Stats>,
    pub(crate) rng: ChaCha12Rng,
    /// For this shard, from itself and from others.
    pub(crate) inbox: VecDeque<Message>,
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
            rng: ChaCha12Rng::from_seed(seed),
            inbox: VecDeque::new(),
            outboxes: placement.shards().map(|_| Vec::new()).collect(),
            placement,
        }
    }

    pub(crate) fn command(&mut self, log: LogId, command: Command) {
        self.send(self.placement.shard_of(log), Addressed::Store(log, command));
    }

    pub(crate) fn notify(&mut self, shard: ShardId, notice: Notice) {
        self.send(shard, Addressed::ClientRouter(notice));
    }

    pub(crate) fn call(&mut self, shard: ShardId, call: Call) {
        self.send(shard, Addressed::ReplyRouter(call));
    }

    pub(crate) fn backend_request(&mut self, backend_request: BackendRequest) {
        let adapter = self.placement.adapter().expect("a broker that mirrors has an adapter");
        self.send(adapter, Addressed::Adapter(Box::new(backend_request)));
    }

    pub(crate) fn control_request(&mut self, control_request: ControlRequest, to: ReturnTo) {
        match self.placement.relay() {
            Some(relay) => self.send(relay, Addressed::Cluster(Box::new(control_request), to)),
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
                self.call(shard, Call::Published(serial, answer))
            }
        }
    }

    fn send(&mut self, shard: ShardId, message: Addressed) {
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
