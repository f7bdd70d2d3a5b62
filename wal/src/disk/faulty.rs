//! A pretend disk that keeps only what was synced, and any part of what was not.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use fastrand::Rng;

use super::{Appender, Disk, Mapping, MemoryDisk};

const SECTOR_BYTES: usize = 512;

/// A disk for simulations. Every choice that it makes comes from its seed.
pub struct FaultyDisk(Mutex<State>);

struct State {
    rng: Rng,
    files: BTreeMap<String, File>,
    space: usize,
    fail_next_sync: bool,
    /// How many more operations succeed before the machine stops.
    operations_left: Option<u32>,
}

#[derive(Default)]
struct File {
    /// What a reader sees: the page cache. A mapping, where there is one, goes before it.
    cached: Vec<u8>,
    mapping: Option<Mapping>,
    /// What the platter holds.
    durable: Vec<u8>,
    /// Whether the file's name would survive a power cut for certain.
    name_durable: bool,
}

impl File {
    fn content(&self) -> Vec<u8> {
        let Some(mapping) = &self.mapping else { return self.cached.clone() };
        let mut content = mapping.bytes().to_vec();
        content.resize(self.len(), 0);
        content
    }

    fn len(&self) -> usize {
        self.mapping.as_ref().map_or(self.cached.len(), Mapping::backed)
    }

    fn unmap(&mut self) {
        self.cached = self.content();
        self.mapping = None;
    }

    fn persist(&mut self, at: usize, bytes: &[u8]) {
        let end = at + bytes.len();
        self.durable.resize(self.durable.len().max(end), 0);
        self.durable[at..end].copy_from_slice(bytes);
    }
}

impl FaultyDisk {
    /// An empty disk of unlimited size.
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(State {
            rng: Rng::with_seed(seed),
            files: BTreeMap::new(),
            space: usize::MAX,
            fail_next_sync: false,
            operations_left: None,
        }))
    }

    /// The bytes that all files take up.
    pub fn used(&self) -> usize {
        self.state().used()
    }

    /// Sets the size of the disk.
    pub fn set_space(&self, bytes: usize) {
        self.state().space = bytes;
    }

    /// Makes the next sync fail, with its pages left in the cache.
    pub fn fail_next_sync(&self) {
        self.state().fail_next_sync = true;
    }

    /// Lets so many more operations through and fails the rest, as if the machine had stopped there.
    pub fn halt_after(&self, operations: u32) {
        self.state().operations_left = Some(operations);
    }

    /// Whether the point set by [`Self::halt_after`] was reached.
    pub fn halted(&self) -> bool {
        self.state().operations_left == Some(0)
    }

    /// The process dies. The page cache stays.
    pub fn kill(&self) {
        let mut state = self.state();
        state.operations_left = None;
        state.fail_next_sync = false;
        state.files.values_mut().for_each(File::unmap);
    }

    /// The machine dies. Each unsynced sector is kept, lost, or torn between the two.
    pub fn cut_power(&self) {
        self.kill();
        let State { rng, files, .. } = &mut *self.state();
        files.retain(|_, file| file.name_durable || rng.bool());
        let kept_share = [0.0, 0.3, 0.9, 0.99, 1.0][rng.usize(..5)];
        for file in files.values_mut() {
            let cached = std::mem::take(&mut file.cached);
            for (sector, bytes) in cached.chunks(SECTOR_BYTES).enumerate() {
                if rng.f64() < kept_share {
                    let len =
                        if rng.u8(..50) == 0 { rng.usize(..bytes.len()) } else { bytes.len() };
                    file.persist(sector * SECTOR_BYTES, &bytes[..len]);
                }
            }
            file.cached = file.durable.clone();
            file.name_durable = true;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a simulation has one thread")
    }

    fn operate(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        match &mut state.operations_left {
            Some(0) => return Err(io::Error::other("the machine has stopped")),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(state)
    }
}

impl State {
    fn used(&self) -> usize {
        self.files.values().map(File::len).sum()
    }

    fn claim(&self, bytes: usize) -> io::Result<()> {
        if self.used() + bytes > self.space {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }

    fn file(&mut self, name: &str) -> io::Result<&mut File> {
        self.files.get_mut(name).ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

#[expect(private_interfaces, reason = "see `Disk`")]
impl Disk for FaultyDisk {
    fn path(&self, name: &str) -> String {
        name.to_owned()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state().files.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Mapping> {
        let content = self.state().file(name)?.content();
        let mut copy = Appender::new(MemoryDisk.create(name, content.len())?);
        copy.mapping().set_backed(content.len());
        copy.unpublished().copy_from_slice(&content);
        copy.publish(content.len());
        Ok(copy.mapping().clone())
    }

    fn create(&self, name: &str, capacity: usize) -> io::Result<Mapping> {
        self.operate()?
            .files
            .insert(name.to_owned(), File { name_durable: true, ..File::default() });
        MemoryDisk.create(name, capacity)
    }

    fn grow(&self, name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
        let mut state = self.operate()?;
        state.claim(range.len())?;
        state.file(name)?.mapping = Some(mapping.clone());
        mapping.set_backed(range.end);
        Ok(())
    }

    fn sync(&self, name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
        let mut state = self.operate()?;
        if std::mem::take(&mut state.fail_next_sync) {
            return Err(io::Error::other("the disk failed a write"));
        }
        state.file(name)?.persist(range.start, &mapping.bytes()[range]);
        Ok(())
    }

    fn settle(&self, name: &str, rewrite: Range<usize>) -> io::Result<()> {
        let mut state = self.operate()?;
        let file = state.file(name)?;
        file.unmap();
        file.cached.resize(rewrite.end, 0);
        file.durable.resize(rewrite.end, 0);
        file.durable[rewrite.clone()].copy_from_slice(&file.cached[rewrite]);
        Ok(())
    }

    fn overwrite(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        // Two operations, so that a power cut can fall between the write and its sync.
        self.operate()?.files.entry(name.to_owned()).or_default().cached = bytes.to_vec();
        let mut state = self.operate()?;
        let file = state.file(name)?;
        file.persist(0, bytes);
        file.name_durable = true;
        Ok(())
    }

    fn stash(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.operate()?;
        state.claim(bytes.len())?;
        state.files.insert(name.to_owned(), File { cached: bytes.to_vec(), ..File::default() });
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.operate()?.files.remove(name);
        Ok(())
    }
}
