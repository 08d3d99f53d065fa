//! Applies a TrainJob to its runtime, and makes the job.

use std::time::Duration;

use runyard_core::job::{Command, Restarts, Role, Status};
use runyard_core::runtime::Definition;
use runyard_core::units::Span;
use runyard_core::{Invalid, Job};
use serde_json::{Map, Value};

use super::api::{Runtime, TrainJob};
use super::command::{INDEX_VARIABLE, ensure_command};
use super::frameworks::{self, Framework};
use super::off_cluster::StepAdapter;
use super::pods::Pods;
use super::step::{DATASET, MODEL, Step, TRAINER, merge_metadata};
use super::{DEFAULT_MANAGER, KubeflowManifest, annotations, order, rules, torchtune};
use crate::process::Process;

const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
/// Trainer or JobSet sets these itself, whatever the template says.
const OVERWRITTEN: [&str; 2] = ["completions", "completionMode"];
const UNUSED_IN_JOB: [&str; 11] = [
    "activeDeadlineSeconds",
    "backoffLimitPerIndex",
    "managedBy",
    "manualSelector",
    "maxFailedIndexes",
    "podFailurePolicy",
    "podReplacementPolicy",
    "selector",
    "suspend",
    "ttlSecondsAfterFinished",
    "successPolicy",
];

/// What the job's nodes will be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeKind {
    /// Pods, which the controller makes. `suspend`, `managedBy` and queues are its business.
    Controller,
    /// Pods, for a run that a user submits.
    Pods,
    Containers,
    /// Processes of a host, with no image.
    Hosts,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct KubeflowTranslation {
    /// Its first role is the trainer.
    pub job: Job,
    /// What the job does not honour.
    pub warnings: Vec<String>,
    /// The names of the runtime's replicated jobs. The trainer's role does the work of any that has none of its own.
    pub steps: Vec<String>,
    /// Those of the job's new claims that are to outlive the TrainJob.
    pub retained_claims: Vec<String>,
}

/// `flags` is what the command line gives. Its command, shape, resources, image and runtime are for the trainer, and are
/// applied here. The rest only stands in for what a cluster would have supplied, and the caller applies it.
pub fn translate(
    train_job: &KubeflowManifest,
    runtime: &KubeflowManifest,
    target: NodeKind,
    flags: &Job,
) -> Result<KubeflowTranslation, Invalid> {
    let mut translator = KubeflowTranslator {
        name: train_job.name(),
        train_job: train_job.train_job()?,
        runtime: runtime.runtime()?,
        target,
        flags,
        job: Job::default(),
        warnings: Vec::new(),
    };
    let about_train_job = |invalid| train_job.blame(invalid);
    rules::pair(&translator.train_job, &translator.runtime).map_err(about_train_job)?;
    translator.whole_job().map_err(about_train_job)?;
    let mut steps = translator.steps()?;
    order::arrange(&translator.runtime.spec.template.spec, &mut steps, &mut translator.warnings)
        .map_err(|invalid| runtime.blame(rules::under("spec.template.spec.successPolicy")(invalid)))?;
    // The trainer's ranks are then the run's.
    steps.sort_by_key(|step| !step.is(TRAINER));
    let is_alone = steps.len() == 1;
    for step in &mut steps {
        translator.role(step, is_alone).map_err(|invalid| about_train_job(in_step(&step.name, invalid)))?;
    }
    let retained_claims = translator.pods(&steps).map_err(about_train_job)?;

    let KubeflowTranslator { mut job, warnings, train_job: ours, runtime: theirs, .. } = translator;
    annotations::apply(&theirs.metadata.annotations, &mut job).map_err(|invalid| runtime.blame(invalid))?;
    annotations::apply(&ours.metadata.annotations, &mut job).map_err(about_train_job)?;
    let names = theirs.spec.template.spec.replicated_jobs.into_iter().map(|job| job.name).collect();
    job.roles = steps.into_iter().map(|step| (step.name, step.role)).collect();
    Ok(KubeflowTranslation { job, warnings, steps: names, retained_claims })
}

/// By now a step's fields may have come from the runtime, a patch or the TrainJob, so no line is shown.
fn in_step(name: &str, mut invalid: Invalid) -> Invalid {
    invalid.message = format!("step {name}: {}", invalid.message);
    invalid
}

fn seconds(count: u32) -> Span {
    Span(Duration::from_secs(count.into()))
}

struct KubeflowTranslator<'a> {
    name: &'a str,
    train_job: TrainJob,
    runtime: Runtime,
    target: NodeKind,
    flags: &'a Job,
    job: Job,
    warnings: Vec<String>,
}

impl KubeflowTranslator<'_> {
    fn has_pods(&self) -> bool {
        matches!(self.target, NodeKind::Controller | NodeKind::Pods)
    }

    fn allow_restarts(&mut self, restarts: Option<u32>) {
        self.job.restarts = self.job.restarts.map(|restarts| restarts.0).max(restarts).map(Restarts);
    }

    fn whole_job(&mut self) -> Result<(), Invalid> {
        for patch in &self.train_job.spec.runtime_patches {
            merge_metadata(
                &mut self.runtime.spec.template.metadata,
                &patch.training_runtime_spec.template.metadata,
            );
        }
        self.allow_restarts(
            self.runtime.spec.template.spec.failure_policy.max_restarts.filter(|count| *count > 0),
        );
        let (TrainJob { metadata, spec }, theirs) = (&self.train_job, &self.runtime.spec);
        let (set, is_submitted, lacks_pods) =
            (&theirs.template.spec, self.target != NodeKind::Controller, !self.has_pods());
        let queue = metadata.labels.get(QUEUE_LABEL).filter(|_| is_submitted);
        if spec.suspend && is_submitted && queue.is_none() {
            let invalid = Invalid::new("the TrainJob is suspended, and nothing would resume it")
                .help("remove `suspend` to run it now");
            return Err(invalid.at("suspend").at("spec"));
        }
        let group = &theirs.pod_group_policy;
        let fields = [
            ("failurePolicy.rules", !set.failure_policy.rules.is_empty()),
            ("network.subdomain", set.network.subdomain.is_some()),
            ("coordinator", set.coordinator.is_some()),
            ("the template's managedBy", set.managed_by.is_some()),
            ("the template's suspend", set.suspend),
            (
                "managedBy",
                is_submitted && spec.managed_by.as_ref().is_some_and(|manager| manager != DEFAULT_MANAGER),
            ),
            ("podGroupPolicy", lacks_pods && (group.coscheduling.is_some() || group.volcano.is_some())),
            ("ttlSecondsAfterFinished", lacks_pods && set.ttl_seconds_after_finished.is_some()),
            ("the template's labels", lacks_pods && !theirs.template.metadata.labels.is_empty()),
            ("the template's annotations", lacks_pods && !theirs.template.metadata.annotations.is_empty()),
            ("the Kueue queue", lacks_pods && queue.is_some()),
        ];
        let unused: Vec<&str> =
            fields.into_iter().filter(|(_, is_given)| *is_given).map(|(field, _)| field).collect();
        if !unused.is_empty() {
            self.warnings.push(format!("not used in this run: {}", unused.join(", ")));
        }

        self.job.name = Some(self.name.to_owned());
        self.job.time = spec.active_deadline_seconds.map(seconds);
        match self.target {
            NodeKind::Controller | NodeKind::Pods => {
                // The code is the image's, unless the command line points at some of the user's.
                self.job.in_place = self.flags.command.is_none() && self.flags.include.is_empty();
                // As under Trainer, a TrainJob keeps what it writes to its own volumes.
                self.job.output_dir = Some(runyard_core::job::OutputDir::None);
                let given = [("namespace", metadata.namespace.as_ref()), ("queue", queue)];
                let given = given
                    .into_iter()
                    .filter_map(|(name, value)| Some((name.to_owned(), value?.as_str().into())));
                self.job.options.insert("kubernetes".to_owned(), given.collect());
            }
            // A container's command replaces the entry point.
            NodeKind::Containers => {
                self.job
                    .options
                    .insert("docker".to_owned(), [("entrypoint".to_owned(), false.into())].into());
            }
            NodeKind::Hosts => {}
        }
        Ok(())
    }

    /// In the runtime's order.
    fn steps(&mut self) -> Result<Vec<Step>, Invalid> {
        let (spec, policy) = (&self.train_job.spec, &self.runtime.spec.ml_policy);
        let jobs = self.runtime.spec.template.spec.replicated_jobs.iter();
        let mut steps: Vec<Step> = jobs.map(|job| Step::new(job, spec.patches_of(&job.name))).collect();
        if let Some(mpi) = &policy.mpi {
            if self.target != NodeKind::Hosts && self.flags.image.is_none() {
                frameworks::ensure_one_mpi_image(&steps, &spec.trainer)?;
            }
            frameworks::join_mpi_steps(mpi, &mut steps, &mut self.warnings);
        }
        for step in &mut steps {
            let initializers = [(DATASET, &spec.initializer.dataset), (MODEL, &spec.initializer.model)];
            if let Some((_, Some(initializer))) =
                initializers.into_iter().find(|(ancestor, _)| step.is(ancestor))
            {
                step.apply_initializer(initializer);
            }
        }
        Ok(steps)
    }

    /// Returns how the trainer's workers are set up.
    fn trainer(&mut self, step: &mut Step) -> Result<Framework, Invalid> {
        let (trainer, policy, flags) =
            (&self.train_job.spec.trainer, &self.runtime.spec.ml_policy, self.flags);
        let runtimes_command = step.main.command.clone();
        step.apply_trainer(trainer);
        step.role.nodes =
            trainer.num_nodes.or(policy.num_nodes).map(rules::nodes).transpose()?.or(step.role.nodes);
        let mut flagged = Role::default();
        (flagged.nodes, flagged.resources, flagged.image) =
            (flags.nodes, flags.resources.clone(), flags.image.clone());
        flagged.env = flags.env.clone();
        step.apply_flags(&flagged);
        let framework = Framework::of(policy, trainer, step, flags.procs, &mut self.warnings)?;
        if let Some(command) = &flags.command {
            (step.main.command, step.main.args) =
                (command.words().iter().map(|word| word.replace('$', "$$")).collect(), Vec::new());
        } else if policy.torch.is_some()
            && step.main.command == torchtune::COMMAND
            && trainer.command.is_some()
        {
            torchtune::complete(
                step,
                &self.train_job.spec.runtime_ref.name,
                &runtimes_command,
                framework.procs,
            )?;
        }
        if policy.mpi.is_some() {
            frameworks::redirect_hostfile(step);
        }
        Ok(framework)
    }

    fn role(&mut self, step: &mut Step, is_alone: bool) -> Result<(), Invalid> {
        let mut framework = if step.is(TRAINER) { self.trainer(step)? } else { Framework::plain() };
        self.job_fields(step, is_alone)?;
        let has_image = self.target != NodeKind::Hosts || (step.is(TRAINER) && self.flags.image.is_some());
        ensure_command(step, has_image)?;
        let mut folder = None;
        if self.has_pods() {
            step.role.resources = step.role.resources.or(&step.main.resources.least());
        } else {
            step.role.resources = step.role.resources.or(&step.main.resources.most());
            folder = has_image.then(|| step.main.rest.remove("workingDir")).flatten();
            let namespace = self.train_job.metadata.namespace.as_deref().unwrap_or("default");
            let (name, set, flags) = (self.name, &self.runtime.spec.template, self.flags);
            StepAdapter { name, namespace, set, flags, job: &mut self.job, warnings: &mut self.warnings }
                .fit(step)?;
        }
        match step.main.image.clone() {
            Some(image) if !has_image => {
                self.warnings
                    .push(format!("{} runs on the host, so the image {image} is not used", step.name));
            }
            None if has_image => return Err(Invalid::new("it has no image").help("give its container one")),
            image => step.role.image = image,
        }

        let provided = [framework.provided, &[INDEX_VARIABLE]].concat();
        if let Some(variable) = step
            .main
            .env
            .iter()
            .find(|variable| variable.value.is_some() && provided.contains(&&*variable.name))
        {
            self.warnings.push(format!(
                "{}: the runtime sets {}, so the manifest's value is not used",
                step.name, variable.name
            ));
        }
        let mut process = Process::of(step, &provided)?;
        process.folder = folder.as_ref().and_then(Value::as_str).map(String::from);
        let is_torch = framework.runtime == "torchrun";
        let is_replaced = is_torch
            && framework.replace_torchrun(&mut process, step, self.flags.procs.is_some(), &mut self.warnings);
        self.allow_restarts(framework.restarts.map(|restarts| restarts.0));
        let (mut command, env) = process.finish()?;
        if let Some(flagged) = self.flags.command.as_ref().filter(|_| step.is(TRAINER) && !is_replaced) {
            // It means what it means in any other run: placeholders are filled, and under torch it is each worker.
            if matches!(command, Command::Words(_)) && !flagged.to_string().contains("/etc/mpi/") {
                command = flagged.clone();
            }
            if is_torch
                && flagged.words().first().is_some_and(|program| program.ends_with(".py") || program == "-m")
            {
                framework.runtime = "torch";
                framework.set_torch_variables();
            }
        }
        (step.role.command, step.role.env, step.role.procs) = (Some(command), env, Some(framework.procs));
        self.ensure_no_pod_names(&process)?;

        let mut definition = Definition::default();
        let flagged = self.flags.runtime.clone().filter(|_| step.is(TRAINER));
        definition.depends = vec![flagged.unwrap_or(framework.runtime.to_owned())];
        definition.env = framework.env;
        definition.env.insert(INDEX_VARIABLE.to_owned(), "{node_rank}".to_owned());
        let name = format!("kubeflow-{}", step.name);
        self.job.runtimes.insert(name.clone(), definition);
        step.role.runtime = Some(name);
        Ok(())
    }

    /// JobSet's names for pods do not exist here, and a command that used one would wait for ever.
    fn ensure_no_pod_names(&self, process: &Process) -> Result<(), Invalid> {
        let jobs = &self.runtime.spec.template.spec.replicated_jobs;
        let hosts: Vec<String> = jobs.iter().map(|job| format!("{}-{}-0-", self.name, job.name)).collect();
        let texts = process.words.iter().chain(process.env.values()).map(ToString::to_string);
        match texts.into_iter().find_map(|text| hosts.iter().find(|host| text.contains(*host))) {
            Some(host) => {
                Err(Invalid::new(format!("it names the pod {host}N, and runyard's nodes have other names"))
                    .help("use the runtime's variable for that address, such as $(PET_MASTER_ADDR)"))
            }
            None => Ok(()),
        }
    }

    /// The fields of the step's batch Job.
    fn job_fields(&mut self, step: &Step, is_alone: bool) -> Result<(), Invalid> {
        let spec = &step.template.spec;
        self.allow_restarts(spec.backoff_limit);
        self.job.grace = self.job.grace.max(step.pod().termination_grace_period_seconds.map(seconds));
        let mut unused = Vec::new();
        for (key, value) in spec.rest.iter().filter(|(key, _)| !OVERWRITTEN.contains(&key.as_str())) {
            let count = value.as_u64().and_then(|count| u32::try_from(count).ok());
            match (key.as_str(), count) {
                ("activeDeadlineSeconds", Some(count)) if is_alone => {
                    self.job.time = self.job.time.into_iter().chain([seconds(count)]).min();
                }
                ("backoffLimitPerIndex", Some(_)) => self.allow_restarts(count),
                ("podFailurePolicy", _) if let Some(statuses) = final_statuses(value) => {
                    self.job.final_statuses.extend(statuses)
                }
                ("successPolicy", _) => {
                    return Err(Invalid::new("a role succeeds only when all of its workers have")
                        .help("remove the Job's successPolicy"));
                }
                (key, _) if UNUSED_IN_JOB.contains(&key) => unused.push(key),
                (key, _) => {
                    return Err(Invalid::unknown(
                        "key",
                        key,
                        UNUSED_IN_JOB.into_iter().chain(["template", "parallelism", "backoffLimit"]),
                    ));
                }
            }
        }
        if !unused.is_empty() {
            self.warnings.push(format!(
                "{}: these fields of its Job are not used: {}",
                step.name,
                unused.join(", ")
            ));
        }
        Ok(())
    }

    /// Returns the claims that are to outlive the TrainJob.
    fn pods(&mut self, steps: &[Step]) -> Result<Vec<String>, Invalid> {
        if !self.has_pods() {
            return Ok(Vec::new());
        }
        let flags = self.flags.options.get("kubernetes").cloned().unwrap_or_default();
        let pods = Pods { name: self.name, set: &self.runtime.spec.template, steps, flags: &flags };
        let mut roles = Map::new();
        for step in steps {
            roles.insert(
                step.name.clone(),
                pods.role(step, &mut self.warnings).map_err(|invalid| in_step(&step.name, invalid))?,
            );
        }
        let options = self.job.options.entry("kubernetes".to_owned()).or_default();
        options.extend(pods.options(&self.runtime.spec.pod_group_policy));
        options.insert("roles".to_owned(), roles.into());
        Ok(pods.retained_claims())
    }
}

/// The statuses that a pod failure policy makes final, if that is all that it does.
fn final_statuses(policy: &Value) -> Option<Vec<Status>> {
    let mut statuses = Vec::new();
    for rule in policy["rules"].as_array()? {
        let codes = &rule["onExitCodes"];
        let values = codes["values"]
            .as_array()
            .filter(|_| rule["action"] == "FailJob" && codes["operator"] == "In")?;
        for value in values {
            statuses.push(value.to_string().parse().ok()?);
        }
    }
    Some(statuses)
}
