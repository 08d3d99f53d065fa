use std::borrow::Cow;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use runyard_core::site::{Origins, PathMap};
use runyard_core::{Invalid, Site};
use serde::Serialize;
use serde_json::Value;

use crate::cli::{Context, print};
use crate::{Client, LoadedSite, Result};

const LINE_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;
/// Bytes that are not UTF-8 pass through the mappers as these private characters.
const ESCAPED_BYTES: u32 = 0x10_ff00;

/// Show the team's settings for this cluster, and where each came from
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  runyard site --cluster campus\n  runyard site path //reference/speech")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,

    /// The site to use [default: RUNYARD_CLUSTER, else the detected one]
    #[arg(long, value_name = "NAME", global = true)]
    cluster: Option<String>,

    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print paths with //reference and the dataset mappers applied
    #[command(after_help = "Example:\n  runyard site path - < manifest.txt")]
    Path {
        /// A path, or `-` for each line of stdin
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<OsString>,
    },
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    site: Site,
    origins: Origins,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let Some(Command::Path { paths }) = &args.command else {
        let shown = in_effect(&context.client_at(args.cluster.as_deref())?)?;
        if args.json { print::json(&shown) } else { show(&shown) }?;
        return Ok(0);
    };
    let site = LoadedSite::load(args.cluster.as_deref())?.site;
    let mut printer = Printer {
        map: PathMap::new(&site, |path| Path::new(path).is_dir())?,
        out: BufWriter::with_capacity(BUFFER_BYTES, io::stdout().lock()),
        json: args.json,
    };
    for path in paths {
        if path == "-" { printer.each_line() } else { printer.path(path.as_encoded_bytes()) }?;
    }
    printer.out.flush()?;
    Ok(0)
}

/// The site, with the backend and the folder that a run would really get.
fn in_effect(client: &Client) -> Result<Shown> {
    let (mut site, mut origins) = (client.site().site.clone(), client.site().origins.clone());
    match client.backend_named(None) {
        Ok(entry) => {
            if !site.options.is_empty() && !client.site().is_inherited {
                let specs = client.describe(entry.build().as_ref())?.options;
                client.options(&Default::default(), &Default::default(), &entry, &specs)?;
            }
            site.backend = Some(entry.name);
        }
        // A node need not have the plugin that started it.
        Err(_) if client.site().is_inherited => {}
        Err(error) => return Err(error),
    }
    site.runs_dir = Some(client.home().root().to_string_lossy().into_owned());
    for (key, variable) in [("backend", "RUNYARD_BACKEND"), ("runs_dir", "RUNYARD_HOME")] {
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            origins.insert(key.to_owned(), variable.to_owned());
        }
    }
    if site.file.is_some() {
        origins.entry("file".to_owned()).or_insert_with(|| "the search path".to_owned());
    }
    for key in ["team", "cluster", "backend", "runs_dir"] {
        origins.entry(key.to_owned()).or_insert_with(|| "default".to_owned());
    }
    Ok(Shown { site, origins })
}

fn show(Shown { site, origins }: &Shown) -> io::Result<()> {
    fn pairs<'a, T: Serialize + 'a>(map: impl IntoIterator<Item = (&'a String, &'a T)>) -> Vec<String> {
        let shown = |value| match serde_json::to_value(value).unwrap_or_default() {
            Value::String(text) => text,
            other => other.to_string(),
        };
        map.into_iter().map(|(key, value)| format!("{key}: {}", shown(value))).collect()
    }
    let one = |value: &Option<String>| Vec::from_iter(value.clone());
    let values = [
        ("team", vec![site.team.clone()]),
        ("file", vec![site.file.clone().unwrap_or_else(|| "none".to_owned())]),
        ("cluster", vec![site.cluster.clone()]),
        ("backend", one(&site.backend)),
        ("runs_dir", one(&site.runs_dir)),
        ("reference_dir", one(&site.reference_dir)),
        ("partitions", pairs(&site.partitions)),
        ("slurm_exclude", one(&site.slurm_exclude)),
        ("dataset_mappers", pairs(&site.dataset_mappers)),
        ("setup", site.setup.clone()),
        ("options", pairs(&site.options)),
        ("resources", pairs(&site.resources)),
        ("image", one(&site.image)),
        ("mounts", site.mounts.iter().map(ToString::to_string).collect()),
        ("env", pairs(&site.env)),
        ("secrets", site.secrets.clone()),
        ("runtimes", site.runtimes.keys().cloned().collect()),
    ];
    // The file's path is in the table once.
    let file = site.file.as_ref().map(|file| format!("{file}:"));
    let rows = values.into_iter().flat_map(|(key, lines)| {
        let origin = origins.get(key).cloned().unwrap_or_default();
        let origin = file.as_ref().map_or(origin.clone(), |file| origin.replace(file, "line "));
        let mut labels = Some((key.to_owned(), origin));
        lines.into_iter().map(move |line| {
            let (key, origin) = labels.take().unwrap_or_default();
            [key, line, origin]
        })
    });
    print::table([["KEY", "VALUE", "FROM"].map(String::from)].into_iter().chain(rows))
}

struct Printer<'a> {
    map: PathMap<'a>,
    out: BufWriter<io::StdoutLock<'static>>,
    json: bool,
}

impl Printer<'_> {
    fn each_line(&mut self) -> Result<()> {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, io::stdin().lock());
        let mut line = Vec::new();
        for number in 1_u64.. {
            // Whoever writes one path and waits gets its answer.
            if input.buffer().is_empty() {
                self.out.flush()?;
            }
            line.clear();
            match input.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line)? as u64 {
                0 => break,
                length if length == LINE_BYTES || line.contains(&0) => {
                    return Err(Invalid::new(format!("line {number} has a NUL, or is longer than 1 MiB"))
                        .help("give one path a line, as UTF-8")
                        .into());
                }
                _ => {}
            }
            let path = line.strip_suffix(b"\n").unwrap_or(&line);
            let path = path.strip_suffix(b"\r").unwrap_or(path);
            self.path(path.strip_prefix("\u{feff}".as_bytes()).unwrap_or(path))?;
        }
        Ok(())
    }

    fn path(&mut self, path: &[u8]) -> Result<()> {
        let mapped = match std::str::from_utf8(path) {
            Ok("") => Cow::Borrowed(path),
            Ok(text) => match self.map.path(text)? {
                Cow::Borrowed(_) => Cow::Borrowed(path),
                Cow::Owned(mapped) => Cow::Owned(mapped.into_bytes()),
            },
            Err(_) => Cow::Owned(unescape(&self.map.path(&escape(path))?)),
        };
        if self.json {
            serde_json::to_writer(&mut self.out, &String::from_utf8_lossy(&mapped))
                .map_err(io::Error::from)?;
        } else {
            self.out.write_all(&mapped)?;
        }
        Ok(self.out.write_all(b"\n")?)
    }
}

fn escape(path: &[u8]) -> String {
    let escaped = |byte: &u8| char::from_u32(ESCAPED_BYTES + u32::from(*byte));
    path.utf8_chunks()
        .flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().filter_map(escaped)))
        .collect()
}

fn unescape(path: &str) -> Vec<u8> {
    let bytes = |c: char| match u32::from(c).checked_sub(ESCAPED_BYTES) {
        Some(byte) => vec![byte as u8],
        None => c.to_string().into_bytes(),
    };
    path.chars().flat_map(bytes).collect()
}
