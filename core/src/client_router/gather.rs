//! Combines the answers to a request that went to several logs into one.

use foldhash::HashMap;

use crate::message::{Command, Context, ReturnTo, Subscriber, Write};
use crate::{Answer, ApiError, Caller, LogId, Name, RequestId, Subscription, Topics};

/// The requests that wait for answers from more than one log.
#[derive(Default)]
pub(super) struct Gathers(HashMap<RequestId, Gather>);

struct Gather {
    answers_left: usize,
    /// The answers so far, combined.
    answer: Option<Result<Answer, ApiError>>,
    /// A subscription to a pattern, while it may be new. If some logs refuse a new subscription, the
    /// others must remove it.
    undo: Option<(Box<Subscription>, Subscriber)>,
}

impl Gathers {
    /// Sends commands to any number of logs. The request gets one answer for them all.
    pub(super) fn scatter(
        &mut self,
        request_id: RequestId,
        commands: Vec<(LogId, Command)>,
        cx: &mut Context,
    ) {
        match commands.len() {
            0 => cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), Ok(Answer::Count(0))),
            1 => {}
            answers_left => {
                self.0.insert(request_id, Gather { answers_left, answer: None, undo: None });
            }
        }
        commands.into_iter().for_each(|(log, command)| cx.command(log, command));
    }

    /// Subscribes in every log of the subscription's topics, or in none.
    pub(super) fn subscribe(
        &mut self,
        request_id: RequestId,
        subscription: Box<Subscription>,
        subscriber: Subscriber,
        cx: &mut Context,
    ) {
        let write = || Write::Subscribe(subscription.clone(), subscriber.clone());
        let commands = writes(Some(&subscription.topics), write, request_id, cx);
        self.scatter(request_id, commands, cx);
        if let Some(gather) = self.0.get_mut(&request_id) {
            gather.undo = Some((subscription, subscriber));
        }
    }

    /// Takes one log's answer. Returns the request's answer, if that was the last.
    pub(super) fn on_answer(
        &mut self,
        request_id: RequestId,
        answer: Result<Answer, ApiError>,
        cx: &mut Context,
    ) -> Option<Result<Answer, ApiError>> {
        let Some(mut gather) = self.0.remove(&request_id) else { return Some(answer) };
        gather.answers_left -= 1;
        if let Ok(Answer::Subscribed(stored)) = answer {
            gather.undo.take_if(|(_, new)| new.id != stored);
        }
        let is_partial = gather.answer.as_ref().is_some_and(|it| it.is_ok() != answer.is_ok());
        if is_partial && let Some((subscription, Subscriber { caller, .. })) = gather.undo.take() {
            // The error waits for these, which could otherwise overtake a retry and remove that.
            let Subscription { client, topics, .. } = *subscription;
            for (log, command) in unsubscribes(&client, Some(topics), &caller, request_id, cx) {
                gather.answers_left += 1;
                cx.command(log, command);
            }
        }
        gather.answer = Some(combine(gather.answer, answer));
        if gather.answers_left == 0 {
            return gather.answer;
        }
        self.0.insert(request_id, gather);
        None
    }
}

/// The first error wins.
fn combine(
    earlier: Option<Result<Answer, ApiError>>,
    answer: Result<Answer, ApiError>,
) -> Result<Answer, ApiError> {
    let Some(earlier) = earlier else { return answer };
    Ok(match (earlier?, answer?) {
        (Answer::Count(sum), Answer::Count(count)) => Answer::Count(sum + count),
        // The ids differ only if a crash interrupted the first subscribe.
        (Answer::Subscribed(one), Answer::Subscribed(other)) => Answer::Subscribed(one.min(other)),
        other => panic!("a scattered command answered {other:?}"),
    })
}

/// The same write for each log that may hold `topics`, or for every log.
pub(super) fn writes(
    topics: Option<&Topics>,
    write: impl Fn() -> Write,
    request_id: RequestId,
    cx: &Context,
) -> Vec<(LogId, Command)> {
    let to = ReturnTo::ClientRouter(cx.shard, request_id);
    let logs = match topics {
        Some(topics) => cx.placement.logs_of(topics),
        None => cx.placement.logs().collect(),
    };
    logs.into_iter().map(|log| (log, Command::Write(write(), to))).collect()
}

/// Without `topics`, these go to every log, since a subscribe may be on its way to a log that has not
/// reported the client yet.
pub(super) fn unsubscribes(
    client: &Name,
    topics: Option<Topics>,
    caller: &Caller,
    request_id: RequestId,
    cx: &Context,
) -> Vec<(LogId, Command)> {
    let write = || Write::Unsubscribe {
        client: client.clone(),
        topics: topics.clone(),
        caller: caller.clone(),
    };
    writes(topics.as_ref(), write, request_id, cx)
}
