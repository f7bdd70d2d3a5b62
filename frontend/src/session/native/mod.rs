//! The native protocol, which `docs/protocol.md` describes.
//!
//! | Part | Handles |
//! |---|---|
//! | [`Publishes`] | the client's names and batches, and their cumulative answers |
//! | [`Reader`] | the names that the client has been told, and its credit |
//! | [`Deliveries`] | the numbers by which deliveries are settled |
//! | [`Multiplexed`] | all other commands, as on `/ws` |

mod deliveries;
mod publishes;
mod reader;
mod websocket;

use std::time::Duration;

use millrace_core::{Answer, ApiError, DeliveryUpdate, ErrorCode, InitialKind, Request};
use millrace_protocol::native::{EventKind, Frame, Head, Malformed, VERSION, Welcome};

use self::deliveries::Deliveries;
use self::publishes::Publishes;
use self::reader::Reader;
pub(crate) use self::websocket::NativeInWebSocket;
use super::multiplexed::Multiplexed;
use super::websocket::Subprotocol;
use super::{Attachment, BlockOf, Context, Core, Flow, Push, Session, review_login};
use crate::api::{self, AnswerKind, Framing, NamedBlock, Op};
use crate::transport::Transport;

/// A publisher's credit. With more than this unanswered, it is read only as fast as it is answered.
const CREDIT_FRAMES: u32 = 1000;
const CREDIT_BYTES: u32 = 4 << 20;

pub(crate) struct NativeSession {
    framing: Framing,
    /// It is made by the client's `HELLO`.
    publishes: Option<Publishes>,
    reader: Reader,
    deliveries: Deliveries,
    /// The head of the last delivery that was sent.
    delivery_head: Head,
    commands: Multiplexed,
    /// The start of a frame that has not arrived whole.
    incomplete_bytes: usize,
    /// What the tables of `publishes`, `reader` and `deliveries` count against the user's memory.
    counted_bytes: usize,
}

impl NativeSession {
    pub(super) fn new(framing: Framing) -> Self {
        let (publishes, reader, deliveries, delivery_head, incomplete_bytes, counted_bytes) =
            Default::default();
        let commands = Multiplexed::new(framing);
        Self {
            framing,
            publishes,
            reader,
            deliveries,
            delivery_head,
            commands,
            incomplete_bytes,
            counted_bytes,
        }
    }

    /// Does the work that came up while the core ran.
    fn on_resume(&mut self, cx: &mut Context<'_, impl Transport>, core: &mut Core) {
        self.publishes.iter_mut().for_each(|publishes| publishes.write_accepted(cx));
        self.commands.on_resume(cx, core);
    }

    /// Handles whole frames, and takes them off `input`.
    fn read_frames(
        &mut self,
        input: &mut &[u8],
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Flow {
        self.incomplete_bytes = 0;
        loop {
            if cx.has_session_ended() {
                return Flow::SessionEnded;
            }
            if self.commands.read_kept(cx, core) == Flow::Blocked
                || (!input.is_empty() && (cx.shard.is_draining || !cx.has_credit()))
            {
                return Flow::Blocked;
            }
            let before = input.len();
            let result = match Frame::read(input, cx.config.message_bytes_max()) {
                Ok(None) => {
                    self.incomplete_bytes = input.len();
                    return Flow::NeedsInput;
                }
                Ok(Some(frame)) => self.on_frame(frame, before - input.len(), cx, core),
                Err(error) => Err(error),
            };
            if let Err(error) = result.and_then(|()| self.admit_memory(cx)) {
                let traffic = cx.shard.traffic();
                let is_overloaded = error.code == ErrorCode::MemoryLimit;
                if is_overloaded { &traffic.closed_overloaded } else { &traffic.closed_invalid }
                    .add(1);
                cx.observe_error(&error, false);
                self.on_error(error, cx);
            }
        }
    }

    fn memory_bytes(&self) -> usize {
        let publishes = self.publishes.as_ref().map_or(0, Publishes::memory_bytes);
        (publishes + self.reader.memory_bytes() + self.deliveries.memory_bytes())
            .next_multiple_of(4096)
    }

    /// Refuses to go on if the tables have grown, and the user has no room for that.
    fn admit_memory(&mut self, cx: &mut Context<'_, impl Transport>) -> Result<(), ApiError> {
        let bytes = self.memory_bytes();
        if bytes > self.counted_bytes {
            cx.check_memory(bytes - self.counted_bytes)?;
        }
        cx.hold_memory(&mut self.counted_bytes, bytes);
        Ok(())
    }

    /// An error ends the connection.
    fn on_frame(
        &mut self,
        frame: Frame<'_>,
        bytes: usize,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        let Some(publishes) = &mut self.publishes else { return self.on_hello(frame, cx, core) };
        if let Frame::Publish { is_atomic, skip, unanswered, events } = frame {
            return publishes.on_publish(is_atomic, (skip, unanswered), events, cx, core);
        }
        cx.charge_request(bytes);
        let (id, op) = match frame {
            Frame::DefineText { .. } | Frame::DefineAttributes { .. } | Frame::Forget => {
                return Ok(publishes.on_definition(frame, cx)?);
            }
            Frame::Message { json, event } => {
                cx.shard.traffic().requests.add(1);
                self.commands.on_command(json, event, cx, core);
                return Ok(());
            }
            Frame::Credit { bytes } => {
                self.reader.add_credit(bytes, cx, core);
                return Ok(());
            }
            Frame::Ping => {
                cx.write_now(|out| self.framing.write_frame(out, Frame::Pong));
                return Ok(());
            }
            Frame::Pong | Frame::Optional { .. } => return Ok(()),
            Frame::Ack { id, ranges } => {
                let acked = self
                    .deliveries
                    .take(ranges.iter())
                    .inspect(|ids| cx.shard.pacing.charge(20 * ids.len()));
                (id, acked.map(|ids| Op::Request(Request::Ack(ids), AnswerKind::AckMany)))
            }
            Frame::Nack { id, number, delay_ms, requeue } => {
                (id, self.update(number, api::nack_with(delay_ms, requeue)))
            }
            Frame::Extend { id, number, timeout_ms } => {
                (id, self.update(number, api::extension_by(timeout_ms)))
            }
            _ => return Err(Malformed("a client may not send a frame of this kind now").into()),
        };
        cx.shard.traffic().requests.add(1);
        self.commands.execute((id != 0).then_some(id), op, bytes, cx, core);
        Ok(())
    }

    fn update(
        &mut self,
        number: u64,
        update: Result<DeliveryUpdate, ApiError>,
    ) -> Result<Op, ApiError> {
        let (update, (id, attempt)) = (update?, self.deliveries.get(number)?);
        let kind = match update {
            DeliveryUpdate::Extend { .. } => AnswerKind::Extend,
            _ => self
                .deliveries
                .take(std::iter::once(number..number + 1))
                .map(|_| AnswerKind::Nack)?,
        };
        Ok(Op::Request(Request::UpdateDelivery { id, attempt: Some(attempt), update }, kind))
    }

    fn on_hello(
        &mut self,
        frame: Frame<'_>,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        let Frame::Hello { version, publisher, credit } = frame else {
            return Err(Malformed("the first frame must be HELLO").into());
        };
        if version == 0 {
            let message = format!("this broker speaks the versions 1 to {VERSION} of the protocol");
            return Err(ApiError::new(ErrorCode::Unsupported, message));
        }
        self.publishes = Some(Publishes::new(self.framing, publisher, cx.caller()));
        self.reader.add_credit(credit, cx, core);
        let welcome = Welcome {
            version: version.min(VERSION),
            remembers_numbers: cx.config.broker.config.mirroring.is_none(),
            frame_bytes_max: cx.config.message_bytes_max().try_into().unwrap_or(u32::MAX),
            credit_frames: CREDIT_FRAMES,
            credit_bytes: CREDIT_BYTES,
            keepalive_ms: cx.config.keepalive_interval.as_millis().try_into().unwrap_or(u32::MAX),
        };
        cx.write_now(|out| self.framing.write_frame(out, Frame::Welcome(welcome)));
        Ok(())
    }

    /// Writes all that the client must be sent before the body of a block.
    fn write_prefix(
        &mut self,
        of: BlockOf<'_>,
        named: NamedBlock<'_>,
        out: &mut Vec<u8>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        let (frame, previous) = match of {
            BlockOf::Feed(feed, kind) => {
                let Some(head) = self.commands.head_of(feed) else { return };
                let kind = match kind {
                    None => EventKind::Live,
                    Some(InitialKind::Snapshot) => EventKind::Snapshot,
                    Some(InitialKind::History) => EventKind::History,
                    Some(InitialKind::Recovered) => EventKind::Recovered,
                };
                (
                    Frame::Events { feed, kind, is_first: head.is_none(), events: &[] },
                    &mut **head.get_or_insert_default(),
                )
            }
            BlockOf::Stream(subscribe, deliveries) => {
                let first = self.deliveries.add(&deliveries[..named.block.len()]);
                (Frame::Deliveries { subscribe, first, events: &[] }, &mut self.delivery_head)
            }
        };
        let (reader, mut frame_bytes) = (&mut self.reader, named.block.body().len());
        self.framing.write_frames(out, frame_bytes, |out| {
            reader.define_names(named, out);
            let start = out.len();
            named.block.write_start(frame, previous, out);
            frame_bytes += out.len() - start;
        });
        reader.spend_credit(frame_bytes, cx);
        cx.shard.pacing.charge_encoding(1, named.block.slots().len() + out.len());
        let bytes = self.memory_bytes();
        cx.hold_memory(&mut self.counted_bytes, bytes);
    }
}

impl Session for NativeSession {
    fn on_bytes(
        &mut self,
        input: &mut [u8],
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> (usize, Flow) {
        self.on_resume(cx, core);
        review_login(self, cx, core);
        let mut rest = &*input;
        let flow = self.read_frames(&mut rest, cx, core);
        (input.len() - rest.len(), flow)
    }

    fn on_answer(
        &mut self,
        tag: u64,
        answer: Result<Answer, ApiError>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        match self.publishes.as_mut().filter(|_| Publishes::has_tag(tag)) {
            Some(publishes) => publishes.on_answer(tag, answer, cx),
            None => self.commands.on_answer(tag, answer, cx),
        }
    }

    fn on_push(&mut self, push: Push<'_>, cx: &mut Context<'_, impl Transport>) {
        match push {
            Push::Block { of, block, prefix } => self.write_prefix(of, block, prefix, cx),
            Push::Notice(format, notice) => self.commands.on_notice(format, notice, cx),
            Push::StreamFailed(error) => self.on_error(error.clone(), cx),
            Push::LoginExpires(unix_ms) => self.commands.on_login_expires(unix_ms, cx),
            Push::Heartbeat => cx.write_now(|out| self.framing.write_frame(out, Frame::Ping)),
            Push::Events(..) | Push::Response(..) | Push::Forwarded(_) | Push::Drained => {}
        }
    }

    fn on_error(&mut self, error: ApiError, cx: &mut Context<'_, impl Transport>) {
        self.publishes.iter_mut().for_each(|publishes| publishes.write_accepted(cx));
        cx.write(|out| self.framing.write_frame(out, Frame::Error((&error).into())));
        match self.framing {
            Framing::NativeInWebSocket => super::websocket::close_with_error(&error, cx),
            Framing::Native | Framing::Text | Framing::CompressedText => cx.finish(),
        }
    }

    fn on_tick(&mut self, waited: Duration, cx: &mut Context<'_, impl Transport>) {
        if self.publishes.is_none() && waited >= cx.config.request_timeout {
            self.on_error(ApiError::new(ErrorCode::RequestTimeout, "no HELLO came in time"), cx);
        } else if self.publishes.is_some() && waited >= cx.config.keepalive_interval {
            cx.restart_wait();
            cx.write(|out| self.framing.write_frame(out, Frame::Ping));
        }
    }

    fn on_wind_down(&mut self, cx: &mut Context<'_, impl Transport>) {
        match cx.conn.has_input_ended {
            true => cx.finish(),
            false => self.on_error(ApiError::draining(), cx),
        }
    }

    fn attachments(&self) -> Vec<Attachment> {
        self.commands.attachments()
    }

    fn buffered_bytes(&self) -> usize {
        self.incomplete_bytes
    }

    fn is_waiting(&self) -> bool {
        false
    }
}
