//! Warm starts, which a script cannot tell from cold ones.

use std::collections::HashSet;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{Sandbox, eventually};
use crate::survival::survivor;
use crate::torch::{weights, with_torch};

/// Counts its imports in a file.
const SLOW: &str =
    "import sys\nwith open('imports', 'a') as file: file.write('.')\nprint('loading', file=sys.stderr)\n";

const MIRROR: &str = r#"
import slow, atexit, os, re, signal, sys, traceback
main = vars(sys.modules["__main__"])
print(__name__, sys.argv, sys.flags, os.getcwd(), sorted(main), main.get("__file__"), __spec__ and __spec__.name)
scrub = lambda text: re.sub(r"/runyard-[^/]*/(python|bin|bus|\d)|-\w{6}$|^\d{5}$|^[0-9a-f]{16}$", "", text)
print([scrub(folder) for folder in sys.path], {name: scrub(value) for name, value in sorted(os.environ.items())})
print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(os.getsid(0) == os.getpid(), open(f"/proc/{os.getppid()}/comm").read(), len(os.listdir("/proc/self/fd")))
print(len(traceback.extract_stack()), sys.stdout.seekable(), sys.stdout.write_through, repr(sys.stdin.read()))
atexit.register(print, "at exit")
if sys.argv[1] == "kill": os.kill(os.getpid(), signal.SIGTERM)
sys.exit(7) if sys.argv[1] == "exit" else 1 / 0
"#;

#[test]
fn a_script_sees_what_it_would_in_a_cold_start() {
    let mut sandbox = Sandbox::new();
    // As in most images.
    for locale in ["LANG", "LC_ALL", "LC_CTYPE"] {
        sandbox.set(locale, "");
    }
    sandbox.write("slow.py", SLOW);
    sandbox.write("mirror.py", MIRROR);
    for (command, status) in [
        (&["mirror.py", "exit", "a b"][..], 7),
        (&["-m", "mirror", "raise"], 1),
        (&["python3", "-O", "mirror.py", "kill"], 143),
    ] {
        let [cold, warm] = [&[][..], &["--preload", "slow"]].map(|flags| {
            let finished = sandbox.run(&[&["run"], flags, command].concat()).expect(status);
            assert!(!finished.stderr.contains("start cold"), "{}", finished.stderr);
            let logs = sandbox.run(&["logs", "last"]);
            logs.stdout + &logs.stderr
        });
        assert_eq!(cold, warm);
    }
}

#[test]
fn a_node_imports_once_for_all_ranks_and_attempts_and_a_spare_does_so_ahead() {
    let sandbox = Sandbox::new();
    sandbox.write("slow.py", SLOW);
    sandbox.write("a.py", "import slow, os, sys\nsys.exit(os.environ['RUNYARD_ATTEMPT'] == '0')");
    sandbox.run(&["run", "-j", "3", "--restarts", "1", "--preload", "slow", "a.py"]).expect(0);
    assert_eq!(sandbox.read("imports"), ".");

    survivor(&sandbox, &["run", "--spares", "1", "--preload", "slow"], 1, 1);
    eventually("the spare's import", || (sandbox.read("imports") == "...").then_some(()));
}

#[test]
fn a_preloaded_python_that_is_killed_is_started_again() {
    let sandbox = Sandbox::new();
    sandbox.write("slow.py", "import os\nPID = os.getpid()");
    let script = "import slow, os, time\nprint(slow.PID, os.getpid(), 'ready')\ntime.sleep(1000 * (os.environ['RUNYARD_ATTEMPT'] == '0'))";
    sandbox.write("a.py", script);
    let running = sandbox.start(&["run", "--restarts", "1", "--preload", "slow", "a.py"]);
    for pid in running.wait_for("ready", 1).split(' ').take(2) {
        kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
        eventually("its end", || (!std::fs::exists(format!("/proc/{pid}")).unwrap()).then_some(()));
    }
    let stdout = running.finish().expect(0).stdout;
    assert_eq!(stdout.split_whitespace().collect::<HashSet<_>>().len(), 5, "{stdout}");
}

#[test]
fn what_cannot_be_preloaded_safely_says_why_and_starts_cold() {
    for (module, script, reason) in [
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
            "",
            "starts a thread",
        ),
        ("import os; RANK = os.environ.get('RANK')", "", "reads RANK"),
        ("LOG = open('log', 'a')", "", "log open"),
        ("import random; DICE = random.Random()", "", "slow.DICE would give every worker the same"),
        ("import os; assert 'RUNYARD_RANK' in dict(os.environ)", "", "raised AssertionError"),
        ("import os; 'RUNYARD_RANK' in dict(os.environ) or os._exit(3)", "", "has ended"),
        ("", "os.environ['OMP_NUM_THREADS'] = '2'", "a.py sets OMP_NUM_THREADS"),
        ("import os; os.environ.get('MODE')", "import helper", "helper.py sets MODE"),
        ("", "import sys; sys.path.insert(0, 'vendor')", "a.py changes sys.path"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("slow.py", module);
        sandbox.write("helper.py", "import os\nos.environ.setdefault('MODE', 'fast')");
        sandbox.write("a.py", &format!("import os\n{script}\nimport slow\nprint(os.environ['RANK'])"));
        let finished = sandbox.run(&["run", "-j", "2x1", "--preload", "slow", "a.py"]).expect(0).says(reason);
        assert_eq!(
            (finished.sorted_lines(), finished.stderr.matches("start cold").count()),
            (vec!["[0] 0", "[1] 1"], 1)
        );
    }
    for command in [&["sh", "-c", "echo once"][..], &["python3", "-I", "-c", "print('once')"]] {
        let finished = Sandbox::new().run(&[&["run", "--preload", "json"], command].concat());
        assert_eq!(finished.expect(0).says("is not a .py file").stdout, "once\n");
    }
    Sandbox::new().run(&["run", "--preload", "a b", "true"]).expect(2).says("is not a module's name");
}

#[test]
#[ignore = "needs PyTorch"]
fn random_numbers_differ_between_workers_unless_an_import_has_seeded_them() {
    let sandbox = with_torch();
    let draw = "import random, numpy.random, torch\nfor dice in random.random(), numpy.random.rand(), torch.rand(1).item(): print(dice)";
    sandbox.write("a.py", draw);
    sandbox.write(
        "seeded.py",
        "import random, numpy.random, torch\nrandom.seed(1); numpy.random.seed(2); torch.manual_seed(3)",
    );
    for (modules, different) in [("torch,numpy.random", 6), ("seeded", 3)] {
        let finished = sandbox.run(&["run", "-j", "2", "--preload", modules, "a.py"]).expect(0);
        assert!(!finished.stderr.contains("start cold"), "{}", finished.stderr);
        assert_eq!(finished.stdout.lines().map(|line| &line[4..]).collect::<HashSet<_>>().len(), different);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn ddp_ends_with_the_same_weights_after_a_warm_restart() {
    let sandbox = with_torch();
    let command = ["ddp.py", "--steps", "400", "--checkpoint-dir", "{output_dir}"];
    let calm = sandbox.run(&[&["run", "-j", "2"][..], &command].concat()).expect(0);
    let running =
        sandbox.start(&[&["run", "-j", "2", "--restarts", "1", "--preload", "torch"][..], &command].concat());
    let output = running.wait_for("checkpoint at step", 1);
    let pid = output.lines().find_map(|line| line.strip_prefix("[1] rank 1 pid ")?.parse().ok());
    kill(Pid::from_raw(pid.unwrap()), Signal::SIGKILL).unwrap();
    let finished = running.finish().expect(0).says("restart 1 of 1");
    assert!(
        !finished.stderr.contains("start cold") && !finished.stderr.contains("[c10d]"),
        "{}",
        finished.stderr
    );
    assert_eq!(weights(&finished), weights(&calm));
}
