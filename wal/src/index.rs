//! Finds the events of one topic in one segment.
//!
//! The active segment has an [`OpenIndex`] in memory. A sealed one has an [`Index`] in a file beside
//! it, which is never trusted without its checksum and is rebuilt from the segment when in doubt.

#![allow(unsafe_code)]

use std::hash::BuildHasher;
use std::ops::Range;

use compact_str::CompactString;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use rkyv::rancor::Failure;
use rkyv::rend::u32_le;
use rkyv::util::AlignedVec;
use rkyv::{Archive, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::disk::Mapping;
use crate::frame::{Content, Frame, FrameError, Header};
use crate::record::{self, kind};
use crate::segment::Segment;
use crate::{Corruption, Offset};

/// Events of one topic with consecutive offsets.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    pub(crate) first: u64,
    /// The byte of the segment at which each event's frame starts.
    pub(crate) frame_starts: &'a [u32_le],
    /// The total size of the frames.
    pub(crate) bytes: u32,
    /// In a sealed segment, where the run begins in [`Index::frame_starts`].
    pub(crate) start: usize,
}

impl Run<'_> {
    pub(crate) fn len(self) -> usize {
        self.frame_starts.len()
    }

    /// The size of so many events of the run's mean size.
    pub(crate) fn bytes_of(self, events: usize) -> u64 {
        u64::from(self.bytes) * events as u64 / self.len().max(1) as u64
    }

    /// The events at these indexes.
    pub(crate) fn part(self, indexes: Range<usize>) -> Self {
        Self {
            first: self.first.saturating_add(indexes.start as u64),
            bytes: self.bytes_of(indexes.len()) as u32,
            start: self.start + indexes.start,
            frame_starts: &self.frame_starts[indexes],
        }
    }

    /// The events with offsets from `first` to `last`, of which there may be none.
    pub(crate) fn within(self, first: u64, last: u64) -> Self {
        let index = |offset: u64| offset.saturating_sub(self.first).min(self.len() as u64) as usize;
        self.part(index(first)..index(last.saturating_add(1).max(first)))
    }

    pub(crate) fn frame_start(self, offset: Offset) -> Option<u32> {
        let index = usize::try_from(offset.0.checked_sub(self.first)?).ok()?;
        self.frame_starts.get(index).map(|frame_start| frame_start.to_native())
    }
}

/// A hash table grows all at once, which with a segment full of topics would take milliseconds.
/// They are therefore spread over this many tables.
const TABLES: usize = 256;

pub(crate) struct OpenIndex {
    hasher: RandomState,
    tables: Box<[HashTable<OpenTopic>; TABLES]>,
}

/// A topic with a short name and few events allocates nothing. A helper thread frees the index, and
/// the shard would pay for each of those blocks in its next allocations.
pub(crate) struct OpenTopic {
    hash: u64,
    key: CompactString,
    runs: SmallVec<[OpenRun; 1]>,
    /// Where its last few shared frames start, newest first.
    pub(crate) shared_frames: [u32; 4],
}

impl OpenTopic {
    /// Adds the event whose frame starts at `at`. `bytes` includes a shared frame that it has added.
    #[inline]
    pub(crate) fn add(&mut self, offset: u64, at: usize, bytes: usize) {
        let (frame_start, bytes) = (u32_le::from_native(at as u32), bytes as u32);
        match self.runs.last_mut() {
            Some(run) if offset.checked_sub(run.first) == Some(run.frame_starts.len() as u64) => {
                run.frame_starts.push(frame_start);
                run.bytes += bytes;
            }
            _ => self.runs.push(OpenRun {
                first: offset,
                frame_starts: smallvec![frame_start],
                bytes,
            }),
        }
    }
}

impl Default for OpenIndex {
    fn default() -> Self {
        Self { hasher: RandomState::default(), tables: Box::new([const { HashTable::new() }; _]) }
    }
}

struct OpenRun {
    first: u64,
    frame_starts: SmallVec<[u32_le; 4]>,
    bytes: u32,
}

impl OpenIndex {
    /// A topic's hash and its table, which is chosen by bits that the table itself does not use.
    fn locate(&self, topic: &str) -> (u64, usize) {
        let hash = self.hasher.hash_one(topic);
        (hash, (hash >> 32) as usize % TABLES)
    }

    #[inline]
    pub(crate) fn topic_mut(&mut self, topic: &str) -> &mut OpenTopic {
        let (hash, table) = self.locate(topic);
        let entry = self.tables[table].entry(hash, |it| &*it.key == topic, |it| it.hash);
        let (runs, shared_frames) = Default::default();
        entry
            .or_insert_with(|| OpenTopic { hash, key: topic.into(), runs, shared_frames })
            .into_mut()
    }

    pub(crate) fn runs(&self, topic: &str) -> impl Iterator<Item = Run<'_>> {
        let (hash, table) = self.locate(topic);
        let found = self.tables[table].find(hash, |it| &*it.key == topic);
        found.into_iter().flat_map(|topic| &topic.runs).map(|run| Run {
            first: run.first,
            frame_starts: &run.frame_starts,
            bytes: run.bytes,
            start: 0,
        })
    }

    fn scan(segment: &Segment) -> Result<Self, Corruption> {
        let (mut index, mut at, mut shared_bytes) = (Self::default(), 0, 0);
        while at < segment.len() {
            let corruption = |error: FrameError| segment.corruption(at, error.problem());
            let frame = segment.frame(at).map_err(corruption)?;
            match segment.content(at, frame).map_err(corruption)? {
                Content::Event(event) => {
                    let bytes = std::mem::take(&mut shared_bytes) + frame.bytes().len();
                    index.topic_mut(event.topic).add(event.offset.0, at, bytes);
                }
                Content::Shared => shared_bytes = frame.bytes().len(),
                _ => {}
            }
            at += frame.bytes().len();
        }
        Ok(index)
    }

    fn into_table(self) -> Table {
        let mut topics: Vec<_> = (*self.tables).into_iter().flatten().collect();
        topics.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        let mut table = Table { runs: Vec::new(), frame_starts: Vec::new() };
        for OpenTopic { key: topic, runs, .. } in topics {
            for OpenRun { first, frame_starts, bytes } in runs {
                let (start, count) = (table.frame_starts.len() as u32, frame_starts.len() as u32);
                table.runs.push(TableRun { first, topic: topic.to_string(), start, count, bytes });
                table.frame_starts.extend(frame_starts.iter().map(|at| at.to_native()));
            }
        }
        table
    }
}

/// The archive in an index file.
#[derive(Archive, Serialize)]
struct Table {
    /// Sorted by topic, then by offset.
    runs: Vec<TableRun>,
    frame_starts: Vec<u32>,
}

#[derive(Archive, Serialize)]
struct TableRun {
    first: u64,
    topic: String,
    /// The run's part of `frame_starts`.
    start: u32,
    count: u32,
    bytes: u32,
}

/// One frame that holds a valid [`Table`].
pub(crate) enum Index {
    File(Mapping),
    /// The fallback when the file cannot be written.
    Heap(AlignedVec),
}

impl Index {
    /// Loads the index of a sealed segment, or makes it and stores it for the next time.
    pub(crate) fn load_or_build(
        segment: &Segment,
        open: Option<OpenIndex>,
    ) -> Result<Self, Corruption> {
        let open = match open {
            Some(open) => open,
            None => match Self::load(segment) {
                Some(index) => return Ok(index),
                None => OpenIndex::scan(segment)?,
            },
        };
        let file = Self::header(segment).to_frame(&record::encode(&open.into_table()));
        let name = segment.id.index_name();
        if let Err(error) = segment.disk.write_unsynced(&name, &file) {
            tracing::warn!(file = segment.disk.path(&name), %error, "keeping an index in memory");
            return Ok(Self::Heap(file));
        }
        Ok(Self::load(segment).unwrap_or(Self::Heap(file)))
    }

    /// The index in the segment's index file, if that is valid and was built for this segment.
    pub(crate) fn load(segment: &Segment) -> Option<Self> {
        let file = segment.disk.open(&segment.id.index_name()).ok()?;
        let frame = Frame::verify(file.bytes()).ok()?;
        let identity = |header: Header| (header.kind, header.position, header.epoch);
        let valid = identity(frame.header()) == identity(Self::header(segment))
            && rkyv::access::<ArchivedTable, Failure>(frame.archive()).is_ok();
        valid.then_some(Self::File(file))
    }

    /// Ties an index to its segment's number, length and epoch.
    fn header(segment: &Segment) -> Header {
        Header {
            position: segment.end(),
            epoch: segment.frame(0).map(|frame| frame.header().epoch).unwrap_or_default(),
            kind: kind::INDEX,
            ..Header::default()
        }
    }

    /// The runs of one topic that reach `from` or lie beyond it.
    pub(crate) fn runs(&self, topic: &str, from: u64) -> impl Iterator<Item = Run<'_>> {
        let table = self.table();
        let start = table.runs.partition_point(|run| {
            let end = run.first.to_native().saturating_add(run.count.to_native().into());
            (run.topic.as_str(), end) <= (topic, from)
        });
        let runs = table.runs[start..].iter().take_while(move |run| run.topic == topic);
        runs.map(|run| table.run(run))
    }

    /// Where each event's frame starts, run after run.
    pub(crate) fn frame_starts(&self) -> &[u32_le] {
        &self.table().frame_starts
    }

    /// The memory that the index takes for want of a file.
    pub(crate) fn heap_bytes(&self) -> usize {
        match self {
            Self::File(_) => 0,
            Self::Heap(bytes) => bytes.len(),
        }
    }

    /// The runs, by topic and then by offset.
    pub(crate) fn all_runs(
        &self,
    ) -> impl DoubleEndedIterator<Item = (&str, Run<'_>)> + ExactSizeIterator {
        let table = self.table();
        table.runs.iter().map(|run| (run.topic.as_str(), table.run(run)))
    }

    fn table(&self) -> &ArchivedTable {
        let file = match self {
            Self::File(mapping) => mapping.bytes(),
            Self::Heap(bytes) => bytes,
        };
        // SAFETY: `load` validated the archive or `load_or_build` serialised it, and it has not changed since.
        unsafe { rkyv::access_unchecked(Frame::trusted(file).archive()) }
    }
}

impl ArchivedTable {
    fn run(&self, run: &ArchivedTableRun) -> Run<'_> {
        let (start, count) = (run.start.to_native() as usize, run.count.to_native() as usize);
        let frame_starts = self.frame_starts.get(start..start + count).unwrap_or_default();
        let start = start.min(self.frame_starts.len());
        Run { first: run.first.into(), frame_starts, bytes: run.bytes.into(), start }
    }
}
