//! A group's progress through a backend's topic, in a form from which another instance can resume.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{BackendOffset, PartitionOffsets};

/// Bounds the size of a group's progress. Beyond this many runs, settled events that lie between
/// unsettled ones are delivered again after a takeover.
pub(crate) const RUNS_MAX: usize = 4096;

/// Everything before `next` is settled, except `unsettled`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupProgress {
    pub(crate) next: PartitionOffsets,
    pub(crate) unsettled: Vec<Run>,
}

/// Consecutive unsettled records: their partition, first offset and count, and how often each was
/// delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run(pub(crate) u32, pub(crate) u64, pub(crate) u16, pub(crate) u32);

impl From<PartitionOffsets> for GroupProgress {
    fn from(next: PartitionOffsets) -> Self {
        Self { next, unsettled: Vec::new() }
    }
}

impl GroupProgress {
    pub(crate) fn new(mut next: PartitionOffsets, unsettled: BTreeMap<BackendOffset, u32>) -> Self {
        let mut runs = Vec::<Run>::new();
        for (backend_offset @ BackendOffset { partition, offset }, attempts) in unsettled {
            let continues = |run: &&mut Run| {
                (run.0, run.1 + u64::from(run.2), run.3) == (partition, offset, attempts)
                    && run.2 < u16::MAX
            };
            if let Some(run) = runs.last_mut().filter(continues) {
                run.2 += 1;
            } else if runs.len() < RUNS_MAX {
                runs.push(Run(partition, offset, 1, attempts));
            } else {
                next.retreat_to(backend_offset);
            }
        }
        Self { next, unsettled: runs }
    }

    /// The ack floor: everything before these offsets is settled.
    pub fn floor(&self) -> PartitionOffsets {
        let mut floor = self.next.clone();
        self.unsettled.iter().for_each(|&Run(partition, offset, ..)| {
            floor.retreat_to(BackendOffset { partition, offset })
        });
        floor
    }
}
