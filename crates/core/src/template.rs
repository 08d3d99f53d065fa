//! Fills in `{run_id}` and `{output_dir}`, and leaves all other braces alone.

pub(crate) struct Placeholder<'a> {
    pub name: &'a str,
    pub value: &'a str,
    /// The worker's variable that holds the same value.
    pub variable: &'a str,
}

/// For an argument or a variable's value.
pub(crate) fn fill(text: &str, placeholders: &[Placeholder<'_>]) -> String {
    substitute(text, placeholders, |_, placeholder| placeholder.value.to_owned())
}

/// For a shell line. The value comes from a variable, so the shell never reads it as code.
pub(crate) fn fill_shell(line: &str, placeholders: &[Placeholder<'_>]) -> String {
    substitute(line, placeholders, |before, Placeholder { value, variable, .. }| {
        if value.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
            return (*value).to_owned();
        }
        match open_quote(before) {
            Some('"') => format!("${{{variable}}}"),
            Some(_) => format!("'\"${variable}\"'"),
            None => format!("\"${variable}\""),
        }
    })
}

fn substitute(
    text: &str,
    placeholders: &[Placeholder<'_>],
    render: impl Fn(&str, &Placeholder<'_>) -> String,
) -> String {
    let mut filled = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(brace) = rest.find('{') {
        filled.push_str(&rest[..brace]);
        rest = &rest[brace + 1..];
        let found = placeholders.iter().find_map(|placeholder| {
            Some((placeholder, rest.strip_prefix(placeholder.name)?.strip_prefix('}')?))
        });
        match found {
            // `${run_id}` belongs to the shell or to Hydra.
            Some((placeholder, after)) if !filled.ends_with('$') => {
                if filled.ends_with('{') && after.starts_with('}') {
                    filled.push_str(placeholder.name);
                } else {
                    filled.push_str(&render(&filled, placeholder));
                }
                rest = after;
            }
            _ => filled.push('{'),
        }
    }
    filled + rest
}

/// The quote that is still open at the end of a piece of shell.
pub(crate) fn open_quote(shell: &str) -> Option<char> {
    let mut quote = None;
    let mut chars = shell.chars();
    let mut previous = ' ';
    while let Some(c) = chars.next() {
        match (quote, c) {
            (None | Some('"'), '\\') => drop(chars.next()),
            (None, '#') if previous.is_whitespace() => drop(chars.find(|c| *c == '\n')),
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            _ => {}
        }
        previous = c;
    }
    quote
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACEHOLDERS: &[Placeholder<'_>] = &[
        Placeholder { name: "run_id", value: "a-1", variable: "ID" },
        Placeholder { name: "output_dir", value: "/o d/{run_id}", variable: "OUT" },
    ];

    #[test]
    fn only_known_names_are_filled() {
        for (text, expected) in [
            ("--out={output_dir}/{run_id}", "--out=/o d/{run_id}/a-1"),
            ("{{run_id}}", "{run_id}"),
            ("${run_id} ${lr} {lr} {{lr}} {} {", "${run_id} ${lr} {lr} {{lr}} {} {"),
            (r#"{"id": {run_id}}"#, r#"{"id": a-1}"#),
            ("{{run_id},b}", "{a-1,b}"),
        ] {
            assert_eq!(fill(text, PLACEHOLDERS), expected);
        }
    }

    #[test]
    fn a_shell_gets_odd_values_through_a_variable() {
        assert_eq!(
            fill_shell("# it's\nls {output_dir} \"{output_dir}/x\" '{output_dir}' {run_id}", PLACEHOLDERS),
            "# it's\nls \"$OUT\" \"${OUT}/x\" ''\"$OUT\"'' a-1"
        );
    }
}
