//! Takes metrics from the lines that a worker prints.

use std::sync::LazyLock;

use fancy_regex::{Regex, RegexBuilder};
use indexmap::IndexMap;
use serde_json::{Map, Value};

use crate::Invalid;

/// Each metric's name, and the regular expression that finds its value.
pub type Patterns = IndexMap<String, String>;

/// The value of a metric that cannot be read, so that no earlier one passes for the last.
pub const UNREADABLE: &str = "unreadable";
/// A pattern gives up on a line rather than hold up the worker's output.
const MOST_BACKTRACKING: usize = 10_000;

static COLOURS: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\x1b\[[0-9;?]*[A-Za-z]").ok());

#[derive(Debug)]
pub struct Extractor(Vec<(String, Regex)>);

impl Extractor {
    pub fn new(patterns: &Patterns) -> Result<Self, Invalid> {
        let compile = |(name, pattern): (&String, &String)| {
            let wrong = |problem: String| {
                Invalid::new(format!("the pattern of the metric `{name}` {problem}"))
                    .help(r"put one pair of brackets around the value, as in --metric 'loss=loss ([^\s,]+)'")
                    .at("metrics")
            };
            let regex = RegexBuilder::new(pattern).backtrack_limit(MOST_BACKTRACKING).build();
            let regex = regex.map_err(|error| wrong(format!("is no regular expression: {error}")))?;
            match regex.captures_len() - 1 {
                _ if name.trim().is_empty() => {
                    Err(Invalid::new("a metric has no name").help("write NAME=REGEX").at("metrics"))
                }
                1 => Ok((name.clone(), regex)),
                groups => Err(wrong(format!("has {groups} groups, and needs one"))),
            }
        };
        patterns.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    pub fn values_in(&self, line: &str) -> Map<String, Value> {
        let plain = line.contains('\x1b').then(|| COLOURS.as_ref()?.try_replacen(line, 0, "").ok()).flatten();
        let line = plain.as_deref().unwrap_or(line);
        let value = |(name, regex): &(String, Regex)| {
            let found = regex.captures(line).ok()??.get(1)?;
            // A pattern such as `[\d.]+` would make 1.5 of 1.5e-05.
            let rest = &line[found.end()..];
            let digits =
                rest.strip_prefix(['e', 'E']).map(|rest| rest.strip_prefix(['-', '+']).unwrap_or(rest));
            let after =
                digits.map(|digits| (digits, digits.trim_start_matches(|c: char| c.is_ascii_digit())));
            let after =
                after.filter(|(digits, after)| after.len() < digits.len()).map_or(rest, |(_, after)| after);
            let text = &line[found.start()..line.len() - after.len()];
            Some((name.clone(), if name == "step" { number(&text.replace(',', "")) } else { number(text) }))
        };
        self.0.iter().filter_map(value).collect()
    }
}

fn number(text: &str) -> Value {
    // As in `tensor(0.25)`.
    let text =
        text.rsplit('(').next().unwrap_or(text).trim().trim_end_matches([',', ';', ':', '.', '%', ')', '}']);
    let text = text.trim_matches(['\'', '"']);
    // `1,500` may be a decimal too, but `12,500,000` and `1_500` cannot.
    let has_thousands = text.matches(',').count() > 1;
    let text = text.replace(|c| c == '_' || (c == ',' && has_thousands), "");
    match (text.parse::<i64>(), text.parse::<f64>()) {
        (Ok(whole), _) => whole.into(),
        (_, Ok(number)) => metric_value(number),
        _ => UNREADABLE.into(),
    }
}

/// JSON has no numbers that are not finite, so those are text.
pub fn metric_value(number: f64) -> Value {
    match number {
        _ if number.is_finite() => number.into(),
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ => "NaN".into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn found(pattern: &str, line: &str) -> Value {
        let extractor = Extractor::new(&Patterns::from([("a".to_owned(), pattern.to_owned())])).unwrap();
        extractor.values_in(line).remove("a").unwrap_or_default()
    }

    #[test]
    fn a_value_is_read_whole_or_marked() {
        assert_eq!(found(r"loss (\S+)", "iter 3: loss \x1b[1m4.25\x1b[0m, time 3ms"), json!(4.25));
        assert_eq!(found(r"lr ([\d.]+)", "lr 1.5e-05 and"), json!(1.5e-5));
        assert_eq!(found(r"loss (\S+)", "loss tensor(0.25, grad_fn=<Mean>)"), json!(0.25));
        assert_eq!(found(r"(\d+)", "12epochs"), json!(12));
        assert_eq!(found(r"'loss': (\S+)", "{'loss': nan, 'a': 1}"), json!("NaN"));
        assert_eq!(found(r"of (\S+)", "of 12,500,000"), json!(12_500_000));
        assert_eq!(found(r"of (\S+)", "of 1,500"), json!(UNREADABLE));
        assert_eq!(found(r"loss (\S+)", "nothing"), Value::Null);
    }
}
