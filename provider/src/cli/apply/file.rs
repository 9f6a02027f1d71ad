//! The file that `apply` reads.

use std::collections::BTreeMap;

use crate::{
    cli::{disk, output::optional},
    config::{Error, Toml, Value},
    model::{AssetName, PluginName, ProfileName, Size},
    proto::{CreateDisk, create_disk::Source},
};

const KEYS: &[&str] = &[
    "size",
    "profile",
    "plugin",
    "parameters",
    "block",
    "from_snapshot",
    "from_disk",
];

/// One `[disks.NAME]` table.
pub struct Entry<'a> {
    pub create: CreateDisk,
    /// The index of the entry that this one clones.
    pub source: Option<usize>,
    /// How many clones of clones lead here. An entry is created after all shallower ones.
    pub depth: usize,
    /// Where it was written, for errors.
    pub place: Value<'a>,
}

pub fn read<'a>(toml: &'a Toml<'_>) -> Result<Vec<Entry<'a>>, Error> {
    let root = toml.table(&["disks"])?;
    let mut entries = Vec::new();
    for (name, place) in root.get_or_default("disks", Value::entries::<AssetName>)? {
        entries.push(Entry {
            create: create(&name, &place)?,
            source: None,
            depth: 0,
            place,
        });
    }
    let indices: BTreeMap<_, _> = entries
        .iter()
        .map(|e| e.create.name.clone())
        .zip(0..)
        .collect();
    for entry in &mut entries {
        if let Some(Source::FromDisk(name)) = &entry.create.source {
            entry.source = indices.get(name).copied();
        }
    }
    let mut is_known = vec![false; entries.len()];
    for index in 0..entries.len() {
        let sources = std::iter::successors(Some(index), |at| entries[*at].source);
        let unknown = sources.take_while(|at| !is_known[*at]);
        let chain: Vec<_> = unknown.take(entries.len() + 1).collect();
        if chain.len() > entries.len() {
            let problem =
                "the from_disk keys form a cycle; one of these disks needs another source";
            return Err(entries[index].place.error(problem));
        }
        for at in chain.into_iter().rev() {
            entries[at].depth = entries[at].source.map_or(0, |it| entries[it].depth + 1);
            is_known[at] = true;
        }
    }
    Ok(entries)
}

fn create(name: &AssetName, value: &Value<'_>) -> Result<CreateDisk, Error> {
    let table = value.table(KEYS)?;
    let size = table.get("size", Value::size)?;
    let from_snapshot = table.get("from_snapshot", Value::parse)?;
    let from_disk = table.get("from_disk", Value::parse)?;
    if from_snapshot.is_some() && from_disk.is_some() {
        return Err(table.error("from_disk", "give from_snapshot or from_disk, not both"));
    }
    let source = disk::source(from_snapshot, from_disk);
    if size.is_none() && source.is_none() {
        return Err(table.error("size", "it has no size; add a line like size = \"10GiB\""));
    }
    Ok(CreateDisk {
        name: name.to_string(),
        size_bytes: size.map_or(0, Size::bytes),
        profile: optional(&table.get("profile", Value::parse::<ProfileName>)?),
        plugin: optional(&table.get("plugin", Value::parse::<PluginName>)?),
        parameters: table.get_or_default("parameters", Value::parameters)?,
        block: table.get_or_default("block", Value::boolean)?,
        source,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::file::Document;

    fn depths(text: &str) -> Result<Vec<usize>, String> {
        let document = Document::decode("f.toml".as_ref(), text.as_bytes()).unwrap();
        let toml = document.toml().unwrap();
        let entries = read(&toml).map_err(|error| error.to_string())?;
        Ok(entries.iter().map(|entry| entry.depth).collect())
    }

    #[test]
    fn a_clone_comes_after_its_source_wherever_it_is_written() {
        let text = "[disks]\nc.from_disk = 'b'\nb.from_disk = 'a'\na.from_disk = 'elsewhere'";
        assert_eq!(depths(text).unwrap(), [2, 1, 0]);
    }

    proptest::proptest! {
        #[test]
        fn any_web_of_clones_is_ordered_or_called_a_cycle(
            sources in proptest::collection::vec(0..12usize, 1..8),
        ) {
            let line = |(disk, source)| format!("disks.d{disk}.from_disk = 'd{source}'\n");
            let text: String = sources.iter().enumerate().map(line).collect();
            let source_of = |at: usize, _| sources.get(at).copied();
            let leads_out = |disk| (0..8).try_fold(disk, source_of).is_none();
            match depths(&text) {
                Ok(depths) => for (depth, source) in depths.iter().zip(&sources) {
                    assert_eq!(*depth, depths.get(*source).map_or(0, |above| above + 1));
                },
                Err(error) => {
                    assert!(error.contains("cycle") && !(0..sources.len()).all(leads_out));
                }
            }
        }
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_line_and_cause() {
        for (entry, cause) in [
            ("b.size = 10", "no unit"),
            ("b.sise = '1GiB'", "unknown key"),
            ("b.block = true", "no size"),
            ("b.from_disk = 'b'", "cycle"),
            ("b = { from_disk = 'a', from_snapshot = 's' }", "not both"),
        ] {
            let message = depths(&format!("[disks]\na.size = '1GiB'\n{entry}")).unwrap_err();
            assert!(
                message.contains("line 3") && message.contains(cause),
                "{message}"
            );
        }
    }
}
