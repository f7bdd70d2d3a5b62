//! The envelope of everything that is stored: a fixed header, one `rkyv` archive, and padding.
//!
//! ```text
//! 0          4            8              16           24          28        29     30      31
//! | crc u32  | length u32 | position u64 | synced u64 | epoch u32 | version | kind | flags | 0 |
//! ```
//!
//! Little-endian. The CRC32C covers the rest of the header and the archive. Since that includes the
//! position, a frame is not mistaken for another when it turns up in the wrong place.

use rkyv::Serialize;
use rkyv::api::low::LowSerializer;
use rkyv::rancor::Failure;
use rkyv::ser::Positional;
use rkyv::ser::allocator::SubAllocator;
use rkyv::ser::writer::Buffer;
use rkyv::util::AlignedVec;

use crate::corrections::ClockRecord;
use crate::event_frames::{ArchivedBinaryEvent, ArchivedJsonEvent, ArchivedShared};
use crate::record::{self, Layout, Record, SegmentStart, kind};
use crate::{Epoch, Event, EventFlags, FORMAT_VERSION, Mark, Position};

pub(crate) const HEADER_BYTES: usize = 32;
pub(crate) const ALIGN: usize = 8;

/// The next frame belongs to the same batch, which survives a crash whole or not at all.
const CONTINUED: u8 = 1;
/// The three bits above that one are the [`EventFlags`].
const FLAGS_MAX: u8 = 15;

/// The size of a frame whose archive has this length.
pub(crate) const fn bytes_for(archive_len: usize) -> usize {
    HEADER_BYTES + archive_len.next_multiple_of(ALIGN)
}

/// An archive that can be written without scratch space.
pub(crate) trait Flat:
    for<'a> Serialize<LowSerializer<Buffer<'a>, SubAllocator<'a>, Failure>>
{
}

impl<T: for<'a> Serialize<LowSerializer<Buffer<'a>, SubAllocator<'a>, Failure>>> Flat for T {}

/// Writes an archive at the start of `out`, which must have room for it. Returns its length.
#[inline]
pub(crate) fn serialize(value: &impl Flat, out: &mut [u8]) -> usize {
    let (out, scratch) = (Buffer::from(out), SubAllocator::empty());
    let written = rkyv::api::low::to_bytes_in_with_alloc::<_, _, Failure>(value, out, scratch);
    written.expect("space was reserved for the archive").pos()
}

/// Whether a search for frames in a damaged file could take a part of `data` for one, if that were
/// stored at `position`. A client could otherwise forge a stamp, a record or another topic's event.
///
/// In a segment, a frame is found only at the position that it claims. Compaction moves frames, but
/// only those of events, so in its files no others are found.
pub(crate) fn could_pass_for_frame(data: &[u8], position: Position) -> bool {
    let (words, _) = data.as_chunks::<ALIGN>();
    let word = |index: usize| u64::from_le_bytes(words[index]);
    let claims_its_place = |index| word(index) == position.0 + (index * ALIGN) as u64 - 8;
    let ends_header_of_event = |index| is_header_end_of_event(word(index));
    let is_position = |word: u64| word >> 32 != 0 && word.is_multiple_of(ALIGN as u64);
    has_suspect_word(data, position.segment())
        && (0..words.len()).any(|index| {
            claims_its_place(index)
                || (ends_header_of_event(index) && (index < 2 || is_position(word(index - 2))))
        })
}

/// Whether the high half of any word could be that of a position in `segment`, or of a header's end.
/// Nearly all data has none. The halves are tested in lanes, which compiles to vector instructions.
fn has_suspect_word(data: &[u8], segment: u32) -> bool {
    const { assert!(FORMAT_VERSION < 4 && kind::BINARY_EVENT < 16) };
    let mut lanes = [0_u32; 8];
    let mut test = |bytes: &[u8]| {
        for (lane, half) in lanes.iter_mut().zip(bytes.as_chunks().0) {
            let half = u32::from_le_bytes(*half);
            *lane |= u32::from((half == segment) | ((half & 0xfff0_f0fc == 0) & (half != 0)));
        }
    };
    let (blocks, rest) = data.as_chunks::<32>();
    blocks.iter().for_each(|block| test(block));
    test(rest);
    lanes.iter().skip(1).step_by(2).any(|lane| *lane != 0)
}

/// Whether these could be the last eight bytes of the header of an event or a shared frame.
#[inline]
fn is_header_end_of_event(word: u64) -> bool {
    let [.., version, kind, flags, zero] = word.to_le_bytes();
    let is_of_event =
        (kind == kind::JSON_EVENT) | (kind == kind::SHARED) | (kind == kind::BINARY_EVENT);
    (version.wrapping_sub(1) < FORMAT_VERSION) & is_of_event & (flags <= FLAGS_MAX) & (zero == 0)
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header {
    /// Where the frame was first written. Rewriting a segment moves frames but keeps this.
    pub(crate) position: Position,
    /// The stamp: how far the log was known to be on disk when the frame was written.
    pub(crate) synced: Position,
    pub(crate) epoch: Epoch,
    pub(crate) kind: u8,
    pub(crate) continued: bool,
    pub(crate) event_flags: EventFlags,
}

impl Header {
    /// Completes a frame whose archive is in place. Returns the size of the frame.
    pub(crate) fn seal(&self, frame: &mut [u8], archive_len: usize) -> usize {
        let flags = if self.continued { CONTINUED } else { 0 } | self.event_flags.to_bits() << 1;
        frame[4..8].copy_from_slice(&(archive_len as u32).to_le_bytes());
        frame[8..16].copy_from_slice(&self.position.0.to_le_bytes());
        frame[16..24].copy_from_slice(&self.synced.0.to_le_bytes());
        frame[24..28].copy_from_slice(&self.epoch.0.to_le_bytes());
        frame[28..32].copy_from_slice(&[FORMAT_VERSION, self.kind, flags, 0]);
        let crc = crc_fast::crc32_iscsi(&frame[4..HEADER_BYTES + archive_len]);
        frame[..4].copy_from_slice(&crc.to_le_bytes());
        bytes_for(archive_len)
    }

    /// Writes a frame at the start of `out`. Returns its size.
    pub(crate) fn write(&self, out: &mut [u8], archive: &[u8]) -> usize {
        out[HEADER_BYTES..][..archive.len()].copy_from_slice(archive);
        self.seal(out, archive.len())
    }

    /// Encodes a frame into a buffer of its own.
    pub(crate) fn to_frame(self, archive: &[u8]) -> AlignedVec {
        let mut file = AlignedVec::new();
        file.resize(bytes_for(archive.len()), 0);
        self.write(&mut file, archive);
        file
    }
}

/// Why some bytes are not a frame that this build can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameError {
    Corrupt(&'static str),
    NewerFormat(u8),
}

impl FrameError {
    pub(crate) fn problem(self) -> &'static str {
        match self {
            Self::Corrupt(problem) => problem,
            Self::NewerFormat(_) => "the frame is in a newer format",
        }
    }
}

/// A frame's bytes, with the padding.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a>(&'a [u8]);

/// What a frame of a segment holds.
pub(crate) enum Content<'a> {
    Event(Event<'a>),
    Shared,
    SegmentStart(SegmentStart),
    Stamp,
    Layout(Layout),
    RetentionFloor(Position),
    ClockRecord(ClockRecord),
    Record(Record),
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes`, if its checksum holds.
    pub(crate) fn verify(bytes: &'a [u8]) -> Result<Self, FrameError> {
        if bytes.len() < HEADER_BYTES || bytes.len() < bytes_for(Self(bytes).archive_len()) {
            return Err(FrameError::Corrupt("the file ends inside a frame"));
        }
        let frame = Self::trusted(bytes);
        let covered = &frame.0[4..HEADER_BYTES + frame.archive_len()];
        if crc_fast::crc32_iscsi(covered) != u32::from_le_bytes(frame.field(0)) {
            return Err(FrameError::Corrupt("the checksum does not match"));
        }
        match frame.0[28] {
            0..=FORMAT_VERSION => Ok(frame),
            version => Err(FrameError::NewerFormat(version)),
        }
    }

    /// The frame at the start of `bytes`, which was checked before or written by this process.
    #[inline]
    pub(crate) fn trusted(bytes: &'a [u8]) -> Self {
        Self(&bytes[..bytes_for(Self(bytes).archive_len())])
    }

    /// Reads the position in the header at the start of `bytes`, as a quick test before `verify`.
    pub(crate) fn peek_position(bytes: &[u8]) -> Option<Position> {
        (bytes.len() >= HEADER_BYTES).then(|| Frame(bytes).header().position)
    }

    /// Whether the frame is of a kind that compaction copies.
    pub(crate) fn is_of_event(self) -> bool {
        is_header_end_of_event(u64::from_le_bytes(self.field(24)))
    }

    #[inline]
    pub(crate) fn header(self) -> Header {
        Header {
            position: Position(u64::from_le_bytes(self.field(8))),
            synced: Position(u64::from_le_bytes(self.field(16))),
            epoch: Epoch(u32::from_le_bytes(self.field(24))),
            kind: self.0[29],
            continued: self.0[30] & CONTINUED != 0,
            event_flags: EventFlags::from_bits(self.0[30] >> 1),
        }
    }

    /// The mark at the end of this frame.
    #[inline]
    pub(crate) fn mark(self) -> Mark {
        let Header { epoch, position, .. } = self.header();
        Mark { epoch, position: Position(position.0.saturating_add(self.0.len() as u64)) }
    }

    #[inline]
    pub(crate) fn bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub(crate) fn archive(self) -> &'a [u8] {
        &self.0[HEADER_BYTES..][..self.archive_len()]
    }

    /// Validates and decodes the archive. `before` returns the valid frame that starts so many bytes
    /// before this one, if there is one.
    pub(crate) fn content(
        self,
        before: impl FnOnce(usize) -> Option<Self>,
    ) -> Result<Content<'a>, FrameError> {
        let (archive, flags) = (self.archive(), self.header().event_flags);
        match self.header().kind {
            kind::JSON_EVENT => rkyv::access::<ArchivedJsonEvent<'_>, Failure>(archive)
                .ok()
                .map(|event| Content::Event(event.view(flags))),
            kind::BINARY_EVENT => match rkyv::access::<ArchivedBinaryEvent<'_>, Failure>(archive) {
                Ok(event) => {
                    let shared = before(event.shared_distance()).and_then(Self::shared);
                    let lost = FrameError::Corrupt("the frame with the event's topic is damaged");
                    Some(Content::Event(event.view(shared.ok_or(lost)?, flags)))
                }
                Err(Failure) => None,
            },
            kind::SHARED => self.shared().map(|_| Content::Shared),
            kind::SEGMENT_START => record::decode(archive).map(Content::SegmentStart),
            kind::STAMP => Some(Content::Stamp),
            kind::LAYOUT => record::decode(archive).map(Content::Layout),
            kind::RETENTION_FLOOR => {
                record::decode(archive).map(|end| Content::RetentionFloor(Position(end)))
            }
            kind::CLOCK => record::decode(archive).map(Content::ClockRecord),
            other => Record::decode(other, archive).map(Content::Record),
        }
        .ok_or(FrameError::Corrupt("the frame holds no record that this build knows"))
    }

    fn shared(self) -> Option<&'a ArchivedShared<'static>> {
        (self.header().kind == kind::SHARED).then_some(())?;
        rkyv::access::<_, Failure>(self.archive()).ok()
    }

    #[inline]
    fn archive_len(self) -> usize {
        u32::from_le_bytes(self.field(4)) as usize
    }

    #[inline]
    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        self.0[at..at + N].try_into().expect("the range has N bytes")
    }
}

/// Reads `input` as a frame, and again as the archive of a frame whose checksum holds, which a
/// fuzzer would not find by itself. Returns whether either held a record.
#[cfg(feature = "testing")]
pub fn fuzz(input: &[u8]) -> bool {
    let mut raw = AlignedVec::<16>::new();
    raw.extend_from_slice(input);
    let (kind, archive) = input.split_first().unwrap_or((&0, &[]));
    let sealed = Header { kind: *kind, ..Header::default() }.to_frame(archive);
    let shared = Header { kind: kind::SHARED, ..Header::default() };
    let shared = shared.to_frame(&archive[..archive.len() / 2]);
    let mut found = false;
    for bytes in [&raw[..], &sealed[..]] {
        let content =
            Frame::verify(bytes).and_then(|it| it.content(|_| Frame::verify(&shared).ok()));
        if let Ok(Content::Event(event)) = content {
            let attributes = ["id", "subject"].map(|name| event.attribute(name));
            std::hint::black_box((event.json(), event.bytes_through(), attributes));
        }
        found |= content.is_ok();
    }
    found
}
