//! What each of a run's pods is given.

use std::io;
use std::path::Path;

use runyard_core::Plan;
use runyard_core::job::Webhook;
use runyard_core::secret::Secret;
use runyard_record::read_json;

use crate::api::names;

pub(crate) fn plan() -> io::Result<Plan> {
    read_json(&Path::new(names::INPUT_DIR).join(names::PLAN_KEY))
}

pub(crate) fn secret() -> io::Result<Secret> {
    let path = Path::new(names::INPUT_DIR).join(names::SECRET_KEY);
    runyard_record::read_secret(&path)
}

pub(crate) fn webhook() -> io::Result<Option<Webhook>> {
    runyard_record::read_webhook(&Path::new(names::INPUT_DIR).join(names::WEBHOOK_KEY))
}

pub(crate) fn name() -> String {
    std::env::var(names::POD_VARIABLE).unwrap_or_default()
}
