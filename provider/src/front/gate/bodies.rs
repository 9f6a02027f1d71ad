//! Requests and answers, charged to their connection for as long as they are in memory.

use std::pin::pin;

use http_body_util::BodyExt;
use hyper::{
    body::{Body, Bytes},
    http::request::Parts,
};

use super::{Awaiting, Charge, Peer};

/// About what the HTTP libraries keep for a call, beside its bytes.
pub const CALL_BYTES: usize = 4 << 10;

/// Reads a request's body, and charges only for what has arrived. If the body is longer than
/// `limit`, reading stops somewhere past that.
pub async fn receive<B: Body<Data = Bytes>>(
    peer: &Peer,
    head: &Parts,
    body: B,
    limit: usize,
) -> Result<(Bytes, Charge), B::Error> {
    let headers = (head.headers.iter()).map(|(name, value)| name.as_str().len() + value.len());
    let path = head.uri.path_and_query().map_or(0, |it| it.as_str().len());
    let fixed = CALL_BYTES + path + headers.sum::<usize>();
    let charge = peer.charge(Awaiting::Request, fixed);
    let (mut body, mut bytes) = (pin!(body), Vec::new());
    while bytes.len() <= limit
        && let Some(frame) = body.frame().await
    {
        if let Some(data) = frame?.data_ref() {
            bytes.extend_from_slice(data);
            charge.set(Awaiting::Request, fixed + bytes.capacity());
        }
    }
    charge.set(Awaiting::Work, fixed + bytes.capacity());
    Ok((bytes.into(), charge))
}

/// The same bytes, which keep `charge` until the last of them has been written to the socket.
pub fn until_sent(bytes: Bytes, charge: impl Send + 'static) -> Bytes {
    struct Charged<T>(Bytes, T);

    impl<T> AsRef<[u8]> for Charged<T> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    Bytes::from_owner(Charged(bytes, charge))
}
