//! The `head` file: where the newest checkpoint starts, and a stamp that shows which segment must
//! exist.
//!
//! It is overwritten in place, so that it can be updated on a full disk. Losing it costs a longer
//! start and nothing else.

use std::io;

use crate::frame::{Frame, Header};
use crate::record::kind;
use crate::{Disk, Position, file_id};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    /// The start of a checkpoint that is complete and on disk, or zero.
    pub(crate) checkpoint: Position,
    /// A stamp that survives the loss of the segment that it points into.
    pub(crate) synced: Position,
}

impl Head {
    pub(crate) fn read(disk: &dyn Disk) -> Option<Self> {
        let file = disk.open(file_id::HEAD).ok()?;
        let header = Frame::verify(file.bytes()).ok()?.header();
        (header.kind == kind::HEAD)
            .then_some(Self { checkpoint: header.position, synced: header.synced })
    }

    pub(crate) fn write(self, disk: &dyn Disk) -> io::Result<()> {
        let Self { checkpoint: position, synced } = self;
        let header = Header { position, synced, kind: kind::HEAD, ..Header::default() };
        disk.overwrite(file_id::HEAD, &header.to_frame(&[]))
    }
}
