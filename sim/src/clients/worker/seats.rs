//! A worker's subscriptions: it makes them, repeats or changes them now and then, and removes them.
//! Each request is sent until it succeeds, and only then the next.

use fastrand::Rng;
use millrace_core::{Answer, ApiError, Name, RequestId, Start};

use crate::clients::{Context, Phase};
use crate::dice::Dice;
use crate::oracle::{GroupId, MemberId};
use crate::plan::{self, Plan, Terms};

pub(super) struct Seats {
    /// What each worker in this place subscribes to: a pool, or a topic on terms of its own.
    roles: Vec<(Name, Option<GroupId>)>,
    /// It subscribes to a pattern instead.
    is_under_pattern: bool,
    is_hasty: bool,
    leave_percent: u8,
    member: Option<MemberId>,
    groups: Vec<GroupId>,
    /// The last comes first.
    steps: Vec<Step>,
    has_joined: bool,
    is_leaving: bool,
    waiting: Option<RequestId>,
    next_at: u64,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Join(GroupId),
    /// One group, or all at once.
    Leave(Option<GroupId>),
}

impl Seats {
    pub(super) fn draw(plan: &Plan, pools: &[GroupId], is_hasty: bool, rng: &mut Rng) -> Self {
        let mut roles = Vec::new();
        for topic in &plan.topics {
            let of_topic = plan.pools.iter().zip(pools).filter(|(terms, _)| terms.topic == *topic);
            let pool = rng.choice(of_topic.map(|(_, pool)| *pool).collect::<Vec<_>>());
            if pool.is_some() && rng.percent(75) {
                roles.push((topic.clone(), pool));
            } else if rng.percent(40) {
                roles.push((topic.clone(), None));
            }
            if rng.percent(8) {
                roles.push((topic.dead_letters(), None));
            }
        }
        Self {
            roles,
            is_under_pattern: rng.percent(12),
            is_hasty,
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

    /// The one to take deliveries for. Under a pattern it waits for its first answer, since a
    /// refusal undoes what some logs have begun to deliver.
    pub(super) fn member(&self) -> Option<MemberId> {
        let is_in_doubt = self.is_under_pattern && !self.has_joined;
        self.member.filter(|_| !is_in_doubt)
    }

    pub(super) fn are_vacated(&self) -> bool {
        self.is_leaving && self.steps.is_empty()
    }

    /// Becomes a new worker, who has subscribed to nothing yet.
    pub(super) fn take_anew(&mut self, cx: &mut Context<'_>) {
        let group_of = |(topic, pool): &(Name, Option<GroupId>)| {
            pool.unwrap_or_else(|| cx.oracle.add_group(Terms::draw(topic.clone(), cx.now, cx.rng)))
        };
        self.groups = match self.is_under_pattern {
            true => groups_of_pattern(cx),
            false => self.roles.iter().map(group_of).collect(),
        };
        self.member = Some(cx.oracle.add_member(&self.groups, self.is_hasty));
        self.steps = self.subscriptions().map(Step::Join).collect();
        (self.has_joined, self.is_leaving) = (false, false);
    }

    /// A group for each subscription. Under a pattern, the first stands for all.
    fn subscriptions(&self) -> impl Iterator<Item = GroupId> {
        self.groups.iter().copied().take(if self.is_under_pattern { 1 } else { usize::MAX })
    }

    pub(super) fn act(&mut self, cx: &mut Context<'_>) {
        let is_due = self.waiting.is_none() && self.next_at <= cx.now && !self.are_vacated();
        let Some(member) = self.member.filter(|_| is_due) else { return };
        let request = match self.steps.last() {
            Some(Step::Join(group)) => cx.oracle.on_subscribe(member, *group),
            Some(Step::Leave(group)) => Some(cx.oracle.on_unsubscribe(member, *group)),
            None => return self.draw_steps(cx),
        };
        self.waiting = request.map(|request| cx.request(request));
    }

    fn draw_steps(&mut self, cx: &mut Context<'_>) {
        if cx.phase == Phase::Calm {
            return;
        }
        self.is_leaving = cx.rng.percent(self.leave_percent);
        self.steps = match self.is_leaving {
            true if cx.rng.bool() => vec![Step::Leave(None)],
            true => self.subscriptions().map(|group| Step::Leave(Some(group))).collect(),
            false => {
                let group = cx.rng.choice(&self.groups).copied();
                if let Some(group) = group.filter(|_| cx.rng.percent(25)) {
                    let options = plan::draw_options(cx.rng);
                    let changed =
                        self.groups.iter().filter(|it| self.is_under_pattern || **it == group);
                    changed.for_each(|group| cx.oracle.change_limits(*group, options));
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
                cx.oracle.on_subscribed(member, group, id.as_u128());
                self.has_joined = true;
            }
            (Step::Leave(group), Answer::Count(_)) => cx.oracle.on_unsubscribed(member, group),
            (step, answer) => panic!("{step:?} is answered {answer:?}"),
        }
        // A backlog builds up before the next worker comes.
        if self.are_vacated() {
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
    let mut terms = Terms::draw(cx.plan.topics[0].clone(), cx.now, cx.rng);
    // An offset needs one topic.
    terms.start.take_if(|start| matches!(start, Start::Offset(_)));
    let terms =
        |topic: &Name| Terms { topic: topic.clone(), is_under_pattern: true, ..terms.clone() };
    cx.plan.topics.iter().map(|topic| cx.oracle.add_group(terms(topic))).collect()
}
