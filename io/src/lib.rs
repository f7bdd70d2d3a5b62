//! Pinned event loops, their sockets, and the queues between cores. Nothing here knows of topics.
//!
//! A [`Service`] is plain synchronous code that [`run`] calls once per turn with a [`Net`]. It reads
//! what is ready, writes what it likes, and [`Net::flush`] then makes one send per connection.
//! `monoio` does the waiting, on io_uring or epoll, and none of its types leave this crate.

mod bandwidth;
mod doorbell;
mod event_loop;
mod listener;
mod mailbox;
mod net;
mod output;
mod sender;
mod thread;
mod tls;
mod watch;
mod worker;

pub use bandwidth::Bandwidth;
pub use doorbell::Doorbell;
pub use event_loop::{Driver, Next, Service, run};
pub use listener::{Acceptor, listen, raise_descriptor_limit};
pub use mailbox::Mailbox;
pub use net::{ConnId, Event, Net, Received, Totals};
pub use output::Shared;
pub use sender::Shaping;
pub use thread::{pin_to_cores, usable_cores};
pub use worker::Worker;
