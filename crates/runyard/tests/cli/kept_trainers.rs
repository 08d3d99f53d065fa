//! `--keep-state` for stock scripts of Lightning and of Transformers' Trainer.

use crate::harness::{Finished, Sandbox};
use crate::torch::with_torch;

const KEEP: &str = "--keep-state --keep-every 1";

fn with_script(text: &str) -> Sandbox {
    let sandbox = with_torch();
    sandbox.write("train.py", text);
    sandbox
}

fn run(sandbox: &Sandbox, arguments: &str) -> Finished {
    sandbox.run(&Vec::from_iter(arguments.split_whitespace()))
}

/// Each one that differs from the one before, since a script may end twice.
fn results(finished: &Finished) -> Vec<&str> {
    let mut results =
        Vec::from_iter(finished.stdout.lines().filter_map(|it| Some(it.split_once("result ")?.1)));
    results.dedup();
    assert!(!results.is_empty(), "{}", finished.stdout);
    results
}

/// The faults lead back to `steps`, and each makes rank 0 load at most `batches` more.
#[track_caller]
fn assert_recovers(plain: &Finished, struck: &Finished, steps: &[u32], batches: usize) {
    assert_eq!(results(struck), results(plain), "{}", struck.stderr);
    let restored = struck.stderr.split("going on from step ").skip(1);
    let restored =
        Vec::from_iter(restored.map(|rest| rest.split(',').next().unwrap().parse::<u32>().unwrap()));
    assert_eq!(restored, steps, "{}", struck.stderr);
    assert!(!struck.stderr.contains("start cold"), "{}", struck.stderr);
    let loaded = |it: &Finished| it.stdout.matches("a batch").count();
    assert!(loaded(struck) <= loaded(plain) + steps.len() * batches, "{}", struck.stdout);
}

#[test]
#[ignore = "needs PyTorch"]
fn lightning_goes_on_exactly_and_gives_no_fold_anothers_state() {
    let sandbox = with_script(include_str!("kept_lightning.py"));
    let plain = run(&sandbox, "run train.py --folds 2").expect(0);
    // After the fourth fault the script skips the first fold, whose state is the kept one.
    let faults = "2:step 6:step 7:saved 0:fold 8:validation";
    // Lightning's import reads the rank, so it can be preloaded only where there is none.
    let start = format!("run {KEEP} --runtime plain --preload lightning.pytorch");
    let struck = run(&sandbox, &format!("{start} train.py --folds 2 --callback {faults}")).expect(0);
    assert_recovers(&plain, &struck, &[2, 6, 6, 17, 25], 2);
}

#[test]
#[ignore = "needs PyTorch"]
fn lightning_goes_on_with_what_hooks_have_added_more_patience_and_another_loss() {
    let script = r#"
import copy, lightning.pytorch as pl, torch
patience, weight = eval(open("options").read())
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.loss = torch.nn.Linear(1, 1), torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight))
        self.register_buffer("bank", torch.zeros(0))
    def training_step(self, batch, _):
        self.bank = torch.cat([self.bank, batch[0]])
        self.log("score", 1.0)
        return self.loss(self.net(batch), batch)
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.optimizers = [torch.optim.Adam(self.parameters())]
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)
            self.teacher.bias.fill_(7)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
stopper = pl.callbacks.EarlyStopping("score", patience=patience)
trainer, model = pl.Trainer(max_epochs=9, logger=False, enable_checkpointing=False, callbacks=stopper), Model()
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 1)))
print("result", trainer.global_step, int(trainer.optimizers[0].state[model.net.bias]["step"]), model.loss.pos_weight.item())
assert model.teacher.bias == 7 and model.bank.sum() == trainer.global_step
"#;
    let sandbox = with_script(script);
    sandbox.write("options", "1, 1.0");
    run(&sandbox, "run --keep-state train.py").expect(0).prints("result 4 2 1.0");
    sandbox.write("options", "3, 5.0");
    run(&sandbox, "resume last").expect(0).prints("result 8 6 5.0");
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_lightning_goes_on_exactly_with_three_ranks() {
    let sandbox =
        with_script(&include_str!("kept_lightning.py").replace("lightning.pytorch", "pytorch_lightning"));
    let script = "-j 3 train.py";
    let plain = run(&sandbox, &format!("run {script}")).expect(0);
    let struck = run(&sandbox, &format!("run {KEEP} {script} 10:step")).expect(0);
    assert_recovers(&plain, &struck, &[10], 2);
}

#[test]
#[ignore = "needs PyTorch"]
fn transformers_trainer_goes_on_exactly_and_refuses_what_it_cannot_keep() {
    let sandbox = with_script(include_str!("kept_transformers.py"));
    let plain = run(&sandbox, "run train.py").expect(0);
    let faults = "2:step 4:evaluation 6:epoch 6:step 8:saving 13:step 16:end";
    let start = format!("run {KEEP} --preload transformers.trainer");
    let struck = run(&sandbox, &format!("{start} train.py {faults}")).expect(0);
    assert_recovers(&plain, &struck, &[2, 3, 5, 6, 7, 13, 16], 3);

    sandbox
        .write("train.py", &sandbox.read("train.py").replace("StoppingCallback(2)", "StoppingCallback(3)"));
    run(&sandbox, "resume last --new-code").expect(0).prints(" at 20,");
    sandbox.write("train.py", &sandbox.read("train.py").replace("learning_rate=0.01", "learning_rate=0.02"));
    run(&sandbox, "resume last --new-code").expect(1).says("['lr'] now starts as 0.02, not 0.01");
    run(&sandbox, "run --keep-state train.py --find-batch-size")
        .expect(1)
        .says("cannot keep the state of a Trainer with auto_find_batch_size");
}

#[test]
#[ignore = "needs PyTorch"]
fn transformers_trainer_goes_on_exactly_with_three_ranks() {
    let sandbox = with_script(include_str!("kept_transformers.py"));
    let script = "-j 3 --preload transformers.trainer train.py";
    let plain = run(&sandbox, &format!("run {script}")).expect(0);
    let struck = run(&sandbox, &format!("run {KEEP} {script} 3:step 6:step")).expect(0);
    assert_recovers(&plain, &struck, &[3, 6], 5);
}

#[test]
fn a_run_in_which_no_trainer_keeps_anything_says_so() {
    run(&Sandbox::new(), "run --keep-state true").expect(0).says("no trainer has kept any state");
}
