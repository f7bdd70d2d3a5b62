//! What becomes of an open feed when its reader's rights change.

use std::sync::Arc;

use super::{FeedId, Feeds, Phase};
use crate::access::forbidden;
use crate::message::{Context, Interest};
use crate::{Caller, ClientSink, Resync};

impl<Tag: Copy> Feeds<Tag> {
    pub(crate) fn review(
        &mut self,
        id: FeedId,
        caller: &Caller,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(feed) = self.feeds.get_mut(&id) else { return };
        let Interest { topics, selection, view } = &*feed.interest;
        let mut interest = match caller.feed_view(topics, selection.subject.as_ref()) {
            Ok(new) if new == *view => return,
            // One that is only a snapshot has no way to say that it starts over.
            Ok(_)
                if matches!(
                    feed.phase,
                    Phase::Opening(_) | Phase::InitialState { is_all: true, .. }
                ) =>
            {
                return self.end(
                    id,
                    forbidden("your rights have just changed; ask again"),
                    cx,
                    out,
                );
            }
            Ok(view) => {
                Arc::new(Interest { topics: topics.clone(), selection: selection.clone(), view })
            }
            Err(refusal) => return self.end(id, refusal, cx, out),
        };
        feed.halt(&mut self.channels, &mut self.laggards);
        for track in &mut feed.tracks {
            // In this order the channel is never empty, and so stays watched.
            let audience = self.channels.enrol(&mut interest, track.log);
            self.channels.withdraw(std::mem::replace(&mut track.audience, audience), cx);
        }
        feed.interest = interest;
        self.resync(id, Resync::RightsChanged, cx, out);
    }
}
