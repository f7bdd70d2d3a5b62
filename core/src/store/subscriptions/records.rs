//! Builds the records that describe a group.

use millrace_wal::record::{self, ClientOwner, GroupFilter, GroupView, MemberJoined, Record};

use crate::access::View;
use crate::group::GroupId;
use crate::{Filter, Mode, Name, Options};

/// The definition of a group that skips no event. The caller sets `first` and `not_before_ms`.
pub(crate) fn definition(
    id: GroupId,
    topic: &Name,
    mode: Mode,
    name: &str,
    options: Options,
) -> record::Group {
    let Options {
        exclusive,
        ordered,
        drop_oldest,
        respect_ttl,
        ack_timeout_ms,
        attempts_max,
        inflight_max,
        backlog_bytes_max,
    } = options;
    record::Group {
        id: id.0,
        topic: topic.key().to_string(),
        name: name.to_owned(),
        mode: mode as u8,
        exclusive,
        ordered,
        drop_oldest,
        first: 1,
        not_before_ms: 0,
        respect_ttl,
        ack_timeout_ms,
        attempts_max,
        inflight_max,
        backlog_bytes_max,
    }
}

pub(crate) fn filter_record(group: GroupId, filter: Option<&Filter>) -> Record {
    let source = filter.map_or("", Filter::source).to_owned();
    Record::GroupFilter(GroupFilter { group: group.0, source })
}

pub(crate) fn view_record(group: GroupId, view: Option<&View>) -> Record {
    Record::GroupView(GroupView {
        group: group.0,
        rules: view.map(View::to_record).unwrap_or_default(),
    })
}

pub(crate) fn join_record(group: GroupId, client: &Name, subscription: [u8; 16]) -> Record {
    Record::MemberJoined(MemberJoined {
        group: group.0,
        client: client.key().to_string(),
        subscription,
    })
}

pub(crate) fn owner_record(client: &Name, user: &Name) -> Record {
    Record::ClientOwner(ClientOwner {
        client: client.key().to_string(),
        user: user.key().to_string(),
    })
}
