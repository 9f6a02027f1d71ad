//! The stand-in's rules, against what real Mesos survived and what it did not.

use std::{fs, path::PathBuf};

use diskward_tests::mesos::{Abort, Model};
use serde_json::{Value, json};
use strum::VariantArray;

fn fixtures() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("fixtures/mesos")
}

fn replay(name: &str) -> Result<(), Abort> {
    let (mut model, mut provider) = (Model::default(), String::new());
    for line in fs::read_to_string(fixtures().join(name)).unwrap().lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        let body = &line["body"];
        if let Some(id) = body["subscribed"]["provider_id"]["value"].as_str() {
            provider = id.to_owned();
        }
        match (line["dir"].as_str().unwrap(), body["type"].as_str()) {
            _ if line["status"].as_u64() >= Some(400) => {}
            ("event", _) => model.event(&provider, body)?,
            (_, Some("SUBSCRIBE")) if name.contains("subscribe-twice") => {}
            (_, Some("SUBSCRIBE")) => model.disconnect(&provider),
            _ => model.call(body)?,
        }
    }
    for (file, event) in [
        ("operation-after", "APPLY_OPERATION"),
        ("acknowledgement-after", "ACKNOWLEDGE_OPERATION_STATUS"),
    ] {
        if name.contains(file) {
            model.disconnect(&provider);
            model.event(&provider, &json!({ "type": event }))?;
        }
    }
    Ok(())
}

#[test]
fn the_stand_in_survives_what_mesos_survived() {
    let names = fs::read_dir(fixtures()).unwrap();
    let names = names.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> = names.filter(|name| name.ends_with(".jsonl")).collect();
    assert_eq!(names.len(), 35);
    for name in names {
        assert_eq!(replay(&name), Ok(()), "{name}");
    }
}

#[test]
fn the_stand_in_dies_of_everything_that_killed_mesos() {
    use Abort::*;
    let deaths = [
        ("short-operation-uuid", InvalidOperationUuid),
        ("v7-operation-uuid", InvalidOperationUuid),
        ("nil-operation-uuid", InvalidOperationUuid),
        (
            "latest-status-without-provider",
            LatestStatusWithoutProvider,
        ),
        ("legacy-role", LegacyField),
        ("operation-of-unknown-type", UnlistableOperation),
        ("operation-without-resources", UnlistableOperation),
        ("operation-of-another-provider", UnlistableOperation),
        ("source-missing-from-totals", SourceMissing),
        ("mount-without-root", UnusableVolume),
        ("block-volume-in-task", UnusableVolume),
        ("subscribe-twice", SubscribedTwice),
        ("operation-after-disconnect", EventAfterDisconnect),
        ("acknowledgement-after-disconnect", EventAfterDisconnect),
        ("operation-without-agent-id", OperationWithoutAgent),
        ("operation-without-framework-id", OperationWithoutFramework),
        ("invented-operation", InventedOperation),
        ("result-without-allocation-info", AllocationMissing),
        ("operation-without-allocation-info", AllocationMissing),
        ("result-smaller-than-source", SizeChanged),
    ];
    for (name, abort) in deaths {
        assert_eq!(
            replay(&format!("aborts/{name}.jsonl")),
            Err(abort),
            "{name}"
        );
    }
    for rule in Abort::VARIANTS {
        assert!(deaths.iter().any(|(_, abort)| abort == rule), "{rule:?}");
    }
}
