//! The messages of the agent's resource provider API, in their JSON form.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    id::{Id, MesosUuid},
    resource::{Kind, Resource},
};

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Event {
    Subscribed {
        subscribed: Subscribed,
    },
    ApplyOperation {
        apply_operation: Apply,
    },
    PublishResources {
        publish_resources: Publish,
    },
    AcknowledgeOperationStatus {
        acknowledge_operation_status: Acknowledge,
    },
    ReconcileOperations {
        reconcile_operations: Reconcile,
    },
    Teardown,
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Deserialize)]
pub struct Subscribed {
    pub provider_id: Id,
}

/// What needs an answer is read in two steps, so that it gets one even if it makes no sense.
#[derive(Debug, Deserialize)]
pub struct Apply {
    pub framework_id: Option<Id>,
    pub operation_uuid: MesosUuid,
    pub resource_version_uuid: Id,
    pub info: Value,
}

#[derive(Debug, Deserialize)]
pub struct Publish {
    pub uuid: MesosUuid,
    #[serde(default)]
    pub resources: Vec<Value>,
}

#[derive(Debug, Deserialize)]
pub struct Acknowledge {
    pub operation_uuid: MesosUuid,
    pub status_uuid: MesosUuid,
}

#[derive(Debug, Deserialize)]
pub struct Reconcile {
    #[serde(default)]
    pub operation_uuids: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Info {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Id>,
    #[serde(flatten)]
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Action {
    CreateDisk { create_disk: CreateDisk },
    DestroyDisk { destroy_disk: DestroyDisk },
    Reserve { reserve: Reserve },
    Unreserve { unreserve: Unreserve },
    Create { create: Volumes },
    Destroy { destroy: Volumes },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateDisk {
    pub source: Resource,
    pub target_type: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_profile: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DestroyDisk {
    pub source: Resource,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reserve {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source: Vec<Resource>,
    pub resources: Vec<Resource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unreserve {
    pub resources: Vec<Resource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volumes {
    pub volumes: Vec<Resource>,
}

impl Action {
    /// The resources that it names.
    pub fn resources(&self) -> &[Resource] {
        match self {
            Self::CreateDisk { create_disk } => std::slice::from_ref(&create_disk.source),
            Self::DestroyDisk { destroy_disk } => std::slice::from_ref(&destroy_disk.source),
            Self::Reserve { reserve } => &reserve.resources,
            Self::Unreserve { unreserve } => &unreserve.resources,
            Self::Create { create: it } | Self::Destroy { destroy: it } => &it.volumes,
        }
    }

    /// Whether the master and the agent apply it without waiting for us.
    pub fn is_speculative(&self) -> bool {
        !matches!(self, Self::CreateDisk { .. } | Self::DestroyDisk { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OperationState {
    #[serde(rename = "OPERATION_PENDING")]
    Pending,
    #[serde(rename = "OPERATION_FINISHED")]
    Finished,
    #[serde(rename = "OPERATION_FAILED")]
    Failed,
    #[serde(rename = "OPERATION_DROPPED")]
    Dropped,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub state: OperationState,
    /// A status that has one is sent until it is acknowledged.
    pub uuid: Option<MesosUuid>,
    pub operation_id: Option<Id>,
    pub agent_id: Id,
    pub resource_provider_id: Id,
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub converted_resources: Vec<Resource>,
}

/// An operation, as a snapshot lists it.
#[derive(Debug, Serialize)]
pub struct Listed {
    pub uuid: MesosUuid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub framework_id: Option<Id>,
    pub agent_id: Id,
    pub info: Info,
    pub latest_status: Status,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub statuses: Vec<Status>,
}

/// A call on an open subscription.
#[derive(Debug, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[expect(clippy::enum_variant_names, reason = "they are Mesos's names")]
pub enum Call {
    UpdateState {
        resource_version_uuid: MesosUuid,
        resources: Vec<Resource>,
        operations: Vec<Listed>,
    },
    UpdateOperationStatus {
        #[serde(skip_serializing_if = "Option::is_none")]
        framework_id: Option<Id>,
        operation_uuid: MesosUuid,
        status: Status,
    },
    UpdatePublishResourcesStatus {
        uuid: MesosUuid,
        status: &'static str,
    },
}

#[derive(Serialize)]
pub struct Envelope<'a> {
    pub r#type: &'static str,
    pub resource_provider_id: &'a Id,
    #[serde(flatten)]
    pub call: &'a Call,
}

/// Splits a RecordIO stream: a decimal length, a newline, and that many bytes.
#[derive(Default)]
pub struct Records(Vec<u8>);

impl Records {
    const MAX_BYTES: usize = 64 << 20;
    const MAX_DIGITS: usize = 20;

    /// Takes the next bytes, and returns the records that they complete.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, &'static str> {
        const MALFORMED: &str = "the stream is not RecordIO; check that this is a Mesos agent";
        self.0.extend(bytes);
        let (mut records, mut rest) = (Vec::new(), &self.0[..]);
        while let Some(end) = rest.iter().position(|byte| *byte == b'\n') {
            let length = (str::from_utf8(&rest[..end]).ok())
                .and_then(|digits| digits.parse().ok())
                .filter(|length| *length <= Self::MAX_BYTES)
                .ok_or(MALFORMED)?;
            let Some((record, after)) = rest[end + 1..].split_at_checked(length) else {
                break;
            };
            records.push(record.to_vec());
            rest = after;
        }
        if rest.len() > Self::MAX_DIGITS && !rest.contains(&b'\n') {
            return Err(MALFORMED);
        }
        self.0.drain(..self.0.len() - rest.len());
        Ok(records)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn records_do_not_depend_on_chunks(records: Vec<Vec<u8>>, chunk in 1..40usize) {
            let frame = |it: &Vec<u8>| [format!("{}\n", it.len()).as_bytes(), it].concat();
            let stream: Vec<u8> = records.iter().flat_map(frame).collect();
            let mut reader = Records::default();
            let read = stream.chunks(chunk).flat_map(|bytes| reader.feed(bytes).unwrap());
            prop_assert_eq!(read.collect::<Vec<_>>(), records);
        }
    }

    #[test]
    fn what_is_not_recordio_is_refused() {
        for bytes in ["<html>\n", "-1\n", "99999999999\n", &"1".repeat(30)] {
            assert!(
                Records::default().feed(bytes.as_bytes()).is_err(),
                "{bytes}"
            );
        }
    }
}
