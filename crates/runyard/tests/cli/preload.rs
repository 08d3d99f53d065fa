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
scrub = lambda text: re.sub(r"/runyard-[^/]*/(python|bin|bus|state|\d)|-\w{6}$|^\d{5}$|^[0-9a-f]{16}$", "", text)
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
fn a_modules_copy_of_the_variables_has_each_workers_own() {
    let sandbox = Sandbox::new();
    sandbox.write("copied.py", "import os\nENV, PID = os.environ.copy(), os.getpid()");
    sandbox.write("a.py", "import os, copied\nprint(copied.ENV['RANK'], copied.PID != os.getpid())");
    let finished = sandbox.run(&["run", "-j2", "--preload=copied", "a.py"]).expect(0);
    finished.prints("0 True").prints("1 True");
}

#[test]
fn one_unsafe_module_in_a_list_does_not_cost_the_others() {
    let sandbox = Sandbox::new();
    sandbox.write("slow.py", "import os\nPID = os.getpid()");
    sandbox.write("ranked.py", "import os\nRANK = os.environ.get('RANK')");
    sandbox.write("a.py", "import os, ranked, slow\nprint(ranked.RANK, slow.PID != os.getpid())");
    let finished = sandbox.run(&["run", "--preload", "ranked,slow", "a.py"]).expect(0);
    assert_eq!(finished.says("ranked is not preloaded: its import reads RANK").stdout, "0 True\n");
    sandbox.run(&["run", "--preload", "auto,slow", "a.py"]).expect(2).says("cannot be part of a list");
}

/// Installed packages, which note the process that imported them. Those that read the rank cannot be forked.
fn with_packages() -> Sandbox {
    let mut sandbox = Sandbox::new();
    for (name, code) in [
        ("first", "MODE = os.environ.get('MODE'); DICE = __import__('random').Random()"),
        ("second", ""),
        ("ranked", "os.environ.get('RANK')"),
        ("drawing", "import first; __import__('random').random()"),
        ("reading", "import first, second; first.MODE = getattr(second, 'SETTING', None)"),
        ("moded", "import ranked; os.environ['MODE'] = 'moded'"),
        ("setter", "if 'RANK' in os.environ: os.environ['MODE'] = 'ranked'"),
    ] {
        sandbox.write(&format!("site-packages/{name}.py"), &format!("import os\nPID = os.getpid()\n{code}"));
    }
    sandbox.set("PYTHONPATH", sandbox.dir.join("site-packages").to_str().unwrap());
    sandbox.write("own.py", "import os, second\nPID = os.getpid()");
    sandbox
}

const REPORT: &str = "
import os, sys, time
warm = [name for name in ('first', 'second', 'ranked', 'setter', 'own', 'drawing', 'reading') if getattr(sys.modules.get(name), 'PID', os.getpid()) != os.getpid()]
print('attempt', os.environ['RUNYARD_ATTEMPT'], *warm, 'with', first.MODE, open('/proc/self/oom_score_adj').read() == open(f'/proc/{os.getppid()}/oom_score_adj').read())
print('dice', first.DICE.random())
while os.environ['RUNYARD_ATTEMPT'] == '0':
    time.sleep(0.05)
    assert not os.path.exists('go')
";

#[test]
fn by_default_a_restart_finds_the_installed_packages_imported_where_that_changes_nothing() {
    let cases = [
        ("import time\nbegan = time.time()\nimport first, ranked, own", None, "first second with None"),
        ("import os\nos.environ['MODE'] = 'fast'\nimport first", None, "first with fast"),
        (
            "import os, second\nos.environ['MODE'] = os.environ['RANK'][1:] + 'late'\nimport first",
            None,
            "second with late",
        ),
        ("import moded, first", None, "first with moded"),
        ("import second, setter, first", None, "second with ranked"),
        (
            "def main():\n    global first\n    import ranked, first, own\nmain()",
            None,
            "first second with None",
        ),
        (
            "import os, second\nos.getuid()\nos.environ.update(MODE='late')\nimport first",
            None,
            "second with late",
        ),
        ("import random, second\nrandom.seed(1)\nimport drawing, first", None, "second with None"),
        ("import second\nsecond.SETTING = 'set'\nimport reading, first", None, "second with set"),
        ("import first, own", Some("own.py"), "with None"),
        ("import first, own", Some("site-packages/second.py"), "with None"),
    ];
    let check = |(opening, edited, expected): (&str, Option<&str>, &str)| {
        let sandbox = with_packages();
        sandbox.write("a.py", &format!("{opening}{REPORT}"));
        let id = sandbox.run(&["run", "-v", "-d", "-j", "2", "--restarts", "1", "a.py"]).id();
        sandbox.wait_for_log(&id, "attempt 0 with", 2);
        let log = runyard::core::record::Record::at(sandbox.home.join("runs").join(&id)).backend_log(0);
        eventually("the imports", || {
            std::fs::read_to_string(&log).ok()?.contains("preloading is over").then_some(())
        });
        edited.into_iter().for_each(|file| _ = sandbox.write(file, "# Nothing is left."));
        sandbox.write("go", "");
        sandbox.run(&["wait", &id]).expect(0);
        let logs = sandbox.run(&["logs", &id, "--attempt", "1"]).stdout;
        assert_eq!(logs.matches(&format!("attempt 1 {expected} True")).count(), 2, "{opening}: {logs}");
        assert_eq!(
            logs.lines().filter_map(|line| Some(line.split_once("dice")?.1)).collect::<HashSet<_>>().len(),
            2
        );
        assert!(!sandbox.run(&["why", &id]).stdout.contains("preload"));
    };
    // Each mostly waits.
    std::thread::scope(|scope| {
        cases.chunks(4).for_each(|some| _ = scope.spawn(|| some.iter().copied().for_each(check)))
    });
}

#[test]
fn nothing_is_preloaded_unasked_for_a_run_that_cannot_restart_or_says_no() {
    for (flags, is_planned) in [
        (&["--restarts=1"][..], true),
        (&["--allocation-time=1h"], true),
        (&[], false),
        (&["--restarts=1", "--preload=off"], false),
        (&["--restarts=1", "--no-probe"], false),
    ] {
        let sandbox = Sandbox::new();
        let id = sandbox.run(&[&["run", "-v", "-d"], flags, &["python3", "-c", ""]].concat()).id();
        sandbox.run(&["wait", &id]).expect(0);
        let log = runyard::core::record::Record::at(sandbox.home.join("runs").join(&id)).backend_log(0);
        assert_eq!(std::fs::read_to_string(log).unwrap().contains("will preload"), is_planned, "{flags:?}");
    }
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
