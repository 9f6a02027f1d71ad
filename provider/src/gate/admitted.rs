//! The limit on connections, for the front ends that speak plain HTTP.

use std::{io, os::fd::AsRawFd, sync::Arc};

use axum::serve::Listener;

use super::Gate;

/// A listener that closes the connections which the gate does not admit.
pub struct Admitted<L>(pub L, pub Arc<Gate>);

impl<L: Listener<Io: AsRawFd>> Listener for Admitted<L> {
    type Io = L::Io;
    type Addr = L::Addr;

    async fn accept(&mut self) -> (L::Io, L::Addr) {
        loop {
            let (connection, peer) = self.0.accept().await;
            if self.1.admits(&connection) {
                return (connection, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<L::Addr> {
        self.0.local_addr()
    }
}
