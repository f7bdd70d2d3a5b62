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

pub use adapter::{Adapter, AdapterConfig, PRODUCE_TIMEOUT};
pub use backend::{
    Backend, BackendError, BackendOptions, ErrorKind, Fetched, FetchedEvent, OutgoingEvent,
    ProduceId, Report, Reporter, TailId, Tls,
};
pub use stats::{Stats, Status};
