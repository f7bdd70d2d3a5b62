//! The bridge's loop. Each turn it takes its mail, lets its core run, and sends what there is to send.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_core::{Broker, ConnectionId, Shard, ShardId};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{LocalSet, spawn_local};

use super::common::Common;
use super::endpoint::Services;
use super::link::Link;
use super::outbound::Outbound;
use super::visit::Visit;
use super::{Arrival, Config, Gate, Inquiry, Lines, ReturnAddress, Stats, Visitor};

const FULL_QUEUE_RETRY: Duration = Duration::from_millis(1);
const SLEEP_MAX: Duration = Duration::from_secs(1);
/// At a stop, how long work that is under way gets. A push that is cut off is repeated later.
const FAREWELL: Duration = Duration::from_secs(3);
/// They only look up names.
const BLOCKING_THREADS_MAX: usize = 64;

/// All that the bridge's thread is given.
#[expect(missing_docs, reason = "the types say it")]
pub struct Bridge {
    pub config: Config,
    /// Its own, without logs.
    pub core: Shard<()>,
    pub broker: Arc<Broker>,
    pub gate: Box<dyn Gate>,
    pub stats: Arc<Stats>,
    /// When the shards' clock was zero.
    pub started: Instant,
}

struct Pump {
    common: Rc<Common>,
    services: Services,
    visits: RefCell<HashMap<(ShardId, ConnectionId), Rc<Visit>>>,
}

impl Bridge {
    /// Returns after [`Arrival::Close`].
    pub fn run(self, mut lines: impl Lines) -> anyhow::Result<()> {
        let Self { config, core, broker, gate, stats, started } = self;
        let (utterances, is_draining, chores) = Default::default();
        let common = Rc::new(Common {
            link: Link::new(core, started),
            outbound: Outbound::new(config.allowed.clone(), Arc::clone(&stats)),
            config,
            broker,
            gate,
            stats,
            utterances,
            is_draining,
            chores,
        });
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.max_blocking_threads(BLOCKING_THREADS_MAX).enable_all().build()?;
        let outcome = LocalSet::new().block_on(&runtime, async {
            let services = Services::start(&common).await?;
            Rc::new(Pump { common, services, visits: RefCell::default() }).run(&mut lines).await
        });
        runtime.shutdown_background();
        outcome
    }
}

impl Pump {
    async fn run(self: Rc<Self>, lines: &mut impl Lines) -> anyhow::Result<()> {
        #[allow(deprecated, reason = "it is unsound only with a descriptor that is not owned")]
        let waker = AsyncFd::with_interest(lines.waker()?, Interest::READABLE)?;
        let (common, mut farewell_ends) = (&self.common, None);
        lines.report_started();
        loop {
            for arrival in lines.collect() {
                match arrival {
                    Arrival::Messages(messages) => common.link.receive(messages),
                    Arrival::Visit(from, visit) => self.welcome(from, *visit),
                    Arrival::Signal(shard, conn, signal) => {
                        if let Some(visit) = self.visits.borrow().get(&(shard, conn)) {
                            visit.hear(signal);
                        }
                    }
                    #[cfg(feature = "grpc")]
                    Arrival::Grpc(stream, seat) => self.services.grpc.welcome(stream, seat),
                    #[cfg(not(feature = "grpc"))]
                    Arrival::Grpc(..) => unreachable!("this build opens no gRPC port"),
                    Arrival::Drain => {
                        common.is_draining.send_replace(true);
                        common.link.core().drain();
                        farewell_ends = Some(Instant::now() + FAREWELL);
                    }
                    Arrival::Close => return Ok(()),
                }
            }
            let mut all_sent = true;
            let idle =
                common.link.turn(|it| all_sent = lines.dispatch(it, common.utterances.take()));
            let is_done = all_sent && common.chores.get() == 0;
            if farewell_ends.take_if(|at| is_done || *at <= Instant::now()).is_some() {
                lines.report_drained();
            }
            if idle.is_zero() || !lines.may_sleep() {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                rung = waker.readable() => rung?.clear_ready(),
                () = common.link.stirred.notified() => {}
                () = tokio::time::sleep(idle.min(if all_sent { SLEEP_MAX } else { FULL_QUEUE_RETRY })) => {}
            }
        }
    }

    fn welcome(self: &Rc<Self>, from: ReturnAddress, (visitor, inquiry): (Visitor, Inquiry)) {
        let (this, key) = (Rc::clone(self), (from.shard, from.conn));
        let visit = Rc::new(Visit::new(&self.common, from, visitor, inquiry));
        self.visits.borrow_mut().insert(key, Rc::clone(&visit));
        spawn_local(async move {
            let (_chore, dialect) = (this.common.chore(), visit.inquiry.endpoint.dialect());
            let outcome = this.services.serve(&visit).await;
            this.visits.borrow_mut().remove(&key);
            visit.finish(outcome.unwrap_or_else(|failure| dialect.refuse(failure)));
        });
    }
}
