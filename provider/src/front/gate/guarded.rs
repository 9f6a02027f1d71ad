//! A connection that its listener's [`Budget`] can close.

use std::{
    io::{self, IoSlice},
    os::fd::AsRawFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{DropGuard, WaitForCancellationFutureOwned};
use tonic::transport::server::Connected;

use super::{Awaiting, Budget, Charge, LocalUser, Peer};

pub struct Guarded<Io> {
    io: Io,
    peer: Peer,
    closing: Pin<Box<WaitForCancellationFutureOwned>>,
    /// While the socket takes no more. Nothing is read then, or answers would pile up.
    blocked: Option<Charge>,
    /// After `io`, so that it is dropped later.
    _gone: DropGuard,
}

impl Budget {
    /// Takes a new connection, unless there is no room for it.
    pub async fn admit<Io: AsRawFd>(self: &Arc<Self>, io: Io) -> Option<Guarded<Io>> {
        let (peer, signals) = self.open(io.as_raw_fd()).await?;
        Some(Guarded {
            io,
            peer,
            closing: Box::pin(signals.closing.cancelled_owned()),
            blocked: None,
            _gone: signals.gone.drop_guard(),
        })
    }
}

impl<Io> Guarded<Io> {
    pub fn with_user(mut self, user: LocalUser) -> Self {
        self.peer.user = Some(user.into());
        self
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Arranges for a wake-up too, should it be closed later.
    fn check_open(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        match self.closing.as_mut().poll(context) {
            Poll::Ready(()) => Err(io::ErrorKind::ConnectionAborted.into()),
            Poll::Pending => Ok(()),
        }
    }

    fn note_write(
        &mut self,
        context: &mut Context<'_>,
        written: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if written.is_pending() {
            self.check_open(context)?;
            (self.blocked).get_or_insert_with(|| self.peer.charge(Awaiting::Reader, 1));
        } else if self.blocked.take().is_some() {
            // A read may have been put off.
            context.waker().wake_by_ref();
        }
        written
    }
}

impl<Io> Drop for Guarded<Io> {
    fn drop(&mut self) {
        self.peer.close();
    }
}

impl<Io: AsyncRead + Unpin> AsyncRead for Guarded<Io> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check_open(context)?;
        if self.blocked.is_some() {
            return Poll::Pending;
        }
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl<Io: AsyncWrite + Unpin> AsyncWrite for Guarded<Io> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write(context, bytes);
        self.note_write(context, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write_vectored(context, slices);
        self.note_write(context, written)
    }

    /// Without this, hyper would copy an answer and drop its charge.
    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

impl<Io> Connected for Guarded<Io> {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}
