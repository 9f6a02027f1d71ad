//! Using a disk through the path that its holder got.

use std::{fs, io, path::Path};

use super::{Breach, Breaches, notes::Asset};

const FILES: u64 = 3;

impl Asset {
    /// Writes the disk's name and a counter, and checks that an acknowledged write is in the
    /// volume itself. An error is no breach here, since a fault may have struck.
    pub fn write(&mut self, path: &Path, counter: u64, breaches: &mut Breaches) -> io::Result<()> {
        let file = format!("f{}", counter % FILES);
        let line = format!("{} {counter}\n", self.name);
        let data = line.repeat(1 + (counter % 500) as usize).into_bytes();
        let written = fs::write(path.join(&file), &data);
        let stored = fs::read(self.data.join(&file)).ok();
        match (&written, stored) {
            (Ok(()), stored) if stored.as_ref() != Some(&data) => {
                let (name, path) = (&self.name, path.display());
                let what = format!("write {counter} to {path} is not in the volume of {name}");
                breaches.add(Breach::StrayWrite, what);
            }
            // One that failed may have got part of the way.
            (_, Some(stored)) if data.starts_with(&stored) => drop(self.files.insert(file, stored)),
            _ => {}
        }
        written
    }

    /// Whatever can be read must be the disk's own. Says how many files that was.
    pub fn read_back(&self, path: &Path, breaches: &mut Breaches) -> io::Result<u64> {
        for (file, data) in &self.files {
            if fs::read(path.join(file))? != *data {
                let (name, path) = (&self.name, path.display());
                breaches.add(Breach::DamagedFile, format!("{file} of {name}, in {path}"));
            }
        }
        Ok(self.files.len() as u64)
    }
}
