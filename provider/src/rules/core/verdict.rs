//! What a failed call means. The code alone never says: it depends on the call,
//! on who made the status, and on the attempts before it.

use crate::model::{Class, Code, Failure, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Retry,
    /// No attempt took effect.
    Fail,
    /// Stop waiting, though an attempt may have taken effect.
    GiveUp,
    /// As `GiveUp`, and make no further attempt until an operator asks.
    Park,
}

impl Class {
    pub fn of(step: Step, failure: &Failure) -> Self {
        match failure {
            Failure::Plugin(Code::FailedPrecondition, _) if step == Step::NodeExpand => {
                Self::Invalid
            }
            _ => failure.class(),
        }
    }

    /// Whether it starts the `give_up_after` window.
    pub fn tries_patience(self) -> bool {
        matches!(self, Self::Unclear | Self::Refused)
    }

    /// For work that may end in failure. A refusal speaks only for its own
    /// attempt, so it never clears the doubt of an earlier one.
    pub fn verdict(self, doubt: bool, out_of_patience: bool) -> Verdict {
        match self {
            Self::NotSent | Self::Transient => Verdict::Retry,
            Self::Refused | Self::Invalid if !doubt => Verdict::Fail,
            Self::Unclear | Self::Refused if out_of_patience => Verdict::GiveUp,
            Self::Unclear | Self::Refused => Verdict::Retry,
            Self::Invalid => Verdict::Park,
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::{Verdict::*, *};
    use crate::model::{AssetKind, Text};

    /// The verdicts with no earlier doubt, with earlier doubt, and once patience has run out.
    fn row(failure: &Failure) -> (bool, [Verdict; 3]) {
        let class = Class::of(Step::Create(AssetKind::Disk), failure);
        let own = class.raises_doubt();
        let cases = [(own, false), (true, false), (true, true)];
        (
            own,
            cases.map(|(doubt, is_late)| class.verdict(doubt, is_late)),
        )
    }

    #[test]
    fn every_code_from_a_plugin_has_its_verdict() {
        let table = [
            (
                "DEADLINE_EXCEEDED CANCELLED UNAVAILABLE ABORTED",
                true,
                [Retry, Retry, Retry],
            ),
            (
                "INTERNAL UNKNOWN DATA_LOSS ALREADY_EXISTS",
                true,
                [Retry, Retry, GiveUp],
            ),
            (
                "RESOURCE_EXHAUSTED NOT_FOUND FAILED_PRECONDITION PERMISSION_DENIED UNAUTHENTICATED",
                false,
                [Fail, Retry, GiveUp],
            ),
            (
                "INVALID_ARGUMENT OUT_OF_RANGE UNIMPLEMENTED",
                false,
                [Fail, Park, Park],
            ),
        ];
        assert_eq!(Code::VARIANTS.len(), 16);
        for code in Code::VARIANTS {
            let named = |names: &str| names.split(' ').any(|name| name == code.to_string());
            let (_, doubt, verdicts) = table.iter().find(|(names, ..)| named(names)).unwrap();
            assert_eq!(
                row(&Failure::Plugin(*code, Text::new(""))),
                (*doubt, *verdicts),
                "{code}"
            );
        }
    }

    #[test]
    fn no_code_from_the_transport_is_final() {
        for code in Code::VARIANTS {
            assert_eq!(
                row(&Failure::Transport(*code, Text::new(""))),
                (true, [Retry; 3]),
                "{code}"
            );
        }
    }

    #[test]
    fn an_unsent_call_raises_no_doubt_and_an_empty_success_does() {
        assert_eq!(row(&Failure::NotSent(Text::new(""))), (false, [Retry; 3]));
        assert_eq!(
            row(&Failure::Unusable(Text::new(""))),
            (true, [Retry, Retry, GiveUp])
        );
    }
}
