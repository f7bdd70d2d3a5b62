//! The names of a log's files.

pub(crate) const HEAD: &str = "head";
pub(crate) const TAIL: &str = "tail";
pub(crate) const CREATED: &str = "created";

/// Identifies a file of frames: a segment as it was written, or what compaction kept of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FileId {
    /// The newest segment whose frames the file holds.
    pub(crate) segment: u32,
    /// How often those frames were rewritten.
    pub(crate) rewrite: u32,
}

impl FileId {
    /// The id of a segment as it was written.
    pub(crate) fn original(segment: u32) -> Self {
        Self { segment, rewrite: 0 }
    }

    pub(crate) fn name(self) -> String {
        self.with_extension("seg")
    }

    pub(crate) fn index_name(self) -> String {
        self.with_extension("idx")
    }

    /// Parses the `names` that end in `extension`, and returns their ids, oldest first.
    pub(crate) fn parse_all(names: &[String], extension: &str) -> Vec<Self> {
        let parse = |name: &String| {
            let stem = name.strip_suffix(extension)?.strip_suffix('.')?;
            let (segment, rewrite) = stem.split_once('-').unwrap_or((stem, "0"));
            let id = Self { segment: segment.parse().ok()?, rewrite: rewrite.parse().ok()? };
            (id.segment > 0 && id.with_extension(extension) == *name).then_some(id)
        };
        let mut ids: Vec<_> = names.iter().filter_map(parse).collect();
        ids.sort_unstable();
        ids
    }

    fn with_extension(self, extension: &str) -> String {
        match self.rewrite {
            0 => format!("{:010}.{extension}", self.segment),
            rewrite => format!("{:010}-{rewrite}.{extension}", self.segment),
        }
    }
}
