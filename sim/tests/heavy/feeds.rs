//! Clients that are heavy through their feeds.

use millrace_core::{FeedRequest, InitialState, Pattern, Request};

use crate::client::connection;
use crate::requests::*;
use crate::run::Run;
use crate::topics::ample;

fn open(run: &mut Run, count: usize, request: impl Fn(usize) -> FeedRequest) {
    assert_eq!(run.open_feeds(count, request).len(), count, "feeds are refused");
}

/// Lets the first `count` connections take output again.
fn resume(run: &mut Run, count: usize) {
    run.clients.is_stalled = false;
    run.call(count, |shard, n| shard.on_writable(connection(n)));
    run.rest();
}

scenarios! {
    fn many_feeds_on_one_topic(run, size) {
        let feeds = run.open_feeds(size, |_| feed("t", |_| ()));
        run.fill(3, no_attributes);
        run.rest();
        assert_eq!(run.clients.events, 3 * size);
        run.call(size, |shard, n| shard.close_feed(feeds[n]));
    }

    fn many_feeds_on_a_topic_each(run, size) {
        open(run, size, |n| feed(format!("t/{n}"), |_| ()));
        run.make_topics(size);
        run.rest();
        assert_eq!(run.clients.events, size);
    }

    fn many_feeds_on_a_subject_each(run, size) {
        let pattern = |n: usize| Pattern::parse("subject", &n.to_string()).ok();
        open(run, size, |n| feed("t", |it| it.selection.subject = pattern(n)));
        run.fill(size, subject);
        run.rest();
        assert_eq!(run.clients.events, size);
    }

    fn many_feeds_on_a_pattern(run, size) {
        open(run, size, |_| feed("t/>", |_| ()));
        run.make_topics(2);
        run.rest();
        assert_eq!(run.clients.events, 2 * size);
    }

    fn many_feeds_with_costly_filters(run, size) {
        let like = |n| filter(format!("subject LIKE '%a_b{n}%'"));
        open(run, size / 16, |n| feed("t", |it| it.selection.filter = like(n)));
        run.fill(4, |_| subject("a".repeat(500)));
    }

    fn many_feeds_that_fall_behind(run, size) {
        open(run, size / 2, |_| feed("t", |_| ()));
        run.clients.is_stalled = true;
        run.fill(3, no_attributes);
        run.rest();
        resume(run, size / 2);
        assert_eq!(run.clients.events, 3 * (size / 2));
    }

    fn many_feeds_that_resync(run, size) {
        run.fill(1, no_attributes);
        open(run, size / 2, |_| feed("t", |_| ()));
        run.ask(Request::DeleteTopic(name("t")));
        run.rest();
        assert_eq!(run.metric(|it| &it.feed_resyncs), size / 2);
    }

    fn many_heartbeats_at_once(run, size) {
        open(run, size, |_| feed("t", |it| it.heartbeat_ms = 900));
        let notices = run.clients.notices;
        run.pause(950);
        assert!(run.clients.notices >= notices + size);
    }

    fn a_snapshot_and_history_of_many_subjects(run, size, subjects_memory_bytes = ample(size), cache_bytes = ample(size)) {
        run.fill(2 * size, |n| subject(n % size));
        open(run, 1, |_| feed("t", |it| it.initial = InitialState { snapshot: true, history: 2 }));
        assert!(run.clients.events >= 2 * size);
    }

    fn a_snapshot_that_selects_nothing(run, size, subjects_memory_bytes = ample(size)) {
        run.fill(size, subject);
        open(run, 4, |n| {
            feed("t", |it| {
                it.initial = InitialState::SNAPSHOT;
                it.selection.filter = filter(format!("subject LIKE '%none{n}%'"));
            })
        });
    }

    fn a_snapshot_of_many_topics(run, size, subjects_memory_bytes = 2 * ample(size)) {
        run.send(size, |n| publish(format!("t/{n}"), n, &subject("s")));
        open(run, 1, |_| feed("t/>", |it| it.initial = InitialState::SNAPSHOT));
        assert_eq!(run.clients.events, size);
    }

    fn a_feed_that_is_far_behind(run, size) {
        open(run, 2, |n| feed(["t", "*"][n], |it| it.selection.filter = filter("subject LIKE '%0'")));
        run.clients.is_stalled = true;
        run.fill(size, subject);
        resume(run, 2);
        assert_eq!(run.clients.events, 2 * (size / 10));
    }

    fn a_feed_with_an_interval_on_many_subjects(run, size, subjects_memory_bytes = ample(size)) {
        open(run, 1, |_| feed("t", |it| it.interval_ms = 500));
        run.fill(2 * size, |n| subject(n % size));
        run.pass(1200);
        assert!(run.clients.events >= size);
    }
}
