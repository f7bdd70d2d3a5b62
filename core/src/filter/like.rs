//! The patterns of `LIKE`.
//!
//! `%` splits a pattern into runs of fixed length. The first and last run must match at the ends of
//! the text. For each run between them the leftmost match is as good as any, so matching never
//! backtracks.

use std::mem;

use memchr::arch::all::packedpair::Pair;
use memchr::memmem::Finder;

use super::evaluate::Budget;
use super::memory::Footprint;
use super::value::EvalError;

/// What it costs to start a search.
const SEARCH_STEPS: usize = 8;
/// A shorter text is not worth setting up a vector search.
const LONG_TEXT_BYTES: usize = 64;
/// `memmem` looks for a longer needle with Two-Way, which may give up on vector instructions.
const VECTOR_NEEDLE_BYTES_MAX: usize = 32;

#[derive(Default)]
pub(super) struct Like {
    /// The runs that a `%` follows.
    leading: Vec<Run>,
    last: Run,
}

/// A part of a pattern without `%`.
#[derive(Default)]
struct Run {
    head: String,
    /// What follows each `_`.
    tails: Vec<String>,
    chars: usize,
}

impl Like {
    pub(super) fn new(pattern: &str) -> Self {
        let mut like = Self::default();
        let mut chars = pattern.chars().peekable();
        while let Some(next) = chars.next() {
            // `%%` is `%`, and `%_` is `_%`. Thus every run that is searched for has a head.
            let before_percent = like.leading.last_mut().filter(|_| like.last.chars == 0);
            match next {
                '%' if before_percent.is_some() => {}
                '%' => like.leading.push(mem::take(&mut like.last)),
                '_' => before_percent.unwrap_or(&mut like.last).push_any(),
                '\\' => like.last.push(chars.next_if(|it| matches!(it, '%' | '_')).unwrap_or('\\')),
                _ => like.last.push(next),
            }
        }
        like
    }

    pub(super) fn exact(text: &str) -> Self {
        Self { leading: Vec::new(), last: Run::literal(text) }
    }

    pub(super) fn prefix(text: &str) -> Self {
        Self { leading: vec![Run::literal(text)], last: Run::default() }
    }

    pub(super) fn suffix(text: &str) -> Self {
        Self { leading: vec![Run::default()], last: Run::literal(text) }
    }

    /// What every match starts with.
    pub(super) fn head(&self) -> &str {
        &self.leading.first().unwrap_or(&self.last).head
    }

    pub(super) fn has_wildcard(&self) -> bool {
        !self.leading.is_empty() || !self.last.tails.is_empty()
    }

    pub(super) fn measure(&self, footprint: &mut Footprint) {
        footprint.add_block(size_of::<Self>());
        footprint.add_list(&self.leading);
        footprint.has_costly_part |= self.leading.len() > 1;
        for run in self.leading.iter().chain([&self.last]) {
            footprint.add_block(run.head.capacity());
            footprint.add_texts(&run.tails);
            footprint.operations += run.tails.len();
        }
        if !self.head().is_empty() {
            footprint.add_key(self.head().len());
        }
    }

    pub(super) fn matches(&self, text: &str, budget: &mut Budget) -> Result<bool, EvalError> {
        let Some((first, inner)) = self.leading.split_first() else {
            return Ok(self.last.strip_start(text) == Some(""));
        };
        let mut rest = first.strip_start(text).and_then(|rest| self.last.strip_end(rest));
        for run in inner {
            let Some(text) = rest else { break };
            rest = run.skip_past(text, budget)?;
        }
        Ok(rest.is_some())
    }
}

impl Run {
    fn literal(text: &str) -> Self {
        Self { head: text.to_owned(), tails: Vec::new(), chars: text.chars().count() }
    }

    fn push(&mut self, literal: char) {
        self.tails.last_mut().unwrap_or(&mut self.head).push(literal);
        self.chars += 1;
    }

    fn push_any(&mut self) {
        self.tails.push(String::new());
        self.chars += 1;
    }

    fn strip_start<'a>(&self, text: &'a str) -> Option<&'a str> {
        let rest = text.strip_prefix(&self.head)?;
        self.tails.iter().try_fold(rest, |rest, tail| rest.strip_prefix(any)?.strip_prefix(tail))
    }

    fn strip_end<'a>(&self, text: &'a str) -> Option<&'a str> {
        let mut tails = self.tails.iter();
        let rest =
            tails.try_rfold(text, |rest, tail| rest.strip_suffix(tail)?.strip_suffix(any))?;
        rest.strip_suffix(&self.head)
    }

    /// Returns the text after the run's first match. Only a run with `_` needs more than one
    /// search.
    fn skip_past<'a>(
        &self,
        mut text: &'a str,
        budget: &mut Budget,
    ) -> Result<Option<&'a str>, EvalError> {
        let finder = (text.len() >= LONG_TEXT_BYTES).then(|| Finder::new(&self.head));
        loop {
            let found = match &finder {
                Some(finder) => finder.find(text.as_bytes()),
                None => text.find(&self.head),
            };
            budget.spend(SEARCH_STEPS + self.chars)?;
            self.charge_search(&text.as_bytes()[..found.unwrap_or(text.len())], budget)?;
            let Some(at) = found else { return Ok(None) };
            if let Some(rest) = self.strip_start(&text[at..]) {
                return Ok(Some(rest));
            }
            text = &text[text.ceil_char_boundary(at + 1)..];
        }
    }

    /// `memmem` scans text in bulk, and stops to compare only where it sees the needle's rarest
    /// bytes. A text that is full of those therefore costs a step for each byte, and other texts
    /// cost little.
    fn charge_search(&self, passed: &[u8], budget: &mut Budget) -> Result<(), EvalError> {
        if passed.len() < LONG_TEXT_BYTES {
            return budget.spend(passed.len());
        }
        let needle = self.head.as_bytes();
        let stops = Pair::new(needle).map_or(0, |pair| {
            memchr::memchr_iter(needle[usize::from(pair.index1())], passed).count()
        });
        let two_way = if needle.len() > VECTOR_NEEDLE_BYTES_MAX { passed.len() / 4 } else { 0 };
        budget.spend_bulk(passed.len())?;
        budget.spend(stops.max(two_way))
    }
}

fn any(_: char) -> bool {
    true
}
