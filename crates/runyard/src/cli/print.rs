//! Printing that does not panic on a closed or full stream, as `println!` does.

use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{Table, presets};
use jiff::{SignedDuration, Timestamp};
use runyard_core::units::Span;
use serde::Serialize;

pub(super) fn out(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// runyard's own words. With nobody to read them, there is nobody to tell of that either.
pub(super) fn err(text: &str) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub(super) fn note(text: &str) {
    err(&format!("runyard: {text}"));
}

/// One line.
pub(super) fn json(value: &impl Serialize) -> io::Result<()> {
    out(&serde_json::to_string(value)?)
}

/// Columns with no borders.
pub(super) fn table(rows: impl IntoIterator<Item = impl AsRef<[String]>>) -> io::Result<()> {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .add_rows(rows.into_iter().map(|row| Vec::from_iter(row.as_ref().iter().map(|cell| plain(cell)))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    out(&table.trim_fmt())
}

/// Text from a job or a worker, on one line and unable to steer the terminal.
pub(super) fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// What a terminal would leave of a worker's line, such as a progress bar's last state, without its colours.
pub(super) fn visible(line: &str) -> String {
    let last = line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default();
    plain(&anstream::adapter::strip_str(last).to_string())
}

pub(super) fn mebibytes(mib: u64) -> String {
    match mib {
        ..1024 => format!("{mib} MiB"),
        1024..1_048_576 => format!("{:.1} GiB", mib as f64 / 1024.0),
        _ => format!("{:.1} TiB", mib as f64 / 1_048_576.0),
    }
}

pub(super) fn local_time(time: Timestamp) -> String {
    let time = time.to_zoned_datetime(jiff::tz::TimeZone::system());
    time.strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub(super) fn duration(duration: SignedDuration) -> String {
    match duration.as_secs() {
        ..60 => format!("{:.1}s", duration.as_secs_f64().max(0.0)),
        seconds => Span(Duration::from_secs(seconds as u64)).to_string(),
    }
}
