//! The secret that a run's agents prove to each other.

use std::fmt;
use std::io;

/// Has no `Display` and no `Serialize`, so that it cannot slip into a log or a plan.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// Gives one to commands that share no folder.
    pub const VARIABLE: &str = "RUNYARD_SECRET";

    pub fn generate() -> io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(io::Error::other)?;
        Ok(Self(hex::encode(bytes)))
    }

    pub fn new(text: &str) -> io::Result<Self> {
        match text.trim() {
            text if text.len() >= 16 => Ok(Self(text.to_owned())),
            _ => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "a run's secret needs at least 16 characters"))
            }
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
