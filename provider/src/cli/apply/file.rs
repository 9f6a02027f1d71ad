//! The file that `apply` reads.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    path::Path,
};

use super::plan::{DEFAULT_HOLDER, Mount, Wishes};
use crate::{
    cli::{disk, output::optional},
    config::{Error, Parts, Table, Value, file::Document},
    model::{
        AssetName, FileMode, HolderName, Map, MemberName, MountPoint, PluginName, ProfileName,
        Size, check_labels,
    },
    proto::{CreateDisk, PublishDisk, create_disk::Source},
};

const DEFAULT_KEYS: [&str; 8] = [
    "size",
    "profile",
    "plugin",
    "parameters",
    "block",
    "labels",
    "mutable_parameters",
    "protected",
];
const OWN_KEYS: [&str; 3] = ["from_snapshot", "from_disk", "mount"];
const MOUNT_KEYS: &[&str] = &["at", "holder", "owner", "mode", "read_only", "member"];

/// It has been checked whole. Its entries are read again when they are needed, a part at a time.
pub struct File {
    parts: Parts,
    pub outlines: Vec<Outline>,
    /// Those of `[defaults]`, which mark the disks that the file is about.
    pub labels: Map,
    /// Every mount, with its entry's index. `None` if no entry has that key.
    pub mounts: Option<Vec<(usize, Mount)>>,
}

/// What is kept of one `[disks.NAME]` table.
pub struct Outline {
    pub name: Box<str>,
    part: usize,
    /// How many clones of clones lead here. An entry is created after all shallower ones.
    pub depth: usize,
}

impl File {
    pub fn read(document: Document) -> Result<Self, Error> {
        let parts = Parts::new(document, "disks")?;
        let (mut outlines, mut labels, mut mounts) = (Vec::new(), Map::new(), None::<Vec<_>>);
        let mut clones = Vec::new();
        for part in 0..parts.count() {
            let read = each_entry(&parts, part, |Settings { create, wishes }, _| {
                let index = outlines.len();
                if let Some(Source::FromDisk(source)) = create.source {
                    clones.push((index, source));
                }
                if let Some(own) = wishes.mounts {
                    mounts
                        .get_or_insert_default()
                        .extend(own.into_iter().map(|it| (index, it)));
                }
                outlines.push(Outline {
                    name: create.name.into(),
                    part,
                    depth: 0,
                });
                Ok(())
            });
            labels = read.map_err(|error| parts.syntax_error().unwrap_or(error))?;
        }
        let mut file = Self {
            parts,
            outlines,
            labels,
            mounts,
        };
        file.check_directories()?;
        file.order(&clones).map(|()| file)
    }

    /// The entries at these indexes, which rise.
    pub fn entries(
        &self,
        indexes: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = Result<(usize, Settings), Error>> {
        let mut read = HashMap::new();
        indexes.map(move |index| {
            let Outline { name, part, .. } = &self.outlines[index];
            if !read.contains_key(&**name) {
                read.clear();
                each_entry(&self.parts, *part, |entry, _| {
                    read.insert(entry.create.name.clone(), entry);
                    Ok(())
                })?;
            }
            let entry = read.remove(&**name).map(|it| (index, it));
            entry.ok_or_else(|| {
                self.error(index, "it cannot be read again; this is a bug in diskward")
            })
        })
    }

    /// An error at the line of an entry.
    pub fn error(&self, index: usize, problem: impl Display) -> Error {
        let Outline { name, part, .. } = &self.outlines[index];
        // The visit ends with the error, at the entry that it is about.
        let found = each_entry(
            &self.parts,
            *part,
            |Settings { create, .. }, place| match *create.name == **name {
                true => Err(place.error(&problem)),
                false => Ok(()),
            },
        );
        (found.err()).unwrap_or_else(|| self.parts.get(*part).error(None, problem.to_string()))
    }

    /// Sets the depths. `clones` has the index of each clone, and the name of its source.
    fn order(&mut self, clones: &[(usize, String)]) -> Result<(), Error> {
        let mut indexes = HashMap::<_, _>::from_iter(clones.iter().map(|it| (it.1.as_str(), None)));
        for (index, outline) in self.outlines.iter().enumerate() {
            if let Some(wanted) = indexes.get_mut(&*outline.name) {
                *wanted = Some(index);
            }
        }
        // The clones whose sources are in the file, until their depths are known.
        let listed = clones
            .iter()
            .filter_map(|(at, source)| Some((*at, indexes[source.as_str()]?)));
        let mut sources = BTreeMap::from_iter(listed);
        while let Some(first) = sources.first_key_value().map(|(at, source)| (*at, *source)) {
            let next = |(_, at): &(usize, usize)| Some((*at, *sources.get(at)?));
            let chain =
                Vec::from_iter(std::iter::successors(Some(first), next).take(sources.len() + 1));
            if chain.len() > sources.len() {
                let problem =
                    "the from_disk keys form a cycle; one of these disks needs another source";
                return Err(self.error(first.0, problem));
            }
            for (at, source) in chain.into_iter().rev() {
                self.outlines[at].depth = self.outlines[source].depth + 1;
                sources.remove(&at);
            }
        }
        Ok(())
    }

    /// Two disks on one member cannot be mounted at the same directory, or one within the other.
    fn check_directories(&self) -> Result<(), Error> {
        let mut taken = BTreeMap::<&Path, Vec<&Mount>>::new();
        let mounts = || self.mounts.iter().flatten();
        for (_, mount) in mounts().filter(|(_, it)| !it.publish.at.is_empty()) {
            taken
                .entry(mount.publish.at.as_ref())
                .or_default()
                .push(mount);
        }
        for (index, mount) in mounts() {
            let above = Path::new(&mount.publish.at)
                .ancestors()
                .filter_map(|it| taken.get(it));
            let clashes =
                |it: &&&Mount| it.publish.name != mount.publish.name && !it.is_apart_from(mount);
            if let Some(Mount { publish: other, .. }) = above.flatten().find(clashes) {
                let (at, disk) = (&other.at, &other.name);
                return Err(self.error(
                    *index,
                    format!(
                        "{at} is the directory of disk {disk}; choose one that is not that or in it"
                    ),
                ));
            }
        }
        Ok(())
    }
}

/// Visits a part's entries, each with where it was written. Returns the default labels.
fn each_entry(
    parts: &Parts,
    part: usize,
    mut visit: impl FnMut(Settings, &Value<'_>) -> Result<(), Error>,
) -> Result<Map, Error> {
    let document = parts.get(part);
    let toml = document.toml()?;
    let root = toml.table(&["defaults", "disks"])?;
    let defaults = root.get("defaults", |it| it.table(&DEFAULT_KEYS))?;
    // A mistake there is one even if no entry relies on it.
    let defaults = defaults
        .map(|it| settings(&it, &Settings::default()))
        .transpose()?
        .unwrap_or_default();
    let keys = [&DEFAULT_KEYS[..], &OWN_KEYS].concat();
    for (name, place) in root.get_or_default("disks", Value::entries::<AssetName>)? {
        visit(entry(&name, &place.table(&keys)?, &defaults)?, &place)?;
    }
    Ok(defaults.create.labels)
}

/// What an entry says, or the defaults.
#[derive(Clone, Default)]
pub struct Settings {
    pub create: CreateDisk,
    pub wishes: Wishes,
}

/// A table's keys, over `base`. Maps are merged key by key.
fn settings(table: &Table<'_>, base: &Settings) -> Result<Settings, Error> {
    let Settings {
        mut create,
        mut wishes,
    } = base.clone();
    table.set(
        "size",
        |it| it.size().map(Size::bytes),
        &mut create.size_bytes,
    )?;
    table.set(
        "profile",
        |it| Ok(it.parse::<ProfileName>()?.to_string()),
        &mut create.profile,
    )?;
    table.set(
        "plugin",
        |it| Ok(it.parse::<PluginName>()?.to_string()),
        &mut create.plugin,
    )?;
    table.set("block", Value::boolean, &mut create.block)?;
    table.set(
        "protected",
        |it| it.boolean().map(Some),
        &mut wishes.protected,
    )?;
    create
        .parameters
        .extend(table.get_or_default("parameters", Value::parameters)?);
    wishes
        .mutable_parameters
        .extend(table.get_or_default("mutable_parameters", Value::parameters)?);
    if let Some(labels) = table.get("labels", Value::map)? {
        create.labels.extend(labels);
        check_labels(&create.labels).map_err(|why| table.error("labels", why))?;
        wishes.labels = Some(create.labels.clone());
    }
    Ok(Settings { create, wishes })
}

fn entry(name: &AssetName, table: &Table<'_>, defaults: &Settings) -> Result<Settings, Error> {
    let from_snapshot = table.get("from_snapshot", Value::parse)?;
    let from_disk = table.get("from_disk", Value::parse)?;
    if from_snapshot.is_some() && from_disk.is_some() {
        return Err(table.error("from_disk", "give from_snapshot or from_disk, not both"));
    }
    let source = disk::source(from_snapshot, from_disk);
    let Settings {
        mut create,
        mut wishes,
    } = match source {
        // A copy takes after its source.
        Some(_) => {
            let labels = defaults.create.labels.clone();
            let create = CreateDisk {
                labels,
                source,
                ..Default::default()
            };
            let wishes = defaults.wishes.clone();
            settings(table, &Settings { create, wishes })?
        }
        None => settings(table, defaults)?,
    };
    if create.size_bytes == 0 && create.source.is_none() {
        return Err(table.error("size", "it has no size; add a line like size = \"10GiB\""));
    }
    create.name = name.to_string();
    wishes.mounts = table.get("mount", |it| mounts(name, it))?;
    let needs_files = |Mount { publish: it, .. }: &Mount| {
        [&it.at, &it.owner, &it.mode]
            .iter()
            .any(|it| !it.is_empty())
    };
    if create.block && wishes.mounts.iter().flatten().any(needs_files) {
        return Err(table.error("mount", "a block disk takes no at, owner or mode"));
    }
    Ok(Settings { create, wishes })
}

fn mounts(disk: &AssetName, value: &Value<'_>) -> Result<Vec<Mount>, Error> {
    let mut mounts: Vec<Mount> = Vec::new();
    for item in value.items() {
        let table = item.table(MOUNT_KEYS)?;
        let holder = table.get("holder", Value::parse::<HolderName>)?;
        let publish = PublishDisk {
            name: disk.to_string(),
            holder: holder.map_or(DEFAULT_HOLDER.to_owned(), |it| it.to_string()),
            read_only: table.get_or_default("read_only", Value::boolean)?,
            at: optional(&table.get("at", Value::parse::<MountPoint>)?),
            owner: table.get_or_default("owner", Value::word)?,
            mode: optional(&table.get("mode", Value::parse::<FileMode>)?),
            until_exit: false,
        };
        let member = table.get("member", Value::parse::<MemberName>)?;
        let mount = Mount { publish, member };
        if mounts
            .iter()
            .any(|it| it.publish.holder == mount.publish.holder && !it.is_apart_from(&mount))
        {
            return Err(item.error("two mounts have the same holder; give each its own"));
        }
        mounts.push(mount);
    }
    Ok(mounts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn depths(text: &str) -> Result<Vec<usize>, String> {
        let document = Document::decode("f.toml".as_ref(), text.as_bytes()).unwrap();
        let file = File::read(document).map_err(|error| error.to_string())?;
        Ok(file.outlines.iter().map(|it| it.depth).collect())
    }

    #[test]
    fn a_clone_comes_after_its_source_wherever_it_is_written() {
        let text = "[disks]\nc.from_disk = 'b'\nb.from_disk = 'a'\na.from_disk = 'elsewhere'";
        assert_eq!(depths(text).unwrap(), [2, 1, 0]);
    }

    #[test]
    fn a_bracket_that_swallows_the_defaults_is_the_error() {
        let entries: String = (0..300).map(|n| format!("[disks.d{n}]\n")).collect();
        let error = depths(&format!(
            "{entries}labels = {{ a = 'b'\n[defaults]\nsize = '1MiB'"
        ))
        .unwrap_err();
        assert!(
            error.starts_with("f.toml, line 30") && error.contains("not valid TOML"),
            "{error}"
        );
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
