//! A container's command and variables, as a role's.

use indexmap::IndexMap;
use runyard_core::shell::is_name;
use runyard_core::{Invalid, limits};

use super::step::Step;
use crate::process::Process;
use crate::text::Text;

/// What Trainer's own initializer images run, by the end of their names. No other image's entry point is known.
const ENTRY_POINTS: [(&str, &str); 2] = [
    ("kubeflow/trainer/dataset-initializer", "pkg.initializers.dataset"),
    ("kubeflow/trainer/model-initializer", "pkg.initializers.model"),
];
pub const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";

impl Process {
    /// `provided` are the variables that the step's runtime sets. Like Trainer's, they replace the container's.
    pub(super) fn of(step: &Step, provided: &[&str]) -> Result<Self, Invalid> {
        let main = &step.main;
        let mut defined: IndexMap<&str, Text> =
            provided.iter().map(|name| (*name, Text::variable(name))).collect();
        let expand = |text: &str, defined: &IndexMap<&str, Text>| {
            // Each value may double the last.
            let budget = std::cell::Cell::new(limits::COMMAND_BYTES);
            let expanded = Text::expand(text, |name| {
                let may_be_set = !main.env_from.is_empty() && is_name(name);
                let value = defined.get(name).filter(|value| value.bytes() <= budget.get());
                budget.set(budget.get().saturating_sub(defined.get(name).map_or(0, Text::bytes)));
                value.cloned().or_else(|| may_be_set.then(|| Text::variable(name)))
            });
            if budget.get() == 0 || expanded.bytes() > limits::ARGUMENT_BYTES {
                return Err(Invalid::new("an argument or variable passes Linux's limit of 128 KiB")
                    .help("put the value in a file, and pass its path"));
            }
            Ok(expanded)
        };
        let mut env = IndexMap::new();
        for variable in main.env.iter().filter(|variable| !provided.contains(&&*variable.name)) {
            let name = variable.name.as_str();
            if variable.value_from.is_none() {
                let value = expand(variable.value.as_deref().unwrap_or_default(), &defined)?;
                env.insert(name.to_owned(), value.clone());
                defined.insert(name, value);
            } else if is_name(name) {
                env.shift_remove(name);
                defined.insert(name, Text::variable(name));
            }
        }
        let words = main.command.iter().chain(&main.args).map(|word| expand(word, &defined));
        Ok(Self { words: words.collect::<Result<_, _>>()?, env, folder: None })
    }
}

/// The agent takes the place of an image's entry point, and no registry is asked what that was.
pub fn ensure_command(step: &mut Step, has_image: bool) -> Result<(), Invalid> {
    if !step.main.command.is_empty() {
        return Ok(());
    }
    let image = step.main.image.as_deref().unwrap_or_default();
    let is_named = |name: &str| {
        image.split_once(name).is_some_and(|(_, rest)| rest.is_empty() || rest.starts_with([':', '@']))
    };
    if let Some((_, module)) = ENTRY_POINTS.iter().find(|(name, _)| has_image && is_named(name)) {
        step.main.command = ["python", "-m", module].map(String::from).into();
        return Ok(());
    }
    let place = if step.is(super::step::TRAINER) {
        "`trainer` in the TrainJob"
    } else {
        "its container in the runtime"
    };
    Err(Invalid::new("it has no command, and runyard cannot run an image's entry point")
        .help(format!("add a `command` to {place}")))
}
