//! The sbatch flags for a plan. None is sent that was not asked for, and the user's replace runyard's.

use std::time::Duration;

use indexmap::IndexMap;
use runyard_core::job::Resources;
use runyard_core::plan::RolePlan;
use runyard_core::{At, Invalid, Plan};

use super::options::{GpuFlag, MemoryFlag, SlurmOptions};

/// By long name, with a value if the flag takes one.
pub(super) type Flags = IndexMap<String, Option<String>>;

const SHORT: [(&str, &str); 24] = [
    ("a", "array"),
    ("A", "account"),
    ("b", "begin"),
    ("c", "cpus-per-task"),
    ("C", "constraint"),
    ("d", "dependency"),
    ("D", "chdir"),
    ("e", "error"),
    ("G", "gpus"),
    ("H", "hold"),
    ("J", "job-name"),
    ("k", "no-kill"),
    ("L", "licenses"),
    ("M", "clusters"),
    ("n", "ntasks"),
    ("N", "nodes"),
    ("o", "output"),
    ("p", "partition"),
    ("q", "qos"),
    ("s", "oversubscribe"),
    ("t", "time"),
    ("w", "nodelist"),
    ("W", "wait"),
    ("x", "exclude"),
];

/// Flags that would break the run, with what to use instead.
const RESERVED: [(&[&str], &str); 5] = [
    (&["nodes", "ntasks", "ntasks-per-node"], "use -j"),
    (&["output", "error"], "use `runyard logs`"),
    (&["array", "wrap", "wait", "test-only", "parsable", "chdir"], "leave it out"),
    (&["clusters"], "set SLURM_CLUSTERS instead, so that every command asks that cluster"),
    (&["export"], "use -e or --secret"),
];

/// A flag of the user's also displaces runyard's other ways of saying the same.
const RIVALS: [&[&str]; 4] = [
    &["mem", "mem-per-cpu", "mem-per-gpu"],
    &["gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"],
    &["cpus-per-task", "cpus-per-gpu"],
    &["requeue", "no-requeue"],
];

/// For agents to gather, and to write the end.
const TIME_SLACK: Duration = Duration::from_secs(60);

/// The role whose number of nodes Slurm may choose. With several, the nodes' numbers could not be known beforehand.
pub(super) fn flexible_role(plan: &Plan) -> Option<&RolePlan> {
    plan.roles.first().filter(|role| role.min_nodes.is_some() && plan.roles.len() == 1)
}

/// The flags of one part of the job, whose nodes all need `resources`.
pub(super) fn for_nodes(plan: &Plan, nodes: u32, resources: &Resources) -> Result<Flags, Invalid> {
    let options = SlurmOptions::of(&plan.options);
    let mut flags = Flags::new();
    let mut set =
        |name: &str, value: &dyn ToString| drop(flags.insert(name.to_owned(), Some(value.to_string())));
    set("job-name", &plan.run_id);
    match flexible_role(plan) {
        // Given a number of tasks per node, Slurm would settle for the fewest nodes. Its default is one.
        Some(role) => set("nodes", &format!("{}-{nodes}", role.fewest_nodes() + role.spares)),
        None => {
            set("nodes", &nodes);
            set("ntasks-per-node", &1);
        }
    }
    for (name, value) in options.placement() {
        value.as_ref().inspect(|value| set(name, value));
    }
    let minutes = |time: Duration| time.as_secs().div_ceil(60).max(1);
    if let Some(limit) = options.time {
        set("time", &minutes(limit.0));
    } else if let Some(limit) =
        plan.recovery.allocation_time.filter(|limit| plan.time.is_none_or(|time| *limit <= time))
    {
        set("time", &minutes(limit.0));
    } else if let Some(time) = plan.time {
        // The minimum lets a run whose --time is the partition's own limit start.
        let longest = plan.recovery.allocation_time.map_or(Duration::MAX, |limit| limit.0);
        set("time", &minutes(longest.min(time.0 + plan.grace.0 + TIME_SLACK)));
        set("time-min", &minutes(time.0));
    }
    let cpus = resources.cpus.map(|cpus| cpus.rounded_up());
    cpus.inspect(|cpus| set("cpus-per-task", cpus));
    if let Some(gpus) = resources.gpus.map(|gpus| gpus.rounded_up()).filter(|gpus| *gpus > 0) {
        let count = options.gpu_type.map_or(gpus.to_string(), |kind| format!("{kind}:{gpus}"));
        match options.gpu_flag {
            Some(GpuFlag::Gres) => set("gres", &format!("gpu:{count}")),
            Some(GpuFlag::GpusPerNode) => set("gpus-per-node", &count),
            _ => {}
        }
    }
    if let Some(mebibytes) = resources.memory.map(|memory| memory.0.div_ceil(1 << 20)) {
        match options.memory_flag {
            Some(MemoryFlag::Mem) => set("mem", &format!("{mebibytes}M")),
            Some(MemoryFlag::MemPerCpu) => {
                set("mem-per-cpu", &format!("{}M", mebibytes.div_ceil(cpus.unwrap_or(1).into())))
            }
            _ => {}
        }
    }
    flags.insert("requeue".to_owned(), None);
    // Otherwise a failed node may as well end the job, which Slurm then requeues.
    if plan.can_spare_a_node() {
        flags.insert("no-kill".to_owned(), None);
    }

    let theirs = parse(&options.flags.0).at("flags").at("slurm").at("options")?;
    // `--gres=tmpdisk:10G` is no request for GPUs, so it joins runyard's.
    let other_gres = theirs.get("gres").and_then(Option::as_ref).filter(|gres| !names_gpus(gres));
    let gres = other_gres
        .zip(flags.get("gres").and_then(Option::as_ref))
        .map(|(theirs, ours)| format!("{ours},{theirs}"));
    for rivals in RIVALS {
        if theirs
            .keys()
            .any(|name| rivals.contains(&name.as_str()) && (name != "gres" || other_gres.is_none()))
        {
            flags.retain(|name, _| !rivals.contains(&name.as_str()));
        }
    }
    if theirs.contains_key("time") {
        flags.retain(|name, _| name != "time" && name != "time-min");
    }
    flags.extend(theirs.into_iter().chain(gres.map(|gres| ("gres".to_owned(), Some(gres)))));
    Ok(flags)
}

/// `gpumem:20g` is another resource.
fn names_gpus(gres: &str) -> bool {
    gres.split(',').any(|entry| entry.split([':', '/', '=']).find(|word| *word != "gres") == Some("gpu"))
}

fn parse(words: &[String]) -> Result<Flags, Invalid> {
    let mut flags = Flags::new();
    for word in words {
        let unknown =
            || Invalid::new(format!("`{word}` is not an sbatch flag")).help("write it like --mem-per-cpu=4G");
        let (name, value) = if let Some(long) = word.strip_prefix("--") {
            long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)))
        } else if let Some(short) = word.strip_prefix('-') {
            let known = SHORT.iter().find_map(|(letter, name)| Some((*name, short.strip_prefix(letter)?)));
            let (name, value) = known.ok_or_else(|| {
                Invalid::new(format!("`{word}` is not a short flag that runyard knows"))
                    .help("write its long form")
            })?;
            (name, Some(value).filter(|value| !value.is_empty()))
        } else if let Some((_, value @ None)) = flags.last_mut() {
            *value = Some((*word).to_owned());
            continue;
        } else {
            return Err(unknown());
        };
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        {
            return Err(unknown());
        }
        if let Some((_, help)) = RESERVED.iter().find(|(names, _)| names.contains(&name)) {
            return Err(
                Invalid::new(format!("runyard sets or relies on sbatch's --{name} itself")).help(*help)
            );
        }
        flags.insert(name.to_owned(), value.map(str::to_owned));
    }
    Ok(flags)
}

/// One `#SBATCH` line. sbatch has a parser of its own for these, which knows quotes and backslashes.
pub(super) fn directive(name: &str, value: Option<&str>) -> Result<String, Invalid> {
    let Some(value) = value else { return Ok(format!("#SBATCH --{name}")) };
    if value.contains(char::is_control) {
        return Err(Invalid::new(format!(
            "sbatch cannot take a line break or control character in --{name}"
        ))
        .help("remove it"));
    }
    if value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.,:/[]%@=+".contains(&byte)) {
        return Ok(format!("#SBATCH --{name}={value}"));
    }
    Ok(format!("#SBATCH --{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")))
}
