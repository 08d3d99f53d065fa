//! Finds when a worker wants an input that its node cannot give it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use runyard_core::links;
use runyard_core::paths::{has_ending, normal};

use super::calls::PathIntent;
use super::detach::Detacher;

pub(super) fn is_unreadable(path: &Path) -> bool {
    links::source_of(path).is_some_and(|source| source == Path::new(links::UNREADABLE))
}

pub(super) fn time(seconds: i64, nanoseconds: i64) -> Timestamp {
    Timestamp::new(seconds, nanoseconds as i32).unwrap_or_default()
}

/// The module that Python has compiled to `path`, or else `path` itself.
pub(super) fn source_of(path: &Path) -> PathBuf {
    let module = path.file_name().and_then(|name| name.to_str()?.split('.').next());
    match path.parent().zip(module).filter(|_| has_ending(path, &["pyc"])) {
        Some((cache, module)) => cache.with_file_name(format!("{module}.py")),
        None => path.to_owned(),
    }
}

/// The project's own file at that path, if the snapshot has a copy and the project's has been edited since.
fn edited_code(detacher: &Detacher, path: &Path) -> Option<PathBuf> {
    let source =
        has_ending(path, &["py", "pyc", "sh", "toml", "yaml", "yml"]).then(|| normal(&source_of(path)));
    source.filter(|source| is_edited(detacher, source))
}

/// The snapshot's copy of one of the project's files.
pub(super) fn copy_of(detacher: &Detacher, source: &Path) -> Option<PathBuf> {
    let inner = source.strip_prefix(&detacher.links.root).ok()?;
    let is_own = |copy: &PathBuf| {
        copy.symlink_metadata().is_ok_and(|own| own.is_file()) && detacher.source_above(inner).is_none()
    };
    Some(detacher.top.join(inner)).filter(is_own)
}

pub(super) fn is_edited(detacher: &Detacher, source: &Path) -> bool {
    let is_newer = |file: fs::Metadata| time(file.ctime(), file.ctime_nsec()) > detacher.links.taken;
    source.metadata().is_ok_and(is_newer)
        && copy_of(detacher, source).is_some_and(|copy| fs::read(source).ok() != fs::read(copy).ok())
}

pub(super) fn problem(detacher: &Detacher, path: &Path, intent: PathIntent) -> Option<String> {
    let (links, top, shown) = (&detacher.links, &detacher.top, path.display());
    let left_out = || Some(format!("cannot open {shown}: it is left out of the snapshot"));
    if intent.reads() && (is_unreadable(path) || detacher.appended_mode(path).is_some()) {
        return left_out();
    }
    if let Some(source) =
        (links.may_use_project && intent.reads()).then(|| edited_code(detacher, path)).flatten()
    {
        return Some(format!(
            "the job reads {} from the project itself, where it has been edited since the job was submitted; use relative \
             paths, and add to PYTHONPATH without replacing it",
            source.display()
        ));
    }
    if links.partial.is_empty() && links.outward.is_empty() {
        return None;
    }
    let inner = detacher.inner(path)?;
    if intent == PathIntent::ReadEntries && links.partial.contains(&inner) {
        return Some(format!("cannot open {shown}/: most of it is left out of the snapshot"));
    }
    let looks = matches!(intent, PathIntent::Look | PathIntent::Measure);
    let seeks = looks
        || intent.reads()
        || matches!(intent, PathIntent::Inspect | PathIntent::List | PathIntent::Enter);
    // An import looks for these in each folder of its name.
    if !seeks || path.exists() || inner.file_name()?.as_encoded_bytes().starts_with(b"__init__.") {
        return None;
    }
    let nearest = inner.ancestors().find(|above| top.join(above).symlink_metadata().is_ok())?;
    if links.partial.contains(nearest) {
        return left_out();
    }
    // A walk through the project looks at each link, and needs none.
    let is_passing =
        nearest == inner && (intent == PathIntent::Inspect || (looks && inner.extension().is_none()));
    let link = top.join(nearest);
    let target = fs::read_link(&link)
        .ok()
        .filter(|_| links.outward.contains(nearest) && !is_passing && !link.exists())?;
    let (name, target) = (nearest.file_name()?.display(), target.display());
    Some(format!(
        "{name} is a link to {target}, which this node lacks; give it with `--mount {target}:{target}`, or add `--exclude {name}`"
    ))
}
