//! EventMesh's other protocols, through the real binary. `interop` tries them with its Python clients.

mod access;
mod agents;
mod connectors;
mod golden;
#[expect(dead_code, reason = "the production tests use the rest")]
#[path = "../production/guarded.rs"]
mod guarded;
mod legacy;
mod lite;
mod mesh;
#[expect(dead_code, reason = "the durability tests use the rest")]
#[path = "../durability/support.rs"]
mod support;
mod tasks;
mod webhooks;
