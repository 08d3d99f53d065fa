//! What a worker runs, when some of it may be known only on its node.

use indexmap::IndexMap;
use runyard_core::Invalid;
use runyard_core::job::{Command, Env};
use runyard_core::shell::is_name;

use crate::text::Text;

/// A process, with the references in its words and variables looked up.
#[derive(Debug, Clone, Default)]
pub struct Process {
    pub words: Vec<Text>,
    /// Those that are given a value.
    pub env: IndexMap<String, Text>,
    pub folder: Option<String>,
}

impl Process {
    /// A list of words where all is known now. Otherwise a shell on the node fills in the rest, and gives way.
    pub fn finish(&self) -> Result<(Command, Env), Invalid> {
        let (mut env, mut line) = (Env::new(), String::new());
        for (name, value) in &self.env {
            match value.known() {
                Some(value) => drop(env.insert(name.clone(), value)),
                None if is_name(name) => line += &format!("export {name}={}; ", value.quoted()),
                None => {
                    return Err(Invalid::new(format!(
                        "`{name}` refers to a variable that is only known on the node"
                    ))
                    .help("name it with letters, digits and `_` alone"));
                }
            }
        }
        line.extend(self.folder.iter().map(|folder| format!("cd {} && ", Text::literal(folder).quoted())));
        let words = self.words.iter().map(Text::known).collect::<Option<_>>().filter(|_| line.is_empty());
        let shell = || {
            Command::Shell(format!(
                "{line}exec {}",
                Vec::from_iter(self.words.iter().map(Text::quoted)).join(" ")
            ))
        };
        Ok((words.map_or_else(shell, Command::Words), env))
    }
}
