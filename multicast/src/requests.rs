//! The requests for gaps that wait on one line. Their senders' machines take turns, so one that asks for
//! a whole day delays nobody's repair of one packet.

use std::collections::VecDeque;
use std::net::SocketAddr;

use millrace_protocol::mold::Header;

const MACHINES_MAX: usize = 1024;
const MACHINE_REQUESTS_MAX: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GapRequest {
    pub(crate) from: SocketAddr,
    pub(crate) wanted: Header,
}

/// A queue for each machine that has a request waiting.
#[derive(Default)]
pub(crate) struct RequestQueue(VecDeque<VecDeque<GapRequest>>);

impl RequestQueue {
    /// Returns false if there is no room, or if the request repeats one that still waits.
    pub(crate) fn push(&mut self, request: GapRequest) -> bool {
        let has_room = self.0.len() < MACHINES_MAX;
        let is_repeat = |other: &GapRequest| {
            (other.from, other.wanted.sequence) == (request.from, request.wanted.sequence)
        };
        match self.0.iter_mut().find(|queue| queue[0].from.ip() == request.from.ip()) {
            Some(queue) if queue.len() >= MACHINE_REQUESTS_MAX || queue.iter().any(is_repeat) => {
                return false;
            }
            Some(queue) => queue.push_back(request),
            None if has_room => self.0.push_back([request].into()),
            None => return false,
        }
        true
    }

    pub(crate) fn pop(&mut self) -> Option<GapRequest> {
        let mut queue = self.0.pop_front()?;
        let request = queue.pop_front();
        self.0.extend((!queue.is_empty()).then_some(queue));
        request
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use millrace_protocol::mold::Session;

    use super::*;

    fn request(machine: u8, sequence: u64) -> GapRequest {
        let wanted = Header { session: Session([0; 10]), sequence, count: 1 };
        GapRequest { from: ([127, 0, 0, machine], 1).into(), wanted }
    }

    #[test]
    fn a_machine_that_floods_fills_only_its_own_queue_and_waits_its_turn() {
        let mut queue = RequestQueue::default();
        let taken = (0..1000).filter(|sequence| queue.push(request(1, *sequence))).count();
        assert_eq!(taken, MACHINE_REQUESTS_MAX);
        assert!(queue.push(request(2, 7)) && !queue.push(request(2, 7)));
        let order = [(); 3].map(|()| queue.pop().unwrap());
        assert!(order == [request(1, 0), request(2, 7), request(1, 1)]);
    }
}
