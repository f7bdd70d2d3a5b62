//! Creates a group that the cluster has given this instance, at the position of its last owner.
//!
//! The group reads the shared mirror if a waypoint lies before all that it needs, and skips what was
//! settled. Otherwise it gets a private mirror.

use millrace_wal::record::{self, Record};
use millrace_wal::{Log, Offset};
use rand_chacha::rand_core::RngCore;

use super::find_group;
use crate::cluster::{GroupConfig, GroupPosition, GroupProgress, OwnedGroup};
use crate::group::{BackendProgress, GroupId};
use crate::message::Context;
use crate::store::mirrors::{Mirrors, in_only_partition, new_private_mirror};
use crate::store::subscriptions::records::{
    definition, filter_record, join_record, owner_record, view_record,
};
use crate::store::subscriptions::{Subscriptions, topic_group_id};
use crate::store::topics::TopicCatalog;
use crate::store::write_queue::WriteError;
use crate::{ApiError, ErrorCode, Millis, Name, Start};

/// What is left to do for a new group once its records are applied.
pub(crate) struct Takeover {
    id: GroupId,
    is_pattern: bool,
    sources: Vec<TopicSource>,
}

/// How a group gets the events of one topic.
struct TopicSource {
    mirror: Name,
    first: Offset,
    /// For a start by time, this is absent until the backend has said where that time lies.
    progress: Option<BackendProgress>,
    /// The record that begins the mirror, if that is private.
    mirror_record: Option<Record>,
}

impl Takeover {
    /// Chooses the mirror for each of the group's topics. Also returns the records that create the
    /// group and remove any other with the same key.
    pub(crate) fn plan(
        owned: &OwnedGroup,
        subscriptions: &Subscriptions,
        topics: &TopicCatalog,
        mirrors: &Mirrors,
        wal: &Log,
        cx: &mut Context,
    ) -> Result<(Self, Vec<Record>), WriteError> {
        let OwnedGroup { group_config: config, group_positions, default_position, is_takeover } =
            owned;
        let names = match config.topics.single() {
            Some(topic) => vec![topic],
            None => mirrors.selected_by(&config.topics, topics).map(|(_, name)| name).collect(),
        };
        let mut sources = Vec::new();
        for name in names {
            let position = group_positions.get(name).unwrap_or(default_position);
            sources.push(TopicSource::find(name, position, topics, mirrors, wal, cx)?);
        }
        let new_mirrors =
            Vec::from_iter(sources.iter_mut().filter_map(|it| it.mirror_record.take()));
        mirrors.check_room_for_private(new_mirrors.len(), *is_takeover)?;
        subscriptions.check_room(sources.len())?;

        let is_pattern = config.topics.single().is_none();
        // In another mirror, the group's old delivery ids and dead letters would name other events.
        let needs_new_id = !is_pattern && sources[0].mirror.is_private();
        let id = GroupId(if needs_new_id { cx.rng.next_u64() } else { config.id });
        let takeover = Self { id, is_pattern, sources };

        let planner = subscriptions.planner(topics, wal);
        let former = find_group(&config.key(), subscriptions, topics, mirrors);
        let mut records = former.map(|id| planner.remove_group(id)).unwrap_or_default();
        records.extend(new_mirrors);
        records.extend(takeover.group_records(config));
        for source in takeover.sources.iter().filter(|source| !source.mirror.is_private()) {
            let (group, start) = (takeover.group_on(&source.mirror), Start::Offset(source.first));
            let topic = topics.find(source.mirror.key());
            records.push(Record::Progress(
                planner.start_position(topic, Some(start), None)?.progress(group),
            ));
        }
        Ok((takeover, records))
    }

    fn group_on(&self, mirror: &Name) -> GroupId {
        if self.is_pattern { topic_group_id(self.id, mirror) } else { self.id }
    }

    /// The records of the group, without its progress.
    fn group_records(&self, config: &GroupConfig) -> Vec<Record> {
        let (topic, first) = match self.is_pattern {
            true => (config.topics.name(), 1),
            false => (&self.sources[0].mirror, self.sources[0].first.0),
        };
        let definition = definition(self.id, topic, config.mode, &config.group, config.options);
        let mut records = vec![
            Record::Group(record::Group { first, ..definition }),
            filter_record(self.id, config.filter.as_ref()),
            view_record(self.id, config.view.as_ref()),
        ];
        for member in &config.members {
            records.push(join_record(self.id, &member.client, member.subscription.into_bytes()));
            records.extend(member.user.iter().map(|user| owner_record(&member.client, user)));
        }
        records
    }

    pub(crate) fn finish(
        mut self,
        subscriptions: &mut Subscriptions,
        topics: &TopicCatalog,
        now: Millis,
    ) {
        for TopicSource { mirror, progress, .. } in std::mem::take(&mut self.sources) {
            if self.is_pattern && mirror.is_private() {
                let private = topics.find(mirror.key()).expect("its record has created it");
                subscriptions.changes(topics).move_to_private_mirror(self.id, private);
            }
            let (id, groups) = (self.group_on(&mirror), subscriptions.groups_mut());
            let entry = groups.mark_dirty(id, topics).expect("it was just created");
            if let Some(progress) = progress {
                entry.group_mut().set_backend_progress(progress);
            }
            groups.mark_unreported(id);
        }
        let entry = subscriptions.groups_mut().mark_dirty(self.id, topics);
        entry.expect("it was just created").set_emptied_at(now);
        let mut consumers = subscriptions.consumers(topics);
        consumers.reset_idle_time(self.id, now);
        consumers.touch_attached(self.id, now);
    }
}

impl TopicSource {
    fn find(
        name: &Name,
        position: &GroupPosition,
        topics: &TopicCatalog,
        mirrors: &Mirrors,
        wal: &Log,
        cx: &mut Context,
    ) -> Result<Self, ApiError> {
        let topic = topics.find(name.key());
        let waypoints = || topic.into_iter().flat_map(|id| mirrors.waypoints(id, topics, wal));
        let oldest = waypoints().next().map(|(_, offsets)| offsets);
        let head = waypoints().next_back().map(|(_, offsets)| offsets);
        // Dead letters have no shared mirror: they come from every instance, so only the backend has
        // them all.
        if head.is_none() && mirrors.is_mirrored(name) {
            let message = format!("the backend has not said where {name:?} stands");
            return Err(ApiError::new(ErrorCode::BackendUnavailable, message));
        }
        let progress: GroupProgress = match (position, head) {
            (GroupPosition::At(progress), _) => progress.clone(),
            (GroupPosition::Oldest, _) => oldest.cloned().unwrap_or_default().into(),
            (GroupPosition::Start(Start::Earliest), _) => GroupProgress::default(),
            (GroupPosition::Start(Start::Latest), Some(head)) => head.clone().into(),
            (GroupPosition::Start(Start::Latest), None) => {
                return Ok(Self::private_since(name, cx.now.unix_ms, cx));
            }
            (GroupPosition::Start(Start::Time(unix_ms)), _) => {
                return Ok(Self::private_since(name, *unix_ms, cx));
            }
            (GroupPosition::Start(Start::Offset(offset)), _) => {
                in_only_partition(head, *offset)?.into()
            }
        };
        let floor = progress.floor();
        if let Some((at, start)) =
            topic.and_then(|id| mirrors.waypoint_before(id, &floor, topics, wal))
        {
            let (first, progress) =
                (at.offset.next(), Some(BackendProgress::new(&progress, start)));
            return Ok(Self { mirror: name.clone(), first, progress, mirror_record: None });
        }
        let (mirror, record) = new_private_mirror(name, 0, floor.offsets(), cx);
        let progress = Some(BackendProgress::new(&progress, &floor));
        Ok(Self { mirror, first: Offset(1), progress, mirror_record: Some(record) })
    }

    fn private_since(topic: &Name, unix_ms: u64, cx: &mut Context) -> Self {
        let (mirror, record) = new_private_mirror(topic, unix_ms, [], cx);
        Self { mirror, first: Offset(1), progress: None, mirror_record: Some(record) }
    }
}
