//! Whether a failed call may have taken effect.

use super::{Code, Failure};

/// What one failed attempt says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// It never left.
    NotSent,
    /// It may have taken effect, and asking again is the normal cure.
    Transient,
    /// It may have taken effect, and the plugin may never say.
    Unclear,
    /// This attempt did nothing. A later one might.
    Refused,
    /// This attempt did nothing, and the specification forbids a blind retry.
    Invalid,
}

impl Class {
    pub fn raises_doubt(self) -> bool {
        matches!(self, Self::Transient | Self::Unclear)
    }
}

impl Failure {
    pub fn class(&self) -> Class {
        let code = match self {
            Self::NotSent(_) => return Class::NotSent,
            Self::Transport(..) => return Class::Transient,
            Self::Unusable(_) => return Class::Unclear,
            Self::Unfit(_) => return Class::Invalid,
            Self::Plugin(code, _) => code,
        };
        match code {
            Code::DeadlineExceeded | Code::Cancelled | Code::Unavailable | Code::Aborted => {
                Class::Transient
            }
            Code::Internal | Code::Unknown | Code::DataLoss | Code::AlreadyExists => Class::Unclear,
            Code::ResourceExhausted
            | Code::NotFound
            | Code::FailedPrecondition
            | Code::PermissionDenied
            | Code::Unauthenticated => Class::Refused,
            Code::InvalidArgument | Code::OutOfRange | Code::Unimplemented => Class::Invalid,
        }
    }
}
