//! `--requirements`, with the real uv, and wheels that the tests make in place of an index.

use std::path::Path;

use crate::harness::{Sandbox, require};

const WHEEL: &str = r#"
import sys, zipfile
version = sys.argv[1]
with zipfile.ZipFile(f"{sys.argv[2]}/dep-{version}-py3-none-any.whl", "w") as wheel:
    wheel.writestr("dep.py", f"VERSION = {version}")
    wheel.writestr(f"dep-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: dep\nVersion: {version}\n")
    wheel.writestr(f"dep-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.writestr(f"dep-{version}.dist-info/RECORD", "")
"#;
const BUILDING: &str = "building the environment";

fn with_uv(mut sandbox: Sandbox) -> Sandbox {
    let (uv, beside) = (require("RUNYARD_TEST_UV"), sandbox.dir.parent().unwrap().to_owned());
    sandbox.set("PATH", &format!("{}:{}", require("PATH"), Path::new(&uv).parent().unwrap().display()));
    std::fs::create_dir(beside.join("wheels")).unwrap();
    for version in ["1", "2"] {
        assert!(
            sandbox.program("python3").args(["-c", WHEEL, version, "../wheels"]).status().unwrap().success()
        );
    }
    for (name, value) in [("UV_OFFLINE", "1"), ("UV_PYTHON_DOWNLOADS", "never")] {
        sandbox.set(name, value);
    }
    sandbox.set("UV_FIND_LINKS", beside.join("wheels").to_str().unwrap());
    sandbox.set("UV_CACHE_DIR", beside.join("uv").to_str().unwrap());
    sandbox.write("main.py", "import dep, mine\nprint(dep.VERSION, mine.WORD)");
    sandbox.write("src/mine/__init__.py", "WORD = 'old'");
    sandbox
}

#[test]
#[ignore = "needs uv"]
fn an_environment_is_built_once_for_each_content() {
    let sandbox = with_uv(Sandbox::new());
    sandbox.write("requirements.txt", "-r base.txt");
    let run = |pinned: &str| {
        sandbox.write("base.txt", pinned);
        sandbox.run(&["run", "--requirements", "requirements.txt", "main.py"])
    };
    assert_eq!(run("dep==1").expect(0).says(BUILDING).stdout, "1 old\n");
    assert_eq!(run("dep==2").expect(0).says(BUILDING).stdout, "2 old\n");
    let again = run("dep==1").expect(0);
    assert!(again.stdout == "1 old\n" && !again.stderr.contains(BUILDING), "{}", again.stderr);
    run("dep==3").expect(2).says("dep==3");
    assert_eq!(sandbox.run(&["list", "--json"]).json().as_array().unwrap().len(), 3);
}

/// The resumed run has its own snapshot of the package, and then the new one with the new packages.
fn expect_code_as_submitted(sandbox: &Sandbox, flags: &[&str], prepare: &str) {
    let project = |version: u32| {
        let head = format!("[project]\nname = 'mine'\nversion = '1'\ndependencies = ['dep=={version}']\n");
        sandbox.write(
            "pyproject.toml",
            &(head + "[build-system]\nrequires = ['uv_build']\nbuild-backend = 'uv_build'"),
        );
        sandbox.shell(prepare).finish().expect(0);
    };
    project(1);
    let run = [&["run"], flags, &["--requirements", "pyproject.toml", "main.py"]].concat();
    assert_eq!(sandbox.run(&run).expect(0).stdout, "1 old\n");
    sandbox.write("src/mine/__init__.py", "WORD = 'newer'");
    project(2);
    assert_eq!(sandbox.run(&["resume", "last"]).expect(0).stdout, "1 old\n");
    assert_eq!(sandbox.run(&["resume", "last", "--new-code"]).expect(0).stdout, "2 newer\n");
}

#[test]
#[ignore = "needs Slurm and uv"]
fn a_locked_package_runs_on_nodes_with_no_network() {
    require("RUNYARD_TEST_SLURM");
    expect_code_as_submitted(&with_uv(Sandbox::new().patient()), &["-b", "slurm"], "uv lock");
}

#[test]
#[ignore = "needs Docker and uv"]
fn a_package_runs_in_an_image() {
    let target = crate::docker::target();
    let mut sandbox = with_uv(target.sandbox);
    sandbox.set("UV_PYTHON", &format!("{}/oldest/bin/python", require("RUNYARD_TOOLS_DIR")));
    expect_code_as_submitted(&sandbox, &Vec::from_iter(target.flags.iter().map(String::as_str)), "true");
}
