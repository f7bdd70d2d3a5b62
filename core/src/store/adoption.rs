//! Takes on a group that the cluster has given this instance, from where its last owner left it.
//!
//! It reads the shared mirror if a waypoint lies before all that it needs, and passes over what was
//! settled. Otherwise it gets a private one.

use millrace_wal::Offset;
use millrace_wal::record::{self, Joined, Record};
use rand_chacha::rand_core::RngCore;

use super::catalog::{Catalog, TopicId};
use super::families::child_id;
use super::mirror::{offset_needs_one_partition, private_mirror};
use super::rights::{owned, viewed};
use super::subscribe::{definition, filtered};
use super::{Setback, Store};
use crate::cluster::GroupProgress;
use crate::cluster::{GroupConfig, GroupPosition, OwnedGroup};
use crate::cursor::FeedPosition;
use crate::group::{Course, GroupId};
use crate::message::Context;
use crate::{Answer, ApiError, ErrorCode, Name, PartitionOffsets, Start};

/// How a group gets the events of one topic.
struct Source {
    stream: Name,
    first: Offset,
    /// Absent until the backend has said where a time lies.
    course: Option<Course>,
    /// Begins the stream, if that is private.
    beginning: Option<Record>,
}

impl Store {
    pub(super) fn adopt(
        &mut self,
        adoption: &OwnedGroup,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        let OwnedGroup { group_config, group_positions, otherwise, is_takeover } = adoption;
        // To go on without one of its topics would lose the stand in that.
        for topic in group_positions.keys() {
            if cx.placement.log_of(topic) == self.id && self.is_mirrored(topic) {
                self.follow_backend(topic, cx)?;
            }
        }
        let topics: Vec<_> = match group_config.topics.single() {
            Some(topic) => vec![topic.clone()],
            None => self.mirrors_of(&group_config.topics).map(|(_, name)| name.clone()).collect(),
        };
        let source = |topic: &Name| {
            self.source_for(topic, group_positions.get(topic).unwrap_or(otherwise), cx)
        };
        let mut sources = topics.iter().map(source).collect::<Result<Vec<_>, _>>()?;
        let beginnings: Vec<_> = sources.iter_mut().filter_map(|it| it.beginning.take()).collect();
        self.check_room_for_private_mirrors(beginnings.len(), *is_takeover)?;
        self.check_room_for_subscriptions(sources.len() * group_config.members.len())?;

        let single = sources.first().filter(|_| group_config.topics.single().is_some());
        // In another stream, its old deliveries and letters would name other events.
        let is_private = single.is_some_and(|source| source.stream.is_private());
        let id = GroupId(if is_private { cx.rng.next_u64() } else { group_config.id });
        let group_of = |stream: &Name| {
            if group_config.topics.single().is_some() { id } else { child_id(id, stream) }
        };
        let former = self.catalog.chartered(&group_config.key());
        let mut records =
            former.map(|id| self.disbanding(&self.catalog.groups[&id])).unwrap_or_default();
        records.extend(beginnings);
        records.extend(founding(group_config, id, single));
        for Source { stream, first, .. } in sources.iter().filter(|it| !it.stream.is_private()) {
            let topic = self.catalog.topics.get_index_of(stream);
            records.push(self.starting(group_of(stream), topic, Some(Start::Offset(*first)))?);
        }
        self.enact(records, cx);

        for Source { stream, course, .. } in sources {
            if stream.is_private() && group_config.topics.single().is_none() {
                self.catalog.move_child(id, &stream);
            }
            let tracked = self.catalog.mark_dirty(group_of(&stream)).expect("it was just founded");
            course.into_iter().for_each(|course| tracked.group.set_course(course));
            self.custody.note_progress(tracked);
        }
        self.catalog.mark_dirty(id).expect("it was just founded").emptied_at = cx.now.steady;
        for seat in &group_config.members {
            let client = self.catalog.clients.get_mut(&seat.client).expect("it has just joined");
            client.active_at = cx.now.steady;
        }
        self.enliven_attached(id, cx);
        Ok(Answer::Count(1))
    }

    fn source_for(
        &self,
        topic: &Name,
        group_position: &GroupPosition,
        cx: &mut Context,
    ) -> Result<Source, ApiError> {
        let id = self.catalog.topics.get_index_of(topic);
        let mut waypoints = id.into_iter().flat_map(|id| self.waypoints(id)).peekable();
        let oldest = waypoints.peek().map(|(_, partition_offsets)| (*partition_offsets).clone());
        let head = waypoints.next_back().map(|(_, partition_offsets)| partition_offsets.clone());
        // Dead letters come from every instance, so only the backend has them all.
        if head.is_none() && self.is_mirrored(topic) {
            let message = format!("the backend has not said where {topic:?} stands");
            return Err(ApiError::new(ErrorCode::BackendUnavailable, message));
        }
        let standing: GroupProgress = match (group_position, head) {
            (GroupPosition::At(standing), _) => standing.clone(),
            (GroupPosition::Oldest, _) => oldest.unwrap_or_default().into(),
            (GroupPosition::Start(Start::Earliest), _) => GroupProgress::default(),
            (GroupPosition::Start(Start::Latest), Some(head)) => head.into(),
            (GroupPosition::Start(Start::Latest), None) => {
                return Ok(since(topic, cx.now.unix_ms, cx));
            }
            (GroupPosition::Start(Start::Time(unix_ms)), _) => {
                return Ok(since(topic, *unix_ms, cx));
            }
            (GroupPosition::Start(Start::Offset(offset)), Some(PartitionOffsets(head)))
                if head.len() <= 1 =>
            {
                PartitionOffsets([(head.into_keys().next().unwrap_or(0), offset.0)].into()).into()
            }
            (GroupPosition::Start(Start::Offset(_)), _) => return Err(offset_needs_one_partition()),
        };
        let floor = standing.floor();
        if let Some((FeedPosition { offset, .. }, start)) =
            id.and_then(|id| self.waypoint_before(id, &floor))
        {
            let course = Some(Course::new(&standing, start));
            return Ok(Source {
                stream: topic.clone(),
                first: offset.next(),
                course,
                beginning: None,
            });
        }
        let next =
            floor.origins().map(|it| record::Next { partition: it.partition, offset: it.offset });
        let (stream, beginning) = private_mirror(topic, 0, next.collect(), cx);
        let course = Some(Course::new(&standing, &floor));
        Ok(Source { stream, first: Offset(1), course, beginning: Some(beginning) })
    }

    /// A mirror's first report says where the groups begin that read it from its start.
    pub(super) fn begin_courses(&mut self, topic: TopicId, start: &PartitionOffsets) {
        let Catalog { topics, groups, mirrors, .. } = &mut self.catalog;
        for id in topics[topic].all_groups().filter(|_| !mirrors[&topic].is_surveyed) {
            let tracked = groups.get_mut(id).expect("a topic's group exists");
            if !tracked.group.has_course() {
                tracked.group.set_course(Course::new(&start.clone().into(), start));
                self.custody.note_progress(tracked);
            }
        }
    }
}

impl Catalog {
    /// Has a pattern's group read one of its topics from a private mirror.
    fn move_child(&mut self, parent: GroupId, stream: &Name) {
        let (shared, private) = (child_id(parent, &stream.to_shared()), self.topic(stream.key()));
        self.add_child(parent, private);
        self.disband(shared);
        self.groups
            .get_mut(&parent)
            .expect("the parent exists")
            .children
            .retain(|it| *it != shared);
    }
}

fn since(topic: &Name, unix_ms: u64, cx: &mut Context) -> Source {
    let (stream, beginning) = private_mirror(topic, unix_ms, Vec::new(), cx);
    Source { stream, first: Offset(1), course: None, beginning: Some(beginning) }
}

/// The records of a group without its progress. `source` is absent under a pattern.
fn founding(group_config: &GroupConfig, id: GroupId, source: Option<&Source>) -> Vec<Record> {
    let (topic, first) =
        source.map_or((group_config.topics.name(), 1), |it| (&it.stream, it.first.0));
    let mut records = vec![
        Record::Group(definition(
            id.0,
            (first, 0),
            (topic, group_config.mode, &group_config.group, group_config.options),
        )),
        filtered(id, group_config.filter.as_ref()),
        viewed(id, group_config.view.as_ref()),
    ];
    for seat in &group_config.members {
        let (client, subscription) =
            (seat.client.key().to_string(), seat.subscription.into_bytes());
        records.push(Record::Joined(Joined { group: id.0, client, subscription }));
        records.extend(seat.user.iter().map(|user| owned(&seat.client, user)));
    }
    records
}
