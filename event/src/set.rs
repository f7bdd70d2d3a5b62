//! Attributes that many binary events have in common, and that are validated once for all of them.

use crate::buffers::{Boundary, Buffers};
use crate::validate::{Names, check_attribute};
use crate::{Attributes, Value, is_json, render};

/// Valid attributes, though perhaps not all that an event needs.
#[derive(Debug, Default)]
pub struct AttributeSet {
    buffers: Buffers,
    pub(crate) names: Names,
    pub(crate) has_json_type: bool,
    /// What they add to an event's JSON.
    pub(crate) json_len: usize,
}

impl AttributeSet {
    /// Returns `None` unless each attribute is valid as it is, and has a name of its own.
    pub fn new<'a>(attributes: impl Iterator<Item = (&'a str, Value<'a>)>) -> Option<Self> {
        let mut set = Self::default();
        for (name, value) in attributes {
            let known = set.names.add(name, || set.buffers.has_name(Boundary::default(), name))?;
            check_attribute(known, name, Some(value)).ok()?;
            set.buffers.push_attribute(Boundary::default(), name, value);
            set.json_len += render::attribute_len(name, value);
        }
        let content_type = set.attributes().get("datacontenttype");
        set.has_json_type = content_type.is_none_or(|it| is_json(&it.to_text()));
        Some(set)
    }

    /// The attributes.
    #[inline]
    pub fn attributes(&self) -> Attributes<'_> {
        Attributes { text: &self.buffers.text, table: &self.buffers.table }
    }

    /// The memory that the set takes.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.buffers.capacity_bytes()
    }
}
