//! Attributes that many binary events have in common, and that are validated once for all of them.

use crate::buffers::{Boundary, Buffers};
use crate::validate::{Known, Names, check_attribute};
use crate::{Attributes, Data, Parser, Value, is_json, render};

/// Valid attributes, though perhaps not all that an event needs.
#[derive(Debug)]
pub struct AttributeSet {
    buffers: Buffers,
    names: Names,
    has_json_type: bool,
    /// What they add to an event's JSON.
    json_len: usize,
}

impl AttributeSet {
    pub(crate) fn empty() -> Self {
        let (buffers, names) = Default::default();
        Self { buffers, names, has_json_type: true, json_len: 0 }
    }

    /// Returns `None` unless each attribute is valid as it is, and has a name of its own.
    pub fn new<'a>(attributes: impl Iterator<Item = (&'a str, Value<'a>)>) -> Option<Self> {
        let mut set = Self::empty();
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

    /// Writes a binary event that has these attributes and its `own`, if it is valid as it is. Returns the
    /// length of its JSON. Otherwise, a part of it may have been written.
    #[inline]
    pub(crate) fn write_event<'a>(
        &self,
        out: &mut Buffers,
        parser: &mut Parser,
        own: impl Iterator<Item = (&'a str, Value<'a>)>,
        data: Data<'_>,
    ) -> Option<usize> {
        let (start, mut names, mut has_json_type) = (out.end(), self.names, self.has_json_type);
        let mut json_len = render::BRACES_BYTES + self.json_len;
        for (name, value) in own {
            let is_repeated = || self.attributes().get(name).is_some() || out.has_name(start, name);
            let known = names.add(name, is_repeated)?;
            check_attribute(known, name, Some(value)).ok()?;
            if known == Known::DataContentType {
                has_json_type = is_json(&value.to_text());
            }
            out.push_attribute(start, name, value);
            json_len += render::attribute_len(name, value);
        }
        names.missing().is_none().then_some(())?;
        Some(json_len + out.push_data(data, has_json_type, parser).ok()?)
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
