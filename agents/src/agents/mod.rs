//! Agents, and the sessions in which clients stream answers from them.
//!
//! Prompts and answers travel in lite topics. A stream is only a position in one, so it reads at its
//! client's pace, and no chunk is ever dropped for lack of a buffer.

mod chunk;
mod directory;
mod sessions;
mod streams;

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use millrace_core::lite::{Lite, Traffic};
use millrace_core::{ApiError, Fields, Name};
use millrace_frontend::{Port, RouteKind};
use millrace_gateway::{Context, Routes, Service, Table, start_maintenance};

use self::directory::Agent;
use self::sessions::Session;

/// Leaves room in a lite topic's name for what is added to an id.
const ID_BYTES_MAX: usize = 200;

/// The service that keeps agents and their sessions.
pub struct Agents {
    cx: Rc<Context>,
    agents: Rc<Table<Agent>>,
    /// By `clientId`, the key of the agent that it last had.
    bindings: Rc<Table<String>>,
    sessions: Rc<Table<Session>>,
    /// The sessions that have a turn, and those that have a subscriber, on this instance.
    in_turn: RefCell<HashSet<String>>,
    subscribed: RefCell<HashSet<String>>,
    closing: RefCell<HashSet<String>>,
}

impl Service for Agents {
    #[rustfmt::skip]
    fn routes(routes: &mut Routes<'_, Self>) {
        use {Port::*, RouteKind::*};
        routes.add(Traffic, "POST", "/agent/register",         Control, Self::register);
        routes.add(Traffic, "POST", "/agent/ready",            Control, Self::ready);
        routes.add(Traffic, "POST", "/agent/heartbeat",        Control, Self::heartbeat);
        routes.add(Traffic, "POST", "/agent/unregister",       Control, Self::unregister);
        routes.add(Traffic, "POST", "/session/open",           Control, Self::open_session);
        routes.add(Traffic, "GET",  "/session/recommend",      Read,    Self::recommend);
        routes.add(Traffic, "POST", "/session/close/{id}",     Control, Self::close_session);
        routes.add(Traffic, "POST", "/session/stream/{id}",    Event,   Self::turn).only_waits();
        routes.add(Traffic, "POST", "/session/publish/{id}",   Event,   Self::publish_chunk);
        routes.add(Traffic, "GET",  "/session/subscribe/{id}", Stream,  Self::subscribe_to_chunks).only_waits();
    }

    fn start(cx: &Rc<Context>) -> Rc<Self> {
        let registry = &cx.registry;
        let this = Rc::new(Self {
            cx: Rc::clone(cx),
            agents: Table::new(registry, "agents", 10_000),
            bindings: Table::new(registry, "bindings", 100_000),
            sessions: Table::new(registry, "sessions", 100_000),
            in_turn: RefCell::default(),
            subscribed: RefCell::default(),
            closing: RefCell::default(),
        });
        start_maintenance(&this, async |this| {
            this.cx.stats.agents.set(this.agents.len() as u64);
            this.cx.stats.sessions.set(this.sessions.len() as u64);
            if this.cx.is_leader() {
                this.expire_agents().await?;
                this.expire_sessions().await?;
            }
            Ok(())
        });
        this
    }
}

fn id_in(fields: &Fields<'_>, field: &str) -> Result<String, ApiError> {
    let id = fields.required(field)?;
    if id.is_empty() || id.len() > ID_BYTES_MAX {
        return Err(ApiError::parameter(format!("{field} must be 1 to {ID_BYTES_MAX} bytes long")));
    }
    Name::new(field, &id).map(|_| id.into_owned())
}

fn prompts_of(agent: &str) -> Result<Lite, ApiError> {
    Lite::of_session(Traffic::Prompts, agent)
}
