//! The list of all sessions. It is an enum, so that calls are static and a session needs no allocation.

use std::time::Duration;

use millrace_core::{Answer, ApiError};

use super::event_stream::EventStreamSession;
use super::http::HttpSession;
use super::multiplexed::Multiplexed;
use super::native::{NativeInWebSocket, NativeSession};
use super::websocket::{FeedSocket, StreamSocket, WebSocketSession};
use super::{Attachment, Context, Core, Flow, Push, Session};
use crate::api::Framing;
use crate::config::Config;
use crate::transport::Transport;

macro_rules! sessions {
    ($($variant:ident($session:ty),)*) => {
        pub(crate) enum AnySession {
            $($variant($session),)*
        }

        impl Session for AnySession {
            fn on_bytes(
                &mut self,
                input: &mut [u8],
                cx: &mut Context<'_, impl Transport>,
                core: &mut Core,
            ) -> (usize, Flow) {
                match self { $(Self::$variant(it) => it.on_bytes(input, cx, core),)* }
            }

            fn on_answer(
                &mut self,
                tag: u64,
                answer: Result<Answer, ApiError>,
                cx: &mut Context<'_, impl Transport>,
            ) {
                match self { $(Self::$variant(it) => it.on_answer(tag, answer, cx),)* }
            }

            fn on_push(&mut self, push: Push<'_>, cx: &mut Context<'_, impl Transport>) {
                match self { $(Self::$variant(it) => it.on_push(push, cx),)* }
            }

            fn on_error(&mut self, error: ApiError, cx: &mut Context<'_, impl Transport>) {
                match self { $(Self::$variant(it) => it.on_error(error, cx),)* }
            }

            fn on_tick(&mut self, waited: Duration, cx: &mut Context<'_, impl Transport>) {
                match self { $(Self::$variant(it) => it.on_tick(waited, cx),)* }
            }

            fn on_wind_down(&mut self, cx: &mut Context<'_, impl Transport>) {
                match self { $(Self::$variant(it) => it.on_wind_down(cx),)* }
            }

            fn on_login_lost(
                &mut self,
                error: ApiError,
                cx: &mut Context<'_, impl Transport>,
                core: &mut Core,
            ) {
                match self { $(Self::$variant(it) => it.on_login_lost(error, cx, core),)* }
            }

            fn attachments(&self) -> Vec<Attachment> {
                match self { $(Self::$variant(it) => it.attachments(),)* }
            }

            fn buffered_bytes(&self) -> usize {
                match self { $(Self::$variant(it) => it.buffered_bytes(),)* }
            }

            fn allows_half_close(&self) -> bool {
                match self { $(Self::$variant(it) => it.allows_half_close(),)* }
            }

            fn is_waiting(&self) -> bool {
                match self { $(Self::$variant(it) => it.is_waiting(),)* }
            }
        }
    };
}

sessions! {
    Http(HttpSession),
    EventStream(EventStreamSession),
    FeedSocket(WebSocketSession<FeedSocket>),
    StreamSocket(WebSocketSession<StreamSocket>),
    Multiplexed(Box<WebSocketSession<Multiplexed>>),
    Native(Box<NativeSession>),
    NativeInWebSocket(Box<WebSocketSession<NativeInWebSocket>>),
}

impl AnySession {
    /// The session with which a connection starts.
    pub(crate) fn first() -> Self {
        Self::Http(HttpSession::default())
    }

    /// The session that carries any number of requests, feeds and subscriptions in this framing.
    pub(super) fn multiplexed(framing: Framing, config: &Config) -> Self {
        match framing {
            Framing::Text | Framing::CompressedText => {
                let compresses = framing == Framing::CompressedText;
                Self::Multiplexed(
                    WebSocketSession::new(Multiplexed::new(framing), compresses, config).into(),
                )
            }
            Framing::Native => Self::Native(NativeSession::new(framing).into()),
            Framing::NativeInWebSocket => Self::NativeInWebSocket(
                WebSocketSession::new(NativeInWebSocket::default(), false, config).into(),
            ),
        }
    }
}
