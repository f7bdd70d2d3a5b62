//! Finds the rings that have input.
//!
//! While the loop is awake it looks at the rings that have had input lately, which costs neither side a
//! system call. It *parks* the others, and all of them before it sleeps. The client of a parked ring
//! wakes the loop through its socket, so an idle client costs nothing.

use std::time::{Duration, Instant};

use crate::SocketId;
use crate::reactor::Readiness;
use crate::socket::{Socket, SocketTable};
use crate::stream::Polling;

/// A ring is polled for at least this long after its last input, if the loop stays awake.
const QUIET_TIME_MIN: Duration = Duration::from_micros(200);

pub(crate) struct RingPoller {
    polled: Vec<SocketId>,
    quiet_time: Duration,
    sweep_at: Instant,
}

impl RingPoller {
    /// `spin` is how long the loop looks for work before it sleeps.
    pub(crate) fn new(spin: Duration) -> Self {
        Self { polled: Vec::new(), quiet_time: spin.max(QUIET_TIME_MIN), sweep_at: Instant::now() }
    }

    /// Notes that a connection is in use. Nothing happens unless it has rings.
    #[inline]
    pub(crate) fn activate(&mut self, id: SocketId, socket: &mut Socket) {
        if let Some(shared) = socket.sender.stream.shared()
            && std::mem::replace(&mut shared.polling, Polling::Active) == Polling::Parked
        {
            self.polled.push(id);
        }
    }

    /// Adds the rings whose input is not known of yet to `readiness`.
    #[inline]
    pub(crate) fn poll(&self, sockets: &mut SocketTable, readiness: &mut Vec<Readiness>) {
        for &id in &self.polled {
            if let Some(Socket { sender, has_input: false, .. }) = sockets.get_mut(id)
                && sender.stream.shared().is_some_and(|shared| shared.rings.has_input())
            {
                readiness.push(Readiness::of_ring(id));
            }
        }
    }

    /// Parks the rings that have been quiet for a while.
    pub(crate) fn sweep(&mut self, sockets: &mut SocketTable, now: Instant) {
        if !self.polled.is_empty() && now >= self.sweep_at {
            self.sweep_at = now + self.quiet_time;
            self.park(sockets, |polling| {
                std::mem::replace(polling, Polling::Quiet) == Polling::Quiet
            });
        }
    }

    /// Parks all rings. Returns false if one has input, so that the loop must not sleep.
    pub(crate) fn park_all(&mut self, sockets: &mut SocketTable) -> bool {
        self.park(sockets, |_| true);
        self.polled.is_empty()
    }

    fn park(&mut self, sockets: &mut SocketTable, is_due: impl Fn(&mut Polling) -> bool) {
        self.polled.retain(|id| {
            let Some(Socket { sender, has_input, .. }) = sockets.get_mut(*id) else { return false };
            let shared = sender.stream.shared().expect("only a connection with rings is polled");
            // Input that is known of waits for a read, which activates the ring again.
            let is_parked =
                is_due(&mut shared.polling) && (*has_input || shared.rings.await_input());
            if is_parked {
                shared.polling = Polling::Parked;
            }
            !is_parked
        });
    }
}
