//! The stated limits on input. `docs/limits.md` lists them for users.

pub const FILE_BYTES: u64 = 1 << 20;
pub const YAML_DEPTH: usize = 32;
pub const YAML_ALIASES: usize = 1_000;
/// Values that aliases may expand to, in all.
pub const YAML_EXPANSION: usize = 100_000;
/// Text in a file once its aliases are expanded.
pub const YAML_TEXT_BYTES: usize = 4 << 20;

/// All `setup` lines together. Quoted, they must fit one argument.
pub const SETUP_BYTES: usize = 24 << 10;

pub const NAME_CHARS: usize = 200;
pub const GRID_POINTS: usize = 10_000;
pub const GRID_NAMES: usize = 100;
/// The commands, variables and values of all points together.
pub const SWEEP_BYTES: usize = 256 << 20;
pub const ROLES: usize = 256;
pub const STAGES: usize = 256;
/// With a suffix, it names a file.
pub const STAGE_NAME_CHARS: usize = 60;
/// Items of one stage.
pub const ITEMS: u64 = 10_000_000;
/// Tasks of one run, as far as that is known before it starts.
pub const TASKS: u64 = 50_000_000;
pub const ITEM_BYTES: usize = 64 << 10;
pub const LIST_BYTES: u64 = 1 << 30;
pub const NODES: u32 = 4_096;
pub const WORKERS_PER_NODE: u32 = 1_024;
pub const WORKERS: u32 = 65_536;
/// With IPv6 addresses, so many fill one variable.
pub const TENSORFLOW_WORKERS: u32 = 2_048;
/// Linux refuses a longer argument or variable (`MAX_ARG_STRLEN`, less the final NUL).
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// A role's arguments and variables together: half of Linux's usual `ARG_MAX`.
pub const COMMAND_BYTES: usize = 1 << 20;
/// A job's own variables, counted for each role or stage, since each gets a copy.
pub const SHARED_ENV_BYTES: usize = 16 << 20;
