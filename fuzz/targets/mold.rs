//! Whatever packets reach a line's receiver, it passes on each sequence number of a session at most once,
//! in order, and skips none without saying so.

#![no_main]

use std::time::{Duration, Instant};

use libfuzzer_sys::fuzz_target;
use millrace_client::{Sequenced, Sequencer};

fuzz_target!(|input: &[u8]| {
    let (mut now, mut rest, mut next) = (Instant::now(), input, None);
    let mut sequencer = Sequencer::new("t", Duration::from_secs(1), now);
    let mut check = |sequenced: Sequenced<'_>| {
        let covered = match sequenced {
            Sequenced::Message(sequence, _) => sequence..sequence + 1,
            Sequenced::Lost(sequences) => sequences,
            Sequenced::Session(_) => return next = None,
            Sequenced::Live | Sequenced::Stale => return,
        };
        assert!(!covered.is_empty() && next.is_none_or(|next| next == covered.start));
        next = Some(covered.end);
    };
    // Each packet follows a pause and its length, of one byte each.
    while let [pause, length, after @ ..] = rest
        && let Some((packet, after)) = after.split_at_checked(usize::from(*length))
    {
        (now, rest) = (now + Duration::from_millis(20 * u64::from(*pause)), after);
        _ = sequencer.on_packet(packet, now, &mut check);
        sequencer.poll(now, &mut check);
        while sequencer.poll_request(now).is_some() {}
    }
});
