//! Pinned event loops, their sockets, and the queues between cores. Nothing here knows of topics.
//!
//! A [`Service`] is plain synchronous code that [`run`] calls once per turn with a [`Net`]. It reads
//! what is ready, writes what it likes, and [`Net::flush`] then makes one send per connection.
//! On io_uring all those sends are one system call; epoll stands in where that is not to be had.

mod alarm;
mod bandwidth;
mod doorbell;
mod event_loop;
#[cfg(feature = "kafka")]
pub mod kafka;
mod listener;
mod lull;
mod mailbox;
mod net;
mod output;
mod reactor;
mod sender;
mod thread;
mod tls;
mod worker;

pub use bandwidth::Bandwidth;
pub use doorbell::Doorbell;
pub use event_loop::{Next, Service, Style, run};
pub use listener::{Acceptor, listen, raise_descriptor_limit};
pub use lull::Lull;
pub use mailbox::Mailbox;
pub use net::{ConnId, Event, Net, Received, Totals};
pub use output::Shared;
pub use reactor::Driver;
pub use sender::Shaping;
pub use thread::{node_of, pin_to_cores, usable_cores};
pub use worker::Worker;
