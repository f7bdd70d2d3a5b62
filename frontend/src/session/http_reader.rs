//! Reads HTTP requests off a connection, and has each authenticated and routed.
//!
//! A head is authenticated before its body is buffered, so a client without a credential cannot make
//! the broker hold a body.

use std::borrow::Cow;
use std::task::Poll;

use millrace_core::{ApiError, ErrorCode};
use millrace_proto_http::{Body, Coding, Decompressor, Error, Head, HeaderSlots};

use super::http_responses::ResponseOptions;
use super::{Context, Flow};
use crate::api::{self, Action, LargeBatch, RouteMatch};
use crate::auth::{self, Proxies};
use crate::config::Port;
use crate::response::{ErrorFormat, Response};
use crate::transport::Transport;

/// The work of one step of decompression.
const DECOMPRESSION_WORK: usize = 100_000;
/// The work of verifying one event's signature.
const SIGNATURE_WORK: usize = 800;

#[derive(Default)]
pub(super) struct RequestReader {
    partial: Option<Box<Partial>>,
    /// Part of a request has arrived, and the request timeout is running.
    is_mid_request: bool,
}

/// An authenticated request whose body is not ready yet.
struct Partial {
    head: Vec<u8>,
    body: PartialBody,
}

enum PartialBody {
    /// The body is arriving. The limit's name and the format are for an error in it.
    Arriving(Body, &'static str, ErrorFormat),
    /// The body has arrived, and is being decompressed.
    Compressed(Box<Decompressor>),
    /// The request has been routed, and the events in its body are being read.
    Batch(Box<PartialBatch>),
}

struct PartialBatch {
    batch: Box<LargeBatch>,
    body: Vec<u8>,
    options: ResponseOptions,
    error_format: ErrorFormat,
}

/// The result of one attempt to read a request.
pub(super) enum Read {
    Request(Routed),
    /// The request cannot be read to its end. This response is the connection's last.
    Invalid(Response),
    /// The client waits for `100 Continue` before it sends the body.
    ExpectsContinue,
    /// A step of the work on a body has been done, and more are due.
    Progress,
    Stopped(Flow),
}

/// A request that is ready to start.
pub(super) struct Routed {
    pub(super) action: Action,
    pub(super) options: ResponseOptions,
    pub(super) body_bytes: usize,
}

impl RequestReader {
    pub(super) fn is_mid_request(&self) -> bool {
        self.is_mid_request
    }

    /// Stops the request timeout while the broker, and not the client, holds the connection up.
    pub(super) fn pause_timeout(&mut self) {
        self.is_mid_request = false;
    }

    /// Whether a body has arrived whole, and is being decompressed or parsed.
    pub(super) fn is_working(&self) -> bool {
        self.partial.as_ref().is_some_and(|it| !matches!(it.body, PartialBody::Arriving(..)))
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        let Some(partial) = &self.partial else { return 0 };
        let body_bytes = match &partial.body {
            PartialBody::Arriving(body, ..) => body.buffered(),
            PartialBody::Compressed(body) => body.buffered(),
            // The events take about twice the size of their text.
            PartialBody::Batch(batch) => 3 * batch.body.len(),
        };
        partial.head.len() + body_bytes
    }

    /// Reads the next request, and moves `input` past the bytes that it has used.
    pub(super) fn read(&mut self, input: &mut &[u8], cx: &mut Context<'_, impl Transport>) -> Read {
        if let Some(partial) = self.partial.take() {
            return self.read_body(partial, input, cx);
        }
        if input.is_empty() {
            return Read::Stopped(Flow::NeedsInput);
        }
        let (start, mut slots) = (*input, HeaderSlots::new());
        let head = match Head::parse(input, &mut slots) {
            Ok(Some(head)) => head,
            Ok(None) => return self.await_more(None, cx),
            Err(error) => return Read::Invalid(Response::of_error(error.into())),
        };
        let head_bytes = &start[..start.len() - input.len()];
        cx.charge_request(head_bytes.len());
        let route = cx.routes.find(cx.config, cx.conn.port, &head);
        let Poll::Ready(login) = authenticate(route, cx) else {
            *input = start;
            return Read::Stopped(Flow::Blocked);
        };
        let (bytes_max, limit_name) = route.body_bytes_max();
        let decoded = Body::new(head.framing, bytes_max)
            .and_then(|mut decoder| Ok((decoder.decode(input)?, decoder)));
        let (body, decoder) = match decoded {
            Ok(decoded) => decoded,
            Err(error) => {
                cx.shard.traffic().publishes_refused.add(route.is_publish().into());
                return Read::Invalid(route.error_format()(body_error(error, limit_name)));
            }
        };
        match (login.and_then(|()| head.coding().map_err(ApiError::from)), body) {
            (Err(error), body) => self.route(route, Err(error), body, cx),
            (Ok(coding), Some(body)) => self.on_body(route, head_bytes, coding, body, cx),
            (Ok(_), None) => {
                let body = PartialBody::Arriving(decoder, limit_name, route.error_format());
                let partial = Box::new(Partial { head: head_bytes.to_vec(), body });
                let stopped = self.await_more(Some(partial), cx);
                if head.expects_continue { Read::ExpectsContinue } else { stopped }
            }
        }
    }

    fn read_body(
        &mut self,
        mut partial: Box<Partial>,
        input: &mut &[u8],
        cx: &mut Context<'_, impl Transport>,
    ) -> Read {
        let mut slots = HeaderSlots::new();
        match &mut partial.body {
            PartialBody::Arriving(decoder, limit_name, error_format) => match decoder.decode(input)
            {
                Ok(None) => self.await_more(Some(partial), cx),
                Ok(Some(body)) => {
                    let head = parse_again(&partial.head, &mut slots);
                    let route = cx.routes.find(cx.config, cx.conn.port, &head);
                    let coding = head.coding().expect("it was checked with the head");
                    self.on_body(route, &partial.head, coding, body, cx)
                }
                Err(error) => Read::Invalid(error_format(body_error(error, limit_name))),
            },
            PartialBody::Batch(batch) => match batch.read(cx) {
                Ok(true) => {
                    self.partial = Some(partial);
                    Read::Progress
                }
                result => {
                    let PartialBody::Batch(batch) = partial.body else { unreachable!("it is one") };
                    Read::Request(batch.finish(result.map(drop), cx))
                }
            },
            PartialBody::Compressed(decompressor) => {
                let Some(result) = decompress_step(decompressor, cx).transpose() else {
                    self.partial = Some(partial);
                    return Read::Progress;
                };
                let head = parse_again(&partial.head, &mut slots);
                let route = cx.routes.find(cx.config, cx.conn.port, &head);
                match result {
                    Ok(body) => self.route(route, Ok(()), Some(body.into()), cx),
                    Err(error) => {
                        let error = body_error(error, route.body_bytes_max().1);
                        self.route(route, Err(error), Some(Cow::default()), cx)
                    }
                }
            }
        }
    }

    fn await_more(
        &mut self,
        partial: Option<Box<Partial>>,
        cx: &mut Context<'_, impl Transport>,
    ) -> Read {
        self.partial = partial;
        if !std::mem::replace(&mut self.is_mid_request, true) {
            cx.restart_wait();
        }
        Read::Stopped(Flow::NeedsInput)
    }

    /// Handles an authenticated request whose body has arrived whole.
    fn on_body(
        &mut self,
        route: RouteMatch<'_>,
        head: &[u8],
        coding: Option<Coding>,
        body: Cow<'_, [u8]>,
        cx: &mut Context<'_, impl Transport>,
    ) -> Read {
        let Some(coding) = coding.filter(|_| !body.is_empty()) else {
            return self.route(route, Ok(()), Some(body), cx);
        };
        self.pause_timeout();
        let decompressor = Decompressor::new(coding, body.into_owned(), route.body_bytes_max().0);
        let partial =
            Partial { head: head.to_vec(), body: PartialBody::Compressed(Box::new(decompressor)) };
        self.read_body(Box::new(partial), &mut &[][..], cx)
    }

    /// Runs the route's handler, unless `checked` is an error. A request that is refused before its
    /// body has arrived is the connection's last.
    fn route(
        &mut self,
        route: RouteMatch<'_>,
        checked: Result<(), ApiError>,
        body: Option<Cow<'_, [u8]>>,
        cx: &mut Context<'_, impl Transport>,
    ) -> Read {
        self.is_mid_request = false;
        let (head, shard) = (route.head, &mut *cx.shard);
        let is_last = shard.is_draining || !head.keep_alive || body.is_none();
        let options =
            ResponseOptions::new(head, is_last, api::allowed_origin(cx.config, route.port, head));
        let body = body.unwrap_or_default();
        let action = if shard.is_draining {
            Action::Respond(route.error_format()(ApiError::draining()))
        } else {
            route.handle(checked, &body, &mut shard.parser)
        };
        shard.traffic().requests.add(1);
        match action {
            Action::ReadBatch(batch) => {
                let (body, error_format) = (body.into_owned(), route.error_format());
                let batch = Box::new(PartialBatch { batch, body, options, error_format });
                let partial = Partial { head: Vec::new(), body: PartialBody::Batch(batch) };
                self.partial = Some(Box::new(partial));
                return Read::Progress;
            }
            Action::Respond(Response { error: Some(_), .. }) => {
                shard.traffic().publishes_refused.add(route.is_publish().into());
                cx.charge_refusal(head.query.len() + body.len());
            }
            _ => {}
        }
        cx.shard.pacing.charge(body.len());
        Read::Request(Routed { action, options, body_bytes: body.len() })
    }
}

impl PartialBatch {
    /// Reads and checks one event. Returns false if there was none left.
    fn read(&mut self, cx: &mut Context<'_, impl Transport>) -> Result<bool, ApiError> {
        if cx.shard.is_draining {
            return Err(ApiError::draining());
        }
        let Some(events) = self.batch.read(&self.body, &mut cx.shard.parser)? else {
            return Ok(false);
        };
        for event in events.clone() {
            cx.charge_request(2 * event.json_len);
            cx.shard.pacing.charge(event.attribute("emsignature").map_or(0, |_| SIGNATURE_WORK));
        }
        cx.check_events(events).map(|()| true)
    }

    fn finish(self, result: Result<(), ApiError>, cx: &Context<'_, impl Transport>) -> Routed {
        let action = match result {
            Ok(()) => self.batch.into_action(),
            Err(error) => {
                cx.shard.traffic().publishes_refused.add(1);
                Action::Respond((self.error_format)(error))
            }
        };
        Routed { action, options: self.options, body_bytes: self.body.len() }
    }
}

/// Takes a step of decompressing a body or a message, and charges for it.
pub(super) fn decompress_step(
    decompressor: &mut Decompressor,
    cx: &Context<'_, impl Transport>,
) -> Result<Option<Vec<u8>>, millrace_proto_http::Error> {
    let step = decompressor.step();
    // The last step may be the only one, and then it is short.
    let bytes = if let Ok(Some(whole)) = &step { whole.len() } else { DECOMPRESSION_WORK };
    cx.shard.pacing.charge((DECOMPRESSION_WORK / 10 + bytes).min(DECOMPRESSION_WORK));
    step
}

fn parse_again<'a, 'b>(mut head: &'b [u8], slots: &'a mut HeaderSlots<'b>) -> Head<'a> {
    Head::parse(&mut head, slots).ok().flatten().expect("it was parsed before")
}

/// Finds out whose request this is. While that is pending, the connection is blocked.
fn authenticate(
    route: RouteMatch<'_>,
    cx: &mut Context<'_, impl Transport>,
) -> Poll<Result<(), ApiError>> {
    let (head, login, authenticator) = (route.head, &mut cx.conn.login, &cx.shard.authenticator);
    if let Some(proxy) = login.proxy() {
        let values = head.headers().filter(|(name, _)| name.eq_ignore_ascii_case(Proxies::HEADER));
        let client = authenticator.proxies().client(proxy, values.map(|(_, value)| value));
        if client != login.principal().peer {
            // A proxy sends the requests of many clients over one connection. Those of another client
            // wait until the earlier ones are answered, so that each is audited with its own address.
            if cx.conn.credit.is_in_use() {
                return Poll::Pending;
            }
            login.set_peer(client);
        }
    }
    match route.port {
        Port::Traffic if !authenticator.has_policy() => Poll::Ready(Ok(())),
        _ if !route.needs_credential() => Poll::Ready(Ok(())),
        Port::Admin => {
            let has_policy = authenticator.has_policy();
            let operator = auth::operator(cx.config, has_policy, head, route.is_for_monitoring());
            Poll::Ready(operator.map(|caller| login.set_operator(caller)))
        }
        Port::A2a if !authenticator.has_policy() => {
            Poll::Ready(auth::check_a2a_token(cx.config, head))
        }
        Port::Traffic | Port::A2a => cx.authenticate(auth::credential(head)),
    }
}

/// Converts an error in a body, and names the limit if the body is too large.
fn body_error(error: Error, limit_name: &str) -> ApiError {
    let mut error = ApiError::from(error);
    if error.code == ErrorCode::TooLarge {
        error.message = format!("{} ({limit_name})", error.message);
    }
    error
}
