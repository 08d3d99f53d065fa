//! Completes `tune run`, as Trainer does: the recipe and its config follow from the runtime's name and the job's shape.

use runyard_core::Invalid;
use runyard_core::job::{Nodes, Procs};

use super::step::Step;

pub const COMMAND: [&str; 2] = ["tune", "run"];
const MODELS: [&str; 4] = ["llama3_2/1B", "llama3_2/3B", LARGE_MODEL, "qwen2_5/1.5B"];
const LARGE_MODEL: &str = "llama3_3/70B";
/// Paths that the runtime's volume decides.
const FIXED: [&str; 4] =
    ["output_dir", "tokenizer.path", "tokenizer.merges_file", "checkpointer.checkpoint_dir"];

/// `torchtune-llama3.2-1b` is for `llama3_2/1B`.
fn model(runtime: &str) -> Option<String> {
    let [_, family, size] = Vec::from_iter(runtime.split('-'))[..] else { return None };
    Some(format!("{}/{}", family.replace('.', "_"), size.to_uppercase()))
        .filter(|model| MODELS.contains(&&**model))
}

/// `theirs` is the command of the runtime's own container.
pub fn complete(step: &mut Step, runtime: &str, theirs: &[String], procs: Procs) -> Result<(), Invalid> {
    let refuse = |message: String, help: &str| Err(Invalid::new(message).help(help));
    let Some(model) = model(runtime) else {
        let message =
            format!("`tune run` takes its model from the runtime's name, and `{runtime}` names none");
        return refuse(message, "use a runtime such as torchtune-llama3.2-1b, or give the whole command");
    };
    let args = &step.main.args;
    let is_fixed = |word: &&String| FIXED.contains(&word.split('=').next().unwrap_or_default());
    if let Some(word) = args.iter().find(is_fixed) {
        return refuse(format!("the runtime decides what `{word}` sets"), "remove it from args");
    }
    let mentions = |key| args.iter().any(|word| word.contains(key));
    let is_quantised = mentions("model.quantize_base") && !mentions("model.use_dora");
    let is_lora = is_quantised || mentions("model.lora_attn_modules");
    let gpus = step.role.resources.or(&step.main.resources.least()).gpus.map(|gpus| gpus.rounded_up());
    let is_multinode = step.role.nodes.map_or(1, Nodes::get) > 1;
    let is_single = !is_multinode && (procs == Procs::Count(1) || gpus == Some(1));
    if is_multinode && (model != LARGE_MODEL || is_lora) {
        return refuse(
            format!("torchtune has no config for this fine-tuning of {model} on several nodes"),
            "set numNodes to 1",
        );
    }
    if is_quantised && model.starts_with("qwen") {
        return refuse(format!("torchtune has no QLoRA config for {model}"), "remove model.quantize_base");
    }
    if is_quantised && !is_single && model != LARGE_MODEL {
        return refuse(format!("torchtune's QLoRA config for {model} is for one device"), "ask for one GPU");
    }

    let method = if is_lora { "lora" } else { "full" };
    let recipe = format!("{method}_finetune_{}", if is_single { "single_device" } else { "distributed" });
    let variant = [(is_single, "_single_device"), (is_multinode, "_multinode")]
        .into_iter()
        .find(|(applies, _)| *applies);
    let config = format!(
        "{model}_{}{}",
        if is_quantised { "qlora" } else { method },
        variant.map_or("", |(_, suffix)| suffix)
    );
    let command = &mut step.main.command;
    command.extend((!is_single).then(|| "--rdzv_endpoint=$(PET_MASTER_ADDR):$(PET_MASTER_PORT)".to_owned()));
    command.extend([recipe, "--config".to_owned(), config]);
    command.extend(theirs.iter().filter(is_fixed).cloned());
    Ok(())
}
