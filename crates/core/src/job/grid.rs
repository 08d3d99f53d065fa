//! The values that a sweep tries, and the job of each point.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use itertools::Itertools;

use super::{Command, Env, Job};
use crate::invalid::nearest;
use crate::template::{Filler, ITEM, OWN, Placeholder, Template};
use crate::{At, Invalid, limits};

/// The values of each name, as they were typed.
pub type Grid = IndexMap<String, Vec<String>>;

/// One value for each name of a grid.
pub type Point = IndexMap<String, String>;

/// Reads `NAME=VALUE,VALUE`. Commas inside brackets or quotes do not split, and those stay part of the value.
/// Hydra's `range()` and `choice()` stand for their values.
pub fn parse_axis(text: &str) -> Result<(String, Vec<String>), String> {
    let (name, list) = text.split_once('=').ok_or("write it as NAME=VALUE,VALUE")?;
    let mut values = Vec::new();
    for value in split(list)? {
        match (
            super::hydra_sweeps::range(&value),
            value.strip_prefix("choice(").and_then(|it| it.strip_suffix(')')),
        ) {
            (Some(range), _) => values.extend(range?),
            (None, Some(choices)) => values.extend(split(choices)?.iter().map(|it| it.trim().to_owned())),
            (None, None) => values.push(value),
        }
    }
    Ok((name.to_owned(), values))
}

fn split(list: &str) -> Result<Vec<String>, String> {
    let (mut values, mut start, mut closers, mut previous) = (Vec::new(), 0, Vec::new(), ',');
    let mut chars = list.char_indices();
    while let Some((at, c)) = chars.next() {
        let in_quotes = matches!(closers.last(), Some('"' | '\''));
        match c {
            '\\' if in_quotes || list[at + 1..].starts_with([',', '(', ')', '[', ']', '{', '}']) => {
                chars.next();
            }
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
    Ok(values)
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
            check_axis(name, values).at(name).at("grid")?;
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
        let axes = self.grid.values().map(|values| values.iter().cloned());
        let point = |values| self.grid.keys().cloned().zip(values).collect();
        let points: Vec<Point> = axes.multi_cartesian_product().map(point).collect();
        let bare = Self { grid: Grid::new(), ..self.clone() };
        points.iter().try_for_each(|point| bare.filled(point).map(drop))?;
        Ok(points)
    }

    /// Its commands, variables, setup lines and lists' paths.
    fn texts(&self) -> impl Iterator<Item = &String> {
        let roles = self.roles.values().map(|role| (&role.command, &role.env));
        let stages = self.tasks.values().map(|stage| (&stage.command, &stage.env));
        let (commands, envs): (Vec<_>, Vec<_>) =
            roles.chain(stages).chain([(&self.command, &self.env)]).unzip();
        let words = commands.into_iter().chain([&self.health]).flatten().flat_map(Command::texts);
        let lists = self.tasks.values().flat_map(|stage| stage.lines.iter().chain(&stage.glob));
        words.chain(envs.into_iter().flat_map(Env::values)).chain(&self.setup).chain(lists)
    }

    /// Known before anything is filled in.
    fn most_bytes_of_a_point(&self) -> usize {
        let text: String = self.texts().map(String::as_str).collect();
        let filled = |(name, values): (&String, &Vec<String>)| {
            let longest = values.iter().map(String::len).max().unwrap_or(0);
            name.len() + longest * (2 + text.matches(&format!("{{{name}}}")).count())
        };
        text.len() + self.grid.iter().map(filled).sum::<usize>()
    }

    /// The job with no grid, with this point's values in its commands and variables, and each in a variable of its own.
    ///
    /// # Panics
    ///
    /// If [`Self::points`] would refuse that point.
    pub fn at(&self, point: &Point) -> Self {
        self.filled(point).expect("`points` has tried each point")
    }

    fn filled(&self, point: &Point) -> Result<Self, Invalid> {
        let variables = variables(point.keys());
        let placeholders = Vec::from_iter(variables.iter().map(|(name, variable)| Placeholder {
            name,
            value: &point[*name],
            variable,
        }));
        let with_item = [OWN[0], OWN[1], ITEM];
        let own = Filler { placeholders: &placeholders, later: &OWN };
        let filler = if self.tasks.is_empty() { own } else { Filler { later: &with_item, ..own } };
        let fill = |command: &mut Option<Command>, env: &mut Env| {
            for (name, value) in env {
                *value = filler.text(value).at(name).at("env")?;
            }
            let filled = command.as_ref().map(|command| filler.command(command)).transpose();
            filled.map(|filled| *command = filled).at("command")
        };
        let mut job = Self { grid: Grid::new(), ..self.clone() };
        job.env.extend(variables.iter().map(|(name, variable)| (variable.clone(), format!("{{{name}}}"))));
        fill(&mut job.command, &mut job.env)?;
        for (name, role) in &mut job.roles {
            fill(&mut role.command, &mut role.env).at(name).at("roles")?;
        }
        for (name, stage) in &mut job.tasks {
            let mut paths = stage.lines.iter_mut().chain(&mut stage.glob);
            fill(&mut stage.command, &mut stage.env)
                .and_then(|()| paths.try_for_each(|path| own.text(path).map(|filled| *path = filled)))
                .at(name)
                .at("tasks")?;
        }
        for line in &mut job.setup {
            *line = own.shell_line(line).at("setup")?;
        }
        job.health = job.health.as_ref().map(|health| own.command(health)).transpose().at("health")?;
        Ok(job)
    }

    /// The grid's names that the job does not use. One that seems to be misspelt there is an error.
    pub fn unused_grid_names(&self) -> Result<Vec<&str>, Invalid> {
        let variables = variables(self.grid.keys());
        let is_unused = |name: &&str| {
            !self
                .texts()
                .any(|text| Template::parse(text, &[name]).has_holes() || text.contains(&variables[name]))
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

/// Each name with its variable, such as `RUNYARD_GRID_OPTIMIZER_LR` for `optimizer.lr`. Names that would share one are
/// told apart by `_2` and so on, in sorted order.
fn variables<'a>(names: impl Iterator<Item = &'a String>) -> BTreeMap<&'a str, String> {
    let mut variables = BTreeMap::new();
    for name in BTreeSet::from_iter(names) {
        let plain = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_ascii_uppercase();
        let mut candidates = (1..).map(|number| match number {
            1 => format!("RUNYARD_GRID_{plain}"),
            _ => format!("RUNYARD_GRID_{plain}_{number}"),
        });
        let free = candidates.find(|variable| !variables.values().any(|taken| taken == variable));
        variables.extend(free.map(|variable| (name.as_str(), variable)));
    }
    variables
}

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
    match values.iter().duplicates().next() {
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
        assert_eq!(values(r"a=x\,y,\[,range(n)").unwrap(), r"x\,y | \[ | range(n)");
        assert_eq!(values("a=range(2),range(9,3,-3),choice(b, [c,d])").unwrap(), "0 | 1 | 9 | 6 | b | [c,d]");
        assert_eq!(values("a=range(-0.1,0.31,0.1)").unwrap(), "-0.1 | 0.0 | 0.1 | 0.2 | 0.3");
        for bad in [
            "a=range(0)",
            "a=range(1,2,0)",
            "a=range(1e9)",
            "a=range(99999999)",
            "a",
            "a=",
            "a=1,",
            "a=[1,2",
            "a='1,2",
        ] {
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
        assert_eq!(jobs[1].env["RUNYARD_GRID_A"], "{b}");
    }

    #[test]
    fn each_name_has_a_variable_of_its_own() {
        let names = ["n", "opt.lr", "N"].map(String::from);
        let variables = Vec::from_iter(variables(names.iter()).into_values());
        assert_eq!(variables, ["RUNYARD_GRID_N", "RUNYARD_GRID_N_2", "RUNYARD_GRID_OPT_LR"]);
    }
}
