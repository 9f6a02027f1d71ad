//! Migrating a SQLite ledger of an older format, or a copy of one.

use std::{fs, io, path::Path};

use super::{
    FILE_NAME, OpenError, Sqlite,
    scratch::{self, Scratch},
};
use crate::{
    ledger::{
        Tx,
        connection::{Access, Connection, Fault},
        migrate::{self, Progress},
        store::Store,
    },
    model::{self, FORMAT},
};

impl Sqlite {
    /// Migrates the ledger if it is old, in one transaction. First it makes a copy beside it,
    /// which `prepare` may change. The caller holds the directory's lock. Blocks.
    pub fn upgrade(
        &self,
        prepare: &dyn Fn(&mut Tx<'_>) -> model::Result<()>,
        progress: Progress<'_>,
    ) -> Result<(), OpenError> {
        let upgrade = || {
            let format = self.format()?;
            if format == FORMAT {
                return Ok(());
            }
            let name = format!("{FILE_NAME}.format-{format}");
            let copy = self.dir().join(&name);
            progress(&format!(
                "copying the ledger to {} before migrating it",
                copy.display()
            ))?;
            // Any earlier copy or draft is from an attempt that the ledger may have outlived.
            remove_all(self.dir(), &name)
                .and_then(|()| scratch::remove_abandoned(self.dir()))
                .map_err(|error| Fault::new(error.to_string()))?;
            self.back_up(&copy, prepare)?;
            self.migrate_in_place(progress)?;
            tracing::info!("the ledger is now in format {FORMAT}");
            Ok(())
        };
        upgrade().map_err(|error| self.explain(&error))
    }

    /// This ledger, or a migrated copy of it if it is old, for those that must not change it. The copy
    /// lasts as long as its directory is held. Blocks.
    pub fn readable(&self) -> Result<(Self, Option<Scratch>), OpenError> {
        let copy = || {
            if self.format()? == FORMAT {
                return Ok(None);
            }
            let dir = Scratch::new(self.dir()).map_err(|error| Fault::new(error.to_string()))?;
            self.back_up(&dir.path().join(FILE_NAME), &|_| Ok(()))?;
            Ok(Some(dir))
        };
        let Some(dir) = copy().map_err(|error| self.explain(&error))? else {
            return Ok((self.clone(), None));
        };
        let (copy, _) = Self::open_any(dir.path())?;

        let migrated = copy.migrate_in_place(&|_| Ok(()));
        migrated.map_err(|fault| self.explain(&fault.into()))?;
        Ok((copy, Some(dir)))
    }

    fn dir(&self) -> &Path {
        self.path().parent().unwrap_or(self.path())
    }

    fn format(&self) -> Result<u32, Fault> {
        let sql = "SELECT CAST(user_version AS TEXT) FROM pragma_user_version";
        let mut format = 0;
        let mut read = |[text, ..]: [&str; 3]| format = text.parse().unwrap_or(0);
        self.connect(Access::Read)?.query(sql, &[], &mut read)?;
        Ok(format)
    }

    fn migrate_in_place(&self, progress: Progress<'_>) -> Result<(), Fault> {
        let db = self.0.connect(Access::Write)?;
        db.begin()?;
        db.batch(&migrate::extend())?;
        migrate::rewrite(&db, false, progress)?;
        db.batch(&format!("PRAGMA user_version = {FORMAT}"))?;
        db.commit(&[])
    }

    fn explain(&self, error: &model::Error) -> OpenError {
        let path = self.path().to_owned();
        match self.damage() {
            Some(_) => OpenError::Corrupt {
                path,
                why: "a page of it cannot be read".into(),
            },
            None => OpenError::Unusable {
                path,
                why: error.to_string(),
            },
        }
    }
}

/// Removes the copy of this name, and its drafts.
fn remove_all(dir: &Path, name: &str) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let (entry, draft) = (entry?, |it: &str| {
            it.starts_with(name) && it.contains(".partial")
        });
        if entry
            .file_name()
            .to_str()
            .is_some_and(|it| it == name || draft(it))
        {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
