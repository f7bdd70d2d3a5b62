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

use self::cards::Card;
use self::tasks::{Ending, Task};
use self::watch::Watcher;
use super::common::{Common, start_upkeep};
use super::registry::{Registry, Table};

const TASKS_MAX: usize = 100_000;
const SEGMENT_BYTES_MAX: usize = 128;

pub(super) struct Gateway {
    common: Rc<Common>,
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

impl Gateway {
    pub(super) fn start(
        common: &Rc<Common>,
        cards: &Rc<Registry>,
        tasks: &Rc<Registry>,
    ) -> Rc<Self> {
        let (open, watchers, inboxes, swept_at) = Default::default();
        let this = Rc::new(Self {
            common: Rc::clone(common),
            cards: Table::new(cards, "cards", 10_000),
            tasks: Table::new(tasks, "tasks", TASKS_MAX),
            endings: Table::new(tasks, "endings", 2 * TASKS_MAX),
            started: Instant::now(),
            open,
            watchers,
            inboxes,
            swept_at,
        });
        if common.config.a2a_port.is_none() {
            return this;
        }
        let observer =
            |this: Weak<Self>| move |key: &str| _ = this.upgrade().map(|it| it.on_change(key));
        this.tasks.observe(observer(Rc::downgrade(&this)));
        this.endings.observe(observer(Rc::downgrade(&this)));
        start_upkeep(&this, async |this| {
            this.common.stats.tasks.set(this.tasks.len() as u64);
            if this.common.is_in_charge() || !this.tasks.registry().is_shared() {
                this.time_out_tasks().await?;
                this.sweep_tasks().await?;
            }
            this.purge_cards().await
        });
        this
    }

    fn id(&self) -> String {
        format!("gateway-{}", self.common.config.a2a_port.unwrap_or_default())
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
