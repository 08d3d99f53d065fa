//! Initialised runtimes, and what they do to a job.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::Runtime;
use super::registry::key;
use crate::job::{Env, Role};
use crate::{Invalid, Job};

#[derive(Debug, Clone)]
pub(super) struct Initialised {
    pub own: Runtime,
    pub depends: Vec<String>,
}

/// Runtimes in the order that they were initialised. Only a [`Registry`](super::Registry) makes or changes one.
///
/// ```compile_fail
/// let mut runtimes = runyard_core::runtime::Registry::default().initialise(["torch"]).unwrap();
/// runtimes.own("torch").unwrap().env.clear();
/// ```
#[derive(Debug, Clone)]
pub struct Runtimes(pub(super) IndexMap<String, Initialised>);

impl Runtimes {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// What that runtime's own factory gave.
    pub fn own(&self, name: &str) -> Option<&Runtime> {
        Some(&self.0.get(&key(name))?.own)
    }

    /// The runtime on top of all that it depends on, each once.
    pub fn resolve(&self, name: &str) -> Result<Runtime, Invalid> {
        let (name, _) = self
            .0
            .get_key_value(&key(name))
            .ok_or_else(|| Invalid::unknown("runtime", name, self.names()))?;
        let (mut whole, mut host) = (Runtime::default(), None);
        // The order is this runtime's own, whatever else was initialised before it.
        let (mut seen, mut chain) = (HashSet::new(), vec![(name, self.0[name].depends.iter())]);
        while let Some((layer, depends)) = chain.last_mut() {
            if let Some(next) = depends.find(|next| seen.insert(*next)) {
                chain.push((next, self.0[next].depends.iter()));
                continue;
            }
            let own = &self.0[*layer].own;
            if let Some(other) = own.bootstrap.and_then(|_| host.replace(*layer)) {
                return Err(Invalid::new(format!(
                    "the runtime `{name}` needs both `{other}` and `{layer}` to start its workers"
                ))
                .help("depend on one of them only")
                .at("depends")
                .at(name)
                .at("runtimes"));
            }
            whole.add(own);
            chain.pop();
        }
        Ok(whole)
    }

    pub(crate) fn of_role(&self, job: &Job, role: &Role) -> Result<Runtime, Invalid> {
        self.resolve(role.runtime.as_deref().unwrap_or(job.runtime_name()))
    }

    /// The job with its runtimes' constant variables and images, wherever it has none of its own.
    ///
    /// Images are left out where the backend `has_images` not.
    pub fn apply(&self, job: &Job, has_images: bool) -> Result<Job, Invalid> {
        let fill = |role: &Role, env: &mut Env, image: &mut Option<String>| {
            let runtime = self.of_role(job, role)?;
            let is_new = |name: &String| {
                !job.env.contains_key(name) && !role.env.contains_key(name) && !job.secrets.contains(name)
            };
            let constants = runtime.constants().filter(|(name, _)| is_new(name));
            env.extend(constants.map(|(name, value)| (name.clone(), value.clone())));
            if has_images && image.is_none() && job.image.is_none() {
                *image = runtime.image;
            }
            Ok::<_, Invalid>(())
        };
        let mut applied = job.clone();
        if job.roles.is_empty() {
            fill(&Role::default(), &mut applied.env, &mut applied.image)?;
        }
        for (role, own) in job.roles.values().zip(applied.roles.values_mut()) {
            fill(role, &mut own.env, &mut own.image)?;
        }
        Ok(applied)
    }
}
