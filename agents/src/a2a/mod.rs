//! The A2A service. A task is sent as an event on its agent's topic, and ends with the agent's
//! response.
//!
//! [`Cards`] knows the agents and [`Tasks`] stores the tasks. [`ReplyReader`] applies the agents'
//! replies, and [`Watchers`] passes them on to the requests that wait. `rest` and `rpc` are two
//! APIs for the same tasks.

mod cards;
mod messages;
mod replies;
mod rest;
mod rpc;
mod task;
mod tasks;
mod watch;

use std::rc::Rc;

use millrace_frontend::{Port, RouteKind, split_key};
use millrace_gateway::{Context, Routes, Service, start_maintenance};

use self::cards::Cards;
use self::replies::ReplyReader;
use self::tasks::Tasks;
use self::watch::Watchers;

/// The service behind the A2A port.
pub struct A2aService {
    cx: Rc<Context>,
    cards: Cards,
    tasks: Rc<Tasks>,
    watchers: Rc<Watchers>,
    replies: Rc<ReplyReader>,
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
        routes.add(A2a, "POST",   "/a2a/cards/card/{org}/{unit}/{agent}",            A2aControl, async |this, ex| this.cards.put(ex).await);
        routes.add(A2a, "GET",    "/a2a/cards/card/{org}/{unit}/{agent}",            Read,       async |this, ex| this.cards.get(ex).await);
        routes.add(A2a, "DELETE", "/a2a/cards/card/{org}/{unit}/{agent}",            A2aControl, async |this, ex| this.cards.delete(ex).await);
        routes.add(A2a, "GET",    "/a2a/cards/list",                                 Read,       async |this, ex| this.cards.list(ex).await);
        routes.add(A2a, "GET",    "/a2a/agents",                                     Read,       async |this, ex| this.cards.list(ex).await);
        routes.add(A2a, "POST",   "/a2a/heartbeat",                                  A2aControl, async |this, ex| this.cards.heartbeat(ex).await);
        routes.add(A2a, "GET",    "/a2a/agents/{agent}/.well-known/agent-card.json", Read,       async |this, ex| this.cards.get_public(ex).await);
        routes.add(A2a, "POST",   "/a2a/agents/{agent}",                             Envelope,   Self::rpc).errors(rpc::error_response);
    }

    fn start(cx: &Rc<Context>) -> Rc<Self> {
        let cards = Cards::new(cx);
        let tasks = Rc::new(Tasks::new(cx));
        let watchers = Rc::new(Watchers::new(cx, &tasks));
        let replies = Rc::new(ReplyReader::new(cx, &tasks, &watchers));
        let this = Rc::new(Self { cx: Rc::clone(cx), cards, tasks, watchers, replies });
        if cx.config.a2a_port.is_none() {
            return this;
        }
        let weak = Rc::downgrade(&this);
        this.tasks.on_change(move |key| {
            if let Some(this) = weak.upgrade() {
                this.on_task_changed(key);
            }
        });
        start_maintenance(&this, async |this| {
            this.tasks.maintain().await?;
            this.cards.purge().await
        });
        this
    }
}

impl A2aService {
    fn on_task_changed(&self, key: &str) {
        if let Some(snapshot) = self.tasks.snapshot(key) {
            self.tasks.schedule_timeout(&snapshot);
            self.replies.start(split_key(key).0);
        }
        self.watchers.notify_if_ended(key);
    }
}
