//! The A2A gateway. A task is an event on its agent's topic, and ends with the agent's response.
//!
//! `tasks` keeps them, `inbox` takes in what agents say, and `watch` passes that on to whoever waits.
//! `rest` and `rpc` are two faces of the same tasks.

mod cards;
mod inbox;
mod rest;
mod rpc;
mod shapes;
mod tasks;
mod watch;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::{Rc, Weak};
use std::time::Instant;

use millrace_core::ApiError;
use millrace_core::lite::task::agent_topic;
use millrace_frontend::{Port, RouteKind};
use millrace_gateway::{Context, Routes, Service, Table, start_maintenance};

use self::cards::Card;
use self::tasks::{Ending, Task};
use self::watch::Watcher;

const TASKS_MAX: usize = 100_000;
const SEGMENT_BYTES_MAX: usize = 128;

/// The service behind the A2A port.
pub struct A2aService {
    cx: Rc<Context>,
    cards: Rc<Table<Card>>,
    tasks: Rc<Table<Task>>,
    /// Apart from the tasks, so that the first to be written stands.
    endings: Rc<Table<Ending>>,
    /// The tasks that had none when they were last heard of, by when they were made.
    open: RefCell<BTreeSet<(u64, String)>>,
    watchers: RefCell<HashMap<String, Vec<Rc<Watcher>>>>,
    /// The tenants whose replies are being read.
    inboxes: RefCell<HashSet<String>>,
    started: Instant,
    swept_at: Cell<Option<Instant>>,
}

impl Service for A2aService {
    #[rustfmt::skip]
    fn routes(routes: &mut Routes<'_, Self>) {
        use {Port::*, RouteKind::*};
        routes.set_error_format(A2a, rest::error_response);
        routes.add(A2a, "GET",    "/a2a/health",                                     Read,       Self::health);
        routes.add(A2a, "POST",   "/a2a/tasks",                                      A2aControl, Self::submit);
        routes.add(A2a, "GET",    "/a2a/tasks",                                      Read,       Self::list);
        routes.add(A2a, "GET",    "/a2a/tasks/{id}",                                 Read,       Self::get);
        routes.add(A2a, "DELETE", "/a2a/tasks/{id}",                                 A2aControl, Self::cancel);
        routes.add(A2a, "GET",    "/a2a/tasks/{id}/wait",                            Read,       Self::wait).only_waits();
        routes.add(A2a, "GET",    "/a2a/tasks/{id}/stream",                          Stream,     Self::stream).only_waits();
        routes.add(A2a, "POST",   "/a2a/cards/card/{org}/{unit}/{agent}",            A2aControl, Self::put_card);
        routes.add(A2a, "GET",    "/a2a/cards/card/{org}/{unit}/{agent}",            Read,       Self::get_card);
        routes.add(A2a, "DELETE", "/a2a/cards/card/{org}/{unit}/{agent}",            A2aControl, Self::delete_card);
        routes.add(A2a, "GET",    "/a2a/cards/list",                                 Read,       Self::list_cards);
        routes.add(A2a, "GET",    "/a2a/agents",                                     Read,       Self::list_cards);
        routes.add(A2a, "POST",   "/a2a/heartbeat",                                  A2aControl, Self::card_heartbeat);
        routes.add(A2a, "GET",    "/a2a/agents/{agent}/.well-known/agent-card.json", Read,       Self::public_card);
        routes.add(A2a, "POST",   "/a2a/agents/{agent}",                             Envelope,   Self::rpc).errors(rpc::error_response);
    }

    fn start(cx: &Rc<Context>) -> Rc<Self> {
        let tasks = if cx.config.shares_tasks { &cx.registry } else { &cx.local_registry };
        let (open, watchers, inboxes, swept_at) = Default::default();
        let this = Rc::new(Self {
            cx: Rc::clone(cx),
            cards: Table::new(&cx.registry, "cards", 10_000),
            tasks: Table::new(tasks, "tasks", TASKS_MAX),
            endings: Table::new(tasks, "endings", 2 * TASKS_MAX),
            started: Instant::now(),
            open,
            watchers,
            inboxes,
            swept_at,
        });
        if cx.config.a2a_port.is_none() {
            return this;
        }
        let observer =
            |this: Weak<Self>| move |key: &str| _ = this.upgrade().map(|it| it.on_change(key));
        this.tasks.observe(observer(Rc::downgrade(&this)));
        this.endings.observe(observer(Rc::downgrade(&this)));
        start_maintenance(&this, async |this| {
            this.cx.stats.tasks.set(this.tasks.len() as u64);
            if this.cx.is_leader() || !this.tasks.registry().is_shared() {
                this.time_out_tasks().await?;
                this.sweep_tasks().await?;
            }
            this.purge_cards().await
        });
        this
    }
}

impl A2aService {
    fn id(&self) -> String {
        format!("gateway-{}", self.cx.config.a2a_port.unwrap_or_default())
    }
}

/// Refuses what cannot be one level of a topic. `field` names it.
fn check_segment(field: &str, name: &str) -> Result<(), ApiError> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    match (1..=SEGMENT_BYTES_MAX).contains(&name.len()) && name.bytes().all(is_legal) {
        true => Ok(()),
        false => Err(ApiError::parameter(format!(
            "{field} must be 1 to {SEGMENT_BYTES_MAX} letters, digits and ._-"
        ))),
    }
}
