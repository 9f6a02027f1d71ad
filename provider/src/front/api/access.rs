//! Who may make which call. The default is to refuse: a call is for operators unless it is said to
//! change nothing, and a framework's certificate is accepted only for a call whose message is
//! [`Confined`], and only for that framework's own records.

use tonic::Request;

use super::requests;
use crate::{
    model::{Asset, FrameworkName, Reason, Refusal, refuse},
    proto,
};

const SCHEME: &str = "diskward:";
const OPERATOR: &str = "diskward://operator";
const READ_ONLY: &str = "diskward://read-only";
const FRAMEWORK: &str = "diskward://framework/";

type Result<T = ()> = std::result::Result<T, Refusal>;

/// What a connection may do. Each listener attaches one to every request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// The local socket, or an operator's certificate.
    Operator,
    /// Sees what an operator does, and changes nothing.
    ReadOnly,
    Framework(FrameworkName),
    /// Connected only to be told why it may do nothing.
    Nobody,
}

impl Role {
    /// From the URIs among a certificate's alternative names.
    pub fn named_by<'a>(uris: impl Iterator<Item = &'a str>) -> Self {
        let ours: Vec<_> = uris.filter(|uri| uri.starts_with(SCHEME)).collect();
        match ours[..] {
            [OPERATOR] => Self::Operator,
            [READ_ONLY] => Self::ReadOnly,
            [uri] => (uri.strip_prefix(FRAMEWORK))
                .and_then(|name| name.parse().ok())
                .map_or(Self::Nobody, Self::Framework),
            _ => Self::Nobody,
        }
    }

    pub fn of<M>(request: &Request<M>) -> Self {
        request.extensions().get().cloned().unwrap_or(Self::Nobody)
    }

    /// The framework that the caller is confined to, if any.
    pub fn confinement(&self) -> Result<Option<&FrameworkName>> {
        match self {
            Self::Operator | Self::ReadOnly => Ok(None),
            Self::Framework(own) => Ok(Some(own)),
            Self::Nobody => refuse!(
                Reason::Forbidden,
                "your certificate names no role; give it exactly one of the URIs {OPERATOR}, {READ_ONLY} and {FRAMEWORK}NAME as an alternative name"
            ),
        }
    }

    /// See [`confined`].
    pub fn changing<M: Confined>(&self, message: M) -> Result<M> {
        self.check_may_change()?;
        self.reading(message)
    }

    fn reading<M: Confined>(&self, mut message: M) -> Result<M> {
        if let Some(own) = self.confinement()? {
            message.confine(own)?;
        }
        Ok(message)
    }

    pub fn check_may_change(&self) -> Result {
        if *self == Self::ReadOnly {
            refuse!(
                Reason::Forbidden,
                "your access is read-only; run this as root, or as another operator"
            );
        }
        Ok(())
    }

    pub fn check_sees(&self, asset: &Asset) -> Result {
        match self.confinement()? {
            Some(own) if asset.framework() != Some(own) => refuse!(
                Reason::Forbidden,
                "{} does not belong to framework {own}, which your certificate names",
                asset.at
            ),
            _ => Ok(()),
        }
    }
}

/// The message of a call for operators only.
pub fn operator<M>(request: Request<M>) -> Result<M> {
    Role::of(&request).check_may_change()?;
    observer(request)
}

/// The message of a call that changes nothing, and is not for frameworks.
pub fn observer<M>(request: Request<M>) -> Result<M> {
    match Role::of(&request).confinement()? {
        None => Ok(request.into_inner()),
        Some(own) => Err(needs_operator("this call", own)),
    }
}

/// The message of a call that frameworks may make too.
pub fn confined<M: Confined>(request: Request<M>) -> Result<M> {
    Role::of(&request).changing(request.into_inner())
}

/// The message of a call that changes nothing, and that any role may make.
pub fn reader<M: Confined>(request: Request<M>) -> Result<M> {
    Role::of(&request).reading(request.into_inner())
}

pub trait Confined {
    /// Narrows the message to one framework, or refuses it.
    fn confine(&mut self, own: &FrameworkName) -> Result;
}

fn needs_operator(what: &str, own: &FrameworkName) -> Refusal {
    Reason::Forbidden.because(format!(
        "{what} takes an operator's certificate or the local socket, and your certificate names framework {own}"
    ))
}

/// No name means the caller's own.
fn confine_name(named: &mut String, own: &FrameworkName) -> Result {
    if !named.is_empty() && named != own.as_str() {
        refuse!(
            Reason::Forbidden,
            "your certificate names framework {own}, so it cannot act as or look at {named:?}"
        );
    }
    *named = own.to_string();
    Ok(())
}

/// A request without a leader would be an operator's.
fn confine_leader(leader: &mut Option<proto::Leader>, own: &FrameworkName) -> Result {
    match leader {
        Some(leader) => confine_name(&mut leader.framework, own),
        None => refuse!(
            Reason::Forbidden,
            "your certificate acts only as framework {own}; name it and your epoch as the leader"
        ),
    }
}

impl Confined for proto::SubmitRequest {
    /// The rules keep a framework to its own disks.
    fn confine(&mut self, own: &FrameworkName) -> Result {
        if requests::request(self.request.clone())?.is_repair() {
            return Err(needs_operator("a repair or an override", own));
        }
        confine_leader(&mut self.leader, own)
    }
}

impl Confined for proto::OperationRef {
    fn confine(&mut self, own: &FrameworkName) -> Result {
        confine_name(&mut self.leader.get_or_insert_default().framework, own)
    }
}

impl Confined for proto::ListOperationsRequest {
    fn confine(&mut self, own: &FrameworkName) -> Result {
        confine_name(&mut self.framework, own)
    }
}

impl Confined for proto::ListRequest {
    fn confine(&mut self, own: &FrameworkName) -> Result {
        confine_name(&mut self.framework, own)
    }
}

impl Confined for proto::SubscribeRequest {
    fn confine(&mut self, own: &FrameworkName) -> Result {
        confine_leader(&mut self.leader, own)
    }
}

impl Confined for proto::AcknowledgeRequest {
    fn confine(&mut self, own: &FrameworkName) -> Result {
        confine_leader(&mut self.leader, own)
    }
}

impl Confined for proto::ReconcileOperationsRequest {
    fn confine(&mut self, own: &FrameworkName) -> Result {
        confine_leader(&mut self.leader, own)
    }
}

impl Confined for proto::GetDiskRequest {
    /// Only the record says whose it is: see [`Role::check_sees`].
    fn confine(&mut self, _: &FrameworkName) -> Result {
        Ok(())
    }
}

impl Confined for proto::Named {
    /// As for [`proto::GetDiskRequest`].
    fn confine(&mut self, _: &FrameworkName) -> Result {
        Ok(())
    }
}

impl Confined for proto::ListPoolsRequest {
    /// Capacity belongs to no framework.
    fn confine(&mut self, _: &FrameworkName) -> Result {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_has_a_role_only_if_it_names_exactly_one() {
        let role = |uris: &[&str]| Role::named_by(uris.iter().copied());
        let web = "diskward://framework/web";
        assert_eq!(role(&[OPERATOR, "spiffe://example/x"]), Role::Operator);
        assert_eq!(role(&[web]), Role::Framework("web".parse().unwrap()));
        for uris in [
            &[][..],
            &[web, OPERATOR],
            &[FRAMEWORK],
            &["diskward://framework/web/x"],
            &["diskward://operators"],
        ] {
            assert_eq!(role(uris), Role::Nobody, "{uris:?}");
        }
    }
}
