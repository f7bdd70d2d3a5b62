//! The batch of events that is being sent to many readers, in each encoding that one has needed so far.
//!
//! Readers with the same [`Format`] are sent the same bytes. On `/ws` and in the native protocol, each
//! reader may have an id of its own for the feed. There the events are encoded once without it, and
//! each reader costs only its id: a short prefix in the native protocol, and a patch of each message on `/ws`.
//! A compressed message has its id in a block that is not compressed, so the same holds for it.

use std::ops::Range;

use foldhash::HashMap;
use millrace_core::{ConnectionId, Delivery, EventBatch, StoredEvent};

use crate::api::{Blocks, Format, NamedBlock};
use crate::pacing::Pacing;
use crate::transport::Transport;

/// A block up to this size is copied behind its prefix, so that the socket is handed one piece.
const COPIED_BYTES_MAX: usize = 1024;
/// A buffer that has grown beyond this is not kept for the next batch.
const KEPT_BYTES_MAX: usize = 1 << 20;

pub(crate) struct FanOut<S> {
    /// Most batches need only one format, which is found without hashing.
    first: Option<(Format, S)>,
    others: HashMap<Format, S>,
    /// The messages on `/ws` for feed ids of each length, compressed or not, and where the ids are in `gaps`.
    messages: Vec<((usize, bool), S, Range<usize>)>,
    gaps: Vec<u32>,
    blocks: Blocks,
    /// The blocks for the native readers that skip so many events.
    blocks_by_skip: Vec<(usize, Range<usize>)>,
    /// What the last reader of each block was sent.
    sent_blocks: Vec<SentBlock<S>>,
    prefix: Vec<u8>,
}

struct SentBlock<S> {
    prefix: Vec<u8>,
    /// The body, with `prefix` before it if it is small enough to be copied.
    bytes: Option<S>,
}

impl<S> Default for FanOut<S> {
    fn default() -> Self {
        let (first, others, messages, gaps, blocks, blocks_by_skip, sent_blocks, prefix) =
            Default::default();
        Self { first, others, messages, gaps, blocks, blocks_by_skip, sent_blocks, prefix }
    }
}

impl<S: Clone> FanOut<S> {
    /// Forgets the last batch.
    pub(crate) fn clear(&mut self) {
        self.first = None;
        self.others.clear();
        self.messages.clear();
        self.gaps.clear();
        self.blocks.clear();
        self.blocks_by_skip.clear();
        self.sent_blocks.truncate(1);
        self.sent_blocks.iter_mut().for_each(|sent| sent.bytes = None);
    }

    /// Writes the batch to a reader of any format but a native one.
    #[inline]
    pub(crate) fn write(
        &mut self,
        (conn, format): (ConnectionId, Format),
        (batch, skip): (EventBatch<'_>, usize),
        transport: &mut impl Transport<Shared = S>,
        pacing: &Pacing,
    ) {
        let write = |out: &mut Vec<u8>| format.write_events(out, batch, skip);
        let mut encode = || {
            pacing.charge(
                format.compression_work(batch.events[skip..].iter().map(StoredEvent::json_len)),
            );
            transport.share(pacing.charged(batch.events.len(), write))
        };
        let bytes = match (&self.first, format) {
            _ if skip > 0 => encode(),
            (Some((first, bytes)), _) if *first == format => bytes.clone(),
            (None, _) => self.first.insert((format, encode())).1.clone(),
            (Some(_), Format::Multiplexed { feed, .. }) => {
                return self.write_with_id((conn, format, feed), batch, transport, pacing);
            }
            (Some(_), _) => self.others.entry(format).or_insert_with(encode).clone(),
        };
        transport.write_shared(conn, bytes);
    }

    /// Ids of the same length give messages of the same length, so those readers share all else.
    fn write_with_id(
        &mut self,
        (conn, format, feed): (ConnectionId, Format, i64),
        batch: EventBatch<'_>,
        transport: &mut impl Transport<Shared = S>,
        pacing: &Pacing,
    ) {
        let mut digits = itoa::Buffer::new();
        let id = digits.format(feed).as_bytes();
        let key = (id.len(), format.compresses());
        let known = self.messages.iter().position(|(other, ..)| *other == key);
        let index = known.unwrap_or_else(|| {
            pacing.charge(format.compression_work(batch.events.iter().map(StoredEvent::json_len)));
            let first_gap = self.gaps.len();
            let write = |out: &mut Vec<u8>| {
                let start = out.len();
                for event in batch.events {
                    let id_end = format.write_event_message(out, feed, batch, event);
                    self.gaps.push((id_end - id.len() - start) as u32);
                }
            };
            let bytes = transport.share(pacing.charged(batch.events.len(), write));
            self.messages.push((key, bytes, first_gap..self.gaps.len()));
            self.messages.len() - 1
        });
        let (_, bytes, gaps) = &self.messages[index];
        transport.write_patched(conn, bytes.clone(), &self.gaps[gaps.clone()], id);
    }

    /// The indexes of the blocks for a native reader.
    pub(crate) fn event_blocks(
        &mut self,
        batch: EventBatch<'_>,
        skip: usize,
        pacing: &Pacing,
    ) -> Range<usize> {
        if let Some((_, blocks)) = self.blocks_by_skip.iter().find(|(known, _)| *known == skip) {
            return blocks.clone();
        }
        let blocks = self.blocks.add_events(batch, skip);
        self.charge(blocks.clone(), pacing);
        self.blocks_by_skip.push((skip, blocks.clone()));
        blocks
    }

    /// The indexes of the blocks of some deliveries, which take the place of the batch.
    pub(crate) fn delivery_blocks(
        &mut self,
        deliveries: &[Delivery],
        pacing: &Pacing,
    ) -> Range<usize> {
        self.clear();
        let blocks = self.blocks.add_deliveries(deliveries);
        self.charge(blocks.clone(), pacing);
        blocks
    }

    fn charge(&self, blocks: Range<usize>, pacing: &Pacing) {
        for block in blocks.map(|index| self.blocks.get(index).block) {
            pacing.charge_encoding(2 * block.len(), block.body().len());
        }
    }

    /// A block, and an empty buffer for what one reader is to be sent before its body.
    pub(crate) fn begin_block(&mut self, index: usize) -> (NamedBlock<'_>, &mut Vec<u8>) {
        self.prefix.clear();
        self.prefix.shrink_to(KEPT_BYTES_MAX);
        (self.blocks.get(index), &mut self.prefix)
    }

    /// The bytes to send for that block, in order. There are none if the prefix was left empty.
    #[inline]
    pub(crate) fn end_block(
        &mut self,
        index: usize,
        transport: &mut impl Transport<Shared = S>,
    ) -> [Option<S>; 2] {
        let (prefix, body) = (&mut self.prefix, self.blocks.get(index).block.body());
        if prefix.is_empty() {
            return [None, None];
        }
        let len = self.sent_blocks.len().max(index + 1);
        self.sent_blocks.resize_with(len, || SentBlock { prefix: Vec::new(), bytes: None });
        let sent = &mut self.sent_blocks[index];
        let mut share = |parts: [&[u8]; 2]| {
            transport.share(|out| parts.iter().for_each(|it| out.extend_from_slice(it)))
        };
        if body.len() > COPIED_BYTES_MAX {
            let body = sent.bytes.get_or_insert_with(|| share([body, &[]])).clone();
            return [Some(share([prefix, &[]])), Some(body)];
        }
        if sent.bytes.is_none() || sent.prefix != *prefix {
            sent.bytes = Some(share([prefix, body]));
            std::mem::swap(&mut sent.prefix, prefix);
        }
        [sent.bytes.clone(), None]
    }
}
