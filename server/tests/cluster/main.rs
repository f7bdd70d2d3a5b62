//! Three real instances on Kafka and etcd. `docs/cluster.md` says how to start the servers.

#![cfg(feature = "kafka")]

/// Makes an ignored test of each function.
macro_rules! with_servers {
    ($(fn $name:ident() $body:block)*) => {
        $(#[test]
        #[ignore = "needs Kafka and etcd"]
        fn $name() $body)*
    };
}

mod faults;
mod feeds;
mod rig;
mod shared;
mod subscriptions;
mod traffic;
mod valve;
