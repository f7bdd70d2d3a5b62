//! Three real instances on Kafka and etcd. `docs/cluster.md` says how to start the servers.

#![cfg(feature = "kafka")]

mod faults;
mod feeds;
mod rig;
mod shared;
mod subscriptions;
mod traffic;
mod valve;
