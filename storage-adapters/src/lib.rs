//! Kafka and RocketMQ behind one trait, and the adapter that joins a [`Backend`] to the shards.

mod adapter;
mod backend;
#[cfg(feature = "kafka")]
pub mod kafka;
#[cfg(any(feature = "kafka", feature = "rocketmq"))]
mod names;
pub mod record;
#[cfg(feature = "rocketmq")]
pub mod rocketmq;
mod stats;

pub use adapter::{Adapter, PRODUCE_TIMEOUT, Tuning};
pub use backend::{
    Backend, Common, Fault, FaultKind, Fetched, Outgoing, ProduceId, Report, Reporter, TailId, Tls,
};
pub use stats::{Stats, Status};
