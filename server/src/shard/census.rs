//! The listing of connections. Only a shard knows its own, so the page goes round them all.

use millrace_core::{Name, RequestId, ShardId};
use serde_json::{Value, json};

use super::connection::{AnswerAs, Protocol};
use super::input::Input;
use super::wiring::Mail;
use crate::api::{Port, Reply};

pub(crate) struct Census {
    instance_id: ShardId,
    request_id: RequestId,
    /// A shard in its upper half and a slot in its lower. `None` when all have been seen.
    next: Option<u64>,
    max: usize,
    rows: Vec<Value>,
}

impl Input<'_> {
    pub(super) fn start_census(&mut self, request_id: RequestId, from: u64, max: usize) {
        let instance_id = self.connections.shard;
        self.pass_on(Census { instance_id, request_id, next: Some(from), max, rows: Vec::new() });
    }

    fn pass_on(&mut self, mut census: Census) {
        let shards = self.connections.site.figures.shards.len() as u64;
        census.next.take_if(|next| *next >> 32 >= shards);
        let next = census.next.filter(|_| census.rows.len() < census.max);
        let to = next.map_or(census.instance_id, |next| ShardId((next >> 32) as u16));
        self.connections.outgoing.push((to, Mail::Census(Box::new(census))));
    }

    pub(super) fn on_census(&mut self, mut census: Census) {
        let Some(from) = census.next.filter(|_| census.rows.len() < census.max) else {
            let pending = self.connections.redeem(census.request_id);
            if let AnswerAs::Http { number, manner, .. } = pending.answer_as {
                let reply = Reply::of(&census.rows.into()).continued_by(census.next);
                self.connections.respond(self.net, pending.id, number, &manner, &reply);
            }
            return;
        };
        let shard = from >> 32;
        census.next = Some((shard + 1) << 32);
        for slot in from as u32 as usize..self.connections.slots() {
            if census.rows.len() == census.max {
                census.next = Some(shard << 32 | slot as u64);
                break;
            }
            census.rows.extend(self.describe(slot));
        }
        self.pass_on(census);
    }

    fn describe(&mut self, slot: usize) -> Option<Value> {
        let connection = self.connections.peek(self.connections.id_in(slot)?)?;
        let caller = connection.caller();
        let multiplexed_feeds = match &connection.protocol {
            Protocol::WebSocket(websocket) => websocket.feeds(),
            _ => 0,
        };
        Some(json!({
            "shard": self.connections.shard.0,
            "remote": connection.peer,
            "proxy": connection.proxy,
            "port": match connection.port {
                Port::Traffic => "traffic",
                Port::Admin => "admin",
                Port::A2a => "a2a",
            },
            "transport": connection.wire.name(),
            "tls": self.connections.guards.tls.is_some(),
            "user": caller.name().map(Name::as_str).filter(|name| !name.is_empty()),
            "tenant": caller.tenant().map(|tenant| tenant.name()),
            "feeds": multiplexed_feeds + usize::from(connection.has_feed()),
            "unsentBytes": self.net.unsent(connection.id),
            "ageSeconds": (self.connections.now.0 - connection.opened_at.0) / 1000,
        }))
    }
}
