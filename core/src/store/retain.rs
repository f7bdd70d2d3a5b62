//! Tells retention what it must spare, and lets go of what it has replaced.

use millrace_wal::{Needs, Offset, Position};

use super::Store;
use super::catalog::Catalog;
use crate::message::Context;

/// How many entries of the cache are looked at in one turn.
const SURVEY_STEPS: usize = 4096;

/// The search for the snapshots that a trim must spare. It may take many turns, since no event
/// becomes a snapshot once it is old.
pub(super) struct Survey {
    at: Position,
    end: Position,
    needs: Needs,
}

impl Store {
    pub(super) fn retain(&mut self, is_due: bool, cx: &mut Context) {
        if self.log.end_trim() {
            let Catalog { groups, dirty, .. } = &mut self.catalog;
            for (id, tracked) in groups {
                if tracked.group.release_retired() && !std::mem::replace(&mut tracked.dirty, true) {
                    dirty.push_back(*id);
                }
            }
        }
        if !self.log.is_trimming() {
            // They go before the next trim, so that a busy retention cannot keep them waiting.
            let writes = std::mem::take(&mut self.awaiting_trim);
            self.retry(writes, cx);
        } else if is_due
            && let Some(refusal) = self.log.shortage().and_then(crate::log_errors::for_no_room)
        {
            for (_, to) in self.awaiting_trim.drain(..) {
                cx.answer(to, Err(refusal.clone()));
            }
        }
        if is_due && !self.upkeep.is_closing && self.upkeep.survey.is_none() {
            let survey = |end| Survey { at: Position::default(), end, needs: Needs::default() };
            self.upkeep.survey = self.log.plan_trim(cx.now.unix_ms).map(survey);
        }
        self.survey(cx.now.unix_ms);
    }

    fn survey(&mut self, now_ms: u64) {
        let Some(Survey { at, end, mut needs }) = self.upkeep.survey.take() else { return };
        let reached = self.cache.visit_snapshots((at, end), SURVEY_STEPS, |topic, snapshot| {
            if snapshot.offset() > self.catalog.deleted_through(topic) {
                needs.keep_one(self.catalog.name_of(topic).key(), snapshot.offset());
            }
        });
        if let Some(at) = reached {
            self.upkeep.survey = Some(Survey { at, end, needs });
        } else {
            add_needs(
                &mut needs,
                &self.catalog,
                now_ms.saturating_sub(self.broker.config.retention_ms),
            );
            self.log.begin_trim(end, needs, now_ms);
        }
    }
}

/// Whatever a group has not settled, and the dead letters that are recent and not replayed.
fn add_needs(needs: &mut Needs, catalog: &Catalog, letters_since_ms: u64) {
    let awake = catalog.groups.values().filter(|tracked| !tracked.is_dozing);
    awake.for_each(|tracked| tracked.group.add_needs(needs));
    for (&topic, replayed) in &catalog.replayed {
        for gap in replayed.gaps(&(1..=u64::MAX)) {
            needs.keep(
                catalog.name_of(topic).key(),
                Offset(*gap.start())..=Offset(*gap.end()),
                letters_since_ms,
            );
        }
    }
}
