//! The table of HTTP routes. Every request passes the gate before it reaches one.

use millrace_core::{Draft, Name, Offset, Parser, Refusal, Request};
use millrace_proto_http::Head;

use super::fields::{Fields, missing};
use super::requests::{self, Parsed};
use super::{Action, Failure, Port, Reply, Shape, Site, Transport, admin, examples, gate};

/// The most that a request without an event may have: room for 20,000 delivery ids.
const CONTROL_BYTES_MAX: usize = 1 << 20;
/// What a reply's envelope may add to its event.
const ENVELOPE_BYTES_MAX: usize = 4096;
const POLL_EVENTS_MAX: i64 = 10_000;
const POLL_TIMEOUT_MS_MAX: i64 = 10 * 60 * 1000;
const LETTERS_MAX: usize = 100_000;

struct Route {
    port: Port,
    path: &'static str,
    kind: Kind,
    handle: fn(Call<'_>) -> Result<Action, Failure>,
}

/// A route's method, and what its body may be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// GET or HEAD.
    Read,
    /// GET alone, since it takes deliveries or never ends.
    Consume,
    Control,
    Event,
    Envelope,
    Batch,
}

struct Call<'a> {
    site: &'a Site,
    head: &'a Head<'a>,
    query: Fields<'a>,
    body: &'a [u8],
    parser: &'a mut Parser,
}

#[rustfmt::skip]
const ROUTES: &[Route] = {
    use {Kind::*, Port::*, examples::*};
    &[
        Route { port: Traffic, kind: Event,    path: "/events/publish",       handle: publish },
        Route { port: Traffic, kind: Batch,    path: "/events/publish-batch", handle: publish_batch },
        Route { port: Traffic, kind: Control,  path: "/events/subscribe",     handle: subscribe },
        Route { port: Traffic, kind: Control,  path: "/events/unsubscribe",   handle: |call| control(call, requests::unsubscribe) },
        Route { port: Traffic, kind: Consume,  path: "/events/poll",          handle: poll },
        Route { port: Traffic, kind: Consume,  path: "/events/stream",        handle: stream },
        Route { port: Traffic, kind: Control,  path: "/events/ack",           handle: |call| control(call, requests::ack) },
        Route { port: Traffic, kind: Control,  path: "/events/nack",          handle: |call| control(call, requests::nack) },
        Route { port: Traffic, kind: Event,    path: "/events/request",       handle: request },
        Route { port: Traffic, kind: Envelope, path: "/events/reply",         handle: reply },
        Route { port: Traffic, kind: Consume,  path: "/feed",                 handle: feed },
        Route { port: Traffic, kind: Consume,  path: "/snapshot",             handle: snapshot },
        Route { port: Traffic, kind: Consume,  path: "/ws",                   handle: multiplex },
        Route { port: Traffic, kind: Read,     path: "/examples/price-board",           handle: |call| examples::redirect(call.site) },
        Route { port: Traffic, kind: Read,     path: "/examples/price-board/",          handle: |call| file(call.site, HTML, BOARD) },
        Route { port: Traffic, kind: Read,     path: "/examples/price-board/board.js",  handle: |call| file(call.site, SCRIPT, BOARD_SCRIPT) },
        Route { port: Traffic, kind: Read,     path: "/examples/price-board/board.css", handle: |call| file(call.site, STYLE, BOARD_STYLE) },
        Route { port: Traffic, kind: Read,     path: "/clients/js/millrace.js",         handle: |call| file(call.site, SCRIPT, CLIENT) },
        Route { port: Admin,   kind: Read,     path: gate::HEALTH_PATH,       handle: |call| Ok(Action::Respond(admin::health(call.site))) },
        Route { port: Admin,   kind: Read,     path: "/metrics",              handle: |call| Ok(Action::Respond(admin::metrics(call.site))) },
        Route { port: Admin,   kind: Read,     path: "/admin/dlq/browse",     handle: browse_letters },
        Route { port: Admin,   kind: Control,  path: "/admin/dlq/replay",     handle: replay_letters },
    ]
};

fn find(port: Port, head: &Head<'_>) -> Option<&'static Route> {
    ROUTES.iter().find(|route| route.port == port && route.path == head.path)
}

/// The largest body that the request may have, and the name of that limit.
pub(crate) fn body_bytes_max(site: &Site, port: Port, head: &Head<'_>) -> (usize, &'static str) {
    let config = &site.broker.config;
    match find(port, head).map(|route| route.kind) {
        Some(Kind::Event) => (config.event_bytes_max, "millrace.message.size.max"),
        Some(Kind::Envelope) => (
            config.event_bytes_max + ENVELOPE_BYTES_MAX,
            "millrace.message.size.max and an envelope",
        ),
        Some(Kind::Batch) => (config.batch_bytes_max(), "16 times millrace.message.size.max"),
        _ => (CONTROL_BYTES_MAX, "the limit for a request without an event"),
    }
}

pub(crate) fn route<'a>(
    site: &'a Site,
    port: Port,
    head: &'a Head<'a>,
    body: &'a [u8],
    parser: &'a mut Parser,
) -> Action {
    let route = find(port, head);
    let mut dispatch = move || {
        gate::check(site, port, head)?;
        let route = route.ok_or_else(|| not_found(head))?;
        let allow: &[_] = match (route.kind, head.method) {
            (_, "OPTIONS") if head.header("origin").is_some() => {
                return Ok(Action::Respond(gate::preflight()));
            }
            (Kind::Read, "GET" | "HEAD")
            | (Kind::Consume, "GET")
            | (Kind::Control | Kind::Event | Kind::Envelope | Kind::Batch, "POST") => {
                return (route.handle)(Call {
                    site,
                    head,
                    query: Fields::of_query(head.query),
                    body,
                    parser,
                });
            }
            (Kind::Read, _) => &[("Allow", "GET, HEAD")],
            (Kind::Consume, _) => &[("Allow", "GET")],
            _ => &[("Allow", "POST")],
        };
        Err(Failure::new(405, "method_not_allowed", format!("{} takes {}", route.path, allow[0].1))
            .with_headers(allow))
    };
    dispatch().unwrap_or_else(|failure| match head.path {
        "/events/poll" => Action::RefuseSlowly(failure),
        _ => Action::Respond(failure.into()),
    })
}

fn not_found(head: &Head<'_>) -> Failure {
    let message = match ROUTES.iter().find(|route| route.path == head.path).map(|route| route.port)
    {
        Some(Port::Admin) => "this route is on the admin port, eventmesh.admin.port",
        Some(Port::Traffic) => "this route is on the traffic port, eventmesh.http.port",
        None => "there is no such route",
    };
    Failure::new(404, "not_found", message)
}

fn act(parsed: Parsed) -> Result<Action, Failure> {
    let (request, shape) = parsed?;
    Ok(Action::Request(request, shape))
}

fn control(call: Call<'_>, parse: fn(&Fields<'_>) -> Parsed) -> Result<Action, Failure> {
    act(parse(&Fields::of_body(call.parser, call.body)?))
}

impl Call<'_> {
    fn attribute_headers(&self) -> impl Iterator<Item = (&str, &[u8])> {
        attribute_headers(self.head)
    }

    /// Any content type but CloudEvents' own can be that of the data, so the headers decide.
    fn is_binary_mode(&self) -> bool {
        const STRUCTURED: &[u8] = b"application/cloudevents";
        let content_type =
            self.head.header("content-type").and_then(|value| value.get(..STRUCTURED.len()));
        self.attribute_headers().next().is_some()
            && !content_type.is_some_and(|start| start.eq_ignore_ascii_case(STRUCTURED))
    }

    fn event(&mut self) -> Result<Draft, Refusal> {
        if !self.is_binary_mode() {
            return Draft::new(
                self.parser.parse(self.body)?,
                self.site.broker.config.event_bytes_max,
            );
        }
        let content_type = self
            .head
            .header("content-type")
            .filter(|value| !value.is_empty())
            .map(String::from_utf8_lossy);
        Draft::from_binary(
            self.parser,
            attribute_headers(self.head),
            content_type.as_deref(),
            self.body,
        )
    }
}

fn attribute_headers<'a>(head: &Head<'a>) -> impl Iterator<Item = (&'a str, &'a [u8])> {
    head.headers().filter_map(|(name, value)| {
        let (prefix, attribute) = name.split_at_checked(3)?;
        prefix.eq_ignore_ascii_case("ce-").then_some((attribute, value))
    })
}

fn publish(mut call: Call<'_>) -> Result<Action, Failure> {
    act(requests::publish(call.query.topic()?, call.event()?))
}

fn publish_batch(call: Call<'_>) -> Result<Action, Failure> {
    let topic = call.query.topic()?;
    let events =
        Draft::batch(call.parser.parse(call.body)?, call.site.broker.config.event_bytes_max)?;
    Ok(match events.len() {
        0 => Action::Respond(Reply::json(202, br#"{"status":"accepted","count":0}"#.into())),
        count => Action::Request(Request::Publish { topic, events }, Shape::Batch { count }),
    })
}

fn subscribe(call: Call<'_>) -> Result<Action, Failure> {
    control(call, |fields| {
        Ok((Request::Subscribe(requests::subscription(fields)?), Shape::Subscribe))
    })
}

fn poll(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Poll {
        client: call.query.name("clientId")?,
        max: call.query.clamped("max", 1..=POLL_EVENTS_MAX, 100)? as usize,
        timeout_ms: call.query.clamped("timeoutMs", 0..=POLL_TIMEOUT_MS_MAX, 1000)?,
    })
}

fn stream(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Stream {
        client: call.query.name("clientId")?,
        transport: Transport::of(call.head, None)?,
    })
}

fn request(mut call: Call<'_>) -> Result<Action, Failure> {
    let event = call.event()?;
    act(requests::ask(&call.query, event))
}

/// Takes EventMesh's envelope, or a bare event that carries its `emcorrelationid`.
fn reply(mut call: Call<'_>) -> Result<Action, Failure> {
    if !call.is_binary_mode() {
        let fields = Fields::of_body(call.parser, call.body)?;
        if !fields.has("specversion") {
            return act(requests::reply(&fields, call.site.broker.config.event_bytes_max));
        }
    }
    let event = call.event()?;
    let id = event.text_attribute("emcorrelationid").ok_or_else(|| missing("emcorrelationid"))?;
    let correlation = Name::new("emcorrelationid", id)?;
    Ok(Action::Request(Request::Reply { correlation, event }, Shape::Reply { status: 202 }))
}

fn feed(call: Call<'_>) -> Result<Action, Failure> {
    let last_event_id = call.head.header("last-event-id").map(String::from_utf8_lossy);
    Ok(Action::Feed {
        request: Box::new(super::feed::feed(&call.query, last_event_id.as_deref())?),
        transport: Transport::of(call.head, Some("cloudevents.json"))?,
    })
}

fn snapshot(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Feed {
        request: Box::new(super::feed::snapshot(&call.query)?),
        transport: Transport::Document { chunked: !call.head.http10 },
    })
}

fn multiplex(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Multiplex(Transport::websocket(call.head, None)?))
}

fn browse_letters(Call { query, .. }: Call<'_>) -> Result<Action, Failure> {
    let after = Offset(query.number("after", 0..=u64::MAX)?.unwrap_or(0));
    let max = query.number("max", 0..=LETTERS_MAX)?.unwrap_or(100);
    let shape = Shape::Letters { full: query.flag("full")?.unwrap_or(false) };
    Ok(Action::Request(Request::BrowseLetters { topic: query.topic()?, after, max }, shape))
}

fn replay_letters(Call { query, .. }: Call<'_>) -> Result<Action, Failure> {
    let (topic, max) = (query.topic()?, query.number("max", 0..=LETTERS_MAX)?.unwrap_or(100));
    Ok(Action::Request(
        Request::ReplayLetters { topic: topic.clone(), max },
        Shape::Replay { topic },
    ))
}
