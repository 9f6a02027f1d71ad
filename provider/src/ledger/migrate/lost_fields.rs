//! Putting back the fields that a member of format 1 drops when it rewrites a row.

use serde_json::Value;

/// A path to an object, some of its fields, and the fields beside them that they
/// describe. Once any of those has changed, they are stale.
type Kept = (&'static str, Names, Names);
type Names = &'static [&'static str];

/// Every field that format 1 lacks is here, unless only a request that needs format 2 sets it, or
/// it is about one attempt. An order's `provisional` must stay lost: the order may have been sent.
fn kept_in(table: &str) -> &'static [Kept] {
    match table {
        "assets" => &[
            ("", &["disk_size", "read_by", "growth"], &[]),
            ("", &["may_hold", "asked_size"], &["size"]),
            (
                "",
                &["node_expansion_guessed"],
                &["size", "node_expansion_due"],
            ),
            ("spec", &["secrets"], &[]),
        ],
        "aliases" => &[("request/destroy_disk", &["now"], &[])],
        "claims" => &[("", &["secrets", "may_be_deleted"], &[])],
        "findings" => &[("difference/missing", &["proven"], &[])],
        "intents" => &[
            ("", &["secrets"], &[]),
            ("progress", &["may_be_remade"], &[]),
            ("work/settle", &["deleted"], &["is_final"]),
            ("work/settle/order", &["any_size"], &[]),
            ("work/delete", &["was"], &[]),
            ("work/evict", &["is_loose"], &[]),
        ],
        "operations" => &[
            ("request/unpublish_disk", &["member"], &[]),
            ("request/destroy_disk", &["now"], &[]),
            ("", &["requested_by", "size", "source_disk"], &[]),
        ],
        "publications" => &[
            ("", &["caught_up", "repairs", "must_grow"], &[]),
            ("", &["troubles", "space"], &[]),
            ("", &["attach_stalled_at", "former_nodes"], &[]),
            ("", &["attached_read_only"], &["attach", "node_id"]),
            ("", &["stage_stale", "flags"], &["stage"]),
            ("targets/*", &["inherited", "stale"], &["mark"]),
            ("targets/*", &["fault", "is_guarded"], &["mark"]),
        ],
        // A member that has gone back to the earlier release has a new incarnation.
        "members" => &[
            ("", &["settings", "reports_mounts"], &["incarnation"]),
            ("", &["has_recorded_secrets"], &["incarnation"]),
        ],
        _ => &[],
    }
}

/// `kept` is the row as a member of format 2 last wrote it.
pub fn restore(table: &str, row: &mut Value, kept: &Value) {
    for (path, fields, described) in kept_in(table) {
        merge(row, kept, path, fields, described);
    }
    let evicted = "/work/evict/publication";
    if let (Some(row), Some(kept)) = (row.pointer_mut(evicted), kept.pointer(evicted)) {
        restore("publications", row, kept);
    }
}

fn merge(row: &mut Value, kept: &Value, path: &str, fields: Names, described: Names) {
    let Value::Object(row) = row else { return };
    if path.is_empty() {
        if described.iter().all(|it| row.get(*it) == kept.get(it)) {
            let values = fields.iter().filter_map(|it| Some((*it, kept.get(it)?)));
            for (field, value) in values {
                row.entry(field).or_insert_with(|| value.clone());
            }
        }
        return;
    }
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    // An asset's `spec` is left out if all that the writer knows of it is unset.
    if first == "spec" && kept.get(first).is_some() {
        row.entry(first).or_insert_with(|| serde_json::json!({}));
    }
    for (key, child) in row.iter_mut().filter(|it| first == "*" || it.0 == first) {
        merge(child, &kept[key], rest, fields, described);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_comes_back_unless_what_it_describes_has_changed() {
        let kept =
            json!({ "size": 1, "may_hold": 2, "disk_size": 3, "spec": { "secrets": "absent" } });
        let mut row = json!({ "size": 5 });
        restore("assets", &mut row, &kept);
        assert_eq!(
            row,
            json!({ "size": 5, "disk_size": 3, "spec": { "secrets": "absent" } })
        );

        let evict =
            |targets| json!({ "work": { "evict": { "publication": { "targets": targets } } } });
        let (up, down) = (
            json!({ "mark": "up", "inherited": true }),
            json!({ "mark": "down" }),
        );
        let mut row = evict(json!({ "0": { "mark": "up" }, "1": down }));
        restore("intents", &mut row, &evict(json!({ "0": up, "1": up })));
        assert_eq!(row, evict(json!({ "0": up, "1": down })));
    }
}
