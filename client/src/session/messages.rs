//! Passes each answer and notice to the command, feed or subscription that it belongs to.

use millrace_protocol::native::WholeEvent;

use super::Sender;
use super::commands::{Command, Notice};
use super::standing::Standing;
use crate::{Answer, CommandId, DemandId, Error, FeedId, FeedNotice, Incoming, SubscriptionId};

pub(super) fn on_message(
    sender: &mut Sender,
    json: &str,
    event: Option<WholeEvent<'_>>,
    handler: &mut impl FnMut(&mut Sender, Incoming<'_>),
) -> Result<(), Error> {
    let notice: Notice<'_> = serde_json::from_str(json).map_err(Error::unreadable)?;
    let (id, result) = (notice.feed.or(notice.id).unwrap_or(0), notice.result());
    let answer = |result: Result<(), Error>| {
        let answer = Answer { reply: event.map(Into::into), count: notice.count, json };
        Some(Incoming::Answer(CommandId(id), result.map(|()| answer)))
    };
    let incoming = if sender.commands.remove(&CommandId(id)) {
        answer(result)
    } else if let Some(error) = result.clone().err().filter(Error::calls_for_reconnect) {
        return Err(error);
    } else if let Some(feed) = sender.feeds.get_mut(&FeedId(id)) {
        let news = result
            .map_or_else(|error| Some(FeedNotice::Ended(error)), |()| feed.on_notice(&notice));
        if let Some(FeedNotice::Ended(_)) = news {
            sender.feeds.remove(&FeedId(id));
        }
        news.map(|news| Incoming::Feed(FeedId(id), news))
    } else if let Some(Standing::Demand { .. }) = sender.standing.0.get(&id) {
        if notice.op != "ok" {
            sender
                .standing
                .reset_demands(|other| other == id)
                .into_iter()
                .for_each(|it| handler(sender, it));
        }
        result
            .err()
            .filter(|_| sender.standing.0.remove(&id).is_some())
            .map(|error| Incoming::Demand(DemandId(id), Err(error)))
    } else if sender.standing.0.contains_key(&id) {
        if result.is_err() {
            sender.standing.0.remove(&id);
        } else if let Some(Standing::Update(feed, update)) = sender.standing.on_done(id) {
            sender.feeds.entry(feed).and_modify(|feed| feed.on_updated(update));
        }
        answer(result)
    } else if let Some(options) = sender.subscriptions.get_mut(&SubscriptionId(id)) {
        // If it were sent again, `start` could move a group that has emptied.
        options.start = None;
        if result.is_err() {
            sender.subscriptions.remove(&SubscriptionId(id));
        }
        Some(Incoming::Subscribed(SubscriptionId(id), result))
    } else if let "wanted" | "unwanted" = notice.op {
        sender.standing.on_demand(&notice)
    } else {
        sender.is_token_expiring |= notice.op == "expiring";
        // A subscription that was given up before this answer has opened its stream only now.
        if notice.subscription_id.is_some() {
            sender.send(None, &Command::Cancel { feed: id }, None);
        }
        None
    };
    incoming.into_iter().for_each(|incoming| handler(sender, incoming));
    Ok(())
}
