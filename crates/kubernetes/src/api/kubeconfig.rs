//! Finds the kubeconfig as `kubectl` would in a given environment.

use std::collections::HashMap;

use kube::config::{Kubeconfig, KubeconfigError};
use runyard_host::Environment;

pub fn read(environment: &Environment) -> Result<Kubeconfig, KubeconfigError> {
    let listed = environment.var_os("KUBECONFIG").into_iter().flat_map(std::env::split_paths);
    let mut files = Vec::from_iter(
        listed.filter(|file| !file.as_os_str().is_empty()).map(|file| environment.resolve(file)),
    );
    if files.iter().any(|file| file.exists()) {
        files.retain(|file| file.exists());
    }
    let mut files = files.into_iter();
    let first =
        Kubeconfig::read_from(files.next().unwrap_or_else(|| environment.home().join(".kube/config")))?;
    let mut config = files.try_fold(first, |config, file| config.merge(Kubeconfig::read_from(file)?))?;

    // kube starts a program for credentials with this process's variables, and then applies these two lists.
    for program in config.auth_infos.iter_mut().filter_map(|user| user.auth_info.as_mut()?.exec.as_mut()) {
        let entry = |(name, value): (&str, &str)| {
            HashMap::from([("name".into(), name.into()), ("value".into(), value.into())])
        };
        let given = Vec::from_iter(
            environment.text_vars().map(entry).chain(program.env.take().into_iter().flatten()),
        );
        let is_foreign = |name: &String| given.iter().all(|entry| entry.get("name") != Some(name));
        let current = Environment::current();
        program.drop_env =
            Some(current.text_vars().map(|(name, _)| name.to_owned()).filter(is_foreign).collect());
        program.env = Some(given);
    }
    Ok(config)
}
