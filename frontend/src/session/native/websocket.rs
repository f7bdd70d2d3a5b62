//! The native protocol for browsers: the binary messages of a WebSocket are one stream of frames.

use millrace_core::{Answer, ApiError};

use super::NativeSession;
use crate::api::{Format, Framing};
use crate::session::websocket::{Subprotocol, UNSUPPORTED_DATA, close};
use crate::session::{Attachment, Context, Core, Flow, Push, Session};
use crate::transport::Transport;

pub(crate) struct NativeInWebSocket {
    session: NativeSession,
    /// The messages' bytes. Those from `used` on have not been read as frames yet.
    input: Vec<u8>,
    used: usize,
}

impl Default for NativeInWebSocket {
    fn default() -> Self {
        Self { session: NativeSession::new(Framing::NativeInWebSocket), input: Vec::new(), used: 0 }
    }
}

impl Subprotocol for NativeInWebSocket {
    fn on_text(&mut self, _: &str, cx: &mut Context<'_, impl Transport>, _: &mut Core) {
        cx.shard.traffic().closed_invalid.add(1);
        close(UNSUPPORTED_DATA, "under millrace.v1, messages must be binary", cx);
    }

    fn on_binary(&mut self, bytes: &[u8], cx: &mut Context<'_, impl Transport>) {
        cx.shard.pacing.charge(bytes.len() / 8);
        self.input.drain(..std::mem::take(&mut self.used));
        self.input.extend_from_slice(bytes);
    }

    fn read_kept(&mut self, cx: &mut Context<'_, impl Transport>, core: &mut Core) -> Flow {
        let mut rest = &self.input[self.used..];
        let flow = self.session.read_frames(&mut rest, cx, core);
        self.used = self.input.len() - rest.len();
        if rest.is_empty() {
            (self.input, self.used) = Default::default();
        }
        flow
    }

    fn buffered_bytes(&self) -> usize {
        self.input.len()
    }

    fn on_push(&mut self, push: Push<'_>, cx: &mut Context<'_, impl Transport>) {
        self.session.on_push(push, cx);
    }

    fn on_resume(&mut self, cx: &mut Context<'_, impl Transport>, core: &mut Core) {
        self.session.on_resume(cx, core);
    }

    fn on_answer(
        &mut self,
        tag: u64,
        answer: Result<Answer, ApiError>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        self.session.on_answer(tag, answer, cx);
    }

    fn on_feed_end(&mut self, format: Format, cx: &mut Context<'_, impl Transport>) {
        self.session.commands.on_feed_end(format, cx);
    }

    fn on_login_expires(&mut self, unix_ms: u64, cx: &mut Context<'_, impl Transport>) {
        self.session.commands.on_login_expires(unix_ms, cx);
    }

    fn attachments(&self) -> Vec<Attachment> {
        self.session.attachments()
    }

    fn is_waiting(&self) -> bool {
        false
    }
}
