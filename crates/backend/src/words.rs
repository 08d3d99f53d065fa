//! Paths and words as they go into commands.

use std::path::Path;

/// Planning has refused a home whose path is not UTF-8.
pub fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// Words as a POSIX shell line that gives them back unchanged. Planning has refused NUL characters.
pub fn shell_line(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quoter = shlex::Quoter::new().allow_nul(true);
    // shlex quotes every `=`, though a word that starts with a dash cannot be an assignment.
    let is_plain_flag = |word: &str| {
        word.starts_with('-')
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_=:/.,".contains(&byte))
    };
    let quote = |word: &str| {
        if is_plain_flag(word) {
            word.to_owned()
        } else {
            quoter.quote(word).unwrap_or_default().into_owned()
        }
    };
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}
