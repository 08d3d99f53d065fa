//! The values that a sweep tries, and the job of each point.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::{Command, Env, Job};
use crate::invalid::nearest;
use crate::template::{self, Placeholder};
use crate::{Invalid, limits};

/// The values of each name, as they were typed.
pub type Grid = IndexMap<String, Vec<String>>;

/// One value for each name of a grid.
pub type Point = IndexMap<String, String>;

/// Reads `NAME=VALUE,VALUE`. Commas inside brackets or quotes do not split, and those stay part of the value.
pub fn parse_axis(text: &str) -> Result<(String, Vec<String>), String> {
    let (name, list) = text.split_once('=').ok_or("write it as NAME=VALUE,VALUE")?;
    let (mut values, mut start, mut closers, mut previous) = (Vec::new(), 0, Vec::new(), ',');
    let mut chars = list.char_indices();
    while let Some((at, c)) = chars.next() {
        let in_quotes = matches!(closers.last(), Some('"' | '\''));
        match c {
            '\\' if in_quotes => drop(chars.next()),
            _ if closers.last() == Some(&c) => drop(closers.pop()),
            _ if in_quotes => {}
            // Within a word it is an apostrophe.
            '"' | '\'' if !previous.is_alphanumeric() => closers.push(c),
            '(' => closers.push(')'),
            '[' => closers.push(']'),
            '{' => closers.push('}'),
            ',' if closers.is_empty() => {
                values.push(list[start..at].to_owned());
                start = at + 1;
            }
            _ => {}
        }
        previous = c;
    }
    if let Some(closer) = closers.last() {
        return Err(format!(
            "a closing {closer} is missing; add it, or list the values under `grid:` in a job file"
        ));
    }
    values.push(list[start..].to_owned());
    if values.iter().any(String::is_empty) {
        return Err("a value is empty; remove the stray comma, or write NAME=VALUE,VALUE".to_owned());
    }
    Ok((name.to_owned(), values))
}

impl Job {
    /// Every point of the job's grid. The last name changes fastest.
    pub fn points(&self) -> Result<Vec<Point>, Invalid> {
        if self.grid.is_empty() {
            return Err(Invalid::new("there is no grid to sweep")
                .help("give one like `--grid lr=0.1,0.01`, or under `grid:` in the job file"));
        }
        if self.grid.len() > limits::GRID_NAMES {
            let (names, limit) = (self.grid.len(), limits::GRID_NAMES);
            return Err(Invalid::new(format!("the grid has {names} names, past the limit of {limit}"))
                .help("write those that have one value into the command")
                .at("grid"));
        }
        for (name, values) in &self.grid {
            check_axis(name, values).map_err(|invalid| invalid.at(name).at("grid"))?;
        }
        let size: f64 = self.grid.values().map(|values| values.len() as f64).product();
        if size > limits::GRID_POINTS as f64 {
            let limit = limits::GRID_POINTS;
            return Err(Invalid::new(format!("the grid has {size} points, past the limit of {limit}"))
                .help("try fewer values, or split it into several sweeps")
                .at("grid"));
        }
        let each = self.most_bytes_of_a_point();
        if each > limits::YAML_TEXT_BYTES || each * size as usize > limits::SWEEP_BYTES {
            return Err(Invalid::new(
                "with the grid's values, the job passes the limit of 4 MiB a point or 256 MiB in all",
            )
            .help("put long values in files, and pass their paths")
            .at("grid"));
        }
        Ok(self.grid.iter().fold(vec![Point::new()], |points, (name, values)| {
            let with = |point: &Point, value: &String| {
                point.clone().into_iter().chain([(name.clone(), value.clone())]).collect()
            };
            points.iter().flat_map(|point| values.iter().map(move |value| with(point, value))).collect()
        }))
    }

    /// Its commands and variables.
    fn texts(&self) -> impl Iterator<Item = String> {
        let roles = self.roles.values().map(|role| (&role.command, &role.env));
        let stages = self.tasks.values().map(|stage| (&stage.command, &stage.env));
        let all = roles.chain(stages).chain([(&self.command, &self.env)]);
        all.flat_map(|(command, env)| command.iter().map(ToString::to_string).chain(env.values().cloned()))
    }

    /// Known before anything is filled in.
    fn most_bytes_of_a_point(&self) -> usize {
        let lists = self.tasks.values().flat_map(|stage| stage.lines.iter().chain(&stage.glob));
        let text: String = self.texts().chain(lists.cloned()).collect();
        let filled = |(name, values): (&String, &Vec<String>)| {
            let longest = values.iter().map(String::len).max().unwrap_or(0);
            name.len() + longest * (1 + text.matches(&format!("{{{name}}}")).count())
        };
        text.len() + self.grid.iter().map(filled).sum::<usize>()
    }

    /// The job with no grid, and with this point's values in its commands and variables.
    pub fn at(&self, point: &Point) -> Self {
        let mut sorted: Vec<(&String, &String)> = point.iter().collect();
        sorted.sort_unstable();
        let variables: Vec<String> =
            (0..sorted.len()).map(|place| format!("RUNYARD_GRID_{place}_")).collect();
        let placeholders: Vec<Placeholder<'_>> = sorted
            .iter()
            .zip(&variables)
            .map(|((name, value), variable)| Placeholder { name, value, variable })
            .collect();
        let fill = |command: &mut Option<Command>, env: &mut Env| {
            env.values_mut().for_each(|value| *value = template::fill(value, &placeholders));
            match command {
                Some(Command::Words(words)) => {
                    words.iter_mut().for_each(|word| *word = template::fill(word, &placeholders));
                }
                Some(Command::Shell(line)) => {
                    *line = template::fill_shell(line, &placeholders);
                    let used = placeholders.iter().filter(|placeholder| line.contains(placeholder.variable));
                    env.extend(used.map(|used| (used.variable.to_owned(), used.value.to_owned())));
                }
                None => {}
            }
        };
        let mut job = self.clone();
        job.grid.clear();
        fill(&mut job.command, &mut job.env);
        job.roles.values_mut().for_each(|role| fill(&mut role.command, &mut role.env));
        for stage in job.tasks.values_mut() {
            fill(&mut stage.command, &mut stage.env);
            stage
                .lines
                .iter_mut()
                .chain(&mut stage.glob)
                .for_each(|path| *path = template::fill(path, &placeholders));
        }
        job
    }

    /// The grid's names that the job does not use. One that seems to be misspelt there is an error.
    pub fn unused_grid_names(&self) -> Result<Vec<&str>, Invalid> {
        let plain = Self { grid: Grid::new(), ..self.clone() };
        let is_unused = |name: &&str| {
            let at = |value: &str| plain.at(&Point::from([((*name).to_owned(), value.to_owned())]));
            at("a") == at("b")
        };
        let unused: Vec<&str> = self.grid.keys().map(String::as_str).filter(is_unused).collect();
        for text in self.texts() {
            let braced = text.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
            for word in braced.filter(|word| !self.grid.contains_key(*word) && !OWN.contains(word)) {
                if let Some(name) = nearest(word, unused.iter().copied()) {
                    return Err(Invalid::new(format!("the job has {{{word}}}, and the grid has `{name}`"))
                        .help("spell them the same"));
                }
            }
        }
        Ok(unused)
    }
}

const OWN: [&str; 2] = ["run_id", "output_dir"];

fn check_axis(name: &str, values: &[String]) -> Result<(), Invalid> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_.-/".contains(c));
    if !is_plain || !name.starts_with(|c: char| c.is_alphabetic() || c == '_') {
        return Err(Invalid::new(format!("`{name}` cannot be a name in a grid"))
            .help("start it with a letter, and use letters, digits and _ . - /"));
    }
    if OWN.contains(&name) {
        return Err(Invalid::new(format!("runyard fills in {{{name}}} itself")).help("choose another name"));
    }
    if values.is_empty() {
        return Err(Invalid::new(format!("`{name}` has no values")).help("list some, like [0.1, 0.01]"));
    }
    let mut seen = HashSet::new();
    match values.iter().find(|value| !seen.insert(*value)) {
        Some(twice) => Err(Invalid::new(format!("`{name}` has the value `{twice}` twice"))
            .help("a point runs once; to repeat it, add a name such as seed=1,2")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml::Source;

    #[test]
    fn commas_split_outside_brackets_and_quotes() {
        let values = |text| parse_axis(text).map(|(_, values)| values.join(" | "));
        assert_eq!(values("a=[1,[2,3]],(4,5),{b:6,c:7},d=8").unwrap(), "[1,[2,3]] | (4,5) | {b:6,c:7} | d=8");
        assert_eq!(values(r#"a='x,[y',"\",é",it's,:)"#).unwrap(), r#"'x,[y' | "\",é" | it's | :)"#);
        for bad in ["a", "a=", "a=1,", "a=[1,2", "a='1,2"] {
            assert!(values(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn values_fill_commands_and_variables_once_and_as_typed() {
        let file = r#"{command: [x, "{a}{b}", "{{a}}", "${a}"], env: {B: "{b}"}, grid: {a: [1e-3, "{b}"], b: [007]}}"#;
        let job: Job = Source::new("job", file).parse().unwrap();
        let jobs: Vec<Job> = job.points().unwrap().iter().map(|point| job.at(point)).collect();
        let words = |job: &Job| job.command.as_ref().unwrap().words().join(" ");
        assert_eq!(jobs.iter().map(words).collect::<Vec<_>>(), ["x 1e-3007 {a} ${a}", "x {b}007 {a} ${a}"]);
        assert_eq!(jobs[0].env["B"], "007");
    }
}
