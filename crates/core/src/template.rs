//! Fills in `{run_id}`, `{output_dir}` and a task's `{}`, and leaves all other braces alone.

use crate::shell::Scanner;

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
    let mut shell = Scanner::default();
    substitute(line, placeholders, |before, Placeholder { value, variable, .. }| {
        if value.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
            return (*value).to_owned();
        }
        reference(variable, shell.open_quote(before))
    })
}

fn substitute(
    text: &str,
    placeholders: &[Placeholder<'_>],
    mut render: impl FnMut(&str, &Placeholder<'_>) -> String,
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

/// The variable's value as one word, whatever it holds.
fn reference(variable: &str, quote: Option<char>) -> String {
    match quote {
        Some('"') => format!("${{{variable}}}"),
        Some('\'') => format!("'\"${variable}\"'"),
        _ => format!("\"${variable}\""),
    }
}

/// Text with a hole at each `{}`, for a task's item.
#[derive(Debug, Clone)]
pub struct Holes {
    /// One more than there are holes.
    pieces: Vec<String>,
    /// What each hole is inside of, if a shell reads the text.
    contexts: Vec<Option<char>>,
}

impl Holes {
    pub fn of(text: &str) -> Self {
        // No argument has a NUL of its own.
        let marked = fill(text, &[Placeholder { name: "", value: "\0", variable: "" }]);
        let mut shell = Scanner::default();
        let contexts = marked.match_indices('\0').map(|(at, _)| shell.innermost(&marked[..at])).collect();
        Self { pieces: marked.split('\0').map(str::to_owned).collect(), contexts }
    }

    /// For a task that has no item: `{}` stays.
    pub fn none_in(text: &str) -> Self {
        Self { pieces: vec![Self::of(text).pieces.join("{}")], contexts: Vec::new() }
    }

    pub fn count(&self) -> usize {
        self.contexts.len()
    }

    pub fn fill(&self, item: &[u8]) -> Vec<u8> {
        self.pieces.iter().map(String::as_bytes).collect::<Vec<_>>().join(item)
    }

    /// Each item comes with the variable that holds it, through which the shell gets it.
    pub fn fill_shell<'a>(&self, items: impl Iterator<Item = (&'a str, &'a [u8])> + Clone) -> String {
        let mut line = self.pieces[0].clone();
        for (context, piece) in self.contexts.iter().zip(&self.pieces[1..]) {
            let word = |(variable, item): (&str, &[u8])| match (
                context,
                std::str::from_utf8(item).map(str::parse::<i64>),
            ) {
                // Arithmetic evaluates what a variable holds, and would read 010 as octal.
                (Some('+'), Ok(Ok(number))) => number.to_string(),
                (Some('+'), _) => "${RUNYARD_NUMBER:?the item is not a whole number}".to_owned(),
                _ => reference(variable, *context),
            };
            line += &items.clone().map(word).collect::<Vec<_>>().join(" ");
            line += piece;
        }
        line
    }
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
    fn an_item_reaches_a_shell_through_a_variable_in_every_context() {
        let filled = |line, item: &str| Holes::of(line).fill_shell([("I", item.as_bytes())].into_iter());
        assert_eq!(
            filled(r#"a {} "({}" '{}' "$(b {})" {{}} ${}"#, "x"),
            r#"a "$I" "(${I}" ''"$I"'' "$(b "$I")" {} ${}"#
        );
        assert_eq!(filled("$(( (1 + {}) * {} )) {}", "010"), r#"$(( (1 + 10) * 10 )) "$I""#);
        assert!(filled("$(({}))", "a[$(b)]").contains("not a whole number"));
    }

    #[test]
    fn a_shell_gets_odd_values_through_a_variable() {
        assert_eq!(
            fill_shell("# it's\nls {output_dir} \"{output_dir}/x\" '{output_dir}' {run_id}", PLACEHOLDERS),
            "# it's\nls \"$OUT\" \"${OUT}/x\" ''\"$OUT\"'' a-1"
        );
    }
}
