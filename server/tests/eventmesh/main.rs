//! EventMesh's other protocols, through the real binary. `interop` tests them with Python clients.

mod access;
#[expect(dead_code, reason = "the production tests use the rest")]
#[path = "../production/access_file.rs"]
mod access_file;
mod agents;
mod connectors;
mod golden;
mod helpers;
mod legacy;
mod lite;
#[expect(dead_code, reason = "the durability tests use the rest")]
#[path = "../durability/support.rs"]
mod support;
mod tasks;
mod webhooks;
