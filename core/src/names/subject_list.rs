//! A watch list: any number of subjects, and a few patterns.
//!
//! A list is shared between threads, and never changes once it is. Its subjects lie in small buckets, which
//! a changed copy has in common with the original as far as they are the same. So an edit, and finding out
//! what it changed, cost little however long the list is.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use foldhash::fast::RandomState;

use crate::{ApiError, ErrorCode, Pattern};

/// The most entries of a list, and the most patterns among them.
const LIST_LEN_MAX: usize = 100_000;
const PATTERNS_MAX: usize = 256;

/// The buckets are made more before they have this many subjects on average.
const BUCKET_LEN: usize = 128;

/// What a subject takes beside its text, in a list and in an index.
const SUBJECT_BYTES: usize = 96;

/// The subjects with their hashes, in the order of those.
type Bucket = Vec<(u64, Arc<str>)>;

/// Two lists are equal only if one is a clone of the other.
#[derive(Clone)]
pub struct SubjectList(Arc<Entries>);

#[derive(Clone)]
struct Entries {
    /// Their number is a power of two.
    buckets: Vec<Arc<Bucket>>,
    subject_count: usize,
    patterns: Arc<Vec<Pattern>>,
    memory_bytes: usize,
}

/// One entry of a list.
#[derive(Clone, Copy)]
pub(crate) enum ListEntry<'a> {
    /// A subject, with its [`hash_of`].
    Subject(u64, &'a Arc<str>),
    Pattern(&'a Pattern),
}

/// A hash that no client can predict.
pub(crate) fn hash_of(subject: &str) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    HASHER.hash_one(subject)
}

fn search(bucket: &Bucket, hash: u64, subject: &str) -> Result<usize, usize> {
    bucket.binary_search_by(|(other, text)| other.cmp(&hash).then_with(|| (**text).cmp(subject)))
}

impl Entries {
    fn bucket_index(&self, hash: u64) -> usize {
        hash as usize & (self.buckets.len() - 1)
    }

    fn bucket_mut(&mut self, hash: u64) -> &mut Bucket {
        let index = self.bucket_index(hash);
        Arc::make_mut(&mut self.buckets[index])
    }
}

impl Default for SubjectList {
    fn default() -> Self {
        let (subject_count, patterns, memory_bytes) = Default::default();
        Self(Arc::new(Entries {
            buckets: vec![Arc::default()],
            subject_count,
            patterns,
            memory_bytes,
        }))
    }
}

impl SubjectList {
    /// The list with one entry.
    pub(crate) fn of(entry: &Pattern) -> Self {
        let mut list = Self::default();
        list.insert(entry).expect("an empty list has room");
        list
    }

    /// How many subjects and patterns it has.
    pub fn len(&self) -> usize {
        self.0.subject_count + self.0.patterns.len()
    }

    /// Whether it has no entry, and so matches nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// An estimate of its memory, with its entries in an index.
    pub fn memory_bytes(&self) -> usize {
        self.0.memory_bytes
    }

    /// A copy that is not equal to this one.
    pub(crate) fn distinct(&self) -> Self {
        Self(Arc::new((*self.0).clone()))
    }

    fn has_subject(&self, hash: u64, subject: &str) -> bool {
        search(&self.0.buckets[self.0.bucket_index(hash)], hash, subject).is_ok()
    }

    /// Whether it has this very entry.
    pub fn has(&self, entry: &Pattern) -> bool {
        match entry.literal() {
            Some(subject) => self.has_subject(hash_of(subject), subject),
            None => self.0.patterns.contains(entry),
        }
    }

    /// Whether any entry matches a subject.
    pub fn matches(&self, subject: &str) -> bool {
        self.has_subject(hash_of(subject), subject)
            || self.0.patterns.iter().any(|it| it.matches(subject))
    }

    pub(crate) fn pattern_count(&self) -> usize {
        self.0.patterns.len()
    }

    /// Its entries that are no patterns.
    pub(crate) fn subjects(&self) -> impl Iterator<Item = &str> {
        self.0.buckets.iter().flat_map(|bucket| bucket.iter().map(|(_, subject)| &**subject))
    }

    /// Makes room for about so many more entries.
    pub fn reserve(&mut self, more: usize) {
        let count = (self.0.subject_count + more)
            .min(LIST_LEN_MAX)
            .div_ceil(BUCKET_LEN)
            .next_power_of_two();
        if count > self.0.buckets.len() {
            let mut buckets = vec![Bucket::new(); count];
            for entry in self.0.buckets.iter().flat_map(|bucket| bucket.iter()) {
                buckets[entry.0 as usize & (count - 1)].push(entry.clone());
            }
            Arc::make_mut(&mut self.0).buckets = buckets.into_iter().map(Arc::new).collect();
        }
    }

    /// Adds an entry. Returns false if it was there.
    pub fn insert(&mut self, entry: &Pattern) -> Result<bool, ApiError> {
        if self.has(entry) {
            return Ok(false);
        }
        if self.len() == LIST_LEN_MAX
            || (entry.literal().is_none() && self.pattern_count() == PATTERNS_MAX)
        {
            let message = format!(
                "a feed may have {LIST_LEN_MAX} subjects, of which {PATTERNS_MAX} may be patterns"
            );
            return Err(ApiError::new(ErrorCode::LimitReached, message));
        }
        self.reserve(1);
        let entries = Arc::make_mut(&mut self.0);
        entries.memory_bytes += entry_bytes(entry);
        match entry.literal() {
            Some(subject) => {
                let hash = hash_of(subject);
                let bucket = entries.bucket_mut(hash);
                let (Ok(index) | Err(index)) = search(bucket, hash, subject);
                bucket.insert(index, (hash, subject.into()));
                entries.subject_count += 1;
            }
            None => Arc::make_mut(&mut entries.patterns).push(entry.clone()),
        }
        Ok(true)
    }

    /// Removes an entry. Returns false if it was not there.
    pub fn remove(&mut self, entry: &Pattern) -> bool {
        if !self.has(entry) {
            return false;
        }
        let entries = Arc::make_mut(&mut self.0);
        entries.memory_bytes -= entry_bytes(entry);
        match entry.literal() {
            Some(subject) => {
                let hash = hash_of(subject);
                let bucket = entries.bucket_mut(hash);
                bucket.remove(search(bucket, hash, subject).expect("it was just found"));
                entries.subject_count -= 1;
            }
            None => Arc::make_mut(&mut entries.patterns).retain(|other| other != entry),
        }
        true
    }

    /// How many parts [`Self::visit_not_in`] takes.
    pub(super) fn part_count(&self) -> usize {
        self.0.buckets.len() + 1
    }

    /// Visits those entries of one part of the list that `other` lacks. Returns how many it looked at.
    pub(super) fn visit_not_in(
        &self,
        other: &Self,
        part: usize,
        mut visit: impl FnMut(ListEntry<'_>),
    ) -> usize {
        let (ours, theirs) = (&*self.0, &*other.0);
        match ours.buckets.get(part) {
            Some(bucket) if theirs.buckets.get(part).is_some_and(|it| Arc::ptr_eq(it, bucket)) => 0,
            Some(bucket) => {
                let own =
                    bucket.iter().filter(|(hash, subject)| !other.has_subject(*hash, subject));
                own.for_each(|(hash, subject)| visit(ListEntry::Subject(*hash, subject)));
                bucket.len()
            }
            None if Arc::ptr_eq(&ours.patterns, &theirs.patterns) => 0,
            None => {
                ours.patterns
                    .iter()
                    .filter(|it| !other.has(it))
                    .map(ListEntry::Pattern)
                    .for_each(visit);
                ours.patterns.len() * (1 + theirs.patterns.len() / 8)
            }
        }
    }
}

fn entry_bytes(entry: &Pattern) -> usize {
    entry.literal().map_or_else(|| entry.memory_bytes(), |subject| SUBJECT_BYTES + subject.len())
}

impl PartialEq for SubjectList {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for SubjectList {}

impl Hash for SubjectList {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for SubjectList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} subjects", self.len())
    }
}
