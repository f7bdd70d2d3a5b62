//! One HTTP response that goes on: server-sent events, or a snapshot as one long JSON document.

use std::time::Duration;

use millrace_core::{ApiError, FeedNotice};
use millrace_proto_http::chunked;

use super::{Attachment, Context, Core, Flow, Push, Session};
use crate::api::{self, Format};
use crate::compression::{self, Gzip};
use crate::forward::{ResponsePart, Signal};
use crate::transport::Transport;

pub(crate) struct EventStreamSession {
    format: Format,
    /// Set for a document that is compressed.
    gzip: Option<Box<Gzip>>,
    /// The feed, the stream of deliveries or the forwarded request that the events come from.
    source: Attachment,
}

impl EventStreamSession {
    pub(super) fn new(format: Format, is_gzip: bool, source: Attachment) -> Self {
        Self { format, gzip: is_gzip.then(Box::default), source }
    }

    /// Appends what `fill` writes in the stream's format, which for a document changes after its first
    /// write. Returns the work of compressing that.
    fn write(
        &mut self,
        out: &mut Vec<u8>,
        is_last: bool,
        fill: impl FnOnce(Format, &mut Vec<u8>),
    ) -> usize {
        let format = self.format;
        if let Format::Document { has_begun, .. } = &mut self.format {
            *has_begun = true;
        }
        let (Format::Document { chunked: is_chunked, has_begun }, Some(gzip)) =
            (format, &mut self.gzip)
        else {
            fill(format, out);
            return 0;
        };
        let mut bytes = 0;
        let write = |out: &mut Vec<u8>| {
            bytes =
                gzip.write(out, |out| fill(Format::Document { chunked: false, has_begun }, out));
            if is_last {
                gzip.write_end(out);
            }
        };
        api::write_body(out, is_chunked, write);
        out.extend_from_slice(if is_chunked && is_last { chunked::LAST } else { &[] });
        compression::work([bytes].into_iter())
    }

    fn is_forwarded(&self) -> bool {
        matches!(self.source, Attachment::Forwarded { .. })
    }

    /// Asks the gateway for more events if there is room. If not, [`Push::Drained`] follows.
    fn request_more(&self, cx: &mut Context<'_, impl Transport>) {
        if self.is_forwarded() && cx.transport.has_room(cx.conn.id) {
            cx.shard.signal_gateway(cx.conn.id, Signal::HasRoom);
        }
    }
}

impl Session for EventStreamSession {
    fn on_bytes(
        &mut self,
        input: &mut [u8],
        _: &mut Context<'_, impl Transport>,
        _: &mut Core,
    ) -> (usize, Flow) {
        (input.len(), Flow::NeedsInput)
    }

    fn on_push(&mut self, push: Push<'_>, cx: &mut Context<'_, impl Transport>) {
        match push {
            Push::Notice(_, notice) => {
                let (is_whole, mut is_over) = (matches!(notice, FeedNotice::Live(_)), false);
                cx.write(|out| {
                    _ = self.write(out, is_whole, |format, out| {
                        is_over = format.write_feed_notice(out, notice)
                    })
                });
                if is_over {
                    cx.finish();
                }
            }
            Push::Events(batch, skip) => {
                let mut work = 0;
                let fill =
                    |format: Format, out: &mut Vec<u8>| format.write_events(out, batch, skip);
                let bytes = cx.transport.share(|out| work = self.write(out, false, fill));
                cx.shard.pacing.charge(work);
                cx.transport.write_shared(cx.conn.id, bytes);
            }
            Push::StreamFailed(error) => self.on_error(error.clone(), cx),
            Push::Forwarded(ResponsePart::Events(events)) => {
                cx.write(|out| self.format.write_encoded(out, &events));
                self.request_more(cx);
            }
            Push::Forwarded(_) => {
                cx.write(|out| self.format.write_end(out));
                cx.finish();
            }
            Push::Drained => self.request_more(cx),
            Push::Block { .. } | Push::Heartbeat | Push::Response(..) | Push::LoginExpires(_) => {}
        }
    }

    fn on_error(&mut self, error: ApiError, cx: &mut Context<'_, impl Transport>) {
        cx.write(|out| self.format.write_error(out, &error));
        cx.finish();
    }

    fn on_tick(&mut self, waited: Duration, cx: &mut Context<'_, impl Transport>) {
        if waited >= cx.config.keepalive_interval {
            cx.restart_wait();
            cx.write(|out| self.format.write_keep_alive(out));
        }
    }

    fn on_wind_down(&mut self, cx: &mut Context<'_, impl Transport>) {
        // A document ends by itself, and the gateway ends its own streams when the broker stops.
        if matches!(self.format, Format::Document { .. }) {
            return;
        }
        if cx.conn.has_input_ended {
            cx.finish();
        } else if !self.is_forwarded() {
            cx.write(|out| self.format.write_end(out));
            cx.finish();
        }
    }

    fn attachments(&self) -> Vec<Attachment> {
        vec![self.source]
    }

    fn is_waiting(&self) -> bool {
        self.source.only_waits()
    }
}
