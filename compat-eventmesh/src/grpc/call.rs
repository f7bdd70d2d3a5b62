//! One gRPC call: routes it to its method, limits the size of its messages, and authenticates it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, BufMut, Bytes};
use futures_util::StreamExt;
use http::header::AUTHORIZATION;
use http_body_util::StreamBody;
use hyper::body::Frame;
use millrace_core::{ApiError, Charge, Resource};
use millrace_frontend::Principal;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::Grpc;
use tonic::{Code, Request, Response, Status};

use super::connection::Peer;
use super::proto::{CloudEvent, StatusCode};
use super::unary::Method;
use super::window::Window;
use super::{Server, http2};

const PACKAGE: &str = "/org.apache.eventmesh.cloudevents.v1.";
/// A message may always arrive this far, which takes in a credential that is inside it.
const SMALL_MESSAGE_BYTES_MAX: u64 = 4096;
/// The most that the connections which have yet to log in may buffer together.
const STRANGERS_BYTES_MAX: u64 = 64 << 20;
/// How many bytes a legacy client's attributes may add to an event.
const ATTRIBUTES_BYTES_MAX: usize = 4096;

/// The bytes that have arrived for a call's messages which are not yet handled.
struct BufferShare {
    charge: Mutex<Charge>,
    /// The most that the account may hold, even if it has room for more.
    account_bytes_max: u64,
}

impl BufferShare {
    fn add(&self, chunk: Bytes) -> Result<Frame<Bytes>, Status> {
        let mut charge = self.charge.lock().expect("nothing panics under the lock");
        let (more, amount) = (chunk.len() as u64, charge.amount() + chunk.len() as u64);
        if amount > SMALL_MESSAGE_BYTES_MAX {
            charge.account().check(Resource::Memory, more).map_err(to_status)?;
            if charge.account().used(Resource::Memory) >= self.account_bytes_max {
                let message =
                    "too many incomplete messages are from clients that have not logged in";
                return Err(Status::resource_exhausted(message));
            }
        }
        charge.set(amount);
        Ok(Frame::data(chunk))
    }

    fn release(&self) {
        self.charge.lock().expect("nothing panics under the lock").set(0);
    }
}

pub(super) struct Call {
    pub(super) server: Rc<Server>,
    peer: Rc<Peer>,
    /// The `authorization` header of the call's metadata.
    authorization: Option<Vec<u8>>,
    buffer_share: Arc<BufferShare>,
}

impl Call {
    /// Returns the credential from the metadata, or else from the message's attributes, which is
    /// the only way that the legacy SDKs can send one. A password without a user is a token.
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

    /// Releases the memory that the call is charged, after a message has been handled.
    pub(super) fn release_buffer(&self) {
        self.buffer_share.release();
    }

    pub(super) fn observe_error(&self, principal: Option<&Principal>, error: &ApiError) {
        let (cx, caller) = (&self.server.cx, principal.map(|it| it.caller.clone()));
        cx.stats.grpc_refused.add(1);
        cx.observe_error(&caller.unwrap_or_default(), self.peer.address, error);
    }

    /// Records an error and builds its envelope. The status code is `fallback`, unless a more
    /// specific one applies.
    pub(super) fn error_envelope(
        &self,
        principal: Option<&Principal>,
        error: &ApiError,
        fallback: StatusCode,
    ) -> CloudEvent {
        self.observe_error(principal, error);
        CloudEvent::envelope(fallback.for_error(error), &error.message)
    }

    pub(super) fn decode<M: prost::Message + Default>(&self, bytes: Bytes) -> Result<M, Status> {
        M::decode(bytes).map_err(|error| {
            self.server.cx.stats.grpc_refused.add(1);
            Status::invalid_argument(error.to_string())
        })
    }
}

/// Converts an error to a gRPC status, for the calls whose response cannot carry an error.
pub(super) fn to_status(error: ApiError) -> Status {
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
        let (cx, active_call) = (Rc::clone(&self.cx), peer.begin_call());
        cx.stats.grpc_calls.add(1);
        let path = request.uri().path().strip_prefix(PACKAGE).unwrap_or_default();
        let (method, is_stream) =
            (Method::from_path(path), path == "ConsumerService/subscribeStream");
        let authorization = request.headers().get(AUTHORIZATION).map(|it| it.as_bytes().into());
        let (account, account_bytes_max) = match peer.account(&cx) {
            Some(account) => (account, u64::MAX),
            None => (self.strangers.clone(), STRANGERS_BYTES_MAX),
        };
        let charge = account.charge(Resource::Memory, 0).into();
        let buffer_share = Arc::new(BufferShare { charge, account_bytes_max });
        let message_bytes_max = self.message_bytes_max();
        let call =
            Call { server: self, peer, authorization, buffer_share: Arc::clone(&buffer_share) };
        let counted = move |chunk: Result<_, Status>| buffer_share.add(chunk?);
        let request = request.map(|body| StreamBody::new(http2::chunks(body).map(counted)));
        let bytes_max = match method.is_some_and(Method::takes_batch) {
            true => cx.broker.config.batch_bytes_max(),
            false => message_bytes_max,
        };
        let mut grpc = Grpc::new(BytesCodec).max_decoding_message_size(bytes_max);

        if is_stream {
            // Tonic requires a handler that is `Send`, so the handler holds only the two channels.
            let ((incoming_tx, incoming_rx), (out, outgoing)) =
                (oneshot::channel(), mpsc::channel(1));
            let mut queues = Some((incoming_tx, outgoing));
            let handler = tower::service_fn(move |request: Request<_>| {
                let (incoming_tx, outgoing) = queues.take().expect("a call is handled once");
                drop(incoming_tx.send(request.into_inner()));
                std::future::ready(Ok(Response::new(ReceiverStream::new(outgoing))))
            });
            tokio::task::spawn_local(async move {
                let _active_call = active_call;
                if let Ok(incoming) = incoming_rx.await {
                    call.handle_stream(incoming, out, window).await;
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
            Ok(Response::new(call.handle_unary(method, request.into_inner()).await?.into()))
        });
        let deadline = async {
            tokio::time::sleep(cx.config.request_timeout).await;
            if has_arrived.get() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            response = grpc.unary(handler, request) => response,
            () = deadline => Status::deadline_exceeded("the message did not arrive in time").into_http(),
        }
    }
}

/// A codec that leaves messages as bytes. Tonic's own codec would report a malformed message as an
/// internal error.
struct BytesCodec;

impl Codec for BytesCodec {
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

impl Encoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put(message);
        Ok(())
    }
}

impl Decoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
