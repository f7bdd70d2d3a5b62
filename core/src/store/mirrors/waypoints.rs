//! Maps offsets of the backend to positions in the log.
//!
//! In a cluster, each mirror remembers the backend's offsets at a few positions, its *waypoints*. They
//! thin out with age, so the distance from one to any later position is a fraction of the distance
//! from there to the head.

use millrace_wal::Position;

use crate::feed::FeedPosition;
use crate::{Millis, PartitionOffsets};

const WAYPOINTS_MAX: usize = 24;
const INTERVAL_MS_MIN: u64 = 250;

#[derive(Default)]
pub(super) struct Waypoints(Vec<Waypoint>);

struct Waypoint {
    at: Millis,
    position: FeedPosition,
    offsets: PartitionOffsets,
}

impl Waypoints {
    /// The log is whole from `retention_floor` on, and no reader can resume from before that.
    pub(super) fn add(
        &mut self,
        position: FeedPosition,
        offsets: &PartitionOffsets,
        now: Millis,
        retention_floor: Position,
    ) {
        let all = &mut self.0;
        if all.last().is_some_and(|last| now.0 < last.at.0 + INTERVAL_MS_MIN) {
            return;
        }
        all.retain(|waypoint| waypoint.position.position() >= retention_floor);
        all.push(Waypoint { at: now, position, offsets: offsets.clone() });
        if all.len() > WAYPOINTS_MAX {
            let gap_for_its_age = |index: &usize| {
                let (before, after) = (all[index - 1].at.0, all[index + 1].at.0);
                (after - before) * 1024 / (now.0 - before)
            };
            let spare = (1..WAYPOINTS_MAX).min_by_key(gap_for_its_age).expect("there are several");
            all.remove(spare);
        }
    }

    /// The waypoints at or beyond `retention_floor`, oldest first.
    pub(super) fn since(
        &self,
        retention_floor: Position,
    ) -> impl DoubleEndedIterator<Item = (FeedPosition, &PartitionOffsets)> {
        let usable = self.0.iter().filter(move |it| it.position.position() >= retention_floor);
        usable.map(|it| (it.position, &it.offsets))
    }
}
