//! A team file and a machine go in; a site, or an error that shows the key and the line, comes out.

use std::path::Path;

use runyard_core::job::Command;
use runyard_core::plan::Placement;
use runyard_core::runtime;
use runyard_core::site::{Machine, Origins, PathMap, Team};
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Plan, Site};

#[derive(Clone, Copy)]
struct Host {
    name: &'static str,
    kernel: &'static str,
}

const LAPTOP: Host = Host { name: "laptop.home", kernel: "6.1.0" };

impl Machine for Host {
    fn variable(&self, name: &str) -> Option<String> {
        let known = [("USER", "ada"), ("HOME", "/home/ada"), ("EMPTY", "")];
        known.into_iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_owned())
    }

    fn host_name(&self) -> String {
        self.name.split('.').next().unwrap().to_owned()
    }

    fn full_host_name(&self) -> String {
        self.name.to_owned()
    }

    fn kernel_release(&self) -> String {
        self.kernel.to_owned()
    }

    fn has_path(&self, path: &str) -> bool {
        path == "/home/ada"
    }

    fn slurm_cluster(&self) -> Option<String> {
        Some("tiger".to_owned())
    }
}

fn read(text: &str, host: Host) -> Result<(Site, Vec<String>), Invalid> {
    let (team, mut site) = (Team::parse(Source::new("team.yaml", text))?, Site::default());
    site.cluster = team.detect(&host)?.0.to_owned();
    team.read(&mut site, &mut Origins::new(), &host).map(|warnings| (site, warnings))
}

fn site(text: &str) -> Site {
    read(text, LAPTOP).unwrap_or_else(|invalid| panic!("{text}\n{invalid}")).0
}

fn plan(team: &str, job: &str) -> Result<Plan, Invalid> {
    let site = site(team);
    let paths = PathMap::new(&site, |folder| folder != "/gone")?;
    let (job, mut registry) = (Source::new("job.yaml", job).parse()?, runtime::Registry::default());
    registry.define(&site.runtimes, runtime::Origin::Team);
    let runtimes = registry.initialise_for(&job)?;
    let job = site.apply(&runtimes.apply(&job, true)?, &paths, true)?;
    let placement = Placement::new(Path::new("/work"), Path::new("/old/out")).unwrap();
    Plan::of_applied(&job, &runtimes, &site, "id-1", placement)
}

#[test]
fn the_first_cluster_whose_rule_holds_is_chosen() {
    let host = Host { name: "login1.hpc.example.org", ..LAPTOP };
    for (rule, holds) in [
        (r"{hostname: '\.hpc\.example\.org$'}", true),
        (r"{hostname: '^login\d$'}", true),
        ("{hostname: elsewhere}", false),
        ("{variable: USER}", true),
        ("{variable: EMPTY}", false),
        ("{variable: USER=ada}", true),
        ("{variable: USER=bob}", false),
        ("{path: '/home/${oc.env:USER}'}", true),
        ("{path: '${oc.env:UNSET}'}", false),
        ("{slurm_cluster: Tiger}", true),
        ("{slurm_cluster: tiger, path: /scratch}", false),
        ("[{path: /scratch}, {slurm_cluster: tiger}]", true),
        ("{}", false),
    ] {
        let text = format!("default:\ncampus: {{detect: {rule}}}\nlater: {{detect: {rule}}}");
        assert_eq!(read(&text, host).unwrap().0.cluster, if holds { "campus" } else { "default" }, "{rule}");
    }
    let nowhere = read("a: {detect: {path: /a}}\nb: {}", host).unwrap_err();
    assert!(nowhere.help.unwrap().ends_with("one of: a, b"));
}

#[test]
fn a_file_without_rules_gets_audiocrafts() {
    let cluster = |text, name, kernel| read(text, Host { name, kernel }).unwrap().0.cluster;
    let all = "default: {}\nrsc: {}\nfair: {}\naws: {}";
    assert_eq!(cluster(all, "a.fair", "5.15.0-1051-aws"), "aws");
    assert_eq!(cluster(all, "ip-10-0-0-1.ec2.internal", "6.1"), "aws");
    assert_eq!(cluster(all, "devfair0.h2.fair", "6.1"), "fair");
    assert_eq!(cluster(all, "a.facebook.com", "6.1"), "rsc");
    assert_eq!(cluster(all, "a.fair.example.org", "6.1"), "default");
    assert_eq!(cluster("default: {}", "a.fair", "6.1"), "default");
    assert_eq!(cluster("default: {}\nfair: {}\nb: {detect: {path: /b}}", "a.fair", "6.1"), "default");
}

/// OmegaConf 2.4 gives each of these values.
#[test]
fn interpolations_are_omegaconfs() {
    for (typed, expected) in [
        ("/a/${oc.env:USER}/b", "/a/ada/b"),
        ("${ oc.env : USER }", "ada"),
        ("${oc.env:EMPTY,d}", ""),
        ("${oc.env:UNSET, d e }", "d e"),
        ("${oc.env:UNSET,007}", "007"),
        (r#"${oc.env:UNSET,"a,b}"}"#, "a,b}"),
        (r"${oc.env:UNSET,a\,b}", "a,b"),
        ("${oc.env:UNSET,${oc.env:USER}/x}", "ada/x"),
        ("${oc.env:UNSET,'a ${oc.env:USER}'}", "a ada"),
        ("${root}/${other.k}", "/top/ok"),
        ("${other[k]} ${other.list.0} ${other.list[1]}", "ok 1 2"),
        ("${.K} ${..image} ${other.own} ${alias.k}", "sibling img ok ok"),
        ("${${oc.env:UNSET,other}.k}", "ok"),
        (r"\${x} \\${root} \\\${x}", r"${x} \/top \${x}"),
        (r"a\1\\c $A $ {", r"a\1\\c $A $ {"),
    ] {
        let text = format!(
            "root: /top\nalias: ${{other}}\nother: {{k: ok, own: '${{.k}}', list: [1, 2]}}\n\
             unused: {{runs_dir: '${{oc.env:UNSET}}'}}\n\
             default:\n  image: img\n  env:\n    K: sibling\n    V: |-\n      {typed}"
        );
        assert_eq!(site(&text).env["V"], expected, "{typed}");
    }
    let whole = site("a: {setup: [x, y]}\ndefault:\n  setup: ${a.setup}\n  image: ${oc.env:UNSET,null}");
    assert_eq!((whole.setup, whole.image), (vec!["x".to_owned(), "y".to_owned()], None));
}

#[test]
fn anchors_and_merges_keep_their_order_and_values_stay_as_typed() {
    let site = site(
        "base: &base\n  dora_dir: ~/runs\n  backend: docker\n  env: {A: no, B: 007, C: 1.10, D: &n 0x1F, E: *n}\n\
         maps: &maps {'^/a': /b, '^/b': /c}\n\
         default:\n  backend: slurm\n  <<: [*base, {backend: local, image: i}]\n  dataset_mappers: {<<: *maps, '^/c': /d}",
    );
    assert_eq!(site.backend.as_deref(), Some("slurm"));
    assert_eq!((site.runs_dir.as_deref(), site.image.as_deref()), (Some("/home/ada/runs"), Some("i")));
    assert_eq!(Vec::from_iter(site.env.values()), ["no", "007", "1.10", "0x1F", "0x1F"]);
    assert_eq!(PathMap::new(&site, |_| true).unwrap().path("/a/x").unwrap(), "/d/x");
}

#[test]
fn files_as_people_write_them_give_the_same_site() {
    let clean =
        "default:\n  runs_dir: /r\n  setup: [a]\n  slurm_exclude: a,b\n  resources: {big: {gpus: 8}}\n";
    for text in [
        clean.replace('\n', "\r\n"),
        format!("\n# ours\n---\n{}", clean.replace('\n', "\n\n")),
        clean.replace("runs_dir", "Runs-Dir").replace("gpus", "GPUs"),
        clean.replace("[a]", "a").replace("a,b", "[a, b]"),
        format!("{clean}  dora_dir: /dora\n  image:\n  mounts:\n"),
    ] {
        assert_eq!(site(&text), site(clean), "{text}");
    }
    assert_eq!(site("Default: {image: i}").image.as_deref(), Some("i"));
    assert_eq!(site("# nothing yet").file.as_deref(), Some("team.yaml"));
    let (_, warnings) = read("default:\n  top: /t\n  runs_dir: ${.top}/r\n  wandb: x", LAPTOP).unwrap();
    assert_eq!(warnings, ["team.yaml:4: `wandb` is no setting of a site, and is not used"]);
}

#[test]
fn each_error_shows_its_key_its_line_and_a_fix() {
    for (setting, key, words) in [
        ("runs_dir: /s/${oc.env:UNSET}", "runs_dir", "the variable UNSET is not set"),
        ("runs_dir: /s/$USER", "runs_dir", "${oc.env:USER}"),
        ("runs_dir: ${oc.env:USER", "runs_dir", "not closed"),
        ("runs_dir: ${now:%Y}", "runs_dir", "no resolver `now`"),
        ("runs_dir: ???", "runs_dir", "still to be given"),
        ("runs_dir: ${.runs_dir}", "runs_dir", "refers to itself"),
        ("runs_dir: [a]", "runs_dir", "write text"),
        ("setup: [a, 'echo ${HOME}']", "setup.1", r"\${NAME} to leave it to a shell"),
        ("dataset_mappers: {'^/(a': /b}", "dataset_mappers.^/(a", "not a regular expression"),
        (r"dataset_mappers: {'^/a': '/\2'}", "dataset_mappers.^/a", "no group 2"),
        ("dataset_mapers: {}", "dataset_mapers", "did you mean `dataset_mappers`?"),
        ("detect: {hostname: '*.hpc'}", "detect.hostname", "not a regular expression"),
        ("detect: {host: a}", "detect.host", "did you mean `hostname`?"),
        ("detect: campus", "detect", "write a rule like"),
        ("resources: {big: {memory: lots}}", "resources.big.memory", "200G"),
        ("resources: {gpus: 8}", "resources.gpus", "name each size"),
        ("mounts: [/data]", "mounts.0", "SRC:DST"),
        ("env: {A=1: b}", "env.A=1", "NAME: value"),
        ("secrets: [TOKEN=hunter2]", "secrets", "export TOKEN"),
    ] {
        let message = read(&format!("default:\n  image: i\n  {setting}"), LAPTOP).unwrap_err().to_string();
        let expected = [&format!("default.{key}: "), "team.yaml:3", words];
        assert!(expected.iter().all(|part| message.contains(part)), "{setting}\n{message}");
        assert!(!message.contains("hunter2"));
    }
    assert!(
        read("backend: slurm\noptions: {a: b}", LAPTOP).unwrap_err().message.ends_with("names no cluster")
    );
}

#[test]
fn interpolations_that_multiply_are_refused() {
    let mut text = "default: {image: '${v19}'}\nv0: ''\n".to_owned();
    for level in 1..20 {
        text += &format!("v{level}: '{}'\n", format!("${{v{}}}", level - 1).repeat(9));
    }
    assert!(read(&text, LAPTOP).unwrap_err().message.contains("pass the limit"));
    let deep = format!("default: {{image: '{}'}}", "${".repeat(100_000));
    assert!(read(&deep, LAPTOP).unwrap_err().message.contains("pass the limit"));
}

#[test]
fn a_job_beats_its_site() {
    let team = "default:\n  image: site\n  env: {A: site, B: site, KEY: site}\n  secrets: [TOKEN, B]\n  setup: [first]\n  \
                mounts: ['/a:/a', '/b:/b']\n  resources: {big: {cpus: 64, gpus: 8}}";
    let job = "setup: second\nsecrets: [KEY]\nenv: {B: job}\nmounts: ['/c:/b']\nresources: Big\nroles:\n  \
               a: {command: [x]}\n  b: {command: [x], image: job, resources: {name: big, gpus: 1}}";
    let plan_of_job = plan(team, job).unwrap();
    let [a, b] = &plan_of_job.roles[..] else { panic!("two roles") };
    assert_eq!((a.image.as_deref(), b.image.as_deref()), (Some("site"), Some("job")));
    assert_eq!(serde_json::to_string(&a.env).unwrap(), r#"{"A":"site","B":"job"}"#);
    assert_eq!(
        serde_json::to_string(&[&a.resources, &b.resources]).unwrap(),
        r#"[{"cpus":64,"gpus":8},{"cpus":64,"gpus":1}]"#
    );
    assert_eq!([&plan_of_job.secrets, &plan_of_job.setup_of(a)], [&["KEY", "TOKEN"], &["first", "second"]]);
    assert_eq!(Vec::from_iter(plan_of_job.mounts.iter().map(ToString::to_string)), ["/a:/a", "/c:/b"]);
    assert_eq!(plan(team, "command: x\nresources: huge").unwrap_err().help.unwrap(), "use one of: big");
}

#[test]
fn a_runtime_beats_the_site_and_gives_way_to_the_job() {
    let team = "runtimes: {base: {image: base, setup: [base]}, own: {image: replaced}}\n\
                default:\n  image: site\n  env: {A: site, B: site, C: site}\n  setup: [site]\n  reference_dir: /ref\n  \
                Runtimes: {Own: {Depends: base, env: {B: //reference/own, C: own, KEY: own}, setup: own}}";
    let job = "setup: job\nsecrets: [KEY]\nenv: {C: job}\nruntime: own\nroles:\n  a: {command: [x]}\n  \
               b: {command: [x], image: job}\n  c: {command: [x], runtime: plain}";
    let plan = plan(team, job).unwrap();
    let seen = |role: &_| {
        format!("{:?}", plan.setup_of(role)) + &serde_json::to_string(&(&role.image, &role.env)).unwrap()
    };
    assert_eq!(
        Vec::from_iter(plan.roles.iter().map(seen)),
        [
            r#"["site", "base", "own", "job"]["base",{"A":"site","B":"/ref/own","C":"job"}]"#,
            r#"["site", "base", "own", "job"]["job",{"A":"site","B":"/ref/own","C":"job"}]"#,
            r#"["site", "job"]["site",{"A":"site","B":"site","C":"job"}]"#,
        ]
    );
    assert_eq!(site("runtimes: {base: {}}").runtimes.len(), 1);
}

#[test]
fn only_absolute_paths_are_mapped() {
    let team = r#"default: {reference_dir: "/it's ref/", dataset_mappers: {'/old/(\w+)': '/new/\1'}}"#;
    let job = "command: [x, //reference/a, //referenced, --in=/old/a, +a/b.c=/old/b=c, a/old/b, 'a b=/old/c', \
               'http://h?p=/old/c', '{output_dir}']\nenv: {A: /old/a, B: k=//reference}\nmounts: ['/old/a:/old/a:ro']";
    let mapped = plan(team, job).unwrap();
    let words = "x|/it's ref/a|//referenced|--in=/new/a|+a/b.c=/new/b=c|a/old/b|a b=/old/c|http://h?p=/old/c|/old/out";
    assert_eq!(mapped.roles[0].command.words().join("|"), words);
    assert_eq!(Vec::from_iter(mapped.roles[0].env.values()), ["/new/a", "k=/it's ref/"]);
    assert_eq!(mapped.mounts[0].to_string(), "/new/a:/new/a:ro");

    let line = r#"command: x //reference/a --in="//reference/b c" '/old/c' "say /old/d" x/old/e"#;
    let command = plan(team, line).unwrap().roles.remove(0).command;
    assert!(matches!(command, Command::Shell(_)));
    assert_eq!(command.words().join("|"), "x|/it's ref/a|--in=/it's ref/b c|/new/c|say /old/d|x/old/e");

    let refusal = |team| plan(team, "command: [x, //reference/a]").unwrap_err().message;
    assert_eq!(refusal("default: {reference_dir: /gone}"), "the reference folder /gone does not exist");
    assert!(refusal("default: {}").starts_with("there is no reference folder"));
    assert!(plan("default: {reference_dir: /gone}", "command: [x]").is_ok());
}
