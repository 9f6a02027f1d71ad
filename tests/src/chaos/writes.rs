//! Using a disk through the path that its holder got.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use super::{
    Breach, Breaches,
    notes::{Asset, Data},
};
use crate::harness::Pool;

const FILES: u64 = 3;

impl Asset {
    /// Writes the disk's name and a counter, and checks that an acknowledged write is in the
    /// volume itself. An error is no breach here, since a fault may have struck.
    pub fn write(&mut self, path: &Path, counter: u64, breaches: &mut Breaches) -> io::Result<()> {
        let file = format!("f{}", counter % FILES);
        let line = format!("{} {counter}\n", self.name);
        let data = line.repeat(1 + (counter % 500) as usize).into_bytes();
        match self.data.write(path, &file, &data) {
            (Ok(()), stored) if stored.as_ref() != Some(&data) => {
                let (name, path) = (&self.name, path.display());
                let what = format!("write {counter} to {path} is not in the volume of {name}");
                breaches.add(Breach::StrayWrite, what);
                Ok(())
            }
            // One that failed may have got part of the way.
            (written, Some(stored)) if data.starts_with(&stored) => {
                self.files.insert(file, stored);
                written
            }
            (written, _) => written,
        }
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

impl Data {
    /// Writes a file through a path. Also returns what the volume itself then has in that file.
    pub fn write(&self, path: &Path, file: &str, data: &[u8]) -> (io::Result<()>, Option<Vec<u8>>) {
        match self {
            Self::Directory(dir) => (
                fs::write(path.join(file), data),
                fs::read(dir.join(file)).ok(),
            ),
            // The audit reads the image itself. Until then, the kernel says where a write went.
            Self::Image(image) => match File::create(path.join(file)) {
                Ok(mut open) => {
                    let written = open.write_all(data);
                    let is_there =
                        written.is_ok() && Pool::image_under(&open).as_ref() == Some(image);
                    (written, is_there.then(|| data.to_owned()))
                }
                Err(error) => (Err(error), None),
            },
        }
    }
}
