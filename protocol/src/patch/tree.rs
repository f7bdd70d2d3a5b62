//! A JSON object whose members, at any depth, can be found and changed in constant time. It refers to
//! the texts that it was read from.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::begin_member;
use super::tokens::{Tokens, name_of};

/// The broker takes no deeper JSON. The limit keeps other input from using up the stack.
const DEPTH_MAX: usize = 1024;

/// About the shortest that members usually are, by which the tables are sized.
const MEMBER_BYTES: usize = 12;

const NULL: &[u8] = b"null";
const NONE: u32 = u32::MAX;

/// An index into [`Tree::objects`].
type ObjectId = u32;

pub(super) struct Tree<'a> {
    members: Vec<Member<'a>>,
    /// The first and the last member of each object.
    objects: Vec<[u32; 2]>,
    /// The members, by their objects and names.
    index: HashTable<u32>,
    hasher: RandomState,
}

struct Member<'a> {
    key: &'a [u8],
    value: Node<'a>,
    hash: u64,
    object: ObjectId,
    next: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Node<'a> {
    /// Any value but an object.
    Text(&'a [u8]),
    Object(ObjectId),
    Removed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    /// Each member is taken as it is.
    Document,
    /// `null` removes a member, and objects are merged.
    Patch,
}

impl Member<'_> {
    #[inline]
    fn is(&self, object: ObjectId, key: &[u8]) -> bool {
        self.object == object && (self.key == key || name_of(self.key) == name_of(key))
    }
}

impl<'a> Tree<'a> {
    pub(super) const ROOT: ObjectId = 0;

    pub(super) fn of(object: &'a [u8]) -> Option<Self> {
        let capacity = (8 + object.len() / MEMBER_BYTES).min(4096);
        let mut tree = Self {
            members: Vec::with_capacity(capacity),
            objects: vec![[NONE; 2]],
            index: HashTable::with_capacity(capacity),
            hasher: RandomState::default(),
        };
        tree.read(Self::ROOT, &mut Tokens::new(object), Reading::Document, 0)?;
        Some(tree)
    }

    /// Reads the next object of `tokens` into one of the tree.
    pub(super) fn read(
        &mut self,
        object: ObjectId,
        tokens: &mut Tokens<'a>,
        reading: Reading,
        depth: usize,
    ) -> Option<()> {
        tokens.begin_object().filter(|()| depth < DEPTH_MAX)?;
        while let Some(key) = tokens.next_key()? {
            let member = self.find_or_add(object, key);
            let value = match self.members[member].value {
                _ if !tokens.is_at_object() => match tokens.value()? {
                    NULL if reading == Reading::Patch => Node::Removed,
                    text => Node::Text(text),
                },
                known @ Node::Object(_) if reading == Reading::Patch => known,
                _ => {
                    self.objects.push([NONE; 2]);
                    Node::Object(self.objects.len() as ObjectId - 1)
                }
            };
            self.members[member].value = value;
            if let Node::Object(inner) = value {
                self.read(inner, tokens, reading, depth + 1)?;
            }
        }
        Some(())
    }

    #[inline]
    fn hash(&self, object: ObjectId, key: &[u8]) -> u64 {
        self.hasher.hash_one((object, name_of(key)))
    }

    /// A member that was removed is added anew at the end, so that the order does not depend on how many
    /// patches are read at a time.
    #[inline]
    fn find_or_add(&mut self, object: ObjectId, key: &'a [u8]) -> usize {
        let hash = self.hash(object, key);
        let (members, new) = (&self.members, self.members.len() as u32);
        let is_match = |id: &u32| members[*id as usize].is(object, key);
        match self.index.entry(hash, is_match, |id| members[*id as usize].hash) {
            Entry::Occupied(known) if members[*known.get() as usize].value != Node::Removed => {
                return *known.get() as usize;
            }
            entry => _ = entry.insert(new),
        }
        self.members.push(Member { key, value: Node::Removed, hash, object, next: NONE });
        let [first, last] = &mut self.objects[object as usize];
        match std::mem::replace(last, new) {
            NONE => *first = new,
            previous => self.members[previous as usize].next = new,
        }
        new as usize
    }

    fn get(&self, object: ObjectId, key: &[u8]) -> Option<Node<'a>> {
        let is_match = |id: &u32| self.members[*id as usize].is(object, key);
        Some(self.members[*self.index.find(self.hash(object, key), is_match)? as usize].value)
    }

    fn members_of(&self, object: ObjectId) -> impl Iterator<Item = &Member<'a>> {
        let first = self.members.get(self.objects[object as usize][0] as usize);
        std::iter::successors(first, |member| self.members.get(member.next as usize))
    }

    pub(super) fn write(&self, object: ObjectId, out: &mut Vec<u8>) {
        out.push(b'{');
        for Member { key, value, .. } in self.members_of(object) {
            match *value {
                Node::Text(text) => {
                    begin_member(key, out);
                    out.extend_from_slice(text);
                }
                Node::Object(inner) => {
                    begin_member(key, out);
                    self.write(inner, out);
                }
                Node::Removed => {}
            }
        }
        out.push(b'}');
    }

    /// Appends the patch that makes an object of this tree from one of `old`, or from nothing. Neither
    /// tree may have been patched.
    pub(super) fn write_patch(
        &self,
        object: ObjectId,
        old: Option<(&Tree<'_>, ObjectId)>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        out.push(b'{');
        for Member { key, value, .. } in self.members_of(object) {
            let before = old.and_then(|(tree, object)| Some((tree, tree.get(object, key)?)));
            match (*value, before) {
                (Node::Text(text), Some((_, Node::Text(old_text)))) if text == old_text => {}
                (Node::Text(NULL) | Node::Removed, _) => return None,
                (Node::Text(text), _) => {
                    begin_member(key, out);
                    out.extend_from_slice(text);
                }
                (Node::Object(inner), before) => {
                    let old_inner = match before {
                        Some((tree, Node::Object(old_inner))) => Some((tree, old_inner)),
                        _ => None,
                    };
                    let member_start = out.len();
                    begin_member(key, out);
                    let value_start = out.len();
                    self.write_patch(inner, old_inner, out)?;
                    if old_inner.is_some() && out[value_start..] == *super::EMPTY {
                        out.truncate(member_start);
                    }
                }
            }
        }
        for Member { key, .. } in old.iter().flat_map(|(tree, object)| tree.members_of(*object)) {
            if self.get(object, key).is_none() {
                begin_member(key, out);
                out.extend_from_slice(NULL);
            }
        }
        out.push(b'}');
        Some(())
    }
}
