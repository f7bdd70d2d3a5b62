//! The table of HTTP routes. A handler is reached only through [`route`], and that only with the
//! gate's verdict in hand.

use millrace_core::Parser;
use millrace_proto_http::Head;

use super::admin::rows::Rendering;
use super::admin::{self, status};
use super::fields::Fields;
use super::pages::{self, BOARD, CLIENT, CONSOLE};
use super::traffic::{self, Call};
use super::{Action, Failure, Port, Reply, Site, gate, requests};

/// The most that a request without an event may have: room for 20,000 delivery ids.
const CONTROL_BYTES_MAX: usize = 1 << 20;
/// What a reply's envelope may add to its event.
const ENVELOPE_BYTES_MAX: usize = 4096;

struct Route {
    port: Port,
    method: &'static str,
    /// One that ends in `/*` stands for a folder and the files in it.
    path: &'static str,
    kind: Kind,
    handle: fn(Call<'_>) -> Result<Action, Failure>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// It also takes HEAD.
    Read,
    /// Likewise, and it needs no credential.
    Public,
    /// It takes deliveries or never ends, so HEAD would do harm.
    Consume,
    Control,
    Event,
    Envelope,
    Batch,
}

const fn on(
    port: Port,
    method: &'static str,
    path: &'static str,
    kind: Kind,
    handle: fn(Call<'_>) -> Result<Action, Failure>,
) -> Route {
    Route { port, method, path, kind, handle }
}

#[rustfmt::skip]
const ROUTES: &[Route] = {
    use {Kind::*, Port::*};
    &[
        on(Traffic, "POST",   "/events/publish",           Event,    traffic::publish),
        on(Traffic, "POST",   "/events/publish-batch",     Batch,    traffic::publish_batch),
        on(Traffic, "POST",   "/events/subscribe",         Control,  |call| call.control(requests::subscribe)),
        on(Traffic, "POST",   "/events/unsubscribe",       Control,  |call| call.control(requests::unsubscribe)),
        on(Traffic, "GET",    "/events/poll",              Consume,  traffic::poll),
        on(Traffic, "GET",    "/events/stream",            Consume,  traffic::stream),
        on(Traffic, "POST",   "/events/ack",               Control,  |call| call.control(requests::ack)),
        on(Traffic, "POST",   "/events/nack",              Control,  |call| call.control(requests::nack)),
        on(Traffic, "POST",   "/events/request",           Event,    traffic::request),
        on(Traffic, "POST",   "/events/reply",             Envelope, traffic::reply),
        on(Traffic, "GET",    "/feed",                     Consume,  traffic::feed),
        on(Traffic, "GET",    "/snapshot",                 Consume,  traffic::snapshot),
        on(Traffic, "GET",    "/ws",                       Consume,  traffic::multiplex),
        on(Traffic, "GET",    "/examples/price-board",     Read,     |call| pages::example(call.site, pages::redirect("price-board/"))),
        on(Traffic, "GET",    "/examples/price-board/*",   Read,     |call| pages::example(call.site, pages::file(BOARD, call.head.path))),
        on(Traffic, "GET",    "/clients/js/*",             Read,     |call| pages::example(call.site, pages::file(CLIENT, call.head.path))),
        on(Admin,   "GET",    "/admin/health",             Public,   |call| respond(status::health(call.site))),
        on(Admin,   "GET",    "/admin/ready",              Read,     |call| respond(status::readiness(call.site))),
        on(Admin,   "GET",    "/metrics",                  Read,     |call| respond(status::prometheus(call.site))),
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
        on(Admin,   "GET",    "/admin/tail",               Consume,  traffic::tail),
        on(Admin,   "POST",   "/admin/publish",            Event,    traffic::publish),
        on(Admin,   "GET",    "/",                         Public,   |call| pages::redirect(format!("{}/console/", call.site.settings.context_path))),
        on(Admin,   "GET",    "/console",                  Public,   |_| pages::redirect("console/")),
        on(Admin,   "GET",    "/console/*",                Public,   |call| pages::file(CONSOLE, call.head.path)),
    ]
};

fn respond(reply: Reply) -> Result<Action, Failure> {
    Ok(Action::Respond(reply))
}

impl Route {
    fn is_at(&self, path: &str) -> bool {
        match self.path.strip_suffix('*') {
            Some(folder) => path.strip_prefix(folder).is_some_and(|name| !name.contains('/')),
            None => self.path == path,
        }
    }

    fn methods(&self) -> impl Iterator<Item = &'static str> {
        [self.method]
            .into_iter()
            .chain(matches!(self.kind, Kind::Read | Kind::Public).then_some("HEAD"))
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
        let is_it = |it: &&Route| {
            it.port == port && it.is_at(path) && it.methods().any(|it| it == head.method)
        };
        Self { port, head, path, route: ROUTES.iter().find(is_it) }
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

    pub(crate) fn is_publish(&self) -> bool {
        matches!(self.kind(), Some(Kind::Event | Kind::Batch))
    }

    /// The largest body that the request may have, and the name of that limit.
    pub(crate) fn body_bytes_max(&self, site: &Site) -> (usize, &'static str) {
        let config = &site.broker.config;
        match self.kind() {
            Some(Kind::Event) => (config.event_bytes_max, "millrace.message.size.max"),
            Some(Kind::Envelope) => (
                config.event_bytes_max + ENVELOPE_BYTES_MAX,
                "millrace.message.size.max and an envelope",
            ),
            Some(Kind::Batch) => (config.batch_bytes_max(), "16 times millrace.message.size.max"),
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
                    None => "there is no such route",
                },
            ));
        }
        if self.is_preflight() {
            return respond(gate::preflight());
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
    let Target { port, head, path, route } = target;
    let outcome = gate::check_origin(site, port, head).and(verdict).and_then(|()| match route {
        Some(route) => {
            (route.handle)(Call { site, head, query: Fields::of_query(head.query), body, parser })
        }
        None => target.without_route(),
    });
    outcome.unwrap_or_else(if path == "/events/poll" {
        Action::RefuseSlowly
    } else {
        Action::Refuse
    })
}
