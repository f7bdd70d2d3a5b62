//! Runs the ring under loom, which tries the orders that the memory model allows. It fails if two
//! threads can race for a byte, or if both can end up asleep.

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, fence};

use super::*;

struct Model {
    words: [AtomicU64; 5],
    bytes: [UnsafeCell<u8>; 2],
    /// A fault to plant, which shows that the model would find it.
    fault: Fault,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    NoFence,
    NoRelease,
}

impl Model {
    fn new(fault: Fault) -> Self {
        Self {
            words: [0, 0, 0, 0, 1].map(AtomicU64::new),
            bytes: [0; 2].map(UnsafeCell::new),
            fault,
        }
    }
}

#[expect(unsafe_code, reason = "loom's cells hand out pointers")]
impl Memory for Model {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.words[word as usize].load(order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        let order = if self.fault == Fault::NoRelease { Relaxed } else { order };
        self.words[word as usize].store(value, order);
    }

    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        self.words[word as usize].swap(value, order)
    }

    fn fence(&self, order: Ordering) {
        if self.fault != Fault::NoFence {
            fence(order);
        }
    }

    fn copy_in(&self, at: usize, bytes: &[u8]) {
        for (cell, byte) in self.bytes[at..].iter().zip(bytes) {
            // SAFETY: loom panics before the closure runs, if another thread could be using the cell.
            cell.with_mut(|pointer| unsafe { *pointer = *byte });
        }
    }

    fn copy_out(&self, at: usize, bytes: &mut [u8]) {
        for (cell, byte) in self.bytes[at..].iter().zip(bytes) {
            // SAFETY: As above.
            *byte = cell.with(|pointer| unsafe { *pointer });
        }
    }
}

/// Sends three bytes through a ring of two, so that it wraps around and each side has to sleep.
fn explore(fault: Fault) {
    const SENT: [u8; 3] = [7, 8, 9];
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let shared = std::rc::Rc::new((Model::new(fault), Notify::new(), Notify::new()));
        let for_writer = std::rc::Rc::clone(&shared);
        let writer = loom::thread::spawn(move || {
            let ((memory, has_bytes, has_room), mut writer) = (&*for_writer, Writer::default());
            let mut rest = &SENT[..];
            while !rest.is_empty() {
                let moved = writer.write(memory, &rest[..rest.len().min(2)]).unwrap();
                rest = &rest[moved.bytes..];
                if moved.must_wake {
                    has_bytes.notify();
                } else if moved.bytes == 0 && writer.prepare_to_sleep(memory) {
                    has_room.wait();
                }
            }
        });
        let ((memory, has_bytes, has_room), mut reader) = (&*shared, Reader::default());
        let (mut received, mut len) = ([0; 3], 0);
        while len < SENT.len() {
            let moved = reader.read(memory, &mut received[len..]).unwrap();
            len += moved.bytes;
            if moved.must_wake {
                has_room.notify();
            } else if moved.bytes == 0 && reader.prepare_to_sleep(memory) {
                has_bytes.wait();
            }
        }
        assert_eq!(received, SENT);
        writer.join().unwrap();
    });
}

#[test]
fn every_byte_arrives_and_no_wake_up_is_lost() {
    explore(Fault::None);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_the_fences_a_wake_up_would_be_lost() {
    explore(Fault::NoFence);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_the_releases_a_byte_could_be_read_before_it_is_written() {
    explore(Fault::NoRelease);
}
