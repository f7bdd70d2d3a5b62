//! One table of a registry. In the store, a row's key is the table's name, a slash, and the row's
//! own key as a JSON string, so that no key is a prefix of another. Its value is JSON too.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use millrace_core::{ApiError, ErrorCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Registry;
use super::shares::{Shares, Usage, has_share};

/// This is well below what the meta store accepts.
const ROW_BYTES_MAX: usize = 1 << 20;
const TABLE_BYTES_MAX: usize = 256 << 20;

/// A table of any row type, as its registry sees it.
pub(super) trait AnyTable {
    fn clear(&self);
    fn apply(&self, key: &str, value: Option<&[u8]>);
}

/// Rows of type `T`, in the order of their keys. Reads come from memory.
pub struct Table<T> {
    registry: Rc<Registry>,
    name: &'static str,
    rows_max: usize,
    rows: RefCell<BTreeMap<String, Row<T>>>,
    bytes: Cell<usize>,
    shares: Shares<T>,
    listener: OnceCell<ChangeListener>,
}

type ChangeListener = Box<dyn Fn(&str)>;

struct Row<T> {
    value: Rc<T>,
    bytes: usize,
    /// It is read from this instance's clock, so no two clocks need to agree.
    changed_at: Instant,
}

impl<T: Serialize + DeserializeOwned + 'static> Table<T> {
    /// Creates a table. `name` is stored, and errors use it for the rows.
    pub fn new(registry: &Rc<Registry>, name: &'static str, rows_max: usize) -> Rc<Self> {
        Self::with_owners(registry, name, rows_max, |_| None)
    }

    /// Creates a table whose rows belong to users, none of whom can fill it. Its keys start with the
    /// tenant.
    pub fn with_owners(
        registry: &Rc<Registry>,
        name: &'static str,
        rows_max: usize,
        owner_of: fn(&T) -> Option<&str>,
    ) -> Rc<Self> {
        let (rows, bytes, listener) = Default::default();
        let (owner, shares) = (Rc::clone(registry), Shares::new(owner_of));
        let table =
            Rc::new(Self { registry: owner, name, rows_max, rows, bytes, shares, listener });
        registry.tables.borrow_mut().insert(name, Rc::downgrade(&table) as _);
        table
    }

    /// Has `listener` called with the key of each row that changes.
    pub fn on_change(&self, listener: impl Fn(&str) + 'static) {
        assert!(self.listener.set(Box::new(listener)).is_ok(), "a table has one listener");
    }

    /// The registry that the table is in.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// The number of rows.
    #[expect(clippy::len_without_is_empty, reason = "it is only for gauges and limits")]
    pub fn len(&self) -> usize {
        self.rows.borrow().len()
    }

    /// How near it is to its limits, from 0 to 1.
    pub fn fullness(&self) -> f64 {
        let rows = self.len() as f64 / self.rows_max as f64;
        rows.max(self.bytes.get() as f64 / TABLE_BYTES_MAX as f64)
    }

    /// Returns a row as this instance last saw it.
    pub fn get(&self, key: &str) -> Option<Rc<T>> {
        self.get_if(key, |_, _| true)
    }

    /// Like [`Self::get`], but only if `is_wanted`, which is also given the time since the row was
    /// written.
    pub fn get_if(&self, key: &str, is_wanted: impl Fn(&T, Duration) -> bool) -> Option<Rc<T>> {
        let rows = self.rows.borrow();
        let row = rows.get(key).filter(|row| is_wanted(&row.value, row.changed_at.elapsed()))?;
        Some(Rc::clone(&row.value))
    }

    /// Returns a row as the latest write by any instance has left it.
    pub async fn fetch(&self, key: &str) -> Result<Option<Rc<T>>, ApiError> {
        self.registry.refresh().await.map(|()| self.get(key))
    }

    /// Returns the wanted rows whose keys start with `prefix`, in the order of their keys.
    pub fn select(
        &self,
        prefix: &str,
        is_wanted: impl Fn(&T, Duration) -> bool,
    ) -> Vec<(String, Rc<T>)> {
        let (rows, now) = (self.rows.borrow(), Instant::now());
        rows.range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(|(key, _)| key.starts_with(prefix))
            .filter(|(_, row)| is_wanted(&row.value, now - row.changed_at))
            .map(|(key, row)| (key.clone(), Rc::clone(&row.value)))
            .collect()
    }

    /// Whether any key starts with `prefix`.
    pub fn has_any(&self, prefix: &str) -> bool {
        let rows = self.rows.borrow();
        let mut from = rows.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.next().is_some_and(|(key, _)| key.starts_with(prefix))
    }

    /// Writes a row, and returns when it is durable.
    pub async fn put(&self, key: &str, value: &T) -> Result<(), ApiError> {
        self.write(key, Some(self.encode_checked(key, value)?), false).await
    }

    /// Like [`Self::put`], unless the row exists. Of writers that race, one wins.
    pub async fn put_if_absent(&self, key: &str, value: &T) -> Result<(), ApiError> {
        self.write(key, Some(self.encode_checked(key, value)?), true).await
    }

    /// Writes a row that other instances must see, but that a restart may lose.
    pub async fn put_volatile(&self, key: &str, value: &T) -> Result<(), ApiError> {
        let json = self.encode_checked(key, value)?;
        if self.registry.is_shared {
            return self.write(key, Some(json), false).await;
        }
        self.set(key.to_owned(), Some(&json));
        Ok(())
    }

    /// Removes a row, and returns when that is durable.
    pub async fn remove(&self, key: &str) -> Result<(), ApiError> {
        self.write(key, None, false).await
    }

    /// Removes several rows.
    pub async fn remove_all(&self, keys: &[String]) -> Result<(), ApiError> {
        try_join_all(keys.iter().map(|key| self.remove(key))).await.map(drop)
    }

    /// Removes the rows under `prefix` for which `is_done` holds, and returns how many there were.
    pub async fn remove_where(
        &self,
        prefix: &str,
        is_done: impl Fn(&T, Duration) -> bool,
    ) -> Result<usize, ApiError> {
        let keys = Vec::from_iter(self.select(prefix, is_done).into_iter().map(|(key, _)| key));
        self.remove_all(&keys).await.map(|()| keys.len())
    }

    fn encode_checked(&self, key: &str, value: &T) -> Result<Vec<u8>, ApiError> {
        let (name, rows_max) = (self.name, self.rows_max);
        let json = serde_json::to_vec(value).expect("a row is JSON");
        if json.len() > ROW_BYTES_MAX {
            let message = format!("each of the {name} may take {ROW_BYTES_MAX} bytes");
            return Err(ApiError::new(ErrorCode::TooLarge, message));
        }
        let before = self.rows.borrow().get(key).map(|row| row.bytes);
        let is_over = self.bytes.get() > TABLE_BYTES_MAX && before < Some(key.len() + json.len());
        if is_over || (before.is_none() && self.len() >= rows_max) {
            let message =
                format!("there may be {rows_max} {name}, of {TABLE_BYTES_MAX} bytes in all");
            return Err(ApiError::new(ErrorCode::LimitReached, message));
        }
        let free = Usage {
            rows: rows_max.saturating_sub(self.len()),
            bytes: TABLE_BYTES_MAX.saturating_sub(self.bytes.get()),
        };
        let grows = before < Some(key.len() + json.len());
        if let Some(own) = self.shares.of(key, value)
            && ((before.is_none() && !has_share(own.rows, free.rows))
                || (grows && !has_share(own.bytes, free.bytes)))
        {
            let message = format!(
                "you have {} {name} of {} bytes, and the rest are kept for other users",
                own.rows, own.bytes
            );
            return Err(ApiError::new(ErrorCode::LimitReached, message));
        }
        Ok(json)
    }

    async fn write(
        &self,
        key: &str,
        json: Option<Vec<u8>>,
        is_only_if_absent: bool,
    ) -> Result<(), ApiError> {
        let key = format!("{}/{}", self.name, serde_json::Value::from(key));
        self.registry.send(Some((key, json)), is_only_if_absent).await
    }

    fn set(&self, key: String, json: Option<&[u8]>) {
        let bytes = key.len() + json.map_or(0, <[u8]>::len);
        let value = json.map(serde_json::from_slice).transpose().unwrap_or_else(|error| {
            tracing::error!(table = self.name, ?key, %error, "cannot read a row of the registry");
            None
        });
        let mut rows = self.rows.borrow_mut();
        if let Some(old) = rows.remove(&key) {
            self.bytes.set(self.bytes.get() - old.bytes);
            self.shares.remove(&key, &old.value, old.bytes);
        }
        if let Some(value) = value {
            self.bytes.set(self.bytes.get() + bytes);
            self.shares.add(&key, &value, bytes);
            rows.insert(
                key.clone(),
                Row { value: Rc::new(value), bytes, changed_at: Instant::now() },
            );
        }
        drop(rows);
        self.listener.get().into_iter().for_each(|listener| listener(&key));
    }
}

impl<T: Serialize + DeserializeOwned + 'static> AnyTable for Table<T> {
    fn clear(&self) {
        self.rows.take();
        self.bytes.take();
        self.shares.clear();
    }

    fn apply(&self, key: &str, value: Option<&[u8]>) {
        serde_json::from_str(key).into_iter().for_each(|key| self.set(key, value));
    }
}
