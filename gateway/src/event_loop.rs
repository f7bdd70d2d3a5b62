//! The gateway's loop. In each turn it takes its input, runs its core, and sends what there is to send.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use millrace_core::{Broker, ChangeReport, ChangeStep, ConnectionId, Message, Shard, ShardId};
use millrace_frontend::{
    Authenticator, GatewayMessage, HttpRequest, Observer, Principal, ReplyAddress, ResponsePart,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{LocalSet, spawn_local};

use crate::config::Config;
use crate::context::{Context, TlsSource};
use crate::core_client::CoreClient;
use crate::exchange::Exchange;
use crate::http_client::HttpClient;
use crate::registry::Registry;
use crate::service::{Handler, Services};
use crate::stats::Stats;

const FULL_QUEUE_RETRY: Duration = Duration::from_millis(1);
const SLEEP_MAX: Duration = Duration::from_secs(1);
/// How long running work gets when the broker stops. A push that is cut off is repeated later.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// Tokio's blocking threads only look up host names.
const BLOCKING_THREADS_MAX: usize = 64;

/// The gateway's queues to and from the other threads. No call blocks.
pub trait Mailboxes {
    /// A descriptor that becomes readable when input arrives after [`Self::may_sleep`].
    fn waker(&self) -> io::Result<OwnedFd>;
    /// Begins a turn, and takes all input.
    fn receive(&mut self) -> Vec<Input>;
    /// Sends the core's messages and the responses. Returns false if a queue was full, in which case
    /// the rest is sent by a later call.
    fn send(
        &mut self,
        messages: &mut [Vec<Message>],
        responses: Vec<(ReplyAddress, ResponsePart)>,
    ) -> bool;
    /// Returns false if input has arrived since the turn began.
    fn may_sleep(&self) -> bool;
    /// Reports that the gateway is ready for clients.
    fn report_started(&self);
    /// Reports that it has finished the work that was running at [`Input::Drain`].
    fn report_drained(&self);
}

/// What other threads send to the gateway.
pub enum Input {
    /// Messages for its core.
    Core(Vec<Message>),
    /// A step of a change of the policies, and where to report that it is done.
    Change(Box<ChangeStep>, mpsc::Sender<ChangeReport>),
    /// A forwarded request, or a signal about one.
    Frontend(GatewayMessage),
    /// A connection to the gRPC port, and a guard to drop when that closes.
    Grpc(TcpStream, Box<dyn Send>),
    /// Asks it to finish the running work, and to start none.
    Drain,
    /// Asks it to stop.
    Close,
}

/// All that the gateway's thread is given.
#[expect(missing_docs, reason = "the types say what the fields are")]
pub struct Gateway {
    pub config: Config,
    pub services: Services,
    /// A shard without logs.
    pub core: Shard<()>,
    pub broker: Arc<Broker>,
    pub authenticator: Authenticator,
    pub observer: Observer,
    /// Returns the TLS configuration in force, if there is one.
    pub tls: TlsSource,
    pub stats: Arc<Stats>,
    /// When the shards' clock was zero.
    pub started: Instant,
}

struct EventLoop {
    cx: Rc<Context>,
    handlers: Vec<Handler>,
    /// The requests that are being handled, by their connection.
    exchanges: RefCell<HashMap<(ShardId, ConnectionId), Rc<Exchange>>>,
}

impl Gateway {
    /// Runs until [`Input::Close`].
    pub fn run(self, mut mailboxes: impl Mailboxes) -> anyhow::Result<()> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.max_blocking_threads(BLOCKING_THREADS_MAX).enable_all().build()?;
        let result = LocalSet::new()
            .block_on(&runtime, async { self.start().await?.run(&mut mailboxes).await });
        runtime.shutdown_background();
        result
    }

    /// Returns when the services have the rows of the local registry.
    async fn start(self) -> anyhow::Result<Rc<EventLoop>> {
        let Self { config, services, core, broker, authenticator, observer, tls, stats, started } =
            self;
        let local_registry = Registry::local(config.registry_path.clone())?;
        let registry = match &config.cluster {
            Some(instance) => Registry::shared(Arc::clone(&instance.meta))?,
            None => Rc::clone(&local_registry),
        };
        let (responses, is_draining, shutdown_delays, grpc_acceptor) = Default::default();
        let cx = Rc::new(Context {
            core: CoreClient::new(core, started),
            http: HttpClient::new(config.allowed.clone(), Arc::clone(&stats)),
            authenticator: RefCell::new(authenticator),
            config,
            broker,
            registry,
            local_registry,
            observer,
            stats,
            tls,
            responses,
            is_draining,
            shutdown_delays,
            grpc_acceptor,
        });
        let handlers = services.start(&cx);
        cx.local_registry.refresh().await?;
        Ok(Rc::new(EventLoop { cx, handlers, exchanges: RefCell::default() }))
    }
}

impl EventLoop {
    async fn run(self: Rc<Self>, mailboxes: &mut impl Mailboxes) -> anyhow::Result<()> {
        #[allow(deprecated, reason = "it is unsound only with a descriptor that is not owned")]
        let waker = AsyncFd::with_interest(mailboxes.waker()?, Interest::READABLE)?;
        let (cx, mut drain_deadline) = (&self.cx, None);
        mailboxes.report_started();
        loop {
            for input in mailboxes.receive() {
                match input {
                    Input::Core(messages) => cx.core.receive(messages),
                    Input::Change(step, reports) => cx.core.shard().change(*step, reports),
                    Input::Frontend(GatewayMessage::Request(from, request)) => {
                        self.handle(from, *request)
                    }
                    Input::Frontend(GatewayMessage::Signal(shard, conn, signal)) => {
                        if let Some(exchange) = self.exchanges.borrow().get(&(shard, conn)) {
                            exchange.on_signal(signal);
                        }
                    }
                    Input::Grpc(stream, guard) => {
                        if let Some(accept) = cx.grpc_acceptor.get() {
                            accept(stream, guard);
                        }
                    }
                    Input::Drain => {
                        cx.is_draining.send_replace(true);
                        cx.core.shard().drain();
                        drain_deadline = Some(Instant::now() + DRAIN_TIMEOUT);
                    }
                    Input::Close => return Ok(()),
                }
            }
            let mut all_sent = true;
            let idle =
                cx.core.turn(|messages| all_sent = mailboxes.send(messages, cx.responses.take()));
            let is_done = all_sent && cx.shutdown_delays.get() == 0;
            if drain_deadline.take_if(|at| is_done || *at <= Instant::now()).is_some() {
                mailboxes.report_drained();
            }
            if idle.is_zero() || !mailboxes.may_sleep() {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                ready = waker.readable() => ready?.clear_ready(),
                () = cx.core.has_work.notified() => {}
                () = tokio::time::sleep(idle.min(if all_sent { SLEEP_MAX } else { FULL_QUEUE_RETRY })) => {}
            }
        }
    }

    /// Runs a request's handler in a task of its own.
    fn handle(self: &Rc<Self>, from: ReplyAddress, (principal, request): (Principal, HttpRequest)) {
        let (this, key) = (Rc::clone(self), (from.shard, from.conn));
        let exchange = Rc::new(Exchange::new(&self.cx, from, principal, request));
        self.exchanges.borrow_mut().insert(key, Rc::clone(&exchange));
        spawn_local(async move {
            let _shutdown_delay = this.cx.delay_shutdown();
            let result = this.handlers[exchange.request.handler](Rc::clone(&exchange)).await;
            this.exchanges.borrow_mut().remove(&key);
            exchange.finish(result.unwrap_or_else(exchange.request.error_format));
        });
    }
}
