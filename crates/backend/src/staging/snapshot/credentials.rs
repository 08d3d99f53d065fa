//! Tells the files that hold passwords, tokens and keys.

use std::path::Path;
use std::sync::LazyLock;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use runyard_core::job::Webhook;
use runyard_core::paths::has_ending;

const PATTERNS: &str = "
    .env .env.* .env~ .env-* *.env !*.env/ !.env.example !.env.sample !.env.template !.env.dist .envrc
    .netrc _netrc .git-credentials .pypirc .npmrc .pgpass .my.cnf .s3cfg .boto .vault-token .databrickscfg
    .ssh .aws .azure .gnupg .kube .oci .kaggle .huggingface .secrets .comet.config .modal.toml
    **/.docker/config.json **/.config/gcloud **/.config/gh **/.config/rclone **/.streamlit/secrets.toml
    **/.cache/huggingface/token **/.cache/huggingface/stored_tokens **/.dvc/config.local
    **/.cargo/credentials **/.cargo/credentials.toml
    id_rsa id_dsa id_ecdsa id_ed25519 *.p12 *.pfx kaggle.json credentials.json client_secret*.json kubeconfig
    rclone.conf secrets.yaml secrets.yml secrets.json secrets.toml .*_history token.json token.txt *_token.txt .hf_token
    api_key.txt *_api_key.txt wandb*key wandb*key.txt hf_token token !token/";
/// Certificates and plain data have these endings too, or none, so the content decides.
const KEY_FILES: [&str; 5] = ["pem", "key", "json", "txt", "bak"];
const KEY_FILE_BYTES: std::ops::Range<u64> = 100..16 << 10;
/// Job files and the scripts that submit them may hold a webhook's URL.
const JOB_FILES: [&str; 7] = ["bash", "json", "sbatch", "sh", "slurm", "yaml", "yml"];
/// Larger JSON is data.
const JSON_JOB_BYTES: u64 = 64 << 10;
const JOB_FILE_BYTES: u64 = 1 << 20;

static NAMES: LazyLock<Gitignore> = LazyLock::new(|| {
    let mut builder = GitignoreBuilder::new("");
    for pattern in PATTERNS.split_whitespace() {
        builder.add_line(None, pattern).expect("a valid pattern");
    }
    builder.build().expect("valid patterns")
});

/// `path` is relative to `root`.
pub(super) fn is_credential(root: &Path, path: &Path, entry: &std::fs::Metadata) -> bool {
    let holds_a_key = || {
        (path.extension().is_none() || has_ending(path, &KEY_FILES))
            && entry.is_file()
            && KEY_FILE_BYTES.contains(&entry.len())
            && std::fs::read_to_string(root.join(path)).is_ok_and(|text| text.contains("PRIVATE KEY-----"))
    };
    let holds_a_webhook = || {
        let most = if has_ending(path, &["json"]) { JSON_JOB_BYTES } else { JOB_FILE_BYTES };
        has_ending(path, &JOB_FILES)
            && entry.is_file()
            && entry.len() <= most
            // Without its zeros, UTF-16 reads as ASCII.
            && std::fs::read(root.join(path)).is_ok_and(|bytes| Webhook::is_in(&String::from_utf8_lossy(&bytes).replace('\0', "")))
    };
    NAMES.matched(path, entry.is_dir()).is_ignore() || holds_a_key() || holds_a_webhook()
}

/// Whether a pattern of `--include` that matches a credential was meant for it, as `*` and `config/` are not.
pub(super) fn is_named_by(pattern: &str, credential: &Path) -> bool {
    let pattern = Path::new(pattern.trim_start_matches(['/']).trim_end_matches(['*', '/']));
    NAMES.matched_path_or_any_parents(pattern, false).is_ignore()
        || pattern.file_name() == credential.file_name()
        || pattern.extension().is_some_and(|kind| kind == "pem" || kind == "key")
}
