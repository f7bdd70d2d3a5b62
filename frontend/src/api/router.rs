//! The table of HTTP routes, and the way from a request's head to its handler.
//!
//! A handler is reached only through [`RouteMatch::handle`], which takes the result of the request's
//! authentication. So no route can be added that skips it.

use std::sync::{LazyLock, OnceLock};

use millrace_core::{ApiError, ErrorCode, Fields, Parser};
use millrace_proto_http::Head;
use percent_encoding::percent_decode_str;

use super::call::Call;
use super::descriptions::OPEN_API;
use super::known_fields::{KnownFields, Strictness};
use super::{Action, cors, messages, publish, routes};
use crate::config::{Config, Port};
use crate::forward::HttpRequest;
use crate::response::{ErrorFormat, Response};

/// The largest body of a request without an event. It has room for 20,000 delivery ids.
const CONTROL_BYTES_MAX: usize = 1 << 20;
/// What a reply's envelope may add to its event.
const ENVELOPE_BYTES_MAX: usize = 4096;
const A2A_CONTROL_BYTES_MAX: usize = 64 << 10;

/// All HTTP routes. It starts with the front end's own, and other crates add theirs before it is shared.
pub struct RouteTable {
    routes: Vec<Route>,
    /// Indexed by [`Port`].
    error_formats: [ErrorFormat; 3],
}

/// One method on one path of one port.
pub struct Route {
    port: Port,
    method: &'static str,
    /// A path that ends in `/*` matches a folder and the files in it. `{name}` matches any one segment.
    path: &'static str,
    kind: RouteKind,
    handler: Handler,
    strictness: Strictness,
    error_format: Option<ErrorFormat>,
    only_waits: bool,
    known_fields: OnceLock<KnownFields>,
}

type LocalHandler = Box<dyn Fn(Call<'_>) -> Result<Action, ApiError> + Send + Sync>;

enum Handler {
    /// Runs on the shard that has the connection.
    Local(LocalHandler),
    /// The gateway's handler with this number.
    Gateway(usize),
}

/// Decides whether a route takes `HEAD`, whether it needs a credential, and how large its body may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RouteKind {
    /// A `GET` that also takes `HEAD`.
    Read,
    /// A read that needs no credential.
    Public,
    /// A read that stays open to monitoring when the rest of the admin port is locked.
    Monitor,
    /// A read whose errors are held back a moment, because its clients retry at once.
    Poll,
    /// A `GET` whose response never ends, so it takes no `HEAD`.
    Stream,
    /// A request whose body has no event.
    Control,
    /// An operator's control request, whose fields may be in the query or in the body.
    Command,
    /// A control request of the A2A service, which has a lower size limit.
    A2aControl,
    /// A publish of one event.
    Event,
    /// A publish of one event, or of a batch if its content type says so.
    EventOrBatch,
    /// A publish of a batch.
    Batch,
    /// A request with one event inside other fields.
    Envelope,
}

impl Default for RouteTable {
    fn default() -> Self {
        let mut table = Self { routes: Vec::new(), error_formats: [Response::of_error; 3] };
        routes::add_all(&mut table);
        table
    }
}

impl RouteTable {
    pub(super) fn add(
        &mut self,
        port: Port,
        method: &'static str,
        path: &'static str,
        kind: RouteKind,
        handler: impl Fn(Call<'_>) -> Result<Action, ApiError> + Send + Sync + 'static,
    ) -> &mut Route {
        self.push(port, method, path, kind, Handler::Local(Box::new(handler)))
    }

    /// Adds a route whose handler is given the path, and responds at once. It runs on a shard, so it must not block.
    pub fn add_page(
        &mut self,
        port: Port,
        method: &'static str,
        path: &'static str,
        kind: RouteKind,
        handler: impl Fn(&str) -> Result<Response, ApiError> + Send + Sync + 'static,
    ) -> &mut Route {
        self.add(port, method, path, kind, move |call| handler(call.path).map(Action::Respond))
    }

    /// Adds a route whose requests are forwarded to the gateway's handler with this number.
    pub fn add_forwarded(
        &mut self,
        port: Port,
        method: &'static str,
        path: &'static str,
        kind: RouteKind,
        handler: usize,
    ) -> &mut Route {
        self.push(port, method, path, kind, Handler::Gateway(handler))
    }

    /// Sets the error format of a port's routes that have none of their own, and of its unknown paths.
    pub fn set_error_format(&mut self, port: Port, format: ErrorFormat) {
        self.error_formats[port as usize] = format;
    }

    /// Parses the API's descriptions now, which would otherwise delay the first request by some milliseconds.
    pub fn prepare(&self) {
        self.routes.iter().for_each(|route| _ = route.known_fields());
        LazyLock::force(&messages::KNOWN_FIELDS);
    }

    /// The method and the path of each route.
    pub fn paths(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.routes.iter().map(|route| (route.method, route.path))
    }

    fn push(
        &mut self,
        port: Port,
        method: &'static str,
        path: &'static str,
        kind: RouteKind,
        handler: Handler,
    ) -> &mut Route {
        self.routes.push(Route {
            port,
            method,
            path,
            kind,
            handler,
            strictness: Strictness::Strict,
            error_format: None,
            only_waits: false,
            known_fields: OnceLock::new(),
        });
        self.routes.last_mut().expect("it was just added")
    }

    /// Whether a route was added with exactly this path.
    pub(super) fn has(&self, port: Port, method: &str, path: &str) -> bool {
        self.routes
            .iter()
            .any(|it| it.port == port && it.path == path && it.method.eq_ignore_ascii_case(method))
    }

    pub(crate) fn find<'a>(
        &'a self,
        config: &'a Config,
        port: Port,
        head: &'a Head<'a>,
    ) -> RouteMatch<'a> {
        let on_port = || self.routes.iter().filter(|route| route.port == port);
        let prefix = Some(&*config.context_path).filter(|prefix| !prefix.is_empty());
        let path = match prefix.and_then(|prefix| head.path.strip_prefix(prefix)) {
            Some("") => "/",
            // A prefix such as `/events` must not hide the routes that begin with it.
            Some(rest) if on_port().any(|route| route.matches(rest)) => rest,
            _ => head.path,
        };
        let route =
            on_port().find(|it| it.matches(path) && it.methods().any(|it| it == head.method));
        RouteMatch { port, head, config, table: self, path, route }
    }
}

impl Route {
    /// Refuses only the unknown fields that look like a misspelling of a known one. EventMesh's
    /// clients send fields that mean nothing here.
    pub fn lenient(&mut self) -> &mut Self {
        self.strictness = Strictness::Lenient;
        self
    }

    /// Sets how the route renders its errors, including those of authentication.
    pub fn errors(&mut self, format: ErrorFormat) -> &mut Self {
        self.error_format = Some(format);
        self
    }

    /// Says that a forwarded request only waits, so that it ends when its client closes its half.
    pub fn only_waits(&mut self) -> &mut Self {
        self.only_waits = true;
        self
    }

    fn known_fields(&self) -> &KnownFields {
        self.known_fields.get_or_init(|| {
            let operation = &OPEN_API["paths"][self.path][self.method.to_lowercase()];
            let known = KnownFields::of_route(&OPEN_API, operation, self.strictness);
            if self.kind == RouteKind::Command { known.in_either_place() } else { known }
        })
    }

    fn matches(&self, path: &str) -> bool {
        match self.path.strip_suffix('*') {
            Some(folder) => path.strip_prefix(folder).is_some_and(|name| !name.contains('/')),
            None => self.path == path || (self.path.contains('{') && self.matches_segments(path)),
        }
    }

    fn matches_segments(&self, path: &str) -> bool {
        let (own, given) = (self.path.split('/'), path.split('/'));
        let matches = |(own, given): (&str, &str)| {
            own == given || (own.starts_with('{') && !given.is_empty())
        };
        own.clone().count() == given.clone().count() && own.zip(given).all(matches)
    }

    /// Decodes the segments of `path` that match those in braces.
    fn params(&self, path: &str) -> Result<Vec<String>, ApiError> {
        let segments =
            self.path.split('/').zip(path.split('/')).filter(|(own, _)| own.starts_with('{'));
        let decoded =
            segments.map(|(_, given)| percent_decode_str(given).decode_utf8().map(String::from));
        decoded
            .collect::<Result<_, _>>()
            .map_err(|_| ApiError::parameter("the path must be UTF-8 once it is decoded"))
    }

    fn methods(&self) -> impl Iterator<Item = &'static str> {
        use RouteKind::{Monitor, Poll, Public, Read};
        let takes_head = matches!(self.kind, Read | Public | Monitor | Poll);
        [self.method].into_iter().chain(takes_head.then_some("HEAD"))
    }

    fn is_publish(&self) -> bool {
        matches!(self.kind, RouteKind::Event | RouteKind::EventOrBatch | RouteKind::Batch)
    }
}

/// A request's head, with the route that it leads to, if there is one.
#[derive(Clone, Copy)]
pub(crate) struct RouteMatch<'a> {
    pub(crate) port: Port,
    pub(crate) head: &'a Head<'a>,
    config: &'a Config,
    table: &'a RouteTable,
    /// The path without `millrace.context.path`, which a proxy may or may not have removed.
    path: &'a str,
    route: Option<&'a Route>,
}

impl RouteMatch<'_> {
    fn kind(&self) -> Option<RouteKind> {
        self.route.map(|route| route.kind)
    }

    /// A browser asks, without its credential, whether it may send a request. That reaches no handler.
    fn is_preflight(&self) -> bool {
        self.head.method == "OPTIONS" && self.head.header("origin").is_some()
    }

    pub(crate) fn needs_credential(&self) -> bool {
        self.kind() != Some(RouteKind::Public) && !self.is_preflight()
    }

    pub(crate) fn is_for_monitoring(&self) -> bool {
        self.kind() == Some(RouteKind::Monitor)
    }

    pub(crate) fn is_publish(&self) -> bool {
        self.route.is_some_and(Route::is_publish)
    }

    pub(crate) fn error_format(&self) -> ErrorFormat {
        let own = self.route.and_then(|route| route.error_format);
        own.unwrap_or(self.table.error_formats[self.port as usize])
    }

    /// The largest body that the request may have, and the name of that limit.
    pub(crate) fn body_bytes_max(&self) -> (usize, &'static str) {
        let config = &self.config.broker.config;
        let batch = (config.batch_bytes_max(), "16 times millrace.message.size.max");
        match self.kind() {
            Some(RouteKind::Batch) => batch,
            Some(RouteKind::EventOrBatch) if publish::is_batch(self.head) => batch,
            Some(RouteKind::Event | RouteKind::EventOrBatch) => {
                (config.event_bytes_max, "millrace.message.size.max")
            }
            Some(RouteKind::Envelope) => (
                config.event_bytes_max + ENVELOPE_BYTES_MAX,
                "millrace.message.size.max and an envelope",
            ),
            Some(RouteKind::A2aControl) => {
                (A2A_CONTROL_BYTES_MAX, "the limit of the A2A gateway's own routes")
            }
            _ => (CONTROL_BYTES_MAX, "the limit for a request without an event"),
        }
    }

    /// Runs the route's handler, unless `checked` is an error: that of the login, or of the body's encoding.
    pub(crate) fn handle(
        &self,
        checked: Result<(), ApiError>,
        body: &[u8],
        parser: &mut Parser,
    ) -> Action {
        let checked = cors::check_origin(self.config, self.port, self.head).and(checked);
        let result = checked.and_then(|()| match self.route {
            Some(route) => self.call(route, body, parser),
            None => self.without_route().map(Action::Respond),
        });
        result.unwrap_or_else(|error| {
            if self.at_path().any(|route| route.kind == RouteKind::Poll) {
                Action::RefuseLater(error)
            } else {
                Action::Respond(self.error_format()(error))
            }
        })
    }

    fn call(&self, route: &Route, body: &[u8], parser: &mut Parser) -> Result<Action, ApiError> {
        let Self { port, head, config, table: routes, path, .. } = *self;
        let (query, known) = (Fields::of_query(head.query), route.known_fields());
        known.check_query(&query, route.method == "GET")?;
        let handler = match &route.handler {
            Handler::Local(handler) => {
                return handler(Call {
                    config,
                    routes,
                    port,
                    head,
                    path,
                    query,
                    known,
                    body,
                    parser,
                });
            }
            Handler::Gateway(handler) => *handler,
        };
        // If the body is not an object, the gateway's handler has its own error for that.
        let has_fields = known.has_body_fields() && route.kind != RouteKind::Envelope;
        if let Some(Ok(fields)) = has_fields.then(|| Fields::of_body(parser, body)) {
            known.check_body(&fields)?;
        }
        let text_header =
            |(name, value): (&str, _)| Some((name.into(), str::from_utf8(value).ok()?.into()));
        let request = Box::new(HttpRequest {
            handler,
            error_format: self.error_format(),
            params: route.params(path)?,
            query: head.query.into(),
            headers: head.headers().filter_map(text_header).collect(),
            body: body.into(),
            is_from_operator: port == Port::Admin,
        });
        let (is_publish, only_waits) = (route.is_publish(), route.only_waits);
        Ok(Action::Forward { request, is_publish, only_waits, chunked: !head.http10 })
    }

    /// The routes that have this path, with any method and on any port.
    fn at_path(&self) -> impl Iterator<Item = &Route> {
        self.table.routes.iter().filter(|route| route.matches(self.path))
    }

    fn without_route(&self) -> Result<Response, ApiError> {
        let methods: Vec<_> =
            self.at_path().filter(|it| it.port == self.port).flat_map(Route::methods).collect();
        if methods.is_empty() {
            let message = match self.at_path().next().map(|route| route.port) {
                Some(Port::Admin) => "this route is on the admin port, eventmesh.admin.port",
                Some(Port::Traffic) => "this route is on the traffic port, eventmesh.http.port",
                Some(Port::A2a) => "this route is on the A2A gateway's port, eventmesh.a2a.port",
                None => "there is no such route",
            };
            return Err(ApiError::new(ErrorCode::NotFound, message));
        }
        if self.is_preflight() {
            return Ok(cors::preflight());
        }
        if self.at_path().any(Route::is_publish)
            && let Some(response) = publish::validation(self.head)
        {
            return Ok(response);
        }
        let allow = methods.join(", ");
        let error =
            ApiError::new(ErrorCode::MethodNotAllowed, format!("{} takes {allow}", self.path));
        Ok(Response { header: Some(("Allow", allow)), ..self.error_format()(error) })
    }
}
