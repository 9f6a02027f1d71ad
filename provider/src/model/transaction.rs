//! What the rules need of a store: typed records in ordered tables, inside one
//! serializable transaction. SQLite, PostgreSQL and the simulator all provide it.

use std::sync::Arc;

use super::{
    FrameworkName, IntentId, KEY, MemberName, Operation, OperationKey, PluginName, Record, Result,
};

const PAGE: usize = 500;

/// A run of one index.
#[derive(Clone, Copy, Debug)]
pub struct Range<'a> {
    pub index: &'static str,
    pub prefix: &'a str,
    /// Start after this value of the index.
    pub after: Option<&'a str>,
    pub limit: usize,
}

impl<'a> Range<'a> {
    /// The first page of the values that start with `prefix`.
    pub fn of(index: &'static str, prefix: &'a str) -> Self {
        Self {
            index,
            prefix,
            after: None,
            limit: PAGE,
        }
    }

    pub fn after(self, after: Option<&'a str>) -> Self {
        Self { after, ..self }
    }

    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// The least value that is greater.
    pub fn past(value: &str) -> String {
        [value, "\u{1}"].concat()
    }

    /// The inclusive start and exclusive end. Keys hold no NUL, and no prefix ends in DEL.
    pub fn bounds(&self) -> (String, String) {
        let start = match self.after {
            Some(after) if after >= self.prefix => Self::past(after),
            _ => self.prefix.to_owned(),
        };
        let mut end = self.prefix.to_owned();
        let next = end
            .pop()
            .and_then(|last| char::from_u32(u32::from(last) + 1));
        end.push(next.unwrap_or(char::MAX));
        (start, end)
    }
}

/// Some records of a range, and where to go on if there may be more.
pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
}

impl<T> Page<T> {
    pub fn filter_map<U>(self, convert: impl FnMut(T) -> Result<Option<U>>) -> Result<Page<U>> {
        let Self { items, next } = self;
        let items = items.into_iter().map(convert).filter_map(Result::transpose);
        let items = items.collect::<Result<_>>()?;
        Ok(Page { items, next })
    }
}

/// Which page a caller wants.
#[derive(Clone, Debug)]
pub struct Paging {
    /// The `next` of the page before.
    pub after: Option<String>,
    pub size: usize,
}

impl Default for Paging {
    fn default() -> Self {
        Self {
            after: None,
            size: PAGE,
        }
    }
}

impl Paging {
    pub fn range<'a>(&'a self, index: &'static str, prefix: &'a str) -> Range<'a> {
        Range::of(index, prefix)
            .after(self.after.as_deref())
            .limit(self.size)
    }
}

pub trait Read {
    fn get<R: Record>(&self, key: &str) -> Result<Option<R>>;

    /// Records in the order of the index, each with its value of that index.
    fn scan<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, R)>>;

    /// As [`Self::scan`], except that a damaged record does not hide its neighbours.
    fn scan_each<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, Result<R>)>> {
        let rows = self.scan(range)?.into_iter();
        Ok(rows.map(|(at, record)| (at, Ok(record))).collect())
    }

    /// The record with this value of an index.
    fn find<R: Record>(&self, index: &'static str, value: &str) -> Result<Option<R>> {
        let first = self.scan_each(Range::of(index, value).limit(1))?.pop();
        let found = first.filter(|(at, _)| at == value);
        found.map(|(_, record)| record).transpose()
    }

    /// Visits the records of a table that are not damaged.
    fn each_intact<R: Record>(&self, mut visit: impl FnMut(R)) -> Result<()> {
        let mut after = None;
        loop {
            let rows = self.scan_each(Range::of(KEY, "").after(after.as_deref()))?;
            after = rows.last().map(|(key, _)| key.clone());
            if after.is_none() {
                return Ok(());
            }
            rows.into_iter().flat_map(|row| row.1).for_each(&mut visit);
        }
    }

    fn page<R: Record>(&self, range: Range<'_>) -> Result<Page<R>> {
        let rows = self.scan::<R>(range)?;
        let last = rows.last().filter(|_| rows.len() == range.limit);
        let next = last.map(|(at, _)| at.clone());
        let items = rows.into_iter().map(|(_, record)| record).collect();
        Ok(Page { items, next })
    }

    fn first<R: Record>(&self, index: &'static str, prefix: &str) -> Result<Option<R>> {
        let mut rows = self.scan(Range::of(index, prefix).limit(1))?;
        Ok(rows.pop().map(|(_, record)| record))
    }

    /// Visits a whole range while holding one page of it.
    fn each<R: Record>(
        &self,
        index: &'static str,
        prefix: &str,
        mut visit: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        let mut after = None;
        loop {
            let page = self.page(Range::of(index, prefix).after(after.as_deref()))?;
            page.items.into_iter().try_for_each(&mut visit)?;
            after = page.next;
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// A whole range, for those that are small by nature.
    fn all<R: Record>(&self, index: &'static str, prefix: &str) -> Result<Vec<R>> {
        let mut records = Vec::new();
        self.each(index, prefix, |record| {
            records.push(record);
            Ok(())
        })?;
        Ok(records)
    }
}

pub trait Write: Read {
    fn put<R: Record>(&mut self, record: &R) -> Result<()>;

    fn delete<R: Record>(&mut self, key: &str) -> Result<()>;

    /// Tells every member, if and when the transaction commits.
    fn signal(&mut self, signal: Signal);
}

/// A hint to look at a record again. Acting on one twice is harmless.
#[derive(Clone, Debug)]
pub enum Signal {
    /// The intent may have something to do.
    Intent(IntentId),
    /// The intent has no owner, and is for the member that the plugin's ring proposes.
    Offered(PluginName, IntentId),
    /// This member has taken the intent over from another. Peers are not told.
    TakenOver(IntentId, MemberName),
    /// A pending operation has changed.
    Operation(OperationKey),
    /// An operation has reached its terminal state.
    Ended(Arc<Operation>),
    /// The framework has a new update or a new leader.
    Framework(FrameworkName),
    /// The plugin was paused or resumed.
    Plugin(PluginName),
    /// A member has come, gone or changed, and the ring with it.
    Members,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// `after` is a caller's page token, so it may be anything.
        #[test]
        fn bounds_hold_exactly_the_keys_with_the_prefix_after_the_token(
            prefix in "([ab]/)?",
            after in proptest::option::of("[ab/0\u{1}é]{0,4}"),
            key in "[ab][ab/0\u{1}é]{0,4}"
        ) {
            let (start, end) = Range::of(KEY, &prefix).after(after.as_deref()).bounds();
            let wanted = key.starts_with(&prefix) && after.is_none_or(|after| key > after);
            prop_assert_eq!((start..end).contains(&key), wanted);
        }
    }
}
