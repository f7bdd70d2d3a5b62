//! Clients that are heavy through their subscriptions.

use millrace_core::{
    Answer, DeliveryUpdate, ListKind, Listing, Offset, PageToken, Request, Start, Verb,
};

use crate::client::{UNAWAITED, connection};
use crate::requests::*;
use crate::run::Run;

/// Has the client `c` hold `count` events of the topic `t`, each on its last attempt.
fn hold_last_attempts(run: &mut Run, count: usize) {
    run.send(1, |_| {
        subscribe("c", "t", |it| {
            all_at_once(it);
            it.options.attempts_max = Some(1);
        })
    });
    run.take("c", count, drop);
}

scenarios! {
    fn unpolled_windows(run, size) {
        run.fill(size, no_attributes);
        run.send(20, |n| subscribe(n, "t", all_at_once));
    }

    fn many_subscribers(run, size) {
        run.send(size, |n| subscribe(n, "t", |_| ()));
        run.fill(10, no_attributes);
    }

    fn a_large_filter_on_many_topics(run, size) {
        let values = Vec::from_iter((0..8000).map(|n| format!("'{n}'"))).join(",");
        run.make_topics(size / 200);
        run.send(1, |_| subscribe("c", "t/>", |it| it.filter = filter(format!("subject IN ({values})"))));
    }

    fn dead_letters_of_subscriptions_that_are_gone(run, size, retention_bytes = 4 << 20) {
        run.send(50, |n| publish("t", n, &data(5000)));
        for _ in 0..size / 200 {
            run.send(1, |_| {
                subscribe("c", "t", |it| {
                    all_at_once(it);
                    it.options.attempts_max = Some(1);
                })
            });
            run.poll("c", 50).iter().for_each(|delivery| {
                let (id, update) = (delivery.id, DeliveryUpdate::Reject);
                run.offer(1, |_| Request::UpdateDelivery { id, attempt: None, update });
            });
            run.send(1, |_| unsubscribe("c", "t"));
        }
        assert!(run.metric(|it| &it.dead_lettered) >= 50);
    }

    fn abandoned_backlogs(run, size, retention_bytes = 4 << 20) {
        let count = 5 + size / 1000;
        run.send(count, |n| subscribe(n, format!("t/{n}"), |_| ()));
        assert!(run.offer(count * 120, |n| publish(format!("t/{}", n / 120), n, &data(10_000))) > 0);
    }

    fn a_low_backlog_cap_from_a_reader(run, size) {
        let reader = user_who_may("reader", &[Verb::Subscribe]);
        run.make_topics(size / 4);
        let refused = run.offer_as(&reader, 1, |_| {
            subscribe("c", ">", |it| {
                in_a_group(it);
                it.options.backlog_bytes_max = Some(1);
            })
        });
        assert_eq!(refused, 1);
        run.send_as(&reader, 1, |_| unsubscribe("c", ">"));
        (0..2).for_each(|_| run.make_topics(size / 4));
    }

    fn a_pattern_over_many_topics(run, size) {
        run.make_topics(size);
        run.send(1, |_| subscribe("c", "t/>", all_at_once));
        run.take("c", 100, drop);
    }

    fn many_filters_that_no_index_helps(run, size) {
        run.send(size, |n| subscribe(n, "t", |it| it.filter = filter(format!("quantity > {n}"))));
        run.fill(20, |_| r#","quantity":0"#.into());
    }

    fn new_topics_under_many_subscriptions(run, size) {
        run.send(size / 8, |n| subscribe(n, "t/>", |_| ()));
        run.make_topics(16);
    }

    fn many_subscriptions_to_a_pattern(run, size) {
        run.make_topics(50);
        run.send(size / 16, |n| subscribe(n, "t/>", |_| ()));
    }

    fn many_different_patterns(run, size) {
        run.make_topics(size / 16);
        run.send(size / 16, |n| subscribe(n, format!("*/{n}"), |_| ()));
    }

    fn joins_and_leaves_on_a_wide_pattern(run, size) {
        run.make_topics(size);
        run.send(1, |_| subscribe("first", "t/>", in_a_group));
        run.send(8, |n| if n % 2 == 0 { subscribe("c", "t/>", in_a_group) } else { unsubscribe("c", "t/>") });
    }

    fn a_group_with_many_members(run, size) {
        run.send(size / 4, |n| subscribe(n, "t", in_a_group));
        run.fill(size / 4, |n| format!(r#","partitionkey":"{n}""#));
        run.send(size / 8, |n| unsubscribe(n, "t"));
    }

    fn unsubscribing_from_a_wide_pattern(run, size) {
        run.make_topics(size);
        run.send(1, |_| subscribe("c", "t/>", all_at_once));
        run.take("c", size, drop);
        run.send(1, |_| unsubscribe("c", "t/>"));
    }

    fn unsubscribing_from_everything(run, size) {
        run.send(size, |n| subscribe("c", format!("t/{n}"), |_| ()));
        run.send(1, |_| Request::Unsubscribe { client: name("c"), topics: None });
        run.rest();
        assert_eq!(run.metric(|it| &it.subscriptions), 1);
    }

    fn seeking_on_a_wide_pattern(run, size) {
        run.make_topics(size);
        run.send(1, |_| subscribe("c", "t/>", |it| it.start = Some(Start::Latest)));
        run.ask(Request::Seek { client: name("c"), topics: topics("t/>"), start: Start::Earliest });
        run.take("c", 100, drop);
    }

    fn seeking_past_many_events_in_flight(run, size) {
        run.fill(size, no_attributes);
        run.send(1, |_| subscribe("c", "t", all_at_once));
        run.take("c", size, drop);
        run.ask(Request::Seek { client: name("c"), topics: topics("t"), start: Start::Latest });
    }

    fn deleting_a_topic_with_many_subscribers(run, size) {
        run.send(size, |n| subscribe(n, "t", |_| ()));
        run.ask(Request::DeleteTopic(name("t")));
        run.rest();
        assert_eq!(run.metric(|it| &it.subscriptions), 1);
    }

    fn listing_many_subscriptions(run, size) {
        run.send(size, |n| subscribe(n, "t", |_| ()));
        for topics in [None, Some(topics("t")), Some(topics("none/>"))] {
            let (of, from) = (ListKind::Subscriptions, PageToken::default());
            run.ask(Request::List(Listing { of, topics, from, max: 1000 }.into()));
        }
    }

    fn hanging_up_with_many_subscriptions(run, size) {
        run.send(size, |n| subscribe("c", format!("t/{n}"), |_| ()));
        run.make_topics(size);
        let stream = run.stream("c");
        assert_eq!(run.clients.events, size);
        run.turn(|shard| shard.hang_up(stream));
    }

    fn hanging_up_with_many_events_in_flight(run, size) {
        run.fill(size, no_attributes);
        run.send(1, |_| subscribe("c", "t", all_at_once));
        let stream = run.stream("c");
        assert_eq!(run.clients.events, size);
        run.turn(|shard| shard.hang_up(stream));
    }

    fn many_streams_on_one_topic(run, size) {
        let (caller, count) = (heavy(), size / 2);
        run.send(count, |n| subscribe(n, "t", |_| ()));
        run.call(count, |shard, n| _ = shard.open_stream(connection(n), (), &caller, name(n)));
        run.fill(1, no_attributes);
        run.rest();
        assert_eq!(run.clients.events, count);
    }

    fn a_large_poll_and_its_ack(run, size) {
        // A poll has a limit, which both sizes reach.
        let size = 10_000 + size / 4;
        run.fill(size, no_attributes);
        run.send(1, |_| subscribe("c", "t", all_at_once));
        while run.metric(|it| &it.acked) < size {
            let ids = Vec::from_iter(run.poll("c", 10_000).iter().map(|delivery| delivery.id));
            if ids.is_empty() {
                break;
            }
            run.send(1, |_| Request::Ack(ids.clone()));
        }
        assert!(run.metric(|it| &it.acked) >= size);
    }

    fn a_late_ack_of_the_first_of_many(run, size) {
        run.fill(size, no_attributes);
        run.send(1, |_| subscribe("c", "t", all_at_once));
        let mut ids = Vec::new();
        run.take("c", size, |delivery| ids.push(delivery.id));
        run.send(size, |n| Request::Ack(vec![ids[size - 1 - n]]));
    }

    fn acks_that_leave_many_holes(run, size) {
        run.fill(size, no_attributes);
        run.send(1, |_| subscribe("c", "t", all_at_once));
        let mut ids = Vec::new();
        run.take("c", size, |delivery| ids.push(delivery.id));
        run.send(size / 2, |n| Request::Ack(vec![ids[2 * n]]));
        run.rest();
        run.restart();
        run.take("c", size / 2, |delivery| assert_eq!(delivery.offset().0 % 2, 0));
    }

    fn many_events_behind_one_key(run, size) {
        run.fill(size, |_| r#","partitionkey":"k""#.into());
        run.send(1, |_| {
            subscribe("c", "t", |it| {
                all_at_once(it);
                it.options.ordered = true;
            })
        });
        run.take("c", 1, drop);
    }

    fn a_filter_that_passes_over_many_events(run, size) {
        run.fill(size, |n| format!(r#","quantity":{n}"#));
        run.send(1, |_| {
            subscribe("c", "t", |it| {
                all_at_once(it);
                it.filter = filter(format!("quantity + 1 = {size}"));
            })
        });
        while run.poll("c", 1).is_empty() {}
    }

    fn many_events_that_expire_together(run, size) {
        run.send(1, |_| subscribe("c", "t", all_at_once));
        run.fill(size, |_| r#","emttl":1000"#.into());
        run.pass(1500);
        while run.metric(|it| &it.expired) < size {
            assert!(run.poll("c", 100).is_empty());
        }
    }

    fn a_backlog_that_drops_its_oldest(run, size) {
        let with_cap = |bytes| {
            subscribe("c", "t", |it| (it.options.drop_oldest, it.options.backlog_bytes_max) = (true, Some(bytes)))
        };
        run.send(1, |_| with_cap(1 << 28));
        run.fill(size, no_attributes);
        run.send(1, |_| with_cap(1000));
        run.fill(1, no_attributes);
        run.rest();
        assert!(run.metric(|it| &it.dropped_oldest) > size / 2);
    }

    fn many_delays_that_end_together(run, size) {
        run.fill(size / 4, no_attributes);
        run.send(1, |_| subscribe("c", "t", all_at_once));
        let (mut ids, update) = (Vec::new(), DeliveryUpdate::Retry { delay_ms: 500 });
        run.take("c", size / 4, |delivery| ids.push(delivery.id));
        run.send(ids.len(), |n| Request::UpdateDelivery { id: ids[n], attempt: None, update });
        run.pause(600);
        run.take("c", 100, drop);
    }

    fn many_polls_that_time_out_together(run, size) {
        let (caller, count) = (heavy(), size / 2);
        run.send(count, |n| subscribe(n, "t", |_| ()));
        run.call(count, |shard, n| _ = shard.poll(UNAWAITED, connection(n), &caller, name(n), 1, 500));
        run.pause(600);
        assert_eq!(run.clients.unawaited_answers, count);
    }

    fn many_requests_that_time_out_together(run, size) {
        let caller = heavy();
        assert!(run.try_charge(size * Request::waiting_bytes(&event(0, ""))));
        run.call(size, |shard, n| {
            let request = Request::RequestReply { topic: name("t"), event: event(n, ""), timeout_ms: 500 };
            shard.request(UNAWAITED, &caller, request);
        });
        run.pause(600);
        assert_eq!(run.metric(|it| &it.requests_timed_out), size);
    }

    fn many_dead_letters_at_once_and_their_replay(run, size) {
        run.fill(size / 2, no_attributes);
        hold_last_attempts(run, size / 2);
        run.pass(4000);
        assert_eq!(run.metric(|it| &it.dead_lettered), size / 2);
        run.ask(Request::BrowseDeadLetters { topic: name("t"), after: Offset(0), max: 100_000 });
        let answer = run.ask(Request::ReplayDeadLetters { topic: name("t"), max: 100_000 });
        assert!(matches!(answer, Answer::Replayed { replayed: 1.., .. }), "{answer:?}");
    }

    fn leaving_with_many_last_attempts(run, size) {
        run.fill(size / 2, no_attributes);
        hold_last_attempts(run, size / 2);
        run.send(1, |_| unsubscribe("c", "t"));
    }
}
