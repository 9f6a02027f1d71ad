//! Mesos's resource arithmetic, on plain JSON.

use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct Totals(pub Vec<Value>);

/// A resource's size.
pub fn mib(resource: &Value) -> f64 {
    (resource["scalar"]["value"].as_f64().unwrap() * 1000.0).round() / 1000.0
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn without(value: &Value, paths: &[(&str, &str)]) -> Value {
    let mut value = value.clone();
    for (parent, key) in paths {
        if let Some(Value::Object(parent)) = value.pointer_mut(parent) {
            parent.remove(*key);
        }
    }
    value
}

fn shape(resource: &Value) -> Value {
    let ignored = [("", "scalar"), ("", "allocation_info"), ("/disk", "volume")];
    without(resource, &ignored)
}

fn is_pool(resource: &Value) -> bool {
    resource["disk"]["source"]["id"].is_null()
}

impl Totals {
    pub fn add(&mut self, resource: &Value) {
        let merges = |held: &&mut Value| is_pool(held) && shape(held) == shape(resource);
        match self.0.iter_mut().find(merges) {
            _ if mib(resource) <= 0.0 => {}
            Some(pool) => pool["scalar"]["value"] = json!(mib(pool) + mib(resource)),
            None => self.0.push(without(resource, &[("", "allocation_info")])),
        }
    }

    /// False, with nothing changed, if any of `from` is not there.
    pub fn convert(&mut self, from: &[Value], to: &[Value]) -> bool {
        let mut next = self.clone();
        for resource in from {
            let holds = |held: &&mut Value| {
                let enough =
                    mib(held) == mib(resource) || is_pool(held) && mib(held) > mib(resource);
                enough && shape(held) == shape(resource)
            };
            let Some(held) = next.0.iter_mut().find(holds) else {
                return false;
            };
            held["scalar"]["value"] = json!(mib(held) - mib(resource));
        }
        next.0.retain(|held| mib(held) > 0.0);
        to.iter().for_each(|resource| next.add(resource));
        *self = next;
        true
    }
}

/// What an operation consumes and, if it is speculative, what that becomes.
pub fn conversion(info: &Value) -> Option<(Vec<Value>, Option<Vec<Value>>)> {
    let kind = info["type"].as_str()?;
    let payload = &info[kind.to_lowercase()];
    let unreserved = |resource: &Value| {
        let mut resource = resource.clone();
        resource["reservations"].as_array_mut().and_then(Vec::pop);
        match list(&resource["reservations"]) {
            [] => without(&resource, &[("", "reservations")]),
            _ => resource,
        }
    };
    let plain = |it: &Value| {
        without(
            it,
            &[
                ("/disk", "persistence"),
                ("/disk", "volume"),
                ("", "shared"),
            ],
        )
    };
    let all = |key: &str| list(&payload[key]).to_vec();
    let each = |key: &str, change: &dyn Fn(&Value) -> Value| all(key).iter().map(change).collect();
    Some(match kind {
        "CREATE_DISK" | "DESTROY_DISK" => (vec![payload.get("source")?.clone()], None),
        "RESERVE" if payload["source"].is_array() => (all("source"), Some(all("resources"))),
        "RESERVE" => (each("resources", &unreserved), Some(all("resources"))),
        "UNRESERVE" => (all("resources"), Some(each("resources", &unreserved))),
        "CREATE" => (each("volumes", &plain), Some(all("volumes"))),
        "DESTROY" => (all("volumes"), Some(each("volumes", &plain))),
        _ => return None,
    })
}
