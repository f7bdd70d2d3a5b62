//! The gateway's services for AI agents: EventMesh's agent sessions, and its A2A gateway.

#![forbid(unsafe_code)]

mod a2a;
mod agents;

pub use a2a::A2aService;
pub use agents::AgentService;
