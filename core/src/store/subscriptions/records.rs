//! Builds the records that describe a group.

use millrace_wal::record::{self, ClientOwner, GroupFilter, GroupView, MemberJoined, Record};

use crate::access::View;
use crate::group::{Group, GroupId};
use crate::{Filter, Mode, Name, Options};

/// The definition of a group that skips no event. The caller sets `first` and `not_before_ms`.
pub(crate) fn definition(
    id: GroupId,
    topic: &Name,
    mode: Mode,
    name: &str,
    options: Options,
) -> record::Group {
    record::Group {
        id: id.0,
        topic: topic.key().to_string(),
        name: name.to_owned(),
        mode: mode as u8,
        first: 1,
        not_before_ms: 0,
        exclusive: options.exclusive,
        ordered: options.ordered,
        drop_oldest: options.drop_oldest,
        respect_ttl: options.respect_ttl,
        ack_timeout_ms: options.ack_timeout_ms,
        attempts_max: options.attempts_max,
        inflight_max: options.inflight_max,
        backlog_bytes_max: options.backlog_bytes_max,
    }
}

pub(crate) fn filter_record(group: GroupId, filter: Option<&Filter>) -> Record {
    let source = filter.map_or("", Filter::source).to_owned();
    Record::GroupFilter(GroupFilter { group: group.0, source })
}

pub(crate) fn view_record(group: GroupId, view: Option<&View>) -> Record {
    let rules = view.map(View::to_record).unwrap_or_default();
    Record::GroupView(GroupView { group: group.0, rules })
}

pub(crate) fn join_record(group: GroupId, client: &Name, subscription: [u8; 16]) -> Record {
    let client = client.key().to_string();
    Record::MemberJoined(MemberJoined { group: group.0, client, subscription })
}

pub(crate) fn owner_record(client: &Name, user: &Name) -> Record {
    let (client, user) = (client.key().to_string(), user.key().to_string());
    Record::ClientOwner(ClientOwner { client, user })
}

/// The records of a group's filter and view.
pub(crate) fn selection_records(group: &Group) -> impl Iterator<Item = Record> {
    let filter = group.filter().map(|it| filter_record(group.id(), Some(it)));
    filter.into_iter().chain(group.view().map(|it| view_record(group.id(), Some(it))))
}
