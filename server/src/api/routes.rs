//! The table of HTTP routes. A handler is reached only through [`route`], and that only with the
//! gate's verdict in hand.

use std::sync::LazyLock;

use millrace_bridges::eventmesh::{Dialect, Endpoint, Inquiry};
use millrace_core::{ApiError, Fields, Parser};
use millrace_proto_http::Head;
use percent_encoding::percent_decode_str;

use super::admin::rows::Rendering;
use super::admin::{self, status};
use super::descriptions::OPEN_API;
use super::known::{Known, Refuse};
use super::pages::{self, BOARD, CLIENT, CONSOLE};
use super::traffic::{self, Call};
use super::{Action, Failure, Port, Reply, Site, descriptions, gate, lite, publish, requests};

/// The most that a request without an event may have: room for 20,000 delivery ids.
const CONTROL_BYTES_MAX: usize = 1 << 20;
/// What a reply's envelope may add to its event.
const ENVELOPE_BYTES_MAX: usize = 4096;
const GATEWAY_BYTES_MAX: usize = 64 << 10;

struct Route {
    port: Port,
    method: &'static str,
    /// One that ends in `/*` stands for a folder and the files in it. `{name}` is any one segment.
    path: &'static str,
    kind: Kind,
    handler: Handler,
}

#[derive(Clone, Copy)]
enum Handler {
    Own(fn(Call<'_>) -> Result<Action, Failure>),
    Bridge(Endpoint),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// It also takes HEAD.
    Read,
    /// Likewise, and it needs no credential.
    Public,
    /// Likewise, and it stays open to monitoring when the rest of the admin port is locked.
    Monitor,
    /// It never ends, so it takes no HEAD.
    Stream,
    Control,
    Event,
    Envelope,
    Batch,
    Gateway,
}

const fn on(
    port: Port,
    method: &'static str,
    path: &'static str,
    kind: Kind,
    handle: fn(Call<'_>) -> Result<Action, Failure>,
) -> Route {
    Route { port, method, path, kind, handler: Handler::Own(handle) }
}

const fn via(
    port: Port,
    method: &'static str,
    path: &'static str,
    kind: Kind,
    endpoint: Endpoint,
) -> Route {
    Route { port, method, path, kind, handler: Handler::Bridge(endpoint) }
}

#[rustfmt::skip]
const ROUTES: &[Route] = {
    use {Endpoint::*, Kind::*, Port::*};
    &[
        on(Traffic, "POST",   "/events/publish",           Event,    publish::publish),
        on(Traffic, "POST",   "/events/publish-batch",     Batch,    publish::publish_batch),
        on(Traffic, "POST",   "/events/subscribe",         Control,  |call| call.control(requests::subscribe)),
        on(Traffic, "POST",   "/events/unsubscribe",       Control,  |call| call.control(requests::unsubscribe)),
        on(Traffic, "GET",    "/events/poll",              Read,     traffic::poll),
        on(Traffic, "GET",    "/events/stream",            Stream,   traffic::stream),
        on(Traffic, "POST",   "/events/ack",               Control,  |call| call.control(requests::ack)),
        on(Traffic, "POST",   "/events/nack",              Control,  |call| call.control(requests::nack)),
        on(Traffic, "POST",   "/events/extend",            Control,  |call| call.control(requests::extend)),
        on(Traffic, "POST",   "/events/request",           Event,    traffic::request),
        on(Traffic, "POST",   "/events/reply",             Envelope, traffic::reply),
        on(Traffic, "GET",    "/feed",                     Stream,   traffic::feed),
        on(Traffic, "GET",    "/snapshot",                 Read,     traffic::snapshot),
        on(Traffic, "GET",    "/ws",                       Stream,   traffic::multiplex),
        on(Traffic, "POST",   "/events/lite/create",       Control,  lite::create),
        on(Traffic, "POST",   "/events/lite/publish",      Event,    lite::publish),
        on(Traffic, "POST",   "/events/lite/publish-bytes", Event,    lite::publish_frame),
        on(Traffic, "GET",    "/events/lite/poll",         Read,     |call| lite::poll(call, false)),
        on(Traffic, "GET",    "/events/lite/poll-bytes",   Read,     |call| lite::poll(call, true)),
        on(Traffic, "GET",    "/asyncapi.json",            Read,     descriptions::async_api),
        on(Traffic, "GET",    "/openapi.json",             Read,     |call| descriptions::open_api(&call, Traffic)),
        on(A2a,     "GET",    "/openapi.json",             Read,     |call| descriptions::open_api(&call, A2a)),
        on(Admin,   "GET",    "/openapi.json",             Read,     |call| descriptions::open_api(&call, Admin)),
        on(Traffic, "GET",    "/examples/price-board",     Read,     |call| pages::example(call.site, pages::redirect("price-board/"))),
        on(Traffic, "GET",    "/examples/price-board/*",   Read,     |call| pages::example(call.site, pages::file(BOARD, call.head.path))),
        on(Traffic, "GET",    "/clients/js/*",             Read,     |call| pages::example(call.site, pages::file(CLIENT, call.head.path))),
        on(Admin,   "GET",    "/admin/health",             Public,   |call| respond(status::health(call.site))),
        on(Admin,   "GET",    "/admin/ready",              Monitor,  |call| respond(status::readiness(call.site))),
        on(Admin,   "GET",    "/metrics",                  Monitor,  |call| respond(status::prometheus(call.site))),
        on(Admin,   "GET",    "/admin/metrics",            Read,     |call| respond(status::eventmesh_metrics(call.site))),
        on(Admin,   "GET",    "/admin/shards",             Read,     |call| respond(status::shards(call.site))),
        on(Admin,   "GET",    "/admin/cluster",            Read,     |call| respond(status::cluster(call.site))),
        on(Admin,   "GET",    "/admin/cluster/rules",      Read,     |call| respond(status::shared_rules(call.site))),
        on(Admin,   "PUT",    "/admin/cluster/rules",      Control,  |call| admin::share_rules(call.body)),
        on(Admin,   "GET",    "/admin/connections",        Read,     |call| admin::list_connections(&call.query)),
        on(Admin,   "GET",    "/admin/topics",             Read,     |call| admin::list(&call.query, Rendering::Topics)),
        on(Admin,   "DELETE", "/admin/topics",             Control,  |call| call.command(admin::delete_topic)),
        on(Admin,   "GET",    "/admin/topic",              Read,     |call| admin::list(&call.query, Rendering::Topic)),
        on(Admin,   "GET",    "/admin/subscriptions",      Read,     |call| admin::list(&call.query, Rendering::Subscriptions)),
        on(Admin,   "POST",   "/admin/subscriptions/seek", Control,  |call| call.command(admin::seek)),
        on(Admin,   "GET",    "/admin/offsets",            Read,     |call| admin::list(&call.query, Rendering::Offsets)),
        on(Admin,   "GET",    "/admin/clients",            Read,     |call| admin::list(&call.query, Rendering::Clients)),
        on(Admin,   "POST",   "/admin/client/reject",      Control,  |call| call.command(admin::reject_client)),
        on(Admin,   "GET",    "/admin/dlq/browse",         Read,     |call| admin::browse_letters(&call.query)),
        on(Admin,   "POST",   "/admin/dlq/replay",         Control,  |call| call.command(admin::replay_letters)),
        on(Admin,   "GET",    "/admin/ratelimit",          Read,     |call| admin::list(&call.query, Rendering::RateLimits)),
        on(Admin,   "PUT",    "/admin/ratelimit",          Control,  |call| call.command(admin::set_limit)),
        on(Admin,   "POST",   "/admin/ratelimit",          Control,  |call| call.command(admin::set_limit)),
        on(Admin,   "DELETE", "/admin/ratelimit",          Control,  |call| call.command(admin::remove_limit)),
        on(Admin,   "GET",    "/admin/tail",               Stream,   traffic::tail),
        on(Admin,   "POST",   "/admin/publish",            Event,    publish::publish),
        on(Admin,   "GET",    "/",                         Public,   |call| pages::redirect(format!("{}/console/", call.site.settings.context_path))),
        on(Admin,   "GET",    "/console",                  Public,   |_| pages::redirect("console/")),
        on(Admin,   "GET",    "/console/*",                Public,   |call| pages::file(CONSOLE, call.head.path)),

        via(Traffic, "POST",   "/agent/register",                                 Control,  RegisterAgent),
        via(Traffic, "POST",   "/agent/ready",                                    Control,  AgentReady),
        via(Traffic, "POST",   "/agent/heartbeat",                                Control,  AgentHeartbeat),
        via(Traffic, "POST",   "/agent/unregister",                               Control,  UnregisterAgent),
        via(Traffic, "POST",   "/session/open",                                   Control,  OpenSession),
        via(Traffic, "GET",    "/session/recommend",                              Read,     Recommend),
        via(Traffic, "POST",   "/session/close/{id}",                             Control,  CloseSession),
        via(Traffic, "POST",   "/session/stream/{id}",                            Event,    Turn),
        via(Traffic, "POST",   "/session/publish/{id}",                           Event,    PublishChunk),
        via(Traffic, "GET",    "/session/subscribe/{id}",                         Stream,   SubscribeToChunks),
        via(Traffic, "POST",   "/eventmesh/publish",                              Batch,    LegacyPublish),
        via(Traffic, "POST",   "/eventmesh/subscribe",                            Control,  LegacySubscribe),
        via(Traffic, "POST",   "/eventmesh/unsubscribe",                          Control,  LegacyUnsubscribe),
        via(Traffic, "POST",   "/eventmesh/subscribe/local",                      Control,  LocalSubscribe),
        via(Traffic, "POST",   "/eventmesh/unsubscribe/local",                    Control,  LocalUnsubscribe),
        via(Traffic, "POST",   "/",                                               Batch,    LegacyForm),
        via(Traffic, "POST",   "/admin/connector-workers/heartbeat",              Control,  WorkerHeartbeat),
        via(Traffic, "POST",   "/admin/connector-workers/leave",                  Control,  WorkerLeaves),
        via(Traffic, "GET",    "/connector/offset",                               Read,     GetOffset),
        via(Traffic, "POST",   "/connector/offset",                               Control,  SetOffset),
        via(Admin,   "GET",    "/admin/connectors",                               Read,     ListConnectors),
        via(Admin,   "POST",   "/admin/connectors",                               Control,  PutConnector),
        via(Admin,   "DELETE", "/admin/connectors",                               Control,  DeleteConnector),
        via(Admin,   "GET",    "/admin/connector-workers",                        Read,     ListWorkers),
        via(Admin,   "POST",   "/admin/connector-workers/register",               Control,  RegisterWorker),
        via(Admin,   "POST",   "/admin/connector-workers/heartbeat",              Control,  WorkerHeartbeat),
        via(Admin,   "POST",   "/admin/connector-workers/leave",                  Control,  WorkerLeaves),
        via(Admin,   "GET",    "/connector/offset",                               Read,     GetOffset),
        via(Admin,   "POST",   "/connector/offset",                               Control,  SetOffset),
        via(A2a,     "GET",    "/a2a/health",                                     Read,     GatewayHealth),
        via(A2a,     "POST",   "/a2a/tasks",                                      Gateway,  SubmitTask),
        via(A2a,     "GET",    "/a2a/tasks",                                      Read,     ListTasks),
        via(A2a,     "GET",    "/a2a/tasks/{id}",                                 Read,     GetTask),
        via(A2a,     "DELETE", "/a2a/tasks/{id}",                                 Gateway,  CancelTask),
        via(A2a,     "GET",    "/a2a/tasks/{id}/wait",                            Read,     AwaitTask),
        via(A2a,     "GET",    "/a2a/tasks/{id}/stream",                          Stream,   StreamTask),
        via(A2a,     "POST",   "/a2a/cards/card/{org}/{unit}/{agent}",            Gateway,  PutCard),
        via(A2a,     "GET",    "/a2a/cards/card/{org}/{unit}/{agent}",            Read,     GetCard),
        via(A2a,     "DELETE", "/a2a/cards/card/{org}/{unit}/{agent}",            Gateway,  DeleteCard),
        via(A2a,     "GET",    "/a2a/cards/list",                                 Read,     ListCards),
        via(A2a,     "GET",    "/a2a/agents",                                     Read,     ListCards),
        via(A2a,     "POST",   "/a2a/heartbeat",                                  Gateway,  CardHeartbeat),
        via(A2a,     "GET",    "/a2a/agents/{agent}/.well-known/agent-card.json", Read,     PublicCard),
        via(A2a,     "POST",   "/a2a/agents/{agent}",                             Envelope, Rpc),
    ]
};

/// The fields of each route, in the order of the table.
pub(super) static KNOWN: LazyLock<Vec<Known>> =
    LazyLock::new(|| ROUTES.iter().map(Route::known).collect());

/// `path` is as the table has it.
pub(super) fn serves(port: Port, method: &str, path: &str) -> bool {
    ROUTES
        .iter()
        .any(|it| it.port == port && it.path == path && it.method.eq_ignore_ascii_case(method))
}

fn respond(reply: Reply) -> Result<Action, Failure> {
    Ok(Action::Respond(reply))
}

impl Route {
    fn known(&self) -> Known {
        let is_for_eventmesh = match self.handler {
            Handler::Bridge(_) => self.port != Port::Admin || self.method == "POST",
            Handler::Own(_) => self
                .path
                .strip_prefix("/events/")
                .is_some_and(|it| !matches!(it, "nack" | "extend")),
        };
        let refuse = if is_for_eventmesh { Refuse::NearMisses } else { Refuse::All };
        let operation = &OPEN_API["paths"][self.path][self.method.to_lowercase()];
        let known = Known::of_route(&OPEN_API, operation, refuse);
        let is_command = matches!(
            (self.port, self.kind, self.handler),
            (Port::Admin, Kind::Control, Handler::Own(_))
        );
        if is_command { known.in_either_place() } else { known }
    }

    fn is_at(&self, path: &str) -> bool {
        match self.path.strip_suffix('*') {
            Some(folder) => path.strip_prefix(folder).is_some_and(|name| !name.contains('/')),
            None => self.path == path || (self.path.contains('{') && self.fits(path)),
        }
    }

    fn fits(&self, path: &str) -> bool {
        let (own, given) = (self.path.split('/'), path.split('/'));
        let fits = |(own, given): (&str, &str)| {
            own == given || (own.starts_with('{') && !given.is_empty())
        };
        own.clone().count() == given.clone().count() && own.zip(given).all(fits)
    }

    /// The segments of `path` that stand for its own in braces.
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
        [self.method]
            .into_iter()
            .chain(matches!(self.kind, Kind::Read | Kind::Public | Kind::Monitor).then_some("HEAD"))
    }
}

/// Where a request's head leads.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) port: Port,
    pub(crate) head: &'a Head<'a>,
    /// Without `millrace.context.path`, which a proxy may or may not have taken off.
    path: &'a str,
    route: Option<&'static Route>,
    /// The route's place in the table.
    number: usize,
}

impl<'a> Target<'a> {
    pub(crate) fn of(site: &Site, port: Port, head: &'a Head<'a>) -> Self {
        let prefix = Some(&*site.settings.context_path).filter(|prefix| !prefix.is_empty());
        let path = match prefix.and_then(|prefix| head.path.strip_prefix(prefix)) {
            Some("") => "/",
            // A prefix such as `/events` must not hide the routes that begin with it.
            Some(rest) if ROUTES.iter().any(|it| it.port == port && it.is_at(rest)) => rest,
            _ => head.path,
        };
        let is_it = |it: &Route| {
            it.port == port && it.is_at(path) && it.methods().any(|it| it == head.method)
        };
        let number = ROUTES.iter().position(is_it).unwrap_or(ROUTES.len());
        Self { port, head, path, route: ROUTES.get(number), number }
    }

    fn kind(&self) -> Option<Kind> {
        self.route.map(|route| route.kind)
    }

    /// A browser asks without its credential whether it may send that, and reaches no handler.
    fn is_preflight(&self) -> bool {
        self.head.method == "OPTIONS" && self.head.header("origin").is_some()
    }

    pub(crate) fn needs_credential(&self) -> bool {
        self.kind() != Some(Kind::Public) && !self.is_preflight()
    }

    pub(crate) fn is_for_monitoring(&self) -> bool {
        self.kind() == Some(Kind::Monitor)
    }

    pub(crate) fn is_publish(&self) -> bool {
        matches!(self.kind(), Some(Kind::Event | Kind::Batch))
    }

    /// How its refusals look.
    pub(crate) fn dialect(&self) -> Dialect {
        match self.route.map(|route| route.handler) {
            Some(Handler::Bridge(endpoint)) => endpoint.dialect(),
            _ if self.port == Port::A2a => Dialect::Gateway,
            _ => Dialect::Plain,
        }
    }

    fn handle(
        &self,
        site: &Site,
        route: &Route,
        body: &[u8],
        parser: &mut Parser,
    ) -> Result<Action, Failure> {
        let (head, known) = (self.head, &KNOWN[self.number]);
        let query = Fields::of_query(head.query);
        known.check_query(&query, route.method == "GET")?;
        match route.handler {
            Handler::Own(handle) => handle(Call { site, head, query, known, body, parser }),
            Handler::Bridge(endpoint) => {
                // The bridge says in its own words what is wrong with a body that is no object.
                let has_fields = known.has_body_fields() && route.kind != Kind::Envelope;
                if let Some(Ok(fields)) = has_fields.then(|| Fields::of_body(parser, body)) {
                    known.check_body(&fields)?;
                }
                self.visit(route, endpoint, body)
            }
        }
    }

    fn visit(&self, route: &Route, endpoint: Endpoint, body: &[u8]) -> Result<Action, Failure> {
        let header =
            |(name, value): (&str, _)| Some((name.into(), str::from_utf8(value).ok()?.into()));
        let inquiry = Inquiry {
            endpoint,
            params: route.params(self.path)?,
            query: self.head.query.into(),
            headers: self.head.headers().filter_map(header).collect(),
            body: body.into(),
            is_from_operator: self.port == Port::Admin,
        };
        Ok(Action::Visit {
            inquiry: Box::new(inquiry),
            is_publish: self.is_publish(),
            chunked: !self.head.http10,
        })
    }

    /// The largest body that the request may have, and the name of that limit.
    pub(crate) fn body_bytes_max(&self, site: &Site) -> (usize, &'static str) {
        let config = &site.broker.config;
        let batch = (config.batch_bytes_max(), "16 times millrace.message.size.max");
        match self.kind() {
            Some(Kind::Event) if self.path == "/events/publish" && publish::is_batch(self.head) => {
                batch
            }
            Some(Kind::Event) => (config.event_bytes_max, "millrace.message.size.max"),
            Some(Kind::Envelope) => (
                config.event_bytes_max + ENVELOPE_BYTES_MAX,
                "millrace.message.size.max and an envelope",
            ),
            Some(Kind::Batch) => batch,
            Some(Kind::Gateway) => (GATEWAY_BYTES_MAX, "the limit of the A2A gateway's own routes"),
            _ => (CONTROL_BYTES_MAX, "the limit for a request without an event"),
        }
    }

    fn without_route(&self) -> Result<Action, Failure> {
        let at_path = || ROUTES.iter().filter(|route| route.is_at(self.path));
        let methods: Vec<_> =
            at_path().filter(|it| it.port == self.port).flat_map(Route::methods).collect();
        if methods.is_empty() {
            return Err(Failure::new(
                404,
                "not_found",
                match at_path().next().map(|route| route.port) {
                    Some(Port::Admin) => "this route is on the admin port, eventmesh.admin.port",
                    Some(Port::Traffic) => "this route is on the traffic port, eventmesh.http.port",
                    Some(Port::A2a) => {
                        "this route is on the A2A gateway's port, eventmesh.a2a.port"
                    }
                    None => "there is no such route",
                },
            ));
        }
        if self.is_preflight() {
            return respond(gate::preflight());
        }
        let takes_events = at_path().any(|it| matches!(it.kind, Kind::Event | Kind::Batch));
        if let Some(reply) = publish::validation(self.head).filter(|_| takes_events) {
            return respond(reply);
        }
        let allow = methods.join(", ");
        Err(Failure::new(405, "method_not_allowed", format!("{} takes {allow}", self.path))
            .with_header("Allow", allow))
    }
}

pub(crate) fn route<'a>(
    site: &'a Site,
    target: Target<'a>,
    verdict: Result<(), Failure>,
    body: &'a [u8],
    parser: &'a mut Parser,
) -> Action {
    let Target { port, head, path, route, .. } = target;
    let outcome = gate::check_origin(site, port, head).and(verdict).and_then(|()| match route {
        Some(route) => target.handle(site, route, body, parser),
        None => target.without_route(),
    });
    outcome.unwrap_or_else(|failure| match path {
        "/events/poll" | "/events/lite/poll" | "/events/lite/poll-bytes" => {
            Action::RefuseSlowly(failure)
        }
        _ => Action::Refuse(failure.in_dialect(target.dialect())),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_openapi_description_has_exactly_the_routes_that_are_not_pages() {
        let is_page = |route: &&Route| {
            let folders = ["/console", "/examples/", "/clients/"];
            (route.method, route.path) == ("GET", "/")
                || folders.iter().any(|it| route.path.starts_with(it))
        };
        let served = ROUTES.iter().filter(|route| !is_page(route));
        let served = BTreeSet::from_iter(served.map(|it| (it.path, it.method.to_lowercase())));
        let paths = OPEN_API["paths"].as_object().unwrap();
        let described = paths.iter().flat_map(|(path, item)| {
            item.as_object().unwrap().keys().map(move |method| (&**path, method.clone()))
        });
        assert_eq!(BTreeSet::from_iter(described), served);
    }
}
