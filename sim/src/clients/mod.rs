//! The simulated clients, whose behaviour is drawn from the seed. Each reports to the oracle what
//! it sends and receives.

mod client;
mod deleter;
mod feed;
mod operator;
mod publisher;
mod worker;

use fastrand::Rng;

pub(crate) use self::client::{Client, Context, Phase};
use crate::oracle::Oracle;
use crate::plan::Plan;

pub(crate) fn draw(plan: &Plan, oracle: &mut Oracle, rng: &mut Rng) -> Vec<Box<dyn Client>> {
    let queue_groups: Vec<_> = plan
        .queue_groups
        .iter()
        .map(|spec| oracle.group_model.add_group(spec.clone(), 0))
        .collect();
    let mut clients: Vec<Box<dyn Client>> = vec![Box::new(operator::Operator::draw(rng))];
    for _ in 0..plan.publishers {
        clients.push(Box::new(publisher::Publisher::draw(rng)));
    }
    for _ in 0..plan.workers {
        clients.push(Box::new(worker::Worker::draw(plan, &queue_groups, rng)));
    }
    for interest in &plan.feeds {
        clients.push(Box::new(feed::Feed::draw(interest.clone(), rng)));
    }
    if deleter::Deleter::fits(plan) && rng.bool() {
        clients.push(Box::new(deleter::Deleter::default()));
    }
    clients
}
