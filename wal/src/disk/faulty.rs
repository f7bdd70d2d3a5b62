//! A simulated disk that keeps what was synced, and a random part of what was not.
//!
//! A file has two contents: the page cache's, which survives a kill, and the durable one, which
//! survives a power cut. The folder's entries are cached in the same way.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;

use super::tail::FIELDS;
use super::{Appender, Disk, Mapping, MemoryDisk, TailField, TailFile};
use crate::file_id::FileId;
use crate::frame::{Content, Frame};
use crate::{Position, Replayed};

const SECTOR_BYTES: usize = 512;

/// A disk for simulations. Every choice that it makes comes from its seed.
pub struct FaultyDisk(Mutex<State>);

struct State {
    rng: Rng,
    files: BTreeMap<String, File>,
    /// For each name that has changed since the folder was last synced, the file that it had then.
    unsynced_names: BTreeMap<String, Option<File>>,
    /// The segments that this process is writing, oldest first.
    tails: VecDeque<Tail>,
    /// What [`FaultyDisk::read_appended`] last found in the newest of them.
    last_append: Option<(u32, Range<usize>)>,
    /// The highest `first_uncompacted` of any layout among those appends.
    first_uncompacted: u32,
    space: usize,
    fail_next_sync: bool,
    /// How many more operations succeed before the machine stops.
    operations_left: Option<u64>,
    halted_in: Option<String>,
    tail_file: Arc<Mutex<TailState>>,
}

#[derive(Default)]
struct TailState {
    cached: [u64; FIELDS],
    durable: [u64; FIELDS],
    power_cuts: u64,
}

struct FaultyTail(Arc<Mutex<TailState>>);

impl FaultyTail {
    fn state(&self) -> MutexGuard<'_, TailState> {
        self.0.lock().expect("a simulation has one thread")
    }
}

impl TailFile for FaultyTail {
    fn cache_id(&self) -> u64 {
        self.state().power_cuts + 1
    }

    fn get(&mut self, field: TailField) -> u64 {
        self.state().cached[field as usize]
    }

    fn set(&mut self, field: TailField, value: u64) {
        self.state().cached[field as usize] = value;
    }

    fn sync(&self) -> io::Result<()> {
        let TailState { cached, durable, .. } = &mut *self.state();
        *durable = *cached;
        Ok(())
    }
}

#[derive(Default)]
struct File {
    /// The page cache's content. A mapping, where there is one, takes precedence.
    cached: Vec<u8>,
    mapping: Option<Mapping>,
    durable: Vec<u8>,
    /// What a failed sync covered. As on Linux, no later sync writes it.
    abandoned: Range<usize>,
    /// The index of the bit that [`FaultyDisk::rot`] has flipped.
    flipped_bit: Option<usize>,
}

struct Tail {
    segment: u32,
    mapping: Mapping,
    read: usize,
    synced: usize,
}

impl File {
    fn len(&self) -> usize {
        self.mapping.as_ref().map_or(self.cached.len(), Mapping::backed)
    }

    fn unmap(&mut self) {
        if let Some(mapping) = self.mapping.take() {
            self.cached = mapping.bytes().to_vec();
            self.cached.resize(mapping.backed(), 0);
        }
    }

    fn persist(&mut self, at: usize, bytes: &[u8]) {
        let end = at + bytes.len();
        self.durable.resize(self.durable.len().max(end), 0);
        self.durable[at..end].copy_from_slice(bytes);
    }

    fn flip(&mut self, bit: usize) {
        let copies = [&mut self.cached, &mut self.durable];
        for byte in copies.into_iter().filter_map(|copy| copy.get_mut(bit / 8)) {
            *byte ^= 1 << (bit % 8);
        }
    }
}

/// Inspection.
impl FaultyDisk {
    /// An empty disk of unlimited size.
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(State {
            rng: Rng::with_seed(seed),
            files: BTreeMap::new(),
            unsynced_names: BTreeMap::new(),
            tails: VecDeque::new(),
            last_append: None,
            first_uncompacted: 1,
            space: usize::MAX,
            fail_next_sync: false,
            operations_left: None,
            halted_in: None,
            tail_file: Arc::default(),
        }))
    }

    /// The bytes that all files take up.
    pub fn used(&self) -> usize {
        self.state().used()
    }

    /// The heap that holds the files' contents, which a real disk would not take from its process.
    pub fn heap_bytes(&self) -> usize {
        let state = self.state();
        let files = state.files.values().chain(state.unsynced_names.values().flatten());
        files.map(|file| file.cached.capacity() + file.durable.capacity()).sum()
    }

    /// How many files of frames there are.
    pub fn segments(&self) -> usize {
        self.state().segments().len()
    }

    /// Visits each event and record appended since the last call, with the position of its end.
    pub fn read_appended(&self, mut visit: impl FnMut(Replayed<'_>, Position)) {
        let State { tails, last_append, first_uncompacted, .. } = &mut *self.state();
        *last_append = None;
        for Tail { segment, mapping, read, .. } in &mut *tails {
            let bytes = mapping.bytes();
            if *read < bytes.len() {
                *last_append = Some((*segment, *read..bytes.len()));
            }
            while *read < bytes.len() {
                let (at, frame) = (*read, Frame::trusted(&bytes[*read..]));
                *read += frame.bytes().len();
                let end = Position::new(*segment, *read);
                let content =
                    frame.content(|distance| Some(Frame::trusted(&bytes[at - distance..])));
                match content.expect("a log appends only valid frames") {
                    Content::Event(event) => visit(Replayed::Event(event, frame.mark()), end),
                    Content::Record(record) => visit(Replayed::Record(record), end),
                    Content::Layout(layout) => {
                        *first_uncompacted = layout.first_uncompacted.max(*first_uncompacted)
                    }
                    _ => {}
                }
            }
        }
        while tails.len() > 1 && tails[0].synced == tails[0].read && tails[1].synced > 0 {
            tails.pop_front();
        }
    }

    /// The topic and the offset of each event in the files, up to the first bad frame of each.
    pub fn events(&self) -> Vec<(String, crate::Offset)> {
        let (state, mut events) = (self.state(), Vec::new());
        for file in state.segments().into_iter().map(|id| &state.files[&id.name()]) {
            let mut aligned = rkyv::util::AlignedVec::<16>::new();
            aligned.extend_from_slice(file.mapping.as_ref().map_or(&file.cached, Mapping::bytes));
            let mut at = 0;
            while let Ok(frame) = Frame::verify(&aligned[at..]) {
                let before = |distance| Frame::verify(&aligned[at - distance..]).ok();
                if let Ok(Content::Event(event)) = frame.content(before) {
                    events.push((event.topic.to_owned(), event.offset));
                }
                at += frame.bytes().len();
            }
        }
        events
    }

    /// The furthest that retention has come, in any run, by what [`Self::read_appended`] has read.
    pub fn trimmed_to(&self) -> Position {
        match self.state().first_uncompacted {
            1 => Position::default(),
            segment => Position::new(segment, 0),
        }
    }

    /// How much of what this process appended is durable, with no gap.
    pub fn synced(&self) -> Position {
        let mut synced = Position::default();
        for tail in self.state().tails.iter().take_while(|tail| tail.synced > 0) {
            synced = Position::new(tail.segment, tail.synced);
            if tail.synced < tail.mapping.bytes().len() {
                break;
            }
        }
        synced
    }

    /// Where the newest segment of earlier runs ends. Just after a recovery, that is the end of the log.
    pub fn end(&self) -> Position {
        let state = self.state();
        let is_old = |file: &File| file.mapping.is_none() && file.len() > 0;
        let mut segments = state.segments().into_iter();
        let newest = segments.rfind(|id| id.rewrite == 0 && is_old(&state.files[&id.name()]));
        newest.map_or_else(Position::default, |id| {
            Position::new(id.segment, state.files[&id.name()].len())
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a simulation has one thread")
    }
}

/// Fault injection.
impl FaultyDisk {
    /// Sets the size of the disk.
    pub fn set_space(&self, bytes: usize) {
        self.state().space = bytes;
    }

    /// Makes the next sync fail, with its pages left in the cache.
    pub fn fail_next_sync(&self) {
        self.state().fail_next_sync = true;
    }

    /// Runs `work`, but stops the machine after so many operations: all later ones fail. If it got
    /// that far, also returns the file that it stopped in.
    pub fn halt_after<T>(&self, operations: u64, work: impl FnOnce() -> T) -> (T, Option<String>) {
        self.state().operations_left = Some(operations);
        let result = work();
        let mut state = self.state();
        state.operations_left = None;
        (result, state.halted_in.take())
    }

    /// The process dies at any byte of what [`Self::read_appended`] has just visited.
    pub fn kill_in_last_append(&self) {
        let State { rng, files, last_append, .. } = &mut *self.state();
        if let Some((segment, range)) = last_append.take() {
            let file =
                files.get_mut(&FileId::original(segment).name()).expect("it is being written");
            file.unmap();
            file.cached[rng.usize(range)..].fill(0);
        }
    }

    /// The process dies. The page cache stays, though it may drop what a failed sync abandoned.
    pub fn kill(&self) {
        let State { rng, files, tails, fail_next_sync, .. } = &mut *self.state();
        *fail_next_sync = false;
        tails.clear();
        for file in files.values_mut() {
            file.unmap();
            let abandoned = std::mem::take(&mut file.abandoned);
            if !abandoned.is_empty() && rng.bool() {
                file.cached[abandoned].fill(0);
            }
        }
    }

    /// The machine dies. Each unsynced name and sector is kept or lost, and a sector may be torn.
    pub fn cut_power(&self) {
        let mut state = self.state();
        for (name, old) in std::mem::take(&mut state.unsynced_names) {
            if state.rng.bool() {
                state.files.remove(&name);
                state.files.extend(old.map(|file| (name, file)));
            }
        }
        let tail = FaultyTail(Arc::clone(&state.tail_file));
        let TailState { cached, durable, power_cuts } = &mut *tail.state();
        *durable = if state.rng.bool() { *cached } else { *durable };
        (*cached, *power_cuts) = (*durable, *power_cuts + 1);
        drop(state);
        self.kill();
        let State { rng, files, .. } = &mut *self.state();
        let kept_share = [0.0, 0.3, 0.7, 0.95, 1.0][rng.usize(..5)];
        for file in files.values_mut().filter(|file| file.cached != file.durable) {
            let cached = std::mem::take(&mut file.cached);
            if rng.bool() {
                file.durable.resize(cached.len(), 0);
            }
            for (sector, bytes) in cached.chunks(SECTOR_BYTES).enumerate() {
                if rng.f64() < kept_share {
                    let is_torn = rng.u8(..10) == 0;
                    let len = if is_torn { rng.usize(..bytes.len()) } else { bytes.len() };
                    file.persist(sector * SECTOR_BYTES, &bytes[..len]);
                }
            }
            file.cached = file.durable.clone();
        }
    }

    /// Flips one bit while no process runs: in an index, in the `head` file, or in a segment below
    /// the highest durable stamp. Returns the name of the file, if there was any.
    pub fn rot(&self) -> Option<String> {
        let mut state = self.state();
        let (stamp, segments) = (state.highest_stamp(), state.segments());
        let names: Vec<_> = match state.rng.u8(..4) {
            0 => state.files.keys().cloned().collect(),
            1 => vec![crate::file_id::HEAD.to_owned()],
            2 => segments.iter().map(|id| id.name()).collect(),
            _ => vec![FileId::original(stamp.segment()).name()],
        };
        let name = state.rng.choice(names)?;
        let id = segments.iter().find(|id| id.name() == name);
        let State { rng, files, .. } = &mut *state;
        let file = files.get_mut(&name)?;
        let len = match id {
            Some(id) if id.segment > stamp.segment() => 0,
            Some(id) if id.segment == stamp.segment() => stamp.at(),
            _ => file.durable.len(),
        };
        let bit = rng.choice(0..8 * len)?;
        file.flip(bit);
        file.flipped_bit = id.map(|_| bit);
        Some(name)
    }

    /// Undoes [`Self::rot`] in a segment while no process runs, as a backup would.
    pub fn restore(&self) {
        let State { files, unsynced_names, .. } = &mut *self.state();
        for file in files.values_mut().chain(unsynced_names.values_mut().flatten()) {
            file.flipped_bit.take().into_iter().for_each(|bit| file.flip(bit));
        }
    }
}

impl State {
    fn used(&self) -> usize {
        self.files.values().map(File::len).sum()
    }

    fn segments(&self) -> Vec<FileId> {
        FileId::parse_all(&self.files.keys().cloned().collect::<Vec<_>>(), "seg")
    }

    fn highest_stamp(&self) -> Position {
        let mut stamp = Position::default();
        for id in self.segments() {
            let mut rest = &self.files[&id.name()].durable[..];
            while let Ok(frame) = Frame::verify(rest) {
                stamp = stamp.max(frame.header().synced);
                rest = &rest[frame.bytes().len()..];
            }
        }
        stamp
    }

    /// Called before each change, so that the machine can stop between any two.
    fn begin_operation(&mut self, name: &str) -> io::Result<()> {
        if self.operations_left == Some(0) {
            self.halted_in.get_or_insert_with(|| name.to_owned());
            return Err(io::Error::other("the machine has stopped"));
        }
        self.operations_left = self.operations_left.map(|left| left - 1);
        Ok(())
    }

    fn check_space(&self, bytes: usize) -> io::Result<()> {
        let fits = self.space == usize::MAX || self.used() + bytes <= self.space;
        fits.then_some(()).ok_or_else(|| io::ErrorKind::StorageFull.into())
    }

    fn file(&mut self, name: &str) -> io::Result<&mut File> {
        self.files.get_mut(name).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Points `name` at another file, or removes it.
    fn link(&mut self, name: &str, file: Option<File>) -> io::Result<()> {
        self.begin_operation(name)?;
        let old = self.files.remove(name);
        self.files.extend(file.map(|file| (name.to_owned(), file)));
        self.unsynced_names.entry(name.to_owned()).or_insert(old);
        Ok(())
    }

    fn sync_folder(&mut self, name: &str) -> io::Result<()> {
        self.begin_operation(name).map(|()| self.unsynced_names.clear())
    }
}

/// The number of a segment that the log appends to, as opposed to one that retention writes.
fn appended_segment(name: &str) -> Option<u32> {
    name.strip_suffix(".seg")?.parse().ok()
}

#[expect(private_interfaces, reason = "see `Disk`")]
impl Disk for FaultyDisk {
    fn path(&self, name: &str) -> String {
        name.to_owned()
    }

    /// The same on every machine, so that a seed takes the same course there.
    fn page_bytes(&self) -> usize {
        4096
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state().files.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Mapping> {
        let mut state = self.state();
        let file = state.file(name)?;
        let content = file.mapping.as_ref().map_or(&file.cached[..], Mapping::bytes);
        let mut copy = Appender::new(MemoryDisk.create(name, file.len())?);
        copy.mapping().set_backed(file.len());
        copy.write(|free| free[..content.len()].copy_from_slice(content));
        copy.publish(file.len());
        Ok(copy.mapping().clone())
    }

    fn create(&self, name: &str, capacity: usize) -> io::Result<Mapping> {
        let mut state = self.state();
        state.link(name, Some(File::default()))?;
        state.sync_folder(name)?;
        MemoryDisk.create(name, capacity)
    }

    fn grow(&self, name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
        let mut state = self.state();
        state.begin_operation(name)?;
        state.check_space(range.len())?;
        state.file(name)?.mapping = Some(mapping.clone());
        mapping.set_backed(range.end);
        if let Some(segment) = appended_segment(name).filter(|_| range.start == 0) {
            state.tails.push_back(Tail { segment, mapping: mapping.clone(), read: 0, synced: 0 });
        }
        Ok(())
    }

    fn sync(&self, name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
        let mut state = self.state();
        state.begin_operation(name)?;
        if std::mem::take(&mut state.fail_next_sync) {
            state.file(name)?.abandoned = range;
            return Err(io::Error::other("the disk failed a write"));
        }
        let file = state.file(name)?;
        let start = range.start.max(file.abandoned.end);
        file.persist(start, &mapping.bytes()[start..range.end]);
        let segment = appended_segment(name);
        let continues = |tail: &&mut Tail| Some(tail.segment) == segment && tail.synced >= start;
        state.tails.iter_mut().filter(continues).for_each(|tail| tail.synced = range.end);
        Ok(())
    }

    /// The file is then read from the disk, so it must be the same there.
    fn evict(&self, name: &str, mapping: &Mapping) -> io::Result<()> {
        let mut state = self.state();
        let (durable, bytes) = (&state.file(name)?.durable, mapping.bytes());
        assert!(durable.starts_with(bytes), "{name} is evicted before it is on disk");
        Ok(())
    }

    fn rewrite_and_truncate(&self, name: &str, rewrite: Range<usize>) -> io::Result<()> {
        let mut state = self.state();
        state.begin_operation(name)?;
        let file = state.file(name)?;
        file.unmap();
        file.cached.resize(rewrite.end, 0);
        state.begin_operation(name)?;
        let file = state.file(name)?;
        file.durable.resize(rewrite.end, 0);
        file.durable[rewrite.clone()].copy_from_slice(&file.cached[rewrite]);
        Ok(())
    }

    fn overwrite(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        if !state.files.contains_key(name) {
            state.link(name, Some(File::default()))?;
        }
        state.begin_operation(name)?;
        if state.file(name)?.cached.is_empty() {
            state.check_space(bytes.len())?;
        }
        state.file(name)?.cached = bytes.to_vec();
        state.begin_operation(name)?;
        state.file(name)?.persist(0, bytes);
        state.sync_folder(name)
    }

    fn write_unsynced(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        state.link(name, Some(File::default()))?;
        state.begin_operation(name)?;
        state.check_space(bytes.len())?;
        state.file(name)?.cached = bytes.to_vec();
        Ok(())
    }

    fn tail_file(&self) -> io::Result<Box<dyn TailFile>> {
        Ok(Box::new(FaultyTail(Arc::clone(&self.state().tail_file))))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.link(name, None)?;
        state.sync_folder(name)
    }

    fn sync_folder(&self) -> io::Result<()> {
        // This never halts, since a recovery that stopped here would have done nothing.
        self.state().unsynced_names.clear();
        Ok(())
    }
}
