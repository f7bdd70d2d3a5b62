//! One table of a registry. On the shelf a row's key is the table's name, a slash and the row's own
//! key in JSON, so that none is the start of another. Its value is JSON too.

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

/// What the meta store takes, with room to spare.
const ROW_BYTES_MAX: usize = 1 << 20;
const TABLE_BYTES_MAX: usize = 256 << 20;

/// A table, as its registry sees it.
pub(super) trait Listener {
    fn clear(&self);
    fn hear(&self, key: &str, value: Option<&[u8]>);
}

pub(crate) struct Table<T> {
    registry: Rc<Registry>,
    name: &'static str,
    rows_max: usize,
    rows: RefCell<BTreeMap<String, Row<T>>>,
    bytes: Cell<usize>,
    observer: OnceCell<Observer>,
}

type Observer = Box<dyn Fn(&str)>;

struct Row<T> {
    value: Rc<T>,
    bytes: usize,
    /// By this instance's clock, so that no two clocks need agree.
    heard_at: Instant,
}

impl<T: Serialize + DeserializeOwned + 'static> Table<T> {
    /// `name` is stored, and says in refusals what the rows are.
    pub(crate) fn new(registry: &Rc<Registry>, name: &'static str, rows_max: usize) -> Rc<Self> {
        let (rows, bytes, observer) = Default::default();
        let table =
            Rc::new(Self { registry: Rc::clone(registry), name, rows_max, rows, bytes, observer });
        registry.tables.borrow_mut().insert(name, Rc::downgrade(&table) as _);
        table
    }

    /// Has `observer` told the key of each row that changes.
    pub(crate) fn observe(&self, observer: impl Fn(&str) + 'static) {
        assert!(self.observer.set(Box::new(observer)).is_ok(), "a table has one observer");
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.registry
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.borrow().len()
    }

    /// How near it is to its limits, from 0 to 1.
    pub(crate) fn fullness(&self) -> f64 {
        let rows = self.len() as f64 / self.rows_max as f64;
        rows.max(self.bytes.get() as f64 / TABLE_BYTES_MAX as f64)
    }

    /// As far as this instance has heard.
    pub(crate) fn get(&self, key: &str) -> Option<Rc<T>> {
        self.get_if(key, |_, _| true)
    }

    /// The same, if `is_wanted`, which is also told how long ago the row was written.
    pub(crate) fn get_if(
        &self,
        key: &str,
        is_wanted: impl Fn(&T, Duration) -> bool,
    ) -> Option<Rc<T>> {
        let rows = self.rows.borrow();
        let row = rows.get(key).filter(|row| is_wanted(&row.value, row.heard_at.elapsed()))?;
        Some(Rc::clone(&row.value))
    }

    /// As the latest write by any instance has left it.
    pub(crate) async fn fetch(&self, key: &str) -> Result<Option<Rc<T>>, ApiError> {
        self.registry.refresh().await.map(|()| self.get(key))
    }

    /// The wanted rows whose keys start with `prefix`, in the order of those.
    pub(crate) fn select(
        &self,
        prefix: &str,
        is_wanted: impl Fn(&T, Duration) -> bool,
    ) -> Vec<(String, Rc<T>)> {
        let (rows, now) = (self.rows.borrow(), Instant::now());
        rows.range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(|(key, _)| key.starts_with(prefix))
            .filter(|(_, row)| is_wanted(&row.value, now - row.heard_at))
            .map(|(key, row)| (key.clone(), Rc::clone(&row.value)))
            .collect()
    }

    pub(crate) fn has_any(&self, prefix: &str) -> bool {
        let rows = self.rows.borrow();
        let mut from = rows.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.next().is_some_and(|(key, _)| key.starts_with(prefix))
    }

    /// Returns when the row is durable.
    pub(crate) async fn put(&self, key: &str, value: &T) -> Result<(), ApiError> {
        self.write(key, Some(self.admit(key, value)?), false).await
    }

    /// The same, unless there is such a row. Of writers that race, one wins.
    pub(crate) async fn put_first(&self, key: &str, value: &T) -> Result<(), ApiError> {
        self.write(key, Some(self.admit(key, value)?), true).await
    }

    /// For what other instances must see, but a restart may forget.
    pub(crate) async fn jot(&self, key: &str, value: &T) -> Result<(), ApiError> {
        let json = self.admit(key, value)?;
        if self.registry.is_shared {
            return self.write(key, Some(json), false).await;
        }
        self.set(key.to_owned(), Some(&json));
        Ok(())
    }

    pub(crate) async fn remove(&self, key: &str) -> Result<(), ApiError> {
        self.write(key, None, false).await
    }

    pub(crate) async fn remove_all(&self, keys: &[String]) -> Result<(), ApiError> {
        try_join_all(keys.iter().map(|key| self.remove(key))).await.map(drop)
    }

    /// Returns how many it removed.
    pub(crate) async fn remove_where(
        &self,
        prefix: &str,
        is_done: impl Fn(&T, Duration) -> bool,
    ) -> Result<usize, ApiError> {
        let keys = Vec::from_iter(self.select(prefix, is_done).into_iter().map(|(key, _)| key));
        self.remove_all(&keys).await.map(|()| keys.len())
    }

    fn admit(&self, key: &str, value: &T) -> Result<Vec<u8>, ApiError> {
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
        Ok(json)
    }

    async fn write(
        &self,
        key: &str,
        json: Option<Vec<u8>>,
        is_first: bool,
    ) -> Result<(), ApiError> {
        let key = format!("{}/{}", self.name, serde_json::Value::from(key));
        self.registry.send(Some((key, json)), is_first).await
    }

    fn set(&self, key: String, json: Option<&[u8]>) {
        let bytes = key.len() + json.map_or(0, <[u8]>::len);
        let value = json.map(serde_json::from_slice).transpose().unwrap_or_else(|error| {
            tracing::error!(table = self.name, ?key, %error, "cannot read a row of the registry");
            None
        });
        let mut rows = self.rows.borrow_mut();
        self.bytes.set(self.bytes.get() - rows.remove(&key).map_or(0, |row| row.bytes));
        if let Some(value) = value {
            self.bytes.set(self.bytes.get() + bytes);
            rows.insert(
                key.clone(),
                Row { value: Rc::new(value), bytes, heard_at: Instant::now() },
            );
        }
        drop(rows);
        self.observer.get().into_iter().for_each(|observer| observer(&key));
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Listener for Table<T> {
    fn clear(&self) {
        self.rows.take();
        self.bytes.take();
    }

    fn hear(&self, key: &str, value: Option<&[u8]>) {
        serde_json::from_str(key).into_iter().for_each(|key| self.set(key, value));
    }
}
