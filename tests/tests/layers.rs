//! Imports in `provider/src` point one way. `docs/architecture.md` draws the layers.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{Item, UseTree, Visibility, visit::Visit};

/// Each top-level module, with all that it may import.
const LAYERS: &[(&str, &str)] = &[
    ("cli", "serve client local proto host config model support"),
    (
        "serve",
        "front engine ledger local plugin rules host config metrics model proto support",
    ),
    (
        "front",
        "engine ledger plugin rules host config metrics model proto support",
    ),
    (
        "engine",
        "ledger plugin rules host config metrics model support",
    ),
    ("ledger", "config metrics model support"),
    ("plugin", "host config metrics model support"),
    ("local", "host model support"),
    ("rules", "model support"),
    ("host", "model support"),
    ("config", "model support"),
    ("metrics", "model support"),
    ("model", "support"),
    ("client", "proto support"),
    ("proto", ""),
    ("support", ""),
];

/// The folders of `rules`. Each imports only from those after it.
const RULES: [&str; 8] = [
    "reconcile",
    "schedule",
    "run",
    "data",
    "cluster",
    "publish",
    "volume",
    "core",
];

/// Libraries that only these top-level modules may name.
const CONFINED: &[(&str, &str)] = &[
    ("csi_proto", "local plugin"),
    ("rusqlite", "ledger"),
    ("procfs", "host"),
];

type ModPath = Vec<String>;

#[derive(Default)]
struct Module {
    /// Every path that it names, as written.
    uses: Vec<ModPath>,
    exports: Vec<ModPath>,
    defines: BTreeSet<String>,
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let name = match item {
            Item::Use(it) => {
                let paths = flatten(&it.tree);
                if !matches!(it.vis, Visibility::Inherited) {
                    self.exports.extend(paths.clone());
                }
                return self.uses.extend(paths);
            }
            Item::Mod(it) if it.ident == "tests" => return,
            Item::Const(it) => Some(&it.ident),
            Item::Enum(it) => Some(&it.ident),
            Item::Fn(it) => Some(&it.sig.ident),
            Item::Struct(it) => Some(&it.ident),
            Item::Trait(it) => Some(&it.ident),
            Item::Type(it) => Some(&it.ident),
            _ => None,
        };
        self.defines.extend(name.map(ToString::to_string));
        syn::visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names = path.segments.iter().map(|it| it.ident.to_string());
        self.uses.push(names.collect());
        syn::visit::visit_path(self, path);
    }
}

fn flatten(tree: &UseTree) -> Vec<ModPath> {
    match tree {
        UseTree::Path(it) => (flatten(&it.tree).into_iter())
            .map(|rest| [vec![it.ident.to_string()], rest].concat())
            .collect(),
        UseTree::Name(it) => vec![vec![it.ident.to_string()]],
        UseTree::Rename(it) => vec![vec![it.ident.to_string()]],
        UseTree::Glob(_) => vec![vec!["*".into()]],
        UseTree::Group(it) => it.items.iter().flat_map(flatten).collect(),
    }
}

struct Source(BTreeMap<ModPath, Module>);

impl Source {
    fn of(files: impl IntoIterator<Item = (String, String)>) -> Self {
        let parse = |(path, text): (String, String)| {
            let path = path.trim_end_matches(".rs").trim_end_matches("/mod");
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(&text).unwrap());
            (path.split('/').map(String::from).collect(), module)
        };
        Self(files.into_iter().map(parse).collect())
    }

    fn product() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../provider/src");
        let (mut files, mut pending) = (Vec::new(), vec![root.clone()]);
        while let Some(path) = pending.pop() {
            let name = path.strip_prefix(&root).unwrap().display().to_string();
            if path.is_dir() {
                pending.extend(fs::read_dir(path).unwrap().map(|it| it.unwrap().path()));
            } else if name.ends_with(".rs") && !name.contains("/tests") {
                assert!(
                    name.contains('/') || ["lib.rs", "main.rs"].contains(&name.as_str()),
                    "{name} is loose at the crate's root"
                );
                files.push((name, fs::read_to_string(path).unwrap()));
            }
        }
        Self::of(files.into_iter().filter(|(name, _)| name.contains('/')))
    }

    /// The file that defines what a path names, through any re-exports. `None` outside the crate.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<ModPath> {
        let mut at = from.to_vec();
        for (nth, name) in path.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(name)].concat();
            match name.as_str() {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" if path.len() > 1 => {}
                _ if self.0.contains_key(&child) && path.len() > 1 => at = child,
                _ if nth == 0 => return None,
                _ => return Some(self.exported(&at, name).unwrap_or(at)),
            }
        }
        Some(at)
    }

    fn exported(&self, by: &[String], name: &str) -> Option<ModPath> {
        self.0.get(by)?.exports.iter().find_map(|path| {
            let last = path.last().filter(|it| *it == name || *it == "*")?;
            let file = self.resolve(by, &path[..path.len() - usize::from(last == "*")])?;
            (last == name || self.0.get(&file)?.defines.contains(name)).then_some(file)
        })
    }

    /// Each import, as the two siblings that it leads between. A file may use what its own
    /// folder's `mod.rs` defines, and that its files.
    fn imports(&self) -> BTreeSet<(String, String)> {
        let mut imports = BTreeSet::new();
        for (from, module) in &self.0 {
            for to in module.uses.iter().filter_map(|it| self.resolve(from, it)) {
                if let Some(fork) = from.iter().zip(&to).position(|(a, b)| a != b) {
                    imports.insert((from[..=fork].join("/"), to[..=fork].join("/")));
                }
            }
        }
        imports
    }

    /// The imports that lie on a circle, or between two.
    fn circles(&self) -> BTreeSet<(String, String)> {
        let mut left = self.imports();
        loop {
            let (sources, targets): (BTreeSet<_>, BTreeSet<_>) = left.iter().cloned().unzip();
            let before = left.len();
            left.retain(|(from, to)| targets.contains(from) && sources.contains(to));
            if left.len() == before {
                return left;
            }
        }
    }
}

#[test]
fn no_files_or_folders_import_each_other_in_a_circle() {
    assert_eq!(Source::product().circles(), BTreeSet::new());
}

#[test]
fn a_circle_is_found_through_a_re_export_and_an_inline_path() {
    let source = |b: &str| {
        let files = [
            ("m/mod.rs", "mod a; mod b; pub use self::a::*;"),
            ("m/a.rs", "pub struct A; fn f() { crate::m::b::g() }"),
            ("m/b.rs", b),
        ];
        Source::of(files.map(|(name, text)| (name.into(), text.into())))
    };
    assert_eq!(source("pub fn g() {}").circles().len(), 0);
    assert_eq!(source("use super::A; pub fn g() {}").circles().len(), 2);
}

#[test]
fn each_layer_imports_only_those_below_it() {
    let mut wrong = Source::product().imports();
    let rank = |it: &str| RULES.iter().position(|name| it == format!("rules/{name}"));
    wrong.retain(|(from, to)| match from.contains('/') {
        true => rank(from) > rank(to),
        false => !(LAYERS.iter())
            .any(|(name, below)| name == from && below.split(' ').any(|it| it == to)),
    });
    assert_eq!(wrong, BTreeSet::new());
}

#[test]
fn some_libraries_stay_in_one_place_and_the_rules_do_no_io() {
    let mut wrong = BTreeSet::new();
    for (at, module) in Source::product().0 {
        for path in module.uses.iter().filter(|path| path.len() > 1) {
            let is_astray = (CONFINED.iter())
                .any(|(name, home)| path[0] == *name && !home.split(' ').any(|it| it == at[0]));
            let is_io = ["tokio", "tracing", "rustix"].contains(&&*path[0])
                || (path[0] == "std" && ["fs", "net", "process", "thread"].contains(&&*path[1]));
            if is_astray || (is_io && at[0] == "rules") {
                wrong.insert((at.join("/"), path.join("::")));
            }
        }
    }
    assert_eq!(wrong, BTreeSet::new());
}
