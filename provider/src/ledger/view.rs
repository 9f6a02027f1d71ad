//! The store as one transaction sees it, apart from the changes that it has yet to send.
//!
//! Where each read is a round trip, a writer *guesses*: a key has the row that it last had, and a
//! span is empty. It then reads all that it has guessed at once, inside the transaction. If any
//! guess was wrong, the rules run again with the truth, so nothing is ever committed on a guess.

use std::{mem, sync::Arc};

use super::{
    cache::Cache,
    changes::Changes,
    connection::{Connection, Fault},
    migrate::mixed,
    row::{Found, Lookup, Row, Span, TableName},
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
    lookups: Vec<Lookup>,
    /// For each of those.
    rows: Vec<Option<Arc<Row>>>,
    were_not_enough: bool,
}

/// How a run's guesses turned out.
pub enum Guessed {
    Right,
    Wrong,
    /// It needed something that cannot be guessed.
    NotEnough,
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
            guesses.add(lookup, row.clone());
            cache.set(table, key.to_owned(), row.clone());
            return Ok(row);
        }
        let row = self.find(&lookup)?.pop().map(|it| it.row);
        if let (Some(cache), Lookup::Key(_, key)) = (&mut self.cache, lookup) {
            cache.set(table, key, row.clone());
        }
        Ok(row)
    }

    pub fn span(&mut self, span: &Span) -> Result<Vec<Found>, Fault> {
        if let Some(known) = self.cache.as_ref().and_then(|it| it.span(span)) {
            return Ok(known.to_vec());
        }
        let (lookup, mut rows) = (Lookup::Span(span.clone()), Vec::new());
        match &mut self.guesses {
            Some(guesses) => guesses.add(Lookup::Span(span.clone()), None),
            None => rows = self.find(&lookup)?,
        }
        if let (Some(cache), Lookup::Span(span)) = (&mut self.cache, lookup) {
            cache.set_span(span, rows.as_slice().into());
        }
        Ok(rows)
    }

    fn find(&self, lookup: &Lookup) -> Result<Vec<Found>, Fault> {
        match self.connection.is_in_format_1() && mixed::differs(lookup.table()) {
            true => mixed::find(self.connection, lookup),
            false => self.connection.find(lookup),
        }
    }

    /// Reads into the cache, in one round trip. Returns the first row of each.
    pub fn load(&mut self, lookups: Vec<Lookup>) -> Result<Vec<Option<Arc<Row>>>, Fault> {
        let (found, cache) = (
            self.connection.find_all(&lookups)?,
            self.cache.get_or_insert_default(),
        );
        let note = |(lookup, rows): (Lookup, Vec<Found>)| {
            let first = rows.first().map(|it| it.row.clone());
            match lookup {
                Lookup::Key(table, key) => {
                    // The row that we have may be decoded already.
                    let seen = cache
                        .last_seen(table, &key)
                        .filter(|it| is_same(Some(it), first.as_ref()));
                    cache.set(table, key, seen.or(first.clone()));
                }
                Lookup::Span(span) => cache.set_span(span, rows.into()),
            }
            first
        };
        Ok(lookups.into_iter().zip(found).map(note).collect())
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

    /// Ends the guessing.
    pub fn check_guesses(&mut self) -> Result<Guessed, Fault> {
        let Guesses {
            lookups,
            rows,
            were_not_enough,
        } = mem::take(&mut self.guesses).unwrap_or_default();
        if lookups.is_empty() && !were_not_enough {
            return Ok(Guessed::Right);
        }
        let truth = self.load(lookups)?;
        let are_right = (rows.iter().zip(&truth)).all(|(a, b)| is_same(a.as_ref(), b.as_ref()));
        Ok(match (were_not_enough, are_right) {
            (true, _) => Guessed::NotEnough,
            (false, true) => Guessed::Right,
            (false, false) => Guessed::Wrong,
        })
    }

    /// For changes that the store has been told of.
    pub fn take_in(&mut self, changes: Changes) {
        if let Some(cache) = &mut self.cache {
            cache.forget_spans();
            (changes.into_rows()).for_each(|(table, key, row)| cache.set(table, key, row));
        }
    }
}

impl Guesses {
    fn add(&mut self, lookup: Lookup, row: Option<Arc<Row>>) {
        self.lookups.push(lookup);
        self.rows.push(row);
    }
}

fn is_same(a: Option<&Arc<Row>>, b: Option<&Arc<Row>>) -> bool {
    a.map(|it| &it.body) == b.map(|it| &it.body)
}
