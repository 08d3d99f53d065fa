//! The signal that asks a worker to write a checkpoint.

use std::fmt;
use std::str::FromStr;

use crate::units::scalar;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    #[default]
    Term,
    Int,
    Hup,
    Usr1,
    Usr2,
}

/// With the numbers that they have on Linux.
const KNOWN: [(Signal, &str, i32); 5] = [
    (Signal::Term, "TERM", 15),
    (Signal::Int, "INT", 2),
    (Signal::Hup, "HUP", 1),
    (Signal::Usr1, "USR1", 10),
    (Signal::Usr2, "USR2", 12),
];

scalar!(Signal, "a signal: TERM, INT, HUP, USR1 or USR2", {"type": ["string", "integer"]});

impl Signal {
    pub fn number(self) -> i32 {
        KNOWN[self as usize].2
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let upper = typed.trim().to_uppercase();
        let bare = upper.strip_prefix("SIG").unwrap_or(&upper);
        let known = KNOWN.iter().find(|(_, name, number)| *name == bare || bare.parse() == Ok(*number));
        known.map(|(signal, ..)| *signal).ok_or_else(|| {
            format!(
                "`{typed}` is not a signal to ask for a checkpoint with; use TERM, INT, HUP, USR1 or USR2"
            )
        })
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(KNOWN[*self as usize].1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_read_in_every_usual_spelling() {
        for (signal, name, number) in KNOWN {
            for typed in [name.to_owned(), format!("sig{}", name.to_lowercase()), number.to_string()] {
                assert_eq!(typed.parse(), Ok(signal));
            }
            assert_eq!((signal.to_string().as_str(), signal.number()), (name, number));
        }
        assert!("KILL".parse::<Signal>().is_err());
    }
}
