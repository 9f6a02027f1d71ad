//! Compiles `csi.proto` without `protoc`, and replaces the derived `Debug` of
//! every message that has a sensitive field.

use std::{env, error::Error, fmt::Write, fs, path::PathBuf};

use prost_types::DescriptorProto;

const SENSITIVE_FIELDS: [&str; 2] = ["secrets", "mount_flags"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["csi.proto"], ["proto"])?;

    let mut redaction = Redaction::default();
    for file in descriptors.file.iter().filter(|f| f.package() == "csi.v1") {
        for message in &file.message_type {
            redaction.visit(message, ".csi.v1", "")?;
        }
    }
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("redacted.rs"), redaction.code)?;

    tonic_prost_build::configure()
        .btree_map(".")
        // A server need not spell out the calls that it lacks.
        .generate_default_stubs(true)
        .skip_debug(redaction.messages)
        .compile_fds(descriptors)?;
    Ok(())
}

/// Found from the schema, so that a message added later cannot be overlooked.
#[derive(Default)]
struct Redaction {
    messages: Vec<String>,
    code: String,
}

impl Redaction {
    fn visit(&mut self, message: &DescriptorProto, scope: &str, module: &str) -> std::fmt::Result {
        let name = message.name();
        let full_name = format!("{scope}.{name}");
        let (hidden, shown): (Vec<_>, Vec<_>) = message
            .field
            .iter()
            .map(|field| field.name())
            .partition(|field| SENSITIVE_FIELDS.contains(field));
        if !hidden.is_empty() {
            let (shown, hidden) = (shown.join(", "), hidden.join(", "));
            writeln!(
                self.code,
                "redacted_debug!({module}{name}, {name:?}; {shown}; {hidden});"
            )?;
            self.messages.push(full_name.clone());
        }
        let module = format!("{module}{}::", snake_case(name));
        for nested in &message.nested_type {
            self.visit(nested, &full_name, &module)?;
        }
        Ok(())
    }
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}
