use fastrand::Rng;

use super::*;
use crate::Millis;

fn random_name(rng: &mut Rng, levels: &[&str]) -> String {
    Vec::from_iter((0..rng.usize(1..3)).map(|_| *rng.choice(levels).unwrap())).join("/")
}

fn pattern(rng: &mut Rng) -> String {
    let text = random_name(rng, &["a", "ab", "b", "*", "a*", ">"]);
    if text.starts_with(">/") { ">".into() } else { text }
}

fn topics(rng: &mut Rng) -> Topics {
    Topics::parse(&(pattern(rng) + if rng.u8(..8) == 0 { "_DLQ" } else { "" })).unwrap()
}

fn subject(rng: &mut Rng) -> Option<Pattern> {
    rng.bool().then(|| Pattern::parse("subject", &pattern(rng)).unwrap())
}

#[test]
fn a_view_allows_the_same_events_as_a_scan_of_the_rules() {
    let mut outcomes = [0; 3];
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let rule = |rng: &mut Rng| Rule {
            verb: [Verb::Publish, Verb::Watch, Verb::Watch, Verb::Subscribe][rng.usize(..6).min(3)],
            topics: topics(rng),
            subject: subject(rng),
            allows: rng.u8(..3) > 0,
            priority: rng.i64(-1..2),
        };
        let mut list: Vec<_> = (0..rng.usize(..12)).map(|_| rule(rng)).collect();
        let layers = list.chunks(5).map(|part| Arc::new(part.iter().cloned().collect())).collect();
        let caller = Caller::user(&Name::from_key("al"), None, layers);
        list.sort_by_key(|rule| (-rule.priority, rule.allows));

        let (requested, requested_subject) = (topics(rng), subject(rng));
        let verb = if rng.bool() { Verb::Watch } else { Verb::Subscribe };
        let view = caller.view_for(verb, &requested, requested_subject.as_ref());
        outcomes[view.as_ref().map_or(0, |view| 1 + usize::from(view.is_some()))] += 1;
        if let Ok(Some(view)) = &view {
            assert_eq!(View::from_record(&view.to_record()).as_ref(), Some(view), "seed {seed}");
        }
        for _ in 0..60 {
            let topic =
                random_name(rng, &["a", "ab", "b"]) + if rng.u8(..4) == 0 { "_DLQ" } else { "" };
            let subject =
                if rng.u8(..4) == 0 { String::new() } else { random_name(rng, &["a", "ab", "b"]) };
            let fits = |it: &Option<Pattern>| {
                it.iter().all(|it| !subject.is_empty() && it.matches(&subject))
            };
            let is_about = |it: &&Rule| {
                let counts = it.verb == Verb::Subscribe
                    || (it.verb == Verb::Watch && (verb == Verb::Watch || !it.allows));
                counts && it.topics.matches(&topic) && fits(&it.subject)
            };
            let is_allowed = list.iter().find(is_about).is_some_and(|rule| rule.allows);
            assert_eq!(caller.may(verb, &Name::from_key(&topic), &subject), is_allowed);
            if requested.matches(&topic) && fits(&requested_subject) {
                let is_shown =
                    view.as_ref().is_ok_and(|it| it.iter().all(|it| it.allows(&topic, &subject)));
                assert_eq!(is_shown, is_allowed, "seed {seed}: {subject:?} in {topic}");
            }
        }
    }
    assert!(outcomes.iter().all(|count| *count > 100), "{outcomes:?}");
}

#[test]
fn a_denied_watch_is_forwarded_as_a_denied_subscribe() {
    let rule = |verb, topic, allows| Rule {
        verb,
        topics: Topics::parse(topic).unwrap(),
        subject: None,
        allows,
        priority: 0,
    };
    let identity = |rules: Vec<Rule>| {
        let caller =
            Caller::user(&Name::from_key("al"), None, vec![Arc::new(Rules::from_iter(rules))]);
        format!("{:?}", ForwardedIdentity::of(&caller))
    };
    assert_eq!(
        identity(vec![rule(Verb::Watch, "fx", true), rule(Verb::Watch, "hr", false)]),
        identity(vec![rule(Verb::Subscribe, "hr", false)])
    );
}

#[test]
fn a_tenants_rate_allows_a_seconds_burst_and_then_refills() {
    let tenant = Tenants::default().get("acme");
    tenant.set_quota(Quota { events_per_second: Some(10), ..Quota::default() });
    let accepted =
        |count, at| (0..99).filter(|_| tenant.charge_events(count, Millis(at)).is_ok()).count();
    assert_eq!(
        [accepted(1, 0), accepted(1, 99), accepted(1, 300), accepted(1, 9000)],
        [10, 0, 3, 10]
    );
    // A batch above the burst size passes when nothing is spent, and delays later events.
    assert_eq!([accepted(30, 20_000), accepted(1, 22_000), accepted(1, 22_100)], [1, 0, 1]);
}
