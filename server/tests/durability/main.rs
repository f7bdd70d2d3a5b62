//! Nothing accepted is lost: work queues, retention and recovery, through the real binary.
//!
//! Power cuts and failed syncs are left to the simulator, since a kill leaves the page cache
//! intact.

mod attempts;
mod backlog;
mod backup;
mod clock;
mod damage;
mod dead_letters;
mod dedup;
mod full_disk;
mod golden;
mod groups;
mod kills;
mod process;
mod redelivery;
mod requests;
mod retention;
mod start;
mod support;
mod transports;
mod worker;
