//! A stream of bytes in each direction between the broker and one client, in memory that they share.
//!
//! The memory is a sealed `memfd`, which the broker passes over the client's Unix socket. That socket
//! then has two jobs left: a byte on it wakes the other side, and its end says that the other side is
//! gone. `docs/protocol.md` has the layout.
//!
//! | Part | Job |
//! |---|---|
//! | `ring` | the order of loads and stores, over any memory |
//! | `region` | the mapping, and all that is `unsafe` |
//! | [`Rings`] | one side's ends of both rings, with the wake-ups |
//! | [`LocalStream`] | a client's socket, which changes over to the rings when it is handed them |

mod region;
mod ring;
mod rings;
mod stream;

pub use self::rings::{RING_BYTES, Rings};
pub use self::stream::{LocalStream, socket_path};
