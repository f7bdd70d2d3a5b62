//! Stores records and makes them true, in the catalog and in what the store has in hand.

use millrace_wal::record::{Disbanded, Record};

use super::catalog::Reading;
use super::subscribe::SUBSCRIPTIONS_PER_CLIENT_MAX;
use super::{Reader, Setback, Store};
use crate::group::GroupId;
use crate::message::{Command, Context, Notice};

impl Store {
    /// Appends records as one batch, and then makes them true. In a cluster, the meta store keeps them instead.
    pub(super) fn commit(
        &mut self,
        mut records: Vec<Record>,
        cx: &mut Context,
    ) -> Result<(), Setback> {
        // A pattern can come to cover more topics than a batch holds floors for. Without its floor,
        // a topic only offers its next subscriber more.
        let mut floors = 0..SUBSCRIPTIONS_PER_CLIENT_MAX;
        records.retain(|record| !matches!(record, Record::Topic(_)) || floors.next().is_some());
        if !records.is_empty() && !self.is_in_cluster() {
            self.log.append_records(&records)?;
        }
        self.enact(records, cx);
        Ok(())
    }

    pub(super) fn enact(&mut self, records: Vec<Record>, cx: &mut Context) {
        for record in records {
            self.note_amendment(&record);
            if let Record::Disbanded(Disbanded { group }) = record {
                self.catalog.family(GroupId(group)).into_iter().for_each(|id| self.forget(id, cx));
            }
            self.catalog.apply(record);
        }
        self.announce_presence(cx);
    }

    /// Lets go of what the store has in hand for a group that is about to be disbanded.
    fn forget(&mut self, id: GroupId, cx: &mut Context) {
        let tracked = self.catalog.groups.get_mut(&id).expect("only a known group is disbanded");
        cx.stats.pending.subtract(tracked.reported_pending);
        if let Some(at) = tracked.timer {
            self.timers.remove(at, id);
        }
        if let Reading::FromDisk(fetches) = &mut tracked.reading {
            fetches.drain(..).for_each(|fetch| cx.command(self.id, Command::Fetch(fetch)));
            for (_, reader) in &mut self.reads {
                if matches!(reader, Reader::Group(group, _) if *group == id) {
                    *reader = Reader::Nobody;
                }
            }
        }
    }

    pub(super) fn announce_presence(&mut self, cx: &mut Context) {
        for (client, present) in self.catalog.presence.drain(..) {
            let owner = self.catalog.clients.get(&client).and_then(|client| client.owner.as_ref());
            for shard in cx.placement.shards() {
                cx.notify(
                    shard,
                    Notice::Presence {
                        client: client.clone(),
                        log: self.id,
                        present,
                        owner: owner.cloned(),
                    },
                );
            }
        }
    }
}
