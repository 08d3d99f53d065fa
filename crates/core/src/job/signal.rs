//! The signal that asks a worker to write a checkpoint.

use std::str::FromStr;

use strum::VariantArray;

use crate::units::scalar;

/// Each has the number that it has on Linux.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Signal {
    #[default]
    Term = 15,
    Int = 2,
    Hup = 1,
    Usr1 = 10,
    Usr2 = 12,
}

scalar!(Signal, "a signal: TERM, INT, HUP, USR1 or USR2", {"type": ["string", "integer"]});

impl Signal {
    pub fn number(self) -> i32 {
        self as i32
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let upper = typed.trim().to_uppercase();
        let bare = upper.strip_prefix("SIG").unwrap_or(&upper);
        let is_meant = |signal: &Self| signal.to_string() == bare || bare.parse() == Ok(signal.number());
        Self::VARIANTS.iter().copied().find(is_meant).ok_or_else(|| {
            format!(
                "`{typed}` is not a signal to ask for a checkpoint with; use TERM, INT, HUP, USR1 or USR2"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_read_in_every_usual_spelling() {
        let known = [("TERM", 15), ("INT", 2), ("HUP", 1), ("USR1", 10), ("USR2", 12)];
        for (&signal, (name, number)) in Signal::VARIANTS.iter().zip(known) {
            for typed in [name.to_owned(), format!("sig{}", name.to_lowercase()), number.to_string()] {
                assert_eq!(typed.parse(), Ok(signal));
            }
            assert_eq!((signal.to_string().as_str(), signal.number()), (name, number));
        }
        assert!("KILL".parse::<Signal>().is_err());
    }
}
