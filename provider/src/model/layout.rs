//! Ids that name a directory. Many ids can name the same one, so ids alone do not tell
//! such a driver's volumes apart.

use super::{BackendId, CsiName, Map};

const SEPARATOR: char = '#';

/// The leading parts of an id: the key that each has in the volume's context, and what the id
/// leaves off the front of its value. The last is the volume's own directory, and those before
/// it say which share that is in. The volume's name and what a delete does may follow.
#[derive(Clone, Copy, Debug)]
pub struct Layout(pub &'static [(&'static str, &'static str)]);

/// Where a volume's data is, spelled one way.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Directory {
    pub host: String,
    /// Every component has a `/` after it, so a directory is a prefix of those within it.
    pub path: String,
}

/// What the driver does to a directory when its volume is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum OnDelete {
    #[default]
    Erase,
    /// Renames it. Doing that a second time fails, or replaces the first archive.
    Archive,
    Retain,
}

fn components(path: &str) -> impl Iterator<Item = &str> {
    (path.split(['/', '\\'])).filter(|name| !matches!(*name, "" | "."))
}

impl Layout {
    fn parts(self, id: &BackendId) -> impl Iterator<Item = &str> {
        id.as_str().split(SEPARATOR).take(self.0.len())
    }

    /// Case is ignored, as some servers do.
    pub fn directory(self, id: &BackendId) -> Directory {
        let mut names = self.parts(id).flat_map(components).map(str::to_lowercase);
        let has_host = self.0.len() > 1;
        Directory {
            host: has_host.then(|| names.next()).flatten().unwrap_or_default(),
            path: names.map(|name| name + "/").collect(),
        }
    }

    /// The directory within the share. `None` if the id names the whole share, or nothing.
    pub fn subdirectory(self, id: &BackendId) -> Option<&str> {
        let own = self.parts(id).nth(self.0.len().checked_sub(1)?)?;
        let climbs = self.parts(id).flat_map(components).any(|name| name == "..");
        (components(own).next().is_some() && !climbs).then_some(own)
    }

    pub fn on_delete(self, id: &BackendId) -> OnDelete {
        let word = id.as_str().split(SEPARATOR).nth(self.0.len() + 1);
        word.and_then(|word| word.parse().ok()).unwrap_or_default()
    }

    /// The id of the same directory, for a delete that does this.
    pub fn with_on_delete(self, id: &BackendId, action: OnDelete) -> String {
        let parts: Vec<_> = self.parts(id).collect();
        format!(
            "{}{SEPARATOR}{SEPARATOR}{action}",
            parts.join(&SEPARATOR.to_string())
        )
    }

    /// An id for the directory that these values name.
    pub fn id(self, value_of: impl Fn(&str) -> String) -> Option<BackendId> {
        let parts: Vec<_> = self.0.iter().map(|(key, _)| value_of(key)).collect();
        BackendId::new(&parts.join(&SEPARATOR.to_string()))
    }

    /// The part of a volume's context that its id gives.
    pub fn context(self, id: &BackendId) -> Map {
        let parts = self.0.iter().zip(self.parts(id));
        let entry = |((key, front), part): (&(&str, &str), &str)| {
            let rest = part.trim_start_matches('/');
            ((*key).to_owned(), format!("{front}{rest}"))
        };
        parts.map(entry).collect()
    }

    /// Whether the id is made from this parameter's value.
    pub fn has_key(self, key: &str) -> bool {
        self.0.iter().any(|(its, _)| its.eq_ignore_ascii_case(key))
    }

    /// Whether a value would come back from an id as something else.
    pub fn garbles(value: &str) -> bool {
        value.contains(SEPARATOR) || components(value).any(|name| name == "..")
    }

    pub fn is_same_value(a: &str, b: &str) -> bool {
        components(a).eq(components(b))
    }

    /// How an id is written, for a message.
    pub fn pattern(self) -> String {
        let keys: Vec<_> = self.0.iter().map(|(key, _)| key.to_uppercase()).collect();
        keys.join(&SEPARATOR.to_string())
    }
}

impl Directory {
    /// Whether erasing this would erase all of the other, if they are on one server.
    pub fn contains(&self, other: &Self) -> bool {
        other.path.starts_with(&self.path)
    }
}

/// How a driver's ids compare. Without a layout, each id is a volume of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Naming(pub Option<Layout>);

impl Naming {
    /// Whether two ids are one volume's. A server has many names, so those count only if
    /// the directory's own name could be on another server too.
    pub fn is_same(self, a: &BackendId, b: &BackendId) -> bool {
        let were_made_apart = || {
            let names = [a, b].map(|id| CsiName::generated_in(id.as_str()));
            matches!(names, [Some(a), Some(b)] if a != b)
        };
        let is_one_directory = |(a, b): (Directory, Directory)| {
            a.path == b.path && (a.host == b.host || CsiName::generated_in(&a.path).is_some())
        };
        a == b
            || (self.0.is_some()
                && !were_made_apart()
                && self.directories(a, b).is_some_and(is_one_directory))
    }

    /// Whether deleting one could erase files in the other's directory.
    pub fn erases(self, deleted: &BackendId, other: &BackendId) -> bool {
        let (Some(layout), Some((ours, theirs))) = (self.0, self.directories(deleted, other))
        else {
            return false;
        };
        // What we made is ours to delete, even within another's directory.
        let is_ours = components(&ours.path)
            .last()
            .and_then(CsiName::generated_in)
            .is_some();
        layout.on_delete(deleted) != OnDelete::Retain
            && (ours.contains(&theirs) || (!is_ours && theirs.contains(&ours)))
    }

    fn directories(self, a: &BackendId, b: &BackendId) -> Option<(Directory, Directory)> {
        let layout = self.0?;
        let of = |id| layout.subdirectory(id).map(|_| layout.directory(id));
        of(a).zip(of(b))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Quirks;

    fn layout(driver: &str) -> Layout {
        Quirks::of(driver).layout.unwrap()
    }

    fn id(text: &str) -> BackendId {
        BackendId::new(text).unwrap()
    }

    #[test]
    fn every_spelling_of_a_directory_is_the_same_one() {
        let nfs = layout("nfs.csi.k8s.io");
        let plain = nfs.directory(&id("nas#export#a/b##"));
        for spelling in [
            "nas#export#a/b",
            "nas#export#a/b#",
            "nas#export#a/b#any#archive",
            "NAS#/export/#a//./b/",
            "nas#export/a#b",
            "nas##export/a/b",
            "nas/export/a/b",
        ] {
            assert_eq!(nfs.directory(&id(spelling)), plain, "{spelling}");
        }
        let smb = layout("smb.csi.k8s.io");
        assert_eq!(smb.directory(&id("nas/export#a/b#name#")), plain);
        assert!(nfs.directory(&id("nas#export#a")).contains(&plain));
        assert!(!nfs.directory(&id("nas#export#a/bc")).contains(&plain));
        assert!(!plain.contains(&nfs.directory(&id("nas#export#a/bc"))));
    }

    #[test]
    fn a_delete_reaches_further_than_the_same_volume() {
        let nfs = Naming(Some(layout("nfs.csi.k8s.io")));
        let spell = |text: &str| {
            let name = |letter: &str| format!("dw-{}", letter.repeat(25));
            id(&text.replace('A', &name("a")).replace('B', &name("b")))
        };
        for (a, b, is_same, erases) in [
            ("s#e#d", "s#e#d##", true, true),
            ("s#e#d##retain", "s#e#d", true, false),
            ("other#e#d", "s#e#d", false, true),
            ("other#e#A", "s#e#A##", true, true),
            ("s#e#d#A#", "s#e#d#B#", false, true),
            ("s#e#d", "s#e#d/A", false, true),
            ("s#e#d/A", "s#e#d", false, false),
            ("s#e#A/d", "s#e#A", false, true),
            ("s#e#d", "vol-1", false, false),
        ] {
            let (a, b) = (spell(a), spell(b));
            assert_eq!(
                (nfs.is_same(&a, &b), nfs.erases(&a, &b)),
                (is_same, erases),
                "{a} {b}"
            );
        }
    }

    #[test]
    fn the_whole_share_is_no_subdirectory() {
        let nfs = layout("nfs.csi.k8s.io");
        assert_eq!(nfs.subdirectory(&id("s#e#d#n#")), Some("d"));
        for whole in ["s#e", "s#e##n#", "s#e#.#n#", "s#e#/", "s#e#d/..", "thing"] {
            assert_eq!(nfs.subdirectory(&id(whole)), None, "{whole}");
        }
    }

    #[test]
    fn an_id_gives_the_context_and_what_a_delete_does() {
        let (smb, id) = (layout("smb.csi.k8s.io"), id("nas/files#team#name#Retain"));
        let context = [("source", "//nas/files"), ("subDir", "team")];
        assert_eq!(
            smb.context(&id),
            context.map(|(k, v)| (k.into(), v.into())).into()
        );
        assert_eq!(smb.on_delete(&id), OnDelete::Retain);
    }
}
