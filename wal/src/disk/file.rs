//! A folder of real files.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use memmap2::{Advice, MmapOptions};
use rustix::fs::{FallocateFlags, fadvise, fallocate, statfs};
use rustix::io::{Errno, retry_on_intr};

use super::tail::MappedTail;
use super::{Disk, Mapping, TailFile, sigbus};
use crate::file_id::{CREATED, TAIL};

/// The types that `statfs` gives for btrfs, ZFS and bcachefs, which never write in place.
const COPY_ON_WRITE: [u32; 3] = [0x9123_683e, 0x2fc1_2fc1, 0xca45_1a4e];

/// How much the logs leave free on such a file system. Preallocation guarantees nothing there,
/// since each write of a page takes a new block.
const COPY_ON_WRITE_MARGIN_BYTES: u64 = 64 << 20;

/// The size of the pieces in which the page cache should hold a segment. The kernel's work of
/// mapping, tracking and writing back is mostly for each piece, but a sync writes whole pieces. A
/// page fault would make pieces of one page, while a write makes them as large as itself.
const FOLIO_BYTES: usize = 64 << 10;

/// Keeps a log in a folder. It holds no descriptor open, however many segments there are.
#[derive(Debug)]
pub struct FileDisk {
    folder: PathBuf,
}

impl FileDisk {
    /// Uses `folder`, which must exist.
    pub fn new(folder: PathBuf) -> Self {
        sigbus::install();
        Self { folder }
    }

    fn open_writable(&self, name: &str, create: bool) -> io::Result<File> {
        File::options().read(true).write(true).create(create).open(self.folder.join(name))
    }

    /// Unlinking, unlike truncating, leaves an old mapping of the file intact.
    fn unlink(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

/// Fills a range with zeros, in aligned pieces of [`FOLIO_BYTES`].
fn write_zeros(file: &File, range: Range<usize>) -> io::Result<()> {
    static ZEROS: [u8; FOLIO_BYTES] = [0; _];
    let mut at = range.start;
    while at < range.end {
        let end = (at + 1).next_multiple_of(FOLIO_BYTES).min(range.end);
        file.write_all_at(&ZEROS[..end - at], at as u64)?;
        at = end;
    }
    Ok(())
}

#[expect(private_interfaces, reason = "see `Disk`")]
impl Disk for FileDisk {
    fn path(&self, name: &str) -> String {
        self.folder.join(name).display().to_string()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.folder)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn open(&self, name: &str) -> io::Result<Mapping> {
        let raw = MmapOptions::new().map_raw_read_only(&File::open(self.folder.join(name))?)?;
        let len = raw.len();
        Ok(Mapping::of_file(raw, len))
    }

    fn create(&self, name: &str, capacity: usize) -> io::Result<Mapping> {
        self.unlink(name)?;
        let raw = MmapOptions::new().len(capacity).map_raw(&self.open_writable(name, true)?)?;
        // Read-ahead would back the mapping with far larger folios than a small commit can afford.
        raw.advise(Advice::Random)?;
        self.sync_folder()?;
        Ok(Mapping::of_file(raw, 0))
    }

    fn check_margin(&self, bytes: usize) -> io::Result<()> {
        let stats = statfs(&self.folder)?;
        let free_bytes = stats.f_bavail.saturating_mul(stats.f_bsize as u64);
        if COPY_ON_WRITE.contains(&(stats.f_type as u32))
            && free_bytes < COPY_ON_WRITE_MARGIN_BYTES + bytes as u64
        {
            let margin = COPY_ON_WRITE_MARGIN_BYTES >> 20;
            let message = format!("a copy-on-write file system must keep {margin} MiB free");
            return Err(io::Error::new(io::ErrorKind::StorageFull, message));
        }
        Ok(())
    }

    fn grow(&self, name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
        let file = self.open_writable(name, false)?;
        let (start, len) = (range.start as u64, range.len() as u64);
        let allocated = retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), start, len));
        let is_supported = !matches!(allocated, Err(Errno::OPNOTSUPP | Errno::NOSYS));
        if is_supported {
            allocated?;
        }
        write_zeros(&file, range.clone())?;
        if !is_supported {
            // The zeros are then what allocates the range, and NFS reports a full disk only here.
            file.sync_data()?;
        }
        mapping.populate(range)
    }

    fn sync(&self, _name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
        // Only the range: the populated pages ahead of it are dirty too, with nothing but zeros.
        mapping.raw().flush_range(range.start, range.len())
    }

    fn evict(&self, name: &str, mapping: &Mapping) -> io::Result<()> {
        // The kernel evicts no page that is mapped.
        mapping.unmap_file_pages()?;
        let file = File::open(self.folder.join(name))?;
        Ok(fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?)
    }

    fn rewrite_and_truncate(&self, name: &str, rewrite: Range<usize>) -> io::Result<()> {
        let file = self.open_writable(name, false)?;
        let mut bytes = vec![0; rewrite.len()];
        file.read_exact_at(&mut bytes, rewrite.start as u64)?;
        file.write_all_at(&bytes, rewrite.start as u64)?;
        file.set_len(rewrite.end as u64)?;
        file.sync_all()
    }

    fn overwrite(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let file = self.open_writable(name, true)?;
        file.write_all_at(bytes, 0)?;
        file.sync_data()?;
        self.sync_folder()
    }

    fn write_unsynced(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.unlink(name)?;
        fs::write(self.folder.join(name), bytes)
    }

    fn tail_file(&self) -> io::Result<Box<dyn TailFile>> {
        let [tail, created] = [TAIL, CREATED].map(|name| self.open_writable(name, true));
        let file = MappedTail::new(&tail?, &created?)?;
        self.sync_folder()?;
        Ok(Box::new(file))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.unlink(name)?;
        self.sync_folder()
    }

    fn sync_folder(&self) -> io::Result<()> {
        File::open(&self.folder)?.sync_all()
    }
}
