//! How an operation on a run fails.

use runyard_core::Invalid;
use runyard_core::cause::exit;
use runyard_record::FindError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Bad input. Nothing was started.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// The backend failed or refused. The message holds its own words.
    #[error("{message}{}", help.as_ref().map(|help| format!("\n  help: {help}")).unwrap_or_default())]
    Backend { message: String, help: Option<String> },
    /// The cluster takes no more of this user's runs until some have ended.
    #[error("{0}\n  help: try again when some of your jobs have ended")]
    Full(String),
    /// A file of the record or the snapshot could not be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The user cancelled before the run was submitted.
    #[error("cancelled before anything started")]
    Interrupted,
}

impl Error {
    pub fn backend(message: impl Into<String>) -> Self {
        Self::Backend { message: message.into(), help: None }
    }

    pub fn backend_with_help(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self::Backend { message: message.into(), help: Some(help.into()) }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Invalid(_) => exit::BAD_INPUT,
            Self::Backend { .. } | Self::Full(_) | Self::Io(_) => exit::BROKEN,
            Self::Interrupted => exit::CANCELLED,
        }
    }
}

impl From<FindError> for Error {
    fn from(error: FindError) -> Self {
        match error {
            FindError::Invalid(invalid) => invalid.into(),
            FindError::Io(error) => error.into(),
        }
    }
}
