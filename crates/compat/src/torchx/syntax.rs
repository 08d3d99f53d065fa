//! The small languages of TorchX's arguments.

use indexmap::IndexMap;
use runyard_core::Invalid;

use super::app::AppMount;

/// `A=1,B=2`. A value may itself be a list: a pair ends at the last comma or semicolon before the next `=`.
pub(super) fn pairs(typed: &str) -> Result<IndexMap<String, String>, Invalid> {
    let invalid =
        || Invalid::new(format!("`{typed}` is not a list of KEY=VALUE")).help("write it like A=1,B=2");
    let mut pairs = IndexMap::new();
    let mut rest = typed.trim();
    while !rest.is_empty() {
        let (key, after) =
            rest.split_once('=').filter(|(key, _)| !key.trim().is_empty()).ok_or_else(invalid)?;
        // An `=` with no separator before it is a part of the value.
        let end = after.match_indices('=').find_map(|(next, _)| after[..next].rfind([',', ';']));
        let value = end.map_or(after, |end| &after[..end]).trim();
        pairs.insert(
            key.trim().to_owned(),
            if ["''", "\"\""].contains(&value) { "" } else { value }.to_owned(),
        );
        rest = end.map_or("", |end| &after[end + 1..]);
    }
    Ok(pairs)
}

pub(super) fn list(typed: &str) -> impl Iterator<Item = &str> {
    typed.split([',', ';']).map(str::trim).filter(|item| !item.is_empty())
}

/// `type=bind,src=/a,dst=/b,readonly,type=volume,…`, in which each `type` starts another.
pub(super) fn mounts(typed: &str, home: Option<&str>) -> Result<Vec<AppMount>, Invalid> {
    let invalid = |problem: &str| {
        Invalid::new(format!("a mount in `{typed}` {problem}"))
            .help("write it like type=bind,src=/data,dst=/data,readonly")
    };
    let mut groups: Vec<IndexMap<&str, &str>> = Vec::new();
    for item in typed.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (key, value) = item.split_once('=').unwrap_or((item, ""));
        let key = match key {
            "source" => "src",
            "destination" | "target" => "dst",
            "read_only" => "readonly",
            "type" | "src" | "dst" | "readonly" | "perm" => key,
            _ => return Err(invalid(&format!("has the unknown key `{key}`"))),
        };
        groups.extend((key == "type").then(IndexMap::new));
        groups.last_mut().ok_or_else(|| invalid("does not start with its type"))?.insert(key, value);
    }
    let mount = |group: &IndexMap<&str, &str>| {
        let field =
            |key| group.get(key).map(ToString::to_string).ok_or_else(|| invalid(&format!("has no `{key}`")));
        let (src, read_only) = (field("src")?, group.contains_key("readonly"));
        Ok(match group["type"] {
            "bind" => {
                let in_home =
                    src.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')).zip(home);
                let src_path = in_home.map_or(src.clone(), |(rest, home)| format!("{home}{rest}"));
                AppMount::Bind { src_path, dst_path: field("dst")?, read_only }
            }
            "volume" => AppMount::Volume { src, dst_path: field("dst")?, read_only },
            "device" => AppMount::Device {
                dst_path: field("dst").unwrap_or(src.clone()),
                src_path: src,
                permissions: field("perm").unwrap_or("rwm".into()),
            },
            other => {
                return Err(invalid(&format!("has the type `{other}`, which is not bind, volume or device")));
            }
        })
    };
    groups.iter().map(mount).collect()
}

/// Exactly as Python's `shlex.join` would, so that a line can be known for one of its making.
pub(super) fn join<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let quote = |word: &str| {
        let is_plain =
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_@%+=:,./-".contains(c));
        if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r#"'"'"'"#)) }
    };
    Vec::from_iter(words.into_iter().map(quote)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_hold_separators_and_equals_signs() {
        for (typed, expected) in [
            ("A=1,B=2;C=''", r#"{"A": "1", "B": "2", "C": ""}"#),
            (" A = x,y , B=z;w", r#"{"A": "x,y", "B": "z;w"}"#),
            ("A=size=5,B=", r#"{"A": "size=5", "B": ""}"#),
            ("", "{}"),
        ] {
            assert_eq!(format!("{:?}", pairs(typed).unwrap()), expected);
        }
        assert!(pairs("A").is_err() && pairs("=1").is_err());
    }
}
