//! Verifies, inspects and repairs a data directory that no broker is using.

mod salvage;

use std::path::Path;
use std::sync::Arc;

pub use salvage::{Salvaged, salvage};

use crate::directory::{Directory, DirectoryError};
use crate::file_id::FileId;
use crate::frame::{Content, Frame};
use crate::segment::Segment;
use crate::{ClockCorrections, Disk, OpenError, Replayed, recovery};

/// Why a directory cannot be checked or repaired.
#[derive(Debug, thiserror::Error)]
pub enum RepairError {
    /// It is locked, absent, or of a newer format.
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    /// One of its logs cannot be read or written.
    #[error(transparent)]
    Log(#[from] OpenError),
}

/// What [`verify`] found.
#[derive(Debug, Default)]
pub struct VerifyReport {
    /// How many logs there are.
    pub logs: usize,
    /// How many files of frames they have.
    pub segments: usize,
    /// How many valid events those hold.
    pub events: u64,
    /// Problems that the next start repairs by itself, without losing an accepted event.
    pub notes: Vec<String>,
    /// Corruption that only [`salvage`] can repair.
    pub corruption: Vec<String>,
}

/// Reads every frame of every log. Changes nothing.
pub fn verify(path: &Path) -> Result<VerifyReport, RepairError> {
    let directory = Directory::open_for_repair(path)?;
    let logs = directory.manifest().all_logs().count();
    let mut report = VerifyReport { logs, ..VerifyReport::default() };
    report.corruption.extend(manifest_corruption(&directory)?);
    for disk in disks(&directory) {
        verify_log(&disk, &mut report)?;
    }
    Ok(report)
}

/// One valid frame, as [`inspect`] visits it.
pub struct Inspected<'a> {
    /// The path of its file.
    pub file: &'a str,
    /// Where in the file it starts.
    pub at: usize,
    /// What it holds.
    pub content: Replayed<'a>,
}

/// Visits every valid event and record of every log in order, until `visit` returns false. Skips
/// corrupt frames.
pub fn inspect(
    path: &Path,
    mut visit: impl FnMut(Inspected<'_>) -> bool,
) -> Result<(), RepairError> {
    let directory = Directory::open_for_repair(path)?;
    manifest_corruption(&directory)?;
    for disk in disks(&directory) {
        for segment in all_files(&disk)? {
            let file = disk.path(&segment.name);
            for (at, frame) in segment.valid_frames(0) {
                if replayed(&segment, at, frame)
                    .is_some_and(|content| !visit(Inspected { file: &file, at, content }))
                {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

fn replayed<'a>(file: &'a Segment, at: usize, frame: Frame<'a>) -> Option<Replayed<'a>> {
    match file.content(at, frame).ok()? {
        Content::Event(event) => Some(Replayed::Event(event, frame.mark())),
        Content::Record(record) => Some(Replayed::Record(record)),
        Content::SegmentStart(_)
        | Content::Stamp
        | Content::Shared
        | Content::Layout(_)
        | Content::RetentionFloor(_)
        | Content::ClockRecord(_) => None,
    }
}

fn manifest_corruption(directory: &Directory) -> Result<Option<String>, DirectoryError> {
    match directory.read_manifest() {
        Ok(_) => Ok(None),
        Err(DirectoryError::Corrupt { path, problem }) => {
            Ok(Some(format!("{} is {problem}", path.display())))
        }
        Err(error) => Err(error),
    }
}

fn disks(directory: &Directory) -> impl Iterator<Item = Arc<dyn Disk>> {
    let present = directory.manifest().all_logs().filter(|log| directory.folder(*log).is_dir());
    present.map(|log| Arc::new(directory.disk(log)) as Arc<dyn Disk>)
}

/// Every file of frames in a log's folder, whether the log still counts it or not.
fn all_files(disk: &Arc<dyn Disk>) -> Result<Vec<Segment>, OpenError> {
    let names = disk.list().map_err(OpenError::io(&**disk, ""))?;
    let corrections = ClockCorrections::default();
    let open = |id: FileId| {
        Segment::open(disk, &corrections, id).map_err(OpenError::io(&**disk, &id.name()))
    };
    FileId::parse_all(&names, "seg").into_iter().map(open).collect()
}

fn verify_log(disk: &Arc<dyn Disk>, report: &mut VerifyReport) -> Result<(), OpenError> {
    let (files, is_layout_known) = match recovery::analyze(disk, |_| {}) {
        Ok(analysis) => {
            if analysis.is_torn {
                let (log, tail) = (disk.path(""), analysis.log.tail.position);
                let note = format!("{log} has a torn tail at {tail}, which no sync had covered");
                report.notes.push(note);
            }
            (analysis.log.files, true)
        }
        Err(OpenError::Corrupt(corruption)) => {
            report.corruption.push(corruption.to_string());
            (all_files(disk)?, false)
        }
        Err(error) => return Err(error),
    };
    report.segments += files.len();
    for file in &files {
        let mut add_corruption = |at, problem| {
            let corruption = file.corruption(at, problem).to_string();
            if !report.corruption.contains(&corruption) {
                report.corruption.push(corruption);
            }
        };
        let problem_at = |at| file.frame(at).err().map_or("", |error| error.problem());
        let mut end = 0;
        for (at, frame) in file.valid_frames(0) {
            if at > end {
                add_corruption(end, problem_at(end));
            }
            match file.content(at, frame) {
                Ok(content) => report.events += u64::from(matches!(content, Content::Event(_))),
                Err(error) => add_corruption(at, error.problem()),
            }
            end = at + frame.bytes().len();
        }
        // Where the log's layout is unknown, zeros at the end may be space that was never used.
        if file.mapping.bytes()[end..].iter().any(|byte| is_layout_known || *byte != 0) {
            add_corruption(end, problem_at(end));
        }
    }
    Ok(())
}
