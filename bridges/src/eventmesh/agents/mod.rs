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

use self::directory::Agent;
use self::sessions::Session;
use super::common::{Common, start_upkeep};
use super::registry::{Registry, Table};

/// Leaves room in a lite topic's name for what is added to an id.
const ID_BYTES_MAX: usize = 200;

pub(super) struct Agents {
    common: Rc<Common>,
    agents: Rc<Table<Agent>>,
    /// By `clientId`, the key of the agent that it last had.
    bindings: Rc<Table<String>>,
    sessions: Rc<Table<Session>>,
    /// The sessions that have a turn, and those that have a subscriber, on this instance.
    in_turn: RefCell<HashSet<String>>,
    subscribed: RefCell<HashSet<String>>,
    closing: RefCell<HashSet<String>>,
}

impl Agents {
    pub(super) fn start(common: &Rc<Common>, registry: &Rc<Registry>) -> Rc<Self> {
        let this = Rc::new(Self {
            common: Rc::clone(common),
            agents: Table::new(registry, "agents", 10_000),
            bindings: Table::new(registry, "bindings", 100_000),
            sessions: Table::new(registry, "sessions", 100_000),
            in_turn: RefCell::default(),
            subscribed: RefCell::default(),
            closing: RefCell::default(),
        });
        start_upkeep(&this, async |this| {
            this.common.stats.agents.set(this.agents.len() as u64);
            this.common.stats.sessions.set(this.sessions.len() as u64);
            if this.common.is_in_charge() {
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
