//! Pinned event loops, their sockets, and the queues between cores. Nothing here knows of topics.
//!
//! A [`Service`] is plain synchronous code that [`run`] calls once per turn with a [`Net`]. It reads
//! what is ready, writes what it likes, and [`Net::flush`] then makes one send per connection.
//! On io_uring all those sends are one system call; epoll is the fallback where io_uring is unavailable.

mod allocator;
mod bandwidth;
mod event_loop;
mod linger;
mod listener;
mod mailbox;
mod net;
mod output;
mod reactor;
mod ring_poller;
mod sender;
mod socket;
mod socket_id;
mod stream;
mod thread;
mod timer;
mod tls;
mod waker;
mod worker;

pub use allocator::merge_freed_memory_at_once;
pub use bandwidth::BandwidthCaps;
pub use event_loop::{LoopConfig, NextTurn, Service, run};
pub use linger::Linger;
pub use listener::{Accepted, Acceptor, listen, listen_locally, raise_descriptor_limit};
pub use mailbox::Mailbox;
pub use millrace_shm::RING_BYTES;
pub use net::{Net, TrafficStats};
pub use output::SharedId;
pub use reactor::Driver;
pub use sender::Shaping;
pub use socket_id::{Event, Received, SocketId};
pub use thread::{numa_node_of, pin_to_cores, set_loop_policy, usable_cores};
pub use waker::Waker;
pub use worker::Worker;
