//! One call: its method, its messages within their limits, and its caller.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, BufMut, Bytes};
use futures_util::StreamExt;
use http::header::AUTHORIZATION;
use http_body_util::StreamBody;
use hyper::body::Frame;
use millrace_core::ApiError;
use millrace_frontend::Principal;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::Grpc;
use tonic::{Code, Request, Response, Status};

use super::connection::Peer;
use super::proto::{CloudEvent, Outcome};
use super::unary::Method;
use super::window::Window;
use super::{Server, http2};

const PACKAGE: &str = "/org.apache.eventmesh.cloudevents.v1.";
/// On all connections together. A credential may be inside a message, so anyone can send this much.
const HELD_BYTES_MAX: usize = 512 << 20;
/// What an old client's attributes may add to an event.
const ATTRIBUTES_BYTES_MAX: usize = 4096;

/// A call's share of [`Server::held_bytes`].
struct Loan {
    bytes: AtomicUsize,
    all: Arc<AtomicUsize>,
}

impl Loan {
    fn extend(&self, piece: Bytes) -> Result<Frame<Bytes>, Status> {
        let bytes = piece.len();
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        match self.all.fetch_add(bytes, Ordering::Relaxed) {
            ..HELD_BYTES_MAX => Ok(Frame::data(piece)),
            _ => Err(Status::resource_exhausted("the broker holds too many incomplete messages")),
        }
    }

    fn repay(&self) {
        self.all.fetch_sub(self.bytes.swap(0, Ordering::Relaxed), Ordering::Relaxed);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.repay();
    }
}

pub(super) struct Call {
    pub(super) server: Rc<Server>,
    peer: Rc<Peer>,
    /// From its metadata.
    authorization: Option<Vec<u8>>,
    loan: Arc<Loan>,
}

impl Call {
    /// The old SDKs can send a credential only as attributes. A password without a user is a token.
    pub(super) fn credential(&self, message: &CloudEvent) -> Option<Vec<u8>> {
        let in_attributes = || match (message.text("username"), message.text("passwd")?) {
            (Some(user), password) => {
                Some(format!("Basic {}", STANDARD.encode(format!("{user}:{password}"))))
            }
            (None, token) => Some(format!("Bearer {token}")),
        };
        self.authorization.clone().or_else(|| in_attributes().map(Into::into))
    }

    pub(super) async fn login(&self, credential: Option<Vec<u8>>) -> Result<Principal, ApiError> {
        self.peer.login(&self.server.cx, credential).await
    }

    /// A message has been dealt with.
    pub(super) fn repay(&self) {
        self.loan.repay();
    }

    pub(super) fn observe_error(&self, principal: Option<&Principal>, error: &ApiError) {
        let (cx, caller) = (&self.server.cx, principal.map(|it| it.caller.clone()));
        cx.stats.grpc_refused.add(1);
        cx.observe_error(&caller.unwrap_or_default(), self.peer.address, error);
    }

    /// The envelope for a failure, which is `otherwise` unless one is more exact.
    pub(super) fn refuse(
        &self,
        principal: Option<&Principal>,
        error: &ApiError,
        otherwise: Outcome,
    ) -> CloudEvent {
        self.observe_error(principal, error);
        CloudEvent::envelope(otherwise.or_more_exact(error), &error.message)
    }

    pub(super) fn decode<M: prost::Message + Default>(&self, bytes: Bytes) -> Result<M, Status> {
        M::decode(bytes).map_err(|error| {
            self.server.cx.stats.grpc_refused.add(1);
            Status::invalid_argument(error.to_string())
        })
    }
}

/// For the calls whose answer has no room for a failure.
pub(super) fn status_of(error: ApiError) -> Status {
    let code = match error.status() {
        400 => Code::InvalidArgument,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        413 | 429 | 507 => Code::ResourceExhausted,
        _ => Code::Unavailable,
    };
    Status::new(code, error.message)
}

impl Server {
    pub(super) fn message_bytes_max(&self) -> usize {
        self.cx.event_bytes_max() + ATTRIBUTES_BYTES_MAX
    }

    pub(super) async fn serve(
        self: Rc<Self>,
        peer: Rc<Peer>,
        window: Window,
        request: http::Request<h2::RecvStream>,
    ) -> http::Response<Body> {
        let (cx, under_way) = (Rc::clone(&self.cx), peer.begin_call());
        cx.stats.grpc_calls.add(1);
        let path = request.uri().path().strip_prefix(PACKAGE).unwrap_or_default();
        let (method, is_stream) = (Method::at(path), path == "ConsumerService/subscribeStream");
        let authorization = request.headers().get(AUTHORIZATION).map(|it| it.as_bytes().into());
        let loan = Arc::new(Loan { bytes: AtomicUsize::new(0), all: Arc::clone(&self.held_bytes) });
        let message_bytes_max = self.message_bytes_max();
        let call = Call { server: self, peer, authorization, loan: Arc::clone(&loan) };
        let counted = move |piece: Result<_, Status>| loan.extend(piece?);
        let request = request.map(|body| StreamBody::new(http2::pieces(body).map(counted)));
        let bytes_max = match method.is_some_and(Method::takes_batch) {
            true => cx.broker.config.batch_bytes_max(),
            false => message_bytes_max,
        };
        let mut grpc = Grpc::new(Undecoded).max_decoding_message_size(bytes_max);

        if is_stream {
            // Tonic wants a handler that can be sent to another thread, so it only gets the two queues.
            let ((post, posted), (out, outgoing)) = (oneshot::channel(), mpsc::channel(1));
            let mut queues = Some((post, outgoing));
            let handler = tower::service_fn(move |request: Request<_>| {
                let (post, outgoing) = queues.take().expect("a call is handled once");
                drop(post.send(request.into_inner()));
                std::future::ready(Ok(Response::new(ReceiverStream::new(outgoing))))
            });
            tokio::task::spawn_local(async move {
                let _under_way = under_way;
                if let Ok(incoming) = posted.await {
                    call.stream(incoming, out, window).await;
                }
            });
            return grpc.streaming(handler, request).await;
        }
        let Some(method) = method else {
            return Status::unimplemented("there is no such method").into_http();
        };
        let has_arrived = Cell::new(false);
        let handler = tower::service_fn(|request: Request<Bytes>| async {
            has_arrived.set(true);
            Ok(Response::new(call.answer(method, request.into_inner()).await?.into()))
        });
        let too_late = async {
            tokio::time::sleep(cx.config.request_timeout).await;
            if has_arrived.get() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            response = grpc.unary(handler, request) => response,
            () = too_late => Status::deadline_exceeded("the message did not arrive in time").into_http(),
        }
    }
}

/// Leaves messages as bytes. Tonic's own codec would call a malformed one an internal error.
struct Undecoded;

impl Codec for Undecoded {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put(message);
        Ok(())
    }
}

impl Decoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
