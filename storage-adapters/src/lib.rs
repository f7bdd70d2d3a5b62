//! Kafka and RocketMQ behind one trait, and the adapter that joins a [`Backend`] to the shards.

#![forbid(unsafe_code)]

mod backend;
pub mod names;
pub mod record;
#[cfg(feature = "rocketmq")]
pub mod rocketmq;

pub use backend::{
    Backend, Common, Fault, FaultKind, Fetched, Outgoing, ProduceId, Report, Reporter, TailId, Tls,
};
