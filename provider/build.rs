//! Compiles the API's schema without `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["diskward.proto"], ["proto"])?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("diskward.bin"), descriptors.encode_to_vec())?;

    // The server has a file of its own, so that its trait stays private and may gain methods.
    fs::create_dir_all(out_dir.join("server"))?;
    tonic_prost_build::configure()
        .build_client(false)
        .extern_path(".diskward.v1", "crate::proto")
        .out_dir(out_dir.join("server"))
        .compile_fds(descriptors.clone())?;

    // The messages are also the CLI's JSON, with times and states written for people.
    let mut builder = tonic_prost_build::configure()
        .build_server(false)
        .client_mod_attribute(".", "#[doc(hidden)]")
        .btree_map(".")
        .boxed(".diskward.v1.TaggedAnswer.answer.operation")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .enum_attribute(".", "#[non_exhaustive]")
        .enum_attribute(".", r#"#[serde(rename_all = "snake_case")]"#);
    for message in descriptors.file.iter().flat_map(|file| &file.message_type) {
        for field in &message.field {
            let writer = match field.type_name() {
                ".google.protobuf.Timestamp" => "json::time",
                ".diskward.v1.OperationState" => "json::word::<OperationState, _>",
                ".diskward.v1.AssetState" => "json::word::<AssetState, _>",
                _ => continue,
            };
            builder = builder.field_attribute(
                format!(".diskward.v1.{}.{}", message.name(), field.name()),
                format!(r#"#[serde(serialize_with = "{writer}")]"#),
            );
        }
    }
    builder.compile_fds(descriptors)?;
    Ok(())
}
