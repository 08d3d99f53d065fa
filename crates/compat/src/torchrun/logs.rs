//! What torchrun's flags say of each worker's output. The run's record has all of it, whatever they say.

use std::collections::BTreeMap;
use std::path::PathBuf;

use runyard_core::Invalid;
use runyard_core::streams::Stream;

use crate::argparse::Flags;
use crate::text::Text;

#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TorchrunLogs {
    /// The start of the path of this launch's folder in `--log-dir`.
    pub folder: Option<PathBuf>,
    redirects: Choice,
    tee: Choice,
    /// All, if it is empty.
    shown: Vec<u32>,
    /// For stdout and stderr.
    filters: [Vec<String>; 2],
    role: String,
    template: Option<String>,
}

/// What becomes of one stream of one worker.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct StreamRoute {
    pub is_shown: bool,
    /// It goes to a file in the launch's folder.
    pub is_filed: bool,
    pub prefix: Option<String>,
    /// Lines that hold one of these also go to the attempt's `filtered_` file.
    pub filters: Vec<String>,
}

/// 1 is stdout, 2 is stderr, and 3 is both.
#[derive(Debug, Clone, Default)]
struct Choice {
    all: u8,
    by_local_rank: BTreeMap<u32, u8>,
}

impl Choice {
    fn of(flags: &Flags, flag: &str) -> Result<Self, Invalid> {
        let Some(typed) = flags.get(flag) else { return Ok(Self::default()) };
        let streams = |text: &str| text.trim().parse().ok().filter(|streams| *streams <= 3);
        let entry = |entry: &str| {
            entry.split_once(':').and_then(|(rank, own)| Some((rank.trim().parse().ok()?, streams(own)?)))
        };
        let choice = match streams(typed) {
            Some(all) => Some(Self { all, ..Self::default() }),
            None => typed
                .split(',')
                .map(entry)
                .collect::<Option<_>>()
                .map(|by_local_rank| Self { all: 0, by_local_rank }),
        };
        choice.ok_or_else(|| {
            Invalid::new(format!("--{flag} cannot be `{typed}`"))
                .help("write 1 for stdout, 2 for stderr or 3 for both, or by local rank, like 0:1,1:3")
        })
    }

    fn has(&self, local_rank: u32, stream: Stream) -> bool {
        self.by_local_rank.get(&local_rank).unwrap_or(&self.all) & (1 << stream as u8) != 0
    }
}

impl TorchrunLogs {
    pub(super) fn of(flags: &Flags, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self, Invalid> {
        let given = |flag: &str| flags.get(flag).map(String::as_str).filter(|value| !value.is_empty());
        let ranks = given("local-ranks-filter").into_iter().flat_map(|list| list.split(','));
        let shown = ranks.map(|rank| rank.trim().parse()).collect::<Result<_, _>>().map_err(|_| {
            Invalid::new("--local-ranks-filter is not a list of numbers").help("write it like 0,1")
        })?;
        // Two commas stand for one.
        let filters = |flag| {
            let list = given(flag).map(|list| list.replace(",,", "\0"));
            list.iter()
                .flat_map(|list| list.split(','))
                .map(|word| word.replace('\0', ","))
                .collect::<Vec<_>>()
        };
        let filters = [filters("duplicate-stdout-filters"), filters("duplicate-stderr-filters")];
        let id = given("rdzv-id").unwrap_or("none").replace('/', "_");
        let folder =
            given("log-dir").filter(|dir| *dir != "/dev/null").map(|dir| PathBuf::from(dir).join(id + "_"));
        if folder.is_none() && filters.iter().any(|words| !words.is_empty()) {
            return Err(Invalid::new("the lines of a --duplicate filter have no folder to go to")
                .help("add --log-dir"));
        }
        Ok(Self {
            folder,
            redirects: Choice::of(flags, "redirects")?,
            tee: Choice::of(flags, "tee")?,
            shown,
            filters,
            role: flags.get("role").map_or("default", String::as_str).to_owned(),
            template: variable("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
                .filter(|template| !template.is_empty()),
        })
    }

    /// Whether some worker's `stream` goes to a file.
    pub fn may_file(&self, stream: Stream) -> bool {
        [&self.tee, &self.redirects].into_iter().any(|choice| {
            choice.by_local_rank.keys().chain([&u32::MAX]).any(|local_rank| choice.has(*local_rank, stream))
        })
    }

    pub fn route(&self, rank: u32, local_rank: u32, stream: Stream) -> StreamRoute {
        let (is_teed, is_redirected) =
            (self.tee.has(local_rank, stream), self.redirects.has(local_rank, stream));
        let is_shown =
            (is_teed || !is_redirected) && (self.shown.is_empty() || self.shown.contains(&local_rank));
        let look_up = |name: &str| match name {
            "role_name" => Some(Text::literal(&self.role)),
            "rank" => Some(Text::literal(rank.to_string())),
            "local_rank" => Some(Text::literal(local_rank.to_string())),
            _ => None,
        };
        let template = self.template.as_deref().unwrap_or("[${role_name}${local_rank}]:");
        StreamRoute {
            is_shown,
            is_filed: is_teed || is_redirected,
            prefix: is_teed.then(|| Text::substitute(template, look_up).to_string()),
            filters: self
                .filters
                .get(stream as usize)
                .filter(|_| is_teed && is_shown)
                .cloned()
                .unwrap_or_default(),
        }
    }
}
