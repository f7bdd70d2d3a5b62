//! The gateway's services for programs that were written for EventMesh: its legacy HTTP protocols,
//! gRPC, webhooks and connectors.

#![forbid(unsafe_code)]

mod common;
mod connectors;
#[cfg(feature = "grpc")]
mod grpc;
mod legacy;
mod subscribers;

pub use connectors::ConnectorService;
pub use legacy::LegacyService;
