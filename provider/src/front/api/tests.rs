//! Holds the schema to what has been promised, and the manual to the schema.

use std::{collections::BTreeSet, env, fs, path::PathBuf};

use prost::Message;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FileDescriptorProto, FileDescriptorSet,
    field_descriptor_proto::Label,
};
use strum::IntoEnumIterator;
use tonic::Status;

use super::errors;
use crate::{model::Reason, proto::DESCRIPTORS};

/// Set this variable to add what is new in the schema to the snapshot.
const EXTEND: &str = "EXTEND_API_SNAPSHOT";

fn file(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn schema() -> FileDescriptorProto {
    let files = FileDescriptorSet::decode(DESCRIPTORS).unwrap().file;
    let mut ours = files.into_iter().filter(|it| it.package() == "diskward.v1");
    ours.next().unwrap()
}

/// One line for each thing that a caller may depend on.
fn promises(schema: &FileDescriptorProto) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for service in &schema.service {
        for method in &service.method {
            let stream = |is| if is { "stream " } else { "" };
            lines.insert(format!(
                "rpc {}.{} ({}{}) returns ({}{})",
                service.name(),
                method.name(),
                stream(method.client_streaming()),
                method.input_type(),
                stream(method.server_streaming()),
                method.output_type(),
            ));
        }
    }
    add_types(&mut lines, "", &schema.message_type, &schema.enum_type);
    let short = |line: String| line.replace(".diskward.v1.", "");
    lines.into_iter().map(short).collect()
}

fn add_types(
    lines: &mut BTreeSet<String>,
    scope: &str,
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
) {
    for message in messages {
        let scope = format!("{scope}{}.", message.name());
        for field in &message.field {
            let form = match (field.label(), field.oneof_index) {
                (Label::Repeated, _) => "repeated ".to_owned(),
                _ if field.proto3_optional() => "optional ".to_owned(),
                (_, Some(at)) => format!("oneof {} ", message.oneof_decl[at as usize].name()),
                (_, None) => String::new(),
            };
            let kind = match field.type_name() {
                "" => format!("{:?}", field.r#type()).to_lowercase(),
                named => named.to_owned(),
            };
            let (name, number) = (field.name(), field.number());
            lines.insert(format!("field {scope}{name} = {number}: {form}{kind}"));
        }
        add_types(lines, &scope, &message.nested_type, &message.enum_type);
    }
    for values in enums {
        for value in &values.value {
            let (name, number) = (value.name(), value.number());
            lines.insert(format!("enum {scope}{}.{name} = {number}", values.name()));
        }
    }
}

#[test]
fn the_schema_only_grows() {
    let (now, path) = (promises(&schema()), file("proto/diskward.snapshot"));
    let snapshot = fs::read_to_string(&path).unwrap();
    let broken: Vec<_> = snapshot.lines().filter(|it| !now.contains(*it)).collect();
    assert!(
        broken.is_empty(),
        "callers depend on these; add something new instead: {broken:#?}"
    );
    if env::var_os(EXTEND).is_some() {
        fs::write(
            path,
            now.into_iter().map(|line| line + "\n").collect::<String>(),
        )
        .unwrap();
    } else {
        assert!(!snapshot.is_empty(), "run this test with {EXTEND}=1");
    }
}

#[test]
fn the_manual_has_every_call_and_every_reason_with_its_code() {
    let manual = fs::read_to_string(file("../docs/api.md")).unwrap();
    let rows: Vec<_> = manual.lines().filter(|it| it.starts_with("| `")).collect();
    for reason in Reason::iter() {
        let code = Status::from(reason.because("")).code();
        let start = format!("|`{reason}`|{code:?}|")
            .replace('_', "")
            .to_lowercase();
        let plain = |row: &&str| row.replace(['_', ' '], "").to_lowercase();
        assert!(
            rows.iter().map(plain).any(|row| row.starts_with(&start)),
            "docs/api.md has no row for {reason} with {code:?}"
        );
    }
    for method in schema().service.iter().flat_map(|service| &service.method) {
        let start = format!("| `{}` |", method.name());
        assert!(
            rows.iter().any(|row| row.starts_with(&start)),
            "docs/api.md has no row for {}",
            method.name()
        );
    }
}

#[test]
fn a_refusal_can_be_read_back_from_its_response_for_the_log() {
    let refusal = Reason::Busy.because("not now");
    let response = Status::from(refusal.clone()).into_http::<()>();
    assert_eq!(errors::refusal_in(&response), Some(&refusal));
}
