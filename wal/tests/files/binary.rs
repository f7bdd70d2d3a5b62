//! Binary events, whose topic and common attributes are in frames that they share.

use millrace_event::{AttributeSet, Data, EventBuf, Events, Parser, Value};
use millrace_wal::{Event, Mark, Offset, RetainSet, StoredEvent, repair, stored_bytes_max};

use crate::fixture::{Location, OpenLog, TOPIC, TestDir, query};

/// Events take turns in three types, each of which is another set of attributes.
fn event(offset: u64, data: &[u8]) -> Events {
    let (kind, id) = (["quote", "trade", "halt"][offset as usize % 3], offset.to_string());
    let shared = [("specversion", "1.0"), ("source", "/desk"), ("type", kind)];
    let set = AttributeSet::new(shared.into_iter().map(|(name, it)| (name, Value::Text(it))));
    let (set, mut events) = (set.unwrap().into(), Events::with_capacity(0));
    let own = [("id", Value::Text(&id))].into_iter();
    events.push_binary(&mut Parser::default(), &set, own, Data::bytes(data), usize::MAX).unwrap();
    events
}

fn data(offset: u64) -> Vec<u8> {
    [0xff, 0, offset as u8, 0x80].repeat(10)
}

fn append(run: &mut OpenLog, offset: u64, data: &[u8]) -> StoredEvent {
    let events = event(offset, data);
    while run.log.reserve(stored_bytes_max(TOPIC.len(), events.at(0))).is_err() {
        run.log.run_jobs();
    }
    let (offset, content) = (Offset(offset), events.at(0));
    let event = Event {
        offset,
        time_ms: 0,
        bytes_before: 0,
        topic: TOPIC,
        content,
        dead_letter: None,
        flags: Default::default(),
    };
    run.log.append_event(&event, false)
}

/// Reads up to the end or to some damage, and checks each event.
fn read_from(run: &mut OpenLog, mut from: u64) -> Vec<(u64, Mark)> {
    let mut found = Vec::new();
    while let Some(events) = run.read(query(TOPIC, from)).ok().filter(|it| !it.is_empty()) {
        for stored in events {
            let offset = stored.offset().0;
            assert_eq!(stored.view().binary, Some(Data::bytes(&data(offset))));
            assert_eq!(stored.view().json(), event(offset, &data(offset)).at(0).json());
            found.push((offset, stored.mark()));
            from = offset + 1;
        }
    }
    found
}

fn filled() -> (TestDir, Vec<(u64, Mark)>) {
    let dir = TestDir::new();
    let mut run = dir.open().unwrap();
    let all = Vec::from_iter((1..=200).map(|it| (it, append(&mut run, it, &data(it)).mark())));
    assert_eq!(read_from(&mut run, 1), all);
    run.checkpoint();
    run.close();
    (dir, all)
}

#[test]
fn attributes_that_repeat_are_stored_once_in_each_segment() {
    let (dir, all) = filled();
    let contents = dir.contents().into_values().flatten().collect::<Vec<_>>();
    let copies = contents.windows(5).filter(|it| it == b"/desk").count();
    assert!((3..=3 * dir.files("seg").len()).contains(&copies), "{copies}");
    assert_eq!(read_from(&mut dir.open().unwrap(), 1), all);
}

#[test]
fn compaction_takes_along_what_the_kept_events_share_and_keeps_their_marks() {
    let (dir, all) = filled();
    let (mut run, mut retained) = (dir.open().unwrap(), RetainSet::default());
    let needed = [5, 8, 9, 70, 71, 120];
    needed.iter().for_each(|it| retained.add_range(&TOPIC.into(), Offset(*it)..=Offset(*it)));
    run.compact(retained, 1_000_000);
    run.close();
    assert_eq!(dir.verify().corruption, [""; 0]);
    let kept = read_from(&mut dir.open().unwrap(), 1);
    assert_eq!(kept[..needed.len()], needed.map(|offset| all[offset as usize - 1]));
}

#[test]
fn damage_to_a_shared_frame_is_reported_and_costs_only_the_events_that_point_to_it() {
    let (dir, _) = filled();
    let first = dir.locate(1);
    Location { at: first.at - 16, ..first }.flip(0);
    assert!(dir.open().unwrap().read(query(TOPIC, 4)).is_err());
    assert!(!dir.verify().corruption.is_empty());

    repair::salvage(dir.path(), 9).unwrap();
    let left = Vec::from_iter(read_from(&mut dir.open().unwrap(), 1).into_iter().map(|it| it.0));
    let lost = Vec::from_iter((1..=200).filter(|offset| !left.contains(offset)));
    assert!(
        lost.len() < 15 && lost[..2] == [1, 4] && lost.iter().all(|it| it % 3 == 1),
        "{lost:?}"
    );
}

#[test]
fn data_that_could_pass_for_a_frame_is_stored_in_json_form() {
    let dir = TestDir::new();
    let mut run = dir.open().unwrap();
    let last = (1..=3).map(|offset| append(&mut run, offset, &data(offset))).last().unwrap();
    // The data starts after the event's own header, and has a position after eight bytes.
    let at_its_place = [[1; 8], (last.mark().position.0 + 32).to_le_bytes(), [2; 8]].concat();
    let at = last.mark_before().position.0 as u32 as usize;
    let copy_of_a_frame = &std::fs::read(dir.file("0000000001.seg")).unwrap()[at..][..32];
    for (offset, data) in [(4, &*at_its_place), (5, copy_of_a_frame)] {
        let stored = append(&mut run, offset, data);
        assert_eq!(stored.view().binary, None);
        assert_eq!(stored.view().json(), EventBuf::from(event(offset, data).at(0)).json());
    }
    assert!(append(&mut run, 6, &at_its_place).view().binary.is_some());
}
