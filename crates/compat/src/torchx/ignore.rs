//! `.torchxignore`, and `.dockerignore` as TorchX reads it.

/// Its lines as .gitignore patterns. TorchX matches each against the whole path, with a `*` that crosses slashes.
pub fn exclusions(text: &str) -> Vec<String> {
    let lines = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim());
    let convert = |line: &str| {
        let (mark, pattern) = line.strip_prefix('!').map_or(("", line), |pattern| ("!", pattern));
        let names = pattern.split('/').filter(|name| !["", "."].contains(name));
        let path: String = names
            .map(|name| {
                if name.starts_with('*') && name != "**" { format!("/**/{name}") } else { format!("/{name}") }
            })
            .collect();
        (!path.is_empty()).then(|| format!("{mark}{path}"))
    };
    lines.filter_map(convert).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_is_at_the_top_and_a_star_at_any_depth() {
        let patterns =
            super::exclusions("data\r\n\n# no\n*.pt # big\n./out/*.log\n!out/keep.log\n**/cache/\n.\n");
        assert_eq!(patterns, ["/data", "/**/*.pt", "/out/**/*.log", "!/out/keep.log", "/**/cache"]);
    }
}
