//! The store as one transaction sees it, apart from the changes that it has yet to send.
//!
//! Where each read is a round trip, a writer *guesses*: a key has the row that it last had, and a
//! span has none but those that the transaction changes. All the guesses are then checked at once,
//! inside the transaction. If any was wrong, the rules run again, so nothing is committed on one.

use std::sync::Arc;

use super::{
    cache::Cache,
    changes::Changes,
    connection::{Connection, Fault},
    migrate::mixed,
    row::{Found, Guess, Lookup, Row, Span, TableName},
};

pub struct View<'a> {
    connection: &'a dyn Connection,
    /// A reader has none, unless it reads ahead.
    pub cache: Option<Cache>,
    /// While it guesses.
    guesses: Option<Guesses>,
}

#[derive(Default)]
struct Guesses {
    made: Vec<Guess>,
    /// Something was needed that cannot be guessed.
    were_not_enough: bool,
}

impl<'a> View<'a> {
    pub fn new(connection: &'a dyn Connection, cache: Option<Cache>) -> Self {
        Self {
            connection,
            cache,
            guesses: None,
        }
    }

    pub fn row(&mut self, table: TableName, key: &str) -> Result<Option<Arc<Row>>, Fault> {
        if let Some(known) = self.cache.as_ref().and_then(|it| it.known(table, key)) {
            return Ok(known.clone());
        }
        let lookup = Lookup::Key(table, key.to_owned());
        if let (Some(guesses), Some(cache)) = (&mut self.guesses, &mut self.cache) {
            let row = cache.last_seen(table, key);
            guesses.made.push(Guess {
                lookup,
                rows: Vec::from_iter(row.clone()),
            });
            cache.set(table, key.to_owned(), row.clone());
            return Ok(row);
        }
        let row = self.find(&lookup)?.pop().map(|it| it.row);
        if let (Some(cache), Lookup::Key(_, key)) = (&mut self.cache, lookup) {
            cache.set(table, key, row.clone());
        }
        Ok(row)
    }

    pub fn span(&mut self, span: &Span, changes: &Changes) -> Result<Vec<Found>, Fault> {
        if let Some(known) = self.cache.as_ref().and_then(|it| it.span(span)) {
            return Ok(known.to_vec());
        }
        let lookup = Lookup::Span(span.clone());
        let rows = match (&mut self.guesses, &self.cache) {
            (Some(guesses), Some(cache)) => {
                let mut found =
                    changes.formerly_within(span, |key| cache.last_seen(span.table, key));
                found.sort_by(|a, b| a.at.cmp(&b.at));
                found.truncate(span.limit);
                let rows = found.iter().map(|it| it.row.clone()).collect();
                guesses.made.push(Guess { lookup, rows });
                found
            }
            _ => self.find(&lookup)?,
        };
        if let Some(cache) = &mut self.cache {
            cache.set_span(span.clone(), rows.as_slice().into());
        }
        Ok(rows)
    }

    fn find(&self, lookup: &Lookup) -> Result<Vec<Found>, Fault> {
        match self.connection.is_in_format_1() && mixed::differs(lookup.table()) {
            true => mixed::find(self.connection, lookup),
            false => self.connection.find(lookup),
        }
    }

    /// Reads into the cache, in one round trip.
    pub fn load(&mut self, lookups: Vec<Lookup>) -> Result<(), Fault> {
        let guesses = lookups.into_iter().map(|lookup| Guess {
            lookup,
            rows: Vec::new(),
        });
        self.check(guesses.collect()).map(drop)
    }

    /// Says whether all were right, and corrects the cache.
    pub fn check(&mut self, guesses: Vec<Guess>) -> Result<bool, Fault> {
        let lookups = Vec::from_iter(guesses.iter().map(|it| &it.lookup));
        let truth = self.connection.find_all(&lookups)?;
        let (cache, mut all_right) = (self.cache.get_or_insert_default(), true);
        for (Guess { lookup, mut rows }, mut found) in guesses.into_iter().zip(truth) {
            let is_right = (rows.iter().map(|it| &it.body)).eq(found.iter().map(|it| &it.row.body));
            all_right &= is_right;
            match lookup {
                // Ours is decoded already.
                Lookup::Key(table, key) if is_right => cache.set(table, key, rows.pop()),
                Lookup::Key(table, key) => cache.set(table, key, found.pop().map(|it| it.row)),
                Lookup::Span(span) => cache.set_span(span, found.into()),
            }
        }
        Ok(all_right)
    }

    pub fn start_guessing(&mut self) {
        self.guesses = Some(Guesses::default());
    }

    /// Whether the store may be asked or told something at once. If not, the run will be repeated.
    pub fn leave_guessing(&mut self) -> bool {
        self.guesses
            .iter_mut()
            .for_each(|it| it.were_not_enough = true);
        self.guesses.is_none()
    }

    /// Returns the guesses, and whether the run needed nothing else.
    pub fn stop_guessing(&mut self) -> (Vec<Guess>, bool) {
        let guesses = self.guesses.take().unwrap_or_default();
        (guesses.made, !guesses.were_not_enough)
    }

    /// For changes that the store has been told of.
    pub fn take_in(&mut self, changes: Changes) {
        if let Some(cache) = &mut self.cache {
            cache.forget_spans();
            (changes.into_rows()).for_each(|(table, key, row)| cache.set(table, key, row));
        }
    }
}
