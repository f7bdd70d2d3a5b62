//! Cursors: the opaque text with which a client resumes a feed.
//!
//! ```text
//! one topic   | form 1 or 2 | checksum | epoch u32 | position u64 | offset u64 |
//! a pattern   | form 3      | checksum | epoch u32 | position u64 | ... for each log
//! no position | form 4      | checksum |
//! a pattern   | form 5      | checksum | log u16 | epoch u32 | position u64 | ... for each log
//! ```
//!
//! Form 3 is for a feed whose logs are numbered from 0 without a gap, and form 5 for any other.
//!
//! Numbers are big-endian, and the whole is in URL-safe base64. The checksum has 3 bytes, and
//! hashes the topic or pattern and the bytes that follow. A cursor that was altered, or that
//! belongs to another feed, is therefore not mistaken for a position.
//!
//! In a cluster, a dot and the feed's [`TopicOffsets`] follow, from which any other instance can
//! resume.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use millrace_wal::{Epoch, Mark, Offset, Position, StoredEvent};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::backend::TopicOffsets;
use crate::{ApiError, LogId, Resync, Topics};

const IN_TOPIC: u8 = 1;
const IN_SNAPSHOT: u8 = 2;
const UNDER_PATTERN: u8 = 3;
const NO_POSITION: u8 = 4;
const IN_LISTED_LOGS: u8 = 5;

const HEAD_BYTES: usize = 4;
const MARK_BYTES: usize = 12;
const LISTED_MARK_BYTES: usize = 2 + MARK_BYTES;
const BYTES: usize = HEAD_BYTES + MARK_BYTES + 8;
const TEXT_BYTES: usize = BYTES / 3 * 4;

/// A reader's position in one log. The mark distinguishes two histories that gave the same offset
/// to different events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FeedPosition {
    /// The offset of the last event that was read. It has no meaning under a pattern.
    pub(crate) offset: Offset,
    pub(crate) mark: Mark,
}

impl FeedPosition {
    pub(crate) fn after(event: &StoredEvent) -> Self {
        Self { offset: event.offset(), mark: event.mark() }
    }

    pub(crate) fn before(event: &StoredEvent) -> Self {
        Self { offset: event.offset().previous(), mark: event.mark_before() }
    }

    pub(crate) fn position(self) -> Position {
        self.mark.position
    }

    pub(crate) fn or_later(self, other: Self) -> Self {
        if other.position() > self.position() { other } else { self }
    }
}

/// A position in one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cursor([u8; BYTES]);

impl Cursor {
    /// The cursor that covers `event` and all earlier events of its topic.
    pub fn after(event: &StoredEvent) -> Self {
        Self::new(event.topic(), FeedPosition::after(event))
    }

    pub(crate) fn new(topic: &str, position: FeedPosition) -> Self {
        let mut bytes = [IN_TOPIC; BYTES];
        bytes[HEAD_BYTES..][..MARK_BYTES].copy_from_slice(&mark_to_bytes(position.mark));
        bytes[HEAD_BYTES + MARK_BYTES..].copy_from_slice(&position.offset.0.to_be_bytes());
        write_checksum(topic, &mut bytes);
        Self(bytes)
    }

    /// Marks the cursor as lying inside a snapshot, from where a feed cannot resume.
    pub(crate) fn in_snapshot(mut self) -> Self {
        self.0[0] = IN_SNAPSHOT;
        self
    }

    /// The offset of the last event that the cursor covers.
    pub fn offset(&self) -> Offset {
        Offset(u64::from_be_bytes(*self.0.last_chunk().expect("it ends with the offset")))
    }

    /// The bytes of which the text is made.
    pub fn to_bytes(self) -> [u8; BYTES] {
        self.0
    }

    /// The URL-safe text that clients see.
    pub fn encode(&self) -> impl std::ops::Deref<Target = str> + use<> {
        let mut text = Text([0; TEXT_BYTES]);
        URL_SAFE_NO_PAD.encode_slice(self.0, &mut text.0).expect("the text is sized for the bytes");
        text
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.encode())
    }
}

struct Text([u8; TEXT_BYTES]);

impl std::ops::Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        std::str::from_utf8(&self.0).expect("base64 is ASCII")
    }
}

/// A position in a whole feed: in its one topic, or in every log that its pattern covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FeedCursor {
    bytes: Box<[u8]>,
    topic_offsets: Option<String>,
}

impl FeedCursor {
    /// `positions` has one entry for each of the feed's logs, in order.
    pub(crate) fn new(topics: &Topics, positions: &[(LogId, FeedPosition)]) -> Self {
        let name = topics.name().key();
        if topics.single().is_some() {
            return Cursor::new(name, positions[0].1).into();
        }
        let lists_logs = positions.iter().zip(0..).any(|((log, _), index)| log.0 != index);
        let mut bytes = vec![if lists_logs { IN_LISTED_LOGS } else { UNDER_PATTERN }; HEAD_BYTES];
        for (log, position) in positions {
            bytes.extend(lists_logs.then_some(log.0.to_be_bytes()).into_iter().flatten());
            bytes.extend(mark_to_bytes(position.mark));
        }
        write_checksum(name, &mut bytes);
        Self { bytes: bytes.into(), topic_offsets: None }
    }

    /// A cursor with no position in this instance's logs, for a reader that is ahead of them.
    pub(crate) fn without_position(name: &str) -> Self {
        let mut bytes = [NO_POSITION; HEAD_BYTES];
        write_checksum(name, &mut bytes);
        Self { bytes: bytes.into(), topic_offsets: None }
    }

    pub(crate) fn with_offsets(self, topic_offsets: Option<String>) -> Self {
        Self { topic_offsets, ..self }
    }

    /// The cursor's backend offsets, if it has any and belongs to a feed on `topics`.
    pub(crate) fn topic_offsets(&self, topics: &Topics) -> Option<TopicOffsets> {
        let text = self.topic_offsets.as_ref().filter(|_| self.has_checksum_for(topics))?;
        TopicOffsets::parse(text, topics).filter(|_| self.bytes[0] != IN_SNAPSHOT)
    }

    fn has_checksum_for(&self, topics: &Topics) -> bool {
        let (head, body) = self.bytes.split_at(HEAD_BYTES);
        head[1..] == checksum(topics.name().key(), body)
    }

    /// A cursor from which a feed cannot resume.
    pub(crate) fn in_snapshot(topics: &Topics) -> Self {
        Cursor::new(topics.name().key(), FeedPosition::default()).in_snapshot().into()
    }

    /// The offset of the last event that the cursor covers, if it is a position in one topic.
    pub fn offset(&self) -> Option<Offset> {
        let bytes =
            <[u8; BYTES]>::try_from(&*self.bytes).ok().filter(|bytes| bytes[0] == IN_TOPIC)?;
        Some(Cursor(bytes).offset())
    }

    /// The cursor's position in each of the `logs` of a feed on `topics`. A log that the cursor does not
    /// know had none of those topics when the cursor was sent, and so is read from its start.
    pub(crate) fn positions(
        &self,
        topics: &Topics,
        logs: &[LogId],
    ) -> Result<Vec<FeedPosition>, Resync> {
        let (head, body) = self.bytes.split_at(HEAD_BYTES);
        let marks: Vec<(LogId, &[u8; MARK_BYTES])> = match head[0] {
            IN_SNAPSHOT => return Err(Resync::MidSnapshot),
            IN_TOPIC => logs.iter().copied().zip(body.as_chunks().0).collect(),
            IN_LISTED_LOGS => {
                let listed = body.as_chunks::<LISTED_MARK_BYTES>().0.iter();
                listed
                    .map(|[high, low, mark @ ..]| (LogId(u16::from_be_bytes([*high, *low])), mark))
                    .collect()
            }
            _ => (0..=u16::MAX).map(LogId).zip(body.as_chunks().0).collect(),
        };
        if marks.is_empty() || !self.has_checksum_for(topics) {
            return Err(Resync::OtherHistory);
        }
        let mut positions = vec![FeedPosition::default(); logs.len()];
        for (log, mark) in marks {
            let index = logs.binary_search(&log).map_err(|_| Resync::OtherHistory)?;
            let offset = self.offset().unwrap_or_default();
            positions[index] = FeedPosition { offset, mark: mark_from_bytes(mark) };
        }
        Ok(positions)
    }
}

impl From<Cursor> for FeedCursor {
    fn from(cursor: Cursor) -> Self {
        Self { bytes: cursor.0.into(), topic_offsets: None }
    }
}

impl FromStr for FeedCursor {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let (text, topic_offsets) =
            text.split_once('.').map_or((text, None), |(text, rest)| (text, Some(rest.into())));
        let bytes: Box<[u8]> = URL_SAFE_NO_PAD.decode(text).unwrap_or_default().into();
        match (bytes.first(), bytes.len()) {
            (Some(&(IN_TOPIC | IN_SNAPSHOT)), BYTES) | (Some(&NO_POSITION), HEAD_BYTES) => {
                Ok(Self { bytes, topic_offsets })
            }
            (Some(&UNDER_PATTERN), len) if len % MARK_BYTES == HEAD_BYTES => {
                Ok(Self { bytes, topic_offsets })
            }
            (Some(&IN_LISTED_LOGS), len) if len % LISTED_MARK_BYTES == HEAD_BYTES => {
                Ok(Self { bytes, topic_offsets })
            }
            _ => Err(ApiError::parameter("must be a cursor, exactly as the broker sent it")),
        }
    }
}

impl fmt::Display for FeedCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        base64::display::Base64Display::new(&self.bytes, &URL_SAFE_NO_PAD).fmt(f)?;
        self.topic_offsets.iter().try_for_each(|topic_offsets| write!(f, ".{topic_offsets}"))
    }
}

fn checksum(name: &str, body: &[u8]) -> [u8; HEAD_BYTES - 1] {
    let [checksum @ .., _, _, _, _, _] =
        xxh3_64_with_seed(body, xxh3_64(name.as_bytes())).to_be_bytes();
    checksum
}

fn write_checksum(name: &str, bytes: &mut [u8]) {
    let (head, body) = bytes.split_at_mut(HEAD_BYTES);
    head[1..].copy_from_slice(&checksum(name, body));
}

fn mark_to_bytes(mark: Mark) -> [u8; MARK_BYTES] {
    let [_, _, _, _, bytes @ ..] =
        (u128::from(mark.epoch.0) << 64 | u128::from(mark.position.0)).to_be_bytes();
    bytes
}

fn mark_from_bytes(bytes: &[u8; MARK_BYTES]) -> Mark {
    let number = bytes.iter().fold(0, |number, byte| number << 8 | u128::from(*byte));
    Mark { epoch: Epoch((number >> 64) as u32), position: Position(number as u64) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARK: Mark = Mark { epoch: Epoch(0xfeed_beef), position: Position(3 << 32 | 4096) };

    fn positions_of(text: &str, followed: &str, logs: u16) -> Result<Vec<FeedPosition>, Resync> {
        let logs = Vec::from_iter((0..logs).map(LogId));
        text.parse::<FeedCursor>().unwrap().positions(&Topics::parse(followed).unwrap(), &logs)
    }

    #[test]
    fn a_cursor_is_valid_only_for_its_own_topic() {
        let position = FeedPosition { offset: Offset(42), mark: MARK };
        let text = Cursor::new("fx", position).to_string();
        assert_eq!(positions_of(&text, "fx", 1), Ok(vec![position]));
        assert_eq!(positions_of(&text, "fy", 1), Err(Resync::OtherHistory));
        assert_eq!(positions_of(&text, "f*", 1), Err(Resync::OtherHistory));
        assert_eq!(
            positions_of(&(text[..31].to_owned() + "A"), "fx", 1),
            Err(Resync::OtherHistory)
        );
        let text = Cursor::new("fx", position).in_snapshot().to_string();
        assert_eq!(positions_of(&text, "fx", 1), Err(Resync::MidSnapshot));
    }

    #[test]
    fn a_pattern_cursor_has_a_position_in_each_log() {
        let (read, start) =
            (FeedPosition { mark: MARK, offset: Offset(0) }, FeedPosition::default());
        let pattern = Topics::parse("fx/>").unwrap();
        let text = FeedCursor::new(&pattern, &[(LogId(0), read), (LogId(1), start)]).to_string();
        assert_eq!(positions_of(&text, "fx/>", 2), Ok(vec![read, start]));
        assert_eq!(positions_of(&text, "fx/>", 1), Err(Resync::OtherHistory));
        assert_eq!(positions_of(&text, "fx/*", 2), Err(Resync::OtherHistory));

        // A log that is new to the feed is read from its start.
        let text = FeedCursor::new(&pattern, &[(LogId(2), read)]).to_string();
        assert_eq!(positions_of(&text, "fx/>", 4), Ok(vec![start, start, read, start]));
        assert_eq!(positions_of(&text, "fx/>", 2), Err(Resync::OtherHistory));
    }

    #[test]
    fn text_that_is_not_a_cursor_is_refused() {
        for text in ["", "42", "AQ", "Aw", "not a cursor"] {
            assert!(text.parse::<FeedCursor>().is_err(), "{text}");
        }
    }
}
