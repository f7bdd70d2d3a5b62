//! A worker's subscriptions: it makes them, repeats or changes them now and then, and removes them.
//! Each request is sent until it succeeds, and only then the next.

use fastrand::Rng;
use millrace_core::{Answer, Name, Refusal, Ticket};

use crate::clients::{Context, Phase};
use crate::dice::Dice;
use crate::oracle::{GroupId, MemberId};
use crate::plan::{self, Plan, Terms};

pub(super) struct Seats {
    /// What each worker in this place subscribes to: a pool, or a topic on terms of its own.
    roles: Vec<(Name, Option<GroupId>)>,
    is_hasty: bool,
    leave_percent: u8,
    member: Option<MemberId>,
    groups: Vec<GroupId>,
    /// The last comes first.
    steps: Vec<Step>,
    is_leaving: bool,
    waiting: Option<Ticket>,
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
            is_hasty,
            leave_percent: rng.pick(&[0, 10, 40]),
            member: None,
            groups: Vec::new(),
            steps: Vec::new(),
            is_leaving: true,
            waiting: None,
            next_at: rng.pick(&[0, 0, 500]),
        }
    }

    pub(super) fn member(&self) -> Option<MemberId> {
        self.member
    }

    pub(super) fn are_vacated(&self) -> bool {
        self.is_leaving && self.steps.is_empty()
    }

    /// Becomes a new worker, who has subscribed to nothing yet.
    pub(super) fn take_anew(&mut self, cx: &mut Context<'_>) {
        let group_of = |(topic, pool): &(Name, Option<GroupId>)| {
            pool.unwrap_or_else(|| cx.oracle.add_group(Terms::draw(topic.clone(), cx.now, cx.rng)))
        };
        self.groups = self.roles.iter().map(group_of).collect();
        self.member = Some(cx.oracle.add_member(&self.groups, self.is_hasty));
        self.steps = self.groups.iter().copied().map(Step::Join).collect();
        self.is_leaving = false;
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
            true => self.groups.iter().map(|group| Step::Leave(Some(*group))).collect(),
            false => {
                let group = cx.rng.choice(&self.groups).copied();
                if let Some(group) = group.filter(|_| cx.rng.percent(25)) {
                    cx.oracle.change_limits(group, plan::draw_options(cx.rng));
                }
                group.into_iter().map(Step::Join).collect()
            }
        };
        self.next_at = cx.within(800);
    }

    pub(super) fn awaits(&self, ticket: Ticket) -> bool {
        self.waiting == Some(ticket)
    }

    pub(super) fn on_answer(&mut self, answer: Result<Answer, Refusal>, cx: &mut Context<'_>) {
        self.waiting = None;
        let member = self.member.expect("it has asked");
        let Ok(answer) = answer else { return self.next_at = cx.within(100) };
        match (self.steps.pop().expect("it has asked"), answer) {
            (Step::Join(group), Answer::Subscribed(id)) => {
                cx.oracle.on_subscribed(member, group, id.as_u128());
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
