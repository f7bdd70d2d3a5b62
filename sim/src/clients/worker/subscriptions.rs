//! A worker's subscriptions, which it creates, repeats or changes now and then, and removes. Each
//! request is retried until it succeeds, and only then is the next one sent.

use fastrand::Rng;
use millrace_core::{Answer, ApiError, Name, RequestId, Start};

use crate::clients::{Context, Phase};
use crate::coverage::Case;
use crate::oracle::{GroupId, MemberId};
use crate::plan::{self, GroupSpec, Plan};
use crate::random::RngExt;

pub(super) struct Subscriptions {
    /// The topics to subscribe to, each with its queue group if it has one. They stay the same when
    /// the worker takes a new client id.
    targets: Vec<(Name, Option<GroupId>)>,
    /// The worker subscribes to a pattern instead of `targets`.
    is_under_pattern: bool,
    reconnects_early: bool,
    leave_percent: u8,
    member: Option<MemberId>,
    groups: Vec<GroupId>,
    /// The requests still to send, as a stack.
    steps: Vec<Step>,
    has_joined: bool,
    is_leaving: bool,
    waiting: Option<RequestId>,
    next_at: u64,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Join(GroupId),
    /// Leaves one group, or all of them at once.
    Leave(Option<GroupId>),
}

impl Subscriptions {
    pub(super) fn draw(
        plan: &Plan,
        queue_groups: &[GroupId],
        reconnects_early: bool,
        rng: &mut Rng,
    ) -> Self {
        let mut targets = Vec::new();
        for topic in &plan.topics {
            let of_topic =
                plan.queue_groups.iter().zip(queue_groups).filter(|(spec, _)| spec.topic == *topic);
            let queue_group =
                rng.choice(of_topic.map(|(_, queue_group)| *queue_group).collect::<Vec<_>>());
            if queue_group.is_some() && rng.percent(75) {
                targets.push((topic.clone(), queue_group));
            } else if rng.percent(40) {
                targets.push((topic.clone(), None));
            }
            if rng.percent(8) {
                targets.push((topic.dead_letters(), None));
            }
        }
        Self {
            targets,
            is_under_pattern: rng.percent(12),
            reconnects_early,
            leave_percent: rng.pick(&[0, 10, 40]),
            member: None,
            groups: Vec::new(),
            steps: Vec::new(),
            has_joined: false,
            is_leaving: true,
            waiting: None,
            next_at: rng.pick(&[0, 0, 500]),
        }
    }

    /// The member to receive deliveries as. Under a pattern there is none until the first subscribe
    /// succeeds, because an error undoes what some logs have begun to deliver.
    pub(super) fn member(&self) -> Option<MemberId> {
        let is_in_doubt = self.is_under_pattern && !self.has_joined;
        self.member.filter(|_| !is_in_doubt)
    }

    pub(super) fn has_left(&self) -> bool {
        self.is_leaving && self.steps.is_empty()
    }

    /// Starts again as a new member, which has not subscribed to anything yet.
    pub(super) fn start_new_member(&mut self, cx: &mut Context<'_>) {
        let group_of = |(topic, queue_group): &(Name, Option<GroupId>)| {
            queue_group.unwrap_or_else(|| {
                cx.oracle
                    .group_model
                    .add_group(GroupSpec::draw(topic.clone(), cx.now, cx.rng), cx.now)
            })
        };
        self.groups = match self.is_under_pattern {
            true => groups_of_pattern(cx),
            false => self.targets.iter().map(group_of).collect(),
        };
        self.member = Some(cx.oracle.group_model.add_member(&self.groups, self.reconnects_early));
        self.steps = self.subscribed_groups().map(Step::Join).collect();
        (self.has_joined, self.is_leaving) = (false, false);
    }

    /// One group for each subscription. Under a pattern, the first group represents all of them.
    fn subscribed_groups(&self) -> impl Iterator<Item = GroupId> {
        self.groups.iter().copied().take(if self.is_under_pattern { 1 } else { usize::MAX })
    }

    pub(super) fn tick(&mut self, cx: &mut Context<'_>) {
        let is_due = self.waiting.is_none() && self.next_at <= cx.now && !self.has_left();
        let Some(member) = self.member.filter(|_| is_due) else { return };
        let request = match self.steps.last() {
            Some(Step::Join(group)) => cx.oracle.group_model.on_subscribe(member, *group),
            Some(Step::Leave(group)) => Some(cx.oracle.group_model.on_unsubscribe(member, *group)),
            None => return self.draw_steps(cx),
        };
        self.waiting = request.map(|request| cx.request(request));
    }

    fn draw_steps(&mut self, cx: &mut Context<'_>) {
        if cx.phase == Phase::Settling {
            return;
        }
        self.is_leaving = cx.rng.percent(self.leave_percent);
        self.steps = match self.is_leaving {
            true if cx.rng.bool() => vec![Step::Leave(None)],
            true => self.subscribed_groups().map(|group| Step::Leave(Some(group))).collect(),
            false => {
                let group = cx.rng.choice(&self.groups).copied();
                if let Some(group) = group.filter(|_| cx.rng.percent(25)) {
                    let options = plan::draw_options(cx.rng);
                    let changed =
                        self.groups.iter().filter(|it| self.is_under_pattern || **it == group);
                    changed.for_each(|group| {
                        cx.oracle.group_model.change_limits(
                            *group,
                            options,
                            &mut cx.oracle.coverage,
                        )
                    });
                }
                group.into_iter().map(Step::Join).collect()
            }
        };
        self.next_at = cx.within(800);
    }

    pub(super) fn awaits(&self, request_id: RequestId) -> bool {
        self.waiting == Some(request_id)
    }

    pub(super) fn on_answer(&mut self, answer: Result<Answer, ApiError>, cx: &mut Context<'_>) {
        self.waiting = None;
        let member = self.member.expect("it has asked");
        let Ok(answer) = answer else { return self.next_at = cx.within(100) };
        match (self.steps.pop().expect("it has asked"), answer) {
            (Step::Join(group), Answer::Subscribed(id)) => {
                cx.oracle.group_model.on_subscribed(member, group, id.as_u128());
                self.has_joined = true;
            }
            (Step::Leave(group), Answer::Count(_)) => {
                cx.oracle.group_model.on_unsubscribed(member, group, cx.oracle.clock.moment());
                cx.oracle.coverage.record(Case::Unsubscribed);
            }
            (step, answer) => panic!("{step:?} is answered {answer:?}"),
        }
        // Let a backlog build up before the next member subscribes.
        if self.has_left() {
            self.next_at = cx.within(500);
        }
    }

    pub(super) fn on_broker_gone(&mut self) {
        self.waiting = None;
    }

    pub(super) fn unfinished(&self) -> Option<String> {
        let step = self.steps.last().map(|step| format!("{step:?} does not succeed"));
        step.or_else(|| self.is_leaving.then(|| "a worker's last poll does not end".into()))
    }
}

fn groups_of_pattern(cx: &mut Context<'_>) -> Vec<GroupId> {
    let mut spec = GroupSpec::draw(cx.plan.topics[0].clone(), cx.now, cx.rng);
    // A pattern cannot start at an offset, since an offset belongs to one topic.
    spec.start.take_if(|start| matches!(start, Start::Offset(_)));
    let spec =
        |topic: &Name| GroupSpec { topic: topic.clone(), is_under_pattern: true, ..spec.clone() };
    cx.plan
        .topics
        .iter()
        .map(|topic| cx.oracle.group_model.add_group(spec(topic), cx.now))
        .collect()
}
