//! JSON merge patches (RFC 7386), on text.
//!
//! No number or string is ever converted, so each keeps the digits and escapes that it was sent with.
//! The input is JSON without white space between its tokens, as the broker stores and sends it. Any
//! other input gives `None` or a meaningless result, and never a panic. All work is linear in the input.

#[cfg(test)]
mod tests;
mod tokens;
mod tree;

use self::tokens::{Tokens, name_of};
use self::tree::{Reading, Tree};
use crate::{Data, Encoding, Value};

/// The object without members.
pub const EMPTY: &[u8] = b"{}";

/// The extension that says that an event's data is a whole state, and no patch.
pub const REPLACE: &str = "emreplace";

/// The text of some data, if it is a JSON object.
#[inline]
pub fn as_object(data: Data<'_>) -> Option<&[u8]> {
    (data.encoding == Encoding::Json && data.bytes.starts_with(b"{")).then_some(data.bytes)
}

/// What an event does to the state of its subject, where events are patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Its data is merged into the state.
    Patch,
    /// Its data is the new state.
    Replace,
    /// The subject has no state any more.
    Delete,
    /// The state stays as it is.
    Nothing,
}

impl Change {
    /// Reads the extensions of an event.
    #[inline]
    pub fn of<'a>(attribute: impl Fn(&str) -> Option<Value<'a>>) -> Self {
        let flag = |name| attribute(name).and_then(Value::to_bool);
        match () {
            () if flag("emlate") == Some(true) => Self::Nothing,
            () if flag("emdelete") == Some(true) => Self::Delete,
            () if flag("emretain") == Some(false) => Self::Nothing,
            () if flag(REPLACE) == Some(true) => Self::Replace,
            () => Self::Patch,
        }
    }
}

/// Appends the object `state`, after `patches` have been applied to it. Those are any number of objects,
/// with nothing between them.
pub fn merge(state: &[u8], patches: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut tree = Tree::of(state)?;
    let mut patches = Tokens::new(patches);
    while !patches.is_empty() {
        tree.read(Tree::ROOT, &mut patches, Reading::Patch, 0)?;
    }
    tree.write(Tree::ROOT, out);
    Some(())
}

/// Appends the smallest patch that turns the object `old` into the object `new`. There is none if a
/// member becomes `null`, since that removes it. A part of a patch may then have been appended.
pub fn diff(old: &[u8], new: &[u8], out: &mut Vec<u8>) -> Option<()> {
    Tree::of(new)?.write_patch(Tree::ROOT, Some((&Tree::of(old)?, Tree::ROOT)), out)
}

/// Appends an object with those members of `object` whose names are wanted.
pub fn select(object: &[u8], is_wanted: impl Fn(&[u8]) -> bool, out: &mut Vec<u8>) -> Option<()> {
    let mut tokens = Tokens::new(object);
    tokens.begin_object()?;
    out.push(b'{');
    while let Some(key) = tokens.next_key()? {
        let value = tokens.value()?;
        if is_wanted(&name_of(key)) {
            begin_member(key, out);
            out.extend_from_slice(value);
        }
    }
    out.push(b'}');
    Some(())
}

/// Appends a member's key to an object that has been begun.
#[inline]
fn begin_member(key: &[u8], out: &mut Vec<u8>) {
    if out.last() != Some(&b'{') {
        out.push(b',');
    }
    out.extend_from_slice(key);
    out.push(b':');
}
