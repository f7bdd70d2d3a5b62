//! Unpacks compressed bodies. A connection gets one step in each turn, so that it takes about as
//! much of a turn as one that sends its body plain.

use millrace_io::SocketId;
use millrace_proto_http::{Head, HeaderSlots};

use super::Unpacking;
use super::requests::explain;
use crate::api::Target;
use crate::shard::connection::FollowUp;
use crate::shard::input::{Input, Stop};

impl Input<'_> {
    /// Takes this turn's step, and starts the request if that was the last.
    pub(super) fn unpack(&mut self, id: SocketId, mut request: Box<Unpacking>) -> Option<Stop> {
        // A connection that is already due to be resumed takes its step then.
        let follow_ups = &mut self.connections.follow_ups;
        let mut outcome = None;
        if !follow_ups.iter().any(|(other, it)| *other == id && matches!(it, FollowUp::Resume)) {
            follow_ups.push((id, FollowUp::Resume));
            outcome = request.body.step().transpose();
        }
        let Some(outcome) = outcome else {
            self.connections.http(id).expect("the caller found it").unpacking = Some(request);
            return Some(Stop::Held);
        };
        let (port, mut slots) = (self.connections.connection(id).port, HeaderSlots::new());
        let head = Head::parse(&mut &request.head[..], &mut slots);
        let head = head.ok().flatten().expect("it was whole before");
        let target = Target::of(&self.connections.site, port, &head);
        match outcome {
            Ok(body) => self.handle(id, target, Ok(()), Some(&body)),
            Err(error) => {
                let (_, limit_name) = target.body_bytes_max(&self.connections.site);
                let failure = explain(error, limit_name, target.dialect());
                self.handle(id, target, Err(failure), Some(&[]));
            }
        }
        None
    }
}
