//! The envelope of everything that is stored: a fixed header, one `rkyv` archive, and padding.
//!
//! ```text
//! 0          4            8              16           24          28        29     30      31
//! | crc u32  | length u32 | position u64 | synced u64 | epoch u32 | version | kind | flags | 0 |
//! ```
//!
//! Little-endian. The CRC32C covers the rest of the header and the archive. Since that includes the
//! position, a frame is not mistaken for another when it turns up in the wrong place.

use rkyv::rancor::Failure;
use rkyv::util::AlignedVec;

use crate::corrections::ClockRecord;
use crate::record::{self, Layout, Record, SegmentStart, kind};
use crate::{ArchivedEvent, Epoch, FORMAT_VERSION, Mark, Position};

pub(crate) const HEADER_BYTES: usize = 32;
pub(crate) const ALIGN: usize = 8;

/// The next frame belongs to the same batch, which survives a crash whole or not at all.
const CONTINUED: u8 = 1;

/// The size of a frame whose archive has this length.
pub(crate) const fn bytes_for(archive_len: usize) -> usize {
    HEADER_BYTES + archive_len.next_multiple_of(ALIGN)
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
}

impl Header {
    /// Completes a frame whose archive is in place. Returns the size of the frame.
    pub(crate) fn seal(&self, frame: &mut [u8], archive_len: usize) -> usize {
        let flags = if self.continued { CONTINUED } else { 0 };
        frame[4..8].copy_from_slice(&(archive_len as u32).to_le_bytes());
        frame[8..16].copy_from_slice(&self.position.0.to_le_bytes());
        frame[16..24].copy_from_slice(&self.synced.0.to_le_bytes());
        frame[24..28].copy_from_slice(&self.epoch.0.to_le_bytes());
        frame[28..32].copy_from_slice(&[FORMAT_VERSION, self.kind, flags, 0]);
        let crc = crc32c::crc32c(&frame[4..HEADER_BYTES + archive_len]);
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
    Event(&'a ArchivedEvent<'static>),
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
        if crc32c::crc32c(covered) != u32::from_le_bytes(frame.field(0)) {
            return Err(FrameError::Corrupt("the checksum does not match"));
        }
        match frame.0[28] {
            0..=FORMAT_VERSION => Ok(frame),
            version => Err(FrameError::NewerFormat(version)),
        }
    }

    /// The frame at the start of `bytes`, which was checked before or written by this process.
    pub(crate) fn trusted(bytes: &'a [u8]) -> Self {
        Self(&bytes[..bytes_for(Self(bytes).archive_len())])
    }

    /// Reads the position in the header at the start of `bytes`, as a quick test before `verify`.
    pub(crate) fn peek_position(bytes: &[u8]) -> Option<Position> {
        (bytes.len() >= HEADER_BYTES).then(|| Frame(bytes).header().position)
    }

    pub(crate) fn header(self) -> Header {
        Header {
            position: Position(u64::from_le_bytes(self.field(8))),
            synced: Position(u64::from_le_bytes(self.field(16))),
            epoch: Epoch(u32::from_le_bytes(self.field(24))),
            kind: self.0[29],
            continued: self.0[30] & CONTINUED != 0,
        }
    }

    /// The mark at the end of this frame.
    pub(crate) fn mark(self) -> Mark {
        let Header { epoch, position, .. } = self.header();
        Mark { epoch, position: Position(position.0.saturating_add(self.0.len() as u64)) }
    }

    pub(crate) fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub(crate) fn archive(self) -> &'a [u8] {
        &self.0[HEADER_BYTES..][..self.archive_len()]
    }

    /// Validates and decodes the archive.
    pub(crate) fn content(self) -> Result<Content<'a>, FrameError> {
        let archive = self.archive();
        match self.header().kind {
            kind::EVENT => rkyv::access::<_, Failure>(archive).ok().map(Content::Event),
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

    fn archive_len(self) -> usize {
        u32::from_le_bytes(self.field(4)) as usize
    }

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
    let mut found = false;
    for bytes in [&raw[..], &sealed[..]] {
        let content = Frame::verify(bytes).and_then(Frame::content);
        if let Ok(Content::Event(event)) = content {
            let attributes = ["id", "subject"].map(|name| event.attribute(name));
            let fields = (event.json(), event.dead_letter(), event.bytes_through());
            std::hint::black_box((fields, attributes));
        }
        found |= content.is_ok();
    }
    found
}
