//! Applies a client's changes to a watch list. A long list takes several turns.

use millrace_core::{ApiError, Fields, ListChange, Pattern, Step, SubjectList};

/// How many entries one step takes, and the work of that.
const STEP_ENTRIES: usize = 128;
pub(crate) const STEP_WORK: usize = 400 * STEP_ENTRIES;

#[derive(Default)]
pub(crate) struct ListEdit {
    /// The entries to remove and then those to add, with where each ends.
    text: String,
    ends: Vec<usize>,
    remove_count: usize,
    /// The field that has the entries to add.
    add_field: &'static str,
    done: usize,
    /// Whether the list is one that a feed has already, so that it matters what is new.
    is_update: bool,
    change: ListChange,
}

impl ListEdit {
    /// Reads the `subjects` of a new feed, if it has them.
    pub(super) fn of_feed(fields: &Fields<'_>) -> Result<Option<Box<Self>>, ApiError> {
        if !fields.has("subjects") {
            return Ok(None);
        }
        if fields.has("subject") {
            return Err(ApiError::parameter("subject and subjects cannot be given together"));
        }
        let mut edit = Self { add_field: "subjects", ..Self::default() };
        edit.read(fields, "subjects")?;
        Ok(Some(Box::new(edit)))
    }

    /// Reads the `add` and `remove` of an update, if it has either.
    pub(super) fn of_update(fields: &Fields<'_>) -> Result<Option<Box<Self>>, ApiError> {
        let mut edit = Self { add_field: "add", is_update: true, ..Self::default() };
        let removes = edit.read(fields, "remove")?;
        edit.remove_count = edit.ends.len();
        Ok((edit.read(fields, "add")? || removes).then(|| Box::new(edit)))
    }

    fn read(&mut self, fields: &Fields<'_>, name: &str) -> Result<bool, ApiError> {
        fields.list(name, |entry| {
            self.text.push_str(entry);
            self.ends.push(self.text.len());
        })
    }

    /// Sets the list that is to be changed, before the first step. By default it is the empty one.
    pub(crate) fn begin_with(&mut self, list: SubjectList) {
        self.change.list = list;
    }

    pub(crate) fn step(&mut self) -> Result<Step, ApiError> {
        let ListChange { list, added, removed } = &mut self.change;
        if self.done == 0 {
            let add_count = self.ends.len() - self.remove_count;
            list.reserve(add_count);
            added.reserve(if self.is_update { add_count } else { 0 });
            removed.reserve(self.remove_count.min(list.len()));
        }
        for index in (self.done..self.ends.len()).take(STEP_ENTRIES) {
            let text = &self.text
                [index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]];
            let field = if index < self.remove_count { "remove" } else { self.add_field };
            let entry = Pattern::parse(field, text)
                .map_err(|error| ApiError::parameter(format!("an entry of {error}")))?;
            if index < self.remove_count {
                if list.remove(&entry) {
                    removed.insert(&entry)?;
                }
            } else if removed.has(&entry) {
                return Err(ApiError::parameter(format!("{text:?} is in both add and remove")));
            } else if list.insert(&entry)? && self.is_update {
                added.insert(&entry)?;
            }
            self.done += 1;
        }
        Ok(if self.done == self.ends.len() { Step::Done } else { Step::More })
    }

    /// The result, once a step has said that it is done.
    pub(crate) fn into_change(self) -> ListChange {
        self.change
    }

    /// Takes all the steps at once, for a list that a request's head has room for.
    pub(super) fn into_list(mut self) -> Result<SubjectList, ApiError> {
        while self.step()? == Step::More {}
        Ok(self.change.list)
    }
}
