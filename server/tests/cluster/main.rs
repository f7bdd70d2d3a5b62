//! Three real instances on Kafka and etcd. `CONTRIBUTING.md` says how to start the servers.

#![cfg(feature = "kafka")]

mod eventmesh;
mod faults;
mod feeds;
mod harness;
mod membership;
mod native;
mod proxy;
mod publishers;
mod subscriptions;
mod traffic;
