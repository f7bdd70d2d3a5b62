//! Clients that are heavy through what they publish.

use millrace_core::lite::{Entry, Lite};
use millrace_core::{Caller, ListKind, Listing, PageToken, Parser, Request};

use crate::requests::*;

/// The budget of a cache that has room for `size` subjects or events.
pub(crate) fn ample(size: usize) -> u64 {
    400 * size as u64
}

scenarios! {
    fn many_topics_and_their_listing(run, size) {
        run.make_topics(size);
        for (of, topics) in [
            (ListKind::Topics, None),
            (ListKind::Topics, Some(topics("none/>"))),
            (ListKind::RateLimits, None),
        ] {
            run.ask(Request::List(Listing { of, topics, from: PageToken::default(), max: 1000 }.into()));
        }
    }

    fn topics_that_were_only_subscribed_to(run, size, topics_max = size) {
        run.offer(size, |n| subscribe("c", format!("t/{n}"), |_| ()));
        run.send(size, |n| unsubscribe("c", format!("t/{n}")));
        run.rest();
        run.send(size / 2, |n| publish(format!("new/{n}"), n, ""));
    }

    fn deleted_topics(run, size, topics_max = size) {
        run.offer(size, |n| publish(format!("t/{n}"), n, ""));
        run.send_as(&Caller::default(), size, |n| Request::DeleteTopic(name(format!("t/{n}"))));
        run.rest();
        run.send(size / 2, |n| publish(format!("new/{n}"), n, ""));
    }

    fn many_lite_topics(run, size) {
        run.send(size, |n| {
            let lite = Lite::new(name("t"), &n.to_string()).expect("the name is valid");
            let entry = Entry::of_event(&mut Parser::default(), lite.name(), event(n, ""), 1 << 20);
            Request::PublishLite((lite, entry.expect("it is small")).into())
        });
    }

    fn a_large_batch(run, size) {
        // A batch lies in its log in one piece, so that log's other clients do wait for all of it.
        run.disconnect_bystander();
        run.send(1, |_| publish_batch("t", 0..size, no_attributes));
    }

    fn more_subjects_than_fit(run, size, snapshot_bytes = 16 << 10) {
        run.fill(size, subject);
        run.rest();
        assert!(run.metric(|it| &it.snapshots_evicted) > size / 4);
    }

    fn many_subjects_that_retention_keeps(run, size, subjects_memory_bytes = ample(size), cache_bytes = ample(size)) {
        run.fill(2 * size, |n| subject(n % size));
        assert!(run.metric(|it| &it.subjects) >= size);
    }

    fn many_subjects_that_expire_together(run, size, subjects_memory_bytes = ample(size), snapshot_expiry_ms = Some(900)) {
        run.fill(size, subject);
        run.pause(950);
        run.rest();
        assert!(run.metric(|it| &it.snapshots_expired) >= size);
    }

    fn deleting_a_topic_with_many_subjects(run, size, subjects_memory_bytes = ample(size)) {
        run.fill(size, subject);
        run.ask(Request::DeleteTopic(name("t")));
        run.pass(2000);
        assert!(run.metric(|it| &it.subjects) <= 1, "only the bystander's is left");
    }

    fn many_ids_to_remember(run, size, dedup_window_ms = Some(900), dedup_bytes = ample(size) / 2) {
        (0..2).for_each(|_| run.fill(size, no_attributes));
        assert_eq!(run.metric(|it| &it.duplicates), size);
        run.pause(950);
    }

    fn more_ids_than_fit(run, size, dedup_window_ms = Some(60_000), dedup_bytes = 8 << 10) {
        run.fill(size, no_attributes);
        assert!(run.metric(|it| &it.dedup_evicted) > size / 4);
    }
}
