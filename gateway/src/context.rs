//! What all services share. Every request that they make for a client goes through here, so none can
//! skip the checks on a publish, or the audit.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_core::lite::{Entry, Lite};
use millrace_core::{
    Answer, ApiError, BATCH_EVENTS_MAX, Broker, Caller, Delivery, ErrorCode, EventBuf, Events,
    Frame, Name, Parser, Request, Resource, Verb, missing,
};
use millrace_frontend::{
    Actor, Authenticator, Login, LoginAttempt, LoginError, Observer, Principal, Proxies,
    ReplyAddress, ResponsePart, StoredIdentity,
};
use rustls::ServerConfig;
use tokio::sync::{oneshot, watch};

use crate::config::Config;
use crate::core_client::CoreClient;
use crate::http_client::HttpClient;
use crate::payload::{CORRELATION_ID, unix_ms};
use crate::registry::Registry;
use crate::stats::Stats;

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);
/// A batch yields to other tasks after so many events.
const EVENTS_AT_ONCE: usize = 256;

pub(crate) type TlsSource = Box<dyn Fn() -> Option<Arc<ServerConfig>>>;
type GrpcAcceptor = Box<dyn Fn(TcpStream, Box<dyn Send>)>;

/// The state that all services share.
pub struct Context {
    /// The settings.
    pub config: Config,
    /// What all shards share.
    pub broker: Arc<Broker>,
    /// The way to the core for what the broker does on its own behalf. For a client, use [`Self::submit`].
    pub core: CoreClient,
    /// The way to webhooks and workers.
    pub http: HttpClient,
    /// The registry that all instances of a cluster share. Without a cluster it is the local one.
    pub registry: Rc<Registry>,
    /// The registry in this instance's data directory.
    pub local_registry: Rc<Registry>,
    /// The metrics.
    pub stats: Arc<Stats>,
    pub(crate) authenticator: RefCell<Authenticator>,
    pub(crate) observer: Observer,
    pub(crate) tls: TlsSource,
    /// The responses that the next turn sends to the shards.
    pub(crate) responses: RefCell<Vec<(ReplyAddress, ResponsePart)>>,
    pub(crate) is_draining: watch::Sender<bool>,
    /// How many guards of [`Self::delay_shutdown`] are alive.
    pub(crate) shutdown_delays: Cell<usize>,
    pub(crate) grpc_acceptor: OnceCell<GrpcAcceptor>,
}

impl Context {
    /// The largest event that the broker accepts.
    pub fn event_bytes_max(&self) -> usize {
        self.broker.config.event_bytes_max
    }

    /// Has `accept` called with each connection to the gRPC port, and a guard to drop when that closes.
    pub fn accept_grpc(&self, accept: impl Fn(TcpStream, Box<dyn Send>) + 'static) {
        assert!(self.grpc_acceptor.set(Box::new(accept)).is_ok(), "one service has the gRPC port");
    }

    /// The TLS configuration in force, if there is one.
    pub fn tls(&self) -> Option<Arc<ServerConfig>> {
        (self.tls)()
    }

    /// The authenticator, with the latest policy.
    fn authenticator(&self) -> RefMut<'_, Authenticator> {
        let mut authenticator = self.authenticator.borrow_mut();
        authenticator.refresh();
        authenticator
    }

    /// Finds the client behind `peer`, if that is a trusted proxy.
    pub fn client_address(&self, peer: SocketAddr, headers: &http::HeaderMap) -> SocketAddr {
        let values = headers.get_all(Proxies::HEADER).into_iter().map(http::HeaderValue::as_bytes);
        self.authenticator().proxies().client(peer, values)
    }

    /// Logs in a client that no shard has seen. `last` keeps its connection's latest login, which
    /// spares the check until the credential, the address or the policy changes.
    pub async fn login(
        &self,
        mut attempt: LoginAttempt<'_>,
        last: &RefCell<Option<Login>>,
    ) -> Result<Principal, ApiError> {
        if let Some(login) = &*last.borrow()
            && self.authenticator().covers(login, &attempt)
        {
            return Ok(login.principal().clone());
        }
        let first_try = self.authenticator().login(&attempt);
        let login = match first_try {
            Ok(login) => login,
            Err(LoginError::Refused(error)) => return Err(error),
            Err(LoginError::Pending(error, check)) => {
                let (sender, checked) = oneshot::channel();
                check(Box::new(|result| drop(sender.send(result))))?;
                checked.await.unwrap_or(Err(error))?;
                attempt.unix_ms = unix_ms();
                self.authenticator().login(&attempt).map_err(LoginError::into_error)?
            }
        };
        let principal = login.principal().clone();
        if self.authenticator().has_policy() {
            self.observer.on_login((&principal).into());
        }
        last.replace(Some(login));
        Ok(principal)
    }

    /// The present rights of a client that is no longer connected, if it still has any.
    pub fn restore(&self, identity: &StoredIdentity) -> Option<Caller> {
        self.authenticator().restore(identity, unix_ms())
    }

    /// Audits an error that no shard sees.
    pub fn observe_error(&self, caller: &Caller, peer: SocketAddr, error: &ApiError) {
        self.observer.on_error(Actor { caller, peer: Some(peer) }, error, false);
    }

    /// Whether clients must log in.
    pub fn has_access_rules(&self) -> bool {
        self.authenticator().has_policy()
    }

    /// Audits a delivery.
    pub fn observe_delivery(&self, caller: &Caller, delivery: &Delivery) {
        self.observer.on_deliveries(
            Actor { caller, peer: None },
            std::slice::from_ref(delivery),
            unix_ms(),
        );
    }

    /// Makes a request to the core for a client.
    pub async fn submit(
        self: &Rc<Self>,
        principal: &Principal,
        request: Request,
    ) -> Result<Answer, ApiError> {
        if let Some((_, events)) = request.events() {
            self.authenticator().check_publish(principal.peer, events)?;
        }
        self.submit_checked(principal, request).await
    }

    async fn submit_checked(
        self: &Rc<Self>,
        principal: &Principal,
        request: Request,
    ) -> Result<Answer, ApiError> {
        let charge = match &request {
            Request::RequestReply { event, .. } => {
                let account = self.broker.accounts.of(principal.caller.name());
                let bytes = Request::waiting_bytes(event) as u64;
                account.check(Resource::Memory, bytes)?;
                Some(account.charge(Resource::Memory, bytes))
            }
            _ => None,
        };
        let record = self.observer.on_request(principal.into(), &request);
        let answer = self.core.request(&principal.caller, request);
        if record.is_none() && charge.is_none() {
            return answer.await;
        }
        // A task of its own audits the request, and counts its memory, even if its client gives up.
        let (this, principal) = (Rc::clone(self), principal.clone());
        let audited = tokio::task::spawn_local(async move {
            let (answer, _charge) = (answer.await?, charge);
            record.into_iter().for_each(|it| this.observer.on_success((&principal).into(), *it));
            Ok(answer)
        });
        audited.await.map_err(|_| ApiError::draining())?
    }

    /// Publishes events with one request for each topic, which stores all of its events or none. If any
    /// event is malformed or forbidden, none is published.
    pub async fn publish_all(
        self: &Rc<Self>,
        principal: &Principal,
        events: impl Iterator<Item = Result<(Name, EventBuf), ApiError>>,
    ) -> Result<(), ApiError> {
        let mut by_topic = BTreeMap::new();
        for (index, event) in events.enumerate() {
            if index == BATCH_EVENTS_MAX {
                let message = format!("a batch may have {BATCH_EVENTS_MAX} events");
                return Err(ApiError::new(ErrorCode::TooLarge, message));
            }
            let (topic, event) = event?;
            by_topic.entry(topic).or_insert_with(|| Events::with_capacity(0)).push(&event);
            if index % EVENTS_AT_ONCE == EVENTS_AT_ONCE - 1 {
                tokio::task::yield_now().await;
            }
        }
        for (topic, events) in &by_topic {
            self.authenticator().check_publish(principal.peer, events.iter())?;
            principal.caller.check_events(Verb::Publish, topic, events.iter())?;
        }
        let publish =
            |(topic, events)| self.submit_checked(principal, Request::Publish { topic, events });
        let in_flight = stream::iter(by_topic).map(publish).buffer_unordered(EVENTS_AT_ONCE);
        in_flight.try_for_each(async |_| Ok(())).await
    }

    /// Hands a reply to the request that waits for it.
    pub async fn reply(
        self: &Rc<Self>,
        principal: &Principal,
        event: EventBuf,
    ) -> Result<(), ApiError> {
        let id = event.text_attribute(CORRELATION_ID).ok_or_else(|| missing(CORRELATION_ID))?;
        let correlation = Name::new(CORRELATION_ID, id)?;
        if let Answer::Count(0) =
            self.submit(principal, Request::Reply { correlation, event }).await?
        {
            return Err(ApiError::unknown_correlation());
        }
        Ok(())
    }

    /// Publishes an event that the broker has made for a client, and that therefore has no
    /// signature.
    pub async fn publish_unsigned(
        self: &Rc<Self>,
        principal: &Principal,
        topic: Name,
        event: EventBuf,
    ) -> Result<(), ApiError> {
        self.authenticator().check_publish(principal.peer, [][..].into())?;
        self.submit_checked(principal, Request::Publish { topic, events: event.into() })
            .await
            .map(drop)
    }

    /// Publishes a frame to a lite topic. `owner` is the user to note on its entry.
    pub async fn publish_frame(
        self: &Rc<Self>,
        principal: &Principal,
        lite: Lite,
        frame: &Frame<'_>,
        owner: Option<&str>,
    ) -> Result<(), ApiError> {
        let (parser, bytes_max) = (&mut Parser::default(), self.event_bytes_max());
        let mut entry = Entry::of_frame(parser, lite.name(), &frame.encode()?, bytes_max)?;
        owner.map_or(Ok(()), |owner| entry.set_owner(parser, owner))?;
        self.submit(principal, Request::PublishLite(Box::new((lite, entry)))).await.map(drop)
    }

    /// Publishes an event as a request, and returns its reply.
    pub async fn request_reply(
        self: &Rc<Self>,
        principal: &Principal,
        (topic, event): (Name, EventBuf),
        timeout_ms: u64,
    ) -> Result<EventBuf, ApiError> {
        let answer = self.submit(principal, Request::RequestReply { topic, event, timeout_ms });
        match self.unless_draining(answer).await?? {
            Answer::Reply(event) => Ok(event),
            other => unreachable!("a request was answered with {other:?}"),
        }
    }

    /// Returns an operator of the tenant with this name, which is empty for the default tenant.
    pub fn operator(&self, tenant: &str) -> Caller {
        Caller::operator((!tenant.is_empty()).then(|| self.broker.tenant(tenant)))
    }

    /// Whether this instance does the work that only one may do. In a cluster that is the leader,
    /// while it has its delivery lease.
    pub fn is_leader(&self) -> bool {
        let mut cluster = self.config.cluster.iter();
        cluster.all(|instance| instance.status.stats.is_leader.get() == 1)
            && self.broker.has_delivery_lease(self.core.now())
            && !self.is_draining()
    }

    /// Whether the broker is stopping.
    pub fn is_draining(&self) -> bool {
        *self.is_draining.borrow()
    }

    /// Waits for a future, but fails as soon as the broker is stopping.
    pub async fn unless_draining<T>(&self, wait: impl Future<Output = T>) -> Result<T, ApiError> {
        let mut is_draining = self.is_draining.subscribe();
        tokio::select! {
            biased;
            _ = is_draining.wait_for(|is_draining| *is_draining) => Err(ApiError::draining()),
            result = wait => Ok(result),
        }
    }

    /// Returns a guard that delays the broker's stop, for a few seconds at most, until it is
    /// dropped.
    pub fn delay_shutdown(&self) -> impl Drop {
        self.shutdown_delays.set(self.shutdown_delays.get() + 1);
        scopeguard::guard((), |()| {
            self.shutdown_delays.set(self.shutdown_delays.get() - 1);
            self.core.has_work.notify_one();
        })
    }

    pub(crate) fn respond(&self, to: ReplyAddress, part: ResponsePart) {
        self.responses.borrow_mut().push((to, part));
        self.core.has_work.notify_one();
    }
}

/// Calls `maintain` twice a second. An error is only logged, since the next call tries again.
pub fn start_maintenance<S: 'static>(
    service: &Rc<S>,
    maintain: impl AsyncFn(&Rc<S>) -> Result<(), ApiError> + 'static,
) {
    let service = Rc::clone(service);
    tokio::task::spawn_local(async move {
        loop {
            tokio::time::sleep(MAINTENANCE_INTERVAL).await;
            maintain(&service).await.unwrap_or_else(|error| tracing::debug!("{error}"));
        }
    });
}
