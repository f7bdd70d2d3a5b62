//! How a request becomes a stream: server-sent events, a WebSocket, the native protocol, or one long
//! document.

use millrace_core::{ApiError, ErrorCode};
use millrace_proto_http::Response;
use millrace_protocol::native;

use super::call::Call;
use super::{Format, Framing};
use crate::observer::Protocol;
use crate::response::JSON;

/// What a connection becomes after the head of the response.
pub(crate) enum Upgrade {
    /// HTTP/1.0 has no chunks: there the stream ends when the connection does.
    Sse {
        chunked: bool,
    },
    WebSocket {
        accept: String,
        subprotocol: Option<&'static str>,
        /// What was agreed about compression, if anything was.
        extensions: Option<&'static str>,
    },
    Native,
    /// A snapshot, which is sent at the socket's pace like a feed, and then ends the connection.
    Document {
        chunked: bool,
        is_gzip: bool,
    },
}

impl Upgrade {
    /// Chooses a WebSocket if the request asks for one, and otherwise server-sent events.
    pub(super) fn of(call: &Call<'_>, subprotocol: Option<&'static str>) -> Result<Self, ApiError> {
        if call.head.has_token("upgrade", "websocket") {
            Self::websocket(call, subprotocol)
        } else {
            Ok(Self::Sse { chunked: !call.head.http10 })
        }
    }

    /// Checks a WebSocket handshake. `subprotocol` is chosen if the client offers it.
    pub(super) fn websocket(
        Call { head, config, .. }: &Call<'_>,
        subprotocol: Option<&'static str>,
    ) -> Result<Self, ApiError> {
        let upgrade_required = |message| ApiError::new(ErrorCode::UpgradeRequired, message);
        let bad = |message| ApiError::new(ErrorCode::InvalidHandshake, message);
        if !head.has_token("upgrade", "websocket") {
            return Err(upgrade_required("this route is a WebSocket"));
        }
        if head.http10 || !head.has_token("connection", "upgrade") {
            return Err(bad("a WebSocket needs HTTP/1.1 and Connection: Upgrade"));
        }
        if !head.has_token("sec-websocket-version", "13") {
            return Err(upgrade_required("Sec-WebSocket-Version must be 13"));
        }
        let accept = head.header("sec-websocket-key").and_then(millrace_proto_ws::accept_key);
        let subprotocol = subprotocol.filter(|it| head.has_token("sec-websocket-protocol", it));
        // The native protocol repeats no name, which is most of what compression would take out.
        let may_compress =
            config.ws_compression && subprotocol != Some(native::WEBSOCKET_SUBPROTOCOL);
        let mut offers = head.items("sec-websocket-extensions").filter(|_| may_compress);
        Ok(Self::WebSocket {
            accept: accept.ok_or_else(|| bad("Sec-WebSocket-Key must be 16 bytes in base64"))?,
            subprotocol,
            extensions: offers.find_map(millrace_proto_ws::accept_deflate),
        })
    }

    pub(crate) fn compresses(&self) -> bool {
        matches!(
            self,
            Self::WebSocket { extensions: Some(_), .. } | Self::Document { is_gzip: true, .. }
        )
    }

    /// How messages are framed after an upgrade of `/ws` or `/native`.
    pub(crate) fn framing(&self) -> Framing {
        match self {
            Self::Native => Framing::Native,
            Self::WebSocket { subprotocol: Some(native::WEBSOCKET_SUBPROTOCOL), .. } => {
                Framing::NativeInWebSocket
            }
            _ if self.compresses() => Framing::CompressedText,
            _ => Framing::Text,
        }
    }

    pub(crate) fn format(&self) -> Format {
        match *self {
            Self::Native => {
                unreachable!("each feed of a native connection has a format of its own")
            }
            Self::Sse { chunked } => Format::Sse { chunked },
            Self::WebSocket { .. } => Format::WebSocket { compresses: self.compresses() },
            Self::Document { chunked, .. } => Format::Document { chunked, has_begun: false },
        }
    }

    pub(crate) fn protocol(&self) -> Protocol {
        match self {
            Self::Sse { .. } => Protocol::Sse,
            Self::WebSocket { .. } if self.framing().is_text() => Protocol::WebSocket,
            Self::WebSocket { .. } | Self::Native => Protocol::Native,
            Self::Document { .. } => Protocol::Http,
        }
    }

    pub(crate) fn status(&self) -> u16 {
        match self {
            Self::Sse { .. } | Self::Document { .. } => 200,
            Self::WebSocket { .. } | Self::Native => 101,
        }
    }

    /// Completes the head that opens the stream.
    pub(crate) fn finish_head(&self, response: Response<'_>) {
        match self {
            Self::Sse { chunked } | Self::Document { chunked, .. } => {
                let is_sse = matches!(self, Self::Sse { .. });
                let mut response = response
                    .header("Content-Type", if is_sse { "text/event-stream" } else { JSON })
                    .header("Cache-Control", "no-cache")
                    // nginx would otherwise hold events back until its buffer is full.
                    .header("X-Accel-Buffering", "no");
                if !is_sse {
                    response = response.header("Vary", "Accept-Encoding");
                }
                if self.compresses() {
                    response = response.header("Content-Encoding", "gzip");
                }
                if *chunked {
                    response = response.header("Transfer-Encoding", "chunked");
                }
                response.header("Connection", "close").finish();
            }
            Self::Native => {
                response.header("Upgrade", native::UPGRADE).header("Connection", "Upgrade").finish()
            }
            Self::WebSocket { accept, subprotocol, extensions } => {
                let response =
                    response.header("Upgrade", "websocket").header("Connection", "Upgrade");
                let mut response = response.header("Sec-WebSocket-Accept", accept);
                if let Some(subprotocol) = subprotocol {
                    response = response.header("Sec-WebSocket-Protocol", subprotocol);
                }
                if let Some(extensions) = extensions {
                    response = response.header("Sec-WebSocket-Extensions", extensions);
                }
                response.finish();
            }
        }
    }
}
