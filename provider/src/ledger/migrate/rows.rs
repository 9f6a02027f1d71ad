//! How a row's JSON differs between the formats.
//!
//! Format 1 has an asset's name wherever it has its id, and Mesos's disks have the name alone.
//! It calls annotations `labels`, and has no request for adopting a snapshot.

use serde_json::{Map, Value, json};
use uuid::Uuid;

use crate::ledger::connection::Fault;

pub type Fields = Map<String, Value>;

/// Gives an asset's id for its name, or its name for its id.
pub type LookUp<'a> = &'a dyn Fn(&str) -> Result<Option<String>, Fault>;

/// Where a row refers to an asset.
fn references(table: &str) -> &'static [&'static str] {
    match table {
        "assets" => &["source", "stall/order/item/*/source/asset"],
        "claims" => &["standing/held"],
        "findings" => &["difference/*/asset"],
        "publications" => &["disk"],
        "intents" => &[
            "asset",
            "work/create/item/*/source/asset",
            "work/settle/order/item/*/source/asset",
            "work/delete/stall/order/item/*/source/asset",
            "work/delete/was/held",
            "work/evict/publication/disk",
        ],
        _ => &[],
    }
}

/// Where a row has annotations.
fn annotated(table: &str) -> &'static [&'static str] {
    match table {
        "assets" => &[""],
        "operations" | "aliases" => &["request/create_disk", "request/create_scratch_disk"],
        _ => &[],
    }
}

/// The objects at a path, in which `*` stands for every key.
fn objects<'a>(value: &'a mut Value, path: &str) -> Vec<&'a mut Fields> {
    let Value::Object(fields) = value else {
        return Vec::new();
    };
    if path.is_empty() {
        return vec![fields];
    }
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    let children = fields.iter_mut();
    let children = children.filter(|(key, _)| first == "*" || *key == first);
    children.flat_map(|(_, it)| objects(it, rest)).collect()
}

fn rename(fields: &mut Fields, from: &str, to: &str) -> bool {
    let value = fields.remove(from);
    value.map(|it| fields.insert(to.to_owned(), it)).is_some()
}

/// The disk in a row of the table `mesos`, whose bodies are pairs of a key and a value.
fn mesos_disk<'a>(table: &str, row: &'a mut Value) -> Option<&'a mut Fields> {
    let is_disk = table == "mesos" && row["name"].as_str()?.starts_with("disk/");
    let value = row.pointer_mut("/body/1").filter(|_| is_disk)?;
    value.as_object_mut()
}

/// An asset's own id.
pub fn id(asset: &Value) -> Option<&str> {
    asset["at"]["id"].as_str()
}

/// Takes a row from format 1 to format 2, and says whether that changed it.
pub fn upgrade(table: &str, row: &mut Value, id_of_disk: LookUp<'_>) -> Result<bool, Fault> {
    let mut changed = false;
    let evicted = row.pointer("/work/evict/publication/disk/name").cloned();
    if let (Some(name), Some(eviction)) = (evicted, objects(row, "work/evict").pop()) {
        eviction.entry("name").or_insert(name);
    }
    for path in references(table) {
        for reference in objects(row, path) {
            changed |= reference.remove("name").is_some();
        }
    }
    for path in annotated(table) {
        for fields in objects(row, path) {
            changed |= rename(fields, "labels", "annotations");
        }
    }
    if let Some(request) = objects(row, "request").pop()
        && let Some(Value::Object(adoption)) = request.get_mut("adopt_disk")
        && let Some(Value::Object(origin)) = adoption.remove("snapshot")
    {
        adoption.extend(origin);
        adoption.remove("context");
        rename(adoption, "volume_id", "snapshot_id");
        changed |= rename(request, "adopt_disk", "adopt_snapshot");
    }
    if let Some(disk) = mesos_disk(table, row)
        && let Some(Value::String(name)) = disk.remove("name")
    {
        // The provider must still see that a disk which has gone was one of ours.
        let id = id_of_disk(&name)?.unwrap_or_else(|| Uuid::nil().to_string());
        disk.insert("asset".into(), id.into());
        changed = true;
    }
    Ok(changed)
}

/// Takes a row from format 2 to format 1. The id stands in for the name of an asset that has
/// gone, unless the `earlier` row knew it.
pub fn downgrade(
    table: &str,
    row: &mut Value,
    mut earlier: Value,
    name_of: LookUp<'_>,
) -> Result<(), Fault> {
    let mut known = Vec::new();
    for path in references(table) {
        known.extend(objects(&mut earlier, path).into_iter().map(|it| it.clone()));
    }
    let name = |id: Value| -> Result<Value, Fault> {
        let now = name_of(id.as_str().unwrap_or_default())?.map(Value::from);
        let was = known.iter().find(|it| it.get("id") == Some(&id));
        Ok(now.or_else(|| was?.get("name").cloned()).unwrap_or(id))
    };
    for path in references(table) {
        for reference in objects(row, path) {
            let id = reference.get("id").cloned().unwrap_or_default();
            reference.insert("name".into(), name(id)?);
        }
    }
    for path in annotated(table) {
        for fields in objects(row, path) {
            rename(fields, "annotations", "labels");
        }
    }
    // Only one that has ended can come here, from an import or a recovery.
    if let Some(request) = objects(row, "request").pop()
        && let Some(Value::Object(adoption)) = request.get_mut("adopt_snapshot")
    {
        let origin = json!({ "disk": adoption.remove("disk"), "size": adoption.remove("size") });
        adoption.extend([("snapshot".into(), origin), ("context".into(), json!({}))]);
        rename(adoption, "snapshot_id", "volume_id");
        rename(request, "adopt_snapshot", "adopt_disk");
    }
    if let Some(disk) = mesos_disk(table, row)
        && let Some(id @ Value::String(_)) = disk.remove("asset")
    {
        disk.insert("name".into(), name(id)?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_comes_back_the_same_and_a_users_map_is_left_alone() {
        let held = json!({ "kind": "disk", "id": "1", "name": "data" });
        let gone = json!({ "kind": "disk", "id": "2", "name": "old" });
        let order = json!({ "item": { "volume": { "source": { "asset": held } } } });
        let choice = json!({ "plugin": null });
        for (table, old, new) in [
            (
                "assets",
                json!({ "source": gone, "labels": held, "context": held }),
                json!({ "source": { "kind": "disk", "id": "2" }, "annotations": held, "context": held }),
            ),
            (
                "intents",
                json!({ "work": { "settle": { "order": order } } }),
                json!({ "work": { "settle": { "order": { "item": { "volume": { "source": { "asset": { "kind": "disk", "id": "1" } } } } } } } }),
            ),
            (
                "aliases",
                json!({ "request": { "adopt_disk": { "volume_id": "s", "choice": choice, "context": {}, "snapshot": { "disk": "data", "size": null } } } }),
                json!({ "request": { "adopt_snapshot": { "snapshot_id": "s", "choice": choice, "disk": "data", "size": null } } }),
            ),
            (
                "mesos",
                json!({ "name": "disk/x", "body": ["v", { "name": "data" }] }),
                json!({ "name": "disk/x", "body": ["v", { "asset": "1" }] }),
            ),
        ] {
            let mut row = old.clone();
            assert!(upgrade(table, &mut row, &|_| Ok(Some("1".into()))).unwrap());
            assert_eq!(row, new);
            let name_of = |id: &str| Ok((id == "1").then(|| "data".into()));
            downgrade(table, &mut row, old.clone(), &name_of).unwrap();
            assert_eq!(row, old);
        }
    }
}
