//! Agents, and the sessions in which clients stream answers from them.
//!
//! Prompts and answers travel in lite topics. A stream is only a position in such a topic, so it
//! reads at its client's pace, and no chunk is ever dropped for lack of a buffer.

mod chunk;
mod directory;
mod sessions;
mod streams;

use std::rc::Rc;

use millrace_frontend::{Port, RouteKind};
use millrace_gateway::{Context, Routes, Service, start_maintenance};

use self::directory::Directory;
use self::sessions::Sessions;
use self::streams::Streams;

/// The service that keeps agents and their sessions.
pub struct AgentService {
    cx: Rc<Context>,
    directory: Rc<Directory>,
    sessions: Rc<Sessions>,
    streams: Streams,
}

impl Service for AgentService {
    #[rustfmt::skip]
    fn routes(routes: &mut Routes<'_, Self>) {
        use {Port::*, RouteKind::*};
        routes.add(Traffic, "POST", "/agent/register",         Control, async |this, ex| this.directory.register(ex).await);
        routes.add(Traffic, "POST", "/agent/ready",            Control, async |this, ex| this.directory.ready(ex).await);
        routes.add(Traffic, "POST", "/agent/heartbeat",        Control, async |this, ex| this.directory.heartbeat(ex).await);
        routes.add(Traffic, "POST", "/agent/unregister",       Control, async |this, ex| this.directory.unregister(ex).await);
        routes.add(Traffic, "POST", "/session/open",           Control, async |this, ex| this.sessions.open(ex).await);
        routes.add(Traffic, "GET",  "/session/recommend",      Read,    async |this, ex| this.sessions.recommend(ex).await);
        routes.add(Traffic, "POST", "/session/close/{id}",     Control, async |this, ex| this.sessions.close(ex).await);
        routes.add(Traffic, "POST", "/session/stream/{id}",    Event,   async |this, ex| this.streams.run_turn(ex).await).only_waits();
        routes.add(Traffic, "POST", "/session/publish/{id}",   Event,   async |this, ex| this.streams.publish(ex).await);
        routes.add(Traffic, "GET",  "/session/subscribe/{id}", Stream,  async |this, ex| this.streams.subscribe(ex).await).only_waits();
    }

    fn start(cx: &Rc<Context>) -> Rc<Self> {
        let directory = Rc::new(Directory::new(cx));
        let sessions = Rc::new(Sessions::new(cx, &directory));
        let streams = Streams::new(cx, &directory, &sessions);
        let this = Rc::new(Self { cx: Rc::clone(cx), directory, sessions, streams });
        start_maintenance(&this, async |this| {
            this.cx.stats.agents.set(this.directory.count() as u64);
            this.cx.stats.sessions.set(this.sessions.count() as u64);
            if this.cx.is_leader() {
                this.directory.expire().await?;
                this.sessions.expire().await?;
            }
            Ok(())
        });
        this
    }
}
