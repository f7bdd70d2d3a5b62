//! Copies every valid frame of a corrupt log into a new one, and keeps the original beside it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;

use super::{RepairError, VerifyReport, all_files, manifest_corruption, replayed, verify_log};
use crate::directory::Directory;
use crate::frame::{Content, Frame};
use crate::record::{Record, kind};
use crate::segment::Segment;
use crate::{
    ClockCorrections, Config, Disk, Event, FileDisk, Log, OpenError, Replayed, SizeBudget,
    stored_bytes_max,
};

const SEGMENT_BYTES: usize = 64 << 20;

/// What [`salvage`] did.
#[derive(Debug, Default)]
pub struct Salvaged {
    /// The damage that it found.
    pub corruption: Vec<String>,
    /// How many events it carried over from damaged logs.
    pub events: u64,
    /// Where the damaged logs are now, untouched.
    pub originals: Vec<PathBuf>,
}

/// Makes a corrupt directory usable again, and leaves intact logs alone. The new logs' epoch is
/// derived from `random`, so that no cursor from before the corruption is accepted.
pub fn salvage(path: &Path, random: u32) -> Result<Salvaged, RepairError> {
    let mut directory = Directory::open_for_repair(path)?;
    let mut salvaged = Salvaged::default();
    let manifest_corruption = manifest_corruption(&directory)?;
    for log in directory.manifest().all_logs() {
        let folder = directory.folder(log);
        let staged = folder.with_extension("salvaged");
        let failed = |cause| OpenError::Io { file: staged.display().to_string(), cause };
        if folder.is_dir() {
            let disk: Arc<dyn Disk> = Arc::new(directory.disk(log));
            let mut report = VerifyReport::default();
            verify_log(&disk, &mut report)?;
            if report.corruption.is_empty() {
                continue;
            }
            salvaged.corruption.append(&mut report.corruption);
            if staged.exists() {
                fs::remove_dir_all(&staged).map_err(failed)?;
            }
            fs::create_dir(&staged).map_err(failed)?;
            salvaged.events += copy_log(&all_files(&disk)?, FileDisk::new(staged.clone()), random)?;
            let mut names =
                (1..).map(|attempt| folder.with_extension(format!("damaged-{attempt}")));
            let original = names.find(|name| !name.exists()).expect("the names never run out");
            fs::rename(&folder, &original).map_err(failed)?;
            salvaged.originals.push(original);
        }
        // This also finishes a salvage that was killed between the two renames.
        if staged.is_dir() {
            fs::rename(&staged, &folder).and_then(|()| directory.sync_folder()).map_err(failed)?;
        }
    }
    if let Some(corruption) = manifest_corruption {
        salvaged.corruption.push(corruption);
        directory.write_manifest(directory.manifest().clone())?;
    }
    Ok(salvaged)
}

/// Returns how many events it copied.
fn copy_log(files: &[Segment], disk: FileDisk, random: u32) -> Result<u64, OpenError> {
    let frames = || {
        files.iter().flat_map(|file| file.valid_frames(0).map(move |(at, frame)| (file, at, frame)))
    };
    // Retention leaves stale records in the files that it keeps; they would bring back what is gone.
    let layouts = frames().filter_map(|(file, at, frame)| match file.content(at, frame) {
        Ok(Content::Layout(layout)) => Some(layout.first_uncompacted),
        _ => None,
    });
    let first_uncompacted = layouts.max().unwrap_or(1);
    // The copies get the corrected times, since a correction holds positions.
    let corrections = ClockCorrections::default();
    for (file, at, frame) in frames().filter(|(.., frame)| frame.header().kind == kind::CLOCK) {
        if let Ok(Content::ClockRecord(clock)) = file.content(at, frame) {
            corrections.restore(clock.steps);
        }
    }
    let bytes_max = |(file, at, frame): (&Segment, _, Frame<'_>)| match file.content(at, frame) {
        Ok(Content::Event(event)) => stored_bytes_max(event.topic.len(), event.content),
        _ => frame.bytes().len(),
    };
    let batch_bytes_max = 2 * frames().map(bytes_max).max().unwrap_or(0) + (1 << 20);

    let file = disk.path("");
    let size_budget = Arc::new(SizeBudget::new(u64::MAX, 1));
    let config = Config {
        segment_bytes: SEGMENT_BYTES,
        batch_bytes_max,
        page_cache_bytes: u64::MAX,
        retention_ms: u64::MAX,
        size_budget,
    };
    let mut log = Log::open(Arc::new(disk), config, random, |_| {})?;
    let mut last_offsets = HashMap::default();
    let mut copied = 0;
    let mut copy = || {
        for (file, at, frame) in frames() {
            match replayed(file, at, frame) {
                // A crash during retention leaves some events in two files.
                Some(Replayed::Event(event, mark))
                    if last_offsets.get(event.topic) < Some(&event.offset) =>
                {
                    last_offsets.insert(event.topic, event.offset);
                    let time_ms = corrections.arrival_ms(mark.position, event.time_ms);
                    log.retry_blocking(|log| log.append_copy(&Event { time_ms, ..event }))?;
                    copied += 1;
                }
                // These hold positions, which the copy changes. They are rebuilt from the events.
                Some(Replayed::Record(
                    Record::Snapshots(_) | Record::DedupEntries(_) | Record::TopicDedupEntries(_),
                )) => {}
                // The events that this one vouches for may be lost, and their publisher may resend them.
                Some(Replayed::Record(Record::Published(_))) => {}
                Some(Replayed::Record(record)) if file.id.segment >= first_uncompacted => {
                    log.retry_blocking(|log| log.append_records(std::slice::from_ref(&record)))?;
                }
                _ => {}
            }
        }
        log.sync_blocking()
    };
    copy().map_err(|cause| OpenError::Io { file, cause })?;
    Ok(copied)
}
