//! The state of each subject of a feed with `delta`, so that the program gets whole states.

use foldhash::HashMap;
use millrace_protocol::native::{AttributeListBuf, Decoded};
use millrace_protocol::patch::{self, Change, REPLACE};
use millrace_protocol::{Data, Encoding, Value};

use crate::{Error, Message};

/// The states by topic and subject.
#[derive(Default)]
pub(super) struct States(HashMap<Box<str>, HashMap<Box<str>, Vec<u8>>>);

/// The parts of the last event that was made whole.
#[derive(Default)]
pub(super) struct Parts {
    attributes: AttributeListBuf,
    data: Vec<u8>,
}

impl States {
    /// Applies an event to its subject's state. If it is a patch, it becomes that state, with `emreplace`.
    pub(super) fn apply<'a>(
        &mut self,
        event: &mut Decoded<'a>,
        parts: &'a mut Parts,
    ) -> Result<(), Error> {
        let (topic, message) = (event.topic, Message::from(&*event));
        let (subject, change) =
            (message.subject().unwrap_or_default(), Change::of(|name| message.attribute(name)));
        let states = entry(&mut self.0, topic);
        match (change, patch::as_object(event.data)) {
            (Change::Nothing, _) => {}
            (Change::Delete, _) | (_, None) => _ = states.remove(subject),
            (Change::Replace, Some(object)) => object.clone_into(entry(states, subject)),
            (Change::Patch, Some(patch)) => {
                let (state, Parts { attributes, data }) = (entry(states, subject), parts);
                data.clear();
                patch::merge(if state.is_empty() { patch::EMPTY } else { state }, patch, data)
                    .ok_or_else(|| Error::unreadable("a delta that is not JSON"))?;
                state.clone_from(data);
                attributes.clear();
                attributes.append(event.own);
                if message.attribute(REPLACE).is_none() {
                    attributes.push(REPLACE, Value::Boolean(true));
                }
                (event.own, event.data) =
                    (attributes.as_list(), Data { encoding: Encoding::Json, bytes: data });
            }
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, subjects: &[String]) {
        for states in self.0.values_mut() {
            subjects.iter().for_each(|subject| _ = states.remove(&**subject));
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}

/// As `HashMap::entry`, but it allocates only for a new key.
fn entry<'a, V: Default>(map: &'a mut HashMap<Box<str>, V>, key: &str) -> &'a mut V {
    if !map.contains_key(key) {
        map.insert(key.into(), V::default());
    }
    map.get_mut(key).expect("it has just been inserted")
}
