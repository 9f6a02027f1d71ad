//! Who a caller is, and so how far it may reach into this machine. What it may do to the records
//! is its [`Role`](super::access::Role).

use std::sync::Arc;

use tokio_rustls::rustls::pki_types::CertificateDer;
use tonic::Request;
use x509_cert::{Certificate, der::Decode};

use crate::{
    config::Config,
    front::gate::LocalUser,
    host::{self, accounts, process::Process},
    model::{self, HoldKind, ProcessId, PublishDisk, Reason, Refusal, Text, refuse},
    rules::listed,
};

type Result<T = ()> = std::result::Result<T, Refusal>;

/// Each listener attaches one to every request.
#[derive(Clone)]
pub enum Identity {
    Local(Arc<LocalUser>),
    /// Its certificate is the first.
    Remote(Arc<Vec<CertificateDer<'static>>>),
}

impl Identity {
    pub fn of<M>(request: &Request<M>) -> Self {
        let unknown = || Self::Remote(Arc::default());
        request.extensions().get().cloned().unwrap_or_else(unknown)
    }

    /// For `requested_by`.
    pub async fn name(&self) -> Text {
        match self {
            Self::Local(user) => user.name().await,
            Self::Remote(chain) => {
                let leaf = chain.first().and_then(|it| Certificate::from_der(it).ok());
                let subject = leaf.map(|it| it.tbs_certificate().subject().to_string());
                Text::new(
                    subject
                        .filter(|it| !it.is_empty())
                        .unwrap_or("a certificate without a subject".into()),
                )
            }
        }
    }

    fn is_privileged(&self) -> bool {
        matches!(self, Self::Local(user) if user.is_privileged())
    }

    /// A member of the socket's group is given no way to make files as root.
    pub fn check_may_write_files(&self, config: &Config) -> Result {
        if matches!(self, Self::Local(_)) && !self.is_privileged() && config.socket_group.is_some()
        {
            refuse!(
                Reason::Forbidden,
                "only root may have the sidecar write a file; use `diskward backup - > FILE`"
            );
        }
        Ok(())
    }

    /// `otherwise` is what a caller can do whose process is out of sight.
    fn process(&self, otherwise: &str) -> Result<ProcessId> {
        let pid = match self {
            Self::Local(user) => user.pid,
            Self::Remote(_) => None,
        };
        match pid.and_then(Process::read) {
            Some(process) => Ok(process.id()),
            None => refuse!(
                Reason::Unsupported,
                "the sidecar cannot see your process, so it could not tell when that ends; run on its machine and within its PID namespace, or {otherwise}"
            ),
        }
    }

    /// The caller of an export or an import reads or writes the disk itself, with every owner.
    pub fn copier(&self) -> Result<ProcessId> {
        let process = self.process("pipe it through ssh")?;
        if !self.is_privileged() {
            refuse!(
                Reason::Forbidden,
                "only root can read and write every file of a disk; run this as root"
            );
        }
        Ok(process)
    }

    /// Checks a request against the caller, and adds what only this machine knows.
    pub async fn complete(
        &self,
        request: &mut model::Request,
        config: impl FnOnce() -> Arc<Config>,
    ) -> Result {
        match request {
            model::Request::PublishDisk(it) => {
                Box::pin(self.complete_publish(it, &config())).await?
            }
            model::Request::ExportDisk { process, .. }
            | model::Request::ImportDisk { process, .. } => *process = Some(self.copier()?),
            _ => {}
        }
        Ok(())
    }

    async fn complete_publish(&self, publish: &mut PublishDisk, config: &Config) -> Result {
        let (terms, allowed) = (&mut publish.terms, &config.publish_dirs);
        if let Some(at) = &terms.at
            && !self.is_privileged()
            && !allowed.iter().any(|dir| at.is_below(dir))
        {
            refuse!(
                Reason::Forbidden,
                "only root on the sidecar's machine may choose any directory, and {at} is not below one of its publish_dirs ({})",
                listed(allowed.iter().map(|it| it.display()))
            );
        }
        if let Some(owner) = terms.owner.clone() {
            let found = host::blocking_for(host::TIMEOUT, move || accounts::owner(owner.as_str()));
            let found = found
                .await
                .map_err(|_| Reason::Busy.because("the owner could not be looked up in time"))?;
            (terms.ownership.user, terms.ownership.group) =
                found.map_err(|why| Reason::InvalidArgument.because(why))?;
        }
        if publish.hold_kind == HoldKind::Counted {
            terms.process = Some(self.process("publish and unpublish")?);
        }
        Ok(())
    }
}
