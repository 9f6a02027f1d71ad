//! Messages, clients and servers for the Container Storage Interface, version 1.13.
//!
//! Maps are ordered, so equal requests encode to equal bytes. `Debug` output
//! never shows `secrets` or `mount_flags`.
//!
//! This crate is a part of diskward. Its Rust items carry no compatibility promise.

macro_rules! redacted_debug {
    ($message:ty, $name:literal; $($shown:ident),*; $($hidden:ident),*) => {
        impl std::fmt::Debug for $message {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct($name)
                    $(.field(stringify!($shown), &self.$shown))*
                    $(.field(
                        stringify!($hidden),
                        &format_args!("<{} hidden>", self.$hidden.len()),
                    ))*
                    .finish()
            }
        }
    };
}

tonic::include_proto!("csi.v1");
include!(concat!(env!("OUT_DIR"), "/redacted.rs"));

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn debug_output_hides_secrets_and_mount_flags() {
        let mount = volume_capability::MountVolume {
            fs_type: "xfs".into(),
            mount_flags: vec!["password=hunter2".into()],
            ..Default::default()
        };
        let request = CreateVolumeRequest {
            name: "data".into(),
            secrets: [("token".into(), "hunter2".into())].into(),
            volume_capabilities: vec![VolumeCapability {
                access_type: Some(volume_capability::AccessType::Mount(mount)),
                access_mode: None,
            }],
            ..Default::default()
        };
        let shown = format!("{request:?} {request:#?}");
        assert!(shown.contains("data") && shown.contains("xfs"), "{shown}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn a_request_has_the_field_numbers_of_the_specification() {
        let request = CreateVolumeRequest {
            name: "a".into(),
            capacity_range: Some(CapacityRange {
                required_bytes: 5,
                limit_bytes: 0,
            }),
            ..Default::default()
        };
        assert_eq!(request.encode_to_vec(), [0x0a, 1, b'a', 0x12, 2, 0x08, 5]);
    }
}
