//! Making and mounting disks through the API, one request at a time.

use std::path::PathBuf;

use diskward::{
    client::Client,
    proto::{
        Operation, OperationState, PublishDisk, SubmitRequest, UnpublishDisk,
        submit_request::Request,
    },
};
use diskward_tests::harness::Sidecar;

use crate::{
    keys::KEYS,
    load::{self, RUNTIME},
};

const NAME: &str = "bench";

pub struct Holder(Client);

impl Holder {
    pub fn new(sidecar: &Sidecar) -> Self {
        let _inside = RUNTIME.enter();
        Self(Client::unix(sidecar.socket()).unwrap())
    }

    /// On the sidecar's only plugin, whichever that is. Returns the disk's name.
    pub fn create(&self) -> String {
        let name = KEYS.new_name();
        self.perform(load::create(name.clone(), "", true).request.unwrap());
        name
    }

    pub fn publish(&self, name: &str) -> PathBuf {
        let published = self.perform(Request::PublishDisk(PublishDisk {
            name: name.into(),
            holder: NAME.into(),
            ..Default::default()
        }));
        published.path.unwrap().into()
    }

    pub fn unpublish(&self, name: &str) {
        self.perform(Request::UnpublishDisk(UnpublishDisk {
            name: name.into(),
            holder: NAME.into(),
            ..Default::default()
        }));
    }

    fn perform(&self, request: Request) -> Operation {
        let submission = SubmitRequest {
            wait_ms: 60_000,
            request: Some(request),
            ..Default::default()
        };
        let operation = RUNTIME.block_on(self.0.submit(submission)).unwrap();
        assert_eq!(operation.state(), OperationState::Finished, "{operation:?}");
        operation
    }
}
