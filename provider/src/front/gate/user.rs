//! The process at the other end of a unix socket, as the kernel names it.

use std::time::Duration;
use tokio::{net::unix::UCred, sync::OnceCell};

use crate::{
    host::{self, accounts},
    model::Text,
};

pub struct LocalUser {
    uid: u32,
    /// `None` if it is in a namespace whose processes we cannot see.
    pub pid: Option<u32>,
    name: OnceCell<Text>,
}

impl LocalUser {
    pub fn new(peer: UCred) -> Self {
        Self {
            uid: peer.uid(),
            pid: peer
                .pid()
                .and_then(|it| it.try_into().ok())
                .filter(|it| *it != 0),
            name: OnceCell::new(),
        }
    }

    /// Whether it could do to the machine by itself whatever the sidecar can.
    pub fn is_privileged(&self) -> bool {
        self.uid == 0 || self.uid == rustix::process::geteuid().as_raw()
    }

    /// A directory server that is slow to answer costs the name, and not the request.
    pub async fn name(&self) -> Text {
        let uid = self.uid;
        let look_up = async || {
            let name = host::blocking_for(Duration::from_secs(2), move || accounts::user_name(uid));
            Text::new(name.await.unwrap_or_else(|_| format!("uid {uid}")))
        };
        self.name.get_or_init(look_up).await.clone()
    }
}
