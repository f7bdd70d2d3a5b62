//! Clients that ask for more memory than there is. The heap must stay under the limit in every turn,
//! also after a restart, and the bystander must not notice.

use crate::requests::*;

/// So little for each thing that it cannot be enough.
fn scarce(size: usize) -> u64 {
    (256 << 10) + 50 * size as u64
}

scenarios! {
    fn subscriptions(run, size, client_memory_bytes = scarce(size)) {
        assert!(run.offer(2 * size, |n| subscribe(n, "t", |_| ())) > 0);
        run.fill(10, no_attributes);
        run.restart();
    }

    fn subscriptions_with_large_filters(run, size, client_memory_bytes = scarce(size)) {
        let values = |n| Vec::from_iter((0..100).map(|value| format!("'{n}.{value}'"))).join(",");
        let large = |n| filter(format!("subject IN ({})", values(n)));
        assert!(run.offer(size / 4, |n| subscribe(n, "t", |it| it.filter = large(n))) > 0);
        run.restart();
    }

    fn topics_with_long_names(run, size, client_memory_bytes = scarce(size)) {
        assert!(run.offer(2 * size, |n| publish(format!("{n:0200}"), n, "")) > 0);
        run.restart();
    }

    fn topics_under_patterns(run, size, client_memory_bytes = 4 * scarce(size)) {
        run.send(20, |n| subscribe(n, "t/>", |_| ()));
        run.offer(size / 4, |n| publish(format!("t/{n}"), n, ""));
        run.restart();
    }

    fn events_in_flight(run, size, client_memory_bytes = scarce(size)) {
        run.fill(size, no_attributes);
        run.send(4, |n| subscribe(n, "t", all_at_once));
        (0..4).for_each(|n| _ = run.stream(&n.to_string()));
        assert!(run.clients.events > 0);
        run.restart();
    }

    fn feeds(run, size, client_memory_bytes = scarce(size)) {
        assert!(run.open_feeds(2 * size, |n| feed(format!("t/{n}"), |_| ())).len() < 2 * size);
    }
}
