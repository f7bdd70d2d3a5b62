//! Links to other systems. Each blocks or needs tokio, and so runs before the shards start or beside them.

#![forbid(unsafe_code)]

#[cfg(feature = "aws")]
pub mod aws;
pub mod eventmesh;
pub mod web;
