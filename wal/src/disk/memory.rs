//! Anonymous mappings in place of files.

use std::io;
use std::ops::Range;

use memmap2::Advice;

use super::tail::FIELDS;
use super::{Disk, Mapping, TailFile};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Keeps a log in memory. A segment lives as long as its mapping; nothing can be opened by name.
#[derive(Debug)]
pub struct MemoryDisk;

#[expect(private_interfaces, reason = "see `Disk`")]
impl Disk for MemoryDisk {
    fn path(&self, name: &str) -> String {
        format!("(memory) {name}")
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn open(&self, _name: &str) -> io::Result<Mapping> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn create(&self, _name: &str, capacity: usize) -> io::Result<Mapping> {
        // The kernel aligns a mapping for huge pages only if its length is a multiple of one.
        Mapping::anonymous(capacity.next_multiple_of(HUGE_PAGE_BYTES))
    }

    fn grow(&self, _name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
        // Huge pages cost far less to map and to free, but a short segment would leave most of one unused.
        if range.contains(&HUGE_PAGE_BYTES) {
            let len = mapping.capacity() - HUGE_PAGE_BYTES;
            let _ = mapping.raw().advise_range(Advice::HugePage, HUGE_PAGE_BYTES, len);
        }
        mapping.populate(range)
    }

    fn sync(&self, _name: &str, _mapping: &Mapping, _range: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    fn rewrite_and_truncate(&self, _name: &str, _rewrite: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    fn overwrite(&self, _name: &str, _bytes: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn write_unsynced(&self, _name: &str, _bytes: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn tail_file(&self) -> io::Result<Box<dyn TailFile>> {
        Ok(Box::new([0; FIELDS]))
    }

    fn remove(&self, _name: &str) -> io::Result<()> {
        Ok(())
    }

    fn sync_folder(&self) -> io::Result<()> {
        Ok(())
    }
}
